//! `zcoll tune`: times the same calls under rival settings, and writes down the winners.

mod choice;
mod links;
mod trial;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use zcoll::{Comm, Fabric};

use self::choice::{best, switches, threshold};
use self::trial::{Tuner, Work};
use crate::args::Output;
use crate::job;

const ALWAYS: &str = "1";
const NEVER: &str = "1TiB";
/// Long enough for a layout's runs to count, and for the longest segment to be pipelined.
const MESSAGE: usize = 1 << 20;
const LONG_MESSAGE: usize = 8 << 20;

type Maker = fn(usize) -> Work;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    ranks: job::Ranks,
    /// The file to write, for ZCOLL_TUNING to name
    #[arg(short, long, value_name = "FILE", default_value = "zcoll-tuning.toml")]
    output: PathBuf,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    args.ranks.run(2, |mut world| {
        anyhow::ensure!(world.size() > 1, "tuning needs at least two ranks");
        let file = (world.rank() == 0).then(|| Output::reserve(&args.output)).transpose()?;
        let (ranks, fabric) = (world.size(), world.fabric().name());
        let lines = measure(&mut world)?;
        if let Some(file) = file {
            let text = format!(
                "# Measured by `zcoll tune` on {ranks} ranks over {fabric}.\nversion = 1\n{}\n",
                lines.join("\n")
            );
            file.write(&text)?;
            writeln!(
                std::io::stdout(),
                "{text}\nTo use it, set ZCOLL_TUNING to {}",
                std::path::absolute(&args.output)?.display()
            )?;
        }
        Ok(world.close().map(|()| ExitCode::SUCCESS)?)
    })
}

fn doubling(from: usize, to: usize, factor: usize) -> Vec<usize> {
    std::iter::successors(Some(from), |size| Some(size * factor)).take_while(|&size| size <= to).collect()
}

/// The file's lines. What this job cannot measure is left to its default.
fn measure(world: &mut Comm) -> Result<Vec<String>> {
    let firsts = job::first_ranks(world)?;
    let (node_count, has_neighbours) = (firsts.len(), firsts.len() < world.size());
    let on_verbs = matches!(world.fabric(), Fabric::Verbs { .. });
    let figures = if node_count > 1 { links::measure(world, &firsts[1..])?.into() } else { Vec::new() };
    // A rank sends to the one as far along as a node is long, which is on another.
    let (mut tuner, mut lines) = (Tuner::new(world, firsts.get(1).copied().unwrap_or(1))?, Vec::new());
    for (name, value) in figures {
        lines.push(format!("{} = \"{value}\"", name.to_lowercase()));
        tuner.keep(name, value);
    }
    let mut segment = |name: &str, sizes: Vec<usize>, works: &[Work]| {
        let chosen = sizes[best(&tuner.compare(name, &sizes, works)?)];
        tuner.keep(name, chosen);
        anyhow::Ok(format!("{} = {chosen}", name.to_lowercase()))
    };
    let long = [Work::Allreduce(MESSAGE), Work::Allreduce(LONG_MESSAGE), Work::Bcast(LONG_MESSAGE)];
    if has_neighbours {
        lines.push(segment("NODE_SEGMENT", doubling(16 << 10, 64 << 10, 2), &long)?);
    }
    if node_count == 1 {
        return Ok(lines);
    }
    lines.push(segment("SEGMENT", doubling(64 << 10, 4 << 20, 4), &long)?);

    let thresholds: [(_, _, Maker); 3] = [
        ("LOCAL_RUN", doubling(256, 32 << 10, 2), |run| Work::Runs { run, on_both_sides: false }),
        ("REMOTE_RUN", doubling(2 << 10, 128 << 10, 2), |run| Work::Runs { run, on_both_sides: true }),
        ("REGISTER_MIN", doubling(16 << 10, 2 << 20, 2), Work::Slice),
    ];
    for (name, sizes, work) in thresholds.into_iter().filter(|_| on_verbs) {
        let times = tuner.compare(name, &[ALWAYS, NEVER], &sizes.iter().map(|&size| work(size)).collect::<Vec<_>>())?;
        let chosen = sizes[0] << threshold(&times[0], &times[1]);
        tuner.keep(name, chosen);
        lines.push(format!("{} = {chosen}", name.to_lowercase()));
    }

    lines.push(format!("switch_nodes = {node_count}"));
    let collectives: [(_, Maker); 3] =
        [("allreduce", Work::Allreduce), ("bcast", Work::Bcast), ("allgather", Work::Allgather)];
    for (name, work) in collectives {
        let sizes = doubling(256, 4 << 20, 4);
        let works: Vec<_> = sizes.iter().map(|&size| work(size)).collect();
        let points = switches(&tuner.compare("ALGORITHM", &["latency", "bandwidth", "ring"], &works)?);
        // A switch lies between two sizes that were measured.
        let [a, b] = points.map(|index| sizes.get(index).map_or("\"never\"".into(), |size| (size / 2).to_string()));
        lines.push(format!("{name}_switches = [{a}, {b}]"));
    }
    Ok(lines)
}
