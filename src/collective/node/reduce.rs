//! Allreduce and reduce. Every element is combined in rank order, whichever way is taken, so the
//! bits depend on neither the length of the message nor the rank.

use std::ops::Range;

use super::{Node, Turn};
use crate::collective::schedule::share_start;
use crate::convertor::{Place, combine, copy};
use crate::datatype::Region;
use crate::error::Result;
use crate::op::Reducer;
use crate::transport::shm::{Board, Post};

/// Up to this many bytes of other ranks' operands, it is quicker for a rank to read them all
/// than to wait for a second round.
const READ_ALL: usize = 8 << 10;

/// How far a short allreduce got without waiting.
pub enum Short {
    NotPosted,
    Posted,
    Done,
}

impl Node {
    #[inline]
    pub fn is_short(&self, len: usize) -> bool {
        len * (self.board.size - 1) <= READ_ALL
    }

    /// With a root, only its output is touched.
    #[inline]
    pub async fn reduce(
        &mut self,
        turn: Turn<'_>,
        reducer: &Reducer,
        input: &Region,
        output: &Region,
        root: Option<usize>,
    ) -> Result<()> {
        if self.board.size == 2 || self.is_short(input.len()) {
            self.reduce_whole(turn, reducer, input, output, root).await
        } else {
            self.reduce_shares(turn, reducer, input, output, root).await
        }
    }

    /// Posts a short allreduce and finishes it on the spot, if the other ranks' posts come at once.
    /// Otherwise [`finish_short`](Self::finish_short) has to be awaited.
    #[inline]
    pub fn try_short(
        &mut self,
        turn: Turn,
        reducer: &Reducer,
        input: &Region,
        output: &Region,
        root: Option<usize>,
    ) -> Result<Short> {
        let (round, len) = (self.board.first_round(1), input.len());
        if root.is_some() || !self.is_short(len) || self.board.laggard(Board::room_for(round + 1)).is_some() {
            return Ok(Short::NotPosted);
        }
        self.post(turn, round, input, 0..len, None);
        if !self.others().all(|rank| self.fetch_quickly(turn, rank, round)) {
            return Ok(Short::Posted);
        }
        self.fold_short(turn, reducer, input, output).map(|()| Short::Done)
    }

    pub async fn finish_short(
        &mut self,
        turn: Turn<'_>,
        reducer: &Reducer,
        input: &Region,
        output: &Region,
    ) -> Result<()> {
        for rank in self.others() {
            self.fetch(turn, rank, self.board.first_round(1)).await?;
        }
        self.fold_short(turn, reducer, input, output)
    }

    #[inline]
    fn fold_short(&mut self, turn: Turn, reducer: &Reducer, input: &Region, output: &Region) -> Result<()> {
        let (me, round, len) = (self.board.me, self.board.first_round(1), input.len());
        let own = input.layout().shape().is_none().then_some((input, 0));
        if let (2, Some(own)) = (self.board.size, own) {
            let other = self.board.place(1 - me, round, len);
            let (left, right) = if me == 0 { (own, other) } else { (other, own) };
            combine(reducer, (output, 0), left, right, len)?;
            self.tally.staged_bytes.add(len);
        } else {
            self.fold(turn, reducer, Some((output, 0)), own, [round; 2], len, 0..len)?;
        }
        self.board.done_until(round + 1);
        Ok(())
    }

    /// Each rank that wants the result reads every operand.
    #[inline]
    async fn reduce_whole(
        &mut self,
        turn: Turn<'_>,
        reducer: &Reducer,
        input: &Region,
        output: &Region,
        root: Option<usize>,
    ) -> Result<()> {
        let (me, chunks) = (self.board.me, self.chunks(input.len(), reducer.unit));
        let (posts, reads) = (root != Some(me), root.is_none_or(|root| root == me));
        // In place, a lent chunk would be overwritten while others read it.
        let loan = if posts && !(reads && input.is(output)) { self.loan(turn, input)? } else { None };
        let is_scattered = input.layout().shape().is_some();
        let mut was_packed = false;
        for step in 0..=chunks.pieces.count() {
            let use_post = std::mem::take(&mut was_packed) && is_scattered;
            if let Some((index, chunk)) = chunks.pieces.lagging(step, 0).filter(|_| posts) {
                self.room(turn, chunks.round(index), chunks.width).await?;
                was_packed = self.post(turn, chunks.round(index), input, chunk, loan);
            }
            if let Some((index, chunk)) = chunks.pieces.lagging(step, 1) {
                let (round, len) = (chunks.round(index), chunk.len());
                if reads {
                    for rank in self.others() {
                        self.fetch(turn, rank, round).await?;
                    }
                    let own = (!use_post).then_some((input, chunk.start));
                    self.fold(turn, reducer, Some((output, chunk.start)), own, [round; 2], len, 0..len)?;
                }
                self.board.done_until(chunks.round(index + 1));
            }
        }
        self.end(turn, chunks.round(chunks.pieces.count())).await
    }

