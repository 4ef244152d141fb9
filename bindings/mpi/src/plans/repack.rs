//! A built-in op on a derived type, when the call goes to the host. The host would refuse that, so it gets packed copies.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::mem::transmute;
use std::ptr::without_provenance_mut;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use zcoll::{Error, Primitive, Result};

use super::plan::{Plan, fail};
use crate::calls::call::{Call, Form, Kind, Shape};
use crate::calls::mode::SETUP;
use crate::data::copies::Copies;
use crate::data::import;
use crate::data::operand::{Operand, rooms};
use crate::data::types::Type;
use crate::host::place::Place;
use crate::host::{Handle, Host, Pointer, ask, handle_at, loaded};
use crate::observed::{self, Object};

/// What a call of the host's works on.
struct Packed {
    copies: Box<Copies>,
    /// The counts of a `Reduce_scatter`, in both widths.
    counts: (Vec<i64>, Vec<c_int>),
    /// Whether the program has yet to get the result.
    is_running: bool,
    call: (Kind, Handle),
    form: Form,
}

// SAFETY: only the thread that the program lets complete or start the request has it.
unsafe impl Send for Packed {}

/// By the host's request.
static TABLE: Mutex<BTreeMap<Handle, Packed>> = Mutex::new(BTreeMap::new());
static COUNT: AtomicUsize = AtomicUsize::new(0);

/// Makes a call on the host. A request's handle is stored at `out`.
pub unsafe fn run(
    host: &'static Host,
    call: &Call,
    (form, out): (Form, Pointer),
    as_given: &dyn Fn() -> c_int,
) -> c_int {
    // SAFETY: the program's promises.
    let on_host = || unsafe { run_in_any_form(host, call, (form, out), as_given) };
    match form {
        Form::Started => observed::call(on_host),
        _ => observed::meet(call.kind.name(), Object::Comm(call.comm), on_host),
    }
}

unsafe fn run_in_any_form(
    host: &'static Host,
    call: &Call,
    (form, out): (Form, Pointer),
    as_given: &dyn Fn() -> c_int,
) -> c_int {
    let (Some(_), Shape::Even(_, of) | Shape::Counted(_, of)) = (call.op, call.send.1) else { return as_given() };
    // SAFETY: the program's promises.
    unsafe {
        let is_derived = SETUP.admits(call.kind).is_ok() && Type::find(host, of).is_some_and(|of| !of.is_predefined);
        let (place, rooms) = (is_derived.then(|| Place::read(host, call.comm)).flatten(), &mut rooms());
        let plan = place.as_ref().and_then(|place| Plan::new(host, call, place, rooms).ok());
        match plan.and_then(|plan| Some((plan, plan.reduction?.primitive()?))) {
            Some((plan, primitive)) => run_packed(host, call, (form, out), plan, primitive)
                .unwrap_or_else(|error| fail(host, (call.kind, call.comm), form, error)),
            None => as_given(),
        }
    }
}

