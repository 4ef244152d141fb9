//! Looking at every peer's paths once a beat: which have stalled, which are slow, and which have to make room.
//!
//! A path also stalls when its peer does not poll, which is no fault. So the peer is asked first, and is woken by that.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::course::{Doubt, Standing};
use super::{Change, Stage, Supervisor, Timing, Word};
use crate::p2p::endpoint::Endpoint;
use crate::p2p::steering;
use crate::p2p::transfer::Phase;
use crate::p2p::wire::Path;

/// The clock is read once in so many turns, and while rates are being measured.
const TURNS_PER_CLOCK: [u32; 2] = [64, 4];
/// The beats of a stall after which the peer is asked, and after which the path is given up. The second is more than
/// a queue pair's default wait before it resends, and doubles with each false alarm.
const DOUBT_AFTER: u32 = 2;
const GIVE_UP_AFTER: u32 = 12;
/// The beats that a peer has had to poll by then.
const POLLED_FOR: u32 = 2;
/// For so many beats a link that has failed one peer gets no patience with others, and a false alarm counts.
const SUSPECTED_FOR: u32 = 100;
const REMEMBERED_FOR: u32 = 600;
/// A path is slow once its measurements in so many beats running have been under the first share of the best one's
/// speed, and back once they have been over the second.
const SLOW: (f64, f64, u32) = (0.3, 0.6, 8);
/// The beats before the lead is first moved to a better path. They double each time, up to six times over.
const SETTLING: u32 = 10;
/// The beats for which an attempt keeps the progress thread awake, and for which a want of room is remembered.
const FRESH: u32 = 10;

pub(in crate::p2p) struct Watchdog {
    pub(super) rank: usize,
    pub(super) supervisor: Arc<dyn Supervisor>,
    pub(super) timing: Timing,
    /// When the last beat was, and how many there have been.
    beat: (Duration, u32),
    /// The peers with a path that is being connected.
    busy: BTreeSet<usize>,
    /// For each link that has failed a peer, until when it is suspected.
    suspects: Vec<(usize, Duration)>,
    crowded_until: Duration,
    /// Whether a stall, or connecting, needs turns that no event will ask for.
    is_stalled: bool,
    is_connecting: bool,
}

impl Watchdog {
    pub fn new(rank: usize, supervisor: Arc<dyn Supervisor>, timing: Timing) -> Self {
        let (beat, busy, suspects, crowded_until) = Default::default();
        Self { rank, supervisor, timing, beat, busy, suspects, crowded_until, is_stalled: false, is_connecting: false }
    }

