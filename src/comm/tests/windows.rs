//! One-sided operations.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::*;

fn zeros(comm: &mut Comm, len: usize) -> Window<f64> {
    comm.window(Buffer::zeroed(len).unwrap()).unwrap()
}

#[test]
fn a_type_longer_than_a_packet_reaches_its_target() {
    let squares: Vec<isize> = (1..=1024).map(|n| n * n).collect();
    let datatype = Datatype::of::<f64>().indexed_block(1, &squares).unwrap();
    for setup in Setup::all() {
        setup.with("ZCOLL_EAGER_LIMIT", "1KiB").run(3, |mut comm| {
            let mut window = zeros(&mut comm, (1 << 20) + 1);
            let next = Target::new((comm.rank() + 1) % 3, 0).with(&datatype);
            window.accumulate(&[1.0; 1024], next, Op::Sum).unwrap();
            let memory = window.into_buffer().unwrap();
            let found: Vec<_> = (0..).zip(memory.iter().copied()).filter(|entry| entry.1 != 0.0).collect();
            assert!(found.into_iter().eq(squares.iter().map(|&square| (square, 1.0))));
        });
    }
}

#[test]
fn a_get_whose_delivery_is_delayed_has_its_data_when_its_wait_returns() {
    let (setup, every_other) = (Setup::verbs(Config::ROCE), layout("vector(4,1,2,f64)"));
    setup.run(2, |mut comm| {
        let mut window = comm.window(Buffer::from_slice(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]).unwrap()).unwrap();
        if comm.rank() == 0 {
            let mut room = [0.0; 7];
            setup.fabric().hold(true);
            scope(|scope| {
                let mut get =
                    scope.get(&mut window, every_other.view_mut(&mut room)?, Target::new(1, 0).with(&every_other))?;
                assert_eq!(get.wait_timeout(Duration::from_millis(50)), Ok(None));
                setup.fabric().hold(false);
                get.wait()
            })
            .unwrap();
            assert_eq!(room, [1.0, 0.0, 3.0, 0.0, 5.0, 0.0, 7.0]);
        }
        window.fence().unwrap();
    });
}

#[test]
fn eight_ranks_lose_no_update() {
    let strided = layout("vector(4,1,3,f64)");
    for setup in Setup::all() {
        setup.run(8, |mut comm| {
            let mut window = zeros(&mut comm, 10);
            (0..10_000).for_each(|_| window.accumulate(&[1.0; 4], Target::new(0, 0).with(&strided), Op::Sum).unwrap());
            let sum = if comm.rank() == 0 { 80_000.0 } else { 0.0 };
            assert_eq!(window.local(|own| own.to_vec()).unwrap(), [sum, 0.0, 0.0, sum, 0.0, 0.0, sum, 0.0, 0.0, sum]);
        });
    }
}

#[test]
fn a_target_that_makes_no_call_still_serves_and_accesses_keep_their_order() {
    for setup in Setup::all() {
        let finished = AtomicBool::new(false);
        setup.run(3, |mut comm| {
            let (mut window, far) = (zeros(&mut comm, 5000), Target::new(2, 0));
            if comm.rank() == 0 {
                // Long enough for the target's progress thread to have gone to sleep.
                std::thread::sleep(Duration::from_millis(30));
                let (mut old, mut new) = (vec![0.0; 5000], vec![0.0; 5000]);
                window.accumulate(&vec![9.0; 5000], far, Op::Sum).unwrap();
                window.put(&vec![1.0; 5000], far).unwrap();
                window.accumulate(&vec![2.0; 5000], far, Op::Sum).unwrap();
                window.get_accumulate(&vec![5.0; 5000], &mut old, far, Op::Replace).unwrap();
                window.accumulate(&vec![2.0; 5000], far, Op::Product).unwrap();
                window.get(&mut new, far).unwrap();
                assert!(old == [3.0; 5000] && new == [10.0; 5000]);
                finished.store(true, SeqCst);
            }
            while !finished.load(SeqCst) {
                std::thread::sleep(Duration::from_millis(1));
            }
        });
    }
}

