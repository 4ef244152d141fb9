//! The parts of a communicator's latest `v` and `w` calls, on one of their sides.
//!
//! Programs make the same few again and again, and whether parts overlap can be slow to find. Counts that change
//! take the memory of the oldest entry.

use zcoll::Parts;

use super::block::Block;
use super::types::Flavour;
use crate::host::Host;

const KEPT: usize = 12;

/// A block's type, count and offset.
type Key = (u64, usize, isize);
type KnownParts = (Flavour, Vec<Key>, Parts);

#[derive(Default)]
pub struct RecentParts {
    hashes: Vec<u64>,
    entries: Vec<KnownParts>,
    latest: usize,
    oldest: usize,
}

#[inline]
fn key(block: &Block) -> Key {
    (block.of.map_or(0, |of| of.serial), block.count, block.offset)
}

impl RecentParts {
    /// `None` if zcoll cannot import the blocks.
    #[inline(always)]
    pub unsafe fn find(&mut self, host: &Host, blocks: &[Block], flavour: Flavour) -> Option<&Parts> {
        let is_same = |(known, keys, _): &KnownParts| {
            *known == flavour && keys.len() == blocks.len() && keys.iter().zip(blocks).all(|(a, b)| *a == key(b))
        };
        if !self.entries.get(self.latest).is_some_and(is_same) {
            let hash = blocks.iter().map(key).fold(flavour as u64, |hash, (serial, count, offset)| {
                (hash ^ serial << 44 ^ (count as u64) << 20 ^ offset as u64)
                    .wrapping_mul(0x9e37_79b9_7f4a_7c15)
                    .rotate_left(29)
            });
            self.latest = match self.hashes.iter().position(|&known| known == hash) {
                Some(index) if is_same(&self.entries[index]) => index,
                // SAFETY: the handles are still valid.
                twin => unsafe { self.insert(host, blocks, flavour, hash, twin) }?,
            };
        }
        Some(&self.entries[self.latest].2)
    }

    /// It takes the place of any entry that has the same hash.
    #[inline(never)]
    unsafe fn insert(
        &mut self,
        host: &Host,
        blocks: &[Block],
        flavour: Flavour,
        hash: u64,
        twin: Option<usize>,
    ) -> Option<usize> {
        let index = twin.unwrap_or_else(|| {
            let oldest = self.oldest;
            self.oldest = (oldest + 1) % KEPT;
            oldest
        });
        if index == self.entries.len() {
            self.hashes.push(0);
            self.entries.push((flavour, Vec::new(), Parts::default()));
        }
        let (known, keys, parts) = &mut self.entries[index];
        keys.clear();
        // SAFETY: the handles are still valid.
        let part = |block: &Block| Some((unsafe { block.datatype(host, flavour) }?, block.count, block.offset));
        if parts.set(blocks.iter().map_while(part)).is_err() || parts.len() < blocks.len() {
            *parts = Parts::default();
            return None;
        }
        keys.extend(blocks.iter().map(key));
        (self.hashes[index], *known) = (hash, flavour);
        Some(index)
    }
}
