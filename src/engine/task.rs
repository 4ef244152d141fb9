//! Started operations. Each is polled by whichever thread is waiting in zcoll, and otherwise by the progress thread.
//!
//! A task that has nothing to do until it is woken sleeps, and is then polled only by its owner.
//! So a wait costs the same however many are outstanding.

use std::collections::VecDeque;
use std::future::{Future, poll_fn};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use slab::Slab;

use super::Engine;
use super::set::place_in_list;
use super::wait::{AUDIENCE, Audience, INTERRUPTED};
use crate::error::{Error, Result};
use crate::p2p::{Receipt, finished};

const NOT_STARTED: u64 = u64::MAX;

/// A task, as its owner, its body and the threads that poll it share it.
pub(crate) struct Signal {
    /// Whoever polls holds this.
    body: Mutex<Body>,
    /// Whether only the program's own threads may poll it.
    is_foreground: bool,
    start: AtomicU64,
    outcome: Mutex<Option<Result<Receipt, Box<Error>>>>,
    /// Set during the poll that gives the outcome.
    is_ending: AtomicBool,
    /// Set after that poll.
    is_over: AtomicBool,
    /// The owner no longer wants the outcome, so a receive need not go on waiting for a match.
    unwanted: AtomicBool,
    /// Set during a poll after which the task may sleep.
    is_sleepy: AtomicBool,
    /// Whether it is in the queue of those that are awake.
    is_listed: AtomicBool,
    /// Its place in the list that was last [waited for](finished), if that was long.
    place: AtomicU32,
    /// The waker of the async task that awaits it.
    waker: Mutex<Option<Waker>>,
}

struct Body {
    /// A loop that waits to be started, runs, and gives its outcome. Only the owner drops it.
    future: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
    /// Its place among the unfinished tasks.
    key: Option<u32>,
}

impl Signal {
    /// Waits for the owner to start the task, and returns what it passed.
    pub fn started(&self) -> impl Future<Output = u64> {
        poll_fn(|_| match self.start.load(Relaxed) {
            NOT_STARTED => Poll::Pending,
            argument => {
                self.start.store(NOT_STARTED, Relaxed);
                Poll::Ready(argument)
            }
        })
    }

    pub fn finish(&self, outcome: Result<Receipt>) {
        *self.outcome.lock() = Some(outcome.map_err(Box::new));
        self.is_ending.store(true, Relaxed);
    }

    /// Lets the task sleep after this poll. It is also woken when any transfer fails.
    pub fn sleep(&self) {
        self.is_sleepy.store(true, Relaxed);
    }

    pub fn is_unwanted(&self) -> bool {
        self.unwanted.load(Relaxed)
    }
}

/// A rank's tasks.
#[derive(Default)]
pub(super) struct Tasks {
    /// Oldest first.
    awake: Mutex<VecDeque<Arc<Signal>>>,
    awake_count: AtomicUsize,
    unfinished: Mutex<Slab<Arc<Signal>>>,
    /// How many of those the progress thread may poll, and how many it may not.
    counts: [AtomicUsize; 2],
    awaited: AtomicUsize,
    /// Set by the endpoint when a transfer fails, whose task has to tell the other ranks.
    faults: Arc<AtomicBool>,
}

impl Tasks {
    pub fn new(faults: Arc<AtomicBool>) -> Self {
        Self { faults, ..Self::default() }
    }

    /// Whether there is one that the progress thread may poll.
    #[inline]
    pub fn have_background(&self) -> bool {
        self.counts[0].load(SeqCst) > 0
    }

    pub fn have_awake(&self) -> bool {
        self.awake_count.load(Relaxed) > 0
    }

    pub fn have_awaited(&self) -> bool {
        self.awaited.load(Relaxed) > 0
    }

    /// Polls each that is awake. Returns whether any has finished.
    #[inline]
    pub fn drive(&self) -> bool {
        (self.have_awake() || self.faults.load(Relaxed)) && self.turn()
    }

