//! Aborting and shrinking.

use super::*;
use crate::memory::Segment;
use crate::transport::control::{Notice, Subject};

#[test]
fn survivors_agree_however_many_die_while_they_shrink() {
    for seed in 0..30 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (first, second, delay) = (rng.usize(..6), [0, 1, rng.usize(..6)][rng.usize(..3)], rng.u64(..15_000));
        let mut setup = Setup::all()[seed as usize % 4].clone();
        setup.is_hasty = true;
        let (all_done, mut survivors) = (Barrier::new(6), (0..6).collect::<Vec<_>>());
        survivors.retain(|rank| ![first, second].contains(rank));
        setup.run(6, |mut comm| {
            let (rank, engine) = (comm.rank(), comm.group.engine.clone());
            std::thread::scope(|threads| {
                threads.spawn(|| {
                    if !survivors.contains(&rank) {
                        std::thread::sleep(Duration::from_micros(if rank == first { 0 } else { delay }));
                        // The other way round it would for a moment be alive and cut off, which fails a shrink.
                        engine.crash();
                        setup.fabric.iter().for_each(|fabric| fabric.unplug(rank));
                    }
                });
                let mut ranks = Vec::new();
                while ranks != survivors && !engine.has_crashed() {
                    ranks = vec![0; comm.size()];
                    if comm.allgather(&rank, &mut ranks).is_err() {
                        ranks.clear();
                        match comm.shrink() {
                            Ok(smaller) => comm = smaller,
                            Err(error) => assert!(!survivors.contains(&rank), "{error}"),
                        }
                    }
                }
                all_done.wait();
            });
        });
    }
}

#[test]
fn a_death_while_a_whole_communicator_shrinks_is_an_error_for_nobody() {
    for seed in 0..40 {
        let (mut rng, mut setup) = (fastrand::Rng::with_seed(seed), Setup::all()[seed as usize % 2].clone());
        let (victim, delay, all_done) = (rng.usize(..4), rng.u64(..15_000), Barrier::new(4));
        setup.is_hasty = true;
        setup.run(4, |mut comm| {
            let (rank, engine) = (comm.rank(), comm.group.engine.clone());
            std::thread::scope(|threads| {
                threads.spawn(|| {
                    if rank == victim {
                        std::thread::sleep(Duration::from_micros(delay));
                        engine.crash();
                    }
                });
                let mut outcome = Ok(());
                while comm.size() == 4 && !engine.has_crashed() && outcome.is_ok() {
                    outcome = comm.shrink().map(|smaller| comm = smaller);
                }
                all_done.wait();
                assert!(
                    rank == victim || (outcome.is_ok() && comm.size() == 3 && comm.barrier().is_ok()),
                    "{outcome:?}"
                );
            });
        });
    }
}

#[test]
fn a_segment_from_a_rank_that_does_not_lead_the_node_is_not_mapped() {
    Setup::shm().run(3, |mut world| {
        let mut comm = world.split((world.rank() > 0).into(), 0).unwrap();
        let mut context = comm.group.tagged_context();
        world.bcast(&mut context, 1).unwrap();
        if world.rank() == 0 {
            let (_, stale) = Segment::create(4096).unwrap();
            world.group.engine.control.pass(2, Notice::new(Subject::Segment, context, ()), stale);
        }
        // The ring for this message follows the segment on the same connection.
        world.sendrecv(&0u8, (world.rank() + 2) % 3, &mut 0u8, None, 0).unwrap();
        std::thread::sleep(Duration::from_millis(if world.rank() == 1 { 50 } else { 0 }));
        let ranks = Vec::from_iter(0..comm.size());
        assert_eq!(comm.group.engine.block_on(comm.group.share(&ranks, 128)).unwrap().len(), 128);
        comm.barrier().unwrap();
    });
}

#[test]
fn a_shrink_against_a_barrier_is_a_mismatch_after_which_all_can_shrink() {
    for setup in Setup::all() {
        setup.run(3, |mut comm| {
            if comm.rank() > 0 {
                let outcome = comm.barrier();
                assert!(matches!(&outcome, Err(Error::Mismatch(text)) if text.contains("shrink")), "{outcome:?}");
            }
            assert_eq!(comm.shrink().unwrap().size(), 3);
        });
    }
}

#[test]
fn a_shrink_that_has_timed_out_goes_on_when_it_is_called_again() {
    let timed_out = Barrier::new(3);
    Setup::shm().with("ZCOLL_TIMEOUT", "0.5").run(3, |mut comm| {
        if comm.rank() < 2 {
            assert!(matches!(comm.shrink(), Err(Error::Timeout(_))));
        }
        timed_out.wait();
        assert_eq!(comm.shrink().unwrap().size(), 3);
    });
}

#[test]
fn a_rank_whose_argument_is_refused_is_told_to_abort_and_the_others_hear_why() {
    for setup in Setup::all() {
        setup.run(3, |mut world| {
            let mut comm = world.dup().unwrap();
            if comm.rank() == 1 {
                assert!(comm.bcast(&mut 0, 3).unwrap_err().to_string().ends_with("must call it again or abort"));
                comm.abort("no such root");
            }
            let outcome = comm.barrier();
            assert!(matches!(&outcome, Err(Error::Failed(text)) if text.contains("rank 1") && text.ends_with("no such root")));
            world.barrier().unwrap();
        });
    }
}

#[test]
fn a_shrink_obeys_the_communicators_timeout() {
    let over = Barrier::new(2);
    Setup { is_hasty: true, ..Setup::tcp() }.run(2, |mut comm| {
        comm.set_timeout(Some(Duration::from_millis(100)));
        let outcome = (comm.rank() == 0).then(|| comm.shrink().map(drop));
        over.wait();
        assert!(matches!(outcome, None | Some(Err(Error::Timeout(_)))), "{outcome:?}");
    });
}
