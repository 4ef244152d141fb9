//! Collectives among the ranks of one node, straight on their board.
//!
//! A message goes in chunks, so that packing, reducing and unpacking overlap and stay in cache.
//! A rank whose chunk is one run in a `Buffer` lends it where it lies, and others read it there.

mod allgather;
mod alltoall;
mod alltoallv;
mod bcast;
mod brief;
mod reduce;

use std::ops::Range;
use std::sync::Arc;

pub(super) use self::reduce::Short;
use super::schedule::Pieces;
use crate::convertor::{Place, copy};
use crate::counters::Tally;
use crate::datatype::Region;
use crate::datatype::signature::compatible;
use crate::engine::{Group, Wait, Waiting};
use crate::error::{Error, Result};
use crate::memory::{Segment, heap};
use crate::transport::shm::{Board, Post, Stamp};

/// Looks at a cell before the wait loop takes over. A post that is on its way arrives within them.
const QUICK_LOOKS: u32 = 64;

/// The call that the node is working for.
#[derive(Clone, Copy)]
pub(super) struct Turn<'a> {
    pub group: &'a Group,
    pub stamp: Stamp,
}

impl Turn<'_> {
    #[inline]
    fn admits(&self, stamp: Stamp) -> bool {
        stamp.digest == self.stamp.digest && compatible(stamp.signature, self.stamp.signature)
    }
}

pub(super) struct Node {
    board: Board,
    ranks: Vec<Neighbour>,
    /// Where a reduction of more than two operands keeps its running result.
    partial: Vec<u8>,
    has_lent: bool,
    quick_looks: u32,
    /// The chunk of a long message, which is 1, 2 or 4 slots.
    segment: usize,
    tally: Arc<Tally>,
}

struct Neighbour {
    job_rank: usize,
    /// Its latest post that this rank has fetched.
    post: Post,
    /// Its heap, once it has lent from it.
    heap: Option<(Region, Segment)>,
    /// In an alltoallv, where its block lies in this rank's stream, and this rank's in its.
    sent: Range<usize>,
    due: Range<usize>,
}

/// How a call's stream is cut, and which rounds the pieces take.
#[derive(Clone, Copy)]
struct Chunks {
    pieces: Pieces,
    first: u64,
    /// The rounds of one post.
    width: u64,
}

impl Chunks {
    /// The round of the call's `nth` post.
    #[inline]
    fn round(&self, nth: usize) -> u64 {
        self.first + nth as u64 * self.width
    }
}

/// A region in the heap: the address of its span, and where that lies in the heap's file.
#[derive(Clone, Copy)]
struct Loan {
    address: usize,
    offset: usize,
}

impl Loan {
    fn post(self, address: *mut u8, len: usize) -> Post {
        Post::Lent { offset: self.offset + (address.addr() - self.address), len }
    }
}

impl Node {
    pub const LONGEST_POST: usize = 4 * Board::SLOT;
    /// A lender has to wait for its readers, which a shorter message does not repay.
    pub const SHORTEST_LOAN: usize = Board::SLOT;

    /// The first of `neighbours` makes the board, and the others wait for it.
    pub async fn open(group: &Group, neighbours: &[usize]) -> Result<Self> {
        let segment = group.share(neighbours, Board::bytes_for(neighbours.len(), group.engine.node_slots)).await?;
        let me = neighbours.partition_point(|&rank| rank < group.rank);
        let board = Board::new(segment, me, neighbours.len(), group.engine.waker.clone());
        let ranks = neighbours.iter().map(|&rank| Neighbour {
            job_rank: group.job_rank(rank),
            post: Post::Copied,
            heap: None,
            sent: 0..0,
            due: 0..0,
        });
        let quick_looks = if group.engine.crowded { 0 } else { QUICK_LOOKS };
        Ok(Self {
            board,
            ranks: ranks.collect(),
            partial: Vec::new(),
            has_lent: false,
            quick_looks,
            segment: 1 << group.engine.node_segment.clamp(Board::SLOT, Self::LONGEST_POST).ilog2(),
            tally: group.engine.ledger.open(),
        })
    }

    /// The other ranks' places, starting after this one's so that not all read the same line at once.
    #[inline]
    fn others(&self) -> impl Iterator<Item = usize> + use<> {
        (self.board.me + 1..self.board.size).chain(0..self.board.me)
    }

    /// A long message is cut coarser, so that a chunk holds whole tiles of a transpose.
    #[inline]
    fn chunks(&self, len: usize, unit: usize) -> Chunks {
        let width = if len < 8 * self.segment { 1 } else { self.segment / Board::SLOT };
        let (chunk, width) = (width * Board::SLOT, width as u64);
        Chunks { pieces: Pieces::new(len, chunk, unit), first: self.board.first_round(width), width }
    }

