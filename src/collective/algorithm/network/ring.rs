//! Allreduce and allgather round a ring. They win on long messages, for any number of ranks, and
//! talk only to neighbours. The allreduce needs a commutative op, and the order in which it
//! combines an element depends on the element's place in the message.
//!
//! Cost: (p - 1) α + nβ for the allgather, and 2 (p - 1) α + 2nβ + nγ for the allreduce.

use super::*;

/// The model has no contention. A ring uses only the links between neighbours, so it wins a near tie.
const FAVOUR: f64 = 0.95;

pub fn cost(case: &Case) -> f64 {
    let (net, share) = (case.net, case.len() / case.size());
    let step = match case.work.task {
        Duty::Allgather => net.send(share),
        _ if !case.allows_any_order => return NEVER,
        Duty::ReduceShares => net.fold(share),
        _ => net.there_and_back(share),
    };
    FAVOUR * (case.size() - 1) as f64 * step
}

pub async fn run(runner: &mut Runner<'_, impl Network>, work: &Work<'_>) -> Result<()> {
    if work.task != Duty::Allgather {
        reduce_scatter(runner, work.input, work.output, |block| work.start(block)).await?;
    }
    if work.task != Duty::ReduceShares {
        allgather(runner, work.output, |block| work.start(block)).await?;
    }
    Ok(())
}

/// Leaves rank `i` with `start(i)..start(i + 1)` of the result.
async fn reduce_scatter(
    runner: &mut Runner<'_, impl Network>,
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
async fn allgather(runner: &mut Runner<'_, impl Network>, data: Data, start: impl Fn(usize) -> usize) -> Result<()> {
    let (rank, size) = (runner.rank(), runner.size());
    let behind =
        |steps: usize| data.slice(start((rank + size - steps) % size)..start((rank + size - steps) % size + 1));
    for step in 1..size {
        let receive = Step::Receive { from: (rank + size - 1) % size, data: behind(step) };
        runner.round([receive, Step::Send { to: (rank + 1) % size, data: behind(step - 1) }]).await?;
    }
    Ok(())
}
