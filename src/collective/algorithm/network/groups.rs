//! Who comes together in each round, at any radix and for any number of members.
//!
//! Level 0 has the members, each at a **position**. Round `l` joins runs of the groups of level `l`, its **children**, into
//! the groups of level `l + 1`, until one is left. Groups need not be equal, so no count of members costs an extra round.

use std::ops::Range;

use super::operands::subtree_start;
use super::*;
use crate::collective::pattern::{radices, root};
use crate::collective::topology::Team;

/// Enough for a million members at radix 2, and for any number at a higher one.
pub(super) const MOST_ROUNDS: usize = 20;

#[derive(Clone, Copy)]
pub(super) struct Groups<'a> {
    team: &'a Team,
    grouping: Grouping,
    /// The groups of each level.
    counts: [u32; MOST_ROUNDS + 1],
    pub rounds: usize,
}

/// The ways to group a team.
pub(super) fn groupings(team: &Team, grouping: Grouping) -> impl Iterator<Item = Pattern> + use<> {
    let (size, racks, narrowest) = (team.members.len(), team.tour.groups(), team.tour.narrowest);
    let mut firsts = match grouping {
        Grouping::Even => Vec::from_iter(radices(size).flat_map(|radix| [size / radix, size.div_ceil(radix)])),
        Grouping::Bracketed => Vec::from_iter(powers_below(size).filter(|&groups| groups < size)),
        Grouping::Racks => Vec::from_iter((1..=narrowest.min(8)).map(|each| each * racks).filter(|&all| all < size)),
    };
    firsts.sort_unstable();
    firsts.dedup();
    // Of patterns that cost the same, the first is taken. One that starts narrow gets every member's first message out soonest.
    firsts.into_iter().rev().flat_map(move |groups| {
        let joined = if grouping == Grouping::Racks { racks } else { groups };
        let mut radices = match grouping {
            Grouping::Bracketed => Vec::from_iter(powers_below(joined).map(|power| 2 * power)),
            _ => Vec::from_iter((1..=joined.ilog2()).flat_map(|rounds| [0, 1].map(|more| root(joined, rounds) + more))),
        };
        radices.retain(|&radix| radix <= joined && joined / radix < radix.saturating_pow(MOST_ROUNDS as u32 - 3));
        radices.extend(radices.is_empty().then_some(2));
        radices.sort_unstable();
        radices.dedup();
        let pattern =
            move |radix| Pattern { grouping, groups: groups as u32, radix: radix as u32, ..Pattern::default() };
        radices.into_iter().rev().map(pattern)
    })
}

/// The most children that any round joins.
#[cfg(feature = "cli")]
pub fn widest_round(team: &Team, pattern: Pattern) -> usize {
    let groups = Groups::new(team, pattern);
    (0..groups.rounds).map(|round| groups.widths(round)[1]).max().unwrap_or(1)
}

impl<'a> Groups<'a> {
    pub fn new(team: &'a Team, Pattern { grouping, groups, radix, .. }: Pattern) -> Self {
        let (mut counts, mut rounds, racks) = ([1; MOST_ROUNDS + 1], 1, team.tour.groups() as u32);
        counts[..2].copy_from_slice(&[team.members.len() as u32, groups]);
        while counts[rounds] > 1 {
            let is_within_racks = grouping == Grouping::Racks && counts[rounds] > racks;
            counts[rounds + 1] = if is_within_racks { racks } else { (counts[rounds] / radix).max(1) };
            rounds += 1;
        }
        Self { team, grouping, counts, rounds }
    }

    pub fn count(&self, level: usize) -> usize {
        self.counts[level] as usize
    }

    pub fn place(&self, position: usize) -> usize {
        if self.grouping == Grouping::Racks { self.team.tour.place(position) } else { position }
    }

    pub fn position(&self, place: usize) -> usize {
        if self.grouping == Grouping::Racks { self.team.tour.stop(place) } else { place }
    }

    /// The first child of a group that a round makes. After the last group it is the end.
    fn first_child(&self, round: usize, group: usize) -> usize {
        let (children, groups) = (self.count(round), self.count(round + 1));
        match self.grouping {
            _ if group == 0 || group == groups => children * group.min(1),
            Grouping::Bracketed if round == 0 => subtree_start(children, groups, group),
            Grouping::Racks if round == 0 => {
                let each = groups / self.team.tour.groups();
                let rack = self.team.tour.group(group / each);
                rack.start + group % each * rack.len() / each
            }
            _ => group * children / groups,
        }
    }

    pub fn children(&self, round: usize, group: usize) -> Range<usize> {
        self.first_child(round, group)..self.first_child(round, group + 1)
    }

