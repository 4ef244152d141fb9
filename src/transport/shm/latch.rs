//! A lock in shared memory for short stretches of work. It names its holder, and never waits.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::memory::{Segment, Word};

const FREE: u64 = 0;
const CLOSED: u64 = u64::MAX;

#[derive(Clone, Copy)]
pub(crate) struct Latch<'a>(&'a Word);

/// Why a latch was not taken.
pub(crate) enum Refusal {
    HeldBy(usize),
    Closed,
}

/// Frees the latch when it is dropped.
pub(crate) struct Held<'a>(&'a Word);

impl<'a> Latch<'a> {
    #[inline]
    pub fn at(segment: &'a Segment, offset: usize) -> Self {
        Self(&segment.words::<1>(offset)[0])
    }

    #[inline]
    pub fn take(self, rank: usize) -> Result<Held<'a>, Refusal> {
        self.claim(rank as u64 + 1).map(|()| Held(self.0))
    }

    /// Takes it for good.
    pub fn close(self) -> Result<(), Refusal> {
        self.claim(CLOSED)
    }

    #[inline]
    fn claim(self, mark: u64) -> Result<(), Refusal> {
        match self.0.compare_exchange(FREE, mark, Acquire, Relaxed) {
            Ok(_) => Ok(()),
            Err(CLOSED) => Err(Refusal::Closed),
            Err(holder) => Err(Refusal::HeldBy(holder as usize - 1)),
        }
    }
}

impl Drop for Held<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.store(FREE, Release);
    }
}
