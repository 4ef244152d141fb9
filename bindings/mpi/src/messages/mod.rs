//! The course of a point-to-point call, in its three forms.
//!
//! The host's file layer makes such calls from within others. Since none may then go to the host, they are taken even
//! on a thread that is in this library already.

pub mod buffers;
pub mod probes;

use std::ffi::c_int;
use std::time::Instant;

use zcoll::{Error, Result};

use crate::calls::call::Form;
use crate::calls::mode::SETUP;
use crate::calls::reason::Reason;
use crate::calls::stats::{self, Outcome, Row};
use crate::host::{Host, Pointer, handle_at, set_handle_at};
use crate::observed::{self, Object};
use crate::requests::request::{Phase, TakenCall, Work};
use crate::requests::slots::{self, Slot};
use crate::transfers::arguments::{MessageArgs, MessageCall};
use crate::transfers::channels::{self, Channel, Share};
use crate::transfers::checked::Checked;
pub use crate::transfers::checked::Kept;
pub use crate::transfers::exchange::Exchange;
use crate::transfers::orphans;

/// A blocking call has its status at `out`, and another the room for its request.
#[inline]
pub unsafe fn make(call: MessageCall, (form, out): (Form, Pointer), on_host: impl Fn() -> c_int + Copy) -> c_int {
    let Some(host) = Host::get() else { return on_host() };
    // SAFETY: the program's promises.
    unsafe {
        let why = match channels::find(call.comm) {
            Ok(channel) => match carry(host, channel, &call, (form, out)) {
                Some(code) => return code,
                None => Reason::Arguments,
            },
            Err(why) => why,
        };
        let on_host = move || match call.receive.or(call.send) {
            Some(MessageArgs { peer, tag, .. }) if form == Form::Blocking => {
                observed::wait(call.name, Some(Object::Comm(call.comm)), (peer, tag), on_host)
            }
            _ => observed::call(on_host),
        };
        pass(host, &MessageCall { ..call }, (form, out), why, &on_host)
    }
}

/// Returns the call's code, or `None` if its arguments are not valid.
#[inline(always)]
unsafe fn carry(
    host: &'static Host,
    channel: &Share,
    call: &MessageCall,
    (form, out): (Form, Pointer),
) -> Option<c_int> {
    if channel.keeps_stats {
        // SAFETY: the program's promises.
        return unsafe { carry_and_count(host, channel, &MessageCall { ..*call }, (form, out)) };
    }
    // SAFETY: the program's promises.
    unsafe { carry_out(host, channel, call, (form, out)) }
}

#[inline(never)]
unsafe fn carry_and_count(
    host: &'static Host,
    channel: &Share,
    call: &MessageCall,
    (form, out): (Form, Pointer),
) -> Option<c_int> {
    // SAFETY: the program's promises.
    let (bytes, start, code) = unsafe {
        (Checked::new(host, channel, call)?.len(), Instant::now(), carry_out(host, channel, call, (form, out)))
    };
    // A persistent call counts each time that it is started.
    let calls = usize::from(form != Form::Persistent);
    code.inspect(|_| stats::record(channel.row(call.name), calls, calls * bytes, start.elapsed()))
}

#[inline(always)]
unsafe fn carry_out(
    host: &'static Host,
    channel: &Share,
    call: &MessageCall,
    (form, out): (Form, Pointer),
) -> Option<c_int> {
    // SAFETY: the program's promises.
    unsafe {
        let checked = Checked::new(host, channel, call)?;
        let outcome = match form {
            Form::Blocking => run(host, channel, checked, out),
            _ if out.is_null() => return None,
            Form::Started => start(host, channel, checked, call.name, out),
            Form::Persistent => prepare(host, channel, checked, call.name, out),
        };
        match outcome {
            Ok(code) => Some(code),
            Err(error) => Some(fail(host, call.name, channel, error)),
        }
    }
}

#[inline(always)]
unsafe fn run(host: &'static Host, channel: &Share, checked: Checked, status: Pointer) -> Result<c_int> {
    // SAFETY: the program's promises.
    unsafe {
        let mut exchange = Exchange::new(host);
        checked.start(host, channel, &mut exchange, true)?;
        if let Some(Err(error)) = exchange.settle(host, channel, true) {
            return Err(error);
        }
        exchange.status.write(host, status);
        orphans::sweep_some(host);
        Ok(exchange.truncation(host, channel).map_or(0, |failure| failure.raise(host)))
    }
}

#[inline(always)]
unsafe fn start(
    host: &'static Host,
    channel: &Share,
    checked: Checked,
    name: &'static str,
    out: Pointer,
) -> Result<c_int> {
    // SAFETY: the program's promises.
    unsafe {
        if checked.receive.is_none() {
            let mut exchange = Exchange::new(host);
            checked.start(host, channel, &mut exchange, false)?;
            if exchange.is_sending() {
                return keep_sending(host, channel, exchange, name, out);
            }
            set_handle_at(out, 0, slots::finished());
            return Ok(0);
        }
        // It is started where it will stay, since copying it would wait for the stores that made it.
        let slot = Slot::take(host)?;
        slot.fill(running(Exchange::new(host), channel, name), out);
        if let Some(TakenCall { work: Work::Messages { exchange, .. }, .. }) = slot.entry() {
            if let Err(error) = checked.start(host, channel, exchange, false) {
                slot.give_back(host);
                set_handle_at(out, 0, host.request_null);
                return Err(error);
            }
            slot.set_receive(host, exchange.ticket().map(|ticket| (&raw const **channel, ticket)));
        }
        Ok(0)
    }
}

#[inline]
fn running(exchange: Exchange, channel: &Share, name: &'static str) -> TakenCall {
    TakenCall { work: Work::Messages { channel: channel.clone(), exchange, name, kept: None }, phase: Phase::Running }
}

#[inline(never)]
unsafe fn keep_sending(
    host: &Host,
    channel: &Share,
    exchange: Exchange,
    name: &'static str,
    out: Pointer,
) -> Result<c_int> {
    match Slot::take(host) {
        // SAFETY: the program's promises.
        Ok(slot) => Ok(unsafe { slot.fill(running(exchange, channel, name), out) }),
        Err(error) => {
            orphans::adopt(host, channel.clone(), exchange, None);
            Err(error)
        }
    }
}

unsafe fn prepare(
    host: &'static Host,
    channel: &Share,
    checked: Checked,
    name: &'static str,
    out: Pointer,
) -> Result<c_int> {
    // SAFETY: the program's promises.
    unsafe {
        let (exchange, kept) = (Exchange::new(host), Some(Kept::new(host, checked)?));
        let work = Work::Messages { exchange, channel: channel.clone(), name, kept };
        Ok(Slot::take(host)?.fill(TakenCall { work, phase: Phase::Inactive }, out))
    }
}

/// Gives a call to the host, and counts it.
#[inline(never)]
pub unsafe fn pass(
    host: &Host,
    call: &MessageCall,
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
        let size = |send: MessageArgs| {
            crate::host::ask(|size| (host.mpi.Type_size_x)(send.of, size)).map(|size| size * send.count)
        };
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
    crate::say::say(format_args!("the MPI call {name} has failed: {error}"));
    channel.handler.raise(host, host.constant("ERR_OTHER") as c_int)
}
