//! Shared memory between the ranks of a node.

mod bell;
mod board;
mod courier;
mod latch;
mod link;
mod ring;

pub(crate) use self::bell::Bell;
pub(crate) use self::board::{Board, Post, Stamp};
pub(crate) use self::latch::{Latch, Refusal};
pub(crate) use self::link::ShmLink;

/// Words with different writers lie this far apart. CPUs fetch cache lines in pairs.
const LINE: usize = 128;
