//! What one rank has in the arena, and lends to its boards: cells, and rings of slots.
//!
//! Both are used again once no other rank can read them. If none is free the pool grows, so a board
//! never waits for another.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use parking_lot::Mutex;

use super::Waker;
use super::arena::{Arena, BUCKETS, GRAIN, bucket_of};
use super::cells::Cells;
use super::roster::Roster;
use super::slots::{FEWEST_SLOTS, FreeList, Slots};
use crate::error::Result;

/// Further rings are needed only while many boards have posts unread, and are as small as can be.
const FULL_RINGS: usize = 8;

pub(crate) struct SlotPool {
    pub(super) arena: Arena,
    pub(super) waker: Arc<Waker>,
    rank: usize,
    slots: usize,
    is_gone: Box<dyn Fn(usize) -> bool + Send + Sync>,
    cells: Mutex<Unused>,
    rings: Mutex<Vec<Arc<FreeList>>>,
}

/// Cells stay in the bucket where they were first listed, so others can search it with no lock.
struct Unused {
    fresh: Range<usize>,
    /// By bucket, the boards that have been dropped. Other members may still read their cells.
    returned: [Vec<Arc<Roster>>; BUCKETS],
}

impl SlotPool {
    /// A ring has so many `slots`. `is_gone` tells whether a rank has left the job.
    pub fn new(
        arena: Arena,
        waker: Arc<Waker>,
        rank: usize,
        slots: usize,
        is_gone: impl Fn(usize) -> bool + Send + Sync + 'static,
    ) -> Self {
        let cells = Mutex::new(Unused { fresh: 0..0, returned: std::array::from_fn(|_| Vec::new()) });
        Self { arena, waker, rank, slots, is_gone: Box::new(is_gone), cells, rings: Mutex::default() }
    }

    /// This rank's cells on a new board, which the other members can then find.
    pub(super) fn open(&self, key: u64) -> Result<Cells> {
        let Unused { fresh, returned } = &mut *self.cells.lock();
        let returned = &mut returned[bucket_of(key)];
        let is_free = |roster: &Arc<Roster>| {
            roster.close(&self.arena);
            roster.is_read(u64::MAX, &self.arena, &self.is_gone)
        };
        if let Some(index) = returned.iter().position(is_free) {
            let cells = Cells { key, ..returned.swap_remove(index).own.clone() };
            cells.open();
            return Ok(cells);
        }
        if fresh.len() < Cells::BYTES {
            *fresh = self.arena.take(GRAIN).map(|offset| offset..offset + GRAIN)?;
        }
        let ((mapping, at), first) = (self.arena.locate(fresh.start)?, self.arena.bucket(self.rank, key));
        // A reader that polls would otherwise be the first to touch a page.
        (0..Cells::BYTES).step_by(128).for_each(|line| mapping.segment.words::<1>(at + line)[0].store(0, Relaxed));
        Cells::head_at(mapping, at)[2].store(first.load(Relaxed), Relaxed);
        let cells = Cells { mapping: mapping.clone(), at, key };
        cells.open();
        first.store(fresh.start as u64, Release);
        fresh.start += Cells::BYTES;
        Ok(cells)
    }

    pub(super) fn give_back(&self, roster: Arc<Roster>) {
        self.cells.lock().returned[bucket_of(roster.own.key)].push(roster);
    }

    /// A ring for a board, and the free list to put it back on.
    #[cold]
    pub(super) fn ring_for(&self, roster: &Arc<Roster>) -> Result<(Arc<FreeList>, Box<Slots>)> {
        let mut rings = self.rings.lock();
        for free_list in rings.iter() {
            match free_list.take() {
                Some(slots) if Arc::ptr_eq(&slots.owner, roster) => return Ok((free_list.clone(), slots)),
                Some(mut slots) if slots.owner.is_read(slots.until, &self.arena, &self.is_gone) => {
                    slots.let_to(roster);
                    return Ok((free_list.clone(), slots));
                }
                busy => busy.into_iter().for_each(|slots| free_list.put(slots)),
            }
        }
        let slots =
            Slots::new(&self.arena, if rings.len() < FULL_RINGS { self.slots } else { FEWEST_SLOTS }, roster.clone())?;
        rings.push(Arc::default());
        Ok((rings[rings.len() - 1].clone(), slots))
    }

    #[cfg(test)]
    pub fn rings(&self) -> usize {
        self.rings.lock().len()
    }
}
