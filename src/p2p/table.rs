//! A rank's transfers, from their making to their removal.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::matching::Matcher;
use super::packet::{Packet, TransferId};
use super::transfer::{Phase, Spares, Transfer};
use super::turns::Turns;
use super::wire::Path;
use super::{ActiveMessages, Envelope, Fold, Keys, Options, Payload, Tag, index};
use crate::error::Error;

/// Names a send or a receive that is under way. It is good until its outcome has been taken.
///
/// The lower half is a place in the table. The upper half is a serial number, so a late packet finds no newer transfer.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(NonZeroU64);

impl Ticket {
    #[inline]
    fn new(serial: u32, place: u32) -> Self {
        Self(const { NonZeroU64::new(1 << 63).unwrap() } | (u64::from(serial) << 32 | u64::from(place)))
    }

    #[inline]
    pub(super) fn id(self) -> TransferId {
        self.0.get()
    }
}

/// No transfer has this id.
const VACANT: TransferId = u64::MAX;

#[inline]
pub(super) fn find(transfers: &mut [Transfer], id: TransferId) -> Option<&mut Transfer> {
    transfers.get_mut(index(id)).filter(|transfer| transfer.side.own == id)
}

#[derive(Default)]
pub(super) struct Table {
    /// A vacant place keeps a finished transfer that holds nothing, so a new one is written straight into it. A slab
    /// would copy it there, and wait for the stores that had just made it.
    pub transfers: Vec<Transfer>,
    vacant: Vec<u32>,
    serial: u32,
    pub matcher: Matcher,
    pub spares: Spares,
    #[allow(clippy::vec_box, reason = "the boxes are what is reused")]
    spare_folds: Vec<Box<Fold<'static>>>,
    pub turns: Turns,
    /// Set when a transfer has failed.
    pub faults: Arc<AtomicBool>,
    /// Packets that are owed by transfers which no longer exist.
    pub replies: Vec<(Path, Packet)>,
    pub active: ActiveMessages,
    /// The tag and the signature of the last message that did not fit its receive.
    pub misfit: (u64, u64),
    /// Set when a receive that has no request is matched.
    pub has_matched_orphan: bool,
}

impl Table {
    #[inline(always)]
    pub fn insert(
        &mut self,
        options: Options,
        envelope: Envelope,
        sending: bool,
        payload: impl FnOnce() -> Payload<'static>,
        fold: Option<Fold<'static>>,
    ) -> Ticket {
        self.serial = self.serial.wrapping_add(1);
        let fold = fold.map(|fold| match self.spare_folds.pop() {
            Some(mut spare) => {
                *spare = fold;
                spare
            }
            None => Box::new(fold),
        });
        let place = self.vacant.pop().unwrap_or_else(|| self.grow());
        let (ticket, room) = (Ticket::new(self.serial, place), &mut self.transfers[place as usize]);
        let transfer = Transfer::new(options, envelope, sending, payload(), fold, ticket.id());
        std::mem::forget(std::mem::replace(room, transfer));
        ticket
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        let envelope = Envelope { peer: None, context: 0, tag: Tag::Any, signature: 0 };
        self.transfers.push(Transfer::new(Options::default(), envelope, false, Payload::default(), None, VACANT));
        self.vacant.reserve(self.transfers.capacity());
        self.transfers.len() as u32 - 1
    }

    /// Takes back a receive from the matcher, and returns whether it was still there.
    pub fn withdraw(&mut self, id: TransferId) -> bool {
        self.matcher.withdraw(&self.transfers[index(id)].envelope, index(id))
    }

    /// Makes a transfer wind down.
    pub fn stop(&mut self, id: TransferId) {
        if self.withdraw(id) {
            self.transfers[index(id)].phase = Phase::Done;
        }
        self.turns.wake(id);
    }

    /// The transfers that have yet to finish.
    pub fn unfinished(&self) -> impl Iterator<Item = &Transfer> {
        self.transfers.iter().filter(|it| it.side.own != VACANT && !matches!(it.phase, Phase::Done))
    }

    /// The transfers with a peer.
    pub fn with_peer(&mut self, peer: usize) -> impl Iterator<Item = &mut Transfer> {
        self.transfers.iter_mut().filter(move |it| it.side.receipt.peer == peer)
    }

    /// Fails some of the transfers with a peer.
    pub fn break_off(&mut self, peer: usize, error: &Error, is_meant: impl Fn(&Transfer) -> bool) {
        let mut ids = Vec::new();
        for transfer in self.with_peer(peer).filter(|transfer| is_meant(transfer)) {
            transfer.break_off(error);
            ids.push(transfer.side.own);
        }
        self.faults.fetch_or(!ids.is_empty(), Relaxed);
        ids.into_iter().for_each(|id| self.stop(id));
    }

    /// Takes out a transfer that has finished or was never matched.
    #[inline(always)]
    pub fn remove(&mut self, id: TransferId) {
        let Transfer { side, phase, .. } = &mut self.transfers[index(id)];
        assert!(side.own == id && matches!(phase, Phase::Done | Phase::Posted));
        (side.own, side.receipt.peer) = (VACANT, usize::MAX);
        let is_bare = side.payload.region.layout().shape().is_none() && matches!(side.payload.keys, Keys::None);
        if !(is_bare && side.fold.is_none() && side.error.is_none()) {
            self.strip(index(id));
        }
        self.vacant.push(id as u32);
    }

    #[inline(never)]
    fn strip(&mut self, place: usize) {
        let side = &mut self.transfers[place].side;
        if let Some(mut fold) = side.fold.take() {
            *fold = Fold::default();
            self.spare_folds.push(fold);
        }
        (side.payload, side.error) = (Payload::default(), None);
    }

    /// Gives the transfer to `act`, if it is still there, and then a turn.
    #[inline]
    pub fn tell<R>(&mut self, id: TransferId, act: impl FnOnce(&mut Transfer, &mut Spares) -> R) -> Option<R> {
        let outcome = act(find(&mut self.transfers, id)?, &mut self.spares);
        self.turns.wake(id);
        Some(outcome)
    }
}