    /// Whether a region's runs can be lent. If so, the other ranks have been sent the heap.
    #[inline]
    fn loan(&mut self, turn: Turn, region: &Region) -> Result<Option<Loan>> {
        if region.len() < Self::SHORTEST_LOAN || region.mean_run() < Self::SHORTEST_LOAN {
            return Ok(None);
        }
        let span = region.span();
        let Some(offset) = heap::offset_of(&span) else { return Ok(None) };
        if !std::mem::replace(&mut self.has_lent, true) {
            self.others().try_for_each(|rank| turn.group.engine.health.lend_heap(self.ranks[rank].job_rank))?;
        }
        Ok(Some(Loan { address: span.start, offset }))
    }

    /// Waits until every other rank is done with the rounds before `round`.
    #[inline]
    async fn all_done(&mut self, turn: Turn<'_>, round: u64) -> Result<()> {
        if self.board.laggard(round).is_none() {
            return Ok(());
        }
        turn.group
            .until(Waiting::Collective, || {
                self.board.laggard(round).map_or(Wait::Ready(()), |rank| Wait::For(self.ranks[rank].job_rank))
            })
            .await
    }

    /// Waits until this rank's place for a post is free.
    #[inline]
    async fn room(&mut self, turn: Turn<'_>, round: u64, width: u64) -> Result<()> {
        self.all_done(turn, Board::room_for(round + width)).await
    }

    /// Posts part of a region into a place that is free, and returns whether it was copied there.
    #[inline]
    fn post(&mut self, turn: Turn, round: u64, region: &Region, range: Range<usize>, loan: Option<Loan>) -> bool {
        let len = range.len();
        let lent = loan.and_then(|loan| Some(loan.post(region.as_run(range.clone())?, len)));
        match lent {
            Some(lent) => self.board.publish(round, turn.stamp, lent),
            None => self.board.post(round, turn.stamp, region, range),
        }
        if lent.is_some() { &self.tally.zero_copy_bytes } else { &self.tally.staged_bytes }.add(len);
        lent.is_none()
    }

    /// Fetches a rank's post if it comes at once, is of this call, and is not lent.
    #[inline]
    fn fetch_quickly(&mut self, turn: Turn, rank: usize, round: u64) -> bool {
        self.ranks[rank].post = Post::Copied;
        let look = |_| self.board.peek(rank, round).ok_or_else(std::hint::spin_loop).ok();
        matches!((0..self.quick_looks + 1).find_map(look), Some((stamp, Post::Copied)) if turn.admits(stamp))
    }

    /// Waits for a rank's post, and checks that it is of this call.
    #[inline]
    async fn fetch(&mut self, turn: Turn<'_>, rank: usize, round: u64) -> Result<()> {
        if self.fetch_quickly(turn, rank, round) {
            return Ok(());
        }
        let (board, job_rank) = (&self.board, self.ranks[rank].job_rank);
        let (stamp, post) = turn
            .group
            .until(Waiting::Collective, || board.peek(rank, round).map_or(Wait::For(job_rank), Wait::Ready))
            .await?;
        if !turn.admits(stamp) {
            let plain = Error::Mismatch(format!("rank {job_rank} of the job is in another call"));
            return Err(Box::pin(turn.group.disagree(job_rank, Some(stamp), plain)).await);
        }
        let neighbour = &mut self.ranks[rank];
        neighbour.post = post;
        if let Post::Lent { offset, len } = post
            && neighbour.heap.as_ref().is_none_or(|heap| heap.0.len() < offset + len)
        {
            let segment = Segment::open(&*turn.group.heap_of(job_rank).await?)?;
            // SAFETY: the two are kept together, and only what is on loan is read.
            neighbour.heap = Some((unsafe { segment.region() }, segment));
        }
        Ok(())
    }

    /// The place of the post of `len` bytes that was last fetched from a rank.
    #[inline]
    fn fetched(&self, rank: usize, round: u64, len: usize) -> Place<'_> {
        match &self.ranks[rank] {
            Neighbour { post: Post::Lent { offset, .. }, heap: Some((heap, _)), .. } => (heap, *offset),
            _ => self.board.place(rank, round, len),
        }
    }

    /// Accounts for `len` bytes that have been read from a rank's post. If they were lent, the
    /// lender must not have left its call meanwhile.
    #[inline]
    fn consumed(&self, turn: Turn, rank: usize, len: usize) -> Result<()> {
        match self.ranks[rank].post {
            Post::Copied => self.tally.staged_bytes.add(len),
            Post::Lent { .. } if self.board.loan_held(rank) => {}
            Post::Lent { .. } => return Err(turn.group.why_left(self.ranks[rank].job_rank)),
        }
        Ok(())
    }

    /// Copies the post that was last fetched from a rank to `range` of a region.
    #[inline]
    fn take(&self, turn: Turn, rank: usize, round: u64, to: &Region, range: Range<usize>) -> Result<()> {
        copy((to, range.start), self.fetched(rank, round, range.len()), range.len());
        self.consumed(turn, rank, range.len())
    }

    /// Ends a call whose rounds stop before `round`, once what this rank lent has been read.
    #[inline]
    async fn end(&mut self, turn: Turn<'_>, round: u64) -> Result<()> {
        self.board.done_until(round);
        self.all_done(turn, self.board.lent_until()).await
    }
}
