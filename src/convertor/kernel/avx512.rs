//! The copy loops for long blocks, with 64-byte registers. All else is as for AVX2. The contract is in the parent module.

use super::{Axis, Kernels, avx2, portable};

pub(super) static KERNELS: Kernels = Kernels { grid, runs: [runs::<false>, runs::<true>], ..avx2::KERNELS };

/// A shorter block is copied with no loop, and a move of a whole register would mostly straddle two cache lines.
const SHORTEST: usize = 129;

#[target_feature(enable = "avx512f")]
unsafe fn grid(to: *mut u8, from: *const u8, len: usize, inner: Axis, outer: Axis) {
    // SAFETY: the contract is passed on.
    unsafe {
        if len < SHORTEST {
            (avx2::KERNELS.grid)(to, from, len, inner, outer)
        } else {
            portable::grid(to, from, len, inner, outer)
        }
    }
}

#[target_feature(enable = "avx512f")]
unsafe fn runs<const PACK: bool>(memory: *mut u8, offsets: &[isize], packed: *mut u8, start: usize, ends: &[usize]) {
    let is_short = ends.last().is_none_or(|end| end - start < SHORTEST * ends.len());
    // SAFETY: the contract is passed on.
    unsafe {
        if is_short {
            avx2::KERNELS.runs[usize::from(PACK)](memory, offsets, packed, start, ends)
        } else {
            portable::runs::<PACK>(memory, offsets, packed, start, ends)
        }
    }
}
