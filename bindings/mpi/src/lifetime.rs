//! Starting with `MPI_Init`, which finds out whether every rank has this library, and stopping with `MPI_Finalize`.
//!
//! A rank without it would make the host's collectives against ours, and both would wait for ever.
//! Only here can that be told from a slow rank, since the hosts' `MPI_Init` brings all ranks together.

use std::ffi::c_int;
use std::ptr::without_provenance_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::host::{Handle, Host, ask};
use crate::mode::{Mode, SETUP};
use crate::{Inside, comms, messages, own, progress, report, say, slots};

/// Each rank adds it. Any other sum has met a non-blocking call of a rank that lacks the library.
const ANSWER: u64 = 0x007a_636f_6c6c;

fn patience(size: c_int) -> Duration {
    let given = SETUP.settings.iter().find_map(zcoll::Settings::startup_timeout);
    given.unwrap_or(Duration::from_secs(10 + size as u64 / 100))
}

/// How many ranks keep figures, if all answer in time.
fn all_answer(host: &Host, world: Handle, size: c_int, limit: Duration) -> Option<u64> {
    // The host may use these for as long as the request is unfinished.
    let (own, sum, request) = Box::leak(Box::new(([ANSWER, SETUP.keeps_stats.into()], [0u64; 2], 0 as Handle)));
    let (own, sum, request) = (std::ptr::from_mut(own), std::ptr::from_mut(sum), std::ptr::from_mut(request).cast());
    let (start, no_status) = (Instant::now(), without_provenance_mut(host.no_status));
    // SAFETY: the host is running, and the buffers and the request are never freed.
    unsafe {
        (host.mpi.Iallreduce)(own.cast(), sum.cast(), 2, host.handle("UINT64_T"), host.handle("SUM"), world, request);
        while ask(|is_done| (host.mpi.Test)(request, is_done, no_status)) == Some(0) {
            if start.elapsed() > limit {
                return None;
            }
            std::thread::yield_now();
        }
        ((*sum)[0] == ANSWER.wrapping_mul(size as u64)).then_some((*sum)[1])
    }
}

/// Passes on the code of the host's start, unless it ends the job. One form of starting may call the other.
pub fn after_start(code: c_int) -> c_int {
    if let Some(host) = (code == 0).then(Host::start).flatten().filter(|_| SETUP.mode != Mode::Off) {
        let world = host.comm_world;
        // SAFETY: the host is running.
        let size = ask(|size| unsafe { (host.mpi.Comm_size)(world, size) }).unwrap_or(1);
        let limit = patience(size);
        let counting = all_answer(host, world, size, limit);
        report::IS_OF_ALL.store(counting == Some(size as u64), Relaxed);
        if counting.is_none() {
            say(format_args!(
                "this library is on only some ranks: not all {size} answered within {} s of MPI_Init. Give every \
                 rank the same LD_PRELOAD and ZCOLL_MPI, or if they have them, set ZCOLL_STARTUP_TIMEOUT",
                limit.as_secs()
            ));
            // A launcher may drop what it has yet to read when the job ends.
            std::thread::sleep(Duration::from_millis(200));
            // SAFETY: the host is running.
            unsafe { (host.mpi.Abort)(world, 1) };
        }
        own::start(host);
        slots::start(host);
        // SAFETY: every rank is here.
        Inside::enter().into_iter().for_each(|_inside| unsafe { comms::start(host) });
    }
    code
}

/// Gives the host back its handles. Later calls go straight to it.
///
/// The progress thread goes on with buffered and freed sends until every rank is here, when none can still want one.
pub fn stop(host: &'static Host) {
    own::meet(host);
    messages::orphans::sweep(host, usize::MAX);
    host.stop();
    report::gather(host);
    progress::finish(host);
    slots::finish(host);
    own::finish(host, messages::probes::take_spare_handles());
}

/// The program's callbacks may still make calls while the host finalises. So this library stops after them, or
/// afterwards if a session keeps the host from getting that far.
pub fn finalise(on_host: impl FnOnce() -> c_int) -> c_int {
    let (is_first, code) = (Host::get().is_some_and(comms::is_first_in_world), on_host());
    Host::get().into_iter().for_each(stop);
    comms::leave_all();
    if is_first {
        report::print();
    }
    code
}
