//! The shared memory on which a communicator's ranks of one node run their collectives.
//!
//! Collectives go in numbered rounds, which every rank counts alike. In a round a rank may post
//! once, and any rank may read that post. Each rank has a ring of cells that it alone writes, a
//! ring of at least as many slots, and a count of the rounds that it is done with. A cell is written again
//! only when every rank is done with its last round.
//!
//! Nothing here waits: callers poll.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::store_policy::{StorePolicy, claim};
use super::{LINE, Waker};
use crate::convertor::Place;
use crate::datatype::Region;
use crate::memory::{Segment, Word, fence};

const CELLS: u64 = 64;
const SLOT: usize = 16 << 10;
/// A cell holds the round, the two words of the stamp, and a short payload.
const INLINE_AT: usize = 24;
const INLINE: usize = LINE - INLINE_AT;
/// After a post of up to this many bytes, the lines of the next are fetched ahead.
const CLAIMED: usize = 1 << 10;
/// Set beside the round when the payload is an offset and a length in the rank's heap.
const LENT: u64 = 1 << 63;

const CELLS_AT: usize = 2 * LINE;
const SLOTS_AT: usize = (CELLS_AT + CELLS as usize * LINE).next_multiple_of(4096);

/// Which call a post belongs to.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Stamp {
    pub digest: u64,
    pub signature: u64,
}

/// Where a post's bytes are.
#[derive(Clone, Copy)]
pub(crate) enum Post {
    /// In the board.
    Copied,
    /// In the poster's heap, which it keeps unchanged until every rank is done with the round.
    Lent { offset: usize, len: usize },
}

pub(crate) struct Board {
    segment: Segment,
    region: Region,
    waker: Arc<Waker>,
    policy: StorePolicy,
    pub me: usize,
    pub size: usize,
    /// A rank's slots, which are a power of two, and all its bytes.
    slots: u64,
    per_rank: usize,
    next: u64,
    /// Every other rank was done with the rounds before this when last looked at.
    all_done: u64,
    /// The rounds before this may have lent memory in them.
    lent_until: u64,
}

impl Board {
    /// The bytes of one round. A post may take several consecutive rounds.
    pub const SLOT: usize = SLOT;

    /// The length of the segment for `size` ranks with this many slots each.
    pub fn bytes_for(size: usize, slots: usize) -> usize {
        size * (SLOTS_AT + slots.next_power_of_two().max(CELLS as usize) * SLOT)
    }

    pub fn new(segment: Segment, me: usize, size: usize, waker: Arc<Waker>) -> Self {
        // SAFETY: the region is only lent out with the board borrowed, and the rounds are the protocol.
        let region = unsafe { segment.region() };
        let per_rank = segment.len() / size;
        Self {
            size,
            slots: ((per_rank - SLOTS_AT) / SLOT) as u64,
            per_rank,
            segment,
            region,
            waker,
            policy: StorePolicy::default(),
            me,
            next: 0,
            all_done: 0,
            lent_until: 0,
        }
    }

    /// The round at which a call with posts of `width` rounds starts. Its slots never wrap around.
    #[inline]
    pub fn first_round(&self, width: u64) -> u64 {
        debug_assert!(width.is_power_of_two() && width <= CELLS / 8);
        (self.next + width - 1) & !(width - 1)
    }

    /// A rank that is not yet done with the rounds before `round`.
    #[inline]
    pub fn laggard(&mut self, round: u64) -> Option<usize> {
        if self.all_done >= round {
            return None;
        }
        let others = (0..self.size).filter(|&rank| rank != self.me);
        let (done, slowest) = others.map(|rank| (self.count_of(rank).load(Acquire), rank)).min()?;
        self.all_done = done;
        (done < round).then_some(slowest)
    }

    /// What [`laggard`](Self::laggard) has to pass before a post may end at round `end`.
    #[inline]
    pub fn room_for(end: u64) -> u64 {
        end.saturating_sub(CELLS)
    }

