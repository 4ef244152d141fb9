//! Whole jobs in virtual time, under faults that a seed chooses.

mod network;

use fastrand::Rng;

use self::network::{Job, Trouble};
use super::*;

const LIMIT: Duration = Duration::from_secs(5);
/// How long after its end an outage may still keep two ranks apart: a connection times out, and is called again.
const RECOVERY: Duration = Duration::from_secs(3);

fn seconds(rng: &mut Rng, most: f64) -> Duration {
    Duration::from_secs_f64(rng.f64() * most)
}

/// A job of 2 to 16 ranks on one or two rails, in which all have had time to call each other.
fn any_job(rng: &mut Rng) -> Job {
    let (size, each) = (rng.usize(2..=16), [1, 1, 2, 4][rng.usize(..4)]);
    let mut job = Job::new(size, each, rng.usize(1..=2), LIMIT, rng.fork());
    job.run(Duration::from_millis(100) + seconds(rng, 1.5));
    job
}

/// Some of the hosts, each by its first rank.
fn some_hosts(job: &Job, rng: &mut Rng) -> Vec<u32> {
    let (first, count) = (rng.usize(..job.size()), if rng.bool() { 1 } else { rng.usize(1..job.size()) });
    (first..first + count).map(|rank| job.hosts[rank % job.size()]).collect()
}

fn meets_random_faults(seed: u64) {
    let rng = &mut Rng::with_seed(seed);
    let mut job = any_job(rng);
    // The faults of the network so far, from the start of the first to the end of the last.
    let mut outages: Option<(Duration, Duration)> = None;
    for _ in 0..rng.usize(1..6) {
        let (rank, most) = (rng.usize(..job.size()), [1.0, 4.0, 9.0][rng.usize(..3)]);
        let length = if rng.u8(..8) == 0 { LIMIT + seconds(rng, 2.0) } else { seconds(rng, most) };
        match rng.u8(..12) {
            0 => job.kill(rank),
            1 => job.leave(rank),
            2 => (0..job.size()).filter(|_| rng.u8(..4) > 0).for_each(|rank| job.leave(rank)),
            3 => job.stop(rank, length),
            4 => job.reset(job.hosts[rank]),
            kind => {
                let (some, everyone) = (some_hosts(&job, rng), job.hosts.to_vec());
                let rest = Vec::from_iter(everyone.iter().copied().filter(|host| !some.contains(host)));
                let rail = rng.bool().then(|| rng.usize(..2));
                match kind {
                    5 => job.afflict(Trouble::Lossy, [&some, &everyone], rail, length),
                    6 | 7 => job.afflict(Trouble::Refusing, [&everyone, &some], rail, length),
                    8 => job.afflict(Trouble::Cut, [&everyone, &everyone], None, length),
                    9 => job.afflict(Trouble::Cut, [&some, &some_hosts(&job, rng)], rail, length),
                    _ => job.afflict(Trouble::Cut, [&some, &rest], rail, length),
                }
                let (start, end) = outages.unwrap_or((job.now, job.now));
                outages = Some((start, end.max(job.now + length)));
            }
        }
        job.run(seconds(rng, [0.01, 1.0, 3.0][rng.clone().usize(..3)]));
    }
    job.settle();
    if let Some(first) = job.first_given_up {
        let (start, end) =
            outages.unwrap_or_else(|| (job.first_end.expect("a job with no fault gives nobody up"), Duration::MAX));
        let start = job.first_end.map_or(start, |end| end.min(start));
        assert!(first >= start + LIMIT, "a rank was given up {:?} after the first fault", first - start);
        // A rank that has ended unseen is out of reach for good. Otherwise the outage has to have been long enough.
        assert!(job.first_end.is_some() || end + RECOVERY >= start + LIMIT);
    }
    assert!(job.sides_that_go_on() <= 1);
}

fn for_seeds(seeds: impl Iterator<Item = u64>, test: fn(u64)) {
    for seed in seeds {
        std::panic::catch_unwind(|| test(seed)).unwrap_or_else(|_| panic!("with seed {seed}"));
    }
}

