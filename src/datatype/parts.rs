//! One buffer as several messages, for the collectives that have one for each rank.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;

use super::form::{same_length, too_large};
use super::signature::Signature;
use super::{Binding, Datatype, Makeup, Message, Region, View, ViewMut};
use crate::error::Result;
use crate::layout::Layout;

/// A layout for each rank, all in one buffer: the counts, displacements and types of MPI's `v` and
/// `w` collectives. Make it once and use it for many calls, or [`set`](Self::set) it anew for each.
///
/// ```
/// use zcoll::{Datatype, Parts};
///
/// let parts = Parts::packed(&Datatype::of::<f64>(), &[2, 0, 3])?;
/// assert!(parts.view(&[0.0; 5]).is_ok());
/// assert!(parts.view(&[0.0; 4]).is_err());
/// # Ok::<(), zcoll::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Parts(Arc<Inner>);

#[derive(Clone, Debug)]
struct Inner {
    /// The parts one after another.
    whole: Layout,
    signature: Signature,
    makeup: Makeup,
    parts: Vec<Part>,
    sizes_digest: u64,
}

#[derive(Clone, Debug)]
struct Part {
    layout: Layout,
    fingerprint: u64,
    /// Where it starts in the stream of the whole.
    start: usize,
}

impl Default for Inner {
    fn default() -> Self {
        let (whole, parts, sizes_digest) = Default::default();
        Self { whole, signature: Signature::EMPTY, makeup: Makeup::Nothing, parts, sizes_digest }
    }
}

impl Inner {
    #[inline]
    fn set<'a>(&mut self, parts: impl Iterator<Item = (&'a Datatype, usize, isize)>) -> Option<()> {
        let (mut end, mut low, mut high) = (0isize, isize::MAX, isize::MIN);
        (self.signature, self.makeup, self.sizes_digest) = (Signature::EMPTY, Makeup::Nothing, 0);
        self.parts.clear();
        for (of, count, at) in parts {
            let (layout, start) = (if count == 0 { Layout::default() } else { of.layout(count).ok()? }, end as usize);
            let signature = if layout.size == 0 { Signature::EMPTY } else { of.facts().signature.repeat(count) };
            if layout.size > 0 {
                end = end.checked_add_unsigned(layout.size)?;
                low = low.min(layout.span().start.checked_add(at)?);
                high = high.max(layout.span().end.checked_add(at)?);
                (self.signature, self.makeup) = (self.signature.then(signature), self.makeup.and(of.facts().makeup));
            }
            let mixed = (self.sizes_digest ^ !layout.size as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            self.sizes_digest = mixed ^ mixed >> 29;
            self.parts.push(Part { layout: layout.shifted(at), fingerprint: signature.fingerprint(), start });
        }
        if end > 0 {
            high.checked_sub(low).and(low.checked_neg())?;
        }
        self.whole.join(self.parts.iter().map(|part| &part.layout));
        Some(())
    }
}

/// [`Parts`] in a buffer, to send from.
#[derive(Clone, Debug)]
pub struct PartsView<'a>(pub(crate) View<'a>, pub(crate) Parts);

/// [`Parts`] in a buffer, to receive into. No two of them share a byte.
#[derive(Debug)]
pub struct PartsViewMut<'a>(pub(crate) ViewMut<'a>, pub(crate) Parts);

impl Parts {
    /// Part `i` is `counts[i]` instances of `types[i]` at byte `displacements[i]`, as in `MPI_Alltoallw`.
    pub fn new(types: &[Datatype], counts: &[usize], displacements: &[isize]) -> Result<Self> {
        same_length(&[("counts", counts.len()), ("displacements", displacements.len()), ("types", types.len())])?;
        Self::of(types.iter().zip(counts).zip(displacements).map(|((of, &count), &at)| (of, count, at)))
    }

