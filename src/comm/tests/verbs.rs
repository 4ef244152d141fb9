//! What is posted to the device.

use std::ops::Range;

use super::*;
use crate::transport::verbs::mock::{Loss, MAX_SGE, Posted};

const CONTIGUOUS: &str = "contiguous(262144,f64)";
const RUNS_32K: &str = "vector(64,4096,8192,f64)";
const RUNS_2K: &str = "vector(1024,256,384,f64)";
const SHORT: &str = "vector(262144,1,2,f64)";
const BYTES: u64 = 2 << 20;

struct Outcome {
    buffer: Range<usize>,
    counters: Counters,
}

/// Runs a bcast from rank 0, or an allreduce, between two layouts.
fn run(config: Config, layouts: [&str; 2], in_heap: bool, reduce: bool) -> (Vec<Outcome>, Vec<Posted>) {
    let setup = Setup::verbs(config).with("ZCOLL_ALGORITHM", if reduce { "bandwidth" } else { "auto" });
    let outcomes = setup.run(2, |mut comm| {
        let (rank, datatype) = (comm.rank(), layout(layouts[comm.rank()]));
        let mut private = filled(&datatype, |i| (i + rank) as f64);
        let mut heap = Buffer::from_slice(&private).unwrap();
        let data: &mut [f64] = if in_heap { &mut heap } else { &mut private };
        let view = datatype.view_mut(data).unwrap();
        if reduce { comm.allreduce(view, Op::Sum) } else { comm.bcast(view, 0) }.unwrap();
        assert!(data == filled(&datatype, |i| if reduce { 2 * i + 1 } else { i } as f64));
        Outcome { buffer: data.as_ptr_range().start.addr()..data.as_ptr_range().end.addr(), counters: comm.counters() }
    });
    (outcomes, setup.fabric().posted().into_iter().filter(|posted| posted.remote.is_some()).collect())
}

#[test]
fn long_runs_stay_in_user_memory_and_lists_fill_up() {
    // The two layouts, and whether one side has enough runs in a piece of the other to fill a list.
    let pairs = [
        ([RUNS_2K, CONTIGUOUS], true),
        ([CONTIGUOUS, RUNS_2K], true),
        ([RUNS_32K, CONTIGUOUS], true),
        ([RUNS_32K, RUNS_32K], false),
        ([RUNS_2K, SHORT], true),
        ([SHORT, RUNS_2K], true),
        ([SHORT, RUNS_32K], false),
    ];
    for (config, in_heap, reduce) in [Config::ROCE, Config::INFINIBAND]
        .into_iter()
        .flat_map(|config| (0..4).map(move |i| (config, i & 1 > 0, i & 2 > 0)))
    {
        for (layouts, fills) in pairs {
            let (outcomes, posted) = run(config, layouts, in_heap, reduce);
            let case = format!("{layouts:?}, heap {in_heap}, reduce {reduce}");
            for (rank, Outcome { buffer, counters }) in outcomes.iter().enumerate() {
                let inside = |range: &&Range<usize>| buffer.start <= range.start && range.end <= buffer.end;
                let ranges = posted
                    .iter()
                    .flat_map(|each| if each.device == rank { &each.entries } else { each.remote.as_slice() });
                let touched: usize = ranges.filter(inside).map(Range::len).sum();
                // In an allreduce a rank sends all the bytes, gathers half, and stages the half that it reduces.
                let (direct, staged) = match (layouts[rank], reduce) {
                    (SHORT, _) => (0, if reduce { 2 * BYTES } else { BYTES }),
                    (_, true) => (BYTES + BYTES / 2, BYTES / 2),
                    (_, false) => (BYTES, 0),
                };
                let counted = counters.zero_copy_bytes + counters.zero_copy_received_bytes;
                assert_eq!(
                    (touched as u64, counted, counters.staged_bytes),
                    (direct, direct, staged),
                    "rank {rank}: {case}"
                );
                assert_eq!(counters.registrations, u64::from(direct > 0), "rank {rank}: {case}");
            }
            // An allreduce moves the message twice over, and the second time is its gather phase.
            let mut moved = 0;
            let mut last_phase = posted.iter().rev().take_while(|each| {
                moved += each.entries.iter().map(Range::len).sum::<usize>();
                moved as u64 <= BYTES
            });
            assert_eq!(last_phase.any(|each| each.entries.len() == MAX_SGE), fills, "{case}");
        }
    }
}

