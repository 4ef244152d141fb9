//! Gather and allgather: each member posts its block chunk by chunk, and those that want the blocks unpack them.
//!
//! Cost: one round, and n.

use super::*;

#[inline]
pub fn cost(_: &Case) -> f64 {
    0.0
}

pub async fn run(board: &mut impl Shared, work: &Work<'_>) -> Result<()> {
    let (&Work { input, output, place, .. }, blocks, first) = (work, work.blocks(), board.first_round());
    let (own, chunks) = (work.block_of(place), work.chunks(work.longest_block()));
    let (reads, is_read) =
        (work.task == Duty::Allgather || place == work.root, work.task == Duty::Allgather || place != work.root);
    let count = chunks.count();
    for step in 0..=count {
        if let Some(own) = own.filter(|_| step < count) {
            let chunk = chunks.get(step);
            let (from, to) = (input.slice(within(0..input.len, &chunk)), output.slice(within(work.block(own), &chunk)));
            if is_read {
                board.offer(first + step as u64, from, true).await?;
            }
            if reads && to != from {
                board.copy(to, from);
            }
        }
        let Some(index) = step.checked_sub(1) else { continue };
        if reads {
            let chunk = chunks.get(index);
            for block in (own.map_or(0, |own| own + 1)..blocks).chain(0..own.unwrap_or(0)) {
                board.fetch(work.holder(block), first + index as u64).await?;
                board.take(output.slice(within(work.block(block), &chunk)), work.holder(block))?;
            }
        }
        board.release(first + step as u64);
    }
    board.reclaim().await
}
