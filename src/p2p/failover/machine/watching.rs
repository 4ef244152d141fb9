//! Looking at a peer's paths once a beat: which have stalled, and which are slow.
//!
//! A path also stalls when its peer does not poll, which is no fault. So the peer is asked first, and is woken by that.

use std::time::Duration;

use super::{Action, Change, Doubt, FailoverState, Stage, Standing, Step, Word};
use crate::transport::{MOST_PATHS, Resends};

/// The beats of a stall after which the peer is asked, and after which the path is given up. The second doubles with
/// each false alarm. In any case the path's link first has the time to send a lost packet again.
const DOUBT_AFTER: u32 = 2;
const GIVE_UP_AFTER: u32 = 12;
/// The beats that a peer has had to poll by then.
const POLLED_FOR: u32 = 2;
/// One false alarm, and one strike against each path that is up, is forgotten in so many beats.
const REMEMBERED_FOR: u32 = 600;
/// A path is slow once its measurements in so many beats running have been under the first share of the best one's
/// speed, and back once they have been over the second.
const SLOW: (f64, f64, u32) = (0.3, 0.6, 8);
/// The beats before the lead is first moved to a better path. They double each time, up to six times over.
const SETTLING: u32 = 10;
/// The beats for which an attempt or a packet keeps the progress thread awake, and for which a want of room is remembered.
pub(in crate::p2p::failover) const FRESH: u32 = 10;

/// What the endpoint sees of a peer at a beat.
#[derive(Default)]
pub(in crate::p2p) struct Sample {
    /// How many beats there have been.
    pub number: u32,
    /// The packets that have gone both ways.
    pub packets: u64,
    /// Whether the peer has ended, or has been given up.
    pub is_gone: bool,
    /// For each path with bytes to be acknowledged, a count that grows as they are.
    pub headways: [Option<u64>; MOST_PATHS],
    /// For each path, how long its link may wait before it sends a lost packet again, and what it has sent since the last beat.
    pub resend_times: [Duration; MOST_PATHS],
    pub resends: [Resends; MOST_PATHS],
    /// For each path that has been measured since the last beat, its speed as a share of the best other path's.
    pub shares: [Option<f64>; MOST_PATHS],
}

impl FailoverState {
    /// Whether a beat has anything to look at.
    pub(in crate::p2p::failover) fn is_watched(&self) -> bool {
        self.can_fail() && !matches!(self.stage, Stage::Resting | Stage::Ended(_))
    }

    /// Whether a path is connected, or is being.
    pub(in crate::p2p::failover) fn has_connection(&self, path: usize) -> bool {
        self.is_live() && self.tracks[path].standing != Standing::Down
    }

    /// When the open epoch last carried a packet, if none is waiting to be acknowledged.
    pub(in crate::p2p::failover) fn idle_since(&self) -> Option<Duration> {
        let is_quiet = self.tracks.iter().all(|track| track.headway.is_none());
        (matches!(self.stage, Stage::Open) && is_quiet).then_some(self.used)
    }

    /// Whether an epoch is being begun with a peer that answers, and whether any attempt to connect a path is young.
    pub(in crate::p2p::failover) fn is_connecting(&self, now: Duration, beat: Duration) -> (bool, bool) {
        let mut trying = self.tracks.iter().filter(|it| matches!(it.standing, Standing::Trying(_)));
        let joins = matches!(&self.stage, Stage::Joining(joining) if now < joining.heard + 2 * FRESH * beat);
        (joins, self.is_live() && trying.any(|track| now < track.tried + FRESH * beat))
    }

