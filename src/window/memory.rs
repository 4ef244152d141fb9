//! A window's memory as the CPUs of its node reach it.
//!
//! Every access by a CPU, the owner's or a neighbour's, is made under the window's latch. That
//! makes accumulates atomic with no atomics of the device, and lets the owner take the memory back.

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::access::{Access, Terms};
use crate::datatype::{Binding, Datatype, Rights};
use crate::error::Result;
use crate::memory::Segment;
use crate::transport::shm::{Latch, Refusal};

/// Each rank has this much of the node's segment: its latch, and on another line its lock's counters.
pub(super) const SHARE: usize = 256;
const COUNTERS_AT: usize = 128;
/// Shared and exclusive requests, and then shared and exclusive releases.
pub(super) const COUNTERS: usize = size_of::<[u32; 4]>();
/// How long an owner waits for the latch before it leaks its buffer.
const PATIENCE: Duration = Duration::from_millis(200);

/// The window of this rank or of a neighbour.
pub(super) struct Mapped {
    address: usize,
    len: usize,
    shares: Arc<Segment>,
    place: usize,
    /// A neighbour's window is mapped here.
    _mapping: Option<Segment>,
}

impl Mapped {
    pub fn of_neighbour(mapping: Segment, len: usize, shares: Arc<Segment>, place: usize) -> Self {
        Self { address: mapping.as_ptr().expose_provenance(), len, shares, place, _mapping: Some(mapping) }
    }

    #[inline]
    pub fn latch(&self) -> Latch<'_> {
        Latch::at(&self.shares, self.place * SHARE)
    }

    /// The access may be applied while the latch is held, and `self` lives.
    #[inline]
    pub fn check(&self, terms: &Terms, datatype: &Datatype) -> Result<Access> {
        let counters = self.shares.as_ptr().expose_provenance() + self.place * SHARE + COUNTERS_AT;
        let (address, len) = if terms.to_counters == 0 { (self.address, self.len) } else { (counters, COUNTERS) };
        // SAFETY: the memory is there for as long as the latch has not been closed, and a window holds `Pod`.
        terms.check(datatype, unsafe { Binding::new(address, len, Rights::EXCLUSIVE.with_gaps(true)) })
    }
}

/// This rank's window, with the buffer behind it.
pub(super) struct Exposed {
    pub mapped: Mapped,
    buffer: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Exposed {
    pub fn new<T: bytemuck::Pod + Send>(mut buffer: crate::Buffer<T>, shares: Arc<Segment>, place: usize) -> Self {
        let (address, len) = (buffer.as_mut_ptr().expose_provenance(), size_of_val(&*buffer));
        Self {
            mapped: Mapped { address, len, shares, place, _mapping: None },
            buffer: Mutex::new(Some(Box::new(buffer))),
        }
    }

    /// Lends out the elements.
    ///
    /// # Safety
    /// No rank accesses the window meanwhile.
    pub unsafe fn lend<T: bytemuck::Pod, R>(&self, work: impl FnOnce(&mut [T]) -> R) -> R {
        let start = std::ptr::with_exposed_provenance_mut::<u8>(self.mapped.address);
        // SAFETY: the caller's promise, and the buffer is here until the window ends.
        work(bytemuck::cast_slice_mut(unsafe { std::slice::from_raw_parts_mut(start, self.mapped.len) }))
    }

    /// Shuts out the node's ranks, and gives back the buffer. If one is stuck in mid-access, the
    /// buffer is leaked, since that rank may yet go on.
    pub fn withdraw(&self) -> Option<Box<dyn Any + Send>> {
        let (buffer, start) = (self.buffer.lock().take()?, Instant::now());
        while let Err(Refusal::HeldBy(rank)) = self.mapped.latch().close() {
            if start.elapsed() > PATIENCE {
                tracing::warn!("leaking a window of {} bytes that rank {rank} stopped in", self.mapped.len);
                std::mem::forget(buffer);
                return None;
            }
            std::thread::yield_now();
        }
        Some(buffer)
    }
}

impl Drop for Exposed {
    fn drop(&mut self) {
        self.withdraw();
    }
}
