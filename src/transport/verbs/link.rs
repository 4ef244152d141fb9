//! A rank's queues, pools and connections on one port.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::budget::*;
use super::connection::Connection;
use super::hca::{Keys, Queues, failure};
use super::posting::Scratch;
use super::sys::*;
use super::{Choice, Pool};
use crate::counters::Tally;
use crate::error::{Error, Result};
use crate::memory::{Access, Cache, Registrar, heap};
use crate::settings::Settings;
use crate::sge::LONGEST_COPIED;
use crate::transport::control::{Control, Event, Notice, Subject};
use crate::transport::{Abilities, Arrival, Fill, Header, Hold, Link, Peers, RemoteMemory, Staging, Watch};

/// The completion queue's room for sends. Half is kept for the flush of a broken queue pair.
/// With 128 receives the queue stays under 2,048 entries, past which it would pin twice as much.
const SEND_COMPLETIONS: usize = 1900;
const FLUSH_WAIT: Duration = Duration::from_secs(1);

/// A work request's id is a peer, or one of these with a slot or a peer in the low bits.
pub(super) const RECEIVE: u64 = 1 << 62;
pub(super) const MARKER: u64 = 1 << 61;

/// The order of the fields is the order of destruction: pairs, then queues, then their memory.
pub(crate) struct VerbsLink {
    pub(super) connections: Peers<Result<Connection>>,
    /// Pairs in the error state. Destroying one could drop receives that it has taken from the shared queue.
    flushed: Vec<Connection>,
    pub(super) queues: Arc<dyn Queues>,
    pub(super) receives: Pool,
    pub(super) offered: Staging,
    pub(super) outgoing: Staging,
    budget: Budget,
    pub cache: Arc<Cache>,
    pub choice: Choice,
    settings: Settings,
    /// With the place of this link among the paths to a peer.
    control: Option<(Arc<Control>, usize)>,
    pub(super) tally: Arc<Tally>,
    pub(super) peer_of: BTreeMap<u32, usize>,
    pub(super) signals_left: usize,
    pub(super) polled: [ibv_wc; 16],
    /// Completions taken from the queue and not yet acted on.
    pub(super) backlog: VecDeque<ibv_wc>,
    broken: Vec<(usize, Error)>,
    pub(super) scratch: Scratch,
}

