//! Copying and reducing into a typed buffer, from another or from a packed stream.

use super::Elements;
use super::transfer::{self, Place};
use crate::datatype::signature::{Signature, compatible};
use crate::datatype::{Message, Region, View, ViewMut};
use crate::error::{Result, refuse};
use crate::op::{Op, Reducer};

/// What incoming bytes do to those in their place.
pub(crate) enum Update {
    Keep,
    Replace,
    Reduce(Reducer),
}

impl Update {
    pub fn new(op: &Op, of: &Message) -> Result<Self> {
        Ok(match op {
            Op::NoOp => Self::Keep,
            Op::Replace => Self::Replace,
            _ => Self::Reduce(op.bind(of)?),
        })
    }

    /// The stream is cut only at multiples of this.
    fn unit(&self) -> usize {
        if let Self::Reduce(reducer) = self { reducer.unit } else { 1 }
    }

    /// What is in place is the left operand.
    #[inline]
    pub fn apply(&self, to: Place, from: Place, len: usize) -> Result<()> {
        match self {
            Self::Keep => {}
            Self::Replace => transfer::copy(to, from, len),
            Self::Reduce(reducer) => transfer::combine(reducer, to, to, from, len)?,
        }
        Ok(())
    }
}

/// Copies one typed buffer into another, which may have any layout of the same primitives.
///
/// ```
/// let (matrix, mut row) = ([1, 2, 3, 4, 5, 6], [0; 3]);
/// zcoll::copy(zcoll::Datatype::of::<i32>().vector(3, 1, 2)?.view(&matrix)?, &mut row)?;
/// assert_eq!(row, [1, 3, 5]);
/// # Ok::<(), zcoll::Error>(())
/// ```
pub fn copy<'a>(from: impl Into<View<'a>>, to: impl Into<ViewMut<'a>>) -> Result<()> {
    reduce(from, to, Op::Replace)
}

/// Replaces each element of `into` with `element op incoming`, where the layouts may differ.
/// Like [`copy`], it needs a temporary of at most 128 KiB, unless a buffer is on a GPU.
///
/// ```
/// let mut matrix = [1, 2, 3, 4];
/// let diagonal = zcoll::Datatype::of::<i32>().vector(2, 1, 3)?;
/// zcoll::reduce(&[10, 20], diagonal.view_mut(&mut matrix)?, zcoll::Op::Sum)?;
/// assert_eq!(matrix, [11, 2, 3, 24]);
/// # Ok::<(), zcoll::Error>(())
/// ```
pub fn reduce<'a>(from: impl Into<View<'a>>, into: impl Into<ViewMut<'a>>, op: Op) -> Result<()> {
    let (from, into) = (from.into().message, into.into().message);
    let [source, destination] = [&from, &into].map(|side| side.signature.fingerprint());
    if from.len() != into.len() || !compatible(source, destination) {
        let (from, into) = (Signature::describe(source, from.len()), Signature::describe(destination, into.len()));
        refuse!(Argument, "the source has {from} and the destination {into}; they must be the same");
    }
    if !matches!(op, Op::Replace | Op::NoOp) {
        from.check_backing()?;
    }
    Update::new(&op, &into)?.apply_anywhere(&into.region, &from.region)
}

/// Reduces a packed stream into a typed buffer, from pieces that may be cut inside an element.
///
/// ```
/// use zcoll::{Datatype, Op, ReduceConvertor};
///
/// let mut sums = [1u16, 0, 2];
/// let mut convertor = ReduceConvertor::new(Datatype::of::<u16>().vector(2, 1, 2)?.view_mut(&mut sums)?, Op::Sum)?;
/// for piece in [300u16, 400].map(u16::to_ne_bytes).concat().chunks(3) {
///     convertor.reduce(piece)?;
/// }
/// assert_eq!(sums, [301, 0, 402]);
/// # Ok::<(), zcoll::Error>(())
/// ```
pub struct ReduceConvertor<'a> {
    region: Region<'a>,
    update: Update,
    elements: Elements,
}

impl<'a> ReduceConvertor<'a> {
    /// A convertor at the start of the stream. What is in the buffer is the op's left operand.
    pub fn new(view: impl Into<ViewMut<'a>>, op: Op) -> Result<Self> {
        let mut message = view.into().message;
        message.region.keep_on_host("a ReduceConvertor")?;
        let update = Update::new(&op, &message)?;
        Ok(Self { region: message.region, update, elements: Elements::default() })
    }

    /// The packed byte that comes next.
    pub fn position(&self) -> usize {
        self.elements.position()
    }

    /// The bytes from the position to the end of the stream.
    pub fn remaining(&self) -> usize {
        self.region.len() - self.position()
    }

    /// Takes `piece` as the next bytes, and returns how many it took. It fails only if a closure panics.
    pub fn reduce(&mut self, piece: &[u8]) -> Result<usize> {
        let taken = piece.len().min(self.remaining());
        let store = |at, from: &Region| self.update.apply((&self.region, at), (from, 0), from.len());
        self.elements.feed(&piece[..taken], self.update.unit(), store)?;
        Ok(taken)
    }
}

impl std::fmt::Debug for ReduceConvertor<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ReduceConvertor")
            .field("layout", self.region.layout())
            .field("position", &self.position())
            .finish()
    }
}
