//! Probes, and the receives of what a matched probe has found.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::time::Instant;

use parking_lot::Mutex;
use zcoll::{Error, Probed, Result, Wanted};

use super::{fail, pass};
use crate::calls::call::Form;
use crate::calls::mode::SETUP;
use crate::calls::reason::Reason;
use crate::calls::stats;
use crate::host::status::Status;
use crate::host::{Handle, Host, Pointer, handle_at, own, progress, set_handle_at};
use crate::observed::{self, Object};
use crate::transfers::arguments::{MessageArgs, MessageCall};
use crate::transfers::channels::{self, Channel, Share};
use crate::transfers::orphans;
use crate::transfers::sides::pattern;

/// A message goes by the handle of one of the host's, so that it converts to Fortran.
struct Claims {
    by_handle: BTreeMap<Handle, (Share, Wanted)>,
    spare: Vec<Handle>,
}

static CLAIMS: Mutex<Claims> = Mutex::new(Claims { by_handle: BTreeMap::new(), spare: Vec::new() });

pub struct Probe {
    pub from: c_int,
    pub tag: c_int,
    pub comm: Handle,
    /// One that does not wait has this.
    pub flag: Option<*mut c_int>,
    /// A matched one has this.
    pub message: Option<Pointer>,
    pub status: Pointer,
}

pub unsafe fn probe(probe: Probe, on_host: impl Fn() -> c_int) -> c_int {
    let Some(host) = Host::get().filter(|host| probe.from != host.nobody) else { return on_host() };
    let has_outputs = !(probe.flag.is_some_and(<*mut _>::is_null) || probe.message.is_some_and(<*mut _>::is_null));
    // SAFETY: the program's promises.
    unsafe {
        let check = |channel: &Channel| pattern(host, channel, probe.from, probe.tag).filter(|_| has_outputs);
        let (channel, wanted) = match channels::find(probe.comm)
            .and_then(|it| Ok((it, check(it).ok_or(Reason::Arguments)?)))
        {
            Ok(taken) => taken,
            Err(why) => {
                let on_host = || match probe.flag {
                    Some(flag) => observed::poll("probe", flag, &on_host),
                    None => observed::wait("probe", Some(Object::Comm(probe.comm)), (probe.from, probe.tag), &on_host),
                };
                return pass(
                    host,
                    &MessageCall::named("probe", probe.comm),
                    (Form::Blocking, probe.status),
                    why,
                    &on_host,
                );
            }
        };
        let (start, outcome) = (SETUP.keeps_stats.then(Instant::now), look(host, channel, wanted, &probe));
        start.into_iter().for_each(|start| stats::record(channel.row("probe"), 1, 0, start.elapsed()));
        outcome.map_or_else(|error| fail(host, "probe", channel, error), |()| 0)
    }
}

unsafe fn look(host: &Host, channel: &Share, (from, tag): (Option<usize>, Option<u32>), probe: &Probe) -> Result<()> {
    let (mailbox, claims, wanted) = (&channel.mailbox, probe.message.is_some(), Wanted::first(from, tag));
    let found = match probe.flag {
        Some(_) => mailbox.try_probe(wanted, claims, progress::after_empty_poll)?,
        None => Some(mailbox.probe(wanted, claims)?),
    };
    // SAFETY: the program's promises.
    unsafe {
        probe.flag.into_iter().for_each(|flag| *flag = found.is_some().into());
        let Some(Probed { letter, claim, .. }) = found else {
            probe.message.into_iter().for_each(|out| set_handle_at(out, 0, host.handle("MESSAGE_NULL")));
            return Ok(());
        };
        Status::of(host, letter, usize::MAX).write(host, probe.status);
        orphans::sweep_some(host);
        if let Some((out, claim)) = probe.message.zip(claim) {
            let spare = CLAIMS.lock().spare.pop();
            let lacks = || Error::System("the host has no message handle left; receive some first".into());
            let handle = spare.or_else(|| own::make_message(host)).ok_or_else(lacks)?;
            CLAIMS.lock().by_handle.insert(handle, (channel.clone(), claim));
            set_handle_at(out, 0, handle);
        }
    }
    Ok(())
}

/// `MPI_Mrecv` with its status, or `MPI_Imrecv` with the room for its request.
pub unsafe fn receive(
    (data, count, of): (Pointer, i64, Handle),
    message: Pointer,
    (form, out): (Form, Pointer),
    on_host: impl Fn() -> c_int,
) -> c_int {
    // SAFETY: the program's promises.
    unsafe {
        let handle = (!message.is_null()).then(|| handle_at(message, 0));
        let claimed = handle.and_then(|handle| CLAIMS.lock().by_handle.get(&handle).cloned());
        let (Some(host), Some(handle), Some((channel, claim))) = (Host::get(), handle, claimed) else {
            return observed::call(on_host);
        };
        let side = MessageArgs { data, count, of, peer: host.any_source, tag: host.any_tag };
        let name = if form == Form::Blocking { "recv" } else { "irecv" };
        let call = MessageCall { receive: Some(side), claim: Some(claim), ..MessageCall::named(name, host.comm_null) };
        let Some(code) = super::carry(host, &channel, &call, (form, out)) else {
            return fail(
                host,
                name,
                &channel,
                Error::Argument("its buffer, count, type or request is not valid".into()),
            );
        };
        let mut claims = CLAIMS.lock();
        claims.by_handle.remove(&handle);
        claims.spare.push(handle);
        set_handle_at(message, 0, host.handle("MESSAGE_NULL"));
        code
    }
}

pub fn take_spare_handles() -> Vec<Handle> {
    std::mem::take(&mut CLAIMS.lock().spare)
}
