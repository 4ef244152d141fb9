//! Each message goes straight to its member. It wins on long ones, which may differ in size and layout and
//! need no temporary. An empty one is sent too, so that a member which expects otherwise finds out.
//!
//! Cost: α + nβ, where n is all that the busiest member sends or receives, and at least the time of p - 1 messages.

use super::*;
use crate::engine::Kind;

/// The peers of a round, of which two are under way at once.
const WINDOW: usize = 16;
/// In an exchange they are fewer once they have this much. Long flows that share a link get uneven shares of it, and the
/// last of them leave other links idle. But with racks, a turn among near peers would leave the uplinks idle.
const WINDOW_SLOTS: usize = 16;

pub fn cost(case: &Case) -> f64 {
    let (problem, size, width) = (case.problem(), case.size(), case.work.team.first_rack().len());
    let round = problem.round((size - 1) as f64, (width * (size - width)) as f64, case.len() / size);
    problem.with_peers(round.time(), size - 1)
}

pub async fn run(runner: &mut Runner<'_, impl Network>, work: &Work<'_>) -> Result<()> {
    let (place, size) = (work.place, work.size());
    if work.place != work.root && matches!(work.task, Duty::Gatherv | Duty::Scatterv) {
        let (to, from) = (work.root, work.root);
        let step = work.outgoing(to).map_or(Step::Receive { from, data: work.output }, |data| Step::Send { to, data });
        return runner.round([step]).await;
    }
    if work.team.spans_racks && work.task == Duty::Alltoallv && work.call.kind == Kind::Alltoall {
        return in_step(runner, work).await;
    }
    let is_paced = matches!(work.task, Duty::Alltoallv | Duty::Swap) && !work.team.spans_racks;
    let (mut peers, mut bytes) = (0, 0);
    let mut own = work.incoming(place).zip(work.outgoing(place));
    for distance in 1..size {
        let (to, from) = ((place + distance) % size, (place + size - distance) % size);
        let (outgoing, incoming) = (work.outgoing(to), work.incoming(from));
        outgoing.into_iter().for_each(|data| runner.post(Step::Send { to, data }));
        incoming.into_iter().for_each(|data| runner.post(Step::Receive { from, data }));
        let lens = [outgoing, incoming].map(|data| data.map_or(0, |data| data.len));
        (peers, bytes) = (peers + 1, bytes + if is_paced { lens[0].min(lens[1]) } else { 0 });
        // Members need not agree on where a window ends, since all take their peers in order of distance.
        let is_last_at_once = distance + 1 == size || bytes >= WINDOW_SLOTS * work.call.terms.slot;
        if peers == WINDOW || is_last_at_once {
            own.take().into_iter().for_each(|(to, from)| runner.post(Step::Copy { to, from }));
            runner.network.end_round(usize::from(!is_last_at_once)).await?;
            (peers, bytes) = (0, 0);
        }
    }
    own.into_iter().for_each(|(to, from)| runner.post(Step::Copy { to, from }));
    Ok(())
}

/// Equal blocks go as a stream with a piece for each peer in turn, so that no flow on an uplink falls behind the others.
async fn in_step(runner: &mut Runner<'_, impl Network>, work: &Work<'_>) -> Result<()> {
    let (call, place, size) = (work.call, work.place, work.size());
    let pieces = stream::pieces(work, call.input_part(place).len, 1);
    runner.post(Step::Copy { to: call.output_part(place), from: call.input_part(place) });
    for (range, first) in pieces.iter().flat_map(|range| (1..size).step_by(WINDOW).map(move |it| (range.clone(), it))) {
        for distance in first..size.min(first + WINDOW) {
            let (to, from) = ((place + distance) % size, (place + size - distance) % size);
            runner.post(Step::Pass { to, data: call.input_part(to).slice(range.clone()) });
            runner.post(Step::Receive { from, data: call.output_part(from).slice(range.clone()) });
        }
        runner.flow().await?;
    }
    runner.finish().await
}
