//! The mock's state, and its rules. Every poll, by any device, moves the whole fabric on a tick.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io;
use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;

use super::super::Gid;
use super::super::hca::Alarm;
use super::super::sys::*;
use super::faults::{Faults, Loss};
use super::profile::{self, PAGE};
use super::{Config, lid, mtu};

/// A work request as tests see it.
#[derive(Clone, Debug)]
pub(crate) struct Posted {
    pub device: usize,
    pub is_inline: bool,
    pub is_signalled: bool,
    /// Whether it takes a receive at the peer, and so completes there too.
    pub is_received: bool,
    /// Whether it ends its chain.
    pub rings_doorbell: bool,
    pub entries: Vec<Range<usize>>,
    /// For a read or a write.
    pub remote: Option<Range<usize>>,
}

pub(super) struct MockRegion {
    device: usize,
    pub addresses: Range<usize>,
    pub access: ibv_access_flags,
}

#[derive(Default)]
pub(super) struct SharedState {
    pub device: usize,
    pub alarms: Vec<Alarm>,
    completions: VecDeque<(ibv_wc, usize)>,
    receives: VecDeque<(u64, ibv_sge)>,
    capacity: (usize, usize),
}

#[derive(Default)]
pub(super) struct PairState {
    device: usize,
    queues: usize,
    pinned: usize,
    pkey: u16,
    capacity: ibv_qp_cap,
    state: ibv_qp_state,
    /// The attributes of RTR and of RTS.
    receiving: ibv_qp_attr,
    sending: ibv_qp_attr,
    queue: VecDeque<Work>,
    /// Places in the send queue. They come free only when a later completion is polled.
    taken: usize,
    unreported: usize,
}

struct Work {
    id: u64,
    opcode: ibv_wr_opcode,
    signalled: bool,
    entries: Vec<ibv_sge>,
    inline: Option<Vec<u8>>,
    remote: (u64, u32),
    immediate: u32,
    due: u64,
    loss: Option<Loss>,
}

/// A write that has been acknowledged, and whose bytes are not yet in place.
pub(super) struct Unplaced {
    /// The queue pair that took it, and the region's local key.
    pair: u32,
    pub key: u32,
    to: &'static mut [u8],
    bytes: Vec<u8>,
    due: u64,
}

pub(super) struct Wire {
    pub config: Config,
    pub regions: HashMap<u32, MockRegion>,
    pub pairs: BTreeMap<u32, PairState>,
    pub members: slab::Slab<super::datagrams::Member>,
    pub queues: slab::Slab<SharedState>,
    pub log: Vec<Posted>,
    pub violations: Vec<String>,
    pub not_ready: usize,
    pub faults: Faults,
    unplaced: Vec<Unplaced>,
    /// Requests that are still on their way, though their queue pairs have given up: each with its sender's state.
    late: Vec<(u32, PairState, Work)>,
    /// The completions of receives that have been filled and acknowledged: when each is due, and for which queues.
    completing: VecDeque<(u64, usize, ibv_wc)>,
    /// The queue pairs in the error state that have yet to be reported as drained, with their queues.
    draining: Vec<(u32, usize)>,
    pub held: bool,
    pub is_starting: bool,
    names: u32,
    now: u64,
    pub rng: fastrand::Rng,
}

pub(super) fn range(entry: &ibv_sge) -> Range<usize> {
    entry.addr as usize..entry.addr as usize + entry.length as usize
}

/// The bytes of the pages that these addresses touch.
fn pages(addresses: &Range<usize>) -> usize {
    addresses.end.next_multiple_of(PAGE) - addresses.start / PAGE * PAGE
}

fn is_send(opcode: ibv_wr_opcode) -> bool {
    matches!(opcode, IBV_WR_SEND | IBV_WR_SEND_WITH_IMM)
}

fn has_immediate(opcode: ibv_wr_opcode) -> bool {
    matches!(opcode, IBV_WR_SEND_WITH_IMM | IBV_WR_RDMA_WRITE_WITH_IMM)
}

