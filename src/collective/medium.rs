//! What an algorithm can ask of memory, of a board and of the network.

use std::future::ready;
use std::ops::Range;

use either::{Left, Right};

use super::pattern::Pattern;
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

    fn store(&mut self, to: Data, entry: WordPair);

    /// It is `None` in a simulation that carries no data.
    fn load(&mut self, from: Data) -> Option<WordPair>;
}

/// A few words that describe a part.
pub(super) type WordPair = [u64; 2];
pub(super) const ENTRY: usize = size_of::<WordPair>();

/// A stretch of a post.
#[derive(Clone, Copy)]
pub(super) enum Piece {
    Data(Data),
    Words(WordPair),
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

    /// Whether the data lies so thinly that a post of it is quicker to read than it is itself. A post that others have
    /// read has often left its writer's cache.
    fn is_scattered(&self, data: Data) -> bool;

    /// The first run of the data, if that is worth lending.
    fn loan(&mut self, data: Data) -> Result<Option<Loan>>;

    /// Sets aside room for this rank's next post, of `len` bytes, and returns whether it is free yet. A loan takes none.
    fn claim(&mut self, round: u64, len: usize) -> Result<bool>;

    /// Waits until it is, or after [`has_lent`](Self::has_lent) until the loans have been read.
    async fn wait_for_room(&mut self) -> Result<()>;

    fn post(&mut self, round: u64, data: Data);

    fn lend(&mut self, round: u64, data: Data, loan: Loan);

    /// Posts `len` bytes made of the pieces that `fill` puts, each with its offset.
    fn post_pieces(&mut self, round: u64, len: usize, fill: impl FnOnce(&mut dyn FnMut(usize, Piece)));

    /// Posts what [`fold`](Self::fold) would store.
    fn post_fold(&mut self, round: u64, len: usize, places: Range<usize>, own: Option<Data>) -> Result<()>;

    /// Fetches a member's post if it comes at once and is a copy. What follows reads the post that was last
    /// fetched from a member.
    fn look(&mut self, place: usize, round: u64) -> bool;

    /// Fetches it whenever it comes, and checks that it is of this call. If it is a loan, its length is returned.
    async fn wait_for(&mut self, place: usize, round: u64) -> Result<Option<usize>>;

    /// Leaves out the next bytes of a post.
    fn skip(&mut self, place: usize, len: usize);

    /// Copies as much of a post as fills `to`.
    fn take(&mut self, to: Data, place: usize) -> Result<()>;

    /// Reads words that lie `at` bytes further on.
    fn words(&mut self, place: usize, at: usize) -> Result<WordPair>;

    /// Combines the posts of `places`, in their order. If `own` is given, it stands for this rank's post.
    fn fold(&mut self, to: Data, places: Range<usize>, own: Option<Data>) -> Result<()>;

    /// Keeps a number for each member, which spares an algorithm an allocation.
    fn note(&mut self, place: usize, value: usize);

    fn noted(&self, place: usize) -> usize;

    /// This rank will read nothing more of the rounds before `round`.
    fn release(&mut self, round: u64);

    /// Whether something that this rank has lent has yet to be read.
    fn has_lent(&mut self) -> bool;

    /// Whether the call [flows](super::mirrors) to or from a GPU. If not, the next four methods do nothing.
    #[inline]
    fn is_flowing(&self) -> bool {
        false
    }

    /// Waits until the call's buffers hold the stream up to `end`, and returns a position up to which they hold it.
    #[inline]
    fn load_up_to(&mut self, _end: usize) -> impl Future<Output = Result<usize>> {
        ready(Ok(usize::MAX))
    }

    /// Says that the call will neither read nor write its output before `end` again.
    #[inline]
    fn settle_up_to(&mut self, _end: usize) -> Result<()> {
        Ok(())
    }

    /// [`load_up_to`](Self::load_up_to) for a stage that is about to read its input up to `end`, if it is the whole call.
    #[inline]
    fn load_input(&mut self, work: &Work<'_>, end: usize) -> impl Future<Output = Result<usize>> {
        if self.is_flowing() && work.is_whole_call { Right(self.load_up_to(end)) } else { Left(ready(Ok(usize::MAX))) }
    }

