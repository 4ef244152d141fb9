//! The constructors of the compiled form. Each returns the simplest layout that it can find, so
//! that types which describe the same bytes in different words get the same kernel.
//!
//! Callers have checked that the size and the bounds of the result fit in an `isize`.

use std::sync::{Arc, OnceLock};

use smallvec::SmallVec;

use super::{Layout, Node, Run, Shape};

/// A part with at most this many runs is flattened into its parent's list. The bound keeps the
/// compiled form within a constant factor of the description.
const FLATTEN_RUNS: usize = 8;
/// The longest repeating pattern looked for in a list of unlike runs.
const LONGEST_PERIOD: usize = 16;
/// A loop over equal blocks has no branch to mispredict, and beats a list of unlike runs until it
/// needs about this many times the entries.
const EQUAL_BLOCK_ALLOWANCE: usize = 3;

impl Layout {
    /// `count` copies, `stride` bytes apart.
    pub(crate) fn strided(self, count: usize, stride: isize) -> Self {
        if count == 0 || self.size == 0 {
            return Self::default();
        }
        let first = self.first;
        match self.shape() {
            _ if count == 1 => self,
            None if stride == self.size as isize => Self::run(first, count * self.size),
            Some(Shape::Stride { count: inner, stride: step, child })
                if step.checked_mul(*inner as isize) == Some(stride) =>
            {
                child.clone().at(first).strided(count * inner, *step)
            }
            _ => Self::of(first, Shape::Stride { count, stride, child: self.at(0) }),
        }
    }

    /// A copy at each of `offsets`.
    pub(crate) fn indexed(self, mut offsets: Vec<isize>) -> Self {
        let Some(&lead) = offsets.first().filter(|_| self.size > 0) else { return Self::default() };
        offsets.iter_mut().for_each(|offset| *offset -= lead);
        let child = self.shifted(lead);
        let regular = regular_prefix(&offsets);
        if regular == offsets.len() {
            return child.strided(regular, offsets.get(1).copied().unwrap_or(0));
        }
        // The list may be a table: equal rows, each at its own offset.
        for row in [regular].into_iter().chain(2..=LONGEST_PERIOD) {
            let repeats = |rest: &[isize]| rest.iter().zip(&offsets).all(|(offset, lead)| offset - rest[0] == *lead);
            if row < offsets.len() && offsets.len().is_multiple_of(row) && offsets.chunks(row).all(repeats) {
                let rows: Vec<_> = offsets.iter().step_by(row).copied().collect();
                let inner = child.clone().indexed(offsets[..row].to_vec());
                if inner.node.is_none() || row > FLATTEN_RUNS || regular_prefix(&rows) == rows.len() {
                    return inner.indexed(rows);
                }
            }
        }
        let gaps = offsets.windows(2).filter(|pair| pair[1] - pair[0] != child.size as isize).count();
        if child.node.is_none() && offsets.len() > EQUAL_BLOCK_ALLOWANCE * (gaps + 1) {
            return Self::from_runs(offsets.iter().map(|offset| Run { offset: child.first + offset, len: child.size }));
        }
        Self::of(child.first, Shape::Index { offsets: offsets.into(), child: child.at(0) })
    }

    /// These runs in order.
    pub(crate) fn from_runs(pieces: impl IntoIterator<Item = Run>) -> Self {
        let mut runs = SmallVec::<[Run; 32]>::new();
        for piece in pieces.into_iter().filter(|piece| piece.len > 0) {
            match runs.last_mut() {
                Some(last) if last.offset + last.len as isize == piece.offset => last.len += piece.len,
                _ => runs.push(piece),
            }
        }
        Self::from_merged(&runs)
    }

