//! One-sided operations: put, get and accumulate, with derived types on both sides.

mod access;
mod lock;
mod memory;
mod open;
mod origin;
mod packet;
mod server;
mod target;
mod types;

use std::collections::HashMap;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

use bytemuck::Pod;

use self::access::{GET, PUT, SWAP, Terms};
pub use self::lock::Lock;
use self::origin::{Operation, Origin};
pub use self::target::Target;
use crate::comm::{Comm, Scope, Started};
use crate::datatype::signature::compatible;
use crate::datatype::{Datatype, Detach, Element, Message, Region, View, ViewMut, backing};
use crate::engine::Kind;
use crate::error::{Error, Result, refuse};
use crate::memory::Buffer;
use crate::op::Op;

/// A [`Buffer`] on each rank that every rank can read and write, with no call by its owner.
///
/// An access returns when its own buffers are done with, so a get has its data then. A put or an
/// accumulate is visible to other ranks after a [`flush`](Self::flush), [`unlock`](Self::unlock) or
/// [`fence`](Self::fence). One rank's accesses to one target take effect in order.
///
/// An access that is refused changes nothing, and leaves the window usable. Dropping a window
/// waits for no other rank: its memory goes on being served until all have dropped theirs.
///
/// ```
/// use zcoll::{Buffer, Comm, Datatype, Op, Target};
///
/// let mut world = Comm::world()?;
/// let mut matrix = world.window(Buffer::<f64>::zeroed(9)?)?;
/// let diagonal = Datatype::of::<f64>().vector(3, 1, 4)?;
/// matrix.accumulate(&[1.0; 3], Target::new(0, 0).with(&diagonal), Op::Sum)?;
/// let trace: f64 = matrix.local(|own| own.iter().step_by(4).sum())?;
/// assert!(world.rank() > 0 || trace == 3.0 * world.size() as f64);
/// # Ok::<(), zcoll::Error>(())
/// ```
pub struct Window<T: Pod + Element> {
    comm: Comm,
    origin: Arc<Origin>,
    element: Datatype,
    locks: HashMap<usize, Lock>,
    elements: PhantomData<Buffer<T>>,
}

impl Comm {
    /// Collectively makes a window. Each rank's buffer may have any length, 0 too.
    pub fn window<T: Pod + Element>(&mut self, buffer: Buffer<T>) -> Result<Window<T>> {
        // What a forked child has inherited is its private memory, which others cannot reach.
        let buffer = if buffer.is_inherited() { Buffer::from_slice(&buffer)? } else { buffer };
        let mut comm = self.dup_plainly()?;
        let origin = Arc::new(open::open(&mut comm, buffer)?);
        let mut window =
            Window { comm, origin, element: Datatype::of::<T>(), locks: HashMap::new(), elements: PhantomData };
        window.fence().map(|()| window)
    }
}

impl<T: Pod + Element> Window<T> {
    /// The number of elements in a rank's window, or `None` if there is no such rank.
    pub fn len_of(&self, rank: usize) -> Option<usize> {
        self.origin.targets.get(rank).map(|target| target.0 / size_of::<T>().max(1))
    }

