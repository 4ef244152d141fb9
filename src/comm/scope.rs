//! Non-blocking calls that borrow their buffers.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::time::Duration;

use super::operation::Operation;
use super::waiting::sealed::{Sealed, Sight};
use super::{Call, Comm, Status, Waitable};
use crate::datatype::Detach;
use crate::error::{Error, Result};

/// Runs `work`, in which calls on borrowed buffers may be started, and then waits for them all.
///
/// The scope owns the calls, so they end with it even if their handles are forgotten. If `work`
/// returns an error, receives that have not been matched are taken back. If it panics, the calls
/// are stopped where they stand, which fails their communicators.
///
/// ```
/// use zcoll::{Call, Comm, Op};
///
/// let mut world = Comm::world()?;
/// let (mut norm, mut interior) = (2.0f64, vec![1.0; 100]);
/// zcoll::scope(|scope| {
///     scope.start(&mut world, Call::allreduce(&mut norm, Op::Max))?;
///     interior.iter_mut().for_each(|cell| *cell *= 0.5);
///     zcoll::Result::Ok(())
/// })?;
/// assert_eq!(norm, 2.0);
/// # Ok::<(), zcoll::Error>(())
/// ```
///
/// A buffer has to outlive the scope:
///
/// ```compile_fail
/// # let mut world = zcoll::Comm::world()?;
/// zcoll::scope(|scope| {
///     let mut inner = [0.0f64];
///     scope.start(&mut world, zcoll::Call::bcast(&mut inner, 0)).map(drop)
/// })?;
/// # Ok::<(), zcoll::Error>(())
/// ```
pub fn scope<'env, T, E: From<Error>>(work: impl FnOnce(&Scope<'env>) -> Result<T, E>) -> Result<T, E> {
    let scope = Scope { operations: RefCell::default(), borrow: PhantomData };
    let value = work(&scope)?;
    for operation in scope.operations.borrow_mut().iter_mut() {
        operation.wait(None)?;
    }
    Ok(value)
}

/// Where calls on borrowed buffers are started. See [`scope`].
pub struct Scope<'env> {
    operations: RefCell<Vec<Operation>>,
    /// Invariant, so that the lifetime cannot shrink to fit a buffer inside the scope.
    borrow: PhantomData<&'env mut &'env ()>,
}

/// A call that was started in a scope.
pub struct Started<'scope> {
    operations: &'scope RefCell<Vec<Operation>>,
    index: usize,
}

impl<'env> Scope<'env> {
    /// Starts a call, which goes on in the background.
    pub fn start(&self, comm: &mut Comm, call: Call<'env>) -> Result<Started<'_>> {
        // SAFETY: the scope owns the operation, and drops it before `'env` ends.
        let mut operation = Operation::new(comm, unsafe { call.detach() }, None)?;
        operation.start(comm)?;
        Ok(self.keep(operation))
    }

    /// Starts work whose buffers outlive the scope.
    pub(crate) fn spawn(&self, comm: &Comm, work: impl Future<Output = Result<()>> + Send + 'static) -> Started<'_> {
        self.keep(Operation::spawn(comm, work))
    }

    fn keep(&self, operation: Operation) -> Started<'_> {
        let mut operations = self.operations.borrow_mut();
        operations.push(operation);
        Started { operations: &self.operations, index: operations.len() - 1 }
    }
}

impl Started<'_> {
    /// Waits for the call.
    pub fn wait(mut self) -> Result<Status> {
        self.finish()
    }

    /// Waits for at most `limit`. With `None` the call is still running, and can be waited for again.
    pub fn wait_timeout(&mut self, limit: Duration) -> Result<Option<Status>> {
        self.operations.borrow_mut()[self.index].wait(Some(limit))
    }

    /// Makes what progress it can without waiting. With `None` the call is still running.
    pub fn test(&mut self) -> Result<Option<Status>> {
        self.wait_timeout(Duration::ZERO)
    }
}

impl Waitable for Started<'_> {}
impl Sealed for Started<'_> {
    fn look(&mut self) -> Sight {
        self.operations.borrow()[self.index].look()
    }

    fn finish(&mut self) -> Result<Status> {
        self.operations.borrow_mut()[self.index].wait(None).map(Option::unwrap_or_default)
    }
}

impl std::fmt::Debug for Scope<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Scope").finish_non_exhaustive()
    }
}

impl std::fmt::Debug for Started<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Started").finish_non_exhaustive()
    }
}
