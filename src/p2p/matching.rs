//! Pairs messages with receives, in the order in which each came.
//!
//! The oldest few of each kind are searched in turn, which allocates nothing. Those behind them are
//! indexed, so that the cost of a match hardly grows with their number.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use super::arrivals::Received;
use super::packet::Opening;
use super::{Envelope, Tag};
use crate::convertor::append;

/// The most of each kind that are searched in turn, and the most payload buffers kept for reuse.
const FEW: usize = 64;
/// Only a quarter of those buffers may be longer than this.
const SPARE_LEN: usize = 16 << 10;

/// A message that came before its receive.
pub(super) struct Unexpected {
    pub peer: usize,
    pub opening: Opening,
    pub payload: Vec<u8>,
    /// The bytes of its first packet that have yet to come.
    pub rest: usize,
}

/// What a receive takes: a context, and a source and a tag unless any will do. Only a user's tags pick messages.
/// It is two words, so that it stays in registers.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Pattern(u64, u64);

impl Pattern {
    /// The bits of the second word that have the tag, with a 1 above it. The rest have the source plus 1.
    const TAG: u64 = (1 << 33) - 1;

    #[inline]
    fn new(context: u64, peer: Option<usize>, tag: Option<u64>) -> Self {
        Self(context, peer.map_or(0, |it| (it as u64 + 1) << 33) | tag.map_or(0, |it| 1 << 32 | it & 0xffff_ffff))
    }

    #[inline]
    fn of(wanted: &Envelope) -> Self {
        let tag = if let Tag::Is(tag) | Tag::Exact(tag) = wanted.tag { Some(tag) } else { None };
        Self::new(wanted.context, wanted.peer, tag)
    }

    /// The four patterns that take a message.
    #[inline]
    fn taking(peer: usize, opening: &Opening) -> [Self; 4] {
        let Self(context, both) = Self::new(opening.context, Some(peer), Some(opening.tag));
        [Self(context, both), Self(context, both & !Self::TAG), Self(context, both & Self::TAG), Self(context, 0)]
    }

    #[inline]
    fn takes(self, peer: usize, opening: &Opening) -> bool {
        let [a, b, c, d] = Self::taking(peer, opening);
        self == a || self == b || self == c || self == d
    }

    /// Its entries in an index, oldest first.
    fn entries(self) -> std::ops::RangeInclusive<(Self, u64)> {
        (self, 0)..=(self, u64::MAX)
    }
}

/// A short queue whose entries are written straight into place, where a `VecDeque` would copy them and stall.
struct Line {
    entries: [(Pattern, usize); FEW],
    first: usize,
    len: usize,
}

impl Line {
    #[inline]
    fn at(&mut self, place: usize) -> &mut (Pattern, usize) {
        &mut self.entries[(self.first + place) % FEW]
    }

    #[inline]
    fn push(&mut self, pattern: Pattern, transfer: usize) {
        *self.at(self.len) = (pattern, transfer);
        self.len += 1;
    }

    /// Takes out the first that `is_wanted`, and gives its transfer.
    #[inline(always)]
    fn take(&mut self, is_wanted: impl Fn(&(Pattern, usize)) -> bool) -> Option<usize> {
        let found = (0..self.len).find(|&place| is_wanted(self.at(place)))?;
        let transfer = self.at(found).1;
        (0..found).rev().for_each(|place| *self.at(place + 1) = *self.at(place));
        (self.first, self.len) = ((self.first + 1) % FEW, self.len - 1);
        Some(transfer)
    }
}

pub(super) struct Matcher {
    /// Receives that wait for a message, with their transfers.
    posted: Line,
    /// Later ones by pattern and serial number, and those numbers by transfer.
    more_posted: BTreeMap<(Pattern, u64), usize>,
    serial_of: HashMap<usize, u64>,
    unexpected: VecDeque<Unexpected>,
    /// Later ones by serial number, and those numbers under each pattern that takes them.
    more_unexpected: BTreeMap<u64, Unexpected>,
    takers: BTreeSet<(Pattern, u64)>,
    serial: u64,
    spare: Vec<Vec<u8>>,
}

/// Whether a message comes early is a matter of timing, so the room for some is made at the start.
impl Default for Matcher {
    fn default() -> Self {
        let mut spare = Vec::with_capacity(FEW);
        spare.resize_with(FEW / 4, || Vec::with_capacity(SPARE_LEN));
        let posted = Line { entries: [(Pattern(0, 0), 0); FEW], first: 0, len: 0 };
        let unexpected = VecDeque::with_capacity(FEW);
        let (more_posted, serial_of, more_unexpected, takers) = Default::default();
        Self { posted, more_posted, serial_of, unexpected, more_unexpected, takers, serial: 0, spare }
    }
}

