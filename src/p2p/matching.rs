//! Pairs messages with receives, in the order in which each came.

use std::collections::VecDeque;

use super::{Envelope, Tag};
use crate::convertor::append;
use crate::transport::Header;

/// The most payload buffers kept for reuse, so that a warm receive does not allocate.
const SPARE_BUFFERS: usize = 64;
/// Only a quarter of them may be longer than this.
const SPARE_LEN: usize = 16 << 10;

/// A message that came before its receive.
pub(super) struct Unexpected {
    pub peer: usize,
    pub header: Header,
    pub payload: Vec<u8>,
    /// The bytes of its first packet that have yet to come.
    pub rest: usize,
}

pub(super) struct Matcher {
    /// Receives that wait for a message, with their transfers.
    posted: VecDeque<(Envelope, usize)>,
    unexpected: VecDeque<Unexpected>,
    spare: Vec<Vec<u8>>,
}

#[inline]
fn matches(wanted: &Envelope, peer: usize, header: &Header) -> bool {
    wanted.context == header.target
        && wanted.peer.is_none_or(|source| source == peer)
        && !matches!(wanted.tag, Tag::Is(tag) | Tag::Exact(tag) if tag != header.tag)
}

/// Whether a message comes early is a matter of timing, so the room for some is made at the start.
impl Default for Matcher {
    fn default() -> Self {
        let mut spare = Vec::with_capacity(SPARE_BUFFERS);
        spare.resize_with(SPARE_BUFFERS / 4, || Vec::with_capacity(SPARE_LEN));
        Self {
            posted: VecDeque::with_capacity(SPARE_BUFFERS),
            unexpected: VecDeque::with_capacity(SPARE_BUFFERS),
            spare,
        }
    }
}

impl Matcher {
    /// The earliest message for a receive. If there is none, the receive is queued.
    pub fn post(&mut self, wanted: &Envelope, transfer: usize) -> Option<Unexpected> {
        let found = self.unexpected.iter().position(|early| matches(wanted, early.peer, &early.header));
        if found.is_none() {
            self.posted.push_back((*wanted, transfer));
        }
        self.unexpected.remove(found?)
    }

    /// The earliest receive for a message. If there is none, the message is kept.
    pub fn arrive(&mut self, peer: usize, header: &Header, payload: &[u8], rest: usize) -> Option<usize> {
        let found = self.posted.iter().position(|(wanted, _)| matches(wanted, peer, header));
        if found.is_none() {
            let mut kept = self.spare.pop().unwrap_or_default();
            kept.reserve_exact(payload.len() + rest);
            append(&mut kept, payload);
            self.unexpected.push_back(Unexpected { peer, header: *header, payload: kept, rest });
        }
        self.posted.remove(found?).map(|(_, transfer)| transfer)
    }

    /// Keeps more of the first packet of a peer's latest message, unless that has been dropped.
    pub fn extend(&mut self, peer: usize, payload: &[u8]) {
        if let Some(early) = self.unexpected.iter_mut().rfind(|early| early.peer == peer && early.rest > 0) {
            append(&mut early.payload, payload);
            early.rest -= payload.len();
        }
    }

    pub fn recycle(&mut self, mut payload: Vec<u8>) {
        let is_cheap = payload.capacity() <= SPARE_LEN || self.spare.len() < SPARE_BUFFERS / 4;
        if is_cheap && self.spare.len() < SPARE_BUFFERS {
            payload.clear();
            self.spare.push(payload);
        }
    }

    /// Takes back a receive, and returns whether it was still waiting.
    pub fn withdraw(&mut self, transfer: usize) -> bool {
        let found = self.posted.iter().position(|posted| posted.1 == transfer);
        found.and_then(|index| self.posted.remove(index)).is_some()
    }

    /// Drops the messages that `keep` does not want.
    pub fn retain(&mut self, keep: impl FnMut(&Unexpected) -> bool) {
        self.unexpected.retain(keep);
    }

    #[cfg(test)]
    pub fn unexpected_bytes(&self) -> usize {
        self.unexpected
            .iter()
            .filter(|early| early.header.kind != super::packet::ANNOUNCE)
            .map(|early| early.payload.len())
            .sum()
    }
}
