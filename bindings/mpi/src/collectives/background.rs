//! Makes the requests of non-blocking and persistent calls.

use std::ffi::c_int;
use std::sync::Arc;

use zcoll::{Comm, Result};

use super::dispatch::account;
use crate::calls::call::{Call, Form};
use crate::calls::mode::{Mode, SETUP};
use crate::calls::reason::Reason;
use crate::calls::stats::{Outcome, Row};
use crate::comms::{self, Attached};
use crate::data::copies::Copies;
use crate::data::operand::rooms;
use crate::data::ops::Reduction;
use crate::host::handler::Handler;
use crate::host::inside::Inside;
use crate::host::{Host, Pointer, handle_at, set_handle_at, zcoll_host_is_open_mpi};
use crate::plans::plan::{CallState, Plan, fail};
use crate::plans::repack;
use crate::requests::request::{Collective, Phase, Request, TakenCall, Work};
use crate::requests::slots::{self, Slot};

/// A rank may sit in one of the host's calls while its peers need it, so only the progress thread can be counted on.
#[inline]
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
    (handler, transport): (&Arc<Handler>, &'static str),
    (request, copies): (Request, Option<Box<Copies>>),
    own_comm: Option<Comm>,
) -> Result<TakenCall> {
    let (form, phase) =
        if own_comm.is_some() { (Form::Persistent, Phase::Inactive) } else { (Form::Started, Phase::Running) };
    let (row, handler) = (Row::Call(plan.kind, form, Outcome::Handled(transport)), handler.clone());
    let mut call = Box::new(Collective { request, copies, own_comm, handler, row, bytes: plan.len() });
    // SAFETY: the handles are still valid.
    call.copies.iter_mut().try_for_each(|copies| unsafe { copies.hold_types(host) })?;
    Ok(TakenCall { work: Work::Collective(call), phase })
}

/// The host's file layer may start a call from within any of its waits. So that all ranks decide alike, this one is
/// taken even if the thread is in this library already.
#[inline(always)]
pub unsafe fn start(call: &Call, out: Pointer, on_host: &dyn Fn() -> c_int) -> c_int {
    let Some(host) = Host::get() else { return on_host() };
    // SAFETY: the program's promises, one of which is that no other thread is in a collective on the communicator.
    let result = unsafe {
        account(
            host,
            call,
            (Form::Started, out),
            on_host,
            #[inline(always)]
            || {
                let (Attached { place, state: CallState { comm, parts }, handler, transport, .. }, rooms) =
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
                        set_handle_at(out, 0, slots::finished());
                        return Ok(0);
                    }
                    let mut entry = entry(host, plan, (handler, transport), made, None)?;
                    if let Some(Err(error)) = outcome {
                        entry.phase = Phase::Done(Some(error.into()));
                    }
                    Ok(Slot::take(host)?.fill(entry, out))
                });
                Ok((*transport, code.map_err(Box::new)))
            },
        )
    };
    result.unwrap_or_else(|error| fail(host, (call.kind, call.comm), Form::Started, *error))
}

/// On Open MPI the handle is that of the host's own persistent call, since the Fortran layer writes into what it stands
/// for. MPICH gets another, since its `MPI_Waitall` hangs on a persistent collective that has never been started.
pub unsafe fn init(call: &Call, out: Pointer, on_host: &dyn Fn() -> c_int) -> c_int {
    let Some((inside, host)) = Inside::enter() else { return on_host() };
    // SAFETY: the program's promises, one of which is that no other thread is in a collective on the communicator.
    let result = unsafe {
        account(host, call, (Form::Persistent, out), on_host, || {
            let (Attached { place, state, handler, transport, .. }, rooms) =
                (comms::find(host, call.comm)?, &mut rooms());
            let plan = admit_to_background(Plan::new(host, call, place, rooms)?, out)?;
            let prepared = state.comm.dup().and_then(|comm| {
                let made = plan.make(host, &mut state.parts, |call| comm.prepare([], |[]| Ok(call)))?;
                entry(host, plan, (handler, transport), made, Some(comm))
            });
            let for_a_handle = || {
                let code = repack::run(host, call, (Form::Persistent, out), on_host);
                (code == 0).then(|| repack::forget(handle_at(out, 0)));
                code
            };
            let made = prepared.and_then(|entry| match for_a_handle() {
                0 if zcoll_host_is_open_mpi != 0 => Ok(Slot::enter(handle_at(out, 0), true).fill(entry, out)),
                0 => {
                    (host.mpi.Request_free)(out);
                    Ok(Slot::take(host)?.fill(entry, out))
                }
                code => Ok(code),
            });
            Ok((*transport, made.map_err(Box::new)))
        })
    };
    drop(inside);
    result.unwrap_or_else(|error| fail(host, (call.kind, call.comm), Form::Persistent, *error))
}
