//! Walks a layout down to its innermost one or two loops, and picks the kernel for them.
//!
//! Every function here has the contract of [`Walk::range`], for the part that it is given.

use std::ops::Range;

use super::fold::Fold;
use super::kernel::{Axis, FEWEST_SHUFFLED, Kernels, records};
use crate::layout::{Layout, Shape, locate};

const CACHE_LINE: usize = 64;
/// An item of up to this many runs is a record. Unless it is small, it is copied one field at a time over a tile of
/// items, so that each loop has a constant block size.
const RECORD_RUNS: usize = 16;
/// Fewer do not repay listing the moves of one.
const FEWEST_RECORDS: usize = 32;
/// A tile of records, on both sides, stays well within the smallest level-1 cache.
const RECORD_TILE: usize = 4 << 10;
/// A tile of a transpose covers two cache lines of each row, which is what the prefetcher fetches.
const TRANSPOSE_TILE: usize = 2 * CACHE_LINE;

/// Whether a copy kernel far outruns a plain loop: on a transpose, a list of short blocks, or blocks of under a word.
pub(super) fn has_special_kernel(layout: &Layout) -> bool {
    match layout.shape() {
        Some(Shape::Stride { stride, child, .. }) => {
            child.size < 8 || stride.unsigned_abs() < child.span().len().min(CACHE_LINE) && child.runs() > RECORD_RUNS
        }
        Some(Shape::Index { child, .. }) => child.size < CACHE_LINE,
        Some(Shape::Concat { parts, .. }) => has_special_kernel(&parts[0]),
        _ => false,
    }
}

/// A copy from memory to the stream, or without `PACK` the other way.
pub(super) struct Walk<'a, const PACK: bool> {
    /// Makes an unpacking walk reduce.
    pub fold: Option<&'a Fold>,
    pub kernels: &'static Kernels,
    pub readable_gaps: bool,
}

/// Where the items of a loop lie in memory.
#[derive(Clone, Copy)]
enum Items<'a> {
    Strided { count: usize, stride: isize },
    Listed(&'a [isize]),
}

impl Items<'_> {
    fn count(self) -> usize {
        match self {
            Self::Strided { count, .. } => count,
            Self::Listed(offsets) => offsets.len(),
        }
    }

    fn offset(self, index: usize) -> isize {
        match self {
            Self::Strided { stride, .. } => index as isize * stride,
            Self::Listed(offsets) => offsets[index],
        }
    }

    /// Some of the items, and the address from which their offsets count.
    fn part(self, memory: *mut u8, range: Range<usize>) -> (Self, *mut u8) {
        match self {
            Self::Strided { stride, .. } => {
                (Self::Strided { count: range.len(), stride }, memory.wrapping_offset(self.offset(range.start)))
            }
            Self::Listed(offsets) => (Self::Listed(&offsets[range]), memory),
        }
    }
}

