//! Attaching, flushing and detaching the buffers of buffered sends. A session's buffer serves only the host's messages.

use crate::host::{Handle, Pointer};
use crate::messages::buffers::{flush, note, start_flush};

both_widths! {
    Buffer_detach(buffer: Pointer, len: *mut Count), on_host => flush("MPI_Buffer_detach", None, on_host);
    Comm_attach_buffer(comm: Handle, buffer: Pointer, len: Count), on_host => note(on_host(), comm, true);
    Comm_detach_buffer(comm: Handle, buffer: Pointer, len: *mut Count), on_host =>
        note(flush("MPI_Comm_detach_buffer", Some(comm), on_host), comm, false);
}

export!("", Buffer_flush(), on_host => flush("MPI_Buffer_flush", None, on_host));
export!("", Buffer_iflush(out: Pointer), on_host => start_flush(None, out, on_host));
export!("", Comm_flush_buffer(comm: Handle), on_host => flush("MPI_Comm_flush_buffer", Some(comm), on_host));
export!("", Comm_iflush_buffer(comm: Handle, out: Pointer), on_host => start_flush(Some(comm), out, on_host));
