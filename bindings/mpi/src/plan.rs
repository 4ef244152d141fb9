//! From MPI's arguments to zcoll's: which buffers count on this rank, and what `MPI_IN_PLACE` stands for.

use zcoll::{Comm, Datatype, Error, Op, Primitive, RecvConvertor, Result, SendConvertor};

use crate::call::Kind::{self, *};
use crate::call::{Call, Shape};
use crate::comms::State;
use crate::host::Host;
use crate::loaded;
use crate::operand::{Described, Operand};
use crate::ops::Reduction;
use crate::stats::Reason;
use crate::types::{Flavour, Type};

pub struct Plan {
    pub kind: Kind,
    /// `None` if zcoll's call works in place.
    pub input: Option<Operand>,
    pub output: Operand,
    pub reduction: Option<Reduction>,
    root: usize,
    is_root: bool,
    /// Whether the two share memory, so that one has to be a copy.
    aliases: bool,
    /// Whether the program's output is to be written.
    pub writes: bool,
}

impl Plan {
    #[inline]
    pub unsafe fn new(host: &'static Host, call: &Call, rank: usize, size: usize) -> Result<Self, Reason> {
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
        };
        let reduction = match (call.op, send.1) {
            // SAFETY: the handles are valid if they are not null.
            (Some(op), Shape::Even(_, of) | Shape::Counted(_, of)) => unsafe {
                Some(Reduction::new(host, op, &Type::find(host, of).ok_or(Reason::Arguments)?).ok_or(Reason::Op)?)
            },
            _ => None,
        };
        let writes = match kind {
            Bcast => !is_root,
            Exscan => rank > 0,
            Scatter | Scatterv => !aliases,
            _ => true,
        };
        Ok(Self { kind: *kind, input, output, reduction, root, is_root, aliases, writes })
    }

    fn flavour(&self) -> Flavour {
        if self.reduction.as_ref().is_some_and(|reduction| reduction.primitive.is_some()) {
            Flavour::Primitives
        } else {
            Flavour::Bytes
        }
    }

    #[inline]
    pub unsafe fn run(&self, host: &Host, state: &mut State) -> Result<()> {
        // A runtime that was loaded after the ranks agreed is this rank's secret, so it goes on, and lets the host pack.
        let (flavour, is_ours) = (self.flavour(), self.kind == Barrier || !loaded::has_gpu_runtime());
        // SAFETY: the program's promises.
        unsafe {
            let mut described = |operand| Operand::described(operand, host, flavour, &mut state.parts);
            let sides = (self.input.as_ref().map(&mut described), described(&self.output));
            if let (true, None | Some(Some(_)), Some(output)) = (is_ours, &sides.0, &sides.1) {
                let (comm, input) = (&mut state.comm, sides.0.as_ref().and_then(Option::as_ref));
                let outcome = match self.kind {
                    _ if !self.aliases => self.call(comm, input, output),
                    Gather | Gatherv | Alltoall | Alltoallv | Alltoallw => self.staged(host, comm, None, Some(output)),
                    _ => self.staged(host, comm, input, None),
                };
                // After one of these a layout was refused, and nothing has been sent.
                if !matches!(outcome, Err(Error::Overlap | Error::Datatype(_))) {
                    return outcome;
                }
            }
            self.staged(host, &mut state.comm, None, None)
        }
    }

    /// Runs with a copy in place of each side that is not given.
    #[cold]
    unsafe fn staged(
        &self,
        host: &Host,
        comm: &mut Comm,
        input: Option<&Described>,
        output: Option<&Described>,
    ) -> Result<()> {
        let primitive = self.reduction.as_ref().and_then(|reduction| reduction.primitive).unwrap_or(Primitive::Byte);
        let element = Datatype::from(primitive);
        // SAFETY: the program's promises, and the copies outlive the call.
        unsafe {
            let copy_of = |operand: &Operand| {
                let mut elements = padded(operand.pack(host)?, &element)?;
                operand.described_as_copy(&mut elements, &element).map(|described| (described, elements))
            };
            let from = self.input.as_ref().filter(|_| input.is_none()).map(copy_of).transpose()?;
            let to = output.is_none().then(|| copy_of(&self.output)).transpose()?;
            let output = output.or(to.as_ref().map(|copy| &copy.0)).expect("it is given or copied");
            self.call(comm, input.or(from.as_ref().map(|copy| &copy.0)), output)?;
            to.filter(|_| self.writes).map_or(Ok(()), |copy| self.output.unpack(host, &unpadded(copy.1, &element)?))
        }
    }

    #[inline]
    unsafe fn call(&self, comm: &mut Comm, input: Option<&Described>, to: &Described) -> Result<()> {
        let (op, root) = (self.reduction.as_ref().map_or(Op::NoOp, |reduction| reduction.op.clone()), self.root);
        // SAFETY: the caller vouches for the memory.
        unsafe {
            let Some(from) = input else {
                return match self.kind {
                    Bcast => comm.bcast(to.view_mut()?, root),
                    Reduce => comm.reduce(to.view_mut()?, op, root),
                    Allreduce => comm.allreduce(to.view_mut()?, op),
                    Scan => comm.scan(to.view_mut()?, op),
                    Exscan => comm.exscan(to.view_mut()?, op),
                    Allgather => comm.allgather_in_place(to.view_mut()?),
                    Allgatherv => comm.allgatherv_in_place(to.parts_mut()?),
                    _ => comm.barrier(),
                };
            };
            match self.kind {
                Reduce => comm.reduce_into(from.view()?, to.view_mut()?, op, root),
                Allreduce => comm.allreduce_into(from.view()?, to.view_mut()?, op),
                Scan => comm.scan_into(from.view()?, to.view_mut()?, op),
                Exscan => comm.exscan_into(from.view()?, to.view_mut()?, op),
                ReduceScatterBlock => comm.reduce_scatter(from.view()?, to.view_mut()?, op),
                ReduceScatter => comm.reduce_scatterv(from.parts()?, to.view_mut()?, op),
                Gather => comm.gather(from.view()?, to.view_mut()?, root),
                Gatherv => comm.gatherv(from.view()?, self.is_root.then(|| to.parts_mut()).transpose()?, root),
                Scatter => comm.scatter(from.view()?, to.view_mut()?, root),
                Scatterv => comm.scatterv(self.is_root.then(|| from.parts()).transpose()?, to.view_mut()?, root),
                Allgather => comm.allgather(from.view()?, to.view_mut()?),
                Allgatherv => comm.allgatherv(from.view()?, to.parts_mut()?),
                Alltoall => comm.alltoall(from.view()?, to.view_mut()?),
                _ => comm.alltoallv(from.parts()?, to.parts_mut()?),
            }
        }
    }
}

/// A packed stream as elements side by side. Only a value-index pair has padding that the stream lacks.
fn padded(packed: Vec<u8>, element: &Datatype) -> Result<Vec<u8>> {
    let (count, extent) = (packed.len() / element.size(), element.extent() as usize);
    if extent == element.size() {
        return Ok(packed);
    }
    let mut elements = vec![0u8; count * extent];
    RecvConvertor::new(element.view_mut_at(&mut elements, 0, count)?).process(&packed, 0).map(|()| elements)
}

fn unpadded(elements: Vec<u8>, element: &Datatype) -> Result<Vec<u8>> {
    let extent = element.extent() as usize;
    if extent == element.size() {
        Ok(elements)
    } else {
        SendConvertor::new(element.view_at(&elements, 0, elements.len() / extent)?).stage()
    }
}
