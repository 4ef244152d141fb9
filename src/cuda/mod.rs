//! NVIDIA's driver: whether the program has loaded it, and which memory is a GPU's.
//!
//! zcoll never loads the driver, starts it or makes a context. It works in the contexts that the program has made.

pub(crate) mod driver;
mod place;

use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use self::driver::Driver;
pub(crate) use self::place::{Place, Resident};
use crate::libraries;

/// A host on which CUDA can run has one of these paths. `/dev/dxg` is that of WSL, and `nvidia-modprobe` makes the
/// others when a program first needs them.
pub const SIGNS_OF_DRIVER: &[&str] =
    &["/proc/driver/nvidia", "/dev/nvidiactl", "/dev/nvmap", "/dev/dxg", "/usr/bin/nvidia-modprobe"];

static IS_POSSIBLE: AtomicBool = AtomicBool::new(true);
static DRIVER: OnceLock<Driver> = OnceLock::new();

/// Whether a buffer could be on a GPU. On a host with no driver, this one test is all that a buffer costs.
#[inline(always)]
pub fn is_possible() -> bool {
    IS_POSSIBLE.load(Relaxed)
}

/// Whether the program has loaded a driver that zcoll can use.
#[inline(always)]
pub fn is_loaded() -> bool {
    is_possible() && driver().is_some()
}

/// The driver, if the program had loaded it by the start of this [tick](libraries::tick).
#[inline(never)]
pub(crate) fn driver() -> Option<&'static Driver> {
    static SEEN: AtomicU64 = AtomicU64::new(0);
    DRIVER.get().or_else(|| {
        let tick = libraries::tick();
        if SEEN.load(Acquire) != tick {
            look();
            SEEN.store(tick, Release);
        }
        DRIVER.get()
    })
}

/// Looks for the driver now, and returns whether the program has loaded one that zcoll can use.
#[cold]
pub fn look() -> bool {
    static LOADS: AtomicU64 = AtomicU64::new(0);
    static HOST_HAS_DRIVER: OnceLock<bool> = OnceLock::new();
    let loads = libraries::count();
    if LOADS.load(Acquire) != loads {
        if let Some(found) = libraries::find(&["libcuda."]).and_then(|path| Driver::open(&path)) {
            DRIVER.get_or_init(|| found);
        }
        LOADS.store(loads, Release);
    }
    let has_driver = *HOST_HAS_DRIVER.get_or_init(|| SIGNS_OF_DRIVER.iter().any(|path| Path::new(path).exists()));
    IS_POSSIBLE.store(has_driver || DRIVER.get().is_some(), Relaxed);
    DRIVER.get().is_some()
}
