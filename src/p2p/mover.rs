//! Rendezvous by reads and writes: the side that posts them, on the ranges that the [offerer](super::offerer) names.

use std::collections::VecDeque;
use std::ops::{ControlFlow, Range};

use super::offerer::{RANGES, reach, slot_len};
use super::packet::{RANGE, Reply};
use super::side::LocalSide;
use super::wire::Wire;
use super::{Remote, index};
use crate::convertor::{Place, copy};
use crate::error::Result;
use crate::sge::{Reach, Sge, gather};
use crate::transport::{Chain, Hold, Move, Room, Staged, WorkRequest};

/// No chain is longer, so that a path which works shows its headway.
const LONGEST_CHAIN: usize = 4 << 20;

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
    /// The length of the offer that it finishes, or 0, and whether its mark tells the peer so.
    offer: usize,
    is_marked: bool,
}

/// The work on one path.
#[derive(Default)]
struct Moves {
    remote: VecDeque<Piece>,
    posted: VecDeque<Batch>,
    /// How many of the posted batches have completed.
    completed: usize,
    /// What has been posted of the offer under way.
    begun: usize,
    /// Finished offers that the peer has yet to hear of, and their bytes.
    unreported: (usize, usize),
    has_had_offer: bool,
}

#[derive(Default)]
pub(super) struct Mover {
    /// How much of the stream has been posted.
    posted: usize,
    paths: Vec<Moves>,
    /// A window's memory, whose runs stand in for offers on the first path.
    pub exposed: Option<Remote>,
    /// Whether an access to a window has lost that path.
    pub is_interrupted: bool,
    chain: Chain,
}

impl Mover {
    /// Makes it ready for a transfer, with the memory that it had for the last.
    pub fn reset(&mut self, paths: usize) {
        (self.posted, self.exposed, self.is_interrupted) = (0, None, false);
        self.paths.resize_with(paths, Moves::default);
        for path in &mut self.paths {
            let Moves { mut remote, posted, .. } = std::mem::take(path);
            remote.clear();
            *path = Moves { remote, posted, ..Moves::default() };
        }
    }

