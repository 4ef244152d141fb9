//! A UD queue pair that is attached to a multicast group.

use std::ffi::c_int;
use std::io;
use std::ptr::null_mut;
use std::sync::Arc;

use super::super::Choice;
use super::super::channel::SEND_QUEUE;
use super::super::hca::{Datagrams, Group};
use super::super::sys::*;
use super::membership::Membership;
use super::{Context, Owned, poll, provided, status};
use crate::settings::Settings;

/// The order of the fields is the order of destruction.
pub(super) struct GroupPair {
    pair: Owned<ibv_qp>,
    completions: Owned<ibv_cq>,
    handle: Owned<ibv_ah>,
    group: Membership,
    ops: ibv_context_ops,
    context: Arc<Context>,
}

impl GroupPair {
    pub fn join(
        context: Arc<Context>,
        choice: &Choice,
        group: Group,
        depth: usize,
        settings: &Settings,
    ) -> io::Result<Self> {
        let (library, mut group) = (&context.verbs.library, Membership::join(choice, group)?);
        if choice.port.ethernet {
            (group.path.sl, group.path.grh.traffic_class) =
                (settings.service_level as u8, choice.traffic_class(settings));
        }
        let cap = ibv_qp_cap {
            max_send_wr: SEND_QUEUE as u32,
            max_recv_wr: depth as u32,
            max_send_sge: 2,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        // SAFETY: each call gets live objects.
        unsafe {
            let made =
                library.ibv_create_cq(context.context.get(), (depth + SEND_QUEUE) as c_int, null_mut(), null_mut(), 0);
            let completions = Owned::new(made, library.ibv_destroy_cq)?;
            let (send_cq, recv_cq) = (completions.get(), completions.get());
            let mut shape =
                ibv_qp_init_attr { send_cq, recv_cq, cap, qp_type: IBV_QPT_UD, sq_sig_all: 1, ..Default::default() };
            let pair = Owned::new(library.ibv_create_qp(context.domain.get(), &mut shape), library.ibv_destroy_qp)?;
            let mut to = ibv_qp_attr {
                pkey_index: choice.pkey_index,
                port_num: choice.port.number,
                qkey: group.qkey,
                ..Default::default()
            };
            for (state, mask) in [
                (IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY),
                (IBV_QPS_RTR, 0),
                (IBV_QPS_RTS, IBV_QP_SQ_PSN),
            ] {
                to.qp_state = state;
                status(library.ibv_modify_qp(pair.get(), &mut to, (IBV_QP_STATE | mask) as c_int))?;
            }
            let handle =
                Owned::new(library.ibv_create_ah(context.domain.get(), &mut group.path), library.ibv_destroy_ah)?;
            status(library.ibv_attach_mcast(pair.get(), &group.path.grh.dgid, group.path.dlid))?;
            Ok(Self { pair, completions, handle, group, ops: (*context.context.get()).ops, context })
        }
    }
}

impl Datagrams for GroupPair {
    unsafe fn post_send(&mut self, id: u64, list: &mut [ibv_sge]) -> io::Result<()> {
        let mut request = ibv_send_wr {
            wr_id: id,
            sg_list: list.as_mut_ptr(),
            num_sge: list.len() as c_int,
            opcode: IBV_WR_SEND,
            ..Default::default()
        };
        (request.wr.ud.ah, request.wr.ud.remote_qpn, request.wr.ud.remote_qkey) =
            (self.handle.get(), self.group.pair_number, self.group.qkey);
        // SAFETY: the caller vouches for the memory.
        status(unsafe { provided(self.ops.post_send)?(self.pair.get(), &mut request, &mut null_mut()) })
    }

    unsafe fn post_receive(&mut self, id: u64, mut entry: ibv_sge) -> io::Result<()> {
        let mut request = ibv_recv_wr { wr_id: id, next: null_mut(), sg_list: &mut entry, num_sge: 1 };
        // SAFETY: the caller vouches for the memory.
        status(unsafe { provided(self.ops.post_recv)?(self.pair.get(), &mut request, &mut null_mut()) })
    }

    fn poll(&mut self, completions: &mut [ibv_wc]) -> io::Result<usize> {
        poll(&self.ops, &self.completions, completions)
    }
}

/// A pair cannot be destroyed while it is attached.
impl Drop for GroupPair {
    fn drop(&mut self) {
        // SAFETY: the pair is live.
        unsafe {
            self.context.verbs.library.ibv_detach_mcast(
                self.pair.get(),
                &self.group.path.grh.dgid,
                self.group.path.dlid,
            )
        };
    }
}
