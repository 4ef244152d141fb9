//! Whether a provider takes the leaders' part of a call, and handing it over.
//!
//! As with algorithms, that depends only on what all ranks share, and never on a layout.

use super::Buffers;
use crate::collective::Plan;
use crate::collective::outline::Outline;
use crate::collective::route::multicast_wins;
use crate::collective::topology::{Arrangement, Topology};
use crate::collective::work::{self, Work};
use crate::datatype::{Makeup, Primitive};
use crate::engine::{Group, Kind};
use crate::error::Result;
use crate::offload::{Answer, Collective, Offload, Order, Shape, Share};
use crate::settings::Offloading;

/// From here on a call takes the time of its bytes, and not of its rounds.
const LONG: usize = 1 << 20;

pub(in crate::collective) struct Offloaded<'a> {
    offload: &'a mut Offload,
    pub share: Share,
    shape: Shape,
}

impl<'a> Offloaded<'a> {
    pub fn new(
        group: &Group,
        (plan, call): (&Plan, &Outline),
        topology: &Topology,
        offload: &'a mut Offload,
    ) -> Option<Self> {
        use Primitive::*;
        if let Some(terms) = offload.multicast {
            let (len, wins) = (plan.output.len(), || terms.is_forced || multicast_wins(call, topology, terms));
            let takes = plan.kind == Kind::Bcast && len > 0 && offload.begin_multicast(len, wins);
            return takes.then_some(Self {
                offload,
                share: Share { task: Collective::Bcast, rails: 1 },
                shape: Shape::default(),
            });
        }
        let makeup = plan.input().message.makeup;
        let op = plan.op.as_ref().filter(|_| plan.kind != Kind::Barrier);
        let arithmetic = op.map(|op| (op.code(), if let Makeup::Only(primitive) = makeup { primitive } else { Byte }));
        let may_be_float = !matches!(makeup, Makeup::Only(Byte | Bool | I8 | I16 | I32 | I64 | U8 | U16 | U32 | U64));
        let is_builtin = !matches!(op, Some(crate::Op::User(_)));
        if op.is_some() && group.engine.settings.reproducible && (may_be_float || !is_builtin) {
            return None;
        }
        let by_node = !topology.near().is_one_team();
        let keeps_order = topology.arranged(Arrangement::Ordered).nodes == topology.near().nodes;
        let (task, len) = match plan.kind {
            Kind::Barrier => (Collective::Barrier, 1),
            Kind::Bcast => (Collective::Bcast, plan.output.len()),
            Kind::Allgather | Kind::Allgatherv if keeps_order => (Collective::Allgather, plan.output.len()),
            Kind::Reduce => (Collective::Reduce, plan.input().len()),
            Kind::ReduceScatter | Kind::ReduceScatterv if !by_node => (Collective::ReduceScatter, plan.input().len()),
            Kind::Allreduce | Kind::ReduceScatter | Kind::ReduceScatterv => (Collective::Allreduce, plan.input().len()),
            _ => return None,
        };
        let rails = if task.is_divisible() { offload.rails } else { 1 };
        let wastes_rails = rails == 1 && (topology.near().rails > 1 || group.engine.model.is_striped);
        if wastes_rails && len >= LONG && group.engine.settings.offload == Offloading::Auto {
            return None;
        }
        // An empty message may have no primitive on one rank and some on another.
        if len == 0 || !offload.may_take(arithmetic) {
            return None;
        }
        let shape = (plan.summary.shape(len), arithmetic);
        offload.begin(&shape).then_some(Self { offload, share: Share { task, rails }, shape })
    }

    /// If the call was rehearsed, how that went. Only a leader knows.
    pub fn rehearsal(&mut self) -> Option<u64> {
        self.offload.rehearsal.take().map(|answer| answer as u64)
    }

    /// Takes the worst that any leader has seen of that.
    pub fn remember(&mut self, code: u64) {
        self.offload.remember(self.shape, [Answer::Takes, Answer::Refuses, Answer::Stuck][code as usize]);
    }

    pub fn name(&self) -> &'static str {
        self.offload.name
    }

    pub fn path(&self, plan: &Plan) -> &'static str {
        match self.offload.lease_for(
            self.share.task,
            plan.lease.as_deref(),
            [plan.input().region(), plan.output.region()],
        ) {
            Some(_) => "unstaged",
            None => "staged",
        }
    }

    /// Hands over the leaders' stage. Returns `false` on all of them if it is refused.
    pub(super) async fn run(&mut self, buffers: &Buffers<'_>, work: &Work<'_>) -> Result<bool> {
        let (task, input) =
            (self.share.task, if work.task == work::Duty::Allgather { work.output } else { work.input });
        let (input, output, start) = (&buffers.region(input), &buffers.region(work.output), &|block| work.start(block));
        let (arithmetic, root, stamp, lease) = (self.shape.1, work.root, buffers.stamp, buffers.plan.lease.as_deref());
        self.offload.run(buffers.group, Order { task, arithmetic, root, input, output, start, stamp, lease }).await
    }
}
