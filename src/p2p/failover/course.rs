//! How things stand with one peer's paths. Nothing here does I/O.

use std::time::Duration;

use crate::error::Error;
use crate::p2p::packet::PathPacket;
use crate::transport::{Attempt, Kept};

pub(in crate::p2p) enum Stage {
    /// The protocols have the paths.
    Open,
    /// This end has silenced them, and waits for the other to.
    Stopping,
    /// This end has closed them, and waits for the other's counts. It has what each has kept, if the epoch was ever open.
    Counting(Option<Vec<Option<Kept>>>),
    /// There is no connection, and as yet no need for one.
    Resting,
    Joining(Joining),
    /// The peer has gone.
    Ended(Box<Error>),
}

#[derive(Default)]
pub(in crate::p2p) struct Joining {
    pub since: Duration,
    /// When the peer last said that it is trying.
    pub heard: Duration,
    /// When this end next says so, once it has heard the peer again.
    pub next_word: Duration,
    pub is_answered: bool,
    /// Whether the peer is short of room for a connection.
    pub is_crowded: bool,
    pub first_up: Option<Duration>,
    pub lead: Option<usize>,
    /// How much of the replay has gone, once any packet of it has.
    pub sent: Option<usize>,
    /// Whether the peer has taken in this end's replay, and whether it has been told the same.
    pub is_acknowledged: bool,
    pub has_acknowledged: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Standing {
    #[default]
    Down,
    /// An attempt to connect it is under way, and may owe this packet.
    Trying(Option<PathPacket>),
    Up,
}

/// What is known of one path.
#[derive(Default)]
pub(super) struct Track {
    pub standing: Standing,
    /// The attempts in this epoch, and when the latest began or last made headway.
    pub tries: u32,
    pub tried: Duration,
    pub headway: Option<u64>,
    /// The beats for which that has not changed.
    pub stalled: u32,
    /// Whether it was given up for that.
    pub was_stalled: bool,
    /// Whether the others have had to go on without it, and whether the user has been told.
    pub is_missed: bool,
    pub is_lost: bool,
    /// Whether it is far slower than the others, and how many measurements running have said otherwise.
    pub is_slow: bool,
    pub evidence: u32,
    /// What its link last said against it.
    pub cause: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Doubt {
    #[default]
    None,
    Asked,
    /// The peer has been polling for so many beats, and suspects the paths with these bits.
    Answered(u32, u8),
}

/// What an epoch leaves to the next.
#[derive(Default)]
pub(super) struct Legacy {
    /// This end's replay. It is kept until the peer is known to have taken it in.
    pub outgoing: Vec<u8>,
    /// As much as has come of the peer's, and for each path the bytes that go before it.
    pub incoming: Vec<u8>,
    pub unreported: Vec<Vec<u8>>,
    /// Whether the peer's has yet to be taken in.
    pub is_due: bool,
}

pub(in crate::p2p) struct Course {
    pub stage: Stage,
    pub is_wanted: bool,
    pub(super) epoch: u32,
    /// None for a peer whose paths cannot fail. The first `usual` are not spare.
    pub(super) tracks: Box<[Track]>,
    pub(super) usual: usize,
    pub(super) legacy: Legacy,
    /// Whether the epoch that is stopping was open, and whether some of its bytes may be missing.
    pub(super) was_open: bool,
    pub(super) may_miss: bool,
    pub(super) doubt: Doubt,
    /// How many paths that had stalled have lately turned out to work.
    pub(super) false_alarms: u32,
    /// The path that is the lead whenever it is as good as any.
    favourite: usize,
    /// How often the lead has been moved, and whether this epoch was begun for that.
    pub(super) moves: u32,
    pub(super) is_planned: bool,
    pub(super) opened: Duration,
    /// The packets both ways at the last beat, and when that number last changed.
    pub(super) used: (u64, Duration),
    /// How long both ends have tried in vain to connect.
    pub(super) in_vain: Duration,
    /// Where its reads and writes stood when they were last lost, how often running they have stood there, and since when.
    pub(super) stuck: (u64, u32, Duration),
}

impl Course {
    pub fn new(paths: usize, usual: usize, favourite: usize) -> Self {
        let track =
            |path| Track { standing: if path < usual { Standing::Up } else { Standing::Down }, ..Track::default() };
        let (legacy, doubt, opened, used, in_vain, stuck) = Default::default();
        Self {
            stage: Stage::Open,
            is_wanted: false,
            epoch: 0,
            tracks: (0..paths).map(track).collect(),
            usual,
            favourite,
            legacy,
            was_open: false,
            may_miss: false,
            doubt,
            false_alarms: 0,
            moves: 0,
            is_planned: false,
            opened,
            used,
            in_vain,
            stuck,
        }
    }

    pub(super) fn attempt(&self, tries: u32) -> Attempt {
        Attempt(u64::from(self.epoch) << 32 | u64::from(tries))
    }

    pub(super) fn joining(&mut self) -> Option<&mut Joining> {
        if let Stage::Joining(joining) = &mut self.stage { Some(joining) } else { None }
    }

    /// Whether its paths are connected, or are being.
    pub(super) fn is_live(&self) -> bool {
        matches!(self.stage, Stage::Open | Stage::Joining(_))
    }

    /// A bit for each path that is up.
    pub(super) fn up(&self) -> u8 {
        self.tracks.iter().rev().fold(0, |bits, track| bits << 1 | u8::from(track.standing == Standing::Up))
    }

    /// The best for the lead, of the paths with these bits.
    pub(super) fn best(&self, paths: u8) -> Option<usize> {
        let all = (0..self.tracks.len()).filter(|path| paths >> path & 1 == 1);
        all.min_by_key(|&path| (self.tracks[path].is_slow, path != self.favourite))
    }

    pub fn is_slow(&self, path: usize) -> bool {
        self.tracks.get(path).is_some_and(|track| track.is_slow)
    }

    /// A measure of what would be lost here if this process exited now. What the paths of an open epoch hold is not in it.
    pub fn undelivered(&self) -> usize {
        let replay = self.legacy.outgoing.len();
        match &self.stage {
            Stage::Open | Stage::Ended(_) => 0,
            Stage::Stopping | Stage::Counting(_) => replay + usize::from(self.may_miss),
            Stage::Resting => replay,
            Stage::Joining(joining) if replay == 0 || joining.is_acknowledged => 0,
            Stage::Joining(joining) => 1 + replay - joining.sent.unwrap_or(0),
        }
    }
}
