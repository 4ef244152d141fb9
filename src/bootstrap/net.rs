//! Addresses, and listening on no more of them than is needed.

use std::cmp::Reverse;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::unix::fs::MetadataExt;

use nix::net::if_::InterfaceFlags;
use socket2::{SockAddr, Socket, Type};

use super::Launch;
use crate::descriptors::with_room;
use crate::error::{Context, Result, refuse};
use crate::settings::Settings;

const BACKLOG: i32 = 4096;
const MOST_CANDIDATES: usize = 6;

pub(crate) fn random<T: bytemuck::Pod>() -> Result<T> {
    let mut value = T::zeroed();
    getrandom::fill(bytemuck::bytes_of_mut(&mut value))
        .map_err(|cause| std::io::Error::other(cause.to_string()))
        .cannot("get random bytes")?;
    Ok(value)
}

/// Equal for processes that can reach each other's abstract Unix sockets: those of one running
/// kernel and one network namespace.
pub(crate) fn host_id() -> Result<u64> {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id").cannot("read the kernel's boot id from /proc")?;
    let namespace =
        std::fs::metadata("/proc/thread-self/ns/net").cannot("read the network namespace from /proc")?.ino();
    Ok(siphasher::sip::SipHasher13::new_with_keys(namespace, 0).hash(&boot))
}

/// The abstract Unix address with this name. It is in no file system, so it leaves nothing behind.
pub(crate) fn local_address(name: u64) -> SockAddr {
    SockAddr::unix(format!("\0zcoll-{name:016x}")).expect("the name is short")
}

/// Makes a TCP socket, or those that a listener accepts, send a burst as soon as it can.
///
/// BBR spreads a burst out at the rate that it has seen so far, which the pauses between
/// collectives keep low. Any process may have Reno in its place. A site's other choices stand.
fn favour_bursts(socket: &Socket) -> std::io::Result<()> {
    if socket.tcp_congestion().is_ok_and(|name| name.starts_with(b"bbr")) {
        // A route can lock the choice, which only costs speed.
        let _ = socket.set_tcp_congestion(b"reno");
    }
    socket.set_tcp_nodelay(true)
}

pub(super) fn listen(address: &SockAddr) -> std::io::Result<Socket> {
    let socket = with_room(|| Socket::new(address.domain(), Type::STREAM.nonblocking(), None))?;
    socket.set_reuse_address(true)?;
    if !address.is_unix() {
        favour_bursts(&socket)?;
    }
    socket.bind(address)?;
    socket.listen(BACKLOG)?;
    Ok(socket)
}

/// Listens on this host alone, under a name that no stranger can foresee.
pub(crate) fn listen_locally(name: u64) -> Result<Socket> {
    listen(&local_address(name)).cannot("listen on a Unix socket")
}

/// Listens on the first free one of `ports`, or on any port.
pub(crate) fn listen_on(ip: IpAddr, ports: Option<RangeInclusive<u16>>) -> Result<(Socket, SocketAddr)> {
    let ports = ports.unwrap_or(0..=0);
    for port in ports.clone() {
        match listen(&SocketAddr::new(ip, port).into()) {
            Err(cause) if cause.kind() == ErrorKind::AddrInUse => {}
            outcome => {
                let socket = outcome.cannot(format_args!("listen on {ip} port {port}"))?;
                let bound = socket.local_addr().cannot("read a listener's address")?;
                return Ok((socket, bound.as_socket().expect("it was bound to an IP address")));
            }
        }
    }
    refuse!(
        System,
        "ports {} to {} of {ip} are all in use; give a wider range in ZCOLL_TCP_PORTS",
        ports.start(),
        ports.end()
    )
}

/// A network interface that is up, with one of its addresses.
pub(crate) struct Interface {
    pub name: String,
    pub ip: IpAddr,
    pub network: IpAddr,
    pub has_carrier: bool,
}

pub(crate) fn as_v6(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(v4) => v4.to_ipv6_mapped(),
        IpAddr::V6(v6) => v6,
    }
}

fn all_interfaces() -> Result<Vec<Interface>> {
    let read = |interface: nix::ifaddrs::InterfaceAddress| {
        let (address, mask) = interface.address.zip(interface.netmask)?;
        let v4 = address.as_sockaddr_in().zip(mask.as_sockaddr_in());
        let v6 = address.as_sockaddr_in6().zip(mask.as_sockaddr_in6()).filter(|v6| !v6.0.ip().is_unicast_link_local());
        let v4 = v4.map(|(ip, mask)| [ip.ip(), ip.ip() & mask.ip()].map(IpAddr::from));
        let [ip, network] = v4.or(v6.map(|(ip, mask)| [ip.ip(), ip.ip() & mask.ip()].map(IpAddr::from)))?;
        interface.flags.contains(InterfaceFlags::IFF_UP).then_some(Interface {
            name: interface.interface_name,
            ip,
            network,
            has_carrier: interface.flags.contains(InterfaceFlags::IFF_RUNNING),
        })
    };
    Ok(nix::ifaddrs::getifaddrs().cannot("list the network interfaces")?.filter_map(read).collect())
}

/// The name of the interface that has the default route.
fn default_route() -> Option<String> {
    let routes = std::fs::read_to_string("/proc/thread-self/net/route").ok()?;
    routes
        .lines()
        .find_map(|line| line.split_once("\t00000000\t").filter(|row| !row.0.contains('\t')))
        .map(|it| it.0.into())
}

