//! A communicator's provider, and what it has said to calls so far.

use std::collections::HashMap;
use std::sync::Arc;

use super::multicast::Multicast;
use super::staging::{LARGEST_UNIT, Order, Slots};
use super::{Allgather, Answer, Arithmetic, Chosen, Collective, Lease, ucc};
use crate::counters::Tally;
use crate::datatype::Region;
use crate::engine::Group;
use crate::error::{Result, refuse};

/// The most shapes whose answers are remembered. Then all are forgotten, which every rank does at the same call.
const REMEMBERED: usize = 1024;

/// What decides a provider's answer to a call. It is equal on all ranks.
pub(crate) type Shape = ([u64; 3], Arithmetic);

pub(crate) struct Offload {
    pub name: &'static str,
    /// Multicast reduces nothing, but hands out the result of an allreduce. It refuses no size.
    pub is_multicast: bool,
    tally: Arc<Tally>,
    answers: HashMap<Shape, Answer>,
    is_stuck: bool,
    /// While a call of a new shape runs, the worst answer to any part of it. Only a leader knows it.
    pub rehearsal: Option<Answer>,
    /// Only a node's leader has this.
    leader: Option<(Backend, Slots)>,
}

enum Backend {
    Ucc(ucc::Team),
    Multicast(Box<Multicast>),
}

impl Offload {
    /// For a rank that takes no part between nodes.
    pub fn idle(chosen: &Chosen, group: &Group) -> Self {
        Self {
            name: chosen.name(),
            is_multicast: matches!(chosen, Chosen::Multicast),
            tally: group.engine.ledger.open(),
            answers: HashMap::new(),
            is_stuck: false,
            rehearsal: None,
            leader: None,
        }
    }

    /// Starts the provider on a leader. `leaders` are all those of `group`, and `allgather` is among them.
    pub fn lead(&mut self, chosen: &Chosen, group: &Group, leaders: &Group, allgather: Allgather) -> Result<()> {
        let (size, segment) = (leaders.size(), group.engine.settings.segment);
        self.leader = Some(match chosen {
            Chosen::Ucc(ucc) => {
                let len = (segment - segment % LARGEST_UNIT).max((size + 1) * LARGEST_UNIT);
                let (mut slots, team) = (Slots::new(len, leaders)?, ucc::Team::new(ucc, group, leaders, allgather)?);
                if !team.has_a_layer(slots.region().base(), len) {
                    refuse!(Offload, "no layer of UCC takes a collective on a team of {size} nodes");
                }
                (Backend::Ucc(team), slots)
            }
            Chosen::Multicast => {
                let payload = Multicast::agree_on_payload(leaders, allgather)?;
                let mut slots = Slots::new(Multicast::slot_len(payload, size, segment), leaders)?;
                let multicast = Multicast::join(group, leaders, payload, &slots.region(), self.tally.clone())?;
                (Backend::Multicast(Box::new(multicast)), slots)
            }
        });
        Ok(())
    }

    /// Whether the provider is worth asking.
    pub fn may_take(&self, task: Collective, arithmetic: Arithmetic) -> bool {
        if self.is_multicast {
            matches!(task, Collective::Bcast | Collective::Allgather)
        } else {
            ucc::may_take(arithmetic)
        }
    }

    /// Starts a call, unless it is known to be refused. If the shape is new, there is a [`rehearsal`](Self::rehearsal).
    pub fn begin(&mut self, shape: &Shape) -> bool {
        let known = match self.is_stuck {
            true => Some(Answer::Refuses),
            false if self.is_multicast => Some(Answer::Takes),
            false => self.answers.get(shape).copied(),
        };
        self.rehearsal = known.is_none().then_some(Answer::Takes);
        known.inspect(|&answer| self.count(answer)).is_none_or(|answer| answer == Answer::Takes)
    }

    /// Ends a call that was rehearsed.
    pub fn remember(&mut self, shape: Shape, answer: Answer) {
        if self.answers.len() == REMEMBERED {
            self.answers.clear();
        }
        self.answers.insert(shape, answer);
        self.is_stuck = answer == Answer::Stuck;
        self.count(answer);
    }

    fn count(&self, answer: Answer) {
        if answer == Answer::Takes { &self.tally.offloaded_calls } else { &self.tally.refused_calls }.add(1);
    }

    /// The lease, if the provider would work on these regions directly. Multicast has no use for
    /// one, since it copies out of its packets anyway.
    pub fn lease_for<'a>(
        &self,
        task: Collective,
        lease: Option<&'a Lease>,
        regions: [&Region<'_>; 2],
    ) -> Option<&'a Lease> {
        let is_direct =
            matches!((&self.leader, task), (Some((Backend::Ucc(_), _)), Collective::Allreduce | Collective::Bcast));
        lease.filter(|lease| is_direct && regions.iter().all(|region| lease.covers(region)))
    }

    /// Returns `false`, on every leader and with no byte touched, if the provider refuses. Other ranks do nothing.
    pub async fn run(&mut self, group: &Group, mut order: Order<'_>) -> Result<bool> {
        order.lease = self.lease_for(order.task, order.lease, [order.input, order.output]);
        match &mut self.leader {
            None => {}
            Some((Backend::Ucc(team), slots)) => {
                if let Some(answer) = &mut self.rehearsal {
                    if *answer == Answer::Takes {
                        *answer = slots.rehearse(team, group, &order).await?;
                    }
                    if *answer != Answer::Takes {
                        return Ok(false);
                    }
                }
                slots.pipeline(team, group, &order, &self.tally).await?
            }
            Some((Backend::Multicast(multicast), slots)) => {
                slots.pipeline(&mut **multicast, group, &order, &self.tally).await?
            }
        }
        Ok(true)
    }
}
