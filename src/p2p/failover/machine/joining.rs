//! Beginning an epoch: connecting the paths that work, choosing the lead, and exchanging the replays.
//!
//! The lower rank makes the attempts, and goes on making them for the paths that are down once the epoch is open.

use std::time::Duration;

use super::{Action, Change, FailoverState, Hopeless, Joining, Stage, Standing, Step, Track, Word};
use crate::p2p::packet::PathPacket::{self, Probe, Proven, Replay, Replayed};
use crate::transport::Attempt;

/// Each end says that it is trying once in so many beats. One that has not for three times as long may be stopped.
const WORD_EVERY: u32 = 5;
/// An attempt that makes no headway is followed by another after so many beats. The pause doubles, up to the time given.
const PAUSE: (u32, Duration) = (3, Duration::from_secs(4));
/// A spare path is tried when no other has come up within so many beats, and each further one as many again twice over.
pub(super) const SPARE_AFTER: u32 = 4;
/// How many beats the lead waits for a better path than the first that is up, and how many if the epoch was begun for that.
const BETTER_WITHIN: [u32; 2] = [1, 10];
/// The user is told of a path that has failed so many attempts, for so long.
const LOST_AFTER: (u32, Duration) = (2, Duration::from_millis(750));
const MOST_FALSE_ALARMS: u32 = 4;

impl FailoverState {
    /// Starts to connect, if the peer is resting.
    pub(super) fn join(&mut self, step: &mut Step) {
        if matches!(self.stage, Stage::Resting) {
            let now = step.now;
            self.stage = Stage::Joining(Joining { since: now, heard: now, is_answered: true, ..Joining::default() });
            step.actions.push(Action::Attend);
        }
    }

    /// Only time in which both ends try counts against them, since one that is stopped is not lost.
    pub(super) fn hear_trying(&mut self, troubles: u32, is_crowded: bool, step: &mut Step) {
        self.join(step);
        let Some(joining) = self.joining() else { return };
        let silence = step.now.saturating_sub(std::mem::replace(&mut joining.heard, step.now));
        (joining.is_answered, joining.is_crowded) = (true, is_crowded || step.is_crowded);
        if !joining.is_crowded {
            self.in_vain += silence.min(2 * WORD_EVERY * step.timing.beat);
        }
        if self.in_vain > step.timing.limit && step.is_lower {
            let causes = self.tracks[..self.usual].iter().map(|track| track.cause.clone()).collect();
            // The fault is likelier to be at the end that has trouble with more peers.
            self.give_up(Hopeless::NoPath { causes, is_at_fault: step.troubles > troubles }, step);
        }
    }

    fn attempt(&self, tries: u32) -> Attempt {
        Attempt(u64::from(self.epoch) << 32 | u64::from(tries))
    }

    /// Whether a link's step of connecting is one of this epoch, and of the path's latest attempt.
    pub(in crate::p2p::failover) fn admits(&mut self, path: usize, attempt: Attempt, step: &mut Step) -> bool {
        let tries = attempt.0 as u32;
        let is_refused =
            self.attempt(tries) != attempt || self.end_error().is_some() || (self.is_stopping() && tries > 0);
        let Some(track) = self.tracks.get_mut(path) else { return !self.can_fail() };
        if is_refused || tries < track.tries {
            return false;
        } else if tries > track.tries {
            (track.standing, track.tries, track.tried) = (Standing::Trying(None), tries, step.now);
            step.actions.push(Action::Attend);
        }
        true
    }

    pub(super) fn note_packet(&mut self, path: usize, packet: PathPacket, part: &[u8], step: &mut Step) {
        let is_live = self.is_live();
        let Track { standing, record, .. } = &mut self.tracks[path];
        match (packet, standing) {
            (Probe, Standing::Trying(owed)) => *owed = if step.is_lower { record.after_echo() } else { Some(Probe) },
            (Proven, Standing::Trying(_)) if is_live => self.note_up(path, step),
            (Replay { len }, _) => {
                let replays = &mut self.replays;
                replays.incoming.extend(part);
                if replays.incoming.len() == len {
                    replays.is_due = false;
                    let (replay, unreported) =
                        (std::mem::take(&mut replays.incoming), std::mem::take(&mut replays.unreported));
                    step.actions.push(Action::TakeIn { replay, unreported });
                }
            }
            (Replayed, _) => self.joining().into_iter().for_each(|joining| joining.is_acknowledged = true),
            _ => {}
        }
        step.actions.push(Action::Attend);
    }

    fn note_up(&mut self, path: usize, step: &mut Step) {
        let track = &mut self.tracks[path];
        (track.standing, track.headway, track.stalled, track.cause) = (Standing::Up, None, 0, None);
        if std::mem::take(&mut track.was_stalled) && track.tries == 1 {
            self.false_alarms = MOST_FALSE_ALARMS.min(self.false_alarms + 1);
        }
        step.actions.push(Action::Use { path });
        // A path with a bad record has to earn its share again.
        let is_trusted = track.record.note_up();
        step.actions.extend((std::mem::take(&mut track.is_missed) && is_trusted).then_some(Action::Level { path }));
        if std::mem::take(&mut track.is_lost) {
            self.announce(path, Change::Back, step);
        }
    }

