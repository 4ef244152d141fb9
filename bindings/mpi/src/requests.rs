//! The requests of the calls that zcoll has taken.
//!
//! Each goes by the handle of a persistent request of the host's that is never started. So the handle converts to
//! Fortran, and the host passes over it in a list, with an empty status.

use std::collections::HashMap;
use std::ffi::c_int;
use std::hash::BuildHasherDefault;
use std::sync::Weak;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustc_hash::FxHasher;
use zcoll::{Comm, Error, Result};

use crate::copies::Copies;
use crate::host::{Handle, Host, Pointer, make, with_handle};
use crate::mode::SETUP;
use crate::stats::{self, Row};

pub type Request = zcoll::Request<Vec<u8>, 0>;

/// Only the thread that the program lets complete or start it has it.
pub struct Entry {
    /// First, so that it ends before the copies are freed.
    pub request: Request,
    pub copies: Option<Box<Copies>>,
    /// A persistent call has its own, since ranks may start those in different orders.
    pub own_comm: Option<Box<Comm>>,
    /// The host's communicator, until that is freed.
    pub comm: Weak<Handle>,
    pub row: Row,
    pub bytes: usize,
    pub phase: Phase,
}

pub enum Phase {
    Inactive,
    Running,
    Done(Option<Box<Error>>),
}

#[derive(Default)]
struct Table {
    entries: HashMap<Handle, *mut Entry, BuildHasherDefault<FxHasher>>,
    spare_handles: Vec<Handle>,
}

// SAFETY: the table only keeps the pointers.
unsafe impl Send for Table {}

static TABLE: Mutex<Table> =
    Mutex::new(Table { entries: HashMap::with_hasher(BuildHasherDefault::new()), spare_handles: Vec::new() });
static COUNT: AtomicUsize = AtomicUsize::new(0);

#[inline]
pub fn are_any() -> bool {
    COUNT.load(Relaxed) > 0
}

/// Stores the handle of a request of the host's that has finished, for a call that has. Returns the host's code.
#[inline]
pub unsafe fn finished(host: &Host, out: Pointer) -> c_int {
    // SAFETY: the caller vouches for the room.
    unsafe { (host.mpi.Irecv)(std::ptr::null_mut(), 0, host.byte, host.nobody, 0, host.comm_self, out) }
}

/// Keeps an entry under the handle given, or under a spare one, and returns that.
#[inline]
pub unsafe fn insert(host: &Host, handle: Option<Handle>, entry: Box<Entry>) -> Result<Handle> {
    let mut table = TABLE.lock();
    let fresh = || {
        // SAFETY: the host is running.
        make(|out| unsafe {
            (host.mpi.Recv_init)(std::ptr::null_mut(), 0, host.byte, host.nobody, 0, host.comm_self, out)
        })
    };
    let handle = handle.or_else(|| table.spare_handles.pop()).or_else(fresh);
    let handle = handle.ok_or_else(|| Error::System("the host has no request left; complete some first".into()))?;
    table.entries.insert(handle, Box::into_raw(entry));
    COUNT.store(table.entries.len(), Relaxed);
    Ok(handle)
}

/// Shows `found` the index and entry of each of these handles that is zcoll's.
#[inline]
pub fn find(handles: impl Iterator<Item = Handle>, mut found: impl FnMut(usize, *mut Entry)) {
    let table = TABLE.lock();
    handles
        .enumerate()
        .for_each(|(index, handle)| table.entries.get(&handle).into_iter().for_each(|&it| found(index, it)));
}

/// Frees a handle's entry. That of a persistent call stays the program's, to give to the host.
#[inline]
pub unsafe fn remove(handle: Handle) {
    let mut table = TABLE.lock();
    // SAFETY: it is the box that was stored, and the caller has it alone.
    let entry = table.entries.remove(&handle).map(|entry| unsafe { Box::from_raw(entry) });
    table.spare_handles.extend(entry.as_ref().filter(|entry| entry.own_comm.is_none()).map(|_| handle));
    COUNT.store(table.entries.len(), Relaxed);
    drop(table);
}

/// Gives the spare handles back, before the host is finalised.
pub fn finish(host: &Host) {
    for handle in std::mem::take(&mut TABLE.lock().spare_handles) {
        // SAFETY: the request is live, and nobody else's.
        with_handle(handle, |request| unsafe { (host.mpi.Request_free)(request) });
    }
}

impl Entry {
    /// Starts a persistent call.
    pub unsafe fn restart(&mut self, host: &Host) -> Result<()> {
        let (Some(comm), Phase::Inactive) = (&mut self.own_comm, &self.phase) else {
            return Err(Error::Argument("the request is active; complete it before starting it again".into()));
        };
        let start = SETUP.keeps_stats.then(Instant::now);
        // SAFETY: the program's promises.
        self.copies.iter_mut().try_for_each(|copies| unsafe { copies.refill(host) })?;
        self.request.start(comm)?;
        self.phase = Phase::Running;
        start.into_iter().for_each(|start| stats::record(self.row, 1, self.bytes, start.elapsed()));
        Ok(())
    }

    /// Waits for at most `limit`, and returns whether the call is over.
    #[inline]
    pub unsafe fn settle(&mut self, host: &Host, limit: Option<Duration>) -> bool {
        if !matches!(self.phase, Phase::Running) {
            return true;
        }
        let start = SETUP.keeps_stats.then(Instant::now);
        let outcome = match limit {
            Some(limit) => self.request.wait_timeout(limit).transpose(),
            None => Some(self.request.wait()),
        };
        if let Some(outcome) = outcome {
            // SAFETY: the program's promises.
            let outcome = outcome.and_then(|_| self.copies.iter().try_for_each(|it| unsafe { it.deliver(host) }));
            self.phase = Phase::Done(outcome.err().map(Box::new));
        }
        start.into_iter().for_each(|start| stats::record(self.row, 0, 0, start.elapsed()));
        !matches!(self.phase, Phase::Running)
    }

    /// Prints an error, and returns the communicator whose handler is to have it.
    #[cold]
    pub fn report(&self, host: &Host, error: &Error) -> Handle {
        crate::say(format_args!("the MPI call {} has failed: {error}", self.row.name()));
        self.comm.upgrade().map_or(host.comm_self, |comm| *comm)
    }
}
