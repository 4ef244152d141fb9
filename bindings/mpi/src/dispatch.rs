//! Whether a call runs on zcoll or on the host, in each of its three forms.

use std::ffi::c_int;
use std::sync::Arc;
use std::time::Instant;

use zcoll::{Comm, Result};

use crate::call::{Call, Form, Kind};
use crate::comms::{self, Attached, Making, Place, State};
use crate::copies::Copies;
use crate::host::{Handle, Host, Pointer, handle_at, set_handle_at, zcoll_host_is_open_mpi};
use crate::mode::{Mode, SETUP};
use crate::operand::Room;
use crate::ops::Reduction;
use crate::plan::Plan;
use crate::requests::{self, Entry, Phase, Request};
use crate::stats::{self, Outcome, Reason, Row};
use crate::{Inside, say, verify};

/// By which transport a call was taken and how it went, or why it was not.
type Taken = Result<(&'static str, Result<c_int>), Reason>;

/// Passes on the code with which the host has made `new` out of `parent`.
pub unsafe fn after_making(code: c_int, making: Making, parent: Handle, new: Pointer) -> c_int {
    let Some((inside, host)) = (code == 0 && SETUP.mode != Mode::Off).then(Inside::enter).flatten() else {
        return code;
    };
    // SAFETY: the program's promises, and the host has stored a handle.
    let outcome = unsafe { comms::adopt(host, making, parent, handle_at(new, 0)) };
    drop(inside);
    outcome.map(|()| code).unwrap_or_else(|error| {
        say(format_args!("the MPI call comm_dup has failed: {error}"));
        host.raise(parent)
    })
}

/// Gives the host what `take` leaves, counts the call, and returns its code. A request's handle is stored at `out`.
#[inline(always)]
unsafe fn account(
    host: &Host,
    call: &Call,
    (form, out): (Form, Pointer),
    on_host: &dyn Fn() -> c_int,
    take: impl FnOnce() -> Taken,
) -> Result<c_int> {
    let start = SETUP.keeps_stats.then(Instant::now);
    let taken = match SETUP.admits(call.kind) {
        Ok(()) => take(),
        Err(why) => Err(why),
    };
    let (outcome, result) = match taken {
        Ok((transport, result)) => (Outcome::Handled(transport), result),
        Err(why) => (Outcome::Passed(why), Ok(on_host())),
    };
    if let Some(start) = start {
        // SAFETY: the program's promises.
        unsafe { count(host, *call, (form, out), outcome, matches!(result, Ok(0)), start) };
    }
    result
}

#[cold]
unsafe fn count(
    host: &Host,
    call: Call,
    (form, out): (Form, Pointer),
    outcome: Outcome,
    is_made: bool,
    start: Instant,
) {
    let (row, time) = (Row::Call(call.kind, form, outcome), start.elapsed());
    // SAFETY: the program's promises, which the call has borne out.
    unsafe {
        let measure = || Some(Plan::without_op(host, &call, &Place::read(host, call.comm)?, &mut rooms()).ok()?.len());
        let bytes = is_made.then(measure).flatten().unwrap_or(0);
        // A persistent call counts each time that it is started.
        let calls = usize::from(form != Form::Persistent);
        stats::record(row, calls, calls * bytes, time);
        if is_made && form != Form::Blocking && matches!(outcome, Outcome::Passed(_)) {
            stats::watch(handle_at(out, 0), row, bytes);
        }
    }
}

#[inline(always)]
fn rooms() -> [Room; 2] {
    [Room::new(), Room::new()]
}

#[cold]
fn fail(host: &Host, (kind, comm): (Kind, Handle), form: Form, error: zcoll::Error) -> c_int {
    say(format_args!("the MPI call {} has failed: {error}", kind.name_as(form)));
    host.raise(comm)
}

/// Carries out a call's plan, if nothing is to be counted, checked or copied. With `None` nothing has been sent.
///
/// Each export has its own copy, from which the compiler drops what is for other kinds and shapes.
#[inline(always)]
unsafe fn run_plainly(host: &'static Host, call: &Call) -> Option<Result<c_int>> {
    if !SETUP.takes_plainly(call.kind) {
        return None;
    }
    // SAFETY: the program's promises.
    unsafe {
        let (Attached { place, state: State { comm, parts }, .. }, rooms) =
            (comms::find(host, call.comm).ok()?, &mut rooms());
        Plan::new(host, call, place, rooms).ok()?.make_in_place(
            host,
            parts,
            #[inline(always)]
            |call| comm.run(call).map(|_| 0),
        )
    }
}

#[inline(always)]
pub unsafe fn run(call: &Call, on_host: &dyn Fn() -> c_int) -> c_int {
    let Some((inside, host)) = Inside::enter() else { return on_host() };
    // SAFETY: the program's promises, one of which is that no other thread is in a collective on the communicator.
    let result = unsafe { run_plainly(host, call).unwrap_or_else(|| run_anyhow(host, &Call { ..*call }, on_host)) };
    drop(inside);
    result.unwrap_or_else(|error| fail(host, (call.kind, call.comm), Form::Blocking, error))
}

#[inline(never)]
unsafe fn run_anyhow(host: &'static Host, call: &Call, on_host: &dyn Fn() -> c_int) -> Result<c_int> {
    // SAFETY: as for `run`.
    unsafe {
        account(host, call, (Form::Blocking, std::ptr::null_mut()), on_host, || {
            let (Attached { place, state, transport, .. }, rooms) = (comms::find(host, call.comm)?, &mut rooms());
            let plan = Plan::new(host, call, place, rooms)?;
            match SETUP.mode {
                Mode::Profile => Err(Reason::Profile),
                Mode::Verify => Ok((*transport, verify::run(host, plan, state, on_host))),
                _ => Ok((*transport, plan.run(host, state).map(|()| 0))),
            }
        })
    }
}

/// A rank may sit in one of the host's calls while its peers need it, so only the progress thread can be counted on.
#[inline(always)]
fn admit_to_background(plan: Plan, out: Pointer) -> Result<Plan, Reason> {
    match SETUP.mode {
        _ if out.is_null() => Err(Reason::Arguments),
        _ if !SETUP.has_progress => Err(Reason::NoProgress),
        _ if matches!(plan.reduction, Some(Reduction::ProgramsOwn(..))) => Err(Reason::OwnOp),
        Mode::Profile => Err(Reason::Profile),
        Mode::Verify => Err(Reason::Verify),
        _ => Ok(plan),
    }
}

/// Keeps a request, and the copies that have to outlast it.
unsafe fn entry(
    host: &'static Host,
    plan: Plan,
    (comm, transport): (&Arc<Handle>, &'static str),
    (request, copies): (Request, Option<Box<Copies>>),
    own_comm: Option<Box<Comm>>,
) -> Result<Box<Entry>> {
    let (form, phase) =
        if own_comm.is_some() { (Form::Persistent, Phase::Inactive) } else { (Form::Started, Phase::Running) };
    let (row, comm) = (Row::Call(plan.kind, form, Outcome::Handled(transport)), Arc::downgrade(comm));
    let mut entry = Box::new(Entry { request, copies, own_comm, comm, row, bytes: plan.len(), phase });
    // SAFETY: the handles are still valid.
    entry.copies.iter_mut().try_for_each(|copies| unsafe { copies.hold_types(host) })?;
    Ok(entry)
}

/// The host's file layer may start a call from within any of its waits. So that all ranks decide alike, this one is
/// taken even if the thread is in this library already.
#[inline(always)]
pub unsafe fn start(call: &Call, out: Pointer, on_host: &dyn Fn() -> c_int) -> c_int {
    let Some(host) = Host::get() else { return on_host() };
    // SAFETY: as for `run`.
    let result = unsafe {
        account(
            host,
            call,
            (Form::Started, out),
            on_host,
            #[inline(always)]
            || {
                let (Attached { place, state: State { comm, parts }, handle, transport, .. }, rooms) =
                    (comms::find_at_once(host, call.comm)?, &mut rooms());
                let plan = admit_to_background(Plan::new(host, call, place, rooms)?, out)?;
                let made = plan.make(
                    host,
                    parts,
                    #[inline(always)]
                    |call| comm.start([], |[]| Ok(call)),
                );
                let code = made.and_then(|mut made: (Request, _)| {
                    let outcome = (made.1.is_none() && made.0.is_finished()).then(|| made.0.wait());
                    if let Some(Ok(_)) = outcome {
                        return Ok(requests::finished(host, out));
                    }
                    let mut entry = entry(host, plan, (handle, transport), made, None)?;
                    if let Some(Err(error)) = outcome {
                        entry.phase = Phase::Done(Some(error.into()));
                    }
                    set_handle_at(out, 0, requests::insert(host, None, entry)?);
                    Ok(0)
                });
                Ok((*transport, code))
            },
        )
    };
    result.unwrap_or_else(|error| fail(host, (call.kind, call.comm), Form::Started, error))
}

/// On Open MPI the handle is that of the host's own persistent call, since the Fortran layer writes into what it stands
/// for. MPICH gets another, since its `MPI_Waitall` hangs on a persistent collective that has never been started.
pub unsafe fn init(call: &Call, out: Pointer, on_host: &dyn Fn() -> c_int) -> c_int {
    let Some((inside, host)) = Inside::enter() else { return on_host() };
    // SAFETY: as for `run`.
    let result = unsafe {
        account(host, call, (Form::Persistent, out), on_host, || {
            let (Attached { place, state, handle, transport, .. }, rooms) =
                (comms::find(host, call.comm)?, &mut rooms());
            let plan = admit_to_background(Plan::new(host, call, place, rooms)?, out)?;
            let prepared = state.comm.dup().and_then(|comm| {
                let made = plan.make(host, &mut state.parts, |call| comm.prepare([], |[]| Ok(call)))?;
                entry(host, plan, (handle, transport), made, Some(comm.into()))
            });
            let made = prepared.and_then(|entry| match on_host() {
                0 if zcoll_host_is_open_mpi != 0 => requests::insert(host, Some(handle_at(out, 0)), entry).map(|_| 0),
                0 => {
                    (host.mpi.Request_free)(out);
                    requests::insert(host, None, entry).map(|handle| set_handle_at(out, 0, handle)).map(|()| 0)
                }
                code => Ok(code),
            });
            Ok((*transport, made))
        })
    };
    drop(inside);
    result.unwrap_or_else(|error| fail(host, (call.kind, call.comm), Form::Persistent, error))
}
