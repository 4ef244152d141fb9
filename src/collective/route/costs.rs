//! What the stages between nodes would cost, by which their algorithms and some routes are chosen.

use super::*;
use crate::collective::medium::ENTRY;
use crate::collective::work::NEVER;

/// No port says what a rack's uplink carries. It is taken to be one link for so many nodes, or for all if they are fewer.
const OVERSUBSCRIPTION: usize = 16;
/// The nanoseconds that it takes to bring a node's blocks to its leader, or back, beside copying them.
const ON_NODE: f64 = 300.0;

/// Whether a bcast is modelled to be quicker by multicast, which takes one trip but has only one rail. Between two nodes
/// there is nothing for a switch to copy.
pub(in crate::collective) fn multicast_wins(
    call: &Outline,
    topology: &Topology,
    terms: offload::MulticastTerms,
) -> bool {
    let (route, hierarchy) = (&mut Route { slices: 1, ..Route::default() }, topology.near());
    let builder = Builder { route, call, topology, hierarchy, word: 0, offload: None };
    let (len, model, rails) = (call.output.data.len, call.terms.model, hierarchy.rails.max(terms.paths));
    // The model's rate is that of all the rails which it knows a rank to use at once.
    let known = if model.is_striped { terms.paths } else { 1 };
    let on_wire = model.wire(len * known).max(len.div_ceil(terms.payload) as f64 * model.per_message);
    hierarchy.nodes > 2
        && model.lag(0) + on_wire < builder.cost_of(Duty::Bcast, (len * known).div_ceil(rails), Cut::Whole)
}

impl Builder<'_> {
    fn case<'a>(&self, work: &'a Work<'a>, is_offloaded: bool) -> Case<'a> {
        let net = self.call.terms.model.shared_by(self.route.slices.div_ceil(self.hierarchy.rails));
        let uplink = 1.0 / work.team.tour.widest.div_ceil(OVERSUBSCRIPTION) as f64;
        // What a provider reduces has no order to keep.
        let allows_any_order = self.call.allows_any_order() || (is_offloaded && self.call.is_commutative);
        Case { work, net, uplink, algorithm: 0, allows_any_order }
    }

    /// The cheapest algorithm for a stage between nodes, or the one that the settings ask for.
    pub(super) fn pick_on_network(&self, work: &Work, is_offloaded: bool) -> Option<(OnNetwork, Priced)> {
        let (settings, len) = (self.call.terms.settings, work.whole().len * self.route.slices);
        let is_measured =
            settings.algorithm == Family::Auto && settings.switch_nodes.is_none_or(|it| it == work.size());
        let switches = match work.task {
            Duty::Allreduce => settings.allreduce_switches,
            Duty::Bcast => settings.bcast_switches,
            Duty::Allgather => settings.allgather_switches,
            _ => None,
        };
        let measured = |sizes: [usize; 2]| {
            [Family::Latency, Family::Bandwidth, Family::Ring][sizes.partition_point(|&from| from <= len)]
        };
        let family = switches.filter(|_| is_measured).map_or(settings.algorithm, measured);
        OnNetwork::pick(&self.case(work, is_offloaded), family)
    }

    /// Gives `look` a task of the node leaders' on `len` bytes.
    fn among_leaders<T>(&self, task: Duty, len: usize, cut: Cut, look: impl FnOnce(&Work) -> T) -> T {
        let (team, data) = (self.hierarchy.top(), all(Buf::Temp.first(len)));
        let stage = Stage { cut, ..stage(Level { team, place: 0 }, task, data, data) };
        look(&self.route.work(&stage, 0, self.call, self.topology))
    }

    pub(super) fn cost_of(&self, task: Duty, len: usize, cut: Cut) -> f64 {
        self.among_leaders(task, len, cut, |work| self.pick_on_network(work, false).map_or(NEVER, |it| it.1.cost))
    }

    /// What the call would take if blocks of this length went through the leaders, and if each went straight to its rank.
    fn costs_of_blocks(&self, block: usize) -> [f64; 2] {
        let (&Hierarchy { nodes, widest, rails, .. }, size) = (self.hierarchy, self.call.size);
        let (task, len, senders) = match self.call.kind {
            Kind::Gather => (Duty::Gather, size * block, 1),
            Kind::Scatter => (Duty::Scatter, size * block, 1),
            _ => (Duty::Swap, nodes * widest * widest * block, widest),
        };
        let direct = self.among_leaders(task, len, Cut::Whole, |work| {
            let (problem, rack, others) =
                (self.case(work, false).problem(), work.team.first_rack().len() * widest, size - widest);
            let crossing = if task == Duty::Swap { rack } else { rack.min(1) } * size.saturating_sub(rack);
            let round =
                problem.round((senders.div_ceil(rails) * others) as f64, crossing.div_ceil(rails) as f64, block);
            problem.with_peers(round.time(), others)
        });
        let copies = len as f64 * self.call.terms.model.per_reduced_byte * if widest > 1 { 3.0 } else { 1.0 };
        [self.cost_of(task, len, Cut::Whole) + copies + if widest > 1 { ON_NODE } else { 0.0 }, direct]
    }

    /// Whether the blocks of a gather, a scatter or an alltoall go through the leaders.
    pub fn suits_leaders(&self, block: usize) -> bool {
        let (call, near) = (self.call, self.hierarchy);
        let (is_alltoall, is_short) = (call.kind == Kind::Alltoall, block <= longest_for_leaders(near, call));
        let fits = block * call.size * if is_alltoall { near.widest } else { 1 } <= call.terms.settings.segment;
        if is_alltoall && self.suits_relays() {
            return is_short;
        }
        near.nodes > 1 && call.size > 2 && (is_short || fits) && {
            let [leaders, direct] = self.costs_of_blocks(block);
            leaders < direct
        }
    }

    /// Whether an alltoallv first agrees on its longest short part, so that those can go through the leaders.
    pub fn is_measured(&self) -> bool {
        self.hierarchy.nodes > 1 && self.call.size > 2 && {
            let [leaders, direct] = self.costs_of_blocks(ENTRY);
            self.cost_of(Duty::Allreduce, 8, Cut::Whole) + leaders < direct
        }
    }
}
