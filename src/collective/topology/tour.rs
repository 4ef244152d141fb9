//! An order of a team's members in which those of one rack follow each other.
//!
//! A chain or a ring that keeps to it leaves each rack once. A member's position in it is its **stop**.

use std::ops::Range;

#[derive(Default)]
pub(in crate::collective) struct Tour {
    /// The place at each stop, and the stop of each place.
    places: Vec<u32>,
    stops: Vec<u32>,
    /// The first stop of each group, and then the end.
    firsts: Vec<u32>,
    /// The members of the largest group, and of the smallest.
    pub widest: usize,
    pub narrowest: usize,
}

impl Tour {
    /// The members with equal keys make a group. If that is all of them, they share no link, and each is a group of its own.
    pub(super) fn new(keys: &[u32]) -> Self {
        let all = Vec::from_iter(0..keys.len() as u32);
        let mut groups = super::build::by_key(&all, |place| keys[place as usize]);
        if groups.len() == 1 {
            groups = all.into_iter().map(|place| vec![place]).collect();
        }
        let (places, mut stops) = (groups.concat(), vec![0; keys.len()]);
        places.iter().zip(0..).for_each(|(&place, stop)| stops[place as usize] = stop);
        let ends = groups.iter().scan(0, |end, group| Some((*end += group.len() as u32, *end).1));
        let widest = groups.iter().map(Vec::len).max().unwrap_or(1);
        let narrowest = groups.iter().map(Vec::len).min().unwrap_or(1);
        Self { places, stops, firsts: [0].into_iter().chain(ends).collect(), widest, narrowest }
    }

    /// The stop may be past the end.
    pub fn place(&self, stop: usize) -> usize {
        self.places[stop % self.places.len()] as usize
    }

    pub fn stop(&self, place: usize) -> usize {
        self.stops[place] as usize
    }

    pub fn groups(&self) -> usize {
        self.firsts.len() - 1
    }

    pub fn group_at(&self, stop: usize) -> usize {
        self.firsts.partition_point(|&first| first as usize <= stop) - 1
    }

    /// The stops of a group, whose number may be past the end.
    pub fn group(&self, group: usize) -> Range<usize> {
        let group = group % self.groups();
        self.firsts[group] as usize..self.firsts[group + 1] as usize
    }
}
