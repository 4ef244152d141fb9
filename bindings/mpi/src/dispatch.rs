//! Whether a call runs on zcoll or on the host, in each of its three forms.

use std::ffi::c_int;
use std::sync::Arc;
use std::time::Instant;

use zcoll::Result;

use crate::call::{Call, Form};
use crate::comms::{self, Attached, Making, Place};
use crate::host::{Handle, Host, Pointer, handle_at, set_handle_at, zcoll_host_is_open_mpi};
use crate::mode::{Mode, SETUP};
use crate::plan::Plan;
use crate::requests::{self, Entry, Phase};
use crate::stats::{self, Outcome, Reason, Row};
use crate::{Inside, direct, say, verify};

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
    let (outcome, result) = match SETUP.admits(call.kind).and_then(|()| take()) {
        Ok((transport, result)) => (Outcome::Handled(transport), result),
        Err(why) => (Outcome::Passed(why), Ok(on_host())),
    };
    if let Some(time) = start.map(|start| start.elapsed()) {
        let (row, is_made) = (Row::Call(call.kind, form, outcome), matches!(result, Ok(0)));
        // SAFETY: the program's promises, which the call has borne out.
        unsafe {
            let measure = || Plan::without_op(host, call, &Place::read(host, call.comm)?).ok();
            let bytes = is_made.then(measure).flatten().map_or(0, |plan| plan.len());
            // A persistent call counts each time that it is started.
            let calls = usize::from(form != Form::Persistent);
            stats::record(row, calls, calls * bytes, time);
            if is_made && form != Form::Blocking && matches!(outcome, Outcome::Passed(_)) {
                stats::watch(handle_at(out, 0), row, bytes);
            }
        }
    }
    result
}

#[cold]
fn fail(host: &Host, call: &Call, form: Form, error: zcoll::Error) -> c_int {
    say(format_args!("the MPI call {} has failed: {error}", call.kind.name_as(form)));
    host.raise(call.comm)
}

#[inline]
pub unsafe fn run(call: &Call, on_host: &dyn Fn() -> c_int) -> c_int {
    let Some((inside, host)) = Inside::enter() else { return on_host() };
    // SAFETY: the program's promises, one of which is that no other thread is in a collective on the communicator.
    let result = unsafe {
        account(host, call, (Form::Blocking, std::ptr::null_mut()), on_host, || {
            let Attached { place, state, .. } = comms::find(host, call.comm)?;
            let transport = state.comm.fabric().name();
            if let Some(result) = (SETUP.mode == Mode::On).then(|| direct::run(host, call, &mut state.comm)).flatten() {
                return Ok((transport, result.map(|()| 0)));
            }
            let plan = Plan::new(host, call, place)?;
            match SETUP.mode {
                Mode::Profile => Err(Reason::Profile),
                Mode::Verify => Ok((transport, verify::run(host, &plan, state, on_host))),
                _ => Ok((transport, plan.run(host, state).map(|()| 0))),
            }
        })
    };
    drop(inside);
    result.unwrap_or_else(|error| fail(host, call, Form::Blocking, error))
}

/// A rank may sit in one of the host's calls while its peers need it, so only the progress thread can be counted on.
#[inline]
unsafe fn plan_for_background(host: &'static Host, call: &Call, place: &Place, out: Pointer) -> Result<Plan, Reason> {
    // SAFETY: the program's promises.
    let plan = unsafe { Plan::new(host, call, place) }?;
    match SETUP.mode {
        _ if out.is_null() => Err(Reason::Arguments),
        _ if !SETUP.has_progress => Err(Reason::NoProgress),
        _ if plan.reduction.as_ref().is_some_and(|reduction| reduction.primitive.is_none()) => Err(Reason::OwnOp),
        Mode::Profile => Err(Reason::Profile),
        Mode::Verify => Err(Reason::Verify),
        _ => Ok(plan),
    }
}

#[inline]
unsafe fn entry(host: &'static Host, plan: &Plan, attached: &mut Attached, form: Form) -> Result<Box<Entry>> {
    let (state, mut copies) = (&mut attached.state, None);
    let own_comm = (form == Form::Persistent).then(|| state.comm.dup().map(Box::new)).transpose()?;
    // SAFETY: the program's promises, and the entry keeps the copies for longer than the request.
    let call = unsafe {
        let call = plan.bind(host, &mut state.parts, &mut copies)?;
        copies.iter_mut().for_each(|copies| copies.hold_types(host));
        call
    };
    let (request, phase) = match &own_comm {
        Some(comm) => (comm.prepare([], |[]| Ok(call)), Phase::Inactive),
        None => (state.comm.start([], |[]| Ok(call)), Phase::Running),
    };
    let (row, comm) =
        (Row::Call(plan.kind, form, Outcome::Handled(state.comm.fabric().name())), Arc::downgrade(&attached.handle));
    Ok(Box::new(Entry { request, copies, own_comm, comm, row, bytes: plan.len(), phase }))
}

/// The host's file layer may start a call from within any of its waits. So that all ranks decide alike, this one is
/// taken even if the thread is in this library already.
#[inline]
pub unsafe fn start(call: &Call, out: Pointer, on_host: &dyn Fn() -> c_int) -> c_int {
    let Some(host) = Host::get() else { return on_host() };
    // SAFETY: as for `run`.
    let result = unsafe {
        account(host, call, (Form::Started, out), on_host, || {
            let attached = comms::find_at_once(host, call.comm)?;
            let plan = plan_for_background(host, call, &attached.place, out)?;
            let handle = entry(host, &plan, attached, Form::Started).and_then(|it| requests::insert(host, None, it));
            Ok((attached.state.comm.fabric().name(), handle.map(|handle| set_handle_at(out, 0, handle)).map(|()| 0)))
        })
    };
    result.unwrap_or_else(|error| fail(host, call, Form::Started, error))
}

/// On Open MPI the handle is that of the host's own persistent call, since the Fortran layer writes into what it stands
/// for. MPICH gets another, since its `MPI_Waitall` hangs on a persistent collective that has never been started.
pub unsafe fn init(call: &Call, out: Pointer, on_host: &dyn Fn() -> c_int) -> c_int {
    let Some((inside, host)) = Inside::enter() else { return on_host() };
    // SAFETY: as for `run`.
    let result = unsafe {
        account(host, call, (Form::Persistent, out), on_host, || {
            let attached = comms::find(host, call.comm)?;
            let plan = plan_for_background(host, call, &attached.place, out)?;
            let made = entry(host, &plan, attached, Form::Persistent).and_then(|entry| match on_host() {
                0 if zcoll_host_is_open_mpi != 0 => requests::insert(host, Some(handle_at(out, 0)), entry).map(|_| 0),
                0 => {
                    (host.mpi.Request_free)(out);
                    requests::insert(host, None, entry).map(|handle| set_handle_at(out, 0, handle)).map(|()| 0)
                }
                code => Ok(code),
            });
            Ok((attached.state.comm.fabric().name(), made))
        })
    };
    drop(inside);
    result.unwrap_or_else(|error| fail(host, call, Form::Persistent, error))
}