#[test]
fn a_message_is_split_at_the_ports_limit() {
    let (_, posted) = run(Config { max_message: 100_000, ..Config::INFINIBAND }, [CONTIGUOUS; 2], false, false);
    assert_eq!(posted.len(), (BYTES as usize).div_ceil(100_000));
}

#[test]
fn a_slice_that_cannot_be_registered_is_staged() {
    let (outcomes, _) = run(Config { locked_memory: 6 << 20, ..Config::ROCE }, [RUNS_32K, CONTIGUOUS], false, false);
    assert_eq!(outcomes.iter().map(|outcome| outcome.counters.staged_bytes).collect::<Vec<_>>(), [BYTES, 0]);
}

#[test]
fn small_messages_go_inline_and_others_eagerly() {
    let setup = Setup::verbs(Config::ROCE);
    setup.run(2, |mut comm| [8, 4096].map(|len| comm.bcast(&mut vec![0u8; len], 0).unwrap()));
    let sends: Vec<_> = setup
        .fabric()
        .posted()
        .iter()
        .map(|each| (each.is_inline, each.entries[0].len(), each.remote.is_some()))
        .collect();
    assert_eq!(sends, [(true, 32, false), (false, 48 + 4096, false)]);
}

#[test]
fn a_message_of_tens_of_kib_is_posted_as_it_is_packed_and_takes_no_answer() {
    let (setup, sent) = (Setup::verbs(Config::ROCE), Barrier::new(2));
    setup.run(2, |mut comm| {
        let (mut data, expected) = (vec![0u32; 15_000], (0..15_000).collect::<Vec<_>>());
        comm.barrier().unwrap();
        sent.wait();
        if comm.rank() == 0 {
            let before = setup.fabric().posted().len();
            comm.send(&expected, 1, 0).unwrap();
            assert_eq!(setup.fabric().posted()[before..].iter().filter(|each| each.rings_doorbell).count(), 4);
            sent.wait();
        } else {
            sent.wait();
            comm.recv(&mut data, 0, 0).unwrap();
            assert!(data == expected);
        }
    });
}

#[test]
fn a_contiguous_message_lands_after_an_announcement_an_offer_and_a_write() {
    // The devices post in this order. On InfiniBand, the mark follows the bytes in the same chain.
    for (config, wanted) in
        [(Config::ROCE, &[(0, 1), (1, 1), (0, 1)][..]), (Config::INFINIBAND, &[(0, 1), (1, 1), (0, 2)])]
    {
        let setup = Setup::verbs(config);
        setup.run(2, |mut comm| comm.bcast(&mut vec![1u8; 1 << 20], 0).unwrap());
        let posted = setup.fabric().posted();
        let chains = Vec::from_iter(
            posted.split_inclusive(|each| each.rings_doorbell).map(|chain| (chain[0].device, chain.len())),
        );
        assert_eq!(chains[..3], *wanted);
        assert!(posted[1 + wanted[2].1].is_received && posted[2].entries[0].len() == 1 << 20);
    }
}

#[test]
fn a_send_succeeds_though_its_last_acknowledgement_is_lost_and_its_receiver_leaves() {
    for exits in [false, true] {
        let (setup, in_step) = (Setup::verbs(Config::ROCE), Barrier::new(2));
        setup.run(2, |mut world| {
            let (mut comm, mut data) = (world.dup().unwrap(), vec![world.rank() as u8; 1 << 20]);
            comm.barrier().unwrap();
            in_step.wait();
            (comm.rank() == 0).then(|| setup.fabric().fail_request(2, Loss::Unacknowledged));
            in_step.wait();
            comm.bcast(&mut data, 0).unwrap();
            assert!(data.iter().all(|&byte| byte == 0));
            drop(comm);
            (!exits).then(|| world.barrier().unwrap());
        });
    }
}

