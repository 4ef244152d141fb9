//! A strict mock of a fabric, for tests.
//!
//! Its devices have the limits of real ones, and pin what those pin. It moves no byte until a
//! completion is due, and records as a violation whatever hardware would reject.

mod datagrams;
mod faults;
pub(crate) mod profile;
mod tests;
mod wire;

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

pub(crate) use self::faults::Loss;
use self::profile::{CONNECTX_INFINIBAND, CONNECTX_ROCE, Profile};
pub(crate) use self::wire::Posted;
use self::wire::Wire;
pub(crate) use super::hca::Alarm;
use super::hca::{Datagrams, Group, Hca, QueuePair, Queues};
use super::sys::*;
use super::{Choice, Device, Gid, Port};
use crate::allocations::uncounted;
use crate::memory::Registration;
use crate::settings::Settings;

pub(crate) const MAX_SGE: usize = CONNECTX_ROCE.max_sge;

/// Its functions take a device's id.
#[derive(Clone, Copy)]
pub(crate) struct Config {
    pub profile: fn(usize) -> &'static Profile,
    /// Devices reach each other only if these are equal.
    pub fabric: fn(usize) -> usize,
    pub pkeys: fn(usize) -> &'static [u16],
    /// Whether a device's interface, or its IPoIB interface, has an IPv4 address.
    pub has_ipv4: bool,
    pub max_message: usize,
    /// The queue pairs that each device has room for.
    pub max_qp: usize,
    /// The bytes that each device's registrations and queues may pin, as under a locked-memory limit.
    pub locked_memory: usize,
    pub keeps_pages_across_fork: bool,
    pub knows_relaxed_ordering: bool,
    /// The share of multicast packets that each member misses.
    pub loss: f64,
    /// A work request takes up to this many ticks. Those of different queue pairs overtake each other.
    pub delay: u64,
    /// A write is acknowledged up to this many ticks before its bytes are in place.
    pub placing: u64,
    /// A receive completes this many ticks after it has been acknowledged.
    pub completing: u64,
    pub seed: u64,
}

impl Config {
    pub const ROCE: Self = Self {
        profile: |_| &CONNECTX_ROCE,
        fabric: |_| 0,
        pkeys: |_| &[0xffff],
        has_ipv4: true,
        max_message: 1 << 30,
        max_qp: 131_072,
        locked_memory: usize::MAX,
        keeps_pages_across_fork: true,
        knows_relaxed_ordering: true,
        loss: 0.0,
        delay: 5,
        placing: 5,
        completing: 0,
        seed: 1,
    };
    pub const INFINIBAND: Self =
        Self { profile: |_| &CONNECTX_INFINIBAND, pkeys: |_| &[0xffff, 0, 0x8005], ..Self::ROCE };

    fn is_ethernet(&self, id: usize) -> bool {
        (self.profile)(id).link_layer == IBV_LINK_LAYER_ETHERNET
    }

    /// On RoCE the place of the routable GIDs depends on `id`, and on how often the port has come back.
    fn gids(&self, id: usize, flaps: usize) -> Vec<Gid> {
        let [local, global] = [0xfe80, 0xfd00].map(|prefix| Ipv6Addr::new(prefix, 0, 0, 0, 0, 0, 1, id as u16));
        let (at, routable) =
            (2 + 2 * ((id + flaps) % 3) as u8, if self.has_ipv4 { ip(id).to_ipv6_mapped() } else { global });
        let gid = |index, address, roce_v2| Gid { index, address, roce_v2 };
        let table = [gid(0, local, false), gid(1, local, true), gid(at, routable, false), gid(at + 1, routable, true)];
        table[..if self.is_ethernet(id) { 4 } else { 1 }].to_vec()
    }
}

#[derive(Clone)]
pub(crate) struct Fabric(Arc<Mutex<Wire>>);

impl Fabric {
    pub fn new(config: Config) -> Self {
        Self(Arc::new(Mutex::new(Wire::new(config))))
    }

    /// Device `id`, on NUMA node `id`. Its first port is down, and its MTU depends on `id`.
    pub fn device(&self, id: usize) -> Arc<dyn Hca> {
        self.device_on(id, id)
    }

