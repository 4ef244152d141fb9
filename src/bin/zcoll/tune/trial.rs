//! Timing calls under other settings, each set in a job of its own over the same ranks.

use std::time::{Duration, Instant};

use anyhow::Result;
use zcoll::{Buffer, Comm, Datatype, Op, Settings};

use super::{LONG_MESSAGE, MESSAGE};

/// Rivals take turns this often, and each keeps its best time.
const ROUNDS: usize = 2;
const BUDGET: Duration = Duration::from_millis(40);
const MOST_CALLS: usize = 40;

/// A call, with its size in bytes.
#[derive(Clone, Copy)]
pub enum Work {
    Allreduce(usize),
    Bcast(usize),
    Allgather(usize),
    /// A message between nodes, from a plain slice.
    Slice(usize),
    /// A message between nodes, from runs of this length in a `Buffer`.
    Runs {
        run: usize,
        on_both_sides: bool,
    },
}

pub struct Tuner<'a> {
    world: &'a mut Comm,
    shift: usize,
    /// What has been chosen so far.
    kept: Vec<(String, String)>,
    slices: [Vec<u8>; 2],
    buffers: [Buffer<u8>; 2],
}

impl<'a> Tuner<'a> {
    /// Messages go to the rank that is `shift` further on.
    pub fn new(world: &'a mut Comm, shift: usize) -> Result<Self> {
        let buffers = [Buffer::zeroed(2 * MESSAGE)?, Buffer::zeroed(2 * MESSAGE)?];
        Ok(Self { world, shift, kept: Vec::new(), slices: [vec![1; LONG_MESSAGE], vec![1; LONG_MESSAGE]], buffers })
    }

    pub fn keep(&mut self, name: &str, value: impl ToString) {
        self.kept.push((format!("ZCOLL_{name}"), value.to_string()));
    }

    /// A row of seconds for each value of a setting, with a column for each work. Every rank gets the same.
    pub fn compare(&mut self, name: &str, values: &[impl ToString], works: &[Work]) -> Result<Vec<Vec<f64>>> {
        let (mut rows, progress) = (
            vec![vec![f64::INFINITY; works.len()]; values.len()],
            crate::job::progress(self.world, ROUNDS * values.len()),
        );
        progress.set_message(name.to_lowercase());
        for _ in 0..ROUNDS {
            for (value, row) in values.iter().zip(&mut rows) {
                let mut comm = self.job((format!("ZCOLL_{name}"), value.to_string()))?;
                for (&work, best) in works.iter().zip(row) {
                    *best = best.min(self.time(&mut comm, work)?);
                }
                comm.close()?;
                progress.inc(1);
            }
        }
        Ok(rows)
    }

    fn job(&mut self, rival: (String, String)) -> Result<Comm> {
        let given = Settings::from_env()?.list().into_iter();
        let given = given
            .filter(|setting| {
                setting.name != "ZCOLL_TUNING" && !["the default", "the tuning file"].contains(&&*setting.origin)
            })
            .map(|setting| (setting.name.to_owned(), setting.value));
        // A provider would take the calls that are to be timed.
        let ours = self.kept.iter().cloned().chain([("ZCOLL_OFFLOAD".into(), "off".into()), rival]);
        let (rank, size) = (self.world.rank(), self.world.size());
        Ok(Comm::from_allgather(rank, size, Settings::from_vars(given.chain(ours))?, |mine| {
            let mut all = vec![0; mine.len() * size];
            self.world.allgather(mine, &mut all).map(|()| all)
        })?)
    }

    /// The median over the calls of the slowest rank's time.
    fn time(&mut self, comm: &mut Comm, work: Work) -> Result<f64> {
        let (to, from) =
            ((comm.rank() + self.shift) % comm.size(), (comm.rank() + comm.size() - self.shift) % comm.size());
        let run = if let Work::Runs { run, .. } = work { run } else { MESSAGE };
        let runs = Datatype::of::<u8>().vector(MESSAGE / run, run, 2 * run as isize)?;
        let ([input, output], [source, room]) = (&mut self.slices, &mut self.buffers);
        let (mut times, mut spent) = (Vec::new(), 0.0);
        // The first call makes connections, and does not count.
        while times.len() < 2 || (times.len() < MOST_CALLS && spent < BUDGET.as_secs_f64()) {
            comm.barrier()?;
            let start = Instant::now();
            match work {
                Work::Allreduce(len) => comm.allreduce_into(&input[..len], &mut output[..len], Op::Sum),
                Work::Bcast(len) => comm.bcast(&mut output[..len], 0),
                Work::Allgather(len) => comm.allgather_in_place(&mut output[..len - len % comm.size()]),
                Work::Slice(len) => comm.sendrecv(&input[..len], to, &mut output[..len], from, 0).map(drop),
                Work::Runs { on_both_sides: true, .. } => {
                    comm.sendrecv(runs.view(source)?, to, runs.view_mut(room)?, from, 0).map(drop)
                }
                Work::Runs { .. } => comm.sendrecv(runs.view(source)?, to, &mut room[..MESSAGE], from, 0).map(drop),
            }?;
            let mut slowest = start.elapsed().as_secs_f64();
            comm.allreduce(&mut slowest, Op::Max)?;
            spent += slowest;
            times.push(slowest);
        }
        Ok(crate::bench::middle(&mut times[1..]))
    }
}
