//! Views of memory that Rust does not own, for bindings to other languages.

use std::ffi::c_void;
use std::mem::ManuallyDrop;

use super::{Datatype, Message, Parts, PartsView, PartsViewMut, Region, Rights, View, ViewMut};
use crate::cuda;
use crate::error::{Result, refuse};
use crate::layout::Layout;

/// Only gaps of under 64 bytes are ever loaded from, which the contracts here allow.
const TO_READ: Rights = Rights::SHARED.with_gaps(true);
const TO_WRITE: Rights = Rights::EXCLUSIVE.with_gaps(true);

impl Datatype {
    /// `count` instances, with offset 0 at `origin`. With a null origin, offsets are addresses.
    ///
    /// The memory may be an NVIDIA GPU's. Work on it has to have finished when a call starts, unless the view names its
    /// [stream](View::after_stream).
    ///
    /// # Safety
    /// For `'a`, every byte that they name is readable and does not change. A gap of under 64 bytes
    /// between two of them may be loaded too, though its value is not used.
    #[inline(always)]
    pub unsafe fn view_raw<'a>(&self, origin: *const c_void, count: usize) -> Result<View<'a>> {
        // SAFETY: the caller's promise.
        Ok(View::new(
            self.message(unsafe { Region::foreign(origin.expose_provenance(), self.layout(count)?, TO_READ) }?, count),
        ))
    }

    /// [`view_raw`](Self::view_raw), to receive into.
    ///
    /// # Safety
    /// As for `view_raw`, and for `'a` the bytes are writable and nothing else uses them.
    #[inline(always)]
    pub unsafe fn view_raw_mut<'a>(&self, origin: *mut c_void, count: usize) -> Result<ViewMut<'a>> {
        // SAFETY: the caller's promise.
        ViewMut::new(
            self.message(unsafe { Region::foreign(origin.expose_provenance(), self.layout(count)?, TO_WRITE) }?, count),
        )
    }

    /// Fills `packed` from the start of the stream of `count` instances. It spares a short copy the cost of a view.
    ///
    /// # Safety
    /// As for [`view_raw`](Self::view_raw), during the call.
    #[inline]
    pub unsafe fn pack_raw(&self, origin: *const c_void, count: usize, packed: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.convert_raw::<true>(origin.cast_mut(), count, packed.as_mut_ptr(), packed.len()) }
    }

    /// The other way.
    ///
    /// # Safety
    /// As for [`view_raw_mut`](Self::view_raw_mut), during the call.
    #[inline]
    pub unsafe fn unpack_raw(&self, origin: *mut c_void, count: usize, packed: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.convert_raw::<false>(origin, count, packed.as_ptr().cast_mut(), packed.len()) }
    }

    /// Packs or unpacks, where the `len` packed bytes may be on a GPU too.
    ///
    /// # Safety
    /// As for `pack_raw` or `unpack_raw`, and `packed` is valid for that use, and not null.
    #[doc(hidden)]
    #[inline]
    pub unsafe fn convert_raw<const PACK: bool>(
        &self,
        origin: *mut c_void,
        count: usize,
        packed: *mut u8,
        len: usize,
    ) -> Result<()> {
        let [typed_rights, packed_rights] = if PACK { [TO_READ, TO_WRITE] } else { [TO_WRITE, TO_READ] };
        // SAFETY: the caller's promise.
        unsafe {
            self.lend((origin, count, typed_rights), len, |region| {
                if !PACK {
                    region.layout().check_disjoint()?;
                }
                if cuda::is_loaded() {
                    let packed = Region::foreign(packed.expose_provenance(), Layout::run(0, len), packed_rights)?;
                    return region.convert_anywhere(&packed, PACK);
                } else if PACK {
                    region.pack(0, std::slice::from_raw_parts_mut(packed, len));
                } else {
                    region.unpack(0, std::slice::from_raw_parts(packed, len));
                }
                Ok(())
            })
        }
    }

    /// The offset and the length of `count` instances, if it takes no compiling to see that they are one run.
    #[inline(always)]
    pub(crate) fn as_run(&self, count: usize) -> Option<(isize, usize)> {
        match self.size().checked_mul(count)? {
            len if self.0.is_plain && len <= isize::MAX as usize / 2 => Some((0, len)),
            len if count == 1 && self.compiled().shape().is_none() => Some((self.compiled().first, len)),
            _ => None,
        }
    }

    /// Gives `work` a region of at least `len` bytes.
    ///
    /// # Safety
    /// As for [`view_raw`](Self::view_raw), while the region or any clone of it is used.
    #[inline]
    pub(crate) unsafe fn lend<T>(
        &self,
        (origin, count, rights): (*const c_void, usize, Rights),
        len: usize,
        work: impl FnOnce(&Region<'static>) -> Result<T>,
    ) -> Result<T> {
        let repeated = if count == 1 { None } else { Some(self.layout(count)?) };
        let layout = repeated.as_ref().unwrap_or_else(|| self.compiled());
        if len > layout.size() {
            refuse!(Argument, "{len} packed bytes are more than the layout's {}; give no more", layout.size());
        }
        let rights = rights.for_foreign(origin.expose_provenance(), layout)?;
        // SAFETY: the caller vouches for the memory. The copy of the layout is never dropped, nor outlives it.
        work(&ManuallyDrop::new(unsafe { Region::new(origin.expose_provenance(), std::ptr::read(layout), rights) }))
    }
}

macro_rules! streams {
    ($($view:ident $(.$inner:tt)?),*) => {$(
        impl $view<'_> {
            /// Makes a call on memory of a GPU come after all that is on a CUDA stream when the call starts. The call is over
            /// on the GPU too when it has been waited for. On the host's memory this has no effect.
            ///
            /// # Safety
            /// While the view is in use, `stream` is a `CUstream` or `cudaStream_t`, or null for the default stream.
            pub unsafe fn after_stream(mut self, stream: *mut c_void) -> Self {
                // SAFETY: the caller's promise.
                unsafe { self$(.$inner)?.message.region.set_gpu_stream(stream.expose_provenance()) };
                self
            }
        }
    )*};
}

streams!(View, ViewMut, PartsView.0, PartsViewMut.0);

impl Parts {
    /// The parts with offset 0 at `origin`, to send from.
    ///
    /// # Safety
    /// As for [`Datatype::view_raw`].
    #[inline(always)]
    pub unsafe fn view_raw<'a>(&self, origin: *const c_void) -> Result<PartsView<'a>> {
        // SAFETY: the caller's promise.
        let region = unsafe { Region::foreign(origin.expose_provenance(), self.layout().clone(), TO_READ) }?;
        Ok(PartsView(View::new(self.message(region)), self.clone()))
    }

    /// The parts with offset 0 at `origin`, to receive into.
    ///
    /// # Safety
    /// As for [`Datatype::view_raw_mut`].
    #[inline(always)]
    pub unsafe fn view_raw_mut<'a>(&self, origin: *mut c_void) -> Result<PartsViewMut<'a>> {
        // SAFETY: the caller's promise.
        let region = unsafe { Region::foreign(origin.expose_provenance(), self.layout().clone(), TO_WRITE) }?;
        Ok(PartsViewMut(ViewMut::new(self.message(region))?, self.clone()))
    }

    /// One part with its own layout, of a message that is a view of these parts.
    #[inline(always)]
    pub(crate) fn region<'a>(&self, of: &Message<'a>, index: usize) -> Region<'a> {
        assert!(of.region.layout().is_clone_of(self.layout()));
        // SAFETY: the whole is made of the parts.
        unsafe { of.region.within(self.layout_of(index).clone()) }
    }
}
