//! The ranks' search, together, for ports between which verbs work.
//!
//! Ports that reach each other are on one fabric, so it is enough that each rank reaches its parent in
//! the control channel's tree. They try the ports that they would like, then each rail by itself, then each
//! rank's first port, and then every pair. Where some node has fewer ranks than rails, they first try to open them all.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::hello::Shape;
use super::{Channel, Devices};
use crate::bootstrap::Launch;
use crate::counters::Tally;
use crate::error::{Error, Result, warn};
use crate::settings::Settings;
use crate::transport::Rails;
use crate::transport::control::Event;
use crate::transport::verbs::{Budget, Choice, Demand, Trial, VerbsLink, most_links};

/// A trial's wait yields for this long, and then sleeps for as long at a time.
const PAUSE: Duration = Duration::from_millis(2);

/// Why verbs do not work. Only the rank named has the words.
pub(super) struct Lack {
    pub rank: usize,
    pub why: String,
}

/// A rank's links: one on each rail, or its only one, or the common one and its own.
pub(super) struct Links {
    pub all: Vec<VerbsLink>,
    pub rails: Rails,
    /// The rails to fall back on, where each peer has one path. Any one of two is left when a port or a rail is lost.
    pub spares: Vec<Choice>,
}

pub(super) struct Search<'a, 'job> {
    pub job: &'a mut Launch<'job>,
    pub settings: &'a Settings,
    pub shape: &'a Shape,
    pub channel: &'a Channel,
    pub tally: Arc<Tally>,
    /// The rails that have failed their latest trial, in words.
    pub left_out: Option<String>,
}

/// What a rank tells the others of its choices.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Ports {
    count: u8,
    nearest: u8,
    /// How many are equally good ports, and a bit for each of those that is near.
    rails: u8,
    near: u8,
    /// How many of them its locked memory lets it open at once.
    openable: u8,
}

impl Ports {
    fn of(all: &[Choice]) -> Self {
        let [rails, near] = Choice::rails(all);
        let openable = most_links(all[0].hca.locked_limit()).min(rails.into()) as u8;
        Self { count: all.len() as u8, nearest: Choice::nearest(all) as u8, rails, near, openable }
    }
}

fn parent(rank: usize) -> usize {
    rank.saturating_sub(1) / 2
}

/// For every rank, a bit for each choice in which it is a full member, and then its `Reach`, cut to the most choices that any has.
struct Reaches {
    all: Vec<u8>,
    width: usize,
}

impl Reaches {
    fn of(&self, rank: usize) -> &[u8] {
        &self.all[rank * self.width..][1..self.width]
    }

    /// The earliest choice of `rank` among those that join all ranks, or a rank that cannot be joined to its parent.
    fn solve(&self, rank: usize, only_full: bool) -> Result<usize, usize> {
        // For each rank, a bit for each choice with which all the ranks below it can be joined.
        let mut open = Vec::from_iter(self.all.chunks(self.width).map(|own| if only_full { own[0] } else { u8::MAX }));
        if open[0] == 0 {
            return Err(0);
        }
        let rows = |rank: usize, open: u8| self.of(rank).iter().enumerate().filter(move |row| open >> row.0 & 1 == 1);
        for rank in (1..open.len()).rev() {
            open[parent(rank)] &= rows(rank, open[rank]).fold(0, |any, row| any | row.1);
            if open[parent(rank)] == 0 {
                return Err(rank);
            }
        }
        let path: Vec<_> = std::iter::successors(Some(rank), |&rank| (rank > 0).then(|| parent(rank))).collect();
        let below = |above: usize, &rank: &usize| {
            rows(rank, open[rank]).find(|row| row.1 >> above & 1 == 1).expect("the parent's choice is open").0
        };
        Ok(path.iter().rev().skip(1).fold(open[0].trailing_zeros() as usize, below))
    }
}

