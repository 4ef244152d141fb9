//! A mapping shared between the processes of a node. It has no name, so nothing is left behind.

use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, AtomicU64};

use memmap2::{Advice, MmapOptions, MmapRaw};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, getrlimit};

use crate::datatype::{Region, Rights};
use crate::descriptors;
use crate::error::{Context, Result, refuse};
use crate::fork::Process;

pub(crate) struct Segment {
    map: ManuallyDrop<MmapRaw>,
    process: Process,
}

/// A segment with its region, which are kept together.
pub(crate) struct Mapping {
    region: Region<'static>,
    pub segment: Segment,
}

impl Mapping {
    pub fn new(segment: Segment) -> Self {
        // SAFETY: the region goes with the segment, and is lent out for no longer. It holds plain bytes.
        Self { region: unsafe { Region::contiguous(segment.as_ptr(), segment.len(), Rights::EXCLUSIVE) }, segment }
    }

    /// The whole segment. Only a protocol can keep another process from writing bytes while this one uses them.
    #[inline]
    pub fn region(&self) -> &Region<'_> {
        &self.region
    }
}

/// A file in memory, which is not charged to `/dev/shm`.
pub(crate) fn anonymous_file(len: usize) -> Result<File> {
    let file =
        File::from(descriptors::open("create shared memory", || Ok(memfd_create("zcoll", MFdFlags::MFD_CLOEXEC)?))?);
    grow(&file, len).map(|()| file)
}

/// Past the limit on a file's size the kernel would end the process, with no message.
pub(crate) fn check_file_size(len: usize) -> Result<()> {
    let (limit, _) = getrlimit(Resource::RLIMIT_FSIZE).cannot("read the limit on file sizes")?;
    if len as u64 > limit {
        refuse!(
            System,
            "cannot create {len} bytes of shared memory: the file size limit is {limit} bytes; raise `ulimit -f`"
        );
    }
    Ok(())
}

pub(super) fn grow(file: &File, len: usize) -> Result<()> {
    check_file_size(len)?;
    file.set_len(len as u64).cannot(format_args!("create {len} bytes of shared memory"))
}

impl Segment {
    /// Zeroed memory, and the descriptor by which other processes map it.
    pub fn create(len: usize) -> Result<(Self, OwnedFd)> {
        let file = anonymous_file(len)?;
        Ok((Self::map(&file, 0, len)?, file.into()))
    }

    /// Maps the whole of another process's file.
    pub fn open(descriptor: &OwnedFd) -> Result<Self> {
        let len = nix::sys::stat::fstat(descriptor).cannot("examine shared memory")?.st_size;
        Self::map(descriptor, 0, len as usize)
    }

    pub fn map(file: &impl std::os::fd::AsRawFd, offset: usize, len: usize) -> Result<Self> {
        let map = MmapOptions::new().offset(offset as u64).len(len).map_raw(file);
        let map = map.cannot(format_args!("map {len} bytes of shared memory"))?;
        // A forked child that shared the mapping could change its parent's data.
        map.advise(Advice::DontFork).cannot("keep shared memory from child processes")?;
        Ok(Self { map: ManuallyDrop::new(map), process: Process::current() })
    }

    /// Has the kernel provide some pages now, if it can.
    #[cold]
    pub fn populate(&self, offset: usize, len: usize) {
        let _ = self.map.advise_range(Advice::PopulateWrite, offset, len);
    }

    /// Whether this is a forked child's copy, which does not have the shared mapping.
    pub fn is_inherited(&self) -> bool {
        self.process.has_forked()
    }

    pub fn len(&self) -> usize {
        self.map.len()
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.map.as_mut_ptr()
    }

    /// The `N` words at a byte offset.
    #[inline]
    pub fn words<const N: usize>(&self, offset: usize) -> &[AtomicU64; N] {
        assert!(offset.is_multiple_of(8) && offset + 8 * N <= self.len());
        // SAFETY: they are aligned and in the mapping, and any bits are valid in an atomic.
        unsafe { &*self.as_ptr().add(offset).cast() }
    }

    /// The word at a byte offset, in the size that a futex takes.
    #[inline]
    pub fn half_word(&self, offset: usize) -> &AtomicU32 {
        assert!(offset.is_multiple_of(4) && offset + 4 <= self.len());
        // SAFETY: as for `words`.
        unsafe { &*self.as_ptr().add(offset).cast() }
    }
}

/// A child may have put something else at these addresses.
impl Drop for Segment {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.map) };
        }
    }
}
