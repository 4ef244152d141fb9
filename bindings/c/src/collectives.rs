//! The collectives.

use std::ffi::c_void;

use zcoll::{Error, Op, PartsView, PartsViewMut, Result};

use crate::comm::{inner, zcoll_comm};
use crate::status::{given, guard, zcoll_status};
use crate::types::{view, view_mut, zcoll_parts, zcoll_type};

/// One of the `ZCOLL_OP_` constants. Each works on any type of one primitive.
pub type zcoll_op = u32;
pub const ZCOLL_OP_SUM: zcoll_op = 0;
pub const ZCOLL_OP_PRODUCT: zcoll_op = 1;
pub const ZCOLL_OP_MIN: zcoll_op = 2;
pub const ZCOLL_OP_MAX: zcoll_op = 3;
pub const ZCOLL_OP_LOGICAL_AND: zcoll_op = 4;
pub const ZCOLL_OP_LOGICAL_OR: zcoll_op = 5;
pub const ZCOLL_OP_LOGICAL_XOR: zcoll_op = 6;
pub const ZCOLL_OP_BIT_AND: zcoll_op = 7;
pub const ZCOLL_OP_BIT_OR: zcoll_op = 8;
pub const ZCOLL_OP_BIT_XOR: zcoll_op = 9;
pub const ZCOLL_OP_MINLOC: zcoll_op = 10;
pub const ZCOLL_OP_MAXLOC: zcoll_op = 11;

fn chosen(op: zcoll_op) -> Result<Op> {
    Ok(match op {
        ZCOLL_OP_SUM => Op::Sum,
        ZCOLL_OP_PRODUCT => Op::Product,
        ZCOLL_OP_MIN => Op::Min,
        ZCOLL_OP_MAX => Op::Max,
        ZCOLL_OP_LOGICAL_AND => Op::LogicalAnd,
        ZCOLL_OP_LOGICAL_OR => Op::LogicalOr,
        ZCOLL_OP_LOGICAL_XOR => Op::LogicalXor,
        ZCOLL_OP_BIT_AND => Op::BitAnd,
        ZCOLL_OP_BIT_OR => Op::BitOr,
        ZCOLL_OP_BIT_XOR => Op::BitXor,
        ZCOLL_OP_MINLOC => Op::MinLoc,
        ZCOLL_OP_MAXLOC => Op::MaxLoc,
        _ => return Err(Error::Argument(format!("there is no op {op}; use a ZCOLL_OP_ constant"))),
    })
}

unsafe fn parts<'a>(origin: *const c_void, parts: Option<&zcoll_parts>) -> Result<PartsView<'a>> {
    // SAFETY: the crate's contract.
    unsafe { given(parts, "the parts")?.0.view_raw(origin) }
}

unsafe fn parts_mut<'a>(origin: *mut c_void, parts: Option<&zcoll_parts>) -> Result<PartsViewMut<'a>> {
    // SAFETY: the crate's contract.
    unsafe { given(parts, "the parts")?.0.view_raw_mut(origin) }
}

/// Returns when every rank has called it.
#[unsafe(no_mangle)]
pub extern "C" fn zcoll_barrier(comm: Option<&mut zcoll_comm>) -> zcoll_status {
    guard(|| inner(comm)?.barrier())
}

/// Copies the root's data to every other rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_bcast(
    comm: Option<&mut zcoll_comm>,
    data: *mut c_void,
    count: usize,
    of: Option<&zcoll_type>,
    root: usize,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe { guard(|| inner(comm)?.bcast(view_mut(data, count, of)?, root)) }
}

/// Combines every rank's input into every rank's output. If the two are the same, it works in place.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_allreduce(
    comm: Option<&mut zcoll_comm>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    of: Option<&zcoll_type>,
    op: zcoll_op,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe {
        guard(|| match view_mut(output, count, of)? {
            data if input == output => inner(comm)?.allreduce(data, chosen(op)?),
            output => inner(comm)?.allreduce_into(view(input, count, of)?, output, chosen(op)?),
        })
    }
}

/// Likewise into the root's output. The other ranks may give the input twice.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_reduce(
    comm: Option<&mut zcoll_comm>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    of: Option<&zcoll_type>,
    op: zcoll_op,
    root: usize,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe {
        guard(|| match view_mut(output, count, of)? {
            data if input == output => inner(comm)?.reduce(data, chosen(op)?, root),
            output => inner(comm)?.reduce_into(view(input, count, of)?, output, chosen(op)?, root),
        })
    }
}

/// Likewise over this rank and those below it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_scan(
    comm: Option<&mut zcoll_comm>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    of: Option<&zcoll_type>,
    op: zcoll_op,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe {
        guard(|| match view_mut(output, count, of)? {
            data if input == output => inner(comm)?.scan(data, chosen(op)?),
            output => inner(comm)?.scan_into(view(input, count, of)?, output, chosen(op)?),
        })
    }
}

