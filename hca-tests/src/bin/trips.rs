//! Counts the trips of a bcast between two hosts whose link has a long delay, which the argument gives in milliseconds.
//! The first and the last rank take turns as the root, so each call has to arrive before the next can start.

use std::time::Instant;

use zcoll::{Comm, Offloading, Result};

const CALLS: usize = 8;

fn trips(comm: &mut Comm, len: usize, delay: f64) -> Result<f64> {
    let mut start = Instant::now();
    // The first two calls make the connections, and bring the ranks into step.
    for call in 0..CALLS + 2 {
        let (root, mut data) = (call % 2 * (comm.size() - 1), vec![comm.rank() as u8; len]);
        start = if call == 2 { Instant::now() } else { start };
        comm.bcast(&mut data, root)?;
        assert!(data.iter().all(|&byte| usize::from(byte) == root));
    }
    Ok(start.elapsed().as_secs_f64() / delay / CALLS as f64)
}

fn main() -> Result<()> {
    let delay = std::env::args().nth(1).and_then(|text| text.parse::<f64>().ok()).expect("the delay") / 1e3;
    let mut world = Comm::world()?;
    let mut by_multicast = world.dup_offloading(Offloading::Multicast)?;
    for len in [8, 128 << 10] {
        let [with, without] = [trips(&mut by_multicast, len, delay)?, trips(&mut world, len, delay)?];
        if world.rank() == 0 {
            println!("a bcast of {len} B takes {with:.2} trips by multicast, and {without:.2} without");
            assert_eq!(with.round(), 1.0);
        }
    }
    world.barrier()
}
