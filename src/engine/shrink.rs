//! Shrinking a communicator to its survivors. The caller asks, and the other ranks' control threads answer.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::engine::calls::comm_state::CommState;
use crate::engine::health::Health;
use crate::engine::health::agreement::{Agreement, Part, Stance, has_majority};
use crate::engine::health::losses::Departure;
use crate::engine::health::meetings::Meeting;
use crate::engine::progress::turns::INTERRUPTED;
use crate::engine::rank::group::Group;
use crate::error::{Error, Result, refuse};
use crate::transport::control::{Notice, Subject};

/// The time between two questions to one rank.
const PAUSE: Duration = Duration::from_millis(5);

/// Once a rank has been given up, so many of the lowest are called at once. Each call to a silent one takes seconds.
const CALLED_AHEAD: usize = 32;

/// What has become of each rank of a communicator, over all the agreements that it has taken to shrink it. Counting
/// each agreement by itself would not do: half of a majority is none.
#[derive(Default)]
pub(crate) struct Roll {
    parts: Vec<Part>,
    /// Why the job has given this rank up, if it has.
    eviction: Option<Error>,
}

impl Roll {
    /// Takes a decision among the ranks that have stayed so far.
    fn narrow(&mut self, decision: &[Part]) {
        self.parts.resize(self.parts.len().max(decision.len()), Part::Stays);
        self.parts.iter_mut().filter(|part| **part == Part::Stays).zip(decision).for_each(|(part, new)| *part = *new);
    }

    /// Fails unless the ranks that stay are the only ones that can go on.
    pub fn check_majority(&self) -> Result<()> {
        let [stay, silent] =
            [Part::Stays, Part::Silent].map(|part| self.parts.iter().filter(|&&it| it == part).count());
        if !has_majority(&self.parts) {
            refuse!(
                Failed,
                "the network has split, and this side has only {stay} of the {} ranks that were not seen to end, so the \
                 others may go on without it; end this rank, or call shrink_anyway if they are known to be down",
                stay + silent
            );
        } else if let Some(why) = &self.eviction {
            refuse!(Failed, "the other ranks have given this one up, and go on without it, so end it: {why}");
        }
        Ok(())
    }
}

/// One rank's part in one agreement. After an error it can be taken up again.
pub(crate) struct Shrinking {
    health: Arc<Health>,
    /// That of the communicator to be made, until it is.
    comm_state: Option<Arc<CommState>>,
    context: u64,
}

impl Shrinking {
    /// Forgets a decision that every member has, if it leaves out no rank that might still ask for it.
    pub fn forget(self, old: &Group, new: &Group) {
        let (gone, stay) = (self.health.departures(), std::collections::HashSet::<_>::from_iter(new.members.iter()));
        let has_ended = |rank: &u32| gone.get(&(*rank as usize)).is_some_and(|&it| it != Departure::GivenUp);
        if old.members.iter().all(|rank| stay.contains(rank) || has_ended(rank)) {
            self.health.meetings.lock().0.remove(&self.context);
        }
    }
}

impl Drop for Shrinking {
    fn drop(&mut self) {
        self.comm_state.iter().for_each(|comm_state| self.health.close(comm_state));
    }
}

impl Group {
    /// Joins an agreement on who is left. `ordinal` counts them.
    pub fn start_shrinking(&self, ordinal: u64) -> Shrinking {
        let (health, comm_state) = (self.engine.health.clone(), self.reserve(!ordinal, 0));
        self.comm_state.is_shrunk.store(true, Relaxed);
        let meeting = Meeting {
            agreement: Agreement::new(self.rank, self.size()),
            members: self.members.clone(),
            asked: HashMap::new(),
        };
        health.meetings.lock().0.insert(comm_state.context, meeting);
        Shrinking { health, context: comm_state.context, comm_state: Some(comm_state) }
    }

    /// The group of the ranks that call this too, and have not been lost.
    pub fn survivors(&self, shrinking: &mut Shrinking, roll: &mut Roll) -> Result<Self> {
        let (engine, health, context) = (&self.engine, &self.engine.health, shrinking.context);
        let start = Instant::now();
        let (mut next, mut warning, mut called) = (start, engine.settings.warn_after, 0);
        let look = || {
            let (gone, shortage) = (health.departures(), health.shortage());
            let mut meetings = health.meetings.lock();
            let Meeting { agreement, asked, .. } = meetings.0.get_mut(&context).expect("it has been joined");
            let departure = |place| gone.get(&self.job_rank(place));
            let is_split = (0..self.size()).any(|place| departure(place) == Some(&Departure::GivenUp));
            for (place, &departure) in (0..self.size()).filter_map(|place| Some((place, departure(place)?))) {
                agreement.hear(place, if departure == Departure::GivenUp { Stance::Silent } else { Stance::Left });
            }
            let leader = agreement.awaited().next().filter(|_| is_split).map_or(0, |first| first + CALLED_AHEAD);
            (called..leader.min(self.rank)).for_each(|place| health.wake(self.job_rank(place)));
            called = called.max(leader);
            if let Stance::Decided(stays) = agreement.stance() {
                return Some(Ok(stays.clone()));
            } else if INTERRUPTED.get() {
                return Some(Err(Error::Failed("a shrink was interrupted".into())));
            } else if shortage.is_some() {
                return shortage.map(Err);
            }
            if Instant::now() >= next {
                next = Instant::now() + PAUSE;
                for (place, rank) in agreement.awaited().map(|place| (place, self.job_rank(place))) {
                    asked.entry(rank).or_insert_with(|| {
                        engine.control.send(rank, Notice::new(Subject::RollCall, self.comm_state.context, context));
                        (place, Vec::new())
                    });
                }
            }
            let (timeout, name) = self.timeout();
            let timeout = timeout.filter(|&limit| start.elapsed() > limit);
            let waited = timeout.or(warning.take_if(|limit| start.elapsed() > *limit))?;
            let awaited: Vec<_> = agreement.awaited().map(|place| self.job_rank(place)).collect();
            engine
                .report_wait(&engine.describe_wait("shrink", &awaited, waited), timeout.is_some(), name)
                .err()
                .map(Err)
        };
        let parts = engine.drive(true, None, look).expect("there is no time limit")?;
        let Some(comm_state) = shrinking.comm_state.take_if(|_| parts[self.rank] == Part::Stays) else {
            refuse!(Failed, "the other ranks have taken this one for lost, and go on without it");
        };
        let those = |part| self.members.iter().zip(&*parts).filter(move |each| *each.1 == part).map(|each| *each.0);
        those(Part::Silent).for_each(|rank| health.give_up_too(rank as usize));
        roll.narrow(&parts);
        roll.eviction = health.state.lock().losses.own.clone();
        Ok(self.child(comm_state, those(Part::Stays).collect()))
    }
}
