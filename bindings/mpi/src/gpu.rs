//! Whether a buffer could be in a GPU's memory, which takes both a runtime in the process and its driver on the host.

use std::path::Path;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};

use crate::loaded;

/// The libraries of each runtime, and the paths of which a host with its driver has one. `/dev/dxg` is that of WSL.
const RUNTIMES: [(&[&str], &[&str]); 3] = [
    (&["libcuda.", "libcudart"], &["/proc/driver/nvidia", "/dev/nvidiactl", "/dev/nvmap", "/dev/dxg"]),
    (&["libamdhip", "libhsa-runtime"], &["/dev/kfd", "/dev/dxg"]),
    (&["libze_loader", "libsycl"], &["/sys/module/i915", "/sys/module/xe", "/dev/accel", "/dev/dxg"]),
];

static FOUND: AtomicBool = AtomicBool::new(false);

/// [`is_in_use`] as of this tick of the coarse clock, since asking the loader takes a lock. A tick is at most 10 ms,
/// which is less than a runtime takes to start and hand out memory.
#[inline(always)]
pub fn may_have_memory() -> bool {
    static ASKED: AtomicU64 = AtomicU64::new(0);
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes the time that it is given.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut now) };
    let tick = (now.tv_sec as u64) << 32 | now.tv_nsec as u64;
    if ASKED.load(Acquire) != tick {
        is_in_use();
        ASKED.store(tick, Release);
    }
    FOUND.load(Relaxed)
}

/// The names are read again only when a library has been loaded. The paths always are, as a runtime can load its driver.
#[cold]
pub fn is_in_use() -> bool {
    static LOADS: AtomicU64 = AtomicU64::new(0);
    /// A bit for each runtime.
    static LOADED: AtomicU8 = AtomicU8::new(0);
    let loads = loaded::count();
    if LOADS.load(Acquire) != loads {
        LOADED
            .fetch_or(RUNTIMES.iter().rfold(0, |bits, it| bits << 1 | u8::from(loaded::find(it.0).is_some())), Relaxed);
        LOADS.store(loads, Release);
    }
    let here = RUNTIMES.iter().enumerate().filter(|(index, _)| LOADED.load(Relaxed) >> index & 1 == 1);
    if !FOUND.load(Relaxed) && here.flat_map(|(_, runtime)| runtime.1).any(|path| Path::new(path).exists()) {
        FOUND.store(true, Relaxed);
    }
    FOUND.load(Relaxed)
}
