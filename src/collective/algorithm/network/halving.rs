//! Allreduce as a reduce-scatter and an allgather, and reduce and bcast likewise, through [levels](super::levels) of which
//! the first ones split the message. They win on medium messages, and keep rank order. At radix 2 this is Rabenseifner's.
//!
//! Cost, with one round of all members: 2α + 2nβ + nγ. In pieces, a reduce or a bcast comes down to 2α + nβ and one piece.

use super::groups::Groups;
pub use super::levels::run;
use super::*;

/// The counts of pieces that are tried.
const PIECES: [usize; 10] = [1, 2, 3, 4, 5, 6, 8, 12, 16, 32];

fn patterns(problem: Problem) -> impl Iterator<Item = Pattern> {
    levels::patterns(problem).flat_map(move |pattern| {
        let groups = Groups::new(problem.team, pattern);
        let (widest, full) = (groups.widths(0)[0], problem.full_messages(problem.len));
        // With one slice fewer than members, a root holds none.
        let spared = widest - usize::from(problem.task != Duty::Allreduce);
        let mut slices = vec![widest, spared, full.min(spared), 1];
        slices.retain(|&slices| slices > 0 && (slices > 1 || problem.size > 2));
        slices.dedup();
        // Splitting a later round and not the one after it only pays at the last two.
        let splits = (1..=groups.rounds).filter(move |&splits| splits <= 2 || splits + 2 > groups.rounds);
        slices.into_iter().flat_map(move |slices| {
            let mut most = if problem.size > 2 { 2 * full / slices } else { 1 };
            // Only an announced message is cut across verbs rails and needs no copy, so one that is stays so.
            if problem.net.is_striped && problem.len / slices > problem.net.eager {
                most = most.min(problem.len / slices / (2 * problem.net.eager));
            }
            let counts = PIECES.into_iter().take_while(move |&count| count <= most.max(1));
            let lens =
                counts.map(
                    move |count| if count == 1 { usize::MAX } else { problem.len.div_ceil(count).next_multiple_of(64) },
                );
            let splits = splits.clone();
            lens.flat_map(move |piece| {
                splits.clone().map(move |splits| Pattern {
                    splits: splits as u8,
                    slices: slices as u32,
                    piece,
                    ..pattern
                })
            })
        })
    })
}

pub fn cost(case: &Case) -> Priced {
    case.search(patterns, levels::cost)
}
