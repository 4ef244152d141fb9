//! Connections that break and ports that fail, under whole jobs.

use super::sharp::{sharp, stand_in};
use super::*;
use crate::transport::verbs::mock::Alarm;

fn hasty(setup: Setup) -> Setup {
    Setup { is_hasty: true, ..setup }.with("ZCOLL_OFFLOAD", "off")
}

fn two_rails(per_node: usize, fabric: fn(usize) -> usize) -> Setup {
    let config = Config { fabric, locked_memory: 8 << 20, ..Config::ROCE };
    hasty(Setup { spare_devices: 1, ..Setup::verbs(config) }).with("ZCOLL_RANKS_PER_NODE", per_node)
}

/// A sum, a message round the ring, and accesses to the next rank's window, which show what is lost or done twice.
fn step(comm: &mut Comm, window: &mut Window<u64>, count: u64, len: usize) {
    let (rank, size, rows) = (comm.rank(), comm.size(), layout(&format!("vector({len},256,300,f64)")));
    let mut data = filled(&rows, |i| (i + rank) as f64);
    comm.allreduce(rows.view_mut(&mut data).unwrap(), Op::Sum).unwrap();
    assert!(data == filled(&rows, |i| (i * size + size * (size - 1) / 2) as f64));
    let (next, before, own) =
        ((rank + 1) % size, (rank + size - 1) % size, |rank| vec![count + rank as u64; 256 * len]);
    let mut room = own(99);
    comm.sendrecv(&own(rank), next, &mut room, before, 0).unwrap();
    assert!(room == own(before));
    comm.sendrecv(&vec![count as f64; 256 * len], next, rows.view_mut(&mut data).unwrap(), before, 0).unwrap();
    assert!(data == filled(&rows, |_| count as f64));
    window.accumulate(&2u64, Target::new(next, 0), Op::Sum).unwrap();
    assert_eq!(window.fetch_and_op(1, Target::new(next, 0), Op::Sum), Ok(3 * count + 2));
    window.put(&[count; 3000], Target::new(next, 1)).unwrap();
    assert!(window.local(|own| own[1..] == [count; 3000]).unwrap());
}

/// Takes steps until `goes_on` is false on some rank, and returns the counters.
fn steps(mut comm: Comm, mut goes_on: impl FnMut(&Comm, u64) -> bool) -> Counters {
    let mut window = comm.window(Buffer::zeroed(3001).unwrap()).unwrap();
    for count in 0.. {
        step(&mut comm, &mut window, count, [1, 20, 200][count as usize % 3]);
        let own = u8::from(goes_on(&comm, count));
        if comm.allreduce_value(own, Op::Min) == Ok(0) {
            break;
        }
    }
    comm.counters()
}

#[test]
fn calls_do_not_notice_connections_that_break_at_any_moment() {
    for setup in
        [Setup::tcp(), Setup::tcp().with("ZCOLL_RANKS_PER_NODE", 2), Setup::verbs(Config::ROCE), two_rails(1, |_| 0)]
    {
        hasty(setup).run(3, |comm| {
            let (engine, (running, stopped)) = (comm.group.engine.clone(), channel::<()>());
            let (mut rng, (stepped, steps_taken)) = (fastrand::Rng::with_seed(comm.rank() as u64), channel::<()>());
            let breaker = std::thread::spawn(move || {
                let mut pause = 40_000;
                while stopped.recv_timeout(Duration::from_micros(rng.u64(..pause))) == Err(RecvTimeoutError::Timeout) {
                    engine.break_connections();
                    // On a slow machine, breaks could come faster than connections are made.
                    pause = if steps_taken.try_iter().count() > 0 { 40_000 } else { pause + pause / 2 };
                }
            });
            steps(comm, |comm, count| {
                stepped.send(()).unwrap();
                comm.rank() < 2 || count < 12 || comm.counters().reconnections < 30
            });
            drop(running);
            breaker.join().unwrap();
        });
    }
}

#[test]
fn a_packet_that_is_lost_after_its_send_has_returned_is_sent_again_while_its_sender_is_away() {
    let (setup, received) = (Setup::verbs(Config::ROCE), Barrier::new(2));
    setup.run(2, |mut comm| {
        comm.barrier().unwrap();
        received.wait();
        let mut value = 7 * (1 - comm.rank());
        if comm.rank() == 0 {
            setup.fabric().fail_request(0, Loss::Dropped);
            comm.send(&value, 1, 0).unwrap();
        } else {
            comm.recv(&mut value, None, 0).unwrap();
        }
        received.wait();
        assert_eq!((value, comm.counters().reconnections), (7, 1));
    });
}

