//! How `bench`, `check` and `tune` get their ranks, and what they know of them.

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use zcoll::Comm;

use crate::run;

#[derive(clap::Args)]
pub struct Ranks {
    /// Start this many ranks on this host, outside a launcher [default: the launcher's job, or else 2]
    #[arg(short = 'n', long = "ranks", value_name = "N", value_parser = run::rank_count)]
    pub count: Option<usize>,
    /// Given to the ranks that this command has started
    #[arg(long, hide = true)]
    started: bool,
}

impl Ranks {
    /// Runs `work` if this process is a rank, and otherwise starts the ranks that will.
    pub fn run(&self, default: usize, work: impl FnOnce(Comm) -> Result<ExitCode>) -> Result<ExitCode> {
        if self.started || (self.count.is_none() && zcoll::launched()) {
            return work(Comm::world()?);
        }
        if let Some(sign) = sign_of_several_ranks() {
            bail!(
                "a launcher has started several ranks ({sign}), and with -n each would run a job of its own on its \
                 host, which tests no link; leave out -n to use the launcher's ranks"
            );
        }
        let mut command: Vec<OsString> = std::env::args_os().collect();
        command[0] = std::env::current_exe().context("cannot find this program's own file")?.into();
        command.insert(2, "--started".into());
        run::main(&run::Args {
            ranks: self.count.unwrap_or(default),
            keep_going: false,
            unbound: false,
            label: false,
            command,
        })
    }

    /// Whether the ranks are a launcher's, and not this command's own.
    pub fn are_the_launchers(&self) -> bool {
        !self.started
    }
}

/// A launcher's variable which shows that this process is not its job's only one. PMIx sets no size.
fn sign_of_several_ranks() -> Option<String> {
    let sizes = ["PMI_SIZE", "WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"].map(|name| (name, 1));
    sizes.into_iter().chain([("PMIX_RANK", 0)]).filter(|_| zcoll::launched()).find_map(|(name, alone)| {
        let value: u32 = std::env::var(name).ok()?.trim().parse().ok()?;
        (value > alone).then(|| format!("{name} is {value}"))
    })
}

/// Every rank's text, in rank order.
pub fn gather_text(comm: &mut Comm, text: &str) -> zcoll::Result<Vec<String>> {
    let mut lens = vec![0; comm.size()];
    comm.allgather(&text.len(), &mut lens)?;
    let mut all = vec![0u8; lens.iter().sum()];
    comm.allgatherv(text.as_bytes(), zcoll::Parts::packed(&zcoll::Datatype::of::<u8>(), &lens)?.view_mut(&mut all)?)?;
    let mut rest = all.as_slice();
    Ok(lens
        .iter()
        .map(|&len| String::from_utf8_lossy(rest.split_off(..len).unwrap_or_default()).into_owned())
        .collect())
}

/// The name of every rank's host.
pub fn hosts(comm: &mut Comm) -> Result<Vec<String>> {
    Ok(gather_text(comm, &nix::unistd::gethostname()?.to_string_lossy())?)
}

/// Writes a line to standard error in one piece, so that ranks' lines do not run into each other.
pub fn say(line: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// A progress bar on standard error, for rank 0 at a terminal. It is drawn only when it is moved.
pub fn progress(comm: &Comm, steps: usize) -> indicatif::ProgressBar {
    let bar =
        if comm.rank() == 0 { indicatif::ProgressBar::new(steps as u64) } else { indicatif::ProgressBar::hidden() };
    let style = indicatif::ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}").expect("the template is valid");
    bar.with_style(style).with_finish(indicatif::ProgressFinish::AndClear)
}

/// Collective: the lowest rank of each node, in order.
pub fn first_ranks(world: &mut Comm) -> Result<Vec<usize>> {
    let mut nodes = vec![0usize; world.size()];
    world.allgather(&world.node(), &mut nodes)?;
    // Nodes are numbered in the order of their first ranks.
    Ok((0..).map_while(|node| nodes.iter().position(|&each| each == node)).collect())
}
