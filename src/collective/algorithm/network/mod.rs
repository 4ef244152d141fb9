//! The algorithms that send messages. Each posts the steps of a round, and then waits for them all.

pub mod binomial;
pub mod bruck;
pub mod cascade;
pub mod chain;
pub mod direct;
pub mod dissemination;
pub mod doubling;
mod folded;
pub mod halving;
pub mod pairwise;
pub mod prefix;
pub mod relayed;
pub mod ring;
pub mod scatter_allgather;
pub mod stream;
pub mod subtrees;
pub mod tree;
pub mod two_trees;

use crate::collective::medium::{LAG, Network, Runner};
use crate::collective::schedule::{Buf, Data, Pieces, Step, share_start};
use crate::collective::work::{Case, Duty, NEVER, Work, even_block};
use crate::error::Result;

/// A team's ranks, counted from a root.
#[derive(Clone, Copy)]
struct Circle {
    /// This rank's place, where the root's is 0.
    place: usize,
    size: usize,
    root: usize,
}

impl Circle {
    fn new(runner: &Runner<'_, impl Network>, root: usize) -> Self {
        Self { place: (runner.rank() + runner.size() - root) % runner.size(), size: runner.size(), root }
    }

    /// The rank at a place, which may be past the end.
    fn rank(self, place: usize) -> usize {
        (place + self.root) % self.size
    }

    /// In a binomial tree, the places from this one on that are in its subtree, rounded up to a
    /// power of two. Its parent is that far before it, and its children at each lesser power after it.
    fn reach(self) -> usize {
        if self.place == 0 { self.size.next_power_of_two() } else { 1 << self.place.trailing_zeros() }
    }

    /// The distance to each child, the largest subtree first.
    fn children(self) -> impl Iterator<Item = usize> {
        powers_below(self.reach()).rev().filter(move |distance| self.place + distance < self.size)
    }
}

/// 1, 2, 4 and so on.
fn powers_below(limit: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..limit.next_power_of_two().ilog2()).map(|exponent| 1 << exponent)
}
