//! Non-blocking and persistent calls that own their buffers.

use std::ops::{Deref, DerefMut};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytemuck::Pod;

use super::operation::Operation;
use super::waiting::sealed::{Sealed, Sight};
use super::{Call, Comm, Status, Waitable};
use crate::datatype::{Detach, Element};
use crate::engine::Task;
use crate::error::{Error, Result, refuse};
use crate::memory::Buffer;
use crate::offload::Lease;
use crate::op::is_within_closure;

mod sealed {
    pub trait Sealed {
        /// The addresses, if they may be given to a provider that cannot cancel.
        fn leasable(&self) -> Option<std::ops::Range<usize>> {
            None
        }

        /// Leaks the memory, and goes on with a copy of it.
        fn forfeit(&mut self) {}
    }
}

/// Memory that stays where it is when its owner moves: a `Vec` or a [`Buffer`].
pub trait Storage: DerefMut<Target = [Self::Item]> + sealed::Sealed + 'static {
    /// The type of the elements.
    type Item;
}

impl<T> sealed::Sealed for Vec<T> {}
impl<T: 'static> Storage for Vec<T> {
    type Item = T;
}

impl<T: Pod> sealed::Sealed for Buffer<T> {
    fn leasable(&self) -> Option<std::ops::Range<usize>> {
        Some(self.as_ptr_range().start.addr()..self.as_ptr_range().end.addr())
    }

    fn forfeit(&mut self) {
        tracing::warn!("leaking a buffer of {} bytes that a provider may still write", size_of_val(&**self));
        // Handing back the old memory would be unsound, so this is treated as any failure to allocate is.
        let copy = Self::from_slice(self)
            .unwrap_or_else(|_| std::alloc::handle_alloc_error(std::alloc::Layout::for_value(&**self)));
        std::mem::forget(std::mem::replace(self, copy));
    }
}

/// A request's buffers. They are reached only when the call is not running.
struct Owned<B: Storage, const N: usize> {
    buffers: Option<[B; N]>,
    /// Only `Buffer`s have one.
    lease: Option<Arc<Lease>>,
}

impl<B: Storage, const N: usize> Owned<B, N> {
    fn reclaim(&mut self) -> &mut Option<[B; N]> {
        if self.lease.as_ref().is_some_and(|lease| lease.take_forfeit()) {
            self.buffers.iter_mut().flatten().for_each(B::forfeit);
        }
        &mut self.buffers
    }
}

impl<B: Storage, const N: usize> Drop for Owned<B, N> {
    fn drop(&mut self) {
        self.reclaim();
    }
}

impl<T: Pod> Storage for Buffer<T> {
    type Item = T;
}

/// A call that owns its buffers, and goes on in the background once it has been started.
///
/// It can be started any number of times. It is checked and its memory registered once, and
/// starting a prepared one allocates nothing. Dropping it waits for it, except that a receive which has
/// not been matched is taken back, and that within an op's closure it goes on in the background, with its buffers.
/// If it is forgotten, its buffers leak and nothing else goes wrong.
///
/// `(&mut request).await` is [`wait`](Self::wait) in any async runtime.
///
/// ```
/// use zcoll::{Call, Comm, Op};
///
/// let mut world = Comm::world()?;
/// let mut sum = world.prepare([vec![0.0f32; 1000]], |[gradient]| Ok(Call::allreduce(gradient, Op::Sum)));
/// for step in 0..3 {
///     let [gradient] = sum.buffers()?;
///     gradient.fill(step as f32);
///     sum.start(&mut world)?;
///     // Compute here.
///     sum.wait()?;
/// }
/// let [gradient] = sum.into_buffers();
/// assert_eq!(gradient[0], 2.0 * world.size() as f32);
/// # Ok::<(), zcoll::Error>(())
/// ```
#[must_use = "dropping a request waits for it"]
pub struct Request<B: Storage, const N: usize>(OfPod<B, N>);

