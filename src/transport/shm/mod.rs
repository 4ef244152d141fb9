//! Shared memory between the ranks of a node.

mod arena;
mod board;
mod cells;
mod latch;
mod link;
mod loans;
mod ring;
mod roster;
mod slot_pool;
mod slots;
mod store_policy;
mod waker;

pub(crate) use self::arena::Arena;
pub(crate) use self::board::Board;
pub(crate) use self::cells::{Post, Stamp};
pub(crate) use self::latch::{Latch, Refusal};
pub(crate) use self::link::ShmLink;
pub(crate) use self::loans::Loan;
pub(crate) use self::roster::Owner;
pub(crate) use self::slot_pool::SlotPool;
pub(crate) use self::slots::{LONGEST_POST, SLOT, slots_in_ring, width_for};
pub(crate) use self::waker::{Interest, Waker};
#[cfg(feature = "cli")]
pub(crate) use self::{cells::CELLS, cells::INLINE, slots::FEWEST_POSTS};

/// Words with different writers lie this far apart. CPUs fetch cache lines in pairs.
const LINE: usize = 128;
