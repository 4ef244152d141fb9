//! Whether a call runs on zcoll or on the host, and the course of a blocking one.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::time::Instant;

use parking_lot::Mutex;
use zcoll::{Error, Result};

use crate::calls::call::{Call, Form, Shape};
use crate::calls::mode::{Mode, SETUP};
use crate::calls::reason::Reason;
use crate::calls::stats::{self, Outcome, Row};
use crate::comms::{self, Attached, Making};
use crate::data::operand::rooms;
use crate::data::ops;
use crate::data::types::Type;
use crate::host::inside::Inside;
use crate::host::place::Place;
use crate::host::{Handle, Host, Pointer, handle_at};
use crate::plans::plan::{Plan, fail};
use crate::plans::{repack, verify};
use crate::say::say;
use crate::transfers::orphans;

/// A call's code. The error is boxed so that this stays in registers: a copy in memory would wait for the stores that have
/// just gone to another core.
pub type Code = Result<c_int, Box<Error>>;

/// By which transport a call was taken and how it went, or why it was not.
type Taken = Result<(&'static str, Code), Reason>;

/// A blocking call has no request to store.
const BLOCKING: (Form, Pointer) = (Form::Blocking, std::ptr::null_mut());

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
pub unsafe fn account(
    host: &'static Host,
    call: &Call,
    (form, out): (Form, Pointer),
    on_host: &dyn Fn() -> c_int,
    take: impl FnOnce() -> Taken,
) -> Code {
    let start = SETUP.keeps_stats.then(Instant::now);
    let taken = match SETUP.admits(call.kind) {
        Ok(()) => take(),
        Err(why) => Err(why),
    };
    let (outcome, result) = match taken {
        Ok((transport, result)) => (Outcome::Handled(transport), result),
        // Not every collective of the hosts' checks this, and one that went ahead would wait for ranks that are in zcoll.
        Err(why @ Reason::Uncommitted) => {
            (Outcome::Passed(why), Ok(host.raise_code(call.comm, host.constant("ERR_TYPE") as c_int)))
        }
        // SAFETY: the program's promises.
        Err(why) => (Outcome::Passed(why), Ok(unsafe { repack::run(host, &Call { ..*call }, (form, out), on_host) })),
    };
    if let Some(start) = start {
        // SAFETY: the program's promises.
        unsafe { count(host, *call, (form, out), outcome, matches!(result, Ok(0)), start) };
    }
    result
}

/// Names the op and the type of a reduction that zcoll lacks. A program's own names for its types are left out.
unsafe fn lacking(host: &Host, call: &Call) -> Option<Outcome> {
    static NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let kept = |name: String| {
        let mut names = NAMES.lock();
        names
            .get(&*name)
            .copied()
            .unwrap_or_else(|| Some(&*name.leak()).inspect(|it| _ = names.insert(it)).unwrap_or_default())
    };
    let (Shape::Even(_, of) | Shape::Counted(_, of)) = call.send.1 else { return None };
    // SAFETY: the call's plan has found the type valid.
    let of = unsafe {
        Type::find(host, of)
            .filter(|of| of.is_predefined)
            .and_then(|of| host.name_of(host.mpi.Type_get_name, of.handle))
    };
    let op = ops::name_of(host, call.op?).map_or("the program's op", |name| kept(format!("MPI_{name}")));
    Some(Outcome::Lacking(op, of.map_or("a derived type", kept)))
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
    let time = start.elapsed();
    // SAFETY: the program's promises, which the call has borne out.
    unsafe {
        let named = (outcome == Outcome::Passed(Reason::Op)).then(|| lacking(host, &call)).flatten();
        let row = Row::Call(call.kind, form, named.unwrap_or(outcome));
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

/// Makes a blocking collective call.
#[inline(always)]
pub unsafe fn run(call: &Call, on_host: &dyn Fn() -> c_int) -> c_int {
    let Some((inside, host)) = Inside::enter() else { return on_host() };
    // SAFETY: the program's promises, one of which is that no other thread is in a collective on the communicator.
    let result = unsafe {
        account(
            host,
            call,
            BLOCKING,
            on_host,
            #[inline(always)]
            || take(host, call, on_host),
        )
    };
    drop(inside);
    orphans::sweep_some(host);
    result.unwrap_or_else(|error| fail(host, (call.kind, call.comm), Form::Blocking, *error))
}

/// Runs a blocking call on zcoll, unless there is a reason why not. A call that comes again is not planned again.
#[inline(always)]
unsafe fn take(host: &'static Host, call: &Call, on_host: &dyn Fn() -> c_int) -> Taken {
    // SAFETY: as for `run`.
    unsafe {
        let Attached { place, state, repeats, transport, .. } = comms::find(host, call.comm)?;
        if let Some(kept) = repeats.find(host, call, place, state) {
            return Ok((*transport, state.comm.repeat(kept).map(|()| 0).map_err(Box::new)));
        }
        let rooms = &mut rooms();
        let plan = Plan::new(host, call, place, rooms)?;
        let outcome = match SETUP.mode {
            Mode::Profile => return Err(Reason::Profile),
            Mode::Verify => {
                let call = *call;
                verify::run(host, plan, state, &|| repack::run(host, &call, BLOCKING, on_host)).map_err(Box::new)
            }
            Mode::On | Mode::Off => plan.run(host, state).map(|()| 0).map_err(Box::new),
        };
        Ok((*transport, outcome))
    }
}
