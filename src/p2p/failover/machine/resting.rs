//! Leaving a path that works badly, and trying it again ever more rarely and gently.
//!
//! A path gets a **strike** each time that it is given up for a stall, or for losing far more packets than the others. From
//! the second strike on it rests while another path serves, twice as long each time. It then has to carry a run of probes
//! with little loss before it gets any of the job's traffic.

use std::time::Duration;

use super::joining::SPARE_AFTER;
use super::{Change, FailoverState, Sample, Stage, Standing, Step};
use crate::p2p::packet::PathPacket;
use crate::transport::Resends;

/// The strikes from which a path rests, and the most that count. The first rest takes so many beats.
const STRIKES: (u8, u8) = (2, 7);
const FIRST_REST: u32 = 20;
/// The probes that a path has to carry there and back after a rest.
const PROBES: u32 = 64;
/// Each lost packet adds this much to a path's score and each sent packet takes 1 off, so a loss of 1% is borne. One beat
/// changes the score by a bounded amount, since congestion loses packets in bursts.
const PER_LOSS: i64 = 100;
const PER_BEAT: i64 = 200;
/// A stall while the peer polls adds this much, which is all that shows loss on verbs. Each beat takes a little off.
const PER_STALL: i64 = 400;
const FADING: i64 = 5;
/// The score at which a path is left, if another has less than a quarter of it.
const LOSSY: i64 = 900;

/// How well a path has behaved.
#[derive(Clone, Copy, Default)]
pub(super) struct Record {
    pub strikes: u8,
    struck: Duration,
    score: i64,
    /// How many more probes have to come back, in an attempt that follows a rest.
    probes_left: Option<u32>,
}

impl Record {
    pub fn strike(&mut self, now: Duration) {
        self.hear(self.strikes + 1, now);
    }

    /// Takes on the peer's count of strikes, if that is higher.
    pub fn hear(&mut self, strikes: u8, now: Duration) {
        if strikes > self.strikes {
            (self.strikes, self.struck) = (strikes.min(STRIKES.1), now);
        }
    }

    pub fn forgive(&mut self) {
        self.strikes = self.strikes.saturating_sub(1);
    }

    pub fn note_stall(&mut self) {
        self.score += PER_STALL;
    }

    /// Whether the rest has passed, since the last strike and since the path was last `tried`.
    pub fn has_rested(&self, tried: Duration, step: &Step) -> bool {
        step.now >= self.struck.max(tried) + (FIRST_REST << (self.strikes - STRIKES.0)) * step.timing.beat
    }

    pub fn begin_attempt(&mut self, is_on_probation: bool) {
        (self.score, self.probes_left) = (0, is_on_probation.then_some(PROBES));
    }

    /// What the lower rank sends when a probe has come back. After the last of a run, it waits for the next beat.
    pub fn after_echo(&mut self) -> Option<PathPacket> {
        let Some(left) = &mut self.probes_left else { return Some(PathPacket::Proven) };
        *left = left.saturating_sub(1);
        (*left > 0).then_some(PathPacket::Probe)
    }

    /// Returns whether the path is trusted with a full share at once.
    pub fn note_up(&mut self) -> bool {
        (self.score, self.probes_left) = (0, None);
        self.strikes < STRIKES.0
    }

    fn add(&mut self, Resends { sent, lost }: Resends) {
        let change = (PER_LOSS * i64::from(lost as i32) - i64::from(sent)).clamp(-PER_BEAT, PER_BEAT);
        self.score = (self.score + change - FADING).clamp(0, 2 * LOSSY);
    }
}

impl FailoverState {
    /// Whether a path has a bad record, and the job can do without it: another is up, or may soon be.
    pub(super) fn is_on_probation(&self, path: usize, step: &Step) -> bool {
        let is_struck = |path: usize| self.tracks[path].record.strikes >= STRIKES.0;
        let is_early =
            matches!(&self.stage, Stage::Joining(it) if step.now < it.since + SPARE_AFTER * step.timing.beat);
        is_struck(path) && (self.up() != 0 || (is_early && !(0..self.usual).all(is_struck)))
    }

    /// Judges the paths that are on probation, and leaves one that has come to lose far more than another.
    pub(super) fn mind_losses(&mut self, sample: &Sample, step: &mut Step) {
        for (track, resends) in self.tracks.iter_mut().zip(sample.resends) {
            track.record.add(resends);
            match (track.standing, track.record.probes_left) {
                (Standing::Trying(_), Some(_)) if track.record.score > PER_LOSS => {
                    track.standing = Standing::Down;
                    track.record.strike(step.now);
                }
                (Standing::Trying(None), Some(0)) => track.standing = Standing::Trying(Some(PathPacket::Proven)),
                _ => {}
            }
        }
        let score = |path: &usize| self.tracks[*path].record.score;
        let up = || (0..self.tracks.len()).filter(|&path| self.tracks[path].standing == Standing::Up);
        let has_better = matches!(self.stage, Stage::Open) && up().any(|path| score(&path) < LOSSY / 4);
        if let Some(path) = up().find(|path| has_better && score(path) >= LOSSY) {
            let track = &mut self.tracks[path];
            track.record.hear(STRIKES.0.max(track.record.strikes + 1), step.now);
            track.is_lost = true;
            self.announce(path, Change::Lossy, step);
            self.stop(step);
        }
    }
}