/// The interfaces by which other hosts may reach this one: those named in the settings, or else all but the loopback, with
/// that of the default route first and bridges last. There is at least one, and each has one address, IPv4 if it can.
pub(crate) fn interfaces(settings: &Settings) -> Result<Vec<Interface>> {
    let (mut found, routed) = (all_interfaces()?, default_route());
    found.sort_by_cached_key(|each| {
        let is_bridge = std::fs::exists(format!("/sys/class/net/{}/bridge", each.name)).unwrap_or(false);
        (routed.as_ref() != Some(&each.name), !each.has_carrier, is_bridge, each.ip.is_ipv6())
    });
    let have = found.iter().map(|each| format!("{} ({})", each.name, each.ip)).collect::<Vec<_>>().join(", ");
    let outward = || found.iter().filter(|each| !each.ip.is_loopback()).map(|each| each.name.clone()).collect();
    let (names, mut chosen): (Vec<String>, Vec<Interface>) =
        (settings.tcp_interface.clone().unwrap_or_else(outward), Vec::new());
    for name in names {
        match found.iter().position(|each| each.name == name) {
            _ if chosen.iter().any(|each| each.name == name) => {}
            Some(place) => chosen.push(found.remove(place)),
            None => refuse!(Setting, "{name} is not up with an address; set ZCOLL_TCP_INTERFACE to some of: {have}"),
        }
    }
    if chosen.is_empty() {
        refuse!(Setting, "no interface reaches other hosts; set ZCOLL_TCP_INTERFACE to some of: {have}");
    }
    Ok(chosen)
}

/// The Gb/s that the fastest interface claims, for a rank that listens at `own`. It is 0 if none says.
pub(crate) fn best_rate(own: IpAddr, settings: &Settings) -> f64 {
    let claimed = |it: Interface| std::fs::read_to_string(format!("/sys/class/net/{}/speed", it.name)).ok();
    let all = interfaces(settings).unwrap_or_default().into_iter().filter(|_| !own.is_loopback());
    all.filter_map(|it| claimed(it)?.trim().parse::<f64>().ok()).fold(0.0, f64::max) / 1000.0
}

pub(super) fn is_own(ip: IpAddr) -> bool {
    all_interfaces().is_ok_and(|all| all.iter().any(|interface| interface.ip == ip))
}

/// The name of the interface that has an address, or else the address.
pub(crate) fn name_of(ip: IpAddr) -> String {
    let found = all_interfaces().unwrap_or_default().into_iter().find(|interface| interface.ip == ip);
    found.map_or_else(|| ip.to_string(), |interface| interface.name)
}

/// The interfaces among which start-up and the control channel choose. There are several only if neither the settings nor
/// a default route say which.
pub(crate) fn candidates(settings: &Settings) -> Result<Vec<Interface>> {
    let (mut all, is_settled) = (interfaces(settings)?, settings.tcp_interface.is_some() || default_route().is_some());
    all.truncate(if is_settled { 1 } else { MOST_CANDIDATES });
    Ok(all)
}

/// Collective. The place among this rank's [`candidates`] of the one for the control channel. `hosts` has the first rank of
/// each rank's host.
pub(crate) fn choose_candidate(job: &mut Launch, hosts: &[u32], settings: &Settings) -> Result<usize> {
    let own = candidates(settings).unwrap_or_default();
    if hosts.iter().all(|&host| host == 0) || job.first(own.len() > 1)?.is_none() {
        return Ok(0);
    }
    let hash = |ip: IpAddr| siphasher::sip::SipHasher13::new().hash(&as_v6(ip).octets()) as u32;
    let marks: Marks = std::array::from_fn(|place| own.get(place).map_or([0; 2], |it| [it.ip, it.network].map(hash)));
    let all = job.exchange(&marks)?;
    let others = all.into_iter().zip(hosts).filter(|(_, host)| **host != hosts[job.rank]);
    Ok(best_joined(&marks[..own.len()], &Vec::from_iter(others.flat_map(|each| each.0))))
}

/// For each candidate of a rank, hashes of its address and of its network.
type Marks = [[u32; 2]; MOST_CANDIDATES];

/// The first whose network most `others` are on. An address that another host has too is each one's own bridge.
fn best_joined(own: &[[u32; 2]], others: &[[u32; 2]]) -> usize {
    let count = |part: usize, place: usize| others.iter().filter(|theirs| theirs[part] == own[place][part]).count();
    (0..own.len()).min_by_key(|&place| (count(0, place) > 0, Reverse(count(1, place)))).unwrap_or(0)
}

/// Starts to connect. A TCP connection may still be under way; writing to it then would block.
/// `segment` limits the length of TCP's segments in both directions.
pub(crate) fn dial(address: &SockAddr, segment: Option<u32>) -> std::io::Result<Socket> {
    let socket = with_room(|| Socket::new(address.domain(), Type::STREAM, None))?;
    if !address.is_unix() {
        favour_bursts(&socket)?;
        segment.map_or(Ok(()), |len| socket.set_tcp_mss(len))?;
        socket.set_nonblocking(true)?;
    }
    loop {
        match socket.connect(address) {
            Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
            Err(cause) if cause.raw_os_error() != Some(libc::EINPROGRESS) => return Err(cause),
            _ => return socket.set_nonblocking(true).map(|()| socket),
        }
    }
}

/// Whether an error on a non-blocking socket only means "not now".
pub(crate) fn is_transient(cause: &std::io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}
