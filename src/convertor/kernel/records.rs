//! Copies small records whole, one after another, so that fetching the next overlaps with copying this one.
//! The contract is in the parent module.

use std::ops::ControlFlow;
use std::ptr::copy_nonoverlapping;

use super::Axis;
use crate::layout::Layout;

/// The lengths of the moves that make up a record.
const WIDTHS: [usize; 4] = [16, 8, 4, 1];
/// There is a loop for each mix of up to this many moves of each width.
const MOST: usize = 2;

/// For each width, the offsets of its moves at the destination and at the source.
type Moves = [[(isize, isize); MOST]; WIDTHS.len()];

/// Copies each of the items along an axis, or returns `false` if they take too many moves.
pub(in crate::convertor) unsafe fn copy(to: *mut u8, from: *const u8, axis: Axis, item: &Layout, packs: bool) -> bool {
    let (mut moves, mut counts, mut packed, mut fits) = (Moves::default(), [0; WIDTHS.len()], 0, true);
    item.cursor().each(|run| {
        let mut done = 0;
        while fits && done < run.len {
            // The last move of a run may go over bytes that an earlier one has copied.
            let left = run.len - done;
            let covering = WIDTHS.iter().rposition(|&width| left <= width && width <= run.len);
            let class = covering.or_else(|| WIDTHS.iter().position(|&width| width <= left)).unwrap_or(WIDTHS.len() - 1);
            let at = done.min(run.len - WIDTHS[class]) as isize;
            fits = counts[class] < MOST;
            if fits {
                let (in_stream, in_memory) = (packed + at, run.offset + at);
                moves[class][counts[class]] = if packs { (in_stream, in_memory) } else { (in_memory, in_stream) };
                (counts[class], done) = (counts[class] + 1, done + WIDTHS[class]);
            }
        }
        packed += run.len as isize;
        if fits { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    macro_rules! choose {
        ([$($chosen:literal)*]) => { each::<$($chosen),*> };
        ([$($chosen:literal)*] $class:literal $($rest:literal)*) => {
            match counts[$class] {
                0 => choose!([$($chosen)* 0] $($rest)*),
                1 => choose!([$($chosen)* 1] $($rest)*),
                _ => choose!([$($chosen)* 2] $($rest)*),
            }
        };
    }
    if fits {
        let kernel: unsafe fn(*mut u8, *const u8, Axis, &Moves) = choose!([] 0 1 2 3);
        // SAFETY: each move lies within a run of the item.
        unsafe { kernel(to, from, axis, &moves) };
    }
    fits
}

unsafe fn each<const A: usize, const B: usize, const C: usize, const D: usize>(
    mut to: *mut u8,
    mut from: *const u8,
    axis: Axis,
    &moves: &Moves,
) {
    for _ in 0..axis.count {
        macro_rules! make {
            ($($class:literal $count:ident)*) => {$(
                for nth in 0..MOST {
                    if nth < $count {
                        let (there, here) = moves[$class][nth];
                        // SAFETY: the caller vouches for the moves.
                        unsafe { copy_nonoverlapping(from.wrapping_offset(here), to.wrapping_offset(there), WIDTHS[$class]) };
                    }
                }
            )*};
        }
        make!(0 A 1 B 2 C 3 D);
        (to, from) = (to.wrapping_offset(axis.to), from.wrapping_offset(axis.from));
        // It keeps the compiler from unrolling 81 loops, to no gain.
        std::hint::black_box(());
    }
}
