//! A ring of packets with one writer and one reader.
//!
//! A slot starts with its sequence number, in the cache line that also holds the header and the
//! first bytes, so a small packet costs the reader one miss. The reader's count has its own line,
//! which the writer looks at only when the ring seems full.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::LINE;
use super::store_policy::StorePolicy;
use crate::isa::prefetch_to_write;
use crate::memory::Segment;
use crate::transport::{Fill, HEADER, Header};

pub(crate) const CAPACITY: usize = 16 << 10;
const SLOT: usize = LINE + CAPACITY;
/// The sequence number has the upper bits of a slot's first word, and the length the lower.
const LEN_BITS: u32 = 16;

pub(crate) fn bytes_for(slots: usize) -> usize {
    LINE + slots * SLOT
}

/// One end of a ring. Each ring has one end that only writes and one that only reads.
pub(crate) struct Ring {
    segment: Segment,
    slots: u64,
    /// The packets written or read, and where the next one's slot is.
    count: u64,
    at: usize,
    /// For the writer, the reader's count when last seen.
    seen: u64,
    policy: StorePolicy,
}

/// A short payload follows the header. A long one starts on a line of its own.
fn payload_offset(len: usize) -> usize {
    if 8 + HEADER + len <= LINE { 8 + HEADER } else { LINE }
}

impl Ring {
    pub fn new(segment: Segment) -> Self {
        Self {
            slots: ((segment.len() - LINE) / SLOT) as u64,
            segment,
            count: 0,
            at: LINE,
            seen: 0,
            policy: StorePolicy::default(),
        }
    }

    fn step(&mut self) {
        self.count += 1;
        self.at = if self.at + 2 * SLOT > self.segment.len() { LINE } else { self.at + SLOT };
    }

    #[inline(always)]
    pub fn try_write(&mut self, header: &Header, len: usize, fill: Fill) -> bool {
        assert!(len <= CAPACITY);
        if self.count - self.seen == self.slots {
            self.seen = self.segment.words::<1>(0)[0].load(Acquire);
            if self.count - self.seen == self.slots {
                return false;
            }
        }
        // SAFETY: the payload lies in the slot, which the reader has given back.
        let slot =
            unsafe { std::slice::from_raw_parts_mut(self.segment.as_ptr().add(self.at + payload_offset(len)), len) };
        self.policy.deliver(self.at / SLOT, slot, None, fill);
        let [first, rest @ ..] = self.segment.words::<{ 1 + HEADER / 8 }>(self.at);
        rest.iter()
            .zip(bytemuck::cast::<_, [u64; HEADER / 8]>(*header))
            .for_each(|(word, value)| word.store(value, Relaxed));
        first.store((self.count + 1) << LEN_BITS | len as u64, Release);
        self.step();
        prefetch_to_write(self.segment.as_ptr().wrapping_add(self.at));
        true
    }

    /// Hands the next packet to `take`, if there is one.
    #[inline]
    pub fn try_read(&mut self, take: impl FnOnce(Header, &[u8])) -> bool {
        let [first, rest @ ..] = self.segment.words::<{ 1 + HEADER / 8 }>(self.at);
        let len = first.load(Acquire).wrapping_sub((self.count + 1) << LEN_BITS) as usize;
        if len > CAPACITY {
            return false;
        }
        // SAFETY: the payload lies in the slot, which the writer leaves alone until it is given back.
        let payload =
            unsafe { std::slice::from_raw_parts(self.segment.as_ptr().add(self.at + payload_offset(len)), len) };
        take(bytemuck::cast(rest.each_ref().map(|word| word.load(Relaxed))), payload);
        self.step();
        self.segment.words::<1>(0)[0].store(self.count, Release);
        true
    }
}
