//! The course of a point-to-point call, in its three forms.
//!
//! The host's file layer makes such calls from within others. Since none may then go to the host, they are taken even
//! on a thread that is in this library already.

pub mod channels;
mod exchange;
pub mod orphans;
pub mod probes;

use std::ffi::c_int;
use std::sync::Arc;
use std::time::Instant;

use zcoll::{Claim, Error, Result};

use self::channels::Channel;
use self::exchange::Checked;
pub use self::exchange::{Exchange, Kept};
use crate::call::Form;
use crate::host::{Failure, Handle, Host, Pointer, handle_at, set_handle_at};
use crate::mode::SETUP;
use crate::requests::{Entry, Phase, Work};
use crate::slots::Slot;
use crate::stats::{self, Outcome, Reason, Row};

#[derive(Clone, Copy)]
pub struct Side {
    pub data: Pointer,
    pub count: i64,
    pub of: Handle,
    pub peer: c_int,
    pub tag: c_int,
}

/// How a call sends. A ready send is a standard one.
#[derive(Clone, Copy, PartialEq)]
pub enum Manner {
    Standard,
    Synchronous,
    /// From a copy of this library's own, so the buffer that the program attaches is never used.
    Buffered,
    /// From the buffer that it receives into.
    Replacing,
}

#[derive(Clone, Copy)]
pub struct Call {
    pub name: &'static str,
    pub comm: Handle,
    pub send: Option<Side>,
    pub manner: Manner,
    pub receive: Option<Side>,
    pub claim: Option<Claim>,
}

impl Call {
    #[inline(always)]
    pub fn named(name: &'static str, comm: Handle) -> Self {
        Self { name, comm, send: None, manner: Manner::Standard, receive: None, claim: None }
    }
}

/// A blocking call has its status at `out`, and another the room for its request.
#[inline(always)]
pub unsafe fn make(call: Call, (form, out): (Form, Pointer), on_host: &dyn Fn() -> c_int) -> c_int {
    let Some(host) = Host::get() else { return on_host() };
    // SAFETY: the program's promises.
    unsafe {
        let taken = channels::find(call.comm).and_then(|channel| carry(host, channel, &call, (form, out)));
        taken.unwrap_or_else(|why| pass(host, &Call { ..call }, (form, out), why, on_host))
    }
}

#[inline(always)]
unsafe fn carry(
    host: &'static Host,
    channel: &Arc<Channel>,
    call: &Call,
    (form, out): (Form, Pointer),
) -> Result<c_int, Reason> {
    let start = SETUP.keeps_stats.then(Instant::now);
    let row = Row::Message(call.name, Outcome::Handled(channel.transport));
    // SAFETY: the program's promises.
    unsafe {
        let checked = Checked::new(host, channel, call).filter(|_| form == Form::Blocking || !out.is_null());
        let checked = checked.ok_or(Reason::Arguments)?;
        let outcome = match form {
            Form::Blocking => checked.run(host, channel).map(|(status, is_cut)| {
                status.write(host, out);
                orphans::sweep_some(host);
                if is_cut { host.raise_code(truncation(host, channel)) } else { 0 }
            }),
            _ => request(host, channel, &checked, (form, out), row).map(|()| 0),
        };
        if let Some(start) = start {
            // A persistent call counts each time that it is started.
            let calls = usize::from(form != Form::Persistent);
            stats::record(row, calls, calls * checked.len(), start.elapsed());
        }
        Ok(outcome.unwrap_or_else(|error| fail(host, call.name, channel, error)))
    }
}

#[inline(always)]
unsafe fn request(
    host: &'static Host,
    channel: &Arc<Channel>,
    checked: &Checked,
    (form, out): (Form, Pointer),
    row: Row,
) -> Result<()> {
    let slot = Slot::take(host)?;
    // SAFETY: the program's promises, and the slot is this thread's.
    unsafe {
        let entry = match form {
            Form::Persistent => Kept::new(host, channel, *checked).map(|kept| {
                let work = Work::Messages(checked.unstarted(host), Some(kept));
                Entry { work, row, bytes: checked.len(), phase: Phase::Inactive }
            }),
            _ => checked.start(host, channel).map(|exchange| {
                slot.receive.set(exchange.receive());
                Entry { work: Work::Messages(exchange, None), row, bytes: 0, phase: Phase::Running }
            }),
        };
        std::ptr::write(slot.entry(), Some(entry.inspect_err(|_| _ = slot.give_back())?));
        set_handle_at(out, 0, slot.handle());
    }
    Ok(())
}

/// Gives a call to the host, and counts it.
#[inline(never)]
pub unsafe fn pass(
    host: &Host,
    call: &Call,
    (form, out): (Form, Pointer),
    why: Reason,
    on_host: &dyn Fn() -> c_int,
) -> c_int {
    if !SETUP.keeps_stats {
        return on_host();
    }
    let (code, time) = stats::timed(on_host);
    // SAFETY: the program's promises, which the call has borne out if its code is 0.
    unsafe {
        let row = Row::Message(
            call.name,
            Outcome::Passed(if code == 0 { channels::explain(host, call.comm, why) } else { why }),
        );
        let sent = call.send.filter(|send| code == 0 && send.count > 0 && send.peer != host.nobody);
        let size =
            |send: Side| crate::host::ask(|size| (host.mpi.Type_size_x)(send.of, size)).map(|size| size * send.count);
        let (calls, bytes) = (usize::from(form != Form::Persistent), sent.and_then(size).unwrap_or(0) as usize);
        stats::record(row, calls, calls * bytes, time);
        if code == 0 && form != Form::Blocking {
            stats::watch(handle_at(out, 0), row, bytes);
        }
    }
    code
}

#[cold]
fn fail(host: &Host, name: &str, channel: &Channel, error: Error) -> c_int {
    crate::say(format_args!("the MPI call {name} has failed: {error}"));
    host.raise(channel.comm(host))
}

#[cold]
fn truncation(host: &Host, channel: &Channel) -> Failure {
    (channel.comm(host), host.constant("ERR_TRUNCATE") as c_int)
}
