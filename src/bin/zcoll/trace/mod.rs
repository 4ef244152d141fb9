//! `zcoll trace`: one timeline from the ranks' files, and where their time went.

mod perfetto;
mod plot;
mod read;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use zcoll::status::answer::{ANYONE, Span};
use zcoll::status::blame::{Timelines, apart};
use zcoll::status::records::Record;
use zcoll::status::words::{self, plain};

use self::read::{Job, Timeline};

/// The most ranks that get a line.
const SHOWN: usize = 16;
/// A rank that has cost less than this share of all waiting is not named.
const LEAST_SHARE: f64 = 0.05;

#[derive(clap::Args)]
pub struct Args {
    /// What ZCOLL_TRACE was set to
    folder: PathBuf,
    /// Where to write the timeline [default: trace.json in the folder]
    #[arg(short, long, value_name = "FILE.json")]
    output: Option<PathBuf>,
    /// Also draw where each rank's time went [default: trace.svg in the folder]
    #[arg(long, value_name = "FILE.svg", num_args = 0..=1)]
    plot: Option<Option<PathBuf>>,
}

/// One rank's seconds, from its start to the end of its last call.
struct Shares {
    rank: usize,
    whole: f64,
    moving: f64,
    /// By the rank at the end of the chain, and where a receive would have taken any.
    waiting: Vec<(usize, f64)>,
    for_any: f64,
}

impl Shares {
    fn waited(&self) -> f64 {
        self.for_any + self.waiting.iter().map(|it| it.1).sum::<f64>()
    }

    fn outside(&self) -> f64 {
        (self.whole - self.moving - self.waited()).max(0.0)
    }
}

fn spans<'a>(records: impl IntoIterator<Item = &'a Record>) -> Vec<Span> {
    records.into_iter().map(|it| Span { start: it.times[0], end: it.times[1], rank: ANYONE, meeting: None }).collect()
}

fn seconds(spans: Vec<Span>) -> f64 {
    apart(spans).iter().map(|span| span.end - span.start).sum::<u64>() as f64 / 1e9
}

fn share_out(job: &Job) -> Vec<Shares> {
    let each =
        |of: fn(&Timeline) -> Vec<Span>| (0..job.size).map(|it| job.ranks.get(&it).map_or(Vec::new(), of)).collect();
    let timelines =
        Timelines::new(each(|it| it.waits.iter().map(Record::as_wait).collect()), each(|it| spans(&it.calls)));
    let shares = |(&rank, it): (&usize, &Timeline)| {
        let all = || it.calls.iter().chain(&it.waits);
        let whole = all().map(|record| record.times[1]).max().unwrap_or(0).saturating_sub(it.start[0]) as f64 / 1e9;
        let waiting =
            timelines.charges(rank, 0).into_iter().map(|(culprit, time, _)| (culprit, time as f64 / 1e9)).collect();
        let shares = Shares { rank, whole, moving: 0.0, waiting, for_any: timelines.for_anyone(rank) as f64 / 1e9 };
        Shares { moving: (seconds(spans(all())) - shares.waited()).max(0.0), ..shares }
    };
    job.ranks.iter().map(shares).collect()
}

/// The ranks that have cost the others much, and those seconds, with the most first.
fn culprits(ranks: &[Shares]) -> Vec<(usize, f64)> {
    let mut costs = BTreeMap::<usize, f64>::new();
    ranks.iter().flat_map(|it| &it.waiting).for_each(|&(rank, time)| *costs.entry(rank).or_default() += time);
    let least = costs.values().fold(0.0, |most, &cost| cost.max(most)) * LEAST_SHARE;
    let mut all = Vec::from_iter(costs.into_iter().filter(|it| it.1 >= least));
    all.sort_by(|a, b| b.1.total_cmp(&a.1));
    all
}

