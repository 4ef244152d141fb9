//! Copying and reducing between regions of any layouts. This is the one seam through which the CPU loads
//! from a user's memory or stores to it, and so where a region's rights are checked.

use std::cell::Cell;
use std::ptr::copy_nonoverlapping;

use super::fold::{Fold, Operand};
use super::kernel::{Kernels, OWN_COPY};
use super::walk::{Walk, has_special_kernel};
use crate::datatype::Region;
use crate::error::Result;
use crate::isa::Isa;
use crate::op::{Fused, Reducer};

/// A region, and a position in it.
pub(crate) type Place<'a> = (&'a Region<'a>, usize);

/// The temporary for one operand. It is long enough to hold a tile of a transpose.
const SCRATCH: usize = 64 << 10;
/// On its way to a streamed region, this much stays in the level-1 cache.
const STREAMED_STEP: usize = Reducer::MAX_UNIT;
/// A run this long repays a seek, so it is worked on where it lies.
const LONG_RUN: usize = 2 << 10;

impl Region<'_> {
    /// Packs the bytes from position `at` on into `packed`.
    #[inline]
    pub fn pack(&self, at: usize, packed: &mut [u8]) {
        // SAFETY: `packed` is ours to write.
        unsafe { self.walk::<true>(None, at, packed.as_mut_ptr(), packed.len()) }
    }

    /// Unpacks `packed` to the bytes from position `at` on.
    #[inline]
    pub fn unpack(&self, at: usize, packed: &[u8]) {
        // SAFETY: unpacking only reads `packed`.
        unsafe { self.walk::<false>(None, at, packed.as_ptr().cast_mut(), packed.len()) }
    }

    /// The bytes of a range, if they lie in one long run.
    #[inline]
    pub fn as_slice(&self, range: std::ops::Range<usize>) -> Option<&[u8]> {
        let (len, run) = (range.len(), self.as_run(range.clone()).filter(|_| !range.is_empty())?);
        self.check_rights(false);
        // SAFETY: it is a run of the region. A call does not store to the bytes that it is posting.
        Some(unsafe { std::slice::from_raw_parts(run, len) })
    }

    /// With no `isa`, it takes the best.
    ///
    /// # Safety
    /// `packed` is valid for `len` bytes, none of which is in this stretch of the region.
    #[inline]
    pub(super) unsafe fn walk<const PACK: bool>(&self, isa: Option<Isa>, at: usize, packed: *mut u8, len: usize) {
        assert!(at + len <= self.len());
        if len == 0 {
            return;
        }
        self.check_rights(!PACK);
        let skip = self.start() + at;
        // SAFETY: the range is within the region, whose maker vouches for it.
        unsafe {
            match self.layout().shape() {
                None if PACK && len < OWN_COPY.start => copy_nonoverlapping(self.base().add(skip), packed, len),
                None if len < OWN_COPY.start && !self.is_streamed() => {
                    copy_nonoverlapping(packed, self.base().add(skip), len)
                }
                _ => self.walk_with_kernels::<PACK>(isa, skip, packed, len),
            }
        }
    }

    /// It is kept apart so that a short copy has no frame to set up. `skip` counts from the layout's start.
    #[inline(never)]
    unsafe fn walk_with_kernels<const PACK: bool>(&self, isa: Option<Isa>, skip: usize, packed: *mut u8, len: usize) {
        let kernels =
            if !PACK && self.is_streamed() { Kernels::streaming() } else { Kernels::of(isa.unwrap_or_else(Isa::best)) };
        let walk = Walk::<PACK> { fold: None, kernels, readable_gaps: self.readable_gaps() };
        // SAFETY: the contract of `walk` is passed on.
        unsafe { walk.range(self.layout(), self.base(), skip, len, packed) }
    }
}

/// `copy_from_slice` for payload, at a speed that does not depend on where the two lie in their pages.
#[inline]
pub(crate) fn copy_bytes(to: &mut [u8], from: &[u8]) {
    assert_eq!(to.len(), from.len());
    Region::shared(from).pack(0, to);
}

/// `extend_from_slice` for payload, likewise.
pub(crate) fn append(to: &mut Vec<u8>, from: &[u8]) {
    to.reserve(from.len());
    // SAFETY: there is room for the bytes, and the walk writes them all.
    unsafe {
        Region::shared(from).walk::<true>(None, 0, to.as_mut_ptr().add(to.len()), from.len());
        to.set_len(to.len() + from.len());
    }
}

