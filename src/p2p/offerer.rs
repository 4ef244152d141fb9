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

use super::Keys;
use super::packet::OFFER;
use super::side::Side;
use super::wire::Wire;
use crate::convertor::copy;
use crate::error::Result;
use crate::sge::Reach;
use crate::transport::{Header, LONGEST_SLOT, Staged};

/// The offers that may be open at once on a path, which lets packing and reducing overlap with the wire.
const OPEN_OFFERS: usize = 4;
/// The most that one transfer has in the slots of one link, which is half of the pool.
const MOST_STAGED: usize = 3 * LONGEST_SLOT;
const SHORTEST_SLOT: usize = 32 << 10;
/// The ranges in one offer.
pub(super) const RANGES: usize = 128;

/// The slots of a staged side. Longer ones take fewer doorbells, but there have to be several for any overlap.
pub(super) fn slot_len(side: &Side) -> usize {
    let len = (side.receipt.len / OPEN_OFFERS).next_multiple_of(SHORTEST_SLOT).clamp(SHORTEST_SLOT, LONGEST_SLOT);
    len - len % side.unit()
}

pub(super) fn reach(side: &Side, wire: &Wire) -> Reach {
    let is_staged = matches!(side.payload.keys, Keys::None) || side.fold.is_some();
    if is_staged { Reach::Staged } else { wire.policy.reach(side.payload.region.layout()) }
}

/// The length of the pieces that a sender could offer, or 0 if it would rather write.
pub(super) fn piece(side: &Side, wire: &mut Wire) -> usize {
    match reach(side, wire) {
        _ if !can_read(side, wire) => 0,
        Reach::Remote => side.payload.region.mean_run(),
        Reach::Staged => slot_len(side).min(side.receipt.len),
        Reach::Local => 0,
    }
}

fn can_read(side: &Side, wire: &mut Wire) -> bool {
    (0..wire.paths(side.receipt.peer)).all(|path| wire.remote((side.receipt.peer, path)).can_read())
}

/// Whether a receiver should read the sender's pieces, and not offer its own.
pub(super) fn should_pull(side: &Side, piece: usize, wire: &mut Wire) -> bool {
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
    /// How much of the stream has been offered, and how much moved.
    offered: usize,
    moved: usize,
    paths: Vec<Offers>,
}

impl Offerer {
    /// Makes it ready for a transfer, with the memory that it had for the last.
    pub fn reset(&mut self, paths: usize) {
        (self.offered, self.moved) = (0, 0);
        self.paths.resize_with(paths, Offers::default);
        self.paths
            .iter_mut()
            .for_each(|path| *path = Offers { open: std::mem::take(&mut path.open), ..Offers::default() });
    }

    pub fn dealt_with(&mut self, path: usize, offers: usize) {
        self.paths[path].dealt_with += offers;
    }

    /// Of one path, or of all.
    pub fn release(&mut self, path: Option<usize>) {
        let released = self.paths.iter_mut().enumerate().filter(|each| path.is_none_or(|path| path == each.0));
        released.for_each(|(_, offers)| offers.is_released = true);
    }

    pub fn is_finished(&self, side: &Side) -> bool {
        self.moved == side.receipt.len
    }

    /// Offering comes before storing, so that the wire is busy meanwhile.
    pub fn advance(&mut self, side: &Side, wire: &mut Wire) -> Result<bool> {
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
            return Ok(true);
        };
        let stored =
            if side.sending { Ok(()) } else { side.store(range.start, (slot.region(), 0), range.len(), tally) };
        wire.remote(on).offered().give(slot);
        stored.map(|()| true)
    }

    fn offer(&mut self, side: &Side, wire: &mut Wire) -> Result<bool> {
        let (peer, mut any) = (side.receipt.peer, false);
        let pieces = wire.pieces(peer, side.receipt.len - self.offered, usize::MAX, false);
        for (path, &piece) in pieces.iter().enumerate().take(self.paths.len()) {
            let (end, link) = (side.receipt.len.min(self.offered + piece), wire.link_of((peer, path)));
            any |= match side.payload.keys.on(link).filter(|_| reach(side, wire) == Reach::Remote) {
                Some(keys) => self.offer_runs(side, wire, path, end, keys.remote_key())?,
                None => self.offer_slots(side, wire, path, end)?,
            };
        }
        Ok(any)
    }

    fn open(&mut self, side: &Side, wire: &mut Wire, path: usize, len: usize, slot: Option<Staged>) {
        self.paths[path].open.push_back(Offer { range: self.offered..self.offered + len, slot });
        self.offered += len;
        wire.count_offers((side.receipt.peer, path), len, 0);
    }

    fn offer_runs(&mut self, side: &Side, wire: &mut Wire, path: usize, end: usize, key: u32) -> Result<bool> {
        if self.offered == end || self.paths[path].open.len() == OPEN_OFFERS {
            return Ok(false);
        }
        let (mut ranges, mut count) = ([[0; 2]; RANGES], 0);
        let len = side.payload.region.each_run(self.offered..end, |address, len| {
            ranges[count] = [address.expose_provenance(), len];
            count += 1;
            if count == RANGES { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        let sent = send_offer(side, wire, (path, key, self.offered), &ranges[..count], false)?;
        sent.then(|| self.open(side, wire, path, len, None));
        Ok(sent)
    }

    /// A receiver offers all the slots that it may have in one packet. A sender offers each as soon as it is packed.
    fn offer_slots(&mut self, side: &Side, wire: &mut Wire, path: usize, end: usize) -> Result<bool> {
        let on = (side.receipt.peer, path);
        while self.offered < end {
            let (Offers { open, unsent, .. }, len) = (&self.paths[path], slot_len(side).min(end - self.offered));
            let follows = !side.sending && open.back().is_some_and(|last| last.range.end == self.offered);
            let staged: usize = open.iter().map(|offer| offer.range.len()).sum();
            let may_open = open.len() < OPEN_OFFERS && staged + len <= MOST_STAGED && (*unsent == 0 || follows);
            let Some(slot) = may_open.then(|| wire.remote(on).offered().take(len)).flatten() else { break };
            if side.sending {
                copy((slot.region(), 0), (&side.payload.region, self.offered), len);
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
    pub fn wind_down(&mut self, side: &Side, wire: &mut Wire) -> bool {
        let quiet = self.paths.iter().all(|it| it.is_released || it.dealt_with + it.unsent >= it.open.len());
        for (path, offers) in self.paths.iter_mut().enumerate().filter(|_| quiet) {
            for Offer { range, slot } in offers.open.drain(..) {
                wire.count_offers((side.receipt.peer, path), 0, range.len());
                slot.into_iter().for_each(|slot| wire.remote((side.receipt.peer, path)).offered().give(slot));
            }
        }
        quiet
    }
}

/// The ranges hold the stream from position `at` on. With `apart`, each is an offer of its own.
fn send_offer(
    side: &Side,
    wire: &mut Wire,
    (path, key, at): (usize, u32, usize),
    ranges: &[[usize; 2]],
    apart: bool,
) -> Result<bool> {
    let header = Header { tag: key.into(), len: apart.into(), signature: at as u64, ..side.header(OFFER) };
    let list = bytemuck::cast_slice(ranges);
    wire.send((side.receipt.peer, path), header, list.len(), &mut |room| room.copy_from_slice(list))
}
