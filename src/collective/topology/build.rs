//! Arranging ranks in teams. Every rank works out the same ones, with no exchange.

use std::collections::HashMap;

use super::{Arrangement, Hierarchy, LocalLeader, Site, Team, Tour, WIDEST_TEAM};
use crate::collective::schedule::share_start;
use crate::engine::Place;

/// Up to this many ranks gain less from keeping to a cache than another level costs them.
const ALWAYS_ONE_TEAM: usize = 4;

/// Ranks that have been brought under one local leader for each slice.
struct Branch {
    end: u32,
    domain: u8,
    holders: Vec<Holder>,
}

#[derive(Clone, Copy)]
struct Holder {
    rank: u32,
    /// The team that it keeps, and which of its local leaders it is.
    below: Option<(usize, usize)>,
    /// Whether it goes on to lead its node.
    leads: bool,
}

/// As few runs of at most `WIDEST_TEAM` as can be, of nearly one length.
fn evenly<T>(all: &[T]) -> impl Iterator<Item = &[T]> {
    let count = all.len().div_ceil(WIDEST_TEAM);
    (0..count).map(move |run| &all[share_start(all.len(), 1, count, run)..share_start(all.len(), 1, count, run + 1)])
}

/// Gathers the items with equal keys, in the order in which the keys first come.
pub(super) fn by_key<K: std::hash::Hash + Eq>(ranks: &[u32], key: impl Fn(u32) -> K) -> Vec<Vec<u32>> {
    let (mut groups, mut indices) = (Vec::<Vec<u32>>::new(), HashMap::new());
    for &rank in ranks {
        let index = *indices.entry(key(rank)).or_insert(groups.len());
        groups.resize_with(groups.len().max(index + 1), Vec::new);
        groups[index].push(rank);
    }
    groups
}

/// A node's innermost teams, each with its domain: by cache or else by domain, if that leaves none under `least`.
fn innermost(node: &[u32], place: impl Fn(u32) -> Place, least: usize) -> Vec<(u8, Vec<u32>)> {
    let domains = by_key(node, |rank| place(rank).domain);
    let caches = domains.iter().flat_map(|domain| by_key(domain, |rank| place(rank).cache)).collect();
    let suits =
        |groups: &Vec<Vec<u32>>| node.len() > ALWAYS_ONE_TEAM && groups.iter().all(|group| group.len() >= least);
    match [caches, domains].into_iter().find(suits) {
        Some(groups) => {
            groups.iter().flat_map(|group| evenly(group)).map(|team| (place(team[0]).domain, team.to_vec())).collect()
        }
        None => evenly(node).map(|team| (0, team.to_vec())).collect(),
    }
}

/// The leader of each slice on a node: the lowest rank on the slice's rail, in a team that has the fewest so far.
fn leaders(teams: &[(u8, Vec<u32>)], slices: usize, suits: impl Fn(u32, usize) -> bool) -> Vec<u32> {
    let (mut leaders, mut counts) = (Vec::new(), vec![0; teams.len()]);
    for slice in 0..slices {
        let all = teams.iter().enumerate().flat_map(|(team, (_, ranks))| ranks.iter().map(move |&rank| (team, rank)));
        let free = all.filter(|&(_, rank)| suits(rank, slice) && !leaders.contains(&rank));
        let (team, rank) =
            free.min_by_key(|&(team, rank)| (counts[team], rank)).expect("there are no more slices than that");
        counts[team] += 1;
        leaders.push(rank);
    }
    leaders
}

struct Builder {
    arrangement: Arrangement,
    made: Hierarchy,
}

impl Builder {
    /// Makes a team of holders, each of which stands for the positions up to its end.
    fn team(
        &mut self,
        start: u32,
        members: impl Iterator<Item = (Holder, u32)>,
        is_shared: bool,
        local_leaders: &[usize],
    ) -> usize {
        let (Hierarchy { teams, innermost, .. }, mut firsts, mut ranks) = (&mut self.made, vec![start], Vec::new());
        let index = teams.len();
        for (place, (holder, end)) in members.enumerate() {
            let link = match holder.below {
                Some((team, local_leader)) => &mut teams[team].local_leaders[local_leader].above,
                None => &mut innermost[holder.rank as usize],
            };
            *link = (index as u32, place as u32);
            ranks.push(holder.rank);
            firsts.push(end);
        }
        let local_leaders =
            local_leaders.iter().map(|&place| LocalLeader { place, ..LocalLeader::default() }).collect();
        let (id, tour) = ((self.arrangement, index as u32), Tour::default());
        teams.push(Team { id, is_shared, members: ranks, firsts, local_leaders, tour, ..Team::default() });
        index
    }

    /// An innermost team, in which each leader keeps its own slice.
    fn leaf(&mut self, domain: u8, ranks: &[u32], leaders: &[u32]) -> Branch {
        let start = self.made.order.len() as u32;
        self.made.order.extend(ranks);
        let mut others = (0..ranks.len()).filter(|&place| !leaders.contains(&ranks[place]));
        let local_leader = |leader| ranks.iter().position(|rank| rank == leader).or_else(|| others.next());
        let local_leaders: Vec<_> = leaders.iter().filter_map(local_leader).collect();
        let members =
            ranks.iter().zip(start + 1..).map(|(&rank, end)| (Holder { rank, below: None, leads: false }, end));
        let team = (ranks.len() > 1).then(|| self.team(start, members, true, &local_leaders));
        let holder = |(slice, &place): (usize, &usize)| Holder {
            rank: ranks[place],
            below: team.map(|team| (team, slice)),
            leads: ranks[place] == leaders[slice],
        };
        Branch {
            end: start + ranks.len() as u32,
            domain,
            holders: local_leaders.iter().enumerate().map(holder).collect(),
        }
    }

