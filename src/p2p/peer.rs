//! What a rank knows of one other: its paths, its credits, and the bytes under way from it. None of this does I/O.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::failover::{Course, Signal, Stage};
use super::packet::EAGER;
use super::steering::Gauge;
use crate::error::{Error, Result};
use crate::transport::{Abilities, Header, Peers, Routes};

/// The bytes of eager messages that one rank may have unreceived at another. Past that it announces
/// them, and they wait in its own memory. It has room for the longest, with a few short ones ahead. Only
/// [standard](super::Manner::Standard) sends go beyond it.
const WINDOW: usize = 260 << 10;
/// What a message costs beyond its payload, so that empty ones are bounded too.
const OVERHEAD: usize = 128;

/// How long a piece waits for credits. They may be held by messages that the peer will not receive until it has the piece.
const PATIENCE: Duration = Duration::from_millis(200);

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
    /// To the latest of the early pieces of this transfer of the sender's on its path.
    Early(u64),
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
    /// The path for all that has to stay in order, and its link. Each end has its own.
    pub lead: usize,
    pub lead_link: usize,
    /// A bit for each path that may be used now.
    pub usable: u8,
    /// Shorter messages than this go unasked in one call of the lead's link. It is 0 while no path is usable.
    pub short: usize,
    pub course: Course,
    pub inflows: Box<[Inflow]>,
    /// One for each path, if long messages are cut across several.
    pub gauges: Box<[Gauge]>,
    /// Of this rank's window at the peer.
    spent: usize,
    /// Of the peer's window here, received and not yet returned.
    owed: usize,
    /// Since when pieces have found too few credits, with none going unasked between.
    pub starved: Option<Duration>,
    /// The packets that have come whole, and the marked writes.
    pub packets_in: u64,
    /// By the sender's transfer.
    pub early: HashMap<u64, Vec<Early>>,
    pub expected: Vec<Expected>,
}

impl Peer {
    /// Whether a message of this length may go unasked.
    #[inline]
    pub fn affords(&self, len: usize) -> bool {
        self.spent + len + OVERHEAD <= WINDOW
    }

    /// Whether a piece of this length, which could go unasked, should wait for the credits.
    pub fn should_wait(&mut self, len: usize, now: impl FnOnce() -> Duration) -> bool {
        if self.affords(len) {
            self.starved = None;
            return false;
        }
        let now = now();
        now < *self.starved.get_or_insert(now) + PATIENCE
    }

    /// The credits for the next packet to return.
    #[inline]
    pub fn credits(&self) -> u32 {
        self.owed.min(u32::MAX as usize) as u32
    }

    /// Whether so many credits are owed that they are worth a packet of their own.
    #[inline]
    pub fn is_owed_much(&self) -> bool {
        self.owed >= WINDOW / 2
    }

    /// Notes a packet that has gone, and has returned what was owed.
    #[inline]
    pub fn note_sent(&mut self, header: &Header) {
        (self.owed, self.spent) = (self.owed - header.credits as usize, self.spent + cost(header));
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
    /// What failover has yet to act on, and how many more turns pass before it looks.
    pub signals: Vec<(usize, Signal)>,
    pub countdown: u32,
}

impl Directory {
    pub fn new(routes: Arc<Routes>, abilities: Vec<Abilities>, eager_limit: usize) -> Self {
        let (due, signals) = Default::default();
        Self { peers: Peers::new(routes.nodes.len()), routes, abilities, eager_limit, due, signals, countdown: 1 }
    }

    pub fn known(&self) -> &[usize] {
        self.peers.known()
    }

    pub fn get(&self, rank: usize) -> Option<&Peer> {
        self.peers.get(rank)
    }

    #[inline(always)]
    pub fn of(&mut self, rank: usize) -> &mut Peer {
        let Ok(peer) = self.peers.get_or_make(rank, || {
            let (links, usual) = (self.routes.links_to(rank), self.routes.usual_links_to(rank));
            let (spent, owed, packets_in, early, expected) = Default::default();
            let steered = self.abilities[usual.clone()].iter().filter(|_| usual.len() > 1);
            Ok::<_, std::convert::Infallible>(Peer {
                lead: 0,
                lead_link: links.start,
                usable: u8::MAX >> (8 - usual.len()),
                short: self.abilities[links.start].at_once.min(self.eager_limit) + 1,
                course: Course::new(if links.start < self.routes.network { links.len() } else { 0 }, usual.len()),
                inflows: links.clone().map(|_| Inflow::default()).collect(),
                gauges: steered.map(|link| Gauge::new(link.rate)).collect(),
                links,
                spent,
                starved: None,
                owed,
                packets_in,
                early,
                expected,
            })
        });
        peer
    }

    /// Lets the protocols use a peer's paths again.
    pub fn open(&mut self, rank: usize, lead: usize, usable: u8) {
        let link = self.of(rank).links.start + lead;
        let (short, peer) = (self.abilities[link].at_once.min(self.eager_limit) + 1, self.of(rank));
        (peer.lead, peer.lead_link, peer.usable, peer.short) = (lead, link, usable, short);
    }

    pub fn signal(&mut self, rank: usize, signal: Signal) {
        self.signals.push((rank, signal));
        self.countdown = 1;
    }

    /// Whether a path may be used. If none may, failover hears that one is wanted.
    #[inline]
    pub fn may_use(&mut self, rank: usize, path: usize) -> Result<bool> {
        if self.of(rank).usable >> path & 1 == 1 { Ok(true) } else { self.miss(rank).map(|()| false) }
    }

    #[cold]
    fn miss(&mut self, rank: usize) -> Result<()> {
        let course = &mut self.of(rank).course;
        match &course.stage {
            Stage::Ended(error) => return Err(Error::clone(error)),
            Stage::Open => {}
            _ if std::mem::replace(&mut course.is_wanted, true) => {}
            _ => self.signal(rank, Signal::Wanted),
        }
        Ok(())
    }

    /// The message with this first packet is no longer unexpected.
    #[inline(always)]
    pub fn release(&mut self, rank: usize, header: &Header) {
        let peer = self.of(rank);
        peer.owed += cost(header);
        if peer.is_owed_much() && !self.due.contains(&rank) {
            self.due.push(rank);
        }
    }
}
