//! Copy loops in plain Rust, with block sizes that the compiler knows. Other instruction sets
//! compile the same loops again with wider registers. The contract is in the parent module.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::copy_nonoverlapping;

use super::{Axis, Kernels};
use crate::isa::prefetch_to_write;

pub(super) static KERNELS: Kernels = Kernels {
    grid,
    transpose,
    listed: [listed::<false>, listed::<true>],
    runs: [runs::<false>, runs::<true>],
    shuffle: |_, _, _, _, _| 0,
};

/// The lengths that the C library does not get to copy. On x86-64 it takes `rep movsb` from 2 KiB up
/// to the size of a level-2 cache, which AMD's cores run up to 20 times slower when the destination
/// lies a few bytes further into its page than the source.
pub(in crate::convertor) const OWN_COPY: Range<usize> =
    2 << 10..if cfg!(target_arch = "x86_64") { 4 << 20 } else { 64 << 10 };
/// The blocks in one turn of the loop that deals out words.
const DEALT: usize = 8;

/// Copies `len` bytes as a move of `N` and one of `TAIL`, which may overlap it. `N` is 0 for a loop.
#[inline(always)]
unsafe fn block<const N: usize, const TAIL: usize>(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: `by_size!` picks an `N` and a `TAIL` of at most `len`, and an `N` of 0 only above 128.
    unsafe {
        if N > 0 {
            copy_nonoverlapping(from, to, N);
            copy_nonoverlapping(from.add(len - TAIL), to.add(len - TAIL), TAIL);
        } else if len >= OWN_COPY.start {
            long_block(to, from, len);
        } else {
            // A store that straddles two cache lines costs double, so the loop's are aligned.
            copy_nonoverlapping(from, to, 64);
            let mut at = 64 - to.addr() % 64;
            while at + 64 < len {
                copy_nonoverlapping(from.add(at), to.add(at), 64);
                at += 64;
            }
            copy_nonoverlapping(from.add(len - 64), to.add(len - 64), 64);
        }
    }
}

/// Loads two cache lines' worth before it stores any, so that no load waits for a store whose address
/// merely ends in the same bits.
#[inline(always)]
unsafe fn long_block(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: the block is longer than any one move, and each move lies within it.
    unsafe {
        if len >= OWN_COPY.end {
            return copy_nonoverlapping(from, to, len);
        }
        copy_nonoverlapping(from, to, 64);
        let mut at = 64 - to.addr() % 64;
        while at + 128 < len {
            copy_nonoverlapping(from.add(at), to.add(at), 128);
            at += 128;
        }
        copy_nonoverlapping(from.add(len - 128), to.add(len - 128), 128);
    }
}

/// Calls a function that is generic over the arguments of [`block`] with those that suit `len`.
macro_rules! by_size {
    ($len:expr, $function:ident $(::<$extra:ident>)? ($($argument:expr),*)) => {
        match $len {
            1 => $function::<1, 0 $(, $extra)?>($($argument),*),
            2 => $function::<2, 0 $(, $extra)?>($($argument),*),
            3 => $function::<2, 1 $(, $extra)?>($($argument),*),
            4 => $function::<4, 0 $(, $extra)?>($($argument),*),
            5..=7 => $function::<4, 4 $(, $extra)?>($($argument),*),
            8 => $function::<8, 0 $(, $extra)?>($($argument),*),
            9..=12 => $function::<8, 4 $(, $extra)?>($($argument),*),
            13..=15 => $function::<8, 8 $(, $extra)?>($($argument),*),
            16 => $function::<16, 0 $(, $extra)?>($($argument),*),
            17..=24 => $function::<16, 8 $(, $extra)?>($($argument),*),
            25..=31 => $function::<16, 16 $(, $extra)?>($($argument),*),
            32 => $function::<32, 0 $(, $extra)?>($($argument),*),
            33..=40 => $function::<32, 8 $(, $extra)?>($($argument),*),
            41..=48 => $function::<32, 16 $(, $extra)?>($($argument),*),
            49..=64 => $function::<32, 32 $(, $extra)?>($($argument),*),
            65..=80 => $function::<64, 16 $(, $extra)?>($($argument),*),
            81..=96 => $function::<64, 32 $(, $extra)?>($($argument),*),
            97..=128 => $function::<64, 64 $(, $extra)?>($($argument),*),
            0 => {}
            _ => $function::<0, 0 $(, $extra)?>($($argument),*),
        }
    };
}

