//! The endpoint's lock. The thread that takes it again and again may do so with no atomic instruction.
//!
//! Such an instruction waits for every earlier store, and a send's last store is to a line that its receiver is polling.
//! So each send of a burst would wait for a cache miss. Here the favoured thread only sets a flag and reads another. Any
//! other thread first has the kernel put a barrier between those two, on whichever core the favoured one is running.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, compiler_fence};
use std::time::{Duration, Instant};

use parking_lot::lock_api::{self, GuardNoSend, RawMutex};

pub(crate) type Lock<T> = lock_api::Mutex<Biased, T>;
pub(crate) type Locked<'a, T> = lock_api::MutexGuard<'a, Biased, T>;

/// A thread is favoured once it has taken the lock so many times in a row. The number doubles, up to the second,
/// whenever the favour is lost twice within `SOON`, since each loss costs microseconds.
const STREAK: (usize, usize) = (16, 1 << 16);
const SOON: Duration = Duration::from_millis(1);

pub(crate) struct Biased {
    /// The only thread that is ever favoured, or 0.
    favourite: AtomicUsize,
    is_favoured: AtomicBool,
    /// Only that thread writes it.
    is_inside: AtomicBool,
    /// Whether the holder came by `plain`.
    is_held_plainly: AtomicBool,
    is_allowed: AtomicBool,
    plain: parking_lot::RawMutex,
    streak: parking_lot::Mutex<Streak>,
}

struct Streak {
    thread: usize,
    count: usize,
    needed: usize,
    last_lost: Option<Instant>,
}

#[inline]
fn this_thread() -> usize {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the ABI has each thread's block start with its own address.
    return unsafe {
        let block;
        std::arch::asm!("mov {}, fs:0", out(reg) block, options(pure, readonly, nostack, preserves_flags));
        block
    };
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: it takes nothing.
    return unsafe { libc::pthread_self() as usize };
}

fn membarrier(command: libc::c_int) -> bool {
    // SAFETY: it takes no pointer.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

/// Lets a thread be favoured from now on, if the kernel has the barrier. It can take milliseconds.
pub(super) fn allow<T>(lock: &Lock<T>) {
    // SAFETY: nothing is unlocked.
    unsafe { lock.raw() }.is_allowed.store(membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED), Relaxed);
}

impl Biased {
    #[inline(always)]
    fn enter_favoured(&self) -> bool {
        if !self.is_favoured.load(Relaxed)
            || self.favourite.load(Relaxed) != this_thread()
            || self.is_inside.load(Relaxed)
        {
            return false;
        }
        self.is_inside.store(true, Relaxed);
        compiler_fence(SeqCst);
        self.is_favoured.load(Acquire) || (false, self.is_inside.store(false, Release)).0
    }

    /// For the holder of `plain`. Returns whether it has the lock, and otherwise lets go.
    #[inline]
    fn enter_plainly(&self, waits: bool) -> bool {
        let is_alone = self.favourite.load(Relaxed) == 0 || self.take_over(waits);
        if is_alone {
            self.is_held_plainly.store(true, Relaxed);
        } else {
            // SAFETY: this thread has just locked it.
            unsafe { self.plain.unlock() };
        }
        is_alone
    }

