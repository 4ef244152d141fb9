//! Whether a provider takes the leaders' part of a call, and handing it over.
//!
//! As with algorithms, that depends only on what all ranks share, and never on a layout.

use super::algorithm::ring;
use super::executor::{Executor, Stage};
use super::node::{Node, Turn};
use super::schedule::{Data, Runner, share_start};
use super::select::Selector;
use super::topology::Topology;
use crate::datatype::{Makeup, Primitive};
use crate::engine::Kind;
use crate::error::Result;
use crate::offload::{Answer, Arithmetic, Offload, Order, Shape, Task};
use crate::settings::Family;
use crate::transport::shm::Stamp;

pub(super) struct Offloaded<'a> {
    stage: Stage<'a>,
    offload: &'a mut Offload,
    /// What the provider does of the call. For an allreduce that it only ends, this is `Bcast`.
    pub task: Task,
    arithmetic: Arithmetic,
}

impl<'a> Offloaded<'a> {
    pub fn new(stage: Stage<'a>, topology: &Topology, offload: &'a mut Offload) -> Option<Self> {
        use Primitive::*;
        let (plan, makeup) = (stage.plan, stage.plan.input().message.makeup);
        let op = plan.op.as_ref().filter(|_| plan.kind != Kind::Barrier);
        let arithmetic = op.map(|op| (op.code(), if let Makeup::Only(primitive) = makeup { primitive } else { Byte }));
        let may_be_float = !matches!(makeup, Makeup::Only(Byte | Bool | I8 | I16 | I32 | I64 | U8 | U16 | U32 | U64));
        let is_builtin = !matches!(op, Some(crate::Op::User(_)));
        if op.is_some() && stage.group.engine.settings.reproducible && (may_be_float || !is_builtin) {
            return None;
        }
        let by_node = topology.has_two_levels();
        let keeps_order = topology.in_order || !by_node;
        let (task, len) = match plan.kind {
            Kind::Barrier => (Task::Barrier, 1),
            Kind::Bcast => (Task::Bcast, plan.output.len()),
            Kind::Allgather | Kind::Allgatherv if keeps_order => (Task::Allgather, plan.output.len()),
            Kind::Reduce => (Task::Reduce, plan.input().len()),
            Kind::ReduceScatter | Kind::ReduceScatterv if !by_node => (Task::ReduceScatter, plan.input().len()),
            Kind::Allreduce | Kind::ReduceScatter | Kind::ReduceScatterv => (Task::Allreduce, plan.input().len()),
            _ => return None,
        };
        let is_ordered = plan.reducer.as_ref().is_some_and(|reducer| !reducer.is_commutative());
        let (task, arithmetic) = match plan.kind {
            // An empty message may have no primitive on one rank and some on another.
            _ if len == 0 => return None,
            _ if offload.may_take(task, arithmetic) => (task, arithmetic),
            Kind::Allreduce if offload.is_multicast && (keeps_order || !is_ordered) => (Task::Bcast, None),
            _ => return None,
        };
        let offloaded = Self { stage, offload, task, arithmetic };
        let shape = offloaded.shape();
        offloaded.offload.begin(&shape).then_some(offloaded)
    }

    fn shape(&self) -> Shape {
        (self.stage.plan.summary.shape(), self.arithmetic)
    }

    fn stamp(&self) -> Stamp {
        Stamp { digest: self.stage.digest, signature: self.stage.plan.signature }
    }

    /// After a call that was rehearsed, each leader tells its node how that went.
    pub async fn finish(self, node: Option<&mut Node>) -> Result<()> {
        let Some(answer) = self.offload.rehearsal.take() else { return Ok(()) };
        let (mut code, shape) = (answer as u8, self.shape());
        if let Some(node) = node {
            let turn = Turn { group: self.stage.group, stamp: self.stamp() };
            node.bcast(turn, &crate::ViewMut::from(&mut code).message.region, 0).await?;
        }
        self.offload.remember(shape, [Answer::Takes, Answer::Refuses, Answer::Stuck][usize::from(code)]);
        Ok(())
    }

    pub fn reborrow(&mut self) -> Offloaded<'_> {
        Offloaded { stage: self.stage, offload: self.offload, task: self.task, arithmetic: self.arithmetic }
    }

    pub fn name(&self) -> &'static str {
        self.offload.name
    }

    pub fn path(&self) -> &'static str {
        let plan = self.stage.plan;
        match self.offload.lease_for(self.task, plan.lease.as_deref(), [plan.input().region(), plan.output.region()]) {
            Some(_) => "unstaged",
            None => "staged",
        }
    }

    /// `root` is a place among the leaders, and `start` gives their blocks. Returns `false` on the leaders if it is refused.
    async fn run(
        &mut self,
        task: Task,
        root: usize,
        input: Data,
        output: Data,
        start: &(dyn Fn(usize) -> usize + Sync),
    ) -> Result<bool> {
        let (Stage { group, plan, .. }, arithmetic) = (self.stage, self.arithmetic);
        let (input, output) = (&self.stage.region(input), &self.stage.region(output));
        let (stamp, lease) = (self.stamp(), plan.lease.as_deref());
        self.offload.run(group, Order { task, arithmetic, root, input, output, start, stamp, lease }).await
    }

    /// The leaders' part of an allreduce. Multicast, which refuses nothing, hands out what they have reduced.
    pub async fn allreduce(
        &mut self,
        selector: &Selector,
        family: Family,
        executor: &mut Executor<'_>,
        input: Data,
        output: Data,
    ) -> Result<()> {
        if self.task != Task::Bcast {
            return match self.run(self.task, 0, input, output, &|_| 0).await? {
                true => Ok(()),
                false => selector.run_allreduce(family, executor, input, output).await,
            };
        }
        if family == Family::Ring {
            let leaders = executor.size();
            let start = |place| share_start(output.len, selector.unit, leaders, place);
            ring::reduce_scatter(executor, input, output, start).await?;
            return self.run(Task::Allgather, 0, output, output, &start).await.map(drop);
        }
        for range in selector.segments(input.len).iter() {
            selector
                .run_reduce(selector.reduce(input.len), executor, input.slice(range.clone()), output.slice(range), 0)
                .await?;
        }
        self.run(Task::Bcast, 0, output, output, &|_| 0).await.map(drop)
    }
}

/// Whether there is a provider, and it has done this part of the call. See [`Offloaded::run`].
pub(super) async fn hand_over(
    offload: &mut Option<Offloaded<'_>>,
    (task, root): (Task, usize),
    [input, output]: [Data; 2],
    start: &(dyn Fn(usize) -> usize + Sync),
) -> Result<bool> {
    match offload {
        Some(offload) => offload.run(task, root, input, output, start).await,
        None => Ok(false),
    }
}
