//! `zcoll bench offload`: what each provider gains on this fabric, beside zcoll's own algorithms and memcpy.

use std::io::Write;

use anyhow::{Result, ensure};
use zcoll::{Comm, Datatype, Offloading};

use super::report::record;
use super::timing::{Bench, Row};
use super::{Suite, plain, typed};
use crate::job;

/// The typed buffers have runs of this many doubles, with gaps as long.
const RUN: usize = 8;

fn measure(bench: &mut Bench, suite: Suite, bytes: usize) -> Result<Row> {
    if matches!(suite, Suite::Bcast | Suite::Allreduce) {
        return plain::measure(bench, suite, bytes);
    }
    let run = RUN.min(bytes / 8);
    typed::measure(bench, suite, &Datatype::of::<f64>().vector(bytes / 8 / run, run, 2 * run as isize)?)
}

/// Times both communicators at one size after the other, so that both meet the same load.
fn compare(name: &str, [own, offloading]: [&mut Bench; 2], suites: &[Suite], csv: bool) -> Result<()> {
    let progress = job::progress(&own.world, suites.len() * plain::SIZES.len());
    for (&suite, bytes) in suites.iter().flat_map(|suite| plain::SIZES.map(|bytes| (suite, bytes))) {
        let (without, before) = (measure(own, suite, bytes)?, own.world.counters());
        let with = measure(offloading, suite, bytes)?;
        // The barriers between the samples may be offloaded too, so only a refusal tells.
        let taken = if (own.world.counters() - before).refused_calls > 0 { "refused" } else { "taken" };
        let (times, suite) = ([without.median_ns, with.median_ns, with.memcpy_ns], suite.name());
        let ([ours, theirs, memcpy], gain) = (times.map(|time| time / 1e3), without.median_ns / with.median_ns);
        progress.inc(1);
        progress.suspend(|| match (own.world.rank(), csv) {
            (0, true) => {
                let numbers = times.map(|time| format!("{time:.1}"));
                record(
                    &[[name.into(), suite, bytes.to_string()], numbers]
                        .concat()
                        .into_iter()
                        .chain([taken.into()])
                        .collect::<Vec<_>>(),
                )
            }
            (0, false) => writeln!(
                std::io::stdout(),
                "{name:<13}{suite:<16}{bytes:>10}{ours:>12.2}{theirs:>13.2}{gain:>7.2}{memcpy:>12.2}  {taken}"
            ),
            _ => Ok(()),
        })?;
    }
    Ok(())
}

pub fn main(mut world: Comm, (heap, offset): (bool, usize), csv: bool) -> Result<()> {
    let (prints, nodes) = (world.rank() == 0, job::first_ranks(&mut world)?.len());
    ensure!(
        nodes > 1,
        "providers work between nodes; run on several, or on one host set ZCOLL_TRANSPORT to tcp or verbs"
    );
    if prints && csv {
        writeln!(std::io::stdout(), "provider,suite,bytes,own_ns,provider_ns,memcpy_ns,answer")?;
    } else if prints {
        let (ranks, fabric) = (world.size(), world.fabric().name());
        writeln!(std::io::stdout(), "Ranks: {ranks}. Nodes: {nodes}. Transport: {fabric}. Every result is checked.\n")?;
        writeln!(
            std::io::stdout(),
            "{:<13}{:<16}{:>10}{:>12}{:>13}{:>7}{:>12}",
            "provider",
            "suite",
            "bytes",
            "zcoll us",
            "provider us",
            "gain",
            "memcpy us"
        )?;
    }
    let mut own = Bench { world: world.dup_offloading(Offloading::Off)?, heap, offset };
    let all = [Suite::Bcast, Suite::BcastTyped, Suite::Allreduce, Suite::AllreduceTyped];
    for (wish, label, suites) in [
        (Offloading::Auto, "SHARP", &all[..]),
        (Offloading::Ucc, "ucc", &all),
        (Offloading::Multicast, "multicast", &all[..2]),
    ] {
        let why = match world.dup_offloading(wish).map(|comm| (comm.provider(), comm)) {
            Ok((Some(name), world)) => {
                compare(name, [&mut own, &mut Bench { world, heap, offset }], suites, csv)?;
                continue;
            }
            Ok((None, _)) => "it does not start; ZCOLL_LOG=debug says why".into(),
            Err(zcoll::Error::Offload(why)) => why,
            Err(error) => return Err(error.into()),
        };
        prints.then(|| job::say(format_args!("zcoll: {label} is not timed: {why}")));
    }
    Ok(())
}
