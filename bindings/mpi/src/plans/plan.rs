//! From MPI's arguments to zcoll's: which buffers count on this rank, and what `MPI_IN_PLACE` stands for.

use std::ffi::c_int;

use zcoll::{Comm, Error, NeighbourRanks, Op, Primitive, Result};

use crate::calls::call::Kind::{self, *};
use crate::calls::call::{Call, Form};
use crate::calls::reason::Reason;
use crate::data::copies::Copies;
use crate::data::operand::{Described, Operand, Room};
use crate::data::ops::Reduction;
use crate::data::parts::RecentParts;
use crate::data::sections;
use crate::data::types::Flavour;
use crate::host::place::Place;
use crate::host::{Handle, Host, gpu};
use crate::say::say;

#[derive(Clone, Copy)]
pub struct Plan<'a> {
    pub kind: Kind,
    /// `None` if zcoll's call works in place.
    pub input: Option<Operand<'a>>,
    pub output: Operand<'a>,
    pub reduction: Option<Reduction>,
    neighbours: Option<&'a NeighbourRanks>,
    root: usize,
    is_root: bool,
    /// Whether the two share memory, so that one has to be a copy.
    aliases: bool,
    /// Whether the program's output is to be written.
    pub writes: bool,
}

/// What a call uses beside the program's memory.
type Staged = Option<Box<Copies>>;

impl<'a> Plan<'a> {
    #[inline(always)]
    pub unsafe fn new(host: &Host, call: &Call, place: &'a Place, rooms: &'a mut [Room; 2]) -> Result<Self, Reason> {
        // SAFETY: the handles are valid if they are not null.
        unsafe {
            let mut plan = Self::without_op(host, call, place, rooms)?;
            if plan.output.is_missing() || plan.input.is_some_and(|input| input.is_missing()) {
                return Err(Reason::Arguments);
            } else if !(plan.output.is_committed(host) && plan.input.is_none_or(|input| input.is_committed(host))) {
                return Err(Reason::Uncommitted);
            }
            if let Some(op) = call.op {
                let of = plan.input.unwrap_or(plan.output).blocks()[0].of.ok_or(Reason::Arguments)?;
                let reduction = Reduction::new(host, op, of).ok_or(Reason::Op)?;
                let buffers = if call.send.0.addr() == host.in_place { 1 } else { 2 };
                if !of.is_predefined && reduction.primitive().is_some() && sections::is_doubtful(host, of, buffers) {
                    return Err(Reason::Section);
                }
                plan.reduction = Some(reduction);
            }
            Ok(plan)
        }
    }

    #[inline(always)]
    pub unsafe fn without_op(
        host: &Host,
        call: &Call,
        place: &'a Place,
        [a, b]: &'a mut [Room; 2],
    ) -> Result<Self, Reason> {
        let (rank, size, mut neighbours) = (place.rank, place.size, None);
        let (Call { kind, send, receive, .. }, root) = (call, call.root as usize);
        let (is_root, in_place) = (rank == root, send.0.addr() == host.in_place);
        macro_rules! side {
            ($side:expr, $parts:expr, $room:ident) => {
                // SAFETY: only the sides that count on this rank are looked at.
                unsafe { Operand::new(host, $side, $parts, $room) }.filter(|_| root < size).ok_or(Reason::Arguments)?
            };
        }
        let nothing = Operand::default();
        let (input, output, aliases) = match kind {
            Barrier | Pack | Unpack => (None, nothing, false),
            Bcast => (None, side!(receive, 1, b), false),
            Reduce | Gather | Gatherv if !is_root => (Some(side!(send, 1, a)), nothing, false),
            Exscan if rank == 0 && !in_place => (None, side!(send, 1, a), false),
            Reduce | Allreduce | Scan | Exscan => {
                let output = side!(receive, 1, b);
                ((!in_place && send.0 != receive.0).then_some(Operand { base: send.0, ..output }), output, false)
            }
            ReduceScatter | ReduceScatterBlock => {
                let all = side!(if in_place { receive } else { send }, size, a);
                (Some(all), all.part(rank, size).moved_to(receive.0), in_place || send.0 == receive.0)
            }
            Allgather | Allgatherv if in_place => (None, side!(receive, size, b), false),
            Gather | Gatherv if in_place => {
                let all = side!(receive, size, b);
                (Some(all.part(rank, size)), all, true)
            }
            Gather | Gatherv | Allgather | Allgatherv => (Some(side!(send, 1, a)), side!(receive, size, b), false),
            Scatter | Scatterv if !is_root => (Some(nothing), side!(receive, 1, b), false),
            Scatter | Scatterv if receive.0.addr() == host.in_place => {
                let all = side!(send, size, a);
                (Some(all), all.part(rank, size), true)
            }
            Scatter | Scatterv => (Some(side!(send, size, a)), side!(receive, 1, b), false),
            Alltoall | Alltoallv | Alltoallw => {
                let output = side!(receive, size, b);
                (Some(if in_place { output } else { side!(send, size, a) }), output, in_place)
            }
            NeighborAllgather | NeighborAllgatherv | NeighborAlltoall | NeighborAlltoallv | NeighborAlltoallw => {
                let near = place.neighbourhood.as_ref().ok_or(Reason::Arguments)?;
                let is_shared = matches!(kind, NeighborAllgather | NeighborAllgatherv);
                neighbours = Some(&near.ranks);
                // SAFETY: the program's promises.
                let side = |side, is_there, is_shared, room| unsafe {
                    Operand::for_neighbours(host, side, is_there, is_shared, room).ok_or(Reason::Arguments)
                };
                (Some(side(send, &near.sends, is_shared, a)?), side(receive, &near.receives, false, b)?, false)
            }
        };
        let writes = match kind {
            Bcast => !is_root,
            Exscan => rank > 0,
            Scatter | Scatterv => !aliases,
            _ => true,
        };
        Ok(Self { kind: *kind, input, output, reduction: None, neighbours, root, is_root, aliases, writes })
    }

