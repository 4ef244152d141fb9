//! From MPI's arguments to zcoll's: which buffers count on this rank, and what `MPI_IN_PLACE` stands for.

use zcoll::{Error, NeighbourRanks, Op, Primitive, Result};

use crate::call::Kind::{self, *};
use crate::call::{Call, Shape};
use crate::comms::{Place, State};
use crate::copies::Copies;
use crate::host::Host;
use crate::loaded;
use crate::operand::{Described, Operand, RecentParts};
use crate::ops::Reduction;
use crate::stats::Reason;
use crate::types::{Flavour, Type};

pub struct Plan {
    pub kind: Kind,
    /// `None` if zcoll's call works in place.
    pub input: Option<Operand>,
    pub output: Operand,
    pub reduction: Option<Reduction>,
    neighbours: Option<NeighbourRanks>,
    root: usize,
    is_root: bool,
    /// Whether the two share memory, so that one has to be a copy.
    aliases: bool,
    /// Whether the program's output is to be written.
    pub writes: bool,
}

impl Plan {
    #[inline]
    pub unsafe fn new(host: &'static Host, call: &Call, place: &Place) -> Result<Self, Reason> {
        // SAFETY: the handles are valid if they are not null.
        unsafe {
            let mut plan = Self::without_op(host, call, place)?;
            if let (Some(op), Shape::Even(_, of) | Shape::Counted(_, of)) = (call.op, call.send.1) {
                let of = Type::find(host, of).ok_or(Reason::Arguments)?;
                plan.reduction = Some(Reduction::new(host, op, &of).ok_or(Reason::Op)?);
            }
            Ok(plan)
        }
    }

