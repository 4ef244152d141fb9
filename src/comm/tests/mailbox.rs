//! Messages under MPI's rules, on every transport.

use super::*;

/// One for each protocol.
const LENGTHS: [usize; 5] = [1, 1000, 6000, 20_000, 200_000];

#[test]
fn a_message_may_be_longer_or_shorter_than_its_receive_and_a_synchronous_one_waits_for_it() {
    for setup in Setup::all() {
        setup.run(2, |mut comm| {
            let (mailbox, rank, double) = (comm.mailbox(false), comm.rank(), Datatype::of::<f64>());
            for (len, apart) in LENGTHS.into_iter().flat_map(|len| [(len, 1), (len, 2)]) {
                for room in [len / 2, len + 7] {
                    let (mut data, spaced) =
                        (Vec::from_iter((0..len).map(|it| (it + rank) as f64)), double.vector(room, 1, apart).unwrap());
                    let mut got = vec![-1.0; 2 * len + 20];
                    // SAFETY: both buffers outlive the waits.
                    let letter = unsafe {
                        let send =
                            mailbox.send((&double, data.as_mut_ptr().cast(), len), 1 - rank, 5, true).unwrap().unwrap();
                        let (_, claim) = mailbox.probe((None, None), true, true).unwrap().unwrap();
                        assert!(
                            mailbox.look(send).is_none()
                                && mailbox.probe((None, None), false, false).unwrap().is_none()
                        );
                        comm.barrier().unwrap();
                        let receive = mailbox
                            .receive((&spaced, got.as_mut_ptr().cast(), 1), Wanted::Claimed(claim.unwrap()))
                            .unwrap();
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
        let (mailbox, byte, mut data) = (comm.mailbox(false), Datatype::of::<u8>(), vec![1u8; 1 << 20]);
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
            mailbox.probe((None, None), false, true).unwrap();
            (0..2).for_each(|_| _ = has_failed.wait());
            // SAFETY: the buffer outlives the wait.
            let outcome = unsafe { mailbox.receive(memory, Wanted::First(None, None)) }.and_then(|it| mailbox.wait(it));
            has_failed.wait();
            assert!(outcome.is_err());
        }
    });
}
