//! A job's state on one screen.

use std::collections::{BTreeMap, BTreeSet};

use zcoll::status::verdict::{Report, Verdict};
use zcoll::status::words::{self, plain};

/// The most lines of each list.
const GROUPS: usize = 12;
const PATHS: usize = 5;
const LATE: usize = 3;

/// The ranks that are doing one thing: who they are, where, since when, and what it is.
fn row(report: &Report, ranks: &[usize]) -> [String; 4] {
    let (all, first) = (|| ranks.iter().map(|&rank| &report.ranks[rank]), &report.ranks[ranks[0]]);
    let hosts = match BTreeSet::from_iter(all().map(|rank| &rank.host)).len() {
        1 => plain(&first.host),
        count => format!("{} and {} more", plain(&first.host), count - 1),
    };
    let time = all().filter_map(|rank| rank.seconds).reduce(f64::max).map(words::time).unwrap_or_default();
    let doing = first.needs.first().map_or(first.condition.words().into(), |need| {
        let lists = BTreeMap::from_iter(
            all().flat_map(|rank| rank.shown_needs()).map(|need| (need.ranks.as_ptr(), &need.ranks)),
        );
        let awaited = Vec::from_iter(BTreeSet::from_iter(lists.values().flat_map(|list| list.iter().copied())));
        let is_for_any = awaited.is_empty() || (need.wait.awaited.is_none() && need.wait.number.is_none());
        let whom = match is_for_any {
            true if need.wait.is_among_some => format!("any of {}", words::ranks(&awaited)),
            true => "any rank".into(),
            false => words::ranks(&awaited),
        };
        let call = if all().all(|it| it.needs[0].wait.detail == need.wait.detail) {
            &need.wait.detail
        } else {
            &need.wait.call
        };
        format!("in {call} on \"{}\", waiting for {whom}", plain(&need.wait.communicator))
    });
    [words::list(ranks), hosts, time, doing]
}

pub fn describe(report: &Report, verdict: &Verdict) -> String {
    let mut groups = BTreeMap::<_, Vec<usize>>::new();
    for (rank, it) in report.ranks.iter().enumerate() {
        let call = it.needs.first().map(|need| (&need.wait.call, &need.wait.communicator, need.wait.tag));
        groups.entry((verdict.holding_up.binary_search(&rank).is_err(), it.condition, call)).or_default().push(rank);
    }
    let heading = ["ranks", "hosts", "for", "state"].map(String::from);
    let rows =
        Vec::from_iter([heading].into_iter().chain(groups.values().take(GROUPS).map(|ranks| row(report, ranks))));
    let [a, b, c] = [0, 1, 2].map(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let mut lines = vec![format!("{}{}.", verdict.text[..1].to_uppercase(), &verdict.text[1..]), String::new()];
    lines.extend(rows.iter().map(|[ranks, hosts, time, doing]| format!("{ranks:a$}  {hosts:b$}  {time:>c$}  {doing}")));
    let rest: usize = groups.values().skip(GROUPS).map(Vec::len).sum();
    lines.extend((rest > 0).then(|| format!("{rest} more ranks are in other calls, which --json shows")));

    lines.push(format!("\n{}", if report.paths.is_empty() { "No path is lost or slow." } else { "Paths:" }));
    lines.extend(report.paths.iter().take(PATHS).map(|path| format!("  {}", plain(path))));
    lines.extend((report.paths.len() > PATHS).then(|| format!("  and {} more", report.paths.len() - PATHS)));
    lines.extend(
        (!report.late.is_empty()).then(|| format!("\nLast to come, in the past {}:", words::time(report.window))),
    );
    lines.extend(report.late.iter().take(LATE).filter(|late| late.cost > report.late[0].cost / 20.0).map(|late| {
        let (host, times) = (
            plain(&report.ranks[late.rank].host),
            if late.times == 1 { "once".into() } else { format!("{} times", late.times) },
        );
        format!("  rank {} on {host}, {times}, which cost the others {} in all", late.rank, words::time(late.cost))
    }));
    lines.join("\n") + "\n"
}
