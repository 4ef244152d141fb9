//! Views of a case's buffer, on the host or on a GPU.

use std::ffi::c_void;

use zcoll::{Datatype, GpuMemory, Parts, PartsView, PartsViewMut, Result, View, ViewMut};

/// The start of a buffer on a GPU.
#[derive(Clone, Copy)]
pub struct Origin(*mut c_void);

impl Origin {
    /// # Safety
    /// The memory outlives every view that is made from this, and holds the view's layout.
    pub unsafe fn of(memory: &GpuMemory) -> Self {
        Self(memory.origin())
    }
}

pub enum Memory<'a> {
    Host(&'a mut [u8]),
    Gpu(Origin),
}

impl<'a> Memory<'a> {
    /// The input and the output. Each is on the GPU if it has an origin there.
    pub fn pair([input, output]: [&'a mut [u8]; 2], origins: [Option<Origin>; 2]) -> [Self; 2] {
        [origins[0].map_or(Self::Host(input), Self::Gpu), origins[1].map_or(Self::Host(output), Self::Gpu)]
    }

    pub fn view(self, of: &Datatype) -> Result<View<'a>> {
        match self {
            Self::Host(bytes) => of.view(bytes),
            // SAFETY: the promise of `Origin::of`.
            Self::Gpu(origin) => unsafe { of.view_raw(origin.0, 1) },
        }
    }

    pub fn view_mut(self, of: &Datatype) -> Result<ViewMut<'a>> {
        match self {
            Self::Host(bytes) => of.view_mut(bytes),
            // SAFETY: the promise of `Origin::of`.
            Self::Gpu(origin) => unsafe { of.view_raw_mut(origin.0, 1) },
        }
    }

    pub fn parts(self, parts: &Parts) -> Result<PartsView<'a>> {
        match self {
            Self::Host(bytes) => parts.view(bytes),
            // SAFETY: the promise of `Origin::of`.
            Self::Gpu(origin) => unsafe { parts.view_raw(origin.0) },
        }
    }

    pub fn parts_mut(self, parts: &Parts) -> Result<PartsViewMut<'a>> {
        match self {
            Self::Host(bytes) => parts.view_mut(bytes),
            // SAFETY: the promise of `Origin::of`.
            Self::Gpu(origin) => unsafe { parts.view_raw_mut(origin.0) },
        }
    }
}
