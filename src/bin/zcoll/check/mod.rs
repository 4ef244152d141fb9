//! `zcoll check`: every operation on random layouts that differ by rank, against a naive model.

mod case;
mod faults;
mod memory;
mod shape;
mod side;
mod values;
mod window;

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Result, anyhow, ensure};
use zcoll::{Call, Comm, Counters, Fabric, Op};

use self::case::{Case, Fault};
use self::values::mix;
use crate::{args, job};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    ranks: job::Ranks,
    /// The same seed gives the same cases
    #[arg(long, value_name = "S", default_value = "1", value_parser = args::number)]
    seed: usize,
    /// How many cases to run. The default has every operation at every kind of size
    #[arg(long, value_name = "K", default_value = "115", value_parser = args::number)]
    cases: usize,
    /// The number of the first case, to replay one
    #[arg(long, value_name = "K", default_value = "0", value_parser = args::number)]
    first: usize,
    /// Fail unless the job uses this transport between nodes
    #[arg(long, value_name = "TRANSPORT", value_parser = ["verbs", "tcp", "shm"], ignore_case = true)]
    require: Option<String>,
    /// Put most buffers of collectives and messages on an NVIDIA GPU, and leave the rest on the host
    #[arg(long)]
    gpu: bool,
    /// Also kill ranks and mismatch calls, and see that each gives the right error in time
    #[arg(long)]
    faults: bool,
    /// Given to the jobs that --faults starts
    #[arg(long, hide = true)]
    kill: Option<faults::Death>,
    /// Print one JSON object, with counts summed over the ranks
    #[arg(long)]
    json: bool,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    ensure!(args.cases > 0, "a check of no cases would prove nothing; give --cases 1 or more");
    args.ranks.run(2, |mut world| {
        if let Some(death) = args.kill {
            return faults::suffer(world, death).map(|()| ExitCode::SUCCESS);
        }
        if world.provider() == Some("multicast") {
            world = world.dup_offloading(zcoll::Offloading::Multicast)?;
            world.set_name("world");
        }
        let hosts = job::hosts(&mut world)?;
        describe(&mut world, &hosts, args)?;
        let (mut failures, progress) = (0, job::progress(&world, args.cases));
        for number in (args.first..=usize::MAX).take(args.cases) {
            let blame = Blame { args, hosts: &hosts, rank: world.rank(), number };
            let faults = run_case(&mut world, args.seed as u64, number, args.gpu).map_err(|error| {
                let source = if let zcoll::Error::RankLost { rank, .. } = error { Some(rank) } else { None };
                anyhow!(blame.text(&Fault { what: error.to_string(), source }))
            })?;
            failures += u64::from(!faults.is_empty());
            progress.suspend(|| faults.iter().for_each(|fault| job::say(format_args!("zcoll: {}", blame.text(fault)))));
            progress.inc(1);
        }
        progress.finish_and_clear();

        let [survived, not_survived] = if args.faults { faults::run(&mut world, &hosts)? } else { [0; 2] };
        summarise(&mut world, args, failures + not_survived, survived)
    })
}

