//! The agreement in every order of answers, losses and a split.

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
    /// Once the network has split, a bit for each rank on the side that rank 0 is not on.
    far_side: u8,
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

    fn are_apart(&self, a: usize, b: usize) -> bool {
        (self.far_side >> a ^ self.far_side >> b) & 1 == 1
    }

    /// What may come next when nothing more goes wrong.
    fn steps(&self) -> Vec<Self> {
        let mut next = Vec::new();
        for (rank, state) in self.ranks.iter().enumerate() {
            if *state == Rank::Outside {
                next.push(self.with(|it| it.ranks[rank] = Rank::Inside(Agreement::new(rank, self.ranks.len()))));
            }
            let Rank::Inside(agreement) = state else { continue };
            for (other, theirs) in self.ranks.iter().enumerate() {
                let (is_awaited, is_apart) = (agreement.awaited().any(|it| it == other), self.are_apart(rank, other));
                if let Some(stance) = self.answers.get(&(rank, other)) {
                    next.push(self.with(|it| {
                        it.answers.remove(&(rank, other));
                        it.hear(rank, other, stance.clone());
                    }));
                } else if is_awaited && *theirs != Rank::Dead && !is_apart {
                    let stance = match theirs {
                        Rank::Inside(theirs) => theirs.stance().clone(),
                        Rank::Outside => Stance::NotYet,
                        _ => Stance::Left,
                    };
                    next.push(self.with(|it| _ = it.answers.insert((rank, other), stance)));
                }
                if is_apart
                    && !matches!(agreement.stance(), Stance::Decided(_))
                    && agreement.stances[other].part() == Part::Stays
                {
                    next.push(self.with(|it| {
                        it.answers.remove(&(rank, other));
                        it.hear(rank, other, Stance::Silent);
                    }));
                } else if *theirs == Rank::Dead && !is_apart {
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

    fn splits(&self) -> impl Iterator<Item = Self> {
        (2..1 << self.ranks.len())
            .step_by(2)
            .filter(|_| self.far_side == 0)
            .map(|side| self.with(|it| it.far_side = side))
    }

    /// Each live rank, and its decision if it has one.
    fn decisions(&self) -> Vec<(usize, Option<&[Part]>)> {
        let live = self.ranks.iter().enumerate().filter_map(|(rank, state)| match state {
            Rank::Inside(it) => {
                Some((rank, if let Stance::Decided(parts) = it.stance() { Some(&**parts) } else { None }))
            }
            Rank::Outside => Some((rank, None)),
            _ => None,
        });
        live.collect()
    }

    /// The decisions that can be acted on: they have a majority, and all that stay have taken them.
    fn going_on(&self) -> HashSet<&[Part]> {
        let decisions = self.decisions();
        let has_taken = |parts: &[Part], rank| parts[rank] != Part::Stays || decisions.contains(&(rank, Some(parts)));
        let is_taken = |parts: &&[Part]| (0..parts.len()).all(|rank| has_taken(parts, rank));
        decisions.iter().filter_map(|it| it.1).filter(|parts| has_majority(parts)).filter(is_taken).collect()
    }

    /// Where it ends if every step is taken in turn, which is when all live ranks have decided.
    fn end(&self) -> Self {
        let mut world = self.clone();
        for turn in 0..10_000 {
            if world.decisions().iter().all(|decision| decision.1.is_some()) {
                return world;
            }
            let mut steps = world.steps();
            world = steps.swap_remove(fastrand::Rng::with_seed(turn).usize(..steps.len()));
        }
        panic!("some rank never decides")
    }
}

fn start(size: usize) -> World {
    World { ranks: vec![Rank::Outside; size], answers: BTreeMap::new(), far_side: 0 }
}

/// Shows `check` every world that can come about with so many losses, and perhaps a split.
fn explore(size: usize, losses: usize, may_split: bool, mut check: impl FnMut(&World)) {
    let (mut seen, mut open) = (HashSet::from([start(size)]), vec![start(size)]);
    while let Some(world) = open.pop() {
        check(&world);
        seen.len().is_multiple_of(if may_split { 256 } else { 16 }).then(|| check(&world.end()));
        let next = world.steps().into_iter().chain(world.losses(losses)).chain(world.splits().filter(|_| may_split));
        open.extend(next.filter(|next| seen.insert(next.clone())));
    }
}

#[test]
fn live_ranks_agree_under_every_order_of_answers_and_up_to_two_losses() {
    for size in 1..=4 {
        let mut outcomes = HashSet::new();
        explore(size, 2, false, |world| {
            let decisions = world.decisions();
            if let Some(first) = decisions.iter().find_map(|decision| decision.1) {
                let agrees =
                    |(rank, own): &(usize, Option<_>)| first[*rank] == Part::Stays && own.is_none_or(|it| it == first);
                assert!(decisions.iter().all(agrees) && has_majority(first));
                outcomes.insert(first.to_vec());
            }
        });
        // Every group that lacks at most two ranks has come out.
        assert_eq!(outcomes.len(), [1, 3, 7, 11][size - 1]);
    }
}

fn split_in_every_order(size: usize, losses: usize) {
    let mut has_divided = false;
    explore(size, losses, true, |world| {
        assert!(world.going_on().len() <= 1);
        has_divided |= HashSet::<_>::from_iter(world.decisions().iter().filter_map(|it| it.1)).len() > 1;
    });
    assert!(has_divided);
}

#[test]
fn at_most_one_side_goes_on_whenever_the_network_splits() {
    split_in_every_order(2, 1);
    split_in_every_order(3, 2);
}

#[test]
#[ignore = "takes a minute"]
fn at_most_one_side_of_four_ranks_goes_on_whenever_the_network_splits() {
    split_in_every_order(4, 0);
}

#[test]
fn the_side_that_goes_on_has_more_than_half_of_the_ranks_that_have_not_ended_or_half_with_the_lowest() {
    for size in 2..=6 {
        for (mut world, dead) in start(size).splits().flat_map(|world| (0..size).map(move |dead| (world.clone(), dead)))
        {
            // The ranks on the dead one's side see its end, and to the others it is silent.
            (0..dead)
                .for_each(|rank| world.ranks[rank] = if world.are_apart(0, rank) { Rank::Outside } else { Rank::Dead });
            let side = |far| {
                Vec::from_iter((0..size).filter(|&it| world.are_apart(0, it) == far && world.ranks[it] != Rank::Dead))
            };
            let (near, far) = (side(false), side(true));
            let expected = match () {
                () if near.len() > far.len() || (near.len() == far.len() && near[0] < far[0]) => Some(near),
                () => (2 * far.len() > size).then_some(far),
            };
            let stay = |parts: &[Part]| Vec::from_iter((0..size).filter(|&rank| parts[rank] == Part::Stays));
            assert_eq!(world.end().going_on().into_iter().map(stay).next(), expected);
        }
    }
}
