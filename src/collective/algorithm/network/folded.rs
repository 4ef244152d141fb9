//! Brings a team down to a power of two, by letting neighbouring ranks pair off.
//!
//! The reductions that use it then combine neighbours at distance 1, 2, 4 and so on. They all
//! have the same tree, in rank order, and so give the same bits.

use super::*;

#[derive(Clone, Copy)]
pub(super) struct Folded {
    /// The ranks that go on.
    pub size: usize,
    pairs: usize,
    /// The rank that goes on for its pair even if it is the upper one.
    root: usize,
}

impl Folded {
    pub fn new(runner: &Runner<'_, impl Network>, root: usize) -> Self {
        let size = 1 << runner.size().ilog2();
        Self { size, pairs: runner.size() - size, root }
    }

    /// What pairing off adds to a reduction of `len` bytes, if that takes the pairs `extra`.
    pub fn cost(case: &Case, len: usize, extra: f64) -> f64 {
        match case.size() - (1 << case.size().ilog2()) {
            0 => 0.0,
            // While only one pair has folded, its rank finds its partners' eager messages waiting. That saves a send.
            1 if len <= case.net.eager => extra - case.net.send(len),
            _ => extra,
        }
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
    pub async fn enter(self, runner: &mut Runner<'_, impl Network>, input: Data, into: Data) -> Result<Option<Data>> {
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
    pub async fn leave(self, runner: &mut Runner<'_, impl Network>, data: Data) -> Result<()> {
        match self.partner(runner.rank()) {
            None => Ok(()),
            Some(from) if self.rank(self.place(from)) == from => runner.round([Step::Receive { from, data }]).await,
            Some(to) => runner.round([Step::Send { to, data }]).await,
        }
    }
}
