//! Which transfer each arrival is for, and keeping what has come before its receive.

use std::sync::atomic::Ordering::Relaxed;

use super::credits::Account;
use super::failover::Signal;
use super::packet::*;
use super::peer::{Directory, Early, Expected, Inflow, Taker};
use super::table::{Table, find};
use super::transfer::{Phase, Transfer};
use crate::convertor::append;
use crate::counters::Tally;
use crate::sge::Policy;
use crate::transport::{Arrival, Header};

/// As much of a packet as has come, and how much has not.
#[derive(Clone, Copy)]
pub(super) struct Start<'a> {
    pub peer: usize,
    pub header: &'a Header,
    pub payload: &'a [u8],
    pub rest: usize,
}

impl Table {
    /// Gives a receive what has come of its message.
    #[inline(always)]
    pub fn begin(&mut self, index: usize, first: Start, peers: &mut Directory, tally: &Tally) {
        let (Start { peer, header, payload, .. }, transfer) = (first, &mut self.transfers[index]);
        transfer.begin(peer, header, payload, tally);
        if transfer.side.error.is_some() {
            self.misfit = (header.tag, header.signature);
            self.faults.store(true, Relaxed);
        }
        self.has_matched_orphan |= transfer.is_orphan;
        let handle = transfer.side.own;
        if !matches!(transfer.phase, Phase::Done) {
            self.turns.wake(handle);
        }
        if header.kind == EAGER && payload.len() < header.len as usize {
            self.redirect(first, Taker::Transfer(handle), peers, tally);
        }
    }

    /// Gives `taker` the pieces of an eager message that came early, and all of it that has yet to come.
    pub fn redirect(&mut self, first: Start, taker: Taker, peers: &mut Directory, tally: &Tally) {
        let (peer, source) = (peers.of(first.peer), first.header.source);
        let is_its_own = |inflow: &&mut Inflow| first.rest > 0 && inflow.rest > 0 && inflow.taker == Taker::Unexpected;
        peer.inflows.iter_mut().filter(is_its_own).for_each(|inflow| inflow.taker = taker);
        let mut left = first.header.len as usize - first.payload.len() - first.rest;
        // A message that is whole in its first packet names no transfer.
        let pieces = (left > 0 && !peer.early.is_empty()).then(|| peer.early.remove(&source)).flatten();
        for Early { path, at, bytes, len } in pieces.unwrap_or_default() {
            self.give(taker, at, &bytes, tally);
            left -= len;
            if bytes.len() < len {
                peer.inflows[path].taker = taker;
            }
        }
        peer.expected.extend((left > 0).then_some(Expected { source, taker, left }));
    }

    fn give(&mut self, taker: Taker, at: usize, payload: &[u8], tally: &Tally) {
        if let Taker::Transfer(handle) = taker {
            self.tell(handle, |transfer, _| transfer.take(at, payload, tally));
        }
    }

    /// Takes in what a link reports.
    #[inline(always)]
    pub fn arrive(&mut self, link: usize, arrival: Arrival, policy: &Policy, peers: &mut Directory, tally: &Tally) {
        match arrival {
            Arrival::Packet { peer, header, payload, rest } => {
                self.open(link, Start { peer, header, payload, rest }, peers, tally)
            }
            other => self.go_on(link, other, policy, peers, tally),
        }
    }

    fn go_on(&mut self, link: usize, arrival: Arrival, policy: &Policy, peers: &mut Directory, tally: &Tally) {
        match arrival {
            Arrival::More { peer: rank, payload } => {
                let peer = peers.of(rank);
                let path = link - peer.links.start;
                match peer.inflows[path] {
                    Inflow { taker: Taker::Unexpected, .. } => self.matcher.extend(rank, payload),
                    Inflow { taker: Taker::Early(source), .. } => {
                        let early =
                            peer.early.get_mut(&source).and_then(|all| all.iter_mut().rfind(|it| it.path == path));
                        append(&mut early.expect("it stays until it has a taker").bytes, payload)
                    }
                    Inflow { taker, at, .. } => self.give(taker, at, payload, tally),
                }
                peer.note_more(path, payload.len());
            }
            Arrival::Readable { peer, read } => {
                let peer = peers.of(peer);
                let path = link - peer.links.start;
                if let Inflow { taker: Taker::Transfer(handle), at, .. } = peer.inflows[path] {
                    let taken = self.tell(handle, |transfer, _| transfer.read(at, policy, read, tally));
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
                peers.signal(peer, Signal::Broken { path, why, is_rejected })
            }
            Arrival::Packet { .. } => unreachable!("a packet is opened"),
        }
    }

    #[inline(always)]
    fn open(&mut self, link: usize, packet: Start, peers: &mut Directory, tally: &Tally) {
        let (Start { peer: rank, header, payload, rest }, peer) = (packet, peers.of(packet.peer));
        peer.note_arrived(header, rest);
        if !matches!(header.kind, EAGER | REQUEST | ANNOUNCE) {
            return self.open_later(link, packet, peers, tally);
        } else if rest > 0 {
            peer.inflows[link - peer.links.start] = Inflow { rest, at: payload.len(), taker: Taker::Unexpected };
        }
        if let Some(index) = self.matcher.arrive(rank, header, payload, rest) {
            self.begin(index, packet, peers, tally);
            peers.settle(rank, |credits, _| credits.release(header));
        } else {
            let is_collective = |context| Account::of(context) == Account::Collectives;
            let is_in_the_way = is_collective(header.target) && self.matcher.awaits(rank, is_collective);
            peers.settle(rank, |credits, backlog| backlog.add(rank, credits, header, is_in_the_way));
        }
    }

    /// Takes a packet that starts no message.
    fn open_later(&mut self, link: usize, packet: Start, peers: &mut Directory, tally: &Tally) {
        let (Start { peer: rank, header, payload, rest }, peer) = (packet, peers.of(packet.peer));
        let (path, at, len) = (link - peer.links.start, header.tag as usize, payload.len() + rest);
        // The sender has not counted these.
        peer.packets_in -= u64::from(header.kind >= PROBE || (header.kind == WRITTEN && header.signature == 0));
        let taker = match header.kind {
            CREDIT => return,
            kind @ PROBE.. => {
                let part = if kind == REPLAY { payload.into() } else { Vec::new() };
                return peers.signal(rank, Signal::Packet { path, kind, len: header.len as usize, part });
            }
            MAIL => return self.mail.push(header.target, rank, payload),
            DATA => Taker::Transfer(header.target),
            PIECE => match peer.expected.iter_mut().find(|expected| expected.source == header.source) {
                Some(expected) => {
                    expected.left -= len;
                    let taker = expected.taker;
                    peer.expected.retain(|expected| expected.left > 0);
                    taker
                }
                None => {
                    let mut bytes = Vec::with_capacity(len);
                    append(&mut bytes, payload);
                    peer.early.entry(header.source).or_default().push(Early { path, at, bytes, len });
                    Taker::Early(header.source)
                }
            },
            _ => {
                let on = (path, peer.links.len());
                let heeded = self.tell(header.target, |transfer, spares| transfer.hear(on, header, payload, spares));
                if heeded != Some(true) && header.kind == OFFER {
                    self.replies
                        .push(((rank, path), Header { kind: REFUSE, target: header.source, ..Header::default() }));
                }
                return;
            }
        };
        peer.inflows[path] = Inflow { rest, at: at + payload.len(), taker };
        self.give(taker, at, payload, tally);
    }
}
