//! A rank's queues, pools and connections on one port.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::budget::*;
use super::connecting::Connecting;
use super::connection::Connection;
use super::failover::Health;
use super::hca::{Keys, Queues, failure};
use super::inflow::Inflow;
use super::posting::Scratch;
use super::sys::*;
use super::{Choice, Pool};
use crate::counters::Tally;
use crate::datatype::Region;
use crate::error::{Error, Result};
use crate::memory::{Access, Cache, Registrar, heap};
use crate::settings::Settings;
use crate::sge::LONGEST_COPIED;
use crate::transport::control::{Control, Event};
use crate::transport::{Abilities, Arrival, Failover, Fill, Header, Link, Peers, RemoteMemory, Sent, Staging, Watch};

/// The completion queue's room for requests under way. Each takes a place, signalled or not, since all complete when their
/// queue pair fails.
/// With the usual locked memory the whole queue stays under 4,096 entries, past which it would pin twice as much.
pub(super) const SEND_COMPLETIONS: usize = 1500;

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
    /// The receives that have yet to be posted again, and how many are gathered for that.
    pub(super) spent: Vec<(u64, ibv_sge)>,
    pub(super) batch: usize,
    pub(super) fragment: usize,
    pub(super) offered: Staging,
    pub(super) outgoing: Staging,
    pub(super) budget: Budget,
    pub cache: Arc<Cache>,
    pub choice: Choice,
    pub(super) settings: Settings,
    /// With the place of this link among the paths to a peer.
    pub(super) control: Option<(Arc<Control>, usize)>,
    pub(super) tally: Arc<Tally>,
    /// The queue pairs in use, by their numbers.
    pub(super) pairs: FxHashMap<u32, Inflow>,
    pub(super) completions_left: usize,
    pub(super) polled: [ibv_wc; 16],
    /// The completions that were taken from the queue while a queue pair was drained, and have yet to be acted on.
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
    /// What all ranks have [agreed on](Budget::fragment).
    pub fragment: usize,
}

impl VerbsLink {
    /// Makes the queues and pools. It connects nothing until it is given the control channel.
    pub fn open(choice: Choice, demand: Demand, settings: &Settings, tally: Arc<Tally>) -> Result<Self> {
        let (hca, device, Demand { size, peers, links, users, fragment }) = (&choice.hca, choice.hca.device(), demand);
        let kept = if hca.keeps_pages_across_fork() { settings.register_cache } else { 0 };
        let cache = Arc::new(Cache::new(Arc::new(Keys(hca.clone())), kept));
        let registrar: Arc<dyn Registrar> = cache.clone();
        let budget = Budget::new(hca.locked_limit(), links);
        let depth = settings.receive_queue.unwrap_or(budget.receives(peers, users, fragment));
        let depth = depth.min(device.max_srq_wr).min(device.max_cqe / 2);
        let sends = (SEND_COMPLETIONS + budget.stragglers(size)).min(device.max_cqe - depth);
        let queues = hca.clone().create_queues(depth + sends, depth);
        let mut link = Self {
            connections: Peers::new(size),
            connecting: Connecting::new(device.max_qp / users),
            health: Health::default(),
            queues: queues.map_err(|cause| failure(&**hca, "create its queues", &cause))?,
            receives: Pool::new(&registrar, depth, receive_slot(fragment), Access::Local)?,
            spent: Vec::with_capacity(BATCH),
            batch: 1,
            fragment,
            offered: Staging::new(&registrar, budget.share_of(OFFERED_BLOCKS), OFFERED_BLOCK, Access::Write)?,
            outgoing: Staging::new(&registrar, budget.share_of(OUTGOING_BLOCKS), OUTGOING_BLOCK, Access::Local)?,
            budget,
            cache,
            choice,
            settings: settings.clone(),
            control: None,
            tally,
            pairs: FxHashMap::default(),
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
        link.batch = (depth / 8).clamp(1, BATCH);
        link.budget.set_aside(peers, &registrar);
        Ok(link)
    }

    pub fn attach(&mut self, control: Arc<Control>, path: usize) {
        self.control = Some((control, path));
    }

    pub(super) fn failure(&self, action: impl std::fmt::Display, cause: &io::Error) -> Error {
        failure(&*self.choice.hca, action, cause)
    }

    /// The longest packet that is reported in one piece.
    pub(super) fn whole(fragment: usize) -> usize {
        LONGEST_FRAGMENT.min(LONGEST_CHAIN * fragment)
    }

    pub(super) fn abilities_on(choice: &Choice, fragment: usize) -> Abilities {
        let (whole, at_once, rate) =
            (Self::whole(fragment), LONGEST_CHAIN * fragment, choice.port.rate.max(1.0) * 1e9 / 8.0);
        Abilities {
            whole,
            at_once,
            longest: at_once,
            eager: LONGEST_COPIED,
            takes_runs: false,
            moves_memory: true,
            rate,
            // Soft-RoCE sends from a thread of the kernel's, for which any spinning only delays the packet.
            spinning: if choice.hca.device().is_software {
                Default::default()
            } else {
                crate::transport::UNAIDED_SPINNING
            },
        }
    }
}

impl Link for VerbsLink {
    fn abilities(&self) -> Abilities {
        Self::abilities_on(&self.choice, self.fragment)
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
        self.send(peer, header, len, fill)
    }

    fn send_short(&mut self, peer: usize, header: &Header, region: &Region) -> Result<Sent> {
        Ok(if self.send_region(peer, header, region)? { Sent::Gone } else { Sent::Not })
    }

    fn poll(&mut self, report: &mut dyn FnMut(Arrival)) -> Result<bool> {
        let any = self.take_completions(report) > 0;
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
