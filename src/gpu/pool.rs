//! Pinned slots and blocks of a GPU's memory, kept for reuse. Pinning takes about a millisecond, and freeing either kind
//! waits for the whole GPU.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::context::ContextId;
use crate::cuda::driver::Address;
use crate::error::{Error, Result};
use crate::memory::Buffer;

const SHORTEST: usize = 4 << 10;
/// Shorter blocks are cut from an allocation of this length.
const SLAB: usize = 1 << 20;
/// Idle slots may take this part of the machine's memory, so that eight ranks keep at most a quarter.
const IDLE_SHARE: u64 = 32;
const IDLE_ON_GPU: usize = 16 << 20;
/// `PORTABLE | DEVICEMAP`.
const PINNING: u32 = 3;

/// One allocation. Pinned memory is a `Buffer`, so it is also zero-copy on every transport.
struct Slab {
    context: ContextId,
    address: Address,
    /// The buffer, and its address for the CPU.
    pinned: Option<(Buffer<u8>, usize)>,
}

impl Slab {
    fn new(context: ContextId, len: usize, is_pinned: bool) -> Result<Self> {
        let (driver, mut address) = (context.enter()?, 0);
        if !is_pinned {
            // SAFETY: it only stores its answer.
            let status = unsafe { (driver.cuMemAlloc_v2)(&mut address, len) };
            return status.or_cannot(&format!("allocate {len} bytes")).map(|()| Self {
                context,
                address,
                pinned: None,
            });
        }
        let mut buffer = Buffer::<u8>::zeroed(len).map_err(|error| Error::System(error.to_string()))?;
        buffer.leave_out_of_forks();
        let start = buffer.as_mut_ptr();
        // SAFETY: the slab keeps the buffer until it has been unregistered.
        unsafe {
            (driver.cuMemHostRegister_v2)(start, len, PINNING)
                .or_cannot(&format!("pin {len} bytes to stage a buffer"))?;
            let mut slab = Self { context, address, pinned: Some((buffer, start.expose_provenance())) };
            (driver.cuMemHostGetDevicePointer_v2)(&mut slab.address, start, 0).or_cannot("map pinned memory")?;
            Ok(slab)
        }
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        let Some(driver) = self.context.enter().ok().filter(|_| !self.context.is_gone()) else { return };
        // SAFETY: no block of it is in use. After an error nothing more can be done.
        let _ = unsafe {
            match &mut self.pinned {
                Some((buffer, _)) => (driver.cuMemHostUnregister)(buffer.as_mut_ptr()),
                None => (driver.cuMemFree_v2)(self.address),
            }
        };
    }
}

pub(super) struct Pool {
    context: ContextId,
    is_pinned: bool,
    most_idle: usize,
    idle: Mutex<Idle>,
}

#[derive(Default)]
struct Idle {
    /// By length, each block's slab and its offset there.
    blocks: BTreeMap<usize, Vec<(Arc<Slab>, usize)>>,
    bytes: usize,
}

/// Dropping it gives it back, so nothing on the GPU may still be using it.
pub(super) struct Block {
    pool: Arc<Pool>,
    slab: Arc<Slab>,
    offset: usize,
    len: usize,
}

impl Pool {
    pub fn pinned(context: ContextId) -> Arc<Self> {
        let memory = nix::sys::sysinfo::sysinfo().map_or(0, |machine| machine.ram_total());
        Arc::new(Self { context, is_pinned: true, most_idle: (memory / IDLE_SHARE) as usize, idle: Mutex::default() })
    }

    pub fn on_gpu(context: ContextId) -> Arc<Self> {
        Arc::new(Self { context, is_pinned: false, most_idle: IDLE_ON_GPU, idle: Mutex::default() })
    }

    /// A block of at least `wanted` bytes. An idle one may be up to twice as long as a new one would be.
    pub fn take(self: &Arc<Self>, wanted: usize) -> Result<Block> {
        let whole = wanted.max(SHORTEST).next_power_of_two();
        let len = if whole <= SLAB { whole } else { wanted.next_multiple_of(whole / 8) };
        let mut idle = self.idle.lock();
        let found = idle.blocks.range_mut(len..=2 * len).find_map(|(&len, blocks)| Some((blocks.pop()?, len)));
        if let Some(((slab, offset), len)) = found {
            idle.bytes -= len;
            return Ok(Block { pool: self.clone(), slab, offset, len });
        }
        drop(idle);
        let (slab, mut idle) = (Arc::new(Slab::new(self.context, len.max(SLAB), self.is_pinned)?), self.idle.lock());
        idle.blocks.entry(len).or_default().extend((len..SLAB).step_by(len).map(|offset| (slab.clone(), offset)));
        idle.bytes += SLAB.saturating_sub(len);
        Ok(Block { pool: self.clone(), slab, offset: 0, len })
    }
}

impl Block {
    /// Its address for the GPU.
    pub fn address(&self) -> Address {
        self.slab.address + self.offset
    }

    /// A pinned block's address for the CPU.
    pub fn as_ptr(&self) -> *mut u8 {
        let (_, start) = self.slab.pinned.as_ref().expect("the block is pinned");
        std::ptr::with_exposed_provenance_mut(start + self.offset)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let (mut idle, mut freed) = (self.pool.idle.lock(), Vec::new());
        if self.len > self.pool.most_idle {
            return;
        }
        // Older blocks make room, since the program has gone on to another length.
        while idle.bytes + self.len > self.pool.most_idle {
            let Some((len, blocks)) = idle.blocks.pop_last() else { break };
            idle.bytes -= len * blocks.len();
            freed.push(blocks);
        }
        idle.blocks.entry(self.len).or_default().push((self.slab.clone(), self.offset));
        idle.bytes += self.len;
        // Freeing is slow, so the lock goes first.
        drop(idle);
    }
}