    fn turn(&self) -> bool {
        if self.faults.load(Relaxed) && self.faults.swap(false, Relaxed) {
            self.unfinished.lock().iter().for_each(|(_, signal)| self.list(signal));
        }
        let (is_in_background, mut any) = (AUDIENCE.get() != Audience::Caller, false);
        for _ in 0..self.awake_count.load(Relaxed) {
            let mut awake = self.awake.lock();
            let Some(signal) = awake.pop_front() else { break };
            self.awake_count.store(awake.len(), Relaxed);
            signal.is_listed.store(false, Relaxed);
            drop(awake);
            match signal.body.try_lock().filter(|_| !(is_in_background && signal.is_foreground)) {
                Some(body) => any |= self.poll(&signal, body),
                None if signal.is_over.load(Relaxed) => {}
                None => self.list(&signal),
            }
        }
        any
    }

    fn list(&self, signal: &Arc<Signal>) {
        let mut awake = self.awake.lock();
        if !signal.is_listed.load(Relaxed) {
            signal.is_listed.store(true, Relaxed);
            awake.push_back(signal.clone());
            self.awake_count.store(awake.len(), Relaxed);
        }
    }

    /// Returns whether it has finished just now.
    fn poll(&self, signal: &Arc<Signal>, mut body: MutexGuard<Body>) -> bool {
        let Some(future) = body.future.as_mut().filter(|_| !signal.is_over.load(Relaxed)) else { return false };
        signal.is_sleepy.store(false, Relaxed);
        let _ = future.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        if !signal.is_ending.load(Relaxed) {
            self.enrol(signal, &mut body);
            drop(body);
            if !signal.is_sleepy.load(Relaxed) || (self.have_awaited() && signal.waker.lock().is_some()) {
                self.list(signal);
            }
            return false;
        }
        // A waker may drop the task's owner, so it is called with no lock held.
        let waker = self.retire(signal, &mut body);
        drop(body);
        waker.into_iter().for_each(Waker::wake);
        true
    }

    fn enrol(&self, signal: &Arc<Signal>, body: &mut Body) {
        if body.key.is_none() {
            body.key = Some(self.unfinished.lock().insert(signal.clone()) as u32);
            self.counts[usize::from(signal.is_foreground)].fetch_add(1, SeqCst);
        }
    }

    fn retire(&self, signal: &Signal, body: &mut Body) -> Option<Waker> {
        signal.is_over.store(true, Release);
        finished::note(signal.place.load(Relaxed));
        self.unfinished.lock().remove(body.key.take()? as usize);
        self.counts[usize::from(signal.is_foreground)].fetch_sub(1, Relaxed);
        self.take_waker(signal)
    }

    fn take_waker(&self, signal: &Signal) -> Option<Waker> {
        signal.waker.lock().take().inspect(|_| _ = self.awaited.fetch_sub(1, Relaxed))
    }

    /// Has every async task that awaits one look again.
    fn wake_awaiters(&self) {
        let wakers: Vec<_> = self.unfinished.lock().iter().filter_map(|(_, signal)| self.take_waker(signal)).collect();
        wakers.into_iter().for_each(Waker::wake);
    }
}

impl Engine {
    /// Has a task polled at the next turn. It may be called while another task is.
    pub fn wake_task(&self, signal: &Arc<Signal>) {
        self.tasks.list(signal);
    }
}

/// Owns a task. Once it has been dropped, the task touches no memory.
pub(crate) struct Task {
    engine: Arc<Engine>,
    signal: Arc<Signal>,
    running: bool,
}

/// How a task takes its first step.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Start {
    /// At once. Waking the progress thread would cost more than the rest.
    Short,
    /// At once, so that messages keep their order.
    Long,
    /// On the progress thread, if it may.
    LongAndLater,
}

