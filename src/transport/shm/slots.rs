//! A ring of slots for long posts. It belongs to the rank, and serves one board at a time.

use std::collections::VecDeque;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::arena::Arena;
use super::cells::CELLS;
use super::roster::Roster;
use super::store_policy::StorePolicy;
use crate::error::Result;
use crate::memory::Mapping;

pub(crate) const SLOT: usize = 16 << 10;
/// A post takes one, two or four slots.
pub(crate) const LONGEST_POST: usize = 4 * SLOT;
pub(super) const FEWEST_SLOTS: usize = 32;
/// The posts that any ring has room for at once. An algorithm must not need more.
#[cfg(feature = "cli")]
pub(crate) const FEWEST_POSTS: u64 = (FEWEST_SLOTS * SLOT / LONGEST_POST - 1) as u64;

/// The slots that a rank writes in turn.
///
/// Where cores may not share a cache, a slot should have left its readers' level-2 caches by the time that it is written
/// again. On Zen 3, whose cache holds 32 slots, that makes a message of 64 KiB up to three times as quick. Zen 5 has twice
/// that cache, but a longer ring makes a bcast of 128 KiB a fifth slower there.
pub(crate) fn slots_in_ring() -> usize {
    if crate::isa::has_one_last_cache() { FEWEST_SLOTS } else { 2 * FEWEST_SLOTS }
}

/// The slots of the longest post that has at most `len` bytes, or one.
pub(crate) fn width_for(len: usize) -> usize {
    1 << (len.clamp(SLOT, LONGEST_POST) / SLOT).ilog2()
}

pub(super) struct Slots {
    pub mapping: Arc<Mapping>,
    /// Where the first lies in the mapping, and in the arena.
    pub at: usize,
    pub offset: usize,
    /// A power of two.
    count: u64,
    /// How many have been claimed in all.
    claimed: u64,
    /// The latest posts of the owner: each one's round, and what `claimed` was at its start.
    posts: VecDeque<(u64, u64)>,
    /// The board whose posts are in the ring, and the round before which those lie.
    pub owner: Arc<Roster>,
    pub until: u64,
    pub policy: StorePolicy,
    is_populated: bool,
}

impl Slots {
    pub fn new(arena: &Arena, count: usize, owner: Arc<Roster>) -> Result<Box<Self>> {
        let count = count.next_power_of_two();
        let offset = arena.take(count * SLOT)?;
        let ((mapping, at), posts) = (arena.locate(offset)?, VecDeque::with_capacity(CELLS as usize));
        let (mapping, count, (claimed, until, policy, is_populated)) =
            (mapping.clone(), count as u64, Default::default());
        Ok(Box::new(Self { mapping, at, offset, count, claimed, posts, owner, until, policy, is_populated }))
    }

    /// The last owner's posts have all been read, or taken back.
    pub fn let_to(&mut self, owner: &Arc<Roster>) {
        (self.owner, self.until) = (owner.clone(), 0);
        self.posts.clear();
    }

    /// The slot that the next short post would take.
    #[inline]
    pub fn next(&self) -> usize {
        (self.claimed & (self.count - 1)) as usize
    }

    /// Returns the first slot of a post, and the round that its readers have to reach before it is written.
    #[inline]
    pub fn claim(&mut self, round: u64, len: usize) -> (usize, u64) {
        assert!(len <= LONGEST_POST);
        // A fault for each page would make the whole first lap of long posts three times as slow.
        if len >= SLOT && !std::mem::replace(&mut self.is_populated, true) {
            self.mapping.segment.populate(self.at, self.count as usize * SLOT);
        }
        let width = len.div_ceil(SLOT).next_power_of_two() as u64;
        let (start, mut needed) = ((self.claimed + width - 1) & !(width - 1), 0);
        (self.claimed, self.until) = (start + width, self.until.max(round + 1));
        while let Some(&(old, from)) = self.posts.front()
            && (from + self.count < self.claimed || self.posts.len() == CELLS as usize)
        {
            needed = needed.max(old + 1);
            self.posts.pop_front();
        }
        self.posts.push_back((round, start));
        ((start & (self.count - 1)) as usize, needed)
    }
}

/// Where a ring lies between calls. Whoever has taken it puts it back, which is a plain store: a
/// locked instruction would wait for the post that has just been written.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct FreeList(AtomicPtr<Slots>);

impl FreeList {
    #[inline]
    pub fn take(&self) -> Option<Box<Slots>> {
        let slots = self.0.swap(null_mut(), Acquire);
        // SAFETY: it is a box that was put here, and the swap has given it to this thread alone.
        (!slots.is_null()).then(|| unsafe { Box::from_raw(slots) })
    }

    #[inline]
    pub fn put(&self, slots: Box<Slots>) {
        self.0.store(Box::into_raw(slots), Release);
    }
}

impl Drop for FreeList {
    fn drop(&mut self) {
        self.take();
    }
}
