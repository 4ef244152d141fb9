//! The first exchanges: that the ranks can work together, and who is where.

use std::collections::HashMap;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

use crate::bootstrap::{Launch, net};
use crate::engine::rank::place::Place;
use crate::error::{Result, refuse};
use crate::settings::{Settings, Transport};
use crate::transport::control::{Hosts, fixed, unfixed};

/// Raised whenever ranks of two builds could misread each other.
const PROTOCOL: u64 = 8;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Hello {
    host: u64,
    /// A digest of those that have to agree.
    settings: u64,
    /// The KiB of its level-2 cache.
    cache: u16,
    place: Place,
    /// The lowest CPU that the rank may run on, and how many it may.
    first_cpu: u16,
    cpus: u16,
}

/// The job, as one rank sees it.
pub(super) struct Shape {
    /// The node of each rank.
    pub nodes: Arc<[u32]>,
    pub places: Vec<Place>,
    pub several_nodes: bool,
    /// Whether each rank is on this host.
    pub is_here: Vec<bool>,
    /// The first rank of each rank's host.
    pub hosts: Vec<u32>,
    /// The ranks of this node.
    pub neighbours: Vec<usize>,
    /// The smallest level-2 cache of this host.
    pub cache: usize,
    pub is_crowded: bool,
}

fn hello(settings: &Settings) -> Result<Hello> {
    let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
    let cpus: Vec<_> = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).collect();
    Ok(Hello {
        host: net::host_id()?,
        settings: siphasher::sip::SipHasher13::new().hash(bytemuck::bytes_of(&settings.shared().map(|each| each.1))),
        cache: (crate::isa::cache_size(2) >> 10).try_into().unwrap_or(u16::MAX),
        place: Place::read("/sys/devices/system/cpu", &cpus),
        first_cpu: cpus.first().copied().unwrap_or(0) as u16,
        cpus: cpus.len() as u16,
    })
}

/// The version goes by itself, since any other exchange may change its size from one to the next.
fn check_versions(job: &mut Launch) -> Result<()> {
    let all = job.exchange(&PROTOCOL)?;
    let Some(rank) = all.iter().position(|&version| version != all[0]) else { return Ok(()) };
    let what = if all[rank].swap_bytes() == all[0] { "byte order" } else { "zcoll's protocol version" };
    refuse!(Startup, "ranks 0 and {rank} differ in {what}; run the same build on machines of one kind")
}

fn check_settings(job: &mut Launch, hellos: &[Hello], settings: &Settings) -> Result<()> {
    let Some(rank) = hellos.iter().position(|hello| hello.settings != hellos[0].settings) else { return Ok(()) };
    let all = job.exchange(&settings.shared().map(|each| each.1))?;
    let differing = settings.shared().into_iter().enumerate().find(|&(index, _)| all[rank][index] != all[0][index]);
    let name = differing.map_or("a setting", |(_, (name, _))| name);
    refuse!(Setting, "{name} differs between ranks 0 and {rank}; set it alike on every rank")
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

impl Shape {
    /// Collective. Every rank learns every host's name, so that all messages name a host alike.
    pub fn name_hosts(&self, job: &mut Launch) -> Result<Hosts> {
        let own = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().replace(char::is_control, "?");
        let mut names = HashMap::from([(0, own.clone())]);
        if self.hosts.iter().any(|&host| host != 0) {
            let longest = job.exchange(&(own.len() as u8))?.into_iter().max().map_or(1, |len| usize::from(len).max(1));
            let all = job.gather(&fixed::<256>(&own)[..longest])?;
            let firsts = all.chunks(longest).zip(0..).filter(|&(_, rank)| self.hosts[rank as usize] == rank);
            names = firsts.map(|(name, rank)| (rank, unfixed(name))).collect();
        }
        Ok(Hosts { firsts: self.hosts.as_slice().into(), names })
    }

    pub fn learn(job: &mut Launch, settings: &Settings) -> Result<Self> {
        check_versions(job)?;
        let hellos = job.exchange(&hello(settings)?)?;
        check_settings(job, &hellos, settings)?;
        let (nodes, own) = (nodes(&hellos, settings), hellos[job.rank]);
        let here = || hellos.iter().filter(|hello| hello.host == own.host);
        // Launchers bind ranks to sets of CPUs that are the same or apart, so the lowest names its set.
        let sets: HashMap<_, _> = here().map(|hello| (hello.first_cpu, usize::from(hello.cpus))).collect();
        let mut firsts = HashMap::new();
        Ok(Self {
            hosts: hellos.iter().zip(0..).map(|(hello, rank)| *firsts.entry(hello.host).or_insert(rank)).collect(),
            places: Place::pretended(&nodes, settings)
                .unwrap_or_else(|| hellos.iter().map(|hello| hello.place).collect()),
            several_nodes: nodes.iter().any(|&node| node > 0),
            is_here: hellos.iter().map(|hello| hello.host == own.host).collect(),
            neighbours: (0..job.size).filter(|&other| nodes[other] == nodes[job.rank]).collect(),
            cache: here().map(|hello| usize::from(hello.cache) << 10).min().unwrap_or(0),
            is_crowded: here().count() > sets.values().sum(),
            nodes,
        })
    }
}