#[test]
fn long_runs_go_by_rdma_unless_the_window_cannot_be_registered() {
    let (rows, narrow) = (layout("vector(64,4096,8192,f64)"), layout("vector(1024,256,384,f64)"));
    for (locked_memory, direct) in [(usize::MAX, 2 << 20), (7 << 20, 0)] {
        let setup = Setup::verbs(Config { locked_memory, ..Config::INFINIBAND });
        let counters = setup.run(2, |mut comm| {
            let (mut window, target) = (zeros(&mut comm, 64 * 8192), Target::new(1, 0).with(&rows));
            let (data, mut room) = (filled(&narrow, |i| i as f64), filled(&narrow, |_| 0.0));
            let before = comm.counters();
            // The target serves accesses in the background, so none may start before it has read its counters.
            comm.barrier().unwrap();
            if comm.rank() == 0 {
                window.put(narrow.view(&data).unwrap(), target).unwrap();
                window.get(narrow.view_mut(&mut room).unwrap(), target).unwrap();
                assert!(room == data);
            }
            window.fence().unwrap();
            comm.counters() - before
        });
        assert_eq!((counters[0].zero_copy_bytes, counters[0].zero_copy_received_bytes), (direct, direct));
        assert_eq!((counters[1].staged_bytes == 0, counters[0].window_ops), (direct > 0, 2));
    }
}

#[test]
fn a_type_is_sent_once_and_eviction_loses_nothing() {
    Setup::tcp().run(2, |mut comm| {
        let (mut window, other) = (zeros(&mut comm, 200), 1 - comm.rank());
        let mut add = |gap: isize| {
            let pair = Datatype::of::<f64>().indexed_block(1, &[0, gap]).unwrap();
            window.accumulate(&[1.0; 2], Target::new(other, 0).with(&pair), Op::Sum).unwrap();
        };
        (1..200).chain(1..200).for_each(&mut add);
        let own = window.local(|own| own.to_vec()).unwrap();
        assert!(own[0] == 398.0 && own[1..] == [2.0; 199]);

        let before = comm.counters();
        let known = layout("indexed_block(1,[0,199],f64)");
        window.accumulate(&[1.0; 2], Target::new(other, 0).with(&known), Op::Sum).unwrap();
        window.fence().unwrap();
        // Sixteen bytes went out, and the other rank's may have come in before the first reading.
        assert!(matches!((comm.counters() - before).staged_bytes, 16 | 32));
    });
}

#[test]
fn a_bad_access_changes_nothing_and_leaves_the_window_usable() {
    let (mixed, twice) = (layout("struct([1,1],[0,8],[f64,i64])"), layout("vector(2,1,0,f64)"));
    for setup in Setup::all() {
        setup.run(3, |mut comm| {
            let (mut window, at) = (zeros(&mut comm, 4), |index| Target::new(2, index));
            let refusals = [
                (window.put(&[1.0; 2], at(3)), "covers bytes 24..40 but the buffer has 32"),
                (window.get(&mut 0.0, at(usize::MAX)), "but the buffer has 32"),
                (window.put(&1.0, Target::new(3, 0)), "there is no rank 3"),
                (window.put(&1i64, at(0)), "the origin has 1 i64 and the target 1 f64"),
                (window.put(&[1.0; 2], at(0).with(&twice)), "names some byte twice"),
                (window.accumulate(mixed.view(&[1u64; 2]).unwrap(), at(0).with(&mixed), Op::Replace), "one primitive"),
                (window.accumulate(&1.0, at(0), Op::BitOr), "not defined on f64"),
                (window.accumulate(&1.0, at(0), Op::commutative(f64::max)), "a closure cannot travel"),
                (window.get_accumulate(&1.0, &mut [0.0; 2], at(0), Op::Sum), "the same primitives"),
                (window.unlock(0), "does not hold the lock"),
                (comm.allreduce(&mut 1, Op::Replace), "is no reduction"),
            ];
            refusals
                .into_iter()
                .for_each(|(outcome, words)| assert!(outcome.unwrap_err().to_string().contains(words), "{words}"));
            assert_eq!(window.into_buffer().unwrap()[..], [0.0; 4]);
        });
    }
}

#[test]
fn the_target_checks_again_and_changes_nothing() {
    Setup::tcp().run(2, |mut comm| {
        let mut window = zeros(&mut comm, 4);
        if comm.rank() == 0 {
            window.misjudge(1, 64);
            let error =
                window.put(&[1.0; 5], Target::new(1, 0)).and_then(|()| window.flush(1)).and_then(|()| window.flush(1));
            assert!(
                error
                    .unwrap_err()
                    .to_string()
                    .contains("refused an access, and changed nothing: the layout covers bytes 0..40")
            );
        }
        comm.barrier().unwrap();
        assert_eq!(window.peek(), [0.0; 4]);
    });
}

