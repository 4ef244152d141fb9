//! Starting a communicator's offload provider, on which all its ranks agree.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Comm;
use crate::Op;
use crate::bootstrap::Launch;
use crate::collective::Operand;
use crate::engine::Group;
use crate::error::{Error, Result, refuse};
use crate::offload::{Chosen, Offload, calm_outages};
use crate::settings::Offloading;
use crate::transport::control::{fixed, unfixed};

impl Comm {
    /// The offload provider that this communicator uses between nodes, if any. UCC is paused while a path is lost.
    pub fn provider(&self) -> Option<&'static str> {
        self.provider
            .filter(|_| !(self.chosen.as_ref().is_some_and(Chosen::needs_every_path) && self.group.has_outage()))
    }

    /// Collective. Returns whether the ranks' paths are well enough for a provider that needs them all.
    fn agree_on_calm(&mut self) -> Result<bool> {
        let own = calm_outages(&self.group);
        let mut most = own.map_or([u64::MAX; 2], |count| [count, !count]);
        self.allreduce(&mut most, Op::Max)?;
        self.group.past_outages.store(most[0], Relaxed);
        Ok(most[0] == !most[1])
    }

    /// Collective. A duplicate with this provider, which takes all that it can and not only what it is modelled to win. It
    /// is for the command's checks and benchmarks.
    #[doc(hidden)]
    pub fn dup_offloading(&mut self, wish: Offloading) -> Result<Self> {
        let (mut twin, group) = (self.dup_plainly()?, self.group.clone());
        if wish != group.engine.settings.offload {
            let allgather = Box::new(|mine: &[u8]| self.allgather_bytes(mine));
            twin.chosen =
                Chosen::agree(wish, &group.engine, &mut Launch { rank: group.rank, size: group.size(), allgather })?;
        }
        if let Some(Chosen::Multicast { is_forced }) = &mut twin.chosen {
            *is_forced = true;
        }
        twin.with_provider_as(wish)
    }

    fn allgather_bytes(&mut self, mine: &[u8]) -> Result<Vec<u8>> {
        let mut all = vec![0; mine.len() * self.size()];
        self.allgather(mine, &mut all).map(|()| all)
    }

    pub(super) fn with_provider(self) -> Result<Self> {
        let wish = self.group.engine.settings.offload;
        self.with_provider_as(wish)
    }

    /// Collective. A communicator on one node has nothing to offload.
    fn with_provider_as(mut self, wish: Offloading) -> Result<Self> {
        let (Some(chosen), group) = (self.chosen.clone(), self.group.clone()) else { return Ok(self) };
        let in_job = |leaders: &[u32]| leaders.iter().map(|&rank| group.members[rank as usize]).collect();
        // Multicast has one group, and so one rail.
        let most = if matches!(chosen, Chosen::Ucc(_)) { usize::MAX } else { 1 };
        let rails: Vec<Arc<[u32]>> = self.topology.leaders().take(most).map(in_job).collect();
        if rails.is_empty() || (chosen.needs_every_path() && !self.agree_on_calm()?) {
            return Ok(self);
        }
        let nodes = &group.engine.nodes;
        let far_leader = rails[0].iter().copied().find(|&rank| nodes[rank as usize] != nodes[group.engine.rank]);
        let comm_state = self.reserve(0, Operand::default(), Operand::default())?;
        let (mut offload, mut problem) = (Offload::idle(&chosen, &group), None);
        // It stays until all have heard how the start went, so that no leader seems to have left.
        let mut team = None;
        if let Some(leaders) = rails.iter().find(|leaders| leaders.contains(&(group.engine.rank as u32))).cloned() {
            let leaders = team.insert(Self::new(Group::new(group.engine.clone(), comm_state, leaders), None));
            problem = leaders.lead(&mut offload, &chosen, &group, rails.len()).err();
        } else {
            group.engine.close_context(&comm_state);
        }

        let far = far_leader.map(|rank| group.engine.registry.routes.usual_links_to(rank as usize).len());
        let mut least =
            [problem.as_ref().map(|_| group.rank), offload.ports(), offload.payload(), far.map(|paths| !paths)]
                .map(|it| it.unwrap_or(usize::MAX));
        self.allreduce(&mut least, Op::Min)?;
        let [failed, ports, payload, paths] = least;
        if failed == usize::MAX {
            offload.rails = if offload.multicast.is_some() { 1 } else { (rails.len() * ports) as u8 };
            offload.multicast.iter_mut().for_each(|terms| (terms.payload, terms.paths) = (payload, !paths));
            self.provider = Some(offload.name);
            group.engine.note_provider();
            let state = self.state.as_mut().ok_or_else(|| Error::Failed("it was lost while it was made".into()))?;
            state.offload = Some(offload);
            return Ok(self);
        }
        let mut why: [u8; 300] = fixed(&problem.map(|error| error.to_string()).unwrap_or_default());
        self.bcast(&mut why[..], failed)?;
        let why = format!("the provider {} cannot start: on rank {failed}, {}", chosen.name(), unfixed(&why));
        if wish != Offloading::Auto {
            refuse!(Offload, "{why}");
        }
        tracing::debug!("no offload: {why}");
        Ok(self)
    }

    /// On the communicator of the leaders of `group` on one of its `rails`.
    fn lead(&mut self, offload: &mut Offload, chosen: &Chosen, group: &Group, rails: usize) -> Result<()> {
        let team = self.group.clone();
        let mut allgather = |mine: &[u8]| self.allgather_bytes(mine);
        // After an error, the other leaders may be waiting for this one inside the provider.
        offload.lead(chosen, group, (&team, rails), &mut allgather).map_err(|error| team.fail(error))
    }
}
