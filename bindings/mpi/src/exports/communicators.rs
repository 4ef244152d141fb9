//! Starting and ending MPI, and making communicators.

use crate::collectives::dispatch;
use crate::comms::{self, Making};
use crate::host::{Handle, Host, Pointer, clean};
use crate::lifetime;
use crate::observed::{self, Object};

macro_rules! makers {
    ($($making:ident $name:ident($($argument:ident: $type:ty),*);)*) => {$(
        export!("", $name(comm: Handle, $($argument: $type,)* new: Pointer), on_host => {
            let code = observed::meet(concat!("MPI_", stringify!($name)), Object::Comm(comm), on_host);
            dispatch::after_making(code, Making::$making, comm, new)
        });
    )*};
}

makers! {
    Duplicate Comm_dup();
    Duplicate Comm_dup_with_info(info: Handle);
    Merged Intercomm_merge(is_high: c_int);
    Intercommunicator Intercomm_create(leader: c_int, bridge: Handle, other: c_int, tag: c_int);
    Part Comm_split(colour: c_int, key: c_int);
    Part Comm_create(group: Handle);
    Near Comm_split_type(kind: c_int, key: c_int, info: Handle);
    Near Cart_create(axes: c_int, lens: Pointer, periods: Pointer, reorders: c_int);
    Near Cart_sub(kept: Pointer);
    Near Graph_create(nodes: c_int, ends: Pointer, edges: Pointer, reorders: c_int);
    Near Dist_graph_create(n: c_int, from: Pointer, degrees: Pointer, to: Pointer, weights: Pointer, info: Handle, reorders: c_int);
    Near Dist_graph_create_adjacent(m: c_int, from: Pointer, a: Pointer, n: c_int, to: Pointer, b: Pointer, info: Handle, reorders: c_int);
}

export!("", Comm_create_group(comm: Handle, group: Handle, tag: c_int, new: Pointer), on_host => {
    let is_valid = Host::get().is_some_and(|host| ![0, host.handle("GROUP_NULL")].contains(&clean(group)));
    let object = if is_valid && Object::Comm(comm).is_known() { Object::Group(group) } else { Object::Comm(0) };
    dispatch::after_making(observed::meet("MPI_Comm_create_group", object, on_host), Making::Part, comm, new)
});

export!("", Comm_idup(comm: Handle, new: Pointer, out: Pointer), on_host =>
    dispatch::after_making(on_host(), Making::Started, comm, new));
export!("", Comm_idup_with_info(comm: Handle, info: Handle, new: Pointer, out: Pointer), on_host =>
    dispatch::after_making(on_host(), Making::Started, comm, new));

export!("", Comm_set_name(comm: Handle, name: Pointer), on_host => comms::after_naming(on_host(), comm));
export!("", Comm_free(comm: Pointer), on_host => comms::free(comm, || observed::call(on_host)));
export!("", Comm_disconnect(comm: Pointer), on_host => comms::disconnect(comm, on_host));

export!("", Init(count: Pointer, arguments: Pointer), on_host => lifetime::after_start(on_host()));
export!("", Init_thread(count: Pointer, arguments: Pointer, wanted: c_int, given: Pointer), on_host =>
    lifetime::after_start(on_host()));

export!("", Finalize(), on_host => lifetime::finalise(on_host));
