//! Seeking in a layout, and reading off its runs.

use std::ops::{ControlFlow, Range};

use super::{Layout, Shape, locate};

/// Bytes that are adjacent both in the packed stream and in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Run {
    /// Where the run starts, in bytes from the layout's origin.
    pub offset: isize,
    /// Its length in bytes.
    pub len: usize,
}

/// A position in a layout's packed stream. It yields the runs from there on.
#[derive(Clone, Debug)]
pub struct Cursor<'a> {
    layout: &'a Layout,
    range: Range<usize>,
}

impl<'a> Cursor<'a> {
    /// A cursor over `range`, which lies within the stream.
    pub(crate) fn new(layout: &'a Layout, range: Range<usize>) -> Self {
        Self { layout, range }
    }

    /// The packed byte at which the next run starts.
    pub fn position(&self) -> usize {
        self.range.start
    }

    /// Moves to a packed byte, or to the end if `position` is past it, without walking there.
    pub fn seek(&mut self, position: usize) {
        self.range.start = position.min(self.range.end);
    }

    /// Fills `batch` with the next runs and returns how many there were, which is 0 at the end.
    ///
    /// The list does not depend on the size of the batches: a run is never split between two.
    pub fn next_runs(&mut self, batch: &mut [Run]) -> usize {
        let mut filled = 0;
        if !batch.is_empty() {
            self.each(|run| {
                batch[filled] = run;
                filled += 1;
                if filled == batch.len() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            });
        }
        filled
    }

    /// Hands runs to `take` until it breaks. The cursor ends up past the last run handed over.
    pub(crate) fn each(&mut self, take: impl FnMut(Run) -> ControlFlow<()>) {
        if self.range.is_empty() {
            return;
        }
        let mut joiner = Joiner { open: Run::default(), left: self.range.len(), take };
        let stopped = joiner.visit(self.layout, self.layout.first, self.range.start);
        debug_assert!(stopped.is_break(), "the range lies within the stream");
        self.range.start = self.range.end - joiner.left;
    }
}

impl Iterator for Cursor<'_> {
    type Item = Run;

    fn next(&mut self) -> Option<Run> {
        let mut batch = [Run::default()];
        (self.next_runs(&mut batch) == 1).then_some(batch[0])
    }
}

/// Joins the pieces of a layout that are adjacent in memory, and hands on the runs.
struct Joiner<F> {
    /// The run that the next piece may add to.
    open: Run,
    /// The bytes wanted that have yet to be handed on.
    left: usize,
    take: F,
}

impl<F: FnMut(Run) -> ControlFlow<()>> Joiner<F> {
    /// Takes pieces, each an offset and a length.
    #[inline(always)]
    fn add(&mut self, pieces: impl Iterator<Item = (isize, usize)>) -> ControlFlow<()> {
        // Copies of these stay in registers.
        let (mut open, mut left) = (self.open, self.left);
        for (offset, len) in pieces {
            if open.offset + open.len as isize != offset {
                left -= open.len;
                if open.len > 0 && (self.take)(open).is_break() {
                    self.left = left;
                    return ControlFlow::Break(());
                }
                open = Run { offset, len: 0 };
            }
            open.len += len;
            if open.len >= left {
                self.left = 0;
                let _ = (self.take)(Run { len: left, ..open });
                return ControlFlow::Break(());
            }
        }
        (self.open, self.left) = (open, left);
        ControlFlow::Continue(())
    }

    /// Takes pieces of `len` bytes, a `stride` apart, of which none touches the open run or another piece.
    /// All but the last are whole runs, and need no joining.
    #[inline(always)]
    fn add_apart(&mut self, mut offset: isize, count: usize, stride: isize, len: usize) -> ControlFlow<()> {
        let whole = count.saturating_sub(1).min((self.left - self.open.len - 1) / len);
        if whole > 0 {
            let open = std::mem::take(&mut self.open);
            self.left -= open.len;
            (self.take)(open)?;
            for handed in 1..whole + 1 {
                if (self.take)(Run { offset, len }).is_break() {
                    self.left -= handed * len;
                    return ControlFlow::Break(());
                }
                offset += stride;
            }
            self.left -= whole * len;
        }
        self.add((count > 0).then_some((offset, len)).into_iter())
    }

    /// Takes a copy of `child` at each place, the first from packed byte `skip` on.
    #[inline(always)]
    fn copies(&mut self, child: &Layout, mut places: impl Iterator<Item = isize>, skip: usize) -> ControlFlow<()> {
        places.next().map_or(ControlFlow::Continue(()), |place| self.visit(child, place, skip))?;
        match (child.shape(), child.size) {
            (None, len) => self.add(places.map(|place| (place, len))),
            _ => places.try_for_each(|place| self.visit(child, place, 0)),
        }
    }

    /// Takes the pieces of `layout`, whose first byte is at `base`, from packed byte `skip` on.
    fn visit(&mut self, layout: &Layout, base: isize, skip: usize) -> ControlFlow<()> {
        match layout.shape() {
            None => self.add(std::iter::once((base + skip as isize, layout.size - skip))),
            Some(&Shape::Stride { count, stride, ref child }) if child.shape().is_none() => {
                let (first, len) = (skip / child.size, child.size);
                let place = base + first as isize * stride;
                self.visit(child, place, skip % len)?;
                self.add_apart(place.wrapping_add(stride), count - first - 1, stride, len)
            }
            Some(&Shape::Stride { count, stride, ref child }) => {
                self.copies(child, (skip / child.size..count).map(|i| base + i as isize * stride), skip % child.size)
            }
            Some(Shape::Index { offsets, child }) => {
                self.copies(child, offsets[skip / child.size..].iter().map(|offset| base + offset), skip % child.size)
            }
            Some(Shape::Runs { offsets, ends }) => {
                let (from, mut start) = locate(ends, skip);
                self.add(offsets[from..].iter().zip(&ends[from..]).map(|(offset, &end)| {
                    let (within, len) = (skip.saturating_sub(start), end - std::mem::replace(&mut start, end));
                    (base + offset + within as isize, len - within)
                }))
            }
            Some(Shape::Concat { parts, ends }) => {
                let (from, start) = locate(ends, skip);
                let mut within = skip - start;
                parts[from..]
                    .iter()
                    .try_for_each(|part| self.visit(part, base + part.first, std::mem::take(&mut within)))
            }
        }
    }
}
