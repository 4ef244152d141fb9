//! The innermost loops of a copy. Each instruction set has one table of them.
//!
//! All have the same contract: every block that the arguments name is valid to read at its source
//! and to write at its destination, and no source overlaps a destination. A kernel stores to
//! nothing but those blocks, and only `shuffle` loads from between them.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;
pub(super) mod records;
pub(crate) mod streaming;

pub(super) use self::portable::OWN_COPY;
use crate::isa::Isa;
use crate::layout::Layout;

/// Fewer items do not repay working out the masks of a shuffle.
pub(super) const FEWEST_SHUFFLED: usize = 128;

/// One loop: how often it goes round, and how far the destination and the source move each time.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub count: usize,
    pub to: isize,
    pub from: isize,
}

impl Axis {
    pub const ONCE: Self = Self { count: 1, to: 0, from: 0 };
}

type Listed = unsafe fn(memory: *mut u8, offsets: &[isize], packed: *mut u8, step: usize, len: usize);
type Runs = unsafe fn(memory: *mut u8, offsets: &[isize], packed: *mut u8, start: usize, ends: &[usize]);
type Shuffle = unsafe fn(packed: *mut u8, memory: *const u8, count: usize, stride: usize, item: &Layout) -> usize;

pub(super) struct Kernels {
    /// Blocks of `len` bytes, in two nested loops.
    pub grid: unsafe fn(to: *mut u8, from: *const u8, len: usize, inner: Axis, outer: Axis),
    /// The same, when the blocks are adjacent at the destination along `inner` and at the source
    /// along `outer`.
    pub transpose: unsafe fn(to: *mut u8, from: *const u8, len: usize, inner: Axis, outer: Axis),
    /// Blocks of `len` bytes at listed offsets in memory, and `step` apart in the stream.
    /// Index 1 packs and index 0 unpacks, here and in `runs`.
    pub listed: [Listed; 2],
    /// Runs at listed offsets. The first starts at packed byte `start`, which is at `packed`.
    pub runs: [Runs; 2],
    /// Packs some leading part of `count` small items that lie `stride` apart, loading their gaps
    /// too, and returns how many it packed. It may store anywhere in the room of all `count`.
    pub shuffle: Shuffle,
}

impl Kernels {
    pub fn streaming() -> &'static Self {
        &streaming::KERNELS
    }

    #[inline]
    pub fn of(isa: Isa) -> &'static Self {
        match isa {
            Isa::Portable => &portable::KERNELS,
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(_) => &avx2::KERNELS,
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(_) => &avx512::KERNELS,
        }
    }
}
