//! From a job to an engine: the version, who is where, how to reach them, and by which ports.

mod hello;
mod nominal;
mod ports;

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use crossbeam::queue::SegQueue;
use parking_lot::Mutex;
use socket2::Socket;

use self::hello::Shape;
use self::ports::{Lack, Links, Search};
use crate::bootstrap::gate::Key;
use crate::bootstrap::{Launch, net};
use crate::counters::Ledger;
use crate::engine::calls::comm_state::CommState;
use crate::engine::calls::trace::Trace;
use crate::engine::health::Health;
use crate::engine::health::descriptor_exchange::{DescriptorExchange, giver, hand_down};
use crate::engine::health::paths::Paths;
use crate::engine::progress::lock::EndpointLock;
use crate::engine::progress::poller::Poller;
use crate::engine::progress::services::Services;
use crate::engine::progress::tasks::Tasks;
use crate::engine::progress::thread::{Duties, ProgressThread};
use crate::engine::rank::fabric::Fabric;
use crate::engine::rank::fabric::Model;
use crate::engine::rank::group::Group;
use crate::engine::rank::registry::Registry;
use crate::engine::rank::{Engine, Threads};
use crate::error::{Error, Result, refuse, warn};
use crate::fork::Process;
use crate::memory::Cache;
use crate::p2p::{Endpoint, Timing, Wire};
use crate::settings::{Settings, Transport};
use crate::sge::Policy;
use crate::status::directory::Directory;
use crate::transport::control::{self, Address, Control, Event};
use crate::transport::shm::{self, Arena, ShmLink, SlotPool, Waker};
use crate::transport::verbs::{Choice as Port, Hca, SpareLink};
use crate::transport::{Link, Rails, Routes, tcp};

/// Opens the RDMA devices. Tests put the mock here.
pub(crate) type Devices<'a> = &'a dyn Fn() -> Result<Vec<Arc<dyn Hca>>>;

/// Between looks for the arena.
const PAUSE: Duration = Duration::from_micros(100);

/// The address and port of a rank's TCP listener, or zeros, and its process id.
type Card = [u8; 22];

/// `candidate` is the place of the interface to use towards other hosts.
fn listen(name: u64, candidate: usize, shape: &Shape, settings: &Settings) -> Result<(Vec<Socket>, Card)> {
    if settings.transport == Transport::Shm && shape.several_nodes {
        refuse!(Setting, "ZCOLL_TRANSPORT is shm, but the job has several nodes; use auto");
    }
    let mut listeners = Vec::from_iter((shape.nodes.len() > 1).then(|| net::listen_locally(name)).transpose()?);
    let (several_hosts, mut card) = (shape.is_here.contains(&false), Card::default());
    if several_hosts || (shape.several_nodes && settings.transport != Transport::Verbs) {
        let is_outward = several_hosts || settings.tcp_interface.is_some();
        let outward = if is_outward { net::interfaces(settings)? } else { Vec::new() };
        let ip = outward.get(candidate).or(outward.first()).map_or(Ipv4Addr::LOCALHOST.into(), |it| it.ip);
        let (listener, address) = net::listen_on(ip, settings.tcp_ports.clone())?;
        listeners.push(listener);
        card[..16].copy_from_slice(&net::as_v6(ip).octets());
        card[16..18].copy_from_slice(&address.port().to_ne_bytes());
    }
    card[18..].copy_from_slice(&std::process::id().to_ne_bytes());
    Ok((listeners, card))
}

/// The control channel, and what hears from it.
struct Channel {
    control: Arc<Control>,
    waker: Arc<Waker>,
    inbox: Arc<SegQueue<Event>>,
    packets_out: Arc<[AtomicU64]>,
    health: Arc<Health>,
    descriptor_exchange: Arc<DescriptorExchange>,
    /// It is open before any other rank can use it.
    world: Arc<CommState>,
    thread: Option<control::Thread>,
}

impl Channel {
    /// Collective. An error on one rank is one on all.
    fn open(job: &mut Launch, key: Key, shape: &Shape, settings: &Settings, ledger: &Ledger) -> Result<Self> {
        let (hosts, candidate) = (shape.name_hosts(job)?, net::choose_candidate(job, &shape.hosts, settings)?);
        let listening = listen(key.name_of(job.rank), candidate, shape, settings);
        let cards = job.exchange(listening.as_ref().map_or(&Card::default(), |listening| &listening.1))?;
        let address = |(&[ip @ .., low, high, a, b, c, d], &is_local): (&Card, &bool)| Address {
            is_local,
            ip,
            port: u16::from_ne_bytes([low, high]),
            pid: u32::from_ne_bytes([a, b, c, d]),
        };
        let addresses = cards.iter().zip(&shape.is_here).map(address).collect();
        let opened = listening.and_then(|(listeners, _)| {
            let control = Control::new(job.rank, key, addresses, hosts, settings.reconnect_timeout)?;
            Self::start(control, listeners, shape, ledger)
        });
        job.agree(opened)
    }

