//! Every rank posts each chunk of its block, and unpacks everyone else's.

use std::ops::Range;

use super::{Node, Turn};
use crate::convertor::copy;
use crate::datatype::Region;
use crate::error::Result;

impl Node {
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
                for rank in self.others() {
                    self.fetch(turn, rank, chunks.round(index)).await?;
                    self.take(turn, rank, chunks.round(index), output, within(rank, &chunk))?;
                }
                self.board.done_until(chunks.round(index + 1));
            }
        }
        self.end(turn, chunks.round(chunks.pieces.count())).await
    }
}
