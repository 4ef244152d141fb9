//! Many communicators on one rank's slots, several threads, and nodes of several levels.

use super::*;

const LONG: usize = 100_000;

fn rings(comm: &Comm) -> usize {
    comm.group.engine.slot_pool.as_ref().unwrap().rings()
}

#[test]
fn communicators_that_take_turns_share_a_few_rings() {
    Setup::shm().run(3, |mut world| {
        let used = |turn: usize| {
            let (mut comm, mut data) = (world.dup().unwrap(), vec![turn; LONG]);
            comm.allreduce(&mut data, Op::Sum).unwrap();
            assert!(data.iter().all(|&sum| sum == 3 * turn));
            // Every other one is freed at once, so its cells are used again too.
            Some(comm).filter(|_| turn.is_multiple_of(2))
        };
        let kept: Vec<_> = (0..400).filter_map(used).collect();
        assert!(rings(&kept[0]) <= 2);
    });
}

#[test]
fn a_communicator_finishes_while_others_hold_unread_posts_and_have_been_dropped() {
    Setup::shm().run(2, |mut world| {
        let mut comms: Vec<_> = (0..20).map(|_| world.dup().unwrap()).enumerate().collect();
        comms.iter_mut().for_each(|(_, comm)| comm.barrier().unwrap());
        let is_root = world.rank() == 0;
        // The root is through them all before the other reads the last.
        if !is_root {
            world.allreduce(&mut vec![1u64; LONG], Op::Sum).unwrap();
            comms.reverse();
        }
        for (index, mut comm) in comms {
            let mut data = vec![if is_root { index } else { 0 }; 8000];
            comm.bcast(&mut data, 0).unwrap();
            assert_eq!(data, [index; 8000]);
        }
        if is_root {
            world.allreduce(&mut vec![1u64; LONG], Op::Sum).unwrap();
        }
    });
}

#[test]
fn a_communicator_that_fails_returns_its_slots() {
    Setup::shm().run(2, |mut world| {
        let failed = |_| {
            let mut comm = world.dup().unwrap();
            comm.barrier().unwrap();
            // The other rank keeps the communicator, and never reads a post.
            if world.rank() == 0 {
                let (group, idle) = (comm.group.clone(), world.job());
                idle.on_idle(move || {
                    group.fail(Error::Failed("enough".into()));
                    Idle::Sleep
                });
                assert!(comm.bcast(&mut vec![0u8; 8 << 20], 0).is_err());
                idle.on_idle(|| Idle::Sleep);
            }
            comm
        };
        let _kept: Vec<_> = (0..5).map(failed).collect();
        world.barrier().unwrap();
        assert_eq!(rings(&world), 1 - world.rank());
    });
}