    pub fn take_offer(&mut self, path: usize, (mut at, key, are_apart): (usize, u32, bool), payload: &[u8]) {
        let moves = &mut self.paths[path];
        let mut ranges = payload.chunks_exact(RANGE).map(bytemuck::pod_read_unaligned::<[u64; 2]>).peekable();
        while let Some([address, len]) = ranges.next() {
            let ends_offer = are_apart || ranges.peek().is_none();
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

    /// Whether every write of a message has been posted. Its receiver can then finish and leave.
    pub fn has_written_all(&self, side: &LocalSide) -> bool {
        side.sending && self.exposed.is_none() && self.posted == side.receipt.len
    }

    /// Takes all that was posted for complete. The paths have been silenced.
    pub fn stop_waiting(&mut self) {
        self.paths.iter_mut().for_each(|moves| moves.completed = moves.posted.len());
    }

    pub fn has_posted(&self) -> bool {
        self.paths.iter().any(|moves| !moves.posted.is_empty())
    }

    /// Forgets every offer that the peer will not hear of as dealt with, since it will make those again. The paths have
    /// been silenced, and so many of the latest `marks` on each did not arrive. Returns how much of the stream is done.
    pub fn roll_back(&mut self, side: &LocalSide, wire: &mut Wire, marks: impl Fn(usize) -> usize) -> usize {
        self.retire(side, wire);
        self.is_interrupted |= self.exposed.is_some() && !self.is_finished(side);
        for (path, moves) in self.paths.iter_mut().enumerate() {
            let (Moves { posted, begun, unreported, .. }, mut lost) = (std::mem::take(moves), marks(path));
            self.posted -= begun + unreported.1;
            for Batch { slot, offer, is_marked, .. } in posted.into_iter().rev() {
                self.posted -= if !is_marked || lost > 0 { offer } else { 0 };
                lost = lost.saturating_sub(is_marked.into());
                slot.into_iter().for_each(|slot| wire.remote((side.receipt.peer, path)).outgoing().give(slot));
            }
        }
        if self.exposed.is_some() {
            self.posted = side.receipt.len;
        }
        self.posted
    }

    pub fn is_finished(&self, side: &LocalSide) -> bool {
        self.posted == side.receipt.len && self.paths.iter().all(|it| it.posted.is_empty() && it.unreported.0 == 0)
    }

    fn retire(&mut self, side: &LocalSide, wire: &mut Wire) {
        for (path, moves) in self.paths.iter_mut().enumerate() {
            for Batch { slot, range, offer, is_marked } in moves.posted.drain(..std::mem::take(&mut moves.completed)) {
                if let Some(slot) = slot {
                    if !side.sending && side.error.is_none() {
                        copy((&side.payload.region, range.start), (slot.region(), 0), range.len());
                    }
                    wire.remote((side.receipt.peer, path)).outgoing().give(slot);
                }
                side.note_landed(range);
                if offer > 0 && !is_marked {
                    moves.unreported = (moves.unreported.0 + 1, moves.unreported.1 + offer);
                }
            }
        }
    }

    pub fn advance(&mut self, side: &LocalSide, wire: &mut Wire) -> Result<bool> {
        self.retire(side, wire);
        if self.exposed.is_some() && !wire.reaches_windows(side.receipt.peer) {
            self.roll_back(side, wire, |_| 0);
            return Ok(true);
        }
        if let Some(Remote { region, key }) = self.exposed.as_ref().filter(|_| self.paths[0].remote.is_empty()) {
            let (remote, mut at) = (&mut self.paths[0].remote, self.posted);
            region.each_run(at..region.len(), |address, len| {
                remote.push_back(Piece { at, address: address.addr() as u64, len, key: *key, ends_offer: false });
                at += len;
                if remote.len() == RANGES { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            });
        }
        let (mut any, is_alone) = (false, !wire.steers(side.receipt.peer));
        for path in 0..self.paths.len() {
            let moves = &mut self.paths[path];
            // While reads are under way, one notice does for two offers, unless the peer steers by them.
            let is_due = moves.unreported.0 > usize::from(is_alone && !moves.posted.is_empty());
            let done = side.reply(Reply::Done { offers: moves.unreported.0 });
            if is_due && wire.send_empty((side.receipt.peer, path), done)? {
                (moves.unreported, any) = ((0, 0), true);
            } else if let Some(start) = moves.remote.front().map(|next| next.at).filter(|&at| at < side.ready()) {
                any |= self.post(side, wire, path, start)?;
            }
        }
        Ok(any)
    }

    /// Walks the local runs and the remote ranges together, and starts a new request at each range.
    /// `local` holds the stream from `base` on, up to its `end`. Returns the chain's bytes, and whether it ends an offer.
    fn build(&mut self, path: usize, (local, base): Place, end: usize, lkey: u32, room: &Room) -> (usize, bool) {
        let (Chain { requests, list }, pieces, mut bytes) = (&mut self.chain, &mut self.paths[path].remote, 0);
        requests.clear();
        list.clear();
        while let Some(remote) = pieces.front_mut() {
            let (at, first) = (remote.at - base, list.len());
            let wanted = remote.len.min(room.max_message).min(end - at).min(LONGEST_CHAIN - bytes);
            let len = gather(local, at..at + wanted, room.max_sge, list, Sge::under(lkey));
            requests.push(WorkRequest { address: remote.address, key: remote.key, entries: first..list.len() });
            (remote.address, remote.len, remote.at) = (remote.address + len as u64, remote.len - len, remote.at + len);
            bytes += len;
            // A chain stops at the end of an offer, so that the peer gets each slot back as soon as it can.
            if remote.len == 0 && pieces.pop_front().is_some_and(|remote| remote.ends_offer) {
                return (bytes, true);
            } else if requests.len() == room.requests || at + len == end || bytes == LONGEST_CHAIN {
                break;
            }
        }
        (bytes, false)
    }

    fn post(&mut self, side: &LocalSide, wire: &mut Wire, path: usize, start: usize) -> Result<bool> {
        let (peer, region) = (side.receipt.peer, &side.payload.region);
        if !wire.peers.may_use(peer, path)? {
            return Ok(false);
        }
        let direct = side.payload.keys.on(wire.link_of((peer, path))).filter(|_| reach(side, wire) > Reach::Staged);
        let link = wire.remote((peer, path));
        let room = link.room(peer, !side.sending)?;
        let (slot, (len, ends_offer)) = match direct {
            _ if room.requests == 0 => return Ok(false),
            Some(keys) => (None, self.build(path, (region, 0), side.ready(), keys.local_key(), &room)),
            None => {
                let Some(slot) = link.slot_for(peer, slot_len(side).min(side.ready() - start)) else {
                    return Ok(false);
                };
                let built =
                    self.build(path, (slot.region(), start), slot.region().len(), link.outgoing().local_key, &room);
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
        let waits = slot.is_none() || !side.sending || self.exposed.is_some();
        let (is_marked, moves) = (side.sending && ends_offer, &mut self.paths[path]);
        moves.begun += len;
        let offer = if ends_offer { std::mem::take(&mut moves.begun) } else { 0 };
        let hold = match slot {
            Some(slot) if !waits => {
                Hold::Slot { slot, len, header: side.reply(Reply::Written { at: start, is_marked }).encode(0) }
            }
            slot => {
                moves.posted.push_back(Batch { slot, range, offer, is_marked });
                Hold::Token(side.own)
            }
        };
        let kind = match () {
            () if !side.sending => Move::Read,
            () if is_marked => Move::MarkedWrite(index(side.remote) as u32),
            // Word of an unmarked write may be replayed on another path, where nothing keeps it behind the bytes.
            () if wire.paths(peer) > 1 => Move::PlacedWrite,
            () => Move::Write,
        };
        // SAFETY: the link holds the slot. Or the transfer holds it and the keys, and is not done until
        // the batch has completed or the path has been silenced. Its call does not end before that.
        unsafe { wire.remote((peer, path)).post(peer, kind, &mut self.chain, hold) };
        if is_marked {
            wire.count_packet(peer);
        }
        Ok(true)
    }

    /// Returns whether the devices are done with this side's memory.
    pub fn wind_down(&mut self, side: &LocalSide, wire: &mut Wire) -> bool {
        if wire.is_silenced(side.receipt.peer) {
            self.stop_waiting();
        }
        self.retire(side, wire);
        !self.has_posted()
    }
}
