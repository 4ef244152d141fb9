//! Packets, reads and writes as work requests.
//!
//! A packet longer than a receive is a chain of sends with immediate data. The first has the header,
//! and the number of bytes that follow as its immediate. The others have 0.

use std::io;

use super::budget::{LONGEST_CHAIN, OUTGOING_BLOCKS};
use super::sys::*;
use super::unconfirmed::{Held, PACKET_AT};
use super::{Slot, VerbsLink};
use crate::datatype::Region;
use crate::error::Result;
use crate::sge::{LONGEST_COPIED, Sge};
use crate::transport::{Chain, Fill, Header, Hold, Move, RemoteMemory, Room, Staged, Staging};

/// A peer that is not receiving can hold up only about this much of the outgoing pool. It is
/// enough for a second slot to be packed while the first is on the wire.
const BLOCKS_PER_PEER: usize = OUTGOING_BLOCKS * 3 / 8;
/// A message is packed and posted so much at a time, so that its start is on the wire while the rest is packed.
const STEP: usize = 16 << 10;
/// InfiniBand's adaptive routing leaves out a write with immediate data. So a longer write is plain, and an empty one
/// follows it with the mark.
const LONGEST_MARKED: usize = 8 << 10;
/// Reads and writes leave this much of the completion queue to packets.
const FOR_PACKETS: usize = 128;

/// Room to build work requests in. Its pointers are used only while they are posted.
#[derive(Default)]
pub(super) struct Scratch {
    requests: Vec<ibv_send_wr>,
}

// SAFETY: the pointers are written afresh before each use.
unsafe impl Send for Scratch {}

#[inline]
fn work_request(peer: usize, opcode: ibv_wr_opcode, list: *mut Sge, entries: usize) -> ibv_send_wr {
    ibv_send_wr { wr_id: peer as u64, sg_list: list.cast(), num_sge: entries as i32, opcode, ..Default::default() }
}

impl RemoteMemory for VerbsLink {
    fn can_read(&self) -> bool {
        let device = self.choice.hca.device();
        device.max_reads > 0 && device.max_sge_rd > 0
    }

    fn offered(&mut self) -> &mut Staging {
        &mut self.offered
    }

    fn outgoing(&mut self) -> &mut Staging {
        &mut self.outgoing
    }

    fn room(&mut self, peer: usize, reading: bool) -> Result<Room> {
        let max_sge = if reading { self.choice.hca.device().max_sge_rd } else { usize::MAX };
        let completions = self.completions_left.saturating_sub(FOR_PACKETS);
        let Some(connection) = self.connection(peer)? else { return Ok(Room::default()) };
        // Half of the send queue is kept for packets, which let the peer go on.
        let requests = completions.min(connection.room() / 2);
        Ok(Room { requests, max_sge: max_sge.min(connection.entries), max_message: connection.max_message })
    }

    fn slot_for(&mut self, peer: usize, len: usize) -> Option<Staged> {
        self.connections.get(peer)?.as_ref().filter(|connection| connection.blocks < BLOCKS_PER_PEER)?;
        self.outgoing.take(len)
    }

    unsafe fn post(&mut self, peer: usize, kind: Move, chain: &mut Chain, hold: Hold) {
        let (mark, is_read_back) = (kind.mark(), kind == Move::PlacedWrite && self.can_read());
        let (requests, entries) = (&mut self.scratch.requests, chain.list.as_mut_ptr());
        let opcode = if kind == Move::Read { IBV_WR_RDMA_READ } else { IBV_WR_RDMA_WRITE };
        requests.clear();
        requests.extend(chain.requests.iter().map(|request| {
            let mut posted =
                work_request(peer, opcode, entries.wrapping_add(request.entries.start), request.entries.len());
            (posted.wr.rdma.remote_addr, posted.wr.rdma.rkey) = (request.address, request.key);
            posted
        }));
        let bytes = || chain.list.iter().map(|entry| entry.length as usize).sum::<usize>();
        let is_marked_apart = mark.is_some() && !self.choice.port.ethernet && bytes() > LONGEST_MARKED;
        requests.extend(requests.last().filter(|_| is_marked_apart).map(|&last| ibv_send_wr { num_sge: 0, ..last }));
        if let Some((last, mark)) = requests.last_mut().zip(mark) {
            (last.opcode, last.__bindgen_anon_1.imm_data) = (IBV_WR_RDMA_WRITE_WITH_IMM, mark);
        }
        // A device answers a read only after the writes before it are in memory. The byte that is read goes to the padding
        // of a receive slot.
        let padding = self.receives.address(&Slot(0)).wrapping_add(self.receives.slot_len() - 1);
        let mut sink = Sge::under(self.receives.keys().local_key())(padding, 1);
        if let Some(&last) = requests.last().filter(|_| is_read_back) {
            requests.push(ibv_send_wr {
                opcode: IBV_WR_RDMA_READ,
                sg_list: (&raw mut sink).cast(),
                num_sge: 1,
                ..last
            });
        }
        // SAFETY: the caller vouches for the chain's memory, and no packet reaches the padding.
        unsafe { self.post_scratch(peer, chain.list.len(), mark.iter().len(), Some(Held::Moves(hold))) }
    }
}

