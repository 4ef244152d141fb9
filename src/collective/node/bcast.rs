//! The root posts each chunk, and every other rank unpacks it.

use super::{Node, Turn};
use crate::datatype::Region;
use crate::error::Result;
use crate::transport::shm::Post;

const SHORTEST_CHUNK: usize = 4 << 10;

impl Node {
    #[inline]
    pub async fn bcast(&mut self, turn: Turn<'_>, data: &Region, root: usize) -> Result<()> {
        let (chunks, is_root) = (self.chunks(data.len(), 1), self.board.me == root);
        let loan = if is_root { self.loan(turn, data)? } else { None };
        // The others idle until the first chunk is there, so a short message is cut finer.
        let chunk = (data.len() / 4).next_power_of_two().clamp(SHORTEST_CHUNK, chunks.pieces.piece);
        let (mut at, mut round) = (0, chunks.first);
        loop {
            let mut len = chunk.min(data.len() - at);
            if is_root {
                self.room(turn, round, chunks.width).await?;
                // What is lent need not fit a slot, so a whole run goes in one post.
                if let Some(loan) = loan {
                    let (address, run) = data.run_at(at..data.len());
                    self.board.publish(round, turn.stamp, loan.post(address, run));
                    self.tally.zero_copy_bytes.add(run);
                    len = run;
                } else {
                    self.post(turn, round, data, at..at + len, None);
                }
            } else {
                self.fetch(turn, root, round).await?;
                if let Post::Lent { len: run, .. } = self.ranks[root].post {
                    len = run;
                }
                self.take(turn, root, round, data, at..at + len)?;
            }
            (at, round) = (at + len, round + chunks.width);
            if at == data.len() {
                return self.end(turn, round).await;
            }
            self.board.done_until(round);
        }
    }
}
