//! The owner's side of a started operation: starting it, waiting for it, and dropping it.

use std::future::Future;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::task::Waker;
use std::time::Duration;

use parking_lot::Mutex;

use crate::engine::progress::set::place_in_list;
use crate::engine::progress::tasks::{Body, NOT_STARTED, Signal};
use crate::engine::progress::turns::INTERRUPTED;
use crate::engine::rank::Engine;
use crate::error::Result;
use crate::p2p::{Receipt, finished};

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
        self.is_over()
            || if limit == Some(Duration::ZERO) { crate::engine::progress::polling::test(wait) } else { wait() }
                .is_some()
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
