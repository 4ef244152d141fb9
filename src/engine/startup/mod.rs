//! From a job to an engine: the version, who is where, how to reach them, and by which ports.

mod hello;
mod place;
mod ports;

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use crossbeam::queue::SegQueue;
use parking_lot::Mutex;
use socket2::Socket;

use self::hello::Shape;
pub(crate) use self::place::Place;
use self::ports::{Lack, Search};
use super::handouts::{Handouts, giver, hand_down};
use super::health::Health;
use super::lookout::Lookout;
use super::progress::{Duties, ProgressThread};
use super::task::Tasks;
use super::{Engine, Group, Standing};
use crate::bootstrap::gate::Key;
use crate::bootstrap::{Launch, net};
use crate::counters::Ledger;
use crate::error::{Error, Result, refuse, warn};
use crate::fork::Process;
use crate::p2p::{Endpoint, Route, Wire};
use crate::settings::{Settings, Transport};
use crate::sge::Policy;
use crate::transport::control::{self, Address, Control, Event};
use crate::transport::shm::{self, Arena, ShmLink, Stock, Waker};
use crate::transport::tcp::TcpLink;
use crate::transport::verbs::{Choice, Hca, Rails};

/// How a rank reaches other nodes.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Fabric {
    /// The job has one node, so everything goes through shared memory.
    SharedMemory,
    /// Through an RDMA device.
    #[non_exhaustive]
    Verbs {
        /// The name of the device on this rank's own rail.
        device: String,
        /// The port's number.
        port: u8,
        /// The port's signalling rate in Gb/s.
        rate: f64,
    },
    /// Through TCP.
    #[non_exhaustive]
    Tcp {
        /// The address that this rank listens on.
        address: IpAddr,
    },
}

impl Fabric {
    /// `shm`, `verbs` or `tcp`, as `ZCOLL_TRANSPORT` spells them.
    pub fn name(&self) -> &'static str {
        match self {
            Self::SharedMemory => "shm",
            Self::Verbs { .. } => "verbs",
            Self::Tcp { .. } => "tcp",
        }
    }
}

/// Opens the RDMA devices. Tests put the mock here.
pub(crate) type Devices<'a> = &'a dyn Fn() -> Result<Vec<Arc<dyn Hca>>>;

/// Between looks for the arena.
const PAUSE: Duration = Duration::from_micros(100);

/// The address and port of a rank's TCP listener, or zeros.
type Card = [u8; 18];

fn listen(name: u64, shape: &Shape, settings: &Settings) -> Result<(Vec<Socket>, Card)> {
    if settings.transport == Transport::Shm && shape.several_nodes {
        refuse!(Setting, "ZCOLL_TRANSPORT is shm, but the job has several nodes; use auto");
    }
    let mut listeners = Vec::from_iter((shape.nodes.len() > 1).then(|| net::listen_locally(name)).transpose()?);
    let (several_hosts, mut card) = (shape.is_here.contains(&false), Card::default());
    if several_hosts || (shape.several_nodes && settings.transport != Transport::Verbs) {
        let is_outward = several_hosts || settings.tcp_interface.is_some();
        let ip = if is_outward { net::own_address(settings)? } else { Ipv4Addr::LOCALHOST.into() };
        let (listener, address) = net::listen_on(ip, settings.tcp_ports.clone())?;
        listeners.push(listener);
        let ip = match ip {
            IpAddr::V4(v4) => v4.to_ipv6_mapped(),
            IpAddr::V6(v6) => v6,
        };
        card[..16].copy_from_slice(&ip.octets());
        card[16..].copy_from_slice(&address.port().to_ne_bytes());
    }
    Ok((listeners, card))
}

/// The control channel, and what hears from it.
struct Channel {
    control: Arc<Control>,
    waker: Arc<Waker>,
    inbox: Arc<SegQueue<Event>>,
    packets_out: Arc<[AtomicU64]>,
    health: Arc<Health>,
    handouts: Arc<Handouts>,
    /// It is open before any other rank can use it.
    world: Arc<Standing>,
    address: Address,
    thread: Option<control::Thread>,
}