/// What a [`Request`] dereferences to, so that `buffers` takes [`Pod`] items as well as [`Element`]s.
pub struct OfPod<B: Storage, const N: usize> {
    /// First, so that it has finished before the buffers are dropped.
    operation: Result<Operation>,
    buffers: Owned<B, N>,
    /// Whether a refusal has been given to the caller.
    is_reported: bool,
}

impl<B: Storage, const N: usize> OfPod<B, N> {
    fn take_operation(&mut self) -> Result<Operation> {
        std::mem::replace(&mut self.operation, Err(Error::Failed(String::new())))
    }

    #[cold]
    fn park(&mut self) {
        if let Ok(operation) = self.take_operation() {
            let buffers = Owned { buffers: self.buffers.buffers.take(), lease: self.buffers.lease.take() };
            super::parked::park(operation, buffers);
        }
    }
}

impl<B: Storage, const N: usize> Drop for OfPod<B, N> {
    #[inline]
    fn drop(&mut self) {
        if self.operation.as_ref().is_ok_and(Operation::is_running) && is_within_closure() && !std::thread::panicking()
        {
            self.park();
        }
    }
}

impl<B: Storage, const N: usize> Deref for Request<B, N> {
    type Target = OfPod<B, N>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<B: Storage, const N: usize> DerefMut for Request<B, N> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl<B: Storage<Item: Element>, const N: usize> Request<B, N> {
    /// The buffers, between one run and the next.
    ///
    /// The call keeps pointing into them, so their items have to be plain data, in which no store can move or
    /// free anything: [`Element`]s or [`Pod`] types. Any others come back from [`into_buffers`](Self::into_buffers).
    ///
    /// ```compile_fail,E0277
    /// # use {std::mem::ManuallyDrop, zcoll::Call};
    /// let boxes = vec![Some(ManuallyDrop::new(Box::new([0u8; 9])))];
    /// let mut request = zcoll::Comm::world()?.prepare([boxes], |[boxes]| Ok(Call::bcast(&mut ***boxes[0].as_mut().unwrap(), 0)));
    /// let [boxes] = request.buffers()?;
    /// boxes[0].take().map(ManuallyDrop::into_inner);
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    pub fn buffers(&mut self) -> Result<[&mut [B::Item]; N]> {
        self.0.lend()
    }
}

impl<B: Storage, const N: usize> OfPod<B, N> {
    /// See [`Request::buffers`].
    pub fn buffers(&mut self) -> Result<[&mut [B::Item]; N]>
    where
        B::Item: Pod,
    {
        self.lend()
    }

    /// Only for items that are plain data.
    fn lend(&mut self) -> Result<[&mut [B::Item]; N]> {
        if self.operation.as_ref().is_ok_and(|operation| operation.is_running()) {
            refuse!(Argument, "the request is running; wait for it before using its buffers");
        }
        let buffers = self.buffers.reclaim().as_mut().expect("only `into_buffers` takes them");
        Ok(buffers.each_mut().map(|buffer| &mut **buffer))
    }
}

impl Comm {
    /// Makes a request without starting it. `describe` gets the buffers as slices, once.
    ///
    /// If the call is refused, the request holds the error and still gives the buffers back.
    pub fn prepare<B: Storage, const N: usize>(
        &self,
        buffers: [B; N],
        describe: impl for<'a> FnOnce([&'a mut [B::Item]; N]) -> Result<Call<'a>>,
    ) -> Request<B, N> {
        let mut request = self.describe(buffers, describe);
        if let Ok(operation) = &mut request.operation {
            operation.prepare(self);
        }
        request
    }

    #[inline(always)]
    fn describe<B: Storage, const N: usize>(
        &self,
        mut buffers: [B; N],
        describe: impl for<'a> FnOnce([&'a mut [B::Item]; N]) -> Result<Call<'a>>,
    ) -> Request<B, N> {
        let addresses = buffers.iter().map(B::leasable).collect::<Option<_>>().filter(|_| N > 0);
        let lease = addresses.map(|all| Arc::new(Lease::new(all)));
        let operation = match describe(buffers.each_mut().map(|buffer| &mut **buffer)) {
            // SAFETY: the request owns the buffers, which stay where they are. It drops the operation before them, and
            // lends them out only while that is not running.
            Ok(call) => Operation::new(self, unsafe { call.detach() }, lease.clone()),
            Err(error) => Err(error),
        };
        Request(OfPod { operation, buffers: Owned { buffers: Some(buffers), lease }, is_reported: false })
    }

    /// Makes a request as [`prepare`](Self::prepare) does, and starts it. Any error comes when it is waited for.
    #[inline(always)]
    pub fn start<B: Storage, const N: usize>(
        &mut self,
        buffers: [B; N],
        describe: impl for<'a> FnOnce([&'a mut [B::Item]; N]) -> Result<Call<'a>>,
    ) -> Request<B, N> {
        let mut request = self.describe(buffers, describe);
        if let Ok(Err(error)) = request.operation.as_mut().map(|operation| operation.start(self)) {
            request.operation = Err(error);
        }
        request
    }
}

