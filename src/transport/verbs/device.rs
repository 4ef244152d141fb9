//! What an RDMA device says of itself.

use std::net::Ipv6Addr;

use super::sys::*;
use crate::error::Result;

/// The vendor that the kernel's `rxe` driver gives.
const SOFT_ROCE_VENDOR: u32 = 0xff_ffff;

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
    /// The most queue pairs, of all the processes that use it together.
    pub max_qp: usize,
    /// What it lacks, if zcoll cannot use it.
    pub lacks: Option<&'static str>,
    pub(super) is_software: bool,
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
    /// The entries of its P_Key table. The top bit is set for a full member, and two limited members cannot talk.
    pub pkeys: Vec<u16>,
    /// Whether packets need a global route header even within the subnet.
    pub(super) needs_route: bool,
    /// The traffic class that the site has set on it.
    pub(super) site_class: Option<u8>,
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
    pub(super) fn new(
        name: String,
        numa_node: Option<usize>,
        transport: ibv_transport_type,
        limits: &ibv_device_attr,
    ) -> Self {
        let lacks = match transport {
            IBV_TRANSPORT_IB if limits.max_srq_wr > 0 => None,
            IBV_TRANSPORT_IB => Some("a shared receive queue"),
            IBV_TRANSPORT_IWARP => Some("RC queue pairs that connect without iWARP's manager"),
            _ => Some("RC queue pairs"),
        };
        Self {
            name,
            numa_node,
            max_sge: limits.max_sge as usize,
            max_sge_rd: limits.max_sge_rd as usize,
            max_reads: limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom) as usize,
            max_qp_wr: limits.max_qp_wr as usize,
            max_srq_wr: limits.max_srq_wr as usize,
            max_cqe: limits.max_cqe as usize,
            is_software: limits.vendor_id == SOFT_ROCE_VENDOR,
            max_qp: limits.max_qp as usize,
            lacks,
            ports: Vec::new(),
        }
    }

    /// What will hurt a job on this device, each with its cure.
    pub fn warnings(&self) -> Vec<String> {
        if let Some(what) = self.lacks {
            return vec![format!("{} lacks {what}, so zcoll uses another device or TCP", self.name)];
        }
        let of_port = |port: &Port| {
            let name = format!("{} port {}", self.name, port.number);
            let slow = format!("{name} runs at only {} Gb/s; check its cable, or set ZCOLL_DEVICE", port.rate);
            let limited =
                format!("{name} is only a limited member, and cannot reach others like it; ask for a partition");
            [(port.rate < SLOW_RATE).then_some(slow), port.is_limited().then_some(limited)]
        };
        self.ports.iter().filter(|port| port.active).flat_map(of_port).flatten().collect()
    }
}

/// Under this many Gb/s, a port is for management or has come up with too few lanes.
const SLOW_RATE: f64 = 40.0;
/// `IBV_QPF_GRH_REQUIRED`, among a port's flags.
const ROUTE_REQUIRED: u8 = 1;
/// The bit of a P_Key that shows full membership. The others are the partition's number.
pub(super) const FULL_MEMBER: u16 = 0x8000;

impl Port {
    pub(super) fn new(number: u8, state: &ibv_port_attr, gids: &[Gid], pkeys: Vec<u16>) -> Self {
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
            pkeys,
            needs_route: ethernet || state.flags & ROUTE_REQUIRED != 0,
            site_class: None,
        }
    }

    /// Whether it is a full member of no partition.
    pub fn is_limited(&self) -> bool {
        !self.pkeys.iter().any(|&pkey| pkey > FULL_MEMBER)
    }
}

impl Gid {
    pub(super) fn is_link_local(&self) -> bool {
        self.address.is_unicast_link_local() || self.address.to_ipv4_mapped().is_some_and(|v4| v4.is_link_local())
    }
}
