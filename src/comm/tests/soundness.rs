//! What safe code might try, to reach memory that is not its own or to get a wrong result.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use super::*;

fn panics_when_idle<T>(comm: &Comm, work: impl FnOnce() -> T) -> bool {
    comm.job().on_idle(|| resume_unwind(Box::new(())));
    let outcome = catch_unwind(AssertUnwindSafe(work));
    comm.job().on_idle(|| Idle::Sleep);
    outcome.is_err()
}

#[test]
fn a_request_lends_out_plain_data_and_gives_back_any() {
    #[derive(Clone, Copy, Pod, bytemuck::Zeroable)]
    #[repr(C)]
    struct Point([f64; 3]);
    #[derive(Clone, Copy)]
    struct Padded(f64, u8);
    element!(Padded { 0, 1 });

    Setup::shm().run(2, |mut comm| {
        let own = comm.rank() as f64 + 1.0;
        let mut nested = comm.prepare([vec![vec![own; 2]]], |[rows]| Ok(Call::bcast(&mut rows[0], 1)));
        let mut points = comm.prepare([vec![Point([0.0; 3])]], |[it]| Ok(Call::bcast(&mut it[0].0, 1)));
        let mut padded = comm.prepare([vec![Padded(0.0, 0)]], |[it]| Ok(Call::bcast(it, 1)));
        points.buffers().unwrap()[0][0] = Point([own; 3]);
        padded.buffers().unwrap()[0][0] = Padded(own, 7);
        nested.start(&mut comm).and(points.start(&mut comm)).and(padded.start(&mut comm)).unwrap();
        assert!(points.buffers().is_err() && padded.buffers().is_err());
        assert_eq!(nested.into_buffers(), [[[2.0; 2]]]);
        assert_eq!((points.into_buffers()[0][0].0, padded.into_buffers()[0][0].0), ([2.0; 3], 2.0));
    });
}

#[test]
fn a_panic_in_the_idle_hook_stops_the_call_and_fails_its_communicator() {
    for (setup, way) in Setup::all().into_iter().flat_map(|setup| (0..4).map(move |way| (setup.clone(), way))) {
        let has_panicked = Barrier::new(2);
        setup.run(2, |mut world| {
            let (mut comm, len) = (world.dup().unwrap(), 300_000);
            let mut ahead = None;
            comm.barrier().unwrap();
            if comm.rank() == 1 {
                let start = |comm: &mut Comm| comm.start([vec![0u8; len]], |[data]| Ok(Call::bcast(data, 0)));
                assert!(panics_when_idle(&world, || match way {
                    0 => drop(start(&mut comm)),
                    1 => drop(start(&mut comm).into_buffers()),
                    2 => drop(comm.bcast(&mut vec![0u8; len], 0)),
                    _ => {
                        ahead = Some(start(&mut comm));
                        drop(comm.barrier());
                    }
                }));
            }
            let other = vec![7u8; len];
            has_panicked.wait();
            let outcome = comm.bcast(&mut vec![1u8; len], 0).and_then(|()| comm.barrier());
            assert_eq!(outcome.unwrap_err().to_string(), "rank 1 of the job panicked");
            assert!(world.barrier().is_ok() && other.iter().all(|&byte| byte == 7));
        });
    }
}

#[test]
fn a_rank_that_a_panic_takes_out_of_local_cannot_reach_what_the_others_lend() {
    let has_panicked = Barrier::new(2);
    Setup::shm().run(2, |mut world| {
        let mut window = world.window(Buffer::<u8>::zeroed(1).unwrap()).unwrap();
        if world.rank() == 1 {
            assert!(panics_when_idle(&world, || window.local(|_| ())));
            assert!(window.put(&9u8, Target::new(0, 0)).is_err());
        }
        has_panicked.wait();
        let _ = window.local(|own| assert_eq!(own[0], 0));
    });
}

