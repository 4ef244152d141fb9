//! Gather, scatter and allgather through the local leaders. On their way, blocks lie in the order of the ranks' positions.

use super::*;

/// The longest allgather for which it pays to put the blocks in order afterwards, in slots.
const LONGEST_REORDERED: usize = 64;

impl Builder<'_> {
    /// Each team gathers its blocks on its local leader. `within` gives the blocks of some positions, and the
    /// result is the blocks that this rank stands for at the top.
    pub(super) fn gather_inwards(
        &mut self,
        path: &Path,
        own: Data,
        cut: Cut,
        within: impl Fn(Range<usize>) -> Data,
    ) -> Span {
        path.below().iter().fold(all(own), |own, &level| {
            let blocks = all(within(level.team.span()));
            self.push(Stage { cut, ..self.with_local_leaders(level, [Duty::Gather; 2], own, blocks) });
            blocks
        })
    }

    /// The reverse.
    pub(super) fn scatter_outwards(&mut self, path: &Path, cut: Cut, within: impl Fn(Range<usize>) -> Data) {
        for &level in path.below().iter().rev() {
            let [blocks, own] = [level.team.span(), level.span()].map(|span| all(within(span)));
            self.push(Stage { cut, ..self.with_local_leaders(level, [Duty::Scatter; 2], blocks, own) });
        }
    }

    pub fn allgather(&mut self) {
        let (call, own) = (self.call, self.call.own_block());
        let cut = call.output.cut(own.len);
        let is_short = cut != Cut::Parts && call.output.data.len <= LONGEST_REORDERED * call.terms.slot;
        self.arrange(if is_short && self.offload.is_none() { Arrangement::Near } else { Arrangement::Ordered });
        let whole = if self.hierarchy.is_in_rank_order { call.output.data } else { self.temp(call.output.data.len) };
        let start = |position| call.output.start(position, call.size);
        let (path, within) = (self.path(), |span: Range<usize>| whole.slice(start(span.start)..start(span.end)));
        let own = self.gather_inwards(&path, own, cut, within);
        if let Some(top) = path.top {
            let block = all(within(top.span()));
            if own.0 != block.0 {
                self.local(Local::Copy, own, block);
            }
            self.push(Stage { cut, ..stage(top, Duty::Allgather, block, all(whole)) });
        }
        for &level in path.below().iter().rev() {
            self.push(self.with_local_leaders(level, [Duty::Bcast; 2], all(whole), all(whole)));
        }
        if whole != call.output.data {
            self.local(Local::ToRankOrder, all(whole), all(call.output.data));
        }
    }

    pub fn gather(&mut self) {
        let (call, each) = (self.call, self.call.input.data.len);
        let (path, whole) = (self.path(), self.temp(each * call.size));
        let own = self.gather_inwards(&path, call.input.data, Cut::Each(each), |span| {
            whole.slice(span.start * each..span.end * each)
        });
        if let Some(top) = path.top {
            let root = self.root_in(top).unwrap_or(0);
            self.push(Stage { root, cut: Cut::Each(each), ..stage(top, Duty::Gather, own, all(whole)) });
        }
        for &level in path.below().iter().rev() {
            self.root_in(level).into_iter().for_each(|root| self.hand_to(level, root, all(whole), all(whole)));
        }
        if call.rank == call.root {
            self.local(Local::ToRankOrder, all(whole), all(call.output.data));
        }
    }

    pub fn scatter(&mut self) {
        let (call, each) = (self.call, self.call.output.data.len);
        let (path, whole) = (self.path(), self.temp(each * call.size));
        let within = |span: Range<usize>| whole.slice(span.start * each..span.end * each);
        if call.rank == call.root {
            self.local(Local::ToTeamOrder, all(call.input.data), all(whole));
        }
        for &level in path.below() {
            let to_local_leader = self.with_local_leaders(level, [Duty::Scatter; 2], all(whole), all(whole));
            if let Some(root) = self.root_in(level).filter(|&root| root != to_local_leader.root) {
                self.push(Stage { root, ..to_local_leader });
            }
        }
        if let Some(top) = path.top {
            let (root, own) = (self.root_in(top).unwrap_or(0), all(within(top.span())));
            self.push(Stage { root, cut: Cut::Each(each), ..stage(top, Duty::Scatter, all(whole), own) });
        }
        self.scatter_outwards(&path, Cut::Each(each), within);
        let position = self.hierarchy.position(call.rank);
        self.local(Local::Copy, all(within(position..position + 1)), all(call.output.data));
    }
}
