//! Puts a collective together from the node's part and the part between nodes.

use futures_lite::future::try_zip;

use super::algorithm::{direct, pairwise, prefix};
use super::executor::{Executor, Stage};
use super::node::{Node, Turn};
use super::offloaded::{Offloaded, hand_over};
use super::schedule::{Buf, Data, Pieces, Runner, Step};
use super::select::Selector;
use super::topology::{Team, Topology};
use crate::convertor::copy;
use crate::engine::{Fabric, Kind, Pending};
use crate::error::Result;
use crate::offload::Task;
use crate::transport::shm::Stamp;

pub(super) struct Driver<'a> {
    pub stage: Stage<'a>,
    pub topology: &'a Topology,
    /// `None` for a rank that is alone on its node.
    pub node: Option<&'a mut Node>,
    pub pending: &'a mut Pending,
    /// The provider, if it takes this call.
    pub offload: Option<Offloaded<'a>>,
}

/// One rank's view of a call in two levels, or in one if it has no node part.
struct Levels<'a> {
    /// The node, and the place in it of the rank that leads it in this call.
    node: Option<(&'a mut Node, usize)>,
    /// `None` unless this rank takes part between nodes.
    executor: Option<Executor<'a>>,
    offload: Option<Offloaded<'a>>,
    team: Team<'a>,
    selector: Selector,
    by_node: bool,
}

impl Levels<'_> {
    /// The pieces in which the levels overlap. They grow with the team, so that each rank's share of one stays long.
    fn pieces(&self, len: usize) -> Pieces {
        let piece = if self.by_node { self.selector.segment * (self.team.size / 8).max(1) } else { len.max(1) };
        Pieces::new(len, piece, self.selector.unit)
    }
}

