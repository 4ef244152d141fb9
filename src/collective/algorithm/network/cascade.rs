//! Scan and exscan as a stream from each member to the next. They win on long messages. They keep rank order, but
//! bracket it otherwise than doubling does.
//!
//! Cost, with pieces of s: (p - 1) (α + sβ + sγ) + nβ.

use super::*;

fn pieces(work: &Work) -> Pieces {
    stream::pieces(work, work.input.len, work.size() - 2)
}

pub fn cost(case: &Case) -> f64 {
    if case.size() == 2 || case.work.call.terms.settings.reproducible {
        return NEVER;
    }
    let pieces = pieces(case.work);
    let piece = pieces.get(0).len();
    // It keeps rank order, and so may leave a rack many times.
    let uplink = case.problem().leaving(1, false) as f64 * case.uplink * case.net.wire(piece);
    let pace = stream::pace(case, piece).max(uplink);
    // A member goes on to the call's next segment at once, so the pipeline is filled once for all of them.
    let segments = case.work.call.input.data.len.div_ceil(case.len().max(1)).max(1);
    ((case.size() - 1) as f64 * case.net.fold(piece) - pace) / segments as f64 + pieces.count() as f64 * pace
}

/// In an exscan, the first member's output is not touched.
pub async fn run(runner: &mut Runner<'_, impl Network>, work: &Work<'_>) -> Result<()> {
    let (pieces, is_exclusive) = (pieces(work), work.task == Duty::Exscan);
    let (before, next) = (work.place.checked_sub(1), Some(work.place + 1).filter(|&next| next < work.size()));
    for round in 0..pieces.count() + LAG {
        if let Some((index, range)) = pieces.lagging(round, LAG) {
            let (input, output) = (work.input.slice(range.clone()), work.output.slice(range));
            let [come, total] = [0, 1].map(|spare| stream::held(spare, pieces, index));
            let data = match (before, is_exclusive) {
                (None, true) => input,
                (None, false) => {
                    runner.post(Step::Copy { to: output, from: input });
                    input
                }
                (Some(_), false) => output,
                (Some(_), true) => {
                    next.map_or(Ok(()), |_| runner.network.reduce(total, come, input))?;
                    runner.post(Step::Copy { to: output, from: come });
                    total
                }
            };
            next.into_iter().for_each(|to| runner.post(Step::Pass { to, data }));
        }
        if let Some((from, (index, range))) = before.zip(pieces.lagging(round, 0)) {
            let (own, into) = (work.input.slice(range.clone()), work.output.slice(range));
            runner.post(match is_exclusive {
                true => Step::Receive { from, data: stream::held(0, pieces, index) },
                false => Step::Fold { from, own, into, incoming_first: true },
            });
        }
        runner.flow().await?;
    }
    runner.finish().await
}
