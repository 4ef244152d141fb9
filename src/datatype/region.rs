//! Memory as the layers below the public face see it: an address, a layout, and how it is borrowed.

use std::marker::PhantomData;
use std::ops::{ControlFlow, Range};

use bytemuck::Pod;

use crate::cuda::{self, Place};
use crate::error::{Error, Result, refuse};
use crate::layout::{Cursor, Layout};

/// A stretch of a layout's packed stream, in memory that is borrowed for `'a`. Positions count from the stretch's start.
///
/// A region from a shared borrow may be loaded from, and one from an exclusive borrow also stored to. Either is checked
/// where the bytes are [touched](crate::convertor::copy). An exclusive region can be cloned as a `&[Cell<u8>]` can, since a
/// call in place reads and writes the same bytes, and several of its transfers work on them at once.
#[derive(Clone, Default)]
pub(crate) struct Region<'a> {
    /// The address of the layout's offset 0.
    origin: usize,
    layout: Layout,
    start: usize,
    len: usize,
    /// The rights, `STREAMED`, and for memory on a GPU the caller's stream. It is a word so that regions copy quickly.
    flags: usize,
    borrow: PhantomData<&'a [u8]>,
}

/// What the CPU may do with a region's bytes. With no rights at all, only a device is given their addresses.
#[derive(Clone, Copy)]
pub(crate) struct Rights(usize);

impl Rights {
    pub const SHARED: Self = Self(LOADS);
    pub const EXCLUSIVE: Self = Self(LOADS | STORES);

    /// The same rights, and if the gaps between runs `are_readable`, the right to load from those too.
    #[inline]
    pub const fn with_gaps(self, are_readable: bool) -> Self {
        Self(self.0 | if are_readable { READABLE_GAPS } else { 0 })
    }

    /// What is left of the rights where a layout at `origin` really lies, which may be on a GPU.
    #[inline(always)]
    pub fn for_foreign(self, origin: usize, layout: &Layout) -> Result<Self> {
        if cuda::is_possible() { self.where_it_lies(origin, layout) } else { Ok(self) }
    }

    #[inline(never)]
    fn where_it_lies(self, origin: usize, layout: &Layout) -> Result<Self> {
        Ok(match cuda::driver().map_or(Ok(Place::Host), |driver| Place::of(driver, origin, layout))? {
            Place::Host => self,
            Place::Managed(_) => Self(self.0 | ON_GPU),
            Place::Device(_) => Self(ON_GPU),
        })
    }
}

const LOADS: usize = 1;
const STORES: usize = 2;
const READABLE_GAPS: usize = 4;
/// The region is too long to stay in the cache, and will not be read before the call ends.
const STREAMED: usize = 8;
/// A GPU works on the region, through a [mirror](crate::gpu::Mirror).
const ON_GPU: usize = 16;
/// The handle of a stream is an address, which has at most 57 bits, and lies above the other flags.
const STREAM_SHIFT: u32 = 5;
/// In a shorter run, too many cache lines are only partly written for streaming to pay.
pub(crate) const SHORTEST_STREAMED: usize = 512;

/// Something that borrows memory through regions, and can be made to outlive the borrow.
pub(crate) trait Detach: Sized {
    /// The same type, with `'static` for the lifetime of its regions.
    type Detached;

    /// Hands the memory to a transfer or a task, which no lifetime can follow.
    ///
    /// # Safety
    /// Neither the result nor any region made from it is used once the borrow has ended.
    #[inline]
    unsafe fn detach(self) -> Self::Detached {
        const { assert!(size_of::<Self>() == size_of::<Self::Detached>()) };
        // SAFETY: the two types differ only in lifetimes, and the caller keeps to those.
        unsafe { std::mem::transmute_copy(&std::mem::ManuallyDrop::new(self)) }
    }
}

impl Detach for Region<'_> {
    type Detached = Region<'static>;
}

impl<'b> Detach for &'b Region<'_> {
    type Detached = &'b Region<'static>;
}

