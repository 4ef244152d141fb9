//! Memory that is zero-copy on every transport.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::{Mutex, PoisonError};

use zcoll::{Buffer, Error};

use crate::status::{given, guard, zcoll_status};

/// By address.
static BUFFERS: Mutex<BTreeMap<usize, Buffer<u8>>> = Mutex::new(BTreeMap::new());

/// Zeroed pages that are registered once, and that the node's other ranks read directly. A forked child gets a copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_alloc(bytes: usize, out: *mut *mut c_void) -> zcoll_status {
    guard(|| {
        let (out, mut buffer) =
            (given(std::ptr::NonNull::new(out), "the place for the result")?, Buffer::<u8>::zeroed(bytes)?);
        // SAFETY: the crate's contract.
        unsafe { out.write(buffer.as_mut_ptr().cast()) };
        BUFFERS.lock().unwrap_or_else(PoisonError::into_inner).insert(buffer.as_ptr().addr(), buffer);
        Ok(())
    })
}

/// Frees what zcoll_alloc() gave, or does nothing with NULL.
#[unsafe(no_mangle)]
pub extern "C" fn zcoll_free(memory: *mut c_void) -> zcoll_status {
    guard(|| match BUFFERS.lock().unwrap_or_else(PoisonError::into_inner).remove(&memory.addr()) {
        None if !memory.is_null() => {
            Err(Error::Argument("the memory is not from zcoll_alloc, or is free already".into()))
        }
        _ => Ok(()),
    })
}
