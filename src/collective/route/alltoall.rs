//! A short alltoall: each node gathers its ranks' rows, the leaders swap blocks, and each node scatters.

use super::*;
use crate::collective::medium::ENTRY;

/// The longest of this rank's parts that has at most `limit` bytes.
pub(super) fn longest_within(call: &Outline, limit: usize) -> usize {
    (0..call.size).map(|rank| call.input_part(rank).len).filter(|&len| len <= limit).max().unwrap_or(0)
}

impl Builder<'_> {
    /// A row has `pair` bytes for each rank. `pack` makes this rank's from the input, and `unpack` is the reverse.
    fn swap_rows(&mut self, pair: usize, [pack, unpack]: [Local; 2]) {
        let (call, path, row) = (self.call, self.path(), pair * self.call.size);
        let first = self.hierarchy.innermost(call.rank);
        // The positions whose rows this rank ever holds, and as a leader a block of one length for each node.
        let held = path.top.or(path.below().last().copied()).unwrap_or(first).span();
        let blocks = path.top.map_or(0, |_| self.hierarchy.nodes * self.hierarchy.widest.pow(2) * pair);
        let [there, back] = [(); 2].map(|()| self.temp(blocks.max(held.len() * row)));
        let rows = |of: Data| {
            let first = held.start;
            move |span: Range<usize>| Data {
                len: span.len() * row,
                ..of.shifted(span.start.saturating_sub(first) * row)
            }
        };
        let own = rows(there)(first.span());
        self.local(pack, all(call.input.data), all(own));
        let gathered = self.gather_inwards(&path, own, Cut::Each(row), rows(there));
        if let Some(top) = path.top {
            let [received, sent] = [there, back].map(|data| all(data.slice(0..blocks)));
            self.local_in(top, Local::ByNode(pair), gathered, sent);
            self.push(Stage { cut: Cut::Pairs(pair), ..stage(top, Duty::Swap, sent, received) });
            self.local_in(top, Local::ByRank(pair), received, all(rows(back)(top.span())));
        }
        self.scatter_outwards(&path, Cut::Each(row), rows(back));
        self.local(unpack, all(rows(back)(first.span())), all(call.output.data));
    }

    pub fn alltoall(&mut self) {
        self.swap_rows(self.call.input.data.len / self.call.size, [Local::ToTeamOrder, Local::ToRankOrder]);
    }

    /// Every part has a record of one length, which describes it and holds it if it is short. The others go straight to their ranks.
    pub fn alltoallv(&mut self) {
        let longest = self.word as usize;
        self.swap_rows(ENTRY + longest, [Local::PackRecords, Local::UnpackRecords]);
        self.flat(Duty::Alltoallv, Cut::Longer(longest));
    }
}
