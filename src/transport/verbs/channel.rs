//! Datagrams to and from one multicast group.

use std::sync::Arc;

use super::device::FULL_MEMBER;
use super::hca::{Datagrams, Group, Keys, failure};
use super::sys::*;
use super::{Choice, Pool, Slot, library};
use crate::error::{Result, refuse};
use crate::memory::{Access, Registrar};
use crate::settings::Settings;
use crate::transport::multicast::{Multicaster, group_address};

/// Every UD receive starts with room for a global route header.
const ROUTE: usize = 40;
pub(super) const SEND_QUEUE: usize = 64;
const RECEIVE: u64 = 1 << 62;
/// The receive queue under a limit on locked memory, and with none.
const DEPTHS: [usize; 2] = [128, 512];

/// The order of the fields is the order of destruction.
pub(crate) struct Channel {
    pair: Box<dyn Datagrams>,
    receives: Pool,
    sends: Pool,
    mtu: usize,
    depth: usize,
    /// The receives that have completed, each with its length.
    arrived: Vec<(Slot, usize)>,
    /// Once the queue pair has failed, everything is lost.
    has_failed: bool,
}

/// The kernel takes only IPv4 groups on RoCE v2. On InfiniBand it copies a new group's settings from
/// the IPoIB broadcast group, which it finds through the interface whose address is bound.
fn group(choice: &Choice, name: u64, settings: &Settings) -> Result<Group> {
    let (hca, port) = (&choice.hca, &choice.port);
    let own = if port.ethernet {
        let is_alike = |gid: &super::Gid| gid.roce_v2 == choice.gid.roce_v2 && !gid.is_link_local();
        let mut gids = std::iter::once(choice.gid).chain(hca.gids(port.number).into_iter().filter(is_alike));
        gids.find_map(|gid| gid.address.to_ipv4_mapped())
    } else {
        let in_partition = |(pkey, address)| ((pkey ^ choice.pkey()) & !FULL_MEMBER == 0).then_some(address);
        hca.ipoib(port.number).into_iter().find_map(in_partition)
    };
    let Some(own) = own else {
        let interface = if port.ethernet { "interface" } else { "IPoIB interface in its partition" };
        refuse!(Offload, "multicast needs an IPv4 address on {choice}; give one to the {interface}");
    };
    Ok(Group { address: group_address(name, settings), own })
}

impl Channel {
    /// Joins the group that `name` picks.
    pub fn join(choice: &Choice, name: u64, settings: &Settings) -> Result<Self> {
        // An InfiniBand group has the MTU that the subnet manager gives it, which is 2048 by default.
        let (hca, mtu) = (&choice.hca, if choice.port.ethernet { choice.port.mtu } else { choice.port.mtu.min(2048) });
        let registrar: Arc<dyn Registrar> = Arc::new(Keys(hca.clone()));
        let depth = DEPTHS[usize::from(hca.locked_limit().is_none())];
        let pair = hca.clone().join(choice, group(choice, name, settings)?, depth, settings);
        let mut channel = Self {
            pair: pair.map_err(|cause| failure(&**hca, "join a multicast group", &cause))?,
            receives: Pool::new(&registrar, depth, (ROUTE + mtu).next_multiple_of(64), Access::Local)?,
            sends: Pool::new(&registrar, SEND_QUEUE, mtu, Access::Local)?,
            mtu,
            depth,
            arrived: Vec::with_capacity(depth),
            has_failed: false,
        };
        while let Some(slot) = channel.receives.take() {
            channel.post_receive(slot).map_err(|cause| failure(&**hca, "post a receive", &cause))?;
        }
        Ok(channel)
    }

    fn post_receive(&mut self, slot: Slot) -> std::io::Result<()> {
        // SAFETY: the slot is given up until its completion, and the pool outlives the pair.
        unsafe {
            self.pair.post_receive(RECEIVE | slot.0 as u64, entry(&self.receives, &slot, self.receives.slot_len()))
        }
    }

    fn fail(&mut self, why: impl std::fmt::Display) {
        if !std::mem::replace(&mut self.has_failed, true) {
            tracing::info!("multicast has failed here, so what it carried is repaired: {why}");
        }
    }

    /// Takes in the completions of sends and of receives.
    fn collect(&mut self) {
        let mut completions = [ibv_wc::default(); 16];
        while !self.has_failed {
            let got = self.pair.poll(&mut completions).map_err(|cause| self.fail(cause)).unwrap_or(0);
            for done in &completions[..got] {
                let slot = Slot((done.wr_id & !RECEIVE) as usize);
                if done.status != IBV_WC_SUCCESS {
                    self.fail(library::describe(done.status));
                } else if done.wr_id & RECEIVE == 0 {
                    self.sends.give(slot);
                } else {
                    self.arrived.push((slot, done.byte_len as usize));
                }
            }
            if got < completions.len() {
                break;
            }
        }
    }
}

fn entry(pool: &Pool, slot: &Slot, len: usize) -> ibv_sge {
    ibv_sge { addr: pool.address(slot).expose_provenance() as u64, length: len as u32, lkey: pool.keys().local_key() }
}

impl Multicaster for Channel {
    fn longest(&self) -> usize {
        self.mtu
    }

    fn depth(&self) -> usize {
        self.depth
    }

    fn try_send(&mut self, datagram: &[u8]) -> bool {
        let Some(slot) = self.sends.take().filter(|_| !self.has_failed) else { return self.has_failed };
        self.sends.region(&slot, datagram.len()).unpack(0, datagram);
        // SAFETY: the slot is given up until its completion, and the pool outlives the pair.
        let posted = unsafe { self.pair.post_send(slot.0 as u64, &mut [entry(&self.sends, &slot, datagram.len())]) };
        posted.unwrap_or_else(|cause| self.fail(cause));
        true
    }

    fn receive(&mut self, take: &mut dyn FnMut(&[u8])) {
        self.collect();
        let mut arrived = std::mem::take(&mut self.arrived);
        for (slot, len) in arrived.drain(..) {
            // SAFETY: the device has finished with the slot, and wrote this many bytes of it.
            let bytes = unsafe { std::slice::from_raw_parts(self.receives.address(&slot), len) };
            take(bytes.get(ROUTE..).unwrap_or_default());
            self.post_receive(slot).unwrap_or_else(|cause| self.fail(cause));
        }
        self.arrived = arrived;
    }
}
