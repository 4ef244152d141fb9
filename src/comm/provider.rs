//! Starting a communicator's offload provider, on which all its ranks agree.

use std::sync::Arc;

use super::Comm;
use crate::Op;
use crate::collective::Operand;
use crate::engine::Group;
use crate::error::{Error, Result, refuse};
use crate::offload::{Chosen, Offload};
use crate::settings::Offloading;
use crate::transport::control::{fixed, unfixed};

impl Comm {
    /// The offload provider that this communicator uses between nodes, if any. None is used once a path has been lost.
    pub fn provider(&self) -> Option<&'static str> {
        self.provider.filter(|_| !self.group.engine.are_providers_retired())
    }

    /// Collective. A communicator on one node has nothing to offload.
    pub(super) fn with_provider(mut self) -> Result<Self> {
        let (Some(chosen), group) = (self.chosen.clone(), self.group.clone()) else { return Ok(self) };
        let leaders: Arc<[u32]> = self.topology.leaders().iter().map(|&rank| group.members[rank as usize]).collect();
        if leaders.len() <= 1 || self.allreduce_value(u8::from(group.engine.are_providers_retired()), Op::Max)? == 1 {
            return Ok(self);
        }
        let comm_state = self.reserve(0, Operand::default(), Operand::default())?;
        let (mut offload, mut problem) = (Offload::idle(&chosen, &group), None);
        // It stays until all have heard how the start went, so that no leader seems to have left.
        let mut team = None;
        if leaders.contains(&(group.engine.rank as u32)) {
            let leaders = team.insert(Self::new(Group::new(group.engine.clone(), comm_state, leaders), None));
            problem = leaders.lead(&mut offload, &chosen, &group).err();
        } else {
            group.engine.close_context(&comm_state);
        }

        let mut failed = problem.as_ref().map_or(u64::MAX, |_| group.rank as u64);
        self.allreduce(&mut failed, Op::Min)?;
        if failed == u64::MAX {
            self.provider = Some(offload.name);
            group.engine.note_provider();
            let state = self.state.as_mut().ok_or_else(|| Error::Failed("it was lost while it was made".into()))?;
            state.offload = Some(offload);
            return Ok(self);
        }
        let mut why: [u8; 300] = fixed(&problem.map(|error| error.to_string()).unwrap_or_default());
        self.bcast(&mut why[..], failed as usize)?;
        let why = format!("the provider {} cannot start: on rank {failed}, {}", chosen.name(), unfixed(&why));
        if group.engine.settings.offload != Offloading::Auto {
            refuse!(Offload, "{why}");
        }
        tracing::debug!("no offload: {why}");
        Ok(self)
    }

    /// On the communicator of the leaders of `group`.
    fn lead(&mut self, offload: &mut Offload, chosen: &Chosen, group: &Group) -> Result<()> {
        let team = self.group.clone();
        let mut allgather = |mine: &[u8]| {
            let mut all = vec![0; mine.len() * team.size()];
            self.allgather(mine, &mut all).map(|()| all)
        };
        // After an error, the other leaders may be waiting for this one inside the provider.
        offload.lead(chosen, group, &team, &mut allgather).map_err(|error| team.fail(error))
    }
}