impl Task {
    pub fn new<F: Future<Output = ()> + Send + 'static>(
        engine: &Arc<Engine>,
        has_closure: bool,
        body: impl FnOnce(Arc<Signal>) -> F,
    ) -> Self {
        let (outcome, is_ending, unwanted, is_sleepy, is_listed, waker) = Default::default();
        let signal = Arc::new(Signal {
            body: Mutex::new(Body { future: None, key: None }),
            is_foreground: has_closure || !engine.settings.progress,
            start: NOT_STARTED.into(),
            is_over: true.into(),
            place: finished::NOWHERE.into(),
            outcome,
            is_ending,
            unwanted,
            is_sleepy,
            is_listed,
            waker,
        });
        signal.body.lock().future = Some(Box::pin(body(signal.clone())));
        Self { engine: engine.clone(), signal, running: false }
    }

    /// Whether it has been started, and its outcome not yet taken.
    pub fn is_running(&self) -> bool {
        self.running
    }

    pub fn is_over(&self) -> bool {
        self.signal.is_over.load(Acquire)
    }

    /// Starts a task that is not running.
    pub fn start(&mut self, argument: u64, how: Start) {
        let (tasks, signal) = (&self.engine.tasks, &self.signal);
        let mut body = signal.body.lock();
        self.running = true;
        signal.start.store(argument, Relaxed);
        signal.is_ending.store(false, Relaxed);
        signal.is_over.store(false, Relaxed);
        if how == Start::LongAndLater && !signal.is_foreground {
            tasks.enrol(signal, &mut body);
            drop(body);
            tasks.list(signal);
        } else if tasks.poll(signal, body) && !tasks.have_awake() {
            return;
        }
        if signal.is_foreground && tasks.have_awaited() {
            tasks.wake_awaiters();
        }
        self.engine.hand_over(how != Start::Short);
    }

    /// Returns whether it has finished. Asleep, it would not notice its own end, a failure or a stall.
    pub fn look(&self) -> bool {
        self.signal.place.store(place_in_list(), Relaxed);
        let is_due = !self.is_over() && !self.signal.is_listed.load(Relaxed) && !INTERRUPTED.get();
        if let Some(body) = is_due.then(|| self.signal.body.try_lock()).flatten() {
            self.engine.tasks.poll(&self.signal, body);
        }
        self.is_over()
    }

    /// Makes progress until the task has finished or the limit has passed, and returns whether it has finished.
    pub fn wait(&self, limit: Option<Duration>) -> bool {
        let wait = || self.engine.drive(true, limit, || self.look().then_some(()));
        self.is_over() || if limit == Some(Duration::ZERO) { super::test(wait) } else { wait() }.is_some()
    }

    /// Returns whether it has finished, and otherwise has `waker` woken when it is worth asking again.
    pub fn is_over_or_wakes(&self, waker: &Waker) -> bool {
        let (tasks, signal) = (&self.engine.tasks, &self.signal);
        let old = signal.waker.lock().replace(waker.clone());
        if old.is_none() {
            tasks.awaited.fetch_add(1, SeqCst);
        }
        // A task that needs the program's threads may be what this one is behind.
        let needs_caller = tasks.counts[1].load(SeqCst) > 0;
        if if needs_caller { self.wait(Some(Duration::ZERO)) } else { self.is_over() } {
            tasks.take_waker(signal);
            return true;
        }
        if needs_caller {
            waker.wake_by_ref();
        } else {
            tasks.list(signal);
            self.engine.hand_over(true);
        }
        false
    }

    /// Waits, and takes the outcome if the task was running.
    pub fn join(&mut self) -> Option<Result<Receipt>> {
        self.wait(None);
        let outcome = std::mem::take(&mut self.running).then(|| self.signal.outcome.lock().take());
        outcome.flatten().map(|outcome| outcome.map_err(|error| *error))
    }

    /// Lets a receive that has not been matched end with nothing.
    pub fn give_up(&self) {
        self.signal.unwanted.store(true, Relaxed);
    }
}

/// The other ranks count on a running operation, so it is seen through. During a panic it is
/// dropped where it stands, which fails its communicator.
impl Drop for Task {
    fn drop(&mut self) {
        if self.engine.is_inherited() {
            return std::mem::forget(self.engine.clone());
        }
        // The idle hook may panic during the wait, and the task has to go before its buffers even then.
        let _removal = Removal(self);
        if !std::thread::panicking() {
            self.give_up();
            self.wait(None);
        }
    }
}

struct Removal<'a>(&'a Task);

impl Drop for Removal<'_> {
    fn drop(&mut self) {
        let Task { engine, signal, .. } = self.0;
        // The progress thread may be winding the task down, and need this thread to run a closure first.
        let lock = || signal.body.try_lock();
        let mut body = lock().or_else(|| engine.drive(false, None, lock)).expect("there is no time limit");
        let remains = (engine.tasks.retire(signal, &mut body), body.future.take());
        drop(body);
        drop(remains);
    }
}
