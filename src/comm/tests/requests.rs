//! The non-blocking and persistent forms.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::*;

/// The fewest allocations in several runs of `work`. A queue grows the first time that timing makes
/// it deeper than ever, whereas an allocation for each call would show in every run.
fn allocations(mut work: impl FnMut()) -> usize {
    (0..4).map(|_| crate::allocations::count(&mut work)).min().unwrap()
}

#[test]
fn a_persistent_call_registers_once_and_allocates_nothing_when_started_again() {
    let rows = layout("vector(32,4096,8192,f64)");
    for setup in Setup::all() {
        setup.run(4, |mut comm| {
            let buffers = [filled(&rows, |_| 1.0), filled(&rows, |_| 0.0)];
            let mut sum =
                comm.prepare(buffers, |[a, b]| Ok(Call::allreduce_into(rows.view(a)?, rows.view_mut(b)?, Op::Sum)));
            let mut again =
                |comm: &mut Comm| (0..5).try_for_each(|_| sum.start(comm).and_then(|()| sum.wait()).map(drop)).unwrap();
            again(&mut comm);
            let registrations = comm.counters().registrations;
            assert!(registrations <= 2);
            assert_eq!((allocations(|| again(&mut comm)), comm.counters().registrations), (0, registrations));
            assert!(sum.into_buffers()[1] == filled(&rows, |_| 4.0));
        });
    }
}

#[test]
fn small_blocking_calls_allocate_nothing_once_warm() {
    let halo = layout("vector(16,1,18,f64)");
    for setup in Setup::all() {
        setup.run(3, |mut comm| {
            let mut data = [0.0; 600];
            let mut calls = |comm: &mut Comm| {
                for _ in 0..100 {
                    comm.allreduce(&mut data[..8], Op::Sum).unwrap();
                    comm.bcast(halo.view_mut_at(&mut data, 0, 2).unwrap(), 1).unwrap();
                    comm.barrier().unwrap();
                }
            };
            // The journals of TCP take many rounds to reach their full length, a chunk at a time.
            assert_eq!((0..6).map(|_| allocations(|| calls(&mut comm))).min(), Some(0));
        });
    }
}

#[test]
fn counts_that_change_allocate_nothing() {
    let (double, mut parts) = (Datatype::of::<f64>(), Parts::default());
    let mut set =
        |step: usize| parts.set((0..9).map(|rank| (&double, 1 + (step + rank) % 5, 48 * rank as isize))).unwrap();
    set(0);
    assert_eq!(allocations(|| (1..20).for_each(&mut set)), 0);
}

#[test]
fn short_requests_keep_their_order_whether_or_not_they_end_as_they_start() {
    for setup in Setup::all() {
        setup.run(3, |mut comm| {
            let mut sum = comm.start([vec![1u64]], |[data]| Ok(Call::allreduce(data, Op::Sum)));
            for step in 0..200 {
                let (root, own) = (step % 3, vec![100 * step + comm.rank()]);
                let mut sent = comm.start([own], |[data]| Ok(Call::bcast(data, root)));
                assert!(sent.start(&mut comm).is_err(), "it is running until it has been waited for");
                if step % 4 == 0 {
                    assert_eq!(comm.allreduce_value(step, Op::Max), Ok(step));
                    assert!(sent.is_finished() || sent.wait_timeout(Duration::from_secs(20)).unwrap().is_some());
                }
                sum.wait().unwrap();
                assert_eq!(std::mem::replace(&mut sum.buffers().unwrap()[0][0], 1), 3);
                sum.start(&mut comm).unwrap();
                sent.wait().unwrap();
                assert!(sent.is_finished());
                assert_eq!(sent.into_buffers(), [[100 * step + root]]);
            }
        });
    }
}

