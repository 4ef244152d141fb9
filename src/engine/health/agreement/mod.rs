//! Agreeing on who is left of a communicator while more ranks may die, as a state machine with no I/O.
//!
//! The lowest rank that has not left leads. It decides once every other rank has left or follows
//! it, and the followers take its decision. A new leader first takes up any decision that a live
//! rank has, so no two live ranks ever differ while only dead ones are taken for gone.
//!
//! Ranks that have given each other up do decide differently. But each rank takes one decision, and a decision is acted
//! on only if it has a [majority](has_majority) and all its ranks have taken it. Ranks are those of the communicator.

use std::sync::Arc;

/// What a rank answers when it is asked how far it has got.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Stance {
    NotYet,
    /// It has dropped the communicator, or died.
    Left,
    /// It has been given up, and may go on elsewhere.
    Silent,
    Follows(usize),
    Decided(Arc<[Part]>),
}

/// What a decision says of a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Part {
    Stays,
    Left,
    Silent,
}

/// Whether the ranks that stay are more than half of those that have not ended, or half with the lowest.
pub(crate) fn has_majority(parts: &[Part]) -> bool {
    let [stay, silent] = [Part::Stays, Part::Silent].map(|part| parts.iter().filter(|&&it| it == part).count());
    stay > silent || (stay == silent && parts.iter().find(|&&part| part != Part::Left) == Some(&Part::Stays))
}

impl Stance {
    fn part(&self) -> Part {
        match self {
            Self::Left => Part::Left,
            Self::Silent => Part::Silent,
            _ => Part::Stays,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Agreement {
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
            self.stances[rank].part() == Part::Stays && self.stances[rank] != Stance::Follows(self.here)
        })
    }

    /// Takes a rank's answer, or with `Left` and `Silent` the news of its going. Only its end outdates its silence.
    pub fn hear(&mut self, from: usize, stance: Stance) {
        let is_final = self.stances[from].part() != Part::Stays && stance != Stance::Left;
        if from == self.here || is_final || matches!(self.stance(), Stance::Decided(_)) {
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
        let leader = self.stances.iter().position(|stance| stance.part() == Part::Stays).unwrap_or(self.here);
        self.stances[self.here] = Stance::Follows(leader);
        if leader == self.here && self.awaited().next().is_none() {
            self.decide(Stance::Decided(self.stances.iter().map(Stance::part).collect()));
        }
    }

    fn decide(&mut self, decision: Stance) {
        self.stances.fill(Stance::NotYet);
        self.stances[self.here] = decision;
    }
}

#[cfg(test)]
mod tests;
