//! Shared memory between the ranks of a node.

mod board;
mod latch;
mod link;
mod ring;
mod store_policy;
mod waker;

pub(crate) use self::board::{Board, Post, Stamp};
pub(crate) use self::latch::{Latch, Refusal};
pub(crate) use self::link::ShmLink;
pub(crate) use self::waker::Waker;

/// Words with different writers lie this far apart. CPUs fetch cache lines in pairs.
const LINE: usize = 128;

/// The slots that a rank writes in turn, on a node of this size with level-2 caches of `cache` bytes.
///
/// They come to twice that cache. A slot has then left its readers' caches by the time that it is
/// written again, which makes a message of 64 KiB up to three times as quick. On a large node the
/// other ranks' slots push it out, so 64 do.
pub(crate) fn slots_for(cache: usize, node_size: usize) -> usize {
    let most = if node_size <= 8 { 256 } else { 64 };
    (2 * cache / Board::SLOT).clamp(64, most)
}
