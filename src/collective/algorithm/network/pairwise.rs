//! Reduce-scatter in which each rank sends each share straight to its owner. It wins on long
//! messages. It needs a commutative op, and each rank combines in its own order.
//!
//! Cost: (p - 1) α + nβ + nγ.

use super::*;

pub fn cost(case: &Case) -> f64 {
    let (problem, share) = (case.problem(), case.len() / case.size());
    let crossing = if case.work.team.spans_racks { case.work.team.tour.widest } else { 0 };
    let time = (case.size() - 1) as f64 * problem.reducing(1.0, crossing as f64, share).time();
    if case.allows_any_order { problem.with_peers(time, case.size() - 1) } else { NEVER }
}

pub async fn run(runner: &mut Runner<'_, impl Network>, work: &Work<'_>) -> Result<()> {
    let (output, call) = (work.output, work.call);
    let (rank, size) = (runner.rank(), runner.size());
    for distance in 1..size {
        let (to, from) = ((rank + distance) % size, (rank + size - distance) % size);
        let own = if distance == 1 { call.input_part(rank) } else { output };
        runner
            .round([
                Step::Fold { from, own, into: output, incoming_first: true },
                Step::Send { to, data: call.input_part(to) },
            ])
            .await?;
    }
    Ok(())
}
