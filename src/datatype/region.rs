//! Memory as the layers below the public face see it: an address and a layout, with no lifetime.

use std::ops::{ControlFlow, Range};

use crate::layout::{Cursor, Layout};

/// A stretch of a layout's packed stream, in memory. Positions count from the stretch's start.
///
/// Whoever makes a region promises that its bytes may be read, or for a destination written, for
/// as long as it or any slice of it is used. The layers below keep their half of that: nothing
/// touches a region once the call that was given it has finished or been dropped.
#[derive(Clone, Default)]
pub(crate) struct Region {
    /// The address of the layout's offset 0.
    origin: usize,
    layout: Layout,
    start: usize,
    len: usize,
    /// Of the two below. It is a word so that regions copy quickly.
    flags: usize,
}

/// The gaps between the runs may be loaded from.
const READABLE_GAPS: usize = 1;
/// It is too long to stay in the cache, and will not be read before the call ends.
const STREAMED: usize = 2;
/// In a shorter run, too many cache lines are only partly written for that to pay.
pub(crate) const SHORTEST_STREAMED: usize = 512;

impl Region {
    /// # Safety
    /// The caller makes the promise that [`Region`] describes, for the gaps too if `readable_gaps`.
    /// The provenance of `origin` has been exposed.
    #[inline]
    pub unsafe fn new(origin: usize, layout: Layout, readable_gaps: bool) -> Self {
        Self { origin, len: layout.size, layout, start: 0, flags: if readable_gaps { READABLE_GAPS } else { 0 } }
    }

    /// # Safety
    /// The caller makes the promise that [`Region`] describes.
    #[inline]
    pub unsafe fn contiguous(at: *const u8, len: usize) -> Self {
        // SAFETY: the caller's promise, and one run has no gaps.
        unsafe { Self::new(at.expose_provenance(), Layout::run(0, len), false) }
    }

    /// Lends out `bytes` as a region, to be read.
    #[inline]
    pub fn lend<R>(bytes: &[u8], work: impl FnOnce(&Self) -> R) -> R {
        // SAFETY: the bytes stay borrowed while the work is done.
        work(&unsafe { Self::contiguous(bytes.as_ptr(), bytes.len()) })
    }

    /// Lends out `bytes` as a region, to be written.
    #[inline]
    pub fn lend_mut<R>(bytes: &mut [u8], work: impl FnOnce(&Self) -> R) -> R {
        // SAFETY: the bytes stay exclusively borrowed while the work is done.
        work(&unsafe { Self::contiguous(bytes.as_mut_ptr(), bytes.len()) })
    }

    /// Another layout at the same origin.
    ///
    /// # Safety
    /// Its runs are among those of this region.
    #[inline]
    pub(super) unsafe fn within(&self, layout: Layout) -> Self {
        // SAFETY: the promise made for the whole covers the part.
        Self { flags: self.flags, ..unsafe { Self::new(self.origin, layout, false) } }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Where the stretch starts in the layout's stream.
    #[inline]
    pub fn start(&self) -> usize {
        self.start
    }

    #[inline]
    pub fn readable_gaps(&self) -> bool {
        self.flags & READABLE_GAPS != 0
    }

    pub fn keep_out_of_gaps(&mut self) {
        self.flags &= !READABLE_GAPS;
    }

    #[inline]
    pub fn is_streamed(&self) -> bool {
        self.flags & STREAMED != 0
    }

    /// Makes long stores to it bypass the cache.
    pub fn stream(&mut self) {
        self.flags |= if self.layout.mean_run() >= SHORTEST_STREAMED { STREAMED } else { 0 };
    }

    /// The address of the layout's first packed byte.
    #[inline]
    pub fn base(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.origin.wrapping_add_signed(self.layout.first))
    }

    /// The addresses that the whole layout spans.
    pub fn span(&self) -> Range<usize> {
        let span = self.layout.span();
        self.origin.wrapping_add_signed(span.start)..self.origin.wrapping_add_signed(span.end)
    }

    /// The addresses that this stretch spans, which takes a walk over its runs.
    pub fn own_span(&self) -> Range<usize> {
        let (mut low, mut high) = (usize::MAX, 0);
        self.each_run(0..self.len, |address, len| {
            (low, high) = (low.min(address.addr()), high.max(address.addr() + len));
            ControlFlow::Continue(())
        });
        low.min(high)..high
    }

    /// The mean length of the runs.
    #[inline]
    pub fn mean_run(&self) -> usize {
        self.layout.mean_run().min(self.len)
    }

    /// Part of the stretch.
    #[inline]
    pub fn slice(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self { start: self.start + range.start, len: range.len(), ..self.clone() }
    }

    /// Whether the two are the same bytes of the same call's buffer.
    #[inline]
    pub fn is(&self, other: &Self) -> bool {
        self.base() == other.base() && self.start == other.start
    }

    /// Hands the address and length of each run in `range` to `take`, until it breaks. Returns the bytes handed over.
    pub fn each_run(&self, range: Range<usize>, mut take: impl FnMut(*mut u8, usize) -> ControlFlow<()>) -> usize {
        assert!(range.end <= self.len);
        let (origin, start) = (self.origin, self.start + range.start);
        let mut cursor = Cursor::new(&self.layout, start..self.start + range.end);
        cursor.each(
            #[inline(always)]
            move |run| take(std::ptr::with_exposed_provenance_mut(origin.wrapping_add_signed(run.offset)), run.len),
        );
        cursor.position() - start
    }

    /// The address of the run that starts at `range.start`, and its length within `range`.
    #[inline]
    pub fn run_at(&self, range: Range<usize>) -> (*mut u8, usize) {
        assert!(range.start <= range.end && range.end <= self.len);
        let mut found = (self.base().wrapping_add(self.start + range.start), range.len());
        if self.layout.shape().is_some() {
            self.each_run(range, |at, len| {
                found = (at, len);
                ControlFlow::Break(())
            });
        }
        found
    }

    /// The address of `range`, if the layout's runs are long and it lies within one.
    #[inline]
    pub fn as_run(&self, range: Range<usize>) -> Option<*mut u8> {
        let len = range.len();
        if self.layout.shape().is_some() && self.layout.mean_run() < len {
            return None;
        }
        let (at, found) = self.run_at(range);
        (found == len).then_some(at)
    }
}