fn summarise(world: &mut Comm, args: &Args, own_failures: u64, survived: u64) -> Result<ExitCode> {
    let Counters { zero_copy_bytes, staged_bytes, offloaded_calls, refused_calls, repair_bytes, window_ops, .. } =
        world.counters();
    let mut totals =
        [own_failures, zero_copy_bytes, staged_bytes, offloaded_calls, refused_calls, repair_bytes, window_ops];
    world.allreduce(&mut totals, Op::Sum)?;
    // The sum is the library's own work, so a rank's own failures count whatever it says.
    let ([failures, zero_copy, staged, offloaded, refused, repaired, window_ops], cases) = (totals, args.cases);
    let failures = failures.max(own_failures);
    if world.rank() == 0 && args.json {
        let summary = serde_json::json!({
            "cases": cases,
            "failures": failures,
            "zero_copy_bytes": zero_copy,
            "staged_bytes": staged,
            "offloaded_calls": offloaded,
            "refused_calls": refused,
            "repair_bytes": repaired,
            "window_ops": window_ops,
            "faults_survived": survived,
        });
        writeln!(std::io::stdout(), "{summary}")?;
    } else if world.rank() == 0 {
        let (verdict, ranks) = (if failures == 0 { "ok" } else { "FAILED" }, world.size());
        let faults = if args.faults { format!(", {survived} faults survived") } else { String::new() };
        let refused = if refused > 0 { format!(" and {refused} refused") } else { String::new() };
        writeln!(
            std::io::stdout(),
            "{verdict}: {cases} cases on {ranks} ranks, {failures} failures; {zero_copy} bytes sent zero-copy, \
             {staged} staged, {offloaded} calls offloaded{refused}, {window_ops} window operations{faults}"
        )?;
    }
    // No rank's exit status may end the job before the summary is out.
    world.barrier()?;
    Ok(if failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Prints each host's transport, device and rate, and holds the job to `--require`.
fn describe(world: &mut Comm, hosts: &[String], args: &Args) -> Result<()> {
    let own = match world.fabric() {
        Fabric::Verbs { device, port, rate, .. } => format!("verbs, {device} port {port}, {rate} Gb/s"),
        Fabric::Tcp { address, .. } => format!("tcp, {address}"),
        other => other.name().to_owned(),
    };
    let own = world.provider().map_or(own.clone(), |provider| format!("{own}, offload {provider}"));
    let mut lines: Vec<(String, usize)> = Vec::new();
    for (host, fabric) in hosts.iter().zip(job::gather_text(world, &own)?) {
        let line = format!("{host}: {fabric}");
        match lines.iter_mut().find(|known| known.0 == line) {
            Some(known) => known.1 += 1,
            None => lines.push((line, 1)),
        }
    }
    for (line, ranks) in lines.iter().filter(|_| world.rank() == 0 && !args.json) {
        writeln!(std::io::stdout(), "{line}, {ranks} rank{}", if *ranks == 1 { "" } else { "s" })?;
    }
    let used = world.fabric().name();
    if let Some(required) = args.require.as_ref().filter(|required| !required.eq_ignore_ascii_case(used)) {
        world.barrier()?;
        anyhow::bail!(
            "{required} is required, but the job uses {used}; see `zcoll info` on each host, or set ZCOLL_TRANSPORT={required}"
        );
    }
    Ok(())
}

/// Runs a case on the whole job, on parts of it, or on two threads. Sources are ranks of the job.
fn run_case(world: &mut Comm, seed: u64, number: usize, has_gpu: bool) -> zcoll::Result<Vec<Fault>> {
    let run =
        |comm: &mut Comm, seed, twice| Case::new(seed, number, comm.rank(), comm.size())?.run(comm, twice, has_gpu);
    let faults = match number % 11 {
        2 => [window::run(world, seed, number)?, run(world, seed, false)?],
        4 => [run(world, seed, true)?, None],
        6 => [run(world, seed, false)?, check_order(world)?],
        8 => {
            let choice = |rank| (mix(seed, number, rank) % 2, (mix(seed, rank, number) % 4) as i64);
            let (colour, key) = choice(world.rank());
            let mut members: Vec<_> = (0..world.size()).filter(|&rank| choice(rank).0 == colour).collect();
            members.sort_by_key(|&rank| choice(rank).1);
            let mut part = world.split(colour, key)?;
            let misplaced = part.size() != members.len() || members[part.rank()] != world.rank();
            let fault = run(&mut part, seed, false)?
                .map(|fault| Fault { source: fault.source.and_then(|rank| members.get(rank).copied()), ..fault });
            [fault, misplaced.then(|| Fault { what: format!("split gave {part:?}"), source: None })]
        }
        10 => {
            let mut twin = world.dup()?;
            std::thread::scope(|threads| {
                let other = threads.spawn(|| run(&mut twin, !seed, false));
                zcoll::Result::Ok([
                    run(world, seed, false)?,
                    other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?,
                ])
            })?
        }
        _ => [run(world, seed, false)?, None],
    };
    Ok(faults.into_iter().flatten().collect())
}

/// Sends a long message and then short ones round a ring. They have to match in that order.
fn check_order(world: &mut Comm) -> zcoll::Result<Option<Fault>> {
    let (to, from) = ((world.rank() + 1) % world.size(), (world.rank() + world.size() - 1) % world.size());
    let (messages, mut room) = ([vec![7u32; 5000], vec![8], vec![9; 3]], vec![0u32; 5000]);
    let fault = zcoll::scope(|scope| {
        let mut fault = None;
        (0..)
            .zip(&messages)
            .try_for_each(|(tag, message)| scope.start(world, Call::send(message, to, tag)).map(drop))?;
        for (tag, message) in (0..).zip(&messages) {
            let status = world.recv(&mut room, None, None)?;
            if (status.source, status.tag) != (from, tag) || room[..status.bytes / 4] != *message {
                fault = Some(Fault { what: format!("message {tag} came as {status:?}"), source: Some(from) });
            }
        }
        zcoll::Result::Ok(fault)
    })?;
    world.barrier().map(|()| fault)
}

/// Where a fault was seen, and how to see it again.
struct Blame<'a> {
    args: &'a Args,
    hosts: &'a [String],
    rank: usize,
    number: usize,
}

impl Blame<'_> {
    fn text(&self, fault: &Fault) -> String {
        let Self { args, hosts, rank, number } = *self;
        let source = match fault.source {
            Some(source) => format!("from rank {source} on {}", hosts[source]),
            None => {
                let mut all = hosts.to_vec();
                all.dedup();
                format!(
                    "among ranks on {}{}",
                    all[..all.len().min(8)].join(", "),
                    if all.len() > 8 { ", ..." } else { "" }
                )
            }
        };
        let ranks = match args.ranks.are_the_launchers() {
            true => format!("  (under the same launcher, with {} ranks)", hosts.len()),
            false => format!(" -n {}", hosts.len()),
        };
        let gpu = if args.gpu { " --gpu" } else { "" };
        let replay = format!("zcoll check{gpu} --seed {} --first {number} --cases 1{ranks}", args.seed);
        format!(
            "case {number} failed at rank {rank} on {}, {source}: {}\n  replay with the same settings: {replay}",
            hosts[rank], fault.what
        )
    }
}
