//! Memory that others can reach: the device through a registration, and the node's ranks through a mapping.

mod buffer;
mod cache;
pub(crate) mod heap;
mod inheritance;
mod kept;
mod scratch;
mod segment;
mod unmapping;

use std::ops::Range;
use std::sync::Arc;
/// The shared-memory protocols name these through this module, so that a test can put a model checker's here.
pub(crate) use std::sync::atomic::{AtomicU64 as Word, fence};

pub use self::buffer::Buffer;
pub(crate) use self::cache::{Cache, Found};
pub(crate) use self::scratch::{Scratch, Scratches};
pub(crate) use self::segment::{Mapping, Segment, anonymous_file, check_file_size};
use crate::error::Result;
pub(crate) use crate::os::page_size;

/// What a device may do to registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    /// Read it, for this rank or for a peer.
    Read,
    /// Read and write it, for this rank or for a peer.
    Write,
    /// The same, with writes landing in the order in which they came. No completion here stands between a window's.
    Window,
    /// Read and write it for this rank alone.
    Local,
}

/// Memory that a device knows. Dropping it revokes the keys.
pub(crate) trait Registration: Send + Sync {
    fn local_key(&self) -> u32;
    fn remote_key(&self) -> u32;
}

/// The means by which a transport registers memory.
pub(crate) trait Registrar: Send + Sync {
    /// The memory has to stay mapped for as long as work requests name it.
    fn register(self: Arc<Self>, addresses: Range<usize>, access: Access) -> Result<Arc<dyn Registration>>;
}
