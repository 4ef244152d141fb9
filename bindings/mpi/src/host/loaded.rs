//! The libraries in this process: where the host's symbols are, and whose some code is.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;

use parking_lot::Mutex;

const HOSTS: [&str; 3] = ["libmpi.so", "libmpich.so", "libmpi_abi.so"];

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

fn is_named(path: &CStr, starts: &[&str]) -> bool {
    let file = path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    starts.iter().any(|start| file.starts_with(start.as_bytes()))
}

/// How many libraries have been loaded so far.
pub fn count() -> u64 {
    let mut loads = 0;
    any(|first| std::mem::replace(&mut loads, first.dlpi_adds) == 0);
    loads
}

/// The path of the library that has an address, and whether the address is in a function that it exports.
fn owner(address: *const c_void) -> Option<(&'static CStr, bool)> {
    // SAFETY: zeros are a valid record, which `dladdr` fills with a string if it succeeds. Such libraries stay loaded.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address, &mut found) != 0).then(|| (CStr::from_ptr(found.dli_fname), !found.dli_sname.is_null()))
    }
}

/// Whether an address is in such a library, and in none of the functions that it exports.
pub fn is_unnamed_code_of(address: *const c_void, starts: &[&str]) -> bool {
    owner(address).is_some_and(|(path, is_exported)| !is_exported && is_named(path, starts))
}

fn imports_pmpi(path: &CStr) -> Option<bool> {
    let file = std::fs::File::open(OsStr::from_bytes(path.to_bytes())).ok()?;
    let mut library = elf::ElfStream::<elf::endian::AnyEndian, _>::open_stream(file).ok()?;
    let (symbols, names) = library.dynamic_symbol_table().ok()??;
    let mut imports = symbols.iter().filter(elf::symbol::Symbol::is_undefined);
    Some(imports.any(|symbol| names.get(symbol.st_name as usize).is_ok_and(|name| name.starts_with("PMPI_"))))
}

/// The `MPI_` function of a profiling tool that is loaded behind this library, and whether the tool calls `PMPI_` names.
/// One that looks up the next library by itself never comes back here.
fn wrapper(name: &str) -> Option<(*mut c_void, bool)> {
    static CALLS_BACK: Mutex<BTreeMap<&CStr, bool>> = Mutex::new(BTreeMap::new());
    let found = symbol(libc::RTLD_NEXT, &CString::new(format!("MPI_{name}")).ok()?)?;
    let (path, hosts) = (owner(found)?.0, owner(function(name)?)?.0);
    let calls_back = || *CALLS_BACK.lock().entry(path).or_insert_with(|| imports_pmpi(path).unwrap_or(true));
    (path != hosts && !is_named(path, &HOSTS)).then(|| (found, calls_back()))
}

/// The tool's function that gets a program's call before this library does.
pub fn tool(name: &str) -> Option<*mut c_void> {
    wrapper(name).filter(|found| found.1).map(|found| found.0)
}

/// The function that gets the program's calls which zcoll leaves: the host's, or that of a tool which never comes back.
pub fn callee(name: &str) -> Option<*mut c_void> {
    wrapper(name).filter(|found| !found.1).map(|found| found.0).or_else(|| function(name))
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