#[test]
fn a_rank_that_exits_first_sees_to_what_a_break_has_lost() {
    let setup = Setup::verbs(Config::ROCE);
    setup.run(2, |mut comm| {
        let mut data = vec![comm.rank(); 5000];
        comm.barrier().unwrap();
        (comm.rank() == 0).then(|| setup.fabric().fail_request(2, Loss::Dropped));
        comm.bcast(&mut data, 0).unwrap();
        assert!(data == [0; 5000]);
    });
}

/// Runs a job in which `fault` strikes some devices. It is mended once the `witness` has lost a path, and the job ends
/// when they are in use again.
fn lose_and_regain(setup: &Setup, [size, witness]: [usize; 2], devices: &[usize], fault: fn(&Fabric, usize, bool)) {
    let (mut since, fabric) = (Mutex::new(0), setup.fabric());
    setup.run(size, |comm| {
        let mut has_mended = false;
        steps(comm, |comm, count| {
            let Counters { paths_lost, paths_back, .. } = comm.counters();
            if comm.rank() == witness && (count == 2 || (paths_lost > 0 && !std::mem::replace(&mut has_mended, true))) {
                devices.iter().for_each(|&device| fault(fabric, device, count == 2));
                *since.lock().unwrap() = fabric.posted().len();
            }
            let is_used = || {
                fabric.posted()[*since.lock().unwrap()..]
                    .iter()
                    .any(|it| devices.contains(&it.device) && it.remote.is_some())
            };
            comm.rank() != witness || paths_back == 0 || !is_used()
        })
    });
    assert!(*since.get_mut().unwrap() > 0);
}

#[test]
fn the_other_rail_takes_over_from_one_that_is_lost_until_it_is_back() {
    let faults: [fn(&Fabric, usize, bool); 2] =
        [Fabric::cut, |fabric, device, is_down| fabric.set_port(device, !is_down)];
    for (rail, fault) in faults.into_iter().enumerate() {
        lose_and_regain(&two_rails(1, |id| id % 10), [2, 1], &[10 + rail], fault);
    }
}

#[test]
fn a_rank_that_keeps_to_one_rail_opens_another_when_that_is_lost() {
    for (rail, fabric) in [(0, (|_| 0) as fn(_) -> _), (1, |id| id % 10)] {
        lose_and_regain(&two_rails(2, fabric), [4, 2 + rail], &[20, 30, 21, 31][2 * rail..][..2], Fabric::cut);
    }
}

#[test]
fn an_overrun_or_a_dead_device_moves_the_traffic_or_is_named() {
    for (alarm, words) in [(Alarm::Queues, "has overrun"), (Alarm::Device, "fatal error")] {
        let setup = two_rails(1, |_| 0);
        setup.run(2, |comm| {
            steps(comm, |_, count| (count == 1).then(|| setup.fabric().raise(0, alarm)).is_some() || count < 5)
        });

        let setup = hasty(Setup::verbs(Config::ROCE)).with("ZCOLL_RECONNECT_TIMEOUT", "0.2");
        setup.run(2, |mut comm| {
            (comm.rank() == 0).then(|| setup.fabric().raise(0, alarm));
            let error = (0..).find_map(|_| comm.barrier().err()).unwrap().to_string();
            assert!(error.contains(words) && error.contains("mock0 port 2"), "{error}");
        });
    }
}

#[test]
fn a_device_that_dies_between_acknowledging_a_write_and_placing_it_loses_no_byte() {
    for (device, nth) in [10, 11].into_iter().flat_map(|device| (1..4).map(move |nth| (device, nth))) {
        let setup = two_rails(1, |_| 0);
        setup.fabric().die_at_write(device, nth);
        setup.run(2, |comm| steps(comm, |comm, count| count < 3 || comm.counters().reconnections == 0));
    }
}

#[test]
fn a_stall_that_the_adapter_has_yet_to_answer_with_a_resend_costs_no_reconnection() {
    let (setup, connected) = (Setup::verbs(Config::ROCE).with("ZCOLL_OFFLOAD", "off"), Barrier::new(3));
    setup.run(3, |mut comm| {
        comm.barrier().unwrap();
        // An earlier cut could hold rank 1 in that barrier, and only rank 1 ends the cut.
        connected.wait();
        let mut data = vec![comm.rank(); 5000];
        match comm.rank() {
            0 => {
                setup.fabric().cut(0, true);
                comm.send(&data, 2, 0).and(comm.send(&0u8, 1, 0)).and(comm.barrier()).unwrap();
            }
            1 => {
                std::thread::sleep(Duration::from_millis(1700));
                setup.fabric().cut(0, false);
                comm.recv(&mut 0u8, Some(0), 0).and(comm.barrier()).unwrap();
            }
            _ => comm.recv(&mut data, Some(0), 0).and(comm.barrier()).unwrap(),
        }
        assert_eq!(comm.counters().reconnections, 0);
    });
}

