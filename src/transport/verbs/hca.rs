//! The verbs that zcoll uses, as traits that libibverbs and the mock both stand behind.
//! They take libibverbs' own structures, so the mock sees exactly what hardware would.

use std::io;
use std::net::Ipv4Addr;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::sys::*;
use super::{Choice, Device, Gid};
use crate::error::{Error, Result};
use crate::memory::{Access, Registrar, Registration};
use crate::settings::Settings;

/// An open device with its protection domain.
pub(crate) trait Hca: Send + Sync {
    /// Its name, limits and ports, as they were when it was opened.
    fn device(&self) -> &Device;
    /// A port as it is now.
    fn query(&self, port: u8) -> io::Result<ibv_port_attr>;
    /// The entries of a port's GID table that are in use.
    fn gids(&self, port: u8) -> Vec<Gid>;
    /// The addresses of an InfiniBand port's IPoIB interfaces, each with its P_Key.
    fn ipoib(&self, port: u8) -> Vec<(u16, Ipv4Addr)>;
    /// The bytes that this process may lock, if the kernel holds it to a limit.
    fn locked_limit(&self) -> Option<usize>;
    /// Whether a fork leaves this process the pages that it has registered, and gives the child copies.
    fn keeps_pages_across_fork(&self) -> bool;
    fn register(
        self: Arc<Self>,
        addresses: Range<usize>,
        access: ibv_access_flags,
    ) -> io::Result<Arc<dyn Registration>>;
    fn create_queues(self: Arc<Self>, completions: usize, receives: usize) -> io::Result<Arc<dyn Queues>>;
    /// A UD queue pair, with a receive queue of `depth`, in a multicast group.
    fn join(
        self: Arc<Self>,
        choice: &Choice,
        group: Group,
        depth: usize,
        settings: &Settings,
    ) -> io::Result<Box<dyn Datagrams>>;
}

/// A multicast group, and the address from which the port joins it.
#[derive(Clone, Copy)]
pub(crate) struct Group {
    pub address: Ipv4Addr,
    pub own: Ipv4Addr,
}

/// A UD queue pair in a multicast group, with its own completion queue. Every send is signalled.
pub(crate) trait Datagrams: Send {
    /// # Safety
    /// The memory stays registered and unchanged until the completion, or until the pair is dropped.
    unsafe fn post_send(&mut self, id: u64, list: &mut [ibv_sge]) -> io::Result<()>;

    /// # Safety
    /// As for [`Queues::post_receives`].
    unsafe fn post_receive(&mut self, id: u64, entry: ibv_sge) -> io::Result<()>;

    fn poll(&mut self, completions: &mut [ibv_wc]) -> io::Result<usize>;
}

/// A completion queue and a shared receive queue.
pub(crate) trait Queues: Send + Sync {
    /// An RC queue pair on these queues. `capacity` comes back as what was granted.
    fn create_pair(self: Arc<Self>, capacity: &mut ibv_qp_cap) -> io::Result<Box<dyn QueuePair>>;

    /// Posts a receive with each id, in one call of the verb. There is at least one.
    ///
    /// # Safety
    /// The memory stays registered and untouched until its completion, or until the queues are dropped.
    unsafe fn post_receives(&self, receives: &mut [(u64, ibv_sge)]) -> io::Result<()>;

    fn poll(&self, completions: &mut [ibv_wc]) -> io::Result<usize>;

    /// Asks for an event at the next completion, and returns the descriptor that can be read from then on.
    fn arm(&self) -> Option<BorrowedFd<'_>>;

    /// The device's asynchronous events since the last call, but for those of other completion and receive queues.
    fn alarms(&self) -> Vec<Alarm>;
}

/// What a device tells only by an asynchronous event.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Alarm {
    /// The port with this number has gone down, come up, or got another address.
    Port(u8),
    /// The queue pair with this number has failed.
    Pair(u32),
    /// That one is in the error state, and takes no more from the shared receive queue.
    Drained(u32),
    /// The completion queue has overrun, or it or the receive queue has failed.
    Queues,
    Device,
}

pub(crate) trait QueuePair: Send {
    fn number(&self) -> u32;
    fn modify(&mut self, attributes: ibv_qp_attr, mask: ibv_qp_attr_mask) -> io::Result<()>;

    /// Posts a chain of work requests, with one doorbell.
    ///
    /// # Safety
    /// The chain and its lists are valid for the call. The memory that they name stays valid until
    /// their completion, or until the pair is dropped; for an inline send, only for the call.
    unsafe fn post_send(&mut self, first: *mut ibv_send_wr) -> io::Result<()>;
}

/// A device as the memory layer sees it.
pub(super) struct Keys(pub Arc<dyn Hca>);

impl Registrar for Keys {
    fn register(self: Arc<Self>, addresses: Range<usize>, access: Access) -> Result<Arc<dyn Registration>> {
        let flags = match access {
            Access::Read => IBV_ACCESS_REMOTE_READ,
            Access::Local => IBV_ACCESS_LOCAL_WRITE,
            Access::Write | Access::Window => IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
        };
        // A message's bytes are read only after a completion, which does not overtake them.
        let relaxed = if access == Access::Window { 0 } else { IBV_ACCESS_RELAXED_ORDERING };
        let register = |flags| self.0.clone().register(addresses.clone(), flags);
        let outcome = match register(flags | relaxed) {
            // An old libibverbs hands the flag to a kernel that does not know it.
            Err(cause) if cause.raw_os_error() == Some(libc::EINVAL) => register(flags),
            outcome => outcome,
        };
        outcome.map_err(|cause| failure(&*self.0, format_args!("register {} bytes", addresses.len()), &cause))
    }
}

/// The locked memory that a rank's queues and pools need, with room for short registrations.
const LOCKED_MEMORY: u64 = 8 << 20;

/// The error for a verb that failed. `action` completes the sentence "cannot ...".
pub(super) fn failure(hca: &dyn Hca, action: impl std::fmt::Display, cause: &io::Error) -> Error {
    let cure = match (cause.raw_os_error(), hca.locked_limit()) {
        (Some(libc::ENOMEM | libc::EPERM), Some(limit)) => format!(
            "; the locked-memory limit is {limit} bytes and zcoll needs {LOCKED_MEMORY}, so raise it with \
             `ulimit -l unlimited` or `memlock` in limits.conf"
        ),
        _ => String::new(),
    };
    Error::Device(format!("{} cannot {action}: {cause}{cure}", hca.device().name))
}
