//! Long packets, which arrive in parts.

use super::*;

#[test]
fn long_runs_go_between_user_memory_and_a_socket() {
    let layouts = ["contiguous(524288,f64)", "vector(2048,256,300,f64)", "vector(524288,1,2,f64)"];
    for pair in (0..9).map(|index| [layouts[index / 3], layouts[index % 3]]) {
        let counters = Setup::tcp().run(2, |mut comm| {
            let datatype = layout(pair[comm.rank()]);
            let mut data = filled(&datatype, |i| (i + comm.rank()) as f64);
            comm.bcast(datatype.view_mut(&mut data).unwrap(), 0).unwrap();
            assert!(data == filled(&datatype, |i| i as f64));
            comm.counters()
        });
        for (text, Counters { staged_bytes, zero_copy_bytes, zero_copy_received_bytes, .. }) in
            pair.into_iter().zip(counters)
        {
            // A receiver copies what it reads along with a header.
            let staged = if text == layouts[2] { 4 << 20..=4 << 20 } else { 0..=128 << 10 };
            assert!(staged.contains(&staged_bytes), "{pair:?}: {staged_bytes}");
            assert_eq!(staged_bytes + zero_copy_bytes + zero_copy_received_bytes, 4 << 20);
        }
    }
}

#[test]
fn messages_of_every_length_may_come_before_during_or_after_their_receives() {
    for (seed, setup) in Setup::all().into_iter().enumerate() {
        setup.run(4, |mut comm| {
            let (rank, mut rng) = (comm.rank(), fastrand::Rng::with_seed(seed as u64));
            for turn in 0..150 {
                let near = [0, 8 << 10, 32 << 10, 64 << 10, 256 << 10, 1 << 20][rng.usize(..6)];
                let (len, distance, looks) =
                    ((near + rng.usize(..300)).saturating_sub(150), rng.usize(1..4), rng.usize(..8));
                let bytes = |from: usize| (0..len).map(|i| (i % 251 + from + turn) as u8).collect::<Vec<_>>();
                let (to, from, mut room) = ((rank + distance) % 4, (rank + 4 - distance) % 4, vec![0u8; len + 1]);
                let mut send = comm.start([bytes(rank)], |[data]| Ok(Call::send(data, to, 0)));
                (0..looks).for_each(|_| drop(send.test()));
                assert_eq!(comm.recv(&mut room, from, 0).unwrap().bytes, len);
                assert!(room[..len] == bytes(from) && room[len] == 0 && send.wait().is_ok());
            }
        });
    }
}

#[test]
fn elements_that_straddle_packets_are_reduced_whole() {
    let op = Op::commutative(|a: [u32; 7], b: [u32; 7]| {
        std::array::from_fn(|i| a[i] * b[(i + 1) % 7] + b[i] * a[(i + 1) % 7])
    });
    for setup in Setup::all() {
        setup.run(2, |mut comm| {
            for count in [500, 2_000, 50_000] {
                let own = |rank: u32| (0..count).map(move |i| [0, 1, 2, 3, 4, 5, 6].map(|j| (i + j * rank) % 999));
                let mut data: Vec<_> = own(comm.rank() as u32).collect();
                comm.allreduce(&mut data, op.clone()).unwrap();
                let combined = |(a, b): ([u32; 7], [u32; 7])| std::array::from_fn(|i| a[i] * (b[i] + b[(i + 1) % 7]));
                assert!(data.into_iter().eq::<Vec<[u32; 7]>>(own(0).zip(own(1)).map(combined).collect()));
            }
        });
    }
}

#[test]
fn a_send_that_is_abandoned_within_a_packet_leaves_the_connection_usable() {
    let abandoned = Barrier::new(2);
    Setup::tcp().with("ZCOLL_PROGRESS", "off").run(2, |mut world| {
        let (mut comm, mut data) = (world.dup().unwrap(), vec![world.rank() as u8 + 1; 64 << 20]);
        if comm.rank() == 0 {
            let abandon = std::panic::AssertUnwindSafe(|| {
                scope(|scope| -> Result<()> {
                    let mut send = scope.start(&mut comm, Call::send(&data, 1, 0))?;
                    // The receiver has asked for the rest, and reads no more, so the socket fills.
                    world.barrier()?;
                    assert_eq!(send.wait_timeout(Duration::from_millis(50))?, None);
                    std::panic::resume_unwind(Box::new(()))
                })
            });
            assert!(std::panic::catch_unwind(abandon).unwrap_err().is::<()>());
            data.fill(9);
            abandoned.wait();
        } else {
            let outcome = scope(|scope| {
                let receive = scope.start(&mut comm, Call::recv(&mut data, 0, 0))?;
                world.barrier()?;
                abandoned.wait();
                receive.wait()
            });
            assert!(outcome.is_err() && !data.contains(&9));
        }
        let mut ones = vec![1u8; 1 << 20];
        world.allreduce(&mut ones, Op::Sum).unwrap();
        assert!(ones.iter().all(|&sum| sum == 2));
    });
}
