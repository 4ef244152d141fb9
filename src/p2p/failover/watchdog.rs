//! Failover's clock, and what it knows of all peers together: which need turns, which links have failed, and which
//! connections have to make room.

use std::collections::{BTreeSet, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::machine::{FRESH, PathEvent, Sample, Step};
use super::{Supervisor, Timing};
use crate::p2p::endpoint::Endpoint;
use crate::p2p::steering;
use crate::p2p::transfer::Phase;

/// The clock is read once in so many turns, and while rates are being measured.
const TURNS_PER_CLOCK: [u32; 2] = [64, 4];
/// For so many beats a link that has failed one peer gets no patience with others.
const SUSPECTED_FOR: u32 = 100;

pub(in crate::p2p) struct Watchdog {
    pub rank: usize,
    pub(super) supervisor: Arc<dyn Supervisor>,
    timing: Timing,
    /// When the last beat was, and how many there have been.
    beat: (Duration, u32),
    /// The peers with a path that is being connected.
    pub(super) busy: BTreeSet<usize>,
    /// How many peers have ended, or are being connected.
    pub(super) troubles: u32,
    /// For each link that has failed a peer, until when it is suspected.
    suspects: Vec<(usize, Duration)>,
    crowded_until: Duration,
    /// Whether a stall, or connecting, needs turns that no event will ask for.
    pub(super) is_stalled: bool,
    is_connecting: bool,
    /// Whether any peer's host may owe an acknowledgement, as of the latest beat.
    pub(super) is_owed: bool,
}

impl Watchdog {
    pub fn new(rank: usize, supervisor: Arc<dyn Supervisor>, timing: Timing) -> Self {
        let (beat, busy, troubles, suspects, crowded_until, is_stalled, is_connecting, is_owed) = Default::default();
        Self {
            rank,
            supervisor,
            timing,
            beat,
            busy,
            troubles,
            suspects,
            crowded_until,
            is_stalled,
            is_connecting,
            is_owed,
        }
    }

    /// What the machine of a peer with these links is told.
    pub(super) fn step(&self, peer: usize, links: &Range<usize>, now: Duration) -> Step {
        let suspects = self.suspects.iter().filter(|(link, until)| links.contains(link) && now < *until);
        Step {
            now,
            timing: self.timing,
            is_lower: self.rank < peer,
            is_crowded: now < self.crowded_until,
            troubles: self.troubles,
            suspected: suspects.fold(0, |bits, (link, _)| bits | 1 << (link - links.start)),
            actions: Default::default(),
        }
    }

    pub(super) fn suspect(&mut self, link: usize, now: Duration) {
        self.suspects.retain(|suspect| suspect.0 != link);
        self.suspects.push((link, now + SUSPECTED_FOR * self.timing.beat));
    }
}

impl Endpoint {
    /// Has the next turn look at the clock. It is for a caller whose turns may be far apart.
    pub fn hurry(&mut self) {
        self.wire.peers.countdown = 1;
    }

    /// Whether failover needs turns that no event will ask for.
    pub fn is_mending(&self) -> bool {
        self.watchdog.is_stalled || self.watchdog.is_connecting
    }

    /// Failover's turn. Returns whether anything happened.
    #[cold]
    pub(in crate::p2p) fn mind_paths(&mut self) -> bool {
        if self.wire.peers.routes.network == 0 {
            self.wire.peers.countdown = u32::MAX;
            return false;
        }
        let (mut any, now, beat) = (self.heed_incidents(), (self.wire.clock)(), self.watchdog.timing.beat);
        if now >= self.watchdog.beat.0 + beat {
            self.beat(now);
        }
        let (mut is_joining, mut is_fresh) = (false, false);
        for rank in std::mem::take(&mut self.watchdog.busy) {
            any |= self.handle(rank, PathEvent::Turn);
            let (joins, is_young) = self.wire.peers.of(rank).failover.is_connecting(now, beat);
            (is_joining, is_fresh) = (is_joining | joins, is_fresh | is_young);
            self.watchdog.busy.extend((joins || is_young).then_some(rank));
        }
        self.watchdog.is_connecting = is_joining || is_fresh;
        let turns = TURNS_PER_CLOCK[usize::from(self.wire.watch_rates((self.wire.clock)()))];
        self.wire.peers.countdown = if is_joining || !self.wire.peers.incidents.is_empty() { 1 } else { turns };
        any
    }

    fn beat(&mut self, now: Duration) {
        let (last, count) = self.watchdog.beat;
        self.watchdog.beat = (now, count.wrapping_add(1));
        (self.watchdog.is_stalled, self.watchdog.is_owed) = (false, false);
        for place in 0..self.wire.peers.known().len() {
            let rank = self.wire.peers.known()[place];
            if self.wire.peers.of(rank).failover.is_watched() {
                let sample = self.sample(rank);
                self.handle(rank, PathEvent::Beat(sample));
            }
        }
        for link in 0..self.wire.links.len() {
            let Some(condition) = self.wire.links[link].failover().map(|link| link.check()) else { continue };
            if condition.is_down {
                self.watchdog.supervisor.note_port_down();
                self.watchdog.suspect(link, now);
            }
            if condition.excess > 0 {
                self.watchdog.crowded_until = now + FRESH * self.watchdog.timing.beat;
                self.make_room(link, condition.excess, last);
            }
        }
        self.watchdog.supervisor.note_beat(self.watchdog.is_owed);
    }

    fn sample(&mut self, rank: usize) -> Sample {
        let Self { wire, watchdog, .. } = self;
        let packets = wire.peers.of(rank).packets_in + wire.packets_out[rank].load(Relaxed);
        let mut sample = Sample {
            number: watchdog.beat.1,
            packets,
            is_gone: watchdog.supervisor.is_gone(rank),
            ..Sample::default()
        };
        for path in 0..wire.paths(rank) {
            let peer = wire.peers.of(rank);
            sample.shares[path] = (peer.usable != 0).then(|| steering::standing(&mut peer.gauges, path)).flatten();
            if peer.failover.has_connection(path) {
                let (has_choice, link) = (wire.paths(rank) > 1, wire.failover((rank, path)));
                (sample.headways[path], sample.resend_times[path]) = (link.headway(rank), link.resend_time());
                sample.resends[path] = if has_choice { link.resends(rank) } else { Default::default() };
            }
        }
        sample
    }

    /// Closes up to `excess` of a link's connections that have been idle since the `last` beat, the least recently used first.
    fn make_room(&mut self, link: usize, mut excess: usize, last: Duration) {
        let moving = self.table.transfers.iter().filter(|it| matches!(it.phase, Phase::Moving(_) | Phase::Offering(_)));
        let (moving, mut idle) = (HashSet::<_>::from_iter(moving.map(|it| it.side.receipt.peer)), Vec::new());
        let failover = self.wire.links[link].failover().expect("it has asked for room");
        for &rank in self.wire.peers.known().iter().filter(|&&rank| failover.is_connected(rank)) {
            let state = &self.wire.peers.get(rank).expect("it is known").failover;
            excess = excess.saturating_sub(state.is_stopping().into());
            idle.extend(
                state.idle_since().filter(|&since| since < last && !moving.contains(&rank)).map(|it| (it, rank)),
            );
        }
        idle.sort();
        idle.into_iter().take(excess).for_each(|(_, rank)| _ = self.handle(rank, PathEvent::Unwanted));
    }
}
