//! `zcoll status`: asks a running job, and shows who holds it up.

mod text;

use std::io::{IsTerminal, Write};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use zcoll::status::answer::Question;
use zcoll::status::directory::Directory;
use zcoll::status::survey::{Heard, Limits, Survey};
use zcoll::status::verdict::{Rank, Report, Verdict};
use zcoll::status::words::{self, plain};

const LIMITS: Limits = Limits { each: Duration::from_secs(1), all: Duration::from_millis(1300), sockets: 4096 };
const BETWEEN_LOOKS: Duration = Duration::from_secs(1);
/// The most ranks in one `waiting_for`, since each of thousands may wait for thousands.
const MOST_AWAITED: usize = 256;

#[derive(clap::Args)]
pub struct Args {
    /// The process id of any of the job's ranks on this host [default: this user's only job]
    pid: Option<u32>,
    /// Print JSON, on one line
    #[arg(long)]
    json: bool,
    /// Ask again every second, until the job ends
    #[arg(long)]
    watch: bool,
    /// Also show this rank's last calls
    #[arg(long, value_name = "RANK")]
    calls: Option<usize>,
}

fn find(pid: Option<u32>) -> Result<(u32, Directory)> {
    if let Some(pid) = pid {
        return Ok((pid, Directory::of_process(pid)?));
    }
    let mut all = Directory::of_user()?;
    let describe = |(pid, job): &(u32, Directory)| {
        let program = std::fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
        format!("\n  {pid}: rank {} of {}, {}", job.rank, job.ranks.len(), plain(program.trim_end()))
    };
    match all.len() {
        0 => bail!("you have no job of several ranks on this host; ask on one of the job's hosts, as its user"),
        1 => Ok(all.remove(0)),
        jobs => bail!(
            "you have {jobs} jobs on this host; give one of these process ids:{}",
            String::from_iter(all.iter().map(describe))
        ),
    }
}

fn to_json(report: &Report, verdict: &Verdict) -> Value {
    let rank = |(rank, it): (usize, &Rank)| {
        let need = it.needs.first();
        let awaited = it.shown_needs().iter().flat_map(|need| need.others(rank).take(MOST_AWAITED));
        json!({
            "rank": rank,
            "host": it.host,
            "pid": it.pid,
            "state": it.condition.name(),
            "call": need.map(|need| &need.wait.call),
            "communicator": need.map(|need| &need.wait.communicator),
            "tag": need.and_then(|need| need.wait.tag),
            "seconds": it.seconds.unwrap_or(0.0),
            "waiting_for": Vec::from_iter(std::collections::BTreeSet::from_iter(awaited).into_iter().take(MOST_AWAITED)),
        })
    };
    let late = report.late.iter().map(|late| json!({ "rank": late.rank, "times": late.times, "seconds": late.cost }));
    json!({
        "verdict": verdict.text,
        "holding_up": verdict.holding_up,
        "ranks": Vec::from_iter(report.ranks.iter().enumerate().map(rank)),
        "paths": report.paths,
        "late": Vec::from_iter(late),
        "late_window_seconds": report.window,
    })
}

pub fn main(args: &Args) -> Result<()> {
    let (pid, directory) = find(args.pid)?;
    let size = directory.ranks.len();
    ensure!(
        directory.is_within_reach(),
        "process {pid} is in another network namespace; ask there, as with `nsenter -t {pid} -n zcoll status {pid}`"
    );
    ensure!(args.calls.is_none_or(|rank| rank < size), "--calls takes a rank of the job, from 0 to {}", size - 1);
    let (mut survey, mut out) = (Survey::new(directory), std::io::stdout().lock());
    for round in 0..if args.watch { usize::MAX } else { 1 } {
        std::thread::sleep(BETWEEN_LOOKS * u32::from(round > 0));
        let heard = survey.ask(0..size, Question::State, LIMITS);
        if !heard.iter().any(|said| matches!(said, Heard::Answer(..) | Heard::Stopped)) {
            ensure!(round > 0, "no rank of the job answers; it has ended");
            break;
        }
        let asked = args.calls.filter(|&rank| heard[rank].answer().is_some());
        let told = asked.and_then(|rank| survey.ask(rank..rank + 1, Question::Calls, LIMITS).pop());
        let calls = told.as_ref().and_then(Heard::answer).map(|answer| {
            Vec::from_iter(
                answer.calls.iter().map(|(start, call)| (answer.now.saturating_sub(*start) as f64 / 1e9, call)),
            )
        });
        let report = Report::new(&survey.directory, &heard);
        let verdict = report.verdict();
        if args.json {
            let mut all = to_json(&report, &verdict);
            if args.calls.is_some() {
                all["calls"] =
                    calls.iter().flatten().map(|(age, call)| json!({ "seconds_ago": age, "call": call })).collect();
            }
            writeln!(out, "{all}")?;
            continue;
        }
        let opening = if args.watch && out.is_terminal() {
            "\x1b[H\x1b[2J"
        } else if round > 0 {
            "\n"
        } else {
            ""
        };
        write!(out, "{opening}{}", text::describe(&report, &verdict))?;
        match (args.calls, calls) {
            (Some(rank), Some(calls)) => {
                writeln!(out, "\nThe last calls of rank {rank}:")?;
                calls.iter().try_for_each(|(age, call)| writeln!(out, "{:>10} ago  {call}", words::time(*age)))?;
            }
            (Some(rank), None) => writeln!(out, "\nRank {rank} does not answer, so its calls are not known.")?,
            _ => {}
        }
    }
    Ok(())
}
