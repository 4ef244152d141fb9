//! Beginning an epoch: connecting the paths that work, choosing the lead, and exchanging the replays.
//!
//! The lower rank makes the attempts, and goes on making them for the paths that are down once the epoch is open.

use std::time::Duration;

use super::course::{Joining, Standing};
use super::{Change, Stage, Word};
use crate::p2p::endpoint::Endpoint;
use crate::p2p::packet::Packet;
use crate::p2p::packet::PathPacket::{self, Probe, Proven, Replay, Replayed};
use crate::p2p::steering::{self, Gauge};
use crate::p2p::wire::Path;
use crate::transport::Attempt;

/// Each end says that it is trying once in so many beats. One that has not for three times as long may be stopped.
const WORD_EVERY: u32 = 5;
/// An attempt that makes no headway is followed by another after so many beats. The pause doubles, up to the time given.
const PAUSE: (u32, Duration) = (3, Duration::from_secs(4));
/// A spare path is tried when no other has come up within so many beats, and each further one as many again twice over.
const SPARE_AFTER: u32 = 4;
/// How many beats the lead waits for a better path than the first that is up, and how many if the epoch was begun for that.
const BETTER_WITHIN: [u32; 2] = [1, 10];
/// The user is told of a path that has failed so many attempts, for so long.
const LOST_AFTER: (u32, Duration) = (2, Duration::from_millis(750));
const MOST_FALSE_ALARMS: u32 = 4;

impl Endpoint {
    /// Starts to connect, if the peer is resting.
    pub(super) fn join(&mut self, rank: usize) {
        let (now, course) = ((self.wire.clock)(), &mut self.wire.peers.of(rank).course);
        if matches!(course.stage, Stage::Resting) {
            course.stage = Stage::Joining(Joining { since: now, heard: now, is_answered: true, ..Joining::default() });
            self.attend_to(rank);
        }
    }

    /// Only time in which both ends try counts against them, since one that is stopped is not lost.
    pub(super) fn hear_trying(&mut self, rank: usize, word: &Word, now: Duration) {
        self.join(rank);
        let (watchdog, course) = (&self.watchdog, &mut self.wire.peers.of(rank).course);
        let Some(joining) = course.joining() else { return };
        let time =
            now.saturating_sub(std::mem::replace(&mut joining.heard, now)).min(2 * WORD_EVERY * watchdog.timing.beat);
        (joining.is_answered, joining.is_crowded) = (true, word.flag == 1 || watchdog.is_crowded(now));
        let time = if joining.is_crowded { Duration::ZERO } else { time };
        course.in_vain += time;
        if course.in_vain > watchdog.timing.limit && watchdog.rank < rank {
            let (usual, here) = (course.usual, watchdog.rank);
            let why = Vec::from_iter((0..usual).map(|path| {
                let cause = self.wire.peers.of(rank).course.tracks[path].cause.clone();
                let cause = cause.unwrap_or_else(|| "a long packet does not get through".into());
                format!("{} ({cause})", self.wire.failover((rank, path)).port())
            }));
            // The fault is likelier to be at the end that has trouble with more peers.
            let loser = if self.troubles() > word.number { here } else { rank };
            self.give_up(rank, loser, &format!("it has tried {}", why.join(" and ")));
        }
    }

    /// How many peers have ended, or are being connected.
    fn troubles(&self) -> u32 {
        let peers = self.wire.peers.known().iter().filter_map(|&rank| self.wire.peers.get(rank));
        peers.filter(|peer| matches!(peer.course.stage, Stage::Joining(_) | Stage::Ended(_))).count() as u32
    }

    /// Whether a step of connecting is one of this epoch, and of the path's latest attempt.
    pub(in crate::p2p) fn admits(&mut self, rank: usize, path: usize, attempt: Attempt) -> bool {
        let (now, course) = ((self.wire.clock)(), &mut self.wire.peers.of(rank).course);
        let (tries, is_current) = (attempt.0 as u32, course.attempt(attempt.0 as u32) == attempt);
        let is_stopped = matches!(course.stage, Stage::Stopping);
        let Some(track) = course.tracks.get_mut(path) else { return course.tracks.is_empty() };
        if !is_current || tries < track.tries || (is_stopped && tries > 0) || matches!(course.stage, Stage::Ended(_)) {
            return false;
        } else if tries > track.tries {
            (track.standing, track.tries, track.tried) = (Standing::Trying(None), tries, now);
            self.attend_to(rank);
        }
        true
    }

