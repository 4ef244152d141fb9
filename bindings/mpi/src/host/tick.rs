//! What is too dear to do in every call, and is done once in each tick of the coarse clock that has one.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use zcoll::Mailbox;

use super::gpu;

static SEEN: AtomicU64 = AtomicU64::new(0);

#[inline(always)]
pub fn catch_up() {
    let tick = zcoll::libraries::tick();
    if SEEN.load(Acquire) != tick {
        gpu::is_in_use();
        Mailbox::note_time();
        SEEN.store(tick, Release);
    }
}
