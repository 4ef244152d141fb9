//! Faults end in an error on every rank that waits, and never in a hang or a wrong byte.

use super::*;

#[test]
fn ranks_that_disagree_see_both_calls() {
    type Odd = fn(&mut Comm) -> Result<()>;
    let odd_calls: [(Odd, &str); 5] = [
        (|comm| comm.allreduce(&mut [0f32; 5], Op::Sum), "allreduce of 5 f32 with sum"),
        (|comm| comm.allreduce(&mut vec![0f32; 1_000_000], Op::Sum), "allreduce of 1000000 f32"),
        (|comm| comm.allreduce(&mut [0i32; 4], Op::Sum), "allreduce of 4 i32"),
        (|comm| comm.allreduce(&mut [0f32; 4], Op::Max), "with max"),
        (|comm| comm.bcast(&mut [0f32; 4], 0), "bcast of 4 f32 at root 0"),
    ];
    for (odd, words) in odd_calls {
        for setup in Setup::all() {
            let in_step = Barrier::new(3);
            let outcomes = setup.run(3, |mut comm| {
                let outcome = if comm.rank() == 2 { odd(&mut comm) } else { comm.allreduce(&mut [0f32; 4], Op::Sum) };
                in_step.wait();
                assert_eq!(comm.barrier(), outcome);
                outcome
            });
            for outcome in outcomes {
                let shows_both = |text: &str| text.contains(words) && text.contains("allreduce of 4 f32 with sum");
                assert!(matches!(&outcome, Err(Error::Mismatch(text)) if shows_both(text)), "{outcome:?}");
            }
        }
    }
}

#[test]
fn a_rank_that_receives_hears_of_another_count_or_primitive_in_any_short_collective() {
    fn call<T: bytemuck::Pod + crate::Element>(comm: &mut Comm, name: &str, count: usize) -> Result<()> {
        let (mut one, mut all) = (vec![T::zeroed(); count], vec![T::zeroed(); 2 * count]);
        match name {
            "gather" => comm.gather(&one, &mut all, 1),
            "scatter" => comm.scatter(&all, &mut one, 0),
            "scan" => comm.scan(&mut one, Op::Sum),
            _ => comm.reduce_scatter(&all, &mut one, Op::Sum),
        }
    }
    for name in ["gather", "scatter", "scan", "reduce_scatter"] {
        for count in [None, Some(5), Some(100_000)] {
            let outcomes = Setup::shm().run(2, |mut comm| {
                let outcome = match (comm.rank(), count) {
                    (1, _) => call::<f32>(&mut comm, name, 4),
                    (_, None) => call::<i32>(&mut comm, name, 4),
                    (_, Some(count)) => call::<f32>(&mut comm, name, count),
                };
                assert!(matches!(comm.barrier(), Err(Error::Mismatch(_))), "{name} of {count:?}");
                outcome
            });
            assert!(matches!(&outcomes[1], Err(Error::Mismatch(text)) if text.contains(name)), "{outcomes:?}");
        }
    }
}

#[test]
fn a_rank_that_drops_the_communicator_or_leaves_is_named() {
    for (setup, leaves) in Setup::all().into_iter().flat_map(|setup| [(setup.clone(), false), (setup, true)]) {
        setup.run(3, |mut world| {
            let mut comm = world.dup().unwrap();
            if comm.rank() == 1 {
                drop(comm);
            } else {
                let outcome = comm.allreduce(&mut vec![0u8; 100_000], Op::Sum);
                assert!(matches!(outcome, Err(Error::RankLost { rank: 1, .. })), "{outcome:?}");
            }
            if !leaves {
                world.barrier().unwrap();
            }
        });
    }
}

#[test]
fn a_death_is_named_where_it_has_made_another_rank_leave_until_the_survivors_have_shrunk() {
    for (mut setup, shrinks) in Setup::all().into_iter().flat_map(|setup| [(setup.clone(), false), (setup, true)]) {
        setup.is_hasty = true;
        let in_step = Barrier::new(3);
        setup.run(3, |mut world| {
            let mut pair = world.split(u64::from(world.rank() > 0), 0).unwrap();
            in_step.wait();
            if world.rank() == 0 {
                world.group.engine.crash();
            } else {
                assert!(matches!(world.barrier(), Err(Error::RankLost { rank: 0, .. })));
                let _survivors = shrinks.then(|| world.shrink().unwrap());
                if world.rank() == 2 {
                    let Err(Error::RankLost { rank, how }) = pair.barrier() else { panic!("rank 1 never called it") };
                    assert_eq!((rank, how.contains("and now rank 1 has exited")), (usize::from(shrinks), !shrinks));
                }
                drop(pair);
            }
            in_step.wait();
        });
    }
}

