//! How a communicator's ranks lie on nodes.

use std::collections::HashMap;

use crate::engine::Group;

pub(super) struct Topology {
    /// The lowest rank of each node.
    leaders: Vec<usize>,
    /// The node of each rank, numbered in the order of the leaders.
    node_of: Vec<u32>,
    /// The ranks of this node, in order.
    pub neighbours: Vec<usize>,
    /// Whether each node's ranks are consecutive, so that going node by node keeps rank order.
    pub in_order: bool,
}

/// The ranks that run a schedule.
#[derive(Clone, Copy)]
pub(super) struct Team<'a> {
    /// Without these, every rank of the communicator is in it.
    leaders: Option<&'a [usize]>,
    pub size: usize,
    /// The place of this rank's node, or of this rank.
    pub place: usize,
    /// The root of the call leads its own node, which saves a hop. This is its place.
    pub root_place: usize,
    root: usize,
}

impl Team<'_> {
    /// The same team with the root's node led by its usual leader.
    pub fn with_fixed_leaders(self) -> Self {
        Self { root: self.leaders.map_or(self.root, |leaders| leaders[self.root_place]), ..self }
    }

    /// The rank at a place.
    pub fn rank(&self, place: usize) -> usize {
        match self.leaders {
            Some(_) if place == self.root_place => self.root,
            Some(leaders) => leaders[place],
            None => place,
        }
    }
}

impl Topology {
    pub fn new(group: &Group) -> Self {
        let (mut leaders, mut numbers) = (Vec::new(), HashMap::new());
        let number = |rank| {
            *numbers.entry(group.engine.nodes[group.job_rank(rank)]).or_insert_with(|| {
                leaders.push(rank);
                leaders.len() as u32 - 1
            })
        };
        let node_of: Vec<u32> = (0..group.size()).map(number).collect();
        let neighbours = (0..group.size()).filter(|&rank| node_of[rank] == node_of[group.rank]).collect();
        Self { in_order: node_of.is_sorted(), leaders, node_of, neighbours }
    }

    #[inline]
    pub fn is_one_node(&self) -> bool {
        self.leaders.len() == 1
    }

    /// Whether any node has several ranks.
    pub fn has_two_levels(&self) -> bool {
        self.leaders.len() < self.node_of.len()
    }

    /// One rank of each node if `by_node`, and otherwise every rank.
    pub fn team(&self, rank: usize, root: usize, by_node: bool) -> Team<'_> {
        if by_node {
            let (place, root_place) = (self.node_of[rank] as usize, self.node_of[root] as usize);
            Team { leaders: Some(&self.leaders), size: self.leaders.len(), place, root_place, root }
        } else {
            Team { leaders: None, size: self.node_of.len(), place: rank, root_place: root, root }
        }
    }

    /// The place of a rank of this node among its neighbours.
    #[inline]
    pub fn place_in_node(&self, rank: usize) -> usize {
        if self.is_one_node() { rank } else { self.neighbours.partition_point(|&other| other < rank) }
    }
}