#[test]
fn requests_on_two_communicators_may_be_waited_for_in_any_order() {
    for setup in Setup::all() {
        setup.run(3, |mut a| {
            let mut b = a.dup().unwrap();
            let sum = |comm: &mut Comm, value: u64| {
                comm.start([vec![value; 50_000]], |[data]| Ok(Call::allreduce(data, Op::Sum)))
            };
            let mut requests = [sum(&mut a, 1), sum(&mut b, 2), sum(&mut a, 3)];
            if a.rank() == 1 {
                requests[2].wait().and(requests[1].wait()).unwrap();
            }
            // A blocking call takes its turn after them.
            a.barrier().unwrap();
            for (mut request, value) in requests.into_iter().zip([3, 6, 9]) {
                request.wait().unwrap();
                assert!(request.into_buffers() == [vec![value; 50_000]]);
            }
        });
    }
}

#[test]
fn a_timed_out_wait_leaves_the_request_running() {
    Setup::shm().run(2, |mut comm| {
        if comm.rank() == 0 {
            let mut receive = comm.start([vec![0u8]], |[room]| Ok(Call::recv(room, 1, 7)));
            assert_eq!(receive.wait_timeout(Duration::from_millis(20)), Ok(None));
            assert!(receive.buffers().is_err() && receive.start(&mut comm).is_err());
            comm.barrier().unwrap();
            assert_eq!((receive.wait().unwrap().tag, receive.into_buffers()), (7, [vec![42]]));
        } else {
            comm.barrier().and_then(|()| comm.send(&42u8, 0, 7)).unwrap();
        }
    });
}

#[test]
fn a_dropped_receive_is_taken_back_and_a_refused_call_gives_back_its_buffers() {
    Setup::shm().run(1, |mut comm| {
        drop(comm.start([vec![0u8]], |[room]| Ok(Call::recv(room, None, None))));
        let mut got = 0u8;
        comm.sendrecv(&5u8, 0, &mut got, 0, 0).unwrap();
        assert_eq!(got, 5);

        let mut refused = comm.start([vec![1.5f32]], |[data]| Ok(Call::bcast(data, 3)));
        assert!(matches!(refused.wait(), Err(Error::Argument(_))));
        assert_eq!(refused.into_buffers(), [[1.5]]);
    });
}

#[test]
fn a_forgotten_call_still_completes_for_the_other_ranks() {
    Setup::tcp().run(2, |mut comm| {
        let mut borrowed = vec![1u32; 100_000];
        scope(|scope| scope.start(&mut comm, Call::allreduce(&mut borrowed, Op::Sum)).map(std::mem::forget)).unwrap();
        assert!(borrowed == [2; 100_000]);

        if comm.rank() == 0 {
            std::mem::forget(comm.start([borrowed], |[data]| Ok(Call::allreduce(data, Op::Sum))));
        } else {
            comm.allreduce(&mut borrowed, Op::Sum).unwrap();
            assert!(borrowed == [4; 100_000]);
        }
        comm.barrier().unwrap();
    });
}

#[test]
fn a_panic_in_a_scope_stops_its_calls_before_their_buffers_are_free() {
    for setup in Setup::all() {
        setup.run(3, |mut world| {
            let (mut comm, mut data) = (world.dup().unwrap(), vec![world.rank() as u8; 8 << 20]);
            if comm.rank() == 2 {
                let panicked = catch_unwind(AssertUnwindSafe(|| {
                    scope(|scope| -> Result<()> {
                        scope.start(&mut comm, Call::recv(&mut data, 0, 0))?;
                        // By the end of this, the message has been matched and is being offered room.
                        world.barrier()?;
                        std::panic::resume_unwind(Box::new(()))
                    })
                }));
                assert!(panicked.is_err());
                data.fill(7);
            } else if comm.rank() == 0 {
                let _ = scope(|scope| scope.start(&mut comm, Call::send(&data, 2, 0)).and_then(|_| world.barrier()));
            } else {
                world.barrier().unwrap();
            }
            assert_eq!(comm.barrier().unwrap_err().to_string(), "rank 2 of the job panicked");
            // The other communicator still works, and no late byte has landed.
            world.barrier().unwrap();
            assert!(comm.rank() != 2 || data.iter().all(|&byte| byte == 7));
        });
    }
}

