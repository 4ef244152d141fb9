//! The one way in which an operation waits for another rank, and what it does when that takes long.

use std::future::{Future, poll_fn};
use std::task::Poll;
use std::time::{Duration, Instant};

use super::watch::Watch;
use crate::engine::health::timers::{Stall, Timer};
use crate::engine::health::waits::Waiting;
use crate::engine::progress::polling;
use crate::engine::progress::turns::{ADVANCED, AUDIENCE, Audience, INTERRUPTED, PATIENCE};
use crate::engine::rank::group::{Group, Unfinished};
use crate::error::{Error, Result};
use crate::status::clock;
use crate::transport::shm::Stamp;

/// An operation reads the clock once in this many polls. On a crowded host each may give the core away, and reads it.
const POLLS_PER_CLOCK: u32 = 32;
/// The most that one pause between looks counts as waiting.
const LONGEST_PAUSE: Duration = Duration::from_millis(800);

/// What an operation found when it looked.
pub(crate) enum Wait<T> {
    Ready(T),
    /// It is ready through a message from this rank of the job.
    Received(T, usize),
    /// It needs this rank of the job to do something.
    For(usize),
    /// It needs this rank of the job, or any, unless another thread of the program ends it first. So it is no error
    /// that the rank has left.
    UnlessEnded(Option<usize>),
    /// It needs any other rank to.
    ForAnyone,
}

impl Timer {
    /// Once in each `ZCOLL_STALL` it warns or fails if the time for either has come, and returns how often it has looked
    /// so. Unless the program `is_waiting`, the time does not count.
    pub fn mind(&mut self, watch: &Watch, now: u64, is_waiting: bool) -> Result<Option<usize>> {
        self.last_look = if self.last_look == 0 { now } else { self.last_look };
        let elapsed = Duration::from_nanos(now - self.last_look);
        if elapsed < watch.group.engine.settings.stall {
            return Ok(None);
        }
        let stall = self.stall.get_or_insert_default();
        (self.last_look, stall.looks) = (now, stall.looks + 1);
        if is_waiting {
            stall.waited += elapsed.min(LONGEST_PAUSE);
            watch.group.mind_the_time(stall, watch)?;
        }
        Ok(Some(stall.looks))
    }
}

impl Group {
    /// Waits until `look` is ready, the communicator has failed, or the rank waited for has left.
    #[inline]
    pub fn until<T>(&self, waiting: Waiting, mut look: impl FnMut() -> Wait<T>) -> impl Future<Output = Result<T>> {
        let (mut polls, mut timer, mut unfinished) = (0u32, Timer::default(), Unfinished::new(self));
        let mut watch = Watch::new(self);
        poll_fn(move |_| {
            unfinished.set(false);
            let mut end = |value, by| {
                watch.end(by);
                Poll::Ready(Ok(value))
            };
            let (awaited, is_needed) = match look() {
                Wait::Ready(value) => return end(value, None),
                Wait::Received(value, source) => return end(value, Some(source)),
                Wait::For(rank) => (Some(rank), true),
                Wait::UnlessEnded(rank) => (rank, false),
                Wait::ForAnyone => (None, true),
            };
            self.check()?;
            if INTERRUPTED.get() {
                return Poll::Ready(Err(self.fail(Error::Failed("a call was interrupted".into()))));
            }
            if polls == 0 {
                ADVANCED.set(true);
            }
            polls = polls.wrapping_add(1);
            let minds_time = match AUDIENCE.get() {
                Audience::Caller => polls.is_multiple_of(POLLS_PER_CLOCK) || self.engine.crowded,
                audience => audience == Audience::Awaiter,
            };
            if minds_time {
                self.look_into(&mut watch, &mut timer, (awaited, is_needed), waiting)?;
            }
            unfinished.set(true);
            Poll::Pending
        })
    }

    /// Waits for this rank's own GPU, which wakes no sleeper. Until `look` is ready, it says whether that is about to change.
    pub async fn until_gpu(&self, mut look: impl FnMut() -> Result<Result<(), bool>>) -> Result<()> {
        let look = || match look() {
            Ok(Err(is_due)) => {
                ADVANCED.set(ADVANCED.get() || is_due);
                Wait::UnlessEnded(None)
            }
            outcome => Wait::Ready(outcome.map(drop)),
        };
        self.until(Waiting::In("a copy on its GPU"), look).await?.map_err(|error| self.fail(error))
    }

