//! A rank's transfers, and which of them each arrival is for.

use slab::Slab;

use super::credits::Accounts;
use super::matching::Matcher;
use super::packet::*;
use super::rdma::Spares;
use super::transfer::{Phase, Side, Transfer};
use super::wire::Wire;
use super::{Envelope, Fold, Payload, Service};
use crate::counters::Tally;
use crate::error::Error;
use crate::sge::Policy;
use crate::transport::{Arrival, Header};

/// Names a transfer. The upper half is a serial number, so a late packet finds no newer transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Handle(pub(super) u64);

pub(super) fn index(handle: u64) -> usize {
    handle as u32 as usize
}

#[inline]
fn find(transfers: &mut Slab<Transfer>, handle: u64) -> Option<&mut Transfer> {
    transfers.get_mut(index(handle)).filter(|transfer| transfer.side.own == handle)
}

/// As much of a packet as has come, and how much has not.
#[derive(Clone, Copy)]
pub(super) struct Start<'a> {
    pub peer: usize,
    pub header: &'a Header,
    pub payload: &'a [u8],
    pub rest: usize,
}

#[derive(Default)]
pub(super) struct Table {
    pub transfers: Slab<Transfer>,
    serial: u32,
    pub matcher: Matcher,
    pub spares: Spares,
    /// The transfers that need turns, oldest first.
    pub active: Vec<usize>,
    /// The peers of sends whose first packet had to wait. Later sends wait behind them.
    pub held_up: Vec<usize>,
    /// Packets that are owed by transfers which no longer exist.
    pub replies: Vec<(usize, Header)>,
    /// By context.
    pub services: Vec<(u64, Box<dyn Service>)>,
    /// The tag and the signature of the last message that did not fit its receive.
    pub misfit: (u64, u64),
}

impl Table {
    #[inline]
    pub fn insert(&mut self, envelope: Envelope, sending: bool, payload: Payload, fold: Option<Fold>) -> Handle {
        self.serial = self.serial.wrapping_add(1);
        let entry = self.transfers.vacant_entry();
        let handle = u64::from(self.serial) << 32 | entry.key() as u64;
        entry.insert(Transfer::new(envelope, sending, payload, fold, handle));
        Handle(handle)
    }

    /// Gives a receive what has come of the first packet of its message.
    #[inline]
    pub fn begin(&mut self, index: usize, first: Start, accounts: &mut Accounts, tally: &Tally) {
        let (Start { peer, header, payload, rest }, transfer) = (first, &mut self.transfers[index]);
        transfer.begin(peer, header, payload, tally);
        if transfer.side.error.is_some() {
            self.misfit = (header.tag, header.signature);
        }
        accounts.release(peer, header.kind, payload.len() + rest);
        if rest > 0 {
            accounts.of(peer).taker = Some(transfer.side.own);
        }
        if !matches!(transfer.phase, Phase::Done) {
            self.active.push(index);
        }
    }

    pub fn arrive(&mut self, arrival: Arrival, policy: &Policy, accounts: &mut Accounts, tally: &Tally) {
        match arrival {
            Arrival::Packet { peer, header, payload, rest } => {
                let account = accounts.of(peer);
                account.spent -= header.credits as usize;
                account.taker = (header.kind == DATA).then_some(header.target);
                account.expect(rest);
                self.open(Start { peer, header: &header, payload, rest }, accounts, tally);
            }
            Arrival::More { peer, payload } => {
                let account = accounts.of(peer);
                account.expect(account.rest - payload.len());
                match account.taker.map(|handle| find(&mut self.transfers, handle)) {
                    None => self.matcher.extend(peer, payload),
                    Some(Some(transfer)) => transfer.take(payload, tally),
                    Some(None) => {}
                }
            }
            Arrival::Readable { peer, read } => {
                let account = accounts.of(peer);
                let taker = account.taker.and_then(|handle| find(&mut self.transfers, handle));
                if let Some(Transfer {
                    phase: Phase::Receiving(receiver), side: side @ Side { error: None, .. }, ..
                }) = taker
                {
                    account.expect(account.rest - receiver.read(side, policy, read, tally));
                }
            }
            Arrival::Written { peer, mark } => {
                accounts.of(peer).packets_in += 1;
                // An offering transfer stays until its marks have come or its link has broken, so its index names it.
                let transfer = self.transfers.get_mut(mark as usize).filter(|it| it.side.receipt.peer == peer);
                if let Some(Transfer { phase: Phase::Offering(offerer), .. }) = transfer {
                    offerer.dealt_with(1);
                }
            }
            Arrival::Moved { token } => {
                if let Some(Transfer { phase: Phase::Moving(mover), .. }) = find(&mut self.transfers, token) {
                    mover.complete();
                }
            }
            Arrival::Broken { peer, error } => self.break_off(|other| other == peer, &error),
        }
    }

    #[inline]
    fn open(&mut self, packet: Start, accounts: &mut Accounts, tally: &Tally) {
        let Start { peer, header, payload, rest } = packet;
        match header.kind {
            CREDIT => {}
            SERVICE => {
                let service = self.services.iter_mut().find(|service| service.0 == header.target);
                service.into_iter().for_each(|service| service.1.receive(peer, payload, tally));
            }
            EAGER | REQUEST | ANNOUNCE => {
                if let Some(index) = self.matcher.arrive(peer, header, payload, rest) {
                    self.begin(index, packet, accounts, tally);
                }
            }
            _ => {
                let heeded = find(&mut self.transfers, header.target)
                    .is_some_and(|transfer| transfer.hear(header, payload, &mut self.spares, tally));
                if !heeded && header.kind == OFFER {
                    self.replies.push((peer, Header { kind: REFUSE, target: header.source, ..Header::default() }));
                }
            }
        }
    }

    pub fn break_off(&mut self, lost: impl Fn(usize) -> bool, error: &Error) {
        for (index, transfer) in self.transfers.iter_mut().filter(|(_, transfer)| lost(transfer.side.receipt.peer)) {
            transfer.break_off(error);
            if self.matcher.withdraw(index) {
                transfer.phase = Phase::Done;
            }
        }
    }

    /// Gives one transfer a turn, and returns whether it got anywhere.
    #[inline]
    fn advance(&mut self, index: usize, wire: &mut Wire) -> bool {
        let transfer = &mut self.transfers[index];
        let (peer, is_announcing) =
            (transfer.side.receipt.peer, |transfer: &Transfer| matches!(transfer.phase, Phase::Announcing));
        if is_announcing(transfer) && transfer.side.error.is_none() && self.held_up.contains(&peer) {
            return false;
        }
        let moved = transfer.advance(wire, &mut self.spares, &mut self.replies);
        if is_announcing(transfer) {
            self.held_up.push(peer);
        }
        moved
    }

    pub fn advance_all(&mut self, wire: &mut Wire) -> bool {
        self.held_up.clear();
        let moved = (0..self.active.len()).fold(false, |moved, turn| self.advance(self.active[turn], wire) | moved);
        self.active.retain(|&index| !matches!(self.transfers[index].phase, Phase::Done));
        self.replies.retain(|&(peer, header)| wire.send_empty(peer, header) == Ok(false));
        moved
    }

    /// Gives a transfer its first turn, and more later if it needs them.
    pub fn activate(&mut self, index: usize, wire: &mut Wire) {
        self.advance(index, wire);
        if !matches!(self.transfers[index].phase, Phase::Done) {
            self.active.push(index);
        }
    }
}
