//! What a rank knows of one other: its paths, its credits, and the bytes under way from it. None of this does I/O.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::credits::{self, Account, Backlog, Credits};
use super::failover::{FailoverState, PathEvent};
use super::packet::{Opening, TransferId};
use super::steering::Gauge;
use crate::error::Result;
use crate::transport::{Abilities, Peers, Routes};

/// How long a piece waits for credits. A peer with a full backlog holds them, and may need the piece to get any further.
const PATIENCE: Duration = Duration::from_millis(200);

/// Where the rest of a packet goes.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Taker {
    #[default]
    Nobody,
    /// To the message that it starts, which waits for its receive.
    Unexpected,
    /// To the latest of the early pieces of this transfer of the sender's on its path.
    Early(TransferId),
    /// To a transfer, if that is still there.
    Transfer(TransferId),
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
    pub sender: TransferId,
    pub taker: Taker,
    pub left: usize,
}

pub(super) struct Peer {
    /// The link of each path.
    pub links: Range<usize>,
    /// The path for all that has to stay in order, and its link. Each end has its own.
    pub lead: usize,
    pub lead_link: usize,
    /// The path for active messages, which have to stay behind a window's writes. It is the first path, or the lead while
    /// the first is lost or slow.
    pub active_path: usize,
    /// A bit for each path that may be used now.
    pub usable: u8,
    /// Shorter messages than this go unasked in one call of the lead's link. It is 0 while no path is usable.
    pub short: usize,
    pub failover: FailoverState,
    pub inflows: Box<[Inflow]>,
    /// One for each path, if long messages are cut across several.
    pub gauges: Box<[Gauge]>,
    pub credits: Credits,
    /// Since when pieces have found too few credits, with none going unasked between.
    pub starved: Option<Duration>,
    /// The packets that have come whole, and the marked writes.
    pub packets_in: u64,
    /// By the sender's transfer.
    pub early: HashMap<u64, Vec<Early>>,
    pub expected: Vec<Expected>,
}

impl Peer {
    /// Whether a piece of this length, which could go unasked, should wait for the credits.
    pub fn should_wait(&mut self, len: usize, now: impl FnOnce() -> Duration) -> bool {
        if self.credits.afford(Account::Collectives, len) {
            self.starved = None;
            return false;
        }
        let now = now();
        now < *self.starved.get_or_insert(now) + PATIENCE
    }

    /// Notes the start of a packet.
    #[inline]
    pub fn note_arrived(&mut self, credits: u32, rest: usize) {
        self.credits.note_returned(credits);
        self.packets_in += u64::from(rest == 0);
    }

    /// Notes more of the packet that is coming on a path.
    pub fn note_more(&mut self, path: usize, len: usize) {
        let inflow = &mut self.inflows[path];
        (inflow.rest, inflow.at) = (inflow.rest - len, inflow.at + len);
        self.packets_in += u64::from(len > 0 && inflow.rest == 0);
    }
}

/// The path that two nodes take for their lead, of so many that are equally good. A short message is never cut, so this is
/// what spreads a wide round over the rails. A sum of digits also does that for peers that lie at even distances.
fn favourite([a, b]: [u32; 2], paths: usize) -> usize {
    let digits = std::iter::successors(Some((a as usize + b as usize).saturating_sub(1)), |rest| Some(rest / paths));
    if paths > 1 { digits.take_while(|&rest| rest > 0).sum::<usize>() % paths } else { 0 }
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
    pub backlog: Backlog,
    /// The bytes of MPI's messages that may be unreceived at a peer.
    pub overdraft: usize,
    /// What failover has yet to act on, and how many more turns pass before it looks.
    pub incidents: Vec<(usize, PathEvent)>,
    pub countdown: u32,
    /// A peer from which a packet has come that could not be decoded, until that has been reported.
    pub damaged: Option<usize>,
}

impl Directory {
    pub fn new(routes: Arc<Routes>, abilities: Vec<Abilities>, eager_limit: usize) -> Self {
        let (due, backlog, incidents) = Default::default();
        let (peers, overdraft) = (Peers::new(routes.nodes.len()), credits::overdraft(routes.nodes.len()));
        Self { peers, routes, abilities, eager_limit, due, backlog, overdraft, incidents, countdown: 1, damaged: None }
    }

