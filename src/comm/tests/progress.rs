//! Calls that go on while their rank makes none. A rank that "computes" waits on a barrier of the test's own.

use futures_lite::future::{block_on, zip};

use super::*;

#[test]
fn started_calls_finish_for_the_others_while_their_rank_computes() {
    for (setup, count) in Setup::all().into_iter().flat_map(|setup| [(setup.clone(), 1), (setup, 1 << 20)]) {
        let computing = Barrier::new(3);
        setup.run(3, |mut comm| {
            let (mut sum, mut message) = (vec![1u64; count], vec![comm.rank() as u64; count]);
            if comm.rank() == 0 {
                let overlapped = scope(|scope| {
                    scope.start(&mut comm, Call::allreduce(&mut sum, Op::Sum))?;
                    scope.start(&mut comm, Call::recv(&mut message, 2, 0)).map(|_| computing.wait())
                });
                overlapped.unwrap();
            } else {
                // By then, rank 0's progress thread is asleep.
                std::thread::sleep(Duration::from_millis(20));
                comm.allreduce(&mut sum, Op::Sum).unwrap();
                (comm.rank() == 2).then(|| comm.send(&message, 0, 0).unwrap());
                computing.wait();
            }
            assert!(sum == vec![3; count] && (comm.rank() > 0 || message == vec![2; count]));
        });
    }
}

#[test]
fn a_closure_runs_only_on_the_programs_threads() {
    for setup in Setup::all() {
        setup.run(3, |mut comm| {
            let (own, mut twin) = (std::thread::current().id(), comm.dup().unwrap());
            let add = Op::commutative(move |a: u64, b: u64| if std::thread::current().id() == own { a + b } else { 0 });
            let mut sums = [(&mut comm, add), (&mut twin, Op::Sum)]
                .map(|(comm, op)| comm.start([vec![1u64; 300_000]], |[data]| Ok(Call::allreduce(data, op))));
            while sums[0].test().unwrap().is_none() {
                std::thread::sleep(Duration::from_millis(1));
            }
            wait_all(&mut sums).unwrap();
            assert!(sums.map(Request::into_buffers).iter().all(|[sum]| *sum == [3; 300_000]));
        });
    }
}

#[test]
fn a_reduction_that_waits_for_its_closure_holds_up_no_other_message() {
    for setup in Setup::all() {
        let computing = Barrier::new(2);
        setup.run(2, |mut comm| {
            let (mut twin, add) = (comm.dup().unwrap(), Op::commutative(|a: u64, b: u64| a + b));
            let mut sum = twin.start([vec![1u64; 1 << 20]], |[data]| Ok(Call::allreduce(data, add)));
            let is_sender = comm.rank() == 1;
            let mut message = comm.start([vec![7u64; 1 << 21]], |[data]| {
                Ok(if is_sender { Call::send(data, 0, 0) } else { Call::recv(data, 1, 0) })
            });
            is_sender.then(|| message.wait().unwrap());
            computing.wait();
            assert!(sum.wait().is_ok() && message.wait().is_ok() && sum.into_buffers() == [vec![2; 1 << 20]]);
        });
    }
}

#[test]
fn a_closure_may_drop_a_communicator_and_requests_that_wait_for_its_own_call() {
    for setup in Setup::all() {
        let started = Barrier::new(3);
        let have_dropped = setup.run(3, |mut comm| {
            let doomed = Arc::new(Mutex::new((Some(comm.dup().unwrap()), Vec::new())));
            let inside = doomed.clone();
            let add = Op::commutative(move |a: u64, b: u64| {
                drop(std::mem::take(&mut *inside.lock().unwrap()));
                a + b
            });
            let is_last = comm.rank() == 2;
            is_last.then(|| started.wait());
            let mut sum = comm.start([vec![1u64; 100_000]], |[data]| Ok(Call::allreduce(data, add)));
            let behind = comm.start([vec![1u64; 100_000]], |[data]| Ok(Call::allreduce(data, Op::Sum)));
            let unmatched = comm.start([vec![0u64; 9]], |[data]| Ok(Call::recv(data, None, 3)));
            doomed.lock().unwrap().1 = vec![behind, unmatched];
            (!is_last).then(|| started.wait());
            sum.wait().unwrap();
            comm.barrier().unwrap();
            assert!(sum.into_buffers() == [vec![3; 100_000]]);
            doomed.lock().unwrap().0.is_none()
        });
        assert!(have_dropped.contains(&true));
    }
}

#[test]
fn with_progress_off_a_call_stands_still() {
    let turn = Barrier::new(2);
    Setup::shm().with("ZCOLL_PROGRESS", "off").run(2, |mut comm| {
        (comm.rank() == 1).then(|| turn.wait());
        let mut sum = comm.start([vec![1u64; 1 << 21]], |[data]| Ok(Call::allreduce(data, Op::Sum)));
        (comm.rank() == 0).then(|| turn.wait());
        let stands_still = comm.rank() == 0 || sum.wait_timeout(Duration::from_millis(100)) == Ok(None);
        turn.wait();
        assert!(stands_still && sum.wait().is_ok());
    });
}

#[test]
fn time_spent_computing_is_no_wait() {
    Setup { is_hasty: true, ..Setup::shm() }.with("ZCOLL_TIMEOUT", "0.3").run(2, |mut comm| {
        let early = (comm.rank() == 0).then(|| comm.start([vec![0u8; 0]], |_| Ok(Call::barrier())));
        std::thread::sleep(Duration::from_millis(700));
        early.map_or_else(|| comm.barrier(), |mut early| early.wait().map(drop)).unwrap();
    });
}

