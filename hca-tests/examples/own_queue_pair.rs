//! Posts zcoll's scatter-gather lists on a queue pair that was made with `rdma-sys`.
//!
//! The pair is connected to itself. It writes a strided block of a matrix into a packed buffer,
//! and the CPU copies nothing. The process's exit releases what it has made.

use std::ptr::null_mut;

use rdma_sys::ibv_qp_attr_mask as mask;
use rdma_sys::*;
use zcoll::{Datatype, Flattener, Order};

fn main() -> zcoll::Result<()> {
    let matrix: Vec<f64> = (0..256 * 1024).map(f64::from).collect();
    let block = Datatype::of::<f64>().subarray(&[256, 1024], &[100, 512], &[3, 17], Order::C)?;
    let mut packed = vec![0u8; block.size()];

    let devices = zcoll::devices()?;
    let mut ports = devices.iter().flat_map(|device| device.ports.iter().map(move |port| (device, port)));
    let (device, port) = ports.find(|(_, port)| port.active).expect("no port is active");

    // SAFETY: both buffers are registered and outlive the work requests, each of which is waited for.
    let requests = unsafe {
        let pair = loopback_pair(device, port);
        let writable = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
        let source = ibv_reg_mr((*pair).pd, matrix.as_ptr().cast_mut().cast(), size_of_val(&*matrix), 0);
        let target = ibv_reg_mr((*pair).pd, packed.as_mut_ptr().cast(), packed.len(), writable.0 as i32);
        assert!(!source.is_null() && !target.is_null());

        let mut flattener = Flattener::new(block.view(&matrix)?, (*source).lkey, device.max_sge, port.max_message)?;
        let mut requests = 0;
        while let Some((position, list)) = flattener.next_list() {
            let mut request: ibv_send_wr = std::mem::zeroed();
            request.opcode = ibv_wr_opcode::IBV_WR_RDMA_WRITE;
            // A `zcoll::Sge` is an `ibv_sge`.
            (request.sg_list, request.num_sge) = (list.as_ptr().cast_mut().cast(), list.len() as i32);
            (request.wr.rdma.remote_addr, request.wr.rdma.rkey) =
                ((*target).addr as u64 + position as u64, (*target).rkey);
            assert_eq!(ibv_post_send(pair, &mut request, &mut null_mut()), 0);

            let mut completion: ibv_wc = std::mem::zeroed();
            while ibv_poll_cq((*pair).send_cq, 1, &mut completion) == 0 {}
            assert_eq!(completion.status, ibv_wc_status::IBV_WC_SUCCESS);
            requests += 1;
        }
        requests
    };

    let expected = (3..103).flat_map(|row| &matrix[row * 1024 + 17..][..512]).flat_map(|value| value.to_ne_bytes());
    assert!(expected.eq(packed));
    assert_eq!(requests, 100usize.div_ceil(device.max_sge));
    println!("{}: 100 rows went in {requests} work requests", device.name);
    Ok(())
}

/// An RC queue pair in the RTS state whose peer is itself, and whose every request is signalled.
fn loopback_pair(device: &zcoll::Device, port: &zcoll::Port) -> *mut ibv_qp {
    // SAFETY: each call gets live objects, and all zeros are valid in these structures.
    unsafe {
        let mut count = 0;
        let list = ibv_get_device_list(&mut count);
        let is_it = |each: &*mut ibv_device| {
            std::ffi::CStr::from_ptr(ibv_get_device_name(*each)).to_bytes() == device.name.as_bytes()
        };
        let context =
            ibv_open_device((0..count as usize).map(|i| *list.add(i)).find(is_it).expect("zcoll has just seen it"));
        let completions = ibv_create_cq(context, 4, null_mut(), null_mut(), 0);
        let mut shape: ibv_qp_init_attr = std::mem::zeroed();
        (shape.send_cq, shape.recv_cq, shape.qp_type, shape.sq_sig_all) =
            (completions, completions, ibv_qp_type::IBV_QPT_RC, 1);
        (shape.cap.max_send_wr, shape.cap.max_recv_wr, shape.cap.max_send_sge) = (1, 1, device.max_sge as u32);
        let pair = ibv_create_qp(ibv_alloc_pd(context), &mut shape);
        assert!(!pair.is_null());

        let (mut to, gid): (ibv_qp_attr, _) = (std::mem::zeroed(), port.gid.expect("an active port has a GID"));
        (to.port_num, to.qp_access_flags) = (port.number, ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0);
        (to.path_mtu, to.dest_qp_num, to.timeout, to.retry_cnt) = ((port.mtu / 128).ilog2(), (*pair).qp_num, 18, 6);
        (to.ah_attr.dlid, to.ah_attr.port_num, to.ah_attr.is_global) = (port.lid, port.number, port.ethernet.into());
        (to.ah_attr.grh.dgid.raw, to.ah_attr.grh.sgid_index, to.ah_attr.grh.hop_limit) =
            (gid.address.octets(), gid.index, 64);
        let init = mask::IBV_QP_PKEY_INDEX | mask::IBV_QP_PORT | mask::IBV_QP_ACCESS_FLAGS;
        let path = mask::IBV_QP_AV | mask::IBV_QP_PATH_MTU | mask::IBV_QP_DEST_QPN;
        let receive = path | mask::IBV_QP_RQ_PSN | mask::IBV_QP_MAX_DEST_RD_ATOMIC | mask::IBV_QP_MIN_RNR_TIMER;
        let retries = mask::IBV_QP_TIMEOUT | mask::IBV_QP_RETRY_CNT | mask::IBV_QP_RNR_RETRY;
        let send = retries | mask::IBV_QP_SQ_PSN | mask::IBV_QP_MAX_QP_RD_ATOMIC;
        for (state, attributes) in [
            (ibv_qp_state::IBV_QPS_INIT, init),
            (ibv_qp_state::IBV_QPS_RTR, receive),
            (ibv_qp_state::IBV_QPS_RTS, send),
        ] {
            to.qp_state = state;
            assert_eq!(ibv_modify_qp(pair, &mut to, (attributes | mask::IBV_QP_STATE).0 as i32), 0);
        }
        pair
    }
}
