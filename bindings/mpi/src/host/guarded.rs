//! What the program's threads share. It is locked only if several of them may be in calls at once.

use std::cell::UnsafeCell;

use parking_lot::Mutex;

use super::Host;

pub struct Guarded<T>(Mutex<()>, UnsafeCell<T>);

// SAFETY: `with` lets one thread at a time have the value.
unsafe impl<T: Send> Sync for Guarded<T> {}

impl<T> Guarded<T> {
    pub const fn new(value: T) -> Self {
        Self(Mutex::new(()), UnsafeCell::new(value))
    }

    /// The caller is within a call of the program's, and `work` makes no call of MPI's and does not come back here.
    #[inline]
    pub unsafe fn with<R>(&self, host: &Host, work: impl FnOnce(&mut T) -> R) -> R {
        let _lock = host.is_threaded.then(|| self.0.lock());
        // SAFETY: this thread has the lock, or the program has promised that no other is in a call.
        work(unsafe { &mut *self.1.get() })
    }
}