    /// Copies data into a window.
    pub fn put<'a>(&mut self, data: impl Into<View<'a>>, target: Target) -> Result<()> {
        self.access(PUT, &target, Some(data.into().message), None)
    }

    /// Copies data out of a window. [`Scope::get`] does so without waiting.
    pub fn get<'a>(&mut self, room: impl Into<ViewMut<'a>>, target: Target) -> Result<()> {
        self.access(GET, &target, None, Some(room.into().message))
    }

    /// Combines data into a window with a built-in op, or with [`Op::Replace`].
    ///
    /// Each element changes atomically with respect to every other accumulate, fetch and swap.
    pub fn accumulate<'a>(&mut self, data: impl Into<View<'a>>, target: Target, op: Op) -> Result<()> {
        self.access(op.code(), &target, Some(data.into().message), None)
    }

    /// An [`accumulate`](Self::accumulate) that also gives each element as it was just before.
    /// With [`Op::NoOp`] it reads atomically, and `data` is not looked at.
    pub fn get_accumulate<'a>(
        &mut self,
        data: impl Into<View<'a>>,
        old: impl Into<ViewMut<'a>>,
        target: Target,
        op: Op,
    ) -> Result<()> {
        let data = (!matches!(op, Op::NoOp)).then(|| data.into().message);
        self.access(op.code(), &target, data, Some(old.into().message))
    }

    /// [`get_accumulate`](Self::get_accumulate) on one element.
    ///
    /// ```
    /// use zcoll::{Buffer, Comm, Op, Target};
    ///
    /// let mut counter = Comm::world()?.window(Buffer::<u64>::zeroed(1)?)?;
    /// let first = counter.fetch_and_op(1, Target::new(0, 0), Op::Sum)?;
    /// assert!(counter.fetch_and_op(1, Target::new(0, 0), Op::Sum)? > first);
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    pub fn fetch_and_op(&mut self, value: T, target: Target, op: Op) -> Result<T> {
        let mut old = T::zeroed();
        self.get_accumulate(&value, &mut old, target, op).map(|()| old)
    }

    /// Stores `new` if the element has the same bits as `expected`, and returns what it held.
    pub fn compare_and_swap(&mut self, expected: T, new: T, target: Target) -> Result<T> {
        let (both, mut old) = ([expected, new], T::zeroed());
        self.swap((&both).into(), (&mut old).into(), &target).map(|()| old)
    }

    fn swap(&mut self, both: View, old: ViewMut, target: &Target) -> Result<()> {
        let terms = self.terms(SWAP, target, &old.message, true)?;
        self.origin.tally.window_ops.add(1);
        self.run(&self.operation(terms, target, both.message.region, old.message.region)?)
    }

    /// Waits until this rank's accesses to a rank have taken effect there.
    pub fn flush(&mut self, rank: usize) -> Result<()> {
        self.check_rank(rank)?;
        self.origin.group.engine.block_on(self.origin.flush(rank))
    }

    /// [`flush`](Self::flush) for every rank.
    pub fn flush_all(&mut self) -> Result<()> {
        (0..self.comm.size()).try_for_each(|rank| self.flush(rank))
    }

    /// Collective. Every access that any rank made before it has taken effect when it returns.
    pub fn fence(&mut self) -> Result<()> {
        self.meet(Kind::Fence)
    }

    /// Collective. Lends each rank its own elements between two fences, while no rank can reach them.
    ///
    /// To read or write them at any other time, name this rank as the target.
    pub fn local<R>(&mut self, work: impl FnOnce(&mut [T]) -> R) -> Result<R> {
        /// The others must not take a later call of a rank that has caught a panic for the end of this one.
        struct Unwinding<'a>(&'a Origin);
        impl Drop for Unwinding<'_> {
            fn drop(&mut self) {
                self.0.group.fail_if_panicking();
            }
        }
        self.meet(Kind::Local)?;
        let guard = Unwinding(&self.origin);
        // SAFETY: every rank is in this call with nothing in flight. One can leave it before this
        // rank does only with an error, after which it makes no access.
        let value = unsafe { self.origin.shared.own.lend(work) };
        drop(guard);
        self.meet(Kind::Local).map(|()| value)
    }

    /// Collective. Ends the window after a fence, and gives back the buffer.
    pub fn into_buffer(mut self) -> Result<Buffer<T>> {
        self.meet(Kind::Close)?;
        let group = &self.origin.group;
        group.engine.services.detach(group.window_context());
        let buffer = self.origin.shared.own.withdraw().and_then(|buffer| buffer.downcast().ok());
        buffer.map(|buffer| *buffer).ok_or_else(|| Error::Failed("the window's memory is still in use".into()))
    }

    fn meet(&mut self, kind: Kind) -> Result<()> {
        self.flush_all()?;
        self.comm.barrier_as(kind)
    }

    fn check_rank(&self, rank: usize) -> Result<()> {
        if rank >= self.comm.size() {
            refuse!(Argument, "there is no rank {rank}; the ranks are 0 to {}", self.comm.size() - 1);
        }
        Ok(())
    }

    #[inline]
    fn terms(&self, action: u8, target: &Target, stream: &Message, fetches: bool) -> Result<Terms> {
        self.check_rank(target.rank)?;
        Ok(Terms {
            action,
            fetches: fetches.into(),
            origin: target.index.saturating_mul(size_of::<T>()),
            count: target.layout.map_or(stream.len() / self.element.size().max(1), |layout| layout.1),
            len: stream.len(),
            fingerprint: stream.signature.fingerprint(),
            ..Terms::default()
        })
    }

    #[inline]
    fn operation<'a>(
        &'a self,
        terms: Terms,
        target: &Target<'a>,
        mut input: Region<'a>,
        mut old: Region<'a>,
    ) -> Result<Operation<'a>> {
        input.keep_on_host("a window").and_then(|()| old.keep_on_host("a window"))?;
        let datatype = target.layout.map_or(&self.element, |layout| layout.0);
        Ok(Operation {
            rank: target.rank,
            terms,
            access: self.origin.check(target.rank, &terms, datatype)?,
            datatype,
            input,
            old,
        })
    }

    #[inline]
    fn run(&self, operation: &Operation) -> Result<()> {
        crate::op::refuse_within_closure()?;
        self.origin.group.engine.block_on(self.origin.run(operation))
    }

    fn access<'a>(
        &mut self,
        action: u8,
        target: &Target,
        input: Option<Message<'a>>,
        old: Option<Message<'a>>,
    ) -> Result<()> {
        let stream = input.as_ref().or(old.as_ref()).expect("an access has a buffer");
        let terms = self.terms(action, target, stream, old.is_some())?;
        if old
            .as_ref()
            .is_some_and(|old| old.len() != terms.len || !compatible(old.signature.fingerprint(), terms.fingerprint))
        {
            refuse!(Argument, "the data and the room for the old contents must have the same primitives");
        }
        if Op::from_code(action).is_some_and(|op| !matches!(op, Op::Replace | Op::NoOp)) {
            input.iter().chain(&old).try_for_each(Message::check_backing)?;
            let numbers = target.layout.and_then(|layout| layout.0.uniform()).zip(backing::reals_of::<T>());
            numbers.map_or(Ok(()), |((number, _), reals)| backing::check_numbers(number, reals))?;
        }
        let [input, old] = [input, old].map(|side| side.unwrap_or_default().region);
        let operation = self.operation(terms, target, input, old)?;
        self.origin.tally.window_ops.add(1);
        self.run(&operation)
    }
}

