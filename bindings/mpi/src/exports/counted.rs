//! Calls that always go to the host. They are taken only so that the report has their bytes.

use std::ffi::c_int;
use std::ptr::null_mut;

use crate::calls::call::Form::{self, Blocking, Persistent, Started};
use crate::calls::reason::Reason;
use crate::host::{Handle, Host, Pointer};
use crate::messages::pass;
use crate::transfers::arguments::{MessageArgs, MessageCall};

unsafe fn count(
    (name, why): (&'static str, Reason),
    (count, of, peer): (i64, Handle, c_int),
    request: (Form, Pointer),
    on_host: &dyn Fn() -> c_int,
) -> c_int {
    let call = MessageCall {
        send: Some(MessageArgs { data: null_mut(), count, of, peer, tag: 0 }),
        ..MessageCall::named(name, 0)
    };
    // SAFETY: the program's promises.
    Host::get().map_or_else(on_host, |host| unsafe { pass(host, &call, request, why, on_host) })
}

/// The arguments before the target's are in the first brackets, and those after in the second.
macro_rules! accesses {
    ($($name:ident $started:ident $row:literal [$($before:ident: $a:ty),*] [$($after:ident: $b:ty),*];)*) => {
        both_widths! {$(
            $name($($before: $a,)* peer: c_int, at: isize, n: Count, of: Handle, $($after: $b),*), on_host =>
                count(($row, Reason::Window), (n.into(), of, peer), (Blocking, null_mut()), &on_host);
            $started($($before: $a,)* peer: c_int, at: isize, n: Count, of: Handle, $($after: $b,)* out: Pointer), on_host =>
                count(($row, Reason::Window), (n.into(), of, peer), (Started, out), &on_host);
        )*}
    };
}

accesses! {
    Put Rput "put" [data: Pointer, m: Count, own: Handle] [window: Handle];
    Get Rget "get" [room: Pointer, m: Count, own: Handle] [window: Handle];
    Accumulate Raccumulate "accumulate" [data: Pointer, m: Count, own: Handle] [op: Handle, window: Handle];
    Get_accumulate Rget_accumulate "accumulate"
        [data: Pointer, m: Count, own: Handle, room: Pointer, k: Count, got: Handle] [op: Handle, window: Handle];
}

export!("", Psend_init(data: Pointer, parts: c_int, n: i64, of: Handle, peer: c_int, tag: c_int, comm: Handle, info: Handle, out: Pointer), on_host =>
    count(("psend_init", Reason::Partitioned), (n.saturating_mul(parts.into()), of, peer), (Persistent, out), &on_host));
