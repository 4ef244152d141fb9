//! Packets, reads and writes over the queue pairs.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::connection::{Connection, Hold};
use super::hca::{Keys, Queues, failure};
use super::sys::*;
use super::{Choice, Device, Pool, Slot, library};
use crate::counters::Tally;
use crate::error::{Error, Result};
use crate::memory::{Access, Registrar, heap};
use crate::settings::Settings;
use crate::sge::{Sge, VERBS_PACKET as CAPACITY};
use crate::transport::control::{Control, Notice, Subject};
use crate::transport::{Arrival, Fill, HEADER, Header, Link, Peers, unreachable};

/// The pools below come to 3 MiB, well within the usual locked-memory limit of 8.
const PACKET: usize = (HEADER + CAPACITY).next_multiple_of(64);
const PACKET_SLOTS: usize = 64;
/// A peer that is not receiving can hold up only this many of the packet slots.
const PACKETS_PER_PEER: usize = 16;
const STAGING_SLOT: usize = 128 << 10;
const OFFERED_SLOTS: usize = 8;
const PRIVATE_SLOTS: usize = 4;
/// The completion queue's room for sends. Half is kept for the flush of a broken queue pair.
const SEND_COMPLETIONS: usize = 2048;
const FLUSH_WAIT: Duration = Duration::from_secs(1);

/// A work request's id is a peer, or one of these with a slot or a peer in the low bits.
const RECEIVE: u64 = 1 << 62;
const MARKER: u64 = 1 << 61;

/// Longer lists make every entry of the send queue larger, for little gain.
pub(super) fn max_sge(device: &Device) -> usize {
    device.max_sge.min(32)
}

/// One read or write: a remote range, and which entries of a list it scatters to or gathers from.
pub(crate) struct Request {
    pub address: u64,
    pub key: u32,
    pub entries: Range<usize>,
}

/// What may be posted to a peer now.
pub(crate) struct Room {
    pub requests: usize,
    pub max_sge: usize,
    pub max_message: usize,
}

/// The order of the fields is the order of destruction: pairs, then queues, then their memory.
pub(crate) struct VerbsLink {
    connections: Peers<Result<Connection>>,
    /// Pairs in the error state. Destroying one could drop receives that it has taken from the shared queue.
    flushed: Vec<Connection>,
    queues: Arc<dyn Queues>,
    receives: Pool,
    packets: Pool,
    /// Staging that a peer reads or writes. It comes back only when the peer has acted.
    pub offered: Pool,
    /// Staging for this rank's own reads and writes. It always comes back, so the two pools cannot deadlock.
    pub private: Pool,
    pub registrar: Arc<dyn Registrar>,
    pub choice: Choice,
    settings: Settings,
    control: Option<Arc<Control>>,
    tally: Arc<Tally>,
    peer_of: HashMap<u32, usize>,
    signals_left: usize,
    /// Completions taken from the queue and not yet acted on.
    backlog: VecDeque<ibv_wc>,
    broken: Vec<(usize, Error)>,
    chain: Chain,
}

/// Room to build a chain in. Its pointers are used only while it is posted.
struct Chain(Vec<ibv_send_wr>);

// SAFETY: the pointers are written afresh before each use.
unsafe impl Send for Chain {}

impl VerbsLink {
    /// Makes the queues and pools. The link connects nothing until it is given the control channel.
    pub fn open(choice: Choice, size: usize, settings: &Settings, tally: Arc<Tally>) -> Result<Self> {
        let (hca, device) = (&choice.hca, choice.hca.device());
        let registrar: Arc<dyn Registrar> = Arc::new(Keys(hca.clone()));
        let depth = settings.receive_queue.min(device.max_srq_wr).min(device.max_cqe / 2);
        let sends = SEND_COMPLETIONS.min(device.max_cqe - depth);
        let queues = hca.clone().create_queues(depth + sends, depth);
        let mut link = Self {
            connections: Peers::new(size),
            flushed: Vec::new(),
            queues: queues.map_err(|cause| failure(&**hca, "create its queues", &cause))?,
            receives: Pool::new(&registrar, depth, PACKET, Access::Local)?,
            packets: Pool::new(&registrar, PACKET_SLOTS, PACKET, Access::Local)?,
            offered: Pool::new(&registrar, OFFERED_SLOTS, STAGING_SLOT, Access::Write)?,
            private: Pool::new(&registrar, PRIVATE_SLOTS, STAGING_SLOT, Access::Local)?,
            registrar,
            choice,
            settings: settings.clone(),
            control: None,
            tally,
            peer_of: HashMap::new(),
            signals_left: sends / 2,
            backlog: VecDeque::new(),
            broken: Vec::new(),
            chain: Chain(Vec::new()),
        };
        while let Some(slot) = link.receives.take() {
            link.post_receive(slot)?;
        }
        Ok(link)
    }

    pub fn attach(&mut self, control: Arc<Control>) {
        self.control = Some(control);
    }

