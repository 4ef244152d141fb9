//! What a rank says of itself. Times are those of its own [clock](super::clock::now), and ranks are the job's.

use borsh::{BorshDeserialize, BorshSerialize};

#[derive(Clone, Copy, PartialEq)]
pub enum Question {
    /// Only its time.
    Clock,
    State,
    /// Its state, for a rank that is about to warn. This one then need not.
    Warning,
    /// Its state and its last calls.
    Calls,
}

impl Question {
    pub(crate) const ALL: [Self; 4] = [Self::Clock, Self::State, Self::Warning, Self::Calls];
}

/// The rank of a wait that any rank could have ended.
pub const ANYONE: u32 = u32::MAX;

/// A collective call of the program's MPI. Its ranks cannot tell whom they wait for, but their times show who came last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
pub struct Meeting {
    /// It is the same on all its ranks, has 40 bits, and is not 0.
    pub id: u64,
    pub size: u32,
}

/// A time in which a rank has waited for another.
#[derive(Clone, Copy, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub struct Span {
    pub start: u64,
    pub end: u64,
    pub rank: u32,
    pub meeting: Option<Meeting>,
}

/// How far a wait has got with the job's one warning.
#[derive(Clone, Copy, Default, PartialEq, BorshSerialize, BorshDeserialize)]
pub enum Warning {
    #[default]
    None,
    Wanted,
    Given,
}

#[derive(Clone, Default, BorshSerialize, BorshDeserialize)]
pub struct Wait {
    pub call: String,
    /// The same with what is known of its arguments.
    pub detail: String,
    pub communicator: String,
    pub context: u64,
    /// For a collective that needs every rank, how many the communicator has had with this one.
    pub number: Option<u64>,
    /// `None` if any rank will do.
    pub awaited: Option<u32>,
    pub tag: Option<u32>,
    /// Whether it is a call of the program's MPI. A rank that does not know its context has made no such call yet.
    pub is_foreign: bool,
    /// Whether `members` has only the ranks whose messages could end it.
    pub is_among_some: bool,
    /// The communicator's ranks, each entry a first one, a step and a count.
    pub members: Vec<[u32; 3]>,
    pub since: u64,
    /// Whether the rank has lately sent or received anything.
    pub is_moving: bool,
    pub warning: Warning,
}

#[derive(Clone, Default, BorshSerialize, BorshDeserialize)]
pub struct Answer {
    pub now: u64,
    /// Its own host's name, and those of a few other ranks, who may not answer.
    pub hosts: Vec<(u32, String)>,
    /// When it was last in a call.
    pub idle_since: u64,
    /// The oldest is first.
    pub waits: Vec<Wait>,
    /// How many collectives it has begun in each context, in the order of those.
    pub reached: Vec<(u64, u64)>,
    /// All its long waits since `past_from`.
    pub past: Vec<Span>,
    pub past_from: u64,
    /// Those that are lost or slow, in words.
    pub paths: Vec<String>,
    /// Ranks known to have died, and whether each has failed a communicator that has yet to be shrunk.
    pub died: Vec<(u32, bool)>,
    /// Each with its start.
    pub calls: Vec<(u64, String)>,
}

/// Ranks in the form of [`Wait::members`].
pub(crate) fn progressions(ranks: &[u32]) -> Vec<[u32; 3]> {
    let (mut sorted, mut all) = (ranks.to_vec(), Vec::<[u32; 3]>::new());
    sorted.sort_unstable();
    for rank in sorted {
        match all.last_mut() {
            Some([first, step, count @ 1]) => (*step, *count) = (rank - *first, 2),
            Some([first, step, count]) if *first + *step * *count == rank => *count += 1,
            _ => all.push([rank, 0, 1]),
        }
    }
    all
}

impl Wait {
    pub fn members(&self) -> impl Iterator<Item = usize> {
        self.members.iter().flat_map(|&[first, step, count]| (0..count).map(move |nth| (first + nth * step) as usize))
    }
}
