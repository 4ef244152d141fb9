//! Shared and exclusive locks, granted in the order in which they were asked for.
//!
//! A lock is counts of requests and of releases at its target. A rank adds itself to the requests,
//! and has the lock when those before it that it cannot share with have been released.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use bytemuck::Pod;

use super::{Target, Window};
use crate::datatype::{Datatype, Element, Primitive, View, ViewMut};
use crate::engine::{Wait, Waiting};
use crate::error::{Result, refuse};
use crate::op::Op;

/// Which other holders a lock admits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lock {
    /// Any that also hold it shared.
    Shared,
    /// None.
    Exclusive,
}

const REQUESTS: usize = 0;
const RELEASES: usize = 8;

impl<T: Pod + Element> Window<T> {
    /// Waits for the lock of a rank's window. Locks keep out only other holders: an access needs none.
    ///
    /// ```
    /// use zcoll::{Buffer, Comm, Lock, Target};
    ///
    /// let mut window = Comm::world()?.window(Buffer::from_slice(&[3.0])?)?;
    /// let mut value = 0.0f64;
    /// window.lock(0, Lock::Exclusive)?;
    /// window.get(&mut value, Target::new(0, 0))?;
    /// window.put(&value.sqrt(), Target::new(0, 0))?;
    /// window.unlock(0)?;
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    pub fn lock(&mut self, rank: usize, lock: Lock) -> Result<()> {
        if self.locks.contains_key(&rank) {
            refuse!(Argument, "this rank already holds the lock of rank {rank}; unlock it first");
        }
        let before = self.count(rank, REQUESTS, Some(lock))?;
        self.locks.insert(rank, lock);
        self.origin.shared.locks_held.store(self.locks.len(), Relaxed);
        let (group, start) = (&self.origin.group, Instant::now());
        let mut next = start;
        let look = || {
            if Instant::now() < next {
                return Wait::ForAnyone;
            }
            let released = self.count(rank, RELEASES, None);
            // Looking costs a far target a packet, so it is done less often as the wait goes on.
            next = Instant::now() + (start.elapsed() / 8).min(crate::engine::AWAKE * 4);
            match released {
                Ok(after) if after[1] != before[1] || (lock == Lock::Exclusive && after != before) => Wait::ForAnyone,
                outcome => Wait::Ready(outcome.map(drop)),
            }
        };
        group.engine.block_on(group.until(Waiting::In("window lock"), look))?
    }

    /// Flushes this rank's accesses to a rank, and releases its lock.
    pub fn unlock(&mut self, rank: usize) -> Result<()> {
        let Some(lock) = self.locks.remove(&rank) else {
            refuse!(Argument, "this rank does not hold the lock of rank {rank}; lock it first");
        };
        // Accesses keep their order, and this one waits for its answer.
        let released = self.count(rank, RELEASES, Some(lock));
        self.origin.shared.locks_held.store(self.locks.len(), Relaxed);
        released.map(drop)
    }

    /// The counts of shared and of exclusive locks at byte `origin`, before `lock` is added to them.
    fn count(&self, rank: usize, origin: usize, lock: Option<Lock>) -> Result<[u32; 2]> {
        let (added, mut old) = ([Lock::Shared, Lock::Exclusive].map(|kind| u32::from(lock == Some(kind))), [0u32; 2]);
        let target = Target::new(rank, 0).with_count(Datatype::predefined(Primitive::U32), 2);
        let (input, room) = (View::from(&added).message, ViewMut::from(&mut old).message);
        let terms = super::Terms { to_counters: 1, origin, ..self.terms(Op::Sum.code(), &target, &input, true)? };
        self.run(&self.operation(terms, &target, input.region, room.region)?).map(|()| old)
    }
}
