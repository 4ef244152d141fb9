//! What keeps a forked child from harming its parent's job.
//!
//! A child has copies of all our values, but none of our threads or shared mappings. So it leaks
//! what it has inherited, and closes the sockets by whose end the other ranks learn of a death.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

static FORKS: AtomicU64 = AtomicU64::new(0);
/// A bit for each descriptor to close in a child, where no lock may be taken.
static MARKED: [AtomicU64; 1024] = [const { AtomicU64::new(0) }; 1024];

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    for (index, word) in MARKED.iter().enumerate().filter(|(_, word)| word.load(Relaxed) != 0) {
        let bits = word.swap(0, Relaxed);
        for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
            // SAFETY: the descriptor belongs to the control thread, which the child does not have.
            unsafe { libc::close((64 * index + bit) as RawFd) };
        }
    }
}

fn watch() {
    static WATCHING: Once = Once::new();
    // SAFETY: the handler makes only calls that are allowed after a fork.
    WATCHING.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
}

/// The process in which a value was made. Unlike a process id, it takes no system call to check.
#[derive(Clone, Copy)]
pub(crate) struct Process(u64);

impl Process {
    pub fn current() -> Self {
        watch();
        Self(FORKS.load(Relaxed))
    }

    /// Whether the code that asks is running in a child of it.
    #[inline]
    pub fn has_forked(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }
}

/// While this lives, a child closes the descriptor. It has to be dropped before the descriptor is.
pub(crate) struct CloseInChild(usize);

impl CloseInChild {
    pub fn new(descriptor: &impl AsRawFd) -> Self {
        watch();
        let number = descriptor.as_raw_fd() as usize;
        MARKED.get(number / 64).map(|word| word.fetch_or(1 << (number % 64), Relaxed));
        Self(number)
    }
}

impl Drop for CloseInChild {
    fn drop(&mut self) {
        MARKED.get(self.0 / 64).map(|word| word.fetch_and(!(1 << (self.0 % 64)), Relaxed));
    }
}
