//! From a job to an engine, in three exchanges: the version, who is where, and how to reach them.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use parking_lot::Mutex;
use socket2::Socket;

use super::attendant::Attendant;
use super::health::{Health, fixed, unfixed};
use super::{Engine, Group};
use crate::bootstrap::gate::Key;
use crate::bootstrap::{Job, net};
use crate::counters::{Ledger, Tally};
use crate::error::{Error, Result, refuse, warn};
use crate::fork::Process;
use crate::p2p::{Endpoint, Route, Wire};
use crate::settings::{SHARED, Settings, Transport};
use crate::sge::Policy;
use crate::transport::control::{self, Address, Control, Notice, Subject};
use crate::transport::shm::{self, Bell, ShmLink};
use crate::transport::tcp::TcpLink;
use crate::transport::verbs::{Choice, Hca, VerbsLink};

/// Raised whenever ranks of two builds could misread each other.
const PROTOCOL: u64 = 3;

/// How a rank reaches other nodes.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Fabric {
    /// The job has one node, so everything goes through shared memory.
    SharedMemory,
    /// Through an RDMA device.
    #[non_exhaustive]
    Verbs {
        /// The device's name.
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

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Hello {
    host: u64,
    settings: [u64; SHARED],
    /// The bytes of its level-2 cache.
    cache: u64,
    /// The CPUs that the rank may run on.
    cpus: [u64; 16],
    /// Rank 0's is the job's.
    key: Key,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Card {
    local: u64,
    ip: [u8; 16],
    port: u16,
    /// One of the constants below.
    status: u16,
    /// What went wrong, if anything did.
    problem: [u8; 300],
}

const NO_VERBS: u16 = 0;
const INFINIBAND: u16 = 1;
const ROCE: u16 = 2;
const BROKEN_DEVICE: u16 = 3;
const BROKEN: u16 = 4;

/// What a rank has opened to be reached by.
#[derive(Default)]
struct Opened {
    listeners: Vec<Socket>,
    verbs: Option<VerbsLink>,
}

/// Opens the RDMA devices. Tests put the mock here.
pub(crate) type Devices<'a> = &'a dyn Fn() -> Result<Vec<Arc<dyn Hca>>>;

fn exchange<T: Pod>(job: &mut Job, mine: &T) -> Result<Vec<T>> {
    let all = (job.allgather)(bytemuck::bytes_of(mine))?;
    if all.len() != job.size * size_of::<T>()
        || all.chunks(size_of::<T>()).nth(job.rank) != Some(bytemuck::bytes_of(mine))
    {
        refuse!(Startup, "the allgather must return the bytes of all {} ranks in rank order", job.size);
    }
    Ok(bytemuck::pod_collect_to_vec(&all))
}

fn hello(settings: &Settings) -> Result<Hello> {
    let (allowed, mut cpus) = (sched_getaffinity(Pid::from_raw(0)).unwrap_or_default(), [0; 16]);
    (0..CpuSet::count().min(1024))
        .filter(|&cpu| allowed.is_set(cpu) == Ok(true))
        .for_each(|cpu| cpus[cpu / 64] |= 1 << (cpu % 64));
    Ok(Hello {
        host: net::host_id()?,
        settings: settings.shared().map(|each| each.1),
        cache: crate::isa::cache_size(2) as u64,
        cpus,
        key: net::random()?,
    })
}

/// The version goes by itself, since any other exchange may change its size from one to the next.
fn check_versions(job: &mut Job) -> Result<()> {
    let all = exchange(job, &PROTOCOL)?;
    let Some(rank) = all.iter().position(|&version| version != all[0]) else { return Ok(()) };
    let what = if all[rank].swap_bytes() == all[0] { "byte order" } else { "zcoll's protocol version" };
    refuse!(Startup, "ranks 0 and {rank} differ in {what}; run the same build on machines of one kind")
}

fn check_agreement(hellos: &[Hello], settings: &Settings) -> Result<()> {
    for (rank, hello) in hellos.iter().enumerate() {
        if let Some(index) = (0..hello.settings.len()).find(|&index| hello.settings[index] != hellos[0].settings[index])
        {
            refuse!(
                Setting,
                "{} differs between ranks 0 and {rank}; set it alike on every rank",
                settings.shared()[index].0
            );
        }
    }
    Ok(())
}

/// Numbers the nodes in the order of their lowest ranks.
fn nodes(hellos: &[Hello], settings: &Settings) -> Arc<[u32]> {
    let alone = matches!(settings.transport, Transport::Verbs | Transport::Tcp);
    let per_node = settings.ranks_per_node.unwrap_or(if alone { 1 } else { usize::MAX });
    let (mut seen_on, mut numbers) = (HashMap::new(), HashMap::new());
    let node = |hello: &Hello| {
        let seen = seen_on.entry(hello.host).and_modify(|seen| *seen += 1).or_insert(0);
        let next = numbers.len() as u32;
        *numbers.entry((hello.host, *seen / per_node)).or_insert(next)
    };
    hellos.iter().map(node).collect()
}

impl Opened {
    /// Opens what this rank needs, and fills in its card.
    fn open(
        &mut self,
        card: &mut Card,
        shape: &Shape,
        settings: &Settings,
        devices: Devices,
        tally: Arc<Tally>,
    ) -> Result<()> {
        let wanted = settings.transport;
        if wanted == Transport::Shm && shape.several_nodes {
            refuse!(Setting, "ZCOLL_TRANSPORT is shm, but the job has several nodes; use auto");
        }
        if wanted == Transport::Verbs || (wanted == Transport::Auto && shape.several_nodes) {
            match devices().and_then(|all| Choice::make(&all, settings)) {
                Ok(choice) => {
                    card.status = if choice.port.ethernet { ROCE } else { INFINIBAND };
                    self.verbs = Some(VerbsLink::open(choice, shape.size, settings, tally)?);
                }
                Err(Error::Device(why)) if wanted == Transport::Auto && settings.device.is_none() => {
                    card.problem = fixed(&why)
                }
                Err(Error::Device(why)) => {
                    refuse!(Device, "verbs was asked for, but {why}; or unset ZCOLL_TRANSPORT and ZCOLL_DEVICE")
                }
                Err(error) => return Err(error),
            }
        }
        if shape.size > 1 {
            let (listener, name) = net::listen_locally()?;
            self.listeners.push(listener);
            card.local = name;
        }
        if shape.several_hosts || (shape.several_nodes && wanted != Transport::Verbs) {
            let ip = if shape.several_hosts || settings.tcp_interface.is_some() {
                net::own_address(settings)?
            } else {
                Ipv4Addr::LOCALHOST.into()
            };
            let (listener, address) = net::listen_on(ip, settings.tcp_ports.clone())?;
            self.listeners.push(listener);
            card.port = address.port();
            card.ip = match ip {
                IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
                IpAddr::V6(v6) => v6.octets(),
            };
        }
        Ok(())
    }
}

struct Shape {
    size: usize,
    several_hosts: bool,
    several_nodes: bool,
}

/// Whether every rank can use verbs. A problem on any rank is the same error on all.
fn all_have_verbs(cards: &[Card], settings: &Settings) -> Result<std::result::Result<(), String>> {
    for (rank, card) in cards.iter().enumerate() {
        match card.status {
            BROKEN_DEVICE => refuse!(Device, "on rank {rank}, {}", unfixed(&card.problem)),
            BROKEN => refuse!(Startup, "on rank {rank}, {}", unfixed(&card.problem)),
            _ => {}
        }
    }
    let lacking = cards.iter().position(|card| card.status == NO_VERBS);
    let why = match (lacking, cards.iter().position(|card| card.status != cards[0].status)) {
        (Some(rank), _) => format!("on rank {rank}, {}", unfixed(&cards[rank].problem)),
        (None, Some(rank)) => format!("of ranks 0 and {rank}, one is on InfiniBand and one on RoCE; set ZCOLL_DEVICE"),
        (None, None) => return Ok(Ok(())),
    };
    if settings.transport == Transport::Verbs { Err(Error::Device(why)) } else { Ok(Err(why)) }
}

impl Engine {
    /// Starts a rank, and returns the group of the whole job.
    pub fn start(job: &mut Job, settings: Settings, devices: Devices) -> Result<Group> {
        let (rank, size) = (job.rank, job.size);
        check_versions(job)?;
        let hellos = exchange(job, &hello(&settings)?)?;
        check_agreement(&hellos, &settings)?;
        let nodes = nodes(&hellos, &settings);
        let is_here = |hello: &&Hello| hello.host == hellos[rank].host;
        let on_host = hellos.iter().filter(is_here).count();
        let cpus: u32 = (0..16)
            .map(|word| hellos.iter().filter(is_here).fold(0, |all, hello| all | hello.cpus[word]).count_ones())
            .sum();
        let shape = Shape { size, several_hosts: on_host < size, several_nodes: nodes.iter().any(|&node| node > 0) };

        let (ledger, mut card, mut opened) = (Ledger::default(), Card::zeroed(), Opened::default());
        let tally = ledger.open();
        let outcome = opened.open(&mut card, &shape, &settings, devices, tally.clone());
        if let Err(error) = &outcome {
            (card.status, card.problem) =
                (if matches!(error, Error::Device(_)) { BROKEN_DEVICE } else { BROKEN }, fixed(&error.to_string()));
        }
        let cards = exchange(job, &card)?;
        outcome?;
        let verbs = all_have_verbs(&cards, &settings)?;

        if let Some(why) = verbs.as_ref().err().filter(|_| shape.several_nodes && settings.forbids_tcp) {
            let why = if settings.transport == Transport::Tcp { "ZCOLL_TRANSPORT is tcp" } else { why };
            refuse!(Device, "the nodes have no RC verbs between them: {why}");
        }
        let remote =
            |card: &Card| (card.port != 0).then(|| SocketAddr::new(Ipv6Addr::from(card.ip).to_canonical(), card.port));
        let address = |(card, hello): (&Card, &Hello)| Address {
            local: is_here(&hello).then_some(card.local),
            remote: remote(card),
        };
        let control = Control::new(rank, hellos[0].key, cards.iter().zip(&hellos).map(address).collect())?;
        let port = opened.verbs.as_ref().filter(|_| verbs.is_ok()).map(|link| link.choice.clone());
        let (route, fabric, registrations) = match (opened.verbs, verbs, remote(&card)) {
            (Some(mut link), Ok(()), _) => {
                link.attach(control.clone());
                let Choice { hca, port, .. } = &link.choice;
                let fabric = Fabric::Verbs { device: hca.device().name.clone(), port: port.number, rate: port.rate };
                let registrations = link.cache.clone();
                (Route::Verbs(Box::new(link)), fabric, Some(registrations))
            }
            (_, Err(why), Some(address)) => {
                if rank == 0 && settings.transport == Transport::Auto {
                    warn(format_args!("using TCP between nodes: {why}"));
                }
                (Route::Tcp(TcpLink::new(control.clone())?), Fabric::Tcp { address: address.ip() }, None)
            }
            _ => (Route::Nowhere, Fabric::SharedMemory, None),
        };
        tracing::debug!("rank {rank} of {size} is on node {} with {fabric:?}", nodes[rank]);

        let (bell, inbox) = (Arc::<Bell>::default(), Arc::default());
        let neighbours: Vec<_> = (0..size).filter(|&other| nodes[other] == nodes[rank]).collect();
        if neighbours[0] == rank && neighbours.len() > 1 {
            tracing::info!(
                "the node shares memory by passing descriptors, which needs no /dev/shm, process_vm_readv or process ids"
            );
            let descriptor = bell.cast()?;
            for &other in &neighbours[1..] {
                control.pass(other, Notice::new(Subject::Bell, 0, ()), crate::descriptors::duplicate(&descriptor)?);
            }
        }
        let cache = hellos.iter().filter(is_here).map(|hello| hello.cache as usize).min().unwrap_or(0);
        let node_slots = shm::slots_for(cache, neighbours.len());
        let shm = ShmLink::new(control.clone(), bell.clone(), neighbours.len(), node_slots);
        let wire = Wire::new(shm, route, nodes.clone(), rank, Policy::new(&settings), tally);
        let health = Arc::new(Health::new(control.clone(), bell.clone(), Arc::clone(&inbox), wire.packets_out()));
        let (world, listener) = (health.open(Group::WORLD), health.clone());
        let endpoint = Endpoint::new(wire, inbox);
        let (faults, endpoint) = (endpoint.faults(), Arc::new(Mutex::new(endpoint)));
        let start_threads = || {
            let attendant = Attendant::start(endpoint.clone(), &health)?;
            Ok((
                attendant,
                control::Thread::start(control.clone(), opened.listeners, move |event| listener.hear(event))?,
            ))
        };
        let threads: Result<_> = (size > 1).then(start_threads).transpose();
        let engine = Self {
            streamed_from: if shape.several_nodes { usize::MAX } else { crate::isa::cache_size(3) / 4 },
            node_segment: settings.node_segment.unwrap_or(cache / 8),
            node_slots,
            rank,
            settings,
            nodes,
            fabric,
            tally: Mutex::new(ledger.open()),
            ledger,
            control,
            bell,
            health,
            crowded: on_host > cpus as usize,
            port,
            cache: registrations,
            tasks: Default::default(),
            faults,
            endpoint,
            process: Process::current(),
            idle: Mutex::default(),
            threads: Mutex::new(threads?),
        };
        Ok(Group::new(Arc::new(engine), world, (0..size as u32).collect()))
    }
}
