//! Bcast by multicast, on the mock and on UDP over the loopback.

use super::offload::{counted, each_collective};
use super::*;

fn on_mock(loss: f64) -> Setup {
    Setup::verbs(Config { loss, ..Config::ROCE }).with("ZCOLL_OFFLOAD", "multicast")
}

fn on_udp() -> Setup {
    Setup::tcp().with("ZCOLL_OFFLOAD", "multicast")
}

fn forced(mut world: Comm) -> Comm {
    world.dup_offloading(Offloading::Multicast).unwrap()
}

fn checked_bcast(comm: &mut Comm, count: usize, root: usize) {
    let mut data = Vec::from_iter((0..count).map(|index| (index + comm.rank()) as u32));
    comm.bcast(&mut data, root).unwrap();
    assert!(data.into_iter().eq(root as u32..(root + count) as u32));
}

#[test]
fn it_takes_bcast_alone_and_is_right_under_any_loss() {
    for (setup, per_node) in
        [(on_mock(0.0), 1), (on_mock(0.05), 1), (on_mock(0.05), 2), (on_mock(1.0), 1), (on_udp(), 2)]
    {
        let offloaded = setup.with("ZCOLL_RANKS_PER_NODE", per_node).run(5, |world| each_collective(forced(world)));
        assert_eq!(offloaded, [[0, 0, 0, 0, 1, 0, 0, 0]; 5]);
    }
}

#[test]
fn it_is_used_only_where_it_is_modelled_to_win() {
    // With the usual gap, packets of the mock's 1 KiB cannot fill a link.
    let quick = || on_mock(0.0).with("ZCOLL_GAP", "20ns");
    let rails = Setup { spare_devices: 1, ..quick() };
    for (setup, size, wanted) in
        [(quick(), 2, [0, 0]), (quick(), 6, [1, 1]), (on_mock(0.0), 6, [1, 0]), (rails, 6, [1, 0])]
    {
        let offloaded = setup.run(size, |mut comm| {
            [2, 1 << 19].map(|count| {
                counted(&mut comm, |comm| {
                    checked_bcast(comm, count, 1);
                    Ok(())
                })
                .offloaded_calls
            })
        });
        assert_eq!(offloaded, vec![wanted; size]);
    }
}

#[test]
fn a_short_bcast_is_one_datagram_for_which_the_root_does_not_wait() {
    let (setup, in_step) = (on_mock(0.0), Barrier::new(6));
    setup.run(6, |mut comm| {
        comm.barrier().unwrap();
        in_step.wait();
        let before = setup.fabric().posted().len();
        in_step.wait();
        (comm.rank() == 2).then(|| checked_bcast(&mut comm, 100, 2));
        setup.fabric().carry_datagrams();
        in_step.wait();
        (comm.rank() != 2).then(|| checked_bcast(&mut comm, 100, 2));
        in_step.wait();
        let lens =
            Vec::from_iter(setup.fabric().posted()[before..].iter().flat_map(|it| &it.entries).map(|it| it.len()));
        in_step.wait();
        assert_eq!(lens, [432]);
    });
}

#[test]
fn a_long_bcast_is_sent_about_once_and_repairs_spare_the_root() {
    const LEN: usize = 8 << 20;
    for (size, loss) in [2, 8].into_iter().flat_map(|size| [(size, 0.0), (size, 0.01)]) {
        let setup = on_mock(loss);
        let repairs = setup.run(size, |world| {
            let mut comm = forced(world);
            checked_bcast(&mut comm, LEN / 4, 0);
            comm.barrier().map(|()| comm.counters().repair_bytes as usize).unwrap()
        });
        // All that any rank posted, headers and start-up included.
        let sent: usize = setup.fabric().posted().iter().flat_map(|each| &each.entries).map(|entry| entry.len()).sum();
        assert!((LEN..=LEN * 6 / 5).contains(&sent), "{size} ranks sent {sent}");
        assert!(repairs[0] < LEN / 30 && (loss == 0.0 || repairs[0] > 0), "{size} ranks repaired {repairs:?}");
    }
}

#[test]
fn a_lost_last_packet_is_repaired_by_a_root_that_computes_or_has_dropped_its_communicator() {
    for drops in [false, true] {
        let have_all = Barrier::new(4);
        on_mock(1.0).run(4, |mut world| {
            let mut comm = world.dup().unwrap();
            // Longer than it takes to call a rank lost that has closed a communicator.
            std::thread::sleep(Duration::from_millis(if comm.rank() == 3 { 700 } else { 20 * comm.rank() as u64 }));
            checked_bcast(&mut comm, 3, 0);
            let _kept = (!drops).then_some(comm);
            have_all.wait();
        });
    }
}

#[test]
fn a_root_that_exits_waits_for_a_late_rank() {
    for setup in [on_mock(1.0), on_udp()] {
        setup.run(7, |mut comm| {
            std::thread::sleep(Duration::from_millis(if comm.rank() == 1 { 300 } else { 0 }));
            (0..20).for_each(|_| checked_bcast(&mut comm, 3000, 0));
        });
    }
}

#[test]
fn a_root_that_leaves_without_its_call_is_named() {
    let errors = on_mock(0.0).run(4, |mut comm| {
        checked_bcast(&mut comm, 3, 0);
        (comm.rank() > 0).then(|| comm.bcast(&mut 1u8, 0).unwrap_err().lost_rank())
    });
    assert_eq!(errors[1..], [Some(Some(0)); 3]);
}

#[test]
fn it_is_left_once_the_fabric_is_seen_not_to_forward_it() {
    on_mock(1.0).run(4, |world| {
        let mut comm = forced(world);
        (0..40).for_each(|call| checked_bcast(&mut comm, 10_000, call % 4));
        let last = counted(&mut comm, |comm| {
            checked_bcast(comm, 10_000, 0);
            Ok(())
        });
        assert_eq!((last.offloaded_calls, last.refused_calls, last.multicast_bytes), (0, 1, 0));
    });
}

#[test]
fn communicators_in_one_group_keep_their_packets_apart() {
    for setup in [on_mock(0.0), on_udp().with("ZCOLL_MULTICAST_GROUP", "239.195.1.2")] {
        setup.run(3, |mut world| {
            let comms = [forced(world.dup().unwrap()), forced(world)];
            std::thread::scope(|threads| {
                for (root, mut comm) in comms.into_iter().enumerate() {
                    threads.spawn(move || (0..20).for_each(|_| checked_bcast(&mut comm, 12_500, root)));
                }
            });
        });
    }
}

#[test]
fn a_call_unlike_the_roots_is_a_mismatch() {
    type Odd = fn(&mut Comm) -> Result<()>;
    let odd_calls: [Odd; 4] = [
        |comm| comm.bcast(&mut [0f32; 1000], 0),
        |comm| comm.bcast(&mut [0i32; 1024], 0),
        |comm| comm.bcast(&mut [0f32; 1024], 2),
        |comm| comm.scan(&mut 1, Op::Sum),
    ];
    for odd in odd_calls {
        let outcomes = on_mock(0.0).run(4, |mut comm| {
            let outcome = if comm.rank() == 1 { odd(&mut comm) } else { comm.bcast(&mut [1f32; 1024], 0) };
            assert!(comm.rank() != 1 || outcome.is_err());
            outcome.and_then(|()| comm.barrier())
        });
        assert!(outcomes.iter().all(|outcome| matches!(outcome, Err(Error::Mismatch(_)))), "{outcomes:?}");
    }
}
