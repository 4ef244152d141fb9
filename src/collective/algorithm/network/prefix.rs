//! Scan and exscan by doubling: in each round a rank takes in the prefix that ends where its own begins.
//!
//! Cost: ⌈log p⌉ (α + nβ + nγ), and for exscan one more message.

use super::*;

pub fn cost(case: &Case) -> f64 {
    case.by_segment(|len| powers_below(case.size()).map(|_| case.net.fold(len)).sum())
}

pub async fn run(runner: &mut Runner<'_, impl Network>, work: &Work<'_>) -> Result<()> {
    for range in work.segments(work.input.len).iter() {
        let (input, output) = (work.input.slice(range.clone()), work.output.slice(range));
        scan(runner, input, output, work.task == Duty::Exscan).await?;
    }
    Ok(())
}

/// The data is at most one segment. With `exclusive`, rank 0's output is not touched.
async fn scan(runner: &mut Runner<'_, impl Network>, input: Data, output: Data, exclusive: bool) -> Result<()> {
    let (rank, size, first) = (runner.rank(), runner.size(), usize::from(exclusive));
    let mut own = input;
    if exclusive {
        // An exscan is a scan of the operands moved up by one rank.
        own = input.spare();
        if rank + 1 < size {
            runner.post(Step::Send { to: rank + 1, data: input });
        }
        if rank == 0 {
            return runner.finish().await;
        }
        runner.round([Step::Receive { from: rank - 1, data: own }]).await?;
    }
    for distance in powers_below(size - first) {
        if rank + distance < size {
            runner.post(Step::Send { to: rank + distance, data: own });
        }
        if rank >= first + distance {
            runner.post(Step::Fold { from: rank - distance, own, into: own.spare(), incoming_first: true });
            own = own.spare();
        }
        runner.finish().await?;
    }
    runner.round([Step::Copy { to: output, from: own }]).await
}
