//! Whether a layout names some byte twice.
//!
//! In general this is as hard as subset sum, so the work has a budget. The layouts of real
//! programs are settled from their structure, at a cost that does not depend on their counts.

use std::ops::{ControlFlow, Range};

use super::{Layout, Run, Shape};
use crate::error::{Error, Result};

/// The most runs that are listed and sorted (16 bytes each), unless the description is as long.
const SORTED_RUNS: usize = 1 << 22;
/// The most pairs of pieces that are compared.
const COMPARISONS: usize = 1 << 22;

impl Layout {
    /// Whether some byte of memory is named twice. The answer is worked out once.
    ///
    /// This fails for a layout of millions of runs that interleave with no common stride.
    pub fn overlaps(&self) -> Result<bool> {
        let mut budget = COMPARISONS;
        self.verdict(&mut budget).ok_or_else(|| too_intricate(self.runs()))
    }

    /// Fails if it may not be written.
    #[inline(always)]
    pub(crate) fn check_disjoint(&self) -> Result<()> {
        // With a copy, the layout need not be in memory unless this is the first time.
        if self.is_known_disjoint() { Ok(()) } else { self.clone().find_disjoint() }
    }

    /// Whether it has been seen not to overlap. Parts that lie in ascending order show that as they are compiled.
    #[inline(always)]
    pub(super) fn is_known_disjoint(&self) -> bool {
        self.node.as_ref().is_none_or(|node| node.overlaps.get() == Some(&Some(false)))
    }

    #[cold]
    fn find_disjoint(self) -> Result<()> {
        if self.overlaps()? { Err(Error::Overlap) } else { Ok(()) }
    }

    /// Whether some byte is named by both layouts.
    pub(crate) fn meets(&self, other: &Self) -> Result<bool> {
        if self.size == 0 || other.size == 0 {
            return Ok(false);
        }
        let runs = self.runs().saturating_add(other.runs());
        if let Some(met) =
            meet(Piece::one(self, self.first), Piece::one(other, other.first), &mut runs.min(COMPARISONS))
        {
            return Ok(met);
        }
        if runs > SORTED_RUNS.max(4 * (self.listed() + other.listed())) {
            return Err(too_intricate(runs));
        }
        let (ours, theirs) = (self.sorted_runs(), other.sorted_runs());
        let (mut ours, mut theirs) = (ours.as_slice(), theirs.as_slice());
        while let ([a, after_a @ ..], [b, after_b @ ..]) = (ours, theirs) {
            match (a.offset + a.len as isize <= b.offset, b.offset + b.len as isize <= a.offset) {
                (true, _) => ours = after_a,
                (_, true) => theirs = after_b,
                _ => return Ok(true),
            }
        }
        Ok(false)
    }

    fn verdict(&self, budget: &mut usize) -> Option<bool> {
        let Some(node) = &self.node else { return Some(false) };
        *node.overlaps.get_or_init(|| {
            if self.size > self.span().len() {
                return Some(true);
            }
            let listed = match &node.shape {
                Shape::Index { offsets, .. } | Shape::Runs { offsets, .. } => offsets.len(),
                Shape::Stride { .. } => 0,
                Shape::Concat { parts, .. } => parts.iter().map(Layout::listed).sum(),
            };
            if node.runs > SORTED_RUNS.max(4 * listed) {
                return self.by_structure(&node.shape, budget);
            }
            // Sorting is sure to finish, so structure gets only as much work as sorting would take.
            let allowed = node.runs.min(*budget);
            let mut left = allowed;
            let verdict = self.by_structure(&node.shape, &mut left);
            *budget -= allowed - left;
            verdict.or_else(|| Some(self.by_sorting()))
        })
    }

    /// The length of the list at the top of this layout.
    fn listed(&self) -> usize {
        match self.shape() {
            Some(Shape::Index { offsets, .. } | Shape::Runs { offsets, .. }) => offsets.len(),
            _ => 1,
        }
    }

    pub(super) fn sorted_runs(&self) -> Vec<Run> {
        let mut runs = Vec::with_capacity(self.runs());
        self.cursor().each(|run| {
            runs.push(run);
            ControlFlow::Continue(())
        });
        runs.sort_unstable_by_key(|run| run.offset);
        runs
    }

    fn by_sorting(&self) -> bool {
        self.sorted_runs().windows(2).any(|pair| pair[0].offset + pair[0].len as isize > pair[1].offset)
    }

    fn by_structure(&self, shape: &Shape, budget: &mut usize) -> Option<bool> {
        match shape {
            Shape::Stride { .. } if self.strides_nest(budget) => Some(false),
            Shape::Stride { count, stride, child } => {
                // If any two copies meet, the first copy meets a later one.
                let later = Piece { at: *stride, count: count - 1, stride: *stride, child };
                Some(child.verdict(budget)? || meet(Piece::one(child, 0), later, budget)?)
            }
            Shape::Index { offsets, child } => Some(
                child.verdict(budget)?
                    || any_meet(offsets.iter().map(|&at| Piece::one(child, at)), offsets.len(), budget)?,
            ),
            Shape::Runs { .. } => Some(self.by_sorting()),
            Shape::Concat { parts, .. } => {
                for part in parts {
                    if part.verdict(budget)? {
                        return Some(true);
                    }
                }
                any_meet(parts.iter().map(|part| Piece::one(part, part.first)), parts.len(), budget)
            }
        }
    }

