//! The collectives in their three forms, and packing.

use crate::calls::call::Shape::{Counted, Displaced, Even, Typed};
use crate::calls::call::{Call, Kind, NOTHING};
use crate::collectives::background::{init, start};
use crate::collectives::dispatch::run;
use crate::collectives::pack;
use crate::host::{Handle, Pointer};

macro_rules! collectives {
    ($peers:expr; $($name:ident $started:ident $init:ident($($argument:ident: $type:ty),*)
        $kind:ident { $send:expr, $receive:expr, $op:expr, $root:expr })*) => {
        both_widths! {$(
            $name($($argument: $type,)* comm: Handle) [$peers(comm)], on_host =>
                run(&Call { kind: Kind::$kind, send: $send, receive: $receive, op: $op, root: $root, comm }, &on_host);
            $started($($argument: $type,)* comm: Handle, out: Pointer) [$peers(comm)], on_host =>
                start(&Call { kind: Kind::$kind, send: $send, receive: $receive, op: $op, root: $root, comm }, out, &on_host);
            $init($($argument: $type,)* comm: Handle, info: Handle, out: Pointer) [$peers(comm)], on_host =>
                init(&Call { kind: Kind::$kind, send: $send, receive: $receive, op: $op, root: $root, comm }, out, &on_host);
        )*}
    };
}

collectives! { Some;
    Bcast Ibcast Bcast_init(data: Pointer, n: Count, of: Handle, root: c_int)
        Bcast { NOTHING, (data, Even(n.into(), of)), None, root }
    Reduce Ireduce Reduce_init(from: Pointer, to: Pointer, n: Count, of: Handle, op: Handle, root: c_int)
        Reduce { (from, Even(n.into(), of)), (to, Even(n.into(), of)), Some(op), root }
    Allreduce Iallreduce Allreduce_init(from: Pointer, to: Pointer, n: Count, of: Handle, op: Handle)
        Allreduce { (from, Even(n.into(), of)), (to, Even(n.into(), of)), Some(op), 0 }
    Scan Iscan Scan_init(from: Pointer, to: Pointer, n: Count, of: Handle, op: Handle)
        Scan { (from, Even(n.into(), of)), (to, Even(n.into(), of)), Some(op), 0 }
    Exscan Iexscan Exscan_init(from: Pointer, to: Pointer, n: Count, of: Handle, op: Handle)
        Exscan { (from, Even(n.into(), of)), (to, Even(n.into(), of)), Some(op), 0 }
    Reduce_scatter_block Ireduce_scatter_block Reduce_scatter_block_init(from: Pointer, to: Pointer, n: Count, of: Handle, op: Handle)
        ReduceScatterBlock { (from, Even(n.into(), of)), (to, Even(n.into(), of)), Some(op), 0 }
    Reduce_scatter Ireduce_scatter Reduce_scatter_init(from: Pointer, to: Pointer, ns: *const Count, of: Handle, op: Handle)
        ReduceScatter { (from, Counted(ns.into(), of)), (to, Counted(ns.into(), of)), Some(op), 0 }
    Gather Igather Gather_init(from: Pointer, n: Count, sent: Handle, to: Pointer, m: Count, got: Handle, root: c_int)
        Gather { (from, Even(n.into(), sent)), (to, Even(m.into(), got)), None, root }
    Scatter Iscatter Scatter_init(from: Pointer, n: Count, sent: Handle, to: Pointer, m: Count, got: Handle, root: c_int)
        Scatter { (from, Even(n.into(), sent)), (to, Even(m.into(), got)), None, root }
    Allgather Iallgather Allgather_init(from: Pointer, n: Count, sent: Handle, to: Pointer, m: Count, got: Handle)
        Allgather { (from, Even(n.into(), sent)), (to, Even(m.into(), got)), None, 0 }
    Alltoall Ialltoall Alltoall_init(from: Pointer, n: Count, sent: Handle, to: Pointer, m: Count, got: Handle)
        Alltoall { (from, Even(n.into(), sent)), (to, Even(m.into(), got)), None, 0 }
    Gatherv Igatherv Gatherv_init(from: Pointer, n: Count, sent: Handle, to: Pointer, ms: *const Count, at: *const Count, got: Handle, root: c_int)
        Gatherv { (from, Even(n.into(), sent)), (to, Displaced(ms.into(), at.into(), got)), None, root }
    Scatterv Iscatterv Scatterv_init(from: Pointer, ns: *const Count, at: *const Count, sent: Handle, to: Pointer, m: Count, got: Handle, root: c_int)
        Scatterv { (from, Displaced(ns.into(), at.into(), sent)), (to, Even(m.into(), got)), None, root }
    Allgatherv Iallgatherv Allgatherv_init(from: Pointer, n: Count, sent: Handle, to: Pointer, ms: *const Count, at: *const Count, got: Handle)
        Allgatherv { (from, Even(n.into(), sent)), (to, Displaced(ms.into(), at.into(), got)), None, 0 }
    Alltoallv Ialltoallv Alltoallv_init(from: Pointer, ns: *const Count, out: *const Count, sent: Handle, to: Pointer, ms: *const Count, at: *const Count, got: Handle)
        Alltoallv { (from, Displaced(ns.into(), out.into(), sent)), (to, Displaced(ms.into(), at.into(), got)), None, 0 }
    Alltoallw Ialltoallw Alltoallw_init(from: Pointer, ns: *const Count, out: *const Count, sent: *const c_void, to: Pointer, ms: *const Count, at: *const Count, got: *const c_void)
        Alltoallw { (from, Typed(ns.into(), out.into(), sent)), (to, Typed(ms.into(), at.into(), got)), None, 0 }
}

