//! Finding the job. A launcher gives only a rank, a size and a way to swap a few bytes.

mod claim;
pub(crate) mod gate;
mod launch;
pub(crate) mod net;
mod pmi;
mod pmix;
mod rendezvous;
mod secret;
mod tree;

use std::time::Duration;

pub(crate) use self::claim::claim;
pub(crate) use self::launch::Launch;
use crate::error::{Error, Result, refuse, warn};
use crate::settings::Settings;

/// A launcher's table of keys and values.
trait Store {
    fn put(&mut self, key: &str, value: &str) -> Result<()>;
    /// Returns when every rank has called it. What they put before can then be got.
    fn fence(&mut self) -> Result<()>;
    fn get(&mut self, rank: usize, key: &str) -> Result<String>;
    /// Tells the launcher that this process is done with it.
    fn finish(&mut self) -> Result<()>;
}

/// The error for a launcher that has kept this rank waiting for too long.
fn too_late(patience: Duration) -> Error {
    Error::Startup(format!(
        "not all ranks have come after {} s; check that each runs a zcoll program, or raise ZCOLL_STARTUP_TIMEOUT",
        patience.as_secs_f64()
    ))
}

/// The launchers, in the order in which they are looked for. An inner launcher's variables stand
/// beside the outer one's, as torchrun's do under `srun`, so the inner comes first.
#[derive(Clone, Copy)]
enum Launcher {
    Rendezvous,
    Pmi,
    Pmix,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn number<T: std::str::FromStr>(name: &str) -> Result<T> {
    match variable(name) {
        Some(text) => text.parse().or_else(|_| refuse!(Startup, "{name} is `{text}`, which is not a valid number")),
        None => refuse!(Startup, "{name} is not set, though the launcher's other variables are; set it on every rank"),
    }
}

fn place(rank_name: &str, size_name: &str) -> Result<(usize, usize)> {
    let (rank, size) = (number::<u32>(rank_name)?, number::<u32>(size_name)?);
    if rank >= size {
        refuse!(Startup, "{rank_name} is {rank} but {size_name} is {size}; ranks count from 0");
    }
    Ok((rank as usize, size as usize))
}

fn is_several(name: &str) -> bool {
    number::<u32>(name).is_ok_and(|size| size > 1)
}

fn launcher() -> Option<Launcher> {
    let set = |name| variable(name).is_some();
    // `zcoll run` offers both ways to meet. A launcher within it, such as torchrun, sets a place of its own.
    let place = ["RANK", "WORLD_SIZE"].map(|name| variable(name).unwrap_or_default());
    let is_ours = variable("PMI_ZCOLL_PLACE") == Some(place.join(" ")) && !set("TORCHELASTIC_RUN_ID");
    let found = [
        (Launcher::Pmi, is_ours && set("PMI_FD")),
        (Launcher::Rendezvous, set("RANK") && set("MASTER_ADDR") && is_several("WORLD_SIZE")),
        (Launcher::Pmi, set("PMI_FD")),
        (Launcher::Pmix, set("PMIX_NAMESPACE") && set("PMIX_RANK")),
        (Launcher::Rendezvous, set("RANK") && set("WORLD_SIZE")),
    ];
    found.into_iter().find(|each| each.1).map(|each| each.0)
}

/// Whether a launcher started this process as a rank of a job. A program that a rank starts is none.
pub fn launched() -> bool {
    launcher().map_or_else(|| unreachable_job().is_some(), |_| !claim::is_taken())
}

/// A variable which shows that this process is one of several that have no way to meet.
fn unreachable_job() -> Option<&'static str> {
    ["SLURM_STEP_NUM_TASKS", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"].into_iter().find(|name| is_several(name))
}

impl Launch<'static> {
    /// Joins the launcher's job, or makes a job of one.
    pub fn find(settings: &Settings) -> Result<Self> {
        let over_store = |(store, rank, size): (&mut dyn Store, usize, usize)| {
            let tree = tree::Tree::over_store(store, rank, size, settings)?;
            store.finish().map(|()| tree)
        };
        let mut tree = match launcher() {
            Some(_) if claim::is_taken() => {
                warn(format_args!("this program was started by a rank of a job, and so runs as a job of one"));
                tree::Tree::alone()
            }
            Some(Launcher::Rendezvous) => rendezvous::meet(settings)?,
            Some(Launcher::Pmi) => {
                let (rank, size) = place("PMI_RANK", "PMI_SIZE")?;
                over_store((&mut pmi::Client::connect(number("PMI_FD")?, settings.patience())?, rank, size))?
            }
            Some(Launcher::Pmix) => {
                let (mut client, rank, size) = pmix::Client::connect(settings.patience())?;
                over_store((&mut client, rank, size))?
            }
            // Going on as several jobs of one would give wrong sums in silence.
            None => match unreachable_job() {
                Some(name) => refuse!(
                    Startup,
                    "{name} shows several tasks, but the launcher offers neither PMI_FD nor PMIx; \
                     use `srun --mpi=pmi2` or `srun --mpi=pmix`"
                ),
                None => tree::Tree::alone(),
            },
        };
        Ok(Self { rank: tree.rank, size: tree.size, allgather: Box::new(move |mine| tree.allgather(mine)) })
    }
}
