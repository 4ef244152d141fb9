//! What a thread notes while it polls operations.
//!
//! Operations are futures with no waker: whoever waits polls them. That makes each a resumable state machine, which a
//! blocking call keeps on its stack and a request keeps in a box.

use std::cell::Cell;
use std::future::Future;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

/// How long a failed call waits for a peer's help before it goes on without.
pub(crate) const PATIENCE: Duration = Duration::from_secs(1);

thread_local! {
    /// Set when an operation has got further on this thread, which keeps the loop from backing off.
    pub(crate) static ADVANCED: Cell<bool> = const { Cell::new(false) };
    /// Set for the one look that follows an [`Idle::Interrupt`].
    pub(crate) static INTERRUPTED: Cell<bool> = const { Cell::new(false) };
    /// Counts the turns in which anything has happened.
    pub(crate) static MOVES: Cell<u32> = const { Cell::new(0) };
    pub(crate) static AUDIENCE: Cell<Audience> = const { Cell::new(Audience::Caller) };
}

/// Who is waiting for the operations that this thread polls.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Audience {
    /// This thread, which is the program's.
    Caller,
    /// An async task, for which the progress thread polls now and then.
    Awaiter,
    /// The program is computing, so the time does not count as a wait.
    Nobody,
}

/// Lets the wait loop take a turn, within an operation that could have gone on.
pub(crate) fn give_way() -> impl Future<Output = ()> {
    ADVANCED.set(true);
    futures_lite::future::yield_now()
}

/// Polls an operation once.
#[inline]
pub(crate) fn look_at<T>(operation: Pin<&mut impl Future<Output = T>>) -> Option<T> {
    match operation.poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(value) => Some(value),
        Poll::Pending => None,
    }
}