impl<B: Storage, const N: usize> Request<B, N> {
    fn operation(&mut self) -> Result<&mut Operation> {
        self.is_reported = true;
        self.operation.as_mut().map_err(|error| error.clone())
    }

    /// Starts the call, on the communicator that prepared it. Collectives run in the order in which they are started.
    pub fn start(&mut self, comm: &mut Comm) -> Result<()> {
        self.operation()?.start(comm)
    }

    /// Waits for the call. It returns at once if the call is not running.
    pub fn wait(&mut self) -> Result<Status> {
        self.operation()?.wait(None).map(Option::unwrap_or_default)
    }

    /// Waits for at most `limit`. With `None` the call is still running, and can be waited for again.
    pub fn wait_timeout(&mut self, limit: Duration) -> Result<Option<Status>> {
        self.operation()?.wait(Some(limit))
    }

    /// Makes what progress it can without waiting. With `None` the call is still running.
    pub fn test(&mut self) -> Result<Option<Status>> {
        self.wait_timeout(Duration::ZERO)
    }

    /// Whether [`wait`](Self::wait) would return at once. Unlike `test`, it does none of the call's work.
    pub fn is_finished(&self) -> bool {
        self.operation.as_ref().ok().and_then(Operation::running_task).is_none_or(Task::is_over)
    }

    /// Waits as dropping the request does, even within an op's closure, and gives back the buffers. Call [`wait`](Self::wait)
    /// first, to learn whether they hold a result.
    pub fn into_buffers(mut self) -> [B; N] {
        drop(self.0.take_operation());
        self.0.buffers.reclaim().take().expect("only this takes them")
    }
}

impl<B: Storage, const N: usize> Unpin for Request<B, N> {}

impl<B: Storage, const N: usize> Future for Request<B, N> {
    type Output = Result<Status>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<Status>> {
        let operation = self.operation()?;
        operation.check_process()?;
        let is_over = operation.running_task().is_none_or(|task| task.is_over_or_wakes(context.waker()));
        if is_over { Poll::Ready(self.wait()) } else { Poll::Pending }
    }
}

impl<B: Storage, const N: usize> Waitable for Request<B, N> {}
impl<B: Storage, const N: usize> Sealed for Request<B, N> {
    fn look(&mut self) -> Sight {
        self.operation.as_ref().map_or(Sight((!self.is_reported).then_some(Ok(()))), Operation::look)
    }

    fn finish(&mut self) -> Result<Status> {
        self.wait()
    }
}

impl<B: Storage, const N: usize> std::fmt::Debug for Request<B, N> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Request")
            .field("running", &self.operation.as_ref().map(|operation| operation.is_running()))
            .finish()
    }
}
