//! Ending an epoch: silencing a peer's paths, closing them, and finding out what is missing.

use super::{Action, Doubt, FailoverState, Hopeless, Stage, Standing, Step, Track, Word};
use crate::transport::{MOST_PATHS, Missing, Remains};

/// A path can pass its probes and lose every read or write. It is given up once that has happened so often running.
const FRUITLESS: u32 = 8;

/// A replay has each path's stream after its length, or nothing at all if no path has any.
fn compose(paths: &[Missing]) -> Vec<u8> {
    let mut replay = Vec::new();
    for Missing { stream, .. } in paths.iter().filter(|_| paths.iter().any(|path| !path.stream.is_empty())) {
        replay.extend(stream.len().to_ne_bytes());
        replay.extend(stream);
    }
    replay
}

impl FailoverState {
    pub(super) fn note_break(&mut self, path: usize, why: String, is_rejected: bool, step: &mut Step) {
        step.actions.extend(is_rejected.then(|| Action::Reject { path, why: why.clone() }));
        self.tracks[path].cause = Some(why);
        if self.tracks[path].standing == Standing::Up {
            self.stop(step);
        }
    }

    /// Begins to end the epoch, unless that has begun already.
    pub(super) fn stop(&mut self, step: &mut Step) {
        if self.can_fail() && (self.is_live() || matches!(self.stage, Stage::Resting)) {
            self.silence(step);
            let strikes = std::array::from_fn(|path| self.tracks.get(path).map_or(0, |track| track.record.strikes));
            self.tell(Word::Stop { strikes }, step);
        }
    }

    fn silence(&mut self, step: &mut Step) {
        self.was_open = matches!(std::mem::replace(&mut self.stage, Stage::Stopping), Stage::Open);
        step.actions.push(Action::Silence);
    }

    /// Both ends are silent, and this end has closed its paths.
    pub(super) fn count(&mut self, remains: Vec<Remains>, step: &mut Step) {
        let (mut counts, mut kept, mut unreported) = ([0; MOST_PATHS], Vec::new(), Vec::new());
        for ((remains, track), count) in remains.into_iter().zip(&mut self.tracks).zip(&mut counts) {
            *count = remains.count;
            kept.push((track.standing == Standing::Up).then_some(remains.kept));
            unreported.push(remains.unreported);
            *track = Track { standing: Standing::Down, tries: 0, stalled: 0, headway: None, cause: None, ..*track };
        }
        // Until its replay has been taken in, the peer sends nothing else. It then sends the same one again.
        let has_replay = !std::mem::replace(&mut self.replays.is_due, true);
        if has_replay {
            self.replays.unreported = unreported;
        }
        self.replays.incoming = Vec::new();
        (self.epoch, self.doubt) = (self.epoch + 1, Doubt::None);
        self.stage = Stage::Counting(self.was_open.then_some(kept));
        self.tell(Word::Counts { counts, has_replay }, step);
    }

    /// Works out the replay from the peer's counts.
    pub(super) fn reckon(&mut self, counts: [u64; MOST_PATHS], has_replay: bool, step: &mut Step) {
        let mut missing = Vec::new();
        match std::mem::replace(&mut self.stage, Stage::Resting) {
            Stage::Counting(Some(kept)) => {
                let each = kept.into_iter().zip(counts);
                let all = each.map(|(kept, count)| kept.map_or(Some(Missing::default()), |kept| kept(count))).collect();
                let Some(all) = all else {
                    return self.give_up(Hopeless::Because("bytes that were acknowledged have been lost"), step);
                };
                missing = all;
                self.replays.outgoing = compose(&missing);
            }
            _ if has_replay => self.replays.outgoing = Vec::new(),
            _ => {}
        }
        step.actions.push(Action::RollBack(missing));
    }

    /// Connects again if there is any need, unless reads and writes are lost at the same position time after time.
    pub(super) fn note_roll_back(&mut self, has_rendezvous: bool, position: u64, step: &mut Step) {
        if position != 0 {
            let (last, times, since) = self.stuck;
            self.stuck = if last == position { (position, times + 1, since) } else { (position, 1, step.now) };
            if self.stuck.1 >= FRUITLESS && step.now > self.stuck.2 + step.timing.limit {
                return self.give_up(Hopeless::Because("packets get through, but reads and writes do not"), step);
            }
        }
        if has_rendezvous || self.is_wanted || !self.replays.outgoing.is_empty() {
            self.join(step);
        }
    }

    pub(super) fn give_up(&mut self, why: Hopeless, step: &mut Step) {
        step.actions.push(Action::GiveUp(why));
        self.end(step);
    }

    pub(super) fn end(&mut self, step: &mut Step) {
        self.silence(step);
        step.actions.push(Action::End);
    }
}
