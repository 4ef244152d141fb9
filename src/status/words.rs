//! Ranks, times and names in sentences.

use std::time::Duration;

/// So many runs of ranks are shown.
const RUNS: usize = 6;

/// Ascending ranks, such as `0-3,7`.
pub fn list(ranks: &[usize]) -> String {
    let runs = Vec::from_iter(ranks.chunk_by(|a, b| a + 1 == *b));
    let text =
        |run: &&[usize]| if let [first, .., last] = run { format!("{first}-{last}") } else { run[0].to_string() };
    let (shown, more) =
        (Vec::from_iter(runs.iter().take(RUNS).map(text)).join(","), runs.iter().skip(RUNS).map(|run| run.len()).sum());
    match more {
        0usize => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// The same after `rank` or `ranks`.
pub fn ranks(ranks: &[usize]) -> String {
    format!("{} {}", if ranks.len() == 1 { "rank" } else { "ranks" }, list(ranks))
}

pub fn time(seconds: f64) -> String {
    match seconds {
        ..1e-3 => format!("{:.0} µs", seconds * 1e6),
        ..1.0 => format!("{:.0} ms", seconds * 1e3),
        ..120.0 => format!("{seconds:.1} s"),
        _ => humantime::format_duration(Duration::from_secs(seconds as u64)).to_string(),
    }
}

/// A program's text, with nothing in it that a terminal would act on.
pub fn plain(text: &str) -> String {
    text.escape_debug().to_string()
}
