//! Every algorithm is right and free of deadlock, and the one selected is nearly the best modelled.

use super::*;
use crate::collective::algorithm::{direct, pairwise, prefix};
use crate::collective::select::Selector;
use crate::settings::Family::{self, Auto, Bandwidth, Latency, Ring};

const UNTOUCHED: Cell = 0xdead;

fn value(rank: usize, index: usize) -> Cell {
    (rank as u64 * 1_000_003 + index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1 << 32
}

/// Composes maps x -> a x + b, so the order of the operands shows in the result.
fn compose(first: Cell, second: Cell) -> Cell {
    let ([a, b], [c, d]) = ([first >> 32, first & 0xffff_ffff], [second >> 32, second & 0xffff_ffff]);
    (a * c) << 32 | (b * c + d) & 0xffff_ffff
}

fn cells(rank: usize, len: usize) -> Vec<Cell> {
    (0..len).map(|index| value(rank, index)).collect()
}

fn combined(size: usize, len: usize, op: fn(Cell, Cell) -> Cell) -> Vec<Cell> {
    (0..len).map(|index| (1..size).fold(value(0, index), |all, rank| op(all, value(rank, index)))).collect()
}

fn selector(model: Model, ranks: usize, segment: usize) -> Selector {
    Selector { model, family: Auto, segment, ranks, unit: 1, any_order: true, switches: [None; 3] }
}

fn network(seed: usize, op: fn(Cell, Cell) -> Cell) -> Network {
    let eager = [None, Some(usize::MAX), Some(4)][seed % 3];
    Network { model: Model::VERBS, eager, jitter: 5.0, seed: seed as u64, part: 0, op: Some(op) }
}

fn assert_outputs(name: &str, ranks: &[Rank], expected: impl Fn(usize) -> Vec<Cell>) {
    for (index, rank) in ranks.iter().enumerate() {
        assert!(rank.memory[1] == expected(index), "{name} is wrong at rank {index} of {}", ranks.len());
    }
}

/// The algorithms that take O(log p) rounds, or O(p) messages in all.
fn check_logarithmic(size: usize, len: usize, seed: usize) {
    let (chosen, root, ordered) =
        (selector(Model::VERBS, size, 16), (seed * 7 + size / 3) % size, network(seed, compose));
    let (output, in_place, all) = (Buf::Output.first(len), seed % 2 == 1, combined(size, len, compose));
    let input = if in_place { output } else { Buf::Input.first(len) };
    let memory = |rank| [cells(rank, len), if in_place { cells(rank, len) } else { vec![UNTOUCHED; len] }];
    let unchanged = |rank| memory(rank)[1].clone();

    // The driver copies for itself when there is one rank.
    for family in [Latency, Bandwidth].into_iter().filter(|_| size > 1) {
        let ranks =
            simulate(ordered, size, memory, async |runner| chosen.run_allreduce(family, runner, input, output).await);
        assert_outputs("allreduce", &ranks, |_| all.clone());
        let ranks = simulate(ordered, size, memory, async |runner| {
            chosen.run_reduce(family, runner, input, output, root).await
        });
        assert_outputs("reduce", &ranks, |rank| if rank == root { all.clone() } else { unchanged(rank) });
    }
    for family in [Latency, Bandwidth, Ring] {
        let ranks = simulate(
            ordered,
            size,
            |rank| [Vec::new(), cells(rank, len)],
            async |runner| chosen.run_bcast(family, runner, output, root).await,
        );
        assert_outputs("bcast", &ranks, |_| cells(root, len));
    }
    let mut prefixes = vec![cells(0, len)];
    (1..size)
        .for_each(|rank| prefixes.push((0..len).map(|i| compose(prefixes[rank - 1][i], value(rank, i))).collect()));
    for exclusive in [false, true] {
        let ranks =
            simulate(ordered, size, memory, async |runner| prefix::scan(runner, input, output, exclusive).await);
        assert_outputs("scan", &ranks, |rank| {
            rank.checked_sub(exclusive.into()).map_or(unchanged(0), |last| prefixes[last].clone())
        });
    }
    check_allgather(Latency, size, seed);

    let (parts, at_root) =
        (Network { part: 2, ..ordered }, |rank, cells| if rank == root { cells } else { Vec::new() });
    let ranks = simulate(
        parts,
        size,
        |rank| [cells(rank, 2), at_root(rank, vec![UNTOUCHED; 2 * size])],
        async |runner| direct::gather(runner, Buf::Input.first(2), root).await,
    );
    assert!(ranks[root].memory[1] == (0..size).flat_map(|rank| cells(rank, 2)).collect::<Vec<_>>());
    let ranks = simulate(
        parts,
        size,
        |rank| [at_root(rank, cells(root, 2 * size)), vec![UNTOUCHED; 2]],
        async |runner| direct::scatter(runner, Buf::Output.first(2), root).await,
    );
    assert_outputs("scatter", &ranks, |rank| vec![value(root, 2 * rank), value(root, 2 * rank + 1)]);
}

/// Blocks have 0, 1 or 2 cells.
fn check_allgather(family: Family, size: usize, seed: usize) {
    let start = |rank: usize| rank - usize::from(!rank.is_multiple_of(3));
    let (all, chosen) = (cells(0, start(size)), selector(Model::VERBS, size, 16));
    let own = |rank| {
        (0..all.len()).map(|i| if (start(rank)..start(rank + 1)).contains(&i) { all[i] } else { UNTOUCHED }).collect()
    };
    let ranks = simulate(
        Network { part: 1, ..network(seed, compose) },
        size,
        |rank| [Vec::new(), own(rank)],
        async |runner| chosen.run_allgather(family, runner, Buf::Output.first(all.len()), start).await,
    );
    assert_outputs("allgather", &ranks, |_| all.clone());
}

/// The algorithms in which every rank sends O(p) messages.
fn check_linear(size: usize, len: usize, seed: usize) {
    let parts = Network { part: 1, ..network(seed, u64::wrapping_add) };
    check_allgather(Ring, size, seed);
    let ranks = simulate(
        parts,
        size,
        |rank| [cells(rank, size), vec![UNTOUCHED; size]],
        async |runner| direct::alltoall(runner).await,
    );
    assert_outputs("alltoall", &ranks, |rank| (0..size).map(|from| value(from, rank)).collect());
    if size > 1 {
        let (output, all) = (Buf::Output.first(len), combined(size, len.max(size), u64::wrapping_add));
        let (input, chosen) =
            (if seed % 2 == 1 { output } else { Buf::Input.first(len) }, selector(Model::VERBS, size, 16));
        let memory = |rank| [cells(rank, len), cells(rank * (seed % 2), len)];
        let ranks =
            simulate(parts, size, memory, async |runner| chosen.run_allreduce(Ring, runner, input, output).await);
        assert_outputs("ring allreduce", &ranks, |_| all[..len].to_vec());
        let ranks = simulate(
            parts,
            size,
            |rank| [cells(rank, size), vec![UNTOUCHED]],
            async |runner| pairwise::reduce_scatter(runner, Buf::Output.first(1)).await,
        );
        assert_outputs("reduce_scatter", &ranks, |rank| vec![all[rank]]);
    }
}

#[test]
fn every_algorithm_is_right_at_1_to_67_ranks() {
    for size in 1..=67 {
        for (seed, len) in [2 * size + 3, size, 0, 70, 1, 2 * size + 3].into_iter().enumerate() {
            check_logarithmic(size, len, seed);
            check_linear(size, len, seed);
        }
    }
}

#[test]
fn every_algorithm_is_right_at_1000_ranks() {
    check_logarithmic(1000, 1003, 0);
    check_logarithmic(1000, 40, 5);
    check_linear(1000, 1003, 0);
}

#[test]
fn every_logarithmic_algorithm_is_right_at_4096_ranks() {
    check_logarithmic(4096, 100, 3);
}

#[test]
#[ignore = "simulates 80 million messages"]
fn every_linear_algorithm_is_right_at_4096_ranks() {
    check_linear(4096, 4100, 3);
}

#[test]
#[should_panic(expected = "deadlock")]
fn the_simulator_finds_a_deadlock() {
    simulate(
        network(0, compose),
        2,
        |_| [vec![0], vec![0]],
        async |runner| {
            let peer = 1 - runner.rank();
            runner.round([Step::Send { to: peer, data: Buf::Input.first(1) }]).await?;
            runner.round([Step::Receive { from: peer, data: Buf::Output.first(1) }]).await
        },
    );
}

fn timed(model: Model, size: usize, part: usize, algorithm: impl AsyncFn(&mut Simulated) -> Result<()>) -> Vec<Rank> {
    let network = Network { model, eager: Some(model.eager), jitter: 0.02, seed: 1, part, op: None };
    simulate(network, size, |_| Default::default(), algorithm)
}

#[test]
fn the_selection_is_within_a_fifth_of_the_best_modelled_algorithm() {
    let lens = (3..=27).step_by(2).map(|exponent| 1usize << exponent);
    let mut misses = Vec::new();
    let sizes = [2, 3, 4, 5, 7, 8, 12, 16, 24, 33, 64, 100, 256];
    for (model, size, len) in
        lens.flat_map(|len| sizes.map(|size| [(Model::VERBS, size, len), (Model::TCP, size, len)])).flatten()
    {
        let (chosen, input, output) = (selector(model, size, 1 << 20), Buf::Input.first(len), Buf::Output.first(len));
        let mut judge = |name: &str, picked: Family, families: &[Family], run: &dyn Fn(Family) -> Vec<Rank>| {
            let times: Vec<f64> =
                families.iter().map(|&family| run(family).iter().map(|rank| rank.now).fold(0.0, f64::max)).collect();
            let (time, best) = (times[picked as usize - 1], times.iter().copied().fold(f64::MAX, f64::min));
            misses.extend(
                (time > 1.2 * best)
                    .then(|| format!("{name} of {len} on {size}, α {}: {picked:?} of {times:.0?}", model.latency)),
            );
        };
        judge("allreduce", chosen.allreduce(len), &[Latency, Bandwidth, Ring], &|family| {
            timed(model, size, 0, async |runner| chosen.run_allreduce(family, runner, input, output).await)
        });
        judge("bcast", chosen.bcast(len), &[Latency, Bandwidth, Ring], &|family| {
            timed(model, size, 0, async |runner| chosen.run_bcast(family, runner, output, 0).await)
        });
        judge("reduce", chosen.reduce(len), &[Latency, Bandwidth], &|family| {
            timed(model, size, 0, async |runner| {
                for range in chosen.segments(len).iter() {
                    chosen.run_reduce(family, runner, input.slice(range.clone()), output.slice(range), 0).await?;
                }
                Ok(())
            })
        });
        judge("allgather", chosen.allgather(len), &[Latency, Bandwidth], &|family| {
            timed(model, size, 0, async |runner| {
                chosen.run_allgather(family, runner, output, |rank| rank * len / size).await
            })
        });
        let picked = if chosen.reduce_scatter_is_pairwise(len) { Bandwidth } else { Latency };
        judge("reduce_scatter", picked, &[Latency, Bandwidth], &|family| {
            timed(model, size, len / size, async |runner| {
                if family == Bandwidth {
                    return pairwise::reduce_scatter(runner, Buf::Output.first(len / size)).await;
                }
                for range in chosen.segments(len).iter() {
                    chosen
                        .run_allreduce(
                            chosen.allreduce(range.len()),
                            runner,
                            input.slice(range.clone()),
                            output.slice(range),
                        )
                        .await?;
                }
                Ok(())
            })
        });
    }
    assert!(misses.is_empty(), "{}", misses.join("\n"));
}

#[test]
fn a_short_allreduce_takes_few_rounds_and_a_long_one_sends_little() {
    for size in 2..=67 {
        let chosen = selector(Model::VERBS, size, 1 << 20);
        let run = |len| {
            timed(Model::VERBS, size, 0, async |runner| {
                chosen.run_allreduce(chosen.allreduce(len), runner, Buf::Input.first(len), Buf::Output.first(len)).await
            })
        };
        assert!(run(8).iter().all(|rank| rank.rounds <= size.ilog2() as usize + 2));
        assert!(run(64 << 20).iter().all(|rank| rank.bytes_sent as f64 <= 2.05 * f64::from(64 << 20)), "{size} ranks");
    }
}