/// # Safety
/// The memory is valid, as the poster of a work request promises and its keys show.
unsafe fn bytes<'a>(addresses: Range<usize>) -> &'a mut [u8] {
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts_mut(with_exposed_provenance_mut(addresses.start), addresses.len()) }
}

impl Wire {
    pub fn new(config: Config) -> Self {
        let (regions, pairs, members, queues, log, violations) = Default::default();
        let rng = fastrand::Rng::with_seed(config.seed);
        Self {
            config,
            regions,
            pairs,
            members,
            queues,
            log,
            violations,
            not_ready: 0,
            faults: Faults::default(),
            unplaced: Vec::new(),
            late: Vec::new(),
            completing: VecDeque::new(),
            draining: Vec::new(),
            held: false,
            is_starting: false,
            names: 0,
            now: 0,
            rng,
        }
    }

    /// Records and refuses the first rule that is broken.
    pub fn require(&mut self, rules: &[(bool, &str)]) -> io::Result<()> {
        let Some((_, what)) = rules.iter().find(|rule| !rule.0) else { return Ok(()) };
        self.violations.push((*what).into());
        Err(io::Error::from_raw_os_error(libc::EINVAL))
    }

    pub fn register(&mut self, device: usize, addresses: Range<usize>, access: ibv_access_flags) -> io::Result<u32> {
        let may_write = access & IBV_ACCESS_REMOTE_WRITE == 0 || access & IBV_ACCESS_LOCAL_WRITE != 0;
        self.require(&[(may_write, "remote write without local write"), (!addresses.is_empty(), "an empty region")])?;
        if access & IBV_ACCESS_RELAXED_ORDERING != 0 && !self.config.knows_relaxed_ordering {
            return Err(io::Error::from_raw_os_error(libc::EINVAL));
        }
        self.pin(device, pages(&addresses), 0)?;
        self.names += 1;
        self.regions.insert(self.names, MockRegion { device, addresses, access });
        Ok(self.names)
    }

    pub fn gids(&self, device: usize) -> Vec<Gid> {
        self.config.gids(device, self.faults.flaps.get(&device).copied().unwrap_or(0))
    }

    /// Puts the bytes of some writes in their places, after those that came before them on their queue pairs.
    pub fn place(&mut self, is_due: impl Fn(&Unplaced) -> bool) {
        while let Some(last) = self.unplaced.iter().rposition(&is_due) {
            let pair = self.unplaced[last].pair;
            self.unplaced.extract_if(..=last, |it| it.pair == pair).for_each(|it| it.to.copy_from_slice(&it.bytes));
        }
    }

    fn set_state(&mut self, number: u32, state: ibv_qp_state) {
        let pair = self.pairs.get_mut(&number).expect("it exists");
        if std::mem::replace(&mut pair.state, state) != state && state == IBV_QPS_ERR {
            self.draining.push((number, pair.queues));
            self.place(|write| write.pair == number);
            self.complete_receives();
        }
    }

    /// A queue pair is drained once all its receives have completed.
    fn complete_receives(&mut self) {
        while let Some(&(_, queues, done)) = self.completing.front().filter(|receive| receive.0 <= self.now) {
            self.completing.pop_front();
            self.complete(queues, done, 0);
        }
        let is_drained = |pair: &mut (u32, usize)| self.completing.iter().all(|receive| receive.2.qp_num != pair.0);
        for (number, queues) in self.draining.extract_if(.., is_drained) {
            self.queues[queues].alarms.push(Alarm::Drained(number));
        }
    }

    pub fn destroy_pair(&mut self, number: u32) {
        self.place(|write| write.pair == number);
        self.pairs.remove(&number);
        self.completing.retain(|receive| receive.2.qp_num != number);
        self.draining.retain(|pair| pair.0 != number);
    }