    fn start(control: Arc<Control>, listeners: Vec<Socket>, shape: &Shape, ledger: &Ledger) -> Result<Self> {
        let packets_out = shape.nodes.iter().map(|_| AtomicU64::new(0)).collect();
        let (waker, inbox, paths) =
            (Arc::<Waker>::default(), Arc::default(), Paths::new(shape.nodes.clone(), ledger.open()));
        let health =
            Arc::new(Health::new(control.clone(), waker.clone(), Arc::clone(&inbox), Arc::clone(&packets_out), paths));
        let (world, descriptor_exchange) = (health.open(Group::WORLD), Arc::<DescriptorExchange>::default());
        let listeners_of = (health.clone(), descriptor_exchange.clone(), waker.clone());
        let hear = move |event| {
            let (health, descriptor_exchange, waker) = &listeners_of;
            descriptor_exchange.hear(event, health).map_or_else(|| waker.wake(), |event| health.hear(event))
        };
        let thread = (control.size() > 1)
            .then(|| control::Thread::start(control.clone(), listeners, shape.several_nodes, hear))
            .transpose()?;
        Ok(Self { control, waker, inbox, packets_out, health, descriptor_exchange, world, thread })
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
            Some(giver) => self.descriptor_exchange.take(Group::WORLD, giver)?,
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

/// A rank's links to other nodes.
struct Network {
    links: Vec<Box<dyn Link>>,
    rails: Rails,
    fabric: Fabric,
    ports: Vec<Port>,
    caches: Vec<Option<Arc<Cache>>>,
    /// How many of the paths to a peer are spare.
    spares: usize,
}

impl Network {
    fn plain(links: Vec<Box<dyn Link>>, size: usize, fabric: Fabric) -> Self {
        Self { links, rails: Rails::one(size), fabric, ports: Vec::new(), caches: Vec::new(), spares: 0 }
    }

    fn on_verbs(Links { all, rails, spares }: Links, control: &Arc<Control>) -> Self {
        // A second link is the rank's own rail, and the only usual path to the peers that it reaches.
        let has_second = rails.second.is_some();
        let Port { hca, port, .. } = &all[usize::from(has_second)].choice;
        let fabric = Fabric::Verbs { device: hca.device().name.clone(), port: port.number, rate: port.rate };
        let ports = all.iter().map(|link| link.choice.clone()).collect();
        let (mut links, mut caches) = (Vec::<Box<dyn Link>>::new(), Vec::new());
        for (path, mut link) in all.into_iter().enumerate() {
            link.attach(control.clone(), if has_second { 0 } else { path });
            let spare =
                |(spare, path): (&Port, _)| Box::new(SpareLink::new(spare.clone(), &link, control.clone(), path)) as _;
            let behind: Vec<_> = spares.iter().zip(1..).map(spare).collect();
            caches.extend([Some(link.cache.clone())].into_iter().chain(spares.iter().map(|_| None)));
            links.extend([Box::new(link) as _].into_iter().chain(behind));
        }
        Self { links, rails, fabric, ports, caches, spares: spares.len() }
    }
}

/// Collective. It is verbs if they work between all ranks.
fn connect(mut search: Search, devices: Devices) -> Result<Network> {
    let Search { settings, shape, channel, .. } = search;
    let lack = match settings.transport {
        Transport::Verbs => search.run(devices)?,
        _ if !shape.several_nodes => return Ok(Network::plain(Vec::new(), shape.nodes.len(), Fabric::SharedMemory)),
        Transport::Auto => search.run(devices)?,
        _ => Err(Lack { rank: 0, why: "ZCOLL_TRANSPORT is tcp".into() }),
    };
    let (job, Lack { rank, why }) = match lack {
        Ok(links) => {
            tcp::open_for_control(search.job, &channel.control, &shape.hosts, settings)?;
            return Ok(Network::on_verbs(links, &channel.control));
        }
        Err(lack) => (search.job, lack),
    };
    if settings.transport == Transport::Verbs {
        refuse!(Device, "verbs was asked for, but {}; or unset ZCOLL_TRANSPORT", job.reason_of(rank, &why)?);
    } else if job.first(settings.forbids_tcp)?.is_some() {
        return Err(Error::NoVerbs(job.reason_of(rank, &why)?));
    } else if rank == job.rank && settings.transport == Transport::Auto {
        warn(format_args!("using TCP between nodes: on rank {rank}, {why}"));
    }
    let links = tcp::open_rails(job, &channel.control, &shape.hosts, settings)?;
    let address = links[0].address().expect("a job of several nodes listens").ip();
    Ok(Network::plain(links.into_iter().map(|link| Box::new(link) as _).collect(), job.size, Fabric::Tcp { address }))
}

impl Engine {
    /// Starts a rank, and returns the group of the whole job.
    pub fn start(job: &mut Launch, settings: Settings, devices: Devices) -> Result<Group> {
        let (rank, size, shape) = (job.rank, job.size, Shape::learn(job, &settings)?);
        let (key, ledger) = (job.make_key()?, Ledger::default());
        let channel = Channel::open(job, key, &shape, &settings, &ledger)?;
        let (arena, tally) = (channel.share_arena(job, &shape, &settings)?, ledger.open());
        let search =
            Search { job, settings: &settings, shape: &shape, channel: &channel, tally: tally.clone(), left_out: None };
        let Network { mut links, rails, fabric, ports, caches, spares } = connect(search, devices)?;
        let (model, rate, stripes) = match fabric {
            Fabric::SharedMemory => (Model::REMOTE_MEMORY, 0.0, 1),
            Fabric::Verbs { rate, .. } if rails.second.is_none() => (Model::REMOTE_MEMORY, rate, links.len() - spares),
            Fabric::Verbs { rate, .. } => (Model::REMOTE_MEMORY, rate, 1),
            // Which interfaces have become rails has depended on a timing.
            Fabric::Tcp { address } => (Model::STREAMS, net::best_rate(address, &settings), 1),
        };
        let (racks, rate) = nominal::agree(job, &shape, &settings, rate)?;
        tracing::debug!("rank {rank} of {size} is on node {} with {fabric:?}", shape.nodes[rank]);

        let Channel { control, waker, inbox, packets_out, health, descriptor_exchange, world, thread, .. } = channel;
        let node_slots = shm::slots_in_ring();
        let routes = Arc::new(Routes {
            nodes: shape.nodes.clone(),
            node: shape.nodes[rank],
            rails,
            network: links.len(),
            spares,
        });
        links.push(Box::new(ShmLink::new(control.clone(), waker.clone(), shape.neighbours.len(), node_slots)?));
        let spinning = links.iter().map(|link| link.abilities().spinning).min().unwrap_or_default();
        let (policy, start, services) = (Policy::new(&settings), Instant::now(), Arc::<Services>::default());
        let wire = Wire::new(links, routes.clone(), policy, tally, packets_out, Box::new(move || start.elapsed()));
        let timing = Timing { beat: settings.stall / 2, limit: settings.reconnect_timeout };
        let endpoint = Endpoint::new(rank, wire, inbox, health.clone(), timing);
        let (tasks, endpoint) = (Arc::new(Tasks::new(endpoint.faults())), Arc::new(EndpointLock::new(endpoint)));
        let place_on_host = shape.is_here[..rank].iter().filter(|&&is_here| is_here).count();
        let duties = Duties {
            endpoint: endpoint.clone(),
            services: services.clone(),
            tasks: tasks.clone(),
            health: health.clone(),
            poller: shape.several_nodes.then(|| Poller::new(health.progress_waker.clone())),
            is_crowded: shape.is_crowded,
            cpu: settings.progress_cpus.as_ref().map(|cpus| cpus[place_on_host % cpus.len()]),
        };
        let directory = Directory::of(&control);
        let published = (size > 1).then(|| directory.publish()).transpose();
        let published =
            published.inspect_err(|cause| tracing::info!("`zcoll status` will not find this rank: {cause}"));
        let (trace, writer) = settings
            .trace
            .as_deref()
            .and_then(|folder| Trace::start(folder, directory, &control.host_of(rank)))
            .unzip();
        let threads = Threads {
            _progress: ProgressThread::start(duties)?,
            _writer: writer,
            _published: published.ok().flatten(),
            _control: thread,
        };
        let known = health.clone();
        let is_gone = move |rank| known.is_gone(rank);
        let slot_pool = arena.map(|arena| SlotPool::new(arena, waker.clone(), rank, node_slots, is_gone));
        let engine = Self {
            // A longer output would push the call's own input and staging out of the last cache.
            streamed_from: if shape.several_nodes { usize::MAX } else { crate::isa::cache_size(3) / 4 },
            post_width: shm::width_for(settings.node_segment.unwrap_or(shape.cache / 8)),
            slot_pool: slot_pool.map(Arc::new),
            scratches: Default::default(),
            polling: Default::default(),
            wait_count: Default::default(),
            descriptor_exchange,
            places: shape.places,
            racks,
            model: model
                .with_times(settings.delay, settings.gap)
                .with_ports(settings.port_rate(stripes).or(rate), stripes),
            rank,
            settings,
            nodes: shape.nodes,
            fabric,
            registry: Registry::new(routes, caches, policy, ledger.open()),
            ledger,
            control,
            waker,
            health,
            crowded: shape.is_crowded,
            spinning,
            ports,
            services,
            tasks,
            endpoint,
            process: Process::current(),
            _claim: crate::bootstrap::claim(),
            trace,
            idle: Mutex::default(),
            threads: Mutex::new(Some(threads)),
        };
        let world = Group::new(Arc::new(engine), world, (0..size as u32).collect());
        world.set_name("world");
        Ok(world)
    }
}
