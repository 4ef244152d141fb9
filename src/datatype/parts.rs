//! One buffer as several messages, for the collectives that have one for each rank.

use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;

use super::compile::block;
use super::form::too_large;
use super::{Datatype, Message, View, ViewMut};
use crate::error::{Result, refuse};
use crate::layout::Layout;

/// A layout for each rank, all in one buffer: the counts, displacements and types of MPI's `v` and
/// `w` collectives. Make it once and use it for many calls.
///
/// ```
/// use zcoll::{Datatype, Parts};
///
/// let parts = Parts::packed(&Datatype::of::<f64>(), &[2, 0, 3])?;
/// assert!(parts.view(&[0.0; 5]).is_ok());
/// assert!(parts.view(&[0.0; 4]).is_err());
/// # Ok::<(), zcoll::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Parts(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    /// The parts one after another.
    whole: Datatype,
    parts: Vec<Part>,
    sizes_digest: u64,
}

#[derive(Debug)]
struct Part {
    layout: Layout,
    fingerprint: u64,
    /// Where it starts in the stream of the whole.
    start: usize,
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
        let whole = Datatype::structure(counts, displacements, types)?;
        let (mut end, mut sizes) = (0, siphasher::sip::SipHasher13::new());
        let part = |((of, &count), &at): ((&Datatype, &usize), &isize)| {
            let (layout, start) = (block(of, count).shifted(at), end);
            end += layout.size;
            layout.size.hash(&mut sizes);
            Part { layout, fingerprint: of.sequence().repeat(count).fingerprint(), start }
        };
        let parts = types.iter().zip(counts).zip(displacements).map(part).collect();
        Ok(Self(Arc::new(Inner { whole, parts, sizes_digest: sizes.finish() })))
    }

    /// Part `i` is one instance of `types[i]`, at the start of the buffer.
    pub fn of_types(types: &[Datatype]) -> Result<Self> {
        Self::new(types, &vec![1; types.len()], &vec![0; types.len()])
    }

    /// Part `i` is `counts[i]` instances at `displacements[i]` extents, as in `MPI_Alltoallv`.
    pub fn displaced(of: &Datatype, counts: &[usize], displacements: &[isize]) -> Result<Self> {
        if counts.len() != displacements.len() {
            refuse!(
                Datatype,
                "there are {} counts but {} displacements; give as many of each",
                counts.len(),
                displacements.len()
            );
        }
        let bytes: Option<Vec<_>> = displacements.iter().map(|at| at.checked_mul(of.extent())).collect();
        Self::new(&vec![of.clone(); counts.len()], counts, &bytes.ok_or_else(too_large)?)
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
    pub fn len(&self) -> usize {
        self.0.parts.len()
    }

    /// Whether there are no parts.
    pub fn is_empty(&self) -> bool {
        self.0.parts.is_empty()
    }

    /// The parts in `buffer`, to send from.
    pub fn view<'a, T: Pod>(&self, buffer: &'a [T]) -> Result<PartsView<'a>> {
        Ok(PartsView(self.0.whole.view(buffer)?, self.clone()))
    }

    /// The parts in `buffer`, to receive into.
    pub fn view_mut<'a, T: Pod>(&self, buffer: &'a mut [T]) -> Result<PartsViewMut<'a>> {
        Ok(PartsViewMut(self.0.whole.view_mut(buffer)?, self.clone()))
    }

    pub(crate) fn whole(&self) -> &Datatype {
        &self.0.whole
    }

    /// Equal when the parts have the same sizes.
    pub(crate) fn sizes_digest(&self) -> u64 {
        self.0.sizes_digest
    }

    /// Where a part lies in the stream of the whole.
    pub(crate) fn range(&self, index: usize) -> Range<usize> {
        let part = &self.0.parts[index];
        part.start..part.start + part.layout.size
    }

    pub(crate) fn fingerprint(&self, index: usize) -> u64 {
        self.0.parts[index].fingerprint
    }

    /// One part with its own layout, of a message that is a view of these parts.
    pub(crate) fn region(&self, of: &Message, index: usize) -> super::Region {
        assert!(of.region.layout().span() == self.0.whole.compiled().span());
        // SAFETY: the whole is made of the parts.
        unsafe { of.region.within(self.0.parts[index].layout.clone()) }
    }
}
