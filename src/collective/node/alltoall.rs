//! For short blocks: every rank posts all of them at once, and unpacks its own from each post.

use super::{Node, Turn};
use crate::convertor::copy;
use crate::datatype::Region;
use crate::error::Result;
use crate::transport::shm::{Board, Post};

impl Node {
    /// The input fits one post.
    #[inline]
    pub async fn alltoall(&mut self, turn: Turn<'_>, input: &Region, output: &Region) -> Result<()> {
        let (me, block) = (self.board.me, input.len() / self.board.size);
        let len = input.len() - block;
        let width = len.div_ceil(Board::SLOT).next_power_of_two() as u64;
        let round = self.board.first_round(width);
        self.room(turn, round, width).await?;

        // The post leaves out the rank's block to itself.
        let (board, at) = self.board.place(me, round, len);
        copy((board, at), (input, 0), me * block);
        copy((board, at + me * block), (input, (me + 1) * block), len - me * block);
        self.board.publish(round, turn.stamp, Post::Copied);
        self.tally.staged_bytes.add(len);

        copy((output, me * block), (input, me * block), block);
        for rank in self.others() {
            self.fetch(turn, rank, round).await?;
            let (board, at) = self.fetched(rank, round, len);
            copy((output, rank * block), (board, at + (me - usize::from(me > rank)) * block), block);
            self.consumed(turn, rank, block)?;
        }
        self.end(turn, round + width).await
    }
}
