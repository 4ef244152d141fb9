//! Each member that wants a result reads every operand of it. It wins on two ranks.
//!
//! Cost: one round, and (p - 1) n.

use super::*;

#[inline]
pub fn cost(case: &Case) -> f64 {
    ((case.size() - 1) * case.len()) as f64
}

pub async fn run(board: &mut impl Shared, work: &Work<'_>) -> Result<()> {
    let (&Work { input, output, place, root, .. }, size, first) = (work, work.size(), board.first_round());
    let (posts, operands) = match work.task {
        Duty::Allreduce => (true, size),
        Duty::Reduce => (place != root, if place == root { size } else { 0 }),
        task => (place + 1 < size, place + usize::from(task == Duty::Scan)),
    };
    // In place, a lent chunk would be overwritten while others read it.
    let (chunks, may_lend) = (work.chunks(input.len), operands == 0 || input != output);
    let (count, mut was_packed) = (chunks.count(), false);
    for step in 0..=count {
        let reads_own_post = std::mem::take(&mut was_packed) && place < operands;
        board.load_input(work, chunks.get(step).end).await?;
        if posts && step < count {
            was_packed = board.offer(first + step as u64, input.slice(chunks.get(step)), may_lend).await?
                && board.is_scattered(input);
        }
        let Some(index) = step.checked_sub(1) else { continue };
        let (round, chunk) = (first + index as u64, chunks.get(index));
        for other in (place + usize::from(!reads_own_post)..operands).chain(0..place.min(operands)) {
            board.fetch(other, round).await?;
        }
        if operands > 0 {
            board.fold(
                output.slice(chunk.clone()),
                0..operands,
                (!reads_own_post).then(|| input.slice(chunk.clone())),
            )?;
            board.settle_output(work, chunk.end)?;
        }
        board.release(round + 1);
    }
    board.reclaim().await
}
