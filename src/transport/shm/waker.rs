//! The futex on which a node's waiting ranks sleep.
//!
//! Waking has no fence, which keeps it to one load while nobody sleeps. A rank that falls asleep
//! at that very moment can miss it, so every sleep is bounded.

use std::os::fd::OwnedFd;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use crate::error::Result;
use crate::memory::Segment;

/// Set in the word while some rank may be asleep. The bits above count the wakes.
const SLEEPER: u32 = 1;

/// Until it has been opened, the waker is private and wakes only this process.
#[derive(Default)]
pub(crate) struct Waker {
    shared: OnceLock<Segment>,
    private: AtomicU32,
}

impl Waker {
    /// Makes it the node's. Its word is the first of the arena.
    pub fn open(&self, arena: &OwnedFd) -> Result<()> {
        let _ = self.shared.set(Segment::map(arena, 0, super::LINE)?);
        Ok(())
    }

    #[inline]
    fn word(&self) -> &AtomicU32 {
        self.shared.get().map_or(&self.private, |segment| segment.half_word(0))
    }

    /// Wakes the node's sleepers.
    #[inline]
    pub fn wake(&self) {
        let word = self.word();
        let seen = word.load(Relaxed);
        if seen & SLEEPER != 0 && word.compare_exchange(seen, seen.wrapping_add(1), SeqCst, Relaxed).is_ok() {
            // SAFETY: waking only reads the address.
            unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
        }
    }

    /// Announces a sleep. Look for work once more, and then pass the result to `sleep`.
    pub fn arm(&self) -> u32 {
        self.word().fetch_or(SLEEPER, SeqCst) | SLEEPER
    }

    /// Sleeps unless there has been a wake since `arm`. `limit` is under a second.
    pub fn sleep(&self, armed: u32, limit: Duration) {
        let limit = libc::timespec { tv_sec: 0, tv_nsec: limit.subsec_nanos().into() };
        // SAFETY: the word and the limit outlive the call. Any outcome means only "look again".
        unsafe { libc::syscall(libc::SYS_futex, self.word().as_ptr(), libc::FUTEX_WAIT, armed, &raw const limit) };
    }
}
