//! One leader's part in a communicator's stream of packets. It has no I/O: it takes packets and words, and leaves words to send.
//!
//! The leaders number the packets of all their bcasts alike. Each keeps the latest in a **window**, and so can repair any of
//! them for another. A root may send a packet only once every leader has finished with the one a window before it. That
//! **floor** is found late, in steps of a quarter of a window: marks go up a fixed tree, and their least comes down it.

use std::collections::VecDeque;
use std::ops::Range;

use borsh::{BorshDeserialize, BorshSerialize};
use bytemuck::{Pod, Zeroable};

/// The children of a leader in the tree of marks.
const RADIX: usize = 4;
const STEPS: u64 = 4;
/// A fabric that forwards the group is taken never to lose more packets in a row than this.
const LONGEST_BURST_OF_LOSS: u64 = 64;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Header {
    /// Other jobs and communicators may share the group, but not the token.
    pub token: u64,
    pub number: u64,
    /// The stamp of the root's call.
    pub digest: u64,
    pub signature: u64,
}

pub(super) const HEADER: usize = size_of::<Header>();

/// What leaders tell each other over their reliable connections.
#[derive(Clone, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub(super) enum Word {
    /// The sender lacks these packets, and wants each as soon as the receiver has it.
    Ask(Range<u64>),
    Repair(Vec<u8>),
    /// The sender and all below it have finished with the packets before this one. One of them may be deaf to multicast.
    Mark {
        number: u64,
        is_deaf: bool,
    },
    /// All leaders have finished with the packets before this one. No call that starts at `stop` or later uses multicast.
    Floor {
        number: u64,
        stop: u64,
    },
    /// A leader has closed the communicator, and waits for the floor to reach its last packet.
    Urge,
    /// A leader has gone, so the floor will rise no more.
    Release,
}

/// Leaders are named by their places.
pub(super) struct Stream {
    token: u64,
    place: usize,
    /// Each packet with its number, at the place that the number gives.
    window: Vec<(u64, Vec<u8>)>,
    /// The first packet that this leader has neither sent nor delivered.
    pub next: u64,
    floor: u64,
    stop: u64,
    /// Each child in the tree, with its latest mark, and the latest mark that this leader has passed on.
    children: Vec<(usize, u64)>,
    reported: u64,
    /// One past the latest packet that has been sent here, or has come by multicast.
    heard: u64,
    /// How many packets beyond that have come as repairs since.
    unheard: u64,
    is_deaf: bool,
    /// The packets before this one have come or have been asked for.
    asked: u64,
    /// What others have asked for.
    wishes: Vec<(usize, Range<u64>)>,
    pub outbox: VecDeque<(usize, Word)>,
    /// Whether this leader will make no more calls.
    pub is_closed: bool,
    pub is_urged: bool,
    is_released: bool,
}

impl Stream {
    /// `depth` is how many packets every leader's device can hold, which is the most that may be under way.
    pub fn new(token: u64, place: usize, leaders: usize, depth: usize) -> Self {
        let (next, floor, reported, heard, unheard, asked) = Default::default();
        let (is_deaf, is_closed, is_urged, is_released, wishes, outbox) = Default::default();
        let window = vec![(u64::MAX, Vec::new()); (depth - depth % STEPS as usize).max(STEPS as usize)];
        let children = (RADIX * place + 1..leaders).take(RADIX).map(|child| (child, 0)).collect();
        Self {
            token,
            place,
            window,
            next,
            floor,
            stop: u64::MAX,
            children,
            reported,
            heard,
            unheard,
            is_deaf,
            asked,
            wishes,
            outbox,
            is_closed,
            is_urged,
            is_released,
        }
    }

    fn width(&self) -> u64 {
        self.window.len() as u64
    }

    fn parent(&self) -> Option<usize> {
        self.place.checked_sub(1).map(|before| before / RADIX)
    }

    pub fn neighbours(&self) -> Vec<usize> {
        self.children.iter().map(|child| child.0).chain(self.parent()).collect()
    }

    /// The neighbour that holds the floor down, unless the window has room for the next packet.
    pub fn laggard(&self) -> Option<usize> {
        let child =
            self.children.iter().min_by_key(|child| child.1).filter(|child| child.1 + self.width() <= self.next);
        child.map(|child| child.0).or(self.parent()).filter(|_| self.next >= self.floor + self.width())
    }

    /// Whether the window has room for the next packet. Only then is it known whether multicast [has stopped](Self::has_stopped).
    pub fn has_room(&self) -> bool {
        self.next < self.floor + self.width()
    }

    /// Whether the latest packet has come by multicast.
    pub fn is_hearing(&self) -> bool {
        self.unheard == 0
    }

    pub fn has_stopped(&self) -> bool {
        self.next >= self.stop
    }

    /// A packet with its header, if this leader has it.
    pub fn packet(&self, number: u64) -> Option<&[u8]> {
        let (kept, packet) = &self.window[(number % self.width()) as usize];
        (*kept == number).then_some(packet)
    }

