//! Bcast down a chain, and reduce up it, as a stream. They win on long messages among up to a few dozen members, and
//! cross each rack's uplink once. The reduce needs a commutative op.
//!
//! Cost, with pieces of s: (p - 1) (α + sβ) + nβ.

use super::stream::{Lane, Rooted};
use super::*;

fn pieces(work: &Work) -> Pieces {
    stream::pieces(work, work.whole().len, work.size() - 2)
}

pub fn cost(case: &Case) -> f64 {
    if case.size() == 2 || (case.work.task == Duty::Reduce && !case.allows_any_order) {
        return NEVER;
    }
    let (pieces, net) = (pieces(case.work), case.net);
    let piece = pieces.get(0).len();
    let hop = if case.work.task == Duty::Reduce { net.fold(piece) } else { net.send(piece) };
    (case.size() - 1) as f64 * hop + (pieces.count() - 1) as f64 * stream::pace(case, piece)
}

pub async fn run(runner: &mut Runner<'_, impl Network>, work: &Work<'_>) -> Result<()> {
    let racks = Rooted::new(work);
    let (rack, nth) = racks.find(work.place);
    let parent = if nth > 0 { Some(racks.member(rack, nth - 1)) } else { rack.checked_sub(1).map(|it| racks.last(it)) };
    let child = match nth + 1 < racks.stops(rack).len() {
        true => Some(racks.member(rack, nth + 1)),
        false => (rack + 1 < racks.tour.groups()).then(|| racks.member(rack + 1, 0)),
    };
    let hops = (racks.stops(rack).start + work.size() - racks.stops(0).start) % work.size() + nth;
    stream::run(runner, work, &[Lane { start: 0, pieces: pieces(work), parent, children: [child, None], hops }]).await
}
