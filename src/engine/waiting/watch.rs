//! Entering a long wait among the rank's waits, keeping it up to date, and ending it.

use std::sync::Arc;
use std::time::Duration;

use crate::engine::calls::party::Party;
use crate::engine::health::waits::{Foreign, Open, PAST, Waiting, Waits};
use crate::engine::progress::turns::MOVES;
use crate::engine::rank::Engine;
use crate::engine::rank::group::Group;
use crate::status::answer::{Span, Warning};
use crate::status::clock::{self, nanoseconds};

/// One wait, from the side of the thread that makes it.
pub(crate) struct Watch<'a> {
    pub(in crate::engine) group: &'a Group,
    /// 0 before the first look.
    since: u64,
    key: Option<u32>,
}

impl<'a> Watch<'a> {
    /// A wait is entered once it has lasted this long.
    pub const LONG: u64 = nanoseconds(Duration::from_micros(50));

    #[inline]
    pub fn new(group: &'a Group) -> Self {
        Self { group, since: 0, key: None }
    }

    /// Enters a call of the program's MPI, which is never looked at again until it ends.
    pub fn foreign(
        group: &'a Group,
        waiting: Waiting,
        party: Option<&Arc<Party>>,
        awaited: Option<usize>,
        is_meeting: bool,
    ) -> Self {
        let (mut waits, now) = (group.engine.health.waits.lock(), clock::now());
        let is_counted =
            |id: &u64| is_meeting && (waits.meetings.len() < MOST_PARTIES || waits.meetings.contains_key(id));
        let counted = party.map(|party| party.id).filter(is_counted);
        let number = counted.map(|id| *waits.meetings.entry(id).and_modify(|count| *count += 1).or_insert(1));
        let foreign = Some(Foreign { party: party.cloned(), number });
        let key = waits.open.insert(Open { foreign, ..Open::new(group, waiting, awaited, now, now) });
        Self { group, since: now, key: Some(key as u32) }
    }

    /// Takes up a wait that outlives the calls of which it consists.
    pub(in crate::engine) fn resume(group: &'a Group, since: u64, key: Option<u32>) -> Self {
        Self { group, since, key }
    }

    /// Leaves the wait open, and gives the key with which to resume it.
    pub(in crate::engine) fn suspend(mut self) -> Option<u32> {
        self.key.take()
    }

    /// Notes that it is still waiting for one of some ranks of the job. With none listed, any will do.
    pub(in crate::engine) fn look_among(&mut self, waiting: Waiting, ranks: &[usize], now: u64) {
        let only = ranks.first().copied().filter(|&rank| ranks.len() == 1 && rank != self.group.engine.rank);
        self.look(waiting, only, now);
        self.with(|open| {
            open.among.clear();
            open.among.extend(ranks.iter().filter(|_| ranks.len() > 1).map(|&rank| rank as u32));
        });
    }

    /// Notes that it is still waiting, for a rank of the job or for any.
    pub fn look(&mut self, waiting: Waiting, awaited: Option<usize>, now: u64) {
        self.since = if self.since == 0 { now } else { self.since };
        if now < self.since + Self::LONG {
            return;
        }
        let (mut waits, group, since) = (self.group.engine.health.waits.lock(), self.group, self.since);
        let enter = || waits.open.insert(Open::new(group, waiting, awaited, since, now)) as u32;
        let key = *self.key.get_or_insert_with(enter) as usize;
        if waits.open[key].is_left(now) {
            let looked = waits.open[key].looked;
            waits.end_leg(key, group, looked);
            let open = &mut waits.open[key];
            [open.since, open.leg, open.traced] = [now; 3];
        } else if waits.open[key].awaited.is_some_and(|before| Some(before) != awaited) {
            // A wait for anyone has no leg of its own, since it turns out to have been for the rank that ends it.
            waits.end_leg(key, group, now);
        }
        let open = &mut waits.open[key];
        (open.waiting, open.awaited, open.looked) = (waiting, awaited, now);
        if now > open.traced + PART {
            open.trace(group, now);
        }
        if std::mem::replace(&mut open.moves, MOVES.get()) != open.moves {
            open.moved = now;
        }
    }

    /// Works on its entry, if it has one.
    pub(in crate::engine) fn with<T>(&self, work: impl FnOnce(&mut Open) -> T) -> Option<T> {
        self.key.map(|key| work(&mut self.group.engine.health.waits.lock().open[key as usize]))
    }

    /// Ends what there has been of it, since the program has gone on to other work. A later look starts it anew.
    pub(in crate::engine) fn leave(&mut self) {
        self.with(|open| open.looked).into_iter().for_each(|looked| self.end_at(looked, None));
        self.since = 0;
    }

    /// Ends it, by the doing of a rank of the job if that is known.
    #[inline]
    pub fn end(&mut self, by: Option<usize>) {
        if self.key.is_some() {
            self.end_at(clock::now(), by);
        }
    }

    #[cold]
    pub(in crate::engine) fn end_at(&mut self, now: u64, by: Option<usize>) {
        let group = self.group;
        if let Some(key) = self.key.take().filter(|_| !group.engine.is_inherited()) {
            let (mut waits, key) = (group.engine.health.waits.lock(), key as usize);
            let open = &mut waits.open[key];
            open.awaited = open.awaited.or(by.filter(|&rank| rank != group.engine.rank));
            let end = if open.is_left(now) { open.looked } else { now };
            waits.end_leg(key, group, end);
            waits.open.remove(key);
        }
    }
}

impl Open {
    fn new(group: &Group, waiting: Waiting, awaited: Option<usize>, since: u64, now: u64) -> Self {
        Self {
            comm_state: group.comm_state.clone(),
            waiting,
            awaited,
            among: Vec::new(),
            foreign: None,
            since,
            leg: since,
            traced: since,
            looked: now,
            moved: 0,
            moves: MOVES.get(),
            warning: Warning::None,
            is_asking: false,
        }
    }

    fn trace(&mut self, group: &Group, end: u64) {
        let part = Span { start: std::mem::replace(&mut self.traced, end), ..self.span(end) };
        group.engine.trace.iter().for_each(|trace| trace.wait(self.comm_state.context, self.name(), part));
    }
}

impl Waits {
    fn end_leg(&mut self, key: usize, group: &Group, end: u64) {
        let open = &mut self.open[key];
        // The last rank of a meeting may hardly wait, but only its arrival shows whom the others waited for.
        let (span, is_long) = (open.span(end), end > open.leg + Watch::LONG);
        if is_long || span.meeting.is_some() {
            self.past.drain(..usize::from(self.past.len() == PAST));
            self.past.push_back(span);
        }
        if is_long || span.meeting.is_some() || open.foreign.is_none() {
            open.trace(group, end);
        }
        (open.leg, self.ended) = (end, self.ended.max(end));
    }
}

impl Drop for Watch<'_> {
    #[inline]
    fn drop(&mut self) {
        self.end(None);
    }
}

impl Engine {
    /// Leaves the waits so far out of every verdict on lateness.
    pub fn forget_waits(&self) {
        let mut waits = self.health.waits.lock();
        waits.past.clear();
        waits.started = clock::now();
    }
}

/// The trace gets a wait in parts of this length, so that it has one which never ends.
const PART: u64 = nanoseconds(Duration::from_millis(100));

/// The most parties whose meetings are counted. A call of any further one is shown as a wait for any of its ranks.
const MOST_PARTIES: usize = 4096;