    pub(super) fn beat(&mut self, sample: &Sample, step: &mut Step) {
        if std::mem::replace(&mut self.packets, sample.packets) != sample.packets {
            self.used = step.now;
        }
        if sample.number.is_multiple_of(REMEMBERED_FOR) {
            self.false_alarms = self.false_alarms.saturating_sub(1);
            self.tracks.iter_mut().filter(|it| it.standing == Standing::Up).for_each(|it| it.record.forgive());
        }
        let (is_open, is_recent) = (matches!(self.stage, Stage::Open), step.now < self.used + FRESH * step.timing.beat);
        let stalled = if self.is_live() { self.note_headway(sample, step.now) } else { None };
        if sample.is_gone && (!is_open || stalled >= Some(DOUBT_AFTER)) {
            return self.end(step);
        }
        self.mind_stall(stalled.unwrap_or(0), sample, step);
        if self.is_live() {
            self.mind_losses(sample, step);
        }
        if matches!(self.stage, Stage::Open) {
            self.mind_rates(sample, step);
        }
        let is_incomplete = !is_open || self.tracks[..self.usual].iter().any(|it| it.standing != Standing::Up);
        step.actions.extend(is_incomplete.then_some(Action::Attend));
        step.actions.extend((stalled.is_some() || is_recent || !is_open).then_some(Action::KeepBeating));
    }

    /// Returns the longest stall, if any path that is up has bytes to be acknowledged.
    fn note_headway(&mut self, sample: &Sample, now: Duration) -> Option<u32> {
        let mut longest = None;
        for (track, headway) in self.tracks.iter_mut().zip(sample.headways) {
            let before = std::mem::replace(&mut track.headway, headway);
            if track.standing == Standing::Up {
                track.stalled = if headway.is_some() && headway == before { track.stalled + 1 } else { 0 };
                longest = longest.max(headway.map(|_| track.stalled));
            } else if before.zip(headway).is_some_and(|(before, headway)| before < headway) {
                track.tried = now;
            }
        }
        longest
    }

    fn mind_stall(&mut self, stalled: u32, sample: &Sample, step: &mut Step) {
        match self.doubt {
            Doubt::Asked => return,
            _ if stalled < DOUBT_AFTER => self.doubt = Doubt::None,
            Doubt::None => {
                self.doubt = Doubt::Asked;
                return self.tell(Word::Doubt, step);
            }
            Doubt::Answered(beats, theirs) => {
                self.doubt = Doubt::Answered(beats + 1, theirs);
                for (path, track) in self.tracks.iter_mut().enumerate() {
                    if beats == POLLED_FOR && track.stalled > POLLED_FOR {
                        track.record.note_stall();
                    }
                    track.was_stalled = match (step.suspected | theirs) >> path & 1 {
                        _ if track.stalled.saturating_sub(1) * step.timing.beat < sample.resend_times[path] => false,
                        1 if self.false_alarms == 0 => track.stalled >= DOUBT_AFTER,
                        _ => beats >= POLLED_FOR && track.stalled >= GIVE_UP_AFTER << self.false_alarms,
                    };
                }
                if self.tracks.iter().any(|track| track.was_stalled) {
                    self.tracks.iter_mut().filter(|it| it.was_stalled).for_each(|it| it.record.strike(step.now));
                    return self.stop(step);
                }
            }
        }
        step.actions.extend((stalled > 0).then_some(Action::KeepPolling));
    }

    /// Notes the paths that an open epoch misses or finds slow, and moves its lead if another would be better.
    fn mind_rates(&mut self, sample: &Sample, step: &mut Step) {
        for path in 0..self.usual {
            let track = &mut self.tracks[path];
            if let Some(share) = sample.shares[path] {
                let is_otherwise = if track.is_slow { share > SLOW.1 } else { share < SLOW.0 };
                track.evidence = if is_otherwise { track.evidence + 1 } else { 0 };
                // Where the paths share a bottleneck, one may be slow only because it is given little.
                step.actions.extend((!track.is_slow && track.evidence == SLOW.2 / 2).then_some(Action::Level { path }));
            }
            if track.evidence == SLOW.2 {
                (track.is_slow, track.evidence) = (!track.is_slow, 0);
                let change = if track.is_slow { Change::Slow } else { Change::Back };
                self.announce(path, change, step);
            } else if track.standing != Standing::Up && !std::mem::replace(&mut track.is_missed, true) {
                step.actions.push(Action::Suspect { path });
            }
        }
        let has_settled = step.now > self.opened + (SETTLING << self.moves.min(6)) * step.timing.beat;
        if has_settled && self.best(self.up()) != Some(self.lead) {
            (self.moves, self.is_planned) = (self.moves + 1, true);
            self.stop(step);
        }
    }
}
