//! Every route and algorithm is right and free of deadlock, and those that are chosen cost what they should.

use std::collections::BTreeSet;

use super::forecast::{ClusterShape, Forecast};
use super::*;
use crate::collective::medium::Network;
use crate::collective::schedule::Step;
use crate::collective::table::{OnBoard, OnNetwork};
use crate::engine::Kind::*;
use crate::{Datatype, Parts};

const UNTOUCHED: u8 = 0xd5;
const UNIT: usize = 4;
const FAMILIES: [&str; 4] = ["auto", "latency", "bandwidth", "ring"];
const KINDS: [Kind; 16] = super::forecast::KINDS;

fn word(bytes: &[u8]) -> u32 {
    bytemuck::pod_read_unaligned(bytes)
}

/// Composes maps x -> a x + b, so the order of the operands shows in the result.
fn compose(first: &[u8], second: &[u8], to: &mut [u8]) {
    let [[a, b], [c, d]] = [first, second].map(|map| [word(map) >> 16 | 1, word(map) & 0xffff]);
    to.copy_from_slice(&((a * c) << 16 | (b * c + d) & 0xffff).to_ne_bytes());
}

fn sum(a: &[u8], b: &[u8], to: &mut [u8]) {
    to.copy_from_slice(&word(a).wrapping_add(word(b)).to_ne_bytes());
}

