//! What the completion queue reports, and keeping the receive queue full.

use super::link::{MARKER, RECEIVE};
use super::sys::*;
use super::{Slot, VerbsLink, library};
use crate::error::Result;
use crate::transport::{Arrival, HEADER, Header, Hold, RemoteMemory, unreachable};

impl VerbsLink {
    pub(super) fn post_receive(&mut self, slot: Slot) -> Result<()> {
        let (addr, lkey) = (self.receives.address(&slot).expose_provenance() as u64, self.receives.keys().local_key());
        let entry = ibv_sge { addr, length: self.receives.slot_len() as u32, lkey };
        // SAFETY: the slot is given up until its completion, and the pool outlives the queues.
        let posted = unsafe { self.queues.post_receive(RECEIVE | slot.0 as u64, entry) };
        posted.map_err(|cause| self.failure("post a receive", &cause))
    }

    /// Moves completions into the backlog.
    #[inline]
    pub(super) fn collect(&mut self) -> Result<()> {
        let got = self.queues.poll(&mut self.polled).map_err(|cause| self.failure("poll", &cause))?;
        self.polled[..got].iter().for_each(|&done| self.backlog.push_back(done));
        Ok(())
    }

    pub(super) fn act_on(&mut self, done: &ibv_wc, report: &mut dyn FnMut(Arrival)) -> Result<()> {
        let good = done.status == IBV_WC_SUCCESS;
        let peer = if done.wr_id & RECEIVE == 0 {
            Some((done.wr_id & !MARKER) as usize)
        } else {
            self.peer_of.get(&done.qp_num).copied()
        };
        if done.wr_id & RECEIVE != 0 {
            let slot = Slot((done.wr_id & !RECEIVE) as usize);
            peer.filter(|_| good).and_then(|peer| self.open_receive(peer, done, &slot)).map(report);
            self.post_receive(slot)?;
        } else if good && let Some(Ok(connection)) = peer.and_then(|peer| self.connections.get_mut(peer)) {
            self.signals_left += 1;
            match connection.complete() {
                Hold::Nothing => {}
                Hold::Slot(slot) => self.outgoing.give(slot),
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

    /// What a receive that has completed well stands for, unless it is the link's own.
    fn open_receive(&self, peer: usize, done: &ibv_wc, slot: &Slot) -> Option<Arrival<'_>> {
        // SAFETY: any bits are valid in the union's fields.
        let immediate = (done.wc_flags & IBV_WC_WITH_IMM != 0).then_some(unsafe { done.__bindgen_anon_1.imm_data });
        if done.opcode == IBV_WC_RECV_RDMA_WITH_IMM {
            return Some(Arrival::Written { peer, mark: immediate? });
        }
        // SAFETY: the device has finished with the slot, and wrote this many bytes of it.
        let bytes = unsafe { std::slice::from_raw_parts(self.receives.address(slot), done.byte_len as usize) };
        if immediate == Some(0) {
            return Some(Arrival::More { peer, payload: bytes });
        }
        let (header, payload) = bytes.split_first_chunk::<HEADER>()?;
        let header: Header = bytemuck::pod_read_unaligned(header);
        (header.kind != 0).then(|| Arrival::Packet { peer, header, payload, rest: immediate.unwrap_or(0) as usize })
    }
}