    pub fn device_on(&self, id: usize, numa_node: usize) -> Arc<dyn Hca> {
        let config = self.0.lock().config;
        let profile = (config.profile)(id);
        let limits = ibv_device_attr {
            max_sge: profile.max_sge as i32,
            max_sge_rd: profile.max_sge as i32,
            max_qp_rd_atom: profile.max_reads.into(),
            max_qp_init_rd_atom: profile.max_reads.into(),
            max_qp: config.max_qp as i32,
            max_qp_wr: 32768,
            max_srq_wr: profile.max_srq_wr as i32,
            max_cqe: 1 << 22,
            ..Default::default()
        };
        let port = |number| {
            let state = ibv_port_attr {
                state: if number == 2 { IBV_PORT_ACTIVE } else { IBV_PORT_DOWN },
                link_layer: profile.link_layer as u8,
                lid: if config.is_ethernet(id) { 0 } else { lid(id) },
                active_mtu: mtu(id),
                max_msg_sz: config.max_message as u32,
                active_width: 2,
                active_speed: profile.speed,
                ..Default::default()
            };
            Port::new(number, &state, &config.gids(id, 0), (config.pkeys)(id).into())
        };
        let mut device = Device::new(format!("mock{id}"), Some(numa_node), profile.transport, &limits);
        device.ports = vec![port(1), port(2)];
        Arc::new(Adapter { fabric: self.clone(), id, device })
    }

    /// While the job starts, work requests are neither listed nor made to fail.
    pub fn set_starting(&self, is_starting: bool) {
        self.0.lock().is_starting = is_starting;
    }

    /// The bytes of each registration, and whether it has relaxed ordering.
    pub fn regions(&self) -> Vec<(usize, bool)> {
        let is_relaxed = |access| access & IBV_ACCESS_RELAXED_ORDERING != 0;
        self.0.lock().regions.values().map(|region| (region.addresses.len(), is_relaxed(region.access))).collect()
    }

    /// The work requests posted so far.
    pub fn posted(&self) -> Vec<Posted> {
        self.0.lock().log.clone()
    }

    /// What hardware would have rejected.
    pub fn violations(&self) -> Vec<String> {
        self.0.lock().violations.clone()
    }

    /// How often a send found the receive queue empty.
    pub fn receiver_not_ready(&self) -> usize {
        self.0.lock().not_ready
    }

    /// The registrations and queues that have not been destroyed.
    pub fn live_objects(&self) -> usize {
        let wire = self.0.lock();
        wire.regions.len() + wire.pairs.len() + wire.members.len() + wire.queues.len()
    }

    /// Stops or resumes the delivery of everything.
    pub fn hold(&self, held: bool) {
        self.0.lock().held = held;
    }
}

fn lid(id: usize) -> u16 {
    10 + id as u16
}

fn mtu(id: usize) -> ibv_mtu {
    if id.is_multiple_of(2) { IBV_MTU_4096 } else { IBV_MTU_1024 }
}

fn ip(id: usize) -> Ipv4Addr {
    Ipv4Addr::from_bits(0x0a00_0001 + id as u32)
}

struct Adapter {
    fabric: Fabric,
    id: usize,
    device: Device,
}

impl Adapter {
    fn config(&self) -> Config {
        self.fabric.0.lock().config
    }
}

impl Hca for Adapter {
    fn device(&self) -> &Device {
        &self.device
    }

    fn query(&self, port: u8) -> io::Result<ibv_port_attr> {
        let is_up = port == 2 && !self.fabric.0.lock().faults.down.contains(&self.id);
        let (state, lid) = (if is_up { IBV_PORT_ACTIVE } else { IBV_PORT_DOWN }, self.device.ports[1].lid);
        Ok(ibv_port_attr { state, lid, ..Default::default() })
    }

    fn gids(&self, _port: u8) -> Vec<Gid> {
        self.fabric.0.lock().gids(self.id)
    }

    fn ipoib(&self, _port: u8) -> Vec<(u16, Ipv4Addr)> {
        let config = self.config();
        Vec::from_iter((config.has_ipv4 && !config.is_ethernet(self.id)).then_some((0xffff, ip(self.id))))
    }

