//! Large-count calls on an MPI that has none.
//!
//! That happens only under the wrong MPI, when a program such as mpi4py sees that this library
//! has the `_c` forms and takes them for its MPI's. They then become the host's `int` forms.

use std::ffi::{c_int, c_void};
use std::mem::transmute;

use super::{Handle, Pointer, loaded};
use crate::say::say;

pub fn give_up(why: impl std::fmt::Display) -> ! {
    say(format_args!("{why}; build this library with the mpicc of the program's MPI"));
    std::process::exit(1)
}

fn fit(count: i64) -> c_int {
    count.try_into().unwrap_or_else(|_| give_up("a count is too large for the program's MPI"))
}

/// The entries in a call's arrays.
unsafe fn peers(comm: Handle) -> usize {
    let ask = |name| {
        let (function, mut value) = (loaded::function(name).unwrap_or_else(|| give_up("there is no MPI")), 0);
        // SAFETY: each of the three has this signature, and the handle is valid.
        unsafe { transmute::<Pointer, extern "C" fn(Handle, &mut c_int) -> c_int>(function)(comm, &mut value) };
        value as usize
    };
    ask(if ask("Comm_test_inter") == 0 { "Comm_size" } else { "Comm_remote_size" })
}

pub trait Argument: Copy {
    /// What to pass in its place. `arrays` keeps what that points to, which has an entry for each rank of `comm`.
    unsafe fn narrowed(self, _comm: Option<Handle>, _arrays: &mut Vec<Vec<c_int>>) -> Self {
        self
    }
}

impl Argument for c_int {}
impl Argument for Handle {}
impl Argument for isize {}
impl Argument for Pointer {}
impl Argument for *const c_void {}
impl Argument for *const c_int {}
impl Argument for *mut c_int {}
impl Argument for *const isize {}

impl Argument for i64 {
    unsafe fn narrowed(self, _: Option<Handle>, _: &mut Vec<Vec<c_int>>) -> Self {
        fit(self).into()
    }
}

/// A position is within a buffer whose length fits, so its upper half stays 0.
impl Argument for *mut i64 {
    unsafe fn narrowed(self, _: Option<Handle>, _: &mut Vec<Vec<c_int>>) -> Self {
        self.wrapping_byte_add(if cfg!(target_endian = "big") { 4 } else { 0 })
    }
}

impl Argument for *const i64 {
    unsafe fn narrowed(self, comm: Option<Handle>, arrays: &mut Vec<Vec<c_int>>) -> Self {
        if self.is_null() {
            return self;
        }
        let comm = comm.unwrap_or_else(|| give_up("the program's MPI has no neighbourhood calls with large counts"));
        // SAFETY: the array has an entry for each peer.
        arrays.push(unsafe { std::slice::from_raw_parts(self, peers(comm)) }.iter().map(|&count| fit(count)).collect());
        arrays[arrays.len() - 1].as_ptr().cast()
    }
}
