//! Rendezvous by reads and writes: the side that posts them, on the ranges that the [offerer](super::offerer) names.

use std::collections::VecDeque;
use std::ops::{ControlFlow, Range};

use super::offerer::{RANGES, reach, slot_len};
use super::packet::DONE;
use super::side::Side;
use super::wire::Wire;
use super::{Remote, index};
use crate::convertor::{Place, copy};
use crate::error::Result;
use crate::sge::{Reach, Sge, gather};
use crate::transport::{Chain, Header, Hold, Room, Staged, WorkRequest};

/// What is left of an offered range, which holds the stream from position `at` on.
struct Piece {
    at: usize,
    address: u64,
    len: usize,
    key: u32,
    ends_offer: bool,
}

/// One chain of work requests.
struct Batch {
    slot: Option<Staged>,
    /// Its stretch of the stream.
    range: Range<usize>,
    /// The offers that it finishes.
    offers: usize,
}

/// The work on one path.
#[derive(Default)]
struct Moves {
    remote: VecDeque<Piece>,
    posted: VecDeque<Batch>,
    /// How many of the posted batches have completed.
    completed: usize,
    /// Finished offers that the peer has yet to hear of.
    unreported: usize,
    has_had_offer: bool,
}

#[derive(Default)]
pub(super) struct Mover {
    /// How much of the stream has been posted.
    posted: usize,
    paths: Vec<Moves>,
    /// A window's memory, whose runs stand in for offers on the first path.
    pub exposed: Option<Remote>,
    chain: Chain,
}

impl Mover {
    /// Makes it ready for a transfer, with the memory that it had for the last.
    pub fn reset(&mut self, paths: usize) {
        (self.posted, self.exposed) = (0, None);
        self.paths.resize_with(paths, Moves::default);
        for path in &mut self.paths {
            let Moves { mut remote, posted, .. } = std::mem::take(path);
            remote.clear();
            *path = Moves { remote, posted, ..Moves::default() };
        }
    }

    pub fn take_offer(&mut self, path: usize, header: &Header, payload: &[u8]) {
        let (moves, mut at, key) = (&mut self.paths[path], header.signature as usize, header.tag as u32);
        let mut ranges = payload.chunks_exact(16).map(bytemuck::pod_read_unaligned::<[u64; 2]>).peekable();
        while let Some([address, len]) = ranges.next() {
            let ends_offer = header.len == 1 || ranges.peek().is_none();
            moves.remote.push_back(Piece { at, address, len: len as usize, key, ends_offer });
            at += len as usize;
        }
        moves.has_had_offer = true;
    }

    /// The paths on which the peer has made offers.
    pub fn paths_with_offers(&self) -> impl Iterator<Item = usize> {
        (0..self.paths.len()).filter(|&path| self.paths[path].has_had_offer)
    }

    pub fn complete(&mut self, path: usize) {
        self.paths[path].completed += 1;
    }

    pub fn release(&mut self) {
        self.paths.iter_mut().for_each(|moves| moves.completed = moves.posted.len());
    }

    pub fn is_finished(&self, side: &Side) -> bool {
        self.posted == side.receipt.len && self.paths.iter().all(|it| it.posted.is_empty() && it.unreported == 0)
    }

    fn retire(&mut self, side: &Side, wire: &mut Wire) {
        for (path, moves) in self.paths.iter_mut().enumerate() {
            for Batch { slot, range, offers } in moves.posted.drain(..std::mem::take(&mut moves.completed)) {
                if let Some(slot) = slot {
                    if !side.sending && side.error.is_none() {
                        copy((&side.payload.region, range.start), (slot.region(), 0), range.len());
                    }
                    wire.remote((side.receipt.peer, path)).outgoing().give(slot);
                }
                moves.unreported += offers;
            }
        }
    }

