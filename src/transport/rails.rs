//! Which links reach which peers.
//!
//! A rail is the same port of every host: the first of its equally good ones, the second, and so on. Usually a rank
//! opens every rail, and has a path on each to every peer. Where each node has a rank for every verbs port, a rank keeps
//! to its own. If the rails are not joined, it then also opens a common one, for the peers that are not on its own.
//! Such a rank's paths are followed by spare ones, which are opened only when no other reaches a peer.

use std::ops::Range;
use std::sync::Arc;

/// The most rails, and so the most paths to one peer.
pub(crate) const MOST_PATHS: usize = 8;

#[derive(Clone)]
pub(crate) struct Rails {
    /// The own rail of each rank of the job.
    pub of: Arc<[u8]>,
    /// This rank's rail, if it has a link there besides the common one.
    pub second: Option<u8>,
}

impl Rails {
    pub fn one(size: usize) -> Self {
        Self { of: vec![0; size].into(), second: None }
    }

    /// Gives each rank one of the `usable` rails, evenly within its node, and a `near` one while that keeps
    /// it even. Both have a bit for each rail.
    pub fn deal(nodes: &[u32], near: impl Fn(usize) -> u8, usable: u8) -> Arc<[u8]> {
        let mut sizes = vec![0; nodes.len()];
        nodes.iter().for_each(|&node| sizes[node as usize] += 1);
        let mut loads = vec![[0u32; 8]; nodes.len()];
        let choose = |(rank, &node): (usize, &u32)| {
            let (load, fair) = (&mut loads[node as usize], (sizes[node as usize] / usable.count_ones()).max(1));
            let order = |&rail: &usize| (load[rail].max(fair - 1), near(rank) >> rail & 1 == 0, load[rail]);
            let rail = (0..8).filter(|rail| usable >> rail & 1 == 1).min_by_key(order).expect("some rail is usable");
            load[rail] += 1;
            rail as u8
        };
        nodes.iter().enumerate().map(choose).collect()
    }

    /// Which of the common link and the second reaches a peer: 0 or 1.
    #[inline]
    pub fn link_to(&self, peer: usize) -> usize {
        usize::from(self.second.is_some_and(|own| self.of[peer] == own))
    }
}

/// Where a rank's links lead. Those of the network come first, and the node's is last.
pub(crate) struct Routes {
    pub nodes: Arc<[u32]>,
    pub node: u32,
    pub rails: Rails,
    /// How many links the network has, and how many of a peer's paths there are spare.
    pub network: usize,
    pub spares: usize,
}

impl Routes {
    /// The links of a peer's paths, which both ends count alike.
    #[inline]
    pub fn links_to(&self, peer: usize) -> Range<usize> {
        match self.rails.second {
            _ if self.nodes[peer] == self.node => self.network..self.network + 1,
            Some(_) => {
                let first = self.rails.link_to(peer) * (1 + self.spares);
                first..first + 1 + self.spares
            }
            None => 0..self.network,
        }
    }

    /// [`links_to`](Self::links_to), but for the spare ones.
    #[inline]
    pub fn usual_links_to(&self, peer: usize) -> Range<usize> {
        let links = self.links_to(peer);
        links.start..links.end - if links.start < self.network { self.spares } else { 0 }
    }

    /// Whether long messages are cut across several paths.
    pub fn steers(&self) -> bool {
        self.rails.second.is_none() && self.network - self.spares > 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_get_near_rails_unless_that_would_leave_one_idle() {
        let two_sockets = |rank| if rank % 4 < 2 { 0b0011 } else { 0b1100 };
        assert_eq!(*Rails::deal(&[0; 8], two_sockets, 0b1111), [0, 1, 2, 3, 0, 1, 2, 3]);
        assert_eq!(*Rails::deal(&[0; 4], two_sockets, 0b0101), [0, 0, 2, 2]);
        assert_eq!(*Rails::deal(&[0, 1, 0, 1], two_sockets, 0b1111), [0, 0, 2, 2]);
        assert_eq!(*Rails::deal(&[0; 5], |_| 0b0010, 0b1111), [1, 0, 2, 3, 1]);
    }
}
