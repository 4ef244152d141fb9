//! The routes of a communicator's latest calls. A program makes the same few calls again and again, whichever binding it
//! uses, and finding a route costs far more than looking one up.

use super::{Pass, Route};
use crate::collective::outline::{OperandOutline, Outline};
use crate::collective::schedule::Buf;
use crate::collective::topology::Topology;
use crate::offload;

const KEPT: usize = 8;

/// All that a route depends on, beside what is fixed for a communicator.
#[derive(Clone, Copy, Default, PartialEq)]
struct Key {
    /// The kind, the root and the flags. It is never 0.
    call: u64,
    unit: usize,
    lens: [usize; 2],
    parts: [u64; 2],
    word: u64,
}

impl Key {
    #[inline]
    fn new(pass: Pass, call: &Outline, offload: Option<offload::Share>) -> Self {
        let (pass, word) = match pass {
            Pass::First => (1, 0),
            Pass::Measured(word) => (2, word),
            Pass::Tell => (3, 0),
        };
        let is_in_place = call.input.data.buf == Buf::Output;
        let flags = pass | u64::from(is_in_place) << 2 | u64::from(call.is_commutative) << 3;
        let (offload, sizes) = (offload.map_or(0, |it| 1 + it.task as u64), |side: OperandOutline| {
            side.parts.map_or(0, |it| it.sizes_digest())
        });
        Self {
            call: (call.root as u64) << 24 | (call.kind as u64) << 16 | offload << 8 | flags,
            unit: call.unit,
            lens: [call.input.data.len, call.output.data.len],
            parts: [sizes(call.input), sizes(call.output)],
            word,
        }
    }

    /// A word that tells most keys apart.
    #[inline]
    fn summary(&self) -> u64 {
        self.call ^ ((self.lens[0] + self.lens[1]) as u64) << 32
    }
}

#[derive(Default)]
pub(in crate::collective) struct KeptRoutes {
    summaries: [u64; KEPT],
    entries: [(Key, Route); KEPT],
    oldest: usize,
}

impl KeptRoutes {
    /// The route for a pass of a call. `offload` is what a provider would do of the call.
    pub fn find(&mut self, pass: Pass, call: &Outline, topology: &Topology, offload: Option<offload::Share>) -> &Route {
        let key = Key::new(pass, call, offload);
        let is_kept = |&index: &usize| self.summaries[index] == key.summary() && self.entries[index].0 == key;
        let index = (0..KEPT).find(is_kept).unwrap_or_else(|| {
            let index = self.oldest % KEPT;
            // A panic must not leave half a route under either key.
            (self.summaries[index], self.oldest) = (0, index + 1);
            self.entries[index].1.select(pass, call, topology, offload);
            (self.summaries[index], self.entries[index].0) = (key.summary(), key);
            index
        });
        &self.entries[index].1
    }
}