    /// Takes the steps of connecting that can be taken now.
    pub(super) fn connect(&mut self, step: &mut Step) {
        for path in 0..if self.is_live() { self.tracks.len() } else { 0 } {
            if step.is_lower && self.is_due(path, step) {
                self.try_again(path, step);
            }
            if let Standing::Trying(Some(packet)) = self.tracks[path].standing {
                step.actions.push(Action::Send { path, packet });
            }
        }
        let Some(joining) = self.joining() else { return };
        // Words do not pile up for a peer that is stopped.
        if step.now >= joining.next_word && std::mem::take(&mut joining.is_answered) {
            joining.next_word = step.now + WORD_EVERY * step.timing.beat;
            self.tell(Word::Trying { troubles: step.troubles, is_crowded: step.is_crowded }, step);
        }
        let is_due = self.replays.is_due;
        let (Some(path), Some(joining)) = (self.choose_lead(step), self.joining()) else { return };
        step.actions.extend((!is_due && !joining.has_acknowledged).then_some(Action::Send { path, packet: Replayed }));
        self.send_replay(step);
        self.open_if_ready(step);
    }

    fn is_due(&self, path: usize, step @ &Step { now, timing, .. }: &Step) -> bool {
        let (beat, track) = (timing.beat, &self.tracks[path]);
        let is_needed = match (&self.stage, path.checked_sub(self.usual)) {
            (Stage::Joining(joining), _) if now > joining.heard + 3 * WORD_EVERY * beat => false,
            (Stage::Joining(_), None) => true,
            (Stage::Joining(joining), Some(spare)) => {
                let delay = (2 * spare as u32 + 1) * SPARE_AFTER * beat;
                self.up() == 0 && !joining.is_crowded && now >= joining.since + delay
            }
            (_, spare) => spare.is_none() && self.used >= track.tried,
        };
        let pause = (PAUSE.0 * beat).saturating_mul(1 << track.tries.saturating_sub(1).min(16)).min(PAUSE.1);
        let has_rested = !self.is_on_probation(path, step) || track.record.has_rested(track.tried, step);
        is_needed && has_rested && track.standing != Standing::Up && (track.tries == 0 || now >= track.tried + pause)
    }

    fn try_again(&mut self, path: usize, step: &mut Step) {
        let (since, is_crowded) = match &self.stage {
            Stage::Joining(joining) => (joining.since, joining.is_crowded),
            _ => (self.opened, step.is_crowded),
        };
        let (attempt, is_on_probation) = (self.attempt(self.tracks[path].tries + 1), self.is_on_probation(path, step));
        let track = &mut self.tracks[path];
        track.record.begin_attempt(is_on_probation);
        let is_lost =
            path < self.usual && track.tries >= LOST_AFTER.0 && step.now >= since + LOST_AFTER.1 && !is_crowded;
        (track.standing, track.tries, track.tried) = (Standing::Trying(Some(Probe)), track.tries + 1, step.now);
        if is_lost && !std::mem::replace(&mut track.is_lost, true) {
            self.announce(path, Change::Lost, step);
        }
        step.actions.push(Action::Connect { path, attempt });
    }

    fn choose_lead(&mut self, step: &Step) -> Option<usize> {
        let hoped_for = (u8::MAX >> (8 - self.usual)) & if self.is_planned { u8::MAX } else { !step.suspected };
        let (best, hope) = (self.best(self.up())?, self.best(self.up() | hoped_for));
        let patience = BETTER_WITHIN[usize::from(self.is_planned)] * step.timing.beat;
        let joining = self.joining()?;
        let may_choose = hope == Some(best) || step.now >= *joining.first_up.get_or_insert(step.now) + patience;
        joining.lead = joining.lead.or(may_choose.then_some(best));
        joining.lead
    }

    pub(super) fn note_sent(&mut self, path: usize, packet: PathPacket, step: &mut Step) {
        match packet {
            Proven => self.note_up(path, step),
            Replayed => {
                self.joining().into_iter().for_each(|joining| joining.has_acknowledged = true);
                self.open_if_ready(step);
            }
            _ => self.tracks[path].standing = Standing::Trying(None),
        }
    }

    pub(super) fn note_replay_sent(&mut self, end: usize, step: &mut Step) {
        self.joining().into_iter().for_each(|joining| joining.sent = Some(end));
        self.send_replay(step);
    }

    fn send_replay(&self, step: &mut Step) {
        let Stage::Joining(Joining { lead: Some(path), sent, .. }) = self.stage else { return };
        let is_sent = sent == Some(self.replays.outgoing.len());
        step.actions.extend((!is_sent).then(|| Action::SendReplay { path, start: sent.unwrap_or(0) }));
    }

    /// Opens the epoch if each end has taken in the other's replay, and has said so.
    fn open_if_ready(&mut self, step: &mut Step) {
        if let Stage::Joining(Joining { lead: Some(lead), is_acknowledged: true, has_acknowledged: true, .. }) =
            self.stage
        {
            (self.stage, self.lead, self.replays.outgoing) = (Stage::Open, lead, Vec::new());
            (self.is_wanted, self.is_planned, self.in_vain) = (false, false, Duration::ZERO);
            (self.opened, self.used) = (step.now, step.now);
            step.actions.push(Action::Open { lead });
        }
    }
}
