//! Where a buffer lies, and in which of the program's contexts a kernel can reach it.

use std::ffi::c_int;

use super::driver::{Address, Context, Driver, Handle, Location, Status};
use crate::error::{Result, refuse};
use crate::layout::{Layout, Shape};

/// The attributes `CONTEXT`, `MEMORY_TYPE`, `IS_MANAGED`, `DEVICE_ORDINAL` and `MEMPOOL_HANDLE`.
const ATTRIBUTES: [c_int; 5] = [1, 2, 8, 9, 17];
const HOST_TYPE: u32 = 1;
const DEVICE_LOCATION: c_int = 1;
/// How many parts of a layout of absolute addresses are looked up, since each may be an allocation of its own.
const PARTS_LOOKED_UP: usize = 1024;

/// Whose memory all of a buffer is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Place {
    /// This includes pinned memory.
    Host,
    /// Both the CPU and this GPU can reach it.
    Managed(c_int),
    Device(c_int),
}

/// What the driver knows of one address.
pub(crate) struct Resident {
    place: Place,
    /// Memory that comes from a pool, or is mapped in pieces, belongs to no context.
    context: Context,
}

impl Resident {
    /// It needs no current context. A driver that has not been started knows no address.
    pub fn at(driver: &Driver, address: Address) -> Self {
        let (mut context, mut kind, mut is_managed, mut device, mut pool): (Context, u32, u32, c_int, Handle) =
            Default::default();
        let answers = [
            (&raw mut context).cast(),
            (&raw mut kind).cast(),
            (&raw mut is_managed).cast(),
            (&raw mut device).cast(),
            (&raw mut pool).cast(),
        ];
        // SAFETY: each answer has room of its own type.
        let status = unsafe { (driver.cuPointerGetAttributes)(5, ATTRIBUTES.as_ptr(), answers.as_ptr(), address) };
        let place = match kind {
            _ if status != Status::SUCCESS || kind == 0 => Place::Host,
            _ if is_managed != 0 => Place::Managed(device),
            HOST_TYPE if !is_mapped_for(driver, device, address, pool) => Place::Host,
            _ => Place::Device(device),
        };
        Self { place, context }
    }

    /// The memory's own context, or else the thread's if that is on the same GPU, or else the GPU's primary one.
    pub fn context(&self, driver: &Driver) -> Result<Context> {
        let (Place::Managed(device) | Place::Device(device)) = self.place else {
            refuse!(Argument, "a buffer is no longer on a GPU; free it only after its calls have ended");
        };
        let (mut context, mut current, mut is_active) = (self.context, -1, 0);
        // SAFETY: these only store their answers. Retaining a primary context that is active makes none.
        unsafe {
            if context == 0 && (driver.cuCtxGetDevice)(&mut current) == Status::SUCCESS && current == device {
                (driver.cuCtxGetCurrent)(&mut context).or_cannot("name the current context")?;
            } else if context == 0 {
                (driver.cuDevicePrimaryCtxGetState)(device, &mut 0, &mut is_active).or_cannot("find a context")?;
                if is_active == 0 {
                    refuse!(
                        Argument,
                        "a buffer is on GPU {device}, but this thread has no context there; make one current"
                    );
                }
                (driver.cuDevicePrimaryCtxRetain)(&mut context, device).or_cannot("find a context")?;
                (driver.cuDevicePrimaryCtxRelease_v2)(device).or_cannot("find a context")?;
            }
        }
        Ok(context)
    }
}

/// Whether memory that the driver calls the host's comes from a pool or is mapped in pieces, and the GPU has access to it.
/// The CPU may then have none.
fn is_mapped_for(driver: &Driver, device: c_int, address: Address, pool: Handle) -> bool {
    let (location, mut handle) = (Location { kind: DEVICE_LOCATION, id: device }, 0);
    let (mut to_pool, mut to_mapping) = (0, 0);
    // SAFETY: these only store their answers, which stay 0 after a failure.
    unsafe {
        if pool != 0 {
            let _ = (driver.cuMemPoolGetAccess)(&mut to_pool, pool, &location);
        } else if (driver.cuMemRetainAllocationHandle)(&mut handle, address) == Status::SUCCESS {
            let _ = ((driver.cuMemGetAccess)(&mut to_mapping, &location, address), (driver.cuMemRelease)(handle));
        }
    }
    to_pool != 0 || to_mapping != 0
}

impl Place {
    /// Where a layout with its offset 0 at `origin` lies. It fails if no one processor can reach all of it.
    pub fn of(driver: &Driver, origin: Address, layout: &Layout) -> Result<Self> {
        let at = |offset: isize| Resident::at(driver, origin.wrapping_add_signed(offset)).place;
        let Some(shape) = layout.shape() else {
            return Ok(if layout.size() == 0 { Self::Host } else { at(layout.first) });
        };
        let (offsets, parts): (&[isize], &[Layout]) = match shape {
            Shape::Index { offsets, .. } | Shape::Runs { offsets, .. } if origin == 0 => (offsets, &[]),
            Shape::Concat { parts, .. } if origin == 0 => (&[], parts),
            _ => (&[], &[]),
        };
        let listed = offsets.iter().copied().chain(parts.iter().map(|part| part.first)).take(PARTS_LOOKED_UP);
        let mut others = listed.map(|offset| layout.first + offset).chain([layout.span().end - 1]);
        others.try_fold(at(layout.span().start), |place, offset| place.and(at(offset)))
    }

    fn and(self, other: Self) -> Result<Self> {
        use Place::*;
        Ok(match (self, other) {
            _ if self == other => self,
            (Host | Managed(_), Host | Managed(_)) => Host,
            (Device(one), Managed(another)) | (Managed(another), Device(one)) if one == another => Device(one),
            _ => refuse!(
                Datatype,
                "one buffer lies partly on a GPU and partly elsewhere; keep it within its allocation, and its parts on one device"
            ),
        })
    }
}
