//! The buffer type that is zero-copy on every transport.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;

use super::heap::Allocation;
use crate::datatype::{Element, View, ViewMut};
use crate::error::{Result, refuse};

/// A slice that is registered with the RDMA device once, on first use, and that the node's other
/// ranks can read directly. Any part of it, and any view of it, has the same benefit.
///
/// It takes whole pages. A forked child gets a copy of them, which is made as the process forks.
///
/// ```
/// let mut gradient = zcoll::Buffer::<f32>::zeroed(1 << 20)?;
/// gradient.fill(0.5);
/// zcoll::Comm::world()?.allreduce(&mut gradient, zcoll::Op::Sum)?;
/// # Ok::<(), zcoll::Error>(())
/// ```
pub struct Buffer<T: Pod> {
    allocation: Allocation,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    /// A buffer of `len` zeros.
    pub fn zeroed(len: usize) -> Result<Self> {
        const { assert!(align_of::<T>() <= 4096, "a buffer is aligned to a page, and no further") };
        let Some(bytes) = len.checked_mul(size_of::<T>()) else {
            refuse!(Argument, "{len} elements of {} bytes do not fit in memory", size_of::<T>());
        };
        Ok(Self { allocation: Allocation::new(bytes)?, len, element: PhantomData })
    }

    /// Whether this is a forked child's copy, which is not in its heap.
    pub(crate) fn is_inherited(&self) -> bool {
        self.allocation.segment.is_inherited()
    }

    /// Spares a fork the copy of a buffer that no child can have a use for.
    pub(crate) fn leave_out_of_forks(&self) {
        self.allocation.leave_out_of_forks();
    }

    /// A buffer that holds a copy of `elements`.
    pub fn from_slice(elements: &[T]) -> Result<Self> {
        let mut buffer = Self::zeroed(elements.len())?;
        buffer.copy_from_slice(elements);
        Ok(buffer)
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the mapping is aligned, holds `len` elements, and no other process writes it.
        unsafe { std::slice::from_raw_parts(self.allocation.segment.as_ptr().cast(), self.len) }
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`, and other processes read it only while a call borrows it.
        unsafe { std::slice::from_raw_parts_mut(self.allocation.segment.as_ptr().cast(), self.len) }
    }
}

impl<T: Pod + std::fmt::Debug> std::fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.deref().fmt(f)
    }
}

impl<'a, T: Pod + Element> From<&'a Buffer<T>> for View<'a> {
    fn from(buffer: &'a Buffer<T>) -> Self {
        buffer.deref().into()
    }
}

impl<'a, T: Pod + Element> From<&'a mut Buffer<T>> for ViewMut<'a> {
    fn from(buffer: &'a mut Buffer<T>) -> Self {
        buffer.deref_mut().into()
    }
}
