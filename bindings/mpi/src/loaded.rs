//! The libraries in this process: where the host's symbols are, and whether a GPU runtime is among them.

use std::ffi::{CStr, CString, c_int, c_void};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

const HOSTS: [&str; 3] = ["libmpi.so", "libmpich.so", "libmpi_abi.so"];
const GPU_RUNTIMES: [&str; 6] = ["libcuda.", "libcudart", "libamdhip", "libhsa-runtime", "libze_loader", "libsycl"];

/// Shows `visit` each library until it returns `true`, and returns whether it did.
#[inline]
fn any<F: FnMut(&libc::dl_phdr_info) -> bool>(mut visit: F) -> bool {
    unsafe extern "C" fn each<F: FnMut(&libc::dl_phdr_info) -> bool>(
        info: *mut libc::dl_phdr_info,
        _: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: both are what was given below, or by the loader, for this call.
        unsafe { (*visit.cast::<F>())(&*info).into() }
    }
    // SAFETY: the closure outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(each::<F>), (&raw mut visit).cast()) != 0 }
}

/// The path of a library whose file's name starts in one of these ways.
pub fn find(starts: &[&str]) -> Option<CString> {
    let mut found = None;
    any(|library| {
        // SAFETY: the loader gives a string.
        let path = unsafe { CStr::from_ptr(library.dlpi_name) };
        let file = path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        found = starts.iter().any(|start| file.starts_with(start.as_bytes())).then(|| path.to_owned());
        found.is_some()
    });
    found
}

static FOUND: AtomicBool = AtomicBool::new(false);

/// Whether a buffer could be in a GPU's memory. Asking the loader takes a lock, so it is done once in a tick of the
/// coarse clock: at most 10 ms, which is less than a runtime takes to start and hand out memory.
#[inline]
pub fn may_have_gpu_memory() -> bool {
    static ASKED: AtomicU64 = AtomicU64::new(0);
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes the time that it is given.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut now) };
    let tick = (now.tv_sec as u64) << 32 | now.tv_nsec as u64;
    if ASKED.load(Acquire) != tick {
        has_gpu_runtime();
        ASKED.store(tick, Release);
    }
    FOUND.load(Relaxed)
}

/// The names are read again only when a library has been loaded.
#[cold]
pub fn has_gpu_runtime() -> bool {
    static LOADS: AtomicU64 = AtomicU64::new(0);
    let mut loads = 0;
    any(|first| std::mem::replace(&mut loads, first.dlpi_adds) == 0);
    if LOADS.load(Acquire) != loads {
        FOUND.fetch_or(find(&GPU_RUNTIMES).is_some(), Relaxed);
        LOADS.store(loads, Release);
    }
    FOUND.load(Relaxed)
}

/// Looks in `scope`, and then in the host itself, which Python loads out of the global scope.
fn symbol(scope: *mut c_void, name: &CStr) -> Option<*mut c_void> {
    // SAFETY: the name is a string, and the library is one that is loaded already.
    let within = |scope| Some(unsafe { libc::dlsym(scope, name.as_ptr()) }).filter(|found| !found.is_null());
    // SAFETY: as above.
    let host = || Some(unsafe { libc::dlopen(find(&HOSTS)?.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) });
    within(scope).or_else(|| within(host().filter(|host| !host.is_null())?))
}

/// The host's own `PMPI_` function of this name.
pub fn function(name: &str) -> Option<*mut c_void> {
    symbol(libc::RTLD_NEXT, &CString::new(format!("PMPI_{name}")).ok()?)
}

/// One of the host's objects. The program may hold the copy that counts.
pub fn object(name: &CStr) -> Option<*mut c_void> {
    symbol(libc::RTLD_DEFAULT, name)
}
