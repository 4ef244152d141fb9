//! The file that a node's ranks share. Each takes stretches of it, and maps the others' as it meets them.
//!
//! It starts with the waker's word, the count of bytes taken, and a directory for each rank. A page lies
//! in the NUMA domain of the first rank to touch it, and that is always the one that took it.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use super::LINE;
use crate::error::{Context, Result, refuse};
use crate::memory::{Mapping, Segment, Word, anonymous_file, check_file_size};

/// The file is mapped in windows, and no stretch crosses the end of one.
const WINDOW: usize = 16 << 20;
const WINDOWS: usize = 4096;
/// No page of any size has two owners.
pub(super) const GRAIN: usize = 64 << 10;
/// The entries of a rank's directory.
pub(super) const BUCKETS: usize = 64;
const DIRECTORIES_AT: usize = 2 * LINE;

pub(crate) struct Arena {
    file: File,
    windows: Box<[OnceLock<Arc<Mapping>>]>,
    head: Segment,
    /// The ranks of the node, in order.
    ranks: Vec<usize>,
}

pub(super) fn bucket_of(key: u64) -> usize {
    (key >> 32) as usize % BUCKETS
}

impl Arena {
    /// The file for a node of so many ranks.
    pub fn create(ranks: usize) -> Result<OwnedFd> {
        anonymous_file(DIRECTORIES_AT + ranks * BUCKETS * 8).map(OwnedFd::from)
    }

    pub fn open(descriptor: OwnedFd, ranks: Vec<usize>) -> Result<Self> {
        let head = Segment::map(&descriptor, 0, DIRECTORIES_AT + ranks.len() * BUCKETS * 8)?;
        Ok(Self { file: descriptor.into(), windows: (0..WINDOWS).map(|_| OnceLock::new()).collect(), head, ranks })
    }

    /// The entry in a rank's directory from which its cells with this key are chained.
    pub(super) fn bucket(&self, rank: usize, key: u64) -> &Word {
        let (place, bucket) = (self.ranks.partition_point(|&other| other < rank), bucket_of(key));
        &self.head.words::<1>(DIRECTORIES_AT + (place * BUCKETS + bucket) * 8)[0]
    }

    /// Takes zeroed whole grains for good, and returns their offset.
    pub(super) fn take(&self, len: usize) -> Result<usize> {
        let start = |taken: u64| {
            let start = (taken as usize).max(self.head.len()).next_multiple_of(GRAIN);
            if start % WINDOW + len > WINDOW { start.next_multiple_of(WINDOW) } else { start }
        };
        let taken = self.head.words::<1>(LINE)[0].fetch_update(Relaxed, Relaxed, |old| Some((start(old) + len) as u64));
        let offset = start(taken.unwrap_or_else(|old| old));
        if offset + len > WINDOW * WINDOWS {
            refuse!(System, "the node's communicators hold 64 GiB of shared memory, which is the limit; free some");
        }
        check_file_size(offset + len)?;
        // Setting the length could undo another rank's growth.
        let grown = self.file.write_all_at(&[0], (offset + len - 1) as u64);
        grown.cannot(format_args!("create {len} bytes of shared memory")).map(|()| offset)
    }

    /// The window that holds an offset which some rank has taken, and the place in it.
    #[inline]
    pub(super) fn locate(&self, offset: usize) -> Result<(&Arc<Mapping>, usize)> {
        let window = self.windows[offset / WINDOW].get();
        Ok((window.map_or_else(|| self.map(offset / WINDOW), Ok)?, offset % WINDOW))
    }

    #[cold]
    fn map(&self, index: usize) -> Result<&Arc<Mapping>> {
        let mapping = Mapping::new(Segment::map(&self.file, index * WINDOW, WINDOW)?);
        Ok(self.windows[index].get_or_init(|| Arc::new(mapping)))
    }
}
