//! Datagrams to and from one multicast group.

use std::collections::VecDeque;
use std::net::Ipv4Addr;
use std::ops::Range;
use std::sync::Arc;

use super::device::FULL_MEMBER;
use super::hca::{Datagrams, Group, Keys, failure};
use super::sys::*;
use super::{Choice, Hca, Pool, Slot, library};
use crate::error::{Result, refuse};
use crate::memory::{Access, Registrar, Registration};
use crate::settings::Settings;

/// Every UD receive starts with room for a global route header.
const ROUTE: usize = 40;
pub(super) const SEND_QUEUE: usize = 64;
const RECEIVE: u64 = 1 << 62;

/// The order of the fields is the order of destruction.
pub(crate) struct Channel {
    pair: Box<dyn Datagrams>,
    receives: Pool,
    headers: Pool,
    /// The keys of the memory that payloads are sent from.
    source: Option<Arc<dyn Registration>>,
    hca: Arc<dyn Hca>,
    sending: usize,
    arrived: VecDeque<Datagram>,
    pub mtu: usize,
}

/// A packet that has come. It holds its place in the receive queue until it is recycled.
pub(crate) struct Datagram {
    slot: Slot,
    len: usize,
}

/// The kernel takes only IPv4 groups on RoCE v2. On InfiniBand it copies a new group's settings from
/// the IPoIB broadcast group, which it finds through the interface whose address is bound.
fn group(choice: &Choice, name: u64) -> Result<Group> {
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
    // 239.192.0.0/14 is for use within an organisation.
    Ok(Group { address: Ipv4Addr::from_bits(0xefc0_0000 | name as u32 & 0x3_ffff), own })
}

impl Channel {
    /// The bytes of a packet that are not payload.
    pub const HEADER: usize = size_of::<[u64; 4]>();

    /// An InfiniBand group has the MTU that the subnet manager gives it, which is 2048 by default.
    pub fn mtu_of(choice: &Choice) -> usize {
        if choice.port.ethernet { choice.port.mtu } else { choice.port.mtu.min(2048) }
    }

    /// Joins the group that `name` hashes to, with room for `depth` packets. Payloads will come from `source`.
    pub fn join(choice: &Choice, name: u64, depth: usize, source: Range<usize>, settings: &Settings) -> Result<Self> {
        let (hca, mtu) = (choice.hca.clone(), Self::mtu_of(choice));
        let registrar: Arc<dyn Registrar> = Arc::new(Keys(hca.clone()));
        let pair = hca.clone().join(choice, group(choice, name)?, depth, settings);
        let mut channel = Self {
            pair: pair.map_err(|cause| failure(&*hca, "join a multicast group", &cause))?,
            receives: Pool::new(&registrar, depth, (ROUTE + mtu).next_multiple_of(64), Access::Local)?,
            headers: Pool::new(&registrar, SEND_QUEUE, Self::HEADER, Access::Local)?,
            source: (!source.is_empty()).then(|| registrar.register(source, Access::Local)).transpose()?,
            hca,
            sending: 0,
            arrived: VecDeque::with_capacity(depth),
            mtu,
        };
        while let Some(slot) = channel.receives.take() {
            channel.recycle(Datagram { slot, len: 0 })?;
        }
        Ok(channel)
    }

    /// Multicasts a packet, or returns `false` if the send queue is full.
    ///
    /// # Safety
    /// The payload lies in the source, and stays as it is until the channel is idle or dropped.
    pub unsafe fn try_send(&mut self, header: [u64; 4], payload: *const u8, len: usize) -> Result<bool> {
        let Some(slot) = self.headers.take() else { return Ok(false) };
        self.headers.region(&slot, Self::HEADER).unpack(0, bytemuck::bytes_of(&header));
        let entry =
            |at: *const u8, len: usize, lkey| ibv_sge { addr: at.expose_provenance() as u64, length: len as u32, lkey };
        let mut list = [
            entry(self.headers.address(&slot), Self::HEADER, self.headers.keys().local_key()),
            entry(payload, len, self.source.as_ref().map_or(0, |keys| keys.local_key())),
        ];
        self.sending += 1;
        // SAFETY: the header's slot is held until the completion, and the caller vouches for the payload.
        unsafe { self.pair.post_send(slot.0 as u64, &mut list) }
            .map_err(|cause| failure(&*self.hca, "multicast", &cause))?;
        Ok(true)
    }

    /// Whether every packet has left, as far as `receive` has seen.
    pub fn is_idle(&self) -> bool {
        self.sending == 0
    }

    pub fn receive(&mut self) -> Result<Option<Datagram>> {
        let mut completions = [ibv_wc::default(); 16];
        while self.arrived.is_empty() {
            let got = self.pair.poll(&mut completions).map_err(|cause| failure(&*self.hca, "poll", &cause))?;
            for done in &completions[..got] {
                if done.status != IBV_WC_SUCCESS {
                    let (device, status) = (&self.hca.device().name, library::describe(done.status));
                    refuse!(Offload, "multicast on {device} failed with \"{status}\"; set ZCOLL_OFFLOAD=off");
                } else if done.wr_id & RECEIVE == 0 {
                    self.headers.give(Slot(done.wr_id as usize));
                    self.sending -= 1;
                } else {
                    self.arrived.push_back(Datagram {
                        slot: Slot((done.wr_id & !RECEIVE) as usize),
                        len: done.byte_len as usize,
                    });
                }
            }
            if got == 0 {
                break;
            }
        }
        Ok(self.arrived.pop_front())
    }

    /// A packet's header and payload. One that is too short to be ours has a header of zeros.
    pub fn open(&self, datagram: &Datagram) -> ([u64; 4], &[u8]) {
        // SAFETY: the device has finished with the slot, and wrote this many bytes of it.
        let bytes = unsafe { std::slice::from_raw_parts(self.receives.address(&datagram.slot), datagram.len) };
        let parts = bytes.get(ROUTE..).and_then(|packet| packet.split_at_checked(Self::HEADER));
        parts.map_or(([0; 4], &[]), |(header, payload)| (bytemuck::pod_read_unaligned(header), payload))
    }

    pub fn recycle(&mut self, Datagram { slot, .. }: Datagram) -> Result<()> {
        let addr = self.receives.address(&slot).expose_provenance() as u64;
        let entry = ibv_sge { addr, length: self.receives.slot_len() as u32, lkey: self.receives.keys().local_key() };
        // SAFETY: the slot is given up until its completion, and the pool outlives the pair.
        unsafe { self.pair.post_receive(RECEIVE | slot.0 as u64, entry) }
            .map_err(|cause| failure(&*self.hca, "post a receive", &cause))
    }
}
