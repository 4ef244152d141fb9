//! The RC queue pair to one peer: its states, and the accounts of its send queue.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::Choice;
use super::budget::{Shape, WIDE};
use super::hca::{QueuePair, Queues};
use super::sys::*;
use super::unconfirmed::{Chain, Held, Unconfirmed};
use crate::settings::Settings;

/// A peer whose receive queue is empty is tried again after 0.96 ms, for ever: it may be computing.
/// A shorter pause has many senders flood the one that is behind.
const RNR_TIMER: u8 = 13;
const RNR_RETRY_FOR_EVER: u8 = 7;
const MOST_READS: usize = 16;
const HOP_LIMIT: u8 = 255;

/// How long a device may wait before it sends a lost packet again. Some firmware takes twice the timeout that is set.
pub(super) fn resend_time(settings: &Settings) -> Duration {
    Duration::from_nanos((2 * 4096) << settings.qp_timeout)
}

/// What a peer needs to connect to a queue pair.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Address {
    gid: [u8; 16],
    number: u32,
    sequence: u32,
    mtu: u32,
    max_message: u32,
    lid: u16,
    reads: u8,
    needs_route: u8,
}

/// Stands for a queue pair that has been destroyed.
struct Destroyed(u32);

impl QueuePair for Destroyed {
    fn number(&self) -> u32 {
        self.0
    }

    fn modify(&mut self, _: ibv_qp_attr, _: ibv_qp_attr_mask) -> io::Result<()> {
        Err(io::ErrorKind::NotFound.into())
    }

    unsafe fn post_send(&mut self, _: *mut ibv_send_wr) -> io::Result<()> {
        Err(io::ErrorKind::NotFound.into())
    }
}

pub(super) struct Connection {
    pair: Box<dyn QueuePair>,
    pub address: Address,
    pub shape: Shape,
    pub inline: usize,
    /// The most entries in a list.
    pub entries: usize,
    /// The longest work request that both ports take.
    pub max_message: usize,
    /// Whether this end, and whether the peer's end, can receive. Neither counts once it has failed.
    pub ready: [bool; 2],
    pub has_failed: bool,
    pub is_silenced: bool,
    /// Whether the device has said that it takes no more receives.
    pub is_drained: bool,
    depth: usize,
    /// Work requests not known to be complete. Those after the last signalled one are `unsignalled`.
    pub outstanding: usize,
    pub unsignalled: usize,
    pub unconfirmed: Unconfirmed,
    /// The chains that have completed.
    pub completions: u64,
    /// The blocks of the slots that are held.
    pub blocks: usize,
    /// How many receives had been posted for at the last check, and at how many checks before.
    pub idle: (u64, u32),
}

