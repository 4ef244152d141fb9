//! What was done with each call, and the table that shows it.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::call::Kind;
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
    Gpu,
    Settings,
    NoVerbs,
    NoStart,
    Op,
    Layout,
    Arguments,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    /// By this transport.
    Handled(&'static str),
    Passed(Reason),
}

static TABLE: Mutex<BTreeMap<(Kind, Outcome), (u64, Duration)>> = Mutex::new(BTreeMap::new());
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

pub fn record(kind: Kind, outcome: Outcome, time: Duration) {
    let mut table = TABLE.lock();
    let (calls, total) = table.entry((kind, outcome)).or_default();
    (*calls, *total) = (*calls + 1, *total + time);
}

impl Reason {
    fn words(self) -> &'static str {
        match self {
            Self::Off => "ZCOLL_MPI is off",
            Self::NotListed => "ZCOLL_MPI does not list it",
            Self::Profile => "zcoll could take it",
            Self::Intercommunicator => "an intercommunicator",
            Self::Gpu => "a GPU runtime is loaded",
            Self::Settings => "the ranks' settings are bad or differ",
            Self::NoVerbs => "the nodes have no RC verbs between them",
            Self::NoStart => "zcoll could not start",
            Self::Op => "zcoll lacks this op on this type",
            Self::Layout => "the type cannot be imported",
            Self::Arguments => "an argument is not valid",
        }
    }
}

pub fn print() {
    if !SETUP.keeps_stats {
        return;
    }
    let (mut rows, run) = (String::new(), START.elapsed().as_secs_f64());
    let (mut handled, mut passed, mut seconds, mut takeable) = (0, 0, 0.0, 0.0);
    for (&(kind, outcome), &(calls, time)) in TABLE.lock().iter() {
        let (is_collective, time) = (!matches!(kind, Kind::Pack | Kind::Unpack), time.as_secs_f64());
        let (count, path) = match outcome {
            Outcome::Handled(transport) => (&mut handled, format!("zcoll, {transport}")),
            Outcome::Passed(why) => (&mut passed, format!("host: {}", why.words())),
        };
        *count += if is_collective { calls } else { 0 };
        seconds += time;
        takeable += if outcome == Outcome::Passed(Reason::Profile) { time } else { 0.0 };
        let _ = write!(rows, "\n  {:<21}{calls:>10}{time:>12.6}  {path}", kind.name());
    }
    let extra = match SETUP.mode {
        Mode::Profile => format!(" could_take={:.1}%", 100.0 * takeable / run),
        Mode::Verify => format!(" mismatches={}", MISMATCHES.load(Relaxed)),
        _ => String::new(),
    };
    let heading = format!("  {:<21}{:>10}{:>12}  path", "on rank 0", "calls", "seconds");
    crate::say(format_args!(
        "handled={handled} passed={passed} seconds={seconds:.3} run={run:.3}{extra}\n{heading}{rows}"
    ));
}
