//! A rank's queues, pools and connections on one port.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;

use super::budget::*;
use super::connecting::Connecting;
use super::connection::Connection;
use super::failover::Health;
use super::hca::{Keys, Queues, failure};
use super::posting::Scratch;
use super::sys::*;
use super::{Choice, Pool};
use crate::counters::Tally;
use crate::error::{Error, Result};
use crate::memory::{Access, Cache, Registrar, heap};
use crate::settings::Settings;
use crate::sge::LONGEST_COPIED;
use crate::transport::control::{Control, Event};
use crate::transport::{Abilities, Arrival, Failover, Fill, Header, Link, Peers, RemoteMemory, Staging, Watch};

/// The completion queue's room for requests under way. Each takes a place, signalled or not, since all complete when their
/// queue pair fails.
/// With the usual locked memory the whole queue stays under 2,048 entries, past which it would pin twice as much.
const SEND_COMPLETIONS: usize = 1500;

/// A work request's id is a peer, or one of these with a slot or a peer in the low bits.
pub(super) const RECEIVE: u64 = 1 << 62;
pub(super) const MARKER: u64 = 1 << 61;

/// The order of the fields is the order of destruction: pairs, then queues, then their memory.
pub(crate) struct VerbsLink {
    /// A peer's is `None` between one queue pair and the next.
    pub(super) connections: Peers<Option<Connection>>,
    pub(super) connecting: Connecting,
    pub(super) health: Health,
    pub(super) queues: Arc<dyn Queues>,
    pub(super) receives: Pool,
    pub(super) offered: Staging,
    pub(super) outgoing: Staging,
    pub(super) budget: Budget,
    pub cache: Arc<Cache>,
    pub choice: Choice,
    pub(super) settings: Settings,
    /// With the place of this link among the paths to a peer.
    pub(super) control: Option<(Arc<Control>, usize)>,
    pub(super) tally: Arc<Tally>,
    /// By the number of each queue pair in use: its peer, and how many receives it has filled.
    pub(super) pairs: BTreeMap<u32, (usize, u64)>,
    pub(super) completions_left: usize,
    pub(super) polled: [ibv_wc; 16],
    /// Completions taken from the queue and not yet acted on.
    pub(super) backlog: VecDeque<ibv_wc>,
    /// Whether a poll has more to do than that.
    pub(super) has_chores: bool,
    pub(super) scratch: Scratch,
}

/// Whom a link is for.
#[derive(Clone, Copy)]
pub(crate) struct Demand {
    /// The ranks of the job, and how many of them it may reach.
    pub size: usize,
    pub peers: usize,
    /// How many links the rank has, and how many ranks share the device.
    pub links: usize,
    pub users: usize,
}

impl VerbsLink {
    /// Makes the queues and pools. It connects nothing until it is given the control channel.
    pub fn open(choice: Choice, demand: Demand, settings: &Settings, tally: Arc<Tally>) -> Result<Self> {
        let (hca, device, Demand { size, peers, links, users }) = (&choice.hca, choice.hca.device(), demand);
        let kept = if hca.keeps_pages_across_fork() { settings.register_cache } else { 0 };
        let cache = Arc::new(Cache::new(Arc::new(Keys(hca.clone())), kept));
        let registrar: Arc<dyn Registrar> = cache.clone();
        let budget = Budget::new(hca.locked_limit(), links);
        let depth = settings.receive_queue.unwrap_or(budget.receives(peers, users));
        let depth = depth.min(device.max_srq_wr).min(device.max_cqe / 2);
        let sends = (SEND_COMPLETIONS + budget.stragglers(size)).min(device.max_cqe - depth);
        let queues = hca.clone().create_queues(depth + sends, depth);
        let mut link = Self {
            connections: Peers::new(size),
            connecting: Connecting::new(device.max_qp / users),
            health: Health::default(),
            queues: queues.map_err(|cause| failure(&**hca, "create its queues", &cause))?,
            receives: Pool::new(&registrar, depth, RECEIVE_SLOT, Access::Local)?,
            offered: Staging::new(&registrar, budget.share_of(OFFERED_BLOCKS), OFFERED_BLOCK, Access::Write)?,
            outgoing: Staging::new(&registrar, budget.share_of(OUTGOING_BLOCKS), OUTGOING_BLOCK, Access::Local)?,
            budget,
            cache,
            choice,
            settings: settings.clone(),
            control: None,
            tally,
            pairs: BTreeMap::new(),
            // One place is kept for the marker of a flush.
            completions_left: sends - 1,
            polled: Default::default(),
            backlog: VecDeque::new(),
            has_chores: false,
            scratch: Scratch::default(),
        };
        while let Some(slot) = link.receives.take() {
            link.post_receive(slot)?;
        }
        link.budget.set_aside(peers, &registrar);
        Ok(link)
    }

    pub fn attach(&mut self, control: Arc<Control>, path: usize) {
        self.control = Some((control, path));
    }

    pub(super) fn failure(&self, action: impl std::fmt::Display, cause: &io::Error) -> Error {
        failure(&*self.choice.hca, action, cause)
    }

    pub(super) fn abilities_on(choice: &Choice) -> Abilities {
        let (at_once, rate) = (LONGEST_COPIED, choice.port.rate.max(1.0) * 1e9 / 8.0);
        Abilities { whole: FRAGMENT, at_once, longest: at_once, takes_runs: false, moves_memory: true, rate }
    }
}

impl Link for VerbsLink {
    fn abilities(&self) -> Abilities {
        Self::abilities_on(&self.choice)
    }

    fn hear(&mut self, event: Event) -> Result<()> {
        if let Event::Notice { from, notice, .. } = event { self.take_step(from, &notice) } else { Ok(()) }
    }

    fn arm(&self, watch: Watch) -> bool {
        self.queues.arm().is_some_and(|channel| watch(channel, false)) && !self.has_chores
    }

    fn remote(&mut self) -> Option<&mut dyn RemoteMemory> {
        Some(self)
    }

    fn failover(&mut self) -> Option<&mut dyn Failover> {
        Some(self)
    }

    /// Packets here are short, so they do not count.
    fn backlog(&mut self, peer: usize) -> Option<usize> {
        (self.connection(peer).ok()??.ready == [true; 2]).then_some(0)
    }

    #[inline]
    fn try_send(&mut self, peer: usize, header: &Header, len: usize, fill: Fill) -> Result<bool> {
        self.send(peer, header, len, fill, false)
    }

    fn poll(&mut self, report: &mut dyn FnMut(Arrival)) -> Result<bool> {
        self.collect();
        let any = !self.backlog.is_empty();
        self.work_off(report);
        if self.has_chores {
            self.has_chores = self.take_up_connected();
            self.report_failures(report);
        }
        Ok(any)
    }

    fn undelivered(&mut self, gone: &dyn Fn(usize) -> bool) -> usize {
        let mut requests = 0;
        for peer in self.connections.known().to_vec() {
            let Some(Some(connection)) = self.connections.get(peer).filter(|_| !gone(peer)) else { continue };
            if !connection.is_silenced {
                requests += connection.unsignalled + connection.unconfirmed.chains.len();
                self.ask_for_acknowledgement(peer);
            }
        }
        requests
    }
}

impl Drop for VerbsLink {
    fn drop(&mut self) {
        heap::forget(&(self.cache.clone() as Arc<dyn Registrar>));
    }
}
