//! Calls that return values, sizes that are not known ahead, and means.

use std::time::Duration;

use super::*;
use crate::{Call, Complex, ErrorKind, Op, bf16};

#[test]
fn vectors_of_unknown_lengths_arrive_whole() {
    for setup in Setup::all() {
        setup.run(4, |mut comm| {
            let (rank, from_to) = (comm.rank(), |from: usize, to: usize| vec![[from, to]; from * to * to * 3000]);
            let outgoing: Vec<_> = (0..4).map(|to| from_to(rank, to)).collect();
            let sent_to = |to| (0..4).map(|from| from_to(from, to)).collect::<Vec<_>>();
            assert!(comm.alltoall_vecs(&outgoing).unwrap() == sent_to(rank));
            assert!(comm.allgather_vecs(&outgoing[1]).unwrap() == sent_to(1));
            assert!(comm.gather_vecs(&outgoing[2], 3).unwrap() == if rank == 3 { sent_to(2) } else { vec![] });
            let mut data = outgoing[3].clone();
            comm.bcast_vec(&mut data, 2).unwrap();
            assert!(data == from_to(2, 3));
            assert!(comm.alltoall_vecs(&outgoing[1..]).unwrap_err().is_refusal());

            assert_eq!(comm.try_probe(None, None), Ok(None));
            comm.barrier().unwrap();
            if rank > 0 {
                return comm.send(&from_to(rank, rank - 1), 0, rank as u32).unwrap();
            }
            let last = comm.probe(3, None).unwrap();
            assert_eq!((last.tag, last.count::<[usize; 2]>(), comm.try_probe(None, 3)), (3, 36_000, Ok(Some(last))));
            for _ in 1..4 {
                let (data, status) = comm.recv_vec::<[usize; 2]>(None, None).unwrap();
                assert!(data == from_to(status.source, status.source - 1));
            }
            assert_eq!(comm.probe(1, None).unwrap_err().lost_rank(), Some(1));
        });
    }
}

#[test]
fn a_mean_divides_by_the_ranks_that_went_into_it() {
    for setup in Setup::all() {
        setup.run(4, |mut comm| {
            let own = 2.0 * comm.rank() as f64;
            assert_eq!(comm.allreduce_value(Complex::new(own, 1.0), Op::Mean), Ok(Complex::new(3.0, 1.0)));
            assert_eq!(
                comm.reduce_value(bf16::from_f64(own), Op::Mean, 1),
                Ok((own == 2.0).then_some(bf16::from_f64(3.0)))
            );
            assert_eq!(comm.scan_value(own, Op::Mean), Ok(own / 2.0));
            assert_eq!(comm.exscan_value(own, Op::Mean), Ok((own > 0.0).then_some(own / 2.0 - 1.0)));
            let mut share = [0.0; 2];
            comm.reduce_scatter(&[own; 8], &mut share, Op::Mean).unwrap();
            assert_eq!(share, [3.0; 2]);

            let evens = layout("vector(100000,1,2,f64)");
            let mut mean =
                comm.prepare([vec![own; 200_000]], |[data]| Ok(Call::allreduce(evens.view_mut(data)?, Op::Mean)));
            for _ in 0..2 {
                mean.start(&mut comm).and_then(|()| mean.wait()).unwrap();
            }
            assert!(mean.into_buffers()[0].chunks(2).all(|pair| pair == [3.0, own]));

            assert!(comm.allreduce_value(1, Op::Mean).unwrap_err().to_string().contains("mean is not defined on i32"));
            // On the same communicator, it could fail a slower rank's earlier call.
            let op = if own == 0.0 { Op::Sum } else { Op::Mean };
            let unlike = comm.dup().unwrap().allreduce_value(own, op).unwrap_err();
            assert!(unlike.to_string().contains("with mean"), "{unlike}");
        });
    }
}

