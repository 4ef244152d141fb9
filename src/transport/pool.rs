//! A fixed number of registered slots. All staging for a device lies in such pools, which bounds it.

use std::sync::Arc;

use memmap2::{Advice, MmapMut, MmapRaw};

use crate::datatype::{Region, Rights};
use crate::error::{Context, Result};
use crate::memory::{Access, Registrar, Registration};

pub(crate) struct Pool {
    registration: Arc<dyn Registration>,
    memory: MmapRaw,
    slot_len: usize,
    free: Vec<Slot>,
}

/// The right to one slot of a pool.
pub(crate) struct Slot(pub(super) usize);

impl Pool {
    pub(super) fn new(registrar: &Arc<dyn Registrar>, slots: usize, slot_len: usize, access: Access) -> Result<Self> {
        let memory = MmapRaw::from(MmapMut::map_anon(slots * slot_len).cannot("map staging memory")?);
        // After a fork, older kernels would move this process to a copy of the pages that the device knows.
        memory.advise(Advice::DontFork).cannot("keep staging memory from child processes")?;
        let start = memory.as_mut_ptr().expose_provenance();
        let registration = registrar.clone().register(start..start + memory.len(), access)?;
        Ok(Self { registration, memory, slot_len, free: (0..slots).rev().map(Slot).collect() })
    }

    pub fn slot_len(&self) -> usize {
        self.slot_len
    }

    pub fn keys(&self) -> &dyn Registration {
        &*self.registration
    }

    pub fn take(&mut self) -> Option<Slot> {
        self.free.pop()
    }

    /// Gives back a slot that the device has finished with.
    pub fn give(&mut self, slot: Slot) {
        self.free.push(slot);
    }

    pub fn address(&self, slot: &Slot) -> *mut u8 {
        self.memory.as_mut_ptr().wrapping_add(slot.0 * self.slot_len)
    }

    /// The first `len` bytes from a slot on. The device must not be writing what the CPU uses.
    pub fn region(&self, slot: &Slot, len: usize) -> Region<'_> {
        assert!(slot.0 * self.slot_len + len <= self.memory.len());
        // SAFETY: the bytes lie in the mapping, and the slot's holder alone uses them.
        unsafe { Region::contiguous(self.address(slot), len, Rights::EXCLUSIVE) }
    }
}
