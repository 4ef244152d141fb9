//! A rank's long waits, where its control thread can see them. A short one is never entered.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;

use super::wait::MOVES;
use super::{CommState, Group, Waiting};
use crate::status::answer::{Span, Warning};
use crate::status::clock::{self, nanoseconds};

/// A wait is entered once it has lasted this long.
const LONG: u64 = nanoseconds(Duration::from_micros(50));
/// One that has not been looked at for this long has been left, as when a program tests a request and then computes.
const LEFT: u64 = nanoseconds(Duration::from_millis(500));
/// The trace gets a wait in parts of this length, so that it has one which never ends.
const PART: u64 = nanoseconds(Duration::from_millis(100));
/// So many that have ended are remembered.
pub(super) const PAST: usize = 256;

pub(super) struct Open {
    pub comm_state: Arc<CommState>,
    pub waiting: Waiting,
    pub awaited: Option<usize>,
    /// When it began, came to be for that rank, was last traced, was last looked at, and last saw anything move.
    pub since: u64,
    leg: u64,
    traced: u64,
    pub looked: u64,
    pub moved: u64,
    moves: u32,
    pub warning: Warning,
    /// Its thread is asking the other ranks, and does not look meanwhile.
    pub is_asking: bool,
}

pub(super) struct Waits {
    pub open: Slab<Open>,
    pub past: VecDeque<Span>,
    /// When the rank started, when its last wait ended, and when another last asked in order to warn.
    pub started: u64,
    pub ended: u64,
    pub surveyed: u64,
    /// The ticks of the last call on a communicator that has closed.
    pub called: u64,
}

impl Default for Waits {
    fn default() -> Self {
        let (open, past, started) = (Slab::with_capacity(8), VecDeque::with_capacity(PAST), clock::now());
        Self { open, past, started, ended: started, surveyed: 0, called: clock::FIRST.0 }
    }
}

impl Open {
    pub fn is_left(&self, now: u64) -> bool {
        !self.is_asking && now > self.looked + LEFT
    }

    /// What there has been of its wait for one rank.
    pub fn span(&self, end: u64) -> Option<Span> {
        Some(Span { start: self.leg, end, rank: self.awaited? as u32 })
    }

    pub fn name(&self) -> &'static str {
        let history = &self.comm_state.history;
        match self.waiting {
            Waiting::In(call) => call,
            Waiting::Collective => history.get(history.len().wrapping_sub(1)).unwrap_or_default().name(),
        }
    }

    fn trace(&mut self, group: &Group, end: u64) {
        let times = [std::mem::replace(&mut self.traced, end), end];
        group.engine.trace.iter().for_each(|trace| trace.wait(group, self.name(), times, self.awaited));
    }
}

impl Waits {
    pub fn note_call(&mut self, comm_state: &CommState) {
        self.called = self.called.max(comm_state.history.latest_ticks()).max(comm_state.notes.latest_ticks());
    }

    fn end_leg(&mut self, key: usize, group: &Group, end: u64) {
        let open = &mut self.open[key];
        if let Some(span) = open.span(end).filter(|_| end > open.leg + LONG) {
            self.past.drain(..usize::from(self.past.len() == PAST));
            self.past.push_back(span);
        }
        open.trace(group, end);
        (open.leg, self.ended) = (end, self.ended.max(end));
    }
}

/// One wait, from the side of the thread that makes it.
pub(crate) struct Watch<'a> {
    pub(super) group: &'a Group,
    /// 0 before the first look.
    since: u64,
    key: Option<u32>,
}

impl<'a> Watch<'a> {
    #[inline(always)]
    pub fn new(group: &'a Group) -> Self {
        Self { group, since: 0, key: None }
    }

    /// Notes that it is still waiting, for a rank of the job or for any.
    pub fn look(&mut self, waiting: Waiting, awaited: Option<usize>, now: u64) {
        self.since = if self.since == 0 { now } else { self.since };
        if now < self.since + LONG {
            return;
        }
        let (mut waits, since, moves) = (self.group.engine.health.waits.lock(), self.since, MOVES.get());
        let key = *self.key.get_or_insert_with(|| {
            let (comm_state, [leg, traced, looked], warning) =
                (self.group.comm_state.clone(), [since; 3], Warning::None);
            let open = Open {
                comm_state,
                waiting,
                awaited,
                since,
                leg,
                traced,
                looked,
                moved: 0,
                moves,
                warning,
                is_asking: false,
            };
            waits.open.insert(open) as u32
        }) as usize;
        if waits.open[key].is_left(now) {
            let looked = waits.open[key].looked;
            waits.end_leg(key, self.group, looked);
            let open = &mut waits.open[key];
            [open.since, open.leg, open.traced] = [now; 3];
        } else if waits.open[key].awaited != awaited {
            waits.end_leg(key, self.group, now);
        }
        let open = &mut waits.open[key];
        if now > open.traced + PART {
            open.trace(self.group, now);
        }
        if std::mem::replace(&mut open.moves, moves) != moves {
            open.moved = now;
        }
        (open.awaited, open.looked) = (awaited, now);
    }

    /// Works on its entry, if it has one.
    pub(super) fn with<T>(&self, work: impl FnOnce(&mut Open) -> T) -> Option<T> {
        self.key.map(|key| work(&mut self.group.engine.health.waits.lock().open[key as usize]))
    }

    #[inline(always)]
    pub fn end(&mut self) {
        if let Some(key) = self.key.take() {
            Self::close(self.group, key as usize);
        }
    }

    #[cold]
    fn close(group: &Group, key: usize) {
        if !group.engine.is_inherited() {
            let (mut waits, now) = (group.engine.health.waits.lock(), clock::now());
            let end = if waits.open[key].is_left(now) { waits.open[key].looked } else { now };
            waits.end_leg(key, group, end);
            waits.open.remove(key);
        }
    }
}

impl Drop for Watch<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.end();
    }
}