    /// The bytes of the longer side.
    pub fn len(&self) -> usize {
        self.output.len().max(self.input.as_ref().map_or(0, Operand::len))
    }

    #[inline(always)]
    pub unsafe fn run(self, host: &'static Host, CallState { comm, parts }: &mut CallState) -> Result<()> {
        // SAFETY: the program's promises, and the copies outlive the call.
        unsafe {
            let (outcome, copies) = self.make(
                host,
                parts,
                #[inline(always)]
                |call| comm.run(call).map(drop),
            )?;
            outcome?;
            if let Some(copies) = copies { copies.deliver(host) } else { Ok(()) }
        }
    }

    /// Hands the call, in zcoll's terms, to `make`. It uses the program's memory, and any copies that are returned.
    #[inline(always)]
    #[allow(clippy::redundant_closure, reason = "a call through a reference to the closure is not inlined")]
    pub unsafe fn make<T>(
        self,
        host: &'static Host,
        recent: &mut [RecentParts; 2],
        mut make: impl FnMut(zcoll::Call<'static>) -> T,
    ) -> Result<(T, Staged)> {
        // SAFETY: the program's promises.
        unsafe {
            if let Some(made) = self.make_in_place(
                host,
                recent,
                #[inline(always)]
                |call| make(call),
            ) {
                return Ok((made, None));
            }
            let (call, copies) = self.staged(host, recent)?;
            Ok((make(call), Some(copies)))
        }
    }

    /// The same if it needs no copies.
    #[inline(always)]
    pub unsafe fn make_in_place<T>(
        self,
        host: &'static Host,
        recent: &mut [RecentParts; 2],
        make: impl FnMut(zcoll::Call<'static>) -> T,
    ) -> Option<T> {
        if self.aliases {
            return None;
        }
        // SAFETY: the program's promises.
        unsafe {
            let (input, output) = self.described(host, recent)?;
            self.call(host, input, output, make).ok()
        }
    }

    /// The sides where they lie, if zcoll can work on both.
    #[inline(always)]
    unsafe fn described<'b>(
        self,
        host: &Host,
        [inputs, outputs]: &'b mut [RecentParts; 2],
    ) -> Option<(Option<Described<'b>>, Described<'b>)> {
        // A runtime that was loaded after the ranks agreed is this rank's secret, so it goes on, and lets the host pack.
        if self.kind != Barrier && gpu::may_have_memory() {
            return None;
        }
        let flavour = self.reduction.and_then(Reduction::primitive).map_or(Flavour::Bytes, |_| Flavour::Primitives);
        // SAFETY: the program's promises.
        unsafe {
            let input = match self.input {
                Some(input) => Some(input.described(host, flavour, inputs)?),
                None => None,
            };
            Some((input, self.output.described(host, flavour, outputs)?))
        }
    }

    /// The call with a copy in place of one of two sides that share memory, or else of both.
    #[cold]
    unsafe fn staged(
        self,
        host: &'static Host,
        recent: &mut [RecentParts; 2],
    ) -> Result<(zcoll::Call<'static>, Box<Copies>)> {
        let element = self.reduction.and_then(Reduction::primitive).unwrap_or(Primitive::Byte);
        // SAFETY: the program's promises.
        let with = |input: Option<Described>, output: Option<Described>| unsafe {
            let copied = [self.input.filter(|_| input.is_none()), output.is_none().then_some(self.output)];
            let mut copies = Copies::new(host, element, copied, self.writes)?;
            let [from, to] = copies.described();
            Ok((self.call(host, input.or(from), output.or(to).expect("it is given or copied"), |call| call)?, copies))
        };
        // SAFETY: as above.
        let outcome = match self.aliases.then(|| unsafe { self.described(host, recent) }).flatten() {
            Some((_, output)) if matches!(self.kind, Gather | Gatherv | Alltoall | Alltoallv | Alltoallw) => {
                with(None, Some(output))
            }
            Some((input, _)) => with(input, None),
            None => Err(Error::Overlap),
        };
        if matches!(outcome, Err(Error::Overlap | Error::Datatype(_))) { with(None, None) } else { outcome }
    }

    #[inline(always)]
    unsafe fn call<T>(
        self,
        host: &'static Host,
        input: Option<Described>,
        to: Described,
        mut make: impl FnMut(zcoll::Call<'static>) -> T,
    ) -> Result<T> {
        use zcoll::Call as C;
        // SAFETY: a program's own op is used only by a blocking call.
        let (op, root) = (if let Some(it) = self.reduction { unsafe { it.op(host) } } else { Op::NoOp }, self.root);
        // SAFETY: the caller vouches for the memory.
        unsafe {
            let Some(from) = input else {
                return Ok(match self.kind {
                    Bcast => make(C::bcast(to.view_mut()?, root)),
                    Reduce => make(C::reduce(to.view_mut()?, op, root)),
                    Allreduce => make(C::allreduce(to.view_mut()?, op)),
                    Scan => make(C::scan(to.view_mut()?, op)),
                    Exscan => make(C::exscan(to.view_mut()?, op)),
                    Allgather => make(C::allgather_in_place(to.view_mut()?)),
                    Allgatherv => make(C::allgatherv_in_place(to.parts_mut()?)),
                    _ => make(C::barrier()),
                });
            };
            Ok(match self.kind {
                Reduce => make(C::reduce_into(from.view()?, to.view_mut()?, op, root)),
                Allreduce => make(C::allreduce_into(from.view()?, to.view_mut()?, op)),
                Scan => make(C::scan_into(from.view()?, to.view_mut()?, op)),
                Exscan => make(C::exscan_into(from.view()?, to.view_mut()?, op)),
                ReduceScatterBlock => make(C::reduce_scatter(from.view()?, to.view_mut()?, op)),
                ReduceScatter => make(C::reduce_scatterv(from.parts()?, to.view_mut()?, op)),
                Gather => make(C::gather(from.view()?, to.view_mut()?, root)),
                Gatherv => make(C::gatherv(from.view()?, self.is_root.then(|| to.parts_mut()).transpose()?, root)),
                Scatter => make(C::scatter(from.view()?, to.view_mut()?, root)),
                Scatterv => make(C::scatterv(self.is_root.then(|| from.parts()).transpose()?, to.view_mut()?, root)),
                Allgather => make(C::allgather(from.view()?, to.view_mut()?)),
                Allgatherv => make(C::allgatherv(from.view()?, to.parts_mut()?)),
                Alltoall => make(C::alltoall(from.view()?, to.view_mut()?)),
                _ => match self.neighbours {
                    Some(ranks) => make(C::neighbour_alltoallw(ranks, from.parts()?, to.parts_mut()?)),
                    None => make(C::alltoallv(from.parts()?, to.parts_mut()?)),
                },
            })
        }
    }
}

pub struct CallState {
    pub comm: Comm,
    /// Of inputs and of outputs.
    pub parts: [RecentParts; 2],
}

#[cold]
pub fn fail(host: &Host, (kind, comm): (Kind, Handle), form: Form, error: zcoll::Error) -> c_int {
    say(format_args!("the MPI call {} has failed: {error}", kind.name_as(form)));
    host.raise(comm)
}