impl Search<'_, '_> {
    /// Collective. An error is the same on all ranks, and so is a lack.
    pub fn run(&mut self, devices: Devices) -> Result<Result<Links, Lack>> {
        let found = match devices().and_then(|all| Choice::all(&all, self.settings)) {
            Err(Error::Device(why)) if self.settings.device.is_none() => Ok(Err(why)),
            Err(Error::Device(why)) => {
                Err(Error::Device(format!("verbs was asked for, but {why}; or unset ZCOLL_TRANSPORT and ZCOLL_DEVICE")))
            }
            outcome => outcome.map(Ok),
        };
        let found = self.job.agree(found)?;
        let own = found.as_ref().map_or(Ports::default(), |all| Ports::of(all));
        let ports = self.job.exchange(&own)?;
        let all = match (found, ports.iter().position(|theirs| theirs.count == 0)) {
            (Ok(all), None) => all,
            (found, rank) => return Ok(Err(Lack { rank: rank.unwrap_or(0), why: found.err().unwrap_or_default() })),
        };
        let spares = all[..if ports.iter().all(|theirs| theirs.rails > 1) { 2 } else { 0 }].to_vec();
        let links = match self.open_every_rail(&all, &ports)? {
            Some(links) => Ok(links),
            None => self.open_own_rail(all, &ports)?.map(|links| Links { spares, ..links }),
        };
        if links.is_ok() && self.job.rank == 0 {
            self.left_out.take().or_else(|| self.missing_ports(&ports)).inspect(|line| warn(format_args!("{line}")));
        }
        Ok(links)
    }

    /// Names a host that has fewer good ports than another, since the job then uses no more than it has.
    fn missing_ports(&self, ports: &[Ports]) -> Option<String> {
        let (fewest, most) = (ports.iter().map(|it| it.rails).min()?, ports.iter().map(|it| it.rails).max()?);
        let host = self.channel.control.host_of(ports.iter().position(|theirs| theirs.rails == fewest)?);
        (fewest < most)
            .then(|| format!("using {fewest} of {most} rails, since {host} has no more; see `zcoll info` there"))
    }

    fn open_own_rail(&mut self, mut all: Vec<Choice>, ports: &[Ports]) -> Result<Result<Links, Lack>> {
        let (nodes, rank, one_each) = (&self.shape.nodes, self.job.rank, vec![1; ports.len()]);
        let own = ports[rank];
        let has_shared_node = nodes.iter().all(|&node| (node as usize) < nodes.len() - 1);
        let rails = ports.iter().map(|theirs| theirs.rails).min().filter(|&rails| rails > 1 && has_shared_node);
        let deal = |usable| Rails::deal(nodes, |rank| ports[rank].near, usable);
        let dealt = rails.map(|rails| deal(u8::MAX >> (8 - rails)));
        let liked = usize::from(dealt.as_ref().map_or(own.nearest, |of| of[rank]));
        let mut chosen = self.try_out(0, &all[liked..=liked], &one_each)?;
        if let (Ok(choice), Some(of)) = (&chosen, dealt) {
            return self.open(&[choice], Rails { of, second: None });
        }
        if let Some(rails) = rails {
            let usable = self.try_rails(1, &all[..rails.into()])?;
            if usable.count_ones() > 1 {
                let (of, common) = (deal(usable), usable.trailing_zeros() as usize);
                let second = Some(of[rank]).filter(|&own| usize::from(own) != common);
                let both = [common].into_iter().chain(second.map(usize::from)).map(|rail| &all[rail]);
                if let Ok(links) = self.open(&both.collect::<Vec<_>>(), Rails { of, second })? {
                    return Ok(Ok(links));
                }
            }
        }
        if chosen.is_err() && (rails.is_some() || ports.iter().any(|theirs| theirs.nearest > 0)) {
            chosen = self.try_out(2, &all[..1], &one_each)?;
        }
        if chosen.is_err() && ports.iter().any(|theirs| theirs.count > 1) {
            all[..=own.nearest.into()].rotate_right(1);
            chosen = self.try_out(3, &all, &ports.iter().map(|theirs| theirs.count.into()).collect::<Vec<_>>())?;
        }
        chosen.map_or_else(|lack| Ok(Err(lack)), |choice| self.open(&[&choice], Rails::one(ports.len())))
    }

