//! Which algorithm runs between nodes: the one that a simple model of the network finds quickest.
//!
//! Every rank has to choose alike, so the choice depends only on what all share: the call, the
//! packed size, the op, the number of ranks and the settings that were checked at start-up.

use super::algorithm::*;
use super::schedule::{Data, Pieces, Runner};
use crate::engine::{Engine, Fabric};
use crate::error::Result;
use crate::settings::Family;

/// A network, in nanoseconds. Only the ratios matter.
#[derive(Clone, Copy, Debug)]
pub(super) struct Model {
    pub latency: f64,
    pub per_byte: f64,
    pub per_reduced_byte: f64,
    /// A longer message is announced and answered before it moves.
    pub eager: usize,
}

impl Model {
    /// A 100 Gb/s RDMA fabric.
    pub const VERBS: Self =
        Self { latency: 1500.0, per_byte: 0.08, per_reduced_byte: 0.05, eager: crate::sge::VERBS_EAGER };
    /// 10 Gb/s Ethernet through the kernel.
    pub const TCP: Self = Self { latency: 25_000.0, per_byte: 0.8, per_reduced_byte: 0.05, eager: 256 << 10 };

    fn send(self, bytes: usize) -> f64 {
        self.latency * if bytes <= self.eager { 1.0 } else { 3.0 } + bytes as f64 * self.per_byte
    }

    fn fold(self, bytes: usize) -> f64 {
        self.send(bytes) + bytes as f64 * self.per_reduced_byte
    }
}

/// The model has no contention. A ring uses only the links between neighbours, so it wins a near tie.
const RING_FAVOUR: f64 = 0.95;

/// A call as the choice sees it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Selector {
    pub model: Model,
    pub family: Family,
    pub segment: usize,
    pub ranks: usize,
    pub unit: usize,
    /// Whether the order of combining may differ from rank order, and between elements.
    pub any_order: bool,
    /// Measured sizes from which allreduce, bcast and allgather take each later family. They outrank the model.
    pub switches: [Option<[usize; 2]>; 3],
}

impl Selector {
    pub fn new(engine: &Engine, ranks: usize, reducer: Option<&crate::op::Reducer>) -> Self {
        let settings = &engine.settings;
        Self {
            model: if matches!(engine.fabric, Fabric::Tcp { .. }) { Model::TCP } else { Model::VERBS },
            family: settings.algorithm,
            segment: settings.segment,
            switches: [settings.allreduce_switches, settings.bcast_switches, settings.allgather_switches]
                .map(|sizes| sizes.filter(|_| settings.switch_nodes.is_none_or(|nodes| nodes == ranks))),
            ranks,
            unit: reducer.map_or(1, |reducer| reducer.unit),
            any_order: !settings.reproducible && reducer.is_none_or(|reducer| reducer.is_commutative()),
        }
    }

    pub fn segments(&self, len: usize) -> Pieces {
        Pieces::new(len, self.segment, self.unit)
    }

    /// The family that was asked for if it is among `costs`, which are in the order latency,
    /// bandwidth, ring; otherwise the cheapest.
    fn pick(&self, costs: &[f64]) -> Family {
        let cheapest = || (0..costs.len()).min_by(|&a, &b| costs[a].total_cmp(&costs[b])).unwrap_or(0);
        let index =
            if self.family == Family::Auto { cheapest() } else { (self.family as usize - 1).min(costs.len() - 1) };
        [Family::Latency, Family::Bandwidth, Family::Ring][index]
    }

    /// This selector, held to the family that a collective's switches give for `len`.
    fn switched(&self, collective: usize, len: usize) -> Self {
        let measured = self.switches[collective].filter(|_| self.family == Family::Auto);
        let family = |sizes: [usize; 2]| {
            [Family::Latency, Family::Bandwidth, Family::Ring][sizes.partition_point(|&from| from <= len)]
        };
        Self { family: measured.map_or(self.family, family), ..*self }
    }

    fn by_segment(&self, len: usize, cost: impl Fn(usize) -> f64) -> f64 {
        let pieces = self.segments(len);
        (pieces.count() - 1) as f64 * cost(pieces.piece) + cost(pieces.get(pieces.count() - 1).len())
    }

    /// The sum of `cost` over a half of `len`, a quarter and so on, `rounds` times.
    fn by_halves(len: usize, rounds: u32, cost: impl Fn(usize) -> f64) -> f64 {
        (1..=rounds).map(|round| cost(len >> round)).sum()
    }

    fn rounds(&self) -> (u32, f64) {
        (self.ranks.ilog2(), if self.ranks.is_power_of_two() { 0.0 } else { 1.0 })
    }

    /// While only one pair has folded, its rank finds its partners' eager messages waiting. That saves a send.
    fn hidden(&self, len: usize) -> f64 {
        let is_hidden = len <= self.model.eager && self.ranks == (1 << self.ranks.ilog2()) + 1;
        if is_hidden { self.model.send(len) } else { 0.0 }
    }