#[test]
fn no_live_rank_is_called_dead_or_given_up_early_and_at_most_one_side_goes_on() {
    for_seeds(0..400, meets_random_faults);
}

#[test]
#[ignore = "it takes some minutes, even in a release build"]
fn that_holds_for_a_hundred_thousand_jobs() {
    std::thread::scope(|scope| {
        for half in 0..2 {
            scope.spawn(move || for_seeds((half..100_000).step_by(2), meets_random_faults));
        }
    });
}

#[test]
fn an_outage_that_ends_just_as_the_limit_runs_out_leaves_one_side() {
    for_seeds(0..150, |seed| {
        let rng = &mut Rng::with_seed(seed);
        let mut job = any_job(rng);
        let some = some_hosts(&job, rng);
        let rest = Vec::from_iter(job.hosts.iter().copied().filter(|host| !some.contains(host)));
        job.afflict(Trouble::Cut, [&some, &rest], None, LIMIT - Duration::from_millis(500) + seconds(rng, 4.0));
        job.settle();
        assert_eq!(job.sides_that_go_on(), 1);
    });
}

#[test]
fn the_rank_with_the_most_trouble_goes_alone() {
    for_seeds(0..40, |seed| {
        let rng = &mut Rng::with_seed(seed);
        let size = rng.usize(4..=16);
        let (mut job, mut ranks) = (Job::new(size, 1, 1, LIMIT, rng.fork()), Vec::from_iter(0..size as u32));
        rng.shuffle(&mut ranks);
        job.run(Duration::from_secs(2));
        job.afflict(Trouble::Cut, [&ranks[..1], &ranks[1..3]], None, 4 * LIMIT);
        job.send(ranks[1] as usize, ranks[0] as usize);
        job.settle();
        assert_eq!(job.given_up_at(ranks[1] as usize), [ranks[0] as usize]);
    });
}

#[test]
fn an_end_is_known_to_all_within_two_seconds_even_if_the_rank_was_stopped() {
    for_seeds(0..200, |seed| {
        let rng = &mut Rng::with_seed(seed);
        let mut job = any_job(rng);
        let (stayer, mut ended) = (rng.usize(..job.size()), Vec::new());
        while let Some(rank) =
            rng.choice(Vec::from_iter((0..job.size()).filter(|it| *it != stayer && !ended.contains(it))))
        {
            if rng.bool() {
                job.stop(rank, LIMIT);
                job.run(Duration::from_millis(500));
                job.kill(rank);
                ended.push(rank);
            } else {
                let many =
                    Vec::from_iter((0..job.size()).filter(|&other| other == rank || (other != stayer && rng.bool())));
                many.iter().for_each(|&rank| job.leave(rank));
                ended.extend(many);
            }
            ended.iter().for_each(|&rank| job.send(stayer, rank));
            job.run(Duration::from_secs(2));
            assert!(ended.iter().all(|&rank| job.knows_end(stayer, rank)));
        }
        assert_eq!(job.first_given_up, None);
    });
}

#[test]
fn a_stopped_rank_whose_host_answers_is_never_given_up() {
    for_seeds(0..10, |seed| {
        let rng = &mut Rng::with_seed(seed);
        let mut job = any_job(rng);
        let rank = rng.usize(..job.size());
        job.stop(rank, 4 * LIMIT);
        for _ in 0..20 {
            job.reset(job.hosts[rank]);
            job.run(Duration::from_secs(1));
        }
        job.settle();
        assert_eq!(job.first_given_up, None);
    });
}

#[test]
fn one_line_of_a_large_job_says_who_is_out_of_reach() {
    for some in [vec![5], Vec::from_iter(0..16)] {
        let (mut job, all) = (Job::new(16, 1, 1, Duration::from_secs(60), Rng::with_seed(1)), Vec::from_iter(0..16));
        job.run(Duration::from_secs(2));
        job.afflict(Trouble::Cut, [&some, &all], None, Duration::from_secs(20));
        job.run(Duration::from_secs(10));
        assert_eq!(job.announced, [if some.len() == 1 { (2, 0) } else { (0, 14) }]);
        job.settle();
        assert_eq!(job.first_given_up, None);
    }
}
