//! How other threads wake the progress thread, and tell it to stand aside.
//!
//! A rank is often bound to one core. There, a progress thread that took the core whenever it was woken would
//! cost two switches for each call that is started and waited for at once. So it rests in the kernel's batch
//! class, which waits for the running thread to pause or to use up its turn. Another rank's call takes it out.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, fence};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;

use crate::transport::shm::{Interest, Waker};

#[derive(Clone, Copy)]
pub(crate) enum Activity {
    /// It has been woken, and has yet to run.
    Roused,
    Working,
    /// It will look again soon by itself.
    Napping,
    /// It waits on the node's waker.
    Asleep,
    Parked,
}

pub(crate) struct ProgressWaker {
    rank: usize,
    waker: Arc<Waker>,
    thread: OnceLock<std::thread::Thread>,
    state: AtomicU8,
    /// Whether another rank needs it.
    is_called: AtomicBool,
    /// The program's threads that are waiting in zcoll, and so do its work.
    callers: AtomicUsize,
    /// The thread's id and whether it is in the batch class, unless the program has chosen a class of its own.
    class: Mutex<Option<(nix::unistd::Pid, bool)>>,
    /// Whether any communicator has an offload provider, which wakes nobody.
    pub has_provider: AtomicBool,
    /// Whether the program may wait in another library, with transfers under way that no task stands for.
    pub keeps_watch: AtomicBool,
}

/// While it lives, the thread's id is good.
pub(crate) struct OnDuty<'a>(&'a ProgressWaker);

impl Drop for OnDuty<'_> {
    fn drop(&mut self) {
        *self.0.class.lock() = None;
        self.0.state.store(Activity::Roused as u8, Relaxed);
    }
}

/// For any thread.
impl ProgressWaker {
    pub fn new(rank: usize, waker: Arc<Waker>) -> Self {
        let (thread, state, is_called, callers, class, has_provider, keeps_watch) = Default::default();
        Self { rank, waker, thread, state, is_called, callers, class, has_provider, keeps_watch }
    }

    /// Has it serve other ranks for a while.
    pub fn call(&self) {
        self.is_called.store(true, SeqCst);
        self.set_batch(false);
        self.wake();
    }

    /// Has it take up the started calls. Unless that is urgent, the end of a nap will do.
    #[inline]
    pub fn rouse(&self, is_urgent: bool) {
        fence(SeqCst);
        let (state, least) = (self.state.load(Relaxed), if is_urgent { Activity::Napping } else { Activity::Asleep });
        if state >= least as u8 && self.state.compare_exchange(state, Activity::Roused as u8, SeqCst, Relaxed).is_ok() {
            self.wake();
        }
    }

    fn wake(&self) {
        self.thread.get().into_iter().for_each(std::thread::Thread::unpark);
        self.wake_from_sleep();
    }

    pub fn wake_from_sleep(&self) {
        fence(SeqCst);
        self.waker.wake_only(Interest::rank(self.rank));
    }

    /// Whether it may be holding what a caller needs, and perhaps waiting for that caller's core.
    #[inline]
    pub fn is_working(&self) -> bool {
        self.state.load(Relaxed) == Activity::Working as u8
    }

    pub fn count_caller(&self, arrives: bool) {
        self.callers.fetch_add(if arrives { 1 } else { usize::MAX }, SeqCst);
    }

    fn set_batch(&self, wanted: bool) {
        if let Some((thread, is_batch)) = self.class.lock().as_mut().filter(|class| class.1 != wanted) {
            crate::os::schedule_as_batch(*thread, wanted);
            *is_batch = wanted;
        }
    }
}

/// For the progress thread.
impl ProgressWaker {
    pub fn report(&self) -> OnDuty<'_> {
        self.thread.get_or_init(std::thread::current);
        *self.class.lock() = crate::os::is_scheduled_ordinarily().then(|| (nix::unistd::gettid(), false));
        OnDuty(self)
    }

    pub fn take_call(&self) -> bool {
        self.is_called.load(SeqCst) && self.is_called.swap(false, SeqCst)
    }

    /// Returns whether it has been roused.
    pub fn resume(&self) -> bool {
        !self.is_working() && self.state.swap(Activity::Working as u8, SeqCst) == Activity::Roused as u8
    }

    pub fn has_callers(&self) -> bool {
        self.callers.load(SeqCst) > 0
    }

    pub fn tell_callers(&self) {
        if self.has_callers() {
            self.waker.wake();
        }
    }

    /// `pause` has to look for calls once more before it waits.
    pub fn rest<T>(&self, state: Activity, is_batch: bool, pause: impl FnOnce() -> T) {
        self.set_batch(is_batch);
        self.state.store(state as u8, SeqCst);
        if !self.is_called.load(SeqCst) {
            pause();
        }
    }

    /// Sleeps on the node's waker for as long as `last_look` says, if it does.
    pub fn sleep(&self, needs_posts: bool, last_look: impl FnOnce() -> Option<Duration>) {
        let own = Interest::rank(self.rank);
        let armed = self.waker.arm(if needs_posts { own.and_node() } else { own });
        self.rest(Activity::Asleep, false, || last_look().map(|limit| self.waker.sleep(armed, limit)));
    }
}