impl Matcher {
    /// The earliest message for a receive. If there is none, the receive is queued.
    #[inline(always)]
    pub fn post(&mut self, wanted: &Envelope, transfer: usize) -> Option<Unexpected> {
        let pattern = Pattern::of(wanted);
        if self.unexpected.is_empty() && self.takers.is_empty() && self.posted.len < FEW && self.more_posted.is_empty()
        {
            self.posted.push(pattern, transfer);
            return None;
        }
        self.search_or_post(pattern, transfer)
    }

    #[inline(never)]
    fn search_or_post(&mut self, pattern: Pattern, transfer: usize) -> Option<Unexpected> {
        if let found @ Some(_) = self.take(pattern) {
            return found;
        }
        if self.posted.len < FEW && self.more_posted.is_empty() {
            self.posted.push(pattern, transfer);
        } else {
            self.serial += 1;
            self.more_posted.insert((pattern, self.serial), transfer);
            self.serial_of.insert(transfer, self.serial);
        }
        None
    }

    #[inline(always)]
    fn take(&mut self, pattern: Pattern) -> Option<Unexpected> {
        let is_taken = |early: &Unexpected| pattern.takes(early.peer, &early.opening);
        // The oldest is the likeliest, and needs nothing moved.
        if self.unexpected.front().is_some_and(is_taken) {
            return self.unexpected.pop_front();
        }
        match self.unexpected.iter().position(is_taken) {
            Some(found) => self.unexpected.remove(found),
            None if self.takers.is_empty() => None,
            None => self.remove_later(self.takers.range(pattern.entries()).next()?.1),
        }
    }

    /// Gives the earliest message for a receive another context and tag.
    pub fn readdress(&mut self, wanted: &Envelope, context: u64, tag: u64) {
        if let Some(early) = self.take(Pattern::of(wanted)) {
            self.enqueue(Unexpected { opening: Opening { context, tag, ..early.opening }, ..early });
        }
    }

    /// The message that [`post`](Self::post) would give, which stays where it is.
    pub fn peek(&self, wanted: &Envelope) -> Option<&Unexpected> {
        let pattern = Pattern::of(wanted);
        let later = || self.more_unexpected.get(&self.takers.range(pattern.entries()).next()?.1);
        self.unexpected.iter().find(|early| pattern.takes(early.peer, &early.opening)).or_else(later)
    }

    fn remove_later(&mut self, serial: u64) -> Option<Unexpected> {
        let early = self.more_unexpected.remove(&serial)?;
        Pattern::taking(early.peer, &early.opening)
            .iter()
            .for_each(|&pattern| _ = self.takers.remove(&(pattern, serial)));
        Some(early)
    }

    /// Takes out the earliest receive for a message, and gives its transfer.
    #[inline]
    pub fn take_receive(&mut self, peer: usize, opening: &Opening) -> Option<usize> {
        match self.posted.take(|(pattern, _)| pattern.takes(peer, opening)) {
            None if !self.more_posted.is_empty() => self.take_later_receive(Pattern::taking(peer, opening)),
            found => found,
        }
    }

    /// Keeps a message that has found no receive.
    #[inline]
    pub fn keep(&mut self, opening: Opening, Received { peer, payload, rest }: Received) {
        let mut kept = (payload.len() + rest > 0).then(|| self.spare.pop()).flatten().unwrap_or_default();
        kept.reserve_exact(payload.len() + rest);
        append(&mut kept, payload);
        self.enqueue(Unexpected { peer, opening, payload: kept, rest });
    }

    #[inline(always)]
    fn enqueue(&mut self, early: Unexpected) {
        if self.unexpected.len() < FEW && self.more_unexpected.is_empty() {
            self.unexpected.push_back(early);
        } else {
            self.serial += 1;
            self.takers.extend(Pattern::taking(early.peer, &early.opening).map(|pattern| (pattern, self.serial)));
            self.more_unexpected.insert(self.serial, early);
        }
    }

    #[cold]
    fn take_later_receive(&mut self, patterns: [Pattern; 4]) -> Option<usize> {
        let oldest = patterns.map(|pattern| self.more_posted.range(pattern.entries()).next());
        let (&(pattern, _), &transfer) = oldest.into_iter().flatten().min_by_key(|((_, serial), _)| serial)?;
        self.withdraw_later(pattern, transfer).then_some(transfer)
    }

    /// Whether a receive from a peer may be waiting in such a context. The indexed receives are not searched.
    pub fn awaits(&mut self, peer: usize, is_meant: impl Fn(u64) -> bool) -> bool {
        let is_from_peer = |Pattern(context, whom)| is_meant(context) && whom >> 33 == peer as u64 + 1;
        !self.more_posted.is_empty() || (0..self.posted.len).any(|place| is_from_peer(self.posted.at(place).0))
    }

