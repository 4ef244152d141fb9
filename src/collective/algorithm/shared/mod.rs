//! The algorithms on a board. A message goes in chunks, so that packing, reducing and unpacking overlap and
//! stay in the cache. Reductions combine in the team's order, so their bits do not depend on which is taken.
//!
//! A cost is the bytes that the busiest member reads, and a wait for one more round counts as half a slot.

pub mod collect;
pub mod deal;
pub mod fan_out;
pub mod own_block;
pub mod read_all;
pub mod relay;
pub mod shares;
pub mod single_round;
pub mod streams;

use std::ops::Range;

use crate::collective::medium::{Piece, Shared};
use crate::collective::schedule::{Data, Pieces};
use crate::collective::work::{Case, Duty, NEVER, Work};
use crate::error::Result;

/// How far a member has got with an algorithm whose first round is a plain function.
#[derive(Clone, Copy)]
pub enum Progress {
    Nothing,
    /// It waits for room.
    Claimed,
    /// It has posted, and waits for the post of this place.
    Posted(usize),
    /// The first round is over, and the longest stream has this many bytes.
    Opened(usize),
}

impl Progress {
    async fn wait(self, board: &mut impl Shared) -> Result<()> {
        match self {
            Self::Claimed => board.wait_for_room().await,
            Self::Posted(member) => board.wait_for(member, board.first_round()).await.map(drop),
            Self::Nothing | Self::Opened(_) => Ok(()),
        }
    }
}

#[inline]
fn round_cost(case: &Case) -> f64 {
    (case.work.call.terms.slot / 2) as f64
}

#[inline]
fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// The part of a block that is in a chunk, which counts from the block's start.
#[inline]
fn within(block: Range<usize>, chunk: &Range<usize>) -> Range<usize> {
    block.end.min(block.start + chunk.start)..block.end.min(block.start + chunk.end)
}