    /// These runs, none of which continues the one before it.
    fn from_merged(runs: &[Run]) -> Self {
        let Some(&lead) = runs.first() else { return Self::default() };
        if runs.iter().all(|run| run.len == lead.len) {
            return Self::run(0, lead.len).indexed(runs.iter().map(|run| run.offset).collect());
        }
        let may_repeat = |&period: &usize| runs[period].len == lead.len && runs.len().is_multiple_of(period);
        for period in (2..=LONGEST_PERIOD.min(runs.len() / 2)).filter(may_repeat) {
            let stride = runs[period].offset - lead.offset;
            if runs.iter().zip(&runs[period..]).all(|(a, b)| a.len == b.len && b.offset - a.offset == stride) {
                return Self::from_merged(&runs[..period]).strided(runs.len() / period, stride);
            }
        }
        let size: usize = runs.iter().map(|run| run.len).sum();
        let is_long_enough = |&block: &usize| block.saturating_mul(EQUAL_BLOCK_ALLOWANCE * runs.len()) >= size;
        let common = || runs.iter().try_fold(0, |block, run| Some(gcd(block, run.len)).filter(is_long_enough));
        if let Some(block) = (runs.len() > FLATTEN_RUNS).then(common).flatten() {
            let blocks = |run: &Run| (run.offset - lead.offset..).step_by(block).take(run.len / block);
            let offsets = runs.iter().flat_map(blocks).collect();
            return Self::of(lead.offset, Shape::Index { offsets, child: Self::run(0, block) });
        }
        let offsets = runs.iter().map(|run| run.offset - lead.offset).collect();
        Self::of(lead.offset, Shape::Runs { offsets, ends: running_total(runs.iter().map(|run| run.len)) })
    }

    /// These layouts, one after another in the stream.
    pub(crate) fn concat(mut all: Vec<Self>) -> Self {
        all.retain(|part| part.size > 0);
        let mut parts = Vec::new();
        let small = |part: &Self| part.runs() <= FLATTEN_RUNS;
        let uniform = all.iter().all(|part| part.is_like(&all[0]));
        for group in all.chunk_by(|a, b| if small(a) && !uniform { small(b) } else { a.is_like(b) }) {
            parts.push(if small(&group[0]) && !uniform {
                Self::from_runs(group.iter().flat_map(Self::cursor))
            } else {
                group[0].clone().at(0).indexed(group.iter().map(|part| part.first).collect())
            });
        }
        if parts.len() <= 1 {
            return parts.pop().unwrap_or_default();
        }
        let first = parts[0].first;
        let ends = running_total(parts.iter().map(|part| part.size));
        let relative = |part: Self| {
            let offset = part.first - first;
            part.at(offset)
        };
        Self::of(first, Shape::Concat { parts: parts.into_iter().map(relative).collect(), ends })
    }

