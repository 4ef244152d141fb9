//! Which device, port, GID and partition a rank uses.

use std::sync::Arc;

use super::{Gid, Hca, Port};
use crate::error::{Result, refuse};
use crate::settings::Settings;

/// A port that can be used, and the entries of its tables to use.
#[derive(Clone)]
pub(crate) struct Choice {
    pub hca: Arc<dyn Hca>,
    pub port: Port,
    pub gid: Gid,
    pub pkey_index: u16,
}

/// The top bit of a P_Key is the membership, and not part of the partition's number.
const PARTITION: u16 = 0x7fff;

/// The NUMA node of the CPU that this thread is on.
fn numa_node() -> Option<usize> {
    let mut node: libc::c_uint = 0;
    // SAFETY: it writes one int, and the other arguments may be null.
    (unsafe { libc::syscall(libc::SYS_getcpu, 0usize, &raw mut node, 0usize) } == 0).then_some(node as usize)
}

impl Choice {
    /// Takes what the settings name. Otherwise InfiniBand comes before RoCE, so that hosts with
    /// both agree, then a routable address, then the device nearest this rank, then the fastest.
    pub fn make(devices: &[Arc<dyn Hca>], settings: &Settings) -> Result<Self> {
        Self::near(numa_node(), devices, settings)
    }

    pub(super) fn near(node: Option<usize>, devices: &[Arc<dyn Hca>], settings: &Settings) -> Result<Self> {
        let ports = || devices.iter().flat_map(|hca| hca.device().ports.iter().map(move |port| (hca, port)));
        let named = |(hca, port): &(&Arc<dyn Hca>, &Port)| {
            settings.device.as_ref().is_none_or(|name| name.eq_ignore_ascii_case(&hca.device().name))
                && settings.port.is_none_or(|number| number == usize::from(port.number))
        };
        let merit = |(hca, port): &(&Arc<dyn Hca>, &Port)| {
            let unroutable = port.ethernet && port.gid.is_none_or(|gid| gid.is_link_local());
            (port.ethernet, unroutable, hca.device().numa_node != node, std::cmp::Reverse(port.rate as u64))
        };
        let Some((hca, port)) =
            ports().filter(named).filter(|(_, port)| port.active && port.gid.is_some()).min_by_key(merit)
        else {
            let state = |port: &Port| if port.active { "active" } else { "down" };
            let have: Vec<_> = ports()
                .map(|(hca, port)| format!("{} port {} ({})", hca.device().name, port.number, state(port)))
                .collect();
            let asked = settings.device.as_ref().map_or(String::new(), |name| format!(" on {name}"));
            refuse!(
                Device,
                "there is no active RDMA port{asked}; check the link, or set ZCOLL_DEVICE and ZCOLL_PORT from: {}",
                have.join(", ")
            );
        };
        let whose = format!("{} port {}", hca.device().name, port.number);

        let gid = match (settings.gid_index, port.gid) {
            (None, Some(best)) => best,
            (wanted, _) => {
                let gids = hca.gids(port.number);
                let have: Vec<_> =
                    gids.iter().map(|gid| format!("{} ({})", gid.index, gid.address.to_canonical())).collect();
                match gids.into_iter().find(|gid| Some(gid.index.into()) == wanted) {
                    Some(gid) => gid,
                    None => refuse!(Setting, "ZCOLL_GID_INDEX names no GID of {whose}, which has {}", have.join(", ")),
                }
            }
        };
        let pkey_index = settings.pkey.map_or(Ok(0), |wanted| {
            let pkeys = hca.pkeys(port.number);
            let have: Vec<_> =
                pkeys.iter().filter(|&pkey| pkey & PARTITION != 0).map(|pkey| format!("{pkey:#06x}")).collect();
            match pkeys.iter().position(|&pkey| pkey & PARTITION != 0 && (pkey ^ wanted as u16) & PARTITION == 0) {
                Some(index) => Ok(index as u16),
                None => refuse!(Setting, "ZCOLL_PKEY names no partition of {whose}, which is in {}", have.join(", ")),
            }
        })?;
        Ok(Self { hca: hca.clone(), port: port.clone(), gid, pkey_index })
    }
}
