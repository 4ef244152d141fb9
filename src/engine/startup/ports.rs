//! The ranks' search, together, for ports between which verbs work.
//!
//! Ports that reach each other are on one fabric, so it is enough that each rank reaches its parent in
//! the control channel's tree. They try each rank's nearest port, then each one's first, and then every pair.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Channel, Devices, Shape};
use crate::bootstrap::Job;
use crate::counters::Tally;
use crate::error::{Error, Result};
use crate::settings::Settings;
use crate::transport::control::Event;
use crate::transport::verbs::{Choice, Trial, VerbsLink};

/// A trial's wait yields for this long, and then sleeps for as long at a time.
const PAUSE: Duration = Duration::from_millis(2);

/// Why verbs do not work. Only the rank named has the words.
pub(super) struct Lack {
    pub rank: usize,
    pub why: String,
}

pub(super) struct Search<'a, 'job> {
    pub job: &'a mut Job<'job>,
    pub settings: &'a Settings,
    pub shape: &'a Shape,
    pub channel: &'a Channel,
    pub tally: Arc<Tally>,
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
    pub fn run(&mut self, devices: Devices) -> Result<Result<VerbsLink, Lack>> {
        let found = match devices().and_then(|all| Choice::all(&all, self.settings)) {
            Err(Error::Device(why)) if self.settings.device.is_none() => Ok(Err(why)),
            Err(Error::Device(why)) => {
                Err(Error::Device(format!("verbs was asked for, but {why}; or unset ZCOLL_TRANSPORT and ZCOLL_DEVICE")))
            }
            outcome => outcome.map(Ok),
        };
        let found = self.job.agree(found)?;
        let own = found.as_ref().map_or([0; 2], |all| [all.len() as u8, Choice::nearest(all) as u8]);
        let counts = self.job.exchange(&own)?;
        let mut all = match (found, counts.iter().position(|count| count[0] == 0)) {
            (Ok(all), None) => all,
            (found, rank) => return Ok(Err(Lack { rank: rank.unwrap_or(0), why: found.err().unwrap_or_default() })),
        };
        let (nearest, one_each) = (usize::from(own[1]), vec![1; counts.len()]);
        let mut chosen = self.try_out(0, &all[nearest..=nearest], &one_each)?;
        if chosen.is_err() && counts.iter().any(|count| count[1] > 0) {
            chosen = self.try_out(1, &all[..1], &one_each)?;
        }
        if chosen.is_err() && counts.iter().any(|count| count[0] > 1) {
            all[..=nearest].rotate_right(1);
            chosen = self.try_out(2, &all, &counts.iter().map(|count| count[0].into()).collect::<Vec<_>>())?;
        }
        chosen.map_or_else(|lack| Ok(Err(lack)), |choice| self.open(choice))
    }

    /// One round, in which each rank has so many `choices`.
    fn try_out(&mut self, round: u64, choices: &[Choice], counts: &[usize]) -> Result<Result<Choice, Lack>> {
        let (rank, control) = (self.job.rank, self.channel.control.clone());
        let children = (2 * rank + 1..2 * rank + 3).filter(|&child| child < counts.len());
        let above = (parent(rank), if rank == 0 { 0 } else { counts[parent(rank)] });
        let mut trial = Trial::start(choices, above, round, control, self.settings);
        let calls = children.clone().map(|child| counts[child] * choices.len()).sum();
        self.see_through(&mut trial, calls, &children.chain([parent(rank)]).collect::<Vec<_>>());

        let width = counts.iter().copied().max().unwrap_or(1);
        let full = choices.iter().rev().fold(0, |bits, choice| bits << 1 | u8::from(!choice.is_limited()));
        let reaches = Reaches { all: self.job.gather(&[&[full], &trial.reach[..width]].concat())?, width: 1 + width };
        let child = match reaches.solve(rank, true).or_else(|_| reaches.solve(rank, false)) {
            Ok(place) => return Ok(Ok(choices[place].clone())),
            Err(child) => child,
        };
        let (pair, problem) = ([parent(child), child], trial.problem.take());
        let witness = self.job.first(pair.contains(&rank) && problem.is_some())?.unwrap_or(child);
        let why = format!(
            "a trial transfer between ranks {} and {child} failed ({}); compare `zcoll info` on their hosts",
            pair[0],
            problem.as_deref().unwrap_or("no ports join them to all the others")
        );
        Ok(Err(Lack { rank: witness, why }))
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

    fn open(&mut self, choice: Choice) -> Result<Result<VerbsLink, Lack>> {
        const LIMITED: u8 = 1;
        const FAILED: u8 = 2;
        let (nodes, name, is_limited) = (&self.shape.nodes, choice.to_string(), choice.is_limited());
        let peers = nodes.len() - self.shape.neighbours.len();
        let link = VerbsLink::open(choice, nodes.len(), peers, self.settings, self.tally.clone());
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
            None => link.map(Ok),
        }
    }
}