    #[inline(never)]
    fn take_over(&self, waits: bool) -> bool {
        // SAFETY: only the holder of `plain` uses it.
        let (streak, thread) = (unsafe { &mut *self.streak.data_ptr() }, this_thread());
        if self.is_favoured.load(Relaxed) {
            self.is_favoured.store(false, SeqCst);
            // A filter of system calls may have come since. Time drains the other core's stores too.
            if !membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) {
                self.is_allowed.store(false, Relaxed);
                std::thread::sleep(100 * SOON);
            }
            let is_soon = streak.last_lost.replace(Instant::now()).is_some_and(|last| last.elapsed() < SOON);
            streak.needed = if is_soon { STREAK.1.min(2 * streak.needed) } else { STREAK.0 };
        }
        (streak.count, streak.thread) = (if streak.thread == thread { streak.count + 1 } else { 1 }, thread);
        while self.is_inside.load(Acquire) {
            if !waits {
                return false;
            }
            std::thread::yield_now();
        }
        true
    }

    /// For the holder of `plain`, as it lets go.
    #[inline(never)]
    fn favour_if_due(&self) {
        // SAFETY: only the holder of `plain` uses it.
        let streak = unsafe { &*self.streak.data_ptr() };
        if streak.count >= streak.needed && self.favourite.load(Relaxed) == streak.thread {
            self.is_favoured.store(true, Release);
        }
    }
}

/// Names this thread as the one that may be favoured, unless another has been.
pub(super) fn nominate<T>(lock: &Lock<T>) {
    // SAFETY: nothing is unlocked.
    let _ = unsafe { lock.raw() }.favourite.compare_exchange(0, this_thread(), Relaxed, Relaxed);
}

// SAFETY: a thread holds it either with `is_inside` set while it is favoured, or with `plain` once it has ended the
// favour and then seen `is_inside` clear. The barrier makes one of the two see the other's store.
unsafe impl RawMutex for Biased {
    #[allow(clippy::declare_interior_mutable_const, reason = "the trait asks for it")]
    const INIT: Self = Self {
        favourite: AtomicUsize::new(0),
        is_favoured: AtomicBool::new(false),
        is_inside: AtomicBool::new(false),
        is_held_plainly: AtomicBool::new(false),
        is_allowed: AtomicBool::new(false),
        plain: parking_lot::RawMutex::INIT,
        streak: parking_lot::Mutex::new(Streak { thread: 0, count: 0, needed: STREAK.0, last_lost: None }),
    };
    type GuardMarker = GuardNoSend;

    #[inline(always)]
    fn lock(&self) {
        if !self.enter_favoured() {
            self.plain.lock();
            self.enter_plainly(true);
        }
    }

    #[inline]
    fn try_lock(&self) -> bool {
        self.enter_favoured() || (self.plain.try_lock() && self.enter_plainly(false))
    }

    #[inline(always)]
    unsafe fn unlock(&self) {
        if !self.is_held_plainly.load(Relaxed) {
            return self.is_inside.store(false, Release);
        }
        self.is_held_plainly.store(false, Relaxed);
        if self.is_allowed.load(Relaxed) {
            self.favour_if_due();
        }
        // SAFETY: the holder came by it.
        unsafe { self.plain.unlock() };
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[test]
    fn no_count_is_lost_while_the_favour_comes_and_goes() {
        let (lock, is_over) = (Lock::new(0u64), AtomicBool::new(false));
        nominate(&lock);
        allow(&lock);
        let add = |mut count: Locked<u64>| *count = black_box(*count) + 1;
        let (mut own, mut favoured) = (0, 0);
        let others = std::thread::scope(|scope| {
            let other = scope.spawn(|| {
                let visit = |round: &u32| {
                    std::thread::sleep(SOON * (round % 3) / 2);
                    if round.is_multiple_of(2) { Some(lock.lock()) } else { lock.try_lock() }.map(add).is_some()
                };
                ((0..600).filter(visit).count(), is_over.store(true, Relaxed)).0
            });
            // SAFETY: nothing is unlocked.
            let raw = unsafe { lock.raw() };
            while !is_over.load(Relaxed) {
                let count = lock.lock();
                (own, favoured) = (own + 1, favoured + u64::from(raw.is_inside.load(Relaxed)));
                assert!(own % 1000 > 0 || lock.try_lock().is_none());
                add(count);
            }
            assert_eq!(favoured > 0, raw.is_allowed.load(Relaxed));
            other.join().unwrap()
        });
        assert_eq!(*lock.lock(), own + others as u64);
    }
}
