//! The links as one. It sends on a peer's paths, and keeps the peer's accounts as it does.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::credits::Account;
use super::packet::{Delivery, Packet};
use super::peer::Directory;
use super::steering::{self, Gauge};
use super::{BUFFERED, Envelope, Options};
use crate::counters::Tally;
use crate::datatype::Region;
use crate::error::Result;
use crate::sge::Policy;
use crate::transport::{Abilities, Fill, Link, MOST_PATHS, RemoteMemory, Routes, Sent, Stretch};

/// The time since any fixed moment. It is read for a long message on several paths, and once in many turns.
pub(crate) type Clock = Box<dyn Fn() -> Duration + Send>;

/// A peer, and the place of a path among those to it.
pub(super) type Path = (usize, usize);

pub(crate) struct Wire {
    pub(super) links: Vec<Box<dyn Link>>,
    pub(super) peers: Directory,
    /// The packets sent to each rank. The control thread reads it.
    pub(super) packets_out: Arc<[AtomicU64]>,
    pub(super) policy: Policy,
    pub(super) tally: Arc<Tally>,
    pub(super) clock: Clock,
    /// Whether the last poll found nothing.
    pub(super) is_quiet: bool,
    /// The peers that have lately been given pieces on several paths.
    steered: Vec<usize>,
}

impl Wire {
    pub fn new(
        links: Vec<Box<dyn Link>>,
        routes: Arc<Routes>,
        policy: Policy,
        tally: Arc<Tally>,
        packets_out: Arc<[AtomicU64]>,
        clock: Clock,
    ) -> Self {
        let peers = Directory::new(routes, links.iter().map(|link| link.abilities()).collect(), policy.eager_limit);
        Self { links, peers, packets_out, policy, tally, clock, is_quiet: false, steered: Vec::new() }
    }

    /// How many paths a peer has.
    #[inline]
    pub(super) fn paths(&mut self, peer: usize) -> usize {
        self.peers.of(peer).links.len()
    }

    /// Whether a peer's long messages are cut across several paths.
    pub(super) fn steers(&mut self, peer: usize) -> bool {
        !self.peers.of(peer).gauges.is_empty()
    }

    #[inline]
    pub(super) fn lead(&mut self, peer: usize) -> Path {
        (peer, self.peers.of(peer).lead)
    }

    /// Whether no path to a peer is in use. The devices then touch no memory on its behalf.
    pub(super) fn is_silenced(&mut self, peer: usize) -> bool {
        self.peers.of(peer).usable == 0
    }

    /// Whether a peer's windows are reached by its first path, which alone has their keys.
    pub(super) fn reaches_windows(&mut self, peer: usize) -> bool {
        let peer = self.peers.of(peer);
        peer.usable != 0 && peer.active_path == 0
    }

    /// The place of a path's link among the links.
    #[inline]
    pub(super) fn link_of(&mut self, (peer, path): Path) -> usize {
        self.peers.of(peer).links.start + path
    }

    #[inline]
    pub(super) fn link(&mut self, path: Path) -> &mut dyn Link {
        let link = self.link_of(path);
        &mut *self.links[link]
    }

    /// The abilities of a peer's first path, which its other paths have too.
    #[inline]
    pub(super) fn abilities(&mut self, peer: usize) -> Abilities {
        let link = self.link_of((peer, 0));
        self.peers.abilities[link]
    }

    /// The remote memory of a path. The caller has checked that the peer's links move memory.
    pub(super) fn remote(&mut self, path: Path) -> &mut dyn RemoteMemory {
        self.link(path).remote().expect("only such links are asked to move memory")
    }

    /// The bytes that each of a peer's paths is to be given now, of the `left` of a message.
    pub(super) fn pieces(&mut self, rank: usize, left: usize, longest: usize, is_eager: bool) -> [usize; MOST_PATHS] {
        let (_, lead) = self.lead(rank);
        let left = if left > 0 && self.peers.may_use(rank, lead) == Ok(true) { left } else { 0 };
        let peer = self.peers.of(rank);
        if peer.gauges.is_empty() || left == 0 {
            return std::array::from_fn(|path| if path == lead { left.min(longest) } else { 0 });
        }
        let (links, now) = (&mut self.links[peer.links.clone()], (self.clock)());
        let in_use = peer.gauges.iter_mut().zip(links).filter(|(gauge, _)| !gauge.is_out);
        in_use.for_each(|(gauge, link)| gauge.look(link.backlog(rank), now));
        steering::drop_claims(&mut peer.gauges);
        let pieces = steering::pieces(&peer.gauges, lead, left, longest, is_eager);
        if !self.steered.contains(&rank) {
            self.steered.push(rank);
            self.peers.countdown = 1;
        }
        pieces
    }

    /// Measures the paths that still hold pieces, and returns whether any do.
    pub(super) fn watch_rates(&mut self, now: Duration) -> bool {
        self.steered.retain(|&rank| {
            let peer = self.peers.of(rank);
            let paths = peer.gauges.iter_mut().zip(&mut self.links[peer.links.clone()]);
            paths.filter(|(gauge, _)| gauge.is_due(now)).for_each(|(gauge, link)| gauge.look(link.backlog(rank), now));
            peer.usable != 0 && peer.gauges.iter().any(Gauge::is_loaded)
        });
        !self.steered.is_empty()
    }