/// Loads tiny blocks that are adjacent at the source a word at a time, and deals them out. `count` is whole turns.
#[inline(always)]
unsafe fn deal<const N: usize>(mut to: *mut u8, mut from: *const u8, count: usize, step: isize) {
    for _ in 0..count / DEALT {
        if N == 4 {
            prefetch_to_write(to.wrapping_offset(8 * DEALT as isize * step));
        }
        for _ in 0..DEALT * N / 8 {
            // SAFETY: the word is `8 / N` of the blocks named, and each goes to its place.
            unsafe {
                let word = from.cast::<u64>().read_unaligned().to_le();
                for shift in (0..64).step_by(8 * N) {
                    copy_nonoverlapping((word >> shift).to_le_bytes().as_ptr(), to, N);
                    to = to.wrapping_offset(step);
                }
            }
            from = from.wrapping_add(8);
        }
        std::hint::black_box(());
    }
}

#[inline(always)]
pub(super) unsafe fn grid(to: *mut u8, from: *const u8, len: usize, inner: Axis, outer: Axis) {
    #[inline(always)]
    unsafe fn sized<const N: usize, const TAIL: usize>(
        to: *mut u8,
        from: *const u8,
        len: usize,
        inner: Axis,
        outer: Axis,
    ) {
        for row in 0..outer.count as isize {
            let (mut to, mut from) = (to.wrapping_offset(row * outer.to), from.wrapping_offset(row * outer.from));
            let mut left = inner.count;
            if TAIL == 0 && matches!(N, 1 | 2 | 4) && inner.from == N as isize && left >= DEALT {
                let dealt = left - left % DEALT;
                // SAFETY: these are the first of the blocks named.
                unsafe {
                    // The commonest strides become part of the stores, which spares an addition for each.
                    match inner.to {
                        step if step == 2 * N as isize => deal::<N>(to, from, dealt, 2 * N as isize),
                        step if step == 3 * N as isize => deal::<N>(to, from, dealt, 3 * N as isize),
                        step if step == 4 * N as isize => deal::<N>(to, from, dealt, 4 * N as isize),
                        step => deal::<N>(to, from, dealt, step),
                    }
                }
                (to, from) = (to.wrapping_offset(dealt as isize * inner.to), from.wrapping_add(dealt * N));
                left -= dealt;
            }
            for _ in 0..left {
                // SAFETY: this is one of the blocks named.
                unsafe { block::<N, TAIL>(to, from, len) };
                (to, from) = (to.wrapping_offset(inner.to), from.wrapping_offset(inner.from));
            }
        }
    }
    // SAFETY: the contract is passed on.
    unsafe { by_size!(len, sized(to, from, len, inner, outer)) }
}

#[inline(always)]
pub(super) unsafe fn transpose(to: *mut u8, from: *const u8, len: usize, inner: Axis, outer: Axis) {
    #[inline(always)]
    unsafe fn of<T: Copy, const SIDE: usize>(to: *mut u8, from: *const u8, inner: Axis, outer: Axis) {
        // SAFETY: a row of a whole tile is `SIDE` adjacent blocks, and all are loaded first.
        unsafe {
            in_tiles(to, from, size_of::<T>(), inner, outer, SIDE, |to, from| {
                let mut rows = [MaybeUninit::<[T; SIDE]>::uninit(); SIDE];
                for (k, row) in rows.iter_mut().enumerate() {
                    row.write(from.offset(k as isize * inner.from).cast::<[T; SIDE]>().read_unaligned());
                }
                for column in 0..SIDE {
                    let to = to.offset(column as isize * outer.to).cast::<T>();
                    for (k, row) in rows.iter().enumerate() {
                        to.add(k).write_unaligned(row.assume_init_ref()[column]);
                    }
                }
            });
        }
    }
    // SAFETY: the contract is passed on.
    unsafe {
        match len {
            1 => of::<u8, 16>(to, from, inner, outer),
            2 => of::<u16, 16>(to, from, inner, outer),
            4 => of::<u32, 16>(to, from, inner, outer),
            8 => of::<u64, 8>(to, from, inner, outer),
            16 => of::<[u8; 16], 4>(to, from, inner, outer),
            _ => strip(to, from, len, inner, outer),
        }
    }
}

