//! What all providers share, and UCC. The UCC tests need the library, named in `ZCOLL_UCC_LIBRARY`.

use super::*;

fn ucc() -> Setup {
    let library = std::env::var("ZCOLL_UCC_LIBRARY").unwrap_or("libucc.so.1".into());
    Setup::tcp().with("ZCOLL_OFFLOAD", "ucc").with("ZCOLL_UCC_LIBRARY", library)
}

/// What a call added to the counters.
pub(super) fn counted(comm: &mut Comm, call: impl FnOnce(&mut Comm) -> Result<()>) -> Counters {
    let before = comm.counters();
    call(comm).unwrap();
    comm.counters() - before
}

/// Every collective that a provider may offer, on layouts that differ by rank. Returns which were offloaded.
pub(super) fn each_collective(mut comm: Comm) -> [u64; 8] {
    let (rank, size) = (comm.rank(), comm.size());
    let strided = |count: usize| layout(&format!("vector({count},1,{},f64)", 1 + rank % 2));
    let sum = |i: usize| (size * i + size * (size - 1) / 2) as f64;
    let mut offloaded = [0; 8];
    for count in [1, 70_001] {
        let (one, all, root) = (strided(count), strided(count * size), size - 1);
        let (mut a, mut b, mut c) =
            (filled(&one, |i| (i + rank) as f64), filled(&one, |_| 0.0), filled(&all, |i| (i + rank) as f64));
        let mut step = |index: usize, call: &mut dyn FnMut(&mut Comm) -> Result<()>| {
            offloaded[index] = counted(&mut comm, call).offloaded_calls
        };
        step(0, &mut |comm| comm.allreduce_into(one.view(&a)?, one.view_mut(&mut b)?, Op::Sum));
        assert!(b == filled(&one, sum));
        b = filled(&one, |_| 0.0);
        step(1, &mut |comm| comm.reduce_into(one.view(&a)?, one.view_mut(&mut b)?, Op::Sum, root));
        assert!(b == filled(&one, |i| if rank == root { sum(i) } else { 0.0 }));
        step(2, &mut |comm| comm.reduce_scatter(all.view(&c)?, one.view_mut(&mut b)?, Op::Sum));
        assert!(b == filled(&one, |i| sum(rank * count + i)));
        step(3, &mut |comm| comm.allgather(one.view(&a)?, all.view_mut(&mut c)?));
        assert!(c == filled(&all, |i| (i % count + i / count) as f64));
        step(4, &mut |comm| comm.bcast(one.view_mut(&mut a)?, root));
        assert!(a == filled(&one, |i| (i + root) as f64));
        step(5, &mut |comm| comm.barrier());

        let counts: Vec<_> = (0..size).map(|rank| rank % 3 * count).collect();
        let (parts, mut gathered) =
            (Parts::packed(&Datatype::of::<usize>(), &counts).unwrap(), vec![99; counts.iter().sum()]);
        step(6, &mut |comm| comm.allgatherv(&vec![rank; counts[rank]], parts.view_mut(&mut gathered)?));
        assert!(gathered.into_iter().eq((0..size).flat_map(|rank| vec![rank; counts[rank]])));
    }
    let (parts, mut all) = (Parts::packed(&Datatype::of::<i32>(), &vec![4; size]).unwrap(), vec![0; 4 * size]);
    let own = if rank == 1 { [4, 0, 5, 0, 6, 0, 7] } else { std::array::from_fn(|i| (4 * rank + i) as i32) };
    let own = layout(if rank == 1 { "vector(4,1,2,i32)" } else { "contiguous(4,i32)" }).view(&own).unwrap();
    offloaded[7] = counted(&mut comm, |comm| comm.allgatherv(own, parts.view_mut(&mut all)?)).offloaded_calls;
    assert!(all.into_iter().eq(0..4 * size as i32));
    offloaded
}

pub(super) fn mismatches_are_errors(size: usize, setup: impl Fn() -> Setup) {
    type Odd = fn(&mut Comm) -> Result<()>;
    let odd_calls: [Odd; 3] = [
        |comm| comm.bcast(&mut [0f32; 1000], 0),
        |comm| comm.bcast(&mut [0i32; 1024], 0),
        |comm| comm.scan(&mut 1, Op::Sum),
    ];
    for (odd, is_rehearsed) in odd_calls.into_iter().flat_map(|odd| [(odd, false), (odd, true)]) {
        let in_step = Barrier::new(size);
        let outcomes = setup().run(size, |mut comm| {
            if is_rehearsed {
                odd(&mut comm).and_then(|()| comm.bcast(&mut [1f32; 1024], 0)).unwrap();
            }
            // A rank that is still in an earlier call, or in start-up, would get the error there.
            in_step.wait();
            let outcome = if comm.rank() == 1 { odd(&mut comm) } else { comm.bcast(&mut [1f32; 1024], 0) };
            in_step.wait();
            outcome
        });
        assert!(outcomes.iter().all(|outcome| matches!(outcome, Err(Error::Mismatch(_)))), "{outcomes:?}");
    }
}

