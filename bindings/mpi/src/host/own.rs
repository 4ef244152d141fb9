//! A duplicate of `MPI_COMM_WORLD`, for what this library has to send on the host.

use std::ffi::c_int;
use std::ptr::{null, null_mut, without_provenance_mut};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{Handle, Host, Pointer, ask, make, with_handle};

/// A wait yields its core for this long. It then sleeps for an eighth of its time so far, and at most this long again.
const PAUSE: Duration = Duration::from_millis(1);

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

/// Collective: sums two numbers over a communicator, unless that takes longer than the limit. The hosts' own waits spin.
pub fn sum_over(host: &Host, comm: Handle, numbers: [u64; 2], limit: Duration) -> Option<[u64; 2]> {
    // The host may use these for as long as the request is unfinished.
    let room = Box::into_raw(Box::new((numbers, [0u64; 2], 0 as Handle)));
    let (start, no_status) = (Instant::now(), without_provenance_mut(host.no_status));
    // SAFETY: the host is running, and the room is freed only once the request has finished.
    unsafe {
        let (own, sums, request) = (&raw const (*room).0, &raw mut (*room).1, (&raw mut (*room).2).cast());
        (host.mpi.Iallreduce)(own.cast(), sums.cast(), 2, host.handle("UINT64_T"), host.handle("SUM"), comm, request);
        while ask(|is_done| (host.mpi.Test)(request, is_done, no_status)) == Some(0) {
            match start.elapsed() {
                waited if waited > limit => return None,
                waited if waited > PAUSE => std::thread::sleep(PAUSE.min(waited / 8)),
                _ => std::thread::yield_now(),
            }
        }
        Some(Box::from_raw(room).1)
    }
}

/// The same over the world, however long it takes.
pub fn sum(host: &Host, numbers: [u64; 2]) -> Option<[u64; 2]> {
    sum_over(host, *COMM.get()?, numbers, Duration::MAX)
}

/// Whether the host takes so many instances of a type in a send, which it does not if the type was never committed.
pub unsafe fn takes(host: &Host, count: c_int, of: Handle) -> bool {
    // SAFETY: the handles are live, and a send to nobody reads nothing.
    COMM.get()
        .is_none_or(|&comm| unsafe { (host.mpi.Send)(std::ptr::dangling(), count, of, host.nobody, 0, comm) == 0 })
}

/// Stores the first bytes of one instance of a type, which `MPI_Unpack` cannot do.
pub unsafe fn unpack_start(host: &Host, packed: &[u8], to: Pointer, of: Handle) -> Option<()> {
    /// Another thread's receive could take the message.
    static TURN: Mutex<()> = Mutex::new(());
    let (comm, len, _turn) = (*COMM.get()?, packed.len().try_into().ok()?, TURN.lock());
    let (from, no_status) = (packed.as_ptr().cast(), without_provenance_mut(host.no_status));
    // SAFETY: the communicator is live, and the caller vouches for the instance.
    unsafe {
        let rank = ask(|rank| (host.mpi.Comm_rank)(comm, rank))?;
        ((host.mpi.Sendrecv)(from, len, host.byte, rank, 1, to, 1, of, rank, 1, comm, no_status) == 0).then_some(())
    }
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