    /// The group of each level that a position is in.
    pub fn path(&self, position: usize) -> [u32; MOST_ROUNDS + 1] {
        let mut path = [position as u32; MOST_ROUNDS + 1];
        for round in 0..self.rounds {
            let mut groups = 0..self.count(round + 1);
            while groups.len() > 1 {
                let middle = groups.start.midpoint(groups.end);
                let is_later = self.first_child(round, middle) <= path[round] as usize;
                groups = if is_later { middle..groups.end } else { groups.start..middle };
            }
            path[round + 1] = groups.start as u32;
        }
        path
    }

    /// The groups of a `lower` level that make up a group.
    pub fn span(&self, level: usize, group: usize, lower: usize) -> Range<usize> {
        let first = |group| (lower..level).rev().fold(group, |group, round| self.first_child(round, group));
        first(group)..first(group + 1)
    }

    /// The fewest and the most children that a round's groups have.
    pub fn widths(&self, round: usize) -> [usize; 2] {
        let (children, groups, tour) = (self.count(round), self.count(round + 1), &self.team.tour);
        match self.grouping {
            Grouping::Bracketed if round == 0 => [groups - 1, 0].map(|group| self.children(0, group).len()),
            Grouping::Racks if round == 0 => {
                let each = groups / tour.groups();
                [tour.narrowest / each, tour.widest.div_ceil(each)]
            }
            _ => [children / groups, children.div_ceil(groups)],
        }
    }

    /// The most messages that one of the groups of a `lower` level sends in an [`Exchange`].
    pub fn load(&self, round: usize, lower: usize) -> f64 {
        let (others, mean) = ((self.widths(round)[1] - 1) as f64, self.count(lower) as f64 / self.count(round) as f64);
        let fewest = match self.grouping {
            _ if round == lower => 1,
            Grouping::Bracketed | Grouping::Racks if lower == 0 => {
                self.widths(0)[0] * (self.count(1) / self.count(round))
            }
            _ => self.count(lower) / self.count(round),
        };
        (others * mean / fewest as f64).ceil()
    }

    /// How many messages leave a rack in a round in which so many members each send one to every other child.
    pub fn crossing(&self, round: usize, senders: usize) -> f64 {
        let firsts = self.children(round, 0).map(|child| self.place(self.span(round, child, 0).start));
        let far = if self.team.spans_racks { firsts.filter(|&it| !self.team.share_rack(0, it)).count() } else { 0 };
        far as f64 * ((senders * self.team.tour.widest) as f64 / self.count(0) as f64).max(1.0)
    }
}

/// A round in which every part of every child gets what each other child has, from one part of that child. The parts are
/// the groups of a lower level. Parts with the same index serve each other, and those that are left over are dealt out.
#[derive(Clone, Copy)]
pub(super) struct Exchange<'a> {
    groups: &'a Groups<'a>,
    round: usize,
    lower: usize,
    /// The first child, their number, and which of them this member is in.
    first: usize,
    pub count: usize,
    pub own: usize,
    /// The index of this member's part in its child, and how many parts that has.
    index: usize,
    parts: usize,
}

impl<'a> Exchange<'a> {
    pub fn new(groups: &'a Groups<'a>, round: usize, lower: usize, path: &[u32]) -> Self {
        let (children, parts) =
            (groups.children(round, path[round + 1] as usize), groups.span(round, path[round] as usize, lower));
        let (own, index) = (path[round] as usize - children.start, path[lower] as usize - parts.start);
        Self { groups, round, lower, first: children.start, count: children.len(), own, index, parts: parts.len() }
    }

    /// The parts of a child.
    pub fn span(self, child: usize) -> Range<usize> {
        self.groups.span(self.round, self.first + child, self.lower)
    }

    /// The other children, starting after this member's so that not all turn to the same at once.
    pub fn others(self) -> impl Iterator<Item = usize> {
        (self.own + 1..self.count).chain(0..self.own)
    }

    /// The part of a child that serves this member.
    pub fn server(self, child: usize) -> usize {
        let parts = self.span(child);
        parts.start + if self.index < parts.len() { self.index } else { (self.index + self.own) % parts.len() }
    }

    /// The parts that this member serves.
    pub fn clients(self) -> impl Iterator<Item = usize> {
        self.others().flat_map(move |child| {
            let parts = self.span(child);
            let left_over = (self.parts..parts.len()).filter(move |index| (index + child) % self.parts == self.index);
            (self.index < parts.len())
                .then_some(self.index)
                .into_iter()
                .chain(left_over)
                .map(move |index| parts.start + index)
        })
    }
}
