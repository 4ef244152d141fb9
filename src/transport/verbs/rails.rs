//! Which port carries the traffic between two ranks.
//!
//! A rail is the same port of every host: the first of its equally good ones, the second, and so on.
//! Where all rails are one fabric, a rank uses its own for every peer. Where they are not joined, it
//! also opens a common rail, for the peers that are not on its own.

use std::sync::Arc;

use super::VerbsLink;
use crate::error::Result;
use crate::transport::{Arrival, Link};

#[derive(Clone)]
pub(crate) struct Rails {
    /// The rail of each rank of the job.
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

    /// Which of this rank's links reaches a peer: 0 or 1.
    #[inline(always)]
    pub fn link_to(&self, peer: usize) -> usize {
        usize::from(self.second.is_some_and(|own| self.of[peer] == own))
    }
}

/// A rank's one or two links.
pub(crate) struct Links {
    pub first: VerbsLink,
    pub second: Option<VerbsLink>,
    pub rails: Rails,
}

impl Links {
    #[inline(always)]
    pub fn to(&mut self, peer: usize) -> &mut VerbsLink {
        match &mut self.second {
            Some(second) if self.rails.link_to(peer) == 1 => second,
            _ => &mut self.first,
        }
    }

    /// The last is on this rank's own rail.
    pub fn all(&mut self) -> impl Iterator<Item = &mut VerbsLink> {
        std::iter::once(&mut self.first).chain(&mut self.second)
    }

    #[inline]
    pub fn poll(&mut self, report: &mut dyn FnMut(Arrival)) -> Result<bool> {
        Ok(self.first.poll(report)? | self.second.as_mut().map_or(Ok(false), |second| second.poll(report))?)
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
