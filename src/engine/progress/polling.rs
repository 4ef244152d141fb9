//! Tells a thread that waits by polling from one that computes between its polls.
//!
//! A poll is a test or a probe that does not wait. A thread's empty polls are judged a slice of time at once, and a slice
//! is a wait if the thread has spent most of it in them. A wait outlasts a brief interruption, as by a signal or a lock.

use std::cell::Cell;

use nix::sys::resource::{UsageWho, getrusage};
use nix::time::{ClockId, clock_gettime};

use crate::status::clock::{self, nanoseconds};

/// The nanoseconds of a slice, at least.
const SLICE: u64 = 100_000;
/// A gap between polls that is shorter than this is only the loop around them, which an interpreter may run.
const LOOP: u64 = 4_000;
/// While polls follow each other that closely, the clock is read once in so many. The number is prime, so that each
/// request of a loop over several gets its turn to be described.
const STRIDE: u32 = 13;

/// An interruption ends a wait once it has lasted as long as the wait had, or this long.
pub(crate) const LONGEST_BREAK: u64 = 20_000_000;

/// The start and the end of a slice that has just ended, if it was part of a wait.
pub(crate) type Slice = Option<[u64; 2]>;

/// The nanoseconds for which a thread has run, and how often it has given up its core to sleep.
#[derive(Clone, Copy)]
struct Usage {
    ran: u64,
    sleeps: i64,
}

impl Usage {
    fn now() -> Self {
        let ran = clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map_or(0, |time| nanoseconds(time.into()));
        Self { ran, sleeps: getrusage(UsageWho::RUSAGE_THREAD).map_or(0, |it| it.voluntary_context_switches()) }
    }
}

#[derive(Clone, Copy)]
struct Meter {
    /// When the slice began, and when the clock was last read after a poll.
    start: u64,
    last: u64,
    /// The slice's time in polls, and between them. A poll as long as a slice is in neither, since it may have given the
    /// core away, which only the thread's usage can show.
    inside: u64,
    between: u64,
    /// As of the start of the slice, unless the thread was clearly at other work before that.
    usage: Option<Usage>,
    /// How long an interruption could be without ending the wait.
    leeway: u64,
    has_waited: bool,
    is_tight: bool,
}

impl Meter {
    const NEW: Self =
        Self { start: 0, last: 0, inside: 0, between: 0, usage: None, leeway: 0, has_waited: false, is_tight: false };

    /// Takes the polls that have ended by now. If there was only one, `began` is its start.
    fn count(&mut self, began: Option<u64>, now: u64, usage: impl FnOnce() -> Usage) -> Slice {
        if self.start == 0 {
            (self.start, self.last) = (now, now);
            return None;
        }
        let (period, polls) = (now - self.last, if began.is_some() { 1 } else { u64::from(STRIDE) });
        (self.last, self.is_tight) = (now, period < LOOP * polls);
        let gap = began.map_or(period, |began| period.saturating_sub(now - began));
        let gap = if self.is_tight || gap < LOOP { 0 } else { gap };
        // Polls that were not timed have taken some time, though the thread may have lost its core among them.
        let gap = if began.is_none() { gap.saturating_sub(LOOP * polls) } else { gap };
        let inside = if period - gap < SLICE { period - gap } else { 0 };
        (self.inside, self.between) = (self.inside + inside, self.between + gap);
        let (start, whole) = (self.start, now - self.start);
        if whole < SLICE {
            return None;
        }
        // Time in which another thread had the core is left out, unless this thread went to sleep.
        let usage = (self.leeway > 0 || 2 * self.between < whole).then(usage);
        let is_wait = match self.usage.zip(usage).filter(|(a, b)| a.sleeps == b.sleeps).map(|(a, b)| b.ran - a.ran) {
            Some(ran) => ran < LOOP || 2 * self.inside.max(ran.saturating_sub(self.between)) >= ran,
            None => 2 * self.inside >= whole,
        };
        let leeway = if is_wait { LONGEST_BREAK.min(self.leeway + whole) } else { self.leeway.saturating_sub(whole) };
        *self =
            Self { start: now, inside: 0, between: 0, usage, leeway, has_waited: self.has_waited || is_wait, ..*self };
        (leeway > 0).then_some([start, now])
    }
}

/// What one thread knows of its polls. It is one variable, since a shared library pays a call to reach each.
struct Polls {
    meter: Cell<Meter>,
    /// The polls that are left until the clock is read.
    untimed: Cell<u32>,
    is_in_poll: Cell<bool>,
}

thread_local! {
    static POLLS: Polls =
        const { Polls { meter: Cell::new(Meter::NEW), untimed: Cell::new(0), is_in_poll: Cell::new(false) } };
}

/// A poll that is within no other. Dropping it ends the poll, even if a panic unwinds through that.
struct InPoll {
    /// When it began, if it is timed by itself.
    began: Option<u64>,
}

impl InPoll {
    #[inline]
    fn enter() -> Option<Self> {
        POLLS.with(|polls| {
            let Meter { start, is_tight, .. } = polls.meter.get();
            (!polls.is_in_poll.replace(true)).then(|| Self { began: (start != 0 && !is_tight).then(clock::now) })
        })
    }
}