    fn doubling(&self, len: usize) -> f64 {
        let (net, (rounds, uneven)) = (self.model, self.rounds());
        f64::from(rounds) * net.fold(len) + uneven * (net.fold(len) + net.send(len) - self.hidden(len))
    }

    fn dissemination(&self, len: usize) -> f64 {
        let blocks = |round: u32| (1 << round).min(self.ranks - (1 << round));
        (0..self.ranks.next_power_of_two().ilog2()).map(|round| self.model.send(len / self.ranks * blocks(round))).sum()
    }

    pub fn allreduce(&self, len: usize) -> Family {
        let (net, (rounds, uneven)) = (self.model, self.rounds());
        let there_and_back = |bytes| net.fold(bytes) + net.send(bytes);
        let costs = [
            self.by_segment(len, |bytes| self.doubling(bytes)),
            Self::by_halves(len, rounds, there_and_back) + uneven * there_and_back(len),
            RING_FAVOUR * (self.ranks - 1) as f64 * there_and_back(len / self.ranks),
        ];
        self.switched(0, len).pick(&costs[..if self.any_order { 3 } else { 2 }])
    }

    pub fn reduce(&self, len: usize) -> Family {
        let (net, (rounds, uneven), len) = (self.model, self.rounds(), len.min(self.segment));
        let halving = Self::by_halves(len, rounds, |bytes| net.fold(bytes) + net.send(bytes));
        self.pick(
            &[f64::from(rounds) * net.fold(len) - uneven * self.hidden(len), halving]
                .map(|cost| cost + uneven * net.fold(len)),
        )
    }

    pub fn bcast(&self, len: usize) -> Family {
        let (net, rounds, pieces) = (self.model, self.ranks.next_power_of_two().ilog2(), self.segments(len));
        // An eager message frees its sender before it arrives, so only the depth of the tree counts.
        let eager_tree = |bytes: usize| f64::from(self.ranks.ilog2()) * net.latency + bytes as f64 * net.per_byte;
        let allgather = self.dissemination(len);
        self.switched(1, len).pick(&[
            if len <= net.eager { eager_tree(rounds as usize * len) } else { f64::from(rounds) * net.send(len) },
            allgather + if len / 2 <= net.eager { eager_tree(len - len / self.ranks) } else { allgather },
            (self.ranks + pieces.count() - 2) as f64 * net.send(len.min(pieces.piece)),
        ])
    }

    pub fn allgather(&self, len: usize) -> Family {
        self.switched(2, len)
            .pick(&[self.dissemination(len), RING_FAVOUR * (self.ranks - 1) as f64 * self.model.send(len / self.ranks)])
    }

    /// Whether shares go straight to their owners. Otherwise it is an allreduce of which each keeps its share.
    pub fn reduce_scatter_is_pairwise(&self, len: usize) -> bool {
        let (net, (rounds, uneven)) = (self.model, self.rounds());
        let doubling = self.by_segment(len, |bytes| self.doubling(bytes));
        let halving = self.by_segment(len, |bytes| {
            let there_and_back = |bytes| net.fold(bytes) + net.send(bytes);
            Self::by_halves(bytes, rounds, there_and_back) + uneven * there_and_back(bytes)
        });
        let pairwise = (self.ranks - 1) as f64 * net.fold(len / self.ranks);
        self.any_order && self.pick(&[doubling.min(halving), pairwise]) != Family::Latency
    }

    pub async fn run_allreduce(
        &self,
        family: Family,
        runner: &mut impl Runner,
        input: Data,
        output: Data,
    ) -> Result<()> {
        match family {
            Family::Ring => ring::allreduce(runner, input, output, self.unit).await,
            Family::Bandwidth => halving::allreduce(runner, input, output, self.unit).await,
            _ => {
                for range in self.segments(input.len).iter() {
                    doubling::allreduce(runner, input.slice(range.clone()), output.slice(range)).await?;
                }
                Ok(())
            }
        }
    }

    /// The data is at most one segment.
    pub async fn run_reduce(
        &self,
        family: Family,
        runner: &mut impl Runner,
        input: Data,
        output: Data,
        root: usize,
    ) -> Result<()> {
        match family {
            Family::Latency => tree::reduce(runner, input, output, root).await,
            _ => halving::reduce(runner, input, output, self.unit, root).await,
        }
    }

    pub async fn run_bcast(&self, family: Family, runner: &mut impl Runner, data: Data, root: usize) -> Result<()> {
        match family {
            Family::Ring => chain::bcast(runner, data, root, self.segment).await,
            Family::Bandwidth => scatter_allgather::bcast(runner, data, root).await,
            _ => binomial::bcast(runner, data, root).await,
        }
    }

    pub async fn run_allgather(
        &self,
        family: Family,
        runner: &mut impl Runner,
        data: Data,
        start: impl Fn(usize) -> usize,
    ) -> Result<()> {
        match family {
            Family::Latency => dissemination::allgather(runner, data, start).await,
            _ => ring::allgather(runner, data, start).await,
        }
    }
}
