//! Rendezvous by reads and writes: the side that offers ranges of its memory. The other is the [mover](super::mover).
//!
//! A work request has one remote range and a list of local ones. So the side with the longer
//! pieces offers, and the side with the shorter runs fills the lists. A side whose runs are too
//! short for either stages, in slots that count as long pieces. A receiver offers several slots
//! ahead, and the write that fills one is marked, which tells the receiver with no further packet.
//!
//! This side chooses the path of each offer. The offer, its bytes and the word that they have been moved all take that
//! path, since only there does the word come after the bytes.

use std::collections::VecDeque;
use std::ops::{ControlFlow, Range};

use super::packet::Reply;
use super::side::LocalSide;
use super::wire::{Path, Wire};
use crate::convertor::copy;
use crate::error::Result;
use crate::sge::Reach;
use crate::transport::{LONGEST_SLOT, Staged};

/// The offers that may be open at once on a path, which lets packing and reducing overlap with the wire.
const OPEN_OFFERS: usize = 4;
/// The most that one transfer has in the slots of one link, which is half of the pool.
const MOST_STAGED: usize = 3 * LONGEST_SLOT;
const SHORTEST_SLOT: usize = 32 << 10;
/// The ranges in one offer.
pub(super) const RANGES: usize = 128;

/// The slots of a staged side. Longer ones take fewer doorbells, but there have to be several for any overlap.
pub(super) fn slot_len(side: &LocalSide) -> usize {
    let len = (side.receipt.len / OPEN_OFFERS).next_multiple_of(SHORTEST_SLOT).clamp(SHORTEST_SLOT, LONGEST_SLOT);
    len - len % side.unit()
}

pub(super) fn reach(side: &LocalSide, wire: &Wire) -> Reach {
    let is_staged = side.payload.keys.are_none() || side.fold.is_some() || side.is_cut();
    if is_staged { Reach::Staged } else { wire.policy.reach(side.payload.region.layout()) }
}

/// The length of the pieces that a sender could offer, or 0 if it would rather write.
pub(super) fn piece(side: &LocalSide, wire: &mut Wire) -> usize {
    match reach(side, wire) {
        _ if !can_read(side, wire) => 0,
        Reach::Remote => side.payload.region.mean_run(),
        Reach::Staged => slot_len(side).min(side.receipt.len),
        Reach::Local => 0,
    }
}

fn can_read(side: &LocalSide, wire: &mut Wire) -> bool {
    let (peer, usual) = (side.receipt.peer, wire.peers.routes.usual_links_to(side.receipt.peer));
    (0..usual.len()).all(|path| wire.remote((peer, path)).can_read())
}

/// Whether a receiver should read the sender's pieces, and not offer its own.
pub(super) fn should_pull(side: &LocalSide, piece: usize, wire: &mut Wire) -> bool {
    let fewer_requests = piece > side.payload.region.mean_run().min(side.receipt.len);
    can_read(side, wire)
        && match reach(side, wire) {
            Reach::Staged => false,
            Reach::Local => piece > 0,
            Reach::Remote => fewer_requests,
        }
}

struct Offer {
    range: Range<usize>,
    slot: Option<Staged>,
}

impl Offer {
    fn close(self, path: Path, wire: &mut Wire) -> Range<usize> {
        wire.count_offers(path, 0, self.range.len());
        self.slot.into_iter().for_each(|slot| wire.remote(path).offered().give(slot));
        self.range
    }
}

/// The offers on one path.
#[derive(Default)]
struct Offers {
    open: VecDeque<Offer>,
    /// How many of the first the peer has finished with.
    dealt_with: usize,
    /// How many of the last are slots whose offers have yet to go. They are side by side in the stream.
    unsent: usize,
    /// The peer will touch none of them again.
    is_released: bool,
}

#[derive(Default)]
pub(super) struct Offerer {
    /// The stretch of the stream that is being offered, and those that follow. Only failover makes more than one.
    next: Range<usize>,
    later: Vec<Range<usize>>,
    /// How much of the stream has been moved.
    moved: usize,
    paths: Vec<Offers>,
}