impl Window<u8> {
    /// [`compare_and_swap`](Self::compare_and_swap) on up to 64 bytes at once, for values whose type is known only at run time.
    pub fn compare_and_swap_bytes(&mut self, expected: &[u8], new: &[u8], target: Target) -> Result<Vec<u8>> {
        if expected.len() != new.len() {
            refuse!(
                Argument,
                "the expected value has {} bytes and the new one {}; give the same",
                expected.len(),
                new.len()
            );
        }
        let mut old = vec![0; new.len()];
        self.swap((&[expected, new].concat()).into(), (&mut old).into(), &target).map(|()| old)
    }
}

impl<'env> Scope<'env> {
    /// Starts a [`Window::get`]. The room has the data when the call's wait returns, or the scope ends.
    ///
    /// ```
    /// use zcoll::{Buffer, Comm, Target};
    ///
    /// let mut world = Comm::world()?;
    /// let mut window = world.window(Buffer::from_slice(&[world.rank()])?)?;
    /// let mut ranks = vec![0; world.size()];
    /// zcoll::scope(|scope| {
    ///     ranks.iter_mut().enumerate().try_for_each(|(rank, room)| scope.get(&mut window, room, Target::new(rank, 0)).map(drop))
    /// })?;
    /// assert!(ranks.into_iter().eq(0..world.size()));
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    pub fn get<T: Pod + Element>(
        &self,
        window: &mut Window<T>,
        room: impl Into<ViewMut<'env>>,
        target: Target,
    ) -> Result<Started<'_>> {
        window.origin.group.check()?;
        let room = room.into().message;
        let terms = window.terms(GET, &target, &room, true)?;
        let mut operation = window.operation(terms, &target, Region::default(), room.region)?;
        window.origin.tally.window_ops.add(1);
        // Only a far target keeps later accesses behind this one.
        if window.origin.mapped(target.rank).is_some() {
            window.run(&operation)?;
            operation.terms.len = 0;
        }
        let Operation { rank, terms, access, datatype, input, old } = operation;
        // SAFETY: the room is borrowed for longer than the scope, which ends the work.
        let (input, old) = unsafe { (input.detach(), old.detach()) };
        let (origin, datatype) = (window.origin.clone(), datatype.clone());
        Ok(self.spawn(&window.comm, async move {
            origin.run(&Operation { rank, terms, access, datatype: &datatype, input, old }).await
        }))
    }
}

impl<T: Pod + Element> Drop for Window<T> {
    fn drop(&mut self) {
        let group = self.origin.group.clone();
        if group.engine.is_inherited() {
            return std::mem::forget(self.origin.clone());
        }
        group.fail_if_panicking();
        if !self.locks.is_empty() {
            group
                .fail(Error::RankLost { rank: group.engine.rank, how: "dropped a window while it held a lock".into() });
        }
        // A failure has been told to the ranks that it concerns. The idle hook may panic meanwhile.
        let flushed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(self.flush_all())));
        self.origin.shared.dropped.store(true, Release);
        flushed.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        group.engine.progress(false);
    }
}

impl<T: Pod + Element> std::fmt::Debug for Window<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Window").field("comm", &self.comm).field("len", &self.len_of(self.comm.rank())).finish()
    }
}

#[cfg(test)]
impl<T: Pod + Element> Window<T> {
    /// Takes the memory away from the other ranks, and tells them why only after `between`.
    pub(crate) fn fail_late(&self, between: impl FnOnce(), why: Error) {
        self.origin.shared.own.withdraw();
        between();
        self.origin.group.fail(why);
    }

    /// Makes this origin wrong about the length of a rank's window.
    pub(crate) fn misjudge(&mut self, rank: usize, bytes: usize) {
        Arc::get_mut(&mut self.origin).unwrap().targets[rank].0 = bytes;
    }

    /// This rank's elements, also after a failure. No access may be under way.
    pub(crate) fn peek(&mut self) -> Vec<T> {
        // SAFETY: the test's promise.
        unsafe { self.origin.shared.own.lend(|own| own.to_vec()) }
    }
}

#[cfg(test)]
impl<T: Pod + Element> Window<T> {
    /// Does some work as if `rank` had been stopped within an access to this rank's window.
    pub(crate) fn while_held_by(&self, rank: usize, work: impl FnOnce()) {
        let _held = self.origin.shared.own.mapped.latch().take(rank).ok().expect("nobody else holds it");
        work();
    }
}
