//! Allreduce, reduce and reduce-scatter. Each team reduces to its local leaders, slice by slice.

use super::*;

impl<'a> Builder<'a> {
    /// Whether multicast, which reduces nothing, is to hand out the result of an allreduce.
    #[inline]
    pub fn ends_by_multicast(&self) -> bool {
        self.offload == Some(offload::Collective::Bcast)
    }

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
        self.across(&path, |this, top| {
            let whole = stage(top, Duty::Allreduce, own, slice);
            if !this.ends_by_multicast() {
                return this.push(whole);
            }
            let is_ring =
                this.pick_on_network(&this.route.work(&whole, 0, this.call, this.topology), false).0 == OnNetwork::Ring;
            let [first, second] =
                if is_ring { [Duty::ReduceShares, Duty::Allgather] } else { [Duty::Reduce, Duty::Bcast] };
            this.push_as(Stage { task: first, cut: Cut::Shares, ..whole }, false);
            this.push(Stage { task: second, cut: Cut::Shares, input: slice, ..whole });
        });
        path.below().iter().rev().for_each(|&level| self.outwards(level, work));
    }

    pub fn allreduce(&mut self) {
        self.begin_reduction(self.call.input.data.len);
        self.allreduce_into(self.call.input.data, self.call.output.data);
    }

    /// An allreduce of the word.
    pub(super) fn measure(&mut self) {
        let word = self.temp(8);
        self.route.segments = Pieces::new(8, 8, 8);
        self.allreduce_into(word, word);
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
        let (whole, family) = (self.flat_stage(Duty::ReduceScatter, Cut::Shares), self.call.terms.settings.algorithm);
        let pairwise = self.route.work(&whole, 0, self.call, self.topology);
        let segments = pairwise.segments(pairwise.input.len);
        let allreduce = Work { task: Duty::Allreduce, input: pairwise.input.slice(segments.get(0)), ..pairwise };
        let cost = |work| self.pick_on_network(work, false).1;
        match family {
            Family::Auto => cost(&pairwise) < segments.count() as f64 * cost(&allreduce),
            family => family != Family::Latency,
        }
    }

    /// A reduce-scatter as an allreduce, of which each rank keeps its share.
    pub fn allreduce_and_keep(&mut self) {
        self.begin_reduction(self.call.input.data.len);
        let work = self.temp(self.route.segments.get(0).len());
        self.allreduce_into(self.call.input.data, work);
        self.local(Local::KeepShare, Span(work, Extent::Segment), Span(self.call.input.data, Extent::Segment));
    }
}
