//! Paths between two ranks in virtual time. Each has a rate, a delay and a bounded queue.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::memory::{Access, Registrar, Registration};
use crate::transport::control::Event;
use crate::transport::*;

const PACKET: usize = 4096;

#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    /// Bytes a second, and what the link says that they are.
    pub rate: f64,
    pub claimed: f64,
    pub delay: Duration,
    /// The bytes that it takes before it is full.
    pub queue: usize,
}

/// A copy between a local and a remote address, each with its key.
struct Move {
    local: (usize, u32),
    remote: (usize, u32),
    len: usize,
}

enum Item {
    Packet { header: Header, payload: Vec<u8>, rest: usize },
    More(Vec<u8>),
    Moves { reading: bool, moves: Vec<Move>, mark: Option<u32>, hold: Hold },
    Written(u32),
    Completed(Hold),
}

/// One direction of a path.
#[derive(Default)]
struct Lane {
    /// With their lengths and times of arrival.
    under_way: VecDeque<(Item, usize, Duration)>,
    free_at: Duration,
    held: usize,
    carried: usize,
    /// What the rank at its start has yet to poll.
    inbox: VecDeque<Item>,
}

#[derive(Default)]
pub(super) struct Network {
    pub now: Duration,
    pub shapes: Vec<Shape>,
    /// By path, and by the rank that sends.
    lanes: Vec<[Lane; 2]>,
    /// The rank, path and addresses of each key.
    keys: HashMap<u32, (usize, usize, Range<usize>)>,
    last_key: u32,
}

impl Network {
    pub fn new(shapes: &[Shape]) -> Arc<Mutex<Self>> {
        let lanes = shapes.iter().map(|_| Default::default()).collect();
        Arc::new(Mutex::new(Self { shapes: shapes.to_vec(), lanes, ..Self::default() }))
    }

    /// The bytes that each path has carried, both ways.
    pub fn carried(&self) -> Vec<usize> {
        self.lanes.iter().map(|[out, back]| out.carried + back.carried).collect()
    }

    pub fn pass(&mut self, time: Duration) {
        self.now += time;
        for (path, rank) in (0..self.lanes.len()).flat_map(|path| [(path, 0), (path, 1)]) {
            while self.lanes[path][rank].under_way.front().is_some_and(|next| next.2 <= self.now) {
                let (item, len, _) = self.lanes[path][rank].under_way.pop_front().unwrap();
                self.lanes[path][rank].held -= len;
                let Item::Moves { reading, moves, mark, hold } = item else {
                    self.lanes[path][1 - rank].inbox.push_back(item);
                    continue;
                };
                for Move { local, remote, len } in moves {
                    let (local, remote) = (self.check(rank, path, local, len), self.check(1 - rank, path, remote, len));
                    let (from, to) = if reading { (remote, local) } else { (local, remote) };
                    // SAFETY: both lie in memory that is still registered.
                    unsafe { std::ptr::copy_nonoverlapping(from, to, len) };
                }
                self.lanes[path][1 - rank].inbox.extend(mark.map(Item::Written));
                self.lanes[path][rank].inbox.push_back(Item::Completed(hold));
            }
        }
    }

    fn check(&self, rank: usize, path: usize, (address, key): (usize, u32), len: usize) -> *mut u8 {
        let (owner, link, addresses) = &self.keys[&key];
        assert!((*owner, *link) == (rank, path) && addresses.start <= address && address + len <= addresses.end);
        std::ptr::with_exposed_provenance_mut(address)
    }
}

/// A rank's end of a path.
#[derive(Clone)]
pub(super) struct End {
    pub network: Arc<Mutex<Network>>,
    pub rank: usize,
    pub path: usize,
}

impl End {
    fn with<R>(&self, work: impl FnOnce(&mut Lane, Shape, Duration) -> R) -> R {
        let Network { lanes, shapes, now, .. } = &mut *self.network.lock();
        work(&mut lanes[self.path][self.rank], shapes[self.path], *now)
    }

    fn room(&self) -> usize {
        self.with(|lane, shape, _| shape.queue.saturating_sub(lane.held))
    }

    fn push(&self, item: Item, len: usize) {
        self.with(|lane, shape, now| {
            lane.free_at = lane.free_at.max(now) + Duration::from_secs_f64(len as f64 / shape.rate);
            (lane.held, lane.carried) = (lane.held + len, lane.carried + len);
            lane.under_way.push_back((item, len, lane.free_at + shape.delay));
        })
    }
}

struct Key(End, u32);

impl Registrar for End {
    fn register(self: Arc<Self>, addresses: Range<usize>, _: Access) -> Result<Arc<dyn Registration>> {
        let Network { keys, last_key, .. } = &mut *self.network.lock();
        *last_key += 1;
        keys.insert(*last_key, (self.rank, self.path, addresses));
        Ok(Arc::new(Key(End::clone(&self), *last_key)))
    }
}

impl Registration for Key {
    fn local_key(&self) -> u32 {
        self.1
    }

    fn remote_key(&self) -> u32 {
        self.1
    }
}

impl Drop for Key {
    fn drop(&mut self) {
        self.0.network.lock().keys.remove(&self.1);
    }
}

