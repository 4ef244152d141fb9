//! For short blocks: every rank posts all of them at once, and unpacks its own from each post.

use super::{Node, Turn};
use crate::convertor::copy;
use crate::datatype::Region;
use crate::error::Result;

impl Node {
    /// The blocks for the other ranks fit one slot.
    #[inline]
    pub async fn alltoall(&mut self, turn: Turn<'_>, input: &Region, output: &Region) -> Result<()> {
        let (me, block) = (self.board.me, input.len() / self.board.size);
        let (round, len) = (self.board.first_round(1), input.len() - block);
        self.room(turn, round, 1).await?;
        // The post leaves out the rank's block to itself.
        self.board.post_with(round, turn.stamp, len, None, |place| {
            let (before, after) = place.split_at_mut(me * block);
            input.pack(0, before);
            input.pack((me + 1) * block, after);
        });
        self.tally.staged_bytes.add(len);
        copy((output, me * block), (input, me * block), block);
        for rank in self.others() {
            self.fetch(turn, rank, round).await?;
            let (board, at) = self.board.place(rank, round, len);
            copy((output, rank * block), (board, at + (me - usize::from(me > rank)) * block), block);
        }
        self.tally.staged_bytes.add(len);
        self.board.done_until(round + 1);
        Ok(())
    }
}
