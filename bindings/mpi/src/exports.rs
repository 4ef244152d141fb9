//! The functions that the program calls.
//!
//! Each has its `PMPI_` name too, since the hosts' Fortran layers call those. Handles are taken as
//! whole registers, so a call is passed on unharmed even to an MPI with other handles.

use std::ffi::{c_int, c_void};
use std::sync::LazyLock;

use crate::call::Shape::{Counted, Displaced, Even, Typed};
use crate::call::{Call, Kind, NOTHING};
use crate::host::{Handle, Host, Pointer};
use crate::narrow::{Argument, give_up, peers};
use crate::{after_dup, comms, dispatch, loaded, pack, progress, roll_call, stats};

/// Exports a function under both names. In its body, `$on_host()` makes the same call of the host.
macro_rules! export {
    ($suffix:literal, $name:ident($($argument:ident: $type:ty),*), $on_host:ident => $body:expr) => {
        const _: () = {
            type Function = unsafe extern "C-unwind" fn($($type),*) -> c_int;
            static HOSTS: LazyLock<Option<Function>> = LazyLock::new(|| find(concat!(stringify!($name), $suffix)));

            fn find(name: &str) -> Option<Function> {
                // SAFETY: the host's function has this signature, but for the width of counts.
                loaded::function(name).map(|found| unsafe { std::mem::transmute::<Pointer, Function>(found) })
            }

            #[cold]
            #[allow(unused)]
            unsafe extern "C-unwind" fn by_int_form($($argument: $type),*) -> c_int {
                let host = find(stringify!($name)).unwrap_or_else(|| give_up(concat!("there is no MPI_", stringify!($name))));
                let (mut arrays, last) = (Vec::<Vec<c_int>>::new(), [0, $($argument as Handle),*]);
                // SAFETY: the program's promises. The last argument is the communicator.
                unsafe {
                    let peers = peers(last[last.len() - 1]);
                    host($($argument.narrowed(peers, &mut arrays)),*)
                }
            }

            #[unsafe(export_name = concat!("MPI_", stringify!($name), $suffix))]
            unsafe extern "C-unwind" fn plain($($argument: $type),*) -> c_int {
                // SAFETY: the program's promises.
                let $on_host = || unsafe { HOSTS.unwrap_or(by_int_form)($($argument),*) };
                #[allow(unused_unsafe, clippy::macro_metavars_in_unsafe, clippy::useless_conversion)]
                // SAFETY: the program's promises.
                unsafe { $body }
            }

            #[unsafe(export_name = concat!("PMPI_", stringify!($name), $suffix))]
            unsafe extern "C-unwind" fn profiled($($argument: $type),*) -> c_int {
                // SAFETY: the program's promises.
                unsafe { plain($($argument),*) }
            }
        };
    };
}

/// Exports each with `int` counts and with large ones.
macro_rules! both_widths {
    ($($name:ident $arguments:tt, $on_host:ident => $body:expr;)*) => {
        const _: () = {
            type Count = c_int;
            $(export!("", $name $arguments, $on_host => $body);)*
        };
        const _: () = {
            type Count = i64;
            $(export!("_c", $name $arguments, $on_host => $body);)*
        };
    };
}

macro_rules! collectives {
    ($($name:ident($($argument:ident: $type:ty),*) $kind:ident { $send:expr, $receive:expr, $op:expr, $root:expr })*) => {
        both_widths! {$(
            $name($($argument: $type,)* comm: Handle), on_host =>
                dispatch(&Call { kind: Kind::$kind, send: $send, receive: $receive, op: $op, root: $root, comm }, &on_host);
        )*}
    };
}