    #[inline]
    pub unsafe fn without_op(host: &Host, call: &Call, place: &Place) -> Result<Self, Reason> {
        let (rank, size, mut neighbours) = (place.rank, place.size, None);
        let (Call { kind, send, receive, .. }, root) = (call, call.root as usize);
        let (is_root, in_place) = (rank == root, send.0.addr() == host.in_place);
        // SAFETY: only the sides that count on this rank are looked at.
        let side =
            |side, parts| unsafe { Operand::new(host, side, parts) }.filter(|_| root < size).ok_or(Reason::Arguments);
        let nothing = Operand::default;
        let (input, output, aliases) = match kind {
            Barrier | Pack | Unpack => (None, nothing(), false),
            Bcast => (None, side(receive, 1)?, false),
            Reduce | Gather | Gatherv if !is_root => (Some(side(send, 1)?), nothing(), false),
            Exscan if rank == 0 && !in_place => (None, side(send, 1)?, false),
            Reduce | Allreduce | Scan | Exscan if in_place || send.0 == receive.0 => (None, side(receive, 1)?, false),
            Reduce | Allreduce | Scan | Exscan => (Some(side(send, 1)?), side(receive, 1)?, false),
            ReduceScatter | ReduceScatterBlock => {
                let all = side(if in_place { receive } else { send }, size)?;
                let own = all.part(rank, size).moved_to(receive.0);
                (Some(all), own, in_place || send.0 == receive.0)
            }
            Allgather | Allgatherv if in_place => (None, side(receive, size)?, false),
            Gather | Gatherv if in_place => side(receive, size).map(|all| (Some(all.part(rank, size)), all, true))?,
            Gather | Gatherv | Allgather | Allgatherv => (Some(side(send, 1)?), side(receive, size)?, false),
            Scatter | Scatterv if !is_root => (Some(nothing()), side(receive, 1)?, false),
            Scatter | Scatterv if receive.0.addr() == host.in_place => {
                side(send, size).map(|all| (Some(all.clone()), all.part(rank, size), true))?
            }
            Scatter | Scatterv => (Some(side(send, size)?), side(receive, 1)?, false),
            Alltoall | Alltoallv | Alltoallw => {
                (Some(side(if in_place { receive } else { send }, size)?), side(receive, size)?, in_place)
            }
            NeighborAllgather | NeighborAllgatherv | NeighborAlltoall | NeighborAlltoallv | NeighborAlltoallw => {
                let near = place.neighbourhood.as_ref().ok_or(Reason::Arguments)?;
                let is_shared = matches!(kind, NeighborAllgather | NeighborAllgatherv);
                neighbours = Some(near.ranks.clone());
                // SAFETY: the program's promises.
                let side = |side, is_there, is_shared| unsafe {
                    Operand::for_neighbours(host, side, is_there, is_shared).ok_or(Reason::Arguments)
                };
                (Some(side(send, &near.sends, is_shared)?), side(receive, &near.receives, false)?, false)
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

    fn flavour(&self) -> Flavour {
        if self.reduction.as_ref().is_some_and(|reduction| reduction.primitive.is_some()) {
            Flavour::Primitives
        } else {
            Flavour::Bytes
        }
    }

    /// The bytes of the longer side.
    pub fn len(&self) -> usize {
        self.output.len().max(self.input.as_ref().map_or(0, Operand::len))
    }

    #[inline]
    pub unsafe fn run(&self, host: &Host, state: &mut State) -> Result<()> {
        // SAFETY: the program's promises, and the copies outlive the call.
        unsafe {
            let mut copies = None;
            state.comm.run(self.bind(host, &mut state.parts, &mut copies)?)?;
            copies.map_or(Ok(()), |copies| copies.deliver(host))
        }
    }

    /// The call in zcoll's terms. It uses the program's memory, and any copies that it leaves in `copies`.
    #[inline]
    pub unsafe fn bind(
        &self,
        host: &Host,
        recent: &mut RecentParts,
        copies: &mut Option<Box<Copies>>,
    ) -> Result<zcoll::Call<'static>> {
        // A runtime that was loaded after the ranks agreed is this rank's secret, so it goes on, and lets the host pack.
        let (flavour, is_ours) = (self.flavour(), self.kind == Barrier || !loaded::has_gpu_runtime());
        // SAFETY: the program's promises.
        unsafe {
            let mut described = |operand| Operand::described(operand, host, flavour, recent);
            let sides = (self.input.as_ref().map(&mut described), described(&self.output));
            if let (true, None | Some(Some(_)), Some(output)) = (is_ours, &sides.0, &sides.1) {
                let input = sides.0.as_ref().and_then(Option::as_ref);
                let outcome = match self.kind {
                    _ if !self.aliases => self.call(input, output),
                    Gather | Gatherv | Alltoall | Alltoallv | Alltoallw => {
                        self.staged(host, copies, None, Some(output))
                    }
                    _ => self.staged(host, copies, input, None),
                };
                if !matches!(outcome, Err(Error::Overlap | Error::Datatype(_))) {
                    return outcome;
                }
            }
            self.staged(host, copies, None, None)
        }
    }

    /// The call with a copy in place of each side that is not given.
    #[cold]
    unsafe fn staged(
        &self,
        host: &Host,
        copies: &mut Option<Box<Copies>>,
        input: Option<&Described>,
        output: Option<&Described>,
    ) -> Result<zcoll::Call<'static>> {
        let element = self.reduction.as_ref().and_then(|reduction| reduction.primitive).unwrap_or(Primitive::Byte);
        let copied = [self.input.as_ref().filter(|_| input.is_none()), output.is_none().then_some(&self.output)];
        // SAFETY: the program's promises.
        unsafe {
            let [from, to] = copies.insert(Copies::new(host, element, copied, self.writes)?).described()?;
            self.call(input.or(from.as_ref()), output.or(to.as_ref()).expect("it is given or copied"))
        }
    }

    #[inline]
    unsafe fn call(&self, input: Option<&Described>, to: &Described) -> Result<zcoll::Call<'static>> {
        use zcoll::Call as C;
        let (op, root) = (self.reduction.as_ref().map_or(Op::NoOp, |reduction| reduction.op.clone()), self.root);
        // SAFETY: the caller vouches for the memory.
        unsafe {
            let Some(from) = input else {
                return Ok(match self.kind {
                    Bcast => C::bcast(to.view_mut()?, root),
                    Reduce => C::reduce(to.view_mut()?, op, root),
                    Allreduce => C::allreduce(to.view_mut()?, op),
                    Scan => C::scan(to.view_mut()?, op),
                    Exscan => C::exscan(to.view_mut()?, op),
                    Allgather => C::allgather_in_place(to.view_mut()?),
                    Allgatherv => C::allgatherv_in_place(to.parts_mut()?),
                    _ => C::barrier(),
                });
            };
            Ok(match self.kind {
                Reduce => C::reduce_into(from.view()?, to.view_mut()?, op, root),
                Allreduce => C::allreduce_into(from.view()?, to.view_mut()?, op),
                Scan => C::scan_into(from.view()?, to.view_mut()?, op),
                Exscan => C::exscan_into(from.view()?, to.view_mut()?, op),
                ReduceScatterBlock => C::reduce_scatter(from.view()?, to.view_mut()?, op),
                ReduceScatter => C::reduce_scatterv(from.parts()?, to.view_mut()?, op),
                Gather => C::gather(from.view()?, to.view_mut()?, root),
                Gatherv => C::gatherv(from.view()?, self.is_root.then(|| to.parts_mut()).transpose()?, root),
                Scatter => C::scatter(from.view()?, to.view_mut()?, root),
                Scatterv => C::scatterv(self.is_root.then(|| from.parts()).transpose()?, to.view_mut()?, root),
                Allgather => C::allgather(from.view()?, to.view_mut()?),
                Allgatherv => C::allgatherv(from.view()?, to.parts_mut()?),
                Alltoall => C::alltoall(from.view()?, to.view_mut()?),
                _ => match &self.neighbours {
                    Some(ranks) => C::neighbour_alltoallw(ranks, from.parts()?, to.parts_mut()?),
                    None => C::alltoallv(from.parts()?, to.parts_mut()?),
                },
            })
        }
    }
}
