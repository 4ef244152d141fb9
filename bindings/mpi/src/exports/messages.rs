//! Point-to-point calls.

use std::ptr::null_mut;

use crate::call::Form::{Blocking, Persistent, Started};
use crate::host::{Handle, Pointer};
use crate::messages::Manner::{Buffered, Replacing, Standard, Synchronous};
use crate::messages::probes::{self, Probe, probe};
use crate::messages::{Call, Side, make};

macro_rules! sends {
    ($($name:ident $started:ident $init:ident $manner:ident;)*) => {
        both_widths! {$(
            $name(data: Pointer, n: Count, of: Handle, peer: c_int, tag: c_int, comm: Handle), on_host =>
                make(send("send", comm, $manner, Side { data, count: n.into(), of, peer, tag }), (Blocking, null_mut()), on_host);
            $started(data: Pointer, n: Count, of: Handle, peer: c_int, tag: c_int, comm: Handle, out: Pointer), on_host =>
                make(send("isend", comm, $manner, Side { data, count: n.into(), of, peer, tag }), (Started, out), on_host);
            $init(data: Pointer, n: Count, of: Handle, peer: c_int, tag: c_int, comm: Handle, out: Pointer), on_host =>
                make(send("send_init", comm, $manner, Side { data, count: n.into(), of, peer, tag }), (Persistent, out), on_host);
        )*}
    };
}

#[inline(always)]
fn send(name: &'static str, comm: Handle, manner: crate::messages::Manner, side: Side) -> Call {
    Call { send: Some(side), manner, ..Call::named(name, comm) }
}

sends! {
    Send Isend Send_init Standard;
    Rsend Irsend Rsend_init Standard;
    Ssend Issend Ssend_init Synchronous;
    Bsend Ibsend Bsend_init Buffered;
}

macro_rules! receives {
    ($($name:ident $row:literal $form:ident;)*) => {
        both_widths! {$(
            $name(data: Pointer, n: Count, of: Handle, peer: c_int, tag: c_int, comm: Handle, out: Pointer), on_host => {
                let receive = Some(Side { data, count: n.into(), of, peer, tag });
                make(Call { receive, ..Call::named($row, comm) }, ($form, out), on_host)
            };
        )*}
    };
}

receives! {
    Recv "recv" Blocking;
    Irecv "irecv" Started;
    Recv_init "recv_init" Persistent;
}

macro_rules! exchanges {
    ($($both:ident $replacing:ident $matched:ident $row:literal $form:ident;)*) => {
        both_widths! {$(
            $both(
                data: Pointer, n: Count, of: Handle, peer: c_int, tag: c_int,
                room: Pointer, m: Count, got: Handle, from: c_int, its: c_int, comm: Handle, out: Pointer
            ), on_host => {
                let sending = send($row, comm, Standard, Side { data, count: n.into(), of, peer, tag });
                let receive = Some(Side { data: room, count: m.into(), of: got, peer: from, tag: its });
                make(Call { receive, ..sending }, ($form, out), on_host)
            };
            $replacing(data: Pointer, n: Count, of: Handle, peer: c_int, tag: c_int, from: c_int, its: c_int, comm: Handle, out: Pointer), on_host => {
                let side = Side { data, count: n.into(), of, peer, tag };
                let receive = Some(Side { peer: from, tag: its, ..side });
                make(Call { receive, ..send($row, comm, Replacing, side) }, ($form, out), on_host)
            };
            $matched(room: Pointer, n: Count, of: Handle, message: Pointer, out: Pointer), on_host =>
                probes::receive((room, n.into(), of), message, ($form, out), on_host);
        )*}
    };
}

exchanges! {
    Sendrecv Sendrecv_replace Mrecv "sendrecv" Blocking;
    Isendrecv Isendrecv_replace Imrecv "isendrecv" Started;
}

export!("", Probe(from: c_int, tag: c_int, comm: Handle, status: Pointer), on_host =>
    probe(Probe { from, tag, comm, flag: None, message: None, status }, on_host));
export!("", Iprobe(from: c_int, tag: c_int, comm: Handle, flag: *mut c_int, status: Pointer), on_host =>
    probe(Probe { from, tag, comm, flag: Some(flag), message: None, status }, on_host));
export!("", Mprobe(from: c_int, tag: c_int, comm: Handle, message: Pointer, status: Pointer), on_host =>
    probe(Probe { from, tag, comm, flag: None, message: Some(message), status }, on_host));
export!("", Improbe(from: c_int, tag: c_int, comm: Handle, flag: *mut c_int, message: Pointer, status: Pointer), on_host =>
    probe(Probe { from, tag, comm, flag: Some(flag), message: Some(message), status }, on_host));
