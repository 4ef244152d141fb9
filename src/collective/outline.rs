//! A call as routes and algorithms see it: sizes, and no memory.

use std::ops::Range;

use super::model::Terms;
use super::schedule::{Buf, Cut, Data};
use crate::datatype::Parts;
use crate::engine::Kind;

/// The input or the output.
#[derive(Clone, Copy)]
pub(super) struct OperandOutline<'a> {
    pub data: Data,
    /// Without these, the parts are equal stretches of the stream.
    pub parts: Option<&'a Parts>,
}

#[derive(Clone, Copy)]
pub(super) struct Outline<'a> {
    pub kind: Kind,
    pub rank: usize,
    pub size: usize,
    pub root: usize,
    /// In a call in place it is the output.
    pub input: OperandOutline<'a>,
    pub output: OperandOutline<'a>,
    /// Streams are cut at multiples of it.
    pub unit: usize,
    pub is_commutative: bool,
    /// The fingerprint of whatever is not a part with its own.
    pub signature: u64,
    pub terms: Terms<'a>,
}

impl OperandOutline<'_> {
    /// How it is cut among the ranks, if this rank's block of it is `own` bytes long.
    #[inline]
    pub fn cut(&self, own: usize) -> Cut {
        if self.parts.is_some() { Cut::Parts } else { Cut::Each(own) }
    }

    /// Where the parts from `index` on start in the stream, of `count` in all.
    #[inline]
    pub fn start(&self, index: usize, count: usize) -> usize {
        match self.parts {
            _ if index == count => self.data.len,
            Some(parts) => parts.range(index).start,
            None => index * (self.data.len / count),
        }
    }

    #[inline(always)]
    pub fn range(&self, index: usize, count: usize) -> Range<usize> {
        match self.parts {
            Some(parts) => parts.range(index),
            None => self.start(index, count)..self.start(index + 1, count),
        }
    }
}

impl Outline<'_> {
    /// The same call, in a pass that works on one word.
    pub fn of_word(&self) -> Self {
        let word = OperandOutline { data: Buf::Temp.first(8), parts: None };
        Self { input: word, output: word, unit: 8, ..*self }
    }

    /// This rank's block of an allgather.
    #[inline(always)]
    pub fn own_block(&self) -> Data {
        let Self { input, output, rank, size, .. } = self;
        if input.data.buf == Buf::Output { output.data.slice(output.range(*rank, *size)) } else { input.data }
    }

    #[inline(always)]
    pub fn input_part(&self, rank: usize) -> Data {
        Buf::InputPart(rank).first(self.input.range(rank, self.size).len())
    }

    #[inline(always)]
    pub fn output_part(&self, rank: usize) -> Data {
        Buf::OutputPart(rank).first(self.output.range(rank, self.size).len())
    }

    /// The fingerprint that all ranks share. Those of a `v` form that only two ranks know are checked apart.
    #[inline]
    pub fn shared_signature(&self) -> u64 {
        let is_private = matches!(self.kind, Kind::Gatherv | Kind::Scatterv | Kind::Alltoallv);
        if is_private { crate::datatype::signature::ANY } else { self.signature }
    }

    /// The fingerprint that goes with some data.
    #[inline(always)]
    pub fn fingerprint(&self, data: Data) -> u64 {
        let own = |side: OperandOutline, rank| side.parts.map_or(self.signature, |parts| parts.fingerprint(rank));
        match data.buf {
            // The shares of a reduction are checked as a whole.
            Buf::InputPart(rank) if self.kind != Kind::ReduceScatterv => own(self.input, rank),
            Buf::OutputPart(rank) => own(self.output, rank),
            Buf::Temp => self.shared_signature(),
            _ => self.signature,
        }
    }

    /// Whether the order of combining may differ from rank order, and between elements.
    pub fn allows_any_order(&self) -> bool {
        self.is_commutative && !self.terms.settings.reproducible
    }
}
