//! Receiving several operands in one round, and combining them in order once all have come.
//!
//! Every member brackets them alike, so all get the same bits. With a count that is no power of two, the first ones pair
//! off until it is one, and those are then combined as a balanced tree. Groups that are
//! [subtrees](crate::collective::pattern::Grouping::Bracketed) of that give the same bits at any radix.

use std::ops::Range;

use super::*;

/// Where subtree `index` starts, if the bracketing of `count` operands is cut into so many `subtrees`: a power of two.
pub(super) fn subtree_start(count: usize, subtrees: usize, index: usize) -> usize {
    let leaves = 1 << count.ilog2();
    let leaf = index * (leaves / subtrees);
    leaf + leaf.min(count - leaves)
}

#[derive(Clone, Copy)]
pub(super) struct Operands {
    pub count: usize,
    /// This member's own, and its place among them. It is not written unless it is `into`.
    pub own: Option<(usize, Data)>,
    pub into: Data,
    /// Where the others may be kept, one after another.
    pub room: Data,
    /// Whether this round also sends what `into` holds.
    pub is_into_sent: bool,
    /// Whether the bracketing is a balanced tree from the last operand backwards, as a scan's is.
    pub is_from_end: bool,
}

impl Operands {
    /// With this member's own at a place.
    pub fn new(count: usize, own: (usize, Data), into: Data, room: Data) -> Self {
        Self { count, own: Some(own), into, room, is_into_sent: false, is_from_end: false }
    }

    /// The own operand, if there is one other, which can be combined with it as it comes.
    fn folds(&self) -> Option<(usize, Data)> {
        self.own.filter(|_| self.count == 2 && !self.is_into_sent)
    }

    /// The bytes of room that it needs.
    pub fn room_needed(&self) -> usize {
        if self.folds().is_some() { 0 } else { (self.count - usize::from(self.own.is_some())) * self.into.len }
    }

    fn operand(&self, index: usize) -> Data {
        let slot = match self.own {
            Some((place, own)) if place == index => return own,
            Some((place, _)) => index - usize::from(place < index),
            None => index,
        };
        Data { len: self.into.len, ..self.room.shifted(slot * self.into.len) }
    }

    /// Posts the receives. `sources` has the member that each operand but the own comes from, in their order.
    pub fn receive(&self, runner: &mut Runner<'_, impl Network>, sources: impl Iterator<Item = usize>) {
        let others = (0..self.count).filter(|&index| self.own.is_none_or(|own| own.0 != index));
        for (index, from) in others.zip(sources) {
            runner.post(match self.folds() {
                Some((_, own)) => Step::Fold { from, own, into: self.into, incoming_first: index == 0 },
                None => Step::Receive { from, data: self.operand(index) },
            });
        }
    }

    /// Leaves the result in `into`, once the round is over.
    pub fn combine(&self, runner: &mut Runner<'_, impl Network>) -> Result<()> {
        match self.count {
            _ if self.folds().is_some() => {}
            1 => runner.post(Step::Copy { to: self.into, from: self.operand(0) }),
            count => _ = self.combine_range(runner.network, 0..count, Some(self.into))?,
        }
        Ok(())
    }

    /// Returns where the result is. Unless it has a place to go `to`, it takes that of an operand that has come.
    fn combine_range(&self, network: &mut impl Network, range: Range<usize>, to: Option<Data>) -> Result<Data> {
        let middle = match range.len() {
            1 => return Ok(self.operand(range.start)),
            count if self.is_from_end => range.end - count.next_power_of_two() / 2,
            count => range.start + subtree_start(count, 2, 1),
        };
        let left = self.combine_range(network, range.start..middle, None)?;
        let right = self.combine_range(network, middle..range.end, None)?;
        let is_left_own = range.start + 1 == middle && self.own.is_some_and(|own| own.0 == range.start);
        let to = to.unwrap_or(if is_left_own { right } else { left });
        network.reduce(to, left, right).map(|()| to)
    }
}
