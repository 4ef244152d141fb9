//! For blocks of any size. Each rank posts a stream of its blocks for the others, the next rank's
//! first, and at the head of it a table of where each lies. So at any time a rank reads from one other.

use std::ops::Range;

use super::{Node, Turn};
use crate::collective::Operand;
use crate::convertor::copy;
use crate::datatype::signature::{Signature, compatible};
use crate::error::{Result, refuse};
use crate::transport::shm::Board;

/// A block's start in the stream, its length and its fingerprint. The rank's own entry has the stream's length.
type Entry = [u64; 3];
const ENTRY: usize = size_of::<Entry>();

fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

impl Node {
    /// The table has to fit a slot.
    pub const MOST_FOR_ALLTOALLV: usize = Board::SLOT / ENTRY;

    pub async fn alltoallv(&mut self, turn: Turn<'_>, input: &Operand, output: &Operand) -> Result<()> {
        let (me, size, first) = (self.board.me, self.board.size, self.board.first_round(1));
        let mut total = (size * ENTRY).next_multiple_of(64);
        for rank in self.others() {
            self.ranks[rank].sent = total..total + input.range(rank, size).len();
            total = self.ranks[rank].sent.end;
        }
        self.room(turn, first, 1).await?;
        self.post_blocks(turn, first, input, 0..total.min(Board::SLOT), total);
        let (own, room) = (input.part(me, size), output.part(me, size));
        let mut copied = 0;
        let mut copy_own = |len: usize| {
            let len = len.min(own.len() - copied);
            copy((&room, copied), (&own, copied), len);
            copied += len;
        };
        copy_own(Board::SLOT);

        let mut longest = total;
        for rank in self.others() {
            self.fetch(turn, rank, first).await?;
            longest = longest.max(self.read_table(turn, rank, first, output)?);
        }
        // The first chunk is one slot, since the ranks could not yet agree on more.
        let width = self.chunks(longest, 1).width;
        let step = width as usize * Board::SLOT;
        let round = |index: usize| {
            if index == 0 { first } else { (first + 1).next_multiple_of(width) + (index as u64 - 1) * width }
        };
        let chunk = |index: usize| {
            if index == 0 { 0..Board::SLOT } else { Board::SLOT + (index - 1) * step..Board::SLOT + index * step }
        };
        let count = 1 + longest.saturating_sub(Board::SLOT).div_ceil(step);
        for index in 0..count {
            let next = overlap(&chunk(index + 1), &(0..total));
            if !next.is_empty() {
                self.room(turn, round(index + 1), width).await?;
                self.post_blocks(turn, round(index + 1), input, next, total);
                copy_own(step);
            }
            for rank in self.others() {
                let due = self.ranks[rank].due.clone();
                let part = overlap(&due, &chunk(index));
                if !part.is_empty() {
                    self.fetch(turn, rank, round(index)).await?;
                    let (board, at) = self.board.slot(rank, round(index));
                    copy(
                        (&output.part(rank, size), part.start - due.start),
                        (board, at + part.start - chunk(index).start),
                        part.len(),
                    );
                    self.tally.staged_bytes.add(part.len());
                }
            }
            self.board.done_until(round(index + 1));
        }
        copy_own(usize::MAX);
        Ok(())
    }

    /// Posts a stretch of this rank's stream, which has `total` bytes.
    fn post_blocks(&mut self, turn: Turn, round: u64, input: &Operand, stretch: Range<usize>, total: usize) {
        let (me, size, others, ranks) = (self.board.me, self.board.size, self.others(), &self.ranks);
        self.board.post_in_slot(round, turn.stamp, stretch.len(), |slot| {
            if stretch.start == 0 {
                for (rank, place) in slot.chunks_exact_mut(ENTRY).take(size).enumerate() {
                    let sent = if rank == me { 0..total } else { ranks[rank].sent.clone() };
                    let entry: Entry = [sent.start as u64, sent.len() as u64, input.fingerprint(rank)];
                    place.copy_from_slice(bytemuck::bytes_of(&entry));
                }
            }
            for rank in others {
                let part = overlap(&ranks[rank].sent, &stretch);
                if !part.is_empty() {
                    let place = &mut slot[part.start - stretch.start..part.end - stretch.start];
                    input.part(rank, size).pack(part.start - ranks[rank].sent.start, place);
                    self.tally.staged_bytes.add(part.len());
                }
            }
        });
    }

    /// Notes where this rank's block lies in another's stream, and returns that stream's length.
    fn read_table(&mut self, turn: Turn, rank: usize, round: u64, output: &Operand) -> Result<usize> {
        let (me, (board, at)) = (self.board.me, self.board.slot(rank, round));
        let [[start, len, fingerprint], [_, total, _]] = [me, rank].map(|index| {
            let mut entry = Entry::default();
            board.pack(at + index * ENTRY, bytemuck::bytes_of_mut(&mut entry));
            entry
        });
        let (start, len, room) = (start as usize, len as usize, output.range(rank, self.board.size).len());
        if len != room || !compatible(fingerprint, output.fingerprint(rank)) {
            let (sent, taken) =
                (Signature::describe(fingerprint, len), Signature::describe(output.fingerprint(rank), room));
            refuse!(Mismatch, "in an alltoallv, rank {rank} sent {sent} where rank {} takes {taken}", turn.group.rank);
        }
        self.ranks[rank].due = start..start + len;
        Ok(total as usize)
    }
}
