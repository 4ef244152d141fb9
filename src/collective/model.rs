//! What things cost in the model of the network, by which algorithms are chosen, and the other terms of that choice.

pub(super) use crate::engine::Model;
use crate::settings::Settings;

/// A long operand is reduced piece by piece as it comes, so only this much is left when the last has.
const LAST_PIECE: usize = crate::transport::LONGEST_SLOT;

impl Model {
    /// How long a message takes up a link.
    pub fn wire(self, bytes: usize) -> f64 {
        self.per_message.max(bytes as f64 * self.per_byte)
    }

    /// What a message takes beyond that. A long one is announced and answered first.
    pub fn lag(self, bytes: usize) -> f64 {
        (self.latency * if bytes <= self.eager { 1.0 } else { 3.0 } - self.per_message).max(0.0)
    }

    pub fn send(self, bytes: usize) -> f64 {
        self.lag(bytes) + self.wire(bytes)
    }

    /// The network as so many have it that share each link.
    pub fn shared_by(self, sharers: usize) -> Self {
        Self { per_byte: self.per_byte * sharers as f64, per_message: self.per_message * sharers as f64, ..self }
    }

    /// How long after its last byte has come an operand has been reduced.
    pub fn fold_lag(self, bytes: usize) -> f64 {
        (if bytes <= self.eager { bytes } else { LAST_PIECE.min(bytes / 4) }) as f64 * self.per_reduced_byte
    }

    pub fn fold(self, bytes: usize) -> f64 {
        self.send(bytes) + self.fold_lag(bytes)
    }
}

/// What all ranks of a job share, beside the call and the topology.
#[derive(Clone, Copy)]
pub(super) struct Terms<'a> {
    pub settings: &'a Settings,
    pub model: &'a Model,
    /// The bytes of a board's slot. The simulator's tests shrink it, and every size on a board with it.
    pub slot: usize,
    /// The slots of a post in a long message: 1, 2 or 4.
    pub width: usize,
}

impl Terms<'_> {
    #[inline]
    pub fn longest_post(self) -> usize {
        4 * self.slot
    }

    /// A rank that reduces less of a long message at a time spends its time in looking for posts.
    #[inline]
    pub fn least_share(self) -> usize {
        self.slot / 4
    }

    /// The post in which a message goes. A long one is cut coarser, so that a post holds whole tiles of a transpose.
    #[inline]
    pub fn chunk(self, len: usize) -> usize {
        if len < 8 * self.width * self.slot { self.slot } else { self.width * self.slot }
    }
}