#[test]
fn a_closure_sees_zeros_where_the_stream_has_nothing() {
    Setup::shm().run(2, |mut comm| {
        let has_zeros = |pair: Located<f64>| bytemuck::cast::<_, [u32; 4]>(std::hint::black_box(pair))[3] == 0;
        let dirty = || bytemuck::cast::<_, Located<f64>>(std::hint::black_box([u32::MAX; 4]));
        let op = Op::commutative(move |a, b| if has_zeros(a) && has_zeros(b) { dirty() } else { a });
        let mut pairs = [Located::new(1.0, 1); 100];
        comm.allreduce(&mut pairs, op).unwrap();
        assert!(pairs.iter().all(|pair| pair.index == -1));
    });
}

#[test]
fn a_closure_on_bytes_gets_no_operand_where_it_lies() {
    let (from, mut into) = ([1u8; 64], [2u8; 64]);
    let places = [from.as_ptr().addr(), into.as_ptr().addr()];
    let op = Op::on_bytes(1, true, move |left, right| right.fill(places.contains(&left.as_ptr().addr()).into()));
    reduce(&from, &mut into, op).unwrap();
    assert_eq!(into, [0; 64]);
}

#[test]
fn a_call_from_within_a_closure_is_refused() {
    for setup in Setup::all() {
        setup.run(2, |mut comm| {
            let other = Arc::new(Mutex::new(comm.dup().unwrap()));
            let is_refused = move || matches!(other.lock().unwrap().send(&0u8, 0, 0), Err(Error::Argument(_)));
            let mut flag = 0u8;
            comm.allreduce(&mut flag, Op::commutative(move |_: u8, _| is_refused().into())).unwrap();
            assert_eq!(flag, 1);
        });
    }
}

#[test]
fn numbers_are_not_reduced_over_floats_of_another_type() {
    fn is_summed<T: Pod>(comm: &mut Comm, number: &str) -> bool {
        let (datatype, mut data, mut bytes) = (layout(number), [T::zeroed(); 16], [0u8; 16]);
        let parts = Parts::of_types(std::slice::from_ref(&datatype)).unwrap();
        let outcomes = [
            comm.allreduce(datatype.view_mut(&mut data).unwrap(), Op::Sum),
            comm.scan_into(datatype.view(&bytes).unwrap(), datatype.view_mut(&mut data).unwrap(), Op::Sum),
            comm.reduce_scatterv(parts.view(&data).unwrap(), datatype.view_mut(&mut bytes).unwrap(), Op::Sum),
            reduce(datatype.view(&data).unwrap(), datatype.view_mut(&mut bytes).unwrap(), Op::Sum),
        ];
        comm.bcast(datatype.view_mut(&mut data).unwrap(), 0).unwrap();
        assert!(outcomes.iter().all(|outcome| outcome.is_ok() == outcomes[0].is_ok()), "{outcomes:?}");
        outcomes[0].is_ok()
    }
    Setup::shm().run(1, |mut comm| {
        let comm = &mut comm;
        assert!(!is_summed::<f32>(comm, "f64") && !is_summed::<f64>(comm, "i64") && !is_summed::<f16>(comm, "bf16"));
        assert!(!is_summed::<[f32; 3]>(comm, "f64") && !is_summed::<Complex<f32>>(comm, "f64"));
        assert!(
            is_summed::<u8>(comm, "f64") && is_summed::<u64>(comm, "f32") && is_summed::<Complex<f64>>(comm, "f64")
        );
        let complex = Datatype::of::<Complex<f64>>().to_string();
        assert!(is_summed::<f64>(comm, &complex) && !is_summed::<f32>(comm, &complex));

        let (mut window, wide) = (comm.window(Buffer::<f32>::zeroed(2).unwrap()).unwrap(), layout("f64"));
        assert!(matches!(window.accumulate(&1f64, Target::new(0, 0).with(&wide), Op::Sum), Err(Error::Argument(_))));
        window.put(&1f64, Target::new(0, 0).with(&wide)).unwrap();
    });
}
