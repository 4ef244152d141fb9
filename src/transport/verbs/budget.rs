//! Sharing out a rank's locked memory among its queues.
//!
//! On mlx5 a send queue pins its depth times its longest work request, rounded up to a power of two.
//! A request takes 192 bytes and 16 for each entry. So the first peers, which are those of the
//! collectives' trees and rings, get wide queues, and later ones get queues of one page.

use std::io;
use std::sync::Arc;

use super::Pool;
use crate::memory::{Access, Cache, Registrar, page_size};
use crate::transport::Header;

/// A **fragment** is the payload that one entry of the receive queue has room for. A longer packet takes several.
/// Fragments are shorter than the longest only where locked memory is scarce and peers are many.
pub(super) const LONGEST_FRAGMENT: usize = 8 << 10;
const SHORTEST_FRAGMENT: usize = 512;
/// The most fragments in one packet.
pub(super) const LONGEST_CHAIN: usize = 8;
/// The short messages that each peer should be able to send to a rank which is late, before one has to be sent again.
const BURST: usize = 32;
/// Receives are posted again so many at a time.
pub(super) const BATCH: usize = 16;
const FEWEST_RECEIVES: usize = 128;
/// With no limit on locked memory, the receive queue may take this much, however many ranks share the port.
const AMPLE_RECEIVES: usize = 16 << 20;
/// The staging for this rank's own work requests. It is apart from the staging that is offered to peers, since an offered
/// slot comes back only when a peer acts.
pub(super) const OUTGOING_BLOCKS: usize = 64;
pub(super) const OUTGOING_BLOCK: usize = 16 << 10;
pub(super) const OFFERED_BLOCKS: usize = 48;
pub(super) const OFFERED_BLOCK: usize = 32 << 10;

/// What a send queue is asked to hold.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Shape {
    pub depth: usize,
    pub entries: usize,
    pub inline: u32,
}

#[cfg(feature = "cli")]
impl Shape {
    pub fn pins(self) -> usize {
        (self.depth * (192 + 16 * self.entries).next_multiple_of(64)).next_power_of_two()
    }
}

/// It pins 128 KiB. Longer lists would make every request larger, for little gain.
pub(super) const WIDE: Shape = Shape { depth: 128, entries: 32, inline: 256 };
/// It pins 16 KiB.
const MIDDLING: Shape = Shape { depth: 23, ..WIDE };
/// It pins 4 KiB, and still takes the chain of the longest packet.
pub(super) const NARROW: Shape = Shape { depth: 12, entries: 8, inline: 124 };

/// What is shared out where the limit is higher, or there is none.
const AMPLE: usize = 256 << 20;
/// The reserve is given up in pieces of this size.
const PIECE: usize = 128 << 10;
/// A queue pair also has a doorbell record, on a page that it shares.
pub(super) const DOORBELL: usize = 64;

/// How many links a rank may open side by side. Each needs 4 MiB to be worth it, though two can share less.
pub(crate) fn most_links(limit: Option<usize>) -> usize {
    limit.map_or(usize::MAX, |limit| (limit / (4 << 20)).max(2))
}

/// The memory of one receive. Its last byte is padding that no packet reaches.
pub(super) fn receive_slot(fragment: usize) -> usize {
    (Header::LONG + fragment + 1).next_multiple_of(64)
}

pub(crate) struct Budget {
    limit: usize,
    /// How many links share what one would have for staging.
    sharers: usize,
    /// How many wide and middling queues there are.
    pairs: [usize; 2],
    /// Memory that is locked only so that users' buffers, and other libraries, leave room for narrow queues.
    reserve: Vec<Pool>,
    is_drawn_on: bool,
}

impl Budget {
    /// For one of a rank's `links`.
    pub fn new(limit: Option<usize>, links: usize) -> Self {
        let limit = limit.unwrap_or(AMPLE).min(AMPLE);
        let parts = if limit < AMPLE { links } else { 1 };
        // Half of a pool is the least that holds the slots of one transfer.
        Self { limit: limit / parts, sharers: parts.min(2), pairs: [0; 2], reserve: Vec::new(), is_drawn_on: false }
    }

