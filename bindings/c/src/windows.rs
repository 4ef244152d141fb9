//! One-sided operations.

use std::ffi::{c_int, c_void};

use zcoll::{Buffer, Lock, Result, Target, Window};

use crate::comm::{inner, zcoll_comm};
use crate::ops::{ZCOLL_OP_NO_OP, chosen, zcoll_op};
use crate::status::{array, create, destroy, given, guard, zcoll_status};
use crate::types::{datatype, view, view_mut, zcoll_type};

/// Memory on each rank that every rank can read and write, with no call by its owner. An access returns when its own
/// buffers are done with, and others see it after a flush, an unlock or a fence.
pub struct zcoll_window(Window<u8>);

/// Where an access goes: `count` instances of a type, from a byte of a rank's window on.
#[repr(C)]
pub struct zcoll_target {
    rank: usize,
    offset: usize,
    count: usize,
    of: *const zcoll_type,
}

impl zcoll_target {
    unsafe fn checked(&self) -> Result<Target<'_>> {
        // SAFETY: the crate's contract.
        Ok(Target::new(self.rank, self.offset).with_count(datatype(unsafe { self.of.as_ref() })?, self.count))
    }
}

fn on(window: Option<&mut zcoll_window>, work: impl FnOnce(&mut Window<u8>) -> Result<()>) -> zcoll_status {
    guard(|| work(&mut given(window, "the window")?.0))
}

/// Collective. A window of zeros, with any number of bytes on each rank. Unless `memory` is NULL, it gets the address
/// of this rank's, which may be used directly between two fences while no rank accesses it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_window_new(
    comm: Option<&mut zcoll_comm>,
    bytes: usize,
    memory: *mut *mut c_void,
    out: *mut *mut zcoll_window,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe {
        create(out, || {
            let mut buffer = Buffer::<u8>::zeroed(bytes)?;
            let address = buffer.as_mut_ptr().cast();
            let window = inner(comm)?.window(buffer)?;
            std::ptr::NonNull::new(memory).into_iter().for_each(|memory| memory.write(address));
            Ok(zcoll_window(window))
        })
    }
}

/// Frees a window without waiting for the other ranks, or does nothing with NULL. They can go on reaching its memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_window_free(window: *mut zcoll_window) {
    // SAFETY: the crate's contract.
    unsafe { destroy(window) }
}

/// Copies data into a window.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_put(
    window: Option<&mut zcoll_window>,
    data: *const c_void,
    count: usize,
    of: Option<&zcoll_type>,
    target: zcoll_target,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    on(window, |window| unsafe { window.put(view(data, count, of)?, target.checked()?) })
}

/// Copies data out of a window.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_get(
    window: Option<&mut zcoll_window>,
    room: *mut c_void,
    count: usize,
    of: Option<&zcoll_type>,
    target: zcoll_target,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    on(window, |window| unsafe { window.get(view_mut(room, count, of)?, target.checked()?) })
}

/// Combines data into a window with a built-in op, atomically for each element. Unless `old` is NULL, it gets the
/// elements as they were, in the data's layout. With ZCOLL_OP_NO_OP, `data` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_accumulate(
    window: Option<&mut zcoll_window>,
    data: *const c_void,
    old: *mut c_void,
    count: usize,
    of: Option<&zcoll_type>,
    target: zcoll_target,
    op: zcoll_op,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    on(window, |window| unsafe {
        if old.is_null() {
            return window.accumulate(view(data, count, of)?, target.checked()?, chosen(op)?);
        }
        let data = view(data, if op == ZCOLL_OP_NO_OP { 0 } else { count }, of)?;
        window.get_accumulate(data, view_mut(old, count, of)?, target.checked()?, chosen(op)?)
    })
}

/// Stores `desired` if up to 64 bytes of a window are as `expected`, and puts what they were in `old`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_compare_and_swap(
    window: Option<&mut zcoll_window>,
    expected: *const c_void,
    desired: *const c_void,
    old: *mut c_void,
    bytes: usize,
    rank: usize,
    offset: usize,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    on(window, |window| unsafe {
        let old = given(std::ptr::NonNull::new(old.cast::<u8>()), "the place for the result")?;
        let (expected, desired) = (array(expected.cast(), bytes)?, array(desired.cast(), bytes)?);
        let found = window.compare_and_swap_bytes(expected, desired, Target::new(rank, offset))?;
        old.as_ptr().copy_from(found.as_ptr(), bytes);
        Ok(())
    })
}

/// Waits until this rank's accesses to a rank have taken effect there.
#[unsafe(no_mangle)]
pub extern "C" fn zcoll_flush(window: Option<&mut zcoll_window>, rank: usize) -> zcoll_status {
    on(window, |window| window.flush(rank))
}

/// Likewise for every rank.
#[unsafe(no_mangle)]
pub extern "C" fn zcoll_flush_all(window: Option<&mut zcoll_window>) -> zcoll_status {
    on(window, Window::flush_all)
}

/// Collective. Every access that any rank made before it has taken effect when it returns.
#[unsafe(no_mangle)]
pub extern "C" fn zcoll_fence(window: Option<&mut zcoll_window>) -> zcoll_status {
    on(window, Window::fence)
}

/// Takes the lock of a rank's window. It keeps out only other holders.
#[unsafe(no_mangle)]
pub extern "C" fn zcoll_lock(window: Option<&mut zcoll_window>, rank: usize, is_exclusive: c_int) -> zcoll_status {
    on(window, |window| window.lock(rank, if is_exclusive != 0 { Lock::Exclusive } else { Lock::Shared }))
}

/// Flushes, and gives the lock up.
#[unsafe(no_mangle)]
pub extern "C" fn zcoll_unlock(window: Option<&mut zcoll_window>, rank: usize) -> zcoll_status {
    on(window, |window| window.unlock(rank))
}