#[test]
fn an_exclusive_lock_admits_one_and_shared_locks_admit_all() {
    for setup in Setup::all() {
        setup.run(4, |mut comm| {
            let (mut window, pair, mut seen) = (zeros(&mut comm, 2), |index| Target::new(3, index), [0.0; 2]);
            for turn in 0..40 {
                window.lock(3, if turn % 2 == 0 { Lock::Exclusive } else { Lock::Shared }).unwrap();
                window.get(&mut seen, pair(0)).unwrap();
                assert_eq!(seen[0], seen[1]);
                (0..2).filter(|_| turn % 2 == 0).for_each(|index| window.put(&(seen[0] + 1.0), pair(index)).unwrap());
                window.unlock(3).unwrap();
            }
            window.fence().and_then(|()| window.lock(3, Lock::Shared)).and_then(|()| comm.barrier()).unwrap();
            window.get(&mut seen, pair(0)).and_then(|()| window.unlock(3)).unwrap();
            assert_eq!(seen, [80.0; 2]);
            comm.barrier().unwrap();
        });
    }
}

#[test]
fn a_dropped_window_is_served_until_all_have_dropped_it_and_then_freed() {
    for setup in Setup::all() {
        setup.run(3, |mut comm| {
            let buffer = Buffer::from_slice(&[comm.rank(); 1000]).unwrap();
            let span = buffer.as_ptr().addr()..buffer.as_ptr().addr() + 8;
            let mut window = Some(comm.window(buffer).unwrap()).filter(|_| comm.rank() == 2);
            comm.barrier().unwrap();
            for rank in (0..2).filter(|_| comm.rank() == 2) {
                let old = window.as_mut().unwrap().fetch_and_op(1, Target::new(rank, 999), Op::Sum);
                assert_eq!(old, Ok(rank));
            }
            drop(window);
            let mut is_held = 1u8;
            while is_held == 1 {
                is_held = crate::memory::heap::offset_of(&span).is_some().into();
                comm.allreduce(&mut is_held, Op::Max).unwrap();
            }
        });
    }
}

#[test]
fn a_window_that_has_gone_gives_the_reason_that_comes_after() {
    let in_step = Barrier::new(2);
    Setup::shm().run(2, |mut comm| {
        let mut window = zeros(&mut comm, 1);
        window.fence().unwrap();
        let reason = Error::Timeout("the reason".into());
        if comm.rank() == 0 {
            let pause = || {
                in_step.wait();
                std::thread::sleep(Duration::from_millis(5));
            };
            window.fail_late(pause, reason);
        } else {
            in_step.wait();
            assert_eq!(window.put(&1.0, Target::new(0, 0)), Err(reason));
        }
        in_step.wait();
    });
}

#[test]
fn a_rank_that_leaves_with_a_lock_is_named() {
    for (setup, forgets) in Setup::all().into_iter().flat_map(|setup| [(setup.clone(), false), (setup, true)]) {
        setup.run(3, |mut comm| {
            let mut window = zeros(&mut comm, 1);
            if comm.rank() == 2 {
                window.lock(0, Lock::Exclusive).and_then(|()| comm.barrier()).unwrap();
                // This is what `exit` does.
                forgets.then(|| comm.group.engine.close());
            } else {
                let outcome = comm.barrier().and_then(|()| window.lock(0, Lock::Shared));
                assert!(matches!(outcome, Err(Error::RankLost { rank: 2, how }) if how.contains("held a lock")));
            }
        });
    }
}

#[test]
fn a_neighbour_that_is_stopped_within_an_access_holds_up_only_that_window() {
    let held = Barrier::new(3);
    Setup::tcp().with("ZCOLL_RANKS_PER_NODE", 2).run(3, |mut comm| {
        let mut window = zeros(&mut comm, 4);
        let mut pair = comm.split(comm.rank() as u64 % 2, 0).unwrap();
        let mut talk = || (0..20).for_each(|_| pair.barrier().unwrap());
        match comm.rank() {
            0 => window.while_held_by(1, || {
                held.wait();
                talk();
            }),
            1 => _ = held.wait(),
            _ => {
                held.wait();
                std::thread::scope(|threads| {
                    threads.spawn(|| window.put(&[5.0; 4], Target::new(0, 0)).and_then(|()| window.flush(0)).unwrap());
                    std::thread::sleep(Duration::from_millis(50));
                    talk();
                });
            }
        }
        assert_eq!(window.into_buffer().unwrap()[3], if comm.rank() == 0 { 5.0 } else { 0.0 });
    });
}