    fn queues_of(&self, device: usize) -> impl Iterator<Item = &SharedState> {
        self.queues.iter().map(|(_, queues)| queues).filter(move |queues| queues.device == device)
    }

    fn pairs_of(&self, device: usize) -> impl Iterator<Item = &PairState> {
        self.pairs.values().filter(move |pair| pair.device == device)
    }

    /// The bytes that a device's registrations and queues pin, but for doorbell records.
    pub fn pinned(&self, device: usize) -> usize {
        let regions = self.regions.values().filter(|region| region.device == device);
        let queues = self.queues_of(device).map(|queues| profile::shared_queues(queues.capacity.0, queues.capacity.1));
        let pairs = self.pairs_of(device).map(|pair| pair.pinned);
        regions.map(|region| pages(&region.addresses)).chain(queues).chain(pairs).sum()
    }

    /// Fails as the kernel does if there is no room for these bytes, and the doorbells of so many more queues.
    fn pin(&self, device: usize, bytes: usize, queues: usize) -> io::Result<()> {
        let queues = queues + 2 * self.queues_of(device).count() + self.pairs_of(device).count();
        let fits = self.pinned(device) + profile::doorbells(queues) + bytes <= self.config.locked_memory;
        if fits { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::ENOMEM)) }
    }

    pub fn create_queues(&mut self, device: usize, completions: usize, receives: usize) -> io::Result<usize> {
        let most = (self.config.profile)(device).max_srq_wr;
        self.require(&[((1..=most).contains(&receives), "a shared receive queue that the device lacks")])?;
        self.pin(device, profile::shared_queues(completions, receives), 2)?;
        Ok(self.queues.insert(SharedState { device, capacity: (completions, receives), ..Default::default() }))
    }

    pub fn create_pair(&mut self, queues: usize, capacity: &mut ibv_qp_cap) -> io::Result<u32> {
        let device = self.queues[queues].device;
        let limits = (self.config.profile)(device);
        self.require(&[(limits.transport == IBV_TRANSPORT_IB, "an RC queue pair that the device lacks")])?;
        if capacity.max_inline_data > limits.max_inline || capacity.max_send_sge as usize > limits.max_sge {
            return Err(io::Error::from_raw_os_error(libc::EINVAL));
        } else if self.pairs_of(device).count() == self.config.max_qp {
            return Err(io::Error::from_raw_os_error(libc::ENOMEM));
        }
        let pinned = profile::send_queue(capacity);
        capacity.max_inline_data = capacity.max_inline_data.min(limits.max_inline);
        self.pin(device, pinned, 1)?;
        self.names += 1;
        self.pairs.insert(self.names, PairState { device, queues, pinned, capacity: *capacity, ..Default::default() });
        Ok(self.names)
    }

    pub fn modify(&mut self, number: u32, to: &ibv_qp_attr, mask: ibv_qp_attr_mask) -> io::Result<()> {
        let PairState { device, state, .. } = self.pairs[&number];
        let (path, ethernet) = (&to.ah_attr, self.config.is_ethernet(device));
        let (max_reads, pkeys) = ((self.config.profile)(device).max_reads, (self.config.pkeys)(device));
        let pkey = pkeys.get(usize::from(to.pkey_index)).copied().unwrap_or(0);
        let needs = |attributes: &[ibv_qp_attr_mask]| {
            (mask == attributes.iter().fold(IBV_QP_STATE, |all, one| all | one), "the wrong attributes")
        };
        if to.qp_state == IBV_QPS_RTR && ethernet {
            // The port may have changed since the caller looked, so that breaks no rule.
            let has_moved = self.faults.flaps.contains_key(&device)
                && self.gids(device).iter().all(|gid| gid.index != path.grh.sgid_index);
            if has_moved || self.faults.timeouts > 0 {
                self.faults.timeouts -= usize::from(!has_moved);
                return Err(io::Error::from_raw_os_error(if has_moved { libc::ENODATA } else { libc::ETIMEDOUT }));
            }
        }
        let source = self.gids(device).into_iter().find(|gid| gid.index == path.grh.sgid_index);
        match (state, to.qp_state) {
            (_, IBV_QPS_ERR) => self.require(&[needs(&[])]),
            (IBV_QPS_RESET, IBV_QPS_INIT) => self.require(&[
                needs(&[IBV_QP_PKEY_INDEX, IBV_QP_PORT, IBV_QP_ACCESS_FLAGS]),
                (to.port_num == 2, "a port that is down"),
                (pkey != 0, "no such partition"),
            ]),
            (IBV_QPS_INIT, IBV_QPS_RTR) => self.require(&[
                needs(&[
                    IBV_QP_AV,
                    IBV_QP_PATH_MTU,
                    IBV_QP_DEST_QPN,
                    IBV_QP_RQ_PSN,
                    IBV_QP_MAX_DEST_RD_ATOMIC,
                    IBV_QP_MIN_RNR_TIMER,
                ]),
                (path.port_num == 2, "a path from another port"),
                (!ethernet || (path.is_global == 1 && path.grh.hop_limit > 1), "RoCE without a global route"),
                (!ethernet || source.is_some_and(|gid| gid.roce_v2 && !gid.is_link_local()), "a GID that routers drop"),
                (path.grh.traffic_class == if ethernet { 106 } else { 0 }, "a traffic class with no lossless queue"),
                ((IBV_MTU_256..=mtu(device)).contains(&to.path_mtu), "an MTU that the port lacks"),
                (to.max_dest_rd_atomic <= max_reads && to.rq_psn < 1 << 24, "a value out of range"),
            ]),
            (IBV_QPS_RTR, IBV_QPS_RTS) => self.require(&[
                needs(&[IBV_QP_SQ_PSN, IBV_QP_TIMEOUT, IBV_QP_RETRY_CNT, IBV_QP_RNR_RETRY, IBV_QP_MAX_QP_RD_ATOMIC]),
                (to.max_rd_atomic <= max_reads && to.retry_cnt <= 7 && to.timeout < 32, "a value out of range"),
            ]),
            _ => self.require(&[(false, "a change of state that does not exist")]),
        }?;
        self.set_state(number, to.qp_state);
        let pair = self.pairs.get_mut(&number).expect("it was just looked at");
        match to.qp_state {
            IBV_QPS_INIT => pair.pkey = pkey,
            IBV_QPS_RTR => pair.receiving = *to,
            IBV_QPS_RTS => pair.sending = *to,
            _ => {}
        }
        Ok(())
    }

    pub fn post_receive(&mut self, key: usize, id: u64, entry: ibv_sge) -> io::Result<()> {
        let queues = &self.queues[key];
        self.require(&[(queues.receives.len() < queues.capacity.1, "a full receive queue")])?;
        self.queues[key].receives.push_back((id, entry));
        Ok(())
    }

    /// # Safety
    /// The request's list is valid, and for an inline send so is the memory in it.
    pub unsafe fn post_send(&mut self, number: u32, request: &ibv_send_wr) -> io::Result<()> {
        // SAFETY: the caller's promise. Any bits are valid in the union's fields.
        let (entries, rdma, immediate): (Vec<_>, _, _) = unsafe {
            let entries = (0..request.num_sge as usize).map(|i| *request.sg_list.add(i));
            (entries.collect(), request.wr.rdma, request.__bindgen_anon_1.imm_data)
        };
        let PairState { device, capacity, state, taken, .. } = self.pairs[&number];
        let (len, is_inline) = (
            entries.iter().map(|entry| entry.length as usize).sum::<usize>(),
            request.send_flags & IBV_SEND_INLINE != 0,
        );
        self.require(&[
            (matches!(state, IBV_QPS_RTS | IBV_QPS_ERR), "a send before RTS"),
            (taken < capacity.max_send_wr as usize, "a full send queue"),
            (entries.len() <= capacity.max_send_sge as usize, "too many entries"),
            (entries.iter().all(|entry| entry.length > 0), "an empty entry"),
            (len <= self.config.max_message, "a message that is too long"),
            (!is_inline || len <= capacity.max_inline_data as usize, "too much inline data"),
        ])?;
        let remote =
            (!is_send(request.opcode) && len > 0).then(|| rdma.remote_addr as usize..rdma.remote_addr as usize + len);
        let (is_signalled, rings_doorbell) = (request.send_flags & IBV_SEND_SIGNALED != 0, request.next.is_null());
        self.log.extend((!self.is_starting).then(|| Posted {
            device,
            is_inline,
            is_signalled,
            is_received: is_send(request.opcode) || has_immediate(request.opcode),
            rings_doorbell,
            entries: entries.iter().map(range).collect(),
            remote,
        }));
        // SAFETY: the caller's promise.
        let inline =
            is_inline.then(|| entries.iter().flat_map(|entry| unsafe { bytes(range(entry)) }.to_vec()).collect());
        let loss = (!self.is_starting).then(|| self.faults.next_loss()).flatten();
        let (signalled, due) = (is_signalled, self.now + self.rng.u64(1..=self.config.delay));
        let pair = self.pairs.get_mut(&number).expect("it was just looked at");
        pair.taken += 1;
        let (id, opcode, remote) = (request.wr_id, request.opcode, (rdma.remote_addr, rdma.rkey));
        pair.queue.push_back(Work { id, opcode, signalled, entries, inline, remote, immediate, due, loss });
        Ok(())
    }

    pub fn poll(&mut self, queues: usize, out: &mut [ibv_wc]) -> usize {
        self.now += u64::from(!self.held);
        let now = self.now;
        self.place(|write| write.due <= now);
        for (number, sender, mut work) in Vec::from_iter(self.late.extract_if(.., |late| late.2.due <= now)) {
            let _ = self.execute(number, &sender, &mut work);
        }
        for number in self.pairs.keys().copied().collect::<Vec<_>>() {
            while self.execute_next(number) {}
        }
        self.complete_receives();
        let queue = &mut self.queues[queues].completions;
        let count = out.len().min(queue.len());
        for (slot, (completion, freed)) in out.iter_mut().zip(queue.drain(..count)) {
            *slot = completion;
            self.pairs.entry(completion.qp_num).and_modify(|pair| pair.taken -= freed);
        }
        count
    }

    /// Carries out a pair's oldest request if it is due, and returns whether it did.
    fn execute_next(&mut self, number: u32) -> bool {
        let Some(mut work) = self.pairs.get_mut(&number).and_then(|pair| pair.queue.pop_front()) else { return false };
        let sender = PairState { queue: VecDeque::new(), ..self.pairs[&number] };
        let far = self.pairs.get(&sender.receiving.dest_qp_num).map(|pair| pair.device);
        let is_cut = far.into_iter().chain([sender.device]).any(|device| self.faults.cut.contains(&device));
        let outcome = match (sender.state, work.loss) {
            (IBV_QPS_ERR, _) => Some(IBV_WC_WR_FLUSH_ERR),
            _ if work.due > self.now || is_cut => None,
            (_, None) => self.execute(number, &sender, &mut work).unwrap_or_else(Some),
            (_, Some(loss)) => {
                self.lose(number, sender, &work, loss);
                Some(IBV_WC_RETRY_EXC_ERR)
            }
        };
        let pair = self.pairs.get_mut(&number).expect("it was just looked at");
        let Some(status) = outcome else {
            pair.queue.push_front(work);
            return false;
        };
        pair.unreported += 1;
        if work.signalled || status != IBV_WC_SUCCESS {
            let (queues, freed) = (pair.queues, std::mem::take(&mut pair.unreported));
            self.complete(queues, ibv_wc { wr_id: work.id, status, qp_num: number, ..Default::default() }, freed);
        }
        if status != IBV_WC_SUCCESS {
            self.set_state(number, IBV_QPS_ERR);
        }
        true
    }

    /// Lets the packets of a request that has failed go their way. Only those of a send or a write do anything.
    fn lose(&mut self, number: u32, sender: PairState, work: &Work, loss: Loss) {
        if loss != Loss::Dropped && work.opcode != IBV_WR_RDMA_READ {
            let mut read =
                |entry| self.reach(sender.device, ibv_sge::clone(entry).lkey, range(entry), 0).unwrap().to_vec();
            let inline = work.inline.clone().or_else(|| Some(work.entries.iter().flat_map(&mut read).collect()));
            let due = self.now + if loss == Loss::Late { self.rng.u64(..200 * self.config.delay) } else { 0 };
            self.late.push((number, sender, Work { inline, due, entries: work.entries.clone(), ..*work }));
        }
    }

    fn complete(&mut self, queues: usize, completion: ibv_wc, freed: usize) {
        let queues = &mut self.queues[queues];
        queues.completions.push_back((completion, freed));
        let fits = queues.completions.len() <= queues.capacity.0;
        let _ = self.require(&[(fits, "an overrun of the completion queue")]);
    }

    /// The memory at these addresses, if the key covers it with this access.
    pub fn reach(
        &mut self,
        device: usize,
        key: u32,
        addresses: Range<usize>,
        access: ibv_access_flags,
    ) -> Result<&'static mut [u8], ibv_wc_status> {
        let is_remote = access & (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE) != 0;
        // The specification has a responder check neither the key nor the address of an empty read or write.
        if is_remote && addresses.is_empty() {
            return Ok(&mut []);
        }
        let region = self.regions.get(&if is_remote { !key } else { key }).filter(|region| region.device == device);
        let rules = [
            (region.is_some(), if is_remote { "a bad remote key" } else { "a bad local key" }),
            (
                region.is_some_and(|region| {
                    region.addresses.start <= addresses.start && addresses.end <= region.addresses.end
                }),
                "a range outside its region",
            ),
            (region.is_some_and(|region| region.access & access == access), "an access that was not granted"),
        ];
        self.require(&rules).map_err(|_| if is_remote { IBV_WC_REM_ACCESS_ERR } else { IBV_WC_LOC_PROT_ERR })?;
        // SAFETY: the memory is registered, and the fabric is locked.
        Ok(unsafe { bytes(addresses) })
    }

    /// `None` if the receiver is not ready.
    fn execute(
        &mut self,
        number: u32,
        sender: &PairState,
        work: &mut Work,
    ) -> Result<Option<ibv_wc_status>, ibv_wc_status> {
        let &PairState { device, pkey, receiving: ours, sending, .. } = sender;
        let is_cut = |far| self.faults.unplugged.contains(&device) || self.faults.unplugged.contains(&far);
        let hears = |peer: &&PairState| {
            let is_joined = (self.config.fabric)(peer.device) == (self.config.fabric)(device);
            // Both have to be in one partition, and one of them a full member.
            let shares_partition = (peer.pkey ^ pkey) & 0x7fff == 0 && (peer.pkey | pkey) & 0x8000 != 0;
            is_joined && shares_partition && peer.state != IBV_QPS_ERR && !is_cut(peer.device)
        };
        let peer = self.pairs.get(&ours.dest_qp_num).filter(hears);
        let &PairState { device: far, queues, receiving: theirs, state, .. } = peer.ok_or(IBV_WC_RETRY_EXC_ERR)?;
        // SAFETY: any bytes are a GID.
        let by_gid = self.gids(far).iter().any(|gid| gid.address.octets() == unsafe { ours.ah_attr.grh.dgid.raw });
        self.require(&[
            (state >= IBV_QPS_RTR, "a send to a pair that cannot receive yet"),
            (self.config.is_ethernet(device) == self.config.is_ethernet(far), "a path between InfiniBand and RoCE"),
            (if self.config.is_ethernet(far) { by_gid } else { ours.ah_attr.dlid == lid(far) }, "the wrong address"),
            (theirs.dest_qp_num == number && theirs.rq_psn == sending.sq_psn, "pairs that do not match"),
            (theirs.path_mtu == ours.path_mtu, "two MTUs on one path"),
            (sending.max_rd_atomic <= theirs.max_dest_rd_atomic, "more reads than the responder takes"),
        ])
        .map_err(|_| IBV_WC_RETRY_EXC_ERR)?;

        let (is_read, len) =
            (work.opcode == IBV_WR_RDMA_READ, work.entries.iter().map(|entry| entry.length as usize).sum::<usize>());
        let mut inline = work.inline.clone();
        let local_access = if is_read { IBV_ACCESS_LOCAL_WRITE } else { 0 };
        let local = match &mut inline {
            Some(bytes) => vec![bytes.as_mut_slice()],
            None => work
                .entries
                .iter()
                .map(|entry| self.reach(device, entry.lkey, range(entry), local_access))
                .collect::<Result<_, _>>()?,
        };
        let is_received = is_send(work.opcode) || has_immediate(work.opcode);
        let receive = is_received.then(|| self.queues[queues].receives.pop_front()).flatten();
        if is_received && receive.is_none() {
            (self.not_ready, work.due) = (self.not_ready + 1, self.now + profile::pause(theirs.min_rnr_timer));
            return if sending.rnr_retry == 7 { Ok(None) } else { Err(IBV_WC_RNR_RETRY_EXC_ERR) };
        }
        let mut remote = if let Some((_, entry)) = receive.filter(|_| is_send(work.opcode)) {
            self.require(&[(len <= entry.length as usize, "a send longer than its receive")])
                .map_err(|_| IBV_WC_REM_INV_REQ_ERR)?;
            self.reach(far, entry.lkey, range(&entry), IBV_ACCESS_LOCAL_WRITE)?
        } else {
            let (start, access) =
                (work.remote.0 as usize, if is_read { IBV_ACCESS_REMOTE_READ } else { IBV_ACCESS_REMOTE_WRITE });
            self.reach(far, work.remote.1, start..start + len, access)?
        };
        if !is_received && !is_read && len > 0 {
            let (pair, due) = (ours.dest_qp_num, self.now + self.rng.u64(..=self.config.placing));
            if self
                .faults
                .dies_at_write
                .take_if(|(device, left)| *device == far && (*left -= 1, *left == 0).1)
                .is_some()
            {
                self.unplaced.retain(|write| write.pair != pair);
                self.raise(far, Alarm::Device);
            } else {
                self.unplaced.push(Unplaced { pair, key: !work.remote.1, to: remote, bytes: local.concat(), due });
            }
            return Ok(Some(IBV_WC_SUCCESS));
        }
        // A read, and the completion of a receive, come after the bytes of earlier writes.
        self.place(|write| write.pair == ours.dest_qp_num);
        for piece in local {
            let there = remote.split_off_mut(..piece.len()).expect("the lengths were checked");
            if is_read { piece.copy_from_slice(there) } else { there.copy_from_slice(piece) }
        }
        if let Some((wr_id, _)) = receive {
            let mut done = ibv_wc { wr_id, byte_len: len as u32, qp_num: ours.dest_qp_num, ..Default::default() };
            done.opcode = if is_send(work.opcode) { IBV_WC_RECV } else { IBV_WC_RECV_RDMA_WITH_IMM };
            // Without the flag, hardware leaves whatever it likes in the field.
            (done.wc_flags, done.__bindgen_anon_1.imm_data) =
                if has_immediate(work.opcode) { (IBV_WC_WITH_IMM, work.immediate) } else { (0, self.rng.u32(..2)) };
            self.completing.push_back((self.now + self.config.completing, queues, done));
            self.complete_receives();
        }
        Ok(Some(IBV_WC_SUCCESS))
    }
}
