//! Tagged messages and the neighbour exchange.

use super::*;

#[test]
fn receives_pick_by_source_and_tag_and_otherwise_keep_order() {
    for setup in Setup::all() {
        setup.run(3, |mut comm| {
            if comm.rank() > 0 {
                return (0..6u32).for_each(|serial| comm.send(&[comm.rank() as u32, serial], 0, serial % 2).unwrap());
            }
            let mut next = |from: Option<usize>, tag: Option<u32>| {
                let mut room = [99u32; 3];
                let status = comm.recv(&mut room, from, tag).unwrap();
                assert_eq!((status.source as u32, status.tag, status.bytes, room[2]), (room[0], room[1] % 2, 8, 99));
                (status.source, room[1])
            };
            assert_eq!([next(Some(2), Some(1)), next(Some(2), Some(1)), next(Some(1), None)], [(2, 1), (2, 3), (1, 0)]);
            let mut rest: Vec<_> = (0..9).map(|_| next(None, None)).collect();
            rest.sort_by_key(|message| message.0);
            assert_eq!(rest, [(1, 1), (1, 2), (1, 3), (1, 4), (1, 5), (2, 0), (2, 2), (2, 4), (2, 5)]);
        });
    }
}

#[test]
fn a_long_message_may_be_shorter_than_its_room() {
    for setup in Setup::all() {
        setup.run(3, |mut comm| {
            let (rows, mut room) = (layout("vector(32,4096,5000,f64)"), vec![-1.0; 160_000]);
            let (sent, to) = ((0..100_001).map(f64::from).collect::<Vec<_>>(), (comm.rank() + 1) % 3);
            let status = comm.sendrecv(&sent, to, rows.view_mut(&mut room).unwrap(), None, 4).unwrap();
            assert_eq!(status.bytes, 800_008);
            assert!(elements(&rows, &room).into_iter().eq(sent.into_iter().chain([-1.0; 32 * 4096 - 100_001])));
        });
    }
}

#[test]
fn a_flood_of_tiny_messages_costs_what_the_manual_says() {
    Setup::shm().run(1, |mut comm| {
        let ((), bytes) = crate::allocations::growth(|| {
            for serial in 0..2000u32 {
                comm.send(&serial, 0, serial).unwrap();
                comm.probe(0, serial).unwrap();
            }
        });
        assert!((512 << 10..=1 << 20).contains(&bytes), "{bytes}");
    });
}

#[test]
fn a_flood_waits_at_its_sender() {
    for setup in Setup::all() {
        setup.run(3, |mut comm| {
            let messages: Vec<_> = (0..2000u32).map(|serial| [serial; 1000]).collect();
            if comm.rank() == 2 {
                scope(|scope| {
                    messages
                        .iter()
                        .try_for_each(|message| scope.start(&mut comm, Call::send(message, 0, 0)).map(drop))?;
                    comm.send(&[0u8; 0], 0, 1)
                })
                .unwrap();
            } else if comm.rank() == 0 {
                comm.recv(&mut [0u8; 0], 2, 1).unwrap();
                assert!((100_000..=256 << 10).contains(&comm.group.engine.endpoint.lock().unexpected_bytes()));
                for message in messages {
                    let mut room = [0; 1000];
                    comm.recv(&mut room, 2, 0).unwrap();
                    assert_eq!(room, message);
                }
            }
        });
    }
}

/// An announced piece takes three packets where one that goes unasked takes one, and starves for 200 ms first.
#[test]
fn what_waits_for_its_receive_holds_no_credits_that_a_collective_needs() {
    Setup::tcp().run(3, |mut world| {
        let (mut other, rank) = (world.dup().unwrap(), world.rank());
        let packets_of_a_sum = |world: &mut Comm| {
            let before = world.group.engine.endpoint.lock().packets_from(0);
            world.allreduce(&mut vec![1f64; 1 << 19], Op::Sum).unwrap();
            world.group.engine.endpoint.lock().packets_from(0) - before
        };
        let alone = packets_of_a_sum(&mut world);
        let message = || vec![0u8; 100 << 10];
        for _ in 0..if rank == 0 { 2 } else { 0 } {
            world.send(&message(), 1, 0).unwrap();
        }
        let start = |_| other.start([vec![0u8; 2000]], |[data]| Ok(Call::bcast(data, 0)));
        let mut early = Vec::from_iter((0..if rank == 0 { 110 } else { 0 }).map(start));
        while early.iter().take(60).any(|request| !request.is_finished()) {
            std::thread::yield_now();
        }
        world.barrier().unwrap();
        let beside = packets_of_a_sum(&mut world);
        for _ in 0..if rank == 0 { 0 } else { 110 } {
            other.bcast(&mut vec![0u8; 2000], 0).unwrap();
        }
        wait_all(&mut early).unwrap();
        for _ in 0..if rank == 1 { 2 } else { 0 } {
            world.recv(&mut message(), 0, 0).unwrap();
        }
        assert!(rank != 1 || beside < alone * 3 / 2, "{beside} packets against {alone}");
    });
}

#[test]
fn communicators_work_side_by_side_from_several_threads() {
    for setup in Setup::all() {
        setup.run(4, |mut world| {
            let comms = [world.dup().unwrap(), world.split(world.rank() as u64 % 2, 0).unwrap(), world];
            std::thread::scope(|threads| {
                for (index, mut comm) in comms.into_iter().enumerate() {
                    threads.spawn(move || {
                        for count in [1, 5_000, 70_000].repeat(4) {
                            let mut data = vec![index + 1; count];
                            comm.allreduce(&mut data, Op::Sum).unwrap();
                            assert!(data == vec![(index + 1) * comm.size(); count]);
                        }
                    });
                }
            });
        });
    }
}

#[test]
fn a_halo_whose_parts_collide_is_refused() {
    let column = |index: usize| (0, 0, layout(&format!("subarray([100000,100000],[100000,1],[0,{index}],c,f64)")));
    assert!(Neighbours::new(&[column(1), column(1)], &[column(0), column(2)]).is_ok());
    assert_eq!(Neighbours::new(&[], &[column(0), column(0)]).unwrap_err(), Error::Overlap);
    let row = (0, 1, layout("subarray([100000,100000],[1,100000],[7,0],c,f64)"));
    assert!(matches!(Neighbours::new(&[row], &[column(5)]), Err(Error::Argument(_))));
}
