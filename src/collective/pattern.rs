//! The parameters of an algorithm between nodes, and how the model finds the cheapest.
//!
//! A search takes some microseconds, so a team remembers its result for each class of lengths. The result depends on the
//! class alone, and so all members choose alike whatever each has been asked before.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use super::model::Model;
use super::topology::Team;
use super::work::{Case, Duty, NEVER};

/// Lengths up to this are one class, and above it there are four classes to each doubling.
const SHORTEST_CLASS: usize = 64;
/// A member deals with so many peers at no charge. Each is a connection, which takes memory, time to make, and room in
/// the adapter's cache. As many again make a call count as half as dear again.
const FREE_PEERS: usize = 32;
/// Flows that share a link get uneven shares of it, so an exchange with several peers falls this far short of its rate.
const CONTENTION: f64 = 1.08;

/// How the members are put into the groups of the first round.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Grouping {
    /// Runs of places, as even as can be.
    #[default]
    Even,
    /// Runs of places that are subtrees of the one [bracketing](super::algorithm::network::operands) of all operands.
    Bracketed,
    /// Runs of the team's tour, each within a rack.
    Racks,
}

/// An algorithm leaves what it has no use for at 0.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Pattern {
    pub grouping: Grouping,
    /// How many groups the first round has.
    pub groups: u32,
    /// How many members, or groups of the round before, come together in each later round.
    pub radix: u32,
    /// In so many first rounds the members divide the message among them, in the very first into so many slices.
    pub splits: u8,
    pub slices: u32,
    /// The bytes of a piece, where the rounds of several pieces overlap.
    pub piece: usize,
}

/// An algorithm's nanoseconds in the model, with its best pattern.
#[derive(Clone, Copy)]
pub(super) struct Priced {
    pub cost: f64,
    pub pattern: Pattern,
}

impl From<f64> for Priced {
    #[inline]
    fn from(cost: f64) -> Self {
        Self { cost, pattern: Pattern::default() }
    }
}

/// All that the cost of a pattern may depend on.
#[derive(Clone, Copy)]
pub(super) struct Problem<'a> {
    pub task: Duty,
    pub team: &'a Team,
    pub size: usize,
    /// The bytes of the whole, and the longest block over the mean one.
    pub len: usize,
    pub skew: f64,
    pub net: Model,
    pub uplink: f64,
    pub segment: usize,
    pub allows_any_order: bool,
    pub is_reproducible: bool,
}

/// The nanoseconds of one round.
#[derive(Clone, Copy, Default)]
pub(super) struct Round {
    /// For which the busiest member's link is taken up, and the busiest uplink.
    pub link: f64,
    pub uplink: f64,
    /// What the last message takes beyond that.
    pub lag: f64,
}

impl Round {
    pub fn time(self) -> f64 {
        self.link.max(self.uplink) + self.lag
    }
}

impl Problem<'_> {
    /// A round in which the busiest member sends or receives so many `messages`, and so many leave or enter a rack.
    pub fn round(&self, messages: f64, crossing: f64, bytes: usize) -> Round {
        let wire =
            self.net.per_message.max(bytes as f64 * self.net.per_byte * if self.size > 2 { CONTENTION } else { 1.0 });
        Round { link: messages * wire, uplink: crossing * wire * self.uplink, lag: self.net.lag(bytes) }
    }

    /// The same, where the member then reduces what it has received. Only a lone operand is reduced as it comes.
    pub fn reducing(&self, messages: f64, crossing: f64, bytes: usize) -> Round {
        let work =
            if messages > 1.0 { messages * bytes as f64 * self.net.per_reduced_byte } else { self.net.fold_lag(bytes) };
        let round = self.round(messages, crossing, bytes);
        Round { lag: round.lag + work, ..round }
    }

    /// A time, with the charge for a member that has so many peers.
    pub fn with_peers(&self, time: f64, peers: usize) -> f64 {
        time * (1.0 + peers.saturating_sub(FREE_PEERS) as f64 / (2 * FREE_PEERS) as f64)
    }

    /// How many messages leave the first member's rack if every member sends to the one so many places on.
    pub fn leaving(&self, distance: usize, wraps: bool) -> usize {
        let (tour, rack) = (&self.team.tour, self.team.first_rack());
        let targets = rack.map(|stop| tour.place(stop) + distance).filter(|&to| wraps || to < self.size);
        targets.filter(|&to| !self.team.share_rack(0, to % self.size)).count()
    }

    /// The number of slices whose bytes take as long as a message of any length does.
    pub fn full_messages(&self, bytes: usize) -> usize {
        ((bytes as f64 * self.net.per_byte / self.net.per_message).round() as usize).clamp(1, bytes.max(1))
    }
}

