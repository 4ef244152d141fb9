//! The datatypes that one target holds for one origin.
//!
//! The origin decides what is kept and tells the target, in the same ordered stream as its
//! accesses. So a type is never missing when an access names it.

use crate::datatype::Datatype;
use crate::error::{Error, Result};

const SLOTS: usize = 32;
/// The encodings of the types held come to at most this, unless there is only one.
const BUDGET: usize = 8 << 20;

/// The origin's record: each type with its slot and the length of its encoding, the last used last.
#[derive(Default)]
pub(super) struct Sent(Vec<(Datatype, u32, usize)>);

impl Sent {
    pub fn find(&mut self, datatype: &Datatype) -> Option<u32> {
        let index = self.0.iter().rposition(|known| known.0 == *datatype)?;
        self.0[index..].rotate_left(1);
        self.0.last().map(|known| known.1)
    }

    /// The slot to empty next, if there is no room yet for an encoding of `len` bytes.
    pub fn evict(&mut self, len: usize) -> Option<u32> {
        let is_full = self.0.len() == SLOTS || self.0.iter().map(|known| known.2).sum::<usize>() + len > BUDGET;
        (is_full && !self.0.is_empty()).then(|| self.0.remove(0).1)
    }

    pub fn insert(&mut self, datatype: &Datatype, len: usize) -> u32 {
        let slot = (0..).find(|&slot| self.0.iter().all(|known| known.1 != slot)).expect("some number is free");
        self.0.push((datatype.clone(), slot, len));
        slot
    }
}

/// The target's side.
#[derive(Default)]
pub(super) struct Held {
    slots: [Option<Datatype>; SLOTS],
    arriving: Vec<u8>,
}

impl Held {
    /// Takes the next piece of an encoding of `len` bytes.
    pub fn define(&mut self, slot: u32, len: usize, piece: &[u8]) -> Result<()> {
        let slot =
            self.slots.get_mut(slot as usize).filter(|_| len <= Datatype::MAX_ENCODED_BYTES).ok_or_else(unknown)?;
        *slot = None;
        self.arriving.extend_from_slice(piece);
        if len > 0 && self.arriving.len() >= len {
            *slot = Some(Datatype::decode(&std::mem::take(&mut self.arriving))?.0);
        }
        Ok(())
    }

    pub fn get(&self, slot: u32) -> Result<&Datatype> {
        self.slots.get(slot as usize).and_then(Option::as_ref).ok_or_else(unknown)
    }
}

fn unknown() -> Error {
    Error::Argument("the access names a datatype that the target does not have".into())
}
