//! `ZCOLL_OFFLOAD=auto` on the stand-in for UCC with a SHARP layer.

use std::ffi::{CStr, c_char};

use sharp_stand_in::LONGEST_BCAST;

use super::offload::{counted, each_collective, mismatches_are_errors};
use super::*;

pub(super) fn sharp(setup: Setup) -> Setup {
    setup.with("ZCOLL_UCC_LIBRARY", sharp_stand_in::path())
}

/// The ranks and the devices of each context that this rank has made.
fn contexts() -> String {
    stand_in(b"stand_in_contexts\0")
}

/// Calls one of the functions that the stand-in has beyond UCC's.
pub(super) fn stand_in(name: &[u8]) -> String {
    // SAFETY: the stand-in has the function, which returns a string of this thread's.
    unsafe {
        let library = libloading::Library::new(sharp_stand_in::path()).unwrap();
        let list = library.get::<extern "C" fn() -> *const c_char>(name).unwrap();
        CStr::from_ptr(list()).to_str().unwrap().to_owned()
    }
}

#[test]
fn auto_offloads_typed_calls_and_runs_what_is_refused_itself() {
    for (size, per_node) in [(4, 1), (7, 2)] {
        let counts = sharp(Setup::tcp()).with("ZCOLL_RANKS_PER_NODE", per_node).run(size, |mut comm| {
            assert_eq!(comm.provider(), Some("ucc (SHARP)"));
            let (rank, mut counts) = (comm.rank(), Vec::new());
            // The second call of a size is not rehearsed.
            for count in [3, 3, LONGEST_BCAST / 8 + 1, LONGEST_BCAST / 8 + 1] {
                let strided = layout(&format!("vector({count},1,{},f64)", 2 + rank % 2));
                let own = || filled(&strided, |i| (i % 2 + rank) as f64);
                let (mut sum, mut copy, mut product) = (own(), own(), own());
                let calls = [
                    counted(&mut comm, |comm| comm.allreduce(strided.view_mut(&mut sum)?, Op::Sum)),
                    counted(&mut comm, |comm| comm.bcast(strided.view_mut(&mut copy)?, 1)),
                    counted(&mut comm, |comm| comm.allreduce(strided.view_mut(&mut product)?, Op::Product)),
                ];
                assert!(sum == filled(&strided, |i| (0..size).map(|rank| i % 2 + rank).sum::<usize>() as f64));
                assert!(copy == filled(&strided, |i| (i % 2 + 1) as f64));
                assert!(product == filled(&strided, |i| (0..size).map(|rank| i % 2 + rank).product::<usize>() as f64));
                counts.push(calls.map(|call| (call.offloaded_calls, call.refused_calls)));
            }
            counts
        });
        // A product is refused when it is set up, and a long bcast when it is posted.
        let (short, long) = ([(1, 0), (1, 0), (0, 1)], [(1, 0), (0, 1), (0, 1)]);
        assert_eq!(counts, vec![[short, short, long, long]; size]);
    }
}

#[test]
fn every_collective_is_right_whatever_is_refused() {
    // The layer has no reduce, and no short allgather. Between two levels, reduce_scatter is an allreduce.
    for (size, per_node) in [(4, 1), (7, 2)] {
        let setup = sharp(Setup::tcp()).with("ZCOLL_RANKS_PER_NODE", per_node).with("ZCOLL_SEGMENT", LONGEST_BCAST);
        let offloaded = setup.run(size, each_collective);
        assert!(offloaded.iter().all(|each| *each == offloaded[0]), "{offloaded:?}");
        assert_eq!([0, 1, 4, 5, 7].map(|call| offloaded[0][call]), [1, 0, 1, 1, 0]);
    }
}

#[test]
fn a_long_reduce_scatter_and_allgather_are_offloaded() {
    const EACH: usize = 5000;
    sharp(Setup::tcp()).run(4, |mut comm| {
        let (rank, mut share, mut all) = (comm.rank(), vec![0usize; EACH], vec![0usize; 4 * EACH]);
        let own: Vec<_> = (0..4 * EACH).map(|i| i + rank).collect();
        let calls = counted(&mut comm, |comm| {
            comm.reduce_scatter(&own, &mut share, Op::Sum).and_then(|()| comm.allgather(&share, &mut all))
        });
        assert!(calls.offloaded_calls == 2 && all.into_iter().eq((0..4 * EACH).map(|i| 4 * i + 6)));
    });
}

#[test]
fn only_leaders_have_a_context_and_it_names_their_port() {
    let setup = sharp(Setup::verbs(Config::INFINIBAND)).with("ZCOLL_RANKS_PER_NODE", 2);
    setup.run(8, |mut world| {
        let crate::Fabric::Verbs { device, port, .. } = world.fabric().clone() else { panic!("it is not on verbs") };
        let (own, rank) = (format!("[4 on {device}:{port}]"), world.rank());
        assert_eq!((world.dup().unwrap().provider(), contexts()), (world.provider(), own.repeat(1 - rank % 2)));
        // The second ranks of the nodes now lead too.
        let mut column = world.split(rank as u64 % 2, 0).unwrap();
        assert_eq!((counted(&mut column, Comm::barrier).offloaded_calls, contexts()), (1, own));
    });
}

