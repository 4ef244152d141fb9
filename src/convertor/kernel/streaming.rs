//! Copies whose stores bypass the cache, and so do not first fetch the lines that they overwrite.

use super::{Axis, Kernels, portable};
use crate::datatype::SHORTEST_STREAMED;

pub(super) static KERNELS: Kernels = Kernels { grid, ..portable::KERNELS };

unsafe fn grid(to: *mut u8, from: *const u8, len: usize, inner: Axis, outer: Axis) {
    if len < SHORTEST_STREAMED {
        // SAFETY: the contract is passed on.
        return unsafe { (portable::KERNELS.grid)(to, from, len, inner, outer) };
    }
    for (j, i) in (0..outer.count as isize).flat_map(|j| (0..inner.count as isize).map(move |i| (j, i))) {
        // SAFETY: this is one of the blocks named.
        unsafe {
            block(
                to.wrapping_offset(i * inner.to + j * outer.to),
                from.wrapping_offset(i * inner.from + j * outer.from),
                len,
            )
        };
    }
    finish();
}

/// Copies a slice, and orders the stores before whatever is stored next.
pub(crate) fn copy(to: &mut [u8], from: &[u8]) {
    assert_eq!(to.len(), from.len());
    // SAFETY: they are one block each.
    unsafe { block(to.as_mut_ptr(), from.as_ptr(), to.len()) };
    finish();
}

#[cfg(target_arch = "x86_64")]
#[inline]
unsafe fn block(to: *mut u8, from: *const u8, len: usize) {
    use std::arch::x86_64::{_mm_loadu_si128, _mm_stream_si128};
    let head = (to.addr().wrapping_neg() % 64).min(len);
    let end = len - (len - head) % 64;
    // SAFETY: the three stretches make up the block, and the middle one is whole aligned lines.
    unsafe {
        to.copy_from_nonoverlapping(from, head);
        for line in (head..end).step_by(64) {
            for at in [line, line + 16, line + 32, line + 48] {
                _mm_stream_si128(to.add(at).cast(), _mm_loadu_si128(from.add(at).cast()));
            }
        }
        to.add(end).copy_from_nonoverlapping(from.add(end), len - end);
    }
}

#[cfg(not(target_arch = "x86_64"))]
unsafe fn block(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: the caller vouches for the block.
    unsafe { to.copy_from_nonoverlapping(from, len) }
}

fn finish() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has it.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}