#[test]
fn a_mean_that_fits_its_type_comes_out_right() {
    /// Ranks hold the same numbers, so each mean is that number. Short and long ones take different ways.
    fn each_form<T: Element + PartialEq + std::fmt::Debug>(comm: &mut Comm, numbers: &[T]) {
        let (rank, zero) = (comm.rank(), crate::datatype::zeroed::<T>());
        for len in [3 * numbers.len(), 6000 * numbers.len()] {
            let own: Vec<T> = numbers.iter().copied().cycle().take(len).collect();
            let [mut all, mut root, mut below, mut share, mut uneven] = [(); 5].map(|()| vec![zero; len]);
            let counts = [0, numbers.len(), len - numbers.len()];
            let parts = Parts::packed(&Datatype::of::<T>(), &counts).unwrap();
            all.copy_from_slice(&own);
            comm.allreduce(&mut all, Op::Mean).unwrap();
            comm.reduce_into(&own, &mut root, Op::Mean, 2).unwrap();
            comm.exscan_into(&own, &mut below, Op::Mean).unwrap();
            comm.reduce_scatter(&own, &mut share[..len / 3], Op::Mean).unwrap();
            comm.reduce_scatterv(parts.view_elements(&own).unwrap(), &mut uneven[..counts[rank]], Op::Mean).unwrap();
            let filled = [(all, len), (root, len * (rank / 2)), (below, len * rank.min(1))];
            for (got, len) in filled.into_iter().chain([(share, len / 3), (uneven, counts[rank])]) {
                assert!(got[..len] == own[..len] && got[len..].iter().all(|&rest| rest == zero), "{:?}", &got[..9]);
            }
        }
    }
    for setup in Setup::all() {
        setup.with("ZCOLL_SEGMENT", 20_000).run(3, |mut comm| {
            each_form(&mut comm, &[f16::from_f32(30_000.0), f16::MIN, f16::MIN_POSITIVE_SUBNORMAL, f16::INFINITY]);
            each_form(&mut comm, &[bf16::MAX, bf16::MIN_POSITIVE_SUBNORMAL, bf16::from_f32(1.0078125)]);
            each_form(&mut comm, &[f32::MAX, -2f32.powi(127), f32::from_bits(1), 0.5, f32::NEG_INFINITY]);
            each_form(&mut comm, &[Complex::new(f64::MIN, f64::from_bits(1))]);
            each_form(&mut comm, &[0.5f64, f64::from_bits(1)]);

            // Only two ranks have anything that could overflow, and it cancels.
            let mut numbers = [3.0f32; 2000];
            numbers[7] = [f32::MAX, 9.0, f32::MIN][comm.rank()];
            comm.allreduce(&mut numbers, Op::Mean).unwrap();
            assert_eq!(numbers, [3.0; 2000]);
        });
    }
}

#[test]
fn the_root_of_a_bcast_never_writes_its_data() {
    let mut data = memmap2::MmapMut::map_anon(3 << 20).unwrap();
    fastrand::Rng::with_seed(1).fill(&mut data);
    let data = data.make_read_only().unwrap();
    for (index, family) in ["latency", "bandwidth", "ring"].into_iter().enumerate() {
        for setup in Setup::all() {
            setup.with("ZCOLL_ALGORITHM", family).run(5, |mut comm| {
                for len in [8, 5000, data.len()] {
                    let mut room = vec![0u8; len];
                    if comm.rank() == index { comm.bcast_from(&data[..len]) } else { comm.bcast(&mut room, index) }
                        .unwrap();
                    assert!(comm.rank() == index || room == data[..len]);
                }
            });
        }
    }
}

#[test]
fn a_rank_may_stay_out_of_a_split_and_a_timeout_is_inherited() {
    Setup::shm().with("ZCOLL_RANKS_PER_NODE", 2).with("ZCOLL_TRANSPORT", "tcp").run(4, |mut comm| {
        let rank = comm.rank();
        assert_eq!((comm.local_rank(), comm.local_size()), (rank % 2, 2));
        comm.set_timeout(Some(Duration::from_secs(1)));
        let some = comm.split_some((rank > 0).then_some(0), 0).unwrap();
        comm.set_timeout(None);
        assert_eq!(some.is_some(), rank > 0);
        if let Some(mut some) = some {
            assert_eq!((some.local_size(), some.allreduce_value(rank, Op::Sum)), (1 + rank / 2, Ok(6)));
            if rank == 1 {
                assert_eq!(some.probe(1, None).unwrap_err().kind(), ErrorKind::Timeout);
            }
            comm.barrier().unwrap();
        } else {
            comm.barrier().unwrap();
        }
    });
}