/// The radices that are worth trying among so many members.
pub(super) fn radices(size: usize) -> impl Iterator<Item = usize> + Clone {
    (2..=12).chain([14, 16, 20, 24, 28, 32, 48, 64]).take_while(move |&radix| radix < size).chain([size])
}

/// The highest number whose power is at most `value`.
pub(super) fn root(value: usize, power: u32) -> usize {
    match power {
        1 => value,
        _ => (1usize..).take_while(|root| root.checked_pow(power).is_some_and(|it| it <= value)).count(),
    }
}

/// The bounds of the class that a number is in. The lower is not in it.
fn class_of(value: usize) -> [usize; 2] {
    let step = if value <= SHORTEST_CLASS { SHORTEST_CLASS } else { value.next_power_of_two() / 8 };
    let high = value.max(1).next_multiple_of(step);
    [high - step, high]
}

/// An algorithm, a task, the classes of the length and of the skew, the order allowed, and the time for a byte.
type Key = (u8, u8, usize, usize, bool, u64);

/// The best pattern for each key, and its cost at both ends of the class.
#[derive(Default)]
pub(super) struct Searches(Mutex<BTreeMap<Key, (Pattern, [f64; 2])>>);

impl<'a> Case<'a> {
    pub fn problem(&self) -> Problem<'a> {
        let (work, settings) = (self.work, self.work.call.terms.settings);
        Problem {
            task: work.task,
            team: work.team,
            size: self.size(),
            len: self.len(),
            skew: 1.0,
            net: self.net,
            uplink: self.uplink,
            segment: settings.segment,
            allows_any_order: self.allows_any_order,
            is_reproducible: settings.reproducible,
        }
    }

    /// The cheapest of an algorithm's patterns, or the first of equals.
    pub fn search<I: Iterator<Item = Pattern>>(
        &self,
        patterns: impl FnOnce(Problem<'a>) -> I,
        cost: impl Fn(&Problem, Pattern) -> f64,
    ) -> Priced {
        let (exact, work) = (self.problem(), self.work);
        let has_blocks = matches!(work.task, Duty::Allgather | Duty::ReduceShares) && exact.len > 0;
        let skew =
            if has_blocks { (SHORTEST_CLASS * exact.size).saturating_mul(work.longest_block()) / exact.len } else { 0 };
        let ([low, high], [_, skew]) = (class_of(exact.len), class_of(skew));
        let key = (self.algorithm, work.task as u8, high, skew, exact.allows_any_order, exact.net.per_byte.to_bits());
        let (pattern, [at_low, at_high]) = *work.team.searches.0.lock().entry(key).or_insert_with(|| {
            let problem = Problem { len: high, skew: skew as f64 / SHORTEST_CLASS as f64, ..exact };
            let priced = patterns(problem).map(|pattern| (pattern, cost(&problem, pattern)));
            match priced.min_by(|a, b| a.1.total_cmp(&b.1)).filter(|best| best.1 < NEVER) {
                Some((pattern, at_high)) => (pattern, [cost(&Problem { len: low + 1, ..problem }, pattern), at_high]),
                None => (Pattern::default(), [NEVER; 2]),
            }
        });
        let saving =
            if at_low < at_high { (at_high - at_low) * (high - exact.len) as f64 / (high - low) as f64 } else { 0.0 };
        Priced { cost: at_high - saving, pattern }
    }
}
