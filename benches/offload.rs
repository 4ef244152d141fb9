//! A typed allreduce through UCC, beside pack, UCC's own contiguous allreduce, and unpack.
//!
//! `scripts/bench-offload` runs it. The second contender calls UCC directly, with UCC's own choice
//! of algorithm and with none of zcoll's checks.

#[allow(warnings, clippy::all, clippy::restriction)]
#[path = "../src/offload/ucc/sys.rs"]
mod sys;

use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::time::Instant;

use sys::*;
use zcoll::{Comm, Datatype, Op, RecvConvertor, SendConvertor};

const SAMPLES: usize = 101;
/// `UCC_DT_FLOAT64`.
const DOUBLE: ucc_datatype_t = 12 << 3;

unsafe extern "C" fn allgather(
    from: *mut c_void,
    to: *mut c_void,
    len: usize,
    comm: *mut c_void,
    _: *mut *mut c_void,
) -> ucc_status_t {
    // SAFETY: `comm` is the leaked communicator, and UCC gives `len` bytes and room for every rank's.
    unsafe {
        let (comm, mine) = (&mut *comm.cast::<Comm>(), std::slice::from_raw_parts(from.cast::<u8>(), len).to_vec());
        comm.allgather(&mine, std::slice::from_raw_parts_mut(to.cast::<u8>(), len * comm.size()))
            .map_or(UCC_ERR_NO_MESSAGE, |()| UCC_OK)
    }
}

unsafe extern "C" fn finished(_: *mut c_void) -> ucc_status_t {
    UCC_OK
}

/// UCC's in-place sum of doubles, on a team of its own that lasts until the process ends.
fn plain_ucc(comm: Comm) -> impl Fn(&mut [u8]) {
    let (n_oob_eps, oob_ep, coll_info) = (comm.size() as u32, comm.rank() as u32, Box::into_raw(Box::new(comm)).cast());
    let oob = ucc_oob_coll_t {
        allgather: Some(allgather),
        req_test: Some(finished),
        req_free: Some(finished),
        coll_info,
        n_oob_eps,
        oob_ep,
    };
    let (mut settings, mut lib, mut config, mut context, mut team) =
        (null_mut(), null_mut(), null_mut(), null_mut(), null_mut());
    // SAFETY: each call gets live handles, and room for the one that it makes.
    let ucc = unsafe {
        let ucc = Box::leak(Box::new(
            Library::new(std::env::var("ZCOLL_UCC_LIBRARY").unwrap_or("libucc.so.1".into())).unwrap(),
        ));
        assert_eq!(ucc.ucc_lib_config_read(null(), null(), &mut settings), UCC_OK);
        let wanted = ucc_lib_params_t { mask: UCC_LIB_PARAM_FIELD_THREAD_MODE.into(), ..Default::default() };
        assert_eq!(ucc.ucc_init_version(1, 8, &wanted, settings, &mut lib), UCC_OK);
        assert_eq!(ucc.ucc_context_config_read(lib, null(), &mut config), UCC_OK);
        let wanted = ucc_context_params_t { mask: UCC_CONTEXT_PARAM_FIELD_OOB.into(), oob, ..Default::default() };
        assert_eq!(ucc.ucc_context_create(lib, &wanted, config, &mut context), UCC_OK);
        let wanted = ucc_team_params_t { mask: UCC_TEAM_PARAM_FIELD_OOB.into(), oob, ..Default::default() };
        assert_eq!(ucc.ucc_team_create_post(&mut context, 1, &wanted, &mut team), UCC_OK);
        while ucc.ucc_team_create_test(team) == UCC_INPROGRESS {
            ucc.ucc_context_progress(context);
        }
        &*ucc
    };
    move |packed| {
        let (mask, flags, mut request) =
            (UCC_COLL_ARGS_FIELD_FLAGS.into(), UCC_COLL_ARGS_FLAG_IN_PLACE.into(), null_mut());
        let mut sum =
            ucc_coll_args_t { mask, flags, coll_type: UCC_COLL_TYPE_ALLREDUCE, op: UCC_OP_SUM, ..Default::default() };
        let (buffer, count) = (packed.as_mut_ptr().cast(), packed.len() as u64 / 8);
        sum.dst.info = ucc_coll_buffer_info_t { buffer, count, datatype: DOUBLE, mem_type: UCC_MEMORY_TYPE_HOST };
        // SAFETY: the bytes stay borrowed until the request has ended.
        unsafe {
            assert_eq!(
                (ucc.ucc_collective_init(&mut sum, &mut request, team), ucc.ucc_collective_post(request)),
                (UCC_OK, UCC_OK)
            );
            while (&raw const (*request).status).read_volatile() == UCC_INPROGRESS {
                ucc.ucc_context_progress(context);
            }
            ucc.ucc_collective_finalize(request);
        }
    }
}

fn main() -> zcoll::Result<()> {
    let mut world = Comm::world()?;
    if world.provider().is_none() {
        println!("this benchmark needs several ranks and UCC: run scripts/bench-offload");
        return Ok(());
    }
    let allreduce = plain_ucc(world.dup()?);
    for text in [
        "vector(512,1,2,f64)",
        "vector(32768,1,2,f64)",
        "vector(32,4096,8192,f64)",
        "vector(524288,1,2,f64)",
        "vector(32768,64,80,f64)",
    ] {
        let datatype: Datatype = text.parse()?;
        let input = vec![1.0f64; datatype.true_extent() as usize / 8];
        let (mut output, mut packed) = ([0; 2].map(|_| vec![0.0f64; input.len()]), vec![0; datatype.size()]);
        let mut times = [[0.0; SAMPLES]; 2];
        // The two take turns, so that both meet the same noise.
        for (sample, way) in (0..SAMPLES).flat_map(|sample| [(sample, 0), (sample, 1)]) {
            world.barrier()?;
            let (start, from, to) = (Instant::now(), datatype.view(&input)?, datatype.view_mut(&mut output[way])?);
            if way == 0 {
                world.allreduce_into(from, to, Op::Sum)?;
            } else {
                SendConvertor::new(from).pack(&mut packed);
                allreduce(&mut packed);
                RecvConvertor::new(to).unpack(&packed);
            }
            times[way][sample] = start.elapsed().as_secs_f64() * 1e6;
        }
        assert!(output[0] == output[1] && output[0][0] == world.size() as f64);
        world.allreduce(&mut times, Op::Max)?;
        let [ours, by_hand] = times.map(|mut samples| *samples.select_nth_unstable_by(SAMPLES / 2, f64::total_cmp).1);
        if world.rank() == 0 {
            println!(
                "{text:<26} {:>9} B  zcoll {ours:>9.1} us  in turn {by_hand:>9.1} us  ratio {:.2}",
                datatype.size(),
                ours / by_hand
            );
        }
    }
    Ok(())
}
