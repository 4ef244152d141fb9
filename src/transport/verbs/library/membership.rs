//! Joining a multicast group through librdmacm, opened at run time.
//!
//! The connection manager asks the subnet manager on InfiniBand, and sends IGMP on RoCE. Without
//! that, switches would not forward the group to this port.

#[allow(warnings, clippy::all, clippy::restriction)]
#[path = "cm_sys.rs"]
mod sys;

use std::io;
use std::net::SocketAddrV4;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::LazyLock;

use nix::poll::{PollFd, PollFlags, poll};
use socket2::{Domain, SockAddr, Socket, Type};

use self::sys::*;
use super::super::Choice;
use super::super::hca::Group;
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

impl Membership {
    pub fn join(choice: &Choice, group: Group) -> io::Result<Self> {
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
        if choice.port.ethernet {
            let socket = joined._socket.insert(Socket::new(Domain::IPV4, Type::DGRAM, None)?);
            socket.join_multicast_v4(&group.address, &group.own)?;
        }
        let [own, group] = [group.own, group.address].map(|ip| SockAddr::from(SocketAddrV4::new(ip, 0)));
        // SAFETY: both are socket addresses.
        unsafe { joined.ask(own.as_ptr().cast_mut().cast(), group.as_ptr().cast_mut().cast()) }?;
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