    /// The place of a rank's post of `len` bytes.
    #[inline]
    pub fn place(&self, rank: usize, round: u64, len: usize) -> Place<'_> {
        if len <= INLINE { (&self.region, self.cell_offset(rank, round) + INLINE_AT) } else { self.slot(rank, round) }
    }

    /// The place of a long post, and of any that [`post_in_slot`](Self::post_in_slot) has made.
    #[inline]
    pub fn slot(&self, rank: usize, round: u64) -> Place<'_> {
        (&self.region, rank * self.per_rank + SLOTS_AT + self.slot_index(round) * SLOT)
    }

    /// Publishes `len` bytes that `fill` writes, for readers that do not know how many they are.
    #[inline]
    pub fn post_in_slot(&mut self, round: u64, stamp: Stamp, len: usize, fill: impl FnOnce(&mut [u8])) {
        self.deliver(round, len, None, fill);
        self.publish(round, stamp, Post::Copied);
    }

    /// `source` has the bytes if they are one run.
    #[inline]
    fn deliver(&mut self, round: u64, len: usize, source: Option<&[u8]>, fill: impl FnOnce(&mut [u8])) {
        let at = self.slot(self.me, round).1;
        assert!(at + len <= self.segment.len());
        // SAFETY: the slot lies in the board, and no rank reads it until it is published.
        let slot = unsafe { std::slice::from_raw_parts_mut(self.segment.as_ptr().add(at), len) };
        self.policy.deliver(self.slot_index(round), slot, source, fill);
    }

    /// Packs `range` of a region into this rank's place for a round, and publishes it.
    #[inline]
    pub fn post(&mut self, round: u64, stamp: Stamp, from: &Region, range: Range<usize>) {
        let run = from.as_run(range.clone()).filter(|_| range.len() > INLINE);
        // SAFETY: it is a run of the region, and not an empty one, which may have no address.
        let run = run.map(|run| unsafe { std::slice::from_raw_parts(run, range.len()) });
        self.post_with(round, stamp, range.len(), run, |room| from.pack(range.start, room));
    }

    /// The same for `len` bytes that `fill` writes. `source` has them if they are one run.
    #[inline]
    pub fn post_with(
        &mut self,
        round: u64,
        stamp: Stamp,
        len: usize,
        source: Option<&[u8]>,
        fill: impl FnOnce(&mut [u8]),
    ) {
        if len <= INLINE {
            // A waiting reader takes the line away between any two stores, so they are made in one burst.
            let mut packed = [0; INLINE];
            fill(&mut packed[..len]);
            let words = self
                .segment
                .words::<{ INLINE / 8 }>(self.place(self.me, round, len).1)
                .iter()
                .zip(packed.as_chunks().0);
            words.take(len.div_ceil(8)).for_each(|(word, &bytes)| word.store(u64::from_ne_bytes(bytes), Relaxed));
        } else {
            self.deliver(round, len, source, fill);
        }
        self.publish(round, stamp, Post::Copied);
        // The next post is likely to be like this one.
        let base = self.segment.as_ptr();
        claim(base.wrapping_add(self.cell_offset(self.me, round + 1)));
        if (INLINE + 1..=CLAIMED).contains(&len) {
            let next = self.place(self.me, round + 1, len).1;
            (next..next + len).step_by(64).for_each(|line| claim(base.wrapping_add(line)));
        }
    }

    /// Shows the others what has been put in this rank's place, or where in its heap to look.
    #[inline]
    pub fn publish(&mut self, round: u64, stamp: Stamp, post: Post) {
        if matches!(post, Post::Lent { .. }) {
            self.lent_until = round + 1;
        }
        let [sequence, digest, signature, rest @ ..] = self.cell(self.me, round);
        digest.store(stamp.digest, Relaxed);
        signature.store(stamp.signature, Relaxed);
        let flag = match post {
            Post::Copied => 0,
            Post::Lent { offset, len } => {
                rest[0].store(offset as u64, Relaxed);
                rest[1].store(len as u64, Relaxed);
                LENT
            }
        };
        sequence.store((round + 1) | flag, Release);
        self.waker.wake();
    }

    /// A rank's post, once it is there.
    #[inline]
    pub fn peek(&self, rank: usize, round: u64) -> Option<(Stamp, Post)> {
        let [sequence, digest, signature, offset, len] = self.cell(rank, round);
        let sequence = sequence.load(Acquire);
        (sequence & !LENT == round + 1).then(|| {
            let lent = || Post::Lent { offset: offset.load(Relaxed) as usize, len: len.load(Relaxed) as usize };
            let stamp = Stamp { digest: digest.load(Relaxed), signature: signature.load(Relaxed) };
            (stamp, if sequence & LENT == 0 { Post::Copied } else { lent() })
        })
    }

    /// This rank will read nothing more of the rounds before `round`.
    #[inline]
    pub fn done_until(&mut self, round: u64) {
        self.next = round;
        self.count_of(self.me).store(round, Release);
        self.waker.wake();
    }

    /// What [`laggard`](Self::laggard) has to pass before this rank's memory is its own again.
    #[inline]
    pub fn lent_until(&self) -> u64 {
        self.lent_until
    }

    /// Whether what has just been read from a rank's heap was still on loan.
    pub fn loan_held(&self, rank: usize) -> bool {
        fence(Acquire);
        self.revoked(rank).load(Relaxed) == 0
    }

    #[inline]
    fn count_of(&self, rank: usize) -> &Word {
        &self.segment.words::<1>(rank * self.per_rank)[0]
    }

    fn revoked(&self, rank: usize) -> &Word {
        &self.segment.words::<1>(rank * self.per_rank + LINE)[0]
    }

    #[inline]
    fn slot_index(&self, round: u64) -> usize {
        (round & (self.slots - 1)) as usize
    }

    #[inline]
    fn cell_offset(&self, rank: usize, round: u64) -> usize {
        rank * self.per_rank + CELLS_AT + (round % CELLS) as usize * LINE
    }

    #[inline]
    fn cell(&self, rank: usize, round: u64) -> &[Word; 5] {
        self.segment.words(self.cell_offset(rank, round))
    }
}

/// A call that fails drops the board before it returns, and so takes back what it has lent.
impl Drop for Board {
    fn drop(&mut self) {
        if self.all_done < self.lent_until {
            self.revoked(self.me).store(1, Relaxed);
            fence(SeqCst);
        }
    }
}