impl<'a> Driver<'a> {
    fn turn(&self) -> Turn<'a> {
        Turn {
            group: self.stage.group,
            stamp: Stamp { digest: self.stage.digest, signature: self.stage.plan.signature },
        }
    }

    /// `needs_order` is whether the nodes have to follow each other in rank order.
    fn levels(&mut self, root: usize, needs_order: bool) -> Levels<'_> {
        let Stage { group, plan, .. } = self.stage;
        let by_node = self.topology.has_two_levels() && (self.topology.in_order || !needs_order);
        let mut team = self.topology.team(group.rank, root, by_node);
        if self.offload.is_some() {
            team = team.with_fixed_leaders();
        }
        let leader = team.rank(team.place);
        Levels {
            node: self.node.as_deref_mut().filter(|_| by_node).map(|node| (node, self.topology.place_in_node(leader))),
            executor: (leader == group.rank && team.size > 1).then(|| Executor::new(self.stage, team, self.pending)),
            offload: self.offload.as_mut().map(Offloaded::reborrow),
            selector: Selector::new(&group.engine, team.size, plan.reducer.as_ref()),
            team,
            by_node,
        }
    }

    /// An executor for a team of every rank.
    fn flat(&mut self) -> Executor<'_> {
        Executor::new(self.stage, self.topology.team(self.stage.group.rank, 0, false), self.pending)
    }

    fn is_ordered(&self) -> bool {
        self.stage.plan.reducer.as_ref().is_some_and(|reducer| !reducer.is_commutative())
    }

    pub async fn run(mut self) -> Result<()> {
        let Stage { group, plan, .. } = self.stage;
        let output = Buf::Output.first(plan.output.len());
        let input = plan.input.as_ref().map_or(output, |input| Buf::Input.first(input.len()));
        if matches!(
            plan.kind,
            Kind::Gather
                | Kind::Gatherv
                | Kind::Scatter
                | Kind::Scatterv
                | Kind::Alltoall
                | Kind::Alltoallv
                | Kind::Scan
                | Kind::Exscan
        ) {
            log(self.stage, format_args!("Direct"), &None);
        }
        match plan.kind {
            Kind::Bcast | Kind::Exscan if group.size() == 1 => Ok(()),
            _ if group.size() == 1 => self.flat().round([Step::Copy { to: output, from: input }]).await,
            Kind::Barrier | Kind::Fence | Kind::Local | Kind::Close | Kind::Shrink | Kind::Allreduce => {
                self.allreduce(input, output).await
            }
            Kind::Bcast => self.bcast(output, plan.root).await,
            Kind::Reduce => self.reduce(input, output, plan.root).await,
            Kind::ReduceScatter | Kind::ReduceScatterv => self.reduce_scatter(input, output).await,
            Kind::Allgather | Kind::Allgatherv | Kind::Split => self.allgather(input, output).await,
            Kind::Gather | Kind::Gatherv => direct::gather(&mut self.flat(), input, plan.root).await,
            Kind::Scatter | Kind::Scatterv => direct::scatter(&mut self.flat(), output, plan.root).await,
            Kind::Alltoall | Kind::Alltoallv => direct::alltoall(&mut self.flat()).await,
            Kind::Scan | Kind::Exscan => {
                let (segments, mut flat) = (
                    Selector::new(&group.engine, group.size(), plan.reducer.as_ref()).segments(input.len),
                    self.flat(),
                );
                for range in segments.iter() {
                    prefix::scan(&mut flat, input.slice(range.clone()), output.slice(range), plan.kind == Kind::Exscan)
                        .await?;
                }
                Ok(())
            }
        }
    }

    /// While the leaders reduce one piece, each node reduces the next and hands out the last.
    async fn allreduce(&mut self, input: Data, output: Data) -> Result<()> {
        let (stage, turn, ordered) = (self.stage, self.turn(), self.is_ordered());
        let reducer = stage.plan.reducer.as_ref().expect("a reduction has an op");
        let levels = self.levels(0, ordered);
        let pieces = levels.pieces(input.len);
        let Levels { mut node, mut executor, mut offload, selector, .. } = levels;
        let (family, reduced) = (selector.allreduce(pieces.get(0).len()), if node.is_some() { output } else { input });
        log(stage, family, &offload);
        for step in 0..pieces.count() + 2 {
            let within = async {
                let Some((node, leader)) = &mut node else { return Ok(()) };
                if let Some((_, range)) = pieces.lagging(step, 0) {
                    let [from, to] = [input, output].map(|data| stage.region(data.slice(range.clone())));
                    node.reduce(turn, reducer, &from, &to, Some(*leader)).await?;
                }
                match pieces.lagging(step, 2) {
                    Some((_, range)) => node.bcast(turn, &stage.region(output.slice(range)), *leader).await,
                    None => Ok(()),
                }
            };
            let between = async {
                let (Some(executor), Some((_, range))) = (&mut executor, pieces.lagging(step, 1)) else {
                    return Ok(());
                };
                let (input, output) = (reduced.slice(range.clone()), output.slice(range));
                match &mut offload {
                    Some(offload) => offload.allreduce(&selector, family, executor, input, output).await,
                    None => selector.run_allreduce(family, executor, input, output).await,
                }
            };
            try_zip(between, within).await.map_err(|error| stage.group.fail(error))?;
        }
        Ok(())
    }

    /// While the leaders pass on one piece, each hands the last to its node.
    async fn bcast(&mut self, data: Data, root: usize) -> Result<()> {
        let (stage, turn) = (self.stage, self.turn());
        let (topology, levels) = (self.topology, self.levels(root, false));
        let pieces = levels.pieces(data.len);
        let Levels { mut node, mut executor, mut offload, selector, team, .. } = levels;
        let family = selector.bcast(pieces.get(0).len());
        log(stage, family, &offload);
        // A provider's leaders are fixed, so a root that is not one first hands the data to its own node.
        if let Some((node, _)) = node.take_if(|_| team.place == team.root_place && team.rank(team.place) != root) {
            node.bcast(turn, &stage.region(data), topology.place_in_node(root)).await?;
        }
        for step in 0..=pieces.count() {
            let between = async {
                let (Some(executor), Some((_, range))) = (&mut executor, pieces.lagging(step, 0)) else {
                    return Ok(());
                };
                let data = data.slice(range);
                match hand_over(&mut offload, (Task::Bcast, team.root_place), [data; 2], &|_| 0).await? {
                    true => Ok(()),
                    false => selector.run_bcast(family, executor, data, team.root_place).await,
                }
            };
            let within = async {
                let (Some((node, leader)), Some((_, range))) = (&mut node, pieces.lagging(step, 1)) else {
                    return Ok(());
                };
                node.bcast(turn, &stage.region(data.slice(range)), *leader).await
            };
            try_zip(between, within).await.map_err(|error| stage.group.fail(error))?;
        }
        Ok(())
    }

    /// A node's ranks post the next segment while their leader is busy with the last.
    async fn reduce(&mut self, input: Data, output: Data, root: usize) -> Result<()> {
        let (stage, turn, ordered) = (self.stage, self.turn(), self.is_ordered());
        let reducer = stage.plan.reducer.as_ref().expect("a reduction has an op");
        let Levels { mut node, mut executor, mut offload, selector, team, .. } = self.levels(root, ordered);
        let family = selector.reduce(input.len);
        log(stage, family, &offload);
        for range in selector.segments(input.len).iter() {
            let mut own = input.slice(range.clone());
            let result = if stage.group.rank == root { output.slice(range) } else { Buf::Temp(2).first(own.len) };
            if let Some((node, leader)) = &mut node {
                node.reduce(turn, reducer, &stage.region(own), &stage.region(result), Some(*leader)).await?;
                own = result;
            }
            if let Some(executor) = &mut executor
                && !hand_over(&mut offload, (Task::Reduce, team.root_place), [own, result], &|_| 0).await?
            {
                selector.run_reduce(family, executor, own, result, team.root_place).await?;
            }
            // A provider's leaders are fixed, so the result may have yet to reach the root.
            if let Some((node, leader)) =
                node.as_mut().filter(|_| team.place == team.root_place && team.rank(team.place) != root)
            {
                node.bcast(turn, &stage.region(result), *leader).await?;
            }
        }
        Ok(())
    }

    async fn reduce_scatter(&mut self, input: Data, output: Data) -> Result<()> {
        let stage @ Stage { group, plan, .. } = self.stage;
        let selector = Selector::new(&group.engine, group.size(), plan.reducer.as_ref());
        let mut whole = self.offload.take_if(|offload| offload.task == Task::ReduceScatter);
        let start = |rank| if rank == group.size() { input.len } else { plan.input().range(rank, group.size()).start };
        if hand_over(&mut whole, (Task::ReduceScatter, 0), [input, output], &start).await? {
            log(stage, format_args!("Pairwise"), &whole);
            return Ok(());
        }
        if self.offload.is_none() && selector.reduce_scatter_is_pairwise(input.len) {
            log(stage, format_args!("Pairwise"), &None);
            return pairwise::reduce_scatter(&mut self.flat(), output).await;
        }
        let share = plan.input().range(group.rank, group.size());
        for range in selector.segments(input.len).iter() {
            let result = Buf::Temp(2).first(range.len());
            self.allreduce(input.slice(range.clone()), result).await?;
            let kept = range.start.max(share.start)..range.end.min(share.end);
            if !kept.is_empty() {
                copy(
                    (&stage.region(output), kept.start - share.start),
                    (&stage.region(result), kept.start - range.start),
                    kept.len(),
                );
            }
        }
        Ok(())
    }

    /// Each node gathers its own blocks, the leaders swap theirs, and each hands the rest to its node.
    async fn allgather(&mut self, input: Data, output: Data) -> Result<()> {
        let (stage @ Stage { group, plan, .. }, turn, neighbours) =
            (self.stage, self.turn(), &self.topology.neighbours);
        let block = |rank| plan.output.range(rank, group.size());
        let (whole, own) = (plan.output.region(), plan.input.as_ref().map(|input| input.region()));
        let Levels { mut node, mut executor, mut offload, selector, team, .. } = self.levels(0, true);
        match (&mut node, own) {
            (Some((node, _)), _) => node.allgather(turn, own, whole, |place| block(neighbours[place])).await?,
            (None, Some(own)) => copy((whole, block(group.rank).start), (own, 0), input.len),
            (None, None) => {}
        }
        let family = selector.allgather(output.len);
        log(stage, family, &offload);
        let start = |place| if place == team.size { output.len } else { block(team.rank(place)).start };
        if let Some(executor) = &mut executor
            && !hand_over(&mut offload, (Task::Allgather, 0), [output; 2], &start).await?
        {
            selector.run_allgather(family, executor, output, start).await?;
        }
        if let Some((node, leader)) = node {
            for range in [0..start(team.place), start(team.place + 1)..output.len] {
                node.bcast(turn, &stage.region(output.slice(range)), leader).await?;
            }
        }
        Ok(())
    }
}

/// A line for each call: its algorithm between nodes, its provider, and this rank's path on verbs.
fn log(Stage { group, plan, .. }: Stage, algorithm: impl std::fmt::Debug, offload: &Option<Offloaded>) {
    let engine = &group.engine;
    let path = || match offload {
        Some(offload) => offload.path().to_owned(),
        None if matches!(engine.fabric, Fabric::Tcp { .. }) => "staged, but for long runs".to_owned(),
        None if engine.port.is_none() => "staged".to_owned(),
        None => engine.path(plan.output.region()).to_string(),
    };
    // Only an allreduce that a provider merely ends has both it and an algorithm of ours.
    let is_ours = offload.as_ref().is_none_or(|offload| plan.kind == Kind::Allreduce && offload.task == Task::Bcast);
    let algorithm: &dyn std::fmt::Debug = if is_ours { &algorithm } else { &format_args!("the provider's") };
    let provider = offload.as_ref().map_or("none", Offloaded::name);
    tracing::debug!(
        "rank {}: {}: algorithm {algorithm:?}, provider {provider}, over {}, {}",
        group.rank,
        plan.summary,
        engine.fabric.name(),
        path()
    );
}
