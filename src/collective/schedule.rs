//! The terms in which an algorithm is written: steps on ranges of the stream, with no I/O in them.
//!
//! An algorithm posts the steps of a round and then waits for them all. The executor runs them on
//! the transports, and the simulator runs the same code in virtual time.

use std::ops::Range;

use crate::error::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Buf {
    Input,
    Output,
    /// A packed temporary, one segment long. Algorithms use 0 and 1, and the driver 2.
    Temp(usize),
    /// The part for a rank, with its own layout. It is always taken whole.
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
    pub fn first(self, len: usize) -> Data {
        Data { buf: self, start: 0, len }
    }
}

impl Data {
    pub fn input_part(rank: usize) -> Self {
        Buf::InputPart(rank).first(0)
    }

    pub fn output_part(rank: usize) -> Self {
        Buf::OutputPart(rank).first(0)
    }

    pub fn slice(self, range: Range<usize>) -> Self {
        Self { start: self.start + range.start, len: range.len(), ..self }
    }

    /// A temporary of this length that is not this one.
    pub fn spare(self) -> Self {
        Buf::Temp(usize::from(self.buf == Buf::Temp(0))).first(self.len)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    Send {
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

/// Runs the steps of one rank of a team. Messages from one rank to another match in order.
pub(super) trait Runner {
    fn rank(&self) -> usize;
    fn size(&self) -> usize;
    /// No step of a round writes what another of that round reads or writes.
    fn post(&mut self, step: Step);
    /// Ends the round.
    async fn finish(&mut self) -> Result<()>;

    async fn round<const N: usize>(&mut self, steps: [Step; N]) -> Result<()> {
        steps.into_iter().for_each(|step| self.post(step));
        self.finish().await
    }
}

/// A stream cut into pieces of one length, but for the last. An empty stream has one empty piece.
#[derive(Clone, Copy)]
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
