//! Copying and reducing between regions of any layouts. All payload that the CPU moves goes through here.

use std::cell::Cell;
use std::ptr::copy_nonoverlapping;

use super::kernel::Kernels;
use super::walk::Walk;
use crate::datatype::Region;
use crate::error::Result;
use crate::isa::Isa;
use crate::op::Reducer;

/// A region, and a position in it.
pub(crate) type Place<'a> = (&'a Region, usize);

/// The temporary for one operand. It is long enough to hold a tile of a transpose.
const SCRATCH: usize = 64 << 10;
/// A run this long repays a seek, so it is worked on where it lies.
const LONG_RUN: usize = 2 << 10;

impl Region {
    /// Packs the bytes from position `at` on into `packed`.
    #[inline]
    pub fn pack(&self, at: usize, packed: &mut [u8]) {
        // SAFETY: `packed` is ours to write.
        unsafe { self.walk::<true>(Isa::best(), at, packed.as_mut_ptr(), packed.len()) }
    }

    /// Unpacks `packed` to the bytes from position `at` on.
    #[inline]
    pub fn unpack(&self, at: usize, packed: &[u8]) {
        // SAFETY: unpacking only reads `packed`.
        unsafe { self.walk::<false>(Isa::best(), at, packed.as_ptr().cast_mut(), packed.len()) }
    }

    /// # Safety
    /// `packed` is valid for `len` bytes, none of which is in this stretch of the region.
    #[inline]
    pub(super) unsafe fn walk<const PACK: bool>(&self, isa: Isa, at: usize, packed: *mut u8, len: usize) {
        assert!(at + len <= self.len());
        let skip = self.start() + at;
        // SAFETY: the range is within the region, whose maker vouches for it.
        unsafe {
            match self.layout().shape() {
                _ if len == 0 => {}
                None if PACK => copy_nonoverlapping(self.base().add(skip), packed, len),
                None => copy_nonoverlapping(packed, self.base().add(skip), len),
                Some(_) => {
                    let walk = Walk::<PACK> { kernels: Kernels::of(isa), readable_gaps: self.readable_gaps() };
                    walk.range(self.layout(), self.base(), skip, len, packed);
                }
            }
        }
    }
}

/// The address of `len` bytes, if the region is a single run.
#[inline]
fn contiguous((region, at): Place, len: usize) -> Option<*mut u8> {
    region.layout().shape().is_none().then(|| region.run_at(at..at + len).0)
}

/// The address of a long run that starts here, with `len` cut down to the whole units in it.
fn long_run((region, at): Place, len: &mut usize, unit: usize) -> Option<*mut u8> {
    if region.layout().shape().is_some() && region.layout().mean_run() < LONG_RUN {
        return None;
    }
    let (address, found) = region.run_at(at..at + *len);
    (found >= unit).then(|| {
        *len = found - found % unit;
        address
    })
}

fn with_scratch<R>(work: impl FnOnce([*mut u8; 2]) -> R) -> R {
    thread_local! {
        static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
    }
    let mut scratch = SPARE.try_with(Cell::take).unwrap_or_default();
    scratch.resize(2 * SCRATCH + 64, 0);
    let start = scratch.as_mut_ptr().map_addr(|address| address.next_multiple_of(64));
    let result = work([start, start.wrapping_add(SCRATCH)]);
    let _ = SPARE.try_with(|spare| spare.set(scratch));
    result
}

/// Copies `len` bytes of the stream. The two stretches do not overlap.
#[inline]
pub(crate) fn copy(to: Place, from: Place, len: usize) {
    // SAFETY: a run of one region is valid as the packed side of a walk over the other.
    unsafe {
        if let Some(packed) = contiguous(from, len) {
            to.0.walk::<false>(Isa::best(), to.1, packed, len);
        } else if let Some(packed) = contiguous(to, len) {
            from.0.walk::<true>(Isa::best(), from.1, packed, len);
        } else {
            copy_scattered(to, from, len);
        }
    }
}

fn copy_scattered(to: Place, from: Place, len: usize) {
    let (isa, mut done) = (Isa::best(), 0);
    with_scratch(|[scratch, _]| {
        while done < len {
            let (to, from, mut step) = ((to.0, to.1 + done), (from.0, from.1 + done), len - done);
            // SAFETY: the packed side is a run of `step` bytes of one region, or the scratch.
            unsafe {
                if let Some(packed) = long_run(from, &mut step, 1) {
                    to.0.walk::<false>(isa, to.1, packed, step);
                } else if let Some(packed) = long_run(to, &mut step, 1) {
                    from.0.walk::<true>(isa, from.1, packed, step);
                } else {
                    step = step.min(SCRATCH);
                    from.0.walk::<true>(isa, from.1, scratch, step);
                    to.0.walk::<false>(isa, to.1, scratch, step);
                }
            }
            done += step;
        }
    });
}

/// `to = left op right` over `len` bytes of whole units. `to` is one of the operands or overlaps neither.
#[inline]
pub(crate) fn combine(reducer: &Reducer, to: Place, left: Place, right: Place, len: usize) -> Result<()> {
    match (contiguous(to, len), contiguous(left, len), contiguous(right, len)) {
        // SAFETY: each is a run of `len` bytes of its region.
        (Some(to), Some(left), Some(right)) => unsafe { reducer.apply(to, left, right, len) },
        _ => combine_scattered(reducer, [to, left, right], len),
    }
}

fn combine_scattered(reducer: &Reducer, places: [Place; 3], len: usize) -> Result<()> {
    let (isa, most, mut done) = (Isa::best(), SCRATCH - SCRATCH % reducer.unit, 0);
    with_scratch(|scratch| {
        while done < len {
            let mut step = most.min(len - done);
            let [to, left, right] = places.map(|(region, at)| (region, at + done));
            let direct = [to, left, right].map(|place| long_run(place, &mut step, reducer.unit));
            // SAFETY: each address is that of a run of `step` bytes, or of a scratch that holds them.
            unsafe {
                let packed = |(region, at): Place, scratch| {
                    region.walk::<true>(isa, at, scratch, step);
                    scratch
                };
                let a = direct[1].unwrap_or_else(|| packed(left, scratch[0]));
                let b = direct[2].unwrap_or_else(|| packed(right, scratch[1]));
                let result = direct[0].unwrap_or(if direct[2].is_none() { b } else { scratch[0] });
                reducer.apply(result, a, b, step)?;
                if direct[0].is_none() {
                    to.0.walk::<false>(isa, to.1, result, step);
                }
            }
            done += step;
        }
        Ok(())
    })
}
