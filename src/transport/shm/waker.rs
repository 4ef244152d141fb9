//! The futex on which a node's waiting threads sleep.
//!
//! Waking has no fence, which keeps it to one load while nobody sleeps. A thread that falls asleep
//! at that very moment can miss it, so every sleep is bounded.

use std::os::fd::OwnedFd;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use crate::error::Result;
use crate::memory::Segment;

/// Ranks share this many bits of the word. The bits above them count the wakes.
const RANK_BITS: usize = 16;
const ONE_WAKE: u32 = 2 << RANK_BITS;

/// What a sleeper wants to be woken for, as bits that are set in the word while it may be asleep.
#[derive(Clone, Copy)]
pub(crate) struct Interest(u32);

impl Interest {
    /// Every post and packet on the node.
    pub const NODE: Self = Self(1);

    /// What is meant for one rank of the job, or now and then for another.
    #[inline]
    pub fn rank(rank: usize) -> Self {
        Self(2 << (rank % RANK_BITS))
    }

    #[inline]
    pub fn and_node(self) -> Self {
        Self(self.0 | Self::NODE.0)
    }
}

/// The word as a sleeper has left it, and what that sleeper wants.
#[derive(Clone, Copy)]
pub(crate) struct Armed(u32, Interest);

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

    /// Tells of a post, or of anything else that any rank may be waiting for.
    #[inline]
    pub fn wake(&self) {
        self.wake_only(Interest::NODE);
    }

    /// Tells of something for one rank of the job.
    #[inline]
    pub fn wake_for(&self, rank: usize) {
        self.wake_only(Interest::rank(rank).and_node());
    }

    #[inline]
    pub fn wake_only(&self, interest: Interest) {
        if self.word().load(Relaxed) & interest.0 != 0 {
            self.wake_sleepers(interest.0);
        }
    }

    #[cold]
    fn wake_sleepers(&self, bits: u32) {
        let cleared = |seen: u32| (seen & bits != 0).then(|| (seen & !bits).wrapping_add(ONE_WAKE));
        if self.word().fetch_update(SeqCst, Relaxed, cleared).is_ok() {
            crate::os::futex_wake(self.word(), bits);
        }
    }

    /// Announces a sleep. Look for work once more, and then pass the result to `sleep`.
    pub fn arm(&self, interest: Interest) -> Armed {
        Armed(self.word().fetch_or(interest.0, SeqCst) | interest.0, interest)
    }

    /// Sleeps unless the word has changed since `arm`.
    pub fn sleep(&self, Armed(seen, Interest(bits)): Armed, limit: Duration) {
        crate::os::futex_sleep(self.word(), seen, bits, limit);
    }
}
