//! The shared libraries that this process has loaded.

use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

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

/// The real path of the library or the program that has this code.
pub(crate) fn own_file() -> Option<PathBuf> {
    let (code, mut found) = (own_file as fn() -> _ as usize as u64, None);
    any(|library| {
        // SAFETY: the loader gives a string, and so many headers.
        let (path, segments) = unsafe {
            (
                CStr::from_ptr(library.dlpi_name),
                std::slice::from_raw_parts(library.dlpi_phdr, library.dlpi_phnum.into()),
            )
        };
        let offset = code.wrapping_sub(library.dlpi_addr);
        let is_ours = segments.iter().any(|segment| offset.wrapping_sub(segment.p_vaddr) < segment.p_memsz);
        found = is_ours.then(|| Path::new(OsStr::from_bytes(path.to_bytes())).to_owned());
        is_ours
    });
    // The program itself has no name there.
    found.and_then(|path| if path.as_os_str().is_empty() { std::env::current_exe() } else { path.canonicalize() }.ok())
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
