//! Credits, which bound the memory that a rank spends on messages that come before their receives.
//!
//! A message that goes unasked costs its sender credits, and every packet in the other direction returns those that are
//! owed. Messages and collectives have an account each, so neither can use up the other's credits. The receiver decides
//! when credits are owed: at the latest when their message is matched, and sooner where holding them would be in the way.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::packet::{Delivery, Opening};

/// The bytes that one credit pays for. An account then fits into 16 bits.
const UNIT: usize = 16;
/// The bytes that a message costs beyond its payload, so that empty messages are bounded too.
const OVERHEAD: usize = 112;
/// The bytes of an account. It has room for the longest message that goes unasked, with a few short ones ahead.
const WINDOW: usize = 260 << 10;
/// MPI's short sends cannot be announced, so they may overdraw. That lets them go on while their receiver computes and
/// its progress thread has yet to wake. These are the most bytes for one peer, and for all peers together.
const OVERDRAFT: (usize, usize) = ((1 << 20) - UNIT, 16 << 20);
/// The bits that are set once an account is owed 128 KiB, which is worth a packet of its own.
const MUCH: u32 = 0xe000_e000;
/// The bytes of unreceived messages, in each account, up to which a rank returns credits early.
pub(crate) const BACKLOG: usize = 32 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Account {
    Messages,
    Collectives,
}

impl Account {
    /// Collectives have the odd contexts.
    #[inline]
    pub fn of(context: u64) -> Self {
        if context & 1 == 0 { Self::Messages } else { Self::Collectives }
    }

    #[inline]
    fn shift(self) -> u32 {
        16 * self as u32
    }
}

#[inline]
fn price(len: usize) -> usize {
    (len + OVERHEAD).div_ceil(UNIT)
}

/// The account that pays for a message, and the credits.
#[inline]
fn cost(opening: &Opening) -> (Account, u32) {
    (Account::of(opening.context), if opening.delivery == Delivery::Eager { price(opening.len) as u32 } else { 0 })
}

/// The bytes that an account of MPI's messages may reach in a job of this size.
pub(super) fn overdraft(ranks: usize) -> usize {
    (OVERDRAFT.1 / ranks).clamp(WINDOW, OVERDRAFT.0)
}

/// The accounts with one peer. `spent` and `owed` have one account in each half, as a header has.
#[derive(Default)]
pub(super) struct Credits {
    /// What this rank has paid the peer, and not got back.
    spent: u32,
    /// What the next packet to the peer returns.
    owed: u32,
    /// What the peer has paid for messages that wait here, and is not yet owed.
    held: [u32; 2],
}

impl Credits {
    /// Whether a message of this length may go unasked.
    #[inline]
    pub fn afford(&self, account: Account, len: usize) -> bool {
        self.stay_within(WINDOW, account, len)
    }

    #[inline]
    pub fn stay_within(&self, bytes: usize, account: Account, len: usize) -> bool {
        usize::from((self.spent >> account.shift()) as u16) + price(len) <= bytes / UNIT
    }

    #[inline]
    pub fn owed(&self) -> u32 {
        self.owed
    }

    #[inline]
    pub fn are_due(&self) -> bool {
        self.owed & MUCH != 0
    }

    /// Notes that a packet has gone with all that was owed. It pays for a message if it is the `opening` of one.
    #[inline]
    pub fn note_sent(&mut self, opening: Option<&Opening>) {
        self.owed = 0;
        self.spent += opening.map(cost).map_or(0, |(account, cost)| cost << account.shift());
    }

    #[inline]
    pub fn note_returned(&mut self, credits: u32) {
        self.spent -= credits;
    }

    /// Owes the credits of a message that has found its receive at once.
    #[inline]
    pub fn release(&mut self, opening: &Opening) {
        let (account, cost) = cost(opening);
        self.owed += cost << account.shift();
    }

    #[inline]
    pub fn hold_any(&self, account: Account) -> bool {
        self.held[account as usize] > 0
    }

    /// Owes up to `most` of the credits that are held.
    #[inline]
    pub fn release_held(&mut self, account: Account, most: u32) {
        let released = self.held[account as usize].min(most);
        self.held[account as usize] -= released;
        self.owed += released << account.shift();
    }
}

/// Counts the waits of an MPI program, in zcoll and in its MPI. What it waits for may lie behind messages that their
/// senders have no credits for, so a rank with a full backlog takes in more only when this shows a wait.
#[doc(hidden)]
#[derive(Default)]
pub struct WaitCount {
    looks: AtomicU32,
    calls: AtomicU32,
}

impl WaitCount {
    pub const fn new() -> Self {
        Self { looks: AtomicU32::new(0), calls: AtomicU32::new(0) }
    }

    /// Notes a look that has found nothing. Any change will do, so threads may overwrite each other's.
    #[inline]
    pub fn note_look(&self) {
        self.looks.store(self.looks.load(Relaxed).wrapping_add(1), Relaxed);
    }

    /// Makes a call that may wait where zcoll cannot see it.
    #[inline]
    pub fn during<T>(&self, call: impl FnOnce() -> T) -> T {
        self.calls.fetch_add(1, Relaxed);
        let value = call();
        self.calls.fetch_sub(1, Relaxed);
        self.note_look();
        value
    }
}

/// The unreceived messages from all peers.
#[derive(Default)]
pub(super) struct Backlog {
    /// In credits, for each account.
    totals: [usize; 2],
    /// Only an MPI program has this. The messages of any other keep their credits until they are matched.
    pub waits: Option<&'static WaitCount>,
    seen_looks: u32,
    /// The peers whose MPI messages hold credits, because the backlog was full when they came.
    pub held_up: Vec<usize>,
}

impl Backlog {
    #[inline]
    pub fn has_room(&self, account: Account) -> bool {
        self.totals[account as usize] <= BACKLOG / UNIT
    }

    /// Adds a message that has found no receive. It `is_in_the_way` of a collective that waits for its sender.
    pub fn add(&mut self, rank: usize, credits: &mut Credits, opening: &Opening, is_in_the_way: bool) {
        let (account, cost) = cost(opening);
        let is_mpi = account == Account::Messages && self.waits.is_some();
        self.totals[account as usize] += cost as usize;
        credits.held[account as usize] += cost;
        if (is_mpi || is_in_the_way) && self.has_room(account) {
            credits.release_held(account, u32::MAX);
        } else if is_mpi && !self.held_up.contains(&rank) {
            self.held_up.push(rank);
        }
    }

    /// Takes out a message that has been received or dropped.
    #[inline]
    pub fn remove(&mut self, credits: &mut Credits, opening: &Opening) {
        let (account, cost) = cost(opening);
        self.totals[account as usize] -= cost as usize;
        if account == Account::Collectives || self.waits.is_none() {
            credits.release_held(account, cost);
        }
    }

    /// Whether the peers that are held up may go on: there is room again, or the program has waited since this was asked.
    pub fn takes_more(&mut self) -> bool {
        let has_waited = self.waits.is_some_and(|waits| {
            let looks = waits.looks.load(Relaxed);
            std::mem::replace(&mut self.seen_looks, looks) != looks || waits.calls.load(Relaxed) > 0
        });
        has_waited || self.has_room(Account::Messages)
    }
}
