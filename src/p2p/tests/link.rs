//! A link over one of the [network](super::network)'s paths.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::network::{End, Item};
use crate::datatype::Region;
use crate::error::Result;
use crate::memory::{Access, Registrar};
use crate::p2p::Supervisor;
use crate::transport::control::{Event, Notice, Subject};
use crate::transport::*;

const PACKET: usize = 4096;

/// What the links of a pair can do beside carrying packets.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Links {
    /// They take a long packet bit by bit, as TCP does.
    Streams,
    /// They read and write a peer's memory, as verbs does.
    Memory,
    /// They lend memory, as a node's rings do.
    Lending { are_quickest: bool },
}

impl Links {
    pub fn moving_memory(moves_memory: bool) -> Self {
        if moves_memory { Self::Memory } else { Self::Streams }
    }
}

/// Something that has been sent. It has arrived once the peer's count is past `before`.
struct Record {
    before: u64,
    stream: Vec<u8>,
    is_marked: bool,
    hold: Option<Hold>,
}

pub(super) struct FakeLink {
    end: End,
    kind: Links,
    /// A link that moves memory has two pools.
    pools: Option<[Staging; 2]>,
    /// Of the packet that has been started.
    rest: usize,
    /// The packets, parts of them and marks that have gone and come, and the items that have been acknowledged.
    sent: u64,
    received: u64,
    acknowledged: u64,
    records: VecDeque<Record>,
}

impl FakeLink {
    pub fn new(end: End, kind: Links) -> Self {
        let registrar: Arc<dyn Registrar> = Arc::new(end.clone());
        let pool = || Staging::new(&registrar, 48, 32 << 10, Access::Write).unwrap();
        let (pools, records) = ((kind == Links::Memory).then(|| [pool(), pool()]), VecDeque::new());
        Self { pools, end, kind, rest: 0, sent: 0, received: 0, acknowledged: 0, records }
    }

    fn room(&self) -> usize {
        self.end.with(|lane, shape, _| {
            assert!(!lane.is_silenced, "a path is used that has been given up");
            shape.queue.saturating_sub(lane.held)
        })
    }

    fn push(&mut self, item: Item, len: usize, hold: Option<Hold>) {
        let framed = Header::framed;
        let (stream, is_marked) = match (&item, &hold) {
            (Item::Packet { header, payload, rest }, _) => (framed(header, payload.len() + rest, payload), false),
            (Item::More(bytes), _) => (bytes.clone(), false),
            (Item::Writes(writes, mark), Some(Hold::Slot { header, .. })) => {
                (framed(header, len, &Vec::from_iter(writes.iter().flat_map(|write| write.1.clone()))), mark.is_some())
            }
            _ => (Vec::new(), matches!(item, Item::Writes(_, Some(_)))),
        };
        let before = self.sent;
        self.sent += u64::from(hold.is_none() || is_marked);
        self.records.push_back(Record { before, stream, is_marked, hold });
        self.end.with(|lane, shape, now| (!lane.has_failed).then(|| lane.push(item, len, shape, now)));
    }

    fn take(&mut self, Stretch { region, range, .. }: Stretch, most: usize) -> Vec<u8> {
        let mut bytes = vec![0; range.len().min(most)];
        region.pack(range.start, &mut bytes);
        self.rest = range.len() - bytes.len();
        bytes
    }

    fn renew(&mut self, attempt: Attempt) {
        (self.rest, self.sent, self.received, self.records) = Default::default();
        self.end.with(|lane, _, _| lane.renew(attempt));
    }
}

impl Link for FakeLink {
    fn abilities(&self) -> Abilities {
        let (moves_memory, rate) = (self.pools.is_some(), self.end.with(|_, shape, _| shape.claimed));
        let longest = if self.kind == Links::Streams { 1 << 30 } else { PACKET };
        Abilities {
            whole: PACKET,
            at_once: PACKET,
            longest,
            eager: longest,
            takes_runs: false,
            moves_memory,
            rate,
            spinning: Default::default(),
        }
    }

