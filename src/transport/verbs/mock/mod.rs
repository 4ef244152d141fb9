//! A strict mock of a fabric of ConnectX-like devices, for tests.
//!
//! It has that hardware's limits, moves no byte until a completion is due, and records as a
//! violation whatever hardware would reject. It plays RoCE or InfiniBand ports.

mod datagrams;
mod wire;

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

pub(crate) use self::wire::Posted;
use self::wire::Wire;
use super::hca::{Datagrams, Hca, QueuePair, Queues};
use super::sys::*;
use super::{Choice, Device, Gid, Port};
use crate::allocations::uncounted;
use crate::memory::Registration;
use crate::settings::Settings;

pub(crate) const MAX_SGE: usize = 30;
const MAX_READS: u8 = 16;
const MAX_INLINE: u32 = 220;
const PKEYS: [u16; 3] = [0xffff, 0, 0x8005];

#[derive(Clone, Copy)]
pub(crate) struct Config {
    pub ethernet: bool,
    pub max_message: usize,
    /// The bytes that each device's registrations may come to, as under a locked-memory limit.
    pub locked_memory: usize,
    pub keeps_pages_across_fork: bool,
    /// The share of multicast packets that each member misses.
    pub loss: f64,
    /// A work request takes up to this many ticks. Those of different queue pairs overtake each other.
    pub delay: u64,
    pub seed: u64,
}

impl Config {
    pub const ROCE: Self = Self {
        ethernet: true,
        max_message: 1 << 30,
        locked_memory: usize::MAX,
        keeps_pages_across_fork: true,
        loss: 0.0,
        delay: 5,
        seed: 1,
    };
    pub const INFINIBAND: Self = Self { ethernet: false, ..Self::ROCE };
}

#[derive(Clone)]
pub(crate) struct Fabric(Arc<Mutex<Wire>>);

impl Fabric {
    pub fn new(config: Config) -> Self {
        Self(Arc::new(Mutex::new(Wire::new(config))))
    }

    /// Device `id`, on NUMA node `id`. Its first port is down, and on RoCE its MTU and the place
    /// of its routable GID depend on `id`.
    pub fn device(&self, id: usize) -> Arc<dyn Hca> {
        let config = self.0.lock().config;
        let limits = ibv_device_attr {
            max_sge: MAX_SGE as i32,
            max_sge_rd: MAX_SGE as i32,
            max_qp_rd_atom: MAX_READS.into(),
            max_qp_init_rd_atom: MAX_READS.into(),
            max_qp_wr: 32768,
            max_srq_wr: 32767,
            max_cqe: 1 << 22,
            ..Default::default()
        };
        let port = |number| {
            let state = ibv_port_attr {
                state: if number == 2 { IBV_PORT_ACTIVE } else { IBV_PORT_DOWN },
                link_layer: if config.ethernet { IBV_LINK_LAYER_ETHERNET } else { IBV_LINK_LAYER_INFINIBAND } as u8,
                lid: if config.ethernet { 0 } else { lid(id) },
                active_mtu: mtu(id),
                max_msg_sz: config.max_message as u32,
                active_width: 2,
                active_speed: 32,
                ..Default::default()
            };
            Port::new(number, &state, &gids(config, id))
        };
        let device = Device::new(format!("mock{id}"), Some(id), &limits, vec![port(1), port(2)]);
        Arc::new(Adapter { fabric: self.clone(), id, device })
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

    /// The registrations and queue pairs that have not been destroyed.
    pub fn live_objects(&self) -> usize {
        let wire = self.0.lock();
        wire.regions.len() + wire.pairs.len() + wire.members.len()
    }

    /// Ends a device's traffic for good, as the death of its process would.
    pub fn unplug(&self, device: usize) {
        self.0.lock().unplugged.push(device);
    }

    /// Stops or resumes the delivery of everything.
    pub fn hold(&self, held: bool) {
        self.0.lock().held = held;
    }

    /// Makes the `nth` work request from now run out of retries.
    pub fn fail_request(&self, nth: usize) {
        self.0.lock().doomed = Some(nth);
    }
}

fn lid(id: usize) -> u16 {
    10 + id as u16
}

fn mtu(id: usize) -> ibv_mtu {
    if id.is_multiple_of(2) { IBV_MTU_4096 } else { IBV_MTU_1024 }
}

fn gids(config: Config, id: usize) -> Vec<Gid> {
    let local = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 1, id as u16);
    let routable = Ipv4Addr::new(10, 0, 0, id as u8 + 1).to_ipv6_mapped();
    let gid = |index, address, roce_v2| Gid { index, address, roce_v2 };
    let at = 2 + 2 * (id % 3) as u8;
    let table = [gid(0, local, false), gid(1, local, true), gid(at, routable, false), gid(at + 1, routable, true)];
    table[..if config.ethernet { 4 } else { 1 }].to_vec()
}

struct Adapter {
    fabric: Fabric,
    id: usize,
    device: Device,
}

impl Hca for Adapter {
    fn device(&self) -> &Device {
        &self.device
    }

    fn gids(&self, _port: u8) -> Vec<Gid> {
        gids(self.fabric.0.lock().config, self.id)
    }

    fn pkeys(&self, _port: u8) -> Vec<u16> {
        PKEYS.into()
    }

