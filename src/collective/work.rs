//! What one stage has to do on one segment.

use std::ops::Range;

use super::model::Model;
use super::outline::Outline;
use super::schedule::{Cut, Data, Pieces, share_start};
use super::topology::Team;

/// What a team can be asked to do. In the scatters and gathers, one side is the whole and the other this member's block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Duty {
    Bcast,
    Reduce,
    Allreduce,
    ReduceScatter,
    /// An allreduce after which each member has only its own block of the output.
    ReduceShares,
    Scan,
    Exscan,
    Gather,
    Scatter,
    Allgather,
    Alltoall,
    /// These move the call's own parts, whose sizes only their two ends know. Their team has every rank.
    Gatherv,
    Scatterv,
    Alltoallv,
    /// An alltoall among leaders, of all that their nodes have for each other.
    Swap,
    /// An alltoall of every rank, in which each talks to one rank of each other node.
    Relay,
}

#[derive(Clone, Copy)]
pub(super) struct Work<'a> {
    pub task: Duty,
    pub team: &'a Team,
    /// The places of this rank and of the root.
    pub place: usize,
    pub root: usize,
    /// Each has its length also on a member that does not touch it.
    pub input: Data,
    pub output: Data,
    pub cut: Cut,
    pub call: &'a Outline<'a>,
    /// Whether other teams have other slices of the segment.
    pub is_slice: bool,
    /// Whether the route has no other stage and no other segment.
    pub is_whole_call: bool,
}

/// Block `index` of `count` that are as even as whole cache lines and units allow, and no shorter than `least`.
#[inline]
pub(super) fn even_block(len: usize, unit: usize, least: usize, count: usize, index: usize) -> Range<usize> {
    let each = len.div_ceil(count).max(least).next_multiple_of(unit * (64 / unit).max(1));
    len.min(index * each)..len.min((index + 1) * each)
}

impl Work<'_> {
    #[inline]
    pub fn size(&self) -> usize {
        self.team.members.len()
    }

    /// The other members' places, starting after this one's so that not all turn to the same at once.
    #[inline]
    pub fn others(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        let size = self.size();
        (self.place + 1..self.place + size).map(move |place| if place < size { place } else { place - size })
    }

    /// The side that is cut into blocks.
    #[inline]
    pub fn whole(&self) -> Data {
        if matches!(self.task, Duty::Gather | Duty::Allgather) { self.output } else { self.input }
    }

    /// The number of blocks.
    #[inline]
    pub fn blocks(&self) -> usize {
        if let Cut::Slices(count) = self.cut { count } else { self.size() }
    }

    /// The place of the member whose block it is.
    #[inline]
    pub fn holder(&self, block: usize) -> usize {
        if let Cut::Slices(_) = self.cut { self.team.local_leaders[block].place } else { block }
    }

    /// The block of the member at a place, if it has one.
    #[inline(always)]
    pub fn block_of(&self, place: usize) -> Option<usize> {
        match self.cut {
            Cut::Slices(count) => {
                self.team.local_leaders[..count].iter().position(|local_leader| local_leader.place == place)
            }
            _ => Some(place),
        }
    }

    /// Where a block starts in the whole. After the last it is the end.
    #[inline(always)]
    pub fn start(&self, block: usize) -> usize {
        let (call, first) = (self.call, |block: usize| self.team.firsts[block] as usize);
        match self.cut {
            Cut::Each(len) => (first(block) - first(0)) * len,
            Cut::Slices(count) => even_block(self.whole().len, call.unit, call.terms.least_share(), count, block).start,
            Cut::Parts => {
                let is_scattered = matches!(self.task, Duty::ReduceScatter | Duty::ReduceShares | Duty::Scatter);
                let side = if is_scattered { call.input } else { call.output };
                side.start(first(block), call.size) - side.start(first(0), call.size)
            }
            _ => share_start(self.whole().len, call.unit, self.size(), block),
        }
    }

    #[inline]
    pub fn block(&self, block: usize) -> Range<usize> {
        self.start(block)..self.start(block + 1)
    }

    /// Where the block of the member at a place lies in the whole, if it has one.
    #[inline(always)]
    pub fn block_at(&self, place: usize) -> Option<Range<usize>> {
        Some(self.block(self.block_of(place)?))
    }

    #[inline(always)]
    pub fn longest_block(&self) -> usize {
        match self.cut {
            Cut::Each(len) if self.team.span().len() == self.size() => len,
            Cut::Parts | Cut::Each(_) => (0..self.size()).map(|block| self.block(block).len()).max().unwrap_or(0),
            _ => self.start(1),
        }
    }

    /// In a swap, the blocks lie evenly spaced.
    fn swapped(&self, side: Data, place: usize, pair: usize) -> Data {
        let ranks = |place: usize| (self.team.firsts[place + 1] - self.team.firsts[place]) as usize;
        let start = place * (side.len / self.size());
        side.slice(start..start + ranks(place) * ranks(self.place) * pair)
    }

    /// What this member has for the one at a place, in a task in which each pair has its own message.
    #[inline(always)]
    pub fn outgoing(&self, place: usize) -> Option<Data> {
        match (self.task, self.cut) {
            (Duty::Gatherv, _) => (place == self.root).then_some(self.input),
            (Duty::Scatterv, _) if self.place != self.root => None,
            (_, Cut::Pairs(pair)) => Some(self.swapped(self.input, place, pair)),
            (_, Cut::Longer(limit)) => Some(self.call.input_part(place)).filter(|part| part.len > limit),
            _ => Some(self.call.input_part(place)),
        }
    }

    /// Where it puts what that one has for it.
    #[inline(always)]
    pub fn incoming(&self, place: usize) -> Option<Data> {
        match (self.task, self.cut) {
            (Duty::Scatterv, _) => (place == self.root).then_some(self.output),
            (Duty::Gatherv, _) if self.place != self.root => None,
            (_, Cut::Pairs(pair)) => Some(self.swapped(self.output, place, pair)),
            (_, Cut::Longer(limit)) => Some(self.call.output_part(place)).filter(|part| part.len > limit),
            _ => Some(self.call.output_part(place)),
        }
    }

    /// The pieces for which an algorithm has spare temporaries.
    pub fn segments(&self, len: usize) -> Pieces {
        Pieces::new(len, self.call.terms.settings.segment, self.call.unit)
    }

    /// The pieces in which `len` bytes go through a board.
    #[inline]
    pub fn chunks(&self, len: usize) -> Pieces {
        Pieces::new(len, self.call.terms.chunk(len), self.call.unit)
    }
}

/// The cost of an algorithm that cannot do the work.
pub(super) const NEVER: f64 = f64::INFINITY;

/// A stage as the choice of its algorithm sees it. Every member has to choose alike, so a cost may go by
/// the task, the team's size, the length of the whole and the cut, and never by this rank's own place or parts.
#[derive(Clone, Copy)]
pub(super) struct Case<'a> {
    pub work: &'a Work<'a>,
    /// The network as one leader has it, when others share its rail.
    pub net: Model,
    /// The time that a message takes up a rack's uplink, over its time on a member's link.
    pub uplink: f64,
    /// Tells the algorithms' searches apart.
    pub algorithm: u8,
    /// Whether the order of combining may differ from rank order, and between elements.
    pub allows_any_order: bool,
}

impl Case<'_> {
    #[inline]
    pub fn len(&self) -> usize {
        self.work.whole().len
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.work.size()
    }
}