#[test]
fn under_8_mib_a_late_rank_has_room_for_bursts_from_63_peers() {
    let (setup, have_sent) = (Setup::verbs(Config { locked_memory: 8 << 20, ..Config::INFINIBAND }), Barrier::new(64));
    setup.clone().with("ZCOLL_PROGRESS", "off").run(64, |mut comm| {
        let (rank, mut all) = (comm.rank(), [0usize; 64]);
        comm.gather(&rank, &mut all, 0).unwrap();
        // A queue pair is made by both of its ends.
        (1..64).for_each(|peer| match rank {
            0 => drop(comm.recv(&mut 0usize, peer, 0).unwrap()),
            _ if rank == peer => comm.send(&rank, 0, 0).unwrap(),
            _ => {}
        });
        comm.barrier().unwrap();
        (0..32).filter(|_| rank > 0).for_each(|index| comm.send(&(rank * 32 + index), 0, 1).unwrap());
        have_sent.wait();
        for (peer, index) in (1..64).flat_map(|peer| (0..32).map(move |index| (peer, index))).filter(|_| rank == 0) {
            comm.recv(&mut all[0], peer, 1).unwrap();
            assert_eq!(all[0], peer * 32 + index);
        }
    });
    assert_eq!(setup.fabric().receiver_not_ready(), 0);
}

#[test]
fn with_short_fragments_a_message_of_64_kib_still_needs_no_receive_and_survives_a_break() {
    for nth in (0..400).step_by(37) {
        let setup = Setup::verbs(Config { locked_memory: 8 << 20, ..Config::ROCE });
        setup.fabric().fail_request(nth, Loss::Dropped);
        setup.run(18, |mut comm| {
            let (rank, peer) = (comm.rank(), comm.rank() ^ 1);
            for count in [100, 1000, 3000, 16_384].into_iter().filter(|_| rank < 2) {
                let mut data = Vec::from_iter((0..count).map(|index| (index + rank) as u32));
                comm.send(&data, peer, 0).and(comm.recv(&mut data, peer, 0)).unwrap();
                assert!(data.into_iter().eq(peer as u32..(peer + count) as u32));
            }
        });
    }
}

#[test]
fn each_staged_piece_is_one_marked_write_and_outlives_its_senders_buffer() {
    let (setup, short) = (Setup::verbs(Config { delay: 2000, ..Config::ROCE }), layout(SHORT));
    setup.run(2, |mut world| {
        let (mut comm, mut data) = (world.dup().unwrap(), filled(&short, |i| (i + world.rank()) as f64));
        comm.bcast(short.view_mut(&mut data).unwrap(), 0).unwrap();
        assert!(std::mem::take(&mut data) == filled(&short, |i| i as f64));
    });
    let writes: Vec<_> = setup.fabric().posted().into_iter().filter(|each| each.remote.is_some()).collect();
    assert!(writes.len() == 8 && writes.iter().all(|each| each.is_received));
}

#[test]
fn a_receive_queue_of_one_only_slows_the_job() {
    let setup = Setup::verbs(Config::ROCE).with("ZCOLL_RECEIVE_QUEUE", 1);
    setup.run(4, |mut comm| {
        for count in [1, 500, 100_000] {
            let (input, mut output) = (vec![comm.rank(); 4 * count], vec![9; 4 * count]);
            comm.alltoall(&input, &mut output).unwrap();
            assert!(output.iter().enumerate().all(|(i, &from)| from == i / count));
        }
    });
    assert!(setup.fabric().receiver_not_ready() > 0);
}

#[test]
fn a_rank_connects_only_to_the_peers_that_it_talks_to() {
    let setup = Setup::verbs(Config::ROCE);
    let in_step = Barrier::new(16);
    let objects = setup.run(16, |mut comm| {
        in_step.wait();
        let before = setup.fabric().live_objects();
        in_step.wait();
        comm.allreduce(&mut 1, Op::Sum).unwrap();
        in_step.wait();
        let after = setup.fabric().live_objects();
        in_step.wait();
        after - before
    });
    // Two rounds of four ranks give each six peers.
    assert_eq!(objects[0], 16 * 6);
}