impl VerbsLink {
    /// Makes the queues and pools, for a job of `size` in which it may reach so many `peers`. It is one of
    /// the rank's `links`, and connects nothing until it is given the control channel.
    pub fn open(
        choice: Choice,
        size: usize,
        peers: usize,
        links: usize,
        settings: &Settings,
        tally: Arc<Tally>,
    ) -> Result<Self> {
        let (hca, device) = (&choice.hca, choice.hca.device());
        let kept = if hca.keeps_pages_across_fork() { settings.register_cache } else { 0 };
        let cache = Arc::new(Cache::new(Arc::new(Keys(hca.clone())), kept));
        let registrar: Arc<dyn Registrar> = cache.clone();
        let budget = Budget::new(hca.locked_limit(), links);
        let depth = settings.receive_queue.unwrap_or(budget.receives(peers));
        let depth = depth.min(device.max_srq_wr).min(device.max_cqe / 2);
        let sends = SEND_COMPLETIONS.min(device.max_cqe - depth);
        let queues = hca.clone().create_queues(depth + sends, depth);
        let mut link = Self {
            connections: Peers::new(size),
            flushed: Vec::new(),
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
            peer_of: BTreeMap::new(),
            signals_left: sends / 2,
            polled: Default::default(),
            backlog: VecDeque::new(),
            broken: Vec::new(),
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

    fn notify(control: &Option<(Arc<Control>, usize)>, peer: usize, subject: Subject, value: impl bytemuck::Pod) {
        control.iter().for_each(|(control, path)| control.send(peer, Notice::new(subject, *path as u64, value)));
    }

    /// The connection to a peer. The first call makes this end, and tells the peer its address.
    pub(super) fn connection(&mut self, peer: usize) -> Result<&mut Connection> {
        let Ok(made) = self.connections.get_or_make(peer, || {
            let made = self.budget.make(&self.cache, |shape| Connection::new(&self.queues, &self.choice, shape));
            if let Ok(connection) = &made {
                self.peer_of.insert(connection.number(), peer);
                Self::notify(&self.control, peer, Subject::QueuePair, connection.address);
            }
            let (hca, ordinal) = (&*self.choice.hca, self.peer_of.len() + 1);
            Ok::<_, std::convert::Infallible>(made.map_err(|cause| {
                let most = hca.device().max_qp;
                failure(
                    hca,
                    format_args!("create this rank's queue pair {ordinal} (all its users share {most})"),
                    &cause,
                )
            }))
        });
        made.as_mut().map_err(|error| error.clone())
    }

    /// Takes a step of connecting. An end sends only once the other has said that it can receive,
    /// since the other may be away computing for longer than the retries last.
    fn connect(&mut self, peer: usize, notice: &Notice) -> Result<()> {
        self.connection(peer)?;
        let Some(Ok(connection)) = self.connections.get_mut(peer) else { return Ok(()) };
        if notice.subject() == Some(Subject::Ready) {
            connection.ready[1] = true;
            return Ok(());
        }
        let connected = connection.connect(&notice.value(), &self.choice, &self.settings);
        connected.map_err(|cause| {
            let cure = "check that ZCOLL_DEVICE and ZCOLL_GID_INDEX pick one fabric on both";
            Error::Device(format!("{}; {cure}", self.failure(format_args!("connect to rank {peer}"), &cause)))
        })?;
        Self::notify(&self.control, peer, Subject::Ready, ());
        Ok(())
    }

    /// Puts a queue pair in the error state, and waits until the device has let go of all that was posted on it.
    pub(super) fn drain(&mut self, peer: usize, error: Error) {
        let Some(state @ Ok(_)) = self.connections.get_mut(peer) else { return };
        let Ok(mut connection) = std::mem::replace(state, Err(error.clone())) else { return };
        let (marker, deadline) = (MARKER | peer as u64, Instant::now() + FLUSH_WAIT);
        if connection.flush(marker).is_ok() {
            while !self.backlog.iter().any(|done| done.wr_id == marker)
                && Instant::now() < deadline
                && self.collect().is_ok()
            {}
        }
        let holds = std::mem::take(&mut connection.signalled);
        // Only destroying stops a pair that has not been seen to drain.
        self.flushed.extend(Some(connection).filter(|_| self.backlog.iter().any(|done| done.wr_id == marker)));
        self.signals_left += holds.len();
        for (_, hold) in holds {
            if let Hold::Slot(slot) = hold {
                self.outgoing.give(slot);
            }
        }
        self.broken.push((peer, error));
    }
}

impl Link for VerbsLink {
    fn abilities(&self) -> Abilities {
        let (at_once, rate) = (LONGEST_COPIED, self.choice.port.rate.max(1.0) * 1e9 / 8.0);
        Abilities { whole: FRAGMENT, at_once, longest: at_once, takes_runs: false, moves_memory: true, rate }
    }

    fn hear(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Notice { from, notice, .. } if notice.subject() != Some(Subject::Trial) => {
                self.connect(from, &notice)
            }
            _ => Ok(()),
        }
    }

    fn arm(&self, watch: Watch) -> bool {
        self.queues.arm().is_some_and(|channel| watch(channel, false))
    }

    fn remote(&mut self) -> Option<&mut dyn RemoteMemory> {
        Some(self)
    }

    /// Packets here are short, so they do not count.
    fn backlog(&mut self, peer: usize) -> Option<usize> {
        self.connection(peer).is_ok_and(|connection| connection.ready == [true; 2]).then_some(0)
    }

    #[inline(always)]
    fn try_send(&mut self, peer: usize, header: &Header, len: usize, fill: Fill) -> Result<bool> {
        self.send(peer, header, len, fill, false)
    }

    fn poll(&mut self, report: &mut dyn FnMut(Arrival)) -> Result<bool> {
        self.collect()?;
        let any = !self.backlog.is_empty() || !self.broken.is_empty();
        while let Some(done) = self.backlog.pop_front() {
            self.act_on(&done, report)?;
        }
        if !self.broken.is_empty() {
            self.broken.drain(..).for_each(|(peer, error)| report(Arrival::Broken { peer, error }));
        }
        Ok(any)
    }

    fn undelivered(&mut self, gone: &dyn Fn(usize) -> bool) -> usize {
        let mut requests = 0;
        for peer in self.connections.known().to_vec() {
            let Some(Ok(connection)) = self.connections.get(peer).filter(|_| !gone(peer)) else { continue };
            requests += connection.unsignalled + connection.signalled.len();
            if connection.unsignalled > 0 {
                // Only a later signalled request shows that unsignalled ones have arrived.
                let _ = self.send(peer, &Header::default(), 0, &mut |_| (), true);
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
