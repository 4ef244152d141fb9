//! A communicator's state for collectives, and the first choice of a call: the board alone, or the driver.

use super::Plan;
use super::driver::Driver;
use super::executor::{Stage, Temps};
use super::node::{Node, Short, Turn};
use super::offloaded::Offloaded;
use super::topology::Topology;
use crate::datatype::signature::ANY;
use crate::engine::{Group, Kind, Pending};
use crate::error::Result;
use crate::offload::Offload;
use crate::transport::shm::{Board, Stamp};

/// What a communicator's collectives work with. They take turns to hold it, in the order in
/// which they were called, and one that fails drops it.
pub(crate) struct Lane {
    topology: Topology,
    /// Made by the first collective that needs it.
    node: Option<Node>,
    temps: Temps,
    pending: Pending,
    pub offload: Option<Offload>,
}

impl Lane {
    pub fn new(group: &Group) -> Box<Self> {
        Box::new(Self {
            topology: Topology::new(group),
            node: None,
            temps: Temps::default(),
            pending: Pending::default(),
            offload: None,
        })
    }

    /// Runs a checked call. After an error the caller fails the communicator.
    #[inline]
    pub async fn run(&mut self, group: &Group, plan: &Plan) -> Result<()> {
        use Kind::*;
        group.check()?;
        let digest = group.begin(&plan.summary);
        if self.node.is_none() && self.topology.neighbours.len() > 1 {
            self.node = Some(Node::open(group, &self.topology.neighbours).await?);
        }
        let (input, output) = (plan.input(), &plan.output);
        if let Some(node) = self.node.as_mut().filter(|_| self.topology.is_one_node()) {
            let (turn, size) = (Turn { group, stamp: Stamp { digest, signature: plan.signature } }, group.size());
            tracing::debug!("rank {}: {}: provider none, in shared memory", group.rank, plan.summary);
            // The board combines a short scan or reduce-scatter in another order than a long one has.
            let any_order = !group.engine.settings.reproducible;
            match (plan.kind, &plan.reducer) {
                (Barrier | Allreduce | Reduce, Some(reducer)) => {
                    let (root, input, output) =
                        ((plan.kind == Reduce).then_some(plan.root), input.region(), output.region());
                    return match node.try_short(turn, reducer, input, output, root)? {
                        Short::Done => Ok(()),
                        Short::Posted => node.finish_short(turn, reducer, input, output).await,
                        Short::NotPosted => node.reduce(turn, reducer, input, output, root).await,
                    };
                }
                (Bcast, _) => return node.bcast(turn, output.region(), plan.root).await,
                (Allgather, _) if plan.input.is_some() && input.len() < Node::SHORTEST_LOAN => {
                    return node.allgather_short(turn, input.region(), output.region()).await;
                }
                (Allgather | Allgatherv | Split, _) => {
                    let own = plan.input.as_ref().map(|input| input.region());
                    return node.allgather(turn, own, output.region(), |rank| output.range(rank, size)).await;
                }
                (Alltoall, _) if input.len() - input.len() / size <= Board::SLOT => {
                    return node.alltoall(turn, input.region(), output.region()).await;
                }
                (Alltoall | Alltoallv, _) if size <= Node::MOST_FOR_ALLTOALLV => {
                    // The parts of a `v` form have signatures of their own.
                    let signature = if plan.kind == Alltoall { plan.signature } else { ANY };
                    return node.alltoallv(Turn { group, stamp: Stamp { digest, signature } }, input, output).await;
                }
                (Gather, _) if input.len() <= Board::SLOT => {
                    return node.gather(turn, input.region(), output.region(), plan.root).await;
                }
                (Scatter, _) if output.len() <= Board::SLOT / size => {
                    return node.scatter(turn, input.region(), output.region(), plan.root).await;
                }
                (Scan | Exscan, Some(reducer)) if any_order && node.is_short(input.len()) => {
                    let count = group.rank + usize::from(plan.kind == Scan);
                    return node.scan(turn, reducer, input.region(), output.region(), count).await;
                }
                (ReduceScatter | ReduceScatterv, Some(reducer)) if any_order && input.len() <= Board::SLOT => {
                    let share = input.range(group.rank, size);
                    return node.reduce_scatter(turn, reducer, input.region(), output.region(), share).await;
                }
                _ => {}
            }
        }
        if let Some(reducer) = plan.reducer.as_ref().filter(|_| group.size() > 1) {
            self.temps.reserve(input.len().min(group.engine.settings.segment.max(reducer.unit)))?;
        }
        let Self { topology, node, temps, pending, offload } = self;
        let stage = Stage { group, plan, temps, digest };
        let mut offloaded = offload.as_mut().and_then(|offload| Offloaded::new(stage, topology, offload));
        let offload = offloaded.as_mut().map(Offloaded::reborrow);
        Driver { stage, topology, node: node.as_mut(), pending, offload }.run().await?;
        match offloaded {
            Some(offloaded) => offloaded.finish(node.as_mut()).await,
            None => Ok(()),
        }
    }
}
