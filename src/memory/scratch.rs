//! Temporaries for collectives. They belong to the rank, and a call borrows a set.

use crossbeam::queue::ArrayQueue;

use super::Buffer;
use crate::error::Result;

/// The most sets that are kept, and the longest plain temporary in one.
const KEPT: usize = 8;
const LONGEST_KEPT: usize = 64 << 20;

#[derive(Default)]
pub(crate) struct Scratch {
    /// It lies in a `Buffer`, so it is registered once.
    pub registered: Option<Buffer<u8>>,
    /// It is never registered or lent, so it locks no memory.
    pub plain: Vec<u8>,
}

pub(crate) struct Scratches(ArrayQueue<Scratch>);

impl Default for Scratches {
    fn default() -> Self {
        Self(ArrayQueue::new(KEPT))
    }
}

impl Scratches {
    /// A set with at least so many bytes of each kind.
    pub fn take(&self, registered: usize, plain: usize) -> Result<Scratch> {
        let mut scratch = self.take_plain(plain);
        if registered > scratch.registered.as_ref().map_or(0, |buffer| buffer.len()) {
            scratch.registered = None;
            scratch.registered = Some(Buffer::zeroed(registered.next_power_of_two().max(4 << 10))?);
        }
        Ok(scratch)
    }

    /// A set with at least so many plain bytes.
    pub fn take_plain(&self, len: usize) -> Scratch {
        let mut scratch = self.0.pop().unwrap_or_default();
        if len > scratch.plain.len() {
            scratch.plain = vec![0; len.next_power_of_two()];
        }
        scratch
    }

    pub fn give(&self, scratch: Scratch) {
        if scratch.plain.len() <= LONGEST_KEPT {
            let _ = self.0.push(scratch);
        }
    }
}
