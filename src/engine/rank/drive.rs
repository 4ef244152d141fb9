//! The one wait loop.
//!
//! Operations are futures with no waker: whoever waits polls them. That makes each a resumable
//! state machine, which a blocking call keeps on its stack and a request keeps in a box.

use std::future::Future;
use std::pin::pin;
use std::time::{Duration, Instant};

use super::Engine;
use crate::engine::progress::lock::EndpointGuard;
use crate::engine::progress::thread;
use crate::engine::progress::turns::{ADVANCED, INTERRUPTED, MOVES, look_at};
use crate::p2p::{Receipt, Ticket};
use crate::transport::shm::Interest;

/// How a wait goes on. It goes by the clock, since a turn takes from ten nanoseconds to a system call.
struct Pace {
    /// Until it sleeps, it reads the clock once in so many turns: a power of two.
    turns_per_clock: u32,
    /// How long it spins and yields before it starts to sleep. The links say for how much of that it spins.
    yielding: Duration,
}

const ONE_NODE: Pace = Pace { turns_per_clock: 8, yielding: Duration::from_millis(2) };
/// A sleep costs much here, since the end of a long transfer does not cut it short.
const NETWORK: Pace = Pace { turns_per_clock: 2, yielding: Duration::from_millis(20) };
/// Within a node, a wait for a message begins with this many turns under one lock, which take a few microseconds.
const LOCKED_TURNS: u32 = 128;
/// The idle hook runs once in so many turns while a wait spins, and while it yields. The hook may itself yield, as Open MPI
/// does when ranks outnumber cores, and a rank would then miss every other chance to go on.
const TURNS_PER_HOOK: [u32; 2] = [256, 16];
/// A device or a socket does not wake a sleeper, so a sleep is an eighth of the wait so far, up to this.
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

/// Keeps the progress thread aside while a thread of the program does its work.
struct Caller<'a>(&'a Engine);

impl<'a> Caller<'a> {
    fn new(engine: &'a Engine) -> Self {
        engine.health.progress_waker.count_caller(true);
        Self(engine)
    }
}

impl Drop for Caller<'_> {
    fn drop(&mut self) {
        self.0.health.progress_waker.count_caller(false);
        self.0.hand_over(false);
    }
}

/// What a waiting thread does after its [idle hook](crate::Job::on_idle) has run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Idle {
    /// It goes on waiting, and may sleep for up to a millisecond at a time.
    Sleep,
    /// It goes on waiting, and does no more than yield the CPU.
    StayAwake,
    /// It ends a blocking call with an error, which fails the communicator on every rank.
    Interrupt,
}

pub(crate) type Hook = std::sync::Arc<dyn Fn() -> Idle + Send + Sync>;

impl Engine {
    /// Runs an operation to its end.
    #[inline]
    pub fn block_on<T>(&self, operation: impl Future<Output = T>) -> T {
        let mut operation = pin!(operation);
        let mut look = || look_at(operation.as_mut());
        look().or_else(|| self.drive(true, None, look)).expect("there is no time limit")
    }

    /// Gives the transfers a turn, and with `tasks` the requests. Returns whether anything happened.
    /// What another thread is driving is left to it.
    pub fn progress(&self, tasks: bool) -> bool {
        let moved = thread::turn(&self.endpoint, &self.services, &self.health, true);
        if moved {
            MOVES.set(MOVES.get().wrapping_add(1));
        }
        moved | (tasks && self.tasks.drive()) | ADVANCED.take()
    }

    /// Leaves the started calls to the progress thread.
    pub(in crate::engine) fn hand_over(&self, is_urgent: bool) {
        if self.tasks.have_background() {
            self.health.progress_waker.rouse(is_urgent);
        }
    }

    /// Whether a wait may begin with the endpoint locked: a turn is then a few loads, and nothing else needs one.
    #[inline]
    pub fn may_spin_locked(&self) -> bool {
        !(self.services.are_any() || self.tasks.have_background() || self.crowded || self.registry.routes.network > 0)
    }

    /// The first moments of a wait for a transfer. It takes the receipt if the transfer succeeds within them, and otherwise
    /// the wait goes on in [`drive`](Self::drive).
    #[inline(always)]
    pub fn spin_for(&self, endpoint: &mut EndpointGuard, ticket: Ticket) -> Option<Receipt> {
        if endpoint.has_succeeded(ticket) || self.spin(endpoint, ticket) {
            Some(endpoint.take_receipt(ticket))
        } else {
            None
        }
    }

    fn spin(&self, endpoint: &mut EndpointGuard, ticket: Ticket) -> bool {
        endpoint.has_had_turn = true;
        for _ in 0..if self.may_spin_locked() { LOCKED_TURNS } else { 0 } {
            match endpoint.progress() {
                Ok(false) => std::hint::spin_loop(),
                Ok(true) if endpoint.has_succeeded(ticket) => return true,
                Ok(true) => {}
                Err(error) => return EndpointGuard::unlocked(endpoint, || (self.health.fail_all(&error), false).1),
            }
        }
        false
    }

    /// Makes progress until `look` has a value or the limit has passed: spinning, then yielding, then sleeping. With a limit
    /// of zero it is a test, which takes one turn.
    #[inline]
    pub fn drive<T>(&self, tasks: bool, limit: Option<Duration>, mut look: impl FnMut() -> Option<T>) -> Option<T> {
        let caller = (tasks && self.tasks.have_background()).then(|| Caller::new(self));
        if limit == Some(Duration::ZERO) {
            self.progress(tasks);
            return look().ok_or_else(|| self.note_empty_look()).ok();
        }
        let deadline = limit.and_then(|limit| Instant::now().checked_add(limit));
        let pace = if self.crowded || self.registry.routes.network == 0 { ONE_NODE } else { NETWORK };
        let (mut idle, mut idle_since, mut waited, mut armed) = (0u32, None, Duration::ZERO, None);
        loop {
            let moved = self.progress(tasks);
            if let Some(value) = look() {
                return Some(value);
            }
            self.note_empty_look();
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return None;
            }
            if moved | ADVANCED.take() {
                (idle, idle_since, waited, armed) = (0, None, Duration::ZERO, None);
                continue;
            }
            idle = idle.wrapping_add(1);
            let spins = !self.crowded
                && waited < self.spinning
                && !(caller.is_some() && self.health.progress_waker.is_working());
            let is_long = waited >= pace.yielding;
            if is_long || idle & (pace.turns_per_clock - 1) == 0 {
                waited = idle_since.get_or_insert_with(Instant::now).elapsed();
            }
            // The hook is not for the waits by which a call winds down.
            let hook = (tasks && (is_long || idle % TURNS_PER_HOOK[usize::from(!spins)] == 0))
                .then(|| self.idle.lock().clone());
            let wish = hook.flatten().map_or(Idle::Sleep, |hook| hook());
            if wish == Idle::Interrupt {
                INTERRUPTED.set(true);
                let value = look();
                INTERRUPTED.set(false);
                if value.is_some() {
                    return value;
                }
            } else if spins {
                std::hint::spin_loop();
            } else {
                match armed.take() {
                    _ if !is_long || wish == Idle::StayAwake => std::thread::yield_now(),
                    None => armed = Some(self.waker.arm(Interest::NODE)),
                    Some(armed) => self.waker.sleep(armed, LONGEST_SLEEP.min(waited / 8)),
                }
            }
        }
    }
}
