//! Every operation, as a value and as a blocking method.

use bytemuck::Pod;

use super::messages::Messages;
use super::{Comm, NeighbourRanks, Neighbours, Status};
use crate::collective::{Operand, Plan};
use crate::datatype::{Detach, Element, Parts, PartsView, PartsViewMut, View, ViewMut};
use crate::engine::Kind;
use crate::error::{Error, Result};
use crate::op::Op;

/// An operation and the buffers that it borrows, not yet started.
///
/// Each constructor has a blocking twin on [`Comm`], where it is described. To overlap one with
/// computation, pass it to [`Scope::start`](crate::Scope::start) or [`Comm::start`]. A fault in
/// its arguments is reported when it is started.
#[must_use = "a call does nothing until it is started"]
pub struct Call<'a> {
    pub(super) work: Work<'a>,
}

pub(super) enum Work<'a> {
    Collective(Plan<'a>),
    Messages(Messages<Operand<'a>>),
    Refused(Error),
}

impl Detach for Call<'_> {
    type Detached = Call<'static>;
}

impl std::fmt::Debug for Call<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Call").finish_non_exhaustive()
    }
}

#[inline]
fn read<'a>(view: impl Into<View<'a>>) -> Operand<'a> {
    view.into().into()
}

#[inline]
fn write<'a>(view: impl Into<ViewMut<'a>>) -> Operand<'a> {
    view.into().into()
}

#[inline]
fn in_place<'a>(kind: Kind, data: Operand<'a>, op: Option<Op>, root: usize) -> Work<'a> {
    Work::Collective(Plan::new(kind, None, data, op, root))
}

#[inline]
fn across<'a>(kind: Kind, input: Operand<'a>, output: Operand<'a>, op: Option<Op>, root: usize) -> Work<'a> {
    Work::Collective(Plan::new(kind, Some(input), output, op, root))
}

#[inline]
fn exchanging<'a>(messages: Result<Messages<Operand<'a>>>) -> Work<'a> {
    messages.map_or_else(Work::Refused, Work::Messages)
}

