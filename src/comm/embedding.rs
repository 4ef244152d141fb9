//! Running inside another runtime, which has its own groups of ranks and its own progress to make.

use std::sync::Arc;

use super::Comm;
use crate::engine::{Engine, Group, Idle};
use crate::error::{Error, Result, refuse};
use crate::offload::Chosen;
use crate::settings::Settings;

/// What the communicators of one job share in this process: the connections, the device and the threads.
#[derive(Clone)]
pub struct Job {
    engine: Arc<Engine>,
    chosen: Option<Chosen>,
}

impl Comm {
    /// The job that this communicator belongs to.
    pub fn job(&self) -> Job {
        Job { engine: self.group.engine.clone(), chosen: self.chosen.clone() }
    }

    /// Like [`from_allgather`](Self::from_allgather), but if every rank gives the same job, the
    /// communicator is a part of that job, and its other ranks have nothing to do.
    pub fn from_allgather_in<E: std::fmt::Display>(
        job: Option<&Job>,
        rank: usize,
        size: usize,
        settings: Settings,
        mut allgather: impl FnMut(&[u8]) -> Result<Vec<u8>, E>,
    ) -> Result<Self> {
        let mut exchange = |words: [u64; 3]| {
            let all = allgather(bytemuck::bytes_of(&words));
            let all = all.map_err(|cause| Error::Startup(format!("the allgather failed: {cause}")))?;
            if all.len() != size * size_of_val(&words) || rank >= size {
                refuse!(Startup, "the allgather must return the bytes of all {size} ranks, and ranks count from 0");
            }
            Ok(bytemuck::pod_collect_to_vec::<_, [u64; 3]>(&all))
        };
        let (name, own) = job.map_or((0, 0), |job| (job.engine.control.token(u64::MAX), job.engine.rank as u64));
        let all = exchange([name, own, crate::bootstrap::net::random()?])?;
        let Some(Job { engine, chosen }) = job.filter(|_| all.iter().all(|theirs| theirs[0] == name)).cloned() else {
            return Self::from_allgather(rank, size, settings, allgather);
        };
        let comm_state = Group::open(&engine, all[0][2]);
        let group = Group::new(engine, comm_state, all.iter().map(|theirs| theirs[1] as u32).collect());
        group.set_name(&format!("group {:04x}", all[0][2] >> 48));
        // No rank may use the context before all have opened it.
        exchange([0; 3])?;
        Self::new(group, chosen).with_provider()
    }
}

impl Job {
    /// The number of ranks that the job started with.
    pub fn size(&self) -> usize {
        self.engine.nodes.len()
    }

    /// Sets what a thread does again and again while it waits in a call with nothing to do.
    ///
    /// ```
    /// use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
    /// use zcoll::Idle;
    ///
    /// static CANCELLED: AtomicBool = AtomicBool::new(false);
    /// let world = zcoll::Comm::world()?;
    /// world.job().on_idle(|| if CANCELLED.load(Relaxed) { Idle::Interrupt } else { Idle::Sleep });
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    pub fn on_idle(&self, hook: impl Fn() -> Idle + Send + Sync + 'static) {
        *self.engine.idle.lock() = Some(Arc::new(hook));
    }

    /// Gives the job's transfers a turn, and returns whether they can get no further until another rank acts.
    #[doc(hidden)]
    pub fn is_at_rest(&self) -> bool {
        !self.engine.progress(true) && self.engine.endpoint.lock().is_at_rest()
    }

    /// Sees that what this rank has sent has arrived, and tells the others that it is leaving in
    /// good order. It is for a process that will exit without dropping its communicators, and
    /// [`Comm::world`] arranges it by itself. Later calls on them fail.
    pub fn leave(&self) {
        self.engine.close();
    }
}

impl std::fmt::Debug for Job {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Job").field("rank", &self.engine.rank).field("size", &self.size()).finish()
    }
}
