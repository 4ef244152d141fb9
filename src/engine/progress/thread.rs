//! The progress thread. It moves started calls on, and serves other ranks, while this rank computes.
//!
//! It stands aside while a thread of the program waits in zcoll, and never runs a user's closure.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

use super::lock::EndpointLock;
use super::poller::Poller;
use super::services::Services;
use super::tasks::Tasks;
use super::turns::{ADVANCED, AUDIENCE, Audience, MOVES};
use crate::engine::health::Health;
use crate::engine::health::progress_waker::{Activity, ProgressWaker};
use crate::error::{Context, Result, warn};

/// How long it serves after another rank has called on it, or after its last work for one.
pub(crate) const AWAKE: Duration = Duration::from_millis(4);
/// Its pause between looks while it serves, which leaves the CPU to the program.
const GLANCE: Duration = Duration::from_micros(20);
/// The pause doubles up to this while the program's threads are in zcoll, and so serve by themselves.
const LONGEST_GLANCE: Duration = Duration::from_millis(1);
/// How long it polls calls that do not move before it sleeps.
const SPIN: Duration = Duration::from_micros(100);
/// With no call to move, it looks this often for a while, so that starting a short one takes no system call.
const NAP: Duration = Duration::from_micros(100);
const NAPS: u32 = 20;
/// A sleep is an eighth of the time since anything moved. It is at most this if all that may come would wake it.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);
/// And otherwise this.
const LONGEST_DEAF_SLEEP: Duration = Duration::from_millis(1);

/// While it keeps watch, it takes over once the program has given the transfers no turn for a whole pause. The pauses
/// double from the first of these to the second while that does not happen, since each look interrupts the program.
const WATCH: (Duration, Duration) = (Duration::from_millis(4), Duration::from_millis(32));

/// Gives the transfers and the services a turn, unless another thread is. Returns whether anything happened.
#[inline]
pub(crate) fn turn(endpoint: &EndpointLock, services: &Services, health: &Health, is_callers: bool) -> bool {
    let Some(mut locked) = endpoint.try_lock() else { return false };
    if !is_callers {
        locked.hurry();
    }
    let outcome = locked.progress().map_err(Box::new);
    locked.has_had_turn = is_callers;
    let has_messages = !locked.active_messages().is_empty();
    drop(locked);
    let moved = outcome.inspect_err(|error| health.fail_all(error)).unwrap_or(false);
    moved | ((has_messages || services.are_any()) && services.turn(endpoint, has_messages))
}

/// What the thread works on.
pub(crate) struct Duties {
    pub endpoint: Arc<EndpointLock>,
    pub services: Arc<Services>,
    pub tasks: Arc<Tasks>,
    pub health: Arc<Health>,
    /// Between nodes there is one.
    pub poller: Option<Poller>,
    pub is_crowded: bool,
    pub cpu: Option<usize>,
}

/// Dropping it ends the thread.
pub(crate) struct ProgressThread {
    stop: Arc<AtomicBool>,
    progress_waker: Arc<ProgressWaker>,
    handle: Option<JoinHandle<()>>,
}

impl ProgressThread {
    pub fn start(duties: Duties) -> Result<Self> {
        let (stop, progress_waker) = (Arc::<AtomicBool>::default(), duties.health.progress_waker.clone());
        let stopped = stop.clone();
        let handle = std::thread::Builder::new().name("zcoll-progress".into()).spawn(move || duties.run(&stopped));
        Ok(Self { stop, progress_waker, handle: Some(handle.cannot("start the progress thread")?) })
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        self.stop.store(true, SeqCst);
        self.progress_waker.call();
        // A waker that the thread calls may drop the last request.
        if let Some(handle) = self.handle.take().filter(|it| it.thread().id() != std::thread::current().id()) {
            let _ = handle.join();
        }
    }
}

