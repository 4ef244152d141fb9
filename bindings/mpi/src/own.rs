//! A duplicate of `MPI_COMM_WORLD`, for what this library has to send on the host.

use std::ffi::c_int;
use std::ptr::{null, null_mut, without_provenance_mut};
use std::sync::OnceLock;

use crate::host::{Handle, Host, ask, make, with_handle};

static COMM: OnceLock<Handle> = OnceLock::new();

/// Collective over the world, as the host starts.
pub fn start(host: &Host) {
    // SAFETY: the host is running.
    unsafe {
        if let Some(comm) = make(|new| (host.mpi.Comm_dup)(host.comm_world, new)) {
            (host.mpi.Comm_set_errhandler)(comm, host.handle("ERRORS_RETURN"));
            COMM.get_or_init(|| comm);
        }
    }
}

/// Waits until every rank has come to `MPI_Finalize`.
pub fn meet(host: &Host) {
    // SAFETY: the communicator is live.
    COMM.get().map(|&comm| unsafe { (host.mpi.Barrier)(comm) });
}

/// Collective: gives rank 0 the texts of all ranks, one after another.
pub fn gather(host: &Host, text: &str) -> Option<String> {
    let (comm, mpi, int, len) = (*COMM.get()?, &host.mpi, host.handle("INT"), text.len() as c_int);
    // SAFETY: the communicator is live, and there is room for what each call receives.
    unsafe {
        let mut lens = vec![0; ask(|size| (mpi.Comm_size)(comm, size))? as usize];
        let code = (mpi.Gather)((&raw const len).cast(), 1, int, lens.as_mut_ptr().cast(), 1, int, 0, comm);
        let places = Vec::from_iter(lens.iter().scan(0, |end, len| Some(std::mem::replace(end, *end + len))));
        let mut all = vec![0u8; lens.iter().sum::<c_int>() as usize];
        let (from, to) = (text.as_ptr().cast(), all.as_mut_ptr().cast());
        let is_whole = code == 0
            && (mpi.Gatherv)(from, len, host.byte, to, lens.as_ptr(), places.as_ptr(), host.byte, 0, comm) == 0;
        String::from_utf8(all).ok().filter(|_| is_whole)
    }
}

/// A new `MPI_Message`, of an empty message from this rank to itself.
pub fn make_message(host: &Host) -> Option<Handle> {
    let (comm, mpi) = (*COMM.get()?, &host.mpi);
    // SAFETY: the communicator is live, and the request is freed once.
    unsafe {
        let rank = ask(|rank| (mpi.Comm_rank)(comm, rank))?;
        let request = make(|out| (mpi.Isend)(null(), 0, host.byte, rank, 0, comm, out))?;
        with_handle(request, |request| (mpi.Request_free)(request));
        make(|out| (mpi.Mprobe)(rank, 0, comm, out, without_provenance_mut(host.no_status)))
    }
}

/// Takes back such messages, and frees the communicator.
pub fn finish(host: &Host, messages: Vec<Handle>) {
    let no_status = without_provenance_mut(host.no_status);
    // SAFETY: the handles are live, and nobody else's.
    unsafe {
        messages
            .into_iter()
            .for_each(|it| _ = with_handle(it, |it| (host.mpi.Mrecv)(null_mut(), 0, host.byte, it, no_status)));
        COMM.get().map(|&comm| with_handle(comm, |comm| (host.mpi.Comm_free)(comm)));
    }
}