#[test]
fn a_long_call_is_spread_over_a_team_on_every_rail() {
    for per_node in [1, 2] {
        let setup = sharp(Setup { spare_devices: 1, ..Setup::verbs(Config::INFINIBAND) });
        let seen = setup.with("ZCOLL_RANKS_PER_NODE", per_node).run(4 * per_node, |mut comm| {
            let (rank, size, mut bytes) = (comm.rank(), comm.size(), 0);
            for count in [1, 1000, 1 << 17, (1 << 18) + 1, 1 << 17] {
                let strided = layout(&format!("vector({count},1,{},f64)", 2 + rank % 2));
                let (mut sum, before) = (filled(&strided, |i| (i + rank) as f64), stand_in(b"stand_in_bytes\0"));
                let call = counted(&mut comm, |comm| comm.allreduce(strided.view_mut(&mut sum)?, Op::Sum));
                assert!(
                    call.offloaded_calls == 1 && sum == filled(&strided, |i| (size * i + size * (size - 1) / 2) as f64)
                );
                let on_ports =
                    |text: String| Vec::from_iter(text.split_whitespace().map(|it| it.parse::<usize>().unwrap()));
                let sent = std::iter::zip(on_ports(stand_in(b"stand_in_bytes\0")), on_ports(before));
                bytes = sent.map(|(after, before)| after - before).max().unwrap();
            }
            (contexts(), bytes)
        });
        let ports = std::collections::HashSet::<_>::from_iter(seen.iter().flat_map(|it| it.0.split_terminator(']')));
        // Each port carries half of the last call, and the check of its stamp.
        assert!(ports.len() == 8 && seen.iter().all(|it| it.1 == (1 << 19) + 32), "{seen:?}");
    }
}

/// The stand-in's links are slow enough here that the processor's time does not count.
#[test]
#[ignore = "a benchmark, which scripts/bench-offload runs"]
fn modelled_times() {
    let (delay, rate) = sharp_stand_in::model().expect("SHARP_STAND_IN_MODEL is set");
    for (rails, per_node) in [(1, 1), (1, 2), (2, 1), (2, 2), (4, 1), (4, 4)] {
        let setup = sharp(Setup { spare_devices: rails - 1, ..Setup::verbs(Config::INFINIBAND) });
        let (size, lens) = (4 * per_node, [8, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 8 << 20]);
        let in_step = Barrier::new(size);
        let times = setup.with("ZCOLL_RANKS_PER_NODE", per_node).run(size, |mut comm| {
            lens.map(|len| {
                let strided = layout(&format!("vector({},1,2,f64)", len / 8));
                let (ones, mut sum) = (filled(&strided, |_| 1.0), filled(&strided, |_| 0.0));
                // The first call is rehearsed.
                let [_, time] = [(); 2].map(|()| {
                    let start = (in_step.wait(), std::time::Instant::now()).1;
                    comm.allreduce_into(strided.view(&ones).unwrap(), strided.view_mut(&mut sum).unwrap(), Op::Sum)
                        .unwrap();
                    start.elapsed().as_secs_f64()
                });
                assert!(sum == filled(&strided, |_| size as f64));
                time
            })
        });
        let over = |(index, len): (usize, &usize)| {
            let time = times.iter().map(|rank| rank[index]).fold(0.0, f64::max);
            format!(" {len} B {:.2} |", time / (delay.as_secs_f64() + *len as f64 / rate / rails as f64))
        };
        println!("| rails {rails}, ranks a node {per_node} |{}", String::from_iter(lens.iter().enumerate().map(over)));
    }
}

#[test]
fn auto_goes_without_on_fewer_nodes_than_the_layer_takes() {
    let sums = sharp(Setup::tcp()).run(3, |mut comm| {
        let mut sum = 1;
        comm.allreduce(&mut sum, Op::Sum).map(|()| (comm.provider(), sum)).unwrap()
    });
    assert_eq!(sums, [(None, 3); 3]);
}

#[test]
fn a_leader_that_ends_long_after_the_others_holds_none_up_and_flushes_to_none() {
    let have_ended = Barrier::new(4);
    sharp(Setup::tcp()).run(4, |mut comm| {
        assert_eq!(counted(&mut comm, Comm::barrier).offloaded_calls, 1);
        let kept = (comm.rank() == 2).then_some(comm);
        have_ended.wait();
        drop(kept);
    });
}

#[test]
fn leaders_that_disagree_are_reported() {
    mismatches_are_errors(4, || sharp(Setup::tcp()));
}
