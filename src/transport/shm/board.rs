//! The shared memory on which a team of one node's ranks runs its collectives.
//!
//! Collectives go in numbered rounds, which every member counts alike. In a round a member may post
//! once, and any may read that post. A post's cell and slots are written again only when every
//! member is done with its round.
//!
//! Nothing here waits: callers poll.

use std::ops::Range;
use std::sync::Arc;

use super::LINE;
use super::cells::{CELLS, Cells, INLINE, Post, Stamp};
use super::roster::{Owner, Roster};
use super::slot_pool::SlotPool;
use super::slots::{FreeList, SLOT, Slots};
use crate::convertor::Place;
use crate::datatype::Region;
use crate::error::Result;
use crate::isa::prefetch_to_write;
use crate::memory::Mapping;

/// After a post of up to this many bytes, the lines of the next are fetched ahead.
const PREFETCHED: usize = 1 << 10;

pub(crate) struct Board {
    slot_pool: Arc<SlotPool>,
    own: Cells,
    roster: Arc<Roster>,
    /// The ring that it has during a call, and the free list of the last that it had.
    slots: Option<Box<Slots>>,
    free_list: Option<Arc<FreeList>>,
    /// The first slot of the post for which room has been made, if it needs one.
    claimed: Option<usize>,
    next: u64,
    /// Every other member was done with the rounds before this when last looked at.
    all_done: u64,
    /// The rounds before this may have lent memory in them.
    lent_until: u64,
}

impl Board {
    /// Opens the part of the member at `place`, among these `ranks` of the job. No other board has the same key.
    pub fn open(
        slot_pool: &Arc<SlotPool>,
        key: u64,
        place: usize,
        ranks: impl Iterator<Item = usize>,
        owner: Arc<dyn Owner>,
    ) -> Result<Self> {
        let own = slot_pool.open(key | 1)?;
        let roster = Arc::new(Roster::new(own.clone(), place, ranks, owner));
        let (slot_pool, (slots, free_list, claimed, next, all_done, lent_until)) =
            (slot_pool.clone(), Default::default());
        Ok(Self { slot_pool, own, roster, slots, free_list, claimed, next, all_done, lent_until })
    }

    #[inline]
    fn cells(&self, place: usize) -> Option<&Cells> {
        self.roster.cells(place, &self.slot_pool.arena)
    }

    /// Fails if there is a member whose posts will never be seen.
    pub fn check(&self) -> Result<()> {
        self.roster.fault.get().cloned().map_or(Ok(()), Err)
    }

    pub fn own_mapping(&self) -> &Arc<Mapping> {
        &self.own.mapping
    }

    #[inline]
    pub fn job_rank(&self, place: usize) -> usize {
        self.roster.members[place].rank
    }

    #[inline]
    pub fn end_call(&mut self) {
        if let Some((slots, free_list)) = self.slots.take().zip(self.free_list.as_ref()) {
            free_list.put(slots);
        }
    }

    /// The first round that this rank is not done with.
    #[inline]
    pub fn next_round(&self) -> u64 {
        self.next
    }

    /// The job's rank of a member that is not yet done with the rounds before `round`.
    #[inline]
    pub fn laggard(&mut self, round: u64) -> Option<usize> {
        if self.all_done >= round { None } else { self.slowest_before(round) }
    }

    fn slowest_before(&mut self, round: u64) -> Option<usize> {
        let (done, slowest) =
            self.roster.others().map(|place| (self.cells(place).map_or(0, Cells::done), place)).min()?;
        self.all_done = done;
        (done < round).then(|| self.job_rank(slowest))
    }

    /// Sets aside the place of a post, which may be written once there is no [`laggard`](Self::laggard)
    /// for the round returned.
    #[inline(always)]
    pub fn claim(&mut self, round: u64, len: usize) -> Result<u64> {
        let for_cell = (round + 1).saturating_sub(CELLS);
        if len <= INLINE {
            self.claimed = None;
            return Ok(for_cell);
        }
        let (slot, for_slots) = self.ring()?.claim(round, len);
        self.claimed = Some(slot);
        Ok(for_cell.max(for_slots))
    }

    #[inline]
    fn ring(&mut self) -> Result<&mut Slots> {
        if let Some(free_list) = self.free_list.as_ref().filter(|_| self.slots.is_none()) {
            match free_list.take() {
                Some(slots) if !Arc::ptr_eq(&slots.owner, &self.roster) => free_list.put(slots),
                own => self.slots = own,
            }
        }
        match &mut self.slots {
            Some(slots) => Ok(slots),
            none => {
                let (free_list, slots) = self.slot_pool.ring_for(&self.roster)?;
                self.free_list = Some(free_list);
                Ok(none.insert(slots))
            }
        }
    }