#[test]
fn a_named_provider_that_cannot_start_is_the_same_error_everywhere() {
    let missing = Setup::tcp().with("ZCOLL_UCC_LIBRARY", "libnone.so");
    // The group's port is the one that this socket keeps to itself.
    let taken = std::net::UdpSocket::bind("239.192.0.0:0").unwrap();
    let first = taken.local_addr().unwrap().port();
    let crowded = Setup::tcp()
        .with("ZCOLL_MULTICAST_GROUP", "239.192.0.0")
        .with("ZCOLL_TCP_PORTS", format!("{first}-{}", first + 63));
    for (setup, provider, words) in
        [(&missing, "ucc", "UCC cannot be loaded"), (&crowded, "multicast", "cannot join 239.192.0.0")]
    {
        let errors = setup.clone().with("ZCOLL_OFFLOAD", provider).try_run(3, |_| Vec::new(), Result::unwrap_err);
        assert!(errors.iter().all(|error| *error == errors[0] && error.to_string().contains(words)), "{errors:?}");
    }
    assert_eq!(missing.run(2, |comm| comm.provider()), [None; 2]);
}

#[test]
#[ignore = "needs UCC"]
fn ucc_takes_each_collective_that_it_offers() {
    for (size, per_node) in [(2, 1), (3, 1), (5, 2)] {
        assert_eq!(ucc().with("ZCOLL_RANKS_PER_NODE", per_node).run(size, each_collective), vec![[1; 8]; size]);
    }
}

#[test]
#[ignore = "needs UCC"]
fn ucc_gives_our_own_result_for_every_op_and_primitive() {
    use Op::*;
    let ops = [Sum, Product, Min, Max, LogicalAnd, LogicalOr, LogicalXor, BitAnd, BitOr, BitXor, MinLoc, MaxLoc];
    let pairs = || {
        ops.iter().flat_map(|op| Primitive::ALL.iter().filter(|&&each| op.supports(each)).map(move |&each| (op, each)))
    };
    let run = |setup: Setup| {
        setup.run(3, |mut comm| {
            let mut rng = fastrand::Rng::with_seed(comm.rank() as u64);
            let mut results = Vec::new();
            for ((op, primitive), count) in pairs().flat_map(|pair| [(pair, 4), (pair, 100_000)]) {
                // Floats are small and whole, so any order of combining is exact. Others are any bits, or zero.
                let mut data: Vec<u8> = (0..3 * count * 4)
                    .flat_map(|_| match primitive {
                        Primitive::F32 | Primitive::C32 => bytemuck::cast::<_, [u8; 8]>([rng.u8(1..9) as f32, 3.0]),
                        Primitive::F64 | Primitive::C64 => f64::from(rng.u8(1..9)).to_ne_bytes(),
                        _ => if rng.bool() { rng.u64(..) } else { 0 }.to_ne_bytes(),
                    })
                    .take(3 * count * Datatype::from(primitive).extent() as usize)
                    .collect();
                let (datatype, mut share) = (Datatype::from(primitive), vec![0u8; data.len() / 3]);
                let offloaded = counted(&mut comm, |comm| {
                    comm.reduce_scatter(
                        datatype.view_at(&data, 0, 3 * count)?,
                        datatype.view_mut_at(&mut share, 0, count)?,
                        op.clone(),
                    )?;
                    comm.reduce(datatype.view_mut_at(&mut data, 0, count)?, op.clone(), 1)?;
                    comm.allreduce(datatype.view_mut_at(&mut data, share.len(), count)?, op.clone())
                });
                results.push((
                    format!("{op} on {count} {primitive}"),
                    offloaded.offloaded_calls,
                    crc32fast::hash(&[data, share].concat()),
                ));
            }
            results
        })
    };
    let (theirs, ours) = (run(ucc()), run(Setup::shm()));
    for (theirs, ours) in theirs.iter().flatten().zip(ours.iter().flatten()) {
        // Random 16-bit floats round, and pick among NaNs, differently in another order. They must stay away from UCC.
        let is_inexact = ours.0.ends_with("f16");
        assert!(if is_inexact { theirs.1 == 0 } else { theirs.2 == ours.2 }, "{}", ours.0);
    }
    // Ten ops on eight integers, two on two floats, a sum of two complex types, and three each on bool and byte.
    assert_eq!(theirs[0].iter().filter(|result| result.1 == 3).count(), 2 * (80 + 4 + 2 + 6));
}

