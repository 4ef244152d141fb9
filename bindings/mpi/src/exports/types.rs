//! Committing, duplicating and freeing datatypes.

use std::ffi::c_int;
use std::mem::transmute;
use std::sync::LazyLock;

use crate::data::{sections, types};
use crate::host::narrow::give_up;
use crate::host::{Handle, Host, Pointer, handle_at, loaded, zcoll_host_is_open_mpi};

export!("", Type_free(handle: Pointer), on_host => {
    sections::forget(handle);
    types::while_freeing(if handle.is_null() { 0 } else { handle_at(handle, 0) }, on_host)
});

// A duplicate needs no commit, so any earlier type with its handle is forgotten here.
export!("", Type_dup(old: Handle, new: Pointer), on_host => {
    let code = on_host();
    (code == 0).then(|| types::forget(handle_at(new, 0)));
    code
});

/// `MPI_Type_commit` or `PMPI_Type_commit`, from host.c, with the address that it returns to.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn zcoll_type_commit(handle: Pointer, caller: Pointer, is_profiled: c_int) -> c_int {
    type Commit = unsafe extern "C-unwind" fn(Pointer) -> c_int;
    static NEXT: LazyLock<[Commit; 2]> = LazyLock::new(|| {
        let hosts = loaded::callee("Type_commit").unwrap_or_else(|| give_up("there is no MPI_Type_commit"));
        // SAFETY: this is their signature.
        [loaded::tool("Type_commit").unwrap_or(hosts), hosts]
            .map(|found| unsafe { transmute::<Pointer, Commit>(found) })
    });
    // SAFETY: the program's promises, and a type that has been committed is valid.
    unsafe {
        if let Some(host) = Host::get().filter(|_| zcoll_host_is_open_mpi == 1 && !handle.is_null()) {
            types::before_commit(host, handle_at(handle, 0));
        }
        let code = NEXT[is_profiled as usize](handle);
        (code == 0 && zcoll_host_is_open_mpi == 0).then(|| sections::note(handle, caller));
        code
    }
}
