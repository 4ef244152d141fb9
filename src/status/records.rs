//! The file of one rank's trace: a header, and then records of one size, in the byte order of its host.

use bytemuck::{Pod, Zeroable};

use super::answer::{ANYONE, Meeting, Span};

/// The last byte is the format's version.
pub const MAGIC: [u8; 8] = *b"zcolltr2";
/// The formats that can be read. The first is the second without meetings.
pub const READABLE: [[u8; 8]; 2] = [*b"zcolltr1", MAGIC];
pub const EXTENSION: &str = "zcolltrace";
/// A record's rank, where it has none.
pub const NOBODY: usize = (1 << 24) - 1;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    pub magic: [u8; 8],
    pub job: u64,
    pub rank: u32,
    pub size: u32,
    pub pid: u64,
    /// One moment, on the monotonic clock and by the calendar.
    pub start: [u64; 2],
    pub host: [u8; 64],
}

/// A call has its two times in ticks, and a label below `WAIT`. Any other record has one of the labels here.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Record {
    pub times: [u64; 2],
    /// A length in the upper 40 bits, and a rank of the job in the others.
    pub amount: u64,
    pub communicator: u32,
    pub label: u32,
}

/// With this added to a call's label, it is a wait for that rank, and its times are those of the monotonic clock. A wait
/// with a length is a [`Meeting`]: the length is its id, and the rank is its size.
pub const WAIT: u32 = 1 << 30;
/// The next label stands for a call, an algorithm and a path. Their text follows, with tabs between, padded to whole records.
pub const LABEL: u32 = u32::MAX;
/// A communicator's name follows in the same way.
pub const NAME: u32 = LABEL - 1;
/// One moment in ticks and on the monotonic clock.
pub const TICKS: u32 = LABEL - 2;
/// One moment on the monotonic clocks of this rank and of that one.
pub const CLOCKS: u32 = LABEL - 3;
/// So many records were left out, because the disk did not keep up.
pub const DROPPED: u32 = LABEL - 4;

impl Record {
    #[inline]
    pub(crate) fn new(label: u32, times: [u64; 2], len: usize, rank: Option<usize>, context: u64) -> Self {
        let amount = (len as u64) << 24 | rank.unwrap_or(NOBODY) as u64;
        Self { times, amount, communicator: (context >> 32) as u32, label }
    }

    pub(crate) fn of_wait(Span { start, end, rank, meeting }: Span, context: u64) -> Self {
        let (id, rank) = meeting.map_or((0, rank), |meeting| (meeting.id, meeting.size));
        Self::new(WAIT, [start, end], id as usize, (rank != ANYONE).then_some(rank as usize), context)
    }

    /// The time of a wait, and what it was for.
    pub fn as_wait(&self) -> Span {
        let rank = self.rank().map_or(ANYONE, |rank| rank as u32);
        let meeting = (self.amount() > 0).then_some(Meeting { id: self.amount() as u64, size: rank });
        Span { start: self.times[0], end: self.times[1], rank: if meeting.is_some() { ANYONE } else { rank }, meeting }
    }

    pub fn amount(&self) -> usize {
        (self.amount >> 24) as usize
    }

    pub fn rank(&self) -> Option<usize> {
        Some(self.amount as usize & NOBODY).filter(|&rank| rank != NOBODY)
    }
}
