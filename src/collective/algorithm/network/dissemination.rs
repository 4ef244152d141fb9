//! Bruck's allgather, with every block in its final place from the start. It wins unless blocks
//! are long, and suits any number of ranks.
//!
//! Cost: ⌈log p⌉ α + nβ.

use super::*;

pub fn cost(case: &Case) -> f64 {
    let size = case.size();
    powers_below(size).map(|distance| case.net.send(case.len() / size * distance.min(size - distance))).sum()
}

pub async fn run(runner: &mut Runner<'_, impl Network>, work: &Work<'_>) -> Result<()> {
    spread(runner, Circle::new(runner, 0), work.output, |block| work.start(block), false).await
}

/// Blocks are numbered by place. With `root_has_all`, nothing is sent to place 0.
pub(super) async fn spread(
    runner: &mut Runner<'_, impl Network>,
    circle: Circle,
    data: Data,
    start: impl Fn(usize) -> usize,
    root_has_all: bool,
) -> Result<()> {
    let Circle { place, size, .. } = circle;
    // Blocks that wrap round the end are two ranges.
    let blocks = |first: usize, count: usize| {
        let wrapped = (first + count > size).then(|| data.slice(start(0)..start(first + count - size)));
        [data.slice(start(first)..start(size.min(first + count)))].into_iter().chain(wrapped)
    };
    for distance in powers_below(size) {
        let (ahead, behind, count) =
            ((place + distance) % size, (place + size - distance) % size, distance.min(size - distance));
        if !(root_has_all && place == 0) {
            blocks(ahead, count).for_each(|data| runner.post(Step::Receive { from: circle.rank(ahead), data }));
        }
        if !(root_has_all && behind == 0) {
            blocks(place, count).for_each(|data| runner.post(Step::Send { to: circle.rank(behind), data }));
        }
        runner.finish().await?;
    }
    Ok(())
}
