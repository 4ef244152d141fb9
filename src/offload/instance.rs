//! A communicator's provider, and what it has said to calls so far.

use std::collections::HashMap;
use std::sync::Arc;

use super::multicast::Multicast;
use super::rails::Rails;
use super::staging::Order;
use super::{Allgather, Answer, Arithmetic, Chosen, Collective, Lease, outage, ucc};
use crate::counters::Tally;
use crate::datatype::Region;
use crate::engine::Group;
use crate::error::Result;
use crate::transport::shm::Stamp;

/// The most shapes whose answers are remembered. Then all are forgotten, which every rank does at the same call.
const REMEMBERED: usize = 1024;

/// After an outage, the ranks ask each other once in so many calls whether their paths are back.
const CALLS_PER_QUESTION: usize = 256;

/// What decides a provider's answer to a call. It is equal on all ranks.
pub(crate) type Shape = ([u64; 3], Arithmetic);

pub(crate) struct Offload {
    pub name: &'static str,
    /// Set for multicast, which takes only bcasts, and refuses no size.
    pub multicast: Option<MulticastTerms>,
    /// The rails that a call may be spread over. It is equal on all ranks.
    pub rails: u8,
    /// While the provider is paused for an outage, the calls that have been made without it.
    pause: Option<usize>,
    tally: Arc<Tally>,
    answers: HashMap<Shape, Answer>,
    is_stuck: bool,
    /// While a call of a new shape runs, the worst answer to any part of it. Only a leader knows it.
    pub rehearsal: Option<Answer>,
    /// Only a leader has this.
    leader: Option<Backend>,
}

/// What decides whether multicast wins. It is equal on all ranks.
#[derive(Clone, Copy, Default)]
pub(crate) struct MulticastTerms {
    pub is_forced: bool,
    /// The bytes of data in a full packet.
    pub payload: usize,
    /// The most paths over which a rank would spread a message of its own.
    pub paths: usize,
}

enum Backend {
    Ucc(Rails),
    Multicast(Box<Multicast>),
}

impl Offload {
    /// For a rank that takes no part between nodes.
    pub fn idle(chosen: &Chosen, group: &Group) -> Self {
        Self {
            name: chosen.name(),
            multicast: match *chosen {
                Chosen::Multicast { is_forced } => Some(MulticastTerms { is_forced, ..MulticastTerms::default() }),
                Chosen::Ucc(_) => None,
            },
            rails: 1,
            pause: None,
            tally: group.engine.ledger.open(),
            answers: HashMap::new(),
            is_stuck: false,
            rehearsal: None,
            leader: None,
        }
    }

    /// Starts the provider on a leader. `allgather` is among the `leaders`, which are those of `group` on one of its `rails`.
    pub fn lead(
        &mut self,
        chosen: &Chosen,
        group: &Group,
        (leaders, rails): (&Group, usize),
        allgather: Allgather,
    ) -> Result<()> {
        self.leader = match chosen {
            Chosen::Ucc(ucc) => Some(Backend::Ucc(Rails::new(ucc, group, leaders, rails > 1, allgather)?)),
            Chosen::Multicast { .. } => {
                Multicast::join(group, leaders, allgather)?.map(|it| Backend::Multicast(Box::new(it)))
            }
        };
        Ok(())
    }

    /// The bytes of data in a full packet, on a leader of multicast.
    pub fn payload(&self) -> Option<usize> {
        if let Some(Backend::Multicast(multicast)) = &self.leader { Some(multicast.payload) } else { None }
    }

    /// The ports on which this rank has a team, if it leads UCC.
    pub fn ports(&self) -> Option<usize> {
        if let Some(Backend::Ucc(rails)) = &self.leader { Some(rails.len()) } else { None }
    }

    /// Whether the provider is paused, or is to be. [`weather`](Self::weather) then comes before each call.
    #[inline]
    pub fn minds_outage(&self, group: &Group) -> bool {
        self.multicast.is_none() && group.has_outage()
    }

    /// Pauses the provider, or takes it up again if every rank's paths are back. Returns whether the call may use it.
    pub async fn weather(&mut self, group: &Group, stamp: Stamp) -> Result<bool> {
        let Some(calls) = &mut self.pause else {
            self.pause = Some(0);
            return outage::leave(group, stamp).await.map(|()| false);
        };
        *calls += 1;
        let is_back = calls.is_multiple_of(CALLS_PER_QUESTION) && !self.is_stuck && outage::come_back(group).await?;
        if is_back {
            // The provider's own connections may not have outlasted the outage, which a rehearsal shows.
            self.answers.clear();
            self.pause = None;
        }
        Ok(is_back)
    }

    /// Whether UCC is worth asking.
    pub fn may_take(&self, arithmetic: Arithmetic) -> bool {
        self.multicast.is_none() && ucc::may_take(arithmetic)
    }

    /// Starts a bcast by multicast, if that `wins` at its length. The answer for each length is remembered.
    pub fn begin_multicast(&mut self, len: usize, wins: impl FnOnce() -> bool) -> bool {
        if self.answers.len() == REMEMBERED {
            self.answers.clear();
        }
        let answer = || if wins() { Answer::Takes } else { Answer::Refuses };
        let takes = *self.answers.entry(([len as u64, 0, 0], None)).or_insert_with(answer) == Answer::Takes;
        if takes {
            let has_stopped = matches!(&self.leader, Some(Backend::Multicast(it)) if it.has_stopped());
            self.count(if has_stopped { Answer::Refuses } else { Answer::Takes });
        }
        takes
    }

    /// Starts a call, unless it is known to be refused. If the shape is new, there is a [`rehearsal`](Self::rehearsal).
    pub fn begin(&mut self, shape: &Shape) -> bool {
        let known = if self.is_stuck { Some(Answer::Refuses) } else { self.answers.get(shape).copied() };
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
            matches!((&self.leader, task), (Some(Backend::Ucc(_)), Collective::Allreduce | Collective::Bcast));
        lease.filter(|lease| is_direct && regions.iter().all(|region| lease.covers(region)))
    }

    /// Returns `false`, on every leader and with no byte touched, if the provider refuses. Other ranks do nothing.
    pub async fn run(&mut self, group: &Group, mut order: Order<'_>) -> Result<bool> {
        order.lease = self.lease_for(order.task, order.lease, [order.input, order.output]);
        match &mut self.leader {
            None => {}
            // A rail's slice of a short last segment may be empty.
            Some(Backend::Ucc(_)) if order.task.is_divisible() && order.input.len() == 0 => {}
            Some(Backend::Ucc(rails)) => {
                if let Some(answer) = &mut self.rehearsal {
                    if *answer == Answer::Takes {
                        *answer = rails.rehearse(group, &order).await?;
                    }
                    if *answer != Answer::Takes {
                        return Ok(false);
                    }
                }
                rails.run(group, &order, &self.tally).await?
            }
            Some(Backend::Multicast(multicast)) => {
                return multicast.bcast(group, order.output, order.root, order.stamp).await;
            }
        }
        Ok(true)
    }
}