    /// Counts bytes that are offered on a path, and bytes whose offers have closed.
    pub(super) fn count_offers(&mut self, (peer, path): Path, opened: usize, closed: usize) {
        if let Some(gauge) = self.peers.of(peer).gauges.get_mut(path) {
            gauge.offered = gauge.offered + opened - closed;
            gauge.give(opened);
        }
    }

    /// Whether a piece should wait for the credits that would let it go unasked.
    pub(super) fn expects_credits(&mut self, rank: usize, len: usize) -> bool {
        let is_eager = len <= self.policy.eager_limit.min(self.abilities(rank).eager);
        is_eager && self.peers.of(rank).should_wait(len, &self.clock)
    }

    /// Whether a buffered send has to wait for credits, since it is too short to be announced.
    pub(super) fn is_overdrawn(&mut self, rank: usize, len: usize) -> bool {
        let overdraft = self.peers.overdraft;
        len <= BUFFERED.min(self.policy.eager_limit)
            && !self.peers.of(rank).credits.stay_within(overdraft, Account::Messages, len)
    }

    /// Whether a message may go unasked, in one packet or several.
    pub(super) fn is_eager(&mut self, rank: usize, context: u64, len: usize, options: Options) -> bool {
        let is_affordable =
            len <= self.abilities(rank).eager && self.peers.of(rank).credits.afford(Account::of(context), len);
        len <= self.policy.eager_limit
            && !options.is_synchronous
            && (is_affordable || (options.is_buffered && len <= BUFFERED))
    }

    /// Whether a message may go whole and unasked.
    #[inline(always)]
    pub(super) fn is_short(&mut self, rank: usize, context: u64, len: usize, options: Options) -> bool {
        let (overdraft, peer) = (self.peers.overdraft, self.peers.of(rank));
        len < peer.short
            && !options.is_synchronous
            && match options.is_buffered && len <= BUFFERED {
                true => peer.credits.stay_within(overdraft, Account::Messages, len),
                false => peer.credits.afford(Account::of(context), len),
            }
    }

    /// Sends a message eagerly. The caller has checked `is_short`.
    #[inline(always)]
    pub(super) fn send_short(&mut self, rank: usize, envelope: &Envelope, region: &Region) -> Result<Sent> {
        let (opening, peer) = (envelope.opening(region.len(), 0, Delivery::Eager), self.peers.of(rank));
        let sent = self.links[peer.lead_link].send_short(rank, &opening.encode_whole(peer.credits.owed()), region)?;
        if sent != Sent::Not {
            peer.credits.note_sent(Some(&opening));
            self.count_packet(rank);
            self.tally.staged_bytes.add(region.len());
        }
        Ok(sent)
    }

    /// Sends a packet that is sure to arrive whole.
    pub(super) fn send(&mut self, path @ (peer, _): Path, packet: Packet, len: usize, fill: Fill) -> Result<bool> {
        let header = packet.encode(self.peers.of(peer).credits.owed());
        let sent = self.peers.may_use(peer, path.1)? && self.link(path).try_send(peer, &header, len, fill)?;
        if sent {
            self.note_sent(path, &packet, 0);
        }
        Ok(sent)
    }

    pub(super) fn send_empty(&mut self, path: Path, packet: Packet) -> Result<bool> {
        self.send(path, packet, 0, &mut |_| ())
    }

    /// See [`Link::start`].
    pub(super) fn start(&mut self, path @ (peer, _): Path, packet: Packet, payload: Stretch) -> Result<Option<usize>> {
        let header = packet.encode(self.peers.of(peer).credits.owed());
        let len = payload.range.len();
        if !self.peers.may_use(peer, path.1)? {
            return Ok(None);
        }
        Ok(self.link(path).start(peer, &header, payload)?.inspect(|_| self.note_sent(path, &packet, len)))
    }

    fn note_sent(&mut self, (rank, path): Path, packet: &Packet, streamed: usize) {
        let peer = self.peers.of(rank);
        peer.credits.note_sent(if let Packet::Opening(opening) = packet { Some(opening) } else { None });
        peer.gauges.get_mut(path).into_iter().for_each(|gauge| gauge.give(streamed));
        self.count_packet(rank);
    }

    /// Counts something that the peer will count when it has come.
    #[inline]
    pub(super) fn count_packet(&self, peer: usize) {
        self.packets_out[peer].store(self.packets_out[peer].load(Relaxed) + 1, Relaxed);
    }

    /// Whether all that was sent to a peer will get there with no more polling.
    pub(super) fn is_handed_over(&mut self, peer: usize) -> bool {
        self.links[self.peers.of(peer).links.clone()].iter().all(|link| link.is_handed_over(peer))
    }

    /// Returns the credits that are due, to peers from which no packet is under way. A sender may be waiting for them, so
    /// a peer to which nothing can be sent now stays due.
    pub(super) fn return_credits(&mut self) {
        for place in (0..self.peers.due.len()).rev() {
            let rank = self.peers.due[place];
            let peer = self.peers.of(rank);
            let (lead, is_free) = ((rank, peer.lead), peer.inflows.iter().all(|inflow| inflow.rest == 0));
            let is_lost = peer.failover.end_error().is_some();
            if !peer.credits.are_due() || is_lost || (is_free && self.send_empty(lead, Packet::Credit) != Ok(false)) {
                self.peers.due.swap_remove(place);
            }
        }
    }
}
