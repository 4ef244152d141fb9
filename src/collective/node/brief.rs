//! Gather, scatter, scan and reduce-scatter in one round, for messages that fit one post.

use std::ops::Range;

use super::{Node, Turn};
use crate::convertor::{combine, copy};
use crate::datatype::Region;
use crate::error::Result;
use crate::op::Reducer;

impl Node {
    /// Posts all of `input` if it is given, and fetches the posts of `sources`. Returns the round.
    #[inline]
    async fn meet(&mut self, turn: Turn<'_>, input: Option<&Region>, sources: Range<usize>) -> Result<u64> {
        let (me, round) = (self.board.me, self.board.first_round(1));
        if let Some(input) = input {
            self.room(turn, round, 1).await?;
            self.post(turn, round, input, 0..input.len(), None);
        }
        for rank in sources.filter(|&rank| rank != me) {
            self.fetch(turn, rank, round).await?;
        }
        Ok(round)
    }

    pub async fn gather(&mut self, turn: Turn<'_>, input: &Region, output: &Region, root: usize) -> Result<()> {
        let (is_root, len) = (self.board.me == root, input.len());
        let round = self.meet(turn, (!is_root).then_some(input), 0..0).await?;
        if is_root {
            copy((output, root * len), (input, 0), len);
            self.take_each(turn, round, output, |rank| rank * len..(rank + 1) * len).await?;
        }
        self.board.done_until(round + 1);
        Ok(())
    }

    pub async fn scatter(&mut self, turn: Turn<'_>, input: &Region, output: &Region, root: usize) -> Result<()> {
        let (me, len) = (self.board.me, output.len());
        let round = self.meet(turn, (me == root).then_some(input), root..root + 1).await?;
        let (board, at) = self.board.place(root, round, len * self.board.size);
        copy((output, 0), (board, at + me * len), len);
        self.tally.staged_bytes.add(len);
        self.board.done_until(round + 1);
        Ok(())
    }

    /// Combines the operands of the first `count` ranks, in their order.
    pub async fn scan(
        &mut self,
        turn: Turn<'_>,
        reducer: &Reducer,
        input: &Region,
        output: &Region,
        count: usize,
    ) -> Result<()> {
        let (round, len, to) = (self.meet(turn, Some(input), 0..count).await?, input.len(), (output, 0));
        if count > 0 {
            copy(to, self.board.place(0, round, len), len);
        }
        (1..count).try_for_each(|rank| combine(reducer, to, to, self.board.place(rank, round, len), len))?;
        self.tally.staged_bytes.add(count * len);
        self.board.done_until(round + 1);
        Ok(())
    }

    /// This rank gets `share` of the result.
    pub async fn reduce_scatter(
        &mut self,
        turn: Turn<'_>,
        reducer: &Reducer,
        input: &Region,
        output: &Region,
        share: Range<usize>,
    ) -> Result<()> {
        let round = self.meet(turn, Some(input), 0..self.board.size).await?;
        self.fold(turn, reducer, Some((output, 0)), None, [round; 2], input.len(), share)?;
        self.board.done_until(round + 1);
        Ok(())
    }
}
