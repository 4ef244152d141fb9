//! `zcoll check --faults`: causes faults on purpose, and sees that each is ridden out, or ends in the right error in time.
//!
//! A rank has to be killed with no launcher ending the job for it. So each host runs jobs of its
//! own for the killed-rank faults, while the others run on the job itself.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use nix::sys::signal::{Signal, raise};
use zcoll::{Buffer, Call, Comm, Error, Lock, Op};

use crate::job::say;

const RANKS: usize = 3;
const VICTIM: usize = 1;
const SURVIVED: &str = "survived";

/// When the victim is killed.
#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Death {
    BetweenCalls,
    InMidTransfer,
    HoldingALock,
}

type Odd = fn(&mut Comm) -> zcoll::Result<()>;

/// What the last rank calls while the others sum 1024 `f32`, and words that the error must have.
const MISMATCHES: [(Odd, &str); 5] = [
    (|comm| comm.allreduce(&mut [0f32; 1000], Op::Sum), "allreduce of 1000 f32"),
    (|comm| comm.allreduce(&mut vec![0f32; 1_000_000], Op::Sum), "allreduce of 1000000 f32"),
    (|comm| comm.allreduce(&mut [0i32; 1024], Op::Sum), "allreduce of 1024 i32"),
    (|comm| comm.allreduce(&mut [0f32; 1024], Op::Max), "with max"),
    (|comm| comm.bcast(&mut [0f32; 1024], 0), "bcast of 1024 f32"),
];

/// Returns how many faults every rank survived, and how many this rank did not.
pub fn run(world: &mut Comm, hosts: &[String]) -> Result<[u64; 2]> {
    let mut survived = Vec::new();
    for (odd, words) in MISMATCHES.into_iter().filter(|_| hosts.len() > 1) {
        let (mut comm, start) = (world.dup()?, Instant::now());
        let is_odd = comm.rank() + 1 == comm.size();
        let outcome = if is_odd { odd(&mut comm) } else { comm.allreduce(&mut [0f32; 1024], Op::Sum) };
        let shows_both = |text: &str| text.contains(words) && text.contains("allreduce of 1024 f32 with sum");
        let is_right = matches!(&outcome, Err(Error::Mismatch(text)) if shows_both(text));
        survived.push(judge(words, is_right && start.elapsed() < Duration::from_secs(5), (outcome, start.elapsed())));
        world.barrier()?;
    }
    if hosts.len() > 1 {
        let outcome = break_connections(world);
        survived.push(judge("a broken connection", outcome.is_ok(), outcome));
    }
    let is_first_on_host = !hosts[..world.rank()].contains(&hosts[world.rank()]);
    for death in Death::value_variants() {
        survived.push(if is_first_on_host { kill(*death)? } else { 1 });
        world.barrier()?;
    }
    let failures = survived.iter().map(|&survived| 1 - survived).sum();
    world.allreduce(&mut survived, Op::Min)?;
    Ok([survived.iter().sum(), failures])
}

/// The last rank's connections break in the thick of a sum, and no rank may notice.
fn break_connections(world: &mut Comm) -> Result<()> {
    let (mut comm, before, mut broken) = (world.dup()?, world.counters(), 0);
    for round in 1..=3 {
        let mut sum = comm.start([vec![round; 1 << 16]], |[data]| Ok(Call::allreduce(data, Op::Sum)));
        if round == 2 && comm.rank() + 1 == comm.size() {
            broken = comm.break_connections();
        }
        sum.wait()?;
        ensure!(sum.into_buffers()[0].iter().all(|&each| each == round * comm.size()), "a sum is wrong");
    }
    // The last rank may have had no part between nodes so far.
    for distance in 1..comm.size().min(64) {
        let [to, from] = [distance, comm.size() - distance].map(|step| (comm.rank() + step) % comm.size());
        comm.sendrecv(&0u8, to, &mut 0u8, from, 0)?;
    }
    ensure!(broken == 0 || (world.counters() - before).reconnections > 0, "no connection was made again");
    Ok(())
}

fn judge(fault: impl std::fmt::Debug, is_right: bool, outcome: impl std::fmt::Debug) -> u64 {
    if !is_right {
        say(format_args!("zcoll: the fault {fault:?} was not survived: {outcome:?}"));
    }
    is_right.into()
}

fn kill(death: Death) -> Result<u64> {
    let (program, name) = (std::env::current_exe()?, death.to_possible_value().expect("none is hidden"));
    let mut job = Command::new(&program);
    job.args(["run", "--keep-going", "-n", &RANKS.to_string(), "--"]).arg(&program).args([
        "check",
        "--kill",
        name.get_name(),
    ]);
    let output = job
        .env("ZCOLL_TIMEOUT", "30")
        .env("ZCOLL_OFFLOAD", "off")
        .stdin(Stdio::null())
        .output()
        .context("cannot start a job")?;
    let survivors = String::from_utf8_lossy(&output.stdout).matches(SURVIVED).count();
    Ok(judge(death, survivors == RANKS - 1, String::from_utf8_lossy(&output.stderr)))
}

/// One rank of a job whose victim is killed. The others have to be told in time, and then go on without it.
pub fn suffer(mut world: Comm, death: Death) -> Result<()> {
    let (is_victim, mut data) = (world.rank() == VICTIM, vec![1u8; 4 << 20]);
    let mut window = world.window(Buffer::<u8>::zeroed(1)?)?;
    if is_victim {
        window.lock(0, Lock::Exclusive)?;
    }
    world.barrier()?;
    let (start, die) = (Instant::now(), move || is_victim.then(|| raise(Signal::SIGKILL)));
    let outcome = match death {
        // A rank's op runs in the thick of the call.
        Death::InMidTransfer => world.allreduce(&mut data, Op::commutative(move |a: u8, b| die().map_or(a | b, |_| a))),
        Death::BetweenCalls => die().map_or_else(|| world.barrier(), |_| Ok(())),
        Death::HoldingALock => die().map_or_else(|| window.lock(0, Lock::Shared), |_| Ok(())),
    };
    let waited = start.elapsed();
    ensure!(matches!(outcome, Err(Error::RankLost { rank: VICTIM, .. })), "the call gave {outcome:?}");
    ensure!(waited < Duration::from_secs(2), "the error took {waited:?}");
    let mut ranks = [0; RANKS - 1];
    world.shrink()?.allgather(&world.rank(), &mut ranks)?;
    ensure!(ranks.into_iter().eq((0..RANKS).filter(|&rank| rank != VICTIM)), "shrinking left ranks {ranks:?}");
    println!("{SURVIVED}");
    Ok(())
}