    pub(super) fn is_crowded(&self, now: Duration) -> bool {
        now < self.crowded_until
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

    pub(super) fn attend_to(&mut self, rank: usize) {
        self.watchdog.busy.insert(rank);
        self.hurry();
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
            any |= self.connect(rank, now);
            let course = &self.wire.peers.of(rank).course;
            let trying = || course.tracks.iter().filter(|it| matches!(it.standing, Standing::Trying(_)));
            let joins = matches!(&course.stage, Stage::Joining(joining) if now < joining.heard + 2 * FRESH * beat);
            let is_young = course.is_live() && trying().any(|track| now < track.tried + FRESH * beat);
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
        (self.watchdog.beat, self.watchdog.is_stalled) = ((now, count.wrapping_add(1)), false);
        let mut is_owed = false;
        for place in 0..self.wire.peers.known().len() {
            is_owed |= self.look_at(self.wire.peers.known()[place], now);
        }
        for link in 0..self.wire.links.len() {
            let Some(condition) = self.wire.links[link].failover().map(|link| link.check()) else { continue };
            if condition.is_down {
                self.watchdog.supervisor.note_port_down();
                self.suspect(link, now);
            }
            if condition.excess > 0 {
                self.watchdog.crowded_until = now + FRESH * self.watchdog.timing.beat;
                self.make_room(link, condition.excess, last);
            }
        }
        self.watchdog.supervisor.note_beat(is_owed);
    }

    /// Returns whether the peer's host may owe an acknowledgement.
    fn look_at(&mut self, rank: usize, now: Duration) -> bool {
        let peer = self.wire.peers.of(rank);
        let (packets, course) = (peer.packets_in + self.wire.packets_out[rank].load(Relaxed), &mut peer.course);
        if course.tracks.is_empty() || matches!(course.stage, Stage::Resting | Stage::Ended(_)) {
            return false;
        } else if packets != course.used.0 {
            course.used = (packets, now);
        }
        course.false_alarms =
            course.false_alarms.saturating_sub(self.watchdog.beat.1.is_multiple_of(REMEMBERED_FOR).into());
        let (is_open, is_recent) =
            (matches!(course.stage, Stage::Open), now < course.used.1 + FRESH * self.watchdog.timing.beat);
        let stalled = if course.is_live() { self.note_headway(rank, now) } else { None };
        if (!is_open || stalled >= Some(DOUBT_AFTER)) && self.watchdog.supervisor.is_gone(rank) {
            self.end(rank);
            return false;
        }
        self.mind_stall(rank, stalled.unwrap_or(0), now);
        if self.wire.peers.of(rank).usable != 0 {
            self.mind_rates(rank, now);
        }
        let course = &self.wire.peers.of(rank).course;
        let is_incomplete = !is_open || course.tracks[..course.usual].iter().any(|it| it.standing != Standing::Up);
        self.watchdog.busy.extend(is_incomplete.then_some(rank));
        stalled.is_some() || is_recent || !is_open
    }

    /// The longest stall, if any path that is up has bytes to be acknowledged.
    fn note_headway(&mut self, rank: usize, now: Duration) -> Option<u32> {
        let mut longest = None;
        for path in 0..self.wire.paths(rank) {
            let standing = self.wire.peers.of(rank).course.tracks[path].standing;
            let headway =
                (standing != Standing::Down).then(|| self.wire.failover((rank, path)).headway(rank)).flatten();
            let track = &mut self.wire.peers.of(rank).course.tracks[path];
            let before = std::mem::replace(&mut track.headway, headway);
            if standing == Standing::Up {
                track.stalled = if headway.is_some() && headway == before { track.stalled + 1 } else { 0 };
                longest = longest.max(headway.map(|_| track.stalled));
            } else if before.zip(headway).is_some_and(|(before, headway)| before < headway) {
                track.tried = now;
            }
        }
        longest
    }

    fn mind_stall(&mut self, rank: usize, stalled: u32, now: Duration) {
        let (suspected, course) = (self.suspected(rank, now), &mut self.wire.peers.of(rank).course);
        match course.doubt {
            Doubt::Asked => return,
            _ if stalled < DOUBT_AFTER => course.doubt = Doubt::None,
            Doubt::None => {
                course.doubt = Doubt::Asked;
                return self.tell(rank, Word { kind: Word::DOUBT, ..Word::default() });
            }
            Doubt::Answered(beats, theirs) => {
                course.doubt = Doubt::Answered(beats + 1, theirs);
                let mut any = false;
                for (path, track) in course.tracks.iter_mut().enumerate() {
                    track.was_stalled = match (suspected | theirs) >> path & 1 {
                        1 if course.false_alarms == 0 => track.stalled >= DOUBT_AFTER,
                        _ => beats >= POLLED_FOR && track.stalled >= GIVE_UP_AFTER << course.false_alarms,
                    };
                    any |= track.was_stalled;
                }
                if any {
                    return self.stop(rank);
                }
            }
        }
        self.watchdog.is_stalled |= stalled > 0;
    }

    /// Notes the paths that an open epoch misses or finds slow, and moves its lead if another would be better.
    fn mind_rates(&mut self, rank: usize, now: Duration) {
        let beat = self.watchdog.timing.beat;
        for path in 0..self.wire.peers.of(rank).course.usual {
            let peer = self.wire.peers.of(rank);
            let (link, track) = (peer.links.start + path, &mut peer.course.tracks[path]);
            if let Some(share) = steering::standing(&mut peer.gauges, path) {
                let is_otherwise = if track.is_slow { share > SLOW.1 } else { share < SLOW.0 };
                track.evidence = if is_otherwise { track.evidence + 1 } else { 0 };
                // Where the paths share a bottleneck, one may be slow only because it is given little.
                if !track.is_slow && track.evidence == SLOW.2 / 2 {
                    steering::level(&mut peer.gauges, path);
                }
            }
            if track.evidence == SLOW.2 {
                (track.is_slow, track.evidence) = (!track.is_slow, 0);
                let change = if track.is_slow { Change::Slow } else { Change::Back };
                self.announce((rank, path), change);
            } else if track.standing != Standing::Up && !std::mem::replace(&mut track.is_missed, true) {
                self.suspect(link, now);
            }
        }
        let peer = self.wire.peers.of(rank);
        let course = &mut peer.course;
        if course.best(course.up()) != Some(peer.lead) && now > course.opened + (SETTLING << course.moves.min(6)) * beat
        {
            (course.moves, course.is_planned) = (course.moves + 1, true);
            self.stop(rank);
        }
    }

    fn suspect(&mut self, link: usize, now: Duration) {
        let Watchdog { suspects, timing, .. } = &mut self.watchdog;
        suspects.retain(|suspect| suspect.0 != link);
        suspects.push((link, now + SUSPECTED_FOR * timing.beat));
    }

    /// A bit for each of a peer's paths whose link has lately failed.
    pub(super) fn suspected(&mut self, rank: usize, now: Duration) -> u8 {
        let links = self.wire.peers.of(rank).links.clone();
        let suspects = self.watchdog.suspects.iter().filter(|(link, until)| links.contains(link) && now < *until);
        suspects.fold(0, |bits, (link, _)| bits | 1 << (link - links.start))
    }

    /// Both ends hear of a change, whichever has found it.
    pub(super) fn announce(&mut self, (rank, path): Path, change: Change) {
        self.watchdog.supervisor.note_change(rank, &self.wire.failover((rank, path)).port(), change);
        self.tell(rank, Word { kind: Word::CHANGE, flag: change as u32, number: path as u32, ..Word::default() });
    }

    /// Closes up to `excess` of a link's connections that have been idle since the `last` beat, the least recently used first.
    fn make_room(&mut self, link: usize, mut excess: usize, last: Duration) {
        let moving = self.table.transfers.iter().filter(|it| matches!(it.phase, Phase::Moving(_) | Phase::Offering(_)));
        let (moving, mut idle) = (HashSet::<_>::from_iter(moving.map(|it| it.side.receipt.peer)), Vec::new());
        let failover = self.wire.links[link].failover().expect("it has asked for room");
        for &rank in self.wire.peers.known().iter().filter(|&&rank| failover.is_connected(rank)) {
            let course = &self.wire.peers.get(rank).expect("it is known").course;
            let is_quiet = course.used.1 < last && course.tracks.iter().all(|track| track.headway.is_none());
            match course.stage {
                Stage::Stopping => excess = excess.saturating_sub(1),
                Stage::Open if is_quiet && !moving.contains(&rank) => idle.push((course.used.1, rank)),
                _ => {}
            }
        }
        idle.sort();
        idle.into_iter().take(excess).for_each(|(_, rank)| self.stop(rank));
    }
}
