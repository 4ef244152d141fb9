//! One launch of the kernel: the layout as its arguments, and the shape of its tiles. The names are those of `kernel.c`.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Gpu;
use super::context::Entered;
use super::table::Table;
use crate::cuda::driver::{Address, Handle, RowCopy, Rows, Status, Stream};
use crate::datatype::Region;
use crate::error::Result;
use crate::layout::Shape;

const THREADS: usize = 256;
const AXES: usize = 5;
const TILE_BYTES: usize = 8192;
const MOST_ROWS: usize = 64;
const WIDEST: usize = 16;
/// A short stretch gets smaller tiles, until there are this many. A large GPU runs about as many blocks at once.
const FEWEST_TILES: usize = 512;
/// A run of this length fills the sectors that it is loaded in, so it needs no transposing.
const LONG_ITEM: usize = 64;
/// A transposed tile takes this many adjacent bytes on the typed side, if it can.
const ADJACENT: usize = 256;
/// A copy engine takes some nanoseconds for each row, so it gets rows that are this few or this long.
const FEW_ROWS: usize = 256;
const LONG_ROW: usize = 1024;
/// Narrower accesses are gathered in shared memory, so that the packed side gets whole sectors.
const NARROWEST_DIRECT: usize = 4;

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Axis {
    /// The packed bytes of one step along the axis.
    size: usize,
    reciprocal: usize,
    stride: isize,
}

#[repr(C)]
struct Job {
    typed: Address,
    packed: Address,
    start: usize,
    end: usize,
    axes: [Axis; AXES],
    table: Address,
    pitch: usize,
    first_row: usize,
    rows: u32,
    columns: u32,
    tiles_across: u32,
    item: u32,
    typed_width: u32,
    packed_width: u32,
    axis_count: u32,
    packs: u32,
    is_direct: u32,
}

/// The high word of a position times this is the quotient, or one less.
pub(super) fn reciprocal(size: usize) -> usize {
    usize::MAX / size
}

/// The widest access that suits all of some addresses and distances, given every bit that is set in any of them.
fn width(bits: usize) -> usize {
    1 << (bits | WIDEST).trailing_zeros()
}

/// A region as the kernel takes it. Strides alone, which is what arrays have, need nothing in the GPU's memory.
pub(super) struct Walk {
    kernel: Handle,
    base: Address,
    /// Where the region starts in its layout's stream.
    start: usize,
    axes: SmallVec<[Axis; AXES]>,
    table: Option<Arc<Table>>,
}

struct Tiles {
    pitch: usize,
    rows: usize,
    columns: usize,
    item: usize,
}

impl Walk {
    pub fn new(gpu: &Gpu, region: &Region) -> Result<Self> {
        let (mut axes, mut rest) = (SmallVec::new(), region.layout());
        while let Some(Shape::Stride { stride, child, .. }) = rest.shape().filter(|_| axes.len() < AXES) {
            axes.push(Axis { size: child.size(), reciprocal: reciprocal(child.size()), stride: *stride });
            rest = child;
        }
        let table = rest.shape().map(|_| gpu.tables.of(rest, &gpu.lanes)).transpose()?;
        Ok(Self { kernel: gpu.kernel, base: region.base().addr(), start: region.start(), axes, table })
    }

    /// Tiles for a transpose: the runs are short and far apart, and the steps along an outer axis are shorter.
    fn transposed(&self, len: usize) -> Option<Tiles> {
        let (inner, outer) = self.axes.split_last().filter(|_| self.table.is_none())?;
        let across = outer.iter().min_by_key(|axis| axis.stride.unsigned_abs())?;
        let (item, pitch, step) = (inner.size, across.size, across.stride.unsigned_abs().max(1));
        // Accesses of any width fit a row that is a multiple of this.
        let grain = item * (WIDEST / width(item));
        let is_transpose = item < LONG_ITEM && step < LONG_ITEM && step < inner.stride.unsigned_abs();
        (is_transpose && pitch >= LONG_ITEM && len >= 2 * pitch).then(|| {
            let rows = (ADJACENT / step).min(len / pitch).min(MOST_ROWS).min(TILE_BYTES / grain);
            let columns = (TILE_BYTES / rows / grain * grain).min(pitch.next_multiple_of(grain));
            Tiles { pitch, rows, columns, item }
        })
    }

