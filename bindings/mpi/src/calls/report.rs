//! The table that rank 0 prints at the end, of the figures of all ranks.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, OnceLock};
use std::time::Instant;

use super::call::Kind;
use super::mode::{Mode, SETUP};
use super::reason::Reason;
use super::stats::{MISMATCHES, Outcome, Row, TABLE};
use crate::host::{Host, own};

/// Whether every rank keeps figures. Otherwise rank 0 shows its own.
pub static IS_OF_ALL: AtomicBool = AtomicBool::new(false);
static GATHERED: OnceLock<String> = OnceLock::new();
static START: LazyLock<Instant> = LazyLock::new(Instant::now);

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn start_clock() {
        LazyLock::force(&START);
    }
    start_clock
};

/// A row's flags, which say in which totals it is. The first is for what carries no data between ranks.
const LOCAL: u8 = 1;
const MESSAGE: u8 = 2;
const PASSED: u8 = 4;
const TAKEABLE: u8 = 8;

/// This rank's figures. The first line has its count of mismatches, and each other has a row's fields between tabs.
fn lines() -> String {
    let mut text = format!("{}\n", MISMATCHES.load(Relaxed));
    for (&row, &(calls, bytes, time)) in TABLE.lock().iter() {
        let (flags, outcome) = match row {
            Row::Call(Kind::Pack | Kind::Unpack, _, outcome) => (LOCAL, outcome),
            Row::Call(_, _, outcome) => (0, outcome),
            Row::Message("probe", outcome) => (LOCAL | MESSAGE, outcome),
            Row::Message(_, outcome) => (MESSAGE, outcome),
        };
        let (flags, path) = match outcome {
            Outcome::Handled(transport) => (flags, format!("zcoll, {transport}")),
            Outcome::Lacking(op, of) => (flags | PASSED, format!("host: zcoll lacks {op} on {of}")),
            Outcome::Passed(why) => {
                (flags | PASSED | if why == Reason::Profile { TAKEABLE } else { 0 }, format!("host: {}", why.words()))
            }
        };
        let _ = writeln!(text, "{}\t{path}\t{flags}\t{calls}\t{bytes}\t{}", row.name(), time.as_nanos());
    }
    text
}

/// Collective over the world.
pub fn gather(host: &Host) {
    if let Some(all) = IS_OF_ALL.load(Relaxed).then(|| own::gather(host, &lines())).flatten() {
        GATHERED.get_or_init(|| all);
    }
}

pub fn print() {
    if !SETUP.keeps_stats {
        return;
    }
    let (text, run) = (GATHERED.get_or_init(lines), START.elapsed().as_secs_f64());
    let (mut rows, mut ranks, mut mismatches) = (BTreeMap::<_, (u8, [u64; 3])>::new(), 0, 0);
    for line in text.lines() {
        let number = |field: &str| field.parse::<u64>().unwrap_or(0);
        let [name, path, flags, calls, bytes, time] = Vec::from_iter(line.split('\t'))[..] else {
            (ranks, mismatches) = (ranks + 1, mismatches + number(line));
            continue;
        };
        let flags = number(flags) as u8;
        let sums = &mut rows.entry((flags & MESSAGE, name, path)).or_insert((flags, [0; 3])).1;
        sums.iter_mut().zip([calls, bytes, time]).for_each(|(sum, field)| *sum += number(field));
    }
    let mean_seconds = |nanoseconds: u64| nanoseconds as f64 / 1e9 / f64::from(ranks);
    let total = |mask: u8, flags: u8| {
        let chosen = rows.values().filter(|row| row.0 & mask == flags);
        chosen.fold([0; 3], |sums, row| std::array::from_fn(|index| sums[index] + row.1[index]))
    };
    let share_of_run = |flag| 100.0 * mean_seconds(total(flag, flag)[2]) / run;
    let extra = match SETUP.mode {
        Mode::Profile => {
            format!(" could_take={:.1}% point_to_point={:.1}%", share_of_run(TAKEABLE), share_of_run(MESSAGE))
        }
        Mode::Verify => format!(" mismatches={mismatches}"),
        _ => String::new(),
    };
    let [[handled, handled_bytes, _], [passed, passed_bytes, _]] =
        [0, PASSED].map(|flags| total(LOCAL | PASSED, flags));
    // Rounded down, so that 100% means every byte.
    let carried = (1000 * u128::from(handled_bytes)).checked_div((handled_bytes + passed_bytes).into());
    let (carried, seconds) = (carried.map_or(0.0, |it| it as f64 / 10.0), mean_seconds(total(0, 0)[2]));
    let whose = if ranks > 1 { format!("on all {ranks} ranks") } else { "on rank 0".into() };
    let mut table = format!("  {whose:<26}{:>10}{:>12}{:>16}  path", "calls", "seconds", "bytes");
    for ((_, name, path), (_, [calls, bytes, time])) in &rows {
        let _ = write!(table, "\n  {name:<26}{calls:>10}{:>12.6}{bytes:>16}  {path}", mean_seconds(*time));
    }
    crate::say::say(format_args!("version {}", zcoll::VERSION));
    crate::say::say(format_args!(
        "handled={handled} passed={passed} seconds={seconds:.3} run={run:.3}{extra} \
         handled_bytes={handled_bytes} passed_bytes={passed_bytes} carried={carried:.1}%\n{table}"
    ));
}