    /// The root's next packet, which `fill` gives its payload unless it has been made already.
    pub fn make_next(&mut self, (digest, signature): (u64, u64), len: usize, fill: impl FnOnce(&mut [u8])) -> &[u8] {
        let (header, place) =
            (Header { token: self.token, number: self.next, digest, signature }, self.next % self.width());
        let ((number, packet), header) = (&mut self.window[place as usize], bytemuck::bytes_of(&header));
        // A leader that wrongly takes itself for the root may have put its own packet there.
        if *number != self.next || packet[..HEADER] != *header {
            packet.resize(HEADER + len, 0);
            packet[..HEADER].copy_from_slice(header);
            fill(&mut packet[HEADER..]);
            (*number, self.heard) = (self.next, self.heard.max(self.next + 1));
        }
        packet
    }

    /// Keeps a packet if it is one of this stream's that has yet to be delivered.
    pub fn take_packet(&mut self, packet: &[u8], is_repair: bool) {
        let Some(header) = packet.get(..HEADER).map(bytemuck::pod_read_unaligned::<Header>) else { return };
        let (number, width) = (header.number, self.width());
        if header.token != self.token || number >= self.next + width {
            return;
        }
        let is_new = number >= self.next && self.packet(number).is_none();
        if number >= self.heard && !is_repair {
            (self.heard, self.unheard) = (number + 1, 0);
        } else if number >= self.heard && is_new {
            self.unheard += 1;
            // A device that has overflowed loses at most a window.
            self.is_deaf |= self.unheard > width.max(LONGEST_BURST_OF_LOSS);
        }
        if is_new {
            let (kept, bytes) = &mut self.window[(number % width) as usize];
            *kept = number;
            packet.clone_into(bytes);
        }
    }

    /// Asks `helper` for what is missing of a call that ends before `end`. A packet is missing once a later one has come.
    /// If none `is_coming`, the next is missing too, and twice as many for each that then comes as a repair.
    pub fn ask(&mut self, helper: usize, end: u64, is_coming: bool) {
        let guessed = if is_coming && self.unheard == 0 { 0 } else { self.next + (1 << self.unheard.min(32)) };
        let until = self.heard.max(guessed.min(self.floor + self.width())).min(end);
        for number in self.asked.max(self.next)..until {
            match (self.packet(number).is_none(), self.outbox.back_mut()) {
                (true, Some((to, Word::Ask(range)))) if *to == helper && range.end == number => range.end += 1,
                (true, _) => self.outbox.push_back((helper, Word::Ask(number..number + 1))),
                (false, _) => {}
            }
        }
        self.asked = self.asked.max(until);
    }

    pub fn hear(&mut self, from: usize, word: Word) {
        match word {
            Word::Ask(range) => self.wishes.push((from, range)),
            Word::Repair(packet) => self.take_packet(&packet, true),
            Word::Mark { number, is_deaf } => {
                self.children.iter_mut().filter(|child| child.0 == from).for_each(|child| child.1 = number);
                self.is_deaf |= is_deaf;
            }
            Word::Floor { number, stop } => self.raise_floor(number, stop),
            Word::Urge if !std::mem::replace(&mut self.is_urged, true) => self.flood(Word::Urge),
            Word::Urge => {}
            Word::Release => self.release(),
        }
    }

    fn raise_floor(&mut self, number: u64, stop: u64) {
        (self.floor, self.stop) = (number, stop);
        self.outbox.extend(self.children.iter().map(|child| (child.0, Word::Floor { number, stop })));
    }

    fn flood(&mut self, word: Word) {
        self.outbox.extend(self.neighbours().into_iter().map(|neighbour| (neighbour, word.clone())));
    }

    /// Notes that this leader will make no more calls, and has every leader report each packet at once from now on.
    pub fn close(&mut self) {
        self.is_closed = true;
        if !std::mem::replace(&mut self.is_urged, true) && self.is_needed() {
            self.flood(Word::Urge);
        }
    }

    /// Has every leader give up waiting for the floor.
    pub fn release(&mut self) {
        if !std::mem::replace(&mut self.is_released, true) {
            self.flood(Word::Release);
        }
    }

    /// Whether another leader may yet want one of the packets that are kept here.
    pub fn is_needed(&self) -> bool {
        self.floor < self.next && !self.is_released
    }

    /// The mark of this leader and of all below it.
    fn mark(&self) -> u64 {
        let own = self.next - if self.is_urged { 0 } else { self.next % (self.width() / STEPS) };
        self.children.iter().map(|child| child.1).fold(own, u64::min)
    }

    /// Whether [`plan_words`](Self::plan_words) may have anything to do, or words wait to be sent.
    pub fn has_chores(&self) -> bool {
        !(self.wishes.is_empty() && self.outbox.is_empty()) || self.mark() > self.reported
    }

    /// Puts the marks and the repairs that are due in the outbox.
    pub fn plan_words(&mut self) {
        let (number, is_deaf) = (self.mark(), self.is_deaf);
        if number > std::mem::replace(&mut self.reported, number) {
            match self.parent() {
                Some(parent) => self.outbox.push_back((parent, Word::Mark { number, is_deaf })),
                // No leader gets past the old window without hearing this.
                None => {
                    self.raise_floor(number, if is_deaf { self.stop.min(self.floor + self.width()) } else { self.stop })
                }
            }
        }
        let mut wishes = std::mem::take(&mut self.wishes);
        wishes.retain_mut(|(asker, range)| {
            range.start = range.start.max(self.floor);
            while let Some(packet) = self.packet(range.start).filter(|_| !range.is_empty()) {
                self.outbox.push_back((*asker, Word::Repair(packet.into())));
                range.start += 1;
            }
            !range.is_empty()
        });
        self.wishes = wishes;
    }
}
