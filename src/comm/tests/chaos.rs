//! Seeded jobs on the mock, whose requests are delayed, reordered and lost, and whose ranks are killed. Only a death
//! may end in an error.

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

/// A counter in the next rank's window shows an access that is lost, or done twice.
fn count(comm: &mut Comm) -> Result<()> {
    let (mut window, next) = (comm.window(Buffer::<u64>::zeroed(2)?)?, (comm.rank() + 1) % comm.size());
    for round in 0..3 {
        window.accumulate(&2u64, Target::new(next, 0), Op::Sum)?;
        window.put(&round, Target::new(next, 1))?;
        assert_eq!(window.fetch_and_op(1, Target::new(next, 0), Op::Sum)?, 3 * round + 2);
    }
    window.local(|own| assert_eq!(own, [9, 2]))
}

/// Returns how many connections were made again.
fn job(seed: u64, has_death: bool) -> u64 {
    let mut rng = fastrand::Rng::with_seed(seed);
    let size = rng.usize(2..=4);
    let config = if rng.bool() { Config::ROCE } else { Config::INFINIBAND };
    let mut setup = Setup::verbs(Config { seed, delay: rng.u64(1..40), ..config })
        .with("ZCOLL_OFFLOAD", "off")
        .with("ZCOLL_ALGORITHM", ["latency", "bandwidth", "ring"][rng.usize(..3)])
        .with("ZCOLL_RECEIVE_QUEUE", [1, 4, 16][rng.usize(..3)])
        .with("ZCOLL_RANKS_PER_NODE", if size > 2 { rng.usize(1..=2) } else { 1 });
    (setup.is_hasty, setup.spare_devices) = (true, rng.usize(..2));
    let (mut nth, devices) =
        (0, |rank| if setup.spare_devices == 0 { rank..rank + 1 } else { 10 * rank..10 * rank + 2 });
    // The later ones often fall within the failover from the first.
    for _ in 0..rng.usize(usize::from(!has_death)..4) {
        nth += rng.usize(..30);
        setup.fabric().fail_request(nth, [Loss::Dropped, Loss::Unacknowledged, Loss::Late][rng.usize(..3)]);
    }
    let (victim, fatal_step, polls) = (rng.usize(..size), rng.usize(..3), rng.usize(..60));
    let outcomes = setup.run(size, |mut comm| {
        let (rank, engine, mut rng) = (comm.rank(), comm.group.engine.clone(), rng.clone());
        let datatype = layout(LAYOUTS[(seed as usize + rank * (seed as usize / 4)) % 4]);
        let die = || {
            devices(rank).for_each(|device| setup.fabric().unplug(device));
            engine.crash();
        };
        (0..3).try_for_each(|index| {
            let death = (has_death && rank == victim && index == fatal_step).then_some((polls, &die as &dyn Fn()));
            step(&mut comm, &mut rng, &datatype, death)
        })?;
        count(&mut comm)?;
        let counters = comm.counters();
        comm.close().map(|()| counters.reconnections)
    });
    assert!(outcomes.iter().any(Result::is_err) == has_death, "seed {seed}: {outcomes:?}");
    outcomes.into_iter().flatten().sum()
}

fn sweep(seeds: std::ops::Range<u64>, has_death: bool) {
    let run =
        |&seed: &u64| std::panic::catch_unwind(|| job(seed, has_death)).unwrap_or_else(|_| panic!("seed {seed}")) > 0;
    let mended = seeds.clone().filter(run).count();
    assert!(has_death || 10 * mended > 9 * seeds.count());
}

#[test]
fn a_hundred_seeds_lose_requests_and_no_byte() {
    sweep(0..100, false);
}

#[test]
fn forty_seeds_with_a_death_end_in_right_data_or_an_error() {
    sweep(100..140, true);
}

#[test]
#[ignore = "takes minutes"]
fn ten_thousand_seeds_lose_requests_and_no_byte() {
    sweep(1000..11_000, false);
}

#[test]
#[ignore = "takes a minute"]
fn two_thousand_seeds_with_a_death_end_in_right_data_or_an_error() {
    sweep(11_000..13_000, true);
}
