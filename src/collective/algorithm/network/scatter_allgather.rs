//! Bcast as a scatter down a binomial tree and then an allgather. It wins on long messages.
//!
//! Cost: 2 ⌈log p⌉ α + 2nβ.

use super::*;

/// Shares start on cache lines of the stream, so that runs are not cut into slivers.
const GRAIN: usize = 64;

pub fn cost(case: &Case) -> f64 {
    let (net, len, allgather) = (case.net, case.len(), dissemination::cost(case));
    allgather + if len / 2 <= net.eager { net.eager_tree(case.size(), len - len / case.size()) } else { allgather }
}

pub async fn run(runner: &mut Runner<'_, impl Network>, work: &Work<'_>) -> Result<()> {
    let (data, root) = (work.output, work.root);
    let circle = Circle::new(runner, root);
    let grain = if data.len >= GRAIN * circle.size { GRAIN } else { 1 };
    let start = |place| if place >= circle.size { data.len } else { share_start(data.len, grain, circle.size, place) };
    let subtree = |place: usize, reach: usize| data.slice(start(place)..start(place + reach));
    if circle.place > 0 {
        let from = circle.rank(circle.place - circle.reach());
        runner.round([Step::Receive { from, data: subtree(circle.place, circle.reach()) }]).await?;
    }
    for distance in circle.children() {
        let child = circle.place + distance;
        runner.round([Step::Send { to: circle.rank(child), data: subtree(child, distance) }]).await?;
    }
    dissemination::spread(runner, circle, data, start, true).await
}
