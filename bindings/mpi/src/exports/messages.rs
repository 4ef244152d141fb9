//! The host's point-to-point calls, which `profile` times.

use crate::host::{Handle, Pointer};
use crate::stats::time_message;

macro_rules! sends {
    ($($name:ident($($rest:ident: $type:ty),*) $row:literal;)*) => {
        both_widths! {$(
            $name(data: Pointer, n: Count, of: Handle, $($rest: $type),*), on_host =>
                time_message($row, Some((n.into(), of)), on_host);
        )*}
    };
}

sends! {
    Send(to: c_int, tag: c_int, comm: Handle) "send";
    Ssend(to: c_int, tag: c_int, comm: Handle) "send";
    Bsend(to: c_int, tag: c_int, comm: Handle) "send";
    Rsend(to: c_int, tag: c_int, comm: Handle) "send";
    Isend(to: c_int, tag: c_int, comm: Handle, out: Pointer) "isend";
    Issend(to: c_int, tag: c_int, comm: Handle, out: Pointer) "isend";
    Ibsend(to: c_int, tag: c_int, comm: Handle, out: Pointer) "isend";
    Irsend(to: c_int, tag: c_int, comm: Handle, out: Pointer) "isend";
    Sendrecv(to: c_int, tag: c_int, room: Pointer, m: Count, got: Handle, from: c_int, its: c_int, comm: Handle, out: Pointer) "sendrecv";
    Sendrecv_replace(to: c_int, tag: c_int, from: c_int, its: c_int, comm: Handle, out: Pointer) "sendrecv";
}

both_widths! {
    Recv(room: Pointer, n: Count, of: Handle, from: c_int, tag: c_int, comm: Handle, out: Pointer), on_host =>
        time_message("recv", None, on_host);
    Irecv(room: Pointer, n: Count, of: Handle, from: c_int, tag: c_int, comm: Handle, out: Pointer), on_host =>
        time_message("irecv", None, on_host);
    Mrecv(room: Pointer, n: Count, of: Handle, message: Pointer, out: Pointer), on_host =>
        time_message("recv", None, on_host);
}

export!("", Probe(from: c_int, tag: c_int, comm: Handle, out: Pointer), on_host => time_message("probe", None, on_host));
export!("", Iprobe(from: c_int, tag: c_int, comm: Handle, flag: Pointer, out: Pointer), on_host =>
    time_message("probe", None, on_host));
export!("", Mprobe(from: c_int, tag: c_int, comm: Handle, message: Pointer, out: Pointer), on_host =>
    time_message("probe", None, on_host));
export!("", Improbe(from: c_int, tag: c_int, comm: Handle, flag: Pointer, message: Pointer, out: Pointer), on_host =>
    time_message("probe", None, on_host));