    pub(super) fn heed_packet(&mut self, (rank, path): Path, kind: PathPacket, part: &[u8]) {
        let (is_lower, course) = (self.watchdog.rank < rank, &mut self.wire.peers.of(rank).course);
        let is_live = course.is_live();
        match (kind, &mut course.tracks[path].standing) {
            (Probe, Standing::Trying(owed)) => *owed = Some(if is_lower { Proven } else { Probe }),
            (Proven, Standing::Trying(_)) if is_live => self.note_up((rank, path)),
            (Replay { len }, _) => {
                course.legacy.incoming.extend(part);
                if course.legacy.incoming.len() == len {
                    self.take_in_replay(rank);
                }
            }
            (Replayed, _) => course.joining().into_iter().for_each(|joining| joining.is_acknowledged = true),
            _ => {}
        }
        self.attend_to(rank);
    }

    fn note_up(&mut self, (rank, path): Path) {
        self.wire.tally.reconnections.add(1);
        let peer = self.wire.peers.of(rank);
        let track = &mut peer.course.tracks[path];
        (track.standing, track.headway, track.stalled, track.cause) = (Standing::Up, None, 0, None);
        if std::mem::take(&mut track.was_stalled) && track.tries == 1 {
            peer.course.false_alarms = MOST_FALSE_ALARMS.min(peer.course.false_alarms + 1);
        }
        let (was_missed, was_lost) = (std::mem::take(&mut track.is_missed), std::mem::take(&mut track.is_lost));
        peer.gauges.get_mut(path).into_iter().for_each(Gauge::restart);
        if was_missed {
            steering::level(&mut peer.gauges, path);
        }
        if peer.usable != 0 {
            peer.usable |= 1 << path;
        }
        if was_lost {
            self.announce((rank, path), Change::Back);
        }
    }

    fn send_own(&mut self, path: Path, packet: PathPacket, payload: &[u8]) -> bool {
        let header = Packet::Failover(packet).encode(0);
        self.wire.link(path).try_send(path.0, &header, payload.len(), &mut |room| room.copy_from_slice(payload))
            == Ok(true)
    }

    /// Takes the steps that can be taken now, and returns whether there were any.
    pub(super) fn connect(&mut self, rank: usize, now: Duration) -> bool {
        let (mut any, whole) = (false, self.wire.abilities(rank).whole);
        for path in 0..self.wire.paths(rank) {
            if !self.wire.peers.of(rank).course.is_live() {
                return any;
            } else if self.watchdog.rank < rank && self.is_due((rank, path), now) {
                self.try_again((rank, path), now);
            }
            let Standing::Trying(Some(kind)) = self.wire.peers.of(rank).course.tracks[path].standing else { continue };
            let (header, len) = (Packet::Failover(kind).encode(0), if kind == Probe { whole } else { 0 });
            if self.wire.link((rank, path)).try_send(rank, &header, len, &mut |room| room.fill(0)) == Ok(true) {
                self.wire.peers.of(rank).course.tracks[path].standing = Standing::Trying(None);
                (kind == Proven).then(|| self.note_up((rank, path)));
                any = true;
            }
        }
        let (beat, is_crowded) = (self.watchdog.timing.beat, self.watchdog.is_crowded(now));
        let Some(joining) = self.wire.peers.of(rank).course.joining() else { return any };
        // Words do not pile up for a peer that is stopped.
        if now >= joining.next_word && std::mem::take(&mut joining.is_answered) {
            joining.next_word = now + WORD_EVERY * beat;
            let number = self.troubles();
            self.tell(rank, Word { kind: Word::TRYING, flag: is_crowded.into(), number, ..Word::default() });
        }
        self.choose_lead(rank, now).is_some_and(|lead| self.exchange_replays((rank, lead), now)) || any
    }