/// A borrowed buffer, over which any layout within its bounds may be put.
#[derive(Clone, Copy)]
pub(crate) struct Binding<'a> {
    address: usize,
    len: usize,
    rights: Rights,
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> Binding<'a> {
    /// # Safety
    /// For `'a`, the bytes at these exposed addresses may be used as `rights` say, or at least those of any layout that
    /// is put over them.
    #[inline]
    pub unsafe fn new(address: usize, len: usize, rights: Rights) -> Self {
        Self { address, len, rights, borrow: PhantomData }
    }

    #[inline]
    pub fn shared<T: Pod>(buffer: &'a [T]) -> Self {
        // SAFETY: `Pod` has no uninitialised bytes.
        unsafe { Self::new(buffer.as_ptr().expose_provenance(), size_of_val(buffer), Rights::SHARED.with_gaps(true)) }
    }

    #[inline]
    pub fn exclusive<T: Pod>(buffer: &'a mut [T]) -> Self {
        let (len, rights) = (size_of_val(buffer), Rights::EXCLUSIVE.with_gaps(true));
        // SAFETY: any bits are valid in `Pod`.
        unsafe { Self::new(buffer.as_mut_ptr().expose_provenance(), len, rights) }
    }

    /// Addresses in another process, which only give their runs to work requests.
    pub fn far(address: usize, len: usize) -> Self {
        Self { address, len, rights: Rights(0), borrow: PhantomData }
    }

    /// The whole buffer as one run.
    #[inline]
    pub fn whole(self) -> Region<'a> {
        // SAFETY: the run is the buffer.
        unsafe { Region::new(self.address, Layout::run(0, self.len), self.rights) }
    }

    /// The region of a layout with its offset 0 at byte `origin`, if that lies within the buffer.
    #[inline]
    pub fn region(self, layout: Layout, origin: usize) -> Result<Region<'a>> {
        let span = layout.span();
        let (low, high) = (origin as i128 + span.start as i128, origin as i128 + span.end as i128);
        if layout.size > 0 && (low < 0 || high > self.len as i128) {
            return Err(Error::OutOfBounds { low, high, len: self.len });
        }
        // SAFETY: the whole span lies within the buffer.
        Ok(unsafe { Region::new(self.address.wrapping_add(origin), layout, self.rights) })
    }
}

impl<'a> Region<'a> {
    /// # Safety
    /// For `'a`, the layout's bytes may be used as `rights` say. The provenance of `origin` has been exposed.
    #[inline]
    pub unsafe fn new(origin: usize, layout: Layout, rights: Rights) -> Self {
        Self { origin, len: layout.size, layout, start: 0, flags: rights.0, borrow: PhantomData }
    }

    /// A region of memory that Rust does not own, and that may therefore be a GPU's.
    ///
    /// # Safety
    /// As for [`new`](Self::new), by the processor whose memory it is.
    #[inline(always)]
    pub unsafe fn foreign(origin: usize, layout: Layout, rights: Rights) -> Result<Self> {
        let rights = rights.for_foreign(origin, &layout)?;
        // SAFETY: the caller's promise.
        Ok(unsafe { Self::new(origin, layout, rights) })
    }

    /// # Safety
    /// For `'a`, the bytes may be used as `rights` say.
    #[inline]
    pub unsafe fn contiguous(at: *const u8, len: usize, rights: Rights) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::new(at.expose_provenance(), Layout::run(0, len), rights) }
    }

    #[inline]
    pub fn shared(bytes: &'a [u8]) -> Self {
        Binding::shared(bytes).whole()
    }

    #[inline]
    pub fn exclusive(bytes: &'a mut [u8]) -> Self {
        Binding::exclusive(bytes).whole()
    }

    /// Another layout at the same origin.
    ///
    /// # Safety
    /// Its runs are among those of this region.
    #[inline]
    pub(super) unsafe fn within(&self, layout: Layout) -> Self {
        // SAFETY: the promise made for the whole covers the part.
        unsafe { Self::new(self.origin, layout, Rights(self.flags)) }
    }

    /// Panics unless the CPU may load from the region, or if `stores`, store to it.
    #[inline]
    pub fn check_rights(&self, stores: bool) {
        assert!(self.flags & if stores { STORES } else { LOADS } != 0, "a region is used beyond its borrow");
    }

    #[inline]
    pub fn is_on_gpu(&self) -> bool {
        self.flags & ON_GPU != 0
    }

    /// Leaves the region to the CPU, and refuses one that only a GPU can reach. `user` is the subject of the message.
    #[inline]
    pub fn keep_on_host(&mut self, user: &str) -> Result<()> {
        if self.flags & (ON_GPU | LOADS) == ON_GPU {
            refuse!(Argument, "{user} cannot take a buffer in a GPU's memory; copy the data to the host first");
        }
        self.flags &= !ON_GPU;
        Ok(())
    }

    /// The stream after whose work the GPU may touch the region, if the caller has named one.
    pub fn gpu_stream(&self) -> Option<usize> {
        Some(self.flags >> STREAM_SHIFT).filter(|&stream| stream != 0)
    }

    /// # Safety
    /// For `'a`, it is a stream of the driver's. Null is the default stream, whose other handle is 1.
    pub unsafe fn set_gpu_stream(&mut self, stream: usize) {
        self.flags = (self.flags % (1 << STREAM_SHIFT)) | (stream.max(1) << STREAM_SHIFT);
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
        cursor.each(move |run| {
            take(std::ptr::with_exposed_provenance_mut(origin.wrapping_add_signed(run.offset)), run.len)
        });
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
