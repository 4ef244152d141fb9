//! The libraries in this process: where the host's symbols are, and whose some code is.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;

use parking_lot::Mutex;
use zcoll::libraries::{find, is_named};

const HOSTS: [&str; 3] = ["libmpi.so", "libmpich.so", "libmpi_abi.so"];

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
    // The host's two names are mostly one function, and finding an address's owner takes a look at all its symbols.
    let (hosts, path) = (owner(function(name).filter(|&hosts| hosts != found)?)?.0, owner(found)?.0);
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
