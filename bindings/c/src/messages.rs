//! Messages between two ranks.

use std::ffi::c_void;

use zcoll::{Call, Result};

use crate::comm::{inner, zcoll_comm};
use crate::requests::{calls, request, zcoll_request};
use crate::status::{guard, zcoll_status};
use crate::types::{view, view_mut, zcoll_type};

/// As a source or a tag, it takes any.
pub const ZCOLL_ANY: i64 = -1;

/// What a receive got.
#[repr(C)]
pub struct zcoll_received {
    source: usize,
    tag: u32,
    bytes: usize,
}

fn or_any<T: TryFrom<i64>>(number: i64) -> Result<Option<T>> {
    let refusal = |_| zcoll::Error::Argument(format!("{number} is no rank or tag; give one from 0, or ZCOLL_ANY"));
    (number != ZCOLL_ANY).then(|| T::try_from(number).map_err(refusal)).transpose()
}

pub unsafe fn report(status: zcoll::Status, out: *mut zcoll_received) {
    if !out.is_null() {
        // SAFETY: the crate's contract.
        unsafe { out.write(zcoll_received { source: status.source, tag: status.tag, bytes: status.bytes }) };
    }
}

calls! {
    /// Sends a message.
    zcoll_send zcoll_isend zcoll_send_init
    (data: *const c_void, count: usize, of: Option<&zcoll_type>, to: usize, tag: u32) {
        Call::send(view(data, count, of)?, to, tag)
    }
}

/// Receives a message that fits the room. `received` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_recv(
    comm: Option<&mut zcoll_comm>,
    room: *mut c_void,
    room_count: usize,
    room_of: Option<&zcoll_type>,
    from: i64,
    tag: i64,
    received: *mut zcoll_received,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe {
        guard(|| {
            inner(comm)?
                .recv(view_mut(room, room_count, room_of)?, or_any(from)?, or_any(tag)?)
                .map(|status| report(status, received))
        })
    }
}

calls! {
    zcoll_irecv zcoll_recv_init
    (room: *mut c_void, room_count: usize, room_of: Option<&zcoll_type>, from: i64, tag: i64) {
        Call::recv(view_mut(room, room_count, room_of)?, or_any(from)?, or_any(tag)?)
    } only
}

/// A send and a receive at once, with one tag.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zcoll_sendrecv(
    comm: Option<&mut zcoll_comm>,
    data: *const c_void,
    count: usize,
    of: Option<&zcoll_type>,
    to: usize,
    room: *mut c_void,
    room_count: usize,
    room_of: Option<&zcoll_type>,
    from: i64,
    tag: u32,
    received: *mut zcoll_received,
) -> zcoll_status {
    // SAFETY: the crate's contract.
    unsafe {
        guard(|| {
            let (data, room) = (view(data, count, of)?, view_mut(room, room_count, room_of)?);
            inner(comm)?.sendrecv(data, to, room, or_any(from)?, tag).map(|status| report(status, received))
        })
    }
}

calls! {
    zcoll_isendrecv zcoll_sendrecv_init
    (data: *const c_void, count: usize, of: Option<&zcoll_type>, to: usize,
        room: *mut c_void, room_count: usize, room_of: Option<&zcoll_type>, from: i64, tag: u32) {
        Call::sendrecv(view(data, count, of)?, to, view_mut(room, room_count, room_of)?, or_any(from)?, tag)
    } only
}
