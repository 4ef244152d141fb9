//! A rank's transfers, and which of them each arrival is for.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use slab::Slab;

use super::credits::Accounts;
use super::matching::Matcher;
use super::packet::*;
use super::transfer::{Phase, Spares, Transfer};
use super::turns::Turns;
use super::{Envelope, Fold, Payload, Service, index};
use crate::counters::Tally;
use crate::error::Error;
use crate::sge::Policy;
use crate::transport::{Arrival, Header};

/// Names a transfer. The upper half is a serial number, so a late packet finds no newer transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Handle(pub(super) u64);

#[inline]
pub(super) fn find(transfers: &mut Slab<Transfer>, handle: u64) -> Option<&mut Transfer> {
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
    #[allow(clippy::vec_box, reason = "the boxes are what is reused")]
    spare_folds: Vec<Box<Fold>>,
    pub turns: Turns,
    /// How many of the transfers apply a user's closure.
    pub closures: usize,
    /// Set when a transfer has failed.
    pub faults: Arc<AtomicBool>,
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
        let fold = fold.map(|fold| match self.spare_folds.pop() {
            Some(mut spare) => {
                *spare = fold;
                spare
            }
            None => Box::new(fold),
        });
        let entry = self.transfers.vacant_entry();
        let handle = u64::from(self.serial) << 32 | entry.key() as u64;
        let transfer = entry.insert(Transfer::new(envelope, sending, payload, fold, handle));
        self.closures += usize::from(transfer.side.has_closure());
        Handle(handle)
    }

    /// Gives a receive what has come of the first packet of its message.
    #[inline]
    pub fn begin(&mut self, index: usize, first: Start, accounts: &mut Accounts, tally: &Tally) {
        let (Start { peer, header, payload, rest }, transfer) = (first, &mut self.transfers[index]);
        transfer.begin(peer, header, payload, tally);
        if transfer.side.error.is_some() {
            self.misfit = (header.tag, header.signature);
            self.faults.store(true, Relaxed);
        }
        accounts.release(peer, header.kind, payload.len() + rest);
        if rest > 0 {
            accounts.of(peer).taker = Some(transfer.side.own);
        }
        if !matches!(transfer.phase, Phase::Done) {
            self.turns.wake(transfer.side.own);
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
                match account.taker {
                    None => self.matcher.extend(peer, payload),
                    Some(handle) => drop(self.tell(handle, |transfer, _| transfer.take(payload, tally))),
                }
            }
            Arrival::Readable { peer, read } => {
                let account = accounts.of(peer);
                let taken = account
                    .taker
                    .and_then(|handle| self.tell(handle, |transfer, _| transfer.read(policy, read, tally)));
                account.expect(account.rest - taken.unwrap_or(0));
            }
            Arrival::Written { peer, mark } => {
                accounts.of(peer).packets_in += 1;
                // An offering transfer stays until its marks have come or its link has broken, so its index names it.
                let transfer = self.transfers.get_mut(mark as usize).filter(|it| it.side.receipt.peer == peer);
                if let Some(Transfer { phase: Phase::Offering(offerer), side, .. }) = transfer {
                    offerer.dealt_with(1);
                    self.turns.wake(side.own);
                }
            }
            Arrival::Moved { token } => {
                if let Some(Transfer { phase: Phase::Moving(mover), .. }) = find(&mut self.transfers, token) {
                    mover.complete();
                    self.turns.wake(token);
                }
            }
            Arrival::Broken { peer, error } => self.break_off(peer, &error),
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
                let heeded = self.tell(header.target, |transfer, spares| transfer.hear(header, payload, spares, tally));
                if heeded != Some(true) && header.kind == OFFER {
                    self.replies.push((peer, Header { kind: REFUSE, target: header.source, ..Header::default() }));
                }
            }
        }
    }

    /// Takes back a receive from the matcher, and returns whether it was still there.
    pub fn withdraw(&mut self, handle: u64) -> bool {
        self.matcher.withdraw(&self.transfers[index(handle)].envelope, index(handle))
    }

    /// Makes a transfer wind down.
    pub fn stop(&mut self, handle: u64) {
        if self.withdraw(handle) {
            self.transfers[index(handle)].phase = Phase::Done;
        }
        self.turns.wake(handle);
    }

    pub fn break_off(&mut self, peer: usize, error: &Error) {
        let lost = self.transfers.iter_mut().filter(|(_, transfer)| transfer.side.receipt.peer == peer);
        let mut handles = Vec::new();
        for (_, transfer) in lost {
            transfer.break_off(error);
            handles.push(transfer.side.own);
        }
        self.faults.fetch_or(!handles.is_empty(), Relaxed);
        handles.into_iter().for_each(|handle| self.stop(handle));
    }

    /// Takes out a transfer that has finished or was never matched.
    #[inline]
    pub fn remove(&mut self, handle: Handle) {
        let side = &mut self.transfers[index(handle.0)].side;
        self.closures -= usize::from(side.has_closure());
        if let Some(mut fold) = side.fold.take() {
            *fold = Fold::default();
            self.spare_folds.push(fold);
        }
        self.transfers.remove(index(handle.0));
    }

    /// Gives the transfer to `act`, if it is still there, and then a turn.
    #[inline]
    fn tell<R>(&mut self, handle: u64, act: impl FnOnce(&mut Transfer, &mut Spares) -> R) -> Option<R> {
        let outcome = act(find(&mut self.transfers, handle)?, &mut self.spares);
        self.turns.wake(handle);
        Some(outcome)
    }
}
