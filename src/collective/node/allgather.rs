//! Every rank posts each chunk of its block, and unpacks everyone else's.

use std::ops::Range;

use super::{Node, Turn};
use crate::convertor::copy;
use crate::datatype::Region;
use crate::error::Result;

impl Node {
    /// For equal blocks that fit one post each, which need no pipeline. The rounds are those that
    /// [`allgather`](Self::allgather) would use, so a rank that calls in place may take that way.
    #[inline]
    pub async fn allgather_short(&mut self, turn: Turn<'_>, input: &Region, output: &Region) -> Result<()> {
        let (round, len) = (self.board.first_round(1), input.len());
        self.room(turn, round, 1).await?;
        self.post(turn, round, input, 0..len, None);
        copy((output, self.board.me * len), (input, 0), len);
        self.take_each(turn, round, output, |rank| rank * len..(rank + 1) * len).await?;
        self.board.done_until(round + 1);
        Ok(())
    }

    /// Copies every other rank's post of a round to its range of the output.
    #[inline]
    pub(super) async fn take_each(
        &mut self,
        turn: Turn<'_>,
        round: u64,
        output: &Region,
        range: impl Fn(usize) -> Range<usize>,
    ) -> Result<()> {
        for rank in self.others() {
            self.fetch(turn, rank, round).await?;
            self.take(turn, rank, round, output, range(rank))?;
        }
        Ok(())
    }

    /// The rank at each place has `block(place)` of the output. With no input, it is there already.
    #[inline]
    pub async fn allgather(
        &mut self,
        turn: Turn<'_>,
        input: Option<&Region>,
        output: &Region,
        block: impl Fn(usize) -> Range<usize>,
    ) -> Result<()> {
        let (me, longest) = (self.board.me, (0..self.board.size).map(|place| block(place).len()).max().unwrap_or(0));
        let chunks = self.chunks(longest, 1);
        let within = |place: usize, chunk: &Range<usize>| {
            let block = block(place);
            block.end.min(block.start + chunk.start)..block.end.min(block.start + chunk.end)
        };
        let (source, shift) = input.map_or((output, 0), |input| (input, block(me).start));
        let loan = self.loan(turn, source)?;
        for step in 0..=chunks.pieces.count() {
            if let Some((index, chunk)) = chunks.pieces.lagging(step, 0) {
                let (own, round) = (within(me, &chunk), chunks.round(index));
                self.room(turn, round, chunks.width).await?;
                self.post(turn, round, source, own.start - shift..own.end - shift, loan.filter(|_| !own.is_empty()));
                if input.is_some() {
                    copy((output, own.start), (source, own.start - shift), own.len());
                }
            }
            if let Some((index, chunk)) = chunks.pieces.lagging(step, 1) {
                self.take_each(turn, chunks.round(index), output, |rank| within(rank, &chunk)).await?;
                self.board.done_until(chunks.round(index + 1));
            }
        }
        self.end(turn, chunks.round(chunks.pieces.count())).await
    }
}
