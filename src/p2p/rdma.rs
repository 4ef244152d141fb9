//! Rendezvous by RDMA. One side offers ranges of memory, and the other reads or writes them.
//!
//! A work request has one remote range and a list of local ones. So the side with the longer
//! pieces offers, and the side with the shorter runs fills the lists. A side whose runs are too
//! short for either stages, in slots that count as long pieces.

use std::collections::VecDeque;
use std::ops::ControlFlow;

use super::Remote;
use super::packet::{DONE, OFFER};
use super::transfer::{Phase, Side};
use super::wire::Wire;
use crate::error::Result;
use crate::sge::{Reach, Sge, gather};
use crate::transport::Header;
use crate::transport::verbs::{Request, Slot};

/// The offers that may be open at once, which lets packing and reducing overlap with the wire.
const OPEN_OFFERS: usize = 4;
/// The ranges in one offer.
const RANGES: usize = 128;

fn reach(side: &Side, wire: &Wire) -> Reach {
    match side.payload.keys {
        Some(_) if side.fold.is_none() => wire.policy.reach(side.payload.region.layout()),
        _ => Reach::Staged,
    }
}

/// The length of the pieces that a sender could offer, or 0 if it would rather write.
pub(super) fn piece(side: &Side, wire: &mut Wire) -> usize {
    match reach(side, wire) {
        _ if !wire.verbs().can_read() => 0,
        Reach::Remote => side.payload.region.mean_run(),
        Reach::Staged => wire.verbs().offered.slot_len().min(side.receipt.len),
        Reach::Local => 0,
    }
}

/// Whether a receiver should read the sender's pieces, and not offer its own.
pub(super) fn should_pull(side: &Side, piece: usize, wire: &mut Wire) -> bool {
    let fewer_requests = piece > side.payload.region.mean_run().min(side.receipt.len);
    wire.verbs().can_read()
        && match reach(side, wire) {
            Reach::Staged => false,
            Reach::Local => piece > 0,
            Reach::Remote => fewer_requests,
        }
}

/// The states of finished transfers, kept for their allocations.
#[derive(Default)]
pub(super) struct Spares {
    offerers: Vec<Offerer>,
    movers: Vec<Mover>,
}

impl Spares {
    pub fn offerer(&mut self) -> Offerer {
        let open = self.offerers.pop().map_or_else(|| VecDeque::with_capacity(OPEN_OFFERS), |used| used.open);
        Offerer { open, ..Offerer::default() }
    }

    pub fn mover(&mut self) -> Mover {
        let Mover { mut remote, posted, requests, list, .. } = self.movers.pop().unwrap_or_default();
        remote.clear();
        Mover { remote, posted, requests, list, ..Mover::default() }
    }

    /// Takes a state that has finished or wound down.
    pub fn keep(&mut self, phase: Phase) {
        match phase {
            Phase::Offering(offerer) => self.offerers.push(offerer),
            Phase::Moving(mover) => self.movers.push(Mover { exposed: None, ..mover }),
            _ => {}
        }
    }
}

struct Offer {
    len: usize,
    slot: Option<Slot>,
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
    /// A slot that is ready, and whose offer has yet to go.
    prepared: Option<Slot>,
    /// The peer will touch none of the offers again.
    released: bool,
}

impl Offerer {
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
        let room = self.end < side.receipt.len && self.open.len() < OPEN_OFFERS && !self.released;
        if room && self.offer(side, wire)? {
            return Ok(true);
        }
        let Some(Offer { len, slot }) = (self.dealt_with > 0).then(|| self.open.pop_front()).flatten() else {
            return Ok(false);
        };
        let (at, tally) = (self.start, wire.tally.clone());
        (self.start, self.dealt_with) = (at + len, self.dealt_with - 1);
        let Some(slot) = slot else {
            if side.sending { &tally.zero_copy_bytes } else { &tally.zero_copy_received_bytes }.add(len);
            return Ok(true);
        };
        let pool = &mut wire.verbs().offered;
        let stored = if side.sending {
            Ok(())
        } else {
            pool.with_region(&slot, |staged| side.store(at, (staged, 0), len, &tally))
        };
        pool.give(slot);
        stored.map(|()| true)
    }

    fn offer(&mut self, side: &Side, wire: &mut Wire) -> Result<bool> {
        let (region, rest) = (&side.payload.region, self.end..side.receipt.len);
        let (mut ranges, mut count) = ([[0usize; 2]; RANGES], 0);
        let key = match &side.payload.keys {
            Some(keys) if reach(side, wire) == Reach::Remote => {
                region.each_run(rest, |address, len| {
                    ranges[count] = [address.expose_provenance(), len];
                    count += 1;
                    if count == RANGES { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
                });
                keys.remote_key()
            }
            _ => {
                let (tally, pool) = (wire.tally.clone(), &mut wire.verbs().offered);
                let len = rest.len().min(pool.slot_len() - pool.slot_len() % side.unit());
                if self.prepared.is_none() {
                    self.prepared = pool.take();
                    if let Some(slot) = self.prepared.as_ref().filter(|_| side.sending) {
                        pool.with_region(slot, |staged| crate::convertor::copy((staged, 0), (region, rest.start), len));
                        tally.staged_bytes.add(len);
                    }
                }
                let Some(slot) = &self.prepared else { return Ok(false) };
                (ranges[0], count) = ([pool.address(slot).expose_provenance(), len], 1);
                pool.keys().remote_key()
            }
        };
        let (header, list) = (Header { tag: key.into(), ..side.header(OFFER) }, bytemuck::cast_slice(&ranges[..count]));
        if !wire.send(side.receipt.peer, header, list.len(), &mut |room| room.copy_from_slice(list))? {
            return Ok(false);
        }
        let len = ranges[..count].iter().map(|range| range[1]).sum();
        self.open.push_back(Offer { len, slot: self.prepared.take() });
        self.end += len;
        Ok(true)
    }

    /// Returns whether the peer is done with this side's memory, and then gives back the slots.
    pub fn wind_down(&mut self, wire: &mut Wire) -> bool {
        let quiet = self.released || self.dealt_with == self.open.len();
        if quiet {
            let slots = self.open.drain(..).filter_map(|offer| offer.slot).chain(self.prepared.take());
            slots.for_each(|slot| wire.verbs().offered.give(slot));
        }
        quiet
    }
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
    slot: Option<Slot>,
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
    requests: Vec<Request>,
    list: Vec<Sge>,
}

