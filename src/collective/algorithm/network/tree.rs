//! Reduce up a binomial tree. It wins on short messages, and keeps rank order for any root.
//!
//! Cost: ⌈log p⌉ (α + nβ + nγ).

use super::folded::Folded;
use super::*;

pub fn cost(case: &Case) -> f64 {
    let (net, size) = (case.net, case.size());
    let into_root = |len| f64::from(size.next_power_of_two().ilog2()) * net.wire(len);
    let longest_way = |len| f64::from(size.ilog2()) * net.fold(len) + Folded::cost(case, len, net.fold(len));
    case.by_segment(|len| longest_way(len).max(into_root(len)))
}

pub async fn run(runner: &mut Runner<'_, impl Network>, work: &Work<'_>) -> Result<()> {
    for range in work.segments(work.input.len).iter() {
        let (input, output) = (work.input.slice(range.clone()), work.output.slice(range));
        reduce(runner, input, output, work.root).await?;
    }
    Ok(())
}

/// The data is at most one segment. Only the root's `output` is touched.
async fn reduce(runner: &mut Runner<'_, impl Network>, input: Data, output: Data, root: usize) -> Result<()> {
    let (team, into) = (Folded::new(runner, root), if runner.rank() == root { output } else { input.spare() });
    let Some(mut own) = team.enter(runner, input, into).await? else { return Ok(()) };
    let place = team.place(runner.rank());
    for distance in powers_below(team.size) {
        let peer = team.rank(place ^ distance);
        if (place ^ team.place(root)) & distance != 0 {
            return runner.round([Step::Send { to: peer, data: own }]).await;
        }
        runner.round([Step::Fold { from: peer, own, into, incoming_first: place & distance != 0 }]).await?;
        own = into;
    }
    Ok(())
}
