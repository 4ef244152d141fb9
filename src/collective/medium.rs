//! What an algorithm can ask of memory, of a board and of the network.

use std::ops::Range;

use super::schedule::{Data, Step};
use super::work::Work;
use crate::error::{Error, Result};

/// This rank's own buffers.
pub(super) trait Memory {
    /// The two have one length, and do not overlap.
    fn copy(&mut self, to: Data, from: Data);

    /// Copies `rows` times, with each side moved on by its stride.
    fn copy_rows(&mut self, to: Data, from: Data, rows: usize, strides: [usize; 2]) {
        (0..rows).for_each(|row| self.copy(to.shifted(row * strides[0]), from.shifted(row * strides[1])));
    }

    /// `to = left op right`. `to` is one of the operands or overlaps neither.
    fn combine(&mut self, to: Data, left: Data, right: Data) -> Result<()>;

    fn store(&mut self, to: Data, entry: Entry);

    /// It is `None` in a simulation that carries no data.
    fn load(&mut self, from: Data) -> Option<Entry>;
}

/// A few words that describe a part.
pub(super) type Entry = [u64; 2];
pub(super) const ENTRY: usize = size_of::<Entry>();

/// A stretch of a post.
#[derive(Clone, Copy)]
pub(super) enum Piece {
    Data(Data),
    Word(u64),
}

/// A run of this rank's memory that the others can read where it lies.
#[derive(Clone, Copy)]
pub(super) struct Loan {
    pub offset: usize,
    pub len: usize,
}

/// A team's board. Its members count rounds alike. In a round each may post once, and any may fetch that post.
///
/// A member has to release each round in turn, whether or not it has read anything of it, and must not post
/// more than `FEWEST_POSTS` rounds ahead of that.
pub(super) trait Shared: Memory {
    /// Turns to the board of a stage.
    fn enter(&mut self, work: &Work<'_>) -> Result<()>;

    /// The first round that this rank has not released.
    fn first_round(&self) -> u64;

    /// Says whether the network is at work meanwhile, and so has to be given turns.
    fn overlap(&mut self, is_overlapped: bool);

    /// Fails the communicator, and returns the first cause.
    async fn fail(&mut self, error: Error) -> Error;

    /// Whether the data is not one run, so that a post of it is quicker to read than it is itself.
    fn is_scattered(&self, data: Data) -> bool;

    /// The first run of the data, if that is worth lending.
    fn loan(&mut self, data: Data) -> Result<Option<Loan>>;

    /// Waits until there is room for a post of `len` bytes, which has to be the next. A loan takes none.
    async fn room(&mut self, round: u64, len: usize) -> Result<()>;

    fn post(&mut self, round: u64, data: Data);

    fn lend(&mut self, round: u64, data: Data, loan: Loan);

    /// Posts `len` bytes made of pieces, each with its offset.
    fn post_pieces(&mut self, round: u64, len: usize, pieces: impl Iterator<Item = (usize, Piece)>);

    /// Posts what [`fold`](Self::fold) would store.
    fn post_fold(&mut self, round: u64, len: usize, places: Range<usize>, own: Option<Data>) -> Result<()>;

    /// Waits for a member's post, and checks that it is of this call. If it is a loan, its length is returned.
    /// What follows reads the post that was last fetched from a member.
    async fn fetch(&mut self, place: usize, round: u64) -> Result<Option<usize>>;

    /// Leaves out the next bytes of a post.
    fn skip(&mut self, place: usize, len: usize);

    /// Copies as much of a post as fills `to`.
    fn take(&mut self, to: Data, place: usize) -> Result<()>;

    /// Reads a word that lies `at` bytes further on.
    fn word(&mut self, place: usize, at: usize) -> Result<u64>;

    /// Combines the posts of `places`, in their order. If `own` is given, it stands for this rank's post.
    fn fold(&mut self, to: Data, places: Range<usize>, own: Option<Data>) -> Result<()>;

    /// Keeps a number for each member, which spares an algorithm an allocation.
    fn note(&mut self, place: usize, value: usize);

    fn noted(&self, place: usize) -> usize;

    /// This rank will read nothing more of the rounds before `round`.
    fn release(&mut self, round: u64);

    /// Waits until what this rank has lent has been read.
    async fn reclaim(&mut self) -> Result<()>;

    /// Waits for room and posts the data, or lends it if it may. Returns whether it was copied.
    #[inline(always)]
    async fn offer(&mut self, round: u64, data: Data, may_lend: bool) -> Result<bool> {
        let loan = if may_lend { self.loan(data)?.filter(|loan| loan.len == data.len) } else { None };
        self.room(round, if loan.is_some() { 0 } else { data.len }).await?;
        match loan {
            Some(loan) => self.lend(round, data, loan),
            None => self.post(round, data),
        }
        Ok(loan.is_none())
    }
}

/// Messages between the ranks of a communicator. Those from one rank to another match in order.
pub(super) trait Network {
    /// Begins a stage. Returns `true` if `is_offloaded` and the provider has done the work.
    async fn enter(&mut self, work: &Work<'_>, is_offloaded: bool) -> Result<bool>;

    /// No step of a round writes what another of that round reads or writes, but for a copy, which is done at once.
    fn post(&mut self, step: Step);

    /// Ends the round.
    async fn finish(&mut self) -> Result<()>;
}

/// The network as one team sees it: its steps name places.
pub(super) struct Runner<'a, N> {
    pub network: &'a mut N,
    pub work: &'a Work<'a>,
}

impl<N: Network> Runner<'_, N> {
    pub fn rank(&self) -> usize {
        self.work.place
    }

    pub fn size(&self) -> usize {
        self.work.size()
    }

    pub fn post(&mut self, mut step: Step) {
        if let Step::Send { to: peer, .. } | Step::Receive { from: peer, .. } | Step::Fold { from: peer, .. } =
            &mut step
        {
            *peer = self.work.team.members[*peer] as usize;
        }
        self.network.post(step);
    }

    pub fn finish(&mut self) -> impl Future<Output = Result<()>> {
        self.network.finish()
    }

    pub fn round<const COUNT: usize>(&mut self, steps: [Step; COUNT]) -> impl Future<Output = Result<()>> {
        steps.into_iter().for_each(|step| self.post(step));
        self.finish()
    }
}