impl Offerer {
    /// Makes it ready for a transfer, with the memory that it had for the last.
    pub fn reset(&mut self, paths: usize, len: usize) {
        (self.next, self.moved) = (0..len, 0);
        self.later.clear();
        self.paths.resize_with(paths, Offers::default);
        self.paths
            .iter_mut()
            .for_each(|path| *path = Offers { open: std::mem::take(&mut path.open), ..Offers::default() });
    }

    pub fn dealt_with(&mut self, path: usize, offers: usize) {
        self.paths[path].dealt_with += offers;
    }

    pub fn release(&mut self, path: usize) {
        self.paths[path].is_released = true;
    }

    /// Does what a write would have done that was lost with its path.
    pub fn take_write(&mut self, path: usize, side: &LocalSide, at: usize, is_marked: bool, payload: &[u8]) {
        match self.paths[path].open.iter().find(|offer| offer.range.contains(&at)) {
            Some(Offer { range, slot: Some(slot) }) => slot.region().unpack(at - range.start, payload),
            Some(_) => side.payload.region.unpack(at, payload),
            None => return,
        }
        self.dealt_with(path, is_marked.into());
    }

    /// Takes back the offers that the peer has not dealt with, to make them again. Their paths have been closed.
    pub fn withdraw_offers(&mut self, side: &LocalSide, wire: &mut Wire) {
        for (path, offers) in self.paths.iter_mut().enumerate() {
            let open = offers.open.drain(offers.dealt_with..);
            self.later.extend(open.map(|offer| offer.close((side.receipt.peer, path), wire)));
            offers.unsent = 0;
        }
    }

    pub fn is_finished(&self, side: &LocalSide) -> bool {
        self.moved == side.receipt.len
    }

    /// Offering comes before storing, so that the wire is busy meanwhile.
    pub fn advance(&mut self, side: &LocalSide, wire: &mut Wire) -> Result<bool> {
        if !self.paths.iter().any(|offers| offers.is_released) && self.offer(side, wire)? {
            return Ok(true);
        }
        let finished = self.paths.iter().enumerate().filter(|(_, offers)| offers.dealt_with > 0);
        let earliest = finished.filter_map(|(path, offers)| Some((offers.open.front()?.range.start, path))).min();
        let Some((_, path)) = earliest else { return Ok(false) };
        let (Offer { range, slot }, on) =
            (self.paths[path].open.pop_front().expect("it has one"), (side.receipt.peer, path));
        self.paths[path].dealt_with -= 1;
        self.moved += range.len();
        wire.count_offers(on, 0, range.len());
        let (Some(slot), tally) = (slot, &wire.tally) else {
            if side.sending { &wire.tally.zero_copy_bytes } else { &wire.tally.zero_copy_received_bytes }
                .add(range.len());
            side.note_landed(range);
            return Ok(true);
        };
        let stored =
            if side.sending { Ok(()) } else { side.store(range.start, (slot.region(), 0), range.len(), tally) };
        wire.remote(on).offered().give(slot);
        stored.map(|()| true)
    }

    fn offer(&mut self, side: &LocalSide, wire: &mut Wire) -> Result<bool> {
        let (peer, mut any) = (side.receipt.peer, false);
        if self.next.is_empty() {
            self.next = self.later.pop().unwrap_or_default();
        }
        let ready = self.next.end.min(side.ready()).max(self.next.start);
        let pieces = wire.pieces(peer, ready - self.next.start, usize::MAX, false);
        for (path, &piece) in pieces.iter().enumerate().take(self.paths.len()) {
            let (end, link) = (ready.min(self.next.start + piece), wire.link_of((peer, path)));
            any |= match side.payload.keys.on(link).filter(|_| reach(side, wire) == Reach::Remote) {
                Some(keys) => self.offer_runs(side, wire, path, end, keys.remote_key())?,
                None => self.offer_slots(side, wire, path, end)?,
            };
        }
        Ok(any)
    }

