//! Paths between two ranks in virtual time. Each has a rate, a delay and a bounded queue, and can break in several ways.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use crossbeam::queue::SegQueue;
use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::memory::{Access, Registrar, Registration};
use crate::p2p::{Change, Supervisor};
use crate::transport::control::{Event, Notice};
use crate::transport::{Attempt, Header};

const CONTROL_DELAY: Duration = Duration::from_micros(60);

#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    /// Bytes a second, and what the link says that they are.
    pub rate: f64,
    pub claimed: f64,
    pub delay: Duration,
    /// The bytes that it takes before it is full.
    pub queue: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Fault {
    /// All that is under way is lost, acknowledgements too, and this rank hears of it.
    Reset(usize),
    /// This rank's end gives up, while what it has sent is still on its way.
    Late(usize),
    /// The path carries nothing more, and neither end is told.
    Cut,
    /// It carries nothing longer than this.
    Narrow(usize),
}

/// An address in a rank's memory, and its key.
pub(super) type Place = (usize, u32);

pub(super) enum Item {
    Packet {
        header: Header,
        payload: Vec<u8>,
        rest: usize,
    },
    More(Vec<u8>),
    /// Bytes for remote places, and the mark that follows them.
    Writes(Vec<(Place, Vec<u8>)>, Option<u32>),
    /// Local places, remote ones and lengths.
    Reads(Vec<(Place, Place, usize)>),
    Written(u32),
    /// The oldest item that has not been acknowledged has arrived.
    Acknowledgement,
    Broken,
}

fn pop_if<T>(queue: &mut VecDeque<T>, is_due: impl Fn(&T) -> bool) -> Option<T> {
    queue.front().is_some_and(is_due).then(|| queue.pop_front()).flatten()
}

/// One end of a path, and the direction that leaves it.
#[derive(Default)]
pub(super) struct Lane {
    pub attempt: Attempt,
    pub is_silenced: bool,
    /// Whether it sends nothing more on this attempt's connection.
    pub has_failed: bool,
    /// With their lengths and times of arrival.
    under_way: VecDeque<(Item, usize, Duration, Attempt)>,
    acknowledgements: VecDeque<Duration>,
    free_at: Duration,
    pub held: usize,
    carried: usize,
    /// What its rank has yet to poll.
    pub inbox: VecDeque<Item>,
}

impl Lane {
    pub fn push(&mut self, item: Item, len: usize, shape: Shape, now: Duration) {
        self.free_at = self.free_at.max(now) + Duration::from_secs_f64(len as f64 / shape.rate);
        (self.held, self.carried) = (self.held + len, self.carried + len);
        self.under_way.push_back((item, len, self.free_at + shape.delay, self.attempt));
    }

    pub fn renew(&mut self, attempt: Attempt) {
        *self = Self { attempt, carried: self.carried, ..Self::default() };
    }

    pub fn silence(&mut self) {
        self.is_silenced = true;
        self.fail(false);
    }

    fn fail(&mut self, is_told: bool) {
        (self.has_failed, self.acknowledgements) = (true, VecDeque::new());
        self.inbox.extend(is_told.then_some(Item::Broken));
    }
}

#[derive(Default)]
pub(super) struct Network {
    pub now: Duration,
    pub shapes: Vec<Shape>,
    /// By path, and by the rank that sends.
    lanes: Vec<[Lane; 2]>,
    /// The longest item that each path carries.
    longest: Vec<Option<usize>>,
    /// The rank, path and addresses of each key.
    keys: HashMap<u32, (usize, usize, Range<usize>)>,
    last_key: u32,
    /// The control channel: each notice under way, with its time of arrival and its receiver.
    notices: VecDeque<(Duration, usize, Notice)>,
    pub inboxes: [Arc<SegQueue<Event>>; 2],
    /// What rank 0 has been told of its paths, and why it has given up.
    pub changes: Vec<(String, Change)>,
    pub verdict: Option<String>,
    /// How often each rank has recalled its loans, and the bytes that have been read from loans.
    pub recalls: [u64; 2],
    pub read_from_loans: usize,
}

impl Network {
    pub fn new(shapes: &[Shape]) -> Arc<Mutex<Self>> {
        let (lanes, longest) = shapes.iter().map(|_| (Default::default(), Some(usize::MAX))).unzip();
        Arc::new(Mutex::new(Self { shapes: shapes.to_vec(), lanes, longest, ..Self::default() }))
    }

    /// The bytes that each path has carried, both ways.
    pub fn carried(&self) -> Vec<usize> {
        self.lanes.iter().map(|[out, back]| out.carried + back.carried).collect()
    }

