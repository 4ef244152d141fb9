//! What a rank knows of each peer's packets: the credits that bound unexpected data, and what is under way.

use super::packet::EAGER;
use crate::transport::Peers;

/// The bytes of eager messages that one rank may have unreceived at another. Past that it announces
/// them, and they wait in its own memory. It has room for the longest, with a few short ones ahead.
pub(super) const WINDOW: usize = 260 << 10;
/// What a message costs beyond its payload, so that empty ones are bounded too.
const OVERHEAD: usize = 128;

/// The credits that a packet takes until it is matched.
#[inline]
fn cost(kind: u32, len: usize) -> usize {
    if kind == EAGER { len + OVERHEAD } else { 0 }
}

#[derive(Default)]
pub(super) struct Account {
    /// Of this rank's window at the peer.
    pub spent: usize,
    /// Of the peer's window here, received and not yet returned.
    pub owed: usize,
    /// The packets that have come whole, and the marked writes.
    pub packets_in: u64,
    /// What has yet to come of a long packet, and the transfer that takes it once there is one.
    pub rest: usize,
    pub taker: Option<u64>,
}

impl Account {
    /// Whether a message of this length may go unasked.
    #[inline]
    pub fn affords(&self, len: usize) -> bool {
        self.spent + cost(EAGER, len) <= WINDOW
    }

    /// Notes a packet that has gone, and has returned what was owed.
    #[inline]
    pub fn note_sent(&mut self, kind: u32, len: usize) {
        (self.owed, self.spent) = (0, self.spent + cost(kind, len));
    }

    /// Notes that this much is left of the packet that is coming.
    #[inline]
    pub fn expect(&mut self, rest: usize) {
        self.rest = rest;
        self.packets_in += u64::from(rest == 0);
    }
}

pub(super) struct Accounts {
    pub peers: Peers<Account>,
    /// Peers that are owed half their window, and so a packet of their own if no other goes first.
    pub due: Vec<usize>,
}

impl Accounts {
    #[inline(always)]
    pub fn of(&mut self, peer: usize) -> &mut Account {
        self.peers.get_or_default(peer)
    }

    /// The first packet of a message, with `len` bytes in all, is no longer unexpected.
    #[inline]
    pub fn release(&mut self, peer: usize, kind: u32, len: usize) {
        let account = self.of(peer);
        account.owed += cost(kind, len);
        if account.owed >= WINDOW / 2 && !self.due.contains(&peer) {
            self.due.push(peer);
        }
    }
}