/// Makes each collective once, with so many numbers in a block, and checks it.
pub(super) fn each_collective(comm: &mut Comm, count: usize) {
    let (rank, size, root) = (comm.rank(), comm.size(), comm.size() / 2);
    let blocks = |value: &dyn Fn(usize) -> usize| Vec::from_iter((0..size * count).map(|at| value(at / count)));
    let (own, mut one, mut all) = (vec![rank; count], vec![0; count], vec![0; size * count]);
    let (parts, total) = (Parts::packed(&Datatype::of::<usize>(), &vec![count; size]).unwrap(), size * (size - 1) / 2);
    let holds = |outcome: Result<()>, data: &mut [usize], expected: Option<Vec<usize>>| {
        outcome.unwrap();
        assert!(expected.is_none_or(|expected| data == expected), "rank {rank} of {size}, with {count}");
        data.fill(usize::MAX);
    };
    let (each, at_root) = (|value| Some(vec![value; count]), |data: Option<Vec<usize>>| data.filter(|_| rank == root));
    comm.barrier().unwrap();
    one.fill(rank);
    holds(comm.bcast(&mut one, root), &mut one, each(root));
    holds(comm.allreduce_into(&own, &mut one, Op::Sum), &mut one, each(total));
    holds(comm.reduce_into(&own, &mut one, Op::Sum, root), &mut one, at_root(each(total)));
    holds(comm.scan_into(&own, &mut one, Op::Sum), &mut one, each(rank * (rank + 1) / 2));
    holds(comm.exscan_into(&own, &mut one, Op::Max), &mut one, each(rank.wrapping_sub(1)));
    let (ranks, mixed) = (blocks(&|to| to), blocks(&|to| 1000 * rank + to));
    holds(comm.reduce_scatter(&mixed, &mut one, Op::Sum), &mut one, each(1000 * total + size * rank));
    holds(comm.allgather(&own, &mut all), &mut all, Some(ranks.clone()));
    holds(comm.allgatherv(&own, parts.view_mut(&mut all).unwrap()), &mut all, Some(ranks.clone()));
    holds(comm.gather(&own, &mut all, root), &mut all, at_root(Some(ranks.clone())));
    holds(comm.gatherv(&own, parts.view_mut(&mut all).unwrap(), root), &mut all, at_root(Some(ranks.clone())));
    holds(comm.scatter(&ranks, &mut one, root), &mut one, each(rank));
    holds(comm.scatterv(parts.view(&ranks).unwrap(), &mut one, root), &mut one, each(rank));
    let swapped = Some(blocks(&|from| 1000 * from + rank));
    holds(comm.alltoall(&mixed, &mut all), &mut all, swapped.clone());
    holds(comm.alltoallv(parts.view(&mixed).unwrap(), parts.view_mut(&mut all).unwrap()), &mut all, swapped);
}

#[test]
fn threads_make_every_collective_on_a_node_while_another_holds_the_links() {
    for (size, domain) in [(3, "auto"), (6, "2")] {
        // A stalled call does look at the links once a peer has left, so none leaves early.
        let all_done = std::sync::Barrier::new(size);
        Setup::shm().with("ZCOLL_RANKS_PER_DOMAIN", domain).run(size, |mut world| {
            let mut comms = [(); 2].map(|()| world.dup().unwrap());
            let engine = world.group.engine.clone();
            let _links = engine.endpoint.lock();
            std::thread::scope(|threads| {
                for comm in &mut comms {
                    threads.spawn(|| [1, 20_000].map(|count| each_collective(comm, count)));
                }
            });
            all_done.wait();
        });
    }
}

#[test]
fn every_collective_is_right_in_levels_on_unequal_nodes_whose_ranks_interleave() {
    for setup in [
        Setup::shm(),
        Setup::tcp().with("ZCOLL_RANKS_PER_NODE", 8),
        Setup::verbs(Config::ROCE).with("ZCOLL_RANKS_PER_NODE", 6),
    ] {
        setup.with("ZCOLL_RANKS_PER_DOMAIN", "2,4").with("ZCOLL_SEGMENT", "128k").run(14, |mut world| {
            let mut shuffled = world.split(0, world.rank() as i64 * 5 % 14).unwrap();
            for count in [0, 1, 40, 40_000] {
                each_collective(&mut world, count);
                each_collective(&mut shuffled, count);
            }
        });
    }
}

#[test]
fn a_part_that_differs_is_an_error_also_when_it_goes_through_the_leaders() {
    for (sent, taken) in [(2, 3), (2, 900), (900, 2), (900, 901)] {
        let errors = Setup::tcp().with("ZCOLL_RANKS_PER_NODE", 2).run(4, |mut comm| {
            let parts = |at: [usize; 2], count| {
                let counts = Vec::from_iter((0..4).map(|peer| if [comm.rank(), peer] == at { count } else { 1 }));
                Parts::packed(&Datatype::of::<u32>(), &counts).unwrap()
            };
            let (outgoing, incoming) = (parts([1, 3], sent), parts([3, 1], taken));
            let outcome =
                comm.alltoallv(outgoing.view(&[0u32; 999]).unwrap(), incoming.view_mut(&mut [0u32; 999]).unwrap());
            outcome.and_then(|()| comm.barrier()).unwrap_err()
        });
        assert!(errors.iter().all(|error| matches!(error, Error::Mismatch(_))), "{errors:?}");
    }
}
