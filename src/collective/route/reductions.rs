//! Allreduce, reduce and reduce-scatter. Each team reduces to its local leaders, slice by slice.

use super::*;

impl<'a> Builder<'a> {
    fn begin_reduction(&mut self, len: usize) {
        self.arrange(if self.call.is_commutative { Arrangement::Near } else { Arrangement::Ordered });
        self.cut_up(len);
    }

    /// Leaves each local leader with its slice of the team's result in `work`. Returns this rank's operand for the top.
    fn inwards(&mut self, path: &Path, input: Data, work: Data) -> Span {
        let slice = Span(work, Extent::Slice);
        path.below().iter().fold(Span(input, Extent::Segment), |own, &level| {
            self.push(self.with_local_leaders(level, [Duty::Reduce, Duty::ReduceScatter], own, slice));
            slice
        })
    }

    fn allreduce_into(&mut self, input: Data, work: Data) {
        let (path, slice) = (self.path(), Span(work, Extent::Slice));
        let own = self.inwards(&path, input, work);
        self.across(&path, |this, top| this.push(stage(top, Duty::Allreduce, own, slice)));
        path.below().iter().rev().for_each(|&level| self.outwards(level, work));
    }

    pub fn allreduce(&mut self) {
        self.begin_reduction(self.call.input.data.len);
        self.allreduce_into(self.call.input.data, self.call.output.data);
    }

    /// An allreduce of the word, which no provider is asked for. A rank that is alone has the result already.
    pub(super) fn measure(&mut self) {
        let word = self.temp(8);
        self.route.segments = Pieces::new(8, 8, 8);
        if self.call.size > 1 {
            self.allreduce_into(word, word);
        }
    }

    /// The leaders bring the result to the root's node, and the local leaders on from there to the root.
    pub fn reduce(&mut self) {
        let call = self.call;
        self.begin_reduction(call.input.data.len);
        let work = if call.rank == call.root { call.output.data } else { self.temp(self.route.segments.get(0).len()) };
        let (path, slice) = (self.path(), Span(work, Extent::Slice));
        let own = self.inwards(&path, call.input.data, work);
        self.across(&path, |this, top| {
            this.push(Stage { root: this.root_in(top).unwrap_or(0), ..stage(top, Duty::Reduce, own, slice) })
        });
        for &level in path.below().iter().rev() {
            if let Some(root) = self.root_in(level) {
                self.hand_to(level, root, slice, Span(work, self.extent_in(level)));
            }
        }
    }

    /// Among ranks that are nodes of their own, whether each share of a reduce-scatter goes straight to its owner.
    #[inline]
    pub fn suits_pairs(&self) -> bool {
        self.offload.is_some() || (self.call.allows_any_order() && self.is_pairwise_cheaper())
    }

    fn is_pairwise_cheaper(&self) -> bool {
        match self.call.terms.settings.algorithm {
            Family::Auto => self.cost_of_sum(Duty::ReduceScatter) < self.cost_of_sum(Duty::Allreduce),
            family => family != Family::Latency,
        }
    }

    /// What the node leaders' part of a reduce-scatter would take as one of these tasks.
    fn cost_of_sum(&self, task: Duty) -> f64 {
        let (call, len) = (self.call, self.call.input.data.len);
        let segments = Pieces::new(len, call.terms.settings.segment, call.unit);
        match task {
            Duty::Allreduce => segments.count() as f64 * self.cost_of(task, segments.get(0).len(), Cut::Whole),
            _ => self.cost_of(task, len, call.input.cut(call.output.data.len)),
        }
    }

    /// Whether the node leaders scatter the shares as they reduce them. That needs each node's shares to lie side by side.
    pub fn suits_shares(&self) -> bool {
        let (call, near) = (self.call, self.hierarchy);
        let is_possible = near.nodes > 1 && self.offload.is_none() && (call.allows_any_order() || self.is_one_team());
        if !is_possible || self.topology.arranged(Arrangement::Ordered).nodes != near.nodes {
            return false;
        }
        // The work within a node does not overlap that between them, and a rank's share is copied out of a temporary.
        let bytes = if near.widest > 1 { 2 * call.input.data.len } else { call.input.data.len / call.size };
        let cost = || self.cost_of_sum(Duty::ReduceShares) + bytes as f64 * call.terms.model.per_reduced_byte;
        match call.terms.settings.algorithm {
            Family::Auto
                if self.is_one_team() && (call.size == 2 || self.cost_of_sum(Duty::ReduceScatter) < cost()) =>
            {
                false
            }
            Family::Auto => cost() < self.cost_of_sum(Duty::Allreduce),
            family => family == Family::Ring && call.allows_any_order(),
        }
    }

    /// Each node reduces the whole to its leader. The leaders end with their nodes' shares, and deal those out.
    pub fn reduce_shares(&mut self) {
        self.arrange(Arrangement::Ordered);
        let (call, path, sums) = (self.call, self.path(), self.temp(self.call.input.data.len));
        let own = path.below().iter().fold(all(call.input.data), |own, &level| {
            self.push(self.with_local_leaders(level, [Duty::Reduce; 2], own, all(sums)));
            all(sums)
        });
        let (cut, start) = (call.input.cut(call.output.data.len), |rank| call.input.start(rank, call.size));
        let within = |ranks: Range<usize>| sums.slice(start(ranks.start)..start(ranks.end));
        path.top.into_iter().for_each(|top| self.push(Stage { cut, ..stage(top, Duty::ReduceShares, own, all(sums)) }));
        self.scatter_outwards(&path, cut, within);
        self.local(Local::Copy, all(within(call.rank..call.rank + 1)), all(call.output.data));
    }

    /// A reduce-scatter as an allreduce, of which each rank keeps its share.
    pub fn allreduce_and_keep(&mut self) {
        self.begin_reduction(self.call.input.data.len);
        let work = self.temp(self.route.segments.get(0).len());
        self.allreduce_into(self.call.input.data, work);
        self.local(Local::KeepShare, Span(work, Extent::Segment), Span(self.call.input.data, Extent::Segment));
    }
}