    pub fn advance(&mut self, side: &Side, wire: &mut Wire) -> Result<bool> {
        self.retire(side, wire);
        if let Some(Remote { region, key }) = self.exposed.as_ref().filter(|_| self.paths[0].remote.is_empty()) {
            let (remote, mut at) = (&mut self.paths[0].remote, self.posted);
            region.each_run(at..region.len(), |address, len| {
                remote.push_back(Piece { at, address: address.addr() as u64, len, key: *key, ends_offer: false });
                at += len;
                if remote.len() == RANGES { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            });
        }
        let (mut any, is_alone) = (false, self.paths.len() == 1);
        for path in 0..self.paths.len() {
            let moves = &mut self.paths[path];
            // While reads are under way, one notice does for two offers, unless the peer steers by them.
            let is_due = moves.unreported > usize::from(is_alone && !moves.posted.is_empty());
            let done = Header { len: moves.unreported as u64, ..side.header(DONE) };
            if is_due && wire.send_empty((side.receipt.peer, path), done)? {
                (moves.unreported, any) = (0, true);
            } else if let Some(start) = moves.remote.front().map(|next| next.at) {
                any |= self.post(side, wire, path, start)?;
            }
        }
        Ok(any)
    }

    /// Walks the local runs and the remote ranges together, and starts a new request at each range.
    /// `local` holds the stream from `base` on. Returns the chain's bytes, and whether it ends an offer.
    fn build(&mut self, path: usize, (local, base): Place, lkey: u32, room: &Room) -> (usize, bool) {
        let (Chain { requests, list }, pieces, mut bytes) = (&mut self.chain, &mut self.paths[path].remote, 0);
        requests.clear();
        list.clear();
        while let Some(remote) = pieces.front_mut() {
            let (at, first) = (remote.at - base, list.len());
            let wanted = remote.len.min(room.max_message).min(local.len() - at);
            let len = gather(local, at..at + wanted, room.max_sge, list, Sge::under(lkey));
            requests.push(WorkRequest { address: remote.address, key: remote.key, entries: first..list.len() });
            (remote.address, remote.len, remote.at) = (remote.address + len as u64, remote.len - len, remote.at + len);
            bytes += len;
            // A chain stops at the end of an offer, so that the peer gets each slot back as soon as it can.
            if remote.len == 0 && pieces.pop_front().is_some_and(|remote| remote.ends_offer) {
                return (bytes, true);
            } else if requests.len() == room.requests || at + len == local.len() {
                break;
            }
        }
        (bytes, false)
    }

    fn post(&mut self, side: &Side, wire: &mut Wire, path: usize, start: usize) -> Result<bool> {
        let (peer, region) = (side.receipt.peer, &side.payload.region);
        let direct = side.payload.keys.on(wire.link_of((peer, path))).filter(|_| reach(side, wire) > Reach::Staged);
        let link = wire.remote((peer, path));
        let room = link.room(peer, !side.sending)?;
        let (slot, (len, ends_offer)) = match direct {
            _ if room.requests == 0 => return Ok(false),
            Some(keys) => (None, self.build(path, (region, 0), keys.local_key(), &room)),
            None => {
                let Some(slot) = link.slot_for(peer, slot_len(side).min(side.receipt.len - start)) else {
                    return Ok(false);
                };
                let built = self.build(path, (slot.region(), start), link.outgoing().local_key, &room);
                (Some(slot), built)
            }
        };
        let (range, tally) = (start..start + len, &wire.tally);
        self.posted += len;
        match &slot {
            Some(slot) => {
                if side.sending {
                    copy((slot.region(), 0), (region, start), len);
                }
                tally.staged_bytes.add(len);
            }
            None if side.sending => tally.zero_copy_bytes.add(len),
            None => tally.zero_copy_received_bytes.add(len),
        }
        // A mark on a path's last write lets the peer finish and leave, and an acknowledgement that was lost would then
        // never come. So a side that has to wait for its completion reports that one afterwards.
        let waits = slot.is_none() || self.exposed.is_some();
        let may_be_last = range.end == side.receipt.len || self.paths.len() > 1;
        let is_marked = side.sending && ends_offer && !(waits && may_be_last);
        let hold = match slot {
            Some(slot) if !waits => Hold::Slot(slot),
            slot => {
                self.paths[path].posted.push_back(Batch { slot, range, offers: usize::from(ends_offer && !is_marked) });
                Hold::Token(side.own)
            }
        };
        let mark = is_marked.then_some(index(side.remote) as u32);
        // SAFETY: the link holds the slot. Or the transfer holds it and the keys, and is not done until
        // the batch has completed or the link has let go. Its call does not end before that.
        unsafe { wire.remote((peer, path)).post(peer, !side.sending, &mut self.chain, mark, hold) }?;
        if is_marked {
            wire.count_packet(peer);
        }
        Ok(true)
    }

    /// Returns whether the devices are done with this side's memory.
    pub fn wind_down(&mut self, side: &Side, wire: &mut Wire) -> bool {
        self.retire(side, wire);
        self.paths.iter().all(|moves| moves.posted.is_empty())
    }
}