    fn locked_limit(&self) -> Option<usize> {
        Some(self.config().locked_memory).filter(|&limit| limit < usize::MAX)
    }

    fn keeps_pages_across_fork(&self) -> bool {
        self.config().keeps_pages_across_fork
    }

    fn register(
        self: Arc<Self>,
        addresses: Range<usize>,
        access: ibv_access_flags,
    ) -> io::Result<Arc<dyn Registration>> {
        let key = self.fabric.0.lock().register(self.id, addresses, access)?;
        Ok(Arc::new(Keys { fabric: self.fabric.clone(), key }))
    }

    fn join(self: Arc<Self>, _: &Choice, group: Group, _depth: usize, _: &Settings) -> io::Result<Box<dyn Datagrams>> {
        let is_bound = self.config().has_ipv4 && group.own == ip(self.id);
        self.fabric
            .0
            .lock()
            .require(&[(is_bound && group.address.is_multicast(), "a join from no address of the port")])?;
        Ok(Box::new(datagrams::GroupPair::join(&self.fabric, self.id)))
    }

    fn create_queues(self: Arc<Self>, completions: usize, receives: usize) -> io::Result<Arc<dyn Queues>> {
        let key = self.fabric.0.lock().create_queues(self.id, completions, receives)?;
        Ok(Arc::new(SharedQueues { fabric: self.fabric.clone(), key }))
    }
}

struct SharedQueues {
    fabric: Fabric,
    key: usize,
}

impl Queues for SharedQueues {
    fn create_pair(self: Arc<Self>, capacity: &mut ibv_qp_cap) -> io::Result<Box<dyn QueuePair>> {
        let number = self.fabric.0.lock().create_pair(self.key, capacity)?;
        Ok(Box::new(Pair { fabric: self.fabric.clone(), number, _queues: self }))
    }

    unsafe fn post_receives(&self, receives: &mut [(u64, ibv_sge)]) -> io::Result<()> {
        receives.iter().try_for_each(|&(id, entry)| self.fabric.0.lock().post_receive(self.key, id, entry))
    }

    fn poll(&self, completions: &mut [ibv_wc]) -> io::Result<usize> {
        Ok(uncounted(|| self.fabric.0.lock().poll(self.key, completions)))
    }

    /// The mock's wire moves only while it is polled.
    fn arm(&self) -> Option<std::os::fd::BorrowedFd<'_>> {
        None
    }

    fn alarms(&self) -> Vec<Alarm> {
        std::mem::take(&mut self.fabric.0.lock().queues[self.key].alarms)
    }
}

impl Drop for SharedQueues {
    fn drop(&mut self) {
        self.fabric.0.lock().queues.remove(self.key);
    }
}

struct Keys {
    fabric: Fabric,
    key: u32,
}

impl Registration for Keys {
    fn local_key(&self) -> u32 {
        self.key
    }

    fn remote_key(&self) -> u32 {
        !self.key
    }
}

impl Drop for Keys {
    fn drop(&mut self) {
        let mut wire = self.fabric.0.lock();
        wire.place(|write| write.key == self.key);
        wire.regions.remove(&self.key);
    }
}

struct Pair {
    fabric: Fabric,
    number: u32,
    _queues: Arc<SharedQueues>,
}

impl QueuePair for Pair {
    fn number(&self) -> u32 {
        self.number
    }

    fn modify(&mut self, attributes: ibv_qp_attr, mask: ibv_qp_attr_mask) -> io::Result<()> {
        self.fabric.0.lock().modify(self.number, &attributes, mask)
    }

    unsafe fn post_send(&mut self, mut next: *mut ibv_send_wr) -> io::Result<()> {
        let mut wire = self.fabric.0.lock();
        // SAFETY: the caller vouches for the chain.
        while let Some(request) = unsafe { next.as_ref() } {
            // SAFETY: and for each request's list.
            uncounted(|| unsafe { wire.post_send(self.number, request) })?;
            next = request.next;
        }
        Ok(())
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        self.fabric.0.lock().destroy_pair(self.number);
    }
}