#[test]
fn a_root_that_has_left_has_still_delivered() {
    for setup in Setup::all() {
        setup.run(3, |mut comm| {
            comm.barrier().unwrap();
            let mut value = comm.rank() + 40;
            if comm.rank() > 0 {
                std::thread::sleep(Duration::from_millis(100));
            }
            comm.bcast(&mut value, 0).unwrap();
            assert_eq!(value, 40);
        });
    }
}

#[test]
fn a_closure_that_panics_fails_the_call() {
    let op = Op::commutative(|_: u8, _| std::panic::resume_unwind(Box::new(())));
    for setup in Setup::all() {
        for outcome in setup.run(3, |mut comm| comm.allreduce(&mut vec![0u8; 300_000], op.clone())) {
            assert!(outcome.unwrap_err().to_string().contains("closure of a user op panicked"));
        }
    }
}

#[test]
fn a_message_that_does_not_fit_is_an_error_and_writes_nothing() {
    Setup::shm().run(1, |mut comm| {
        let mut room = [7i32; 2];
        let error = comm.sendrecv(&[1i32; 3], 0, &mut room, 0, 0).unwrap_err();
        assert_eq!(
            (error.to_string().as_str(), room),
            ("ranks disagree: rank 0 of the job sent 3 i32 where its receiver takes 2 i32", [7; 2])
        );
    });
}

#[test]
fn a_fault_at_start_up_is_the_same_error_on_every_rank() {
    let faults = [
        (("ZCOLL_SEGMENT", "4k"), "ZCOLL_SEGMENT differs between ranks 0 and 1"),
        (("ZCOLL_DEVICE", "mlx9"), "no active RDMA port on mlx9"),
    ];
    for ((name, value), words) in faults {
        let extra = |rank| if rank == 1 { vec![(name, value.to_owned())] } else { Vec::new() };
        for error in Setup::verbs(Config::ROCE).try_run(3, extra, |comm| comm.unwrap_err().to_string()) {
            assert!(error.contains(words), "{error}");
        }
    }
}

#[test]
fn both_builds_are_named_at_start_up() {
    type Tampering = fn(&mut [u8]);
    let ours = crate::VERSION;
    let tamperings: [(Tampering, _); 2] = [
        (|bytes| bytes[0] ^= 1, format!("rank 0 has zcoll {ours} and rank 1 has 1{};", &ours[1..])),
        (|word| word.copy_from_slice(&8u64.to_ne_bytes()), format!("rank 1 has zcoll 0.1.0 and rank 0 has {ours};")),
    ];
    for (tamper, words) in tamperings {
        let error = Comm::from_allgather(0, 2, Settings::default(), |mine| {
            let mut theirs = mine.to_vec();
            tamper(&mut theirs);
            std::io::Result::Ok([mine, &theirs].concat())
        });
        assert!(matches!(error, Err(Error::Startup(text)) if text.contains(&words)));
    }
}

#[test]
fn a_root_that_only_sent_hears_on_closing_and_its_call_is_shown_even_if_it_has_left() {
    let shows_both = |outcome: &Result<()>, sent: &str| matches!(outcome, Err(Error::Mismatch(text)) if text.contains(sent) && text.contains("bcast of 1000 f32 at root 0"));
    for (setup, closes) in Setup::all().into_iter().flat_map(|setup| [(setup.clone(), false), (setup, true)]) {
        let sent = Barrier::new(2);
        setup.run(2, |mut world| {
            let mut comm = world.dup().unwrap();
            if comm.rank() == 0 {
                comm.bcast(&mut [0f32; 1024], 0).unwrap();
                let comm = closes.then_some(comm);
                sent.wait();
                assert!(comm.is_none_or(|comm| shows_both(&comm.close(), "bcast of 1024 f32")));
            } else {
                sent.wait();
                let outcome = comm.bcast(&mut [0f32; 1000], 0);
                assert!(shows_both(&outcome, "bcast of 1024 f32"), "{outcome:?}");
            }
            world.barrier().unwrap();
        });
    }
}

#[test]
fn a_timeout_names_the_call_and_every_rank_that_is_late() {
    for setup in Setup::all() {
        let timed_out = Barrier::new(4);
        setup.with("ZCOLL_TIMEOUT", "0.7").run(4, |mut comm| {
            let outcome = (comm.rank() % 2 == 0).then(|| comm.allreduce(&mut 1f32, Op::Sum));
            timed_out.wait();
            let Err(Error::Timeout(text)) = outcome.unwrap_or_else(|| comm.barrier()) else { panic!("no timeout") };
            assert!(text.contains("700ms in collective 1, allreduce of 1 f32 with sum, for ranks 1, 3 of"), "{text}");
        });
    }
}
