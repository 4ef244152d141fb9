//! Registered memory that all of a rank's peers share, lent out in slots of any length.

use std::sync::Arc;

use super::{Pool, Slot};
use crate::datatype::{Detach, Region};
use crate::error::Result;
use crate::memory::{Access, Registrar};

pub(crate) struct Staging {
    blocks: Pool,
    /// A bit for each block that is not lent.
    free: u64,
    pub local_key: u32,
    pub remote_key: u32,
}

/// The right to some adjacent blocks. It has to be given back before its pool is dropped, or never used again.
pub(crate) struct Staged {
    blocks: u64,
    region: Region<'static>,
}

impl Staged {
    /// Its memory. The device must not be writing what the CPU uses.
    pub fn region(&self) -> &Region<'_> {
        &self.region
    }

    pub fn address(&self) -> *mut u8 {
        self.region.base()
    }

    pub fn blocks(&self) -> usize {
        self.blocks.count_ones() as usize
    }
}

impl Staging {
    /// It has at most 64 blocks.
    pub fn new(registrar: &Arc<dyn Registrar>, blocks: usize, block_len: usize, access: Access) -> Result<Self> {
        let (free, blocks) = (u64::MAX >> (64 - blocks), Pool::new(registrar, blocks, block_len, access)?);
        Ok(Self { local_key: blocks.keys().local_key(), remote_key: blocks.keys().remote_key(), blocks, free })
    }

    /// The lowest free slot of `len` bytes, which is the likeliest to be in the cache.
    pub fn take(&mut self, len: usize) -> Option<Staged> {
        let count = len.div_ceil(self.blocks.slot_len()).max(1);
        let starts = (1..count).fold(self.free, |starts, next| starts & self.free >> next);
        let first = std::num::NonZero::new(starts)?.trailing_zeros();
        let blocks = u64::MAX >> (64 - count) << first;
        self.free &= !blocks;
        // SAFETY: a link keeps its pools for as long as any slot of them is used.
        Some(Staged { blocks, region: unsafe { self.blocks.region(&Slot(first as usize), len).detach() } })
    }

    /// Gives back a slot that the device has finished with.
    pub fn give(&mut self, slot: Staged) {
        self.free |= slot.blocks;
    }
}
