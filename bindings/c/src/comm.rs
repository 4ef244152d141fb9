//! Communicators.

use std::ffi::{c_int, c_void};

use zcoll::{Comm, Result, Settings};

use crate::status::{create, destroy, given, guard, zcoll_status};

/// A group of ranks.
pub struct zcoll_comm(Comm);

/// Puts `len` bytes from each rank in `all`, in rank order, and returns 0 if it could.
pub type zcoll_allgather_fn =
    Option<unsafe extern "C" fn(context: *mut c_void, mine: *const c_void, all: *mut c_void, len: usize) -> c_int>;

#[inline]
pub fn inner(comm: Option<&mut zcoll_comm>) -> Result<&mut Comm> {
    Ok(&mut given(comm, "the communicator")?.0)
}

/// Collective. All the ranks of the launcher's job, or a job of one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_comm_world(out: *mut *mut zcoll_comm) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe {
        create(out, || {
            zcoll::log_to_stderr();
            Comm::world().map(zcoll_comm)
        })
    }
}

/// Collective. A job of ranks that can already talk, as those of an MPI communicator can.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_comm_from_allgather(
    rank: usize,
    size: usize,
    allgather: zcoll_allgather_fn,
    context: *mut c_void,
    out: *mut *mut zcoll_comm,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe {
        create(out, || {
            let allgather = given(allgather, "the allgather")?;
            zcoll::log_to_stderr();
            let comm = Comm::from_allgather(rank, size, Settings::from_env()?, |mine| {
                let mut all = vec![0u8; mine.len() * size];
                let code = allgather(context, mine.as_ptr().cast(), all.as_mut_ptr().cast(), mine.len());
                if code == 0 { Ok(all) } else { Err(format!("it returned {code}")) }
            });
            comm.map(zcoll_comm)
        })
    }
}

/// Collective. The same ranks, with calls of their own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_comm_dup(comm: Option<&mut zcoll_comm>, out: *mut *mut zcoll_comm) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe { create(out, || inner(comm)?.dup().map(zcoll_comm)) }
}

/// Collective. The ranks that give the same colour, ordered by key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_comm_split(
    comm: Option<&mut zcoll_comm>,
    colour: u64,
    key: i64,
    out: *mut *mut zcoll_comm,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe { create(out, || inner(comm)?.split(colour, key).map(zcoll_comm)) }
}

/// Collective among the survivors of a dead rank, who get a communicator that works.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_comm_shrink(comm: Option<&mut zcoll_comm>, out: *mut *mut zcoll_comm) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe { create(out, || inner(comm)?.shrink().map(zcoll_comm)) }
}

/// Like zcoll_comm_shrink(), which fails on the smaller side of a split network. This goes on there too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_comm_shrink_anyway(
    comm: Option<&mut zcoll_comm>,
    out: *mut *mut zcoll_comm,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe { create(out, || inner(comm)?.shrink_anyway().map(zcoll_comm)) }
}

/// Names it in this rank's warnings, errors, trace and answers to `zcoll status`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_comm_set_name(
    comm: Option<&mut zcoll_comm>,
    name: *const std::ffi::c_char,
) -> zcoll_status {
    guard(|| {
        // SAFETY: the crate's contract.
        let name = unsafe { std::ffi::CStr::from_ptr(given(name.as_ref().map(|_| name), "the name")?) };
        inner(comm).map(|comm| comm.set_name(&name.to_string_lossy()))
    })
}

/// This process's rank, or 0 for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn zcoll_comm_rank(comm: Option<&zcoll_comm>) -> usize {
    comm.map_or(0, |comm| comm.0.rank())
}

/// The number of ranks, or 0 for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn zcoll_comm_size(comm: Option<&zcoll_comm>) -> usize {
    comm.map_or(0, |comm| comm.0.size())
}

/// Collective. Frees a communicator, and fails if the ranks have differed in any call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_comm_close(comm: *mut zcoll_comm) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe { guard(|| Box::from_raw(given(comm.as_mut(), "the communicator")?).0.close()) }
}

/// Frees a communicator without waiting for the other ranks, or does nothing with NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_comm_free(comm: *mut zcoll_comm) {
    // SAFETY: the crate's contract.
    unsafe { destroy(comm) }
}
