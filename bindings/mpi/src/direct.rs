//! The commonest collectives, made without a plan, which would cost a short call half as much again.

use zcoll::{Comm, Result};

use crate::call::Kind::{Allgather, Allreduce, Alltoall, Bcast};
use crate::call::{Call, Shape::Even};
use crate::host::Host;
use crate::loaded;
use crate::ops::Reduction;
use crate::types::{Flavour, Type};

/// Makes the call that its plan would. With `None` nothing has been sent, and the call needs its plan.
#[inline]
pub unsafe fn run(host: &'static Host, call: &Call, comm: &mut Comm) -> Option<Result<()>> {
    let ((from, Even(sent, sent_type)), (to, Even(count, handle))) = (call.send, call.receive) else { return None };
    let (size, root, in_place) = (comm.size(), call.root as usize, from.addr() == host.in_place);
    let parts = match call.kind {
        Bcast | Allreduce => 1,
        Allgather | Alltoall if !in_place && (sent, sent_type) == (count, handle) => size,
        _ => return None,
    };
    if to.addr() == host.in_place || root >= size || loaded::has_gpu_runtime() {
        return None;
    }
    // SAFETY: the program's promises.
    unsafe {
        let (of, count) = (Type::find(host, handle)?, usize::try_from(count).ok()?);
        if let Some(op) = call.op {
            let Reduction { op, primitive: Some(_) } = Reduction::new(host, op, &of)? else { return None };
            let datatype = of.imported(host, Flavour::Primitives, 0)?;
            return Some(match in_place || from == to {
                true => comm.allreduce(datatype.view_raw_mut(to, count).ok()?, op),
                false => comm.allreduce_into(
                    datatype.view_raw(from, count).ok()?,
                    datatype.view_raw_mut(to, count).ok()?,
                    op,
                ),
            });
        }
        let datatype = of.imported(host, Flavour::Bytes, 0)?;
        let all = count.checked_mul(parts)?;
        Some(match call.kind {
            Bcast => comm.bcast(datatype.view_raw_mut(to, all).ok()?, root),
            Allgather => comm.allgather(datatype.view_raw(from, count).ok()?, datatype.view_raw_mut(to, all).ok()?),
            _ => comm.alltoall(datatype.view_raw(from, all).ok()?, datatype.view_raw_mut(to, all).ok()?),
        })
    }
}
