//! What a service knows of its communicator. It does not keep the engine alive, which owns the service.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Health;
use crate::engine::calls::comm_state::CommState;
use crate::error::Error;

pub(crate) struct HealthHandle {
    pub(in crate::engine) rank: usize,
    pub(in crate::engine) members: Arc<[u32]>,
    pub(in crate::engine) health: Arc<Health>,
    pub(in crate::engine) comm_state: Arc<CommState>,
}

/// The communicator closes once both this and its group have been dropped.
pub(crate) struct KeptOpen(HealthHandle);

impl std::ops::Deref for KeptOpen {
    type Target = HealthHandle;

    fn deref(&self) -> &HealthHandle {
        &self.0
    }
}

impl Drop for KeptOpen {
    fn drop(&mut self) {
        self.health.let_go(&self.comm_state);
    }
}

impl Health {
    /// Closes a communicator, unless something else still holds it open.
    pub fn let_go(&self, comm_state: &CommState) {
        if comm_state.other_holders.fetch_sub(1, Relaxed) == 0 {
            self.close(comm_state);
        }
    }
}

/// Ranks are those of the job.
impl HealthHandle {
    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn members(&self) -> &[u32] {
        &self.members
    }

    /// It is known also after this rank has dropped the communicator.
    pub fn has_failed(&self) -> bool {
        self.health.has_failed(self.comm_state.context, &self.members)
    }

    pub fn is_gone(&self, rank: usize) -> bool {
        self.health.is_gone(rank)
    }

    pub fn fail(&self, error: Error) {
        self.health.fail(&self.comm_state, error);
    }

    /// Puts off the word to the other ranks that this one has closed the communicator.
    pub fn keep_open(self) -> KeptOpen {
        self.comm_state.other_holders.fetch_add(1, Relaxed);
        KeptOpen(self)
    }

    /// Wakes the progress threads at both ends of a packet to a rank.
    pub fn wake(&self, rank: usize) {
        self.health.wake(rank);
        self.health.wake_here();
    }
}
