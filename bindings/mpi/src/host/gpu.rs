//! Whether a buffer could be in the memory of a GPU that zcoll cannot use. That takes both a runtime in the process and its
//! driver on the host.

use std::path::Path;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};

use zcoll::{cuda, libraries};

use super::tick;

/// The libraries of each runtime, and the paths of which a host with its driver has one. `/dev/dxg` is that of WSL.
/// CUDA comes first, and counts only if its driver is too old for zcoll.
const RUNTIMES: [(&[&str], &[&str]); 3] = [
    (&["libcuda."], cuda::SIGNS_OF_DRIVER),
    (&["libamdhip", "libhsa-runtime"], &["/dev/kfd", "/dev/dxg"]),
    (&["libze_loader", "libsycl"], &["/sys/module/i915", "/sys/module/xe", "/dev/accel", "/dev/dxg"]),
];

static FOUND: AtomicBool = AtomicBool::new(false);

/// [`is_in_use`] as of this [`tick`], since asking the loader takes a lock.
#[inline]
pub fn may_have_memory() -> bool {
    tick::catch_up();
    was_found()
}

/// The same, for a call that has caught up already.
#[inline]
pub fn was_found() -> bool {
    FOUND.load(Relaxed)
}

/// The names are read again only when a library has been loaded. The paths always are, as a runtime can load its driver.
#[cold]
pub fn is_in_use() -> bool {
    static LOADS: AtomicU64 = AtomicU64::new(0);
    /// A bit for each runtime.
    static LOADED: AtomicU8 = AtomicU8::new(0);
    let loads = libraries::count();
    if LOADS.load(Acquire) != loads {
        let found = RUNTIMES.iter().rfold(0, |bits, it| bits << 1 | u8::from(libraries::find(it.0).is_some()));
        LOADED.fetch_or(found & !u8::from(cuda::look()), Relaxed);
        LOADS.store(loads, Release);
    }
    let here = RUNTIMES.iter().enumerate().filter(|(index, _)| LOADED.load(Relaxed) >> index & 1 == 1);
    if !FOUND.load(Relaxed) && here.flat_map(|(_, runtime)| runtime.1).any(|path| Path::new(path).exists()) {
        FOUND.store(true, Relaxed);
    }
    FOUND.load(Relaxed)
}