    fn is_due(&mut self, (rank, path): Path, now: Duration) -> bool {
        let (beat, course) = (self.watchdog.timing.beat, &self.wire.peers.of(rank).course);
        let track = &course.tracks[path];
        let is_needed = match (&course.stage, path.checked_sub(course.usual)) {
            (Stage::Joining(joining), _) if now > joining.heard + 3 * WORD_EVERY * beat => false,
            (Stage::Joining(_), None) => true,
            (Stage::Joining(joining), Some(spare)) => {
                course.up() == 0
                    && !joining.is_crowded
                    && now >= joining.since + (2 * spare as u32 + 1) * SPARE_AFTER * beat
            }
            (_, spare) => spare.is_none() && course.used.1 >= track.tried,
        };
        let pause = (PAUSE.0 * beat).saturating_mul(1 << track.tries.saturating_sub(1).min(16)).min(PAUSE.1);
        is_needed && track.standing != Standing::Up && (track.tries == 0 || now >= track.tried + pause)
    }

    fn try_again(&mut self, (rank, path): Path, now: Duration) {
        let course = &mut self.wire.peers.of(rank).course;
        let (since, is_crowded) = match &course.stage {
            Stage::Joining(joining) => (joining.since, joining.is_crowded),
            _ => (course.opened, self.watchdog.is_crowded(now)),
        };
        let (attempt, track) = (course.attempt(course.tracks[path].tries + 1), &mut course.tracks[path]);
        let is_lost = path < course.usual && track.tries >= LOST_AFTER.0 && now >= since + LOST_AFTER.1 && !is_crowded;
        (track.standing, track.tries, track.tried) = (Standing::Trying(Some(Probe)), track.tries + 1, now);
        if is_lost && !std::mem::replace(&mut track.is_lost, true) {
            self.announce((rank, path), Change::Lost);
        }
        self.wire.failover((rank, path)).connect(rank, attempt);
    }

    fn choose_lead(&mut self, rank: usize, now: Duration) -> Option<usize> {
        let (suspected, course) = (self.suspected(rank, now), &mut self.wire.peers.of(rank).course);
        let hoped_for = (u8::MAX >> (8 - course.usual)) & if course.is_planned { u8::MAX } else { !suspected };
        let (best, hope) = (course.best(course.up())?, course.best(course.up() | hoped_for));
        let patience = BETTER_WITHIN[usize::from(course.is_planned)] * self.watchdog.timing.beat;
        let joining = course.joining()?;
        let may_choose = hope == Some(best) || now >= *joining.first_up.get_or_insert(now) + patience;
        joining.lead = joining.lead.or(may_choose.then_some(best));
        joining.lead
    }

    /// Returns whether a packet has gone, or the epoch has opened.
    fn exchange_replays(&mut self, lead @ (rank, path): Path, now: Duration) -> bool {
        let (whole, course) = (self.wire.abilities(rank).whole, &mut self.wire.peers.of(rank).course);
        let (replay, is_due, mut any) = (std::mem::take(&mut course.legacy.outgoing), course.legacy.is_due, false);
        let Stage::Joining(mut joining) = std::mem::replace(&mut course.stage, Stage::Open) else {
            unreachable!("only such a peer chooses its lead")
        };
        if !is_due && !joining.has_acknowledged {
            any = self.send_own(lead, Replayed, &[]);
            joining.has_acknowledged = any;
        }
        while joining.sent != Some(replay.len()) {
            let (at, header) = (joining.sent.unwrap_or(0), Replay { len: replay.len() });
            let end = replay.len().min(at + whole);
            if !self.send_own(lead, header, &replay[at..end]) {
                break;
            }
            (joining.sent, any) = (Some(end), true);
        }
        let course = &mut self.wire.peers.of(rank).course;
        if !(joining.is_acknowledged && joining.has_acknowledged) {
            (course.legacy.outgoing, course.stage) = (replay, Stage::Joining(joining));
            return any;
        }
        (course.is_wanted, course.is_planned, course.in_vain) = (false, false, Duration::ZERO);
        (course.opened, course.used.1) = (now, now);
        let up = course.up();
        self.wire.peers.open(rank, path, up);
        true
    }
}