    pub fn known(&self) -> &[usize] {
        self.peers.known()
    }

    pub fn get(&self, rank: usize) -> Option<&Peer> {
        self.peers.get(rank)
    }

    #[inline]
    pub fn of(&mut self, rank: usize) -> &mut Peer {
        let Ok(peer) = self.peers.get_or_make(rank, || {
            let (links, usual) = (self.routes.links_to(rank), self.routes.usual_links_to(rank));
            let (credits, packets_in, early, expected) = Default::default();
            let steered = self.abilities[usual.clone()].iter().filter(|_| usual.len() > 1);
            let rates = self.abilities[usual.clone()].iter().map(|link| link.rate);
            let alike = rates.take_while(|&rate| rate == self.abilities[links.start].rate).count();
            let lead = favourite([self.routes.node, self.routes.nodes[rank]], alike);
            Ok::<_, std::convert::Infallible>(Peer {
                lead,
                lead_link: links.start + lead,
                active_path: 0,
                usable: u8::MAX >> (8 - usual.len()),
                short: self.abilities[links.start].at_once.min(self.eager_limit) + 1,
                failover: FailoverState::new(
                    if links.start < self.routes.network { links.len() } else { 0 },
                    usual.len(),
                    lead,
                ),
                inflows: links.clone().map(|_| Inflow::default()).collect(),
                gauges: steered.map(|link| Gauge::new(link.rate)).collect(),
                links,
                credits,
                starved: None,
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
        peer.active_path = if usable & 1 == 1 && !peer.failover.is_slow(0) { 0 } else { lead };
    }

    /// Has failover act on an incident at the end of this turn.
    pub fn report(&mut self, rank: usize, incident: PathEvent) {
        self.incidents.push((rank, incident));
        self.countdown = 1;
    }

    #[cold]
    pub fn note_damage(&mut self, rank: usize) {
        (self.damaged, self.countdown) = (Some(rank), 1);
    }

    /// Whether a path may be used. If none may, failover hears that one is wanted.
    #[inline]
    pub fn may_use(&mut self, rank: usize, path: usize) -> Result<bool> {
        if self.of(rank).usable >> path & 1 == 1 { Ok(true) } else { self.miss(rank).map(|()| false) }
    }

    #[cold]
    fn miss(&mut self, rank: usize) -> Result<()> {
        let state = &mut self.of(rank).failover;
        if let Some(error) = state.end_error() {
            return Err(error.clone());
        } else if state.want() {
            self.report(rank, PathEvent::Wanted);
        }
        Ok(())
    }

    /// Changes what a peer that has sent something is owed.
    #[inline(always)]
    pub fn settle(&mut self, rank: usize, change: impl FnOnce(&mut Credits, &mut Backlog)) {
        let Some(Peer { credits, .. }) = self.peers.get_mut(rank) else { return };
        change(credits, &mut self.backlog);
        if credits.are_due() && !self.due.contains(&rank) {
            self.due.push(rank);
        }
    }

    /// Notes that the message with this first packet no longer waits for a receive.
    #[inline(always)]
    pub fn note_taken(&mut self, rank: usize, opening: &Opening) {
        self.settle(rank, |credits, backlog| backlog.remove(credits, opening));
    }

    /// Notes that a collective waits for a peer, whose messages of other collectives must not keep it from sending.
    #[inline]
    pub fn note_awaited(&mut self, rank: usize) {
        self.settle(rank, |credits, backlog| {
            if credits.hold_any(Account::Collectives) && backlog.has_room(Account::Collectives) {
                credits.release_held(Account::Collectives, u32::MAX);
            }
        });
    }

    /// Lets the peers that a full backlog has held up send more, if they may. Returns whether they may.
    #[cold]
    pub fn take_in_more(&mut self) -> bool {
        let takes_more = self.backlog.takes_more();
        while let Some(rank) = self.backlog.held_up.pop_if(|_| takes_more) {
            self.settle(rank, |credits, _| credits.release_held(Account::Messages, u32::MAX));
        }
        takes_more
    }
}
