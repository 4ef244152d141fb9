//! A ring of packets with one writer and one reader.
//!
//! Each packet takes a cell, which starts with its sequence number and also holds the header and a short payload. So a
//! small packet costs the reader one miss. A longer payload takes the next slot as well. The reader's counts have their
//! own line, which the writer looks at only when the ring seems full.

use std::sync::atomic::Ordering::{Acquire, Release};

use super::LINE;
use super::store_policy::StorePolicy;
use crate::isa::{prefetch, prefetch_to_write};
use crate::memory::{Segment, Word};
use crate::transport::Header;

pub(crate) const CAPACITY: usize = 16 << 10;
/// The line more keeps the slots' first lines out of each other's cache sets.
const SLOT: usize = LINE + CAPACITY;
const CELLS: u64 = 64;
/// The reader's counts come first, and then the writer's count of recalls and the word of a barred reader.
const CELLS_AT: usize = 2 * LINE;
const SLOTS_AT: usize = CELLS_AT + CELLS as usize * LINE;
/// In a cell, the header follows the word with the sequence number.
const HEADER_AT: usize = 8;
/// The sequence number has the upper bits of a cell's first word, and the length the lower.
const LEN_BITS: u32 = 16;
/// Past this much of a payload, the processor has seen the pattern.
const PREFETCHED: usize = 1 << 10;
/// The most cells that a writer takes ahead of time.
const LONGEST_BURST: u64 = 16;

pub(crate) fn bytes_for(slots: usize) -> usize {
    SLOTS_AT + slots * SLOT
}

/// One end of a ring. Each ring has one end that only writes and one that only reads.
pub(crate) struct Ring {
    segment: Segment,
    slots: usize,
    /// The cells and the slots that have been written or read, and the index of the next slot.
    counts: [u64; 2],
    slot: usize,
    /// For the writer, the reader's counts when last seen.
    seen: [u64; 2],
    policy: StorePolicy,
    /// For the writer, the number of its latest burst of packets, and the count of cells before that.
    burst: (u32, u64),
}

#[inline]
fn takes_slot(len: usize) -> bool {
    HEADER_AT + Header::LONG + len > LINE
}

impl Ring {
    pub fn new(segment: Segment) -> Self {
        let (slots, (counts, slot, seen, policy, burst)) = ((segment.len() - SLOTS_AT) / SLOT, Default::default());
        Self { segment, slots, counts, slot, seen, policy, burst }
    }

    /// How often the writer has recalled what it had lent to the reader.
    pub fn recalls(&self) -> &Word {
        &self.segment.words::<1>(LINE)[0]
    }

    /// The reader's process id, once it has been kept from reading a loan. It is 0 until then.
    pub fn barred(&self) -> &Word {
        &self.segment.words::<2>(LINE)[1]
    }

    #[inline]
    fn cell_at(&self) -> usize {
        CELLS_AT + (self.counts[0] % CELLS) as usize * LINE
    }

    #[inline]
    fn next_slot(&self) -> *mut u8 {
        self.segment.as_ptr().wrapping_add(SLOTS_AT + self.slot * SLOT)
    }

    #[inline]
    fn payload(&self, header: &Header, len: usize) -> *mut u8 {
        match takes_slot(len) {
            true => self.next_slot(),
            false => self.segment.as_ptr().wrapping_add(self.cell_at() + HEADER_AT + header.size()),
        }
    }

    #[inline]
    fn step(&mut self, len: usize) {
        self.counts[0] += 1;
        if takes_slot(len) {
            (self.counts[1], self.slot) =
                (self.counts[1] + 1, if self.slot + 1 == self.slots { 0 } else { self.slot + 1 });
        }
    }

    #[inline]
    fn is_full(&self, len: usize) -> bool {
        self.counts[0] - self.seen[0] == CELLS
            || (takes_slot(len) && self.counts[1] - self.seen[1] == self.slots as u64)
    }

    #[inline]
    pub fn try_write(&mut self, header: &Header, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        assert!(len <= CAPACITY);
        if self.is_full(len) {
            self.seen = self.segment.words::<2>(0).each_ref().map(|count| count.load(Acquire));
            if self.is_full(len) {
                return false;
            }
        }
        // SAFETY: the payload lies in the cell or the slot, which the reader has given back.
        let room = unsafe { std::slice::from_raw_parts_mut(self.payload(header, len), len) };
        self.policy.deliver(self.slot, room, None, fill);
        let to = self.segment.as_ptr().wrapping_add(self.cell_at() + HEADER_AT).cast::<u64>();
        // SAFETY: the cell has room for a header. A wider load would have to wait for the stores that made this one.
        let copy = |word: usize| unsafe { to.add(word).write((&raw const header.0[word]).read_volatile()) };
        (0..Header::SHORT / 8).for_each(copy);
        if header.short_len().is_none() {
            (Header::SHORT / 8..Header::LONG / 8).for_each(copy);
        }
        self.segment.words::<1>(self.cell_at())[0].store((self.counts[0] + 1) << LEN_BITS | len as u64, Release);
        self.step(len);
        true
    }

    /// At the start of a new `burst`, starts to take from the reader as many cells as the last one filled. Otherwise each
    /// send would wait for its own cache miss, as its caller next takes a lock.
    #[inline]
    pub fn get_ready_for_burst(&mut self, burst: u32) {
        if burst != self.burst.0 {
            let (first, before) = (self.counts[0], std::mem::replace(&mut self.burst, (burst, self.counts[0])).1);
            for cell in first + 1..first + (first - before).min(LONGEST_BURST) {
                prefetch_to_write(self.segment.as_ptr().wrapping_add(CELLS_AT + (cell % CELLS) as usize * LINE));
            }
        }
    }

    /// Starts to take the lines of the next slot from the reader, for a payload of this length.
    #[inline]
    pub fn get_ready_for(&self, len: usize) {
        if takes_slot(len) && !self.is_full(len) {
            (0..len).step_by(LINE / 2).for_each(|at| prefetch_to_write(self.next_slot().wrapping_add(at)));
        }
    }

    /// Hands the next packet to `take`, if there is one.
    #[inline]
    pub fn try_read(&mut self, take: impl FnOnce(&Header, &[u8])) -> bool {
        let (at, cell) = (self.cell_at(), self.segment.as_ptr().wrapping_add(self.cell_at()));
        let len = self.segment.words::<1>(at)[0].load(Acquire).wrapping_sub((self.counts[0] + 1) << LEN_BITS) as usize;
        if len > CAPACITY {
            return false;
        }
        // These misses then pass while the message is matched.
        prefetch(cell.wrapping_add(LINE));
        if takes_slot(len) {
            (0..len.min(PREFETCHED)).step_by(LINE / 2).for_each(|at| prefetch(self.next_slot().wrapping_add(at)));
        }
        // SAFETY: both lie in the cell or the slot, which the writer leaves alone until it is given back.
        unsafe {
            let header = &*cell.add(HEADER_AT).cast();
            take(header, std::slice::from_raw_parts(self.payload(header, len), len))
        };
        self.step(len);
        self.segment.words::<2>(0).iter().zip(self.counts).for_each(|(word, count)| word.store(count, Release));
        true
    }
}