impl<const PACK: bool> Walk<'_, PACK> {
    /// Copies `len` bytes of the stream of `layout`, from packed byte `skip` on.
    ///
    /// # Safety
    /// The layout's first byte is at `memory`, and the range is within its stream and not empty.
    /// Its runs, and `len` bytes at `packed`, are valid for the copy and do not overlap.
    #[inline(always)]
    pub unsafe fn range(&self, layout: &Layout, memory: *mut u8, skip: usize, len: usize, packed: *mut u8) {
        // SAFETY: the contract is passed on.
        unsafe {
            match layout.shape() {
                // A short row has no frame to set up.
                Some(&Shape::Stride { count, stride, ref child })
                    if len == layout.size && count < FEWEST_SHUFFLED && child.shape().is_none() =>
                {
                    self.grid(memory, packed, child.size, Self::axis(count, stride, child.size), Axis::ONCE);
                }
                _ => self.descend(layout, memory, skip, len, packed),
            }
        }
    }

    unsafe fn descend(&self, layout: &Layout, memory: *mut u8, skip: usize, len: usize, packed: *mut u8) {
        // SAFETY: each arm hands on parts of the range, with their own addresses.
        unsafe {
            match layout.shape() {
                None => self.run(memory.wrapping_add(skip), packed, len),
                Some(&Shape::Stride { count, stride, ref child }) => {
                    self.cut(Items::Strided { count, stride }, child, memory, skip, len, packed);
                }
                Some(Shape::Index { offsets, child }) => {
                    self.cut(Items::Listed(offsets), child, memory, skip, len, packed)
                }
                Some(Shape::Runs { offsets, ends }) => {
                    let (first, start) = locate(ends, skip);
                    let head = (ends[first] - skip).min(len);
                    self.run(memory.wrapping_offset(offsets[first]).wrapping_add(skip - start), packed, head);
                    if head < len {
                        let (last, start) = locate(ends, skip + len - 1);
                        let between = first + 1..last;
                        let (places, stops) = (&offsets[between.clone()], &ends[between]);
                        match self.fold() {
                            Some(fold) => fold.runs(memory, places, packed.add(head), ends[first], stops),
                            None => self.kernels.runs[usize::from(PACK)](
                                memory,
                                places,
                                packed.add(head),
                                ends[first],
                                stops,
                            ),
                        }
                        self.run(memory.wrapping_offset(offsets[last]), packed.add(start - skip), skip + len - start);
                    }
                }
                Some(Shape::Concat { parts, ends }) => {
                    let (first, start) = locate(ends, skip);
                    let (mut within, mut done) = (skip - start, 0);
                    for part in &parts[first..] {
                        let take = (part.size - within).min(len - done);
                        self.range(part, memory.wrapping_offset(part.first), within, take, packed.add(done));
                        (within, done) = (0, done + take);
                        if done == len {
                            break;
                        }
                    }
                }
            }
        }
    }

    /// Cuts a range into the end of one item, whole items, and the start of another.
    #[inline]
    unsafe fn cut(&self, items: Items, item: &Layout, memory: *mut u8, skip: usize, len: usize, packed: *mut u8) {
        // SAFETY: the three pieces make up the range.
        unsafe {
            if len == items.count() * item.size {
                return self.whole(items, item, memory, packed);
            }
            let (mut index, within, mut done) = (skip / item.size, skip % item.size, 0);
            if within > 0 {
                done = (item.size - within).min(len);
                self.range(item, memory.wrapping_offset(items.offset(index)), within, done, packed);
                index += 1;
            }
            let count = (len - done) / item.size;
            if count > 0 {
                let (some, memory) = items.part(memory, index..index + count);
                self.whole(some, item, memory, packed.add(done));
                (index, done) = (index + count, done + count * item.size);
            }
            if done < len {
                self.range(item, memory.wrapping_offset(items.offset(index)), 0, len - done, packed.add(done));
            }
        }
    }

    unsafe fn whole(&self, mut items: Items, item: &Layout, mut memory: *mut u8, mut packed: *mut u8) {
        // SAFETY: each way copies every item once. The gaps that `shuffle` loads are readable.
        unsafe {
            let mut pitch = item.span().len().max(CACHE_LINE);
            if let Items::Strided { count, stride } = items {
                pitch = stride.unsigned_abs();
                if PACK && self.readable_gaps && 0 < stride && pitch <= CACHE_LINE {
                    let done = (self.kernels.shuffle)(packed, memory, count, pitch, item);
                    (items, memory) = items.part(memory, done..count);
                    packed = packed.add(done * item.size);
                }
                if items.count() >= FEWEST_RECORDS
                    && item.shape().is_some()
                    && item.runs() <= RECORD_RUNS
                    && self.fold().is_none()
                {
                    let (to, from) = if PACK { (packed, memory) } else { (memory, packed) };
                    if records::copy(to, from, Self::axis(items.count(), stride, item.size), item, PACK) {
                        return;
                    }
                }
            }
            let (count, short_runs) = (items.count(), item.mean_run() < CACHE_LINE);
            let tile = match (items, item.shape()) {
                (_, None) => return self.across(items, item.size, item, memory, packed),
                _ if count == 1 => 1,
                _ if short_runs && item.runs() <= RECORD_RUNS && count >= item.runs() => {
                    // Items far apart may share a cache set, of which there are at least 8 ways.
                    (RECORD_TILE / pitch.max(item.size)).max(8)
                }
                // Neighbouring items share cache lines, as the columns of a matrix do.
                _ if short_runs && (1..CACHE_LINE).contains(&pitch) => TRANSPOSE_TILE / pitch,
                (Items::Strided { stride, .. }, Some(&Shape::Stride { count: len, stride: step, ref child }))
                    if child.shape().is_none() && (len < 256 || step.unsigned_abs() > CACHE_LINE / 2) =>
                {
                    let (inner, outer) = (Self::axis(len, step, child.size), Self::axis(count, stride, item.size));
                    return self.grid(memory, packed, child.size, inner, outer);
                }
                _ => 1,
            };
            // Among many columns, a short first tile lets each of the others have whole lines to itself.
            let head = match items {
                Items::Strided { stride: 1..64, .. } if tile * pitch == TRANSPOSE_TILE && count >= 8 * tile => {
                    memory.addr().wrapping_neg() % CACHE_LINE / pitch
                }
                _ => 0,
            };
            let mut start = 0;
            while start < count {
                let (packed, end) =
                    (packed.add(start * item.size), count.min(if start < head { head } else { start + tile }));
                if tile == 1 {
                    self.range(item, memory.wrapping_offset(items.offset(start)), 0, item.size, packed);
                } else {
                    let (some, memory) = items.part(memory, start..end);
                    self.across(some, item.size, item, memory, packed);
                }
                start = end;
            }
        }
    }

    /// Copies `part` of each of the items, which lie `step` apart in the stream, with the loop over
    /// the items innermost.
    unsafe fn across(&self, items: Items, step: usize, part: &Layout, memory: *mut u8, packed: *mut u8) {
        // SAFETY: each arm copies every piece of `part` once for each item.
        unsafe {
            let piece = |child: &Layout, offset, at| {
                self.across(items, step, child, memory.wrapping_offset(offset), packed.add(at))
            };
            match (part.shape(), items) {
                (None, Items::Listed(offsets)) => match self.fold() {
                    Some(fold) => fold.listed(memory, offsets, packed, step, part.size),
                    None => self.kernels.listed[usize::from(PACK)](memory, offsets, packed, step, part.size),
                },
                (None, Items::Strided { count, stride }) => {
                    self.grid(memory, packed, part.size, Self::axis(count, stride, step), Axis::ONCE);
                }
                (Some(&Shape::Stride { count: rows, stride: pitch, ref child }), Items::Strided { count, stride })
                    if child.shape().is_none() =>
                {
                    let (over_items, over_rows) =
                        (Self::axis(count, stride, step), Self::axis(rows, pitch, child.size));
                    match (stride == child.size as isize && self.fold().is_none(), PACK) {
                        (true, true) => (self.kernels.transpose)(packed, memory, child.size, over_rows, over_items),
                        (true, false) => (self.kernels.transpose)(memory, packed, child.size, over_items, over_rows),
                        (false, _) => self.grid(memory, packed, child.size, over_items, over_rows),
                    }
                }
                (Some(Shape::Stride { count, stride, child }), _) => {
                    (0..*count).for_each(|i| piece(child, i as isize * stride, i * child.size));
                }
                (Some(Shape::Index { offsets, child }), _) => {
                    offsets.iter().enumerate().for_each(|(i, &offset)| piece(child, offset, i * child.size));
                }
                (Some(Shape::Runs { offsets, ends }), _) => {
                    let mut start = 0;
                    for (&offset, &end) in offsets.iter().zip(ends) {
                        piece(&Layout::run(0, end - start), offset, start);
                        start = end;
                    }
                }
                (Some(Shape::Concat { parts, ends }), _) => {
                    parts.iter().zip(ends).for_each(|(child, end)| piece(child, child.first, end - child.size));
                }
            }
        }
    }

    #[inline(always)]
    fn fold(&self) -> Option<&Fold> {
        self.fold.filter(|_| !PACK)
    }

    fn axis(count: usize, in_memory: isize, in_stream: usize) -> Axis {
        let (to, from) = if PACK { (in_stream as isize, in_memory) } else { (in_memory, in_stream as isize) };
        Axis { count, to, from }
    }

    unsafe fn grid(&self, memory: *mut u8, packed: *mut u8, len: usize, inner: Axis, outer: Axis) {
        let (to, from) = if PACK { (packed, memory) } else { (memory, packed) };
        // SAFETY: the axes were made for this direction.
        unsafe {
            match self.fold() {
                Some(fold) => fold.grid(memory, packed, len, inner, outer),
                None => (self.kernels.grid)(to, from, len, inner, outer),
            }
        }
    }

    unsafe fn run(&self, memory: *mut u8, packed: *mut u8, len: usize) {
        // SAFETY: one block.
        unsafe { self.grid(memory, packed, len, Axis::ONCE, Axis::ONCE) }
    }
}