    /// Keeps more of the first packet of a peer's latest message.
    pub fn extend(&mut self, peer: usize, payload: &[u8]) {
        let mut all = self.unexpected.iter_mut().chain(self.more_unexpected.values_mut());
        if let Some(early) = all.rfind(|early| early.peer == peer && early.rest > 0) {
            append(&mut early.payload, payload);
            early.rest -= payload.len();
        }
    }

    #[inline]
    pub fn recycle(&mut self, mut payload: Vec<u8>) {
        let most = if payload.capacity() <= SPARE_LEN { FEW } else { FEW / 4 };
        if payload.capacity() > 0 && self.spare.len() < most {
            payload.clear();
            self.spare.push(payload);
        }
    }

    /// Takes back a receive, and returns whether it was still waiting.
    pub fn withdraw(&mut self, wanted: &Envelope, transfer: usize) -> bool {
        self.posted.take(|posted| posted.1 == transfer).is_some() || self.withdraw_later(Pattern::of(wanted), transfer)
    }

    fn withdraw_later(&mut self, pattern: Pattern, transfer: usize) -> bool {
        self.serial_of.remove(&transfer).and_then(|serial| self.more_posted.remove(&(pattern, serial))).is_some()
    }

    /// Takes out the messages of the contexts that have closed.
    pub fn take_closed(&mut self, is_open: impl Fn(u64) -> bool) -> Vec<Unexpected> {
        let mut taken = Vec::new();
        while let Some(place) = self.unexpected.iter().position(|early| !is_open(early.opening.context)) {
            taken.extend(self.unexpected.remove(place));
        }
        let later = self.more_unexpected.iter().filter(|(_, early)| !is_open(early.opening.context));
        let serials: Vec<_> = later.map(|(&serial, _)| serial).collect();
        taken.extend(serials.into_iter().filter_map(|serial| self.remove_later(serial)));
        taken
    }

    #[cfg(test)]
    pub fn unexpected_bytes(&self) -> usize {
        let all = self.unexpected.iter().chain(self.more_unexpected.values());
        all.filter(|early| early.opening.delivery == super::packet::Delivery::Eager)
            .map(|early| early.payload.len())
            .sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::p2p::packet::Delivery;

    #[test]
    fn it_matches_as_two_plain_lists_would() {
        let (mut rng, mut matcher) = (fastrand::Rng::with_seed(1), Matcher::default());
        let (mut receives, mut messages) = (Vec::<(Envelope, usize)>::new(), Vec::<(usize, Opening)>::new());
        let fits = |wanted: &Envelope, peer, opening: &Opening| {
            wanted.context == opening.context
                && wanted.peer.is_none_or(|source| source == peer)
                && [Tag::Any, Tag::Is(opening.tag)].contains(&wanted.tag)
        };
        for id in 0..20_000 {
            let (context, peer, tag) = (rng.u64(..2), rng.usize(..3), rng.u64(..20));
            // Each kind gets far ahead of the other in turn.
            if rng.u8(..10) < [1, 9][id / 1000 % 2] {
                let tag = if rng.u8(..9) > 0 { Tag::Is(tag) } else { Tag::Any };
                let wanted = Envelope { peer: (rng.u8(..9) > 0).then_some(peer), context, tag, signature: 0 };
                let found = messages.iter().position(|(peer, opening)| fits(&wanted, *peer, opening));
                let expected = found.map(|index| messages.remove(index).1.sender);
                assert_eq!(matcher.peek(&wanted).map(|early| early.opening.sender), expected);
                assert_eq!(matcher.post(&wanted, id).map(|early| early.opening.sender), expected);
                receives.extend(found.is_none().then_some((wanted, id)));
            } else if rng.u8(..50) == 0 && !receives.is_empty() {
                let (wanted, transfer) = receives.remove(rng.usize(..receives.len()));
                assert!(matcher.withdraw(&wanted, transfer) && !matcher.withdraw(&wanted, transfer));
            } else {
                let opening =
                    Opening { context, tag, len: 0, signature: 0, sender: id as u64, delivery: Delivery::Eager };
                let found = receives.iter().position(|(wanted, _)| fits(wanted, peer, &opening));
                assert_eq!(matcher.take_receive(peer, &opening), found.map(|index| receives.remove(index).1));
                found.is_none().then(|| matcher.keep(opening, Received { peer, payload: &[], rest: 0 }));
                messages.extend(found.is_none().then_some((peer, opening)));
            }
        }
        assert!(matcher.serial > 5_000);
    }
}
