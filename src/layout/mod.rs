//! The compiled form of a datatype: where each byte of the packed stream lies in memory.
//!
//! The many constructors fold into four kinds of node, shared as a graph. Offsets within a node
//! count from its first packed byte, so that one node serves wherever it is placed.

mod cursor;
mod display;
mod normalise;
mod overlap;
mod padding;

use std::sync::{Arc, OnceLock};

pub use cursor::{Cursor, Run};

/// A compiled layout, from [`Datatype::layout`](crate::Datatype::layout).
///
/// ```
/// let layout = zcoll::Datatype::of::<f64>().vector(1_000_000_000, 2, 4)?.layout(1)?;
/// let mut cursor = layout.cursor();
/// cursor.seek(8_000_000_008);
/// let run = cursor.next().unwrap();
/// assert_eq!((run.offset, run.len), (16_000_000_008, 8));
/// # Ok::<(), zcoll::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Layout {
    /// The offset of the first packed byte.
    pub(crate) first: isize,
    pub(crate) size: usize,
    /// `None` for a single run, which needs no allocation.
    node: Option<Arc<Node>>,
}

struct Node {
    shape: Shape,
    /// The bytes covered lie in `low..high`.
    low: isize,
    high: isize,
    /// One past the last packed byte.
    end: isize,
    runs: usize,
    overlaps: OnceLock<Option<bool>>,
}

/// The kinds of node. Each has at least two runs, and a `child` has its first byte at offset 0.
pub(crate) enum Shape {
    /// Copies of one child at a constant distance.
    Stride { count: usize, stride: isize, child: Layout },
    /// Copies of one child at listed offsets.
    Index { offsets: Box<[isize]>, child: Layout },
    /// Runs of differing lengths. Run `i` ends at packed byte `ends[i]`.
    Runs { offsets: Box<[isize]>, ends: Box<[usize]> },
    /// Unlike parts, one after another. Part `i` ends at packed byte `ends[i]`.
    Concat { parts: Box<[Layout]>, ends: Box<[usize]> },
}

impl Layout {
    /// One run of `len` bytes.
    #[inline]
    pub(crate) const fn run(offset: isize, len: usize) -> Self {
        Self { first: if len == 0 { 0 } else { offset }, size: len, node: None }
    }

    /// The bytes in the packed stream.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// The number of longest stretches of the stream that are also adjacent in memory.
    #[inline]
    pub fn runs(&self) -> usize {
        self.node.as_ref().map_or(usize::from(self.size > 0), |node| node.runs)
    }

    /// The mean length of a run, which decides between zero-copy and staging.
    #[inline]
    pub fn mean_run(&self) -> usize {
        self.node.as_ref().map_or(self.size, |node| self.size / node.runs)
    }

    /// The offsets from the lowest byte covered to one past the highest.
    #[inline]
    pub fn span(&self) -> std::ops::Range<isize> {
        match &self.node {
            None => self.first..self.end(),
            Some(node) => self.first + node.low..self.first + node.high,
        }
    }

    /// A cursor at the start of the stream.
    pub fn cursor(&self) -> Cursor<'_> {
        Cursor::new(self, 0..self.size)
    }

    /// The node, or `None` for a single run.
    #[inline]
    pub(crate) fn shape(&self) -> Option<&Shape> {
        self.node.as_ref().map(|node| &node.shape)
    }

    /// Whether any other layout has the same node.
    pub(crate) fn is_shared(&self) -> bool {
        self.node.as_ref().is_some_and(|node| Arc::strong_count(node) > 1)
    }

    /// The offset just past the last packed byte.
    #[inline]
    fn end(&self) -> isize {
        self.first + self.node.as_ref().map_or(self.size as isize, |node| node.end)
    }

    /// The same layout with its first byte at `first`.
    #[inline]
    pub(crate) fn at(mut self, first: isize) -> Self {
        if self.size > 0 {
            self.first = first;
        }
        self
    }

    /// The same layout, `by` bytes further on. The caller has checked that its bounds fit.
    #[inline]
    pub(crate) fn shifted(self, by: isize) -> Self {
        let first = self.first.wrapping_add(by);
        self.at(first)
    }
}

/// The entry of a list with these `ends` that holds packed byte `position`, and where that entry starts.
#[inline]
pub(crate) fn locate(ends: &[usize], position: usize) -> (usize, usize) {
    let index = if position == 0 { 0 } else { ends.partition_point(|&end| end <= position) };
    (index, if index == 0 { 0 } else { ends[index - 1] })
}
