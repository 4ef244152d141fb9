//! What was done with each call on this rank.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::call::{Form, Kind};
use super::mode::SETUP;
use super::reason::Reason;
use crate::host::{Handle, Host, Pointer, handle_at};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    /// By this transport.
    Handled(&'static str),
    Passed(Reason),
    /// It went to the host because zcoll lacks this op on this type.
    Lacking(&'static str, &'static str),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Row {
    Call(Kind, Form, Outcome),
    Message(&'static str, Outcome),
}

impl Row {
    pub fn name(self) -> String {
        match self {
            Self::Call(kind, form, _) => kind.name_as(form),
            Self::Message(name, _) => name.into(),
        }
    }
}

/// Calls, bytes and time.
pub static TABLE: Mutex<BTreeMap<Row, (usize, usize, Duration)>> = Mutex::new(BTreeMap::new());
/// The requests that the host has, with their rows and bytes.
static WATCHED: Mutex<BTreeMap<Handle, (Row, usize)>> = Mutex::new(BTreeMap::new());
pub static MISMATCHES: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static IS_UNCOUNTED: Cell<bool> = const { Cell::new(false) };
}

pub fn record(row: Row, calls: usize, bytes: usize, time: Duration) {
    let mut table = TABLE.lock();
    let sums = table.entry(row).or_default();
    *sums = (sums.0 + calls, sums.1 + bytes, sums.2 + if IS_UNCOUNTED.get() { Duration::ZERO } else { time });
}

/// Does work whose time the caller records as a whole.
#[inline]
pub fn uncounted<T>(work: impl FnOnce() -> T) -> T {
    let (before, value) = (IS_UNCOUNTED.replace(true), work());
    IS_UNCOUNTED.set(before);
    value
}

/// Charges a row with the starts of a request and the waits for it.
pub fn watch(request: Handle, row: Row, bytes: usize) {
    WATCHED.lock().insert(request, (row, bytes));
}

/// The watched requests of a list, each with its index.
unsafe fn watched(list: Pointer, len: c_int) -> Vec<(usize, Handle, Row, usize)> {
    let watched = WATCHED.lock();
    let indices = 0..if watched.is_empty() || list.is_null() { 0 } else { len.max(0) as usize };
    // SAFETY: the program's promises.
    let handles = indices.map(|index| (index, unsafe { handle_at(list, index) }));
    handles.filter_map(|(index, it)| watched.get(&it).map(|&(row, bytes)| (index, it, row, bytes))).collect()
}

pub fn timed(call: impl Fn() -> c_int) -> (c_int, Duration) {
    let start = Instant::now();
    (call(), start.elapsed())
}

/// The requests that are watched share the time.
pub unsafe fn time_wait(list: Pointer, len: c_int, on_host: &dyn Fn() -> c_int) -> c_int {
    let Some(host) = SETUP.keeps_stats.then(Host::get).flatten() else { return on_host() };
    // SAFETY: the program's promises.
    unsafe {
        let (before, (code, time)) = (watched(list, len), timed(on_host));
        before.iter().for_each(|request| record(request.2, 0, 0, time / before.len() as u32));
        let ended = before.iter().filter(|request| handle_at(list, request.0) == host.request_null);
        ended.for_each(|request| _ = WATCHED.lock().remove(&request.1));
        code
    }
}

#[inline]
pub unsafe fn time_start(list: Pointer, len: c_int, on_host: &dyn Fn() -> c_int) -> c_int {
    if !SETUP.keeps_stats {
        return on_host();
    }
    // SAFETY: the program's promises.
    let (requests, (code, time)) = (unsafe { watched(list, len) }, timed(on_host));
    requests.iter().for_each(|&(_, _, row, bytes)| record(row, 1, bytes, time / len as u32));
    code
}

/// Frees a request.
pub unsafe fn forget(request: Pointer, on_host: &dyn Fn() -> c_int) -> c_int {
    if SETUP.keeps_stats {
        // SAFETY: the program's promises.
        unsafe { watched(request, 1) }.iter().for_each(|request| _ = WATCHED.lock().remove(&request.1));
    }
    on_host()
}

impl Reason {
    pub fn words(self) -> &'static str {
        match self {
            Self::Off => "ZCOLL_MPI is off",
            Self::NotListed => "ZCOLL_MPI does not list it",
            Self::Profile => "zcoll could take it",
            Self::Intercommunicator => "an intercommunicator",
            Self::Foreign => "the communicator is of a session, or reaches another launch",
            Self::Gpu => "a buffer could be on an unsupported GPU",
            Self::Settings => "the ranks' settings are bad or differ",
            Self::NoVerbs => "the nodes have no RC verbs between them",
            Self::NoStart => "zcoll could not start",
            Self::NotSetUp => "the communicator has had no blocking collective",
            Self::Late => "the ranks had not agreed on zcoll when the communicator was made",
            Self::Window => "an access to a window",
            Self::Partitioned => "a partitioned send",
            Self::NoProgress => "ZCOLL_PROGRESS is off",
            Self::OwnOp => "the program's op cannot run in the background",
            Self::Verify => "only blocking collectives are verified",
            Self::Op => "zcoll lacks this op on this type",
            Self::Layout => "the type cannot be imported",
            Self::Tiny => "the first use of a tiny type",
            Self::Section => "mpi_f08 may have described an array section wrongly",
            Self::Uncommitted => "a type was never committed",
            Self::Arguments => "an argument is not valid",
        }
    }
}
