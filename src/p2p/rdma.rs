//! Rendezvous by RDMA. One side offers ranges of memory, and the other reads or writes them.
//!
//! A work request has one remote range and a list of local ones. So the side with the longer
//! pieces offers, and the side with the shorter runs fills the lists. A side whose runs are too
//! short for either stages, in slots that count as long pieces. A receiver offers several slots
//! ahead, and the write that fills one is marked, which tells the receiver with no further packet.

use std::collections::VecDeque;
use std::ops::ControlFlow;

use super::packet::{DONE, OFFER};
use super::side::Side;
use super::wire::Wire;
use super::{Remote, index};
use crate::convertor::{Place, copy};
use crate::error::Result;
use crate::sge::{Reach, Sge, gather};
use crate::transport::Header;
use crate::transport::verbs::{Chain, Hold, LONGEST_SLOT, Room, Staged, WorkRequest};

/// The offers that may be open at once, which lets packing and reducing overlap with the wire.
const OPEN_OFFERS: usize = 4;
/// The most that one transfer has in slots, which is half of the pool.
const MOST_STAGED: usize = 3 * LONGEST_SLOT;
const SHORTEST_SLOT: usize = 32 << 10;
/// The ranges in one offer.
const RANGES: usize = 128;

/// The slots of a staged side. Longer ones take fewer doorbells, but there have to be several for any overlap.
fn slot_len(side: &Side) -> usize {
    let len = (side.receipt.len / OPEN_OFFERS).next_multiple_of(SHORTEST_SLOT).clamp(SHORTEST_SLOT, LONGEST_SLOT);
    len - len % side.unit()
}

fn reach(side: &Side, wire: &Wire) -> Reach {
    match side.payload.keys {
        Some(_) if side.fold.is_none() => wire.policy.reach(side.payload.region.layout()),
        _ => Reach::Staged,
    }
}

/// The length of the pieces that a sender could offer, or 0 if it would rather write.
pub(super) fn piece(side: &Side, wire: &mut Wire) -> usize {
    match reach(side, wire) {
        _ if !wire.verbs(side.receipt.peer).can_read() => 0,
        Reach::Remote => side.payload.region.mean_run(),
        Reach::Staged => slot_len(side).min(side.receipt.len),
        Reach::Local => 0,
    }
}

/// Whether a receiver should read the sender's pieces, and not offer its own.
pub(super) fn should_pull(side: &Side, piece: usize, wire: &mut Wire) -> bool {
    let fewer_requests = piece > side.payload.region.mean_run().min(side.receipt.len);
    wire.verbs(side.receipt.peer).can_read()
        && match reach(side, wire) {
            Reach::Staged => false,
            Reach::Local => piece > 0,
            Reach::Remote => fewer_requests,
        }
}

struct Offer {
    len: usize,
    slot: Option<Staged>,
}

/// The side whose memory is read or written.
#[derive(Default)]
pub(super) struct Offerer {
    /// Where the open offers start and end in the stream.
    start: usize,
    end: usize,
    open: VecDeque<Offer>,
    /// How many of the open offers the peer has finished with.
    dealt_with: usize,
    /// How many of the last are slots whose offers have yet to go.
    unsent: usize,
    /// The peer will touch none of the offers again.
    released: bool,
}

impl Offerer {
    pub fn reset(&mut self) {
        *self = Self { open: std::mem::take(&mut self.open), ..Self::default() };
    }

    pub fn dealt_with(&mut self, offers: usize) {
        self.dealt_with += offers;
    }

    pub fn release(&mut self) {
        self.released = true;
    }

    pub fn is_finished(&self, side: &Side) -> bool {
        self.start == side.receipt.len
    }

    pub fn advance(&mut self, side: &Side, wire: &mut Wire) -> Result<bool> {
        let offered = match side.payload.keys.as_ref().filter(|_| reach(side, wire) == Reach::Remote) {
            _ if self.released => false,
            Some(keys) => self.offer_runs(side, wire, keys.remote_key())?,
            None => self.offer_slots(side, wire)?,
        };
        let Some(Offer { len, slot }) = (!offered && self.dealt_with > 0).then(|| self.open.pop_front()).flatten()
        else {
            return Ok(offered);
        };
        let (at, tally) = (self.start, &wire.tally);
        (self.start, self.dealt_with) = (at + len, self.dealt_with - 1);
        let Some(slot) = slot else {
            if side.sending { &tally.zero_copy_bytes } else { &tally.zero_copy_received_bytes }.add(len);
            return Ok(true);
        };
        let stored = if side.sending { Ok(()) } else { side.store(at, (slot.region(), 0), len, tally) };
        wire.verbs(side.receipt.peer).offered.give(slot);
        stored.map(|()| true)
    }

    fn may_open(&self, side: &Side) -> bool {
        self.end < side.receipt.len && self.open.len() < OPEN_OFFERS
    }

