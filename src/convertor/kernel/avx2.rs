//! The copy loops with 32-byte registers, transposes within them, and byte shuffles for short strides.
//! The contract is in the parent module.

use std::arch::x86_64::*;
use std::ops::ControlFlow;

use super::{Axis, FEWEST_SHUFFLED, Kernels, portable};
use crate::layout::Layout;

pub(super) static KERNELS: Kernels = Kernels {
    grid,
    transpose,
    listed: [listed::<false>, listed::<true>],
    runs: [runs::<false>, runs::<true>],
    shuffle,
};

#[target_feature(enable = "avx2")]
unsafe fn grid(to: *mut u8, from: *const u8, len: usize, inner: Axis, outer: Axis) {
    // SAFETY: the contract is passed on.
    unsafe { portable::grid(to, from, len, inner, outer) }
}

#[target_feature(enable = "avx2")]
unsafe fn transpose(to: *mut u8, from: *const u8, len: usize, inner: Axis, outer: Axis) {
    // SAFETY: the contract is passed on.
    unsafe {
        match len {
            4 => transpose_in_registers::<4>(to, from, inner, outer),
            8 => transpose_in_registers::<2>(to, from, inner, outer),
            16 => transpose_in_registers::<1>(to, from, inner, outer),
            _ => portable::transpose(to, from, len, inner, outer),
        }
    }
}

/// For blocks of which `N` fill a lane. A tile is four by four squares, each a lane wide.
#[target_feature(enable = "avx2")]
unsafe fn transpose_in_registers<const N: usize>(to: *mut u8, from: *const u8, inner: Axis, outer: Axis) {
    // Interleaving the two halves of the rows, log2(N) times over, transposes the square in each lane.
    let flip = |mut rows: [__m256i; N]| {
        for _ in 0..N.ilog2() {
            let before = rows;
            for i in 0..N / 2 {
                let (a, b) = (before[i], before[i + N / 2]);
                (rows[2 * i], rows[2 * i + 1]) = match N {
                    2 => (_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b)),
                    _ => (_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b)),
                };
            }
        }
        rows
    };
    // SAFETY: a whole tile has `4 * N` rows of four lanes, at its source and at its destination.
    unsafe {
        portable::in_tiles(to, from, LANE / N, inner, outer, 4 * N, |to, from| {
            let mut squares = [[[_mm256_setzero_si256(); N]; 2]; 4];
            for row in 0..4 * N {
                let line = from.offset(row as isize * inner.from).cast::<__m256i>();
                squares[row / N][0][row % N] = _mm256_loadu_si256(line);
                squares[row / N][1][row % N] = _mm256_loadu_si256(line.add(1));
            }
            for half in [0, 1] {
                let [a, b, c, d] =
                    [flip(squares[0][half]), flip(squares[1][half]), flip(squares[2][half]), flip(squares[3][half])];
                for i in 0..N {
                    let line = |lane| to.offset(((2 * half + lane) * N + i) as isize * outer.to).cast::<[__m256i; 2]>();
                    let low = |left, right| _mm256_permute2x128_si256::<0x20>(left, right);
                    let high = |left, right| _mm256_permute2x128_si256::<0x31>(left, right);
                    line(0).write_unaligned([low(a[i], b[i]), low(c[i], d[i])]);
                    line(1).write_unaligned([high(a[i], b[i]), high(c[i], d[i])]);
                }
            }
        });
    }
}

#[target_feature(enable = "avx2")]
unsafe fn listed<const PACK: bool>(memory: *mut u8, offsets: &[isize], packed: *mut u8, step: usize, len: usize) {
    // SAFETY: the contract is passed on.
    unsafe { portable::listed::<PACK>(memory, offsets, packed, step, len) }
}

#[target_feature(enable = "avx2")]
unsafe fn runs<const PACK: bool>(memory: *mut u8, offsets: &[isize], packed: *mut u8, start: usize, ends: &[usize]) {
    // SAFETY: the contract is passed on.
    unsafe { portable::runs::<PACK>(memory, offsets, packed, start, ends) }
}

