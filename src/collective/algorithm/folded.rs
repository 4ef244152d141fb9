//! Brings a team down to a power of two, by letting neighbouring ranks pair off.
//!
//! The reductions that use it then combine neighbours at distance 1, 2, 4 and so on. They all
//! have the same tree, in rank order, and so give the same bits.

use crate::collective::schedule::{Data, Runner, Step};
use crate::error::Result;

#[derive(Clone, Copy)]
pub(super) struct Folded {
    /// The ranks that go on.
    pub size: usize,
    pairs: usize,
    /// The rank that goes on for its pair even if it is the upper one.
    root: usize,
}

impl Folded {
    pub fn new(runner: &impl Runner, root: usize) -> Self {
        let size = 1 << runner.size().ilog2();
        Self { size, pairs: runner.size() - size, root }
    }

    /// The place of a rank, or of its pair, among those that go on.
    pub fn place(self, rank: usize) -> usize {
        if rank < 2 * self.pairs { rank / 2 } else { rank - self.pairs }
    }

    pub fn rank(self, place: usize) -> usize {
        match place {
            _ if place == self.place(self.root) => self.root,
            _ if place < self.pairs => 2 * place,
            _ => place + self.pairs,
        }
    }

    fn partner(self, rank: usize) -> Option<usize> {
        (rank < 2 * self.pairs).then_some(rank ^ 1)
    }

    /// Returns where this rank's operand now is, or `None` if it has handed it over.
    pub async fn enter(self, runner: &mut impl Runner, input: Data, into: Data) -> Result<Option<Data>> {
        let rank = runner.rank();
        match self.partner(rank) {
            None => Ok(Some(input)),
            Some(to) if self.rank(self.place(rank)) == to => {
                runner.round([Step::Send { to, data: input }]).await.map(|()| None)
            }
            Some(from) => runner
                .round([Step::Fold { from, own: input, into, incoming_first: from < rank }])
                .await
                .map(|()| Some(into)),
        }
    }

    /// Gives the result to the ranks that handed over.
    pub async fn leave(self, runner: &mut impl Runner, data: Data) -> Result<()> {
        match self.partner(runner.rank()) {
            None => Ok(()),
            Some(from) if self.rank(self.place(from)) == from => runner.round([Step::Receive { from, data }]).await,
            Some(to) => runner.round([Step::Send { to, data }]).await,
        }
    }
}