macro_rules! calls {
    ($($(#[$doc:meta])* fn $name:ident$(<$generic:ident: $bound:ident>)?($($argument:ident: $type:ty),*) $(-> $status:ident)? $work:block)*) => {
        impl<'a> Call<'a> {$(
            #[doc = concat!("See [`Comm::", stringify!($name), "`].")]
            #[inline]
            pub fn $name$(<$generic: $bound>)?($($argument: $type),*) -> Self {
                Self { work: $work }
            }
        )*}

        #[allow(clippy::extra_unused_lifetimes, clippy::needless_lifetimes, unused_parens)]
        impl Comm {$(
            $(#[$doc])*
            #[inline]
            pub fn $name<'a, $($generic: $bound)?>(&mut self, $($argument: $type),*) -> Result<($($status)?)> {
                let _status = self.run_work(&mut Call::$name($($argument),*).work)?;
                Ok(($($status::from(_status))?))
            }
        )*}
    };
}

calls! {
    /// Returns when every rank has called it.
    fn barrier() {
        // A reduction of nothing needs a message from every rank.
        in_place(Kind::Barrier, Operand::default(), Some(Op::BitOr), 0)
    }

    /// Copies the root's data to every other rank.
    ///
    /// ```
    /// let mut world = zcoll::Comm::world()?;
    /// let mut seed = if world.rank() == 0 { 42u64 } else { 0 };
    /// world.bcast(&mut seed, 0)?;
    /// assert_eq!(seed, 42);
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    fn bcast(data: impl Into<ViewMut<'a>>, root: usize) {
        in_place(Kind::Bcast, write(data), None, root)
    }

    /// The root's side of a [`bcast`](Self::bcast), which needs only a shared borrow. The other ranks call `bcast`.
    ///
    /// ```
    /// let mut world = zcoll::Comm::world()?;
    /// let mut name = [0u8; 5];
    /// if world.rank() == 0 { world.bcast_from(b"input") } else { world.bcast(&mut name, 0) }?;
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    fn bcast_from(data: impl Into<View<'a>>) {
        Work::Collective(Plan::new(Kind::Bcast, None, read(data), None, 0).rooted_here())
    }

    /// Combines every rank's data, element by element, in place. All ranks get the same bits.
    ///
    /// ```
    /// let mut world = zcoll::Comm::world()?;
    /// let mut rgb = [1u8, 2, 3, 4, 5, 6];
    /// let green = zcoll::Datatype::of::<u8>().indexed_block(1, &[1, 4])?;
    /// world.allreduce(green.view_mut(&mut rgb)?, zcoll::Op::Max)?;
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    fn allreduce(data: impl Into<ViewMut<'a>>, op: Op) {
        in_place(Kind::Allreduce, write(data), Some(op), 0)
    }

    /// [`allreduce`](Self::allreduce) from one buffer into another, which may have another layout.
    fn allreduce_into(input: impl Into<View<'a>>, output: impl Into<ViewMut<'a>>, op: Op) {
        across(Kind::Allreduce, read(input), write(output), Some(op), 0)
    }

    /// Combines every rank's data into the root's. The other ranks' is not changed.
    fn reduce(data: impl Into<ViewMut<'a>>, op: Op, root: usize) {
        in_place(Kind::Reduce, write(data), Some(op), root)
    }

    /// [`reduce`](Self::reduce) into another buffer. Only the root's output is used.
    fn reduce_into(input: impl Into<View<'a>>, output: impl Into<ViewMut<'a>>, op: Op, root: usize) {
        across(Kind::Reduce, read(input), write(output), Some(op), root)
    }

    /// Combines every rank's input, and gives each rank an equal share of the result, in order.
    fn reduce_scatter(input: impl Into<View<'a>>, output: impl Into<ViewMut<'a>>, op: Op) {
        across(Kind::ReduceScatter, read(input), write(output), Some(op), 0)
    }

    /// [`reduce_scatter`](Self::reduce_scatter) with shares of any size. They have the same sizes on every rank.
    fn reduce_scatterv(input: PartsView<'a>, output: impl Into<ViewMut<'a>>, op: Op) {
        across(Kind::ReduceScatterv, input.into(), write(output), Some(op), 0)
    }

    /// Replaces each rank's data with the combination of its own and all lower ranks'.
    fn scan(data: impl Into<ViewMut<'a>>, op: Op) {
        in_place(Kind::Scan, write(data), Some(op), 0)
    }

    /// [`scan`](Self::scan) into another buffer.
    fn scan_into(input: impl Into<View<'a>>, output: impl Into<ViewMut<'a>>, op: Op) {
        across(Kind::Scan, read(input), write(output), Some(op), 0)
    }

    /// Replaces each rank's data with the combination of all lower ranks'. Rank 0's is not changed.
    fn exscan(data: impl Into<ViewMut<'a>>, op: Op) {
        in_place(Kind::Exscan, write(data), Some(op), 0)
    }

    /// [`exscan`](Self::exscan) into another buffer.
    ///
    /// ```
    /// let mut world = zcoll::Comm::world()?;
    /// let (count, mut offset) = (10u64, 0u64);
    /// world.exscan_into(&count, &mut offset, zcoll::Op::Sum)?;
    /// assert_eq!(offset, 10 * world.rank() as u64);
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    fn exscan_into(input: impl Into<View<'a>>, output: impl Into<ViewMut<'a>>, op: Op) {
        across(Kind::Exscan, read(input), write(output), Some(op), 0)
    }

    /// Puts every rank's input, in rank order, in the root's output. The other ranks' output is not used.
    fn gather(input: impl Into<View<'a>>, output: impl Into<ViewMut<'a>>, root: usize) {
        across(Kind::Gather, read(input), write(output), None, root)
    }

    /// [`gather`](Self::gather) into a part for each rank. The other ranks may give `None`.
    fn gatherv(input: impl Into<View<'a>>, output: impl Into<Option<PartsViewMut<'a>>>, root: usize) {
        across(Kind::Gatherv, read(input), output.into().map(Operand::from).unwrap_or_default(), None, root)
    }

    /// Gives each rank an equal share of the root's input, in order. The other ranks' input is not used.
    fn scatter(input: impl Into<View<'a>>, output: impl Into<ViewMut<'a>>, root: usize) {
        across(Kind::Scatter, read(input), write(output), None, root)
    }

    /// [`scatter`](Self::scatter) from a part for each rank. The other ranks may give `None`.
    fn scatterv(input: impl Into<Option<PartsView<'a>>>, output: impl Into<ViewMut<'a>>, root: usize) {
        across(Kind::Scatterv, input.into().map(Operand::from).unwrap_or_default(), write(output), None, root)
    }

    /// Puts every rank's input, in rank order, in every rank's output.
    ///
    /// ```
    /// let mut world = zcoll::Comm::world()?;
    /// let mut ranks = vec![0; world.size()];
    /// world.allgather(&world.rank(), &mut ranks)?;
    /// assert!(ranks.into_iter().eq(0..world.size()));
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    fn allgather(input: impl Into<View<'a>>, output: impl Into<ViewMut<'a>>) {
        across(Kind::Allgather, read(input), write(output), None, 0)
    }

    /// [`allgather`](Self::allgather) where each rank's own share is in its place already.
    fn allgather_in_place(data: impl Into<ViewMut<'a>>) {
        in_place(Kind::Allgather, write(data), None, 0)
    }

    /// [`allgather`](Self::allgather) into a part for each rank. They have the same sizes on every rank.
    fn allgatherv(input: impl Into<View<'a>>, output: PartsViewMut<'a>) {
        across(Kind::Allgatherv, read(input), output.into(), None, 0)
    }

    /// [`allgatherv`](Self::allgatherv) where each rank's own part is in its place already.
    fn allgatherv_in_place(data: PartsViewMut<'a>) {
        in_place(Kind::Allgatherv, data.into(), None, 0)
    }

    /// Sends an equal share of the input to each rank, and puts what each sends in the output, in rank order.
    fn alltoall(input: impl Into<View<'a>>, output: impl Into<ViewMut<'a>>) {
        across(Kind::Alltoall, read(input), write(output), None, 0)
    }

    /// [`alltoall`](Self::alltoall) with a part of any size for each rank.
    fn alltoallv(input: PartsView<'a>, output: PartsViewMut<'a>) {
        across(Kind::Alltoallv, input.into(), output.into(), None, 0)
    }

    /// The same as [`alltoallv`](Self::alltoallv), since [`Parts`] may each have their own type.
    fn alltoallw(input: PartsView<'a>, output: PartsViewMut<'a>) {
        Call::alltoallv(input, output).work
    }

    /// Sends a message. It may return before the receive has been posted, or only after.
    ///
    /// Messages from one rank to another are matched in the order in which they were sent.
    fn send(data: impl Into<View<'a>>, to: usize, tag: u32) {
        Work::Messages(Messages::Tagged { send: Some((read(data), to, tag)), receive: None })
    }

    /// Receives a message that fits the room. `None` takes any source, or any tag.
    fn recv(room: impl Into<ViewMut<'a>>, from: impl Into<Option<usize>>, tag: impl Into<Option<u32>>) -> Status {
        Work::Messages(Messages::Tagged { send: None, receive: Some((write(room), from.into(), tag.into())) })
    }

    /// A [`send`](Self::send) and a [`recv`](Self::recv) at once, with one tag, so that a ring of them cannot deadlock.
    ///
    /// ```
    /// let mut world = zcoll::Comm::world()?;
    /// let (rank, size, mut from_left) = (world.rank(), world.size(), 0usize);
    /// let status = world.sendrecv(&rank, (rank + 1) % size, &mut from_left, None, 0)?;
    /// assert_eq!(from_left, status.source);
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    fn sendrecv(data: impl Into<View<'a>>, to: usize, room: impl Into<ViewMut<'a>>, from: impl Into<Option<usize>>, tag: u32) -> Status {
        Work::Messages(Messages::Tagged { send: Some((read(data), to, tag)), receive: Some((write(room), from.into(), Some(tag))) })
    }

    /// Sends some parts of a buffer and receives others, as the pattern says.
    fn exchange<T: Pod>(pattern: &Neighbours, buffer: &'a mut [T]) {
        exchanging(pattern.bind(buffer, Parts::view, Parts::view_mut))
    }

    /// [`exchange`](Self::exchange) that only reads the grid, and receives into another buffer. Started in a
    /// [`scope`](crate::scope), it leaves the grid free to be read meanwhile.
    fn exchange_into<T: Pod>(pattern: &Neighbours, grid: &'a [T], ghosts: &'a mut [T]) {
        exchanging(pattern.bind_apart(|parts| parts.view(grid), |parts| parts.view_mut(ghosts)))
    }

    /// [`exchange`](Self::exchange) of any [`Element`]s, such as structs with padding.
    fn exchange_elements<T: Element>(pattern: &Neighbours, buffer: &'a mut [T]) {
        exchanging(pattern.bind(buffer, Parts::view_elements, Parts::view_elements_mut))
    }

    /// [`exchange_into`](Self::exchange_into) of any [`Element`]s, such as structs with padding.
    fn exchange_elements_into<T: Element>(pattern: &Neighbours, grid: &'a [T], ghosts: &'a mut [T]) {
        exchanging(pattern.bind_apart(|parts| parts.view_elements(grid), |parts| parts.view_elements_mut(ghosts)))
    }

    /// [`exchange_into`](Self::exchange_into) whose layouts may differ from call to call: a part for each neighbour.
    fn neighbour_alltoallw(ranks: &NeighbourRanks, input: PartsView<'a>, output: PartsViewMut<'a>) {
        exchanging(ranks.bind(input, output))
    }
}
