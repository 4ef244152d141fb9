//! The algorithms that send messages. Each posts the steps of a round, and then waits for them all.
//!
//! In their costs, p is the members, n the bytes, α the delay, β the time to send a byte and γ the time to reduce one. No
//! message takes up its link for less than the model's gap.

pub mod blocks;
pub mod bruck;
pub mod cascade;
pub mod chain;
pub mod columns;
pub mod direct;
pub mod doubling;
mod groups;
pub mod halving;
pub mod levels;
mod operands;
pub mod pairwise;
pub mod prefix;
pub mod relayed;
pub mod ring;
pub mod spread;
pub mod stream;
pub mod tree;
pub mod two_trees;

#[cfg(feature = "cli")]
pub(in crate::collective) use self::groups::widest_round;
use crate::collective::medium::{LAG, Network, Runner};
use crate::collective::pattern::{Grouping, Pattern, Priced, Problem};
use crate::collective::schedule::{Buf, Data, Pieces, Step};
use crate::collective::work::{Case, Duty, NEVER, Work, even_block};
use crate::error::Result;

/// 1, 2, 4 and so on.
fn powers_below(limit: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..limit.next_power_of_two().ilog2()).map(|exponent| 1 << exponent)
}
