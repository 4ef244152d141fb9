//! Allreduce by recursive doubling. It wins on short messages, and keeps rank order.
//!
//! Cost: ⌊log p⌋ (α + nβ + nγ), and two more rounds if p is no power of two.

use super::folded::Folded;
use super::*;

pub fn cost(case: &Case) -> f64 {
    let (net, size) = (case.net, case.size());
    case.by_segment(|len| f64::from(size.ilog2()) * net.fold(len) + Folded::cost(case, len, net.there_and_back(len)))
}

pub async fn run(runner: &mut Runner<'_, impl Network>, work: &Work<'_>) -> Result<()> {
    for range in work.segments(work.input.len).iter() {
        let (input, output) = (work.input.slice(range.clone()), work.output.slice(range));
        allreduce(runner, input, output).await?;
    }
    Ok(())
}

/// The data is at most one segment.
async fn allreduce(runner: &mut Runner<'_, impl Network>, input: Data, output: Data) -> Result<()> {
    let team = Folded::new(runner, 0);
    if let Some(mut own) = team.enter(runner, input, input.spare()).await? {
        let place = team.place(runner.rank());
        for distance in powers_below(team.size) {
            // What is being sent cannot be reduced into, so the result moves between two temporaries.
            let into = if 2 * distance == team.size && own != output { output } else { own.spare() };
            let peer = team.rank(place ^ distance);
            let fold = Step::Fold { from: peer, own, into, incoming_first: place & distance != 0 };
            runner.round([Step::Send { to: peer, data: own }, fold]).await?;
            own = into;
        }
        if own != output {
            runner.round([Step::Copy { to: output, from: own }]).await?;
        }
    }
    team.leave(runner, output).await
}