    fn open(&mut self, side: &LocalSide, wire: &mut Wire, path: usize, len: usize, slot: Option<Staged>) {
        self.paths[path].open.push_back(Offer { range: self.next.start..self.next.start + len, slot });
        self.next.start += len;
        wire.count_offers((side.receipt.peer, path), len, 0);
    }

    fn offer_runs(&mut self, side: &LocalSide, wire: &mut Wire, path: usize, end: usize, key: u32) -> Result<bool> {
        if self.next.start == end || self.paths[path].open.len() == OPEN_OFFERS {
            return Ok(false);
        }
        let (mut ranges, mut count) = ([[0; 2]; RANGES], 0);
        let len = side.payload.region.each_run(self.next.start..end, |address, len| {
            ranges[count] = [address.expose_provenance(), len];
            count += 1;
            if count == RANGES { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        let sent = send_offer(side, wire, (path, key, self.next.start), &ranges[..count], false)?;
        sent.then(|| self.open(side, wire, path, len, None));
        Ok(sent)
    }

    /// A receiver offers all the slots that it may have in one packet. A sender offers each as soon as it is packed.
    fn offer_slots(&mut self, side: &LocalSide, wire: &mut Wire, path: usize, end: usize) -> Result<bool> {
        let on = (side.receipt.peer, path);
        while self.next.start < end {
            let (Offers { open, unsent, .. }, len) = (&self.paths[path], slot_len(side).min(end - self.next.start));
            let follows = !side.sending && open.back().is_some_and(|last| last.range.end == self.next.start);
            let staged: usize = open.iter().map(|offer| offer.range.len()).sum();
            let may_open = open.len() < OPEN_OFFERS && staged + len <= MOST_STAGED && (*unsent == 0 || follows);
            let Some(slot) = may_open.then(|| wire.remote(on).offered().take(len)).flatten() else { break };
            if side.sending {
                copy((slot.region(), 0), (&side.payload.region, self.next.start), len);
                wire.tally.staged_bytes.add(len);
            }
            self.open(side, wire, path, len, Some(slot));
            self.paths[path].unsent += 1;
        }
        let Offers { open, unsent: unsent @ 1.., .. } = &mut self.paths[path] else { return Ok(false) };
        let (mut ranges, first) = ([[0; 2]; OPEN_OFFERS], open.len() - *unsent);
        for (pair, Offer { range, slot }) in ranges.iter_mut().zip(open.range(first..)) {
            *pair = [slot.as_ref().map_or(0, |slot| slot.address().expose_provenance()), range.len()];
        }
        let key = wire.remote(on).offered().remote_key;
        let sent = send_offer(side, wire, (path, key, open[first].range.start), &ranges[..*unsent], true)?;
        *unsent *= usize::from(!sent);
        Ok(sent)
    }

    /// Returns whether the peer is done with this side's memory, and then gives back the slots.
    pub fn wind_down(&mut self, side: &LocalSide, wire: &mut Wire) -> bool {
        let is_quiet = |it: &Offers| it.is_released || it.dealt_with + it.unsent >= it.open.len();
        let quiet = wire.is_silenced(side.receipt.peer) || self.paths.iter().all(is_quiet);
        for (path, offers) in self.paths.iter_mut().enumerate().filter(|_| quiet) {
            offers.open.drain(..).for_each(|offer| _ = offer.close((side.receipt.peer, path), wire));
        }
        quiet
    }
}

/// The ranges hold the stream from position `at` on. If they `are_apart`, each is an offer of its own.
fn send_offer(
    side: &LocalSide,
    wire: &mut Wire,
    (path, key, at): (usize, u32, usize),
    ranges: &[[usize; 2]],
    are_apart: bool,
) -> Result<bool> {
    let (offer, list) = (side.reply(Reply::Offer { at, key, are_apart }), bytemuck::cast_slice(ranges));
    wire.send((side.receipt.peer, path), offer, list.len(), &mut |room| room.copy_from_slice(list))
}
