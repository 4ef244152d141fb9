//! What was done with each call, and the table that shows it.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::fmt::Write;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::call::{Form, Kind};
use crate::host::{Handle, Host, Pointer, ask, handle_at};
use crate::mode::{Mode, SETUP};

/// Why a call went to the host.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
// A tag narrower than a word stalls every move of a `Result`.
#[repr(usize)]
pub enum Reason {
    Off,
    NotListed,
    Profile,
    Intercommunicator,
    Foreign,
    Gpu,
    Settings,
    NoVerbs,
    NoStart,
    NotSetUp,
    NoProgress,
    OwnOp,
    Verify,
    Op,
    Layout,
    Section,
    Arguments,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    /// By this transport.
    Handled(&'static str),
    Passed(Reason),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Row {
    Call(Kind, Form, Outcome),
    /// One of the host's point-to-point calls, or its waits.
    Message(&'static str),
}

impl Row {
    pub fn name(self) -> String {
        match self {
            Self::Call(kind, form, _) => kind.name_as(form),
            Self::Message(name) => name.into(),
        }
    }
}

/// Calls, bytes and time.
static TABLE: Mutex<BTreeMap<Row, (usize, usize, Duration)>> = Mutex::new(BTreeMap::new());
/// The requests of collectives that the host has, with their rows and bytes.
static WATCHED: Mutex<BTreeMap<Handle, (Row, usize)>> = Mutex::new(BTreeMap::new());
pub static MISMATCHES: AtomicU64 = AtomicU64::new(0);
static START: LazyLock<Instant> = LazyLock::new(Instant::now);

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn start_clock() {
        LazyLock::force(&START);
    }
    start_clock
};

pub fn record(row: Row, calls: usize, bytes: usize, time: Duration) {
    let mut table = TABLE.lock();
    let sums = table.entry(row).or_default();
    *sums = (sums.0 + calls, sums.1 + bytes, sums.2 + time);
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

fn timed(call: impl Fn() -> c_int) -> (c_int, Duration) {
    let start = Instant::now();
    (call(), start.elapsed())
}

/// `sent` is a count and a type.
#[inline]
pub unsafe fn time_message(name: &'static str, sent: Option<(i64, Handle)>, on_host: impl Fn() -> c_int) -> c_int {
    let Some(host) = (SETUP.mode == Mode::Profile).then(Host::get).flatten() else { return on_host() };
    let (code, time) = timed(on_host);
    // SAFETY: the call has found the type valid.
    let bytes = |(count, of)| Some(count * ask(|size| unsafe { (host.mpi.Type_size_x)(of, size) })?);
    let bytes: Option<i64> = sent.filter(|sent| code == 0 && sent.0 > 0).and_then(bytes);
    record(Row::Message(name), 1, bytes.unwrap_or(0) as usize, time);
    code
}

/// The time is a collective's only if the list has nothing else.
pub unsafe fn time_wait(list: Pointer, len: c_int, on_host: &dyn Fn() -> c_int) -> c_int {
    let Some(host) = SETUP.keeps_stats.then(Host::get).flatten() else { return on_host() };
    // SAFETY: the program's promises.
    unsafe {
        let (before, is_null) = (watched(list, len), |index| handle_at(list, index) == host.request_null);
        let is_pure = !before.is_empty() && (0..len as usize).filter(|&index| !is_null(index)).count() == before.len();
        let (code, time) = timed(on_host);
        if is_pure {
            before.iter().for_each(|request| record(request.2, 0, 0, time / before.len() as u32));
        } else if SETUP.mode == Mode::Profile {
            record(Row::Message("wait or test"), 1, 0, time);
        }
        before.iter().filter(|request| is_null(request.0)).for_each(|request| _ = WATCHED.lock().remove(&request.1));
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
    if requests.is_empty() && SETUP.mode == Mode::Profile {
        record(Row::Message("start"), 1, 0, time);
    }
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
    fn words(self) -> &'static str {
        match self {
            Self::Off => "ZCOLL_MPI is off",
            Self::NotListed => "ZCOLL_MPI does not list it",
            Self::Profile => "zcoll could take it",
            Self::Intercommunicator => "an intercommunicator",
            Self::Foreign => "the communicator is of a session, or reaches another launch",
            Self::Gpu => "a buffer could be on a GPU",
            Self::Settings => "the ranks' settings are bad or differ",
            Self::NoVerbs => "the nodes have no RC verbs between them",
            Self::NoStart => "zcoll could not start",
            Self::NotSetUp => "the communicator has had no blocking collective",
            Self::NoProgress => "ZCOLL_PROGRESS is off",
            Self::OwnOp => "the program's op cannot run in the background",
            Self::Verify => "only blocking calls are verified",
            Self::Op => "zcoll lacks this op on this type",
            Self::Layout => "the type cannot be imported",
            Self::Section => "mpi_f08 may have described an array section wrongly",
            Self::Arguments => "an argument is not valid",
        }
    }
}

pub fn print() {
    if !SETUP.keeps_stats {
        return;
    }
    let (mut rows, run) = (String::new(), START.elapsed().as_secs_f64());
    // The calls and bytes of the collectives.
    let (mut handled, mut passed, mut seconds, mut takeable, mut messages) = ([0; 2], [0; 2], 0.0, 0.0, 0.0);
    for (&row, &(calls, bytes, time)) in TABLE.lock().iter() {
        let (time, mut other) = (time.as_secs_f64(), [0; 2]);
        let (sums, total, path) = match row {
            Row::Message(_) => (&mut other, &mut messages, "host: point-to-point".into()),
            Row::Call(_, _, Outcome::Handled(transport)) => (&mut handled, &mut seconds, format!("zcoll, {transport}")),
            Row::Call(_, _, Outcome::Passed(why)) => (&mut passed, &mut seconds, format!("host: {}", why.words())),
        };
        if !matches!(row, Row::Call(Kind::Pack | Kind::Unpack, ..)) {
            *sums = [sums[0] + calls, sums[1] + bytes];
        }
        *total += time;
        takeable += if matches!(row, Row::Call(_, _, Outcome::Passed(Reason::Profile))) { time } else { 0.0 };
        let _ = write!(rows, "\n  {:<26}{calls:>10}{time:>12.6}{bytes:>16}  {path}", row.name());
    }
    let extra = match SETUP.mode {
        Mode::Profile => {
            format!(" could_take={:.1}% point_to_point={:.1}%", 100.0 * takeable / run, 100.0 * messages / run)
        }
        Mode::Verify => format!(" mismatches={}", MISMATCHES.load(Relaxed)),
        _ => String::new(),
    };
    let ([handled, handled_bytes], [passed, passed_bytes]) = (handled, passed);
    let heading = format!("  {:<26}{:>10}{:>12}{:>16}  path", "on rank 0", "calls", "seconds", "bytes");
    crate::say(format_args!(
        "handled={handled} passed={passed} seconds={seconds:.3} run={run:.3}{extra} \
         handled_bytes={handled_bytes} passed_bytes={passed_bytes}\n{heading}{rows}"
    ));
}
