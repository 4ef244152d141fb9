//! The first exchanges: that the ranks can work together, and who is where.

use std::collections::HashMap;
use std::sync::{Arc, Once};

use bytemuck::{Pod, Zeroable};
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

use crate::bootstrap::{Launch, net};
use crate::engine::rank::place::Place;
use crate::error::{Result, refuse, warn};
use crate::settings::{Settings, Transport};
use crate::transport::control::{Hosts, fixed, unfixed};
use crate::version::VERSION;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Hello {
    host: u64,
    /// A digest of those that have to agree.
    settings: u64,
    /// A digest of the warnings about its variables.
    warnings: u64,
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

fn digest(bytes: &[u8]) -> u64 {
    siphasher::sip::SipHasher13::new().hash(bytes)
}

fn hello(settings: &Settings) -> Result<Hello> {
    let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
    let cpus: Vec<_> = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).collect();
    Ok(Hello {
        host: net::host_id()?,
        settings: digest(bytemuck::bytes_of(&settings.shared().map(|each| each.1))),
        warnings: digest(settings.warnings().concat().as_bytes()),
        cache: (crate::isa::cache_size(2) >> 10).try_into().unwrap_or(u16::MAX),
        place: Place::read("/sys/devices/system/cpu", &cpus),
        first_cpu: cpus.first().copied().unwrap_or(0) as u16,
        cpus: cpus.len() as u16,
    })
}

/// These two exchanges come first and never change, so that any two builds can name each other.
fn check_builds(job: &mut Launch) -> Result<()> {
    let own = format!("{VERSION}{}", if cfg!(target_endian = "big") { ", big-endian" } else { "" });
    // Release 0.1.0 sends a number under 256 here, and leaves as soon as it sees another.
    let all = job.exchange(&(digest(own.as_bytes()) | 1 << 63))?;
    let Some(other) = all.iter().position(|&build| build != all[0]) else { return Ok(()) };
    let ([first, second], names) = match all.iter().position(|&build| build < 256) {
        Some(old) => ([old, job.rank], ["0.1.0".into(), own]),
        None => {
            let names = job.exchange(&fixed::<64>(&own))?;
            ([0, other], [0, other].map(|rank| unfixed(&names[rank])))
        }
    };
    refuse!(
        Startup,
        "rank {first} has zcoll {} and rank {second} has {}; give every rank the same build",
        names[0],
        names[1]
    )
}

/// Of the ranks that have the same misspelt variables, the lowest speaks. A process's later jobs say nothing more.
fn warn_of_variables(rank: usize, hellos: &[Hello], settings: &Settings) {
    static SAID: Once = Once::new();
    let is_first = hellos[..rank].iter().all(|hello| hello.warnings != hellos[rank].warnings);
    SAID.call_once(|| settings.warnings().iter().filter(|_| is_first).for_each(warn));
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
        check_builds(job)?;
        let hellos = job.exchange(&hello(settings)?)?;
        warn_of_variables(job.rank, &hellos, settings);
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