    pub fn share_of(&self, blocks: usize) -> usize {
        blocks / self.sharers
    }

    /// The receives that so many peers could fill with a burst each, and the bytes of fragments that there is memory for.
    /// That is an eighth of the limit, which the device's `users` share as far as it is ample.
    fn receiving(&self, peers: usize, users: usize) -> (usize, usize) {
        let memory = (self.limit / 8).min(AMPLE_RECEIVES.max(AMPLE / 8 / users));
        ((BURST * peers + BATCH).clamp(FEWEST_RECEIVES, 4095), memory.max(FEWEST_RECEIVES * LONGEST_FRAGMENT))
    }

    /// The longest fragment that leaves room for those bursts. All ranks have to use the least that any comes to.
    pub fn fragment(&self, peers: usize, users: usize) -> usize {
        let (wanted, memory) = self.receiving(peers, users);
        let shortest = if self.limit < AMPLE { SHORTEST_FRAGMENT } else { LONGEST_FRAGMENT };
        (1 << (memory / wanted).ilog2()).clamp(shortest, LONGEST_FRAGMENT)
    }

    /// The depth of the shared receive queue.
    pub fn receives(&self, peers: usize, users: usize, fragment: usize) -> usize {
        let (wanted, memory) = self.receiving(peers, users);
        // A queue of a power of two would pin twice as much, since the provider keeps one entry to itself.
        wanted.min((memory / fragment - 1).max(FEWEST_RECEIVES))
    }

    /// Wide queues get a quarter of the limit, and middling ones an eighth.
    fn most_pairs(&self) -> [usize; 2] {
        [self.limit / (4 * (128 << 10)), self.limit / (8 * (16 << 10))]
    }

    /// The most sends that can be left with no signalled one behind them. They keep their room in the completion queue.
    pub fn stragglers(&self, peers: usize) -> usize {
        let [wide, middling] = self.most_pairs().map(|most| most.min(peers));
        wide * (WIDE.depth / 8) + middling * (MIDDLING.depth / 8)
    }

    /// Whether the memory for further queue pairs is nearly used up.
    pub fn is_tight(&self) -> bool {
        self.is_drawn_on && self.reserve.is_empty()
    }

    /// Notes that a queue pair is on its way out.
    pub(super) fn release(&mut self, shape: Shape) {
        (0..2).filter(|&width| shape == [WIDE, MIDDLING][width]).for_each(|width| self.pairs[width] -= 1);
    }

    /// Sets aside what there is of a narrow queue for each peer.
    pub fn set_aside(&mut self, peers: usize, registrar: &Arc<dyn Registrar>) {
        let wanted = if self.limit < AMPLE { (peers * (page_size() + DOORBELL)).min(self.limit / 2) } else { 0 };
        let pieces =
            (0..wanted).step_by(PIECE).map(|at| Pool::new(registrar, 1, PIECE.min(wanted - at), Access::Local));
        self.reserve = pieces.map_while(Result::ok).collect();
    }

    /// Makes a queue pair as wide as its turn allows and the kernel grants.
    pub(super) fn make<T>(&mut self, cache: &Cache, create: impl Fn(Shape) -> io::Result<T>) -> io::Result<T> {
        let mut widths = (0..2).filter(|&width| self.pairs[width] < self.most_pairs()[width] && !self.is_drawn_on);
        let wider = widths.find_map(|width| Some((cache.making_room(|| create([WIDE, MIDDLING][width])).ok()?, width)));
        let wider = wider.map(|(made, width)| (made, self.pairs[width] += 1).0);
        let mut outcome = wider.map_or_else(|| cache.making_room(|| create(NARROW)), Ok);
        while outcome.is_err() && self.reserve.pop().is_some() {
            (self.is_drawn_on, outcome) = (true, create(NARROW));
        }
        outcome
    }
}