/// Likewise over the ranks below. Rank 0's output is not changed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_exscan(
    comm: Option<&mut zcoll_comm>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    of: Option<&zcoll_type>,
    op: zcoll_op,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe {
        guard(|| match view_mut(output, count, of)? {
            data if input == output => inner(comm)?.exscan(data, chosen(op)?),
            output => inner(comm)?.exscan_into(view(input, count, of)?, output, chosen(op)?),
        })
    }
}

/// Combines every rank's input, and gives each an equal share.
/// Here and below, a count is of the whole buffer, and the two buffers do not overlap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_reduce_scatter(
    comm: Option<&mut zcoll_comm>,
    input: *const c_void,
    in_count: usize,
    in_type: Option<&zcoll_type>,
    output: *mut c_void,
    out_count: usize,
    out_type: Option<&zcoll_type>,
    op: zcoll_op,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe {
        guard(|| {
            inner(comm)?.reduce_scatter(
                view(input, in_count, in_type)?,
                view_mut(output, out_count, out_type)?,
                chosen(op)?,
            )
        })
    }
}

/// Puts every rank's input in the root's output. The other ranks may give a count of 0 for it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_gather(
    comm: Option<&mut zcoll_comm>,
    input: *const c_void,
    in_count: usize,
    in_type: Option<&zcoll_type>,
    output: *mut c_void,
    out_count: usize,
    out_type: Option<&zcoll_type>,
    root: usize,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe {
        guard(|| inner(comm)?.gather(view(input, in_count, in_type)?, view_mut(output, out_count, out_type)?, root))
    }
}

/// Gives each rank an equal share of the root's input. The other ranks may give a count of 0 for it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_scatter(
    comm: Option<&mut zcoll_comm>,
    input: *const c_void,
    in_count: usize,
    in_type: Option<&zcoll_type>,
    output: *mut c_void,
    out_count: usize,
    out_type: Option<&zcoll_type>,
    root: usize,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe {
        guard(|| inner(comm)?.scatter(view(input, in_count, in_type)?, view_mut(output, out_count, out_type)?, root))
    }
}

/// Puts every rank's input in every rank's output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_allgather(
    comm: Option<&mut zcoll_comm>,
    input: *const c_void,
    in_count: usize,
    in_type: Option<&zcoll_type>,
    output: *mut c_void,
    out_count: usize,
    out_type: Option<&zcoll_type>,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe { guard(|| inner(comm)?.allgather(view(input, in_count, in_type)?, view_mut(output, out_count, out_type)?)) }
}

/// Sends an equal share of the input to each rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_alltoall(
    comm: Option<&mut zcoll_comm>,
    input: *const c_void,
    in_count: usize,
    in_type: Option<&zcoll_type>,
    output: *mut c_void,
    out_count: usize,
    out_type: Option<&zcoll_type>,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe { guard(|| inner(comm)?.alltoall(view(input, in_count, in_type)?, view_mut(output, out_count, out_type)?)) }
}

/// A gather into a part for each rank. The other ranks may give NULL for the parts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_gatherv(
    comm: Option<&mut zcoll_comm>,
    input: *const c_void,
    in_count: usize,
    in_type: Option<&zcoll_type>,
    output: *mut c_void,
    out_parts: Option<&zcoll_parts>,
    root: usize,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe {
        guard(|| {
            inner(comm)?.gatherv(
                view(input, in_count, in_type)?,
                out_parts.map(|_| parts_mut(output, out_parts)).transpose()?,
                root,
            )
        })
    }
}

/// A scatter from a part for each rank. The other ranks may give NULL for the parts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_scatterv(
    comm: Option<&mut zcoll_comm>,
    input: *const c_void,
    in_parts: Option<&zcoll_parts>,
    output: *mut c_void,
    out_count: usize,
    out_type: Option<&zcoll_type>,
    root: usize,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe {
        guard(|| {
            inner(comm)?.scatterv(
                in_parts.map(|_| parts(input, in_parts)).transpose()?,
                view_mut(output, out_count, out_type)?,
                root,
            )
        })
    }
}

/// An allgather into a part for each rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_allgatherv(
    comm: Option<&mut zcoll_comm>,
    input: *const c_void,
    in_count: usize,
    in_type: Option<&zcoll_type>,
    output: *mut c_void,
    out_parts: Option<&zcoll_parts>,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe { guard(|| inner(comm)?.allgatherv(view(input, in_count, in_type)?, parts_mut(output, out_parts)?)) }
}

/// An alltoall with a part of any size and type for each rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_alltoallw(
    comm: Option<&mut zcoll_comm>,
    input: *const c_void,
    in_parts: Option<&zcoll_parts>,
    output: *mut c_void,
    out_parts: Option<&zcoll_parts>,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe { guard(|| inner(comm)?.alltoallw(parts(input, in_parts)?, parts_mut(output, out_parts)?)) }
}
