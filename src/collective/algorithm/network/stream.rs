//! What the streamed algorithms share: how long a piece is, and passing pieces down or up some trees at once.
//!
//! A piece has the same round at both ends, and is passed on [`LAG`] rounds after it has come. A member waits only for
//! its own messages, so rounds in which it has none take no time.

use std::ops::Range;

use super::*;
use crate::collective::topology::Tour;

/// The shortest and the longest piece that goes unasked, and the same for one that is announced, in slots.
const COPIED: [usize; 2] = [1, 4];
const ANNOUNCED: [usize; 2] = [8, 64];
/// The share of a call's time that may go to filling a pipeline is one in so many. It is more where longer pieces
/// need not be copied.
const FILLING: [usize; 2] = [32, 16];
/// The pieces of a lane that a member holds at once: from two children, and on their way to its parent.
const HELD: usize = 3 * LAG;

/// The allowed piece that is nearest to `wanted`.
pub(super) fn piece_near(work: &Work, wanted: usize) -> usize {
    let (model, slot) = (work.call.terms.model, work.call.terms.slot);
    // An operand is copied anyway, and a temporary holds it.
    let longest = if matches!(work.task, Duty::Reduce | Duty::Exscan) { ANNOUNCED[0] } else { ANNOUNCED[1] };
    if model.is_striped || (model.moves_memory && wanted >= ANNOUNCED[0] * slot) {
        (1 << wanted.max(1).ilog2()).clamp(ANNOUNCED[0] * slot, longest * slot)
    } else {
        // The slices of a message share a link.
        (1 << wanted.max(1).ilog2()).clamp((COPIED[0] * slot) >> usize::from(work.is_slice), COPIED[1] * slot)
    }
}

/// The pieces of `len` bytes, for a pipeline that takes as long to fill as so many `hops` of one piece.
pub(super) fn pieces(work: &Work, len: usize, hops: usize) -> Pieces {
    let filling = FILLING[usize::from(work.call.terms.model.moves_memory)];
    Pieces::new(len, piece_near(work, len / (filling * hops.max(1))), work.call.unit)
}

/// The time between two pieces on one link.
pub(super) fn pace(case: &Case, piece: usize) -> f64 {
    case.net.wire(piece).max(case.net.send(piece) / LAG as f64)
}

/// The most that a stream needs of each spare.
pub fn spare(work: &Work) -> usize {
    HELD * (ANNOUNCED[0] * work.call.terms.slot).max(work.call.unit)
}

/// Where a piece lies in a spare.
pub(super) fn held(spare: usize, pieces: Pieces, index: usize) -> Data {
    Data { buf: Buf::Spare(spare), start: index % HELD * pieces.piece, len: pieces.get(index).len() }
}

/// A team's tour as it runs from a root: its rack first, and in that the root.
#[derive(Clone, Copy)]
pub(super) struct Rooted<'a> {
    pub tour: &'a Tour,
    root: usize,
    first: usize,
}

impl<'a> Rooted<'a> {
    pub fn new(work: &Work<'a>) -> Self {
        let (tour, root) = (&work.team.tour, work.team.tour.stop(work.root));
        Self { tour, root, first: tour.group_at(root) }
    }

    pub fn stops(self, rack: usize) -> Range<usize> {
        self.tour.group(self.first + rack)
    }

    /// The place of a rack's `nth` member.
    pub fn member(self, rack: usize, nth: usize) -> usize {
        let stops = self.stops(rack);
        self.tour.place(stops.start + (nth + if rack == 0 { self.root - stops.start } else { 0 }) % stops.len())
    }

    pub fn last(self, rack: usize) -> usize {
        self.member(rack, self.stops(rack).len() - 1)
    }

    /// The inverse of [`member`](Self::member).
    pub fn find(self, place: usize) -> (usize, usize) {
        let (stop, groups) = (self.tour.stop(place), self.tour.groups());
        let rack = (self.tour.group_at(stop) + groups - self.first) % groups;
        let stops = self.stops(rack);
        (rack, (stop + stops.len() - if rack == 0 { self.root } else { stops.start }) % stops.len())
    }
}

/// A member's place in the tree that carries one part of the message.
pub(super) struct Lane {
    /// Where that part starts.
    pub start: usize,
    pub pieces: Pieces,
    pub parent: Option<usize>,
    /// The first is one hop further from the root than this member, and the second two, so that their operands do not
    /// come at once. There is no second without a first.
    pub children: [Option<usize>; 2],
    pub hops: usize,
}

impl Lane {
    fn piece(&self, whole: Data, index: usize) -> Data {
        whole.shifted(self.start).slice(self.pieces.get(index))
    }
}

/// A bcast down the lanes, or a reduce up them.
pub(super) async fn run(runner: &mut Runner<'_, impl Network>, work: &Work<'_>, lanes: &[Lane]) -> Result<()> {
    // The round in which the first piece passes between a member so many hops from the root and its parent.
    let start = |hops: usize| LAG * if work.task == Duty::Bcast { hops } else { 2 * work.size() + 2 - hops };
    let ends = lanes.iter().flat_map(|lane| [0, 2].map(|hops| (start(lane.hops + hops), lane.pieces.count())));
    let (first, end) = ends.fold((usize::MAX, 0), |(first, end), (at, count)| (first.min(at), end.max(at + count)));
    for round in first..end {
        for (number, lane) in lanes.iter().enumerate() {
            let due = |hops| Some(lane.pieces.lagging(round, start(lane.hops + hops))?.0);
            let (input, output) = (|index| lane.piece(work.input, index), |index| lane.piece(work.output, index));
            let sum = |index| if lane.parent.is_none() { output(index) } else { held(number, lane.pieces, index) };
            if let Some((parent, index)) = lane.parent.zip(due(0)) {
                runner.post(match work.task {
                    Duty::Bcast => Step::Receive { from: parent, data: output(index) },
                    _ => Step::Pass {
                        to: parent,
                        data: if lane.children[0].is_some() { sum(index) } else { input(index) },
                    },
                });
            }
            for (nth, child) in lane.children.into_iter().enumerate() {
                let Some((child, index)) = child.zip(due(1 + nth)) else { continue };
                let own = if nth == 0 && lane.children[1].is_some() { sum(index) } else { input(index) };
                runner.post(match work.task {
                    Duty::Bcast => Step::Pass { to: child, data: output(index) },
                    _ => Step::Fold { from: child, own, into: sum(index), incoming_first: true },
                });
            }
        }
        runner.flow().await?;
    }
    runner.finish().await
}
