//! How long a wait has lasted, and what has been done about that so far.

use std::time::Duration;

/// Counts how long a wait has lasted.
#[derive(Default)]
pub(crate) struct Timer {
    pub last_look: u64,
    pub stall: Option<Box<Stall>>,
}

#[derive(Default)]
pub(crate) struct Stall {
    pub looks: usize,
    /// Time in which nobody polled does not count, as when this rank computed or was stopped.
    pub waited: Duration,
    pub has_warned: bool,
    /// The looks at which a warning or a timeout has been due, and left to other ranks.
    pub put_off: u32,
    /// A rank that had left at the last look, and the packets that had come from it.
    pub left: Option<(usize, u64)>,
}

#[derive(Default)]
pub(crate) struct Vigil {
    /// Its entry among the rank's waits.
    pub key: Option<u32>,
    pub since: u64,
    /// When it was last seen to go on, or 0 before that.
    pub seen: u64,
    pub timer: Timer,
    pub ranks: Vec<usize>,
}