impl VerbsLink {
    /// # Safety
    /// The requests in the scratch are valid to post, and what is `held`, now or at the end of their packet, keeps their memory so.
    unsafe fn post_scratch(&mut self, peer: usize, entries: usize, receives: usize, held: Option<Held>) {
        let Some(Some(connection)) = self.connections.get_mut(peer) else { unreachable!("it has had room") };
        self.tally.work_requests.add(self.scratch.requests.len());
        self.tally.entries.add(entries);
        self.completions_left -= self.scratch.requests.len();
        // SAFETY: the caller's promise.
        if let Err(cause) = unsafe { connection.post(&mut self.scratch.requests, receives, held) } {
            self.refused(peer, &cause);
        }
    }

    /// Only a later signalled request shows that unsignalled ones have arrived. An empty write needs no key, and takes
    /// none of the peer's receives.
    pub(super) fn ask_for_acknowledgement(&mut self, peer: usize) {
        if self.completions_left > 0 && self.usable(peer).is_some_and(|it| it.unsignalled > 0 && it.room() > 0) {
            self.scratch.requests.clear();
            self.scratch.requests.push(work_request(peer, IBV_WR_RDMA_WRITE, std::ptr::null_mut(), 0));
            // SAFETY: it names no memory.
            unsafe { self.post_scratch(peer, 0, 0, Some(Held::Nothing)) }
        }
    }

    /// Part of a chain may have been taken, so it counts as posted, and as lost with its queue pair.
    #[cold]
    fn refused(&mut self, peer: usize, cause: &io::Error) {
        self.fail(peer, format!("posting failed: {cause}"), cause.kind() == io::ErrorKind::InvalidInput);
    }

    #[inline]
    pub(super) fn send(&mut self, peer: usize, header: &Header, len: usize, fill: Fill) -> Result<bool> {
        self.send_in_steps(peer, header, (len, LONGEST_COPIED), |_, room| fill(room))
    }

    #[inline]
    pub(super) fn send_region(&mut self, peer: usize, header: &Header, region: &Region) -> Result<bool> {
        self.send_in_steps(peer, header, (region.len(), STEP), |at, room| region.pack(at, room))
    }

    /// `fill` writes the payload from a position on, at most a `step` at a time.
    #[inline]
    fn send_in_steps(
        &mut self,
        peer: usize,
        header: &Header,
        (len, step): (usize, usize),
        mut fill: impl FnMut(usize, &mut [u8]),
    ) -> Result<bool> {
        let Some(Some(connection)) = self.connections.get_mut(peer) else {
            return self.connection(peer).map(|_| false);
        };
        if connection.room() <= len >> self.fragment.ilog2() || self.completions_left < LONGEST_CHAIN {
            return Ok(false);
        } else if header.size() + len > connection.inline {
            return Ok(self.send_from_slot(peer, header, (len, step), &mut fill));
        }
        let signal = connection.is_due_a_signal();
        let packet = connection.unconfirmed.room_for_inline(header.size() + len);
        fill(0, header.write(packet));
        let mut entry = Sge::under(self.outgoing.local_key)(packet.as_mut_ptr(), packet.len());
        let request = ibv_send_wr { send_flags: IBV_SEND_INLINE, ..work_request(peer, IBV_WR_SEND, &mut entry, 1) };
        self.tally.work_requests.add(1);
        self.tally.entries.add(1);
        self.completions_left -= 1;
        let held = if signal { Some(Held::Nothing) } else { None };
        // SAFETY: inline bytes are copied during the call.
        if let Err(cause) = unsafe { connection.post(&mut [request], 1, held) } {
            self.refused(peer, &cause);
        }
        Ok(true)
    }

    fn send_from_slot(
        &mut self,
        peer: usize,
        header: &Header,
        (len, step): (usize, usize),
        fill: &mut dyn FnMut(usize, &mut [u8]),
    ) -> bool {
        let Some(slot) = self.slot_for(peer, PACKET_AT + header.size() + len) else { return false };
        let (fragment, payload) = (self.fragment, slot.address().wrapping_add(PACKET_AT + header.size()));
        assert!(len <= LONGEST_CHAIN * fragment);
        let (mut follows, mut held) = (len.saturating_sub(fragment) as u32, Some(Held::Packet(slot)));
        let opcode = if follows > 0 { IBV_WR_SEND_WITH_IMM } else { IBV_WR_SEND };
        for start in (0..len.max(1)).step_by(step) {
            let (end, lead) = (len.min(start + step), if start == 0 { header.size() } else { 0 });
            // SAFETY: the slot has room for the header and the payload, and this part of it is ours until it is posted.
            let part = unsafe { std::slice::from_raw_parts_mut(payload.add(start).sub(lead), lead + end - start) };
            fill(start, if start == 0 { header.write(part) } else { part });
            let (first, rest) = part.split_at_mut(lead + fragment.min(end - start));
            let mut list = [Sge::default(); LONGEST_CHAIN];
            self.scratch.requests.clear();
            for (bytes, entry) in std::iter::once(first).chain(rest.chunks_mut(fragment)).zip(&mut list) {
                *entry = Sge::under(self.outgoing.local_key)(bytes.as_mut_ptr(), bytes.len());
                let mut request = work_request(peer, opcode, entry, 1);
                request.__bindgen_anon_1.imm_data = std::mem::take(&mut follows);
                self.scratch.requests.push(request);
            }
            // The last step accounts for the whole packet.
            let (receives, held) = if end == len { (len.div_ceil(fragment).max(1), held.take()) } else { (0, None) };
            // SAFETY: the list outlives the call, and the slot is held until the last step's completion.
            unsafe { self.post_scratch(peer, self.scratch.requests.len(), receives, held) };
        }
        true
    }
}
