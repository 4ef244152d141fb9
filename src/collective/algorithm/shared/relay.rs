//! Scan and exscan along a chain: each member takes the last one's prefix, and posts its own. It wins on long
//! messages among more than two.
//!
//! Cost: p - 1 rounds and chunks to fill the chain, and n.

use super::*;

#[inline]
pub fn cost(case: &Case) -> f64 {
    let chunk = case.work.chunks(case.len()).get(0).len();
    (case.size() - 2) as f64 * (round_cost(case) + chunk as f64) + case.len() as f64
}

pub async fn run(board: &mut impl Shared, work: &Work<'_>) -> Result<()> {
    let (place, is_last) = (work.place, work.place + 1 == work.size());
    let operands = place.saturating_sub(1)..place + 1;
    for (chunk, round) in work.chunks(work.input.len).iter().zip(board.first_round()..) {
        let (input, output) = (work.input.slice(chunk.clone()), work.output.slice(chunk));
        if place > 0 {
            board.fetch(place - 1, round).await?;
        }
        if !is_last {
            board.room(round, input.len).await?;
            board.post_fold(round, input.len, operands.clone(), Some(input))?;
        }
        match work.task {
            Duty::Exscan if place == 0 => {}
            Duty::Exscan => board.take(output, place - 1)?,
            _ if is_last => board.fold(output, operands.clone(), Some(input))?,
            _ => board.fetch(place, round).await.and_then(|_| board.take(output, place))?,
        }
        board.release(round + 1);
    }
    Ok(())
}
