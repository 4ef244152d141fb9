//! zcoll's declarations of libibverbs, against those that two other crates generate from the headers.

#[allow(warnings, clippy::all, clippy::restriction)]
#[path = "../../src/transport/verbs/sys.rs"]
mod ours;

use std::mem::offset_of;

macro_rules! same_layout {
    ($($theirs:ident),+: $structures:tt) => { $(same_layout!(@each $theirs $structures);)+ };
    (@each $theirs:ident { $($name:ident: $($field:ident)+;)+ }) => {$(
        assert_eq!(std::alloc::Layout::new::<ours::$name>(), std::alloc::Layout::new::<$theirs::$name>(), stringify!($name));
        $(assert_eq!(offset_of!(ours::$name, $field), offset_of!($theirs::$name, $field), stringify!($name.$field));)+
    )+};
}

#[test]
fn structures_have_the_same_layout() {
    same_layout!(rdma_sys, ibverbs_sys: {
        ibv_sge: addr length lkey;
        ibv_send_wr: wr_id next sg_list num_sge opcode send_flags wr;
        ibv_recv_wr: wr_id next sg_list num_sge;
        ibv_mr: lkey rkey;
        ibv_qp: qp_num;
        ibv_context: ops;
        ibv_context_ops: poll_cq post_send post_srq_recv;
        ibv_qp_cap: max_send_wr max_send_sge max_inline_data;
        ibv_qp_init_attr: send_cq recv_cq srq cap qp_type;
        ibv_srq_init_attr: attr;
        ibv_global_route: dgid sgid_index hop_limit traffic_class;
        ibv_ah_attr: grh dlid sl is_global port_num;
        ibv_qp_attr: qp_state path_mtu rq_psn sq_psn dest_qp_num qp_access_flags ah_attr pkey_index max_rd_atomic
            max_dest_rd_atomic min_rnr_timer port_num timeout retry_cnt rnr_retry;
        ibv_device_attr: max_qp_wr max_sge max_sge_rd max_cqe max_qp_rd_atom max_qp_init_rd_atom max_srq_wr phys_port_cnt;
    });
    same_layout!(rdma_sys: {
        ibv_wc: wr_id status byte_len qp_num;
        ibv_port_attr: state active_mtu gid_tbl_len max_msg_sz pkey_tbl_len lid active_width active_speed link_layer flags;
    });
    same_layout!(ibverbs_sys: { ibv_gid_entry: gid gid_index gid_type; });
}

#[test]
fn constants_have_the_same_values() {
    use rdma_sys::{ibv_access_flags as access, ibv_qp_attr_mask as mask, ibv_send_flags as send};
    macro_rules! same {
        ($module:ident $suffix:tt: $($name:ident)+) => { $(assert_eq!(ours::$name, same!(@value $module $name $suffix));)+ };
        (@value $module:ident $name:ident flag) => { $module::$name.0 };
        (@value $module:ident $name:ident plain) => { rdma_sys::$module::$name };
    }
    same!(access flag: IBV_ACCESS_LOCAL_WRITE IBV_ACCESS_REMOTE_READ IBV_ACCESS_REMOTE_WRITE);
    same!(send flag: IBV_SEND_INLINE IBV_SEND_SIGNALED);
    same!(mask flag: IBV_QP_STATE IBV_QP_PKEY_INDEX IBV_QP_PORT IBV_QP_ACCESS_FLAGS IBV_QP_AV IBV_QP_PATH_MTU IBV_QP_DEST_QPN
        IBV_QP_RQ_PSN IBV_QP_SQ_PSN IBV_QP_MAX_DEST_RD_ATOMIC IBV_QP_MAX_QP_RD_ATOMIC IBV_QP_MIN_RNR_TIMER IBV_QP_TIMEOUT
        IBV_QP_RETRY_CNT IBV_QP_RNR_RETRY);
    same!(ibv_wr_opcode plain: IBV_WR_SEND IBV_WR_SEND_WITH_IMM IBV_WR_RDMA_READ IBV_WR_RDMA_WRITE
        IBV_WR_RDMA_WRITE_WITH_IMM);
    same!(ibv_qp_state plain: IBV_QPS_INIT IBV_QPS_RTR IBV_QPS_RTS IBV_QPS_ERR);
}

#[test]
fn the_public_entry_is_an_ibv_sge() {
    use rdma_sys::ibv_sge;
    use zcoll::Sge;
    assert_eq!(
        (std::alloc::Layout::new::<Sge>(), offset_of!(Sge, addr), offset_of!(Sge, length), offset_of!(Sge, lkey)),
        (
            std::alloc::Layout::new::<ibv_sge>(),
            offset_of!(ibv_sge, addr),
            offset_of!(ibv_sge, length),
            offset_of!(ibv_sge, lkey)
        )
    );
}

#[test]
fn both_libraries_see_the_same_devices_and_gids() {
    let (ours, theirs) = (zcoll::devices().unwrap(), ibverbs::devices().unwrap());
    assert_eq!(ours.len(), theirs.len());
    for (ours, theirs) in ours.iter().zip(&theirs) {
        assert_eq!(ours.name.as_bytes(), theirs.name().unwrap().to_bytes());
        // That crate opens a device only if its first port is up.
        let Some(gid) = ours.ports[0].gid.filter(|_| ours.ports[0].active) else { continue };
        let context = theirs.open().unwrap();
        let entry = context
            .gid_table()
            .iter()
            .find(|entry| entry.port_num == 1 && entry.gid_index == u32::from(gid.index))
            .unwrap();
        assert_eq!(
            [entry.gid.subnet_prefix(), entry.gid.interface_id()].map(u64::to_be_bytes).concat(),
            gid.address.octets()
        );
        assert_eq!(entry.gid_type == ibverbs_sys::IBV_GID_TYPE_ROCE_V2, gid.roce_v2);
    }
}