#[test]
fn requests_can_be_awaited() {
    let add = || Op::commutative(|a: u64, b: u64| a + b);
    let setups = Setup::all().into_iter().chain([Setup::tcp().with("ZCOLL_PROGRESS", "off")]);
    for (setup, has_closure) in setups.flat_map(|setup| [(setup.clone(), false), (setup, true)]) {
        setup.run(3, |mut comm| {
            let (rank, op) = (comm.rank(), if has_closure { add() } else { Op::Sum });
            let mut receive = comm.start([vec![9; 100_000]], |[room]| Ok(Call::recv(room, (rank + 2) % 3, 0)));
            let first = comm.start([vec![1u64; 100_000]], |[data]| Ok(Call::allreduce(data, op)));
            let mut second = comm.start([vec![2u64]], |[data]| Ok(Call::allreduce(data, Op::Sum)));
            let then_send = async {
                (&mut second).await?;
                comm.start([vec![rank; 100_000]], |[data]| Ok(Call::send(data, (rank + 1) % 3, 0))).await
            };
            let (received, sent) = block_on(zip(&mut receive, then_send));
            assert_eq!((received.unwrap().bytes, sent.is_ok(), second.into_buffers()), (800_000, true, [vec![6]]));
            assert!(
                receive.into_buffers() == [vec![(rank + 2) % 3; 100_000]] && first.into_buffers() == [[3; 100_000]]
            );
        });
    }
}

#[test]
fn an_awaited_request_times_out_and_hears_of_a_rank_that_has_left() {
    Setup { is_hasty: true, ..Setup::tcp() }.with("ZCOLL_TIMEOUT", "0.5").run(2, |mut world| {
        let (mut silent, mut left) = (world.dup().unwrap(), world.dup().unwrap());
        let receive = |comm: &mut Comm| block_on(comm.start([vec![0u8]], |[room]| Ok(Call::recv(room, 1, 0))));
        if world.rank() == 0 {
            assert!(matches!(receive(&mut left), Err(Error::RankLost { rank: 1, .. })));
            assert!(matches!(receive(&mut silent), Err(Error::Timeout(_))));
        } else {
            drop(left);
            while silent.group().check().is_ok() {
                std::thread::sleep(Duration::from_millis(10));
            }
        }
    });
}

#[test]
fn wait_any_gives_each_call_once_whatever_its_kind() {
    Setup::tcp().run(2, |mut comm| {
        let (peer, mut borrowed) = (1 - comm.rank(), 1u32);
        let mut receive = comm.start([vec![0u8]], |[room]| Ok(Call::recv(room, peer, 5)));
        let mut refused = comm.start([vec![0u8]], |[room]| Ok(Call::recv(room, 2, 0)));
        let order = scope(|scope| {
            let mut sum = scope.start(&mut comm, Call::allreduce(&mut borrowed, Op::Sum))?;
            let mut calls: [&mut dyn Waitable; 3] = [&mut receive, &mut refused, &mut sum];
            let mut next = || wait_any(&mut calls).map(|(index, status)| (index, status.map(|it| it.tag).ok()));
            let before = [next(), next()];
            comm.barrier().and_then(|()| comm.send(&1u8, peer, 5)).map(|()| (before, next(), next()))
        });
        assert_eq!(order, Ok(([Some((1, None)), Some((2, Some(0)))], Some((0, Some(5))), None)));
    });
}

#[test]
fn wait_any_finds_one_of_very_many_without_asking_each() {
    use crate::comm::waiting::sealed::{Sealed, Sight};

    struct Counted<'a, W>(W, &'a std::cell::Cell<usize>);

    impl<W: Waitable> Waitable for Counted<'_, W> {}
    impl<W: Waitable> Sealed for Counted<'_, W> {
        fn look(&mut self) -> Sight {
            self.1.set(self.1.get() + 1);
            self.0.look()
        }

        fn finish(&mut self) -> Result<crate::Status> {
            self.0.finish()
        }
    }

    const COUNT: u32 = 8000;
    Setup::shm().run(1, |mut comm| {
        let (looks, mut tags) = (Default::default(), Vec::from_iter(0..COUNT));
        let start = |tag| Counted(comm.start([vec![0u32]], |[room]| Ok(Call::recv(room, 0, tag))), &looks);
        let mut receives = Vec::from_iter((0..COUNT).map(start));
        fastrand::Rng::with_seed(1).shuffle(&mut tags);
        for tag in tags {
            comm.send(&tag, 0, tag).unwrap();
            let (index, status) = wait_any(&mut receives).unwrap();
            assert_eq!((index as u32, status.unwrap().tag), (tag, tag));
        }
        assert!(wait_any(&mut receives).is_none());
        // Asking each until one has finished would take 4,000 looks for each call.
        assert!(looks.get() < 400 * COUNT as usize, "{} looks", looks.get());
    });
}

#[test]
fn a_pattern_for_two_buffers_is_refused_on_one() {
    Setup::shm().run(1, |mut comm| {
        let edge = [(0, 0, layout("vector(2,1,2,f64)"))];
        let (halo, mut ghosts) = (Neighbours::separate(&edge, &edge).unwrap(), [0.0; 3]);
        assert!(matches!(comm.exchange(&halo, &mut ghosts), Err(Error::Argument(_))));
        comm.exchange_into(&halo, &[1.0, 2.0, 3.0], &mut ghosts).unwrap();
        assert_eq!(ghosts, [1.0, 0.0, 3.0]);
    });
}
