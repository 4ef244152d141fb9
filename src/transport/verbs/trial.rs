//! Trying at start-up which of a rank's ports reach which of another rank's.
//!
//! Nothing that a port says of itself shows that: two fabrics can have the same subnet prefix, and
//! RoCE may be routed. So for each pair of ports the rank calls its parent in a tree, which connects and
//! answers. The rank then writes and sends, and the completion is the verdict.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};

use super::budget::NARROW;
use super::connection::{Address, Connection};
use super::hca::{Keys, Queues, failure};
use super::sys::*;
use super::unconfirmed::Held;
use super::{Choice, Pool, Slot, library};
use crate::error::Result;
use crate::memory::{Access, Registrar};
use crate::settings::Settings;
use crate::transport::control::{Control, Notice, Subject};

/// A port that reaches nothing shows as such after seven tries of 0.27 s.
const TIMEOUT: usize = 16;
const RETRIES: usize = 6;
/// The timeout and the retries between a rank's own ports. One lost packet matters little there, since other pairs are tried.
const AMONG_OWN: (usize, usize) = (14, 1);
/// On RoCE, connecting often times out while addresses resolve. It is tried again for this long, with these pauses.
const RESOLVING: Duration = Duration::from_secs(4);
const PAUSE: Duration = Duration::from_millis(50);
/// One for each port of two children.
const RECEIVES: usize = 2 * Choice::MOST;
const RECEIVE: u64 = u64::MAX;
const LEN: usize = 64;

/// For each of a rank's choices, a bit for each of its parent's that it reaches.
pub(crate) type Reach = [u8; Choice::MOST];

/// A call, or its answer.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Card {
    target: u64,
    address: Address,
    key: u32,
    /// The places of the child's choice and of the parent's.
    places: [u16; 2],
    is_ethernet: u16,
    is_made: u16,
}

/// The order of the fields is the order of destruction.
struct End {
    pairs: Vec<Connection>,
    queues: Arc<dyn Queues>,
    memory: Pool,
    choice: Choice,
}

impl End {
    fn open(choice: &Choice) -> Result<Self> {
        let (hca, registrar) = (&choice.hca, Arc::new(Keys(choice.hca.clone())) as Arc<dyn Registrar>);
        let memory = Pool::new(&registrar, 1, LEN, Access::Write)?;
        let queues = hca.clone().create_queues(RECEIVES + 2 * Choice::MOST, RECEIVES);
        let queues = queues.map_err(|cause| failure(&**hca, "create its queues", &cause))?;
        let end = Self { pairs: Vec::new(), queues, memory, choice: choice.clone() };
        // SAFETY: only the device uses the memory, which outlives the queues.
        let posted = unsafe { end.queues.post_receives(&mut [(RECEIVE, end.entry()); RECEIVES]) };
        posted.map_err(|cause| failure(&**hca, "post a receive", &cause)).map(|()| end)
    }

    fn entry(&self) -> ibv_sge {
        let addr = self.memory.address(&Slot(0)).expose_provenance() as u64;
        ibv_sge { addr, length: LEN as u32, lkey: self.memory.keys().local_key() }
    }

    /// Makes a queue pair, which is then the last.
    fn card(&mut self, places: [u16; 2]) -> io::Result<Card> {
        let pair = Connection::new(&self.queues, &self.choice, NARROW)?;
        let (target, key, is_ethernet) =
            (self.entry().addr, self.memory.keys().remote_key(), self.choice.port.ethernet);
        let card = Card { target, address: pair.address, key, places, is_ethernet: is_ethernet.into(), is_made: 1 };
        self.pairs.push(pair);
        Ok(card)
    }

    fn connect(&mut self, pair: usize, card: &Card, settings: &Settings) -> io::Result<()> {
        if card.is_made == 0 {
            return Err(io::Error::other("the other rank could not connect its end"));
        } else if self.choice.port.ethernet != (card.is_ethernet == 1) {
            return Err(io::Error::other("one is on InfiniBand and one on RoCE"));
        }
        let start = Instant::now();
        loop {
            match self.pairs[pair].connect(&card.address, &self.choice, settings) {
                Err(cause) if cause.kind() == io::ErrorKind::TimedOut && start.elapsed() < RESOLVING => {
                    std::thread::sleep(PAUSE)
                }
                outcome => return outcome,
            }
        }
    }

    fn transfer(&mut self, pair: usize, card: &Card) -> io::Result<()> {
        let mut entry = self.entry();
        let (wr_id, sg_list) = (card.places[1].into(), &raw mut entry);
        let request = |opcode| ibv_send_wr { wr_id, sg_list, num_sge: 1, opcode, ..Default::default() };
        let mut requests = [IBV_WR_RDMA_WRITE, IBV_WR_SEND].map(request);
        (requests[0].wr.rdma.remote_addr, requests[0].wr.rdma.rkey) = (card.target, card.key);
        // SAFETY: the memory outlives the pair, whose queue is empty.
        unsafe { self.pairs[pair].post(&mut requests, 1, Some(Held::Nothing)) }
    }
}