/// Transposes in square tiles a cache line wide. Each line is loaded once and stored once, so rows
/// a power of two apart, which share a cache set, do not evict each other half used.
#[inline(always)]
pub(super) unsafe fn in_tiles(
    mut to: *mut u8,
    mut from: *const u8,
    len: usize,
    mut inner: Axis,
    mut outer: Axis,
    side: usize,
    tile: impl Fn(*mut u8, *const u8),
) {
    // Along a long axis, the tiles start at a line of the side on which its blocks are adjacent.
    let (long, short, address) =
        if inner.count >= outer.count { (&mut inner, outer, to.addr()) } else { (&mut outer, inner, from.addr()) };
    let head = address.wrapping_neg() % 64 / len;
    if head > 0 && long.count >= 16 * side.max(head) {
        // SAFETY: these are the first blocks along that axis, which the rest leaves out.
        unsafe { strip(to, from, len, Axis { count: head, ..*long }, short) };
        (to, from) = (to.wrapping_offset(head as isize * long.to), from.wrapping_offset(head as isize * long.from));
        long.count -= head;
    }
    let corner = |i: usize, j: usize| {
        let (i, j) = ((i * side) as isize, (j * side) as isize);
        (to.wrapping_offset(i * inner.to + j * outer.to), from.wrapping_offset(i * inner.from + j * outer.from))
    };
    // The longer axis goes outside, so that the shorter one's lines are finished together.
    let (across, down) = (inner.count / side, outer.count / side);
    for a in 0..across.max(down) {
        for b in 0..across.min(down) {
            let (to, from) = if across >= down { corner(a, b) } else { corner(b, a) };
            tile(to, from);
        }
    }
    let beside = (corner(across, 0), inner.count % side, down * side);
    let below = (corner(0, down), inner.count, outer.count % side);
    for ((to, from), width, height) in [beside, below] {
        // SAFETY: the tiles and these two strips are the blocks named.
        unsafe { strip(to, from, len, Axis { count: width, ..inner }, Axis { count: height, ..outer }) };
    }
}

/// The part of a transpose that no whole tile covers.
unsafe fn strip(to: *mut u8, from: *const u8, len: usize, a: Axis, b: Axis) {
    let (short, long) = if a.count <= b.count { (a, b) } else { (b, a) };
    if short.count > 0 {
        // A loop of one or two is all overhead.
        let (inner, outer) = if short.count <= 2 { (long, short) } else { (short, long) };
        // SAFETY: the contract is passed on.
        unsafe { (KERNELS.grid)(to, from, len, inner, outer) };
    }
}

#[inline(always)]
pub(super) unsafe fn listed<const PACK: bool>(
    memory: *mut u8,
    offsets: &[isize],
    packed: *mut u8,
    step: usize,
    len: usize,
) {
    #[inline(always)]
    unsafe fn sized<const N: usize, const TAIL: usize, const PACK: bool>(
        memory: *mut u8,
        offsets: &[isize],
        mut packed: *mut u8,
        step: usize,
        len: usize,
    ) {
        for &offset in offsets {
            let (to, from) =
                if PACK { (packed, memory.wrapping_offset(offset)) } else { (memory.wrapping_offset(offset), packed) };
            // SAFETY: this is one of the blocks named.
            unsafe { block::<N, TAIL>(to, from, len) };
            packed = packed.wrapping_add(step);
        }
    }
    // SAFETY: the contract is passed on.
    unsafe { by_size!(len, sized::<PACK>(memory, offsets, packed, step, len)) }
}

#[inline(always)]
pub(super) unsafe fn runs<const PACK: bool>(
    memory: *mut u8,
    offsets: &[isize],
    mut packed: *mut u8,
    mut start: usize,
    ends: &[usize],
) {
    for (&offset, &end) in offsets.iter().zip(ends) {
        let (to, from) =
            if PACK { (packed, memory.wrapping_offset(offset)) } else { (memory.wrapping_offset(offset), packed) };
        let len = end - start;
        // SAFETY: this is one of the runs named, and no run is empty.
        unsafe {
            match len {
                129.. => block::<0, 0>(to, from, len),
                65.. => block::<64, 64>(to, from, len),
                32.. => block::<32, 32>(to, from, len),
                16.. => block::<16, 16>(to, from, len),
                8.. => block::<8, 8>(to, from, len),
                4.. => block::<4, 4>(to, from, len),
                2.. => block::<2, 2>(to, from, len),
                _ => block::<1, 0>(to, from, len),
            }
        }
        (packed, start) = (packed.wrapping_add(len), end);
    }
}