pub(super) struct FakeLink {
    end: End,
    /// A link that moves memory has two pools. Any other takes long packets bit by bit.
    pools: Option<[Staging; 2]>,
    /// Of the packet that has been started.
    rest: usize,
}

impl FakeLink {
    pub fn new(end: End, moves_memory: bool) -> Self {
        let registrar: Arc<dyn Registrar> = Arc::new(end.clone());
        let pool = || Staging::new(&registrar, 48, 32 << 10, Access::Write).unwrap();
        Self { pools: moves_memory.then(|| [pool(), pool()]), end, rest: 0 }
    }

    fn take(&mut self, Stretch { region, range, .. }: Stretch, most: usize) -> Vec<u8> {
        let mut bytes = vec![0; range.len().min(most)];
        region.pack(range.start, &mut bytes);
        self.rest = range.len() - bytes.len();
        bytes
    }
}

impl Link for FakeLink {
    fn abilities(&self) -> Abilities {
        let (moves_memory, rate) = (self.pools.is_some(), self.end.with(|_, shape, _| shape.claimed));
        let longest = if moves_memory { PACKET } else { 1 << 30 };
        Abilities { whole: PACKET, at_once: PACKET, longest, takes_runs: false, moves_memory, rate }
    }

    fn try_send(&mut self, _: usize, header: &Header, len: usize, fill: Fill) -> Result<bool> {
        assert!(len <= PACKET);
        let has_room = self.rest == 0 && self.end.room() > 0;
        if has_room {
            let mut payload = vec![0; len];
            fill(&mut payload);
            self.end.push(Item::Packet { header: *header, payload, rest: 0 }, size_of::<Header>() + len);
        }
        Ok(has_room)
    }

    fn start(&mut self, _: usize, header: &Header, stretch: Stretch) -> Result<Option<usize>> {
        assert!(stretch.range.len() <= self.abilities().longest);
        if self.rest > 0 || self.end.room() == 0 {
            return Ok(None);
        }
        let payload = self.take(stretch, self.end.room().max(PACKET));
        let len = payload.len();
        self.end.push(Item::Packet { header: *header, payload, rest: self.rest }, size_of::<Header>() + len);
        Ok(Some(len))
    }

    fn go_on(&mut self, _: usize, rest: Stretch) -> Result<usize> {
        assert_eq!(rest.range.len(), self.rest);
        let bytes = self.take(rest, self.end.room());
        let len = bytes.len();
        (len > 0).then(|| self.end.push(Item::More(bytes), len));
        Ok(len)
    }

    fn backlog(&mut self, _: usize) -> Option<usize> {
        Some(if self.pools.is_some() { 0 } else { self.end.with(|lane, _, _| lane.held) + self.rest })
    }

    fn poll(&mut self, report: &mut dyn FnMut(Arrival)) -> Result<bool> {
        let (inbox, peer) = (self.end.with(|lane, _, _| std::mem::take(&mut lane.inbox)), 1 - self.end.rank);
        let any = !inbox.is_empty();
        for item in inbox {
            match item {
                Item::Packet { header, payload, rest } => {
                    report(Arrival::Packet { peer, header, payload: &payload, rest })
                }
                Item::More(payload) => report(Arrival::More { peer, payload: &payload }),
                Item::Written(mark) => report(Arrival::Written { peer, mark }),
                Item::Completed(Hold::Token(token)) => report(Arrival::Moved { token }),
                Item::Completed(Hold::Slot(slot)) => self.outgoing().give(slot),
                Item::Completed(Hold::Nothing) | Item::Moves { .. } => {}
            }
        }
        Ok(any)
    }

    fn hear(&mut self, _: Event) -> Result<()> {
        unreachable!("the paths are connected from the start")
    }

    fn remote(&mut self) -> Option<&mut dyn RemoteMemory> {
        self.pools.is_some().then_some(self)
    }
}

impl RemoteMemory for FakeLink {
    fn can_read(&self) -> bool {
        true
    }

    fn room(&mut self, _: usize, _: bool) -> Result<Room> {
        Ok(Room { requests: if self.end.room() > 0 { 8 } else { 0 }, max_sge: 4, max_message: 100_000 })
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

    unsafe fn post(
        &mut self,
        peer: usize,
        reading: bool,
        chain: &mut Chain,
        mark: Option<u32>,
        hold: Hold,
    ) -> Result<()> {
        let (room, mut moves) = (RemoteMemory::room(self, peer, reading)?, Vec::new());
        assert!(chain.requests.len() <= room.requests);
        for WorkRequest { address, key, entries } in &chain.requests {
            let mut done = 0;
            for entry in &chain.list[entries.clone()] {
                let (local, len) = ((entry.addr as usize, entry.lkey), entry.length as usize);
                moves.push(Move { local, remote: (*address as usize + done, *key), len });
                done += len;
            }
            assert!(entries.len() <= room.max_sge && done <= room.max_message);
        }
        let len = moves.iter().map(|each| each.len).sum();
        self.end.push(Item::Moves { reading, moves, mark, hold }, len);
        Ok(())
    }

    fn sever(&mut self, _: usize, error: Error) {
        panic!("no path fails here: {error}")
    }
}