#[test]
#[ignore = "needs UCC"]
fn what_ucc_lacks_or_must_not_have_runs_on_our_own_algorithms() {
    ucc().with("ZCOLL_REPRODUCIBLE", 1).run(3, |mut comm| {
        let (mut halves, mut floats, mut whole) = (vec![f16::ONE; 100_000], [1.0f64], [1]);
        let mut located: Vec<_> =
            (0..100_000).map(|i| Located::new(((i + comm.rank()) % 3) as f64, comm.rank() as i32)).collect();
        let offloaded = [
            counted(&mut comm, |comm| comm.allreduce(&mut halves, Op::Sum)),
            counted(&mut comm, |comm| comm.allreduce(&mut located, Op::MaxLoc)),
            counted(&mut comm, |comm| comm.allreduce(&mut floats, Op::Sum)),
            counted(&mut comm, |comm| comm.allreduce(&mut whole, Op::Sum)),
        ];
        assert_eq!((offloaded.map(|each| each.offloaded_calls), floats, whole), ([0, 0, 0, 1], [3.0], [3]));
        assert!(halves == [f16::from_f32(3.0); 100_000]);
        assert!(located.into_iter().eq((0..100_000).map(|i| Located::new(2.0, 2 - i % 3))));
    });
}

#[test]
#[ignore = "needs UCC"]
fn ucc_leaves_the_calls_of_one_rank_and_of_one_node_right() {
    ucc().with("ZCOLL_RANKS_PER_NODE", "2").run(4, |mut comm| {
        for colour in [comm.rank(), comm.node()] {
            each_collective(comm.split(colour as u64, 0).unwrap());
        }
    });
}

#[test]
#[ignore = "needs UCC"]
fn ucc_gives_all_ranks_the_same_bits() {
    for size in [3, 4] {
        let results = ucc().run(size, |mut comm| {
            [1, 2, 100, 50_000].map(|count| {
                let mut data: Vec<_> = (0..count).map(|i| [1e8f32, 1.0, -1e8, 3.0][(i + comm.rank()) % 4]).collect();
                comm.allreduce(&mut data, Op::Sum).map(|()| data).unwrap()
            })
        });
        assert!(results.iter().all(|each| *each == results[0]));
    }
}

#[test]
#[ignore = "needs UCC"]
fn ucc_works_on_a_requests_buffer_unstaged_and_stages_borrowed_memory() {
    let staged = ucc().run(3, |mut comm| {
        let buffer = || Buffer::from_slice(&vec![1i64; 100_000]).unwrap();
        // The first call of a size is rehearsed, and the ranks then send each other word of how that went.
        comm.allreduce(&mut buffer(), Op::Sum).unwrap();
        let (before, mut borrowed) = (comm.counters(), buffer());
        let mut request = match comm.rank() {
            0 => comm.start([buffer(), buffer()], |[_, data]| Ok(Call::allreduce(data, Op::Sum))),
            1 => comm.start([buffer(), buffer()], |[input, output]| Ok(Call::allreduce_into(input, output, Op::Sum))),
            _ => return counted(&mut comm, |comm| comm.allreduce(&mut borrowed, Op::Sum)).staged_bytes,
        };
        request.wait().unwrap();
        assert!(*request.into_buffers()[1] == [3; 100_000] && (comm.counters() - before).offloaded_calls == 1);
        (comm.counters() - before).staged_bytes
    });
    assert_eq!(staged, [0, 0, 1_600_000]);
}

#[test]
#[ignore = "needs UCC"]
fn ucc_that_is_left_in_mid_call_fails_and_forfeits_the_buffer() {
    ucc().run(2, |mut comm| {
        // A call of a new size is rehearsed on the slots first.
        comm.bcast(&mut [0u8; 4096], 1).and_then(|()| comm.barrier()).unwrap();
        if comm.rank() == 0 {
            let buffer = Buffer::from_slice(&[5u8; 4096]).unwrap();
            let lent = buffer.as_ptr();
            let mut request = comm.start([buffer], |[data]| Ok(Call::bcast(data, 1)));
            assert!(matches!(request.wait(), Err(Error::RankLost { rank: 1, .. })));
            let [buffer] = request.into_buffers();
            assert!(buffer.as_ptr() != lent && *buffer == [5; 4096]);
        }
    });
    mismatches_are_errors(2, ucc);
}

#[test]
#[ignore = "needs UCC"]
fn ucc_that_is_missing_on_one_rank_is_the_same_error_everywhere_and_auto_goes_without() {
    let lacking = |rank| if rank == 1 { vec![("ZCOLL_UCC_LIBRARY", "libnone.so".to_owned())] } else { Vec::new() };
    let errors = ucc().try_run(3, lacking, |comm| comm.unwrap_err().to_string());
    assert!(
        errors.iter().all(|error| *error == errors[0] && error.contains("on rank 1, UCC cannot be loaded")),
        "{errors:?}"
    );
    // This build has no SHARP layer.
    assert_eq!(ucc().with("ZCOLL_OFFLOAD", "auto").run(2, |comm| comm.provider()), [None; 2]);
}

#[test]
#[ignore = "needs UCC"]
fn ucc_forms_a_team_with_its_host_layers_off_and_gives_them_no_collective() {
    ucc().run(2, |mut comm| {
        comm.chosen = Some(crate::offload::Chosen::without_host_layers(&comm.group.engine.settings));
        let error = comm.dup().unwrap_err().to_string();
        assert!(error.contains("no layer of UCC takes a collective on a team of 2"), "{error}");
    });
}
