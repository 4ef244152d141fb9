//! Buffers in a GPU's memory.
//!
//! Neither the CPU nor an adapter touches such a buffer. A call works on a [`Mirror`], which is the buffer's packed stream
//! in pinned memory, and one kernel fills or empties that a chunk at a time while the call goes on.

mod context;
mod job;
mod lane;
#[cfg(any(test, feature = "cli"))]
pub(crate) mod memory;
mod mirror;
mod pool;
mod table;

use std::sync::Arc;

use parking_lot::Mutex;

use self::context::ContextId;
use self::job::Walk;
use self::lane::{Lane, Lanes};
pub(crate) use self::mirror::Mirror;
use self::pool::Pool;
use self::table::Tables;
use crate::cuda::driver::Handle;
use crate::datatype::Region;
use crate::error::Result;

const PTX: &str = concat!(include_str!("kernel.ptx"), "\0");

/// What zcoll keeps in one of the program's contexts.
struct Gpu {
    context: ContextId,
    kernel: Handle,
    lanes: Arc<Lanes>,
    slots: Arc<Pool>,
    tables: Tables,
}

impl Gpu {
    /// The state of the context in which a region lies.
    fn of(region: &Region) -> Result<Arc<Self>> {
        static ALL: Mutex<Vec<Arc<Gpu>>> = Mutex::new(Vec::new());
        let (context, mut all) = (ContextId::of(region.base().addr())?, ALL.lock());
        if let Some(known) = all.iter().find(|known| known.context == context) {
            return Ok(known.clone());
        }
        all.retain(|known| !context.replaces(known.context));
        let new = Arc::new(Self::new(context)?);
        all.push(new.clone());
        Ok(new)
    }

    fn new(context: ContextId) -> Result<Self> {
        let (driver, mut module, mut kernel) = (context.enter()?, 0, 0);
        // SAFETY: both strings end in a zero.
        unsafe {
            (driver.cuModuleLoadData)(&mut module, PTX.as_ptr().cast()).or_cannot("load zcoll's kernel")?;
            (driver.cuModuleGetFunction)(&mut kernel, module, c"zcoll_walk".as_ptr())
                .or_cannot("load zcoll's kernel")?;
        }
        Ok(Self { context, kernel, lanes: Arc::default(), slots: Pool::pinned(context), tables: Tables::new(context) })
    }
}

/// Copies one region to another of the same length in one launch, and waits for that. It returns `false` and does nothing
/// unless both lie in one context, and one of them is a single run.
pub(crate) fn copy_within(to: &Region, from: &Region) -> Result<bool> {
    let is_run = |region: &Region| region.layout().shape().is_none();
    if !(to.is_on_gpu() && from.is_on_gpu() && (is_run(to) || is_run(from))) {
        return Ok(false);
    }
    let (typed, packed, packs) = if is_run(to) { (from, to, true) } else { (to, from, false) };
    let gpu = Gpu::of(typed)?;
    if ContextId::of(packed.base().addr())? != gpu.context {
        return Ok(false);
    }
    let (walk, driver) = (Walk::new(&gpu, typed)?, gpu.context.enter()?);
    let mut lane = Lane::after(&gpu.lanes, &driver, &[to, from])?;
    // SAFETY: both regions are borrowed, and the table is kept, until the lane has been waited for or dropped.
    unsafe { walk.launch(&driver, lane.stream(), packed.base().addr() + packed.start(), 0..to.len(), packs) }?;
    lane.wait().map(|()| true)
}