    fn failure(&self, action: impl std::fmt::Display, cause: &io::Error) -> Error {
        failure(&*self.choice.hca, action, cause)
    }

    fn post_receive(&mut self, slot: Slot) -> Result<()> {
        let (addr, lkey) = (self.receives.address(&slot).expose_provenance() as u64, self.receives.keys().local_key());
        // SAFETY: the slot is given up until its completion, and the pool outlives the queues.
        let posted =
            unsafe { self.queues.post_receive(RECEIVE | slot.0 as u64, ibv_sge { addr, length: PACKET as u32, lkey }) };
        posted.map_err(|cause| self.failure("post a receive", &cause))
    }

    fn notify(control: &Option<Arc<Control>>, peer: usize, notice: Notice) {
        control.iter().for_each(|control| control.send(peer, notice));
    }

    /// The connection to a peer. The first call makes this end, and tells the peer its address.
    fn connection(&mut self, peer: usize) -> Result<&mut Connection> {
        let Ok(made) = self.connections.get_or_make(peer, || {
            let made = Connection::new(&self.queues, &self.choice);
            if let Ok(connection) = &made {
                self.peer_of.insert(connection.number(), peer);
                Self::notify(&self.control, peer, Notice::new(Subject::QueuePair, 0, connection.address));
            }
            Ok::<_, std::convert::Infallible>(
                made.map_err(|cause| failure(&*self.choice.hca, "create a queue pair", &cause)),
            )
        });
        made.as_mut().map_err(|error| error.clone())
    }

    /// Takes a step of connecting. An end sends only once the other has said that it can receive,
    /// since the other may be away computing for longer than the retries last.
    pub fn hear(&mut self, peer: usize, notice: &Notice) -> Result<()> {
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
        Self::notify(&self.control, peer, Notice::new(Subject::Ready, 0, ()));
        Ok(())
    }

    pub fn room(&mut self, peer: usize, reading: bool) -> Result<Room> {
        let device = self.choice.hca.device();
        let (max_sge, may_signal) =
            (max_sge(device).min(if reading { device.max_sge_rd } else { usize::MAX }), self.signals_left > 0);
        let connection = self.connection(peer)?;
        // Half of the send queue is kept for packets, which let the peer go on.
        let requests = if may_signal { connection.room() / 2 } else { 0 };
        Ok(Room { requests, max_sge, max_message: connection.max_message })
    }

    /// Whether this device can scatter a read at all.
    pub fn can_read(&self) -> bool {
        let device = self.choice.hca.device();
        device.max_reads > 0 && device.max_sge_rd > 0
    }

    /// Posts reads or writes within the [`room`](Self::room), as one chain.
    ///
    /// # Safety
    /// The memory in `list` stays valid and registered until `token` is reported, or the peer is
    /// reported broken, or it is severed.
    pub unsafe fn post(
        &mut self,
        peer: usize,
        reading: bool,
        requests: &[Request],
        list: &mut [Sge],
        token: u64,
    ) -> Result<()> {
        let (mut chain, entries) = (std::mem::take(&mut self.chain.0), list.as_mut_ptr().cast::<ibv_sge>());
        chain.clear();
        chain.extend(requests.iter().map(|request| {
            let mut posted = ibv_send_wr {
                wr_id: peer as u64,
                sg_list: entries.wrapping_add(request.entries.start),
                num_sge: request.entries.len() as i32,
                opcode: if reading { IBV_WR_RDMA_READ } else { IBV_WR_RDMA_WRITE },
                ..Default::default()
            };
            (posted.wr.rdma.remote_addr, posted.wr.rdma.rkey) = (request.address, request.key);
            posted
        }));
        // SAFETY: the caller vouches for the memory.
        let posted = unsafe { self.post_chain(peer, &mut chain, list.len(), Some(Hold::Token(token))) };
        self.chain.0 = chain;
        posted
    }

    unsafe fn post_chain(
        &mut self,
        peer: usize,
        chain: &mut [ibv_send_wr],
        entries: usize,
        hold: Option<Hold>,
    ) -> Result<()> {
        self.tally.work_requests.add(chain.len());
        self.tally.entries.add(entries);
        self.signals_left -= usize::from(hold.is_some());
        // SAFETY: the caller's promise.
        unsafe { self.connection(peer)?.post(chain, hold) }.map_err(|cause| {
            // Part of the chain may have been taken, so the pair has to be stopped.
            let error = self.failure("post a work request", &cause);
            self.sever(peer, error.clone());
            error
        })
    }

