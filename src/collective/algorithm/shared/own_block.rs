//! Reduce-scatter in which each member reduces its own block, straight into place. A post has a piece of each
//! block, so all work at once. It wins unless few members have blocks.
//!
//! Cost: one round, and p - 1 times the longest block.

use super::*;

/// The bytes of each block that go in one post.
#[inline]
fn piece(work: &Work) -> usize {
    let (terms, others) = (work.call.terms, (work.blocks() - 1).max(1));
    // A member with no block posts a piece of every one.
    let pieces = if work.blocks() < work.size() { work.blocks() } else { others }.next_power_of_two();
    (terms.chunk(work.input.len) / pieces).max(terms.least_share()).min(terms.longest_post() / pieces)
}

#[inline]
pub fn cost(case: &Case) -> f64 {
    let work = case.work;
    if piece(work) < work.call.unit { NEVER } else { ((case.size() - 1) * work.longest_block()) as f64 }
}

pub async fn run(board: &mut impl Shared, work: &Work<'_>) -> Result<()> {
    let (&Work { input, output, place, .. }, first) = (work, board.first_round());
    let (own, chunks) = (work.block_of(place), Pieces::new(work.longest_block(), piece(work), work.call.unit));
    // A post leaves out the piece that is its poster's own.
    let offset = |block: usize, posters: Option<usize>, len: usize| {
        (block - usize::from(posters.is_some_and(|its| its < block))) * len
    };
    for step in 0..=chunks.count() {
        if let Some((index, chunk)) = chunks.lagging(step, 0) {
            let (round, len) = (first + index as u64, offset(work.blocks(), own, chunk.len()));
            board.room(round, len).await?;
            board.post_pieces(round, len, |put| {
                for block in (0..work.blocks()).filter(|&block| Some(block) != own) {
                    put(offset(block, own, chunk.len()), Piece::Data(input.slice(within(work.block(block), &chunk))));
                }
            });
        }
        if let Some((index, chunk)) = chunks.lagging(step, 1) {
            if let Some(own) = own {
                for member in work.others() {
                    board.fetch(member, first + index as u64).await?;
                    board.skip(member, offset(own, work.block_of(member), chunk.len()));
                }
                let to = output.slice(within(0..output.len, &chunk));
                board.fold(to, 0..work.size(), Some(input.slice(within(work.block(own), &chunk))))?;
            }
            board.release(first + index as u64 + 1);
        }
    }
    Ok(())
}