    /// Becomes what [`concat`](Self::concat) describes. Parts in ascending order are listed as they are, in the
    /// memory of the last such list if nothing else has it.
    #[inline]
    pub(crate) fn join<'a>(&mut self, parts: impl Iterator<Item = &'a Self> + Clone) {
        let parts = parts.filter(|part| part.size > 0);
        let first = parts.clone().next().map_or(0, |part| part.first);
        let (mut sum, mut count) = (Summary::default(), 0);
        for part in parts.clone() {
            if count > 0 && part.span().start - first < sum.high {
                return *self = Self::concat(parts.cloned().collect());
            }
            sum.add(part, -first);
            count += 1;
        }
        let (overlaps, Summary { size, low, high, end, runs, .. }) = (sum.overlaps(), sum);
        (self.first, self.size) = (first, size);
        if runs <= 1 || count == 1 {
            return self.node = parts.clone().next().and_then(|part| part.node.clone());
        }
        let relative = parts.map(|part| part.clone().shifted(-first));
        match self.node.as_mut().and_then(Arc::get_mut) {
            Some(Node { shape: Shape::Concat { parts, ends }, low: l, high: h, end: e, runs: r, overlaps: o })
                if parts.len() == count =>
            {
                let mut total = 0;
                for ((old, end), part) in parts.iter_mut().zip(ends).zip(relative) {
                    total += part.size;
                    (*old, *end) = (part, total);
                }
                (*l, *h, *e, *r, *o) = (low, high, end, runs, overlaps);
            }
            _ => {
                let parts: Box<[_]> = relative.collect();
                let shape = Shape::Concat { ends: running_total(parts.iter().map(|part| part.size)), parts };
                self.node = Some(Arc::new(Node { shape, low, high, end, runs, overlaps }));
            }
        }
    }

    /// Whether one is a clone of the other.
    #[inline]
    pub(crate) fn is_clone_of(&self, other: &Self) -> bool {
        let parts = |layout: &Self| (layout.first, layout.size, layout.node.as_ref().map(Arc::as_ptr));
        parts(self) == parts(other)
    }

    /// Whether the two are known to differ in position alone. Lists are compared by identity.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        let (Some(a), Some(b)) = (&self.node, &other.node) else {
            return self.size == other.size && self.node.is_none() && other.node.is_none();
        };
        match (&a.shape, &b.shape) {
            _ if Arc::ptr_eq(a, b) => true,
            (Shape::Stride { count, stride, child }, Shape::Stride { count: n, stride: step, child: twin }) => {
                count == n && stride == step && child.is_like(twin)
            }
            _ => false,
        }
    }

    /// Makes a node, and works out its bounds and runs once.
    fn of(first: isize, shape: Shape) -> Self {
        let mut sum = Summary::default();
        match &shape {
            Shape::Stride { count, stride, child } => {
                sum.add(child, 0);
                sum.add(child, (*count as isize - 1) * stride);
                sum.may_overlap = !child.is_known_disjoint() || stride.unsigned_abs() < child.span().len();
                sum.size = count * child.size;
                sum.runs = count * child.runs() - if child.end() == *stride { count - 1 } else { 0 };
            }
            Shape::Index { offsets, child } => offsets.iter().for_each(|&offset| sum.add(child, offset)),
            Shape::Runs { offsets, ends } => {
                offsets.iter().zip(ends).for_each(|(&offset, end)| sum.add(&Self::run(0, end - sum.size), offset));
            }
            Shape::Concat { parts, .. } => parts.iter().for_each(|part| sum.add(part, 0)),
        }
        let Summary { size, low, high, end, runs, .. } = sum;
        let node = (runs > 1).then(|| Arc::new(Node { shape, low, high, end, runs, overlaps: sum.overlaps() }));
        Self { first, size, node }
    }
}

#[derive(Clone, Copy, Default)]
struct Summary {
    size: usize,
    low: isize,
    high: isize,
    end: isize,
    runs: usize,
    /// It stays false while each part lies above all that came before, and is itself known not to overlap.
    may_overlap: bool,
}

impl Summary {
    /// The verdict on overlap, if it is known already.
    fn overlaps(&self) -> OnceLock<Option<bool>> {
        if self.may_overlap { OnceLock::new() } else { Some(false).into() }
    }

    #[inline]
    fn add(&mut self, part: &Layout, offset: isize) {
        let joins = self.size > 0 && self.end == offset + part.first;
        let span = part.span();
        self.may_overlap |= (self.size > 0 && offset + span.start < self.high) || !part.is_known_disjoint();
        self.runs += part.runs() - usize::from(joins);
        self.size += part.size;
        self.low = self.low.min(offset + span.start);
        self.high = self.high.max(offset + span.end);
        self.end = offset + part.end();
    }
}

/// How many of the leading offsets are a constant distance apart.
fn regular_prefix(offsets: &[isize]) -> usize {
    1 + offsets.windows(2).take_while(|pair| pair[1] - pair[0] == offsets[1] - offsets[0]).count()
}

fn running_total(sizes: impl Iterator<Item = usize>) -> Box<[usize]> {
    let mut total = 0;
    sizes
        .map(|size| {
            total += size;
            total
        })
        .collect()
}

fn gcd(a: usize, b: usize) -> usize {
    if a == 0 { b } else { gcd(b % a, a) }
}
