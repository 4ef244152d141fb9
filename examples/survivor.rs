//! A job that outlasts faults. It takes checked steps for some seconds, and goes on without the ranks that are lost.
//!
//!     zcoll run --keep-going -n 3 -- target/debug/examples/survivor 10

use std::time::{Duration, Instant};

use zcoll::{Buffer, Comm, ErrorKind, Op, Result, Target};

/// A link that fails under these calls is not noticed by them.
fn work(comm: &mut Comm, end: Instant) -> Result<()> {
    let (mut steps, next) = (comm.window(Buffer::<u64>::zeroed(1)?)?, (comm.rank() + 1) % comm.size());
    for step in 0.. {
        let mut sums = Vec::from_iter(step..step + 100_000u64);
        comm.allreduce(&mut sums, Op::Sum)?;
        assert!(sums.into_iter().eq((step..step + 100_000).map(|each| each * comm.size() as u64)));
        assert_eq!(steps.fetch_and_op(1, Target::new(next, 0), Op::Sum)?, step);
        if step == 0 && comm.rank() == 0 {
            println!("{} ranks are at work", comm.size());
        }
        if comm.allreduce_value(u8::from(Instant::now() > end), Op::Max)? == 1 {
            break;
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let mut comm = Comm::world()?;
    let seconds = std::env::args().nth(1).map_or(1, |text| text.parse().expect("the argument is a number of seconds"));
    let end = Instant::now() + Duration::from_secs(seconds);
    while let Err(error) = work(&mut comm, end) {
        if error.kind() != ErrorKind::RankLost {
            return Err(error);
        }
        println!("{error}");
        // This fails on the smaller side of a split network.
        comm = comm.shrink()?;
    }
    let counters = comm.counters();
    println!(
        "done as one of {}, with {} paths lost and {} back",
        comm.size(),
        counters.paths_lost,
        counters.paths_back
    );
    Ok(())
}
