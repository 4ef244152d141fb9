//! What the kernel asks of a process that uses a device, and what it says of the device's interfaces.

use std::ffi::c_int;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::Path;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

use super::super::sys::*;

/// Returns whether a fork needs no care. Before Linux 5.12 it could move the parent off its pinned
/// pages, so libibverbs is told to keep them from children. `status` is `None` in old libraries.
pub(super) fn prepare_for_fork(status: Option<ibv_fork_status>, init: impl FnOnce() -> c_int) -> bool {
    if status != Some(IBV_FORK_UNNEEDED) && init() != 0 {
        tracing::warn!("memory was registered before ibv_fork_init; set RDMAV_FORK_SAFE=1 if this program forks");
    }
    status == Some(IBV_FORK_UNNEEDED)
}

/// Containers often pair a tiny limit with the privilege to pass it. Locking untouched pages shows that.
pub(super) fn locked_limit() -> Option<usize> {
    let limit = getrlimit(Resource::RLIMIT_MEMLOCK).ok().filter(|limits| limits.0 != RLIM_INFINITY)?.0 as usize;
    let beyond = memmap2::MmapOptions::new().len(limit + 1).no_reserve_swap().map_anon();
    // SAFETY: the range is mapped, and unmapping it ends the lock.
    let passes =
        beyond.is_ok_and(|map| unsafe { libc::mlock2(map.as_ptr().cast(), map.len(), libc::MLOCK_ONFAULT) } == 0);
    (!passes).then_some(limit)
}

/// The traffic class that a site has given a port, where NVIDIA's driver shows it. Rules for single addresses may follow.
pub(super) fn site_class(devices: &Path, name: &str, port: u8) -> Option<u8> {
    let text = std::fs::read_to_string(devices.join(format!("{name}/tc/{port}/traffic_class"))).ok()?;
    text.lines().find_map(|line| line.strip_prefix("Global tclass=")?.trim().parse().ok())
}

/// The P_Key and address of each IPoIB interface of the port with this GID.
pub(super) fn ipoib(gid: Ipv6Addr) -> Vec<(u16, Ipv4Addr)> {
    let on_port = |interface: nix::ifaddrs::InterfaceAddress| {
        let pkey = pkey_of(&Path::new("/sys/class/net").join(interface.interface_name), gid)?;
        Some((pkey, interface.address?.as_sockaddr_in()?.ip()))
    };
    nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(on_port).collect()
}

/// An IPoIB interface's hardware address ends with its port's GUID, as the GID does.
fn pkey_of(interface: &Path, gid: Ipv6Addr) -> Option<u16> {
    let read = |name| std::fs::read_to_string(interface.join(name)).ok();
    hex::decode(read("address")?.trim().replace(':', ""))
        .ok()
        .filter(|address| address.ends_with(&gid.octets()[8..]))?;
    u16::from_str_radix(read("pkey")?.trim().trim_start_matches("0x"), 16).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fork_is_prepared_for_unless_the_kernel_needs_no_care() {
        let outcomes = [None, Some(IBV_FORK_DISABLED), Some(IBV_FORK_UNNEEDED)].map(|status| {
            let mut calls = 0;
            let init = || {
                calls += 1;
                0
            };
            (prepare_for_fork(status, init), calls)
        });
        assert_eq!(outcomes, [(false, 1), (false, 1), (true, 0)]);
    }

    #[test]
    fn a_ports_traffic_class_is_the_global_one() {
        let devices = tempfile::tempdir().unwrap();
        for (port, text) in [(1, "Global tclass=160\ndst_ip=10.0.0.1,tclass=8\n"), (2, "")] {
            let folder = devices.path().join(format!("mlx5_0/tc/{port}"));
            std::fs::create_dir_all(&folder).and_then(|()| std::fs::write(folder.join("traffic_class"), text)).unwrap();
        }
        assert_eq!([1, 2, 3].map(|port| site_class(devices.path(), "mlx5_0", port)), [Some(160), None, None]);
    }

    #[test]
    fn an_ipoib_interface_is_matched_to_its_port() {
        let interface = tempfile::tempdir().unwrap();
        let address = "00:00:10:49:fe:80:00:00:00:00:00:00:0c:42:a1:03:00:17:9a:2e\n";
        std::fs::write(interface.path().join("address"), address).unwrap();
        std::fs::write(interface.path().join("pkey"), "0x8005\n").unwrap();
        let pkeys = ["fe80::c42:a103:17:9a2e", "fe80::c42:a103:17:9a2f"];
        assert_eq!(pkeys.map(|gid| pkey_of(interface.path(), gid.parse().unwrap())), [Some(0x8005), None]);
    }
}