    fn send(&mut self, peer: usize, header: &Header, len: usize, fill: Fill, signal: bool) -> Result<bool> {
        let may_signal = self.signals_left > 0;
        let connection = self.connection(peer)?;
        let (inline, signal) = (HEADER + len <= connection.inline, signal || connection.is_due_a_signal());
        if connection.room() == 0 || !may_signal || (!inline && connection.packets == PACKETS_PER_PEER) {
            return Ok(false);
        }
        let mut on_stack = [0; 256];
        let (packet, hold) = if inline {
            (&mut on_stack[..HEADER + len], signal.then_some(Hold::Nothing))
        } else {
            let Some(slot) = self.packets.take() else { return Ok(false) };
            assert!(len <= CAPACITY);
            // SAFETY: the slot is long enough, and ours until it is posted.
            (
                unsafe { std::slice::from_raw_parts_mut(self.packets.address(&slot), HEADER + len) },
                Some(Hold::Packet(slot)),
            )
        };
        packet[..HEADER].copy_from_slice(bytemuck::bytes_of(header));
        fill(&mut packet[HEADER..]);
        let addr = packet.as_ptr().expose_provenance() as u64;
        let mut entry = ibv_sge { addr, length: packet.len() as u32, lkey: self.packets.keys().local_key() };
        let send_flags = if inline { IBV_SEND_INLINE } else { 0 };
        let request = ibv_send_wr {
            wr_id: peer as u64,
            sg_list: &mut entry,
            num_sge: 1,
            opcode: IBV_WR_SEND,
            send_flags,
            ..Default::default()
        };
        // SAFETY: inline bytes are copied during the call, and a slot is held until its completion.
        unsafe { self.post_chain(peer, &mut [request], 1, hold) }.map(|()| true)
    }

    /// Moves completions into the backlog.
    fn collect(&mut self) -> Result<()> {
        let mut completions = [ibv_wc::default(); 16];
        let got = self.queues.poll(&mut completions).map_err(|cause| self.failure("poll", &cause))?;
        self.backlog.extend(&completions[..got]);
        Ok(())
    }

    /// Ends the connection to a peer. When this returns, the device touches no memory on its behalf.
    pub fn sever(&mut self, peer: usize, error: Error) {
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
            if let Hold::Packet(slot) = hold {
                self.packets.give(slot);
            }
        }
        self.broken.push((peer, error));
    }

    fn act_on(&mut self, done: &ibv_wc, report: &mut dyn FnMut(Arrival)) -> Result<()> {
        let good = done.status == IBV_WC_SUCCESS;
        let peer = if done.wr_id & RECEIVE == 0 {
            Some((done.wr_id & !MARKER) as usize)
        } else {
            self.peer_of.get(&done.qp_num).copied()
        };
        if done.wr_id & RECEIVE != 0 {
            let slot = Slot((done.wr_id & !RECEIVE) as usize);
            if let Some(peer) = peer.filter(|_| good && done.byte_len as usize >= HEADER) {
                // SAFETY: the device has finished with the slot, and wrote this many bytes of it.
                let packet =
                    unsafe { std::slice::from_raw_parts(self.receives.address(&slot), done.byte_len as usize) };
                let header: Header = bytemuck::pod_read_unaligned(&packet[..HEADER]);
                if header.kind != 0 {
                    report(Arrival::Packet { peer, header, payload: &packet[HEADER..] });
                }
            }
            self.post_receive(slot)?;
        } else if good && let Some(Ok(connection)) = peer.and_then(|peer| self.connections.get_mut(peer)) {
            self.signals_left += 1;
            match connection.complete() {
                Hold::Nothing => {}
                Hold::Packet(slot) => self.packets.give(slot),
                Hold::Token(token) => report(Arrival::Moved { token }),
            }
        }
        if let Some(peer) = peer.filter(|_| !good) {
            let device = &self.choice.hca.device().name;
            let why =
                format!("{device} reports \"{}\"; check the fabric with `zcoll check`", library::describe(done.status));
            self.sever(peer, unreachable(peer, why));
        }
        Ok(())
    }
}

impl Link for VerbsLink {
    fn capacity(&self) -> usize {
        CAPACITY
    }

    fn try_send(&mut self, peer: usize, header: &Header, len: usize, fill: Fill) -> Result<bool> {
        self.send(peer, header, len, fill, false)
    }

    fn poll(&mut self, report: &mut dyn FnMut(Arrival)) -> Result<bool> {
        self.collect()?;
        let any = !self.backlog.is_empty() || !self.broken.is_empty();
        while let Some(done) = self.backlog.pop_front() {
            self.act_on(&done, report)?;
        }
        self.broken.drain(..).for_each(|(peer, error)| report(Arrival::Broken { peer, error }));
        Ok(any)
    }

    fn is_delivered(&mut self, gone: &dyn Fn(usize) -> bool) -> bool {
        let mut delivered = true;
        for peer in self.connections.known().to_vec() {
            let Some(Ok(connection)) = self.connections.get(peer).filter(|_| !gone(peer)) else { continue };
            delivered &= connection.unsignalled == 0 && connection.signalled.is_empty();
            if connection.unsignalled > 0 {
                // Only a later signalled request shows that unsignalled ones have arrived.
                let _ = self.send(peer, &Header::default(), 0, &mut |_| (), true);
            }
        }
        delivered
    }
}

impl Drop for VerbsLink {
    fn drop(&mut self) {
        heap::forget(&self.registrar);
    }
}
