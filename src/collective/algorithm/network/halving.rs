//! Rabenseifner's allreduce and reduce: a reduce-scatter by recursive halving, and then its
//! mirror image to gather. They win on long messages, and keep rank order.
//!
//! Cost: 2 log p α + 2nβ + nγ. If p is no power of two, some ranks also send the whole message.

use std::ops::Range;

use super::folded::Folded;
use super::*;

pub fn cost(case: &Case) -> f64 {
    let (net, size) = (case.net, case.size());
    let halves = |len: usize| (1..=size.ilog2()).map(|round| net.there_and_back(len >> round)).sum::<f64>();
    let uneven = if size.is_power_of_two() { 0.0 } else { 1.0 };
    match case.work.task {
        Duty::Reduce => case.by_segment(|len| halves(len) + uneven * net.fold(len)),
        _ => halves(case.len()) + uneven * net.there_and_back(case.len()),
    }
}

pub async fn run(runner: &mut Runner<'_, impl Network>, work: &Work<'_>) -> Result<()> {
    if work.task == Duty::Allreduce {
        return allreduce(runner, work.input, work.output, work.call.unit).await;
    }
    for range in work.segments(work.input.len).iter() {
        let (input, output) = (work.input.slice(range.clone()), work.output.slice(range));
        reduce(runner, input, output, work.call.unit, work.root).await?;
    }
    Ok(())
}

/// The bytes that `place` is left with once it has dealt with the partners nearer than `distance`.
fn kept(len: usize, unit: usize, place: usize, distance: usize) -> Range<usize> {
    powers_below(distance).fold(0..len, |range, bit| {
        let middle = range.start + share_start(range.len(), unit, 2, 1);
        if place & bit == 0 { range.start..middle } else { middle..range.end }
    })
}

/// Leaves this rank's share of the result in `work`, and returns whether it has one.
async fn reduce_scatter(
    runner: &mut Runner<'_, impl Network>,
    team: Folded,
    input: Data,
    work: Data,
    unit: usize,
) -> Result<bool> {
    let Some(mut own) = team.enter(runner, input, work).await? else { return Ok(false) };
    let place = team.place(runner.rank());
    for distance in powers_below(team.size) {
        let [ours, theirs] = [place, place ^ distance].map(|place| kept(work.len, unit, place, 2 * distance));
        let (peer, incoming_first) = (team.rank(place ^ distance), place & distance != 0);
        let fold = Step::Fold { from: peer, own: own.slice(ours.clone()), into: work.slice(ours), incoming_first };
        runner.round([fold, Step::Send { to: peer, data: own.slice(theirs) }]).await?;
        own = work;
    }
    Ok(true)
}

async fn allreduce(runner: &mut Runner<'_, impl Network>, input: Data, output: Data, unit: usize) -> Result<()> {
    let team = Folded::new(runner, 0);
    if reduce_scatter(runner, team, input, output, unit).await? {
        let place = team.place(runner.rank());
        for distance in powers_below(team.size).rev() {
            let [ours, theirs] =
                [place, place ^ distance].map(|place| output.slice(kept(output.len, unit, place, 2 * distance)));
            let peer = team.rank(place ^ distance);
            runner.round([Step::Receive { from: peer, data: theirs }, Step::Send { to: peer, data: ours }]).await?;
        }
    }
    team.leave(runner, output).await
}

/// The data is at most one segment. Only the root's `output` is touched.
async fn reduce(
    runner: &mut Runner<'_, impl Network>,
    input: Data,
    output: Data,
    unit: usize,
    root: usize,
) -> Result<()> {
    let (team, work) = (Folded::new(runner, root), if runner.rank() == root { output } else { input.spare() });
    if reduce_scatter(runner, team, input, work, unit).await? {
        let place = team.place(runner.rank());
        for distance in powers_below(team.size).rev() {
            let [ours, theirs] =
                [place, place ^ distance].map(|place| work.slice(kept(work.len, unit, place, 2 * distance)));
            let peer = team.rank(place ^ distance);
            if (place ^ team.place(root)) & distance != 0 {
                return runner.round([Step::Send { to: peer, data: ours }]).await;
            }
            runner.round([Step::Receive { from: peer, data: theirs }]).await?;
        }
    }
    Ok(())
}
