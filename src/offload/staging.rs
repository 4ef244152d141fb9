//! Between typed buffers and UCC: pack a segment, run it, unpack it.
//!
//! There are two slots. While the provider works on one, the other is unpacked and packed again.

use std::ops::Range;

use futures_lite::future::try_zip;

use super::ucc::Team;
use super::{Answer, Arithmetic, Collective, Lease, Piece};
use crate::convertor::copy;
use crate::counters::Tally;
use crate::datatype::Region;
use crate::engine::Group;
use crate::error::Result;
use crate::memory::Buffer;
use crate::transport::shm::Stamp;

/// Every unit that a provider reduces divides this.
pub(super) const LARGEST_UNIT: usize = 16;

pub(super) struct Slots {
    /// It is taken out only to be leaked.
    memory: Option<Buffer<u8>>,
    place: usize,
    lens: Vec<usize>,
    /// The digest of the latest call that was rehearsed, and the bytes in the slot and in the blocks of each piece tried.
    rehearsed: (u64, Vec<[usize; 2]>),
    /// Set while UCC, which cannot cancel, may be using the memory.
    in_use: bool,
}

/// The leaders' part of a collective, on regions of any layout.
#[derive(Clone, Copy)]
pub(crate) struct Order<'a> {
    pub task: Collective,
    pub arithmetic: Arithmetic,
    /// The place of the root's node.
    pub root: usize,
    pub input: &'a Region<'a>,
    pub output: &'a Region<'a>,
    /// Where each leader's block starts: in the output of an allgather, or the input of a reduce-scatter.
    pub start: &'a (dyn Fn(usize) -> usize + Sync),
    pub stamp: Stamp,
    pub lease: Option<&'a Lease>,
}

/// How an order is cut into segments.
struct Cut {
    /// The bytes of the message, or of its longest block.
    len: usize,
    piece: usize,
    /// The blocks in a slot, or 0. The last of a reduce-scatter's is for the result.
    blocks: usize,
}

/// One segment: its range in the message, or in each block.
struct Segment<'a> {
    range: Range<usize>,
    /// The distance between blocks in the slot.
    stride: usize,
    slot: Region<'a>,
}

impl Cut {
    fn count(&self) -> usize {
        self.len.div_ceil(self.piece).max(1)
    }

    /// `slots` is the memory of both.
    fn segment<'a>(&self, index: usize, slots: &Region<'a>) -> Segment<'a> {
        let range = index * self.piece..self.len.min((index + 1) * self.piece);
        let (stride, at) = (range.len(), index % 2 * (slots.len() / 2));
        let slot = slots.slice(at..at + if self.blocks > 0 { self.blocks * stride } else { range.len() });
        Segment { range, stride, slot }
    }
}

impl Order<'_> {
    /// The input, if it is not the data, and the data of a segment's piece. `lens` become those of its blocks.
    fn operands<'a>(
        &self,
        Segment { range, stride, slot }: &Segment<'a>,
        lens: &mut [usize],
    ) -> (Option<Region<'a>>, Region<'a>) {
        if matches!(self.task, Collective::Allgather | Collective::ReduceScatter) {
            lens.iter_mut().enumerate().for_each(|(place, len)| *len = self.block(place, range).len());
        }
        let end = lens.len() * stride;
        match self.task {
            Collective::ReduceScatter => (Some(slot.slice(0..end)), slot.slice(end..slot.len())),
            _ => (None, slot.clone()),
        }
    }

    fn piece<'a>(
        &self,
        (input, data): &'a (Option<Region<'a>>, Region<'a>),
        lens: &'a [usize],
        lease: Option<&'a Lease>,
    ) -> Piece<'a> {
        let Self { task, arithmetic, root, stamp, .. } = *self;
        Piece { task, arithmetic, root, data, input: input.as_ref(), lens, stamp, lease }
    }

    /// The part of a leader's block that is in a segment.
    fn block(&self, place: usize, segment: &Range<usize>) -> Range<usize> {
        let (start, end) = ((self.start)(place), (self.start)(place + 1));
        end.min(start + segment.start)..end.min(start + segment.end)
    }

    /// Packs what this leader brings to a segment, or unpacks what it takes from it, and returns the bytes.
    fn convert(&self, Segment { range, stride, slot }: &Segment, packing: bool, own: usize, leaders: usize) -> usize {
        let each = |at: usize, part: Range<usize>| {
            if packing {
                copy((slot, at), (self.input, part.start), part.len())
            } else {
                copy((self.output, part.start), (slot, at), part.len())
            }
            part.len()
        };
        let block = |place| each(place * stride, self.block(place, range));
        match (self.task, packing) {
            (Collective::Bcast, _) if packing != (own == self.root) => 0,
            (Collective::Reduce, false) if own != self.root => 0,
            (Collective::Allgather, true) => block(own),
            (Collective::Allgather, false) => (0..leaders).filter(|&place| place != own).map(block).sum(),
            (Collective::ReduceScatter, true) => (0..leaders).map(block).sum(),
            (Collective::ReduceScatter, false) => {
                each(leaders * stride, self.output.len().min(range.start)..self.output.len().min(range.end))
            }
            _ => each(0, range.clone()),
        }
    }
}