#[test]
fn collectives_that_wait_their_turn_are_small_and_can_be_started_again() {
    const COUNT: usize = 1000;
    for setup in Setup::all() {
        setup.run(2, |mut comm| {
            let (rank, mut sums) = (comm.rank(), Vec::with_capacity(COUNT));
            comm.barrier().unwrap();
            (rank == 1).then(|| comm.recv(&mut 0u8, 0, 0).unwrap());
            let ((), bytes) = crate::allocations::growth(|| {
                sums.extend((0..COUNT).map(|at| comm.start([vec![at]], |[data]| Ok(Call::allreduce(data, Op::Sum)))));
            });
            if rank == 0 {
                comm.send(&0u8, 1, 0).unwrap();
                assert!(bytes / (COUNT as isize) < 1024, "{} bytes each", bytes / COUNT as isize);
            }
            for sum in &mut sums {
                sum.wait().and_then(|_| sum.start(&mut comm)).unwrap();
            }
            for (at, mut sum) in sums.into_iter().enumerate() {
                sum.wait().unwrap();
                assert_eq!(sum.into_buffers(), [[4 * at]]);
            }
        });
    }
}

#[test]
fn tens_of_thousands_of_messages_are_small_and_match_in_any_order() {
    // It is just under a power of two, so that no table is counted half empty.
    const COUNT: u32 = 32_000;
    for (setup, posts_first) in
        Setup::all().into_iter().take(3).flat_map(|setup| [(setup.clone(), false), (setup, true)])
    {
        setup.run(2, |mut comm| {
            let (rank, buffers) = (comm.rank(), (0..COUNT).map(|tag| vec![tag * (1 - comm.rank() as u32)]));
            let (buffers, mut requests) = (buffers.collect::<Vec<_>>(), Vec::with_capacity(COUNT as usize));
            let waits_for_peer = posts_first == (rank == 0);
            waits_for_peer.then(|| comm.barrier().unwrap());
            let ((), bytes) = crate::allocations::growth(|| {
                let mut buffers = (0..COUNT).zip(buffers);
                while let Some((tag, buffer)) = if rank == 0 { buffers.next() } else { buffers.next_back() } {
                    let request = comm.start([buffer], |[data]| {
                        Ok(if rank == 0 { Call::send(data, 1, tag) } else { Call::recv(data, 0, tag) })
                    });
                    requests.push((tag, request));
                }
            });
            assert!(bytes / (COUNT as isize) < 1024, "{} bytes each", bytes / COUNT as isize);
            (!waits_for_peer).then(|| comm.barrier().unwrap());
            for (tag, mut request) in requests {
                request.wait().unwrap();
                assert_eq!(request.into_buffers(), [[tag]]);
            }
        });
    }
}

#[test]
fn tens_of_thousands_of_collectives_take_their_turns() {
    Setup::shm().run(2, |mut comm| {
        let requests: Vec<_> =
            (0..30_000).map(|i| comm.start([vec![i]], |[it]| Ok(Call::allreduce(it, Op::Sum)))).collect();
        for (i, mut request) in requests.into_iter().enumerate().rev() {
            request.wait().unwrap();
            assert_eq!(request.into_buffers(), [[2 * i]]);
        }
    });
}

#[test]
fn a_request_that_nobody_waits_for_still_reports_a_mismatch_to_its_peer() {
    for setup in Setup::all() {
        setup.run(2, |mut world| {
            let mut comm = world.dup().unwrap();
            let _receive = (comm.rank() == 1).then(|| comm.start([vec![0u8]], |[room]| Ok(Call::recv(room, 0, 0))));
            assert!(comm.rank() == 1 || matches!(comm.send(&vec![0u8; 1 << 20], 1, 0), Err(Error::Mismatch(_))));
            world.barrier().unwrap();
        });
    }
}
