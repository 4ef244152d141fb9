//! Runs into scatter-gather lists within a device's limits, and the choice to do so or to stage.

mod path;

use std::ops::{ControlFlow, Range};

pub use self::path::Path;
pub(crate) use self::path::{LONGEST_COPIED, Policy, Reach};
use crate::datatype::{Region, View};
use crate::error::{Result, refuse};

/// One entry of a scatter-gather list. It has the layout of `struct ibv_sge`, so a list can be
/// cast and posted on any queue pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Sge {
    /// The address of the first byte.
    pub addr: u64,
    /// The number of bytes, never 0.
    pub length: u32,
    /// The local key of the memory region that holds them.
    pub lkey: u32,
}

impl Sge {
    /// Makes entries that have this key.
    #[inline]
    pub(crate) fn under(lkey: u32) -> impl Fn(*mut u8, usize) -> Self + Copy {
        move |address, len| Self { addr: address.expose_provenance() as u64, length: len as u32, lkey }
    }
}

/// Cuts a view into scatter-gather lists, one for each work request.
///
/// ```
/// use zcoll::{Datatype, Flattener};
///
/// let grid = vec![0.0f64; 64 * 1024];
/// let rows = Datatype::of::<f64>().vector(64, 512, 1024)?;
/// let (lkey, max_sge, max_message) = (7, 30, 1 << 30);
/// let mut flattener = Flattener::new(rows.view(&grid)?, lkey, max_sge, max_message)?;
///
/// let mut lengths = Vec::new();
/// while let Some((_position, list)) = flattener.next_list() {
///     lengths.push(list.len());
/// }
/// assert_eq!(lengths, [30, 30, 4]);
/// # Ok::<(), zcoll::Error>(())
/// ```
pub struct Flattener<'a> {
    region: Region<'a>,
    position: usize,
    lkey: u32,
    max_sge: usize,
    max_message: usize,
    list: Vec<Sge>,
}

impl<'a> Flattener<'a> {
    /// `lkey` is that of a memory region which covers the view. `max_sge` is the queue pair's
    /// limit on entries, and `max_message` the port's limit on the bytes of one work request.
    pub fn new(view: impl Into<View<'a>>, lkey: u32, max_sge: usize, max_message: usize) -> Result<Self> {
        if max_sge == 0 || max_message == 0 {
            refuse!(
                Argument,
                "max_sge and max_message must be positive; take them from ibv_query_device and ibv_query_port"
            );
        }
        let region = view.into().message.region;
        Ok(Self { region, position: 0, lkey, max_sge, max_message, list: Vec::new() })
    }

    /// The next list and the packed byte at which it starts, or `None` at the end of the stream.
    pub fn next_list(&mut self) -> Option<(usize, &[Sge])> {
        self.next_list_within(usize::MAX)
    }

    /// [`next_list`](Self::next_list) with at most `bytes` in the list. A work request has one
    /// remote range, so pass what is left of the remote run.
    pub fn next_list_within(&mut self, bytes: usize) -> Option<(usize, &[Sge])> {
        let start = self.position;
        let len = (self.region.len() - start).min(bytes).min(self.max_message);
        self.list.clear();
        self.position += gather(&self.region, start..start + len, self.max_sge, &mut self.list, Sge::under(self.lkey));
        (!self.list.is_empty()).then_some((start, &self.list))
    }
}

/// An entry's length has 32 bits, and some devices read its top bit as a flag.
const LONGEST_ENTRY: usize = 1 << 30;

/// Appends up to `most` entries for the start of `range`, and returns the bytes that they cover.
/// `entry` makes one from an address and a length.
#[inline]
pub(crate) fn gather<E: Copy>(
    region: &Region,
    range: Range<usize>,
    most: usize,
    list: &mut Vec<E>,
    entry: impl Fn(*mut u8, usize) -> E + Copy,
) -> usize {
    let (mut filled, mut position) = (list.len(), range.start);
    let room = most.min(region.layout().runs() + range.len() / LONGEST_ENTRY);
    list.resize(filled + room, entry(std::ptr::null_mut(), 0));
    // It goes round again only after a run that is too long for one entry.
    while filled < list.len() && position < range.end {
        let (slots, mut count, mut excess) = (&mut list[filled..], 0, 0);
        let (next, cut) = (&mut count, &mut excess);
        position += region.each_run(position..range.end, move |address, len| {
            slots[*next] = entry(address, len.min(LONGEST_ENTRY));
            *next += 1;
            if len > LONGEST_ENTRY {
                *cut = len - LONGEST_ENTRY;
            } else if *next < slots.len() {
                return ControlFlow::Continue(());
            }
            ControlFlow::Break(())
        });
        (filled, position) = (filled + count, position - excess);
    }
    list.truncate(filled);
    position - range.start
}
