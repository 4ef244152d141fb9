//! What an `MPI_Status` says.

use std::ffi::c_int;

use zcoll::Letter;

use super::{
    Handle, Host, Pointer, clean, zcoll_host_status_error, zcoll_host_status_size, zcoll_host_status_source,
    zcoll_host_status_tag,
};

#[derive(Clone, Copy)]
pub struct Status {
    /// It is as wide as a letter's, so that no load has to wait for two stores.
    source: isize,
    tag: c_int,
    bytes: usize,
    is_cancelled: bool,
}

#[inline]
unsafe fn set(status: Pointer, field: c_int, value: c_int) {
    // SAFETY: the caller vouches for the status.
    unsafe { *status.byte_add(field as usize).cast() = value };
}

impl Status {
    /// That of a send or a collective.
    #[inline]
    pub fn empty(host: &Host) -> Self {
        Self { source: host.any_source as isize, tag: host.any_tag, bytes: 0, is_cancelled: false }
    }

    /// That of a receive from `MPI_PROC_NULL`.
    #[inline]
    pub fn from_nobody(host: &Host) -> Self {
        Self { source: host.nobody as isize, ..Self::empty(host) }
    }

    /// Of a message, as much of which as fits in `room` has been received.
    #[inline]
    pub fn of(host: &Host, Letter { source, tag, len, is_cancelled }: Letter, room: usize) -> Self {
        match is_cancelled {
            true => Self { is_cancelled, ..Self::empty(host) },
            false => Self { source: source as isize, tag: tag as c_int, bytes: len.min(room), is_cancelled },
        }
    }

    /// The sender's rank, if it is that of a message.
    #[inline]
    pub fn source(&self) -> Option<usize> {
        self.source.try_into().ok()
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Writes all but the error, unless the program ignores the status. The hosts count in bytes, whatever the type.
    #[inline]
    pub unsafe fn write(&self, host: &Host, status: Pointer) {
        if status.addr() != host.no_status && !status.is_null() {
            // SAFETY: the program's promises.
            unsafe {
                set(status, zcoll_host_status_source, self.source as c_int);
                set(status, zcoll_host_status_tag, self.tag);
                (host.mpi.Status_set_cancelled)(status, self.is_cancelled.into());
                (host.mpi.Status_set_elements_x)(status, host.byte, self.bytes as i64);
            }
        }
    }
}

/// The status of a null request has `MPI_SUCCESS`, where Open MPI leaves what was there.
pub unsafe fn clear_error_if_null(request: Handle, status: Pointer) {
    if Host::get().is_some_and(|host| clean(request) == host.request_null && status.addr() != host.no_status)
        && !status.is_null()
    {
        // SAFETY: the program's promises.
        unsafe { set(status, zcoll_host_status_error, 0) };
    }
}

/// An array of statuses, unless the program ignores them.
#[derive(Clone, Copy)]
pub struct Statuses(Pointer);

impl Statuses {
    #[inline]
    pub fn new(host: &Host, array: Pointer) -> Option<Self> {
        (array.addr() != host.no_statuses && !array.is_null()).then_some(Self(array))
    }

    #[inline]
    pub fn at(self, place: usize) -> Pointer {
        self.0.wrapping_byte_add(place * zcoll_host_status_size as usize)
    }

    #[inline]
    pub unsafe fn set_error(self, place: usize, code: c_int) {
        // SAFETY: the program's promises.
        unsafe { set(self.at(place), zcoll_host_status_error, code) };
    }
}