impl Duties {
    fn run(mut self, stop: &AtomicBool) {
        // Signals are the program's business, on its own threads.
        let _ = nix::sys::signal::SigSet::all().thread_block();
        self.cpu.into_iter().for_each(pin_to);
        let progress_waker = self.health.progress_waker.clone();
        let _on_duty = progress_waker.report();
        let (mut busy, mut serves_until, mut naps) = (Instant::now(), Instant::now(), NAPS);
        let (mut glance, mut watch) = (GLANCE, WATCH.0);
        while !stop.load(SeqCst) {
            let keeps_watch = progress_waker.keeps_watch.load(SeqCst);
            let (now, is_called) = (Instant::now(), progress_waker.take_call());
            if progress_waker.resume() {
                (busy, naps) = (now, 0);
            }
            let (serves, has_calls) = (is_called || now < serves_until, self.has_calls());
            // Otherwise the program's own messages would keep it serving, and taking the core from them, for ever.
            let is_needed = serves && self.endpoint.try_lock().is_some_and(|endpoint| !endpoint.has_had_turn);
            // Its messages would also do that between its calls. The watch takes over again if the program stays away.
            if keeps_watch && serves && !is_needed && !is_called {
                serves_until = now;
            }
            let moved = (serves || has_calls) && self.turn(has_calls);
            let is_mending = serves && self.endpoint.try_lock().is_some_and(|endpoint| endpoint.is_mending());
            if is_called || is_mending || (moved && is_needed) {
                serves_until = now + AWAKE;
            }
            if is_called || (is_needed && (moved || !is_mending)) {
                glance = GLANCE;
            }
            if moved {
                (busy, naps) = (Instant::now(), if has_calls { 0 } else { naps });
            } else if has_calls && now < busy + SPIN {
                if self.is_crowded { std::thread::yield_now() } else { std::hint::spin_loop() }
            } else if serves {
                progress_waker.rest(Activity::Napping, false, || std::thread::park_timeout(glance));
                glance = (glance * 2).min(LONGEST_GLANCE);
            } else if has_calls {
                self.sleep(now - busy);
            } else if naps < NAPS {
                naps += 1;
                progress_waker
                    .rest(Activity::Napping, true, || (!self.has_calls()).then(|| std::thread::park_timeout(NAP)));
                busy = Instant::now();
            } else if keeps_watch {
                progress_waker
                    .rest(Activity::Parked, true, || (!self.has_calls()).then(|| std::thread::park_timeout(watch)));
                let is_left_alone =
                    self.endpoint.try_lock().is_some_and(|mut it| !std::mem::take(&mut it.has_had_turn));
                watch = WATCH.1.min(2 * watch);
                if is_left_alone && self.turn(false) {
                    (serves_until, glance, watch) = (Instant::now() + AWAKE, GLANCE, WATCH.0);
                }
            } else {
                progress_waker.rest(Activity::Parked, true, || (!self.has_calls()).then(std::thread::park));
            }
        }
    }

    fn has_calls(&self) -> bool {
        self.tasks.have_background() && !self.health.progress_waker.has_callers()
    }

    /// Returns whether anything happened.
    fn turn(&self, with_tasks: bool) -> bool {
        AUDIENCE.set(if self.tasks.have_awaited() { Audience::Awaiter } else { Audience::Nobody });
        let moved = turn(&self.endpoint, &self.services, &self.health, false);
        MOVES.set(MOVES.get().wrapping_add(moved.into()));
        let any_finished = with_tasks && self.tasks.drive();
        if any_finished {
            self.health.progress_waker.tell_callers();
        }
        moved | any_finished | ADVANCED.take()
    }

    /// Sleeps until a post, a packet or a completion may have come.
    fn sleep(&mut self, idle: Duration) {
        let progress_waker = self.health.progress_waker.clone();
        let needs_posts = self.tasks.have_awake();
        progress_waker.sleep(needs_posts, || {
            let endpoint = self.endpoint.try_lock();
            let hears = endpoint.is_some_and(|mut it| self.poller.as_mut().is_none_or(|poller| poller.arm(&mut it)));
            let hears_all = hears && !(needs_posts && progress_waker.has_provider.load(Relaxed));
            let limit = (idle / 8).clamp(NAP, if hears_all { LONGEST_SLEEP } else { LONGEST_DEAF_SLEEP });
            (self.has_calls() && !self.turn(true) && self.tasks.have_awake() == needs_posts).then_some(limit)
        });
    }
}

fn pin_to(cpu: usize) {
    let mut set = CpuSet::new();
    if let Err(cause) = set.set(cpu).and_then(|()| sched_setaffinity(Pid::from_raw(0), &set)) {
        warn(format_args!("the progress thread cannot run on CPU {cpu} ({cause}); check ZCOLL_PROGRESS_CPUS"));
    }
}
