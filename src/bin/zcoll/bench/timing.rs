//! Samples and medians.

use std::hint::black_box;
use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use memmap2::MmapMut;
use zcoll::{Buffer, Comm, Op};

pub const LINE: usize = 64;
/// Up to this many bytes, a sample is the mean of a batch of calls.
const SMALL: usize = 4096;
const BATCH: usize = 50;
const WARM_UP: usize = 3;
const SAMPLES: std::ops::RangeInclusive<usize> = 5..=201;
const BUDGET: Duration = Duration::from_millis(150);

pub struct Bench {
    pub world: Comm,
    pub heap: bool,
    /// Where in a page each buffer starts.
    pub offset: usize,
}

/// What was measured for one case.
pub struct Row {
    pub bytes: usize,
    pub ranks: usize,
    pub median_ns: f64,
    pub memcpy_ns: f64,
    /// The share of the payload that was not staged, for a collective.
    pub zero_copy: Option<f64>,
}

/// Zeroed bytes, all touched, that start some way into a page.
pub struct Memory {
    pages: Box<dyn DerefMut<Target = [u8]>>,
    offset: usize,
}

impl Memory {
    fn private(len: usize, offset: usize) -> Result<Self> {
        let machine = nix::sys::sysinfo::sysinfo()?.ram_total() as usize;
        ensure!(
            len <= machine / 8,
            "a buffer of {len} bytes is over an eighth of this machine's memory; time a smaller layout"
        );
        let mut pages = MmapMut::map_anon(offset + len).with_context(|| format!("cannot allocate {len} bytes"))?;
        pages.fill(0);
        Ok(Self { pages: Box::new(pages), offset })
    }
}

impl Deref for Memory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.pages[self.offset..]
    }
}

impl DerefMut for Memory {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.pages[self.offset..]
    }
}

/// A byte that depends on a rank and a place.
pub fn pattern(rank: usize, index: usize) -> u8 {
    ((index.wrapping_mul(2_654_435_761) >> 24) + 37 * rank) as u8
}

pub fn fill(memory: &mut [u8], rank: usize) {
    memory.iter_mut().enumerate().for_each(|(index, byte)| *byte = pattern(rank, index));
}

/// `sample(batch, late)` times a batch. It returns the nanoseconds, and whether any rank's time is up.
fn median(bytes: usize, mut sample: impl FnMut(usize, bool) -> Result<(f64, bool)>) -> Result<f64> {
    let (batch, start, mut samples) = (if bytes <= SMALL { BATCH } else { 1 }, Instant::now(), Vec::new());
    loop {
        let (time, late) = sample(batch, start.elapsed() > BUDGET)?;
        samples.push(time / batch as f64);
        let counted = samples.len().saturating_sub(WARM_UP);
        if counted == *SAMPLES.end() || (late && counted >= *SAMPLES.start()) {
            return Ok(middle(&mut samples[WARM_UP..]));
        }
    }
}

pub fn middle(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn warm(bytes: usize, mut work: impl FnMut() -> zcoll::Result<()>) -> Result<f64> {
    median(bytes, |batch, late| {
        let start = Instant::now();
        (0..batch).try_for_each(|_| work())?;
        Ok((start.elapsed().as_nanos() as f64, late))
    })
}

fn memcpy(bytes: usize, offset: usize) -> Result<f64> {
    let (from, mut to) = (Memory::private(bytes, offset)?, Memory::private(bytes, offset)?);
    let (from, to) = (&*from, &mut *to);
    warm(bytes, || {
        black_box(&mut *to).copy_from_slice(from);
        Ok(())
    })
}

impl Bench {
    pub fn memory(&self, len: usize) -> Result<Memory> {
        let private = Memory::private(len, self.offset)?;
        Ok(if self.heap { Memory { pages: Box::new(Buffer::from_slice(&private.pages)?), ..private } } else { private })
    }

    /// Times work that needs no other rank, warm and back to back. Only rank 0 is timed.
    pub fn local(&mut self, bytes: usize, work: impl FnMut() -> zcoll::Result<()>) -> Result<Row> {
        let (median_ns, memcpy_ns) =
            if self.world.rank() == 0 { (warm(bytes, work)?, memcpy(bytes, self.offset)?) } else { (0.0, 0.0) };
        self.world.barrier()?;
        Ok(Row { bytes, ranks: 1, median_ns, memcpy_ns, zero_copy: None })
    }

    /// Times a collective. Before each call, the cache lines of `input` at `lines` are written, as
    /// the computation between two collectives would. A sample is the slowest rank's time.
    pub fn collective(
        &mut self,
        bytes: usize,
        input: &mut [u8],
        lines: &[usize],
        mut call: impl FnMut(&mut Comm, &mut [u8]) -> zcoll::Result<()>,
    ) -> Result<Row> {
        let world = &mut self.world;
        let dirty = |input: &mut [u8]| lines.iter().for_each(|&line| input[line] = 0);
        let median_ns = median(bytes, |batch, late| {
            dirty(input);
            world.barrier()?;
            let start = Instant::now();
            for index in 0..batch {
                if index > 0 {
                    dirty(input);
                }
                call(world, input)?;
            }
            let mut slowest = [start.elapsed().as_nanos() as f64, f64::from(late)];
            world.allreduce(&mut slowest, Op::Max)?;
            Ok((slowest[0], slowest[1] > 0.0))
        })?;

        let before = world.counters();
        call(world, input)?;
        let moved = world.counters() - before;
        let mut totals = [moved.zero_copy_bytes + moved.zero_copy_received_bytes, moved.staged_bytes];
        world.allreduce(&mut totals, Op::Sum)?;
        let zero_copy = (totals != [0; 2]).then(|| totals[0] as f64 / (totals[0] + totals[1]) as f64);
        Ok(Row { bytes, ranks: world.size(), median_ns, memcpy_ns: memcpy(bytes, self.offset)?, zero_copy })
    }
}
