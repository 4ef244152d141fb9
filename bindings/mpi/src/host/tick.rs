//! What is too dear to do in every call, and is done once in each tick of the coarse clock that has one.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use zcoll::Mailbox;

use super::gpu;

static SEEN: AtomicU64 = AtomicU64::new(0);

/// A tick is at most 10 ms, which is less than a GPU's runtime takes to start and hand out memory.
#[inline(always)]
pub fn catch_up() {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes the time that it is given.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut now) };
    let tick = (now.tv_sec as u64) << 32 | now.tv_nsec as u64;
    if SEEN.load(Acquire) != tick {
        gpu::is_in_use();
        Mailbox::note_time();
        SEEN.store(tick, Release);
    }
}