/// A byte shuffle moves bytes only within 16-byte lanes.
const LANE: usize = 16;
/// The most lanes loaded for one that is stored.
const MOST_LOADS: usize = 4;

/// Takes as many items as fill one lane, loads the lanes that they lie in, and shuffles each
/// lane's bytes to their place in the stream. A register holds two such groups.
#[target_feature(enable = "avx2")]
unsafe fn shuffle(packed: *mut u8, memory: *const u8, count: usize, stride: usize, item: &Layout) -> usize {
    let span = item.span();
    if count < FEWEST_SHUFFLED || item.size > LANE || span.len() > stride.min(MOST_LOADS * LANE) {
        return 0;
    }
    let group = (LANE / item.size).min((MOST_LOADS * LANE - span.len()) / stride + 1);
    let loads = ((group - 1) * stride + span.len()).div_ceil(LANE);
    let moves = group * item.runs() * if item.size.is_power_of_two() { 1 } else { 2 };
    if moves < loads.max(2) {
        return 0;
    }
    // A mask byte with its top bit set gives zero.
    let (mut masks, mut filled) = ([[0x80u8; LANE]; MOST_LOADS], 0);
    item.cursor().each(|run| {
        for (i, byte) in (0..group).flat_map(|i| (0..run.len).map(move |byte| (i, byte))) {
            let source = i * stride + (run.offset - span.start) as usize + byte;
            masks[source / LANE][i * item.size + filled + byte] = (source % LANE) as u8;
        }
        filled += run.len;
        ControlFlow::Continue(())
    });
    // The last items are left to the caller, so that no load or store passes the end.
    let spare = (loads * LANE).div_ceil(stride).max(LANE.div_ceil(item.size));
    let pairs = count.saturating_sub(spare) / (2 * group);
    let (from, steps) = (memory.wrapping_offset(span.start), (group * item.size, group * stride));
    // SAFETY: `spare` items follow the last group, which is room for its whole lanes on both sides.
    unsafe {
        match loads {
            1 => shuffle_pairs::<1>(packed, from, pairs, steps, &masks),
            2 => shuffle_pairs::<2>(packed, from, pairs, steps, &masks),
            3 => shuffle_pairs::<3>(packed, from, pairs, steps, &masks),
            _ => shuffle_pairs::<4>(packed, from, pairs, steps, &masks),
        }
    }
    pairs * 2 * group
}

#[target_feature(enable = "avx2")]
unsafe fn shuffle_pairs<const LOADS: usize>(
    mut to: *mut u8,
    mut from: *const u8,
    pairs: usize,
    (to_step, from_step): (usize, usize),
    masks: &[[u8; LANE]; MOST_LOADS],
) {
    // SAFETY: the caller vouches for `LOADS` lanes at each group's source and one at its destination.
    unsafe {
        let masks = masks.map(|mask| _mm256_broadcastsi128_si256(_mm_loadu_si128(mask.as_ptr().cast())));
        for _ in 0..pairs {
            let mut both = _mm256_setzero_si256();
            for (i, &mask) in masks[..LOADS].iter().enumerate() {
                let lanes = _mm256_loadu2_m128i(from.add(from_step + i * LANE).cast(), from.add(i * LANE).cast());
                both = _mm256_or_si256(both, _mm256_shuffle_epi8(lanes, mask));
            }
            if to_step == LANE {
                _mm256_storeu_si256(to.cast(), both);
            } else {
                _mm_storeu_si128(to.cast(), _mm256_castsi256_si128(both));
                _mm_storeu_si128(to.add(to_step).cast(), _mm256_extracti128_si256::<1>(both));
            }
            (to, from) = (to.wrapping_add(2 * to_step), from.wrapping_add(2 * from_step));
        }
    }
}
