//! `zcoll bench`. `docs/performance.md` has the method.

mod compile;
mod layouts;
mod offload;
mod overlap;
mod pairs;
mod plain;
mod plot;
mod report;
mod timing;
mod transpose;
mod typed;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use zcoll::Comm;

use self::layouts::Named;
use self::report::Report;
pub use self::timing::middle;
use self::timing::{Bench, Row};
use crate::args::Output;
use crate::job::Ranks;

#[derive(clap::Args)]
pub struct Args {
    /// What to time [default: allreduce_typed and bcast_typed]
    #[arg(value_name = "SUITE", value_parser = suite)]
    suites: Vec<Suite>,
    #[command(flatten)]
    ranks: Ranks,
    /// A file with a name, an element type and a layout on each line, separated by tabs
    #[arg(long, value_name = "FILE", conflicts_with = "layout")]
    layouts: Option<PathBuf>,
    /// One layout, or @FILE
    #[arg(long = "type", value_name = "LAYOUT")]
    layout: Option<String>,
    /// Put the data in Buffers, and not in private memory
    #[arg(long)]
    heap: bool,
    /// Where in a page each buffer starts. Large blocks from malloc start at 16
    #[arg(long, value_name = "BYTES", default_value = "16", value_parser = crate::args::bytes, allow_negative_numbers = true)]
    offset: usize,
    /// Also draw the times and bandwidths
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Print CSV
    #[arg(long)]
    csv: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Suite {
    Pack,
    Unpack,
    Allreduce,
    Bcast,
    AllreduceTyped,
    BcastTyped,
    AccumulateTyped,
    Allgather,
    Alltoall,
    Transpose,
    Compile,
    Pairs,
    Overlap,
    Offload,
}

impl Suite {
    fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }
}

fn suite(text: &str) -> Result<Suite, String> {
    let names = || Suite::value_variants().iter().map(|suite| suite.name()).collect::<Vec<_>>().join(", ");
    Suite::from_str(&text.replace('-', "_"), true).map_err(|_| format!("the suites are {}", names()))
}

/// One line of the report.
enum Case<'a> {
    Plain(usize),
    Typed(&'a Named),
    /// An index list of this many entries.
    Compile(usize),
    Transpose {
        side: usize,
        axis: usize,
    },
}

impl Case<'_> {
    fn name(&self) -> String {
        match self {
            Self::Plain(number) | Self::Compile(number) => number.to_string(),
            Self::Typed(named) => named.name.clone(),
            Self::Transpose { side, axis } => format!("{}-{side}", ["x", "y", "z"][*axis]),
        }
    }

    fn measure(&self, suite: Suite, bench: &mut Bench) -> Result<Row> {
        match *self {
            Self::Plain(bytes) => plain::measure(bench, suite, bytes),
            Self::Compile(entries) => compile::measure(bench, entries),
            Self::Typed(named) => typed::measure(bench, suite, &named.datatype),
            Self::Transpose { side, axis } => transpose::measure(bench, side, axis),
        }
    }
}

fn cases(suite: Suite, layouts: &[Named]) -> Vec<Case<'_>> {
    match suite {
        Suite::Pack | Suite::Unpack | Suite::BcastTyped => layouts.iter().map(Case::Typed).collect(),
        Suite::AllreduceTyped | Suite::AccumulateTyped => {
            layouts.iter().filter(|named| named.is_summed).map(Case::Typed).collect()
        }
        Suite::Transpose => {
            [16, 32, 64, 128].into_iter().flat_map(|side| [1, 2].map(|axis| Case::Transpose { side, axis })).collect()
        }
        Suite::Allreduce | Suite::Bcast | Suite::Allgather | Suite::Alltoall => plain::SIZES.map(Case::Plain).into(),
        Suite::Compile => compile::ENTRIES.map(Case::Compile).into(),
        Suite::Pairs | Suite::Overlap | Suite::Offload => Vec::new(),
    }
}

pub fn main(args: &Args) -> Result<ExitCode> {
    let layouts = match (&args.layouts, &args.layout) {
        (Some(file), _) => layouts::read(file)?,
        (_, Some(text)) => vec![layouts::single(text)?],
        _ => layouts::tour()?,
    };
    let suites =
        if args.suites.is_empty() { vec![Suite::AllreduceTyped, Suite::BcastTyped] } else { args.suites.clone() };
    let apart = suites.iter().copied().find(|suite| matches!(suite, Suite::Pairs | Suite::Overlap | Suite::Offload));
    if let Some(name) = apart.map(Suite::name) {
        ensure!(suites.len() == 1, "{name} has a table of its own; run it alone");
        ensure!(args.plot.is_none(), "{name} has no plot; leave out --plot");
    }
    ensure!(args.offset < 4096, "--offset is a place in a page; give 0 to 4095");
    ensure!(
        args.offset.is_multiple_of(8)
            || !suites.iter().any(|suite| matches!(suite, Suite::Allreduce | Suite::Transpose | Suite::Offload)),
        "allreduce, transpose and offload time slices of f64; give an --offset that is a multiple of 8"
    );
    let work: Vec<_> =
        suites.iter().flat_map(|&suite| cases(suite, &layouts).into_iter().map(move |case| (suite, case))).collect();
    ensure!(
        !work.is_empty() || apart.is_some(),
        "allreduce_typed and accumulate_typed sum layouts of f32 or f64, and none was given"
    );
    let is_local = suites.iter().all(|suite| matches!(suite, Suite::Pack | Suite::Unpack | Suite::Compile));

    args.ranks.run(if is_local { 1 } else { 2 }, |mut world: Comm| {
        if apart == Some(Suite::Offload) {
            return offload::main(world, (args.heap, args.offset), args.csv).map(|()| ExitCode::SUCCESS);
        } else if let Some(suite) = apart {
            let main = if suite == Suite::Pairs { pairs::main } else { overlap::main };
            return main(&mut world, args.csv).map(|()| ExitCode::SUCCESS);
        }
        let plot = args.plot.as_deref().filter(|_| world.rank() == 0).map(Output::reserve).transpose()?;
        let mut results = Vec::<plot::Results>::new();
        let mut bench = Bench { world, heap: args.heap, offset: args.offset };
        // The tour shows what a `Buffer` changes. A CSV has no column to tell the two apart.
        let shows_both = args.suites.is_empty() && !args.heap && !args.csv;
        for is_second in [false, true].into_iter().take(1 + usize::from(shows_both)) {
            bench.heap |= is_second;
            let report = Report::start(&bench.world, args.csv, (bench.heap, is_second), work.len())?;
            for (suite, case) in &work {
                let (name, suite_name) = (case.name(), suite.name());
                report.begin(&suite_name, &name);
                let row = case.measure(*suite, &mut bench).with_context(|| format!("{suite_name} {name}"))?;
                report.print(&suite_name, &name, &row)?;
                let title = if is_second { format!("{suite_name} in Buffers") } else { suite_name };
                match results.last_mut().filter(|last| last.0 == title) {
                    Some(last) => last.1.push((name, row)),
                    None => results.push((title, vec![(name, row)])),
                }
            }
        }
        if let Some(file) = plot {
            file.write(&plot::draw(&results)?)?;
        }
        Ok(ExitCode::SUCCESS)
    })
}