    pub(super) fn of<'a>(each: impl Iterator<Item = (&'a Datatype, usize, isize)>) -> Result<Self> {
        let mut parts = Self::default();
        parts.set(each).map(|()| parts)
    }

    /// Replaces the parts, each with a type, a count and a displacement in bytes. After an error there are none.
    ///
    /// This is for counts that change at every call. Once the last call's views are gone, contiguous parts in
    /// ascending order take the memory of those that they replace.
    ///
    /// ```
    /// let (double, mut parts) = (zcoll::Datatype::of::<f64>(), zcoll::Parts::default());
    /// for leaving in [3, 1] {
    ///     parts.set([(&double, leaving, 0), (&double, 2, 32)])?;
    ///     assert!(parts.view(&[0.0; 6]).is_ok());
    /// }
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    #[inline]
    pub fn set<'a>(&mut self, parts: impl IntoIterator<Item = (&'a Datatype, usize, isize)>) -> Result<()> {
        /// A panic in the iterator must not leave parts that the whole does not cover.
        struct Unfinished<'a>(&'a mut Inner);
        impl Drop for Unfinished<'_> {
            fn drop(&mut self) {
                *self.0 = Inner::default();
            }
        }
        let unfinished = Unfinished(Arc::make_mut(&mut self.0));
        unfinished.0.set(parts.into_iter()).ok_or_else(too_large)?;
        std::mem::forget(unfinished);
        Ok(())
    }

    /// Part `i` is one instance of `types[i]`, at the start of the buffer.
    pub fn of_types(types: &[Datatype]) -> Result<Self> {
        Self::of(types.iter().map(|of| (of, 1, 0)))
    }

    /// Part `i` is `counts[i]` instances at `displacements[i]` extents, as in `MPI_Alltoallv`.
    pub fn displaced(of: &Datatype, counts: &[usize], displacements: &[isize]) -> Result<Self> {
        same_length(&[("counts", counts.len()), ("displacements", displacements.len())])?;
        if displacements.iter().any(|at| at.checked_mul(of.extent()).is_none()) {
            return Err(too_large());
        }
        Self::of(counts.iter().zip(displacements).map(|(&count, at)| (of, count, at * of.extent())))
    }

    /// Part `i` is `counts[i]` instances, straight after part `i - 1`.
    pub fn packed(of: &Datatype, counts: &[usize]) -> Result<Self> {
        let mut displacements = vec![0isize];
        for &count in counts {
            displacements
                .push(displacements[displacements.len() - 1].checked_add_unsigned(count).ok_or_else(too_large)?);
        }
        Self::displaced(of, counts, &displacements[..counts.len()])
    }

    /// The number of parts.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.parts.len()
    }

    /// Whether there are no parts.
    pub fn is_empty(&self) -> bool {
        self.0.parts.is_empty()
    }

    /// The parts in `buffer`, to send from.
    pub fn view<'a, T: Pod>(&self, buffer: &'a [T]) -> Result<PartsView<'a>> {
        let region = Binding::shared(buffer).region(self.0.whole.clone(), 0)?;
        Ok(PartsView(View::new(self.message(region).over::<T>()), self.clone()))
    }

    /// The parts in `buffer`, to receive into.
    pub fn view_mut<'a, T: Pod>(&self, buffer: &'a mut [T]) -> Result<PartsViewMut<'a>> {
        let region = Binding::exclusive(buffer).region(self.0.whole.clone(), 0)?;
        Ok(PartsViewMut(ViewMut::new(self.message(region).over::<T>())?, self.clone()))
    }

    /// The compiled layout of the parts, one after another.
    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.0.whole
    }

    #[inline]
    pub(super) fn message<'a>(&self, region: Region<'a>) -> Message<'a> {
        Message { region, signature: self.0.signature, makeup: self.0.makeup, backing: None }
    }

    /// The same parts as they lie in their packed stream.
    pub(crate) fn side_by_side(&self) -> Self {
        let run = |part: &Part| Part { layout: Layout::run(part.start as isize, part.layout.size), ..*part };
        let (whole, parts) = (Layout::run(0, self.0.whole.size), self.0.parts.iter().map(run).collect());
        Self(Arc::new(Inner { whole, parts, ..*self.0 }))
    }

    /// Equal when the parts have the same sizes.
    #[inline]
    pub(crate) fn sizes_digest(&self) -> u64 {
        self.0.sizes_digest
    }

    /// Where a part lies in the stream of the whole.
    #[inline]
    pub(crate) fn range(&self, index: usize) -> Range<usize> {
        let part = &self.0.parts[index];
        part.start..part.start + part.layout.size
    }

    #[inline]
    pub(crate) fn fingerprint(&self, index: usize) -> u64 {
        self.0.parts[index].fingerprint
    }

    #[inline]
    pub(super) fn layout_of(&self, index: usize) -> &Layout {
        &self.0.parts[index].layout
    }
}
