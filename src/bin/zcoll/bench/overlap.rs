//! `zcoll bench overlap`: how much of a started call goes on while its rank does something else.

use std::hint::black_box;
use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use zcoll::{Call, Comm, Datatype, Neighbours, Op, Request};

use super::middle;

const SIZES: [usize; 5] = [64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20];
const SAMPLES: usize = 31;
/// A halo is a face of rows this long, which lie twice as far apart.
const ROW: usize = 16;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Allreduce,
    Bcast,
    Halo,
}

struct Case<'a> {
    world: &'a mut Comm,
    request: Request<Vec<f64>, 2>,
}

fn compute(steps: u64) {
    black_box((0..steps).fold(black_box(1.0f64), |value, _| value * 0.999 + 0.001));
}

impl<'a> Case<'a> {
    fn new(world: &'a mut Comm, kind: Kind, count: usize) -> Result<Self> {
        let (rank, size) = (world.rank(), world.size());
        let face = Datatype::of::<f64>().vector(count / ROW, ROW, 2 * ROW as isize)?;
        let halo =
            Neighbours::separate(&[((rank + 1) % size, 0, face.clone())], &[((rank + size - 1) % size, 0, face)])?;
        let len = if kind == Kind::Halo { 2 * count } else { count };
        let request = world.prepare([vec![0.0; len], vec![0.0; len]], |[input, output]| {
            Ok(match kind {
                Kind::Allreduce => Call::allreduce_into(input, output, Op::Sum),
                Kind::Bcast => Call::bcast(if rank == 0 { input } else { output }, 0),
                Kind::Halo => Call::exchange_into(&halo, input, output),
            })
        });
        Ok(Self { world, request })
    }

    /// The slowest rank's seconds for `between`, with the call around it or alone.
    fn sample(&mut self, has_call: bool, between: impl FnOnce()) -> Result<f64> {
        let [input, output] = self.request.buffers()?;
        input.fill(self.world.rank() as f64 + 1.0);
        output.fill(0.0);
        self.world.barrier()?;
        let start = Instant::now();
        if has_call {
            self.request.start(self.world)?;
        }
        between();
        self.request.wait()?;
        let mut took = start.elapsed().as_secs_f64();
        self.world.allreduce(&mut took, Op::Max)?;
        Ok(took)
    }

    fn median(&mut self, has_call: bool, between: impl Fn()) -> Result<f64> {
        Ok(middle(&mut (0..SAMPLES).map(|_| self.sample(has_call, &between)).collect::<Result<Vec<_>>>()?))
    }

    /// The call's seconds, the share that a pause hides, and its time with computing over that of one after the other.
    fn measure(&mut self) -> Result<[f64; 3]> {
        const TRIAL: u64 = 20_000;
        let pause = |seconds: f64| std::thread::sleep(Duration::from_secs_f64(seconds.max(1e-6)));
        let call = self.median(true, || ())?;
        // A sleep ends late by about the same time whatever its length.
        let asked = 2.0 * call - self.median(false, || pause(call))?;
        let steps = (TRIAL as f64 * call / self.median(false, || compute(TRIAL))?) as u64;
        let mut times = [const { Vec::new() }; 5];
        for _ in 0..SAMPLES {
            times[0].push(self.sample(true, || ())?);
            times[1].push(self.sample(false, || compute(steps))?);
            times[2].push(self.sample(true, || compute(steps))?);
            times[3].push(self.sample(false, || pause(asked))?);
            times[4].push(self.sample(true, || pause(asked))?);
        }
        let [call, computed, with_computing, paused, with_pause] = times.map(|mut all| middle(&mut all));
        Ok([call, ((call + paused - with_pause) / call).clamp(0.0, 1.0), with_computing / (call + computed)])
    }

    fn check(&mut self, kind: Kind) -> Result<()> {
        let (rank, size) = (self.world.rank(), self.world.size());
        let expected = |index: usize| match kind {
            Kind::Allreduce => size * (size + 1) / 2,
            Kind::Bcast => usize::from(rank > 0),
            Kind::Halo => usize::from(index % (2 * ROW) < ROW) * ((rank + size - 1) % size + 1),
        };
        let [_, output] = self.request.buffers()?;
        let is_right = output.iter().enumerate().all(|(index, &value)| value == expected(index) as f64);
        ensure!(is_right, "rank {rank} got a wrong result");
        Ok(())
    }
}

pub fn main(world: &mut Comm, csv: bool) -> Result<()> {
    nix::sys::prctl::set_timerslack(1)?;
    let mut out: Box<dyn Write> =
        if world.rank() == 0 { Box::new(std::io::stdout()) } else { Box::new(std::io::sink()) };
    if csv {
        writeln!(out, "call,bytes,call_ns,hidden,with_computing")?;
    } else {
        writeln!(out, "ranks: {}, over {}. Every result is checked.", world.size(), world.fabric().name())?;
        writeln!(
            out,
            "{:<12}{:>10}{:>12}{:>19}{:>24}",
            "call", "bytes", "call us", "hidden by a pause", "with computing, x sum"
        )?;
    }
    for (kind, name) in [(Kind::Allreduce, "allreduce"), (Kind::Bcast, "bcast"), (Kind::Halo, "halo")] {
        for bytes in SIZES {
            let mut case = Case::new(world, kind, bytes / 8)?;
            let [call, hidden, cost] = case.measure()?;
            case.check(kind)?;
            if csv {
                writeln!(out, "{name},{bytes},{:.0},{hidden:.3},{cost:.3}", call * 1e9)?;
            } else {
                writeln!(out, "{name:<12}{bytes:>10}{:>12.1}{:>18.0}%{cost:>24.2}", call * 1e6, hidden * 100.0)?;
            }
        }
    }
    Ok(())
}
