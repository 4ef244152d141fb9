//! Each member reduces a share of every chunk and posts it, and those that want the result collect the
//! shares. It wins on long messages among more than two.
//!
//! Cost: two rounds, and n (p - 1) / p, with as much again for each byte of the result that a member wants.

use super::*;
use crate::collective::work::even_block;

#[inline]
pub fn cost(case: &Case) -> f64 {
    let wanted = if case.work.task == Duty::ReduceScatter { case.work.longest_block() } else { case.len() };
    round_cost(case) + (case.len() + wanted) as f64 * (1.0 - 1.0 / case.size() as f64)
}

pub async fn run(board: &mut impl Shared, work: &Work<'_>) -> Result<()> {
    let (&Work { input, output, place, call, .. }, size, first) = (work, work.size(), board.first_round());
    let wanted = match work.task {
        Duty::ReduceScatter => work.block_at(place),
        task => (task == Duty::Allreduce || place == work.root).then_some(0..input.len),
    };
    let (terms, is_long) = (call.terms, call.input.data.len.max(input.len) >= call.terms.longest_post());
    let least = if is_long { terms.least_share() } else { 0 };
    let chunk = terms.chunk(input.len).max(size.next_power_of_two() * least).min(terms.longest_post());
    let chunks = Pieces::new(input.len, chunk, call.unit);
    let share =
        |chunk: &Range<usize>, member| within(chunk.clone(), &even_block(chunk.len(), call.unit, least, size, member));
    let round = |index: usize, nth: u64| first + 2 * index as u64 + nth;
    let mut was_packed = false;
    for step in 0..chunks.count() + 2 {
        let reads_own_post = std::mem::take(&mut was_packed) && board.is_scattered(input);
        if let Some((index, chunk)) = chunks.lagging(step, 0) {
            board.load_input(work, chunk.end).await?;
            was_packed = board.offer(round(index, 0), input.slice(chunk), true).await?;
        }
        if let Some((index, chunk)) = chunks.lagging(step, 1).filter(|(_, chunk)| !share(chunk, place).is_empty()) {
            let own = share(&chunk, place);
            for member in work.others().chain(reads_own_post.then_some(place)) {
                board.fetch(member, round(index, 0)).await?;
                board.skip(member, own.start - chunk.start);
            }
            board.room(round(index, 1), own.len()).await?;
            board.post_fold(round(index, 1), own.len(), 0..size, (!reads_own_post).then(|| input.slice(own)))?;
        }
        if let Some((index, chunk)) = chunks.lagging(step, 2) {
            for member in std::iter::once(place).chain(work.others()) {
                let Some(wanted) = &wanted else { break };
                let share = share(&chunk, member);
                let part = overlap(&share, wanted);
                if !part.is_empty() {
                    board.fetch(member, round(index, 1)).await?;
                    board.skip(member, part.start - share.start);
                    board.take(output.slice(part.start - wanted.start..part.end - wanted.start), member)?;
                }
            }
            board.release(round(index + 1, 0));
            board.settle_output(work, chunk.end)?;
        }
    }
    board.reclaim().await
}
