//! Messages under MPI's rules, on every transport.

use super::*;

/// One for each protocol.
const LENGTHS: [usize; 5] = [1, 1000, 6000, 20_000, 200_000];

fn waits() -> &'static WaitCount {
    Box::leak(Box::default())
}

#[test]
fn a_rank_takes_in_more_than_its_backlog_only_while_it_waits() {
    const LEN: usize = 64 << 10;
    const COUNT: usize = crate::p2p::BACKLOG / LEN * 3 / 2;
    for setup in Setup::all() {
        let sent = AtomicUsize::new(0);
        setup.run(2, |mut comm| {
            let (mailbox, byte, mut data) = (comm.mailbox(false, waits()), Datatype::of::<u8>(), vec![0u8; LEN]);
            let memory = (&byte, data.as_mut_ptr().cast(), LEN);
            let receive = || {
                // SAFETY: the buffer outlives the wait.
                let ticket = unsafe { mailbox.receive(memory, Wanted::first(None, None), true) };
                mailbox.wait(ticket.unwrap()).unwrap().tag as usize
            };
            comm.barrier().unwrap();
            if comm.rank() == 0 {
                for tag in 0..COUNT {
                    // SAFETY: the buffer outlives the wait.
                    let ticket = unsafe { mailbox.send(memory, 1, tag as u32, false) }.unwrap();
                    ticket.into_iter().for_each(|ticket| _ = mailbox.wait(ticket).unwrap());
                    sent.fetch_add(LEN, Relaxed);
                }
                return comm.barrier().unwrap();
            }
            while sent.load(Relaxed) < crate::p2p::BACKLOG {
                std::thread::sleep(Duration::from_millis(10));
            }
            std::thread::sleep(Duration::from_millis(300));
            // A receive whose message is there already is no wait.
            assert!((0..8).all(|tag| receive() == tag));
            std::thread::sleep(Duration::from_millis(100));
            assert!(sent.load(Relaxed) < crate::p2p::BACKLOG + (4 << 20));
            comm.barrier().unwrap();
            assert!((8..COUNT).all(|tag| receive() == tag));
        });
    }
}

#[test]
fn a_message_may_be_longer_or_shorter_than_its_receive_and_a_synchronous_one_waits_for_it() {
    for setup in Setup::all() {
        setup.run(2, |mut comm| {
            let (mailbox, rank, double) = (comm.mailbox(false, waits()), comm.rank(), Datatype::of::<f64>());
            for (len, apart) in LENGTHS.into_iter().flat_map(|len| [(len, 1), (len, 2)]) {
                for room in [len / 2, len + 7] {
                    let (mut data, spaced) =
                        (Vec::from_iter((0..len).map(|it| (it + rank) as f64)), double.vector(room, 1, apart).unwrap());
                    let mut got = vec![-1.0; 2 * len + 20];
                    // SAFETY: both buffers outlive the waits.
                    let letter = unsafe {
                        let send =
                            mailbox.send((&double, data.as_mut_ptr().cast(), len), 1 - rank, 5, true).unwrap().unwrap();
                        let claim = mailbox.probe(Wanted::first(None, None), true).unwrap().claim;
                        assert!(
                            mailbox.look(send, &mut 0).is_none()
                                && mailbox.try_probe(Wanted::first(None, None), false, || ()).unwrap().is_none()
                        );
                        comm.barrier().unwrap();
                        let receive =
                            mailbox.receive((&spaced, got.as_mut_ptr().cast(), 1), claim.unwrap(), true).unwrap();
                        mailbox.wait(send).and_then(|_| mailbox.wait(receive)).unwrap()
                    };
                    assert_eq!(letter, Letter { source: 1 - rank, tag: 5, len: 8 * len, is_cancelled: false });
                    let (apart, kept) = (apart as usize, len.min(room));
                    let expected = |at: usize| {
                        if at.is_multiple_of(apart) && at / apart < kept {
                            (at / apart + 1 - rank) as f64
                        } else {
                            -1.0
                        }
                    };
                    assert!(got.iter().enumerate().all(|(at, &value)| value == expected(at)), "{len} into {room}");
                    comm.barrier().unwrap();
                }
            }
        });
    }
}

#[test]
fn a_send_that_has_failed_is_not_read_from_memory_that_has_been_used_again() {
    let has_failed = Barrier::new(2);
    Setup::shm().run(2, |mut comm| {
        let (mailbox, byte, mut data) = (comm.mailbox(false, waits()), Datatype::of::<u8>(), vec![1u8; 1 << 20]);
        let memory = (&byte, data.as_mut_ptr().cast(), data.len());
        comm.barrier().unwrap();
        if comm.rank() == 0 {
            // SAFETY: the buffer outlives the wait.
            let ticket = unsafe { mailbox.send(memory, 1, 0, false) }.unwrap().unwrap();
            has_failed.wait();
            comm.group.engine.fail_quietly();
            assert!(mailbox.wait(ticket).is_err());
            data.fill(2);
            (0..2).for_each(|_| _ = has_failed.wait());
        } else {
            mailbox.probe(Wanted::first(None, None), false).unwrap();
            (0..2).for_each(|_| _ = has_failed.wait());
            // SAFETY: the buffer outlives the wait.
            let outcome =
                unsafe { mailbox.receive(memory, Wanted::first(None, None), false) }.and_then(|it| mailbox.wait(it));
            has_failed.wait();
            assert!(outcome.is_err());
        }
    });
}

#[test]
fn a_long_message_is_whole_wherever_its_sender_leaves_off_and_its_buffer_is_then_free() {
    Setup::shm().run(2, |mut comm| {
        let (mailbox, word, mut rng) =
            (comm.mailbox(false, waits()), Datatype::of::<u64>(), fastrand::Rng::with_seed(1));
        for round in 0..60 {
            let len = rng.usize(9_000..[20_000, 700_000][round % 2]);
            let (turns, away) = (rng.usize(..12), Duration::from_micros(rng.u64(..300)));
            let (sent, mut got) = (Vec::from_iter((0..len).map(|it| (it * 64 + round) as u64)), vec![0; len]);
            if comm.rank() == 0 {
                let mut data = sent;
                comm.barrier().unwrap();
                // SAFETY: the buffer outlives the wait.
                let ticket = unsafe { mailbox.send((&word, data.as_mut_ptr().cast(), len), 1, 0, false) };
                (0..turns).for_each(|_| mailbox.turn());
                std::thread::sleep(away);
                mailbox.wait(ticket.unwrap().unwrap()).unwrap();
                data.iter_mut().rev().for_each(|word| *word = 0);
                std::hint::black_box(data);
            } else {
                let (room, any) = ((&word, got.as_mut_ptr().cast(), len), Wanted::first(None, None));
                // SAFETY: the buffer outlives the wait.
                let ticket = unsafe { mailbox.receive(room, any, true) }.unwrap();
                comm.barrier().unwrap();
                mailbox.wait(ticket).unwrap();
                assert!(got == sent, "round {round}");
            }
        }
        // An emulator may lack the system call, and then all is streamed.
        let read = comm.counters().zero_copy_received_bytes;
        assert!(comm.rank() == 0 || read > 0 || cfg!(target_arch = "aarch64"));
    });
}