    fn others(&self) -> impl Iterator<Item = usize> + Clone {
        self.members.iter().map(|&rank| rank as usize).filter(|&rank| rank != self.engine.rank)
    }

    #[cold]
    fn look_into(
        &self,
        watch: &mut Watch,
        timer: &mut Timer,
        (awaited, is_needed): (Option<usize>, bool),
        waiting: Waiting,
    ) -> Result<()> {
        let (engine, now, is_waiting) = (&self.engine, clock::now(), !polling::is_glancing());
        if is_waiting {
            // A wait for this rank itself is one that any of its threads or peers may end.
            watch.look(waiting, awaited.filter(|&rank| rank != engine.rank), now);
        } else {
            watch.leave();
        }
        let (Some(_), Some(stall)) = (timer.mind(watch, now, is_waiting)?, &mut timer.stall) else { return Ok(()) };
        let arrived = |rank| engine.endpoint.lock().packets_from(rank);
        let has_left = |rank| {
            let closed = self.comm_state.closed.lock().get(&rank).copied();
            engine.health.is_gone(rank) || closed.is_some_and(|sent| arrived(rank) >= sent)
        };
        // A wait for anyone asks each in turn.
        let mut in_turn = self.others().cycle().skip(stall.looks % self.size()).take(self.size());
        let anyone = || in_turn.find(|&rank| !has_left(rank)).or_else(|| self.others().next());
        let Some(rank) = awaited.or_else(anyone) else { return Ok(()) };
        let lost = if is_needed && has_left(rank) {
            let how = format!("has exited or dropped the communicator, while rank {} still waits for it", engine.rank);
            Some(Error::RankLost { rank, how })
        } else {
            engine.health.ask(&self.comm_state, rank, waiting == Waiting::Collective);
            engine.health.broken_link(rank)
        };
        let Some(error) = lost else { return Ok(()) };
        // What it sent, or why it left, may still be on its way, so it takes two looks with nothing between.
        let seen = Some((rank, arrived(rank)));
        if std::mem::replace(&mut stall.left, seen) != seen {
            return Ok(());
        }
        Err(self.fail(error))
    }

    /// Fails the communicator over a transfer's error. A link also breaks, and a window or a post goes,
    /// when its peer leaves because of an earlier failure, so word of that gets some time to come first.
    #[cold]
    pub async fn fail_transfer(&self, error: Error) -> Error {
        if let Error::RankLost { rank, .. } = error {
            let deadline = Instant::now() + self.engine.settings.stall;
            self.engine.health.ask(&self.comm_state, rank, false);
            let look = || if Instant::now() < deadline { Wait::For(rank) } else { Wait::Ready(()) };
            let _ = self.until(Waiting::In("a transfer that has broken off"), look).await;
        }
        self.fail(error)
    }

    /// Warns or fails when the time for either has come.
    fn mind_the_time(&self, stall: &mut Stall, watch: &Watch) -> Result<()> {
        let (warning, (timeout, limit)) =
            (self.engine.settings.warn_after.filter(|_| !stall.has_warned), self.timeout());
        if let Some(timeout) = timeout.filter(|&it| stall.waited >= it) {
            watch.time_out(timeout, limit, stall.put_off).map_err(|error| self.fail(error))?;
        } else if let Some(warning) = warning.filter(|&it| stall.waited >= it) {
            stall.has_warned = watch.warn(warning, limit, stall.put_off);
        } else {
            stall.put_off = 0;
            return Ok(());
        }
        stall.put_off += 1;
        Ok(())
    }

    /// Fails the communicator over a message from another call, which had this stamp. The sender
    /// is asked what it called, so that the error shows both. If it has left, the stamp has to tell.
    #[cold]
    pub async fn disagree(&self, job_rank: usize, stamp: Option<Stamp>, plain: Error) -> Error {
        let deadline = Instant::now() + PATIENCE;
        let health = &self.engine.health;
        let asking = self.until(Waiting::Collective, || {
            health.ask(&self.comm_state, job_rank, true);
            let hopeless = health.is_gone(job_rank) || self.comm_state.closed.lock().contains_key(&job_rank);
            if hopeless || Instant::now() > deadline { Wait::Ready(()) } else { Wait::For(job_rank) }
        });
        let _ = asking.await;
        let history = &self.comm_state.history;
        let both = stamp.and_then(|stamp| history.explain(stamp.digest, stamp.signature));
        self.fail(
            both.map_or(plain, |(theirs, ours)| {
                theirs.against(&ours, history.len(), [self.rank_of(job_rank), self.rank])
            }),
        )
    }
}
