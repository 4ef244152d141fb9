//! Bcast: the root posts each chunk, and every other member unpacks it.
//!
//! Cost: one round, and n.

use super::*;

#[inline]
pub fn cost(case: &Case) -> f64 {
    case.len() as f64
}

pub async fn run(board: &mut impl Shared, work: &Work<'_>) -> Result<()> {
    let (data, terms, mut round) = (work.output, work.call.terms, board.first_round());
    // The others idle until the first chunk is there, so a short message is cut finer.
    let chunk = (data.len / 4).next_power_of_two().max(terms.least_share()).min(terms.chunk(data.len));
    let mut at = 0;
    loop {
        let mut len = chunk.min(data.len - at);
        let loaded = if work.place == work.root { board.load_input(work, at + len).await? } else { data.len };
        let rest = data.slice(at..loaded.min(data.len));
        if work.place != work.root {
            len = board.fetch(work.root, round).await?.unwrap_or(len);
            board.take(rest.slice(0..len), work.root)?;
        } else if let Some(loan) = board.loan(rest)? {
            // What is lent need not fit a slot, so a whole run goes in one post.
            len = loan.len;
            board.room(round, 0).await?;
            board.lend(round, rest, loan);
        } else {
            board.room(round, len).await?;
            board.post(round, rest.slice(0..len));
        }
        (at, round) = (at + len, round + 1);
        board.release(round);
        board.settle_output(work, at)?;
        if at == data.len {
            return board.reclaim().await;
        }
    }
}
