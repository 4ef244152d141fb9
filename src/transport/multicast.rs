//! Datagrams to and from one multicast group, and their kind for any IP network. Verbs has the other kind.

use std::net::{IpAddr, Ipv4Addr, SocketAddrV4, UdpSocket};

use nix::sys::socket::{getsockopt, setsockopt, sockopt};
use socket2::{Domain, Socket, Type};

use crate::bootstrap::net::is_transient;
use crate::descriptors::with_room;
use crate::error::{Error, Result, refuse};
use crate::settings::Settings;

/// Datagrams may be lost, repeated or reordered, and may be strangers'. A failure of the device is only more loss.
pub(crate) trait Multicaster: Send {
    /// The longest datagram.
    fn longest(&self) -> usize;

    /// How many of the longest can wait here before one is lost.
    fn depth(&self) -> usize;

    /// Sends a datagram, or returns `false` if there is no room for it yet.
    fn try_send(&mut self, datagram: &[u8]) -> bool;

    /// Gives `take` the datagrams that have come, but at most [`depth`](Self::depth) of them.
    fn receive(&mut self, take: &mut dyn FnMut(&[u8]));
}

/// The group that the settings name, or else one that `name` picks in 239.192.0.0/14, which is for use within a site.
pub(crate) fn group_address(name: u64, settings: &Settings) -> Ipv4Addr {
    settings.multicast_group.unwrap_or(Ipv4Addr::from_bits(0xefc0_0000 | name as u32 & 0x3_ffff))
}

/// The headers of IP and UDP.
const HEADERS: usize = 28;
/// The loopback would take longer ones, but a packet that is lost has to fit an active message.
const LONGEST_FRAME: usize = 9000;
/// A receiver asks for room for this many bytes, which last for a millisecond at 16 Gb/s.
const WAITING_BYTES: usize = 2 << 20;
/// Linux gives out the ports below these to programs that name none.
const PORTS: std::ops::RangeInclusive<u16> = 61000..=65535;

pub(crate) struct Udp {
    receiver: UdpSocket,
    sender: UdpSocket,
    longest: usize,
    depth: usize,
    room: Box<[u8]>,
}

impl Udp {
    /// Joins a group on the interface that has the address `own`. Its datagrams pass no router. They come back to this
    /// host only if it `has_company`, which is another member.
    pub fn join(group: Ipv4Addr, own: IpAddr, has_company: bool, settings: &Settings) -> Result<Self> {
        let IpAddr::V4(own) = own.to_canonical() else {
            refuse!(Offload, "multicast needs an IPv4 address, and the job uses {own}; see ZCOLL_TCP_INTERFACE");
        };
        let ports = settings.tcp_ports.clone().unwrap_or(PORTS);
        let address = SocketAddrV4::new(group, ports.start() + (group.to_bits() % ports.len() as u32) as u16);
        Self::open(address, own, has_company).map_err(|cause| {
            Error::Offload(format!("cannot join {address} from {own}: {cause}; see ZCOLL_MULTICAST_GROUP"))
        })
    }

    fn open(address: SocketAddrV4, own: Ipv4Addr, has_company: bool) -> std::io::Result<Self> {
        let socket = || with_room(|| Socket::new(Domain::IPV4, Type::DGRAM.nonblocking(), None));
        let (receiver, sender) = (socket()?, socket()?);
        sender.set_multicast_if_v4(&own)?;
        sender.set_multicast_ttl_v4(1)?;
        sender.set_multicast_loop_v4(has_company)?;
        sender.connect(&address.into())?;
        let frame = (getsockopt(&sender, sockopt::IpMtu)? as usize).min(LONGEST_FRAME);
        // The kernel charges a datagram with its whole allocation, and grants twice what it is asked for.
        let charge = (frame + 512).next_power_of_two() + 512;
        let wanted = WAITING_BYTES / frame * charge / 2;
        setsockopt(&receiver, sockopt::RcvBufForce, &wanted).or_else(|_| receiver.set_recv_buffer_size(wanted))?;
        receiver.set_reuse_address(true)?;
        receiver.set_multicast_all_v4(false)?;
        receiver.bind(&address.into())?;
        receiver.join_multicast_v4(address.ip(), &own)?;
        let (depth, room) = (receiver.recv_buffer_size()? / charge, vec![0; frame].into());
        Ok(Self { receiver: receiver.into(), sender: sender.into(), longest: frame - HEADERS, depth, room })
    }
}

impl Multicaster for Udp {
    fn longest(&self) -> usize {
        self.longest
    }

    fn depth(&self) -> usize {
        self.depth
    }

    fn try_send(&mut self, datagram: &[u8]) -> bool {
        !self.sender.send(datagram).is_err_and(|cause| is_transient(&cause))
    }

    fn receive(&mut self, take: &mut dyn FnMut(&[u8])) {
        for _ in 0..self.depth.max(1) {
            let Ok(len) = self.receiver.recv(&mut self.room) else { return };
            take(&self.room[..len]);
        }
    }
}
