//! Gather, scatter and alltoall, with each part going straight to its rank. Parts may differ in
//! size and layout, and none needs a temporary. An empty part is sent too, so that a rank which
//! expects otherwise finds out.
//!
//! Cost: ⌈p / 16⌉ α + nβ, where n is all that the busiest rank sends or receives.

use crate::collective::schedule::{Data, Runner, Step};
use crate::error::Result;

/// The peers that a rank deals with at once.
const WINDOW: usize = 16;

/// Posts `steps(distance)` for each other rank, and `own` while the first are under way.
async fn with_each<const N: usize>(
    runner: &mut impl Runner,
    own: Step,
    steps: impl Fn(usize) -> [Step; N],
) -> Result<()> {
    let size = runner.size();
    for first in (0..size).step_by(WINDOW) {
        (first.max(1)..size.min(first + WINDOW)).flat_map(&steps).for_each(|step| runner.post(step));
        if first == 0 {
            runner.post(own);
        }
        runner.finish().await?;
    }
    Ok(())
}

pub async fn gather(runner: &mut impl Runner, input: Data, root: usize) -> Result<()> {
    let size = runner.size();
    if runner.rank() != root {
        return runner.round([Step::Send { to: root, data: input }]).await;
    }
    let receive = |from| [Step::Receive { from, data: Data::output_part(from) }];
    with_each(runner, Step::Copy { to: Data::output_part(root), from: input }, |distance| {
        receive((root + distance) % size)
    })
    .await
}

pub async fn scatter(runner: &mut impl Runner, output: Data, root: usize) -> Result<()> {
    let size = runner.size();
    if runner.rank() != root {
        return runner.round([Step::Receive { from: root, data: output }]).await;
    }
    let send = |to| [Step::Send { to, data: Data::input_part(to) }];
    with_each(runner, Step::Copy { to: output, from: Data::input_part(root) }, |distance| {
        send((root + distance) % size)
    })
    .await
}

pub async fn alltoall(runner: &mut impl Runner) -> Result<()> {
    let (rank, size) = (runner.rank(), runner.size());
    let swap = |distance| {
        let (to, from) = ((rank + distance) % size, (rank + size - distance) % size);
        [Step::Send { to, data: Data::input_part(to) }, Step::Receive { from, data: Data::output_part(from) }]
    };
    with_each(runner, Step::Copy { to: Data::output_part(rank), from: Data::input_part(rank) }, swap).await
}
