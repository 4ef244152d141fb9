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
    pub(crate) fn each(&mut self, mut take: impl FnMut(Run) -> ControlFlow<()>) {
        if self.range.is_empty() {
            return;
        }
        let mut open = Run::default();
        let range = &mut self.range;
        let stopped = visit(self.layout, self.layout.first, range.start, &mut |offset, len| {
            let mut flow = ControlFlow::Continue(());
            if open.len > 0 && open.offset + open.len as isize != offset {
                range.start += open.len;
                flow = take(open);
                open.len = 0;
            }
            if flow.is_continue() {
                open = Run { offset: if open.len == 0 { offset } else { open.offset }, len: open.len + len };
                if open.len >= range.len() {
                    open.len = range.len();
                    return ControlFlow::Break(());
                }
            }
            flow
        });
        debug_assert!(stopped.is_break(), "the range lies within the stream");
        if open.len > 0 {
            range.start += open.len;
            let _ = take(open);
        }
    }
}

impl Iterator for Cursor<'_> {
    type Item = Run;

    fn next(&mut self) -> Option<Run> {
        let mut batch = [Run::default()];
        (self.next_runs(&mut batch) == 1).then_some(batch[0])
    }
}

/// Visits a copy of `child` at each place, the first from packed byte `skip` on.
#[inline(always)]
fn visit_copies(
    child: &Layout,
    mut places: impl Iterator<Item = isize>,
    skip: usize,
    piece: &mut impl FnMut(isize, usize) -> ControlFlow<()>,
) -> ControlFlow<()> {
    places.by_ref().take(1).try_for_each(|place| visit(child, place, skip, piece))?;
    match (child.shape(), child.size) {
        (None, len) => places.try_for_each(|place| piece(place, len)),
        _ => places.try_for_each(|place| visit(child, place, 0, piece)),
    }
}

/// Visits the pieces of `layout`, whose first byte is at `base`, from packed byte `skip` on.
/// Neighbouring pieces may be adjacent in memory.
fn visit(
    layout: &Layout,
    base: isize,
    skip: usize,
    piece: &mut impl FnMut(isize, usize) -> ControlFlow<()>,
) -> ControlFlow<()> {
    match layout.shape() {
        None => piece(base + skip as isize, layout.size - skip)?,
        Some(Shape::Stride { count, stride, child }) => {
            let places = (skip / child.size..*count).map(|i| base + i as isize * stride);
            visit_copies(child, places, skip % child.size, piece)?;
        }
        Some(Shape::Index { offsets, child }) => {
            let places = offsets[skip / child.size..].iter().map(|offset| base + offset);
            visit_copies(child, places, skip % child.size, piece)?;
        }
        Some(Shape::Runs { offsets, ends }) => {
            let (from, mut start) = locate(ends, skip);
            for (offset, &end) in offsets[from..].iter().zip(&ends[from..]) {
                let within = skip.saturating_sub(start);
                piece(base + offset + within as isize, end - start - within)?;
                start = end;
            }
        }
        Some(Shape::Concat { parts, ends }) => {
            let (from, start) = locate(ends, skip);
            let mut within = skip - start;
            for part in &parts[from..] {
                visit(part, base + part.first, std::mem::take(&mut within), piece)?;
            }
        }
    }
    ControlFlow::Continue(())
}
