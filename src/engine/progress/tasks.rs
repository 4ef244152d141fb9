//! Started operations. Each is polled by whichever thread is waiting in zcoll, and otherwise by the progress thread.
//!
//! A task that has nothing to do until it is woken sleeps, and is then polled only by its owner.
//! So a wait costs the same however many are outstanding.

use std::collections::VecDeque;
use std::future::{Future, poll_fn};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::task::{Context, Poll, Waker};

use parking_lot::{Mutex, MutexGuard};
use slab::Slab;

use super::turns::{AUDIENCE, Audience};
use crate::error::{Error, Result};
use crate::p2p::{Receipt, finished};

pub(crate) const NOT_STARTED: u64 = u64::MAX;

/// A task, as its owner, its body and the threads that poll it share it.
pub(crate) struct Signal {
    /// Whoever polls holds this.
    pub body: Mutex<Body>,
    /// Whether only the program's own threads may poll it.
    pub is_foreground: bool,
    pub start: AtomicU64,
    pub outcome: Mutex<Option<Result<Receipt, Box<Error>>>>,
    /// Set during the poll that gives the outcome.
    pub is_ending: AtomicBool,
    /// Set after that poll.
    pub is_over: AtomicBool,
    /// The owner no longer wants the outcome, so a receive need not go on waiting for a match.
    pub unwanted: AtomicBool,
    /// Set during a poll after which the task may sleep.
    pub(in crate::engine) is_sleepy: AtomicBool,
    /// Whether it is in the queue of those that are awake.
    pub is_listed: AtomicBool,
    /// Its place in the list that was last [waited for](finished), if that was long.
    pub place: AtomicU32,
    /// The waker of the async task that awaits it.
    pub waker: Mutex<Option<Waker>>,
}

pub(crate) struct Body {
    /// A loop that waits to be started, runs, and gives its outcome. Only the owner drops it.
    pub future: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
    /// Its place among the unfinished tasks.
    pub(in crate::engine) key: Option<u32>,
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
pub(crate) struct Tasks {
    /// Oldest first.
    awake: Mutex<VecDeque<Arc<Signal>>>,
    awake_count: AtomicUsize,
    unfinished: Mutex<Slab<Arc<Signal>>>,
    /// How many of those the progress thread may poll, and how many it may not.
    pub counts: [AtomicUsize; 2],
    pub awaited: AtomicUsize,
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

    pub fn list(&self, signal: &Arc<Signal>) {
        let mut awake = self.awake.lock();
        if !signal.is_listed.load(Relaxed) {
            signal.is_listed.store(true, Relaxed);
            awake.push_back(signal.clone());
            self.awake_count.store(awake.len(), Relaxed);
        }
    }

    /// Returns whether it has finished just now.
    pub fn poll(&self, signal: &Arc<Signal>, mut body: MutexGuard<Body>) -> bool {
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

    pub fn enrol(&self, signal: &Arc<Signal>, body: &mut Body) {
        if body.key.is_none() {
            body.key = Some(self.unfinished.lock().insert(signal.clone()) as u32);
            self.counts[usize::from(signal.is_foreground)].fetch_add(1, SeqCst);
        }
    }

    pub fn retire(&self, signal: &Signal, body: &mut Body) -> Option<Waker> {
        signal.is_over.store(true, Release);
        finished::note(signal.place.load(Relaxed));
        self.unfinished.lock().remove(body.key.take()? as usize);
        self.counts[usize::from(signal.is_foreground)].fetch_sub(1, Relaxed);
        self.take_waker(signal)
    }

    pub fn take_waker(&self, signal: &Signal) -> Option<Waker> {
        signal.waker.lock().take().inspect(|_| _ = self.awaited.fetch_sub(1, Relaxed))
    }

    /// Has every async task that awaits one look again.
    pub fn wake_awaiters(&self) {
        let wakers: Vec<_> = self.unfinished.lock().iter().filter_map(|(_, signal)| self.take_waker(signal)).collect();
        wakers.into_iter().for_each(Waker::wake);
    }
}
