//! Whole elements out of a stream that is cut anywhere.

use crate::datatype::Region;
use crate::error::Result;

#[derive(Default)]
pub(crate) struct Elements {
    /// The bytes that have been handed on.
    pub done: usize,
    /// The start of an element whose rest is to come.
    partial: Vec<u8>,
}

impl From<usize> for Elements {
    /// From a position in the stream on.
    fn from(done: usize) -> Self {
        Self { done, partial: Vec::new() }
    }
}

impl Elements {
    /// The byte of the stream that comes next.
    pub fn position(&self) -> usize {
        self.done + self.partial.len()
    }

    /// Takes the next piece, and gives `store` each stretch of whole elements with its position.
    pub fn feed(
        &mut self,
        piece: &[u8],
        unit: usize,
        mut store: impl FnMut(usize, &Region) -> Result<()>,
    ) -> Result<()> {
        let (head, rest) = piece.split_at(((unit - self.partial.len()) % unit).min(piece.len()));
        let (whole, tail) = rest.split_at(rest.len() - rest.len() % unit);
        self.partial.extend_from_slice(head);
        let finished = self.partial.len() / unit * unit;
        for bytes in [&self.partial[..finished], whole].into_iter().filter(|bytes| !bytes.is_empty()) {
            store(self.done, &Region::shared(bytes))?;
            self.done += bytes.len();
        }
        self.partial.splice(..finished, tail.iter().copied());
        Ok(())
    }
}