    fn keeps_pages_across_fork(&self) -> bool {
        self.fabric.0.lock().config.keeps_pages_across_fork
    }

    fn register(
        self: Arc<Self>,
        addresses: Range<usize>,
        access: ibv_access_flags,
    ) -> io::Result<Arc<dyn Registration>> {
        let key = self.fabric.0.lock().register(self.id, addresses, access)?;
        Ok(Arc::new(Keys { fabric: self.fabric.clone(), key }))
    }

    fn join(self: Arc<Self>, _: &Choice, _name: u64, _depth: usize, _: &Settings) -> io::Result<Box<dyn Datagrams>> {
        Ok(Box::new(datagrams::GroupPair::join(&self.fabric, self.id)))
    }

    fn create_queues(self: Arc<Self>, completions: usize, receives: usize) -> io::Result<Arc<dyn Queues>> {
        self.fabric.0.lock().create_queues(self.id, completions, receives);
        Ok(self)
    }
}

impl Queues for Adapter {
    fn create_pair(self: Arc<Self>, capacity: &mut ibv_qp_cap) -> io::Result<Box<dyn QueuePair>> {
        if capacity.max_inline_data > MAX_INLINE || capacity.max_send_sge as usize > MAX_SGE {
            return Err(io::Error::from_raw_os_error(libc::EINVAL));
        }
        capacity.max_inline_data = MAX_INLINE.min(capacity.max_inline_data + 60);
        let number = self.fabric.0.lock().create_pair(self.id, *capacity);
        Ok(Box::new(Pair { fabric: self.fabric.clone(), number }))
    }

    unsafe fn post_receive(&self, id: u64, entry: ibv_sge) -> io::Result<()> {
        self.fabric.0.lock().post_receive(self.id, id, entry)
    }

    fn poll(&self, completions: &mut [ibv_wc]) -> io::Result<usize> {
        Ok(uncounted(|| self.fabric.0.lock().poll(self.id, completions)))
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
        self.fabric.0.lock().regions.remove(&self.key);
    }
}

struct Pair {
    fabric: Fabric,
    number: u32,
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
        self.fabric.0.lock().pairs.remove(&self.number);
    }
}

mod tests {
    use super::*;
    use crate::transport::verbs::connection::{Connection, Hold};

    #[test]
    fn a_rank_takes_the_nearest_device_an_active_port_and_a_routable_gid() {
        let fabric = Fabric::new(Config::ROCE);
        let devices = [0, 1, 2].map(|id| fabric.device(id));
        let choose =
            |vars: &[(&str, &str)]| Choice::near(Some(1), &devices, &Settings::from_vars(vars.to_vec()).unwrap());
        let summary = |choice: Choice| {
            (choice.hca.device().name.clone(), choice.port.number, choice.gid.index, choice.pkey_index)
        };
        assert_eq!(summary(choose(&[]).unwrap()), ("mock1".into(), 2, 5, 0));
        let named = [("ZCOLL_DEVICE", "mock2"), ("ZCOLL_GID_INDEX", "1"), ("ZCOLL_PKEY", "0x5")];
        assert_eq!(summary(choose(&named).unwrap()), ("mock2".into(), 2, 1, 2));
        for (setting, cure) in [
            (("ZCOLL_PORT", "1"), "mock0 port 2 (active)"),
            (("ZCOLL_GID_INDEX", "9"), "5 (10.0.0.2)"),
            (("ZCOLL_PKEY", "7"), "0x8005"),
        ] {
            assert!(choose(&[setting]).err().unwrap().to_string().contains(cure));
        }
    }

    #[test]
    fn the_mock_rejects_what_hardware_would() {
        let mut memory = [0u8; 64];
        let start = memory.as_mut_ptr().expose_provenance();
        let faults = [(0, 8, 99, "key"), (60, 8, 0, "outside"), (0, 0, 0, "empty"), (0, 8, 0, "remote")];
        for (offset, length, wrong_key, violation) in faults {
            let (fabric, settings) = (Fabric::new(Config::INFINIBAND), Settings::default());
            let [(a, queues, mut near), (b, _, mut far)] = [0, 1].map(|id| {
                let choice = Choice::make(&[fabric.device(id)], &settings).unwrap();
                let queues = choice.hca.clone().create_queues(8, 8).unwrap();
                let connection = Connection::new(&queues, &choice).unwrap();
                (choice, queues, connection)
            });
            near.connect(&far.address, &a, &settings).and(far.connect(&near.address, &b, &settings)).unwrap();
            let keys = a.hca.clone().register(start..start + 64, 0).unwrap();
            let mut entry = ibv_sge { addr: (start + offset) as u64, length, lkey: keys.local_key() + wrong_key };
            let request =
                ibv_send_wr { sg_list: &mut entry, num_sge: 1, opcode: IBV_WR_RDMA_WRITE, ..Default::default() };
            // SAFETY: the memory outlives the fabric's use of it.
            let _ = unsafe { near.post(&mut [request], Some(Hold::Nothing)) };
            (0..10).for_each(|_| drop(queues.poll(&mut [ibv_wc::default()])));
            assert!(fabric.violations()[0].contains(violation), "{:?}", fabric.violations());
            // The pair is past the state in which it could be connected.
            assert!(near.connect(&far.address, &a, &settings).is_err());
        }
    }
}
