//! Seeded jobs on the mock, whose requests are delayed, reordered and failed, and whose ranks are killed.

use super::*;

const LAYOUTS: [&str; 4] =
    ["contiguous(12288,f64)", "vector(3,4096,5000,f64)", "vector(48,256,300,f64)", "vector(12288,1,2,f64)"];

/// One call of each job's few. It has to end in right data or an error.
fn step(
    comm: &mut Comm,
    rng: &mut fastrand::Rng,
    datatype: &Datatype,
    death: Option<(usize, &dyn Fn())>,
) -> Result<()> {
    let (rank, size, kind, root) = (comm.rank(), comm.size(), rng.u8(..4), rng.usize(..comm.size()));
    let small = layout("vector(3,1,2,f64)");
    let datatype = if rng.bool() { datatype } else { &small };
    let buffers = [filled(datatype, |i| (i + rank) as f64), filled(datatype, |_| 0.0)];
    let mut request = comm.start(buffers, |[own, other]| {
        Ok(match kind {
            0 => Call::allreduce_into(datatype.view(own)?, datatype.view_mut(other)?, Op::Sum),
            1 => Call::bcast(datatype.view_mut(own)?, root),
            2 => Call::scan_into(datatype.view(own)?, datatype.view_mut(other)?, Op::Sum),
            _ => Call::sendrecv(
                datatype.view(own)?,
                (rank + 1) % size,
                datatype.view_mut(other)?,
                (rank + size - 1) % size,
                0,
            ),
        })
    });
    if let Some((polls, die)) = death {
        (0..polls).for_each(|_| drop(request.test()));
        die();
    }
    let outcome = request.wait();
    let [own, other] = request.into_buffers();
    let expected = filled(datatype, |i| match kind {
        0 => i * size + size * (size - 1) / 2,
        1 => i + root,
        2 => i * (rank + 1) + rank * (rank + 1) / 2,
        _ => i + (rank + size - 1) % size,
    } as f64);
    outcome.map(|_| assert!(expected == if kind == 1 { own } else { other }))
}

/// Returns whether any rank had an error.
fn job(seed: u64) -> bool {
    let mut rng = fastrand::Rng::with_seed(seed);
    let (size, fault) = (rng.usize(2..=4), rng.u8(..3));
    let config = if rng.bool() { Config::ROCE } else { Config::INFINIBAND };
    let mut setup = Setup::verbs(Config { seed, delay: rng.u64(1..40), ..config })
        .with("ZCOLL_OFFLOAD", "off")
        .with("ZCOLL_ALGORITHM", ["latency", "bandwidth", "ring"][rng.usize(..3)])
        .with("ZCOLL_RECEIVE_QUEUE", [1, 4, 16][rng.usize(..3)])
        .with("ZCOLL_RANKS_PER_NODE", if size > 2 { rng.usize(1..=2) } else { 1 });
    setup.is_hasty = fault > 0;
    if fault == 1 {
        setup.fabric().fail_request(rng.usize(..30));
    }
    let (victim, fatal_step, polls) = (rng.usize(..size), rng.usize(..3), rng.usize(..60));
    let outcomes = setup.run(size, |mut comm| {
        let (rank, engine, mut rng) = (comm.rank(), comm.group.engine.clone(), rng.clone());
        let datatype = layout(LAYOUTS[(seed as usize + rank * (seed as usize / 4)) % 4]);
        let die = || {
            setup.fabric().unplug(rank);
            engine.crash();
        };
        (0..3).try_for_each(|index| {
            let death = (fault == 2 && rank == victim && index == fatal_step).then_some((polls, &die as &dyn Fn()));
            step(&mut comm, &mut rng, &datatype, death)
        })?;
        comm.close()
    });
    let has_failed = outcomes.iter().any(Result::is_err);
    assert!(fault == 1 || has_failed == (fault == 2), "seed {seed}: {outcomes:?}");
    has_failed
}

fn sweep(seeds: std::ops::Range<u64>) {
    let count = seeds.end - seeds.start;
    let failed = seeds.filter(|&seed| std::panic::catch_unwind(|| job(seed)).unwrap_or_else(|_| panic!("seed {seed}")));
    assert!((count / 3..count * 3 / 4).contains(&(failed.count() as u64)));
}

#[test]
fn a_hundred_seeds_end_in_right_data_or_an_error() {
    sweep(0..100);
}

#[test]
#[ignore = "takes minutes"]
fn ten_thousand_seeds_end_in_right_data_or_an_error() {
    sweep(100..10_100);
}
