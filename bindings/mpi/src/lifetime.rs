//! Starting with `MPI_Init`, which finds out whether every rank has this library, and stopping with `MPI_Finalize`.
//!
//! A rank without it would make the host's collectives against ours, and both would wait for ever.
//! Only here can that be told from a slow rank, since the hosts' `MPI_Init` brings all ranks together.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::calls::mode::{Mode, SETUP};
use crate::calls::report;
use crate::host::inside::Inside;
use crate::host::{Host, ask, own, progress};
use crate::observed::{self, Object};
use crate::requests::slots;
use crate::say::say;
use crate::transfers::orphans;
use crate::{comms, messages};

/// Each rank adds it. Any other sum has met a non-blocking call of a rank that lacks the library.
const ANSWER: u64 = 0x007a_636f_6c6c;
/// At the end, the ranks move their messages on for rounds of this length. After so many rounds in which nothing has been
/// under way anywhere, what is left can never be matched.
const LAST_ROUNDS: (Duration, u32) = (Duration::from_millis(2), 10);

fn patience(size: c_int) -> Duration {
    let given = SETUP.settings.iter().find_map(zcoll::Settings::startup_timeout);
    given.unwrap_or(Duration::from_secs(10 + size as u64 / 100))
}

/// Passes on the code of the host's start, unless it ends the job. One form of starting may call the other.
pub fn after_start(code: c_int) -> c_int {
    if let Some(host) = (code == 0).then(Host::start).flatten().filter(|_| SETUP.mode != Mode::Off) {
        let world = host.comm_world;
        // SAFETY: the host is running.
        let size = ask(|size| unsafe { (host.mpi.Comm_size)(world, size) }).unwrap_or(1);
        let limit = patience(size);
        zcoll::log_to_stderr();
        let sums = own::sum_over(host, world, [ANSWER, SETUP.keeps_stats.into()], limit);
        let counting = sums.filter(|sums| sums[0] == ANSWER.wrapping_mul(size as u64)).map(|sums| sums[1]);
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
        Inside::enter().into_iter().for_each(|_inside| unsafe { comms::start(host, stop) });
    }
    code
}

/// Collective: waits until every rank is here, and the messages that have no request have arrived.
fn see_messages_through(host: &Host) {
    let left = || orphans::sweep(host, usize::MAX) as u64;
    let mut sums = observed::meet("MPI_Finalize", Object::Comm(host.comm_world), || own::sum(host, [left(), 1]));
    let mut quiet = 0;
    while let Some([(1..), busy]) = sums.filter(|_| quiet < LAST_ROUNDS.1) {
        let (start, mut is_busy) = (Instant::now(), false);
        while start.elapsed() < LAST_ROUNDS.0 {
            is_busy |= !observed::call(comms::are_at_rest);
            std::thread::yield_now();
        }
        (quiet, sums) = (if busy == 0 { quiet + 1 } else { 0 }, own::sum(host, [left(), is_busy.into()]));
    }
}

/// Gives the host back its handles. Later calls go straight to it.
pub fn stop(host: &'static Host) {
    see_messages_through(host);
    observed::show_to(None);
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
