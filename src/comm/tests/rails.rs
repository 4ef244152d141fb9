//! Nodes with several ports. Device `10 r + k` is rank r's view of its node's port k.

use super::boards::each_collective;
use super::*;

fn with_rails(rails: usize, per_node: usize, fabric: fn(usize) -> usize) -> Setup {
    Setup { spare_devices: rails - 1, ..Setup::verbs(Config { fabric, ..Config::INFINIBAND }) }
        .with("ZCOLL_RANKS_PER_NODE", per_node)
}

/// The percentage of a long call's bytes that each of the first three rails carries.
fn shares(setup: &Setup, size: usize, call: fn(&mut Comm, &mut [u64]) -> Result<()>) -> [usize; 3] {
    setup.run(size, |mut comm| call(&mut comm, &mut vec![1; 3 << 16]).unwrap());
    shares_so_far(setup)
}

fn shares_so_far(setup: &Setup) -> [usize; 3] {
    let mut bytes = [0; 3];
    for posted in setup.fabric().posted() {
        bytes[posted.device % 10] += posted.entries.iter().map(|entry| entry.len()).sum::<usize>();
    }
    bytes.map(|each| (100.0 * each as f64 / bytes.iter().sum::<usize>() as f64).round() as usize)
}

#[test]
fn long_calls_use_every_rail_whether_or_not_the_rails_are_joined() {
    type Collective = fn(&mut Comm, &mut [u64]) -> Result<()>;
    let calls: [Collective; 3] = [
        |comm, data| comm.allreduce(data, Op::Sum),
        |comm, data| comm.bcast(data, 1),
        |comm, data| comm.reduce(data, Op::Sum, 3),
    ];
    for call in calls {
        for fabric in [|_| 0, |id| id % 10] {
            assert_eq!(shares(&with_rails(2, 2, fabric), 6, call), [50, 50, 0]);
        }
    }
    assert_eq!(shares(&with_rails(3, 4, |id| id % 10), 8, calls[0]), [33; 3]);
}

#[test]
fn one_rank_fills_every_rail_with_no_copy() {
    for fabric in [|_| 0, |id| id % 10] {
        let (setup, blocks) = (with_rails(2, 1, fabric), layout("vector(128,4096,4200,f64)"));
        setup.run(2, |mut comm| {
            let mut data = filled(&blocks, |i| if comm.rank() == 0 { i as f64 } else { 0.0 });
            (0..4).for_each(|_| comm.bcast(blocks.view_mut(&mut data).unwrap(), 0).unwrap());
            assert!(data == filled(&blocks, |i| i as f64) && comm.counters().staged_bytes < 1000);
        });
        assert!(shares_so_far(&setup)[..2].iter().all(|&share| share >= 30), "{:?}", shares_so_far(&setup));
    }
}

#[test]
fn a_rail_that_does_not_reach_every_node_is_left_out() {
    let cut = with_rails(3, 2, |id| if id == 30 { 9 } else { id % 10 });
    let shares = shares(&cut, 4, |comm, data| comm.allreduce(data, Op::Sum));
    assert!(shares[0] == 0 && shares[1].abs_diff(50) < 20, "{shares:?}");
}

#[test]
fn ranks_agree_on_the_rails_that_they_all_have_and_a_list_chooses_them() {
    let devices = |lists: [&'static str; 4]| {
        let listed = |rank: usize| vec![("ZCOLL_DEVICE", lists[rank].to_owned())];
        with_rails(3, 2, |_| 0).try_run(4, listed, |comm| match comm.map(|comm| comm.fabric().clone()) {
            Ok(crate::Fabric::Verbs { device, .. }) => device,
            other => format!("{other:?}"),
        })
    };
    assert_eq!(
        devices(["mock1,mock2", "MOCK11, mock12:2,", "mock21 mock22", "mock32,mock31"]),
        ["mock1", "mock12", "mock21", "mock32"]
    );
    assert!(devices(["auto", "auto", "mock22", "auto"])[2] == "mock22");
    assert!(
        devices(["mock0,mock7", "auto", "auto", "auto"])
            .iter()
            .all(|error| error.contains("on mock7") && error.contains("mock2 port 2"))
    );
}

#[test]
fn ranks_on_rails_that_are_not_joined_still_reach_each_other() {
    let config = Config { fabric: |id| id % 10, locked_memory: 8 << 20, ..Config::INFINIBAND };
    let job = |mut comm: Comm| {
        let (rank, size) = (comm.rank(), comm.size());
        for count in [1, 20_000] {
            each_collective(&mut comm, count);
            each_collective(&mut comm.split(rank as u64 % 2, 0).unwrap(), count);
        }
        let mut window = comm.window(Buffer::from_slice(&[rank; 20_000]).unwrap()).unwrap();
        for distance in 1..size {
            let (from, mut room) = ((rank + size - distance) % size, vec![0; 20_000]);
            comm.sendrecv(&vec![rank; 20_000], (rank + distance) % size, &mut room, None, distance as u32).unwrap();
            assert!(room == [from; 20_000]);
            room.fill(0);
            window.get(&mut room, Target::new(from, 0)).unwrap();
            assert!(room == [from; 20_000]);
        }
        window.fence().unwrap();
    };
    // With 4 ranks, one is alone on its node, so every rank opens both rails.
    for size in [8, 4] {
        Setup { spare_devices: 1, ..Setup::verbs(config) }.with("ZCOLL_RANKS_PER_NODE", 3).run(size, job);
    }
}
