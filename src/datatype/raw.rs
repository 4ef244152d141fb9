//! Views of memory that Rust does not own, for bindings to other languages.

use std::ffi::c_void;

use super::{Datatype, Parts, PartsView, PartsViewMut, Region, View, ViewMut};
use crate::error::Result;

impl Datatype {
    /// `count` instances, with offset 0 at `origin`. With a null origin, offsets are addresses.
    ///
    /// # Safety
    /// For `'a`, every byte that they name is readable and does not change. A gap of under 64 bytes
    /// between two of them may be loaded too, though its value is not used.
    #[inline(always)]
    pub unsafe fn view_raw<'a>(&self, origin: *const c_void, count: usize) -> Result<View<'a>> {
        // SAFETY: the caller's promise. Only such short gaps are ever loaded.
        Ok(View::new(
            self.message(unsafe { Region::new(origin.expose_provenance(), self.layout(count)?, true) }, count),
        ))
    }

    /// [`view_raw`](Self::view_raw), to receive into.
    ///
    /// # Safety
    /// As for `view_raw`, and for `'a` the bytes are writable and nothing else uses them.
    #[inline(always)]
    pub unsafe fn view_raw_mut<'a>(&self, origin: *mut c_void, count: usize) -> Result<ViewMut<'a>> {
        // SAFETY: the caller's promise.
        ViewMut::new(unsafe { self.view_raw(origin, count) }?.message)
    }
}

impl Parts {
    /// The parts with offset 0 at `origin`, to send from.
    ///
    /// # Safety
    /// As for [`Datatype::view_raw`].
    #[inline]
    pub unsafe fn view_raw<'a>(&self, origin: *const c_void) -> Result<PartsView<'a>> {
        // SAFETY: the caller's promise.
        Ok(PartsView(unsafe { self.whole().view_raw(origin, 1) }?, self.clone()))
    }

    /// The parts with offset 0 at `origin`, to receive into.
    ///
    /// # Safety
    /// As for [`Datatype::view_raw_mut`].
    #[inline]
    pub unsafe fn view_raw_mut<'a>(&self, origin: *mut c_void) -> Result<PartsViewMut<'a>> {
        // SAFETY: the caller's promise.
        Ok(PartsViewMut(unsafe { self.whole().view_raw_mut(origin, 1) }?, self.clone()))
    }
}