    /// [`settle_up_to`](Self::settle_up_to) for a stage that has written its output up to `end`, if it is the whole call.
    #[inline]
    fn settle_output(&mut self, work: &Work<'_>, end: usize) -> Result<()> {
        if work.is_whole_call { self.settle_up_to(end) } else { Ok(()) }
    }

    // The waits below do their work as they are called if they can, since the compiler inlines no `async fn`.

    #[inline]
    fn room(&mut self, round: u64, len: usize) -> impl Future<Output = Result<()>> {
        match self.claim(round, len) {
            Ok(false) => Right(self.wait_for_room()),
            claimed => Left(ready(claimed.map(drop))),
        }
    }

    #[inline]
    fn fetch(&mut self, place: usize, round: u64) -> impl Future<Output = Result<Option<usize>>> {
        if self.look(place, round) { Left(ready(Ok(None))) } else { Right(self.wait_for(place, round)) }
    }

    /// Waits until what this rank has lent has been read.
    #[inline]
    fn reclaim(&mut self) -> impl Future<Output = Result<()>> {
        if self.has_lent() { Right(self.wait_for_room()) } else { Left(ready(Ok(()))) }
    }

    /// Waits for room and posts the data, or lends it if it may. Returns whether it was copied.
    #[inline]
    fn offer(&mut self, round: u64, data: Data, may_lend: bool) -> impl Future<Output = Result<bool>> {
        let loan =
            if may_lend { self.loan(data) } else { Ok(None) }.map(|loan| loan.filter(|loan| loan.len == data.len));
        let put = move |board: &mut Self, loan: Option<Loan>| {
            match loan {
                Some(loan) => board.lend(round, data, loan),
                None => board.post(round, data),
            }
            loan.is_none()
        };
        match loan.and_then(|loan| Ok((loan, self.claim(round, if loan.is_some() { 0 } else { data.len })?))) {
            Ok((loan, false)) => Right(async move { self.wait_for_room().await.map(|()| put(self, loan)) }),
            claimed => Left(ready(claimed.map(|(loan, _)| put(self, loan)))),
        }
    }
}

/// In a stream, so many rounds are under way at once. What comes in one round can be used this many later.
pub(super) const LAG: usize = 3;

/// Messages between the ranks of a communicator. Those from one rank to another match in order.
pub(super) trait Network {
    /// Begins a stage. Returns `true` if `is_offloaded` and the provider has done the work.
    async fn enter(&mut self, work: &Work<'_>, is_offloaded: bool) -> Result<bool>;

    /// No step writes what another that is under way reads or writes. A copy is done at once.
    fn post(&mut self, step: Step);

    /// Stores `left op right` at once.
    fn reduce(&mut self, to: Data, left: Data, right: Data) -> Result<()>;

    /// Ends the round, and waits for all but the latest `running` rounds. There is no deadlock if both ends of each
    /// message have it in the same round.
    async fn end_round(&mut self, running: usize) -> Result<()>;
}

/// The network as one team sees it: its steps name places.
pub(super) struct Runner<'a, N> {
    pub network: &'a mut N,
    pub work: &'a Work<'a>,
    pub pattern: Pattern,
}

impl<N: Network> Runner<'_, N> {
    pub fn rank(&self) -> usize {
        self.work.place
    }

    pub fn size(&self) -> usize {
        self.work.size()
    }

    pub fn post(&mut self, mut step: Step) {
        if let Step::Send { to: peer, .. }
        | Step::Pass { to: peer, .. }
        | Step::Receive { from: peer, .. }
        | Step::Fold { from: peer, .. } = &mut step
        {
            *peer = self.work.team.members[*peer] as usize;
        }
        self.network.post(step);
    }

    pub fn finish(&mut self) -> impl Future<Output = Result<()>> {
        self.network.end_round(0)
    }

    /// Ends a round of a stream.
    pub fn flow(&mut self) -> impl Future<Output = Result<()>> {
        self.network.end_round(LAG - 1)
    }

    pub fn round<const COUNT: usize>(&mut self, steps: [Step; COUNT]) -> impl Future<Output = Result<()>> {
        steps.into_iter().for_each(|step| self.post(step));
        self.finish()
    }
}