    fn try_send(&mut self, _: usize, header: &Header, len: usize, fill: Fill) -> Result<bool> {
        assert!(len <= PACKET);
        let has_room = self.rest == 0 && Self::room(self) > 0;
        if has_room {
            let mut payload = vec![0; len];
            fill(&mut payload);
            self.push(Item::Packet { header: *header, payload, rest: 0 }, header.size() + len, None);
        }
        Ok(has_room)
    }

    fn start(&mut self, _: usize, header: &Header, stretch: Stretch) -> Result<Option<usize>> {
        assert!(stretch.range.len() <= self.abilities().longest);
        if self.rest > 0 || Self::room(self) == 0 {
            return Ok(None);
        }
        let payload = self.take(stretch, Self::room(self).max(PACKET));
        let len = payload.len();
        self.push(Item::Packet { header: *header, payload, rest: self.rest }, header.size() + len, None);
        Ok(Some(len))
    }

    fn go_on(&mut self, _: usize, rest: Stretch) -> Result<usize> {
        assert_eq!(rest.range.len(), self.rest);
        let bytes = self.take(rest, Self::room(self));
        let len = bytes.len();
        (len > 0).then(|| self.push(Item::More(bytes), len, None));
        Ok(len)
    }

    fn take_over(&mut self, _: usize, rest: Stretch) {
        let bytes = self.take(rest, usize::MAX);
        self.push(Item::More(bytes.clone()), bytes.len(), None);
    }

    fn backlog(&mut self, _: usize) -> Option<usize> {
        Some(if self.pools.is_some() { 0 } else { self.end.with(|lane, _, _| lane.held) + self.rest })
    }

    fn poll(&mut self, report: &mut dyn FnMut(Arrival)) -> Result<bool> {
        let (inbox, peer) = (self.end.with(|lane, _, _| std::mem::take(&mut lane.inbox)), 1 - self.end.rank);
        let any = !inbox.is_empty();
        for item in inbox {
            self.received += u64::from(!matches!(item, Item::Acknowledgement | Item::Broken));
            match item {
                Item::Packet { header, payload, rest } => {
                    report(Arrival::Packet { peer, header: &header, payload: &payload, rest })
                }
                Item::More(payload) => report(Arrival::More { peer, payload: &payload }),
                Item::Written(mark) => report(Arrival::Written { peer, mark }),
                Item::Broken => report(Arrival::Broken { peer, why: "a fault".into(), is_rejected: false }),
                Item::Acknowledgement => {
                    self.acknowledged += 1;
                    match self.records.pop_front().unwrap().hold {
                        Some(Hold::Token(token)) => report(Arrival::Moved { token }),
                        Some(Hold::Slot { slot, .. }) => self.outgoing().give(slot),
                        None => {}
                    }
                }
                Item::Writes(..) | Item::Reads(_) => unreachable!("the network carries them out"),
            }
        }
        Ok(any)
    }

    fn hear(&mut self, event: Event) -> Result<()> {
        self.renew(event.path().unwrap().2);
        Ok(())
    }

    fn remote(&mut self) -> Option<&mut dyn RemoteMemory> {
        self.pools.is_some().then_some(self)
    }

    fn loans(&mut self) -> Option<&mut dyn Loans> {
        matches!(self.kind, Links::Lending { .. }).then_some(self)
    }

    fn failover(&mut self) -> Option<&mut dyn Failover> {
        Some(self)
    }
}

/// A loan's first word is its address, and its second the count of recalls before it.
impl Loans for FakeLink {
    fn are_quickest(&self) -> bool {
        self.kind == Links::Lending { are_quickest: true }
    }

    fn lend(&mut self, _: usize, region: &Region) -> Option<Loan> {
        let (run, len) = region.run_at(0..region.len());
        let recalls = self.end.network.lock().recalls[self.end.rank];
        (len == region.len()).then(|| bytemuck::cast([run.expose_provenance() as u64, recalls, 0, 0, 0]))
    }

    fn recall(&mut self, _: usize) {
        self.end.network.lock().recalls[self.end.rank] += 1;
    }

