//! What a service knows of its communicator. It does not keep the engine alive, which owns the service.

use std::sync::Arc;

use super::{Group, Health, Standing};
use crate::error::Error;

pub(crate) struct Witness {
    rank: usize,
    members: Arc<[u32]>,
    health: Arc<Health>,
    standing: Arc<Standing>,
}

impl Group {
    pub fn witness(&self) -> Witness {
        let (health, standing) = (self.engine.health.clone(), self.standing.clone());
        Witness { rank: self.engine.rank, members: self.members.clone(), health, standing }
    }
}

/// Ranks are those of the job.
impl Witness {
    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn members(&self) -> &[u32] {
        &self.members
    }

    /// It is known also after this rank has dropped the communicator.
    pub fn has_failed(&self) -> bool {
        self.health.has_failed(self.standing.context, &self.members)
    }

    pub fn is_gone(&self, rank: usize) -> bool {
        self.health.is_gone(rank)
    }

    pub fn fail(&self, error: Error) {
        self.health.fail(&self.standing, error);
    }

    /// Wakes the progress threads at both ends of a packet to a rank.
    pub fn wake(&self, rank: usize) {
        self.health.wake(rank);
        self.health.wake_here();
    }
}
