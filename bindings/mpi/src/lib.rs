//! Runs the blocking collectives of an unmodified MPI program on zcoll. `docs/mpi.md` is the manual.
//!
//! Whatever is decided about a call is decided alike on all its ranks. So a call goes to the host
//! only for its kind, its communicator, or a reduction's op and type, and never for a layout.
//!
//! The program's promises to MPI are the contract of every `unsafe` function here: handles are
//! valid, and buffers and arrays are as long as their counts and types say.

mod call;
mod comms;
mod direct;
mod exports;
mod host;
mod import;
mod loaded;
mod mode;
mod narrow;
mod operand;
mod ops;
mod pack;
mod plan;
mod progress;
mod roll_call;
mod stats;
mod types;
mod verify;

use std::cell::Cell;
use std::ffi::c_int;
use std::io::Write;

use self::call::Call;
use self::host::Host;
use self::mode::{Mode, SETUP};
use self::plan::Plan;
use self::stats::{Outcome, Reason};

fn say(text: impl std::fmt::Display) {
    // A closed standard error is no reason to fail the job.
    let _ = std::io::stderr().write_all(format!("zcoll: {text}\n").as_bytes());
}

thread_local! {
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Held while a thread is in this library. What the host calls meanwhile goes straight back to it.
struct Inside;

impl Inside {
    /// `None` if the call is none of our business.
    #[inline]
    fn enter() -> Option<(Self, &'static Host)> {
        let inside = (!IS_INSIDE.replace(true)).then(|| Self)?;
        Some((inside, Host::get()?))
    }
}

impl Drop for Inside {
    #[inline]
    fn drop(&mut self) {
        IS_INSIDE.set(false);
    }
}

/// Passes on the code with which the host has duplicated `parent` into `new`.
unsafe fn after_dup(code: c_int, parent: host::Handle, new: host::Pointer) -> c_int {
    let takes_calls = code == 0 && matches!(SETUP.mode, Mode::On | Mode::Verify);
    let Some((inside, host)) = takes_calls.then(Inside::enter).flatten() else { return code };
    // SAFETY: the program's promises, and the host has stored a handle.
    let outcome = unsafe { comms::inherit(host, parent, host::handle_at(new, 0)) };
    drop(inside);
    outcome.map(|()| code).unwrap_or_else(|error| {
        say(format_args!("the MPI call comm_dup has failed: {error}"));
        host.raise(parent)
    })
}

/// Runs a collective here, or by `on_host`.
#[inline]
unsafe fn dispatch(call: &Call, on_host: &dyn Fn() -> c_int) -> c_int {
    let Some((inside, host)) = Inside::enter() else { return on_host() };
    let start = SETUP.keeps_stats.then(std::time::Instant::now);
    // SAFETY: the program's promises.
    let (outcome, result) =
        unsafe { take(host, call, on_host) }.unwrap_or_else(|why| (Outcome::Passed(why), Ok(on_host())));
    start.into_iter().for_each(|start| stats::record(call.kind, outcome, start.elapsed()));
    drop(inside);
    result.unwrap_or_else(|error| {
        say(format_args!("the MPI call {} has failed: {error}", call.kind.name()));
        host.raise(call.comm)
    })
}

#[inline]
unsafe fn take(
    host: &'static Host,
    call: &Call,
    on_host: &dyn Fn() -> c_int,
) -> Result<(Outcome, zcoll::Result<c_int>), Reason> {
    SETUP.admits(call.kind)?;
    // SAFETY: the program's promises, one of which is that no other collective is running on the communicator.
    unsafe {
        let attached = comms::find(host, call.comm)?;
        if let (Mode::On, Some(state)) = (SETUP.mode, &mut attached.state)
            && let Some(result) = direct::run(host, call, &mut state.comm)
        {
            return Ok((Outcome::Handled(state.comm.fabric().name()), result.map(|()| 0)));
        }
        let plan = Plan::new(host, call, attached.rank, attached.size)?;
        let Some(state) = &mut attached.state else { return Err(Reason::Profile) };
        let result = match SETUP.mode {
            Mode::Verify => verify::run(host, &plan, state, on_host),
            _ => plan.run(host, state).map(|()| 0),
        };
        Ok((Outcome::Handled(state.comm.fabric().name()), result))
    }
}
