//! Which transfers get a turn, so that a turn costs the same however many there are.
//!
//! A transfer that only a packet can move gets no turn until that comes. Those that wait for room in a link
//! or a pool take turns a few at a time, since any of them can use what comes free.

use std::collections::{HashMap, VecDeque};

use super::credits::Account;
use super::packet::TransferId;
use super::table::{Table, find};
use super::transfer::Phase;
use super::wire::Wire;
use super::{finished, index};

/// The most waiting transfers that are tried in one turn.
const TRIED: usize = 64;

/// Transfers are named by their ids, since one may have gone before its turn comes.
#[derive(Default)]
pub(super) struct Turns {
    /// Those for which something has happened.
    woken: VecDeque<TransferId>,
    waiting: VecDeque<TransferId>,
    /// For each peer, the sends whose first packet has yet to go, in order. Only the first gets turns.
    lines: HashMap<usize, VecDeque<TransferId>>,
    in_line: usize,
}

impl Turns {
    #[inline]
    pub fn wake(&mut self, id: TransferId) {
        if self.woken.back() != Some(&id) {
            self.woken.push_back(id);
        }
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.woken.is_empty() && self.waiting.is_empty()
    }

    /// Whether a new send would overtake none.
    #[inline]
    pub fn is_clear(&self, peer: usize) -> bool {
        self.in_line == 0 || self.has_no_line(peer)
    }

    fn has_no_line(&self, peer: usize) -> bool {
        self.lines.get(&peer).is_none_or(VecDeque::is_empty)
    }

    fn join_line(&mut self, peer: usize, id: TransferId) {
        self.lines.entry(peer).or_default().push_back(id);
        self.in_line += 1;
    }
}

impl Table {
    /// Gives a new transfer its first turn, unless it is a send that has to wait behind others.
    pub fn activate(&mut self, id: TransferId, wire: &mut Wire) {
        let transfer = &self.transfers[index(id)];
        let (peer, is_send) = (transfer.side.receipt.peer, matches!(transfer.phase, Phase::Announcing));
        if !is_send || self.turns.is_clear(peer) {
            self.advance(id, wire);
        }
        if matches!(self.transfers[index(id)].phase, Phase::Announcing) {
            self.turns.join_line(peer, id);
        }
    }

    /// Gives one transfer a turn, and returns whether it got anywhere.
    fn advance(&mut self, id: TransferId, wire: &mut Wire) -> bool {
        let Some(transfer) = find(&mut self.transfers, id) else { return false };
        let (peer, was_in_line) = (transfer.side.receipt.peer, matches!(transfer.phase, Phase::Announcing));
        let moved = transfer.advance(wire, &mut self.spares, &mut self.replies);
        transfer.has_moved = moved;
        if moved && matches!(transfer.phase, Phase::Done) {
            finished::note(transfer.place);
        }
        if transfer.needs_turns() && !std::mem::replace(&mut transfer.is_waiting, true) {
            self.turns.waiting.push_back(id);
        }
        if transfer.side.error.is_some() && moved {
            self.faults.store(true, std::sync::atomic::Ordering::Relaxed);
        }
        if was_in_line && self.turns.in_line > 0 {
            self.move_line(peer);
        }
        moved
    }

    /// Drops the sends that have left the head of a peer's line, and wakes the next.
    fn move_line(&mut self, peer: usize) {
        let Some(line) = self.turns.lines.get_mut(&peer) else { return };
        let mut has_left =
            |&&id: &&TransferId| find(&mut self.transfers, id).is_none_or(|it| !matches!(it.phase, Phase::Announcing));
        let count = line.iter().take_while(&mut has_left).count();
        line.drain(..count);
        self.turns.in_line -= count;
        self.turns.woken.extend(line.front().filter(|_| count > 0));
    }

    pub fn advance_all(&mut self, wire: &mut Wire) -> bool {
        let mut moved = false;
        // A halo's messages often share cache lines, so none is always the first to get the room that comes free.
        let first = self.turns.waiting.front().and_then(|&id| find(&mut self.transfers, id));
        let message = first.filter(|it| Account::of(it.envelope.context) == Account::Messages);
        if message.is_some_and(|it| std::mem::take(&mut it.has_moved)) {
            self.turns.waiting.rotate_left(1);
        }
        for _ in 0..self.turns.waiting.len().min(TRIED) {
            let Some(id) = self.turns.waiting.pop_front() else { break };
            if let Some(transfer) = find(&mut self.transfers, id) {
                transfer.is_waiting = false;
                self.turns.wake(id);
            }
        }
        while let Some(id) = self.turns.woken.pop_front() {
            moved |= self.advance(id, wire);
        }
        self.replies.retain(|&(path, packet)| wire.send_empty(path, packet) == Ok(false));
        moved
    }
}
