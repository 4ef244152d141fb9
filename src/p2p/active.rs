//! Active messages, for which no receive waits. They are put aside, and served once the endpoint has been unlocked.

use std::ops::Range;

use crate::convertor::append;

#[derive(Default)]
pub(crate) struct ActiveMessages {
    payloads: Vec<u8>,
    /// The context and the sender of each message, and where its payload is.
    messages: Vec<(u64, usize, Range<usize>)>,
}

impl ActiveMessages {
    pub(super) fn push(&mut self, context: u64, peer: usize, payload: &[u8]) {
        self.messages.push((context, peer, self.payloads.len()..self.payloads.len() + payload.len()));
        append(&mut self.payloads, payload);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    /// Gives `read` the context, sender and payload of each message, in the order in which they came.
    pub fn drain(&mut self, mut read: impl FnMut(u64, usize, &[u8])) {
        self.messages.drain(..).for_each(|(context, peer, range)| read(context, peer, &self.payloads[range]));
        self.payloads.clear();
    }
}
