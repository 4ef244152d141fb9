//! Between typed buffers and a provider: pack a segment, run it, unpack it.
//!
//! There are two slots. While the provider works on one, the other is unpacked and packed again.

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::Arc;

use futures_lite::future::try_zip;

use super::multicast::Multicast;
use super::{Allgather, Arithmetic, Chosen, Job, Lease, Offers, Provider, Task, ucc};
use crate::convertor::copy;
use crate::counters::Tally;
use crate::datatype::Region;
use crate::engine::Group;
use crate::error::Result;
use crate::memory::Buffer;
use crate::transport::shm::Stamp;

/// Every unit that a provider reduces divides this.
const LARGEST_UNIT: usize = 16;

/// A communicator's provider.
pub(crate) struct Offload {
    pub name: &'static str,
    pub offers: Offers,
    /// Whether an allreduce that it does not offer should still use it to hand out the result.
    pub ends_allreduce: bool,
    pub tally: Arc<Tally>,
    /// Only a node's leader has this.
    leader: Option<Leader>,
}

struct Leader {
    backend: Backend,
    slots: Slots,
}

enum Backend {
    Ucc(ucc::Team),
    Multicast(Box<Multicast>),
}

struct Slots {
    memory: ManuallyDrop<Buffer<u8>>,
    region: Region,
    place: usize,
    lens: Vec<usize>,
    /// Set while a provider that cannot cancel may be using the memory.
    in_use: bool,
}

/// The leaders' part of a collective, on regions of any layout.
pub(crate) struct Request<'a> {
    pub task: Task,
    pub arithmetic: Arithmetic,
    /// The place of the root's node.
    pub root: usize,
    pub input: &'a Region,
    pub output: &'a Region,
    /// Where each leader's block starts: in the output of an allgather, or the input of a reduce-scatter.
    pub start: &'a (dyn Fn(usize) -> usize + Sync),
    pub stamp: Stamp,
    pub lease: Option<&'a Lease>,
}

impl Offload {
    /// For a rank that takes no part between nodes. It is told the offers afterwards.
    pub fn idle(chosen: &Chosen, group: &Group) -> Self {
        let ends_allreduce = matches!(chosen, Chosen::Multicast);
        Self {
            name: chosen.name(),
            offers: Offers::default(),
            ends_allreduce,
            tally: group.engine.ledger.open(),
            leader: None,
        }
    }

    /// Starts the provider on a leader. `leaders` are all those of `group`, and `allgather` is among them.
    pub fn lead(&mut self, chosen: &Chosen, group: &Group, leaders: &Group, allgather: Allgather) -> Result<()> {
        let (size, segment) = (leaders.size(), group.engine.settings.segment);
        let (backend, slots) = match chosen {
            Chosen::Ucc(context) => {
                let slots = Slots::new((segment - segment % LARGEST_UNIT).max(size * LARGEST_UNIT), leaders)?;
                let team = ucc::Team::new(context, leaders, allgather)?;
                self.offers = team.offers();
                (Backend::Ucc(team), slots)
            }
            Chosen::Multicast => {
                let payload = Multicast::agree_on_payload(leaders, allgather)?;
                let slots = Slots::new(Multicast::slot_len(payload, size, segment), leaders)?;
                let multicast = Multicast::join(group, leaders, payload, &slots.region, self.tally.clone())?;
                [Task::Bcast, Task::Allgather].into_iter().for_each(|task| self.offers.add(task, None));
                (Backend::Multicast(Box::new(multicast)), slots)
            }
        };
        self.leader = Some(Leader { backend, slots });
        Ok(())
    }

    /// The lease, if the provider would work on these regions directly. Multicast has no use for
    /// one, since it copies out of its packets anyway.
    pub fn lease_for<'a>(&self, task: Task, lease: Option<&'a Lease>, regions: [&Region; 2]) -> Option<&'a Lease> {
        let is_direct = matches!(
            (&self.leader, task),
            (Some(Leader { backend: Backend::Ucc(_), .. }), Task::Allreduce | Task::Bcast)
        );
        lease.filter(|lease| is_direct && regions.iter().all(|region| lease.covers(region)))
    }

    /// Does nothing on a rank that is not a leader.
    pub async fn run(&mut self, group: &Group, mut request: Request<'_>) -> Result<()> {
        request.lease = self.lease_for(request.task, request.lease, [request.input, request.output]);
        match &mut self.leader {
            None => Ok(()),
            Some(Leader { backend: Backend::Ucc(team), slots }) => {
                slots.pipeline(team, group, &request, &self.tally).await
            }
            Some(Leader { backend: Backend::Multicast(multicast), slots }) => {
                slots.pipeline(&mut **multicast, group, &request, &self.tally).await
            }
        }
    }
}

