//! Starting and ending MPI, and making communicators.

use crate::comms::{self, Making};
use crate::host::{Handle, Host, Pointer};
use crate::{dispatch, progress, requests, roll_call, stats};

macro_rules! makers {
    ($($making:ident $name:ident($($argument:ident: $type:ty),*);)*) => {$(
        export!("", $name(comm: Handle, $($argument: $type,)* new: Pointer), on_host =>
            dispatch::after_making(on_host(), Making::$making, comm, new));
    )*};
}

makers! {
    Duplicate Comm_dup();
    Duplicate Comm_dup_with_info(info: Handle);
    Part Comm_split(colour: c_int, key: c_int);
    Part Comm_create(group: Handle);
    Part Comm_create_group(group: Handle, tag: c_int);
    Near Comm_split_type(kind: c_int, key: c_int, info: Handle);
    Near Cart_create(axes: c_int, lens: Pointer, periods: Pointer, reorders: c_int);
    Near Cart_sub(kept: Pointer);
    Near Graph_create(nodes: c_int, ends: Pointer, edges: Pointer, reorders: c_int);
    Near Dist_graph_create(n: c_int, from: Pointer, degrees: Pointer, to: Pointer, weights: Pointer, info: Handle, reorders: c_int);
    Near Dist_graph_create_adjacent(m: c_int, from: Pointer, a: Pointer, n: c_int, to: Pointer, b: Pointer, info: Handle, reorders: c_int);
}

export!("", Init(count: Pointer, arguments: Pointer), on_host => roll_call::after_start(on_host()));
export!("", Init_thread(count: Pointer, arguments: Pointer, wanted: c_int, given: Pointer), on_host =>
    roll_call::after_start(on_host()));

// The program's callbacks may still make collective calls while the host finalises.
export!("", Finalize(), on_host => {
    let is_first = Host::get().is_some_and(comms::is_first_in_world);
    Host::get().into_iter().for_each(|host| {
        progress::finish(host);
        requests::finish(host);
    });
    let code = on_host();
    Host::finalise();
    comms::leave_all();
    if is_first {
        stats::print();
    }
    code
});