#[test]
fn where_one_rank_has_no_path_left_only_that_one_is_lost() {
    let (setup, done) = (hasty(Setup::verbs(Config::ROCE)).with("ZCOLL_RECONNECT_TIMEOUT", "0.3"), Barrier::new(4));
    setup.run(4, |mut comm| {
        comm.alltoall(&[0u8; 4 * 9000][..], &mut [0u8; 4 * 9000][..]).unwrap();
        done.wait();
        setup.fabric().cut(0, true);
        let outcome = (0..).find_map(|_| comm.alltoall(&[0u8; 4 * 9000][..], &mut [0u8; 4 * 9000][..]).err());
        assert_eq!(outcome.unwrap().lost_rank(), Some(0));
        if comm.rank() == 0 {
            for _ in 0..2 {
                assert!(comm.shrink().unwrap_err().to_string().contains("only 1 of the 4 ranks"));
            }
            assert_eq!(comm.shrink_anyway().unwrap().size(), 1);
        } else {
            assert_eq!(comm.shrink().unwrap().allreduce_value(1, Op::Sum), Ok(3));
        }
        done.wait();
    });
}

#[test]
fn connecting_is_tried_again_when_it_times_out_at_start_up_or_later() {
    let setup = hasty(Setup::verbs(Config::ROCE));
    setup.fabric().time_out(5);
    setup.run(3, |comm| {
        setup.fabric().time_out(3);
        steps(comm, |_, count| count < 2)
    });
}

#[test]
fn the_least_recently_used_queue_pairs_make_room_for_others() {
    let counters = hasty(Setup::verbs(Config { max_qp: 4, ..Config::INFINIBAND })).run(8, |mut comm| {
        for count in [9000, 1, 100_000] {
            let mut output = vec![99u8; 8 * count];
            comm.alltoall(&vec![comm.rank() as u8; output.len()], &mut output).unwrap();
            assert!(output.iter().enumerate().all(|(i, &from)| usize::from(from) == i / count));
        }
        comm.counters()
    });
    assert!(counters.iter().all(|counters| counters.reconnections > 0));
}

#[test]
fn a_fence_does_not_overtake_a_put_whose_bytes_are_not_yet_in_place() {
    hasty(Setup::verbs(Config { placing: 100_000, ..Config::ROCE })).run(4, |mut comm| {
        let mut window = comm.window(Buffer::<usize>::zeroed(4).unwrap()).unwrap();
        for round in 1..5 {
            (0..4).for_each(|target| window.put(&round, Target::new(target, comm.rank())).unwrap());
            assert_eq!(window.local(|own| own.to_vec()), Ok(vec![round; 4]));
        }
    });
}

#[test]
fn a_provider_is_paused_while_a_port_is_down_and_taken_up_again_if_it_still_works() {
    for is_broken in [false, true] {
        let (setup, in_step) = (sharp(two_rails(1, |_| 0)).with("ZCOLL_OFFLOAD", "auto"), Barrier::new(4));
        setup.run(4, |mut comm| {
            let bcast = |comm: &mut Comm| {
                let (mut data, before) = (vec![comm.rank(); 5000], comm.counters());
                comm.bcast(&mut data, 1).unwrap();
                assert!(data == [1; 5000]);
                let calls = comm.counters() - before;
                (calls.offloaded_calls, calls.refused_calls)
            };
            assert_eq!(bcast(&mut comm), (1, 0));
            in_step.wait();
            (comm.rank() == 0).then(|| setup.fabric().set_port(0, false));
            while comm.provider().is_some() {
                comm.group.engine.progress(false);
                std::thread::yield_now();
            }
            assert!((0..300).all(|_| bcast(&mut comm) == (0, 0)) && comm.dup().unwrap().provider().is_none());
            in_step.wait();
            (comm.rank() == 0).then(|| setup.fabric().set_port(0, true));
            is_broken.then(|| stand_in(b"stand_in_break\0"));
            let first = std::iter::repeat_with(|| bcast(&mut comm)).find(|&calls| calls != (0, 0));
            assert_eq!([first.unwrap(), bcast(&mut comm)], [if is_broken { (0, 1) } else { (1, 0) }; 2]);
        });
    }
}
