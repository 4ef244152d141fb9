//! Whether a layout keeps out of the padding of an array of structs.

use std::collections::HashSet;
use std::ops::Range;

use super::{Layout, Shape};

/// Works with offsets within a struct, so that a regular layout costs the same whatever its count.
struct Search {
    period: usize,
    /// In rising order, and then the first again for the next struct.
    gaps: Vec<Range<usize>>,
    /// The nodes that have been looked at, each with where in a struct it started.
    seen: HashSet<(*const Shape, usize)>,
}

impl Layout {
    /// A byte that this layout names and `fields` does not, counted from the start of its struct. The structs have
    /// `period` bytes, and the layout's offset 0 is byte `origin` of their array.
    pub(crate) fn first_padding(&self, origin: usize, fields: &Self, period: usize) -> Option<usize> {
        let (mut gaps, mut end) = (Vec::new(), 0);
        let runs = fields.sorted_runs().into_iter().map(|run| (run.offset as usize, run.len));
        for (start, len) in runs.chain([(period, 0)]) {
            gaps.extend((end < start).then_some(end..start));
            end = start + len;
        }
        gaps.push(gaps.first().map(|gap| gap.start + period..gap.end + period)?);
        let mut search = Search { period, gaps, seen: HashSet::new() };
        search.within(self, search.step(origin % period, self.first))
    }
}

impl Search {
    fn step(&self, at: usize, by: isize) -> usize {
        (at + by.rem_euclid(self.period as isize) as usize) % self.period
    }

    fn within_run(&self, at: usize, len: usize) -> Option<usize> {
        let next = self.gaps[self.gaps.partition_point(|gap| gap.end <= at)].start.max(at);
        (next < at + len).then_some(next % self.period)
    }

    /// `at` is where the layout's first packed byte lies in its struct.
    fn within(&mut self, layout: &Layout, at: usize) -> Option<usize> {
        let Some(shape) = layout.shape() else { return self.within_run(at, layout.size) };
        if !self.seen.insert((shape, at)) {
            return None;
        }
        match shape {
            Shape::Stride { count, stride, child } => {
                let mut next = at;
                for _ in 0..*count {
                    if let Some(found) = self.within(child, next) {
                        return Some(found);
                    }
                    next = self.step(next, *stride);
                    if next == at {
                        break;
                    }
                }
                None
            }
            Shape::Index { offsets, child } => {
                let mut last = None;
                offsets.iter().find_map(|&offset| {
                    let next = self.step(at, offset);
                    (last.replace(next) != Some(next)).then(|| self.within(child, next))?
                })
            }
            Shape::Runs { offsets, ends } => {
                let lens = ends.iter().zip([&0].into_iter().chain(ends)).map(|(end, start)| end - start);
                offsets.iter().zip(lens).find_map(|(&offset, len)| self.within_run(self.step(at, offset), len))
            }
            Shape::Concat { parts, .. } => parts.iter().find_map(|part| self.within(part, self.step(at, part.first))),
        }
    }
}
