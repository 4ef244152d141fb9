//! Which transfer each arrival is for, and keeping what has come before its receive.

use std::sync::atomic::Ordering::Relaxed;

use super::credits::Account;
use super::failover::PathEvent;
use super::finished;
use super::packet::{Delivery, Opening, Packet, PathPacket, Reply};
use super::peer::{Directory, Early, Expected, Inflow, Taker};
use super::table::{Table, find};
use super::transfer::{Phase, Transfer};
use crate::convertor::append;
use crate::counters::Tally;
use crate::sge::Policy;
use crate::transport::Arrival;

/// As much of a packet's payload as has come from a peer.
#[derive(Clone, Copy)]
pub(super) struct Received<'a> {
    pub peer: usize,
    pub payload: &'a [u8],
    /// The bytes of the packet that have yet to come.
    pub rest: usize,
}

impl Table {
    /// Gives the receive at `index` what has come of its message.
    #[inline(always)]
    pub fn begin(&mut self, index: usize, opening: &Opening, first: Received, peers: &mut Directory, tally: &Tally) {
        let transfer = &mut self.transfers[index];
        transfer.begin(first.peer, opening, first.payload, tally);
        if transfer.side.error.is_some() {
            self.misfit = (opening.tag, opening.signature);
            self.faults.store(true, Relaxed);
        }
        self.has_matched_orphan |= transfer.is_orphan;
        let id = transfer.side.own;
        match transfer.phase {
            Phase::Done => finished::note(transfer.place),
            _ => self.turns.wake(id),
        }
        if opening.delivery == Delivery::Eager && first.payload.len() < opening.len {
            self.redirect(*opening, first, Taker::Transfer(id), peers, tally);
        }
    }

    /// Gives `taker` the pieces of an eager message that came early, and all of it that has yet to come.
    pub fn redirect(&mut self, opening: Opening, first: Received, taker: Taker, peers: &mut Directory, tally: &Tally) {
        let (peer, sender) = (peers.of(first.peer), opening.sender);
        let is_its_own = |inflow: &&mut Inflow| first.rest > 0 && inflow.rest > 0 && inflow.taker == Taker::Unexpected;
        peer.inflows.iter_mut().filter(is_its_own).for_each(|inflow| inflow.taker = taker);
        let mut left = opening.len - first.payload.len() - first.rest;
        // A message that is whole in its first packet names no transfer.
        let pieces = (left > 0 && !peer.early.is_empty()).then(|| peer.early.remove(&sender)).flatten();
        for Early { path, at, bytes, len } in pieces.unwrap_or_default() {
            self.give(taker, at, &bytes, tally);
            left -= len;
            if bytes.len() < len {
                peer.inflows[path].taker = taker;
            }
        }
        peer.expected.extend((left > 0).then_some(Expected { sender, taker, left }));
    }

    fn give(&mut self, taker: Taker, at: usize, payload: &[u8], tally: &Tally) {
        if let Taker::Transfer(id) = taker {
            self.tell(id, |transfer, _| transfer.take(at, payload, tally));
        }
    }

    /// Takes in what a link reports.
    #[inline(always)]
    pub fn arrive(&mut self, link: usize, arrival: Arrival, policy: &Policy, peers: &mut Directory, tally: &Tally) {
        let Arrival::Packet { peer, header, payload, rest } = arrival else {
            return self.take_event(link, arrival, policy, peers, tally);
        };
        match Packet::decode(header, payload.len() + rest) {
            Some(decoded) => self.take_packet(link, decoded, Received { peer, payload, rest }, peers, tally),
            None => peers.note_damage(peer),
        }
    }

