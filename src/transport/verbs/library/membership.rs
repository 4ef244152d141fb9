//! Joining a multicast group through librdmacm, opened at run time.
//!
//! The connection manager asks the subnet manager on InfiniBand, and sends IGMP on RoCE. Without
//! that, switches would not forward the group to this port.

#[allow(warnings, clippy::all, clippy::restriction)]
#[path = "cm_sys.rs"]
mod sys;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::LazyLock;

use nix::poll::{PollFd, PollFlags, poll};
use socket2::{Domain, SockAddr, Socket, Type};

use self::sys::*;
use super::super::Choice;
use super::super::sys::ibv_ah_attr;
use super::status;

const JOIN_WAIT_MS: u16 = 20_000;

// SAFETY: the library of this name has the interface that `sys` declares, and is never unloaded.
static LIBRARY: LazyLock<Result<Library, libloading::Error>> =
    LazyLock::new(|| unsafe { Library::new("librdmacm.so.1") });

/// Dropping it leaves the group.
pub(super) struct Membership {
    library: &'static Library,
    channel: *mut rdma_event_channel,
    id: *mut rdma_cm_id,
    /// Soft-RoCE delivers a group's packets only if a socket on the interface has joined it too.
    _socket: Option<Socket>,
    /// How to send to the group.
    pub path: ibv_ah_attr,
    pub pair_number: u32,
    pub qkey: u32,
}

// SAFETY: librdmacm is thread-safe.
unsafe impl Send for Membership {}

/// `struct sockaddr_ib`, which names a port or a group by its GID, and so needs no IPoIB.
#[repr(C)]
struct GidAddress {
    family: u16,
    pkey: [u8; 2],
    flow: u32,
    gid: [u8; 16],
    service: [u8; 8],
    service_mask: [u8; 8],
    scope: u64,
}

impl Membership {
    pub fn join(choice: &Choice, name: u64) -> io::Result<Self> {
        let library = LIBRARY
            .as_ref()
            .map_err(|cause| io::Error::other(format!("librdmacm cannot be loaded ({cause}); install it")))?;
        // SAFETY: it takes nothing.
        let channel = unsafe { library.rdma_create_event_channel() };
        if channel.is_null() {
            return Err(io::Error::other(format!(
                "the connection manager is absent ({}); load rdma_ucm",
                io::Error::last_os_error()
            )));
        }
        let mut joined = Self {
            library,
            channel,
            id: null_mut(),
            _socket: None,
            path: ibv_ah_attr::default(),
            pair_number: 0,
            qkey: 0,
        };
        let (high, low) = ((name >> 16) as u16, name as u16);
        if choice.port.ethernet {
            // Both are ranges for use within an organisation.
            let (own, group): (_, IpAddr) = match choice.gid.address.to_canonical() {
                own @ IpAddr::V4(_) => (own, Ipv4Addr::from_bits(0xefc0_0000 | name as u32 & 0x3_ffff).into()),
                own => (own, Ipv6Addr::new(0xff18, 0, 0, 0, 0, 0, high, low).into()),
            };
            let socket = Socket::new(Domain::for_address(SocketAddr::new(own, 0)), Type::DGRAM, None)?;
            if let (IpAddr::V4(group), IpAddr::V4(own)) = (group, own) {
                socket.join_multicast_v4(&group, &own)?;
            }
            joined._socket = Some(socket);
            let [own, group] = [own, group].map(|ip| SockAddr::from(SocketAddr::new(ip, 0)));
            // SAFETY: both are socket addresses.
            unsafe { joined.ask(own.as_ptr().cast_mut().cast(), group.as_ptr().cast_mut().cast()) }?;
        } else {
            let pkey = choice
                .hca
                .pkeys(choice.port.number)
                .get(usize::from(choice.pkey_index))
                .map_or(0xffff, |pkey| pkey | 0x8000);
            // The service id's upper part has to name the port space. The group has the link's scope and IPoIB's form.
            let address = |gid: Ipv6Addr| GidAddress {
                family: libc::AF_IB as u16,
                pkey: pkey.to_be_bytes(),
                flow: 0,
                gid: gid.octets(),
                service: (u64::from(RDMA_PS_UDP) << 16).to_be_bytes(),
                service_mask: (!0xffffu64).to_be_bytes(),
                scope: 0,
            };
            let [mut own, mut group] =
                [choice.gid.address, Ipv6Addr::new(0xff12, 0x401b, pkey, 0, 0, 1, high, low)].map(address);
            // SAFETY: both are socket addresses.
            unsafe { joined.ask((&raw mut own).cast(), (&raw mut group).cast()) }?;
        }
        Ok(joined)
    }

    /// # Safety
    /// Both point to whole socket addresses of one family.
    unsafe fn ask(&mut self, own: *mut sockaddr, group: *mut sockaddr) -> io::Result<()> {
        let (library, mut event) = (self.library, null_mut());
        // SAFETY: the channel is live, and an event is valid until it is acknowledged.
        unsafe {
            status(library.rdma_create_id(self.channel, &mut self.id, null_mut(), RDMA_PS_UDP))?;
            status(library.rdma_bind_addr(self.id, own))?;
            status(library.rdma_join_multicast(self.id, group, null_mut()))?;
            let mut ready = [PollFd::new(BorrowedFd::borrow_raw((*self.channel).fd), PollFlags::POLLIN)];
            if std::iter::repeat_with(|| poll(&mut ready, JOIN_WAIT_MS)).find(|got| *got != Err(nix::Error::EINTR))
                != Some(Ok(1))
            {
                return Err(io::Error::other("the subnet manager did not answer"));
            }
            status(library.rdma_get_cm_event(self.channel, &mut event))?;
            let (kind, code, answer) = ((*event).event, (*event).status, (*event).param.ud.as_ref());
            (self.path, self.pair_number, self.qkey) = (answer.ah_attr, answer.qp_num, answer.qkey);
            library.rdma_ack_cm_event(event);
            if kind != RDMA_CM_EVENT_MULTICAST_JOIN {
                return Err(io::Error::from_raw_os_error(code.abs()));
            }
        }
        Ok(())
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        // SAFETY: each is live unless it is null, and no event is left unacknowledged.
        unsafe {
            if !self.id.is_null() {
                self.library.rdma_destroy_id(self.id);
            }
            self.library.rdma_destroy_event_channel(self.channel);
        }
    }
}
