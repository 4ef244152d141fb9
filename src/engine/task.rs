//! Operations that go on in the background of every wait. One may be started many times.

use std::future::{Future, poll_fn};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use slab::Slab;

use super::Engine;
use crate::error::Result;
use crate::p2p::Receipt;

/// Between a task and its owner.
#[derive(Default)]
pub(crate) struct Signal {
    start: Mutex<Option<u64>>,
    outcome: Mutex<Option<Result<Receipt>>>,
    /// The owner no longer wants the outcome, so a receive need not go on waiting for a match.
    unwanted: AtomicBool,
}

impl Signal {
    /// Waits for the owner to start the task, and returns what it passed.
    pub fn started(&self) -> impl Future<Output = u64> {
        poll_fn(|_| self.start.lock().take().map_or(Poll::Pending, Poll::Ready))
    }

    pub fn finish(&self, outcome: Result<Receipt>) {
        *self.outcome.lock() = Some(outcome);
    }

    pub fn is_unwanted(&self) -> bool {
        self.unwanted.load(Relaxed)
    }
}

struct Entry {
    /// A loop that waits to be started, runs, and gives its outcome.
    future: Pin<Box<dyn Future<Output = ()> + Send>>,
    signal: Arc<Signal>,
}

impl Entry {
    /// Returns whether it is still running.
    fn poll(&mut self) -> bool {
        let _ = self.future.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        self.signal.outcome.lock().is_none()
    }
}

#[derive(Default)]
pub(super) struct Tasks {
    /// The tasks, and the keys of those that are running, oldest first.
    table: Mutex<(Slab<Entry>, Vec<usize>)>,
    any_running: AtomicBool,
}

impl Tasks {
    #[inline]
    pub fn drive(&self) {
        if let Some(mut table) = self.any_running.load(Relaxed).then(|| self.table.try_lock()).flatten() {
            let (entries, running) = &mut *table;
            running.retain(|&key| entries[key].poll());
            self.any_running.store(!running.is_empty(), Relaxed);
        }
    }
}

/// Owns a task. Once it has been dropped, the task touches no memory.
pub(crate) struct Task {
    engine: Arc<Engine>,
    key: usize,
    signal: Arc<Signal>,
    running: bool,
}

impl Task {
    pub fn new<F: Future<Output = ()> + Send + 'static>(
        engine: &Arc<Engine>,
        body: impl FnOnce(Arc<Signal>) -> F,
    ) -> Self {
        let signal = Arc::<Signal>::default();
        let entry = Entry { future: Box::pin(body(signal.clone())), signal: signal.clone() };
        let key = engine.tasks.table.lock().0.insert(entry);
        Self { engine: engine.clone(), key, signal, running: false }
    }

    /// Whether it has been started, and its outcome not yet taken.
    pub fn is_running(&self) -> bool {
        self.running
    }

    /// Starts a task that is not running. Its first step is taken now, so messages keep their order.
    pub fn start(&mut self, argument: u64) {
        let tasks = &self.engine.tasks;
        let (entries, running) = &mut *tasks.table.lock();
        self.running = true;
        *self.signal.start.lock() = Some(argument);
        *self.signal.outcome.lock() = None;
        if entries[self.key].poll() {
            running.push(self.key);
            tasks.any_running.store(true, Relaxed);
        }
    }

    /// Makes progress until the task has finished or the limit has passed, and returns whether it has finished.
    pub fn wait(&self, limit: Option<Duration>) -> bool {
        let finished = || (!self.running || self.signal.outcome.lock().is_some()).then_some(());
        finished().or_else(|| self.engine.drive(true, limit, finished)).is_some()
    }

    /// Waits, and takes the outcome if the task was running.
    pub fn join(&mut self) -> Option<Result<Receipt>> {
        self.wait(None);
        // The outcome stays, since another thread may have yet to see that the task has stopped.
        std::mem::take(&mut self.running).then(|| self.signal.outcome.lock().clone()).flatten()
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
        if !std::thread::panicking() {
            self.give_up();
            self.wait(None);
        }
        let entry = {
            let (entries, running) = &mut *self.engine.tasks.table.lock();
            running.retain(|&key| key != self.key);
            entries.remove(self.key)
        };
        drop(entry);
    }
}