    /// A link on each rail, if some node has too few ranks to fill them otherwise. Short messages take the first. So
    /// the ranks try each one's nearest port as that, which takes a fabric whose rails are joined, and then one order.
    fn open_every_rail(&mut self, all: &[Choice], ports: &[Ports]) -> Result<Option<Links>> {
        let mut sizes = vec![0; ports.len()];
        self.shape.nodes.iter().for_each(|&node| sizes[node as usize] += 1);
        let count = ports.iter().map(|theirs| usize::from(theirs.openable)).min().unwrap_or(1);
        if !sizes.into_iter().any(|size| (1..count).contains(&size)) {
            return Ok(None);
        }
        let nearest = |rank: usize| Some(usize::from(ports[rank].nearest)).filter(|&place| place < count).unwrap_or(0);
        let differ = (0..ports.len()).any(|rank| nearest(rank) != nearest(0));
        for (round, first) in [(4, nearest(self.job.rank)), (5, 0)].into_iter().take(1 + usize::from(differ)) {
            let mut rails = all[..count].to_vec();
            rails.rotate_left(first);
            let usable = self.try_rails(round, &rails)?;
            let rails: Vec<_> = (0..count).filter(|rail| usable >> rail & 1 == 1).map(|rail| &rails[rail]).collect();
            if rails.len() > 1 {
                return Ok(self.open(&rails, Rails::one(ports.len()))?.ok());
            }
        }
        Ok(None)
    }

    /// This rank's part in a round, in which each rank tries `pairs(rank)` with its parent.
    fn trial(&self, round: u64, choices: &[Choice], pairs: impl Fn(usize) -> Vec<[u16; 2]>) -> Trial {
        let (rank, control) = (self.job.rank, self.channel.control.clone());
        let children = (2 * rank + 1..2 * rank + 3).filter(|&child| child < self.job.size);
        let own = pairs(rank).into_iter().filter(|_| rank > 0);
        let mut trial = Trial::start(choices, parent(rank), own, round, control, self.settings);
        let calls = children.clone().map(|child| pairs(child).len()).sum();
        self.see_through(&mut trial, calls, &children.chain([parent(rank)]).collect::<Vec<_>>());
        trial
    }

    /// Returns a bit for each rail on which all ranks reach each other.
    fn try_rails(&mut self, round: u64, rails: &[Choice]) -> Result<u8> {
        let trial = self.trial(round, rails, |_| (0..rails.len() as u16).map(|rail| [rail; 2]).collect());
        let all = self.job.gather(&[trial.reach.iter().fold(0, |any, row| any | row)])?;
        let failed = |rail: usize| {
            let child = (1..all.len()).find(|&rank| all[rank] >> rail & 1 == 0)?;
            let [from, to] = [child, parent(child)].map(|rank| self.channel.control.host_of(rank));
            Some(format!("the rail of {} is left out, since it does not join {from} to {to}", rails[rail]))
        };
        let lines = Vec::from_iter((0..rails.len()).filter_map(failed));
        self.left_out = (!lines.is_empty()).then(|| lines.join("; "));
        Ok(all[1..].iter().fold(u8::MAX, |usable, theirs| usable & theirs))
    }

    /// One round, in which each rank has so many `choices`, and tries each with each of its parent's.
    fn try_out(&mut self, round: u64, choices: &[Choice], counts: &[usize]) -> Result<Result<Choice, Lack>> {
        let pairs = |rank: usize| {
            let [own, far] = [rank, parent(rank)].map(|rank| counts[rank] as u16);
            (0..own * far).map(|pair| [pair / far, pair % far]).collect()
        };
        let (rank, mut trial) = (self.job.rank, self.trial(round, choices, pairs));
        let width = counts.iter().copied().max().unwrap_or(1);
        let full = choices.iter().rev().fold(0, |bits, choice| bits << 1 | u8::from(!choice.is_limited()));
        let reaches = Reaches { all: self.job.gather(&[&[full], &trial.reach[..width]].concat())?, width: 1 + width };
        let child = match reaches.solve(rank, true).or_else(|_| reaches.solve(rank, false)) {
            Ok(place) => return Ok(Ok(choices[place].clone())),
            Err(child) => child,
        };
        let (pair, problem) = ([parent(child), child], trial.problem.take());
        let reporter = self.job.first(pair.contains(&rank) && problem.is_some())?.unwrap_or(child);
        let why = format!(
            "a trial transfer between ranks {} and {child} failed ({}); compare `zcoll info` on their hosts",
            pair[0],
            problem.as_deref().unwrap_or("no ports join them to all the others")
        );
        Ok(Err(Lack { rank: reporter, why }))
    }