    /// Takes an arrival that starts no packet.
    fn take_event(&mut self, link: usize, arrival: Arrival, policy: &Policy, peers: &mut Directory, tally: &Tally) {
        match arrival {
            Arrival::More { peer: rank, payload } => {
                let peer = peers.of(rank);
                let path = link - peer.links.start;
                match peer.inflows[path] {
                    Inflow { taker: Taker::Unexpected, .. } => self.matcher.extend(rank, payload),
                    Inflow { taker: Taker::Early(sender), .. } => {
                        let early =
                            peer.early.get_mut(&sender).and_then(|all| all.iter_mut().rfind(|it| it.path == path));
                        append(&mut early.expect("it stays until it has a taker").bytes, payload)
                    }
                    Inflow { taker, at, .. } => self.give(taker, at, payload, tally),
                }
                peer.note_more(path, payload.len());
            }
            Arrival::Readable { peer, read } => {
                let peer = peers.of(peer);
                let path = link - peer.links.start;
                if let Inflow { taker: Taker::Transfer(id), at, .. } = peer.inflows[path] {
                    let taken = self.tell(id, |transfer, _| transfer.read(at, policy, read, tally));
                    peer.note_more(path, taken.unwrap_or(0));
                }
            }
            Arrival::Written { peer: rank, mark } => {
                let peer = peers.of(rank);
                peer.packets_in += 1;
                // An offering transfer stays until its marks have come or its paths have broken, so its index names it.
                let transfer = self.transfers.get_mut(mark as usize).filter(|it| it.side.receipt.peer == rank);
                if let Some(Transfer { phase: Phase::Offering(offerer), side, .. }) = transfer {
                    offerer.dealt_with(link - peer.links.start, 1);
                    self.turns.wake(side.own);
                }
            }
            Arrival::Moved { token } => {
                if let Some(Transfer { phase: Phase::Moving(mover), side, .. }) = find(&mut self.transfers, token) {
                    mover.complete(link - peers.of(side.receipt.peer).links.start);
                    self.turns.wake(token);
                }
            }
            Arrival::Broken { peer, why, is_rejected } => {
                let path = link - peers.of(peer).links.start;
                peers.report(peer, PathEvent::Broken { path, why, is_rejected })
            }
            Arrival::Packet { .. } => unreachable!("a packet has been decoded"),
        }
    }

    /// Takes a packet and the credits that it returns.
    #[inline(always)]
    pub fn take_packet(
        &mut self,
        link: usize,
        (packet, credits): (Packet, u32),
        received @ Received { peer: rank, payload, rest }: Received,
        peers: &mut Directory,
        tally: &Tally,
    ) {
        let peer = peers.of(rank);
        peer.note_arrived(credits, rest);
        let Packet::Opening(opening) = &packet else {
            return self.take_later_packet(link, packet, received, peers, tally);
        };
        if rest > 0 {
            peer.inflows[link - peer.links.start] = Inflow { rest, at: payload.len(), taker: Taker::Unexpected };
        }
        match self.matcher.take_receive(rank, opening) {
            Some(index) => {
                self.begin(index, opening, received, peers, tally);
                peers.settle(rank, |credits, _| credits.release(opening));
            }
            None => self.keep_unexpected(*opening, received, peers),
        }
    }

    #[inline(never)]
    fn keep_unexpected(&mut self, opening: Opening, received: Received, peers: &mut Directory) {
        let (rank, is_collective) = (received.peer, |context| Account::of(context) == Account::Collectives);
        self.matcher.keep(opening, received);
        let is_in_the_way = is_collective(opening.context) && self.matcher.awaits(rank, is_collective);
        peers.settle(rank, |credits, backlog| backlog.add(rank, credits, &opening, is_in_the_way));
    }

    /// Takes a packet that starts no message.
    fn take_later_packet(&mut self, link: usize, packet: Packet, got: Received, peers: &mut Directory, tally: &Tally) {
        let (Received { peer: rank, payload, rest }, peer) = (got, peers.of(got.peer));
        let (path, len) = (link - peer.links.start, payload.len() + rest);
        let is_uncounted_by_sender = matches!(
            packet,
            Packet::Failover(_) | Packet::Reply { reply: Reply::Written { is_marked: false, .. }, .. }
        );
        peer.packets_in -= u64::from(is_uncounted_by_sender);
        let (taker, at) = match packet {
            Packet::Opening(_) | Packet::Credit => return,
            Packet::Failover(packet) => {
                let part = if matches!(packet, PathPacket::Replay { .. }) { payload.into() } else { Vec::new() };
                return peers.report(rank, PathEvent::Packet { path, packet, part });
            }
            Packet::Active { context } => return self.active.push(context, rank, payload),
            Packet::Reply { to, from, reply } => {
                let on = (path, peer.links.len());
                let heeded = self.tell(to, |transfer, spares| transfer.hear(on, from, reply, payload, spares));
                if heeded != Some(true) && matches!(reply, Reply::Offer { .. }) {
                    self.replies.push(((rank, path), Packet::Reply { to: from, from: to, reply: Reply::Refuse }));
                }
                return;
            }
            Packet::Data { to, at } => (Taker::Transfer(to), at),
            Packet::Piece { sender, at } => match peer.expected.iter_mut().find(|it| it.sender == sender) {
                Some(expected) => {
                    expected.left -= len;
                    let taker = expected.taker;
                    peer.expected.retain(|expected| expected.left > 0);
                    (taker, at)
                }
                None => {
                    let mut bytes = Vec::with_capacity(len);
                    append(&mut bytes, payload);
                    peer.early.entry(sender).or_default().push(Early { path, at, bytes, len });
                    (Taker::Early(sender), at)
                }
            },
        };
        peer.inflows[path] = Inflow { rest, at: at + payload.len(), taker };
        self.give(taker, at, payload, tally);
    }
}
