//! The cache lines in which one rank shows its posts on one board. It alone writes them.
//!
//! A post is a stamp and a payload, for a numbered round. A short payload shares its cell with the
//! round's number, and a longer one lies where the cell says. The lines carry the board's key for as
//! long as they and the payloads are good, so a reader looks at the key again after it has read.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::LINE;
use crate::memory::{Mapping, Word, fence};

/// A cell is used again after this many rounds.
pub(crate) const CELLS: u64 = 32;
/// A cell holds the round, the two words of the stamp, and a short payload.
const INLINE_AT: usize = 24;
pub(crate) const INLINE: usize = LINE - INLINE_AT;
/// The first line seldom changes, and the second has the count of rounds that the rank is done with.
const CELLS_AT: usize = 2 * LINE;
/// The low bits of a cell's first word say where the payload is.
const KINDS: u64 = 4;
const NO_KEY: u64 = 0;

/// Which call a post belongs to.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Stamp {
    pub digest: u64,
    pub signature: u64,
}

/// Where a post's bytes are.
#[derive(Clone, Copy)]
pub(crate) enum Post {
    /// In the cell.
    Inline,
    /// In one of the poster's slots, at this offset in the arena.
    Slot { offset: usize },
    /// In the poster's heap, which it keeps unchanged until every rank is done with the round.
    Lent { offset: usize, len: usize },
}

#[derive(Clone)]
pub(crate) struct Cells {
    pub mapping: Arc<Mapping>,
    pub at: usize,
    /// It is never `NO_KEY`.
    pub key: u64,
}

impl Cells {
    pub const BYTES: usize = CELLS_AT + CELLS as usize * LINE;

    /// The key, whether the owner has closed the board, and the offset of the next cells in its directory.
    #[inline]
    pub fn head_at(mapping: &Mapping, at: usize) -> &[Word; 3] {
        mapping.segment.words(at)
    }

    #[inline]
    fn head(&self) -> &[Word; 3] {
        Self::head_at(&self.mapping, self.at)
    }

    #[inline]
    fn count(&self) -> &Word {
        &self.mapping.segment.words::<1>(self.at + LINE)[0]
    }

    #[inline]
    pub fn cell_at(&self, round: u64) -> usize {
        self.at + CELLS_AT + (round % CELLS) as usize * LINE
    }

    #[inline]
    pub fn payload_at(&self, round: u64) -> usize {
        self.cell_at(round) + INLINE_AT
    }

    /// The key is in it, so that what an earlier board has left in the cells means nothing.
    #[inline]
    fn sequence(&self, round: u64) -> u64 {
        self.key.wrapping_add(round).wrapping_mul(KINDS)
    }

    /// Makes the lines this board's.
    pub fn open(&self) {
        self.head()[0].store(NO_KEY, Release);
        fence(SeqCst);
        self.count().store(0, Relaxed);
        self.head()[1].store(0, Relaxed);
        self.head()[0].store(self.key, Release);
    }

    /// The owner will read nothing more on this board. Its posts stay.
    pub fn close(&self) {
        self.head()[1].store(1, Release);
    }

    /// Takes back every post, so that their memory may be written at once. The lines may be another board's by now.
    pub fn revoke(&self) {
        let _ = self.head()[0].compare_exchange(self.key, NO_KEY, Release, Relaxed);
        fence(SeqCst);
    }

    /// Whether what has just been read from the owner's posts was still good.
    #[inline]
    pub fn held(&self) -> bool {
        fence(Acquire);
        self.head()[0].load(Acquire) == self.key
    }

    /// Whether the owner will read nothing more of the rounds before `round`, for any reason.
    pub fn is_past(&self, round: u64) -> bool {
        self.done() >= round || self.head()[1].load(Acquire) == 1 || !self.held()
    }

    #[inline]
    pub fn done(&self) -> u64 {
        self.count().load(Acquire)
    }

    #[inline]
    pub fn set_done(&self, round: u64) {
        self.count().store(round, Release);
    }

    /// A waiting reader takes the line away between any two stores, so they are made in one burst.
    #[inline(always)]
    pub fn fill(&self, round: u64, packed: &[u8; INLINE]) {
        let words =
            self.mapping.segment.words::<{ INLINE / 8 }>(self.payload_at(round)).iter().zip(packed.as_chunks().0);
        words.for_each(|(word, &bytes)| word.store(u64::from_ne_bytes(bytes), Relaxed));
    }

    #[inline(always)]
    pub fn publish(&self, round: u64, stamp: Stamp, post: Post) {
        let [sequence, digest, signature, at, length] = self.mapping.segment.words(self.cell_at(round));
        digest.store(stamp.digest, Relaxed);
        signature.store(stamp.signature, Relaxed);
        let kind = match post {
            Post::Inline => 1,
            Post::Slot { offset } => {
                at.store(offset as u64, Relaxed);
                2
            }
            Post::Lent { offset, len } => {
                at.store(offset as u64, Relaxed);
                length.store(len as u64, Relaxed);
                3
            }
        };
        sequence.store(self.sequence(round) + kind, Release);
    }

    /// The post of a round, once it is there.
    #[inline]
    pub fn peek(&self, round: u64) -> Option<(Stamp, Post)> {
        let [sequence, digest, signature, at, length] = self.mapping.segment.words(self.cell_at(round));
        let post = match sequence.load(Acquire).wrapping_sub(self.sequence(round)) {
            1 => Post::Inline,
            2 => Post::Slot { offset: at.load(Relaxed) as usize },
            3 => Post::Lent { offset: at.load(Relaxed) as usize, len: length.load(Relaxed) as usize },
            _ => return None,
        };
        let stamp = Stamp { digest: digest.load(Relaxed), signature: signature.load(Relaxed) };
        self.held().then_some((stamp, post))
    }
}
