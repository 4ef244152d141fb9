//! Which ranks are out of the job, and the log in which that is passed on.

use std::collections::HashMap;

use borsh::{BorshDeserialize, BorshSerialize};

use super::{Cause, Fate, Notice, Subject};

#[derive(Clone, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub(super) enum Verdict {
    Exited(usize),
    Died(usize),
    /// A side with a majority has given this rank up.
    Out(usize, Cause),
    /// These ranks reach no others, and are no majority. They accuse nobody, so that they cannot harm the rest of the job
    /// if their links come back. Each side takes the other for lost.
    Apart(Vec<usize>),
}

impl Verdict {
    /// The verdict as the last word on a connection.
    pub fn notice(&self) -> Notice {
        Notice::with_bytes(Subject::LastWord, 0, &borsh::to_vec(self).expect("a vector has room"))
    }

    pub fn of(notice: &Notice) -> Option<Self> {
        BorshDeserialize::deserialize(&mut notice.bytes()).ok()
    }
}

pub(super) struct Verdicts {
    rank: usize,
    size: usize,
    /// The first fate that is known of a rank stands, except that a death outweighs a supposed exit.
    fates: HashMap<usize, Fate>,
    /// In the order in which they were learnt. So a rank hears that it has been given up before it hears of a later exit.
    log: Vec<Verdict>,
    /// What this rank tells all that are lost to it, once it has been given up or has parted from the majority.
    parting: Option<Verdict>,
    has_loss: bool,
}

impl Verdicts {
    pub fn new(rank: usize, size: usize) -> Self {
        Self { rank, size, fates: HashMap::new(), log: Vec::new(), parting: None, has_loss: false }
    }

    /// Whether a rank is still in the job, as far as this one knows.
    pub fn is_in(&self, rank: usize) -> bool {
        !self.fates.contains_key(&rank)
    }

    /// The ranks that are, with this one.
    pub fn members(&self) -> impl Iterator<Item = usize> {
        (0..self.size).filter(|&rank| self.is_in(rank))
    }

    /// Whether any rank has gone in another way than by an exit.
    pub fn has_loss(&self) -> bool {
        self.has_loss
    }

    pub fn log(&self) -> &[Verdict] {
        &self.log
    }

    /// What to tell a rank that is lost and may live, whenever it is heard. Nothing else passes between the two again.
    pub fn word_for(&self, rank: usize) -> Option<Verdict> {
        let Fate::GivenUp(cause) = self.fates.get(&rank)? else { return None };
        Some(self.parting.clone().unwrap_or_else(|| Verdict::Out(rank, cause.clone())))
    }

    pub fn note_own_exit(&mut self) {
        self.log.push(Verdict::Exited(self.rank));
    }

    /// Returns the fates that are new. If there are any and the verdict `is_news`, it is passed on.
    pub fn adopt(&mut self, verdict: Verdict, is_news: bool) -> Vec<(usize, Fate)> {
        let fates = match &verdict {
            &Verdict::Exited(rank) | &Verdict::Died(rank) if rank == self.rank => Vec::new(),
            &Verdict::Died(rank) if self.fates.get(&rank) == Some(&Fate::Exited) => vec![(rank, Fate::Died)],
            &Verdict::Exited(rank) | &Verdict::Died(rank) | &Verdict::Out(rank, _) if !self.is_in(rank) => Vec::new(),
            &Verdict::Exited(rank) => vec![(rank, Fate::Exited)],
            &Verdict::Died(rank) => vec![(rank, Fate::Died)],
            Verdict::Out(rank, cause) => vec![(*rank, Fate::GivenUp(cause.clone()))],
            Verdict::Apart(side) => {
                let is_inside = |rank| side.binary_search(&rank).is_ok();
                let others = self.members().filter(|&rank| is_inside(rank) != is_inside(self.rank));
                let fates = Vec::from_iter(others.map(|rank| (rank, Fate::GivenUp(Cause::Apart))));
                if is_inside(self.rank) && !fates.is_empty() {
                    self.parting.get_or_insert(Verdict::Apart(vec![self.rank]));
                }
                fates
            }
        };
        self.fates.extend(fates.iter().cloned());
        if fates.first().is_some_and(|(rank, _)| *rank == self.rank) {
            // Every other rank is lost to one that has been given up.
            self.fates.extend(Vec::from_iter(self.members()).into_iter().map(|it| (it, Fate::GivenUp(Cause::Apart))));
            self.parting = Some(verdict.clone());
        }
        self.has_loss |= fates.iter().any(|(_, fate)| *fate != Fate::Exited);
        self.log.extend((is_news && !fates.is_empty()).then_some(verdict));
        fates
    }
}