impl Drop for InPoll {
    #[inline]
    fn drop(&mut self) {
        POLLS.with(|polls| polls.is_in_poll.set(false));
    }
}

/// Makes a poll. What it finds comes with whether that has ended a wait. An empty poll that ends a slice of a wait leaves
/// that in `slice`.
#[inline(always)]
pub(crate) fn poll<T>(look: impl FnOnce() -> Option<T>, slice: &mut Slice) -> Option<(T, bool)> {
    let in_poll = InPoll::enter();
    match (look(), &in_poll) {
        // A poll within another is only a part of that one.
        (found, None) => found.map(|found| (found, false)),
        (Some(found), Some(_)) => Some((found, POLLS.with(Polls::end_wait))),
        (None, Some(InPoll { began })) => {
            if POLLS.with(|polls| polls.untimed.replace(polls.untimed.get().saturating_sub(1))) == 0 {
                *slice = POLLS.with(|polls| polls.count(*began));
            }
            None
        }
    }
}

/// Makes a poll of requests that have tasks, which show their own waits.
#[inline]
pub(crate) fn test<T>(look: impl FnOnce() -> Option<T>) -> Option<T> {
    poll(look, &mut None).map(|found| found.0)
}

impl Polls {
    /// Starts afresh, and returns whether the polls so far were a wait.
    #[inline]
    fn end_wait(&self) -> bool {
        self.untimed.set(0);
        self.meter.replace(Meter::NEW).has_waited
    }

    #[inline(never)]
    fn count(&self, began: Option<u64>) -> Slice {
        let mut meter = self.meter.get();
        let slice = meter.count(began, clock::now(), Usage::now);
        self.meter.set(meter);
        self.untimed.set(if meter.is_tight { STRIDE - 1 } else { 0 });
        slice
    }
}

/// Counts the time since the last poll as part of it. The thread has spent it asking other ranks about its wait.
pub(crate) fn excuse() {
    POLLS.with(|polls| polls.meter.set(Meter { last: clock::now(), ..polls.meter.get() }));
}

/// Whether this thread is in a poll that follows closely on others, and is not the one of a stride that reads the clock.
#[inline]
pub(crate) fn is_hurried() -> bool {
    POLLS.with(|polls| polls.is_in_poll.get() && polls.untimed.get() > 0)
}

/// Whether this thread is only testing, between bouts of other work. What it polls then is not being waited for.
pub(crate) fn is_glancing() -> bool {
    POLLS.with(|polls| polls.is_in_poll.get() && polls.meter.get().leeway == 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of the time that counts as a wait, where each poll follows a gap in which the thread ran so long.
    fn waited([poll, on_core]: [u64; 2], gap: impl Fn(u64) -> (u64, u64), sleeps: bool) -> f64 {
        let (mut meter, mut now, mut ran, mut waited) = (Meter::NEW, 1, 0, 0);
        for index in 0..102_500 {
            let (pause, work) = gap(index);
            (now, ran) = (now + pause + poll, ran + work + on_core);
            if !meter.is_tight || index % u64::from(STRIDE) == 0 {
                let usage = Usage { ran, sleeps: if sleeps { index as i64 } else { 0 } };
                if let Some([from, to]) = meter.count((!meter.is_tight).then_some(now - poll), now, || usage) {
                    waited += to - from;
                }
            }
        }
        waited as f64 / now as f64
    }

    #[test]
    fn only_time_that_is_mostly_in_polls_is_a_wait() {
        let rarely = |pause, work| move |index| if index % 5_000 == 4_999 { (pause, work) } else { (30, 30) };
        assert!(waited([50; 2], |_| (1_500, 1_500), false) > 0.99, "an interpreter's loop");
        assert!(waited([400_000; 2], |_| (10_000, 10_000), false) > 0.99, "long polls");
        assert!(waited([3_000_000, 2_000], |_| (30, 30), false) > 0.99, "polls that yield");
        assert!(waited([3_000_000, 2_000], |_| (50_000, 50_000), false) < 0.01, "computing between those");
        assert!(waited([3_000_000, 2_000], |_| (1_000_000, 2_000), true) < 0.01, "sleeping between those");
        assert!(waited([50; 2], rarely(3_000_000, 30), false) > 0.99, "a core that is shared");
        let often = |index| if index > 1_000 && index % 8 == 7 { (3_000_000, 30) } else { (30, 30) };
        assert!(waited([2_000; 2], often, false) > 0.99, "a core that is mostly another's");
        assert!(waited([50; 2], rarely(3_000_000, 3_000_000), false) < 0.2, "computing between bursts");
        assert!(waited([50; 2], rarely(3_000_000, 30), true) < 0.2, "sleeping between bursts");
        assert!(waited([50; 2], rarely(100_000, 30), true) > 0.99, "brief interruptions");
        assert!(waited([50; 2], |_| (10_000, 10_000), false) < 0.01, "computing between polls");
    }
}
