//! What one thread has lately found under some handles, so that a call needs no table and no lock.
//!
//! The owner of the table counts the objects that have been freed, after which a handle may stand for another.

use std::cell::Cell;

use super::Handle;

/// A handle, the count of frees up to which the entry holds, and what was found.
type Entry<T> = Cell<(Handle, u64, *mut T)>;

const LEN: usize = 32;
/// The count of an entry whose object is never freed.
pub const FOR_GOOD: u64 = u64::MAX;

pub struct Recent<T>([Entry<T>; LEN]);

impl<T> Recent<T> {
    pub const fn new() -> Self {
        Self([const { Cell::new((Handle::MAX, 0, std::ptr::null_mut())) }; LEN])
    }

    #[inline(always)]
    fn entry(&self, handle: Handle) -> &Entry<T> {
        &self.0[((handle as u32).wrapping_mul(0x9e37_79b9) >> (32 - LEN.ilog2())) as usize]
    }

    /// What a clean handle stands for, if its entry still holds after so many frees.
    #[inline(always)]
    pub fn get(&self, handle: Handle, freed: u64) -> Option<*mut T> {
        let (known, up_to, found) = self.entry(handle).get();
        (known == handle && freed <= up_to).then_some(found)
    }

    /// The count of frees has to be from before the table was read.
    pub fn set(&self, handle: Handle, up_to: u64, found: *const T) {
        self.entry(handle).set((handle, up_to, found.cast_mut()));
    }
}
