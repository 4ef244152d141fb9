//! `zcoll run`: starts ranks on this host, serves them PMI-1, and ends them together.

mod binding;
mod labels;
mod pmi;
mod rank;

use std::ffi::OsString;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use self::rank::Rank;
use crate::job::say;

const MOST_RANKS: usize = 4096;
/// After a failure, the others have this long to notice it and say so themselves.
const NOTICE: Duration = Duration::from_millis(500);
/// After being asked to end, they have this long before they are killed.
const GRACE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// The number of ranks. `-np` works too
    #[arg(short = 'n', long, alias = "np", value_name = "N", value_parser = rank_count)]
    pub ranks: usize,
    /// Let the other ranks go on when one fails
    #[arg(long)]
    pub keep_going: bool,
    /// Leave every rank free to run on any CPU
    #[arg(long)]
    pub unbound: bool,
    /// Put its rank in front of each line of a rank's output
    #[arg(long)]
    pub label: bool,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

pub fn rank_count(text: &str) -> Result<usize> {
    let count = crate::args::number(text)?;
    ensure!((1..=MOST_RANKS).contains(&count), "one host takes 1 to {MOST_RANKS} ranks");
    Ok(count)
}

/// The command line, with `mpirun`'s `-np` among the options of `run` spelled as a long option.
pub fn with_np_spelled_out(mut line: Vec<OsString>) -> Vec<OsString> {
    if line.get(1).is_some_and(|command| command == "run") {
        let mut options =
            line[2..].iter_mut().take_while(|word| *word != "--" && word.as_encoded_bytes().starts_with(b"-"));
        if let Some(word) = options.find(|word| *word == "-np") {
            *word = "--np".into();
        }
    }
    line
}

/// A port for PyTorch's store: one that is free now, or without a network, PyTorch's usual one.
fn master_port() -> u16 {
    TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|free| free.local_addr()).map_or(29500, |free| free.port())
}

pub fn main(args: &Args) -> Result<ExitCode> {
    // With SIGTTIN blocked, reading the terminal from the background fails and does not stop the job.
    let watched =
        SigSet::from_iter([Signal::SIGCHLD, Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT]);
    (watched | Signal::SIGTTIN).thread_block()?;
    let signals = SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    let (mut labels, port) = (labels::Labels::default(), master_port());
    let (mut server, mut ranks) = (pmi::Server::default(), Vec::new());
    for (rank, cpus) in binding::shares(args.ranks)?.into_iter().enumerate() {
        let cpus = cpus.filter(|_| !args.unbound);
        let started = server.add_rank().and_then(|socket| Rank::start(args, rank, socket, cpus, port));
        ranks.push(started.with_context(|| format!("cannot start {} as rank {rank}", args.command[0].display()))?);
        ranks[rank].output().map_or(Ok(()), |output| labels.add(rank, output))?;
    }

    let mut status = 0;
    // The next signal to send to the ranks, and when.
    let mut ending: Option<(Signal, Instant)> = None;
    while ranks.iter().any(Rank::is_running) {
        let mut watching: Vec<_> =
            server.sockets().chain([signals.as_fd()]).map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let _ = poll(&mut watching, if ending.is_some() { PollTimeout::from(20u8) } else { PollTimeout::NONE });
        while let Some(caught) = signals.read_signal()? {
            let signal = Signal::try_from(caught.ssi_signo as i32)?;
            if signal != Signal::SIGCHLD {
                status = if status == 0 { 128 + signal as u8 } else { status };
                ending = Some((if ending.is_some() { Signal::SIGKILL } else { signal }, Instant::now()));
            }
        }
        for (index, rank) in ranks.iter_mut().enumerate() {
            let Some((code, how)) = rank.newly_ended()? else { continue };
            server.rank_ended(index);
            if code != 0 && ending.is_none() {
                say(format_args!("zcoll: rank {index} {how}"));
                status = if status == 0 { code } else { status };
                ending = (!args.keep_going).then(|| (Signal::SIGTERM, Instant::now() + NOTICE));
            }
        }
        server.serve();
        if let Some((signal, _)) = ending.filter(|&(_, when)| Instant::now() >= when) {
            ranks.iter().for_each(|rank| rank.signal(signal));
            ending = Some((Signal::SIGKILL, Instant::now() + GRACE));
        }
    }
    if status != 0 {
        // What the ranks started goes with them.
        ranks.iter().for_each(|rank| rank.signal(Signal::SIGKILL));
    }
    Ok(status.into())
}
