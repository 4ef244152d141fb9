//! The lock of the endpoint, which every message and every poll takes and which is hardly ever contended.
//!
//! Its release is a plain store. A mutex that wakes sleepers needs an atomic exchange there, which takes 8 ns on Zen 5 and
//! first waits for the packet that has just been written. So no thread sleeps on this lock: a thread that wants it yields,
//! and so does the holder once it has let go.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

use crossbeam::utils::Backoff;
use parking_lot::lock_api::{GuardNoSend, Mutex, MutexGuard, RawMutex};

use crate::p2p::Endpoint;

pub(crate) type EndpointLock = Mutex<Yielding, Endpoint>;
pub(crate) type EndpointGuard<'a> = MutexGuard<'a, Yielding, Endpoint>;

pub(crate) struct Yielding {
    is_locked: AtomicBool,
    waiters: AtomicU32,
}

impl Yielding {
    #[cold]
    fn wait(&self) {
        let backoff = Backoff::new();
        self.waiters.fetch_add(1, Relaxed);
        while self.is_locked() || !self.try_lock() {
            backoff.snooze();
        }
        self.waiters.fetch_sub(1, Relaxed);
    }
}

// SAFETY: only the thread whose swap has found the flag clear holds the lock, and the orderings pass the data on with it.
unsafe impl RawMutex for Yielding {
    const INIT: Self = Self { is_locked: AtomicBool::new(false), waiters: AtomicU32::new(0) };
    type GuardMarker = GuardNoSend;

    #[inline]
    fn lock(&self) {
        if !self.try_lock() {
            self.wait();
        }
    }

    #[inline]
    fn try_lock(&self) -> bool {
        !self.is_locked.swap(true, Acquire)
    }

    #[inline]
    unsafe fn unlock(&self) {
        self.is_locked.store(false, Release);
        // A waiter may need this very core, and a thread that polls would otherwise have the lock again at once.
        if self.waiters.load(Relaxed) > 0 {
            std::thread::yield_now();
        }
    }

    #[inline]
    fn is_locked(&self) -> bool {
        self.is_locked.load(Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_that_outnumber_the_cores_lose_no_update() {
        let count = Mutex::<Yielding, u64>::new(0);
        let add = |turn: u64| {
            let mut count = count.lock();
            let before = *count;
            if turn.is_multiple_of(100) {
                std::thread::yield_now();
            }
            *count = std::hint::black_box(before) + 1;
        };
        std::thread::scope(|scope| (0..8).for_each(|_| _ = scope.spawn(|| (0..500).for_each(add))));
        assert_eq!(count.into_inner(), 4000);
    }
}
