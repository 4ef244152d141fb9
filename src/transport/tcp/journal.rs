//! The bytes of a connection that the peer's host has yet to acknowledge. A reset would lose the kernel's copy of them.
//!
//! Of a long message no copy is kept: the journal borrows the user's memory. Most of its bytes are
//! acknowledged by the time that it has to be given back.

use std::collections::VecDeque;
use std::ops::Range;

use crate::datatype::Region;
use crate::transport::PREFIX;

const LINE: usize = 64;
/// Short packets share a chunk of this length. One of a quarter of it gets its own, which starts on a cache line.
const SHARED: usize = 16 << 10;
/// The most bytes of chunks kept for reuse.
const SPARE_BYTES: usize = 8 << 20;

/// Memory for chunks, which the connections share. The latest is the likeliest to be in the cache.
#[derive(Default)]
pub(super) struct Chunks {
    spare: Vec<Vec<u8>>,
    bytes: usize,
}

impl Chunks {
    fn take(&mut self, len: usize) -> Chunk {
        let size = len.saturating_sub(PREFIX).next_power_of_two().max(SHARED) + PREFIX + LINE;
        let found = self.spare.iter().rposition(|memory| memory.len() == size).map(|place| self.spare.remove(place));
        self.bytes -= found.as_ref().map_or(0, Vec::len);
        let memory = found.unwrap_or_else(|| vec![0; size]);
        let first = memory.as_ptr().addr().wrapping_neg() % LINE;
        Chunk { memory, held: first..first }
    }

    fn give(&mut self, Chunk { memory, .. }: Chunk) {
        self.bytes += memory.len();
        self.spare.push(memory);
        while self.bytes > SPARE_BYTES {
            self.bytes -= self.spare.remove(0).len();
        }
    }
}

struct Chunk {
    memory: Vec<u8>,
    held: Range<usize>,
}

impl Chunk {
    #[inline]
    fn grow(&mut self, len: usize) -> &mut [u8] {
        self.held.end += len;
        &mut self.memory[self.held.end - len..self.held.end]
    }
}

enum Record {
    Copy(Chunk),
    Loan { lender: u64, region: Region<'static>, range: Range<usize> },
}

impl Record {
    fn range(&mut self) -> &mut Range<usize> {
        match self {
            Self::Copy(Chunk { held: range, .. }) | Self::Loan { range, .. } => range,
        }
    }
}

#[derive(Default)]
pub(super) struct Journal {
    entries: VecDeque<Record>,
    /// Which bytes of the connection it has.
    pub span: Range<u64>,
}

impl Journal {
    pub fn len(&self) -> usize {
        (self.span.end - self.span.start) as usize
    }

    /// Adds `len` bytes to the last chunk, if they are few and it has room for them.
    #[inline]
    pub fn append(&mut self, len: usize) -> Option<&mut [u8]> {
        let Some(Record::Copy(last)) = self.entries.back_mut() else { return None };
        (len < SHARED / 4 && last.held.end + len <= last.memory.len()).then(|| {
            self.span.end += len as u64;
            last.grow(len)
        })
    }

    /// Adds `len` bytes in a new chunk.
    pub fn extend(&mut self, chunks: &mut Chunks, len: usize) -> &mut [u8] {
        self.span.end += len as u64;
        self.entries.push_back(Record::Copy(chunks.take(len)));
        let Some(Record::Copy(last)) = self.entries.back_mut() else { unreachable!("it was just put there") };
        last.grow(len)
    }

    pub fn borrow(&mut self, lender: u64, region: &Region<'static>, range: Range<usize>) {
        self.span.end += range.len() as u64;
        match self.entries.back_mut() {
            _ if range.is_empty() => {}
            Some(Record::Loan { lender: last, range: lent, .. }) if *last == lender && lent.end == range.start => {
                lent.end = range.end
            }
            _ => self.entries.push_back(Record::Loan { lender, region: region.clone(), range }),
        }
    }

    /// Frees the last chunk, which ends with a packed copy of these bytes of a region, unless they have been forgotten.
    pub fn borrow_instead(&mut self, chunks: &mut Chunks, lender: u64, region: &Region<'static>, range: Range<usize>) {
        let Some(Record::Copy(chunk)) = self.entries.pop_back() else { return };
        let (held, len) = (&chunk.memory[chunk.held.clone()], chunk.held.len().min(range.len()));
        self.span.end -= held.len() as u64;
        if held.len() > len {
            self.extend(chunks, held.len() - len).copy_from_slice(&held[..held.len() - len]);
        }
        self.borrow(lender, region, range.end - len..range.end);
        chunks.give(chunk);
    }

