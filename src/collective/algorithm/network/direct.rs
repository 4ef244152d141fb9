//! Each message goes straight to its member. It wins on long ones, which may differ in size and layout and
//! need no temporary. An empty one is sent too, so that a member which expects otherwise finds out.
//!
//! Cost: ⌈p / 16⌉ α + nβ, where n is all that the busiest member sends or receives.

use super::*;

/// The peers that a member deals with at once.
const WINDOW: usize = 16;

pub fn cost(case: &Case) -> f64 {
    let sent = case.len() - case.len() / case.size();
    case.size().div_ceil(WINDOW) as f64 * case.net.latency + sent as f64 * case.net.per_byte
}

pub async fn run(runner: &mut Runner<'_, impl Network>, work: &Work<'_>) -> Result<()> {
    let (place, size) = (work.place, work.size());
    if work.place != work.root && matches!(work.task, Duty::Gatherv | Duty::Scatterv) {
        let (to, from) = (work.root, work.root);
        let step = work.outgoing(to).map_or(Step::Receive { from, data: work.output }, |data| Step::Send { to, data });
        return runner.round([step]).await;
    }
    for first in (0..size).step_by(WINDOW) {
        for distance in first.max(1)..size.min(first + WINDOW) {
            let (to, from) = ((place + distance) % size, (place + size - distance) % size);
            work.outgoing(to).into_iter().for_each(|data| runner.post(Step::Send { to, data }));
            work.incoming(from).into_iter().for_each(|data| runner.post(Step::Receive { from, data }));
        }
        if let Some((to, from)) = work.incoming(place).zip(work.outgoing(place)).filter(|_| first == 0) {
            runner.post(Step::Copy { to, from });
        }
        runner.finish().await?;
    }
    Ok(())
}
