//! Agreeing on who is left of a communicator while more ranks may die, as a state machine with no I/O.
//!
//! The lowest rank that has not left leads. It decides once every other rank has left or follows
//! it, and the followers take its decision. A new leader first takes up any decision that a live
//! rank has, so no two live ranks ever differ. It needs only that a rank is never taken for dead
//! while it lives, and is so in the end once it has died. Ranks are those of the communicator.

use std::sync::Arc;

/// What a rank answers when it is asked how far it has got.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Stance {
    NotYet,
    /// It has dropped the communicator, or died.
    Left,
    Follows(usize),
    /// Whether each rank stays.
    Decided(Arc<[bool]>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Agreement {
    here: usize,
    /// The latest of each rank, and this one's own.
    stances: Vec<Stance>,
}

impl Agreement {
    pub fn new(here: usize, size: usize) -> Self {
        let mut agreement = Self { here, stances: vec![Stance::NotYet; size] };
        agreement.stances[here] = Stance::Follows(0);
        agreement.settle();
        agreement
    }

    pub fn stance(&self) -> &Stance {
        &self.stances[self.here]
    }

    /// The ranks to ask, again and again.
    pub fn awaited(&self) -> impl Iterator<Item = usize> {
        let leader = if let Stance::Follows(leader) = *self.stance() { Some(leader) } else { None };
        let asked =
            leader.map_or(0..0, |leader| if leader == self.here { 0..self.stances.len() } else { leader..leader + 1 });
        asked.filter(|&rank| {
            !matches!(self.stances[rank], Stance::Left) && self.stances[rank] != Stance::Follows(self.here)
        })
    }

    /// Takes a rank's answer, or with `Left` the news of its death.
    pub fn hear(&mut self, from: usize, stance: Stance) {
        if from == self.here || self.stances[from] == Stance::Left || matches!(self.stance(), Stance::Decided(_)) {
            return;
        }
        match stance {
            // A rank that has given up on a leader has told the next that it follows, and must not go back.
            Stance::Decided(_) if self.awaited().any(|rank| rank == from) => self.decide(stance),
            Stance::Decided(_) => {}
            _ => {
                self.stances[from] = stance;
                self.settle();
            }
        }
    }

    fn settle(&mut self) {
        let leader = self.stances.iter().position(|stance| *stance != Stance::Left).unwrap_or(self.here);
        self.stances[self.here] = Stance::Follows(leader);
        if leader == self.here && self.awaited().next().is_none() {
            self.decide(Stance::Decided(self.stances.iter().map(|stance| *stance != Stance::Left).collect()));
        }
    }

    fn decide(&mut self, decision: Stance) {
        self.stances.fill(Stance::NotYet);
        self.stances[self.here] = decision;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, HashSet};

    use super::*;

    #[derive(Clone, PartialEq, Eq, Hash)]
    enum Rank {
        Outside,
        Inside(Agreement),
        Dropped,
        Dead,
    }

    #[derive(Clone, PartialEq, Eq, Hash)]
    struct World {
        ranks: Vec<Rank>,
        /// The answers on their way, by asker and answerer. A question on its way is one not yet asked.
        answers: BTreeMap<(usize, usize), Stance>,
    }

    impl World {
        fn with(&self, change: impl FnOnce(&mut Self)) -> Self {
            let mut next = self.clone();
            change(&mut next);
            let listens = |rank: &Rank| matches!(rank, Rank::Inside(it) if !matches!(it.stance(), Stance::Decided(_)));
            next.answers.retain(|&(to, _), _| listens(&next.ranks[to]));
            next
        }

        fn hear(&mut self, to: usize, from: usize, stance: Stance) {
            if let Rank::Inside(agreement) = &mut self.ranks[to] {
                agreement.hear(from, stance);
            }
        }

        /// What may come next when no more ranks are lost.
        fn steps(&self) -> Vec<Self> {
            let mut next = Vec::new();
            for (rank, state) in self.ranks.iter().enumerate() {
                if *state == Rank::Outside {
                    next.push(self.with(|it| it.ranks[rank] = Rank::Inside(Agreement::new(rank, self.ranks.len()))));
                }
                let Rank::Inside(agreement) = state else { continue };
                for (other, theirs) in self.ranks.iter().enumerate() {
                    if let Some(stance) = self.answers.get(&(rank, other)) {
                        next.push(self.with(|it| {
                            it.answers.remove(&(rank, other));
                            it.hear(rank, other, stance.clone());
                        }));
                    } else if agreement.awaited().any(|awaited| awaited == other) && *theirs != Rank::Dead {
                        let stance = match theirs {
                            Rank::Inside(theirs) => theirs.stance().clone(),
                            Rank::Outside => Stance::NotYet,
                            _ => Stance::Left,
                        };
                        next.push(self.with(|it| _ = it.answers.insert((rank, other), stance)));
                    }
                    if *theirs == Rank::Dead {
                        next.push(self.with(|it| it.hear(rank, other, Stance::Left)));
                    }
                }
            }
            next
        }

        /// Any rank may die, and one that has not decided may drop the communicator.
        fn losses(&self, most: usize) -> impl Iterator<Item = Self> {
            let lost = self.ranks.iter().filter(|rank| matches!(rank, Rank::Dead | Rank::Dropped)).count();
            let fates = (0..self.ranks.len()).flat_map(|rank| [(rank, Rank::Dead), (rank, Rank::Dropped)]);
            let may_meet = move |(rank, fate): &(usize, Rank)| match &self.ranks[*rank] {
                Rank::Inside(it) => lost < most && (*fate == Rank::Dead || !matches!(it.stance(), Stance::Decided(_))),
                other => lost < most && *other == Rank::Outside,
            };
            fates.filter(may_meet).map(|(rank, fate)| self.with(|it| it.ranks[rank] = fate))
        }

        /// Each live rank, and its decision if it has one.
        fn decisions(&self) -> Vec<(usize, Option<&[bool]>)> {
            let live = self.ranks.iter().enumerate().filter_map(|(rank, state)| match state {
                Rank::Inside(it) => {
                    Some((rank, if let Stance::Decided(stays) = it.stance() { Some(&**stays) } else { None }))
                }
                Rank::Outside => Some((rank, None)),
                _ => None,
            });
            live.collect()
        }

        /// Whether all live ranks decide if every step is taken in turn.
        fn ends(&self) -> bool {
            let mut world = self.clone();
            for turn in 0..10_000usize {
                if world.decisions().iter().all(|decision| decision.1.is_some()) {
                    return true;
                }
                let mut steps = world.steps();
                world = steps.swap_remove(fastrand::Rng::with_seed(turn as u64).usize(..steps.len()));
            }
            false
        }
    }

    #[test]
    fn live_ranks_agree_under_every_order_of_answers_and_up_to_two_losses() {
        for size in 1..=4 {
            let start = World { ranks: vec![Rank::Outside; size], answers: BTreeMap::new() };
            let (mut seen, mut open, mut outcomes) = (HashSet::from([start.clone()]), vec![start], HashSet::new());
            while let Some(world) = open.pop() {
                let decisions = world.decisions();
                if let Some(first) = decisions.iter().find_map(|decision| decision.1) {
                    assert!(
                        decisions.iter().all(|(rank, other)| first[*rank] && other.is_none_or(|other| other == first))
                    );
                    outcomes.insert(first.to_vec());
                }
                assert!(!seen.len().is_multiple_of(16) || world.ends());
                open.extend(world.steps().into_iter().chain(world.losses(2)).filter(|next| seen.insert(next.clone())));
            }
            // Every group that lacks at most two ranks has come out.
            assert_eq!(outcomes.len(), [1, 3, 7, 11][size - 1]);
        }
    }
}