impl Mover {
    pub fn take_offer(&mut self, header: &Header, payload: &[u8]) {
        let mut ranges = payload.chunks_exact(16).map(bytemuck::pod_read_unaligned::<[u64; 2]>).peekable();
        while let Some([address, len]) = ranges.next() {
            self.remote.push_back(Piece {
                address,
                len: len as usize,
                key: header.tag as u32,
                ends_offer: ranges.peek().is_none(),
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
                let pool = &mut wire.verbs().private;
                if !side.sending && side.error.is_none() {
                    pool.with_region(&slot, |staged| {
                        crate::convertor::copy((&side.payload.region, range.start), (staged, 0), range.len())
                    });
                }
                pool.give(slot);
            }
            self.unreported += offers;
        }
    }

    /// The peer hears of an offer only when its requests have completed. Otherwise it could finish
    /// and leave while an acknowledgement was still to be resent.
    pub fn advance(&mut self, side: &Side, wire: &mut Wire) -> Result<bool> {
        self.retire(side, wire);
        let header = Header { len: self.unreported as u64, ..side.header(DONE) };
        if self.unreported > 0 && wire.send_empty(side.receipt.peer, header)? {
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
    fn post(&mut self, side: &Side, wire: &mut Wire) -> Result<bool> {
        let (peer, region, tally) = (side.receipt.peer, &side.payload.region, wire.tally.clone());
        let direct = side.payload.keys.as_ref().filter(|_| reach(side, wire) > Reach::Staged);
        let verbs = wire.verbs();
        let room = verbs.room(peer, !side.sending)?;
        if room.requests == 0 {
            return Ok(false);
        }
        let slot = if direct.is_none() { verbs.private.take() } else { None };
        let most = match (&slot, direct) {
            (Some(_), _) => verbs.private.slot_len(),
            (None, Some(_)) => usize::MAX,
            (None, None) => return Ok(false),
        };
        let (start, mut offers) = (self.position, 0);
        self.requests.clear();
        self.list.clear();
        while let Some(remote) = self.remote.front_mut() {
            let (done, first) = (self.position - start, self.list.len());
            let wanted = remote.len.min(room.max_message).min(most - done);
            let len = match (&slot, direct) {
                (Some(slot), _) => verbs.private.with_region(slot, |staged| {
                    gather(staged, done..done + wanted, verbs.private.keys().local_key(), 1, &mut self.list)
                }),
                (None, keys) => {
                    let key = keys.map_or(0, |keys| keys.local_key());
                    gather(region, self.position..self.position + wanted, key, room.max_sge, &mut self.list)
                }
            };
            self.requests.push(Request { address: remote.address, key: remote.key, entries: first..self.list.len() });
            (remote.address, remote.len, self.position) =
                (remote.address + len as u64, remote.len - len, self.position + len);
            if remote.len == 0 {
                offers += usize::from(remote.ends_offer);
                self.remote.pop_front();
            }
            // A chain stops at the end of an offer, so that the peer gets each slot back as soon as it can.
            if offers > 0 || self.requests.len() == room.requests || done + len == most {
                break;
            }
        }
        let len = self.position - start;
        match &slot {
            Some(slot) => {
                if side.sending {
                    verbs.private.with_region(slot, |staged| crate::convertor::copy((staged, 0), (region, start), len));
                }
                tally.staged_bytes.add(len);
            }
            None if side.sending => tally.zero_copy_bytes.add(len),
            None => tally.zero_copy_received_bytes.add(len),
        }
        self.posted.push_back(Batch { slot, range: start..self.position, offers });
        // SAFETY: the transfer holds the keys and the slot, and is not done until the batch has
        // completed or the link has let go. Its call does not end before that.
        unsafe { verbs.post(peer, !side.sending, &self.requests, &mut self.list, side.own) }.map(|()| true)
    }

    /// Returns whether the device is done with this side's memory.
    pub fn wind_down(&mut self, side: &Side, wire: &mut Wire) -> bool {
        self.retire(side, wire);
        self.posted.is_empty()
    }
}
