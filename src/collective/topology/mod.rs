//! How a communicator's ranks lie on nodes, as teams in levels.

mod build;
mod tour;

use std::ops::Range;
use std::sync::OnceLock;

pub(super) use self::tour::Tour;
use super::pattern::Searches;
use crate::engine::{Group, Place};

/// The most ranks that read each other's posts in one stage of a reduction.
pub(super) const WIDEST_TEAM: usize = 16;
/// The most ranks for which one board holds an alltoallv's table in a slot.
const WIDEST_BOARD: usize = 682;

/// Where a rank runs.
#[derive(Clone, Copy, Default)]
pub(super) struct Site {
    pub rack: u32,
    pub node: u32,
    pub place: Place,
    pub rail: u8,
}

/// The ways to arrange the ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) enum Arrangement {
    /// By cache, NUMA domain and node.
    #[default]
    Near,
    /// So that every team stands for consecutive ranks, in order.
    Ordered,
    /// All in one team.
    Flat,
}

/// The ranks that run a stage together. Each stands for itself and for the teams below that it keeps.
#[derive(Default)]
pub(super) struct Team {
    /// Its arrangement, and its index there.
    pub id: (Arrangement, u32),
    /// Whether it works on a board. Otherwise it sends messages.
    pub is_shared: bool,
    /// The communicator's rank at each place.
    pub members: Vec<u32>,
    /// The member at place `i` stands for the positions `firsts[i]..firsts[i + 1]`.
    pub firsts: Vec<u32>,
    /// Those that take the team's data to the next level: one for each slice in the innermost teams, and one
    /// in the others. The top teams have none.
    pub local_leaders: Vec<LocalLeader>,
    /// If it sends messages, its members by rack. Where several are on one node, as in the flat team, it is by node.
    pub tour: Tour,
    /// Whether it sends messages, and some of them cross an uplink.
    pub spans_racks: bool,
    pub searches: Searches,
}

#[derive(Clone, Copy, Default)]
pub(super) struct LocalLeader {
    pub place: usize,
    /// The index of its team at the next level, and its place there.
    above: (u32, u32),
}

/// A team, and one rank's place in it.
#[derive(Clone, Copy)]
pub(super) struct Level<'a> {
    pub team: &'a Team,
    pub place: usize,
}

impl Team {
    /// The positions that it stands for.
    pub fn span(&self) -> Range<usize> {
        self.firsts[0] as usize..self.firsts[self.members.len()] as usize
    }

    /// The stops of the first member's rack, or none if no uplink is in the way.
    pub fn first_rack(&self) -> Range<usize> {
        if self.spans_racks { self.tour.group(0) } else { 0..0 }
    }

    /// Whether no uplink lies between the members at two places.
    pub fn share_rack(&self, a: usize, b: usize) -> bool {
        !self.spans_racks || self.tour.group_at(self.tour.stop(a)) == self.tour.group_at(self.tour.stop(b))
    }

    /// The place of the member that stands for a position, if one does.
    pub fn place_of(&self, position: usize) -> Option<usize> {
        self.span().contains(&position).then(|| self.firsts.partition_point(|&first| first as usize <= position) - 1)
    }
}

impl Level<'_> {
    /// The positions that the rank stands for.
    pub fn span(self) -> Range<usize> {
        self.team.firsts[self.place] as usize..self.team.firsts[self.place + 1] as usize
    }

    /// The slice that the rank keeps, if any.
    pub fn slice(self) -> Option<usize> {
        self.team.local_leaders.iter().position(|local_leader| local_leader.place == self.place)
    }
}

/// Teams in levels, from the inside out. A long message is cut into slices, each of which has its own
/// teams above the innermost level, and so its own leader on each node.
#[derive(Default)]
pub(super) struct Hierarchy {
    pub teams: Vec<Team>,
    /// Each rank's innermost team, and its place there.
    innermost: Vec<(u32, u32)>,
    /// The rank at each position. A team stands for consecutive positions.
    pub order: Vec<u32>,
    pub is_in_rank_order: bool,
    pub nodes: usize,
    /// The ranks of the largest node.
    pub widest: usize,
    /// The most slices, and the rails that their leaders are on in turn.
    pub slices: usize,
    pub rails: usize,
}

impl Hierarchy {
    #[inline]
    pub fn innermost(&self, rank: usize) -> Level<'_> {
        self.level(self.innermost[rank])
    }

    #[inline]
    fn level(&self, (team, place): (u32, u32)) -> Level<'_> {
        Level { team: &self.teams[team as usize], place: place as usize }
    }

    /// A rank's teams from the inside out, if only the first `slices` are in use.
    pub fn climb(&self, rank: usize, slices: usize) -> impl Iterator<Item = Level<'_>> {
        std::iter::successors(Some(self.innermost(rank)), move |level| {
            Some(self.level(level.team.local_leaders[level.slice().filter(|&slice| slice < slices)?].above))
        })
    }

    pub fn position(&self, rank: usize) -> usize {
        self.innermost(rank).span().start
    }

    /// The team of the first slice's node leaders, if there are several nodes.
    pub fn top(&self) -> &Team {
        self.teams.iter().find(|team| !team.is_shared).expect("there are several nodes")
    }

    #[inline]
    pub fn is_one_team(&self) -> bool {
        self.teams.len() == 1
    }

    /// The team of all ranks, if there are several and they share one board.
    #[inline]
    pub fn only_board(&self) -> Option<&Team> {
        if let [team] = &self.teams[..] { (team.is_shared && team.members.len() > 1).then_some(team) } else { None }
    }
}

/// Communicators of the same ranks share it. Each arrangement is made when it is first needed.
pub(crate) struct Topology {
    sites: Vec<Site>,
    arranged: [OnceLock<Hierarchy>; 3],
}

impl Topology {
    pub fn of(group: &Group) -> Self {
        let engine = &group.engine;
        let site = |rank: usize| Site {
            rack: engine.racks[engine.nodes[rank] as usize],
            node: engine.nodes[rank],
            place: engine.places[rank],
            rail: engine.registry.routes.rails.of[rank],
        };
        Self::new(group.members.iter().map(|&rank| site(rank as usize)).collect())
    }

    pub(super) fn new(sites: Vec<Site>) -> Self {
        Self { sites, arranged: Default::default() }
    }

    #[inline]
    pub(super) fn near(&self) -> &Hierarchy {
        self.arranged[0].get_or_init(|| build::in_levels(&self.sites, Arrangement::Near))
    }

    #[inline]
    pub(super) fn arranged(&self, arrangement: Arrangement) -> &Hierarchy {
        let near = self.near();
        match arrangement {
            Arrangement::Ordered if !near.is_in_rank_order => {
                self.arranged[1].get_or_init(|| build::in_levels(&self.sites, arrangement))
            }
            Arrangement::Flat if !near.is_one_team() => self.arranged[2]
                .get_or_init(|| build::flat(arrangement, &self.sites, near.nodes == 1 && near.widest <= WIDEST_BOARD)),
            _ => near,
        }
    }

    #[inline]
    pub(super) fn team(&self, (arrangement, index): (Arrangement, u32)) -> &Team {
        &self.arranged(arrangement).teams[index as usize]
    }

    /// For each rail, the rank that leads each node on it. There is none if there is one node.
    pub fn leaders(&self) -> impl Iterator<Item = &[u32]> {
        self.near().teams.iter().filter(|team| !team.is_shared).take(self.near().rails).map(|team| &team.members[..])
    }
}
