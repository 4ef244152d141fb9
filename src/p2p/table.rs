//! A rank's transfers, from their making to their removal.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use slab::Slab;

use super::matching::Matcher;
use super::transfer::{Phase, Spares, Transfer};
use super::turns::Turns;
use super::wire::Path;
use super::{Envelope, Fold, Mail, Manner, Payload, index};
use crate::error::Error;
use crate::transport::Header;

/// Names a transfer. The upper half is a serial number, so a late packet finds no newer transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Handle(pub u64);

#[inline]
pub(super) fn find(transfers: &mut Slab<Transfer>, handle: u64) -> Option<&mut Transfer> {
    transfers.get_mut(index(handle)).filter(|transfer| transfer.side.own == handle)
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
    /// Set when a transfer has failed.
    pub faults: Arc<AtomicBool>,
    /// Packets that are owed by transfers which no longer exist.
    pub replies: Vec<(Path, Header)>,
    pub mail: Mail,
    /// The tag and the signature of the last message that did not fit its receive.
    pub misfit: (u64, u64),
}

impl Table {
    #[inline(always)]
    pub fn insert(
        &mut self,
        manner: Manner,
        envelope: Envelope,
        sending: bool,
        payload: Payload,
        fold: Option<Fold>,
    ) -> Handle {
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
        entry.insert(Transfer::new(manner, envelope, sending, payload, fold, handle));
        Handle(handle)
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

    /// The transfers with a peer.
    pub fn with_peer(&mut self, peer: usize) -> impl Iterator<Item = &mut Transfer> {
        self.transfers.iter_mut().map(|(_, transfer)| transfer).filter(move |it| it.side.receipt.peer == peer)
    }

    /// Fails some of the transfers with a peer.
    pub fn break_off(&mut self, peer: usize, error: &Error, is_meant: impl Fn(&Transfer) -> bool) {
        let mut handles = Vec::new();
        for transfer in self.with_peer(peer).filter(|transfer| is_meant(transfer)) {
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
        if let Some(mut fold) = side.fold.take() {
            *fold = Fold::default();
            self.spare_folds.push(fold);
        }
        self.transfers.remove(index(handle.0));
    }

    /// Gives the transfer to `act`, if it is still there, and then a turn.
    #[inline]
    pub fn tell<R>(&mut self, handle: u64, act: impl FnOnce(&mut Transfer, &mut Spares) -> R) -> Option<R> {
        let outcome = act(find(&mut self.transfers, handle)?, &mut self.spares);
        self.turns.wake(handle);
        Some(outcome)
    }
}
