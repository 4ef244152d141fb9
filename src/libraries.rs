//! The shared libraries that this process has loaded.

use std::ffi::{CStr, CString, c_int, c_void};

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
        found = is_named(path, starts).then(|| path.to_owned());
        found.is_some()
    });
    found
}

/// Whether the name of the file at `path` starts in one of these ways.
pub fn is_named(path: &CStr, starts: &[&str]) -> bool {
    let file = path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    starts.iter().any(|start| file.starts_with(start.as_bytes()))
}

/// How many libraries have been loaded so far. Asking takes the loader's lock.
pub fn count() -> u64 {
    let mut loads = 0;
    any(|first| std::mem::replace(&mut loads, first.dlpi_adds) == 0);
    loads
}

/// A number that changes with each tick of the coarse clock, which is at most 10 ms. A GPU's runtime takes longer than that
/// to start and hand out memory, so it is enough to look for one once in a tick.
#[inline(always)]
pub fn tick() -> u64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes the time that it is given.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut now) };
    (now.tv_sec as u64) << 32 | now.tv_nsec as u64
}