impl Channel {
    /// Collective. An error on one rank is one on all.
    fn open(job: &mut Launch, key: Key, shape: &Shape, settings: &Settings) -> Result<Self> {
        let listening = listen(key.name_of(job.rank), shape, settings);
        let cards = job.exchange(listening.as_ref().map_or(&Card::default(), |listening| &listening.1))?;
        let address = |(&[ip @ .., low, high], &is_local): (&Card, &bool)| Address {
            is_local,
            ip,
            port: u16::from_ne_bytes([low, high]),
        };
        let addresses = cards.iter().zip(&shape.is_here).map(address).collect();
        let opened = listening.and_then(|(listeners, _)| Self::start(job.rank, key, addresses, listeners));
        job.agree(opened)
    }

    fn start(rank: usize, key: Key, addresses: Vec<Address>, listeners: Vec<Socket>) -> Result<Self> {
        let (address, packets_out) = (addresses[rank], addresses.iter().map(|_| AtomicU64::new(0)).collect());
        let (control, waker, inbox) = (Control::new(rank, key, addresses)?, Arc::<Waker>::default(), Arc::default());
        let health =
            Arc::new(Health::new(control.clone(), waker.clone(), Arc::clone(&inbox), Arc::clone(&packets_out)));
        let (world, handouts) = (health.open(Group::WORLD), Arc::<Handouts>::default());
        let listeners_of = (health.clone(), handouts.clone(), waker.clone());
        let hear = move |event| {
            let (health, handouts, waker) = &listeners_of;
            handouts.hear(event, health).map_or_else(|| waker.wake(), |event| health.hear(event))
        };
        let thread =
            (control.size() > 1).then(|| control::Thread::start(control.clone(), listeners, hear)).transpose()?;
        Ok(Self { control, waker, inbox, packets_out, health, handouts, world, address, thread })
    }

    /// Collective. All have the arena before any goes on, so that no later death can keep it from a rank.
    fn share_arena(&self, job: &mut Launch, shape: &Shape, settings: &Settings) -> Result<Option<Arena>> {
        const WAITING: u8 = 1;
        const FAILED: u8 = 2;
        let (start, ranks) = (Instant::now(), &shape.neighbours[..]);
        let mut arena = (ranks.len() == 1).then_some(Ok(None));
        loop {
            let round = Instant::now();
            while arena.is_none() && round.elapsed() < settings.stall {
                arena = self.take_arena(ranks, job.rank).map(|arena| arena.map(Some));
                std::thread::sleep(if arena.is_none() { PAUSE } else { Duration::ZERO });
            }
            let late =
                || Error::Startup("the node's shared memory did not come in time; see ZCOLL_STARTUP_TIMEOUT".into());
            let fault = self.health.shortage().or_else(|| (start.elapsed() > settings.patience()).then(late));
            arena = fault.filter(|_| arena.is_none() || round > start + settings.stall).map(Err).or(arena);
            let states = job.gather(&[arena.as_ref().map_or(WAITING, |arena| FAILED * u8::from(arena.is_err()))])?;
            if states.contains(&FAILED) {
                return job.agree(arena.unwrap_or(Ok(None)));
            } else if !states.contains(&WAITING) {
                return arena.unwrap_or(Ok(None));
            }
        }
    }

    /// Makes the arena on the node's first rank, or takes it on another if it has come, and hands it on.
    fn take_arena(&self, ranks: &[usize], rank: usize) -> Option<Result<Arena>> {
        let descriptor = match giver(ranks, rank) {
            Some(giver) => self.handouts.take(Group::WORLD, giver)?,
            None => {
                tracing::info!(
                    "the node shares memory by passing descriptors, which needs no /dev/shm, process_vm_readv or process ids"
                );
                Arena::create(ranks.len())
            }
        };
        Some(descriptor.and_then(|descriptor| {
            hand_down(&self.control, (Group::WORLD, &descriptor), (ranks, rank), |rank| rank)?;
            self.waker.open(&descriptor)?;
            Arena::open(descriptor, ranks.to_vec())
        }))
    }
}

