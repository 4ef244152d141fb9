//! The process's shared heap: one sparse file, of which each `Buffer` maps a stretch.
//!
//! Buffers are found by address. That cannot go stale, since the heap
//! itself makes and removes every mapping in its table.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::fd::OwnedFd;
// A child can release this lock, as it could not one of parking_lot's.
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, Weak};

use nix::fcntl::{FallocateFlags, fallocate};
use parking_lot::Mutex;

use super::segment::{anonymous_file, grow};
use super::{Access, Registrar, Registration, Segment, page_size};
use crate::error::{Context, Result, refuse};
use crate::fork::Process;

struct Heap {
    /// The file, and the process whose heap it is.
    file: Option<(File, Process)>,
    len: usize,
    /// The lengths of the unused stretches of the file, by offset.
    free: BTreeMap<usize, usize>,
    /// The live allocations, by address.
    live: BTreeMap<usize, LiveBlock>,
}

struct LiveBlock {
    len: usize,
    offset: usize,
    /// Whether a forked child gets a copy.
    is_forked: bool,
    registrations: Mutex<Vec<Kept>>,
}

struct Kept {
    access: Access,
    by: Weak<dyn Registrar>,
    registration: Arc<dyn Registration>,
}

static HEAP: RwLock<Heap> = RwLock::new(Heap::EMPTY);

fn read() -> RwLockReadGuard<'static, Heap> {
    HEAP.read().unwrap_or_else(PoisonError::into_inner)
}

fn write() -> RwLockWriteGuard<'static, Heap> {
    HEAP.write().unwrap_or_else(PoisonError::into_inner)
}

/// The heap while no buffer can come or go.
pub(super) struct Frozen(RwLockWriteGuard<'static, Heap>);

impl Frozen {
    pub fn new() -> Self {
        Self(write())
    }

    /// The file of this process's own heap, and each buffer's addresses and offset in it.
    pub fn buffers(&self) -> impl Iterator<Item = (&File, Range<usize>, usize)> {
        let file = self.0.file.iter().filter(|_| !self.0.is_inherited());
        file.flat_map(|(file, _)| {
            self.0
                .live
                .iter()
                .filter(|(_, entry)| entry.is_forked)
                .map(move |(&start, entry)| (file, start..start + entry.len, entry.offset))
        })
    }
}

impl Heap {
    const EMPTY: Self = Self { file: None, len: 0, free: BTreeMap::new(), live: BTreeMap::new() };

    fn is_inherited(&self) -> bool {
        self.file.as_ref().is_some_and(|file| file.1.has_forked())
    }

    /// A forked child starts a heap of its own.
    fn file(&mut self) -> Result<&File> {
        if self.is_inherited() {
            std::mem::forget(std::mem::replace(self, Self::EMPTY));
        }
        match &mut self.file {
            Some((file, _)) => Ok(file),
            empty => Ok(&empty.insert((anonymous_file(0)?, Process::current())).0),
        }
    }

    /// Takes the first unused stretch that is long enough, and grows the file if none is.
    fn reserve(&mut self, len: usize) -> Result<usize> {
        self.file()?;
        loop {
            if let Some((&offset, &found)) = self.free.iter().find(|stretch| *stretch.1 >= len) {
                self.free.remove(&offset);
                self.free.extend((found > len).then_some((offset + len, found - len)));
                return Ok(offset);
            }
            // Peers map the file again when it has grown, so it grows by doubling.
            let (old, new) = (self.len, (self.len + len).next_power_of_two());
            grow(self.file()?, new)?;
            self.len = new;
            self.release(old, new - old);
        }
    }

    fn release(&mut self, mut offset: usize, mut len: usize) {
        len += self.free.remove(&(offset + len)).unwrap_or(0);
        if let Some((&before, &more)) =
            self.free.range(..offset).next_back().filter(|(start, len)| *start + *len == offset)
        {
            (offset, len) = (before, len + more);
        }
        self.free.insert(offset, len);
    }

    fn find(&self, addresses: &Range<usize>) -> Option<(usize, &LiveBlock)> {
        let (&start, entry) = self.live.range(..=addresses.start).next_back()?;
        (addresses.end <= start + entry.len && !self.is_inherited()).then_some((start, entry))
    }
}

/// Zeroed whole pages of the heap.
pub(super) struct Allocation {
    pub segment: Segment,
}

impl Allocation {
    pub fn new(bytes: usize) -> Result<Self> {
        // Pages are taken only when touched, so a size that can never be met has to be caught here.
        let machine = nix::sys::sysinfo::sysinfo().cannot("read the size of memory")?;
        let most = machine.ram_total() + machine.swap_total();
        if bytes as u64 > most {
            refuse!(Argument, "cannot allocate a buffer of {bytes} bytes on a machine with {most}");
        }
        super::inheritance::arrange();
        let len = bytes.max(1).next_multiple_of(page_size());
        let mut heap = write();
        let offset = heap.reserve(len)?;
        let segment = Segment::map(heap.file()?, offset, len).inspect_err(|_| heap.release(offset, len))?;
        heap.live.insert(
            segment.as_ptr().addr(),
            LiveBlock { len, offset, is_forked: true, registrations: Mutex::default() },
        );
        Ok(Self { segment })
    }

    pub fn leave_out_of_forks(&self) {
        write().live.entry(self.segment.as_ptr().addr()).and_modify(|entry| entry.is_forked = false);
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.segment.is_inherited() {
            return;
        }
        let mut heap = write();
        let Some(LiveBlock { len, offset, registrations, .. }) = heap.live.remove(&self.segment.as_ptr().addr()) else {
            return;
        };
        drop(registrations);
        let hole = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        // A stretch is used again only if it is known to be zero.
        if heap.file().is_ok_and(|file| fallocate(file, hole, offset as i64, len as i64).is_ok()) {
            heap.release(offset, len);
        }
    }
}

/// The descriptor by which another rank of the node maps this heap.
pub(crate) fn descriptor() -> Result<OwnedFd> {
    crate::descriptors::duplicate(write().file()?)
}

/// Where the first of these addresses lies in the heap's file, if all lie in one buffer.
pub(crate) fn offset_of(addresses: &Range<usize>) -> Option<usize> {
    read().find(addresses).map(|(start, entry)| entry.offset + (addresses.start - start))
}

/// The registration of the buffer that holds these addresses, if one does, and whether it was
/// made by this call.
pub(crate) fn registration(
    addresses: &Range<usize>,
    registrar: &Arc<dyn Registrar>,
    access: Access,
) -> Option<Result<(Arc<dyn Registration>, bool)>> {
    let heap = read();
    let (start, entry) = heap.find(addresses)?;
    let (mut kept, by) = (entry.registrations.lock(), Arc::downgrade(registrar));
    if let Some(known) =
        kept.iter().find(|known| known.by.ptr_eq(&by) && [access, Access::Window].contains(&known.access))
    {
        return Some(Ok((known.registration.clone(), false)));
    }
    Some(registrar.clone().register(start..start + entry.len, access).map(|registration| {
        kept.push(Kept { by, access, registration: registration.clone() });
        (registration, true)
    }))
}

/// Drops the registrations that buffers keep with a device that is closing.
pub(crate) fn forget(registrar: &Arc<dyn Registrar>) {
    let by = Arc::downgrade(registrar);
    read().live.values().for_each(|entry| entry.registrations.lock().retain(|kept| !kept.by.ptr_eq(&by)));
}
