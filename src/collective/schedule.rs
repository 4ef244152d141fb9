//! The terms in which an algorithm is written: ranges of the stream, and steps on them.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Buf {
    Input,
    Output,
    /// The route's packed temporary.
    Temp,
    /// One of an algorithm's two, each a segment long.
    Spare(usize),
    /// The part for a rank, with its own layout.
    InputPart(usize),
    OutputPart(usize),
}

/// A range of one of a call's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Data {
    pub buf: Buf,
    pub start: usize,
    pub len: usize,
}

impl Buf {
    /// The first `len` bytes.
    #[inline]
    pub fn first(self, len: usize) -> Data {
        Data { buf: self, start: 0, len }
    }
}

impl Data {
    #[inline]
    pub fn shifted(self, by: usize) -> Self {
        Self { start: self.start + by, ..self }
    }

    #[inline]
    pub fn slice(self, range: Range<usize>) -> Self {
        Self { start: self.start + range.start, len: range.len(), ..self }
    }

    /// A temporary of this length that is not this one.
    pub fn spare(self) -> Self {
        Buf::Spare(usize::from(self.buf == Buf::Spare(0))).first(self.len)
    }
}

/// How the whole is cut into blocks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Cut {
    /// It is not.
    Whole,
    /// Evenly, among so many of the team's local leaders.
    Slices(usize),
    /// So many bytes for each rank that a member stands for.
    Each(usize),
    /// By the call's parts, for each rank that a member stands for.
    Parts,
    /// In a swap, so many bytes for each pair of ranks.
    Pairs(usize),
    /// Only the parts that are longer than this.
    Longer(usize),
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    Send {
        to: usize,
        data: Data,
    },
    /// A send of one piece of a stream.
    Pass {
        to: usize,
        data: Data,
    },
    Receive {
        from: usize,
        data: Data,
    },
    /// Stores `own op incoming` in `into`, or with `incoming_first` the other way round.
    Fold {
        from: usize,
        own: Data,
        into: Data,
        incoming_first: bool,
    },
    /// Done at once. It does nothing if the two are the same.
    Copy {
        to: Data,
        from: Data,
    },
}

/// A stream cut into pieces of one length, but for the last. An empty stream has one empty piece.
#[derive(Clone, Copy, Default)]
pub(super) struct Pieces {
    pub len: usize,
    pub piece: usize,
}

impl Pieces {
    /// The pieces are as near `wanted` bytes as whole units allow.
    #[inline]
    pub fn new(len: usize, wanted: usize, unit: usize) -> Self {
        Self { len, piece: if len <= wanted { wanted } else { (wanted - wanted % unit).max(unit) } }
    }

    #[inline]
    pub fn count(self) -> usize {
        if self.len <= self.piece { 1 } else { self.len.div_ceil(self.piece) }
    }

    #[inline]
    pub fn get(self, index: usize) -> Range<usize> {
        self.len.min(index * self.piece)..self.len.min((index + 1) * self.piece)
    }

    /// The piece that a stage `lag` behind the first works on in this turn, if any.
    #[inline]
    pub fn lagging(self, turn: usize, lag: usize) -> Option<(usize, Range<usize>)> {
        turn.checked_sub(lag).filter(|&index| index < self.count()).map(|index| (index, self.get(index)))
    }

    pub fn iter(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.count()).map(move |index| self.get(index))
    }
}

/// Where share `index` starts when `len` bytes of whole units are dealt out to `count` ranks.
pub(super) fn share_start(len: usize, unit: usize, count: usize, index: usize) -> usize {
    let units = len / unit;
    (index * (units / count) + index.min(units % count)) * unit
}