fn by_neighbour(_: Handle) -> Option<Handle> {
    None
}

collectives! { by_neighbour;
    Neighbor_allgather Ineighbor_allgather Neighbor_allgather_init(from: Pointer, n: Count, sent: Handle, to: Pointer, m: Count, got: Handle)
        NeighborAllgather { (from, Even(n.into(), sent)), (to, Even(m.into(), got)), None, 0 }
    Neighbor_alltoall Ineighbor_alltoall Neighbor_alltoall_init(from: Pointer, n: Count, sent: Handle, to: Pointer, m: Count, got: Handle)
        NeighborAlltoall { (from, Even(n.into(), sent)), (to, Even(m.into(), got)), None, 0 }
    Neighbor_allgatherv Ineighbor_allgatherv Neighbor_allgatherv_init(from: Pointer, n: Count, sent: Handle, to: Pointer, ms: *const Count, at: *const Count, got: Handle)
        NeighborAllgatherv { (from, Even(n.into(), sent)), (to, Displaced(ms.into(), at.into(), got)), None, 0 }
    Neighbor_alltoallv Ineighbor_alltoallv Neighbor_alltoallv_init(from: Pointer, ns: *const Count, out: *const Count, sent: Handle, to: Pointer, ms: *const Count, at: *const Count, got: Handle)
        NeighborAlltoallv { (from, Displaced(ns.into(), out.into(), sent)), (to, Displaced(ms.into(), at.into(), got)), None, 0 }
    Neighbor_alltoallw Ineighbor_alltoallw Neighbor_alltoallw_init(from: Pointer, ns: *const Count, out: *const isize, sent: *const c_void, to: Pointer, ms: *const Count, at: *const isize, got: *const c_void)
        NeighborAlltoallw { (from, Typed(ns.into(), out.into(), sent)), (to, Typed(ms.into(), at.into(), got)), None, 0 }
}

both_widths! {
    Pack(typed: Pointer, n: Count, of: Handle, packed: Pointer, room: Count, position: *mut Count, comm: Handle), on_host =>
        pack::convert(Kind::Pack, (typed, n.into(), of), (packed, room.into()), position, comm, &on_host);
    Unpack(packed: Pointer, room: Count, position: *mut Count, typed: Pointer, n: Count, of: Handle, comm: Handle), on_host =>
        pack::convert(Kind::Unpack, (typed, n.into(), of), (packed, room.into()), position, comm, &on_host);
}

fn barrier(comm: Handle) -> Call {
    Call { kind: Kind::Barrier, send: NOTHING, receive: NOTHING, op: None, root: 0, comm }
}

export!("", Barrier(comm: Handle), on_host => run(&barrier(comm), &on_host));
export!("", Ibarrier(comm: Handle, out: Pointer), on_host => start(&barrier(comm), out, &on_host));
export!("", Barrier_init(comm: Handle, info: Handle, out: Pointer), on_host => init(&barrier(comm), out, &on_host));
