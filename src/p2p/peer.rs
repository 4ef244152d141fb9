//! What a rank knows of one other: its paths, its credits, and the bytes under way from it. None of this does I/O.

use std::ops::Range;
use std::sync::Arc;

use super::packet::EAGER;
use super::steering::Gauge;
use crate::transport::{Abilities, Header, Peers, Routes};

/// The bytes of eager messages that one rank may have unreceived at another. Past that it announces
/// them, and they wait in its own memory. It has room for the longest, with a few short ones ahead.
const WINDOW: usize = 260 << 10;
/// What a message costs beyond its payload, so that empty ones are bounded too.
const OVERHEAD: usize = 128;

/// The credits that a packet takes until its message is matched.
#[inline]
fn cost(header: &Header) -> usize {
    if header.kind == EAGER { header.len as usize + OVERHEAD } else { 0 }
}

/// Where the rest of a packet goes.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Taker {
    #[default]
    Nobody,
    /// To the message that it starts, which waits for its receive.
    Unexpected,
    /// To the latest of the early pieces of its path.
    Early,
    /// To a transfer, if that is still there.
    Transfer(u64),
}

/// The packet that is coming on a path.
#[derive(Default)]
pub(super) struct Inflow {
    /// The bytes that have yet to come, and the position of the first of them in their message.
    pub rest: usize,
    pub at: usize,
    pub taker: Taker,
}

/// A piece of an eager message that has not been matched, and may not even have come.
pub(super) struct Early {
    /// The sender's transfer.
    pub source: u64,
    pub path: usize,
    pub at: usize,
    pub bytes: Vec<u8>,
    /// Its length once it has all come.
    pub len: usize,
}

/// An eager message that has been matched or dropped, and of which so many bytes are in pieces that have yet to start.
pub(super) struct Expected {
    pub source: u64,
    pub taker: Taker,
    pub left: usize,
}

pub(super) struct Peer {
    /// The link of each path.
    pub links: Range<usize>,
    /// The longest message that goes unasked in one call of the first link.
    pub short: usize,
    pub inflows: Box<[Inflow]>,
    /// One for each path, if there are several.
    pub gauges: Box<[Gauge]>,
    /// Of this rank's window at the peer.
    spent: usize,
    /// Of the peer's window here, received and not yet returned.
    owed: usize,
    /// The packets that have come whole, and the marked writes.
    pub packets_in: u64,
    pub early: Vec<Early>,
    pub expected: Vec<Expected>,
}

impl Peer {
    /// Whether a message of this length may go unasked.
    #[inline]
    pub fn affords(&self, len: usize) -> bool {
        self.spent + len + OVERHEAD <= WINDOW
    }

    /// The credits for the next packet to return.
    #[inline]
    pub fn credits(&self) -> u32 {
        self.owed as u32
    }

    /// Whether so many credits are owed that they are worth a packet of their own.
    #[inline]
    pub fn is_owed_much(&self) -> bool {
        self.owed >= WINDOW / 2
    }

    /// Notes a packet that has gone, and has returned what was owed.
    #[inline]
    pub fn note_sent(&mut self, header: &Header) {
        (self.owed, self.spent) = (0, self.spent + cost(header));
    }

    /// Notes the start of a packet.
    #[inline]
    pub fn note_arrived(&mut self, header: &Header, rest: usize) {
        self.spent -= header.credits as usize;
        self.packets_in += u64::from(rest == 0);
    }

    /// Notes more of the packet that is coming on a path.
    pub fn note_more(&mut self, path: usize, len: usize) {
        let inflow = &mut self.inflows[path];
        (inflow.rest, inflow.at) = (inflow.rest - len, inflow.at + len);
        self.packets_in += u64::from(len > 0 && inflow.rest == 0);
    }
}

/// The peers, each of which is made on first use.
pub(super) struct Directory {
    peers: Peers<Peer>,
    pub routes: Arc<Routes>,
    /// By link.
    pub abilities: Vec<Abilities>,
    eager_limit: usize,
    /// Peers that are owed much, and so a packet of their own if no other goes first.
    pub due: Vec<usize>,
}

impl Directory {
    pub fn new(routes: Arc<Routes>, abilities: Vec<Abilities>, eager_limit: usize) -> Self {
        Self { peers: Peers::new(routes.nodes.len()), routes, abilities, eager_limit, due: Vec::new() }
    }

    pub fn get(&self, rank: usize) -> Option<&Peer> {
        self.peers.get(rank)
    }

    #[inline(always)]
    pub fn of(&mut self, rank: usize) -> &mut Peer {
        let Ok(peer) = self.peers.get_or_make(rank, || {
            let links = self.routes.links_to(rank);
            let (abilities, (spent, owed, packets_in, early, expected)) =
                (&self.abilities[links.clone()], Default::default());
            let inflows = links.clone().map(|_| Inflow::default()).collect();
            let gauges = abilities.iter().filter(|_| links.len() > 1).map(|link| Gauge::new(link.rate)).collect();
            let short = abilities[0].at_once.min(self.eager_limit);
            let peer = Peer { links, short, inflows, gauges, spent, owed, packets_in, early, expected };
            Ok::<_, std::convert::Infallible>(peer)
        });
        peer
    }

    /// The message with this first packet is no longer unexpected.
    #[inline]
    pub fn release(&mut self, rank: usize, header: &Header) {
        let peer = self.of(rank);
        peer.owed += cost(header);
        if peer.is_owed_much() && !self.due.contains(&rank) {
            self.due.push(rank);
        }
    }
}