    fn offer_runs(&mut self, side: &Side, wire: &mut Wire, key: u32) -> Result<bool> {
        if !self.may_open(side) {
            return Ok(false);
        }
        let (mut ranges, mut count) = ([[0; 2]; RANGES], 0);
        let len = side.payload.region.each_run(self.end..side.receipt.len, |address, len| {
            ranges[count] = [address.expose_provenance(), len];
            count += 1;
            if count == RANGES { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        let sent = send_offer(side, wire, key, &ranges[..count], false)?;
        if sent {
            self.open.push_back(Offer { len, slot: None });
            self.end += len;
        }
        Ok(sent)
    }

    /// A receiver offers all the slots that it may have in one packet. A sender offers each as soon as it is packed.
    fn offer_slots(&mut self, side: &Side, wire: &mut Wire) -> Result<bool> {
        while self.may_open(side) && !(side.sending && self.unsent > 0) {
            let len = slot_len(side).min(side.receipt.len - self.end);
            let fits = self.end + len - self.start <= MOST_STAGED;
            let Some(slot) = fits.then(|| wire.verbs(side.receipt.peer).offered.take(len)).flatten() else { break };
            if side.sending {
                copy((slot.region(), 0), (&side.payload.region, self.end), len);
                wire.tally.staged_bytes.add(len);
            }
            self.open.push_back(Offer { len, slot: Some(slot) });
            (self.end, self.unsent) = (self.end + len, self.unsent + 1);
        }
        if self.unsent == 0 {
            return Ok(false);
        }
        let mut ranges = [[0; 2]; OPEN_OFFERS];
        for (range, Offer { len, slot }) in ranges.iter_mut().zip(self.open.range(self.open.len() - self.unsent..)) {
            *range = [slot.as_ref().map_or(0, |slot| slot.address().expose_provenance()), *len];
        }
        let key = wire.verbs(side.receipt.peer).offered.remote_key;
        let sent = send_offer(side, wire, key, &ranges[..self.unsent], true)?;
        self.unsent *= usize::from(!sent);
        Ok(sent)
    }

    /// Returns whether the peer is done with this side's memory, and then gives back the slots.
    pub fn wind_down(&mut self, side: &Side, wire: &mut Wire) -> bool {
        let quiet = self.released || self.dealt_with + self.unsent >= self.open.len();
        if quiet {
            self.open
                .drain(..)
                .filter_map(|offer| offer.slot)
                .for_each(|slot| wire.verbs(side.receipt.peer).offered.give(slot));
        }
        quiet
    }
}

/// With `apart`, each range is an offer of its own.
fn send_offer(side: &Side, wire: &mut Wire, key: u32, ranges: &[[usize; 2]], apart: bool) -> Result<bool> {
    let (header, list) =
        (Header { tag: key.into(), len: apart.into(), ..side.header(OFFER) }, bytemuck::cast_slice(ranges));
    wire.send(side.receipt.peer, header, list.len(), &mut |room| room.copy_from_slice(list))
}

/// What is left of an offered range.
struct Piece {
    address: u64,
    len: usize,
    key: u32,
    ends_offer: bool,
}

/// One chain of work requests.
struct Batch {
    slot: Option<Staged>,
    /// Its stretch of the stream.
    range: std::ops::Range<usize>,
    /// The offers that it finishes.
    offers: usize,
}

/// The side that posts the reads or the writes.
#[derive(Default)]
pub(super) struct Mover {
    position: usize,
    remote: VecDeque<Piece>,
    /// A window's memory, whose runs stand in for offers.
    pub exposed: Option<Remote>,
    posted: VecDeque<Batch>,
    /// How many of the posted batches have completed.
    completed: usize,
    /// Finished offers that the peer has yet to hear of.
    unreported: usize,
    chain: Chain,
}

impl Mover {
    pub fn reset(&mut self) {
        let Self { mut remote, posted, chain, .. } = std::mem::take(self);
        remote.clear();
        *self = Self { remote, posted, chain, ..Self::default() };
    }

    pub fn take_offer(&mut self, header: &Header, payload: &[u8]) {
        let mut ranges = payload.chunks_exact(16).map(bytemuck::pod_read_unaligned::<[u64; 2]>).peekable();
        while let Some([address, len]) = ranges.next() {
            self.remote.push_back(Piece {
                address,
                len: len as usize,
                key: header.tag as u32,
                ends_offer: header.len == 1 || ranges.peek().is_none(),
            });
        }
    }

    pub fn complete(&mut self) {
        self.completed += 1;
    }

    pub fn release(&mut self) {
        self.completed = self.posted.len();
    }

    pub fn is_finished(&self, side: &Side) -> bool {
        self.position == side.receipt.len && self.posted.is_empty() && self.unreported == 0
    }

    fn retire(&mut self, side: &Side, wire: &mut Wire) {
        for Batch { slot, range, offers } in self.posted.drain(..std::mem::take(&mut self.completed)) {
            if let Some(slot) = slot {
                if !side.sending && side.error.is_none() {
                    copy((&side.payload.region, range.start), (slot.region(), 0), range.len());
                }
                wire.verbs(side.receipt.peer).outgoing.give(slot);
            }
            self.unreported += offers;
        }
    }

    pub fn advance(&mut self, side: &Side, wire: &mut Wire) -> Result<bool> {
        self.retire(side, wire);
        // While reads are under way, one notice does for two offers.
        let is_due = self.unreported > usize::from(!self.posted.is_empty());
        if is_due && wire.send_empty(side.receipt.peer, Header { len: self.unreported as u64, ..side.header(DONE) })? {
            self.unreported = 0;
            return Ok(true);
        }
        if let Some(Remote { region, key }) = self.exposed.as_ref().filter(|_| self.remote.is_empty()) {
            region.each_run(self.position..region.len(), |address, len| {
                self.remote.push_back(Piece { address: address.addr() as u64, len, key: *key, ends_offer: false });
                if self.remote.len() == RANGES { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            });
        }
        if self.remote.is_empty() { Ok(false) } else { self.post(side, wire) }
    }

    /// Walks the local runs and the remote ranges together, and starts a new request at each range.
    /// `local` holds the stream from `base` on. Returns whether the chain ends an offer.
    fn build(&mut self, (local, base): Place, lkey: u32, room: &Room) -> bool {
        let Chain { requests, list } = &mut self.chain;
        requests.clear();
        list.clear();
        while let Some(remote) = self.remote.front_mut() {
            let (at, first) = (self.position - base, list.len());
            let wanted = remote.len.min(room.max_message).min(local.len() - at);
            let len = gather(local, at..at + wanted, room.max_sge, list, Sge::under(lkey));
            requests.push(WorkRequest { address: remote.address, key: remote.key, entries: first..list.len() });
            (remote.address, remote.len, self.position) =
                (remote.address + len as u64, remote.len - len, self.position + len);
            // A chain stops at the end of an offer, so that the peer gets each slot back as soon as it can.
            if remote.len == 0 && self.remote.pop_front().is_some_and(|remote| remote.ends_offer) {
                return true;
            } else if requests.len() == room.requests || at + len == local.len() {
                break;
            }
        }
        false
    }

    fn post(&mut self, side: &Side, wire: &mut Wire) -> Result<bool> {
        let (peer, region, start) = (side.receipt.peer, &side.payload.region, self.position);
        let direct = side.payload.keys.as_ref().filter(|_| reach(side, wire) > Reach::Staged);
        let verbs = wire.verbs(side.receipt.peer);
        let room = verbs.room(peer, !side.sending)?;
        let (slot, ends_offer) = match direct {
            _ if room.requests == 0 => return Ok(false),
            Some(keys) => (None, self.build((region, 0), keys.local_key(), &room)),
            None => {
                let Some(slot) = verbs.slot_for(peer, slot_len(side).min(side.receipt.len - start)) else {
                    return Ok(false);
                };
                let ends_offer = self.build((slot.region(), start), verbs.outgoing.local_key, &room);
                (Some(slot), ends_offer)
            }
        };
        let (range, tally) = (start..self.position, &wire.tally);
        match &slot {
            Some(slot) => {
                if side.sending {
                    copy((slot.region(), 0), (region, start), range.len());
                }
                tally.staged_bytes.add(range.len());
            }
            None if side.sending => tally.zero_copy_bytes.add(range.len()),
            None => tally.zero_copy_received_bytes.add(range.len()),
        }
        // A mark on the last write lets the peer finish and leave, and an acknowledgement that was lost
        // would then never come. So a side that has to wait for its completion reports that one afterwards.
        let waits = slot.is_none() || self.exposed.is_some();
        let is_marked = side.sending && ends_offer && !(waits && range.end == side.receipt.len);
        let hold = match slot {
            Some(slot) if !waits => Hold::Slot(slot),
            slot => {
                self.posted.push_back(Batch { slot, range, offers: usize::from(ends_offer && !is_marked) });
                Hold::Token(side.own)
            }
        };
        let mark = is_marked.then_some(index(side.remote) as u32);
        // SAFETY: the link holds the slot. Or the transfer holds it and the keys, and is not done until
        // the batch has completed or the link has let go. Its call does not end before that.
        unsafe { wire.verbs(side.receipt.peer).post(peer, !side.sending, &mut self.chain, mark, hold) }?;
        if is_marked {
            wire.count_packet(peer);
        }
        Ok(true)
    }

    /// Returns whether the device is done with this side's memory.
    pub fn wind_down(&mut self, side: &Side, wire: &mut Wire) -> bool {
        self.retire(side, wire);
        self.posted.is_empty()
    }
}