fn describe(job: &Job, ranks: &[Shares], culprits: &[(usize, f64)]) -> Vec<String> {
    let total = |of: &dyn Fn(&Shares) -> f64| ranks.iter().map(of).sum::<f64>();
    let share = |time: f64| format!("{:.0}%", 100.0 * time / total(&|it| it.whole).max(1e-9));
    let [moving, waiting, outside] =
        [total(&|it| it.moving), total(&Shares::waited), total(&Shares::outside)].map(share);
    let mut lines = vec![format!(
        "The ranks spent {moving} of their time moving data, {waiting} waiting, and {outside} outside any call."
    )];
    lines.extend(culprits.iter().take(3).map(|&(rank, cost)| {
        let host = job.ranks.get(&rank).map(|it| format!(" on {}", plain(&it.host))).unwrap_or_default();
        format!("Waiting for rank {rank}{host} cost the others {}, or {}.", words::time(cost), share(cost))
    }));
    lines.push(format!("\n{:>6}{:>10}{:>10}{:>10}{:>10}  mostly for", "rank", "calls", "outside", "moving", "waiting"));
    let is_named = |it: &&Shares| culprits.iter().take(3).any(|culprit| culprit.0 == it.rank);
    lines.extend(ranks.iter().enumerate().filter(|(nth, it)| *nth < SHOWN || is_named(it)).map(|(_, it)| {
        let [outside, moving, waiting] = [it.outside(), it.moving, it.waited()].map(words::time);
        let most = it.waiting.iter().max_by(|a, b| a.1.total_cmp(&b.1)).filter(|most| most.1 >= it.for_any);
        let whom =
            most.map_or(if it.for_any > 0.0 { "any rank" } else { "" }.into(), |most| format!("rank {}", most.0));
        let line = format!(
            "{:>6}{:>10}{outside:>10}{moving:>10}{waiting:>10}  {whom}",
            it.rank,
            job.ranks[&it.rank].calls.len()
        );
        line.trim_end().into()
    }));
    lines.push(String::new());
    let missing = Vec::from_iter((0..job.size).filter(|rank| !job.ranks.contains_key(rank)));
    let dropped: usize = job.ranks.values().map(|it| it.dropped).sum();
    lines.extend((ranks.len() > SHOWN).then(|| format!("--plot shows all {} ranks.", ranks.len())));
    lines.extend(
        (!missing.is_empty()).then(|| {
            format!("There is no file of {}; bring every host's files to the folder.", words::ranks(&missing))
        }),
    );
    lines.extend(
        (dropped > 0)
            .then(|| format!("{dropped} records are missing, since a disk did not keep up; trace to a local one.")),
    );
    lines.extend(
        (job.unaligned > 0)
            .then(|| format!("The clocks of {} ranks could only be set by their hosts' time of day.", job.unaligned)),
    );
    lines.extend((job.earlier > 0).then(|| format!("This is the latest of {} jobs in the folder.", job.earlier + 1)));
    lines
}

pub fn main(args: &Args) -> Result<()> {
    let job = read::read(&args.folder)?;
    let path = args.output.clone().unwrap_or_else(|| args.folder.join("trace.json"));
    let written = std::fs::File::create(&path).map_err(Into::into).and_then(|file| perfetto::write(&job, file));
    written.with_context(|| format!("cannot write {}", path.display()))?;
    let ranks = share_out(&job);
    let culprits = culprits(&ranks);
    let mut lines = describe(&job, &ranks, &culprits);
    lines.push(format!("Perfetto opens {}.", path.display()));
    if let Some(given) = &args.plot {
        let path = given.clone().unwrap_or_else(|| args.folder.join("trace.svg"));
        let svg = plot::draw(&ranks, &Vec::from_iter(culprits.iter().map(|it| it.0)))?;
        std::fs::write(&path, svg).with_context(|| format!("cannot write {}", path.display()))?;
        lines.push(format!("The plot is in {}.", path.display()));
    }
    Ok(writeln!(std::io::stdout(), "{}", lines.join("\n"))?)
}
