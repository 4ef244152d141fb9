//! Operations that go on in the background of every wait. One may be started many times.
//!
//! A task that has nothing to do until it is woken sleeps, and is then polled only by its owner.
//! So a wait costs the same however many are outstanding.

use std::future::{Future, poll_fn};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use slab::Slab;

use super::Engine;
use super::wait::INTERRUPTED;
use crate::error::{Error, Result};
use crate::p2p::Receipt;

/// Between a task and its owner.
#[derive(Default)]
pub(crate) struct Signal {
    key: usize,
    start: Mutex<Option<u64>>,
    outcome: Mutex<Option<Result<Receipt, Box<Error>>>>,
    /// The owner no longer wants the outcome, so a receive need not go on waiting for a match.
    unwanted: AtomicBool,
    /// Set during a poll after which the task may sleep.
    is_sleepy: AtomicBool,
}

impl Signal {
    /// Waits for the owner to start the task, and returns what it passed.
    pub fn started(&self) -> impl Future<Output = u64> {
        poll_fn(|_| {
            let argument = self.start.lock().take();
            self.is_sleepy.store(argument.is_none(), Relaxed);
            argument.map_or(Poll::Pending, Poll::Ready)
        })
    }

    pub fn finish(&self, outcome: Result<Receipt>) {
        *self.outcome.lock() = Some(outcome.map_err(Box::new));
    }

    /// Lets the task sleep after this poll, and returns the key that wakes it. It is also woken when any transfer fails.
    pub fn sleep(&self) -> usize {
        self.is_sleepy.store(true, Relaxed);
        self.key
    }

    pub fn is_unwanted(&self) -> bool {
        self.unwanted.load(Relaxed)
    }
}

struct Entry {
    /// A loop that waits to be started, runs, and gives its outcome.
    future: Pin<Box<dyn Future<Output = ()> + Send>>,
    signal: Arc<Signal>,
    /// Whether it is among those that every wait polls.
    is_awake: bool,
}

#[derive(Default)]
struct Table {
    entries: Slab<Entry>,
    /// The keys of the tasks that are awake, oldest first.
    awake: Vec<usize>,
}

impl Entry {
    /// Returns whether it needs polling again.
    fn poll(&mut self) -> bool {
        self.signal.is_sleepy.store(false, Relaxed);
        let _ = self.future.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        !self.signal.is_sleepy.load(Relaxed) && self.signal.outcome.lock().is_none()
    }
}

impl Table {
    /// Polls a task that is not awake, and may leave it so.
    fn rouse(&mut self, key: usize) {
        if let Some(entry) = self.entries.get_mut(key).filter(|entry| !entry.is_awake) {
            entry.is_awake = entry.poll();
            self.awake.extend(entry.is_awake.then_some(key));
        }
    }
}

#[derive(Default)]
pub(super) struct Tasks {
    table: Mutex<Table>,
    woken: Mutex<Vec<usize>>,
    /// Whether any is awake or woken.
    has_work: AtomicBool,
}

impl Tasks {
    /// `faults` is set when a transfer has failed, whose task has to tell the other ranks.
    #[inline]
    pub fn drive(&self, faults: &AtomicBool) {
        let has_work = self.has_work.load(Relaxed) || faults.load(Relaxed);
        if let Some(mut table) = has_work.then(|| self.table.try_lock()).flatten() {
            self.turn(&mut table, faults.load(Relaxed) && faults.swap(false, Relaxed));
        }
    }

    fn turn(&self, table: &mut Table, wakes_all: bool) {
        let Table { entries, awake } = table;
        awake.retain(|&key| {
            entries[key].is_awake = entries[key].poll();
            entries[key].is_awake
        });
        if wakes_all {
            self.woken.lock().extend(entries.iter().map(|(key, _)| key));
        }
        loop {
            let mut woken = self.woken.lock();
            let Some(key) = woken.pop() else { return self.has_work.store(!table.awake.is_empty(), Relaxed) };
            drop(woken);
            table.rouse(key);
        }
    }

    fn rouse(&self, table: &mut Table, key: usize) {
        table.rouse(key);
        if !table.awake.is_empty() {
            self.has_work.store(true, Relaxed);
        }
    }
}

impl Engine {
    /// Has a task polled at the next turn. It may be called while another task is.
    pub fn wake_task(&self, key: usize) {
        let mut woken = self.tasks.woken.lock();
        woken.push(key);
        self.tasks.has_work.store(true, Relaxed);
    }
}

/// Owns a task. Once it has been dropped, the task touches no memory.
pub(crate) struct Task {
    engine: Arc<Engine>,
    signal: Arc<Signal>,
    running: bool,
}

impl Task {
    pub fn new<F: Future<Output = ()> + Send + 'static>(
        engine: &Arc<Engine>,
        body: impl FnOnce(Arc<Signal>) -> F,
    ) -> Self {
        let entries = &mut engine.tasks.table.lock().entries;
        let signal = Arc::new(Signal { key: entries.vacant_key(), ..Signal::default() });
        entries.insert(Entry { future: Box::pin(body(signal.clone())), signal: signal.clone(), is_awake: false });
        Self { engine: engine.clone(), signal, running: false }
    }

    /// Whether it has been started, and its outcome not yet taken.
    pub fn is_running(&self) -> bool {
        self.running
    }

    /// Starts a task that is not running. Its first step is taken now, so messages keep their order.
    pub fn start(&mut self, argument: u64) {
        let tasks = &self.engine.tasks;
        let table = &mut *tasks.table.lock();
        self.running = true;
        *self.signal.start.lock() = Some(argument);
        *self.signal.outcome.lock() = None;
        tasks.rouse(table, self.signal.key);
    }

    /// Makes progress until the task has finished or the limit has passed, and returns whether it has finished.
    pub fn wait(&self, limit: Option<Duration>) -> bool {
        let (tasks, is_finished) = (&self.engine.tasks, || !self.running || self.signal.outcome.lock().is_some());
        let look = || {
            // Asleep, it would not notice its own end, a failure or a stall.
            if !INTERRUPTED.get() {
                tasks.table.try_lock().iter_mut().for_each(|table| tasks.rouse(table, self.signal.key));
            }
            is_finished().then_some(())
        };
        is_finished() || self.engine.drive(true, limit, look).is_some()
    }

    /// Waits, and takes the outcome if the task was running.
    pub fn join(&mut self) -> Option<Result<Receipt>> {
        self.wait(None);
        // The outcome stays, since another thread may have yet to see that the task has stopped.
        std::mem::take(&mut self.running)
            .then(|| self.signal.outcome.lock().clone())
            .flatten()
            .map(|outcome| outcome.map_err(|error| *error))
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
        let (mut table, key) = (self.0.engine.tasks.table.lock(), self.0.signal.key);
        let entry = table.entries.remove(key);
        if entry.is_awake {
            table.awake.retain(|&other| other != key);
        }
        drop(table);
        drop(entry);
    }
}
