//! The calls on attached buffers. zcoll sends from copies of its own, but these wait for them as if they lay in the buffer.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;

use crate::host::{Handle, Host, Pointer, clean, handle_at};
use crate::observed;
use crate::requests::flushing::Flushing;
use crate::requests::request::{Phase, TakenCall, Work};
use crate::requests::slots::Slot;
use crate::transfers::channels::{self, Buffer};
use crate::transfers::orphans::Flush;

/// Passes on the code with which the host has attached a buffer to a communicator, or detached it.
pub unsafe fn note(code: c_int, comm: Handle, is_attached: bool) -> c_int {
    // SAFETY: the host has found the handle valid.
    if let Some(Ok(channel)) = Host::get().filter(|_| code == 0).map(|_| unsafe { channels::find(comm) }) {
        channel.has_buffer.store(is_attached, Relaxed);
    }
    code
}

/// Flushes or detaches a communicator's buffer, or with `None` the process's.
pub fn flush(call: &'static str, comm: Option<Handle>, on_host: impl FnOnce() -> c_int) -> c_int {
    Host::get().into_iter().for_each(|host| Flush::new(Buffer(comm.map(clean))).wait(host, call));
    observed::call(on_host)
}

/// Starts a flush. The host's request at `out` is replaced if zcoll has sends to wait for.
pub unsafe fn start_flush(comm: Option<Handle>, out: Pointer, on_host: impl FnOnce() -> c_int) -> c_int {
    let (ours, code) = (Flush::new(Buffer(comm.map(clean))), on_host());
    let Some(host) = Host::get().filter(|host| code == 0 && ours.pending(host).is_some()) else { return code };
    // SAFETY: the host has stored a handle there.
    unsafe {
        let work = Work::Flush(Flushing { ours, hosts: handle_at(out, 0) });
        Slot::take(host).map(|slot| slot.fill(TakenCall { work, phase: Phase::Running }, out)).unwrap_or_else(|error| {
            crate::say::say(format_args!("the MPI call buffer_iflush has failed: {error}"));
            host.raise(comm.unwrap_or(host.comm_self))
        })
    }
}