collectives! {
    Bcast(data: Pointer, n: Count, of: Handle, root: c_int)
        Bcast { NOTHING, (data, Even(n.into(), of)), None, root }
    Reduce(from: Pointer, to: Pointer, n: Count, of: Handle, op: Handle, root: c_int)
        Reduce { (from, Even(n.into(), of)), (to, Even(n.into(), of)), Some(op), root }
    Allreduce(from: Pointer, to: Pointer, n: Count, of: Handle, op: Handle)
        Allreduce { (from, Even(n.into(), of)), (to, Even(n.into(), of)), Some(op), 0 }
    Scan(from: Pointer, to: Pointer, n: Count, of: Handle, op: Handle)
        Scan { (from, Even(n.into(), of)), (to, Even(n.into(), of)), Some(op), 0 }
    Exscan(from: Pointer, to: Pointer, n: Count, of: Handle, op: Handle)
        Exscan { (from, Even(n.into(), of)), (to, Even(n.into(), of)), Some(op), 0 }
    Reduce_scatter_block(from: Pointer, to: Pointer, n: Count, of: Handle, op: Handle)
        ReduceScatterBlock { (from, Even(n.into(), of)), (to, Even(n.into(), of)), Some(op), 0 }
    Reduce_scatter(from: Pointer, to: Pointer, ns: *const Count, of: Handle, op: Handle)
        ReduceScatter { (from, Counted(ns.into(), of)), (to, Counted(ns.into(), of)), Some(op), 0 }
    Gather(from: Pointer, n: Count, sent: Handle, to: Pointer, m: Count, got: Handle, root: c_int)
        Gather { (from, Even(n.into(), sent)), (to, Even(m.into(), got)), None, root }
    Scatter(from: Pointer, n: Count, sent: Handle, to: Pointer, m: Count, got: Handle, root: c_int)
        Scatter { (from, Even(n.into(), sent)), (to, Even(m.into(), got)), None, root }
    Allgather(from: Pointer, n: Count, sent: Handle, to: Pointer, m: Count, got: Handle)
        Allgather { (from, Even(n.into(), sent)), (to, Even(m.into(), got)), None, 0 }
    Alltoall(from: Pointer, n: Count, sent: Handle, to: Pointer, m: Count, got: Handle)
        Alltoall { (from, Even(n.into(), sent)), (to, Even(m.into(), got)), None, 0 }
    Gatherv(from: Pointer, n: Count, sent: Handle, to: Pointer, ms: *const Count, at: *const Count, got: Handle, root: c_int)
        Gatherv { (from, Even(n.into(), sent)), (to, Displaced(ms.into(), at.into(), got)), None, root }
    Scatterv(from: Pointer, ns: *const Count, at: *const Count, sent: Handle, to: Pointer, m: Count, got: Handle, root: c_int)
        Scatterv { (from, Displaced(ns.into(), at.into(), sent)), (to, Even(m.into(), got)), None, root }
    Allgatherv(from: Pointer, n: Count, sent: Handle, to: Pointer, ms: *const Count, at: *const Count, got: Handle)
        Allgatherv { (from, Even(n.into(), sent)), (to, Displaced(ms.into(), at.into(), got)), None, 0 }
    Alltoallv(from: Pointer, ns: *const Count, out: *const Count, sent: Handle, to: Pointer, ms: *const Count, at: *const Count, got: Handle)
        Alltoallv { (from, Displaced(ns.into(), out.into(), sent)), (to, Displaced(ms.into(), at.into(), got)), None, 0 }
    Alltoallw(from: Pointer, ns: *const Count, out: *const Count, sent: *const c_void, to: Pointer, ms: *const Count, at: *const Count, got: *const c_void)
        Alltoallw { (from, Typed(ns.into(), out.into(), sent)), (to, Typed(ms.into(), at.into(), got)), None, 0 }
}

both_widths! {
    Pack(typed: Pointer, n: Count, of: Handle, packed: Pointer, room: Count, position: *mut Count, comm: Handle), on_host =>
        pack::convert(Kind::Pack, (typed, n.into(), of), (packed, room.into()), position, comm, &on_host);
    Unpack(packed: Pointer, room: Count, position: *mut Count, typed: Pointer, n: Count, of: Handle, comm: Handle), on_host =>
        pack::convert(Kind::Unpack, (typed, n.into(), of), (packed, room.into()), position, comm, &on_host);
}

export!("", Barrier(comm: Handle), on_host =>
    dispatch(&Call { kind: Kind::Barrier, send: NOTHING, receive: NOTHING, op: None, root: 0, comm }, &on_host));

export!("", Comm_dup(comm: Handle, new: Pointer), on_host => after_dup(on_host(), comm, new));
export!("", Comm_dup_with_info(comm: Handle, info: Handle, new: Pointer), on_host => after_dup(on_host(), comm, new));

export!("", Init(count: Pointer, arguments: Pointer), on_host => roll_call::after_start(on_host()));
export!("", Init_thread(count: Pointer, arguments: Pointer, wanted: c_int, given: Pointer), on_host =>
    roll_call::after_start(on_host()));

// The program's callbacks may still make collective calls while the host finalises.
export!("", Finalize(), on_host => {
    let is_first = Host::get().is_some_and(comms::is_first_in_world);
    Host::get().into_iter().for_each(progress::finish);
    let code = on_host();
    Host::finalise();
    comms::leave_all();
    if is_first {
        stats::print();
    }
    code
});