    pub fn cause(&mut self, path: usize, fault: Fault) {
        let lanes = &mut self.lanes[path];
        match fault {
            Fault::Reset(told) => lanes.iter_mut().enumerate().for_each(|(rank, lane)| {
                lane.under_way.clear();
                lane.fail(rank == told);
            }),
            Fault::Late(rank) => lanes[rank].fail(true),
            Fault::Cut => self.longest[path] = None,
            Fault::Narrow(longest) => self.longest[path] = Some(longest),
        }
    }

    pub fn mend(&mut self, path: usize) {
        self.longest[path] = Some(usize::MAX);
    }

    pub fn pass(&mut self, time: Duration) {
        self.now += time;
        while let Some((_, to, notice)) = pop_if(&mut self.notices, |next| next.0 <= self.now) {
            self.inboxes[to].push(Event::Notice { from: 1 - to, notice, descriptor: None });
        }
        for (path, rank) in (0..self.lanes.len()).flat_map(|path| [(path, 0), (path, 1)]) {
            let Some(longest) = self.longest[path] else { continue };
            let (now, listening) = (self.now, self.lanes[path][1 - rank].attempt);
            let is_due =
                |next: &(Item, usize, Duration, Attempt)| next.1 <= longest && next.2 <= now && next.3 <= listening;
            while let Some((item, len, _, attempt)) = pop_if(&mut self.lanes[path][rank].under_way, is_due) {
                self.lanes[path][rank].held -= len;
                if attempt == listening && !self.lanes[path][1 - rank].is_silenced {
                    self.deliver(path, rank, item);
                }
            }
            let lane = &mut self.lanes[path][rank];
            while pop_if(&mut lane.acknowledgements, |due| *due <= now).is_some() {
                lane.inbox.push_back(Item::Acknowledgement);
            }
        }
    }

    fn deliver(&mut self, path: usize, rank: usize, item: Item) {
        let is_awaited = !self.lanes[path][rank].has_failed;
        let arrival = match item {
            Item::Writes(writes, mark) => {
                for (place, bytes) in writes {
                    // SAFETY: it lies in memory that is still registered.
                    unsafe { self.check(1 - rank, path, place, bytes.len()).copy_from(bytes.as_ptr(), bytes.len()) };
                }
                mark.map(Item::Written)
            }
            Item::Reads(reads) => {
                for (local, remote, len) in reads.into_iter().filter(|_| is_awaited) {
                    // SAFETY: both lie in memory that is still registered.
                    unsafe {
                        self.check(rank, path, local, len).copy_from(self.check(1 - rank, path, remote, len), len)
                    };
                }
                None
            }
            packet => Some(packet),
        };
        self.lanes[path][1 - rank].inbox.extend(arrival);
        self.lanes[path][rank].acknowledgements.extend(is_awaited.then_some(self.now + self.shapes[path].delay / 2));
    }

    pub fn check(&self, rank: usize, path: usize, (address, key): Place, len: usize) -> *mut u8 {
        let (owner, link, addresses) = &self.keys[&key];
        assert!((*owner, *link) == (rank, path) && addresses.start <= address && address + len <= addresses.end);
        std::ptr::with_exposed_provenance_mut(address)
    }
}

/// A rank's end of a path. That of path 0 also stands for its end of the control channel.
#[derive(Clone)]
pub(super) struct End {
    pub network: Arc<Mutex<Network>>,
    pub rank: usize,
    pub path: usize,
}

impl End {
    pub fn with<R>(&self, work: impl FnOnce(&mut Lane, Shape, Duration) -> R) -> R {
        let Network { lanes, shapes, now, .. } = &mut *self.network.lock();
        work(&mut lanes[self.path][self.rank], shapes[self.path], *now)
    }
}

impl Supervisor for End {
    fn tell(&self, peer: usize, notice: Notice) {
        let network = &mut *self.network.lock();
        network.notices.push_back((network.now + CONTROL_DELAY, peer, notice));
    }

    fn is_gone(&self, _: usize) -> bool {
        self.network.lock().verdict.is_some()
    }

    fn note_beat(&self, _: bool) {}

    fn note_port_down(&self) {
        unreachable!("no link says so")
    }

    fn note_change(&self, _: usize, port: &str, change: Change) {
        self.network.lock().changes.extend((self.rank == 0).then(|| (port.into(), change)));
    }

    fn give_up(&self, _: usize, _: usize, why: &str) {
        self.network.lock().verdict = Some(why.into());
    }

    fn note_ended(&self, peer: usize, error: &Error) {
        assert!(self.is_gone(peer), "{error}");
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
