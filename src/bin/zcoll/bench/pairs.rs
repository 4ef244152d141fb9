//! `zcoll bench pairs`: latency and bandwidth between every two nodes, to find the slow ones.

use std::io::Write;
use std::time::Instant;

use anyhow::{Result, ensure};
use zcoll::{Buffer, Comm, Datatype, Parts};

use super::report::record;
use super::timing::{fill, middle, pattern};
use crate::job;

const LONG: usize = 1 << 20;
/// A pair is flagged when it is this many times worse than the median pair.
const SLOW: f64 = 1.5;

/// Two ranks, their latency in microseconds, and their bandwidth in GB/s.
type Pair = [f64; 4];

pub fn main(world: &mut Comm, csv: bool) -> Result<()> {
    ensure!(world.size() > 1, "pairs needs at least two ranks");
    let (hosts, mut players) = (job::hosts(world)?, job::first_ranks(world)?);
    // With one node, its ranks stand in.
    if players.len() == 1 {
        players = (0..world.size()).collect();
    }

    // In round r, the players whose places add up to r meet, so each is in one pair at a time.
    let (place, progress) =
        (players.iter().position(|&rank| rank == world.rank()), job::progress(world, players.len()));
    let (mut buffer, mut own) = (Buffer::zeroed(LONG)?, Vec::<Pair>::new());
    for round in 0..players.len() {
        let rank = world.rank();
        if let Some(peer) =
            place.map(|place| players[(round + players.len() - place) % players.len()]).filter(|&peer| peer != rank)
        {
            let (short, long) = (one_way(world, peer, &mut buffer[..8], 101)?, one_way(world, peer, &mut buffer, 9)?);
            own.extend((rank < peer).then_some([rank as f64, peer as f64, short / 1e3, LONG as f64 / long]));
        }
        world.barrier()?;
        progress.inc(1);
    }
    progress.finish_and_clear();

    let mut counts = vec![0; world.size()];
    world.allgather(&own.len(), &mut counts)?;
    let mut all = vec![Pair::default(); counts.iter().sum()];
    world.gatherv(&own, Parts::packed(&Datatype::of::<Pair>(), &counts)?.view_mut(&mut all)?, 0)?;
    if world.rank() == 0 { print(&mut all, &hosts, csv) } else { Ok(()) }
}

/// Half of the median round trip, in nanoseconds. The lower rank's bytes go back and forth.
fn one_way(world: &mut Comm, peer: usize, message: &mut [u8], trips: usize) -> Result<f64> {
    let rank = world.rank();
    fill(message, rank);
    let mut trip = || {
        let start = Instant::now();
        for sends in [rank < peer, rank > peer] {
            if sends { world.send(&*message, peer, 0)? } else { world.recv(&mut *message, peer, 0).map(drop)? }
        }
        Ok(start.elapsed().as_nanos() as f64 / 2.0)
    };
    let mut times = (0..trips + 2).map(|_| trip()).collect::<Result<Vec<_>>>()?;
    ensure!(
        message.iter().enumerate().all(|(i, &byte)| byte == pattern(rank.min(peer), i)),
        "ranks {rank} and {peer} got wrong bytes"
    );
    Ok(middle(&mut times[2..]))
}

/// Which pairs are slow, with the median latency and bandwidth.
fn judge(pairs: &[Pair]) -> (Vec<bool>, [f64; 2]) {
    let [latency, bandwidth] =
        [2, 3].map(|column| middle(&mut pairs.iter().map(|pair| pair[column]).collect::<Vec<_>>()));
    (pairs.iter().map(|pair| pair[2] > SLOW * latency || pair[3] < bandwidth / SLOW).collect(), [latency, bandwidth])
}

fn print(pairs: &mut [Pair], hosts: &[String], csv: bool) -> Result<()> {
    pairs.sort_by_key(|pair| (pair[0] as usize, pair[1] as usize));
    let ((slow, [latency, bandwidth]), mut out) = (judge(pairs), std::io::stdout());
    match csv {
        true => writeln!(out, "host_a,rank_a,host_b,rank_b,latency_us,bandwidth_gbytes_s,slow")?,
        false => writeln!(out, "{:<28} {:<28}{:>12}{:>10}", "from", "to", "latency us", "GB/s")?,
    }
    for (&[a, b, latency, bandwidth], slow) in pairs.iter().zip(&slow) {
        let (host_a, host_b) = (hosts[a as usize].clone(), hosts[b as usize].clone());
        if csv {
            record(&[
                host_a,
                a.to_string(),
                host_b,
                b.to_string(),
                format!("{latency:.3}"),
                format!("{bandwidth:.3}"),
                slow.to_string(),
            ])?;
        } else {
            let (from, to, flag) =
                (format!("{host_a} (rank {a})"), format!("{host_b} (rank {b})"), if *slow { "  SLOW" } else { "" });
            writeln!(out, "{from:<28} {to:<28}{latency:>12.2}{bandwidth:>10.2}{flag}")?;
        }
    }
    if !csv {
        let flagged = slow.iter().filter(|&&slow| slow).count();
        writeln!(
            out,
            "median: {latency:.2} us, {bandwidth:.2} GB/s; pairs over {SLOW} times worse: {flagged} of {}",
            pairs.len()
        )?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_pair_is_flagged_for_its_latency_or_its_bandwidth() {
        let pairs = [[1.0, 12.0], [1.1, 11.0], [4.0, 12.0], [1.0, 3.0], [1.2, 12.5]]
            .map(|[latency, rate]| [0.0, 1.0, latency, rate]);
        assert_eq!(super::judge(&pairs).0, [false, false, true, true, false]);
    }
}