impl Connection {
    /// A queue pair in the INIT state.
    pub fn new(queues: &Arc<dyn Queues>, choice: &Choice, shape: Shape) -> io::Result<Self> {
        let (device, port) = (choice.hca.device(), &choice.port);
        let (depth, entries) = (shape.depth.min(device.max_qp_wr), shape.entries.min(device.max_sge));
        let mut max_inline_data = shape.inline;
        let (mut pair, inline) = loop {
            let (max_send_wr, max_send_sge) = (depth as u32, entries as u32);
            let mut capacity = ibv_qp_cap { max_send_wr, max_send_sge, max_inline_data, ..Default::default() };
            match queues.clone().create_pair(&mut capacity) {
                // No verb tells a device's limit on inline data.
                Err(cause) if cause.raw_os_error() != Some(libc::ENOMEM) && max_inline_data > 0 => max_inline_data /= 2,
                made => break (made?, capacity.max_inline_data.min(WIDE.inline)),
            }
        };
        let attributes = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            pkey_index: choice.pkey_index,
            port_num: port.number,
            qp_access_flags: IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
            ..Default::default()
        };
        pair.modify(attributes, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)?;
        let address = Address {
            gid: choice.gid.address.octets(),
            number: pair.number(),
            // A random start keeps out late packets of an earlier pair with the same number.
            sequence: fastrand::Rng::new().u32(..1 << 24),
            mtu: port.mtu as u32,
            max_message: port.max_message.min(1 << 30) as u32,
            lid: port.lid,
            reads: device.max_reads.min(MOST_READS) as u8,
            needs_route: port.needs_route.into(),
        };
        Ok(Self {
            pair,
            address,
            shape,
            inline: inline as usize,
            entries,
            max_message: 0,
            ready: [false; 2],
            has_failed: false,
            is_silenced: false,
            is_drained: false,
            depth,
            outstanding: 0,
            unsignalled: 0,
            unconfirmed: Unconfirmed::new(depth),
            completions: 0,
            blocks: 0,
            idle: (0, 0),
        })
    }

    pub fn number(&self) -> u32 {
        self.address.number
    }

    /// Goes through RTR to RTS, with the lesser of the two ends' limits. On RoCE that can take a second, and
    /// time out, while the peer's address is being resolved. It can then be tried again.
    pub fn connect(&mut self, peer: &Address, choice: &Choice, settings: &Settings) -> io::Result<()> {
        let own = self.address;
        let mut path = ibv_ah_attr {
            dlid: peer.lid,
            sl: settings.service_level as u8,
            port_num: choice.port.number,
            ..Default::default()
        };
        if own.needs_route | peer.needs_route != 0 || own.gid[..8] != peer.gid[..8] {
            path.is_global = 1;
            path.grh = ibv_global_route {
                dgid: ibv_gid { raw: peer.gid },
                flow_label: 0,
                sgid_index: choice.gid.index,
                hop_limit: HOP_LIMIT,
                traffic_class: choice.traffic_class(settings),
            };
        }
        let attributes = ibv_qp_attr {
            qp_state: IBV_QPS_RTR,
            ah_attr: path,
            path_mtu: (own.mtu.min(peer.mtu) / 128).ilog2(),
            dest_qp_num: peer.number,
            rq_psn: peer.sequence,
            max_dest_rd_atomic: own.reads.min(peer.reads),
            min_rnr_timer: RNR_TIMER,
            sq_psn: own.sequence,
            timeout: settings.qp_timeout as u8,
            retry_cnt: settings.qp_retries as u8,
            rnr_retry: RNR_RETRY_FOR_EVER,
            max_rd_atomic: own.reads.min(peer.reads),
            ..Default::default()
        };
        let to_receive = IBV_QP_AV
            | IBV_QP_PATH_MTU
            | IBV_QP_DEST_QPN
            | IBV_QP_RQ_PSN
            | IBV_QP_MAX_DEST_RD_ATOMIC
            | IBV_QP_MIN_RNR_TIMER;
        self.pair.modify(attributes, IBV_QP_STATE | to_receive)?;
        let to_send = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
        self.pair.modify(ibv_qp_attr { qp_state: IBV_QPS_RTS, ..attributes }, IBV_QP_STATE | to_send)?;
        self.max_message = own.max_message.min(peer.max_message) as usize;
        self.ready[0] = true;
        Ok(())
    }

    /// How many more work requests may be posted. One place is kept for [`flush`](Self::flush).
    #[inline]
    pub fn room(&self) -> usize {
        if self.ready == [true; 2] { self.depth - 1 - self.outstanding } else { 0 }
    }

    /// Whether the next request has to be signalled, so that the send queue empties.
    #[inline]
    pub fn is_due_a_signal(&self) -> bool {
        self.unsignalled + 1 >= self.depth / 8
    }

    /// Posts the requests as one chain, which takes so many of the peer's `receives`. The last is signalled if something is `held`.
    ///
    /// # Safety
    /// As for [`QueuePair::post_send`]. There is room for them all.
    #[inline]
    pub unsafe fn post(&mut self, requests: &mut [ibv_send_wr], receives: usize, held: Option<Held>) -> io::Result<()> {
        let (count, before) = (requests.len(), self.unconfirmed.posted);
        (self.outstanding, self.unsignalled) = (self.outstanding + count, self.unsignalled + count);
        self.unconfirmed.posted += receives as u64;
        if let Some(held) = held {
            requests[count - 1].send_flags |= IBV_SEND_SIGNALED;
            self.blocks += held.slot().map_or(0, |slot| slot.blocks());
            let (all, receives) = (std::mem::take(&mut self.unsignalled) as u32, before..self.unconfirmed.posted);
            self.unconfirmed.chains.push_back(Chain { requests: all, receives, held });
        }
        let first = requests.as_mut_ptr();
        // SAFETY: each link stays within the slice, and the caller vouches for the rest.
        unsafe {
            (1..count).for_each(|i| (*first.add(i - 1)).next = first.add(i));
            self.pair.post_send(first)
        }
    }

    /// Accounts for the completion of the oldest signalled chain.
    #[inline]
    pub fn complete(&mut self) -> Option<Chain> {
        let chain = self.unconfirmed.chains.pop_front()?;
        self.outstanding -= chain.requests as usize;
        self.blocks -= chain.held.slot().map_or(0, |slot| slot.blocks());
        (self.unconfirmed.confirmed, self.completions) = (chain.receives.end, self.completions + 1);
        Some(chain)
    }

    /// The last way to stop a pair that does not flush.
    pub fn destroy(&mut self) {
        self.pair = Box::new(Destroyed(self.number()));
    }

    pub fn stop(&mut self) -> io::Result<()> {
        self.pair.modify(ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() }, IBV_QP_STATE)
    }

    /// Posts, in the error state, a request whose completion shows that all before it have been flushed.
    pub fn flush(&mut self, id: u64) -> io::Result<()> {
        let mut marker =
            ibv_send_wr { wr_id: id, opcode: IBV_WR_SEND, send_flags: IBV_SEND_SIGNALED, ..Default::default() };
        // SAFETY: it names no memory.
        unsafe { self.pair.post_send(&mut marker) }
    }
}