/// One segment: its range in the message, or in each block.
struct Segment {
    range: Range<usize>,
    /// The distance between blocks in the slot.
    stride: usize,
    slot: Region,
}

impl Request<'_> {
    fn has_blocks(&self) -> bool {
        matches!(self.task, Task::Allgather | Task::ReduceScatter)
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
            (Task::Bcast, _) if packing != (own == self.root) => 0,
            (Task::Reduce, false) if own != self.root => 0,
            (Task::Allgather, true) => block(own),
            (Task::Allgather, false) => (0..leaders).filter(|&place| place != own).map(block).sum(),
            (Task::ReduceScatter, true) => (0..leaders).map(block).sum(),
            (Task::ReduceScatter, false) => {
                each(own * stride, self.output.len().min(range.start)..self.output.len().min(range.end))
            }
            _ => each(0, range.clone()),
        }
    }
}

impl Slots {
    fn new(len: usize, leaders: &Group) -> Result<Self> {
        let mut memory = ManuallyDrop::new(Buffer::zeroed(2 * len)?);
        let region = crate::ViewMut::from(&mut *memory).message.region;
        Ok(Self { memory, region, place: leaders.rank, lens: vec![0; leaders.size()], in_use: false })
    }

    async fn pipeline(
        &mut self,
        provider: &mut impl Provider,
        group: &Group,
        request: &Request<'_>,
        tally: &Tally,
    ) -> Result<()> {
        let (slot_len, leaders, own, grain) = (self.region.len() / 2, self.lens.len(), self.place, provider.grain());
        let (len, piece) = if request.has_blocks() {
            let longest = (0..leaders).map(|place| request.block(place, &(0..isize::MAX as usize)).len()).max();
            let multiple = grain.max(LARGEST_UNIT);
            (longest.unwrap_or(0), slot_len / leaders / multiple * multiple)
        } else {
            (request.input.len(), slot_len)
        };
        let count = len.div_ceil(piece).max(1);
        let segment = |turn: usize, lag: usize| {
            let index = turn.checked_sub(lag).filter(|&index| index < count)?;
            let range = index * piece..len.min((index + 1) * piece);
            let (stride, at) = (range.len().next_multiple_of(grain), index % 2 * slot_len);
            let slot = self.region.slice(at..at + if request.has_blocks() { leaders * stride } else { range.len() });
            Some(Segment { range, stride, slot })
        };
        let lease = request.lease;

        self.in_use = !provider.can_be_stopped();
        for turn in 0..count + 2 {
            let run = async {
                let Some(Segment { range, slot, .. }) = segment(turn, 1) else { return Ok(()) };
                if request.has_blocks() {
                    self.lens.iter_mut().enumerate().for_each(|(place, len)| *len = request.block(place, &range).len());
                }
                let direct = lease.map(|_| [request.input, request.output].map(|region| region.slice(range.clone())));
                let (input, data) = direct
                    .as_ref()
                    .map_or((None, &slot), |[input, output]| ((!input.is(output)).then_some(input), output));
                let Request { task, arithmetic, root, stamp, .. } = *request;
                tally.zero_copy_bytes.add(if lease.is_some() && (task == Task::Allreduce || root == own) {
                    range.len()
                } else {
                    0
                });
                provider.run(group, Job { task, arithmetic, root, data, input, lens: &self.lens, stamp, lease }).await
            };
            let convert = async {
                for (lag, packing) in [(2, false), (0, true)].into_iter().filter(|_| lease.is_none()) {
                    tally
                        .staged_bytes
                        .add(segment(turn, lag).map_or(0, |segment| request.convert(&segment, packing, own, leaders)));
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
        if self.in_use {
            tracing::warn!("leaking {} bytes of staging that a provider may still write", self.memory.len());
        } else {
            // SAFETY: this is the last use of the field.
            unsafe { ManuallyDrop::drop(&mut self.memory) }
        }
    }
}
