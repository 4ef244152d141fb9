//! The one wait loop, and the one way in which an operation waits for another rank.
//!
//! Operations are futures with no waker: whoever waits polls them. That makes each a resumable
//! state machine, which a blocking call keeps on its stack and a request keeps in a box.

use std::cell::Cell;
use std::future::{Future, poll_fn};
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use super::{Engine, Group};
use crate::error::{Error, Result};

/// Idle turns before the loop starts to yield the CPU. They take some tens of microseconds.
const SPINS: u32 = 1000;
/// How long it yields before it starts to sleep.
const YIELDING: Duration = Duration::from_millis(2);
/// A device or a socket does not ring the bell, so a sleep is an eighth of the wait so far, up to this.
const LONGEST_SLEEP: Duration = Duration::from_millis(1);
/// An operation reads the clock once in this many polls.
const POLLS_PER_CLOCK: u32 = 32;
/// How often a stalled operation looks into the rank that it waits for.
const STALL: Duration = Duration::from_millis(200);
/// How long a failed call waits for a peer's help before it goes on without.
pub(super) const PATIENCE: Duration = Duration::from_secs(1);

thread_local! {
    /// Set when an operation has got further on this thread, which keeps the loop from backing off.
    static ADVANCED: Cell<bool> = const { Cell::new(false) };
}

/// What an operation found when it looked.
pub(crate) enum Wait<T> {
    Ready(T),
    /// It needs this rank of the job to do something.
    For(usize),
    /// It needs any other rank to.
    ForAnyone,
}

#[derive(Default)]
struct Stall {
    polls: u32,
    next_look: Option<Instant>,
    /// A rank that had left at the last look, and the packets that had come from it.
    left: Option<(usize, u64)>,
}

impl Group {
    /// Waits until `look` is ready, the communicator has failed, or the rank waited for has left.
    /// `in_collective` is whether that rank should be in the same collective.
    #[inline]
    pub fn until<T>(&self, in_collective: bool, mut look: impl FnMut() -> Wait<T>) -> impl Future<Output = Result<T>> {
        let mut stall = Stall::default();
        poll_fn(move |_| {
            let awaited = match look() {
                Wait::Ready(value) => return Poll::Ready(Ok(value)),
                Wait::For(rank) => Some(rank),
                Wait::ForAnyone => None,
            };
            self.check()?;
            if stall.polls == 0 {
                ADVANCED.set(true);
            }
            stall.polls = stall.polls.wrapping_add(1);
            if stall.polls.is_multiple_of(POLLS_PER_CLOCK) {
                self.look_into(&mut stall, awaited, in_collective)?;
            }
            Poll::Pending
        })
    }

    #[cold]
    fn look_into(&self, stall: &mut Stall, awaited: Option<usize>, in_collective: bool) -> Result<()> {
        let (now, engine) = (Instant::now(), &self.engine);
        if now < *stall.next_look.get_or_insert(now + STALL) {
            return Ok(());
        }
        stall.next_look = Some(now + STALL);
        let arrived = |rank| engine.endpoint.lock().packets_from(rank);
        let has_left = |rank| {
            let closed = self.standing.closed.lock().get(&rank).copied();
            engine.health.is_gone(rank) || closed.is_some_and(|sent| arrived(rank) >= sent)
        };
        let others = || self.members.iter().map(|&rank| rank as usize).filter(|&rank| rank != engine.rank);
        let Some(rank) = awaited.or_else(|| others().find(|&rank| !has_left(rank))).or_else(|| others().next()) else {
            return Ok(());
        };
        if !has_left(rank) {
            engine.health.ask(&self.standing, rank, in_collective);
            return Ok(());
        }
        // What it sent before it left may still be on its way up, so it takes two looks with nothing between.
        let seen = Some((rank, arrived(rank)));
        if std::mem::replace(&mut stall.left, seen) != seen {
            return Ok(());
        }
        let how = format!("has exited or dropped the communicator, while rank {} still waits for it", engine.rank);
        Err(self.fail(Error::RankLost { rank, how }))
    }

    /// Fails the communicator over a message from another call. The sender is asked what it
    /// called, so that the error shows both; `plain` serves if it does not say.
    #[cold]
    pub async fn disagree(&self, job_rank: usize, plain: Error) -> Error {
        let deadline = Instant::now() + PATIENCE;
        let health = &self.engine.health;
        let asking = self.until(true, || {
            health.ask(&self.standing, job_rank, true);
            let hopeless = health.is_gone(job_rank) || self.standing.closed.lock().contains_key(&job_rank);
            if hopeless || Instant::now() > deadline { Wait::Ready(()) } else { Wait::For(job_rank) }
        });
        let _ = asking.await;
        self.fail(plain)
    }
}

impl Engine {
    /// Runs an operation to its end.
    #[inline]
    pub fn block_on<T>(&self, operation: impl Future<Output = T>) -> T {
        let mut operation = pin!(operation);
        let mut look = || match operation.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(value) => Some(value),
            Poll::Pending => None,
        };
        look().or_else(|| self.drive(true, None, look)).expect("there is no time limit")
    }

    /// Gives the transfers a turn, and with `tasks` the requests. Returns whether anything happened.
    /// What another thread is driving is left to it.
    pub fn progress(&self, tasks: bool) -> bool {
        let outcome = self.endpoint.try_lock().map_or(Ok(false), |mut endpoint| endpoint.progress());
        let moved = outcome.inspect_err(|error| self.health.fail_all(error)).unwrap_or(false);
        if tasks {
            self.tasks.drive();
        }
        moved | ADVANCED.take()
    }

    /// Makes progress until `look` has a value or the limit has passed: spinning, then yielding, then sleeping.
    pub fn drive<T>(&self, tasks: bool, limit: Option<Duration>, mut look: impl FnMut() -> Option<T>) -> Option<T> {
        let deadline = limit.and_then(|limit| Instant::now().checked_add(limit));
        let spins = if self.crowded { 0 } else { SPINS };
        let (mut idle, mut idle_since, mut armed) = (0, None, None);
        loop {
            let moved = self.progress(tasks);
            if let Some(value) = look() {
                return Some(value);
            }
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return None;
            }
            if moved | ADVANCED.take() {
                (idle, idle_since, armed) = (0, None, None);
            } else if idle < spins {
                idle += 1;
                std::hint::spin_loop();
            } else {
                let waited = idle_since.get_or_insert_with(Instant::now).elapsed();
                match armed.take() {
                    _ if waited < YIELDING => std::thread::yield_now(),
                    None => armed = Some(self.bell.arm()),
                    Some(armed) => self.bell.sleep(armed, LONGEST_SLEEP.min(waited / 8)),
                }
            }
        }
    }
}
