//! The packed stream of a buffer on a GPU, in a pinned slot. The GPU **loads** it from the buffer and **stores** it there.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Gpu;
use super::job::Walk;
use super::lane::Lane;
use super::pool::Block;
use crate::datatype::{Region, Rights};
use crate::error::Result;

/// A stream goes in this many chunks, within limits. A shorter chunk would gain less than its launch costs on a GPU that
/// processes share.
const CHUNKS: usize = 16;
const SHORTEST_CHUNK: usize = 1 << 20;
const LONGEST_CHUNK: usize = 8 << 20;
/// Work that takes longer than this is behind the program's own kernels, and is no longer worth spinning for.
const SOON: Duration = Duration::from_millis(2);

/// Nothing here waits, but for `wait` and dropping it.
pub(crate) struct Mirror {
    /// It comes first, so that its work has ended before the slot and the table go.
    lane: Lane,
    walk: Walk,
    slot: Option<Block>,
    gpu: Arc<Gpu>,
    len: usize,
    /// The chunks that are being loaded, each with its start and its mark.
    loading: VecDeque<(usize, usize)>,
    /// How much of the stream is final, from the start on, and the final stretches beyond that.
    settled: usize,
    ahead: Vec<Range<usize>>,
    /// How much of it the GPU has been told to store.
    stored: usize,
    last_launch: Instant,
}

impl Mirror {
    /// A mirror whose work comes after all that is on the region's stream by now. It has no slot yet.
    ///
    /// # Safety
    /// It is dropped before the region's borrow ends. It stores only if the region is one to write to.
    pub unsafe fn new(region: &Region) -> Result<Self> {
        let gpu = Gpu::of(region)?;
        let (walk, lane) = (Walk::new(&gpu, region)?, Lane::after(&gpu.lanes, &gpu.context.enter()?, &[region])?);
        let (slot, loading, ahead) = Default::default();
        Ok(Self {
            lane,
            walk,
            slot,
            gpu,
            len: region.len(),
            loading,
            settled: 0,
            ahead,
            stored: 0,
            last_launch: Instant::now(),
        })
    }

    /// The length of the pieces in which it is loaded, and the least that is stored before the end.
    pub fn chunk(&self) -> usize {
        (self.len / CHUNKS).next_power_of_two().clamp(SHORTEST_CHUNK, LONGEST_CHUNK)
    }

    /// Takes a slot, starts to load a range of it, and returns it.
    ///
    /// # Safety
    /// The slot is not used once the mirror has been dropped. No byte of it is used while it is being loaded, or changed
    /// once it has been settled.
    pub unsafe fn open(&mut self, loaded: Range<usize>) -> Result<Region<'static>> {
        let (chunk, driver) = (self.chunk(), self.gpu.context.enter()?);
        let slot = self.slot.insert(self.gpu.slots.take(self.len)?);
        for start in loaded.clone().step_by(chunk) {
            let range = start..loaded.end.min(start + chunk);
            // SAFETY: the mirror keeps the slot and the walk until its lane is idle, and its maker keeps the region.
            unsafe { self.walk.carry(&driver, self.lane.stream(), slot.address(), range, true) }?;
            self.loading.push_back((start, self.lane.mark(&driver)?));
        }
        self.last_launch = Instant::now();
        // SAFETY: the caller's promise.
        Ok(unsafe { Region::contiguous(slot.as_ptr(), self.len, Rights::EXCLUSIVE) })
    }

    /// The position before which nothing is still being loaded.
    pub fn loaded(&self) -> usize {
        self.loading.front().map_or(self.len, |&(start, _)| start)
    }

    /// Asks the GPU whether it has loaded the stream up to `end`.
    pub fn has_loaded(&mut self, end: usize) -> Result<bool> {
        while let Some(&(_, mark)) = self.loading.front().filter(|chunk| chunk.0 < end) {
            if !self.lane.has_passed(mark)? {
                return Ok(false);
            }
            self.loading.pop_front();
            if self.loading.is_empty() && self.stored == 0 {
                self.lane.note_idle();
            }
        }
        Ok(true)
    }

    /// Notes that a stretch of the slot has its final bytes. Stretches may come in any order, and more than once.
    pub fn settle(&mut self, range: Range<usize>) {
        match self.ahead.iter_mut().find(|stretch| stretch.end == range.start) {
            Some(stretch) => stretch.end = range.end,
            None => self.ahead.push(range),
        }
        while let Some(next) = self.ahead.iter().position(|stretch| stretch.start <= self.settled) {
            self.settled = self.settled.max(self.ahead.swap_remove(next).end).min(self.len);
        }
    }

    /// Starts to store what has been settled, if that is a chunk or more.
    pub fn store_settled(&mut self) -> Result<()> {
        if self.settled >= self.stored + self.chunk() { self.store_up_to(self.settled) } else { Ok(()) }
    }

    /// Starts to store all of the stream before `end` that has not been stored yet.
    pub fn store_up_to(&mut self, end: usize) -> Result<()> {
        let (range, Some(slot)) = (self.stored..end.min(self.len), &self.slot) else { return Ok(()) };
        if range.is_empty() {
            return Ok(());
        }
        (self.stored, self.last_launch) = (range.end, Instant::now());
        // SAFETY: as in `open`.
        unsafe { self.walk.carry(&self.gpu.context.enter()?, self.lane.stream(), slot.address(), range, false) }
    }

    /// Asks the GPU whether it has done all that it has been told to.
    pub fn is_idle(&mut self) -> Result<bool> {
        self.lane.is_idle()
    }

    /// Whether its work is likely to end within microseconds.
    pub fn is_due(&self) -> bool {
        self.last_launch.elapsed() < SOON
    }

    pub fn wait(&mut self) -> Result<()> {
        self.loading.clear();
        self.lane.wait()
    }
}
