//! Particular results that have gone wrong in other libraries. `zcoll check` has the random ones.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::*;

const FAMILIES: [&str; 3] = ["latency", "bandwidth", "ring"];

#[test]
fn an_i16_sum_wraps_at_every_count() {
    for setup in Setup::all() {
        setup.run(2, |mut comm| {
            for count in 1..=130 {
                let mut data = vec![16384i16; count];
                comm.allreduce(&mut data, Op::Sum).unwrap();
                assert_eq!(data, vec![-32768; count]);
            }
        });
    }
}

#[test]
fn empty_collectives_succeed() {
    for setup in Setup::all() {
        setup
            .run(3, |mut comm| -> Result<()> {
                let (none, mut room) = ([0.0f64; 0], [0.0f64; 0]);
                comm.allreduce(&mut room, Op::Sum)?;
                comm.allreduce(layout("vector(0,3,4,f64)").view_mut(&mut room)?, Op::Max)?;
                comm.bcast(&mut room, 1)?;
                comm.reduce(&mut room, Op::Sum, 2)?;
                comm.scan(&mut room, Op::Sum)?;
                comm.reduce_scatter(&none, &mut room, Op::Sum)?;
                comm.gather(&none, &mut room, 0)?;
                comm.scatter(&none, &mut room, 0)?;
                comm.allgather(&none, &mut room)?;
                comm.alltoall(&none, &mut room)?;
                let mut one = 1;
                comm.allreduce(&mut one, Op::Sum).map(|()| assert_eq!(one, 3))
            })
            .into_iter()
            .for_each(Result::unwrap);
    }
}

#[test]
fn a_contiguous_root_reaches_strided_receivers_in_segments_of_16_bytes() {
    for (family, setup) in FAMILIES.into_iter().flat_map(|family| Setup::all().map(|setup| (family, setup))) {
        setup.with("ZCOLL_ALGORITHM", family).with("ZCOLL_SEGMENT", 16).run(5, |mut comm| {
            for root in 0..5 {
                let mut data = [-1i64; 11];
                if comm.rank() == root {
                    comm.bcast(&mut [1i64, 2, 3, 4, 5, 6], root).unwrap();
                } else {
                    comm.bcast(layout("vector(6,1,2,i64)").view_mut(&mut data).unwrap(), root).unwrap();
                    assert_eq!(data, [1, -1, 2, -1, 3, -1, 4, -1, 5, -1, 6]);
                }
            }
        });
    }
}

#[test]
fn allgatherv_with_empty_parts_works_and_so_does_the_next_call() {
    for setup in Setup::all() {
        setup.run(3, |mut comm| {
            let (parts, mut all) = (Parts::packed(&Datatype::of::<i32>(), &[0, 3, 0]).unwrap(), [0; 3]);
            comm.allgatherv(&[7, 8, 9][..if comm.rank() == 1 { 3 } else { 0 }], parts.view_mut(&mut all).unwrap())
                .unwrap();
            assert_eq!(all, [7, 8, 9]);
            comm.allgather(&(comm.rank() as i32), &mut all).unwrap();
            assert_eq!(all, [0, 1, 2]);
        });
    }
}

#[test]
fn all_ranks_get_the_same_bits_on_every_run_even_of_nan() {
    let count = 40_001;
    for (family, setup) in FAMILIES.into_iter().flat_map(|family| Setup::all().map(|setup| (family, setup))) {
        let setup = setup.with("ZCOLL_ALGORITHM", family);
        let run = || {
            setup.run(5, |mut comm| {
                let rank = comm.rank();
                let datatype = layout(&format!("vector({count},1,{},f64)", 1 + rank % 2));
                let nan = f64::from_bits(f64::NAN.to_bits() + rank as u64);
                let mut data = filled(&datatype, |i| {
                    if i % 7 == 0 { nan } else { ((i + rank) as f64).sin() * 10f64.powi(rank as i32) }
                });
                comm.allreduce(datatype.view_mut(&mut data).unwrap(), Op::Sum).unwrap();
                datatype.pack(&data).unwrap()
            })
        };
        let results = [run(), run()].concat();
        assert!(results.iter().all(|bits| *bits == results[0]), "{:?}", setup.vars);
    }
}

#[test]
fn reproducible_sums_do_not_depend_on_the_count() {
    let distinct_results = |reproducible: u8| {
        let results = Setup::tcp().with("ZCOLL_REPRODUCIBLE", reproducible).run(4, |mut comm| {
            [1, 1_000_000].map(|count| {
                let mut data = vec![[1e8f32, 1.0, -1e8, 1.0][comm.rank()]; count];
                comm.allreduce(&mut data, Op::Sum).unwrap();
                data
            })
        });
        results.iter().flatten().flatten().map(|sum| sum.to_bits()).collect::<std::collections::BTreeSet<_>>().len()
    };
    assert_eq!(distinct_results(1), 1);
    assert!(distinct_results(0) > 1);
}

