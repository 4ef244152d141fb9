//! Waits that no single operation stands for: a wait for any of several requests, and a run of empty polls.
//!
//! They are shown, warned of and timed out like any other. A rank that has left is no error here, since the program may
//! be waiting for something else as well, or may yet cancel.

use super::watch::Watch;
use crate::engine::health::timers::Vigil;
use crate::engine::health::waits::Waiting;
use crate::engine::progress::polling;
use crate::engine::rank::group::Group;
use crate::error::Result;
use crate::status::clock;

/// A wait for several requests reads the clock once in this many turns.
const TURNS_PER_CLOCK: u32 = 16;

/// What such a wait is for.
#[doc(hidden)]
#[derive(Clone, Default)]
pub struct Sought {
    pub call: &'static str,
    pub tag: Option<u32>,
    /// The ranks of the job of which one has to act. If it is empty, any rank of the communicator will do.
    pub ranks: Vec<usize>,
    /// Whether the call needs other ranks after these, as a test for all of a list does.
    pub is_first_of_all: bool,
}

impl Vigil {
    /// Notes that the rank has waited from one time to another. A timeout fails the communicator.
    fn go_on(&mut self, group: &Group, mut sought: Sought, [from, now]: [u64; 2]) -> Result<()> {
        // A loop may poll several requests in turn, and any of them may be the one that it needs.
        let is_widened = self.seen != 0 && !sought.is_first_of_all;
        if is_widened && (self.ranks.is_empty() || sought.ranks.is_empty()) {
            sought.ranks.clear();
        } else if is_widened {
            sought.ranks.extend(&self.ranks);
        }
        sought.ranks.sort_unstable();
        sought.ranks.dedup();
        (self.since, self.seen, self.ranks) = (if self.seen == 0 { from } else { self.since }, now, sought.ranks);
        let (mut watch, waiting) =
            (Watch::resume(group, self.since, self.key), Waiting::Message(sought.call, sought.tag));
        watch.look_among(waiting, &self.ranks, now);
        let outcome = self.timer.mind(&watch, now, true).map(|looks| {
            // Being asked wakes a rank's progress thread, and tells this rank of a failure there.
            let asked = looks.and_then(|looks| self.ranks.get(looks % self.ranks.len().max(1)));
            asked.into_iter().for_each(|&rank| group.engine.health.ask(&group.comm_state, rank, false));
        });
        self.key = watch.suspend();
        outcome
    }

    /// Ends it at a time, by the doing of a rank of the job if that is known.
    fn end(&mut self, group: &Group, at: u64, by: Option<usize>) {
        let ended = std::mem::take(self);
        Watch::resume(group, ended.since, ended.key).end_at(at, by);
    }
}

impl Group {
    /// Makes a test or a probe. `look` gives what it has found, and the rank of the job from which that came.
    #[inline]
    pub fn poll<T>(
        &self,
        look: impl FnOnce() -> Option<(T, Option<usize>)>,
        sought: impl FnOnce() -> Sought,
    ) -> Result<Option<T>> {
        let mut slice = None;
        match polling::poll(look, &mut slice) {
            Some(((found, source), has_waited)) => {
                if let Some(mut vigil) = has_waited.then(|| self.engine.polling.try_lock()).flatten() {
                    let end = clock::now().min(vigil.seen + polling::LONGEST_BREAK);
                    vigil.end(self, end, source);
                }
                Ok(Some(found))
            }
            None => {
                self.engine.note_empty_look();
                slice.map_or(Ok(None), |slice| self.note_slice(slice, sought()).map(|()| None))
            }
        }
    }

    #[cold]
    fn note_slice(&self, [from, to]: [u64; 2], sought: Sought) -> Result<()> {
        // A thread that finds it locked leaves the wait to the one that is polling too.
        let Some(mut vigil) = self.engine.polling.try_lock() else { return Ok(()) };
        let seen = vigil.seen;
        if from > seen {
            vigil.end(self, seen, None);
        }
        vigil.go_on(self, sought, [from, to.max(seen)])
    }

    /// Makes progress until `look` has found something, as for [`poll`](Self::poll). It fails only by a timeout.
    pub fn wait_among<T>(
        &self,
        mut look: impl FnMut() -> Option<(T, Option<usize>)>,
        sought: impl Fn() -> Sought,
    ) -> Result<T> {
        let (mut vigil, mut turns, mut since) = (Vigil::default(), 0u32, None);
        let look = || {
            if let Some(found) = look() {
                return Some(Ok(found));
            }
            turns = turns.wrapping_add(1);
            let now = (turns.is_multiple_of(TURNS_PER_CLOCK) || self.engine.crowded).then(clock::now)?;
            let since = *since.get_or_insert(now);
            // Describing a long list takes as long as looking at it.
            let is_due = now > since.max(vigil.seen) + Watch::LONG;
            is_due.then(|| vigil.go_on(self, sought(), [since, now]))?.err().map(Err)
        };
        let outcome = self.engine.drive(true, None, look).expect("there is no time limit");
        if vigil.key.is_some() {
            vigil.end(self, clock::now(), outcome.as_ref().ok().and_then(|found| found.1));
        }
        outcome.map(|found| found.0)
    }
}
