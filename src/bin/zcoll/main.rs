//! The `zcoll` command.

mod args;
mod bench;
mod check;
mod explain;
mod info;
mod job;
mod manuals;
mod pack;
mod plan;
mod preload;
mod run;
mod status;
mod trace;
mod tune;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// Zero-copy collectives on strided, indexed and struct-shaped buffers
#[derive(Parser)]
#[command(name = "zcoll", version = zcoll::VERSION)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start ranks of a program on this host
    Run(run::Args),
    /// Run an MPI program with its calls on zcoll. Start it with the MPI's own launcher
    Preload(preload::Args),
    /// Ask a running job what its ranks are doing, and which of them hold it up
    Status(status::Args),
    /// Turn what ZCOLL_TRACE has recorded into a timeline for Perfetto, and say where the time went
    Trace(trace::Args),
    /// Show a layout's bounds, runs and compiled form, and the path that it would take
    Explain(explain::Args),
    /// Gather a layout's bytes from a raw file into a new one
    Pack(pack::Args),
    /// Scatter packed bytes into an existing raw file
    Unpack(pack::Args),
    /// Time packing and collectives beside memcpy
    Bench(bench::Args),
    /// Check every operation on random layouts against a naive model
    Check(check::Args),
    /// Measure thresholds, segment sizes and algorithm switch points, and write them to a file
    Tune(tune::Args),
    /// Show the stages of a collective on a cluster of any shape, and their modelled cost
    Plan(plan::Args),
    /// Show this host's devices, ports, limits, CPU features and settings, and what will hurt
    Info(info::Args),
    /// Write the manual pages and the shells' completions
    #[command(hide = true)]
    Manuals(manuals::Args),
}

fn dispatch(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Run(args) => run::main(&args),
        Command::Preload(args) => preload::main(&args).map(|never| match never {}),
        Command::Manuals(args) => manuals::main(&args, Cli::command()).map(|()| ExitCode::SUCCESS),
        Command::Bench(args) => bench::main(&args),
        Command::Check(args) => check::main(&args),
        Command::Tune(args) => tune::main(&args),
        Command::Explain(args) => explain::main(&args).map(|()| ExitCode::SUCCESS),
        Command::Status(args) => status::main(&args).map(|()| ExitCode::SUCCESS),
        Command::Trace(args) => trace::main(&args).map(|()| ExitCode::SUCCESS),
        Command::Plan(args) => plan::main(&args).map(|()| ExitCode::SUCCESS),
        Command::Pack(args) => pack::pack(&args).map(|()| ExitCode::SUCCESS),
        Command::Unpack(args) => pack::unpack(&args).map(|()| ExitCode::SUCCESS),
        Command::Info(args) => info::main(&args).map(|()| ExitCode::SUCCESS),
    }
}

fn main() -> ExitCode {
    let command = Cli::parse_from(run::with_np_spelled_out(std::env::args_os().collect())).command;
    zcoll::log_to_stderr();
    dispatch(command).unwrap_or_else(|error| {
        // A reader such as `head` may close the pipe early, which is no fault.
        if error.downcast_ref::<std::io::Error>().is_some_and(|cause| cause.kind() == std::io::ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        job::say(format_args!("zcoll: {error:#}"));
        ExitCode::FAILURE
    })
}
