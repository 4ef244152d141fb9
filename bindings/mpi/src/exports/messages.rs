//! Point-to-point calls.

use std::ptr::null_mut;

use crate::calls::call::Form::{Blocking, Persistent, Started};
use crate::host::{Handle, Pointer};
use crate::messages::make;
use crate::messages::probes::{self, Probe, probe};
use crate::transfers::arguments::SendMode::{Buffered, Replacing, Standard, Synchronous};
use crate::transfers::arguments::{MessageArgs, MessageCall};

macro_rules! sends {
    ($($name:ident $started:ident $init:ident $mode:ident;)*) => {
        both_widths! {$(
            $name(data: Pointer, n: Count, of: Handle, peer: c_int, tag: c_int, comm: Handle), on_host =>
                make(send("send", comm, $mode, MessageArgs { data, count: n.into(), of, peer, tag }), (Blocking, null_mut()), on_host);
            $started(data: Pointer, n: Count, of: Handle, peer: c_int, tag: c_int, comm: Handle, out: Pointer), on_host =>
                make(send("isend", comm, $mode, MessageArgs { data, count: n.into(), of, peer, tag }), (Started, out), on_host);
            $init(data: Pointer, n: Count, of: Handle, peer: c_int, tag: c_int, comm: Handle, out: Pointer), on_host =>
                make(send("send_init", comm, $mode, MessageArgs { data, count: n.into(), of, peer, tag }), (Persistent, out), on_host);
        )*}
    };
}

#[inline]
fn send(
    name: &'static str,
    comm: Handle,
    mode: crate::transfers::arguments::SendMode,
    side: MessageArgs,
) -> MessageCall {
    MessageCall { send: Some(side), mode, ..MessageCall::named(name, comm) }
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
                let receive = Some(MessageArgs { data, count: n.into(), of, peer, tag });
                make(MessageCall { receive, ..MessageCall::named($row, comm) }, ($form, out), on_host)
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
                let sending = send($row, comm, Standard, MessageArgs { data, count: n.into(), of, peer, tag });
                let receive = Some(MessageArgs { data: room, count: m.into(), of: got, peer: from, tag: its });
                make(MessageCall { receive, ..sending }, ($form, out), on_host)
            };
            $replacing(data: Pointer, n: Count, of: Handle, peer: c_int, tag: c_int, from: c_int, its: c_int, comm: Handle, out: Pointer), on_host => {
                let side = MessageArgs { data, count: n.into(), of, peer, tag };
                let receive = Some(MessageArgs { peer: from, tag: its, ..side });
                make(MessageCall { receive, ..send($row, comm, Replacing, side) }, ($form, out), on_host)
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
