//! Keeping the host going. A rank that is waited for may itself be waiting, in a send, for this one's MPI.
//!
//! Testing a request that never completes makes both hosts progress. Probing does not: MPICH skips
//! it on a communicator of one, and on any other a message of the program's could match.

use std::ffi::c_int;
use std::ptr::{null_mut, without_provenance_mut};

use parking_lot::Mutex;
use zcoll::{Idle, Mailbox};

use super::{Handle, Host, Pointer};

/// The place of the request's handle, and whether it has one.
static REQUEST: Mutex<(Handle, bool)> = Mutex::new((0, false));

/// It stands for all three callbacks, since it reads no argument.
extern "C" fn succeed() -> c_int {
    0
}

unsafe fn test(host: &Host, request: Pointer) {
    // SAFETY: the caller vouches for the request.
    unsafe { (host.mpi.Test)(request, &mut 0, without_provenance_mut(host.no_status)) };
}

/// A program that only polls has to keep the host going too. A tight loop does so in some of its polls.
#[inline]
pub fn after_empty_poll() {
    if !Mailbox::is_hurried() {
        turn();
    }
}

/// The idle hook.
pub fn turn() -> Idle {
    if let (Some(host), Some((place, exists))) = (Host::get(), REQUEST.try_lock().as_deref_mut()) {
        let request = std::ptr::from_mut(place).cast();
        // SAFETY: this thread is within an MPI call, and has the request to itself.
        unsafe {
            *exists = *exists || (host.mpi.Grequest_start)(succeed, succeed, succeed, null_mut(), request) == 0;
            if *exists {
                test(host, request);
            }
        }
    }
    Idle::StayAwake
}

/// The host has to be finalised with no request pending.
pub fn finish(host: &Host) {
    let (mut place, exists) = std::mem::take(&mut *REQUEST.lock());
    if exists {
        // SAFETY: the request is live.
        unsafe {
            (host.mpi.Grequest_complete)(crate::host::handle_at((&raw const place).cast(), 0));
            test(host, (&raw mut place).cast());
        }
    }
}
