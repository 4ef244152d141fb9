//! Allreduce by recursive multiplying, and reduce up a tree of the same [levels](super::levels). Every round carries the
//! whole message. They win on short messages, and keep rank order.
//!
//! Cost, at radix k: log p / log k rounds of α + (k - 1) (nβ + nγ).

pub use super::levels::run;
use super::*;

pub fn cost(case: &Case) -> Priced {
    case.search(|problem| levels::patterns(problem).map(|it| Pattern { piece: usize::MAX, ..it }), levels::cost)
}
