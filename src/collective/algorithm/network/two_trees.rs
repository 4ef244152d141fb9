//! Bcast down two binary trees, and reduce up them, each with half of the message as a stream. They win on long
//! messages among many members. The reduce needs a commutative op.
//!
//! The trees are of racks, and each rack is a chain. A rack that has children in one tree has none in the other, so no
//! link carries more than the message. Without racks each member is one.
//!
//! Cost, with pieces of s and r racks of k: about 6 (k + 1) log r sβ + nβ.

use super::stream::{Lane, Rooted};
use super::*;

/// The most hops from the root to any member.
fn depth(work: &Work) -> usize {
    let tour = &work.team.tour;
    (tour.groups() - 1).ilog2() as usize * (tour.widest + 1) + 2 * tour.widest - 1
}

fn pieces(work: &Work, len: usize) -> Pieces {
    Pieces::new(len, stream::pieces(work, work.whole().len, 2 * LAG * depth(work)).piece, work.call.unit)
}

pub fn cost(case: &Case) -> f64 {
    if case.work.team.tour.groups() < 4 || (case.work.task == Duty::Reduce && !case.allows_any_order) {
        return NEVER;
    }
    let (pieces, depth) = (pieces(case.work, case.len().div_ceil(2)), depth(case.work));
    let (piece, net) = (pieces.get(0).len(), case.net);
    let round = stream::pace(case, piece).max(2.0 * net.wire(piece));
    // The trees keep step, so a piece waits at each hop, once there are enough of them to keep the links busy.
    let hop = ((pieces.count() as f64 / 8.0).min(2.0) * round).max(net.fold(piece));
    depth as f64 * hop + pieces.count() as f64 * round
}

/// The racks after the root's are a heap, in their order in one tree and backwards in the other.
fn lane(work: &Work, number: usize) -> Lane {
    let racks = Rooted::new(work);
    let ((rack, nth), count) = (racks.find(work.place), racks.tour.groups());
    // A rack's index in the heap, from 1, and the inverse. The root's has 0.
    let flip = |index: usize| if number == 0 || index == 0 { index } else { count - index };
    let index = flip(rack);
    let parent =
        if nth > 0 { Some(racks.member(rack, nth - 1)) } else { (index > 0).then(|| racks.last(flip(index / 2))) };
    let below = if index == 0 { [1, count] } else { [2 * index, 2 * index + 1] };
    let children = match nth + 1 < racks.stops(rack).len() {
        true => [Some(racks.member(rack, nth + 1)), None],
        false => below.map(|index| (index < count).then(|| racks.member(flip(index), 0))),
    };
    let above = std::iter::successors(Some(index), |&index| Some(index / 2)).take_while(|&index| index > 0);
    let hops = above.map(|index| racks.stops(flip(index / 2)).len() + usize::from(index > 1 && index % 2 == 1));
    let half = even_block(work.whole().len, work.call.unit, 0, 2, number);
    Lane { start: half.start, pieces: pieces(work, half.len()), parent, children, hops: hops.sum::<usize>() + nth }
}

pub async fn run(runner: &mut Runner<'_, impl Network>, work: &Work<'_>) -> Result<()> {
    stream::run(runner, work, &[0, 1].map(|number| lane(work, number))).await
}