/// For each of a rank's own ports, how many of them are on its fabric, by a transfer between every two. It is `None` if
/// that cannot be told in good time.
pub(super) fn fabric_sizes(ports: &[Choice], settings: &Settings) -> Option<Vec<usize>> {
    let (mut settings, start) = (settings.clone(), Instant::now());
    (settings.qp_timeout, settings.qp_retries) = AMONG_OWN;
    let ends = ports.iter().map(|port| End::open(port).ok());
    let mut ends: Vec<_> = (ports.len() <= RECEIVES).then(|| ends.collect::<Option<_>>())??;
    let mut calls = Vec::new();
    for places in (0..ports.len() as u16).flat_map(|from| (0..from).map(move |to| [from, to])) {
        let [near, far] = ends.get_disjoint_mut(places.map(usize::from)).expect("they differ");
        let (call, answer) = (near.card(places).ok()?, far.card(places).ok()?);
        let (own, theirs) = (near.pairs.len() - 1, far.pairs.len() - 1);
        let connected = (far.pairs[theirs].connect(&call.address, &far.choice, &settings))
            .and_then(|()| near.pairs[own].connect(&answer.address, &near.choice, &settings));
        calls.extend(connected.and_then(|()| near.transfer(own, &answer)).ok().map(|()| places));
        (start.elapsed() < RESOLVING).then_some(())?;
    }
    let mut fabrics = Vec::from_iter(0..ports.len());
    while !calls.is_empty() {
        for (own, end) in ends.iter().enumerate() {
            let mut polled = [ibv_wc::default(); 16];
            let count = end.queues.poll(&mut polled).ok()?;
            for done in polled[..count].iter().filter(|done| done.wr_id != RECEIVE) {
                calls.retain(|&call| call != [own as u16, done.wr_id as u16]);
                let (from, to) = (fabrics[own], fabrics[done.wr_id as usize]);
                let joined = fabrics.iter_mut().filter(|fabric| done.status == IBV_WC_SUCCESS && **fabric == from);
                joined.for_each(|fabric| *fabric = to);
            }
        }
        (start.elapsed() < RESOLVING).then(std::thread::yield_now)?;
    }
    Some(fabrics.iter().map(|own| fabrics.iter().filter(|&fabric| fabric == own).count()).collect())
}

/// A call to the parent that has no verdict yet.
struct Call {
    places: [u16; 2],
    pair: usize,
}

/// One rank's part in a trial. It has to live until its children have their verdicts.
pub(crate) struct Trial {
    ends: Vec<Option<End>>,
    calls: Vec<Call>,
    control: Arc<Control>,
    parent: usize,
    round: u64,
    settings: Settings,
    /// The children's calls that it has answered.
    pub answered: usize,
    pub reach: Reach,
    /// The first thing that went wrong here.
    pub problem: Option<String>,
}

impl Trial {
    /// Calls `parent` once for each of the `pairs`: the place of one of this rank's choices, and of one of the parent's.
    pub fn start(
        choices: &[Choice],
        parent: usize,
        pairs: impl Iterator<Item = [u16; 2]>,
        round: u64,
        control: Arc<Control>,
        settings: &Settings,
    ) -> Self {
        let mut settings = settings.clone();
        (settings.qp_timeout, settings.qp_retries) = (TIMEOUT, RETRIES);
        let mut problem = None;
        let open = |choice| End::open(choice).inspect_err(|error| _ = problem.get_or_insert(error.to_string())).ok();
        let (ends, calls) = (choices.iter().map(open).collect(), Vec::new());
        let mut trial = Self { ends, calls, control, parent, round, settings, answered: 0, reach: [0; _], problem };
        for places in pairs {
            let made = trial.attempt(places[0], |end, _| Ok((end.card(places)?, end.pairs.len() - 1)));
            trial.calls.extend(made.map(|(_, pair)| Call { places, pair }));
            trial.send(parent, places, made.map(|(card, _)| card));
        }
        trial
    }

    fn attempt<T>(&mut self, place: u16, work: impl FnOnce(&mut End, &Settings) -> io::Result<T>) -> Option<T> {
        let end = self.ends.get_mut(usize::from(place))?.as_mut()?;
        let outcome = work(end, &self.settings);
        outcome.inspect_err(|cause| _ = self.problem.get_or_insert(format!("{}: {cause}", end.choice))).ok()
    }

    fn send(&self, to: usize, places: [u16; 2], card: Option<Card>) {
        let card = card.unwrap_or(Card { places, ..Card::zeroed() });
        self.control.send(to, Notice::new(Subject::Trial, self.round, card));
    }

    pub fn hear(&mut self, from: usize, notice: &Notice) {
        let card @ Card { places, .. } = notice.value();
        if notice.context != self.round {
            return;
        }
        if from != self.parent {
            let answer = self.attempt(places[1], |end, settings| {
                let answer = end.card(places)?;
                end.connect(end.pairs.len() - 1, &card, settings).map(|()| answer)
            });
            self.send(from, places, answer);
            self.answered += 1;
        } else if let Some(index) = self.calls.iter().position(|call| call.places == places) {
            let pair = self.calls[index].pair;
            let post = |end: &mut End, settings: &Settings| {
                end.connect(pair, &card, settings).and_then(|()| end.transfer(pair, &card))
            };
            if self.attempt(places[0], post).is_none() {
                self.calls.swap_remove(index);
            }
        }
    }

    /// Takes in completions, and returns whether every call of this rank's has its verdict.
    pub fn poll(&mut self) -> bool {
        for own in 0..self.ends.len() as u16 {
            let mut polled = [ibv_wc::default(); 16];
            let count = self.attempt(own, |end, _| end.queues.poll(&mut polled)).unwrap_or(0);
            for done in polled[..count].iter().filter(|done| done.wr_id != RECEIVE) {
                self.calls.retain(|call| call.places != [own, done.wr_id as u16]);
                if done.status == IBV_WC_SUCCESS {
                    self.reach[usize::from(own)] |= 1 << done.wr_id;
                } else {
                    self.attempt(own, |_, _| Err::<(), _>(io::Error::other(library::describe(done.status))));
                }
            }
        }
        self.calls.is_empty()
    }
}
