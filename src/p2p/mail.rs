//! Packets that no receive waits for. They are put aside, and dealt with once the endpoint has been unlocked.

use std::ops::Range;

use crate::convertor::append;

#[derive(Default)]
pub(crate) struct Mail {
    bytes: Vec<u8>,
    /// The context and the sender of each, and where its payload is.
    letters: Vec<(u64, usize, Range<usize>)>,
}

impl Mail {
    pub(super) fn push(&mut self, context: u64, peer: usize, payload: &[u8]) {
        self.letters.push((context, peer, self.bytes.len()..self.bytes.len() + payload.len()));
        self.bytes.reserve(payload.len());
        append(&mut self.bytes, payload);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.letters.is_empty()
    }

    /// Gives `read` the context, sender and payload of each, in the order in which they came.
    pub fn drain(&mut self, mut read: impl FnMut(u64, usize, &[u8])) {
        self.letters.drain(..).for_each(|(context, peer, range)| read(context, peer, &self.bytes[range]));
        self.bytes.clear();
    }
}
