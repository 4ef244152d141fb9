//! Allreduce and allgather round a ring. They win on long messages, for any number of ranks, and
//! talk only to neighbours. The allreduce needs a commutative op, and the order in which it
//! combines an element depends on the element's place in the message.
//!
//! Cost: (p - 1) α + nβ for the allgather, and 2 (p - 1) α + 2nβ + nγ for the allreduce.

use crate::collective::schedule::{Data, Runner, Step, share_start};
use crate::error::Result;

pub async fn allreduce(runner: &mut impl Runner, input: Data, output: Data, unit: usize) -> Result<()> {
    let size = runner.size();
    let start = |index| share_start(output.len, unit, size, index);
    reduce_scatter(runner, input, output, start).await?;
    allgather(runner, output, start).await
}

/// Leaves rank `i` with `start(i)..start(i + 1)` of the result.
pub async fn reduce_scatter(
    runner: &mut impl Runner,
    input: Data,
    output: Data,
    start: impl Fn(usize) -> usize,
) -> Result<()> {
    let (rank, size) = (runner.rank(), runner.size());
    let behind = |steps: usize| start((rank + size - steps) % size)..start((rank + size - steps) % size + 1);
    // A share starts just after its owner, and arrives there with every rank's part in it.
    for step in 1..size {
        let sent = if step == 1 { input } else { output }.slice(behind(step));
        let (own, into) = (input.slice(behind(step + 1)), output.slice(behind(step + 1)));
        let fold = Step::Fold { from: (rank + size - 1) % size, own, into, incoming_first: true };
        runner.round([fold, Step::Send { to: (rank + 1) % size, data: sent }]).await?;
    }
    Ok(())
}

/// Rank `i` has `start(i)..start(i + 1)` of the data.
pub async fn allgather(runner: &mut impl Runner, data: Data, start: impl Fn(usize) -> usize) -> Result<()> {
    let (rank, size) = (runner.rank(), runner.size());
    let behind =
        |steps: usize| data.slice(start((rank + size - steps) % size)..start((rank + size - steps) % size + 1));
    for step in 1..size {
        let receive = Step::Receive { from: (rank + size - 1) % size, data: behind(step) };
        runner.round([receive, Step::Send { to: (rank + 1) % size, data: behind(step - 1) }]).await?;
    }
    Ok(())
}
