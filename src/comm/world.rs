//! Getting the first communicator.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::Comm;
use crate::bootstrap::Launch;
use crate::engine::{Devices, Engine, Group};
use crate::error::{Error, Result, refuse};
use crate::offload::Chosen;
use crate::settings::Settings;
use crate::transport::verbs;

/// The launcher's job, from which each call of `Comm::world` makes a duplicate. A launcher can be
/// joined only once, so a failure to join is kept too.
static ORIGIN: Mutex<Option<Result<Comm>>> = Mutex::new(None);
/// That job's engine.
static TO_CLOSE: OnceLock<Arc<Engine>> = OnceLock::new();

/// Without this, `std::process::exit` would look like a crash to ranks that are still finishing.
extern "C" fn close_at_exit() {
    if let Some(engine) = TO_CLOSE.get().filter(|engine| !engine.is_inherited()) {
        // This lets a provider flush what it has sent, unless a communicator still holds it.
        drop(ORIGIN.try_lock().and_then(|mut origin| origin.as_mut()?.as_mut().ok()?.chosen.take()));
        engine.close();
    }
}

/// The origin and its first duplicate. That one is made over the launcher's exchange, which opens no connection.
fn join(settings: Settings) -> Result<[Comm; 2]> {
    let mut job = Launch::find(&settings)?;
    let origin = Comm::start_rank(&mut job, settings, &verbs::open_all)?;
    let (group, chosen) = (&origin.group, origin.chosen.clone());
    let first = Comm::new(Group::new(group.engine.clone(), group.reserve(0, 0), group.members.clone()), chosen);
    first.set_name(&origin.name());
    job.agree(Ok(()))?;
    TO_CLOSE.get_or_init(|| origin.group.engine.clone());
    crate::os::at_exit(close_at_exit);
    Ok([origin, first])
}

impl Comm {
    /// All the ranks of the job that started this process, or a job of one if no launcher did.
    ///
    /// It finds `zcoll run`, MPICH's `mpiexec`, Open MPI's `mpirun`, `srun` with `--mpi=pmi2` or
    /// `--mpi=pmix`, and the variables that torchrun sets. The call is collective. A later call
    /// gives another communicator of the same ranks.
    pub fn world() -> Result<Self> {
        Self::world_from(None)
    }

    /// [`world`](Self::world) with settings from the program. Only the process's first call can choose them.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// let settings = zcoll::Settings::from_env()?.with_timeout(Some(Duration::from_secs(300)))?;
    /// let world = zcoll::Comm::world_with(settings)?;
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    pub fn world_with(settings: Settings) -> Result<Self> {
        Self::world_from(Some(settings))
    }

    fn world_from(settings: Option<Settings>) -> Result<Self> {
        let mut kept = ORIGIN.lock();
        if let Some(origin) = &mut *kept {
            let origin = origin.as_mut().map_err(|error| error.clone())?;
            if let Some(name) = settings.and_then(|wanted| wanted.first_difference(&origin.group.engine.settings)) {
                refuse!(
                    Setting,
                    "the job has started already, with another {name}; give the settings to the first call"
                );
            }
            return origin.dup().inspect(|world| world.set_name(&origin.name()));
        }
        let joined = settings.map_or_else(Settings::from_env, Ok).and_then(join);
        let [origin, first] = joined.inspect_err(|error| *kept = Some(Err(error.clone())))?;
        *kept = Some(Ok(origin));
        first.with_provider().inspect(|world| world.group.engine.forget_waits())
    }

    /// Makes a job of its own out of ranks that can already talk, for embedding in another runtime.
    ///
    /// `allgather` gets the same number of bytes on every rank, and returns all of them in rank
    /// order. It is called a few times, and not after this returns. The job's key passes through it.
    ///
    /// ```
    /// use zcoll::{Comm, Settings};
    ///
    /// let comm = Comm::from_allgather(0, 1, Settings::from_env()?, |mine| std::io::Result::Ok(mine.to_vec()))?;
    /// assert_eq!(comm.size(), 1);
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    pub fn from_allgather<E: std::fmt::Display>(
        rank: usize,
        size: usize,
        settings: Settings,
        mut allgather: impl FnMut(&[u8]) -> Result<Vec<u8>, E>,
    ) -> Result<Self> {
        if rank >= size || size > u32::MAX as usize {
            refuse!(Argument, "rank {rank} of {size} is no place in a job; ranks count from 0");
        }
        let allgather = Box::new(|mine: &[u8]| {
            allgather(mine).map_err(|cause| Error::Startup(format!("the allgather failed: {cause}")))
        });
        let comm = Self::start_rank(&mut Launch { rank, size, allgather }, settings, &verbs::open_all)?;
        comm.with_provider().inspect(|comm| comm.group.engine.forget_waits())
    }

    /// The communicator has yet to start its provider.
    pub(super) fn start_rank(job: &mut Launch, settings: Settings, devices: Devices) -> Result<Self> {
        let group = Engine::start(job, settings, devices)?;
        let chosen = Chosen::agree(group.engine.settings.offload, &group.engine, job)?;
        Ok(Self::new(group, chosen))
    }
}