/// The address of `len` bytes, if the region is a single run.
#[inline]
fn contiguous((region, at): Place, len: usize) -> Option<*mut u8> {
    assert!(len <= region.len() && at <= region.len() - len);
    region.layout().shape().is_none().then(|| region.base().wrapping_add(region.start() + at))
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

/// The same for a destination. One that is streamed is left to the walk, which stores past the cache.
fn long_run_to_write(place: Place, len: &mut usize, unit: usize) -> Option<*mut u8> {
    if place.0.is_streamed() {
        *len = (*len).min(STREAMED_STEP - STREAMED_STEP % unit);
        None
    } else {
        long_run(place, len, unit)
    }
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
    if len == 0 {
        return;
    }
    to.0.check_rights(true);
    from.0.check_rights(false);
    // SAFETY: a run of one region is valid as the packed side of a walk over the other.
    unsafe {
        if let Some(packed) = contiguous(from, len) {
            to.0.walk::<false>(None, to.1, packed, len);
        } else if let Some(packed) = contiguous(to, len).filter(|_| !to.0.is_streamed()) {
            from.0.walk::<true>(None, from.1, packed, len);
        } else {
            copy_scattered(to, from, len);
        }
    }
}

fn copy_scattered(to: Place, from: Place, len: usize) {
    let mut done = 0;
    with_scratch(|[scratch, _]| {
        while done < len {
            let (to, from, mut step) = ((to.0, to.1 + done), (from.0, from.1 + done), len - done);
            // SAFETY: the packed side is a run of `step` bytes of one region, or the scratch.
            unsafe {
                if let Some(packed) = long_run(from, &mut step, 1) {
                    to.0.walk::<false>(None, to.1, packed, step);
                } else if let Some(packed) = long_run_to_write(to, &mut step, 1) {
                    from.0.walk::<true>(None, from.1, packed, step);
                } else {
                    step = step.min(SCRATCH);
                    from.0.walk::<true>(None, from.1, scratch, step);
                    to.0.walk::<false>(None, to.1, scratch, step);
                }
            }
            done += step;
        }
    });
}

/// `to = left op right` over `len` bytes of whole units. `to` is one of the operands or overlaps neither.
#[inline]
pub(crate) fn combine(reducer: &Reducer, to: Place, left: Place, right: Place, len: usize) -> Result<()> {
    if len == 0 {
        return Ok(());
    }
    to.0.check_rights(true);
    left.0.check_rights(false);
    right.0.check_rights(false);
    match (contiguous(to, len), contiguous(left, len), contiguous(right, len)) {
        // SAFETY: each is a run of `len` bytes of its region.
        (Some(run), Some(left), Some(right)) if !to.0.is_streamed() => unsafe { reducer.apply(run, left, right, len) },
        (run, ..) => match reducer.fused().filter(|_| run.is_none() && suits_one_walk(to, [left, right])) {
            Some(fused) => {
                combine_in_place(fused, to, [left, right], len);
                Ok(())
            }
            None => combine_scattered(reducer, [to, left, right], len),
        },
    }
}

/// Whether the two are at the same place in the same layout.
fn is_alike((a, in_a): Place, (b, in_b): Place) -> bool {
    a.layout().is_like(b.layout()) && a.start() + in_a == b.start() + in_b
}

/// Between a layout and a stream, a special copy kernel more than repays the scratch.
fn suits_one_walk(to: Place, operands: [Place; 2]) -> bool {
    !has_special_kernel(to.0.layout()) || operands.into_iter().all(|operand| is_alike(operand, to))
}

/// Walks the result's layout once. Only an operand with a third layout is packed first.
fn combine_in_place(fused: &'static Fused, (to, at): Place, operands: [Place; 2], len: usize) {
    let distance = |to: *mut u8, from: *mut u8| to.expose_provenance().wrapping_sub(from.addr()) as isize;
    // `packed` has the address of each operand that is not alike.
    let walk = |done: usize, len: usize, packed: [Option<*mut u8>; 2]| {
        // With no stream the walk still steps through one, and the result's span is as long.
        let stream = packed[0].or(packed[1]).unwrap_or_else(|| std::ptr::with_exposed_provenance_mut(to.span().start));
        let operand = |i: usize| match packed[i] {
            Some(address) => Operand::Packed(distance(address, stream)),
            None => Operand::Typed(distance(operands[i].0.base(), to.base())),
        };
        let fold = Fold { fused, operands: [operand(0), operand(1)] };
        let walk = Walk::<false> { fold: Some(&fold), kernels: Kernels::of(Isa::Portable), readable_gaps: false };
        // SAFETY: the range is within all three regions.
        unsafe { walk.range(to.layout(), to.base(), to.start() + at + done, len, stream) }
    };
    assert!(at + len <= to.len() && operands.iter().all(|(region, from)| from + len <= region.len()));
    let runs = operands.map(|place| contiguous(place, len));
    let is_scattered = [0, 1].map(|i| runs[i].is_none() && !is_alike(operands[i], (to, at)));
    if is_scattered == [false; 2] {
        return walk(0, len, runs);
    }
    with_scratch(|scratch| {
        for done in (0..len).step_by(SCRATCH) {
            let step = SCRATCH.min(len - done);
            let packed = |i: usize| {
                // SAFETY: the scratch holds a step.
                is_scattered[i]
                    .then(|| unsafe { operands[i].0.walk::<true>(None, operands[i].1 + done, scratch[i], step) })
                    .map_or(runs[i].map(|run| run.wrapping_add(done)), |()| Some(scratch[i]))
            };
            walk(done, step, [packed(0), packed(1)]);
        }
    });
}

fn combine_scattered(reducer: &Reducer, places: [Place; 3], len: usize) -> Result<()> {
    let (most, mut done) = (SCRATCH - SCRATCH % reducer.unit, 0);
    with_scratch(|scratch| {
        while done < len {
            let mut step = most.min(len - done);
            let [to, left, right] = places.map(|(region, at)| (region, at + done));
            let direct = [
                long_run_to_write(to, &mut step, reducer.unit),
                long_run(left, &mut step, reducer.unit),
                long_run(right, &mut step, reducer.unit),
            ];
            // SAFETY: each address is that of a run of `step` bytes, or of a scratch that holds them.
            unsafe {
                let packed = |(region, at): Place, scratch| {
                    region.walk::<true>(None, at, scratch, step);
                    scratch
                };
                let a = direct[1].unwrap_or_else(|| packed(left, scratch[0]));
                let b = direct[2].unwrap_or_else(|| packed(right, scratch[1]));
                let result = direct[0].unwrap_or(if direct[2].is_none() { b } else { scratch[0] });
                reducer.apply(result, a, b, step)?;
                if direct[0].is_none() {
                    to.0.walk::<false>(None, to.1, result, step);
                }
            }
            done += step;
        }
        Ok(())
    })
}
