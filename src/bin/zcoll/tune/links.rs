//! Measuring the three figures of the network by which the model chooses algorithms.

use std::time::Instant;

use anyhow::Result;
use zcoll::{Buffer, Comm};

use super::MESSAGE;
use crate::bench::middle;

/// So many messages go out at once to show the gap between two.
const BURST: usize = 9;
const SHORT_TRIPS: usize = 51;
const LONG_TRIPS: usize = 5;

/// The settings for the delay, the gap and the rate, as rank 0 sees them. `others` has a rank of each other node.
pub fn measure(world: &mut Comm, others: &[usize]) -> Result<[(&'static str, String); 3]> {
    // A stream joins the messages that wait in it, so the burst goes to as many nodes as there are.
    let burst: Vec<_> = others.iter().copied().cycle().take(BURST).collect();
    let (last, mut bytes) = (&burst[BURST - 1..], Buffer::zeroed(4 * MESSAGE)?);
    let one = trip(world, last, &mut bytes[..8], SHORT_TRIPS)?;
    let many = trip(world, &burst, &mut bytes[..8], SHORT_TRIPS)?;
    // Both are announced and answered first, so only their bytes make the difference.
    let long = trip(world, last, &mut bytes[..MESSAGE], LONG_TRIPS)?;
    let longer = trip(world, last, &mut bytes[..], LONG_TRIPS)?;

    let delay = (one / 2.0).clamp(1.0, 1e9);
    // A difference that noise has swallowed is taken to be small, and not to be nothing.
    let gap = ((many - one) / (BURST - 1) as f64).clamp((delay / 100.0).max(1.0), delay);
    let megabits = (3 * MESSAGE) as f64 * 8e3 / (longer - long).max(longer / 2.0);
    let mut figures = [delay, gap, megabits.max(1.0)];
    world.bcast(&mut figures, 0)?;
    let [delay, gap, megabits] = figures;
    Ok([("DELAY", format!("{delay:.0}ns")), ("GAP", format!("{gap:.0}ns")), ("RATE", format!("{megabits:.0}Mb/s"))])
}

/// Rank 0 sends the message to each of `targets` and the last answers. Its median time for that is in nanoseconds.
fn trip(world: &mut Comm, targets: &[usize], message: &mut [u8], trips: usize) -> Result<f64> {
    let (rank, last) = (world.rank(), targets[targets.len() - 1]);
    let mut once = || {
        let start = Instant::now();
        for &target in targets {
            match rank {
                0 => world.send(&*message, target, 0)?,
                _ if rank == target => _ = world.recv(&mut *message, 0, 0)?,
                _ => {}
            }
        }
        match rank {
            0 => _ = world.recv(&mut 0u8, last, 0)?,
            _ if rank == last => world.send(&0u8, 0, 0)?,
            _ => {}
        }
        anyhow::Ok(start.elapsed().as_nanos() as f64)
    };
    // The first trip makes connections, and does not count.
    let mut times = (0..=trips).map(|_| once()).collect::<Result<Vec<_>>>()?;
    world.barrier()?;
    Ok(middle(&mut times[1..]))
}