    /// The place that has been claimed, for a payload that is made there and then [published](Self::publish).
    #[inline]
    pub fn claimed(&self, round: u64) -> (Place<'_>, Post) {
        match self.claimed.zip(self.slots.as_ref()) {
            Some((slot, ring)) => {
                ((ring.mapping.region(), ring.at + slot * SLOT), Post::Slot { offset: ring.offset + slot * SLOT })
            }
            None => ((self.own.mapping.region(), self.own.payload_at(round)), Post::Inline),
        }
    }

    /// Packs `range` of a region into the place that has been claimed, and publishes it.
    #[inline(always)]
    pub fn post(&mut self, round: u64, stamp: Stamp, from: &Region, range: Range<usize>) {
        let run = self.claimed.and_then(|_| from.as_slice(range.clone()));
        self.post_with(round, stamp, range.len(), run, |room| from.pack(range.start, room));
    }

    /// The same for `len` bytes that `fill` writes. `source` has them if they are one run.
    #[inline(always)]
    pub fn post_with(
        &mut self,
        round: u64,
        stamp: Stamp,
        len: usize,
        source: Option<&[u8]>,
        fill: impl FnOnce(&mut [u8]),
    ) {
        if let Some(slot) = self.claimed {
            let ring = self.slots.as_deref_mut().expect("slots have been claimed");
            let (at, offset) = (ring.at + slot * SLOT, ring.offset + slot * SLOT);
            assert!(at + len <= ring.mapping.segment.len());
            // SAFETY: the slots were claimed for this post, and no rank reads them until it is published.
            let room = unsafe { std::slice::from_raw_parts_mut(ring.mapping.segment.as_ptr().add(at), len) };
            ring.policy.deliver(slot, room, source, fill);
            self.own.publish(round, stamp, Post::Slot { offset });
            // The next post is likely to be like this one.
            let next = ring.mapping.segment.as_ptr().wrapping_add(ring.at + ring.next() * SLOT);
            (0..if len <= PREFETCHED { len.div_ceil(LINE) } else { 0 })
                .for_each(|line| prefetch_to_write(next.wrapping_add(line * LINE)));
        } else {
            if len > 0 {
                let mut packed = [0; INLINE];
                fill(&mut packed[..len]);
                self.own.fill(round, &packed);
            }
            self.own.publish(round, stamp, Post::Inline);
        }
        self.slot_pool.waker.wake();
        prefetch_to_write(self.own.mapping.segment.as_ptr().wrapping_add(self.own.cell_at(round + 1)));
    }

    #[inline]
    pub fn publish(&mut self, round: u64, stamp: Stamp, post: Post) {
        if matches!(post, Post::Lent { .. }) {
            self.lent_until = self.lent_until.max(round + 1);
        }
        self.own.publish(round, stamp, post);
        self.slot_pool.waker.wake();
    }

    /// A member's post, once it is there.
    #[inline(always)]
    pub fn peek(&self, place: usize, round: u64) -> Option<(Stamp, Post)> {
        self.cells(place)?.peek(round)
    }

    /// The mapping that holds a member's inline post, and the place in it.
    #[inline(always)]
    pub fn inline(&self, place: usize, round: u64) -> (&Arc<Mapping>, usize) {
        let cells = self.cells(place).expect("it has posted");
        (&cells.mapping, cells.payload_at(round))
    }

    /// The same for a post in a slot.
    #[inline]
    pub fn slot(&self, offset: usize) -> Result<(&Arc<Mapping>, usize)> {
        self.slot_pool.arena.locate(offset)
    }

    /// Whether what has just been read from a member's post had not been taken back.
    #[inline]
    pub fn held(&self, place: usize) -> bool {
        self.cells(place).is_some_and(Cells::held)
    }

    /// This rank will read nothing more of the rounds before `round`.
    #[inline]
    pub fn done_until(&mut self, round: u64) {
        self.next = round;
        self.own.set_done(round);
        self.slot_pool.waker.wake();
    }

    /// What [`laggard`](Self::laggard) has to pass before this rank's memory is its own again.
    #[inline]
    pub fn lent_until(&self) -> u64 {
        self.lent_until
    }
}

/// A call that fails drops the board before it returns, and so takes back what it has lent. Copies stay until their
/// room is wanted, since a slower rank may still be in an earlier call that can finish.
impl Drop for Board {
    fn drop(&mut self) {
        if self.all_done < self.lent_until {
            self.own.revoke();
        } else {
            self.roster.close(&self.slot_pool.arena);
        }
        self.end_call();
        self.slot_pool.give_back(self.roster.clone());
    }
}
