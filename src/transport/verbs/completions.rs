//! What the completion queue reports, and keeping the receive queue full.

use super::inflow::Inflow;
use super::link::{MARKER, RECEIVE};
use super::sys::*;
use super::{Pool, Slot, VerbsLink, library};
use crate::error::Result;
use crate::transport::{Arrival, Header};

impl VerbsLink {
    /// Posts a receive, together with a batch of others.
    #[inline]
    pub(super) fn post_receive(&mut self, slot: Slot) -> Result<()> {
        let (addr, lkey) = (self.receives.address(&slot).expose_provenance() as u64, self.receives.keys().local_key());
        self.spent.push((RECEIVE | slot.0 as u64, ibv_sge { addr, length: self.receives.slot_len() as u32, lkey }));
        if self.spent.len() < self.batch {
            return Ok(());
        }
        // SAFETY: each slot is given up until its completion, and the pool outlives the queues.
        let posted = unsafe { self.queues.post_receives(&mut self.spent) };
        self.spent.clear();
        posted.map_err(|cause| self.failure("post a receive", &cause))
    }

    /// Polls the completion queue, and returns how many completions that has put in `polled`.
    #[inline]
    fn fetch(&mut self) -> usize {
        self.queues.poll(&mut self.polled).map_err(|cause| self.die(cause.to_string())).unwrap_or(0)
    }

    /// Moves completions into the backlog.
    pub(super) fn collect(&mut self) {
        let got = self.fetch();
        self.backlog.extend(&self.polled[..got]);
    }

    /// Acts on the backlog, and then on what one poll of the queue gives. Returns how many completions those were.
    #[inline]
    pub(super) fn take_completions(&mut self, report: &mut dyn FnMut(Arrival)) -> usize {
        let earlier = self.backlog.len();
        while let Some(done) = self.backlog.pop_front() {
            self.act_on(&done, report);
        }
        let got = self.fetch();
        (0..got).for_each(|place| self.act_on(&{ self.polled[place] }, report));
        earlier + got
    }

    fn act_on(&mut self, done: &ibv_wc, report: &mut dyn FnMut(Arrival)) {
        let good = done.status == IBV_WC_SUCCESS;
        if done.wr_id & RECEIVE != 0 {
            let slot = Slot((done.wr_id & !RECEIVE) as usize);
            match self.pairs.get_mut(&done.qp_num) {
                Some(inflow) if good => {
                    inflow.received += 1;
                    let arrival = open_receive(&self.receives, inflow.peer, done, &slot);
                    arrival.and_then(|arrival| inflow.join(arrival, Self::whole(self.fragment))).map(report);
                }
                Some(&mut Inflow { peer, .. }) => self.fail_with(peer, done.status),
                None => {}
            }
            return self.post_receive(slot).unwrap_or_else(|error| self.die(error.to_string()));
        }
        let peer = (done.wr_id & !MARKER) as usize;
        // It may be of an earlier queue pair to that peer.
        let Some(Some(connection)) = self.connections.get_mut(peer) else { return };
        if connection.number() != done.qp_num {
        } else if !good {
            self.fail_with(peer, done.status);
        } else if let Some(chain) = connection.complete() {
            self.completions_left += chain.requests as usize;
            chain.held.release(&mut self.outgoing).into_iter().for_each(|token| report(Arrival::Moved { token }));
        }
    }

    #[cold]
    fn fail_with(&mut self, peer: usize, status: ibv_wc_status) {
        let of_the_request = [IBV_WC_LOC_LEN_ERR, IBV_WC_LOC_PROT_ERR, IBV_WC_REM_ACCESS_ERR, IBV_WC_REM_INV_REQ_ERR];
        self.fail(peer, library::describe(status), of_the_request.contains(&status));
    }
}

/// What a receive that has completed well stands for.
#[inline]
fn open_receive<'a>(receives: &'a Pool, peer: usize, done: &ibv_wc, slot: &Slot) -> Option<Arrival<'a>> {
    // SAFETY: any bits are valid in the union's fields.
    let immediate = (done.wc_flags & IBV_WC_WITH_IMM != 0).then_some(unsafe { done.__bindgen_anon_1.imm_data });
    if done.opcode == IBV_WC_RECV_RDMA_WITH_IMM {
        return Some(Arrival::Written { peer, mark: immediate? });
    }
    // SAFETY: the device has finished with the slot, and wrote this many bytes of it.
    let bytes = unsafe { std::slice::from_raw_parts(receives.address(slot), done.byte_len as usize) };
    if immediate == Some(0) {
        return Some(Arrival::More { peer, payload: bytes });
    }
    // SAFETY: a slot starts on a cache line, and has room for a long header even if it holds a short one.
    let header = unsafe { &*receives.address(slot).cast::<Header>() };
    let (payload, rest) = (bytes.get(header.size()..)?, immediate.unwrap_or(0) as usize);
    Some(Arrival::Packet { peer, header, payload, rest })
}