    /// A team for each slice, of the branches' holders of it. The branches' positions begin at `start`.
    fn join(&mut self, start: u32, branches: &[Branch], is_shared: bool) -> Branch {
        let mut holder = |slice: usize| {
            let leading = branches.iter().position(|branch| branch.holders[slice].leads);
            let local_leader = leading.unwrap_or(slice % branches.len());
            let members = branches.iter().map(|branch| (branch.holders[slice], branch.end));
            let below = (branches.len() > 1).then(|| (self.team(start, members, is_shared, &[local_leader]), 0));
            let holder = branches[local_leader].holders[slice];
            Holder { below: below.or(holder.below), ..holder }
        };
        let holders = (0..branches[0].holders.len()).map(&mut holder).collect();
        Branch { end: branches[branches.len() - 1].end, domain: branches[0].domain, holders }
    }

    /// Joins branches on boards, in as many levels as it takes.
    fn join_all(&mut self, start: u32, branches: &[Branch]) -> Branch {
        if branches.len() <= WIDEST_TEAM {
            return self.join(start, branches, true);
        }
        let joined = self.join_each(start, evenly(branches));
        self.join_all(start, &joined)
    }

    fn join_each<'a>(&mut self, mut start: u32, runs: impl Iterator<Item = &'a [Branch]>) -> Vec<Branch> {
        runs.map(|run| self.join_all(std::mem::replace(&mut start, run[run.len() - 1].end), run)).collect()
    }
}

pub(super) fn in_levels(sites: &[Site], arrangement: Arrangement) -> Hierarchy {
    let (site, ranks) = (|rank: u32| sites[rank as usize], Vec::from_iter(0..sites.len() as u32));
    let is_near = arrangement == Arrangement::Near;
    let nodes = match is_near {
        true => by_key(&ranks, |rank| site(rank).node),
        false => ranks.chunk_by(|&a, &b| site(a).node == site(b).node).map(<[u32]>::to_vec).collect(),
    };
    // Only a rail on which every node has ranks can carry a slice.
    let fewest_on = |rail| nodes.iter().map(|node| node.iter().filter(|&&rank| site(rank).rail == rail).count()).min();
    let rails: Vec<_> = (0..8).filter(|&rail| nodes.len() > 1 && fewest_on(rail) > Some(0)).collect();
    let place = |rank| if is_near { site(rank).place } else { Place::default() };
    let teams: Vec<_> = nodes.iter().map(|node| innermost(node, place, rails.len().max(2))).collect();
    let limits = teams.iter().flatten().map(|team| team.1.len());
    let most = limits.chain(rails.iter().filter_map(|&rail| Some(rails.len() * fewest_on(rail)?))).min().unwrap_or(1);
    let used = rails.len().clamp(1, most);

    let made = Hierarchy {
        innermost: vec![(0, 0); sites.len()],
        nodes: nodes.len(),
        widest: nodes.iter().map(Vec::len).max().unwrap_or(1),
        slices: most - most % used,
        rails: used,
        ..Hierarchy::default()
    };
    let (mut builder, mut tops) = (Builder { arrangement, made }, Vec::new());
    for teams in &teams {
        let suits = |rank, slice: usize| rails.get(slice % used).is_none_or(|&rail| site(rank).rail == rail);
        let (leaders, start) = (leaders(teams, builder.made.slices, suits), builder.made.order.len() as u32);
        let leaves: Vec<_> = teams.iter().map(|(domain, ranks)| builder.leaf(*domain, ranks, &leaders)).collect();
        let domains = builder.join_each(start, leaves.chunk_by(|a, b| a.domain == b.domain));
        tops.push(builder.join_all(start, &domains));
    }
    let (root, mut made) = (builder.join(0, &tops, false), builder.made);
    root.holders.iter().filter_map(|holder| holder.below).for_each(|(team, _)| made.teams[team].local_leaders.clear());
    for team in made.teams.iter_mut().filter(|team| !team.is_shared) {
        team.tour = Tour::new(&Vec::from_iter(team.members.iter().map(|&rank| site(rank).rack)));
        team.spans_racks = team.tour.widest > 1;
    }
    if made.teams.is_empty() {
        return flat(arrangement, sites, false);
    }
    Hierarchy { is_in_rank_order: made.order.is_sorted(), ..made }
}

pub(super) fn flat(arrangement: Arrangement, sites: &[Site], is_shared: bool) -> Hierarchy {
    let size = sites.len();
    let (order, firsts) = (Vec::from_iter(0..size as u32), (0..=size as u32).collect());
    Hierarchy {
        teams: vec![Team {
            id: (arrangement, 0),
            is_shared,
            members: order.clone(),
            firsts,
            local_leaders: Vec::new(),
            tour: Tour::new(&Vec::from_iter(sites.iter().map(|site| site.node))),
            spans_racks: sites.iter().any(|site| site.rack != sites[0].rack),
            ..Team::default()
        }],
        innermost: order.iter().map(|&rank| (0, rank)).collect(),
        order,
        is_in_rank_order: true,
        nodes: if is_shared { 1 } else { size },
        widest: if is_shared { size } else { 1 },
        slices: 1,
        rails: 1,
    }
}