    /// The copy of a range that is whole rows at one distance, if a copy engine suits them.
    fn rows(&self, packed: Address, range: &Range<usize>, packs: bool) -> Option<RowCopy> {
        let ([Axis { size: width, stride, .. }], None) = (&self.axes[..], &self.table) else { return None };
        let (width, start) = (*width, self.start + range.start);
        let pitch = i32::try_from(*stride).ok().and_then(|it| usize::try_from(it).ok()).filter(|&it| it >= width)?;
        let (height, is_whole) =
            (range.len() / width, start.is_multiple_of(width) && range.len().is_multiple_of(width));
        let (typed, packed) =
            (Rows::new(self.base + start / width * pitch, pitch), Rows::new(packed + range.start, width));
        let (from, to) = if packs { (typed, packed) } else { (packed, typed) };
        (is_whole && height > 0 && (height <= FEW_ROWS || width >= LONG_ROW)).then_some(RowCopy {
            from,
            to,
            width,
            height,
        })
    }

    /// [`launch`](Self::launch), where `packed` is pinned memory. The copy engines then take simple rows too.
    ///
    /// # Safety
    /// As for `launch`.
    pub unsafe fn carry(
        &self,
        driver: &Entered,
        stream: Stream,
        packed: Address,
        range: Range<usize>,
        packs: bool,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            // The driver refuses rows that lie in several allocations, and then has queued nothing.
            match self.rows(packed, &range, packs).map(|rows| (driver.cuMemcpy2DAsync_v2)(&rows, stream)) {
                Some(Status::SUCCESS) => Ok(()),
                _ => self.launch(driver, stream, packed, range, packs),
            }
        }
    }

    /// Starts to move a range of the region, whose position 0 belongs at `packed`. A single run is left to the GPU's copy
    /// engines, which take no time from the program's kernels.
    ///
    /// # Safety
    /// The region, the packed bytes and this walk stay until the stream has done the work.
    pub unsafe fn launch(
        &self,
        driver: &Entered,
        stream: Stream,
        packed: Address,
        range: Range<usize>,
        packs: bool,
    ) -> Result<()> {
        let (packed, start, len) = (packed.wrapping_sub(self.start), self.start + range.start, range.len());
        if len == 0 {
            return Ok(());
        } else if self.axes.is_empty() && self.table.is_none() {
            let [to, from] =
                if packs { [packed, self.base] } else { [self.base, packed] }.map(|it| it.wrapping_add(start));
            // SAFETY: the caller's promise.
            return unsafe { (driver.cuMemcpyAsync)(to, from, len, stream) }.or_cannot("copy a buffer");
        }
        let (table, bits) = self.table.as_ref().map_or((0, 0), |table| (table.block.address(), table.bits));
        let typed_width =
            width(self.axes.iter().fold(self.base | bits, |bits, it| bits | it.size | it.stride as usize));
        let Tiles { pitch, rows, columns, item } = self.transposed(len).unwrap_or_else(|| {
            let columns = (len / FEWEST_TILES).next_power_of_two().clamp(THREADS * typed_width, TILE_BYTES);
            Tiles { pitch: columns, rows: 1, columns, item: columns }
        });
        let (first_row, tiles_across) = (start / pitch, pitch.div_ceil(columns));
        let blocks = ((start + len).div_ceil(pitch) - first_row).div_ceil(rows) * tiles_across;
        let is_direct =
            rows == 1 && typed_width >= NARROWEST_DIRECT && width(packed | pitch | start | len) >= typed_width;
        let job = Job {
            typed: self.base,
            packed,
            start,
            end: start + len,
            axes: std::array::from_fn(|axis| self.axes.get(axis).copied().unwrap_or_default()),
            table,
            pitch,
            first_row,
            rows: rows as u32,
            columns: columns as u32,
            tiles_across: tiles_across as u32,
            item: item as u32,
            typed_width: typed_width as u32,
            packed_width: width(packed | pitch) as u32,
            axis_count: self.axes.len() as u32,
            packs: packs.into(),
            is_direct: is_direct.into(),
        };
        let (arguments, none) = ([(&raw const job).cast()], std::ptr::null());
        // SAFETY: the job is the kernel's one argument, which the driver copies. The memory is the caller's promise.
        unsafe {
            (driver.cuLaunchKernel)(
                self.kernel,
                blocks as u32,
                1,
                1,
                THREADS as u32,
                1,
                1,
                0,
                stream,
                arguments.as_ptr(),
                none,
            )
        }
        .or_cannot("launch zcoll's kernel")
    }
}