    /// The start of the last `len` bytes, none of which are borrowed.
    #[inline]
    pub fn tail(&self, mut len: usize) -> &[u8] {
        for entry in self.entries.iter().rev() {
            let Record::Copy(Chunk { memory, held }) = entry else { break };
            if len <= held.len() {
                return &memory[held.end - len..held.end];
            }
            len -= held.len();
        }
        unreachable!("the journal has a copy of what the socket has not taken")
    }

    /// Drops all but the last `len` bytes.
    pub fn forget(&mut self, chunks: &mut Chunks, len: usize) {
        let mut surplus = self.len().saturating_sub(len);
        self.span.start += surplus as u64;
        while let Some(first) = self.entries.front_mut().map(Record::range) {
            if surplus < first.len() {
                return first.start += surplus;
            }
            surplus -= first.len();
            if let Some(Record::Copy(chunk)) = self.entries.pop_front() {
                chunks.give(chunk);
            }
        }
    }

    /// The place of the latest loan of one lender, or of any.
    pub fn last_loan(&self, of: Option<u64>) -> Option<usize> {
        self.entries
            .iter()
            .rposition(|it| matches!(it, Record::Loan { lender, .. } if of.is_none_or(|of| of == *lender)))
    }

    /// Copies up to `most` borrowed bytes, the latest first, since the others are acknowledged sooner. Returns whether
    /// none are left.
    pub fn give_back(&mut self, chunks: &mut Chunks, of: Option<u64>, mut most: usize) -> bool {
        while let Some(place) = self.last_loan(of) {
            let Record::Loan { region, range, .. } = &mut self.entries[place] else { unreachable!("it is a loan") };
            let len @ 1.. = range.len().min(most) else { return false };
            let mut chunk = chunks.take(len);
            (range.end, most) = (range.end - len, most - len);
            region.pack(range.end, chunk.grow(len));
            if Range::is_empty(range) {
                self.entries[place] = Record::Copy(chunk);
            } else {
                self.entries.insert(place + 1, Record::Copy(chunk));
            }
        }
        true
    }

    /// The bytes from a position on, if it has them. It has no loan.
    pub fn into_bytes_from(mut self, position: u64) -> Option<Vec<u8>> {
        let len = self.span.end.checked_sub(position).filter(|_| position >= self.span.start)? as usize;
        self.forget(&mut Chunks::default(), len);
        let mut bytes = Vec::with_capacity(len);
        while bytes.len() < len {
            bytes.extend(self.tail(len - bytes.len()));
        }
        Some(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_gives_back_the_stream_from_any_point_that_was_not_acknowledged() {
        for seed in 0..200 {
            let (mut rng, mut journal, mut chunks) =
                (fastrand::Rng::with_seed(seed), Journal::default(), Chunks::default());
            let stream = Vec::from_iter((0..200_000).map(|at| (at % 251) as u8));
            let region = &Region::exclusive(stream.clone().leak());
            while let at @ ..160_000 = journal.span.end as usize {
                let len = rng.usize(1..[100, 40_000][rng.clone().usize(..2)]);
                match rng.u8(..6) {
                    5 => {
                        region.pack(at, journal.extend(&mut chunks, len));
                        journal.forget(&mut chunks, rng.usize(..4 * len));
                        journal.borrow_instead(&mut chunks, 0, region, at + len / 9..at + len);
                    }
                    0 => journal.borrow(rng.u64(..2), region, at..at + len),
                    1 => journal.forget(&mut chunks, 3 * len),
                    2 => _ = journal.give_back(&mut chunks, Some(rng.u64(..2)), len),
                    _ if journal.append(len).map(|room| region.pack(at, room)).is_some() => {}
                    _ => region.pack(at, journal.extend(&mut chunks, len)),
                }
            }
            assert!(journal.give_back(&mut chunks, None, usize::MAX));
            region.unpack(0, &vec![0; stream.len()]);
            let (Range { start, end }, from) = (journal.span.clone(), rng.u64(..=journal.span.end));
            let expected = (from >= start).then(|| stream[from as usize..end as usize].to_vec());
            assert!(journal.into_bytes_from(from) == expected, "seed {seed}");
        }
    }
}
