//! What an RDMA device says of itself.

use std::net::Ipv6Addr;

use super::sys::*;
use crate::error::Result;

/// An RDMA device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Device {
    /// The name to give in `ZCOLL_DEVICE`.
    pub name: String,
    /// The NUMA node that it is attached to, where the system says.
    pub numa_node: Option<usize>,
    /// The most entries in the list of a send or a write.
    pub max_sge: usize,
    /// The most entries in the list of a read.
    pub max_sge_rd: usize,
    /// The most reads that a queue pair may have in flight, as either end.
    pub max_reads: usize,
    /// The most work requests in a send queue.
    pub max_qp_wr: usize,
    /// The most work requests in a shared receive queue.
    pub max_srq_wr: usize,
    /// The most entries in a completion queue.
    pub max_cqe: usize,
    /// Its ports.
    pub ports: Vec<Port>,
}

/// A port of an RDMA device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Port {
    /// Its number, from 1.
    pub number: u8,
    /// Whether its link is up and configured.
    pub active: bool,
    /// Whether it is RoCE, and not InfiniBand.
    pub ethernet: bool,
    /// Its InfiniBand address.
    pub lid: u16,
    /// Its active MTU in bytes.
    pub mtu: usize,
    /// The most bytes in one work request.
    pub max_message: usize,
    /// Its signalling rate in Gb/s.
    pub rate: f64,
    /// The GID that zcoll would use by default.
    pub gid: Option<Gid>,
    /// Whether packets need a global route header even within the subnet.
    pub(super) needs_route: bool,
}

/// An entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gid {
    /// The index to give in `ZCOLL_GID_INDEX`.
    pub index: u8,
    /// The GID. On RoCE it is an IP address.
    pub address: Ipv6Addr,
    /// Whether it is of RoCE v2, which routers pass.
    pub roce_v2: bool,
}

/// The RDMA devices of this host, or why there are none.
pub fn devices() -> Result<Vec<Device>> {
    Ok(super::open_all()?.iter().map(|hca| hca.device().clone()).collect())
}

impl Device {
    pub(super) fn new(name: String, numa_node: Option<usize>, limits: &ibv_device_attr, ports: Vec<Port>) -> Self {
        Self {
            name,
            numa_node,
            max_sge: limits.max_sge as usize,
            max_sge_rd: limits.max_sge_rd as usize,
            max_reads: limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom) as usize,
            max_qp_wr: limits.max_qp_wr as usize,
            max_srq_wr: limits.max_srq_wr as usize,
            max_cqe: limits.max_cqe as usize,
            ports,
        }
    }
}

/// `IBV_QPF_GRH_REQUIRED`, among a port's flags.
const ROUTE_REQUIRED: u8 = 1;

impl Port {
    pub(super) fn new(number: u8, state: &ibv_port_attr, gids: &[Gid]) -> Self {
        // Both are one-hot codes: 1, 4, 8, 12 or 2 lanes, of SDR up to NDR.
        let decode = |code: u8, values: &[f64]| values.get(code.trailing_zeros() as usize).copied().unwrap_or(0.0);
        let lanes = decode(state.active_width, &[1.0, 4.0, 8.0, 12.0, 2.0]);
        let ethernet = u32::from(state.link_layer) == IBV_LINK_LAYER_ETHERNET;
        let best = |gid: &&Gid| (!gid.roce_v2, gid.is_link_local(), gid.address.to_ipv4_mapped().is_none());
        Self {
            number,
            active: state.state == IBV_PORT_ACTIVE,
            ethernet,
            lid: state.lid,
            mtu: 128 << state.active_mtu,
            max_message: state.max_msg_sz as usize,
            rate: lanes * decode(state.active_speed, &[2.5, 5.0, 10.0, 10.0, 14.0, 25.0, 50.0, 100.0]),
            gid: if ethernet { gids.iter().min_by_key(best) } else { gids.first() }.copied(),
            needs_route: ethernet || state.flags & ROUTE_REQUIRED != 0,
        }
    }
}

impl Gid {
    pub(super) fn is_link_local(&self) -> bool {
        self.address.is_unicast_link_local() || self.address.to_ipv4_mapped().is_some_and(|v4| v4.is_link_local())
    }
}
