//! Starting a communicator's offload provider, on which all its ranks agree.

use bytemuck::{Pod, Zeroable};

use super::Comm;
use crate::engine::{fixed, unfixed};
use crate::error::{Error, Result, refuse};
use crate::offload::{Offers, Offload};
use crate::settings::Offloading;

/// How starting went on one rank.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Verdict {
    is_leader: u32,
    offers: Offers,
    problem: [u8; 300],
}

impl Comm {
    /// The offload provider that this communicator uses between nodes, if any.
    pub fn provider(&self) -> Option<&'static str> {
        self.provider
    }

    /// Collective. A communicator on one node has nothing to offload.
    pub(super) fn with_provider(mut self) -> Result<Self> {
        let group = self.group.clone();
        let node_of = |rank| group.engine.nodes[group.job_rank(rank)];
        let Some(chosen) = self.chosen.clone().filter(|_| (0..group.size()).any(|rank| node_of(rank) != node_of(0)))
        else {
            return Ok(self);
        };
        let is_leader = (0..group.rank).all(|rank| node_of(rank) != node_of(group.rank));
        let (mut leaders, mut offload) = (self.split_plainly(is_leader.into(), 0)?, Offload::idle(&chosen, &group));
        let mut verdict = Verdict { is_leader: is_leader.into(), ..Verdict::zeroed() };
        if is_leader {
            let team = leaders.group.clone();
            let mut allgather = |mine: &[u8]| {
                let mut all = vec![0; mine.len() * team.size()];
                leaders.allgather(mine, &mut all).map(|()| all)
            };
            match offload.lead(&chosen, &group, &team, &mut allgather) {
                Ok(()) => verdict.offers = offload.offers,
                // The other leaders may be waiting for this one inside the provider.
                Err(error) => verdict.problem = fixed(&team.fail(error).to_string()),
            }
        }

        let mut all = vec![Verdict::zeroed(); self.size()];
        self.allgather(bytemuck::bytes_of(&verdict), bytemuck::cast_slice_mut::<_, u8>(&mut all))?;
        let failed = all
            .iter()
            .position(|each| each.problem[0] != 0)
            .map(|rank| format!("on rank {rank}, {}", unfixed(&all[rank].problem)));
        let differs = all.iter().position(|each| each.is_leader == 1 && each.offers != all[0].offers);
        let problem = failed
            .or(differs
                .map(|rank| format!("it offers other collectives on rank {rank} than on rank 0; install it alike")));
        match problem
            .or((all[0].offers == Offers::default()).then(|| "it offers no collective that zcoll can check".into()))
        {
            Some(why) if group.engine.settings.offload == Offloading::Auto => tracing::debug!("no offload: {why}"),
            Some(why) => refuse!(Offload, "the provider {} cannot start: {why}", chosen.name()),
            None => {
                (offload.offers, self.provider) = (all[0].offers, Some(offload.name));
                self.lane.as_mut().ok_or_else(|| Error::Failed("it was lost while it was made".into()))?.offload =
                    Some(offload);
            }
        }
        Ok(self)
    }
}