fn values(rank: usize, range: std::ops::Range<usize>) -> Vec<u8> {
    range
        .map(|index| ((rank as u64 * 1_000_003 + index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8)
        .collect()
}

fn settings(vars: &[(&str, &str)]) -> Settings {
    Settings::from_vars(vars.iter().copied()).unwrap()
}

/// Slots of 64 bytes make a message of a few hundred a long one.
fn small(nodes: &[u32], rails: u32, vars: &[(&str, &str)], seed: usize) -> Cluster {
    let (eager, op) =
        ([None, Some(usize::MAX), Some(16)][seed % 3], Some(if seed % 4 == 3 { compose as Op } else { sum }));
    let (lends, is_scattered, cluster) =
        (seed % 5 == 1, seed % 5 == 2, Cluster::new(nodes, rails, settings(vars), Model::REMOTE_MEMORY));
    Cluster { slot: 64, eager, jitter: 5.0, seed: seed as u64, lends, is_scattered, op, ..cluster }
}

/// Runs a call with blocks of `block` bytes, or about so many in a `v` form, and checks every output.
/// Returns the algorithms that ran.
fn check(cluster: &Cluster, kind: Kind, block: usize) -> BTreeSet<String> {
    let (size, seed, op) = (cluster.sites.len(), cluster.seed as usize, cluster.op.unwrap());
    let (root, is_v) = ((seed * 7 + size / 3) % size, kind.name().ends_with('v'));
    let is_reduction = matches!(kind, Allreduce | Reduce | ReduceScatter | ReduceScatterv | Scan | Exscan);
    let unit = if is_reduction { UNIT } else { 1 };
    let block = if kind == Barrier { 0 } else { block - block % unit };
    let count = |from: usize, to: usize| {
        if is_v { [block, 0, block + unit, 9 * block][(from + 2 * to + seed) % 4] } else { block }
    };
    let counts = |count: &dyn Fn(usize) -> usize| {
        Parts::packed(&Datatype::of::<u8>(), &Vec::from_iter((0..size).map(count))).unwrap()
    };
    let shared = counts(&|rank| count(rank, 0));
    let pairs = (0..size)
        .filter(|_| kind == Alltoallv)
        .map(|own| [counts(&|to| count(own, to)), counts(&|from| count(from, own))]);
    let (pairs, is_in_place): (Vec<_>, _) =
        (pairs.collect(), seed % 2 == 1 && matches!(kind, Allreduce | Reduce | Scan | Exscan | Allgather | Allgatherv));

    let call = |rank: usize| {
        let mut call =
            Outline { root, is_commutative: seed % 4 != 3, ..cluster.outline(kind, rank, count(rank, 0), unit) };
        let has_all = !matches!(kind, Gather | Gatherv | Scatter | Scatterv) || rank == root;
        let sides = match kind {
            Alltoallv => vec![(&mut call.input, &pairs[rank][0]), (&mut call.output, &pairs[rank][1])],
            Gather | Gatherv | Allgatherv => vec![(&mut call.output, &shared)],
            Scatter | Scatterv | ReduceScatterv => vec![(&mut call.input, &shared)],
            _ => Vec::new(),
        };
        for (side, parts) in sides {
            (side.data.len, side.parts) =
                if has_all { (parts.range(size - 1).end, is_v.then_some(parts)) } else { (0, None) };
        }
        Outline { input: if is_in_place { call.output } else { call.input }, ..call }
    };
    let memory = |rank: usize| {
        let (call, own) = (call(rank), shared.range(rank));
        let mut output = vec![UNTOUCHED; call.output.data.len];
        match kind {
            Allgather | Allgatherv if is_in_place => output[own.clone()].copy_from_slice(&values(rank, 0..own.len())),
            _ if call.input.data.buf == Buf::Output => output = values(rank, 0..output.len()),
            _ => {}
        }
        [values(rank, 0..call.input.data.len), output]
    };
    let ranks = simulate(cluster, memory, call);

    let len = if is_reduction { call(0).input.data.len } else { 0 };
    let mut prefixes = vec![values(0, 0..len)];
    for rank in 1..size {
        let (last, own, mut next) = (&prefixes[prefixes.len() - 1], values(rank, 0..len), vec![0; len]);
        next.chunks_mut(UNIT).zip(last.chunks(UNIT).zip(own.chunks(UNIT))).for_each(|(to, (a, b))| op(a, b, to));
        prefixes.truncate(if matches!(kind, Scan | Exscan) { rank } else { 0 });
        prefixes.push(next);
    }
    let (total, blocks) =
        (&prefixes[prefixes.len() - 1], Vec::from_iter((0..size).flat_map(|rank| values(rank, 0..count(rank, 0)))));
    for (rank, ended) in ranks.iter().enumerate() {
        let expected = match kind {
            Bcast => values(root, 0..block),
            Reduce | Gather | Gatherv if rank != root => memory(rank)[1].clone(),
            Exscan if rank == 0 => memory(rank)[1].clone(),
            Barrier | Allreduce | Reduce => total.clone(),
            ReduceScatter | ReduceScatterv => total[shared.range(rank)].to_vec(),
            Scan | Exscan => prefixes[rank - usize::from(kind == Exscan)].clone(),
            Scatter | Scatterv => values(root, shared.range(rank)),
            Alltoall => (0..size).flat_map(|from| values(from, rank * block..(rank + 1) * block)).collect(),
            Alltoallv => (0..size).flat_map(|from| values(from, pairs[from][0].range(rank))).collect(),
            _ => blocks.clone(),
        };
        assert!(ended.memory[1] == expected, "{kind:?} of {block} is wrong at rank {rank} of {size}, with seed {seed}");
    }
    ranks.iter().flat_map(|rank| &rank.route.stages).map(|stage| stage.method.name()).collect()
}

/// So many ranks on each node, one node after another.
fn in_blocks(sizes: impl IntoIterator<Item = usize>) -> Vec<u32> {
    sizes.into_iter().zip(0..).flat_map(|(size, node)| std::iter::repeat_n(node, size)).collect()
}

#[test]
fn every_collective_is_right_on_random_clusters_and_every_algorithm_has_run() {
    let mut seen = BTreeSet::new();
    for seed in 0..240 {
        let mut rng = fastrand::Rng::with_seed(seed as u64);
        let (count, widest) = [(1, 70), (3, 24), (6, 6), (40, 1), (20, 2)][rng.usize(..5)];
        let (count, least) = (rng.usize(1..=count), rng.usize(1..=widest));
        let mut nodes = in_blocks(Vec::from_iter((0..count).map(|_| rng.usize(least..=widest))));
        if rng.u8(..3) == 0 {
            rng.shuffle(&mut nodes);
        }
        let domains = ["auto", "auto", "2", "3,6", "4,16", "20"][rng.usize(..6)];
        let vars = [
            ("ZCOLL_RANKS_PER_DOMAIN", domains),
            ("ZCOLL_SEGMENT", ["12", "300", "1k"][rng.usize(..3)]),
            ("ZCOLL_ALGORITHM", FAMILIES[rng.usize(..4)]),
        ];
        let mut cluster = small(&nodes, rng.u32(1..=4), &vars, seed);
        // Launchers also deal ranks out to the sockets in turn.
        if rng.u8(..4) == 0 {
            cluster.sites.iter_mut().zip(0..).for_each(|(site, rank)| site.place.domain = rank % 2);
            cluster.topology = Topology::new(cluster.sites.clone());
        }
        if rng.bool() {
            let racks = rng.u32(1..=count as u32);
            let rack_of = Vec::from_iter((0..count).map(|_| rng.u32(..racks)));
            cluster = cluster.in_racks(|node| rack_of[node as usize]);
        }
        // With no latency, the streams are chosen for short messages too.
        cluster.model.latency /= [1.0, 1e4][rng.usize(..2)];
        cluster.model.per_message = cluster.model.latency / [1.0, 3.0, 10.0, 100.0][rng.usize(..4)];
        for kind in KINDS {
            let is_whole = matches!(kind, Bcast | Allreduce | Reduce | Scan | Exscan);
            let longest = if is_whole { [8, 200, 5000] } else { [1, 4, 3000 / nodes.len()] }[rng.usize(..3)];
            cluster.slot = if longest < 8 && rng.bool() { 1024 } else { 64 };
            seen.extend(check(&cluster, kind, rng.usize(..=longest)));
        }
    }
    let all = OnBoard::ALL.iter().map(|it| format!("{it:?}")).chain(OnNetwork::ALL.iter().map(|it| format!("{it:?}")));
    assert_eq!(all.filter(|name| !seen.contains(name)).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn every_collective_is_right_on_1_to_67_nodes_of_one_rank() {
    for (size, (index, family)) in
        (1..=67).flat_map(|size| FAMILIES.into_iter().enumerate().skip(1).map(move |it| (size, it)))
    {
        let cluster = small(
            &in_blocks(vec![1; size]),
            1,
            &[("ZCOLL_ALGORITHM", family), ("ZCOLL_SEGMENT", "100")],
            3 * size + index + size / 3,
        );
        for kind in KINDS {
            check(
                &cluster,
                kind,
                if matches!(kind, Bcast | Allreduce | Reduce | Scan) { UNIT * (size + 3) } else { UNIT },
            );
        }
    }
}

/// Nodes of 8,192 ranks in all, and of 8,000 with from 100 to 150 on each.
fn large() -> [Cluster; 2] {
    let vars = [("ZCOLL_RANKS_PER_DOMAIN", "8,32"), ("ZCOLL_SEGMENT", "1k")];
    [
        small(&in_blocks([128; 64]), 4, &vars, 0),
        small(&in_blocks((0..64).map(|node| [100, 150, 137, 113][node % 4])), 2, &vars[1..], 7),
    ]
}

#[test]
fn the_calls_with_one_message_are_right_at_8192_ranks() {
    for mut cluster in large() {
        for (kind, block) in
            [(Barrier, 0), (Allreduce, 8), (Allreduce, 2500), (Bcast, 2500), (Reduce, 1100), (Scan, 8), (Exscan, 8)]
        {
            check(&cluster, kind, block);
        }
        cluster.slot = SLOT;
        for kind in [Gather, Scatter, Allgather] {
            check(&cluster, kind, 1);
        }
    }
}

#[test]
#[ignore = "moves 67 million blocks in each call"]
fn the_calls_with_a_block_for_each_pair_are_right_at_8192_ranks() {
    for mut cluster in large() {
        (cluster.slot, cluster.settings.segment) = (SLOT, 1 << 20);
        for (kind, block) in [(Alltoall, 1), (ReduceScatter, UNIT), (Allgatherv, 1), (Gatherv, 5), (Scatterv, 5)] {
            check(&cluster, kind, block);
        }
    }
    check(&Cluster { slot: SLOT, ..small(&in_blocks([40, 24].repeat(32)), 1, &[], 0) }, Alltoallv, 2);
    for (kind, block) in [(Allreduce, 4100), (Bcast, 100), (Alltoall, 5), (Allgather, 1)] {
        check(&small(&in_blocks([1; 2048]), 1, &[("ZCOLL_ALGORITHM", "ring")], 0), kind, block);
    }
}

#[test]
fn a_reproducible_sum_does_not_depend_on_the_count_whatever_the_levels_and_rails() {
    let add: Op = |a, b, to| to.copy_from_slice(&(f32::from_bits(word(a)) + f32::from_bits(word(b))).to_ne_bytes());
    let results = |reproducible, kind| {
        let vars = [("ZCOLL_REPRODUCIBLE", reproducible), ("ZCOLL_RANKS_PER_DOMAIN", "4,12"), ("ZCOLL_SEGMENT", "4k")];
        let model = Model { latency: 1.0, per_message: 0.0, ..Model::REMOTE_MEMORY };
        let cluster = Cluster { op: Some(add), model, ..small(&in_blocks([24, 20, 24, 12, 24]), 4, &vars, 0) };
        let run = |len: usize| {
            let call = |rank| cluster.outline(kind, rank, len, UNIT);
            let own = |rank: usize| ((rank as f32).sin() * 10f32.powi(rank as i32 % 7)).to_ne_bytes();
            let ranks =
                simulate(&cluster, |rank| [own(rank).repeat(call(rank).input.data.len / UNIT), vec![0; len]], call);
            ranks[if kind == Reduce { 0 } else { 103 }].memory[1].chunks(UNIT).map(word).collect::<Vec<_>>()
        };
        [4, 40, 400]
            .into_iter()
            .chain((kind != ReduceScatter).then_some(9000))
            .flat_map(run)
            .collect::<BTreeSet<_>>()
            .len()
    };
    assert_eq!([Allreduce, Reduce, ReduceScatter, Scan].map(|kind| results("1", kind)), [1; 4]);
    assert!(results("0", Allreduce) > 1);
}

/// Neither associative nor commutative, so the whole bracketing shows in the result.
fn mix(first: u32, second: u32) -> u32 {
    (first.rotate_left(7) ^ second).wrapping_mul(0x9e37_79b9).wrapping_add(first)
}

/// The first operands pair off until a power of two is left, and then neighbours do so until one is.
fn paired_off(operands: &[u32]) -> u32 {
    let paired = match operands.len() {
        1 => return operands[0],
        count if count.is_power_of_two() => count,
        count => 2 * (count - (1 << count.ilog2())),
    };
    let pairs = operands[..paired].chunks(2).map(|pair| mix(pair[0], pair[1]));
    paired_off(&Vec::from_iter(pairs.chain(operands[paired..].iter().copied())))
}

#[test]
fn a_reproducible_allreduce_is_bracketed_as_with_radix_2_however_wide_its_rounds() {
    let op: Op = |a, b, to| to.copy_from_slice(&mix(word(a), word(b)).to_ne_bytes());
    for (size, gaps_in_delay) in (2..=37).flat_map(|size| [1.0, 4.0, 10.0, 100.0].map(|gaps| (size, gaps))) {
        let mut cluster = small(&in_blocks(vec![1; size]), 1, &[("ZCOLL_REPRODUCIBLE", "1")], 0);
        (cluster.op, cluster.model.per_message) = (Some(op), cluster.model.latency / gaps_in_delay);
        cluster.model.per_byte = cluster.model.latency / 200.0;
        let operands = Vec::from_iter((0..size).map(|rank| word(&values(rank, 0..UNIT))));
        for count in [1, 40, 300] {
            let memory = |rank: usize| [operands[rank].to_ne_bytes().repeat(count), vec![0; UNIT * count]];
            let ranks = simulate(&cluster, memory, |rank| cluster.outline(Allreduce, rank, UNIT * count, UNIT));
            let expected = paired_off(&operands).to_ne_bytes().repeat(count);
            assert!(ranks.iter().all(|rank| rank.memory[1] == expected), "{count} on {size} with {gaps_in_delay}");
        }
    }
}

#[test]
#[should_panic(expected = "deadlock")]
fn the_simulator_finds_a_deadlock() {
    let cluster = small(&[0, 1], 1, &[], 0);
    run_all(
        &cluster,
        |_| [vec![0], vec![0]],
        async |world, rank| {
            let mut network = Handle { world, call: &cluster.outline(Allreduce, rank, 1, 1), board: 0, place: 0 };
            network.post(Step::Send { to: 1 - rank, data: Buf::Input.first(1) });
            network.end_round(0).await?;
            network.post(Step::Receive { from: 1 - rank, data: Buf::Output.first(1) });
            network.end_round(0).await
        },
    );
}

fn shaped([nodes, per_node, rails]: [usize; 3]) -> ClusterShape {
    ClusterShape { nodes, per_node, rails, racks: 1, rate: None, uplink: None, delay: None, gap: None }
}

fn forecast(collective: &str, shape: [usize; 3], bytes: usize, vars: &[(&str, &str)]) -> Forecast {
    Forecast::new(collective, shaped(shape), bytes, settings(vars)).unwrap()
}

fn over_bound(collective: &str, shape: ClusterShape, all: usize) -> f64 {
    let bytes = if matches!(collective, "allgather" | "reduce_scatter") { all / shape.nodes / 8 * 8 } else { all };
    let plan = Forecast::new(collective, shape, bytes, Settings::default()).unwrap();
    plan.time / plan.bounds.into_iter().fold(0.0, f64::max)
}

const SHORT: [&str; 3] = ["allreduce", "bcast", "barrier"];
const STREAMED: [&str; 5] = ["bcast", "reduce", "allreduce", "allgather", "reduce_scatter"];

#[test]
fn long_calls_keep_near_the_bound_of_a_slow_uplink() {
    for (nodes, racks, uplink) in [(8, 2, 100.0), (8, 2, 50.0), (12, 2, 25.0), (12, 3, 50.0), (64, 8, 25.0)] {
        let shape = ClusterShape { racks, uplink: Some(uplink), ..shaped([nodes, 1, 1]) };
        let ratios = STREAMED.map(|collective| over_bound(collective, shape, 64 << 20));
        assert!(
            ratios.iter().all(|ratio| (0.999..1.15).contains(ratio)),
            "{ratios:.2?} on {nodes} in {racks} at {uplink}"
        );
    }
}

#[test]
#[ignore = "takes a minute"]
fn on_a_thousand_nodes_long_calls_keep_near_their_bound_and_short_ones_take_few_rounds() {
    for (nodes, collective) in [1000, 1024].into_iter().flat_map(|nodes| STREAMED.map(|it| (nodes, it))) {
        let (ratio, short) =
            (over_bound(collective, shaped([nodes, 1, 1]), 64 << 20), forecast(collective, [nodes, 1, 1], 8, &[]));
        assert!(ratio < 1.2 && short.rounds <= 20, "{collective} on {nodes}: {ratio}, and {} rounds", short.rounds);
    }
}

#[test]
fn on_a_thousand_nodes_short_calls_keep_near_their_bound_with_few_peers() {
    for (nodes, collective) in [1000, 1024].into_iter().flat_map(|it| SHORT.map(|collective| (it, collective))) {
        let plan = forecast(collective, [nodes, 1, 1], 8, &[]);
        let (ratio, peers) = (plan.time / plan.bounds[0], plan.queue_pairs_per_node);
        assert!((0.999..=1.4).contains(&ratio) && peers <= 36, "{collective} on {nodes}: {ratio}, and {peers} peers");
    }
}

#[test]
fn a_prime_count_of_nodes_costs_little_more_than_a_count_beside_it() {
    for (prime, collective) in [7, 11, 13, 17, 23, 31, 61, 127].into_iter().flat_map(|it| SHORT.map(|name| (it, name)))
    {
        for bytes in [8, 4 << 10, 32 << 10, 256 << 10] {
            let [before, time, next] =
                [prime - 1, prime, prime + 1].map(|nodes| forecast(collective, [nodes, 1, 1], bytes, &[]).time);
            assert!(time <= 1.15 * before.max(next), "{collective} of {bytes} on {prime}: {before}, {time}, {next}");
        }
    }
}

#[test]
fn a_long_scan_is_one_stream_however_many_segments_a_node_makes_of_it() {
    let plan = forecast("scan", [6, 2, 1], 4 << 20, &[("ZCOLL_TRANSPORT", "tcp")]);
    assert!(plan.segments > 1 && plan.time < 1.4 * plan.bounds[1], "{} for {:?}", plan.time, plan.bounds);
}

#[test]
fn no_uplink_carries_a_byte_more_than_it_must() {
    let cluster = Cluster::new(&in_blocks([1; 12]), 1, Settings::default(), Model::STREAMS).in_racks(|node| node % 3);
    for (kind, block, least) in
        [(Bcast, 12, 12), (Reduce, 12, 12), (Allreduce, 12, 16), (Allgather, 1, 8), (ReduceScatter, 1, 8)]
    {
        let ranks = simulate(&cluster, |_| Default::default(), |rank| cluster.outline(kind, rank, block << 20, 8));
        let of_rack = |rack| ranks.iter().skip(rack).step_by(3).map(|rank| rank.port.bytes_from_rack).sum::<usize>();
        assert_eq!((0..3).map(of_rack).max(), Some(least << 20), "{kind:?}");
    }
}

#[test]
fn on_128_ranks_a_node_a_short_call_reads_few_posts_and_a_long_one_has_long_shares() {
    for (nodes, domains) in
        [1, 3].into_iter().flat_map(|nodes| ["auto", "64", "8,32", "4,16", "2"].map(|domains| (nodes, domains)))
    {
        let plan =
            |collective, bytes| forecast(collective, [nodes, 128, 2], bytes, &[("ZCOLL_RANKS_PER_DOMAIN", domains)]);
        for (collective, bytes) in [("barrier", 0), ("allreduce", 8), ("allreduce", 512), ("bcast", 512)] {
            assert!(
                (1..=32).contains(&plan(collective, bytes).most_posts_read),
                "{collective} in domains of {domains}"
            );
        }
        for bytes in [64 << 10, 256 << 10, 3 << 20] {
            assert!(plan("allreduce", bytes).shortest_share >= Some(4096), "{bytes} in domains of {domains}");
        }
    }
}

#[test]
fn a_long_allreduce_is_within_15_percent_of_its_bound() {
    for shape in [[8, 1, 1], [12, 4, 1], [12, 4, 4], [8, 16, 1], [8, 16, 4], [4, 64, 1], [4, 64, 4]] {
        let plan = forecast("allreduce", shape, 64 << 20, &[]);
        let ratio = plan.time / plan.bounds.into_iter().fold(0.0, f64::max);
        assert!((1.0..=1.15).contains(&ratio), "{ratio} on {shape:?}");
    }
}

#[test]
fn short_blocks_go_through_the_leaders() {
    let plan = forecast("alltoall", [64, 64, 4], 8, &[]);
    assert!((1..=256).contains(&plan.queue_pairs_per_node) && (1..=8 << 20).contains(&plan.locked_bytes_per_rank));
    for collective in ["alltoallv", "gather", "scatter", "scan", "exscan", "allgather"] {
        assert_eq!(forecast(collective, [12, 20, 1], 8, &[]).leaders, 1, "{collective}");
    }
    for bytes in [64, 4096, 1 << 20] {
        assert_eq!(forecast("alltoall", [12, 20, 1], bytes, &[]).queue_pairs_per_node, 20 * 11);
    }
}

#[test]
fn the_selection_is_within_a_fifth_of_the_best_modelled_algorithm() {
    let mut misses = Vec::new();
    let sizes = [2, 3, 4, 5, 7, 8, 12, 16, 24, 33, 64, 100];
    for (size, len) in (3..=27).step_by(2).flat_map(|exponent| sizes.map(|size| (size, 1usize << exponent))) {
        for (transport, collective) in ["verbs", "tcp"]
            .into_iter()
            .flat_map(|it| ["allreduce", "bcast", "reduce", "allgather", "reduce_scatter"].map(|name| (it, name)))
        {
            let bytes = if matches!(collective, "allgather" | "reduce_scatter") { len / size } else { len };
            let time = |family| {
                forecast(
                    collective,
                    [size, 1, 1],
                    bytes,
                    &[("ZCOLL_TRANSPORT", transport), ("ZCOLL_ALGORITHM", family)],
                )
                .time
            };
            let times = FAMILIES.map(time);
            let is_miss = times[0] > 1.2 * times.into_iter().fold(f64::MAX, f64::min);
            misses.extend(is_miss.then(|| format!("{collective} of {len} on {size} over {transport}: {times:.0?}")));
        }
    }
    assert!(misses.is_empty(), "{}", misses.join("\n"));
}

#[test]
fn a_short_allreduce_takes_few_rounds_and_a_long_one_sends_little() {
    for size in 2..=67 {
        let cluster = Cluster::new(&in_blocks(vec![1; size]), 1, Settings::default(), Model::REMOTE_MEMORY);
        let run = |len| simulate(&cluster, |_| Default::default(), |rank| cluster.outline(Allreduce, rank, len, 8));
        assert!(end_of(&run(8)).rounds <= size.ilog2() as usize + 2);
        assert!(
            run(64 << 20).iter().all(|rank| rank.port.bytes_sent as f64 <= 2.05 * f64::from(64 << 20)),
            "{size} ranks"
        );
    }
}
