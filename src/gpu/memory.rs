//! Memory on a GPU for `zcoll check`, which starts the driver and takes a context as any program does.

use std::ffi::c_void;
use std::sync::OnceLock;

use super::context::{ContextId, driver};
use super::pool::{Block, Pool};
use crate::convertor::local::copy;
use crate::cuda;
use crate::datatype::Datatype;
use crate::error::{Error, Result, refuse};

/// Bytes on the first GPU that `CUDA_VISIBLE_DEVICES` allows.
pub struct GpuMemory {
    block: Block,
    len: usize,
}

fn start() -> Result<ContextId> {
    // SAFETY: the driver is made to be loaded at any time.
    let library = unsafe { libloading::Library::new("libcuda.so.1") };
    std::mem::forget(library.map_err(|cause| Error::Device(format!("{cause}; run on a host with NVIDIA's driver")))?);
    if !cuda::look() {
        refuse!(Device, "NVIDIA's driver is too old; zcoll needs one for CUDA 12.0 or later");
    }
    let mut context = 0;
    // SAFETY: these only store their answers.
    unsafe {
        (driver().cuInit)(0).or_cannot("start")?;
        (driver().cuDevicePrimaryCtxRetain)(&mut context, 0).or_cannot("make a context")?;
    }
    ContextId::with_handle(context)
}

impl GpuMemory {
    /// Allocates a copy of some bytes.
    pub fn new(bytes: &[u8]) -> Result<Self> {
        static CONTEXT: OnceLock<Result<ContextId>> = OnceLock::new();
        let block = Pool::on_gpu(CONTEXT.get_or_init(start).clone()?).take(bytes.len())?;
        let memory = Self { block, len: bytes.len() };
        memory.write(bytes).map(|()| memory)
    }

    /// The address of the first byte.
    pub fn origin(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.block.address())
    }

    /// Replaces all of its bytes.
    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        // SAFETY: the block holds that many bytes. Whoever has made another view of it has vouched for that.
        copy(bytes, unsafe { Datatype::of::<u8>().view_raw_mut(self.origin(), self.len) }?)
    }

    /// Returns all of its bytes.
    pub fn read(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0u8; self.len];
        // SAFETY: as for `write`.
        copy(unsafe { Datatype::of::<u8>().view_raw(self.origin(), self.len) }?, &mut bytes).map(|()| bytes)
    }
}
