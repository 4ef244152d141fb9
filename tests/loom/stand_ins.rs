//! What the protocols use of the rest of the library.

use std::cell::UnsafeCell;
use std::collections::HashMap;
use std::sync::Arc;

pub use loom::sync::atomic::{AtomicU64 as Word, fence};

pub mod memory {
    pub use super::{Mapping, Segment, Word, fence};
}

pub mod convertor {
    pub fn copy_past_cache(to: &mut [u8], from: &[u8]) {
        to.copy_from_slice(from);
    }

    pub use copy_past_cache as copy_bytes;
}

pub mod isa {
    pub fn prefetch(_: *const u8) {}

    pub use prefetch as prefetch_to_write;

    pub fn has_one_last_cache() -> bool {
        false
    }
}

pub struct Mapping {
    pub segment: Segment,
}

/// Loom's atomics are dear, so there are only this many at the start of each half of a segment.
const WORDS: usize = 49;

#[derive(Clone)]
pub struct Segment(Arc<Memory>);

struct Memory {
    bytes: UnsafeCell<Vec<u8>>,
    len: usize,
    words: HashMap<usize, Vec<Word>>,
}

// SAFETY: loom runs one thread at a time.
unsafe impl Sync for Memory {}

impl Segment {
    pub fn new(len: usize) -> Self {
        let words = [0, len / 2].map(|start| (start, (0..WORDS).map(|_| Word::new(0)).collect()));
        Self(Arc::new(Memory { bytes: vec![0; len].into(), len, words: words.into() }))
    }

    pub fn len(&self) -> usize {
        self.0.len
    }

    pub fn as_ptr(&self) -> *mut u8 {
        // SAFETY: only the address is taken.
        unsafe { (*self.0.bytes.get()).as_mut_ptr() }
    }

    pub fn words<const N: usize>(&self, offset: usize) -> &[Word; N] {
        let start = if offset < self.len() / 2 { 0 } else { self.len() / 2 };
        self.0.words[&start][(offset - start) / 8..].first_chunk().unwrap()
    }
}