fn region_of(memory: &mut Option<Buffer<u8>>) -> Region<'_> {
    Region::exclusive(memory.as_deref_mut().unwrap_or_default())
}

impl Slots {
    pub fn new(len: usize, leaders: &Group) -> Result<Self> {
        let (memory, lens) = (Some(Buffer::zeroed(2 * len)?), vec![0; leaders.size()]);
        Ok(Self { memory, place: leaders.rank, lens, rehearsed: Default::default(), in_use: false })
    }

    /// The memory of both slots.
    pub fn region(&mut self) -> Region<'_> {
        region_of(&mut self.memory)
    }

    fn cut(&self, order: &Order) -> Cut {
        let (slot_len, leaders) = (self.memory.as_ref().map_or(0, |memory| memory.len() / 2), self.lens.len());
        let blocks = match order.task {
            Collective::Allgather => leaders,
            Collective::ReduceScatter => leaders + 1,
            _ => return Cut { len: order.input.len(), piece: slot_len, blocks: 0 },
        };
        let longest = (0..leaders).map(|place| order.block(place, &(0..isize::MAX as usize)).len()).max();
        Cut { len: longest.unwrap_or(0), piece: slot_len / blocks / LARGEST_UNIT * LARGEST_UNIT, blocks }
    }

    /// Tries each size of segment that the order has, unless an earlier part of the call has had it.
    pub async fn rehearse(&mut self, provider: &mut Team, group: &Group, order: &Order<'_>) -> Result<Answer> {
        if std::mem::replace(&mut self.rehearsed.0, order.stamp.digest) != order.stamp.digest {
            self.rehearsed.1.clear();
        }
        let (cut, mut answer) = (self.cut(order), Answer::Takes);
        self.in_use = true;
        let region = region_of(&mut self.memory);
        for index in 0..cut.count() {
            let operands = order.operands(&cut.segment(index, &region), &mut self.lens);
            let sizes = [operands.1.len(), self.lens.iter().sum()];
            if answer == Answer::Takes && !self.rehearsed.1.contains(&sizes) {
                self.rehearsed.1.push(sizes);
                answer = provider.rehearse(group, order.piece(&operands, &self.lens, None)).await?;
            }
        }
        self.in_use &= answer == Answer::Stuck;
        Ok(answer)
    }

    pub async fn pipeline(
        &mut self,
        provider: &mut Team,
        group: &Group,
        order: &Order<'_>,
        tally: &Tally,
    ) -> Result<()> {
        let (cut, leaders, own, lease) = (self.cut(order), self.lens.len(), self.place, order.lease);
        let region = region_of(&mut self.memory);
        let segment = |turn: usize, lag: usize| {
            turn.checked_sub(lag).filter(|&index| index < cut.count()).map(|index| cut.segment(index, &region))
        };
        self.in_use = true;
        for turn in 0..cut.count() + 2 {
            let run = async {
                let Some(segment) = segment(turn, 1) else { return Ok(()) };
                let operands = if lease.is_some() {
                    let [input, output] = [order.input, order.output].map(|all| all.slice(segment.range.clone()));
                    let is_read = order.task == Collective::Allreduce || order.root == own;
                    tally.zero_copy_bytes.add(if is_read { output.len() } else { 0 });
                    (Some(input).filter(|input| !input.is(&output)), output)
                } else {
                    order.operands(&segment, &mut self.lens)
                };
                provider.run(group, order.piece(&operands, &self.lens, lease)).await
            };
            let convert = async {
                for (lag, packing) in [(2, false), (0, true)].into_iter().filter(|_| lease.is_none()) {
                    tally
                        .staged_bytes
                        .add(segment(turn, lag).map_or(0, |segment| order.convert(&segment, packing, own, leaders)));
                }
                Ok(())
            };
            try_zip(run, convert).await?;
        }
        self.in_use = false;
        Ok(())
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        if let Some(memory) = self.memory.take_if(|_| self.in_use) {
            tracing::warn!("leaking {} bytes of staging that a provider may still write", memory.len());
            std::mem::forget(memory);
        }
    }
}