/// Collective. It is verbs if they work between all ranks.
fn route(mut search: Search, devices: Devices) -> Result<(Route, Fabric)> {
    let Search { settings, shape, channel, .. } = search;
    let lack = match settings.transport {
        Transport::Verbs => search.run(devices)?,
        _ if !shape.several_nodes => return Ok((Route::Nowhere, Fabric::SharedMemory)),
        Transport::Auto => search.run(devices)?,
        _ => Err(Lack { rank: 0, why: "ZCOLL_TRANSPORT is tcp".into() }),
    };
    let (job, Lack { rank, why }) = match lack {
        Ok(mut links) => {
            links.all().for_each(|link| link.attach(channel.control.clone()));
            let Choice { hca, port, .. } = &links.second.as_ref().unwrap_or(&links.first).choice;
            let fabric = Fabric::Verbs { device: hca.device().name.clone(), port: port.number, rate: port.rate };
            return Ok((Route::Verbs(Box::new(links)), fabric));
        }
        Err(lack) => (search.job, lack),
    };
    if settings.transport == Transport::Verbs {
        refuse!(Device, "verbs was asked for, but {}; or unset ZCOLL_TRANSPORT", job.reason_of(rank, &why)?);
    } else if job.first(settings.forbids_tcp)?.is_some() {
        return Err(Error::lack_of_verbs(job.reason_of(rank, &why)?));
    } else if rank == job.rank && settings.transport == Transport::Auto {
        warn(format_args!("using TCP between nodes: on rank {rank}, {why}"));
    }
    let address = channel.address.remote().expect("a job of several nodes listens").ip();
    Ok((Route::Tcp(TcpLink::new(channel.control.clone())?), Fabric::Tcp { address }))
}

impl Engine {
    /// Starts a rank, and returns the group of the whole job.
    pub fn start(job: &mut Launch, settings: Settings, devices: Devices) -> Result<Group> {
        let (rank, size, shape) = (job.rank, job.size, Shape::learn(job, &settings)?);
        let key = job.make_key()?;
        let (channel, ledger) = (Channel::open(job, key, &shape, &settings)?, Ledger::default());
        let (arena, tally) = (channel.share_arena(job, &shape, &settings)?, ledger.open());
        let search = Search { job, settings: &settings, shape: &shape, channel: &channel, tally: tally.clone() };
        let (mut route, fabric) = route(search, devices)?;
        let (port, rails, caches) = match &mut route {
            Route::Verbs(links) => (
                Some(links.first.choice.clone()),
                links.rails.clone(),
                links.all().map(|link| link.cache.clone()).collect(),
            ),
            _ => (None, Rails::one(size), Vec::new()),
        };
        tracing::debug!("rank {rank} of {size} is on node {} with {fabric:?}", shape.nodes[rank]);

        let Channel { control, waker, inbox, packets_out, health, handouts, world, thread, .. } = channel;
        let node_slots = shm::slots_for(shape.cache, shape.neighbours.len());
        let shm = ShmLink::new(control.clone(), waker.clone(), shape.neighbours.len(), node_slots);
        let wire = Wire::new(shm, route, shape.nodes.clone(), rank, Policy::new(&settings), tally, packets_out);
        let endpoint = Endpoint::new(wire, inbox);
        let (tasks, endpoint) = (Arc::new(Tasks::new(endpoint.faults())), Arc::new(Mutex::new(endpoint)));
        let place_on_host = shape.is_here[..rank].iter().filter(|&&is_here| is_here).count();
        let duties = Duties {
            endpoint: endpoint.clone(),
            tasks: tasks.clone(),
            health: health.clone(),
            lookout: shape.several_nodes.then(|| Lookout::new(health.summons.clone())),
            is_crowded: shape.is_crowded,
            cpu: settings.progress_cpus.as_ref().map(|cpus| cpus[place_on_host % cpus.len()]),
        };
        let threads = (ProgressThread::start(duties)?, thread);
        let witness = health.clone();
        let is_gone = move |rank| witness.is_gone(rank);
        let stock = arena.map(|arena| Stock::new(arena, waker.clone(), rank, node_slots, is_gone));
        let engine = Self {
            streamed_from: if shape.several_nodes { usize::MAX } else { crate::isa::cache_size(3) / 4 },
            post_width: shm::width_for(settings.node_segment.unwrap_or(shape.cache / 8)),
            stock: stock.map(Arc::new),
            scratches: Default::default(),
            handouts,
            places: shape.places,
            rank,
            settings,
            nodes: shape.nodes,
            fabric,
            tally: Mutex::new(ledger.open()),
            ledger,
            control,
            waker,
            health,
            crowded: shape.is_crowded,
            port,
            rails,
            caches,
            tasks,
            endpoint,
            process: Process::current(),
            _claim: crate::bootstrap::claim(),
            idle: Mutex::default(),
            threads: Mutex::new(Some(threads)),
        };
        Ok(Group::new(Arc::new(engine), world, (0..size as u32).collect()))
    }
}