    /// As on a real link, the bytes are copied first, and only then found to have been recalled.
    fn read(&mut self, peer: usize, loan: &Loan, to: &Region, range: Range<usize>) -> bool {
        let ([address, recalls, ..], network) = (bytemuck::cast::<_, [u64; 5]>(*loan), &mut self.end.network.lock());
        let from = std::ptr::with_exposed_provenance(address as usize + range.start);
        // SAFETY: a test keeps its buffers until it ends.
        to.unpack(range.start, unsafe { std::slice::from_raw_parts(from, range.len()) });
        network.read_from_loans += range.len();
        network.recalls[peer] == recalls
    }
}

impl Failover for FakeLink {
    fn port(&self) -> String {
        format!("fake{}", self.end.path)
    }

    fn is_connected(&self, _: usize) -> bool {
        unreachable!("it never lacks room")
    }

    fn headway(&mut self, _: usize) -> Option<u64> {
        (!self.records.is_empty()).then_some(self.acknowledged)
    }

    fn silence(&mut self, _: usize) -> bool {
        self.end.with(|lane, _, _| lane.silence());
        !self.records.is_empty()
    }

    fn close(&mut self, _: usize, report: &mut dyn FnMut(Arrival)) -> Remains {
        self.poll(report).unwrap();
        let mut kept = Vec::new();
        for Record { before, stream, is_marked, hold } in std::mem::take(&mut self.records) {
            kept.push((
                before,
                stream,
                if let Some(Hold::Token(token)) = hold { is_marked.then_some(token) } else { None },
            ));
            if let Some(Hold::Slot { slot, .. }) = hold {
                self.outgoing().give(slot);
            }
        }
        let missing = move |count| {
            kept.retain(|record| record.0 >= count);
            let marks = kept.iter().filter_map(|record| record.2).collect();
            Some(Missing { stream: kept.into_iter().flat_map(|record| record.1).collect(), marks })
        };
        Remains { count: std::mem::take(&mut self.received), unreported: Vec::new(), kept: Box::new(missing) }
    }

    fn connect(&mut self, peer: usize, attempt: Attempt) {
        self.renew(attempt);
        self.end.tell(peer, Notice::new(Subject::QueuePair, self.end.path as u64, attempt));
    }

    fn break_connection(&mut self, _: usize) {
        unreachable!("the network has its own faults")
    }
}

impl RemoteMemory for FakeLink {
    fn can_read(&self) -> bool {
        true
    }

    fn room(&mut self, _: usize, _: bool) -> Result<Room> {
        Ok(Room { requests: if Self::room(self) > 0 { 8 } else { 0 }, max_sge: 4, max_message: 100_000 })
    }

    fn offered(&mut self) -> &mut Staging {
        &mut self.pools.as_mut().unwrap()[0]
    }

    fn outgoing(&mut self) -> &mut Staging {
        &mut self.pools.as_mut().unwrap()[1]
    }

    fn slot_for(&mut self, _: usize, len: usize) -> Option<Staged> {
        self.outgoing().take(len)
    }

    unsafe fn post(&mut self, peer: usize, kind: Move, chain: &mut Chain, hold: Hold) {
        let (reading, mark) = (kind == Move::Read, kind.mark());
        let (room, mut moves) = (RemoteMemory::room(self, peer, reading).unwrap(), Vec::new());
        assert!(chain.requests.len() <= room.requests);
        for WorkRequest { address, key, entries } in &chain.requests {
            let mut done = 0;
            for entry in &chain.list[entries.clone()] {
                let (local, len) = ((entry.addr as usize, entry.lkey), entry.length as usize);
                moves.push((local, (*address as usize + done, *key), len));
                done += len;
            }
            assert!(entries.len() <= room.max_sge && done <= room.max_message);
        }
        let (len, End { network, rank, path }) = (moves.iter().map(|each| each.2).sum(), self.end.clone());
        // SAFETY: the memory is registered.
        let read =
            |place, len| unsafe { std::slice::from_raw_parts(network.lock().check(rank, path, place, len), len) };
        let item = match reading {
            true => Item::Reads(moves),
            false => {
                Item::Writes(moves.into_iter().map(|(local, to, len)| (to, read(local, len).into())).collect(), mark)
            }
        };
        self.push(item, len, Some(hold));
    }
}