    /// Whether the nested strides, taken from the shortest, each step over all that came before,
    /// as those of an array do whatever the order of its axes.
    fn strides_nest(&self, budget: &mut usize) -> bool {
        let (mut axes, mut leaf) = (Vec::new(), self);
        while let Some(Shape::Stride { count, stride, child }) = leaf.shape() {
            axes.push((stride.unsigned_abs(), *count));
            leaf = child;
        }
        axes.sort_unstable();
        let grow = |span, &(stride, count): &(usize, usize)| (stride >= span).then(|| span + stride * (count - 1));
        axes.iter().try_fold(leaf.span().len(), grow).is_some() && leaf.verdict(budget) == Some(false)
    }
}

fn too_intricate(runs: usize) -> Error {
    Error::Datatype(format!(
        "cannot tell whether the layout overlaps: its {runs} runs interleave too intricately; split the message into several"
    ))
}

/// `count` copies of `child`, the first with its first byte at `at`.
#[derive(Clone, Copy)]
struct Piece<'a> {
    at: isize,
    count: usize,
    stride: isize,
    child: &'a Layout,
}

impl<'a> Piece<'a> {
    fn one(child: &'a Layout, at: isize) -> Self {
        Self { at, count: 1, stride: 0, child }
    }

    /// A lone strided child as its copies, and any copies from the lowest address up.
    fn opened(self) -> Self {
        let open = match self.child.shape() {
            Some(Shape::Stride { count, stride, child }) if self.count == 1 => {
                Self { at: self.at, count: *count, stride: *stride, child }
            }
            _ => self,
        };
        let lowest = open.at + (open.count as isize - 1) * open.stride.min(0);
        Self { at: lowest, stride: open.stride.abs(), ..open }
    }

    fn span(&self) -> Range<isize> {
        let (span, reach) = (self.child.span(), (self.count as isize - 1) * self.stride);
        self.at + (span.start - self.child.first) + reach.min(0)..self.at + (span.end - self.child.first) + reach.max(0)
    }

    fn is_run(&self) -> bool {
        self.count == 1 && self.child.shape().is_none()
    }

    fn copies(self, range: Range<usize>) -> Self {
        Self { at: self.at + range.start as isize * self.stride, count: range.len(), ..self }
    }
}

/// Whether any two of the pieces share a byte.
fn any_meet<'a>(pieces: impl Iterator<Item = Piece<'a>> + Clone, count: usize, budget: &mut usize) -> Option<bool> {
    if pieces.clone().zip(pieces.clone().skip(1)).all(|(a, b)| a.span().end <= b.span().start) {
        return Some(false);
    }
    let mut sorted = Vec::with_capacity(count);
    sorted.extend(pieces.map(|piece| (piece.span().start, piece.at, piece.child)));
    sorted.sort_unstable_by_key(|entry| entry.0);
    for (i, &(_, at, child)) in sorted.iter().enumerate() {
        let piece = Piece::one(child, at);
        for &(_, at, child) in sorted[i + 1..].iter().take_while(|later| later.0 < piece.span().end) {
            if meet(piece, Piece::one(child, at), budget)? {
                return Some(true);
            }
        }
    }
    Some(false)
}

/// Whether two pieces share a byte, or `None` if the budget runs out.
fn meet(a: Piece, b: Piece, budget: &mut usize) -> Option<bool> {
    *budget = budget.checked_sub(1)?;
    let (a, b) = (a.opened(), b.opened());
    let (span_a, span_b) = (a.span(), b.span());
    if span_a.end <= span_b.start || span_b.end <= span_a.start {
        return Some(false);
    }
    if a.is_run() && b.is_run() {
        return Some(true);
    }
    if a.count > 1 && b.count > 1 && a.stride == b.stride {
        // With one stride, every pair of copies is a shift of a pair that has a first copy in it.
        return Some(meet(a.copies(0..1), b, budget)? || meet(a, b.copies(0..1), budget)?);
    }
    let split_a = b.is_run() || (!a.is_run() && span_a.len() >= span_b.len());
    let (big, other) = if split_a { (a, b) } else { (b, a) };
    let mut any = |pieces: &mut dyn Iterator<Item = Piece>| {
        pieces.map(|piece| meet(piece, other, budget)).find(|met| *met != Some(false)).unwrap_or(Some(false))
    };
    match big.child.shape() {
        Some(Shape::Index { offsets, child }) if big.count == 1 => {
            any(&mut offsets.iter().map(|offset| Piece::one(child, big.at + offset)))
        }
        Some(Shape::Concat { parts, .. }) if big.count == 1 => {
            any(&mut parts.iter().map(|part| Piece::one(part, big.at + part.first)))
        }
        Some(Shape::Runs { .. }) if big.count == 1 => {
            for run in big.child.cursor() {
                let at = big.at + (run.offset - big.child.first);
                if meet(Piece::one(&Layout::run(0, run.len), at), other, budget)? {
                    return Some(true);
                }
            }
            Some(false)
        }
        _ => any(&mut [big.copies(0..big.count / 2), big.copies(big.count / 2..big.count)].into_iter()),
    }
}
