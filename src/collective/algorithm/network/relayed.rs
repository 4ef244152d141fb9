//! Alltoall in two steps, for nodes of many ranks. A block first goes to the rank of its own node that has its
//! receiver's place there. That rank sends its whole node's blocks across in one message. So a rank needs one connection
//! for each other node, and not one for each other rank.
//!
//! Cost, with k ranks a node: (p / k) (α + 2k local messages) + nβ, where n is all that a rank sends.

use std::ops::Range;

use super::*;

pub fn cost(case: &Case) -> f64 {
    case.work.team.tour.groups() as f64 * case.net.latency + case.net.wire(case.len())
}

/// The pieces of a block. A rank relays fewer than two of the widest node's worth at a time.
fn pieces(work: &Work) -> Pieces {
    let (segment, widest) = (work.call.terms.settings.segment, work.team.tour.widest);
    Pieces::new(work.input.len / work.size(), (segment / (2 * widest)).max(1), 1)
}

/// The first spare has what is being collected and what is being sent, and the second what comes.
pub fn spare(work: &Work) -> usize {
    4 * work.team.tour.widest * pieces(work).get(0).len()
}

/// In each turn the ranks of a node collect a piece of their blocks for one other node, and send those of the last turn.
pub async fn run(runner: &mut Runner<'_, impl Network>, work: &Work<'_>) -> Result<()> {
    let (call, tour, pieces) = (work.call, &work.team.tour, pieces(work));
    let (node, nodes) = (tour.group_at(tour.stop(work.place)), tour.groups());
    let (own, turns) = (tour.group(node), (nodes - 1) * pieces.count());
    let nth = tour.stop(work.place) - own.start;
    let places = |stops: Range<usize>| stops.map(|stop| tour.place(stop)).enumerate();
    let work_of = |turn: usize| (1 + turn / pieces.count(), pieces.get(turn % pieces.count()));
    // The message for the `served`th of the ranks that this one relays to, and in that one rank's piece.
    let message = |turn: usize, served: usize, len: usize| {
        Buf::Spare(0).first(own.len() * len).shifted(turn % 2 * spare(work) / 2 + served * own.len() * len)
    };
    let part = |message: Data, of: usize, len: usize| message.slice(of * len..(of + 1) * len);
    let served =
        |distance: usize| places(tour.group(node + distance)).skip(nth).step_by(own.len()).map(|it| it.1).enumerate();

    for (_, rank) in places(own.clone()).filter(|&(_, rank)| rank != work.place) {
        runner.post(Step::Send { to: rank, data: call.input_part(rank) });
        runner.post(Step::Receive { from: rank, data: call.output_part(rank) });
    }
    runner.post(Step::Copy { to: call.output_part(work.place), from: call.input_part(work.place) });
    for turn in 0..=turns {
        let last = turn.checked_sub(1).map(|last| (last, work_of(last)));
        let incoming = last.map(|(last, (distance, range))| {
            served(distance).for_each(|(at, to)| runner.post(Step::Send { to, data: message(last, at, range.len()) }));
            let far = tour.group(node + nodes - distance);
            let data = Buf::Spare(1).first(far.len() * range.len());
            runner.post(Step::Receive { from: tour.place(far.start + nth % far.len()), data });
            (far, data, range)
        });
        if turn < turns {
            let (distance, range) = work_of(turn);
            for (at, _) in served(distance) {
                for (of, from) in places(own.clone()).filter(|&(of, _)| of != nth) {
                    runner.post(Step::Receive { from, data: part(message(turn, at, range.len()), of, range.len()) });
                }
            }
            for (place, rank) in places(tour.group(node + distance)) {
                let (data, len) = (call.input_part(rank).slice(range.clone()), range.len());
                runner.post(match place % own.len() {
                    relay if relay == nth => {
                        Step::Copy { to: part(message(turn, place / own.len(), len), nth, len), from: data }
                    }
                    relay => Step::Send { to: tour.place(own.start + relay), data },
                });
            }
        }
        runner.finish().await?;
        if let Some((far, data, range)) = incoming {
            for (of, rank) in places(far) {
                runner.post(Step::Copy {
                    to: call.output_part(rank).slice(range.clone()),
                    from: part(data, of, range.len()),
                });
            }
        }
    }
    Ok(())
}