    /// Waits until this rank has its verdicts and has answered its children's `calls`, or a neighbour has gone.
    fn see_through(&self, trial: &mut Trial, calls: usize, neighbours: &[usize]) {
        let (Channel { inbox, health, .. }, start, mut has_called) = (self.channel, Instant::now(), false);
        while start.elapsed() < self.settings.patience() && !neighbours.iter().any(|&rank| health.is_gone(rank)) {
            while let Some(Event::Notice { from, notice, .. }) = inbox.pop() {
                trial.hear(from, &notice);
            }
            if trial.poll() && trial.answered == calls {
                return;
            }
            // A child that died before it called shows only to a rank that calls it.
            if start.elapsed() > self.settings.stall && !std::mem::replace(&mut has_called, true) {
                neighbours.iter().for_each(|&rank| health.wake(rank));
            }
            if start.elapsed() < PAUSE { std::thread::yield_now() } else { std::thread::sleep(PAUSE / 10) }
        }
    }

    /// Opens a link on each of `choices`.
    fn open(&mut self, choices: &[&Choice], rails: Rails) -> Result<Result<Links, Lack>> {
        const LIMITED: u8 = 1;
        const FAILED: u8 = 2;
        let (nodes, name, is_limited) = (&self.shape.nodes, choices[0].to_string(), choices[0].is_limited());
        let (size, links, own) = (nodes.len(), choices.len(), self.job.rank);
        let users = self.shape.neighbours.len().div_ceil(usize::from(rails.of.iter().max().unwrap_or(&0) + 1));
        let peers_on = |link| {
            let is_reached =
                |&peer: &usize| nodes[peer] != nodes[own] && (rails.second.is_none() || rails.link_to(peer) == link);
            (0..size).filter(is_reached).count()
        };
        let fragment_of =
            |link: usize| Budget::new(choices[link].hca.locked_limit(), links).fragment(peers_on(link), users);
        let bits = (0..links).map(|link| fragment_of(link).ilog2() as u8).fold(u8::MAX, u8::min);
        let fragment = 1 << self.job.gather(&[bits])?.into_iter().fold(bits, u8::min);
        let open = |(link, &choice): (usize, &&Choice)| {
            let demand = Demand { size, peers: peers_on(link), links, users, fragment };
            VerbsLink::open(choice.clone(), demand, self.settings, self.tally.clone())
        };
        let link: Result<Vec<_>> = choices.iter().enumerate().map(open).collect();
        let states = self.job.gather(&[if link.is_ok() { u8::from(is_limited) * LIMITED } else { FAILED }])?;
        if let Some(rank) = states.iter().position(|&state| state == FAILED) {
            return Ok(Err(Lack { rank, why: link.err().map(|error| error.to_string()).unwrap_or_default() }));
        }
        // A limited member reaches any full one, so the tree may not have shown this.
        let mut limited = (0..nodes.len()).filter(|&rank| states[rank] == LIMITED);
        match limited.next().and_then(|rank| Some((rank, limited.find(|&other| nodes[other] != nodes[rank])?))) {
            Some((rank, other)) => {
                let why = format!("{name} and the port of rank {other} are both limited members; set ZCOLL_PKEY");
                Ok(Err(Lack { rank, why }))
            }
            None => link.map(|all| Ok(Links { all, rails, spares: Vec::new() })),
        }
    }
}
