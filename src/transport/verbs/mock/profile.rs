//! The devices that the mock can play, with the source of each figure.

use super::super::sys::*;

pub(crate) struct Profile {
    pub transport: ibv_transport_type,
    pub link_layer: u32,
    pub max_sge: usize,
    pub max_reads: u8,
    pub max_inline: u32,
    pub max_srq_wr: usize,
    /// The code of a lane's speed. Every port has four lanes.
    pub speed: u8,
}

/// The limits are those that `ibv_devinfo -v` shows for a ConnectX-5 at 100 Gb/s. Inline data has
/// what `mlx5_calc_send_wqe` leaves of the longest work request, which is 1 KiB.
pub(crate) const CONNECTX_INFINIBAND: Profile = Profile {
    transport: IBV_TRANSPORT_IB,
    link_layer: IBV_LINK_LAYER_INFINIBAND,
    max_sge: 30,
    max_reads: 16,
    max_inline: 1024 - OVERHEAD - 4,
    max_srq_wr: 32767,
    speed: 32,
};

pub(crate) const CONNECTX_ROCE: Profile = Profile { link_layer: IBV_LINK_LAYER_ETHERNET, ..CONNECTX_INFINIBAND };

/// rdma-core's `providers/efa` makes only UD and SRD queue pairs, and has no shared receive queue. The
/// kernel's driver gives the node no type, and so no transport. Its other figures never come into play.
pub(crate) const EFA: Profile = Profile {
    transport: IBV_TRANSPORT_UNSPECIFIED,
    link_layer: IBV_LINK_LAYER_UNSPECIFIED,
    max_srq_wr: 0,
    ..CONNECTX_INFINIBAND
};

/// `providers/irdma` has shared receive queues only for later chips, and 13 entries in `user.h`.
pub(crate) const E810_ROCE: Profile = Profile { max_sge: 13, max_srq_wr: 0, ..CONNECTX_ROCE };

pub(crate) const E810_IWARP: Profile = Profile { transport: IBV_TRANSPORT_IWARP, ..E810_ROCE };

pub(super) const PAGE: usize = 4096;
/// `_sq_overhead` in `providers/mlx5/verbs.c`, for RC: the segments that bind a memory window.
const OVERHEAD: u32 = 192;

/// The bytes that a send queue pins, by `mlx5_calc_sq_size`. `capacity` comes back as what is granted.
pub(super) fn send_queue(capacity: &mut ibv_qp_cap) -> usize {
    let data = (16 * capacity.max_send_sge).max((4 + capacity.max_inline_data).next_multiple_of(16));
    let request = (OVERHEAD + data).next_multiple_of(64);
    capacity.max_inline_data = request - OVERHEAD - 4;
    ((capacity.max_send_wr * request) as usize).next_power_of_two().max(PAGE)
}

/// The bytes that a completion queue and a shared receive queue pin, by `create_cq` and `mlx5_alloc_srq_buf`.
pub(super) fn shared_queues(completions: usize, receives: usize) -> usize {
    (64 * (completions + 1).next_power_of_two()).max(PAGE) + (32 * (2 * receives + 1).next_power_of_two()).max(PAGE)
}

/// Each queue has a doorbell record of a cache line, on pages that `providers/mlx5/dbrec.c` shares out.
pub(super) fn doorbells(queues: usize) -> usize {
    (64 * queues).next_multiple_of(PAGE)
}

/// The pause that a code in `min_rnr_timer` stands for, in ticks of 10 µs, as `ibv_modify_qp(3)` lists them.
pub(super) fn pause(code: u8) -> u64 {
    match code {
        0 => 1 << 16,
        1 => 1,
        _ => (2 + u64::from(code % 2)) << (code / 2 - 1),
    }
}