    /// Each rank reduces its share of a chunk and posts it, and those that want the result collect the shares.
    async fn reduce_shares(
        &mut self,
        turn: Turn<'_>,
        reducer: &Reducer,
        input: &Region,
        output: &Region,
        root: Option<usize>,
    ) -> Result<()> {
        let (me, size, chunks) = (self.board.me, self.board.size, self.chunks(input.len(), reducer.unit));
        let pieces = chunks.pieces;
        let share =
            |len, rank| share_start(len, reducer.unit, size, rank)..share_start(len, reducer.unit, size, rank + 1);
        let loan = self.loan(turn, input)?;
        let mut was_packed = false;
        for step in 0..pieces.count() + 2 {
            let use_post = std::mem::take(&mut was_packed);
            if let Some((index, chunk)) = pieces.lagging(step, 0) {
                self.room(turn, chunks.round(2 * index), 2 * chunks.width).await?;
                was_packed = self.post(turn, chunks.round(2 * index), input, chunk, loan);
            }
            if let Some((index, chunk)) = pieces.lagging(step, 1) {
                let rounds = [chunks.round(2 * index), chunks.round(2 * index + 1)];
                for rank in self.others() {
                    self.fetch(turn, rank, rounds[0]).await?;
                }
                let own = (!use_post).then_some((input, chunk.start));
                self.fold(turn, reducer, None, own, rounds, chunk.len(), share(chunk.len(), me))?;
                self.board.publish(rounds[1], turn.stamp, Post::Copied);
            }
            if let Some((index, chunk)) = pieces.lagging(step, 2) {
                let round = chunks.round(2 * index + 1);
                let place =
                    |rank| chunk.start + share(chunk.len(), rank).start..chunk.start + share(chunk.len(), rank).end;
                if root.is_none_or(|root| root == me) {
                    copy((output, place(me).start), self.board.place(me, round, place(me).len()), place(me).len());
                    for rank in self.others() {
                        self.fetch(turn, rank, round).await?;
                        self.take(turn, rank, round, output, place(rank))?;
                    }
                }
                self.board.done_until(chunks.round(2 * index + 2));
            }
        }
        self.end(turn, chunks.round(2 * pieces.count())).await
    }

    /// Combines `part` of the fetched posts of `len` bytes, which are those of `rounds[0]`.
    ///
    /// This rank's operand starts at `own`, or else is its post. The result goes to `to`, or else to
    /// this rank's place for `rounds[1]`.
    #[inline]
    #[allow(clippy::too_many_arguments)]
    pub(super) fn fold(
        &mut self,
        turn: Turn,
        reducer: &Reducer,
        to: Option<Place>,
        own: Option<Place>,
        rounds: [u64; 2],
        len: usize,
        part: Range<usize>,
    ) -> Result<()> {
        let (me, size) = (self.board.me, self.board.size);
        let mut partial = std::mem::take(&mut self.partial);
        if size > 2 && partial.len() < part.len() {
            partial.resize(Self::LONGEST_POST, 0);
        }
        let operand = |rank| {
            let (region, at) = if rank == me {
                own.unwrap_or_else(|| self.board.place(me, rounds[0], len))
            } else {
                self.fetched(rank, rounds[0], len)
            };
            (region, at + part.start)
        };
        let to = to.unwrap_or_else(|| self.board.place(me, rounds[1], part.len()));
        Region::lend_mut(&mut partial, |partial| {
            (1..size).try_fold(operand(0), |left, rank| {
                let into = if rank + 1 == size { to } else { (partial, 0) };
                combine(reducer, into, left, operand(rank), part.len()).map(|()| into)
            })?;
            self.others().try_for_each(|rank| self.consumed(turn, rank, part.len()))
        })?;
        self.partial = partial;
        Ok(())
    }
}
