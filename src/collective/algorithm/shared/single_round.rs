//! Alltoall in which each member posts all its blocks at once, and unpacks its own from each post. It wins
//! while they fit one slot.
//!
//! Cost: one round, and n.

use super::*;

#[inline]
pub fn cost(case: &Case) -> f64 {
    if case.len() - case.len() / case.size() <= case.work.call.terms.slot { 0.0 } else { NEVER }
}

#[inline(always)]
pub async fn run(board: &mut impl Shared, work: &Work<'_>) -> Result<()> {
    let (&Work { input, output, place, .. }, round) = (work, board.first_round());
    let each = input.len / work.size();
    let (block, len) = (|member: usize| member * each..(member + 1) * each, input.len - each);
    board.room(round, len).await?;
    // The post leaves out the member's block to itself.
    let pieces = [(0, 0..block(place).start), (block(place).start, block(place).end..input.len)];
    board.post_pieces(round, len, pieces.into_iter().map(|(at, range)| (at, Piece::Data(input.slice(range)))));
    board.copy(output.slice(block(place)), input.slice(block(place)));
    for member in work.others() {
        board.fetch(member, round).await?;
        board.skip(member, (place - usize::from(place > member)) * each);
        board.take(output.slice(block(member)), member)?;
    }
    board.release(round + 1);
    Ok(())
}