#[test]
fn reproducible_scans_and_shares_on_one_node_do_not_depend_on_the_count() {
    Setup::shm().with("ZCOLL_REPRODUCIBLE", 1).run(4, |mut comm| {
        let [short, long] = [1, 100_000].map(|count| {
            let (mut all, mut share) = (vec![[1e8f32, 1.0, -1e8, 1.0][comm.rank()]; 4 * count], vec![0f32; count]);
            comm.reduce_scatter(&all, &mut share, Op::Sum).unwrap();
            comm.scan(&mut all, Op::Sum).unwrap();
            [share[0], all[0]]
        });
        assert_eq!(short, long);
    });
}

#[test]
fn an_ordered_op_keeps_rank_order_when_nodes_interleave() {
    #[derive(Clone, Copy, Debug, PartialEq)]
    struct Digits {
        scale: u16,
        value: u64,
    }
    element!(Digits { scale, value });
    let append = Op::ordered(|a: Digits, b: Digits| Digits {
        scale: a.scale + b.scale,
        value: a.value * 10u64.pow(b.scale.into()) + b.value,
    });
    for setup in Setup::all() {
        setup.run(6, |mut world| {
            let mut comm = world.split(0, world.rank() as i64 % 2).unwrap();
            for count in [1, 30_000] {
                let mut data = vec![Digits { scale: 1, value: comm.rank() as u64 + 1 }; count];
                comm.allreduce(&mut data, append.clone()).unwrap();
                assert!(data == vec![Digits { scale: 6, value: 123_456 }; count]);
            }
        });
    }
}

#[test]
fn no_rank_leaves_a_barrier_before_all_have_entered() {
    for setup in Setup::all() {
        let entered = AtomicUsize::new(0);
        setup.run(5, |mut comm| {
            for round in 1..=10 {
                if round % 5 == comm.rank() {
                    std::thread::sleep(Duration::from_millis(5));
                }
                entered.fetch_add(1, SeqCst);
                comm.barrier().unwrap();
                assert!(entered.load(SeqCst) >= 5 * round);
            }
        });
    }
}

#[test]
fn a_buffer_is_read_where_it_lies_by_the_ranks_of_its_node() {
    let moved = Setup::shm().run(3, |mut comm| {
        let rows = layout("vector(16,4096,8192,f64)");
        let mut data = Buffer::from_slice(&filled(&rows, |i| (i + comm.rank()) as f64)).unwrap();
        comm.bcast(rows.view_mut(&mut data).unwrap(), 1).unwrap();
        assert!(*data == filled(&rows, |i| (i + 1) as f64));
        (comm.counters().zero_copy_bytes, comm.counters().staged_bytes)
    });
    assert_eq!(moved, [(0, 0), (16 * 4096 * 8, 0), (0, 0)]);
}

#[test]
fn a_bad_argument_sends_nothing_and_leaves_the_communicator_usable() {
    Setup::shm().run(2, |mut comm| {
        let mut data = [1.0f64; 4];
        let refusals = [
            (comm.bcast(&mut data, 2), "the root is 2"),
            (comm.allreduce(&mut data, Op::BitOr), "not defined on f64"),
            (comm.allreduce_into(&[1.0f32; 8], &mut data, Op::Sum), "8 f32 on one side and 4 f64"),
            (comm.allreduce(&mut data, Op::ordered(|a: u64, _| a)), "the op takes u64"),
            (comm.allgather(&[1.0f64], &mut data), "1 f64 for each of 2 ranks"),
            (comm.alltoall(&[1.0f64; 3], &mut data[..3]), "cannot share 3 f64"),
            (comm.send(&data, 5, 0), "no rank 5"),
        ];
        for (outcome, words) in refusals {
            assert!(matches!(&outcome, Err(Error::Argument(text)) if text.contains(words)), "{outcome:?}");
        }
        assert_eq!(comm.counters(), Counters::default());
        comm.allreduce(&mut data, Op::Sum).unwrap();
        assert_eq!(data, [2.0; 4]);
    });
}

#[test]
#[ignore = "needs 9 GiB of memory"]
fn a_message_over_4_gib_arrives_whole() {
    for setup in [Setup::shm(), Setup::tcp(), Setup::verbs(Config::ROCE)] {
        setup.run(2, |mut comm| {
            let words = (1 << 29) + 12_345;
            let mut data: Vec<u64> = if comm.rank() == 0 { (0..words).collect() } else { vec![0; words as usize] };
            comm.bcast(&mut data, 0).unwrap();
            assert!(data.iter().copied().eq(0..words));
        });
    }
}