unsafe fn run_packed(
    host: &'static Host,
    call: &Call,
    (form, out): (Form, Pointer),
    plan: Plan,
    primitive: Primitive,
) -> Result<c_int> {
    let lacks = |what| Error::Argument(format!("the host has no {what} for this reduction; set ZCOLL_MPI=on"));
    let numbers = |side: Operand| side.blocks().iter().map(|block| (block.len() / primitive.size()) as i64).collect();
    let whole = plan.input.unwrap_or(plan.output);
    let counts: Vec<i64> = numbers(if call.kind == Kind::ReduceScatterBlock { plan.output } else { whole });
    let narrow = counts.iter().map(|&count| count.try_into().ok()).collect::<Option<Vec<c_int>>>();
    let (is_wide, mut name) = (narrow.is_none(), call.kind.name_as(form));
    name[..1].make_ascii_uppercase();
    let function = loaded::function(&(name + if is_wide { "_c" } else { "" })).ok_or_else(|| lacks("large counts"))?;

    // SAFETY: the program's promises. Each of these functions takes up to nine integers or pointers, and ignores more.
    unsafe {
        let copies = Copies::new(host, primitive, [plan.input, Some(plan.output)], plan.writes)?;
        let (counts, is_running) = ((counts, narrow.unwrap_or_default()), form != Form::Persistent);
        let mut packed = Packed { copies, counts, is_running, call: (call.kind, call.comm), form };
        let [from, to] = packed.copies.addresses();
        let count = match call.kind {
            Kind::ReduceScatter if is_wide => packed.counts.0.as_ptr().expose_provenance(),
            Kind::ReduceScatter => packed.counts.1.as_ptr().expose_provenance(),
            _ => packed.counts.0[0] as usize,
        };
        let of = import::named(host, primitive).ok_or_else(|| lacks("type"))?;
        let mut words = vec![from.unwrap_or(host.in_place), to.unwrap_or(0), count, of, call.op.unwrap_or(0)];
        words.extend((call.kind == Kind::Reduce).then_some(call.root as usize));
        words.push(call.comm);
        words.extend((form == Form::Persistent).then(|| host.handle("INFO_NULL")));
        words.resize(9, out.expose_provenance());
        type Function =
            unsafe extern "C-unwind" fn(usize, usize, usize, usize, usize, usize, usize, usize, usize) -> c_int;
        let [a, b, c, d, e, f, g, h, i] = std::array::from_fn(|index| words[index]);
        let code = transmute::<Pointer, Function>(function)(a, b, c, d, e, f, g, h, i);
        match form {
            _ if code != 0 => {}
            Form::Blocking => packed.copies.deliver(host)?,
            _ => {
                let held = packed.copies.hold_types(host);
                TABLE.lock().insert(handle_at(out, 0), packed);
                COUNT.fetch_add(1, Relaxed);
                held?
            }
        }
        Ok(code)
    }
}

/// Does something with a list of requests, and keeps the program's buffers in step with any that have copies.
#[inline]
pub unsafe fn around(list: Pointer, len: c_int, starts: bool, work: impl FnOnce() -> c_int) -> c_int {
    match Host::found().filter(|_| COUNT.load(Relaxed) > 0 && !list.is_null()) {
        // SAFETY: the program's promises.
        Some(host) => unsafe { keep_in_step(host, list, len.max(0) as usize, starts, work) },
        None => work(),
    }
}

#[cold]
unsafe fn keep_in_step(host: &Host, list: Pointer, len: usize, starts: bool, work: impl FnOnce() -> c_int) -> c_int {
    let report = |it: &Packed, outcome: Result<()>| outcome.err().map(|error| fail(host, it.call, it.form, error));
    // SAFETY: the program's promises.
    unsafe {
        // They leave the table meanwhile, since another thread can be given a handle that the host has freed.
        let take = |index| TABLE.lock().remove_entry(&handle_at(list, index)).map(|found| (index, found));
        let (mut ours, mut failure): (Vec<_>, _) = ((0..len).filter_map(take).collect(), None);
        for (_, (_, packed)) in ours.iter_mut().filter(|(_, (_, packed))| starts && !packed.is_running) {
            let outcome = packed.copies.refill(host);
            (packed.is_running, failure) = (true, failure.or(report(packed, outcome)));
        }
        let code = work();
        for (index, (handle, mut packed)) in ours {
            let (is_freed, no_status) = (handle_at(list, index) != handle, without_provenance_mut(host.no_status));
            let is_over = || ask(|flag| (host.mpi.Request_get_status)(handle, flag, no_status)) != Some(0);
            if packed.is_running && !starts && (is_freed || is_over()) {
                (packed.is_running, failure) = (false, failure.or(report(&packed, packed.copies.deliver(host))));
            }
            if is_freed {
                COUNT.fetch_sub(1, Relaxed);
            } else {
                TABLE.lock().insert(handle, packed);
            }
        }
        failure.unwrap_or(code)
    }
}

/// Drops the copies of a request that the host will never start.
pub fn forget(handle: Handle) {
    let packed = TABLE.lock().remove(&handle);
    COUNT.fetch_sub(packed.is_some().into(), Relaxed);
}
