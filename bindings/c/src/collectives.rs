//! The collectives.

use std::ffi::c_void;

use zcoll::{Call, PartsView, PartsViewMut, Result};

use crate::comm::{inner, zcoll_comm};
use crate::ops::{chosen, zcoll_op};
use crate::requests::{calls, request, zcoll_request};
use crate::status::{given, guard, zcoll_status};
use crate::types::{view, view_mut, zcoll_parts, zcoll_type};

unsafe fn parts<'a>(origin: *const c_void, parts: Option<&zcoll_parts>) -> Result<PartsView<'a>> {
    // SAFETY: the crate's contract.
    unsafe { given(parts, "the parts")?.0.view_raw(origin) }
}

unsafe fn parts_mut<'a>(origin: *mut c_void, parts: Option<&zcoll_parts>) -> Result<PartsViewMut<'a>> {
    // SAFETY: the crate's contract.
    unsafe { given(parts, "the parts")?.0.view_raw_mut(origin) }
}

calls! {
    /// Returns when every rank has called it.
    zcoll_barrier zcoll_ibarrier zcoll_barrier_init
    () {
        Call::barrier()
    }

    /// Copies the root's data to every other rank.
    zcoll_bcast zcoll_ibcast zcoll_bcast_init
    (data: *mut c_void, count: usize, of: Option<&zcoll_type>, root: usize) {
        Call::bcast(view_mut(data, count, of)?, root)
    }

    /// Combines every rank's input into every rank's output. If the two are the same, it works in place.
    zcoll_allreduce zcoll_iallreduce zcoll_allreduce_init
    (input: *const c_void, output: *mut c_void, count: usize, of: Option<&zcoll_type>, op: zcoll_op) {
        match view_mut(output, count, of)? {
            data if input == output => Call::allreduce(data, chosen(op)?),
            output => Call::allreduce_into(view(input, count, of)?, output, chosen(op)?),
        }
    }

    /// Likewise into the root's output. The other ranks may give the input twice.
    zcoll_reduce zcoll_ireduce zcoll_reduce_init
    (input: *const c_void, output: *mut c_void, count: usize, of: Option<&zcoll_type>, op: zcoll_op, root: usize) {
        match view_mut(output, count, of)? {
            data if input == output => Call::reduce(data, chosen(op)?, root),
            output => Call::reduce_into(view(input, count, of)?, output, chosen(op)?, root),
        }
    }

    /// Likewise over this rank and those below it.
    zcoll_scan zcoll_iscan zcoll_scan_init
    (input: *const c_void, output: *mut c_void, count: usize, of: Option<&zcoll_type>, op: zcoll_op) {
        match view_mut(output, count, of)? {
            data if input == output => Call::scan(data, chosen(op)?),
            output => Call::scan_into(view(input, count, of)?, output, chosen(op)?),
        }
    }

    /// Likewise over the ranks below. Rank 0's output is not changed.
    zcoll_exscan zcoll_iexscan zcoll_exscan_init
    (input: *const c_void, output: *mut c_void, count: usize, of: Option<&zcoll_type>, op: zcoll_op) {
        match view_mut(output, count, of)? {
            data if input == output => Call::exscan(data, chosen(op)?),
            output => Call::exscan_into(view(input, count, of)?, output, chosen(op)?),
        }
    }

    /// Combines every rank's input, and gives each an equal share.
    /// Here and below, a count is of the whole buffer, and the two buffers do not overlap.
    zcoll_reduce_scatter zcoll_ireduce_scatter zcoll_reduce_scatter_init
    (input: *const c_void, in_count: usize, in_type: Option<&zcoll_type>,
        output: *mut c_void, out_count: usize, out_type: Option<&zcoll_type>, op: zcoll_op) {
        Call::reduce_scatter(view(input, in_count, in_type)?, view_mut(output, out_count, out_type)?, chosen(op)?)
    }

    /// Puts every rank's input in the root's output. The other ranks may give a count of 0 for it.
    zcoll_gather zcoll_igather zcoll_gather_init
    (input: *const c_void, in_count: usize, in_type: Option<&zcoll_type>,
        output: *mut c_void, out_count: usize, out_type: Option<&zcoll_type>, root: usize) {
        Call::gather(view(input, in_count, in_type)?, view_mut(output, out_count, out_type)?, root)
    }

    /// Gives each rank an equal share of the root's input. The other ranks may give a count of 0 for it.
    zcoll_scatter zcoll_iscatter zcoll_scatter_init
    (input: *const c_void, in_count: usize, in_type: Option<&zcoll_type>,
        output: *mut c_void, out_count: usize, out_type: Option<&zcoll_type>, root: usize) {
        Call::scatter(view(input, in_count, in_type)?, view_mut(output, out_count, out_type)?, root)
    }

    /// Puts every rank's input in every rank's output.
    zcoll_allgather zcoll_iallgather zcoll_allgather_init
    (input: *const c_void, in_count: usize, in_type: Option<&zcoll_type>,
        output: *mut c_void, out_count: usize, out_type: Option<&zcoll_type>) {
        Call::allgather(view(input, in_count, in_type)?, view_mut(output, out_count, out_type)?)
    }

    /// Sends an equal share of the input to each rank.
    zcoll_alltoall zcoll_ialltoall zcoll_alltoall_init
    (input: *const c_void, in_count: usize, in_type: Option<&zcoll_type>,
        output: *mut c_void, out_count: usize, out_type: Option<&zcoll_type>) {
        Call::alltoall(view(input, in_count, in_type)?, view_mut(output, out_count, out_type)?)
    }

    /// A gather into a part for each rank. The other ranks may give NULL for the parts.
    zcoll_gatherv zcoll_igatherv zcoll_gatherv_init
    (input: *const c_void, in_count: usize, in_type: Option<&zcoll_type>,
        output: *mut c_void, out_parts: Option<&zcoll_parts>, root: usize) {
        Call::gatherv(view(input, in_count, in_type)?, out_parts.map(|_| parts_mut(output, out_parts)).transpose()?, root)
    }

    /// A scatter from a part for each rank. The other ranks may give NULL for the parts.
    zcoll_scatterv zcoll_iscatterv zcoll_scatterv_init
    (input: *const c_void, in_parts: Option<&zcoll_parts>,
        output: *mut c_void, out_count: usize, out_type: Option<&zcoll_type>, root: usize) {
        Call::scatterv(in_parts.map(|_| parts(input, in_parts)).transpose()?, view_mut(output, out_count, out_type)?, root)
    }

    /// An allgather into a part for each rank.
    zcoll_allgatherv zcoll_iallgatherv zcoll_allgatherv_init
    (input: *const c_void, in_count: usize, in_type: Option<&zcoll_type>,
        output: *mut c_void, out_parts: Option<&zcoll_parts>) {
        Call::allgatherv(view(input, in_count, in_type)?, parts_mut(output, out_parts)?)
    }

    /// An alltoall with a part of any size and type for each rank.
    zcoll_alltoallw zcoll_ialltoallw zcoll_alltoallw_init
    (input: *const c_void, in_parts: Option<&zcoll_parts>, output: *mut c_void, out_parts: Option<&zcoll_parts>) {
        Call::alltoallw(parts(input, in_parts)?, parts_mut(output, out_parts)?)
    }
}
