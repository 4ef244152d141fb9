//! The failover of one peer's paths, as a state machine. It takes an event and the time, and returns actions.
//!
//! Nothing here does I/O. The [driver](super::driver) carries the actions out in order. Where an action has an outcome,
//! that comes back as an event before the next action is taken.

mod joining;
mod resting;
mod stopping;
#[cfg(test)]
mod tests;
mod watching;

use std::time::Duration;

use borsh::{BorshDeserialize, BorshSerialize};
use smallvec::SmallVec;

pub(super) use self::watching::{FRESH, Sample};
use super::{Change, Timing};
use crate::error::Error;
use crate::p2p::packet::PathPacket;
use crate::transport::{Attempt, Kept, MOST_PATHS, Missing, Remains};

/// What the two ends tell each other over the control channel, each time with the sender's epoch.
#[derive(Clone, Copy, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub(in crate::p2p) enum Word {
    /// The sender has silenced its paths, against each of which it holds so many [strikes](resting).
    Stop {
        strikes: [u8; MOST_PATHS],
    },
    /// The sender has closed its paths, on which so much had come. `has_replay` is whether it had taken in the epoch's replay.
    Counts {
        counts: [u64; MOST_PATHS],
        has_replay: bool,
    },
    /// The sender is trying to connect. It has trouble with so many peers, and may be short of room for a connection.
    Trying {
        troubles: u32,
        is_crowded: bool,
    },
    /// A path makes no headway. That may only be because the receiver has not been polling.
    Doubt,
    /// The sender polls. There is a bit for each path whose link has lately failed it.
    Polling {
        suspected: u8,
    },
    Changed {
        path: usize,
        change: Change,
    },
}

#[allow(clippy::large_enum_variant, reason = "nearly every event is a beat, which must not allocate")]
pub(in crate::p2p) enum PathEvent {
    Word {
        epoch: u32,
        word: Word,
    },
    /// A link has reported an error. A path that `is_rejected` has had a read or a write refused.
    Broken {
        path: usize,
        why: String,
        is_rejected: bool,
    },
    /// One of failover's own packets has come, with its payload if that is a part of a replay.
    Packet {
        path: usize,
        packet: PathPacket,
        part: Vec<u8>,
    },
    /// There is something to send, and no path.
    Wanted,
    /// The endpoint wants the epoch ended, to make room or to take memory away from the peer.
    Unwanted,
    /// The endpoint has a turn, and has been asked to [attend](Action::Attend) to this peer.
    Turn,
    Beat(Sample),
    /// The outcome of [`Action::Silence`]: whether some bytes may not have arrived.
    Silenced {
        may_miss: bool,
    },
    /// The outcome of [`Action::Close`].
    Closed(Vec<Remains>),
    /// The outcome of [`Action::RollBack`]. `position` stands for how far the reads and writes had come that were lost.
    RolledBack {
        has_rendezvous: bool,
        position: u64,
    },
    /// The outcome of [`Action::Send`], if the link had room.
    Sent {
        path: usize,
        packet: PathPacket,
    },
    /// The outcome of [`Action::SendReplay`], if the link had room.
    ReplaySent {
        end: usize,
    },
    /// The outcome of [`Action::End`].
    Ended(Box<Error>),
}

pub(super) enum Action {
    Tell {
        epoch: u32,
        word: Word,
    },
    /// Stop all traffic on the paths.
    Silence,
    Close,
    /// Make the transfers that read or write forget what has not arrived.
    RollBack(Vec<Missing>),
    /// Fail the transfers whose reads or writes a path has refused.
    Reject {
        path: usize,
        why: String,
    },
    Connect {
        path: usize,
        attempt: Attempt,
    },
    Send {
        path: usize,
        packet: PathPacket,
    },
    /// Send a packet's worth of the [replay](FailoverState::replay).
    SendReplay {
        path: usize,
        start: usize,
    },
    /// Deliver the peer's replay, each path's part after the bytes that had come on that path unreported.
    TakeIn {
        replay: Vec<u8>,
        unreported: Vec<Vec<u8>>,
    },
    /// Let an open epoch use a path that has come up.
    Use {
        path: usize,
    },
    /// Take a path to be as fast as the best of the others, until it has been measured.
    Level {
        path: usize,
    },
    /// Give the protocols the paths that are [up](FailoverState::up) by now. An earlier action may have added one.
    Open {
        lead: usize,
    },
    /// Have no patience with this path's link for a while, whatever the peer.
    Suspect {
        path: usize,
    },
    Report {
        path: usize,
        change: Change,
    },
    /// Give this peer [turns](PathEvent::Turn).
    Attend,
    /// A path has stalled, so go on polling even if no event asks for it.
    KeepPolling,
    /// The peer's host may owe an acknowledgement, so there has to be another beat.
    KeepBeating,
    GiveUp(Hopeless),
    /// Close the paths for good, and fail the transfers.
    End,
}

/// Why two ranks that both live cannot go on together.
#[derive(Debug, PartialEq)]
pub(super) enum Hopeless {
    /// No attempt has succeeded. Each path that is not spare has the cause that its link has reported, if any.
    NoPath {
        causes: Vec<Option<String>>,
        is_at_fault: bool,
    },
    Because(&'static str),
}

/// What the machine is told of the rest of its rank in one step, and the actions of that step.
pub(super) struct Step {
    pub now: Duration,
    pub timing: Timing,
    /// Whether this rank is the lower of the two, which makes the attempts to connect.
    pub is_lower: bool,
    /// Whether this rank is short of room for a connection.
    pub is_crowded: bool,
    /// How many of this rank's peers have ended, or are being connected.
    pub troubles: u32,
    /// A bit for each path whose link has lately failed some peer.
    pub suspected: u8,
    pub actions: SmallVec<[Action; 2]>,
}

enum Stage {
    /// The protocols have the paths.
    Open,
    /// This end has silenced the paths, and waits for the other end to.
    Stopping,
    /// This end has closed the paths, and waits for the other's counts. It has what each has kept, if the epoch was open.
    Counting(Option<Vec<Option<Kept>>>),
    /// There is no connection, and as yet no need for one.
    Resting,
    Joining(Joining),
    /// The peer has gone.
    Ended(Box<Error>),
}

#[derive(Default)]
struct Joining {
    since: Duration,
    /// When the peer last said that it is trying.
    heard: Duration,
    /// When this end next says so, once it has heard the peer again.
    next_word: Duration,
    is_answered: bool,
    /// Whether either end is short of room for a connection.
    is_crowded: bool,
    first_up: Option<Duration>,
    lead: Option<usize>,
    /// How much of the replay has gone, once any packet of it has.
    sent: Option<usize>,
    /// Whether the peer has taken in this end's replay, and whether it has been told the same.
    is_acknowledged: bool,
    has_acknowledged: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Standing {
    #[default]
    Down,
    /// An attempt to connect the path is under way, and may owe this packet.
    Trying(Option<PathPacket>),
    Up,
}

/// What is known of one path.
#[derive(Default)]
struct Track {
    standing: Standing,
    /// The attempts in this epoch, and when the latest began or last made headway.
    tries: u32,
    tried: Duration,
    /// The link's count of acknowledged bytes, and the beats for which that has not changed.
    headway: Option<u64>,
    stalled: u32,
    /// Whether the path was given up for a stall.
    was_stalled: bool,
    /// Whether the other paths have had to go on without this one, and whether the user has been told.
    is_missed: bool,
    is_lost: bool,
    /// Whether the path is far slower than the others, and how many measurements running have said otherwise.
    is_slow: bool,
    evidence: u32,
    record: resting::Record,
    /// The last error that its link has reported.
    cause: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Doubt {
    #[default]
    None,
    Asked,
    /// The peer has been polling for so many beats, and suspects the paths with these bits.
    Answered(u32, u8),
}

/// What the two ends send again after an epoch has ended.
#[derive(Default)]
struct Replays {
    /// This end's replay. It is kept until the peer is known to have taken it in.
    outgoing: Vec<u8>,
    /// As much as has come of the peer's replay, and for each path the bytes that go before it.
    incoming: Vec<u8>,
    unreported: Vec<Vec<u8>>,
    /// Whether the peer's replay has yet to be taken in.
    is_due: bool,
}

pub(in crate::p2p) struct FailoverState {
    stage: Stage,
    /// Whether the protocols wait for a path.
    is_wanted: bool,
    epoch: u32,
    /// A peer whose paths cannot fail has none. The first `usual` are not spare.
    tracks: Box<[Track]>,
    usual: usize,
    replays: Replays,
    /// Whether the epoch that is stopping was open, and whether some of its bytes may be missing.
    was_open: bool,
    may_miss: bool,
    doubt: Doubt,
    /// How many paths that had stalled have lately turned out to work.
    false_alarms: u32,
    /// The lead of the open epoch, and the path that leads whenever it is as good as any.
    lead: usize,
    favourite: usize,
    /// How often the lead has been moved, and whether this epoch was begun for that.
    moves: u32,
    is_planned: bool,
    opened: Duration,
    /// The packets both ways at the last beat, and when that number last changed.
    packets: u64,
    used: Duration,
    /// How long both ends have tried in vain to connect.
    in_vain: Duration,
    /// Where reads and writes stood when they were last lost, how often running they have stood there, and since when.
    stuck: (u64, u32, Duration),
}

impl FailoverState {
    pub fn new(paths: usize, usual: usize, favourite: usize) -> Self {
        let track =
            |path| Track { standing: if path < usual { Standing::Up } else { Standing::Down }, ..Track::default() };
        Self {
            stage: Stage::Open,
            is_wanted: false,
            epoch: 0,
            tracks: (0..paths).map(track).collect(),
            usual,
            replays: Replays::default(),
            was_open: false,
            may_miss: false,
            doubt: Doubt::None,
            false_alarms: 0,
            lead: favourite,
            favourite,
            moves: 0,
            is_planned: false,
            opened: Duration::ZERO,
            packets: 0,
            used: Duration::ZERO,
            in_vain: Duration::ZERO,
            stuck: Default::default(),
        }
    }

    pub(super) fn step(&mut self, event: PathEvent, step: &mut Step) {
        match event {
            _ if self.end_error().is_some() => {}
            PathEvent::Word { epoch, word } => self.hear(word, epoch == self.epoch, step),
            PathEvent::Broken { path, why, is_rejected } => self.note_break(path, why, is_rejected, step),
            PathEvent::Packet { path, packet, part } => self.note_packet(path, packet, &part, step),
            PathEvent::Wanted => self.join(step),
            PathEvent::Unwanted => self.stop(step),
            PathEvent::Turn => self.connect(step),
            PathEvent::Beat(sample) => self.beat(&sample, step),
            PathEvent::Silenced { may_miss } => self.may_miss = may_miss && self.was_open,
            PathEvent::Closed(remains) => self.count(remains, step),
            PathEvent::RolledBack { has_rendezvous, position } => self.note_roll_back(has_rendezvous, position, step),
            PathEvent::Sent { path, packet } => self.note_sent(path, packet, step),
            PathEvent::ReplaySent { end } => self.note_replay_sent(end, step),
            PathEvent::Ended(error) => (self.stage, self.replays) = (Stage::Ended(error), Replays::default()),
        }
    }

    fn hear(&mut self, word: Word, is_current: bool, step: &mut Step) {
        match word {
            Word::Doubt => self.tell(Word::Polling { suspected: step.suspected }, step),
            Word::Polling { suspected } if self.doubt == Doubt::Asked => self.doubt = Doubt::Answered(0, suspected),
            Word::Changed { path, change } => step.actions.push(Action::Report { path, change }),
            Word::Stop { strikes } if is_current => {
                self.tracks.iter_mut().zip(strikes).for_each(|(track, strikes)| track.record.hear(strikes, step.now));
                self.stop(step);
                step.actions.push(Action::Close);
            }
            Word::Counts { counts, has_replay } if is_current => self.reckon(counts, has_replay, step),
            Word::Trying { troubles, is_crowded } if is_current => self.hear_trying(troubles, is_crowded, step),
            _ => {}
        }
    }

    fn tell(&self, word: Word, step: &mut Step) {
        step.actions.push(Action::Tell { epoch: self.epoch, word });
    }

    /// Both ends report a change, whichever has found it.
    fn announce(&self, path: usize, change: Change, step: &mut Step) {
        step.actions.push(Action::Report { path, change });
        self.tell(Word::Changed { path, change }, step);
    }

    fn joining(&mut self) -> Option<&mut Joining> {
        if let Stage::Joining(joining) = &mut self.stage { Some(joining) } else { None }
    }

    /// Whether the paths are connected, or are being.
    fn is_live(&self) -> bool {
        matches!(self.stage, Stage::Open | Stage::Joining(_))
    }

    /// A bit for each path that is up.
    pub(super) fn up(&self) -> u8 {
        self.tracks.iter().rev().fold(0, |bits, track| bits << 1 | u8::from(track.standing == Standing::Up))
    }

    /// The best for the lead, of the paths with these bits.
    fn best(&self, paths: u8) -> Option<usize> {
        let all = (0..self.tracks.len()).filter(|path| paths >> path & 1 == 1);
        all.min_by_key(|&path| (self.tracks[path].is_slow, path != self.favourite))
    }

    pub fn can_fail(&self) -> bool {
        !self.tracks.is_empty()
    }

    pub fn is_slow(&self, path: usize) -> bool {
        self.tracks.get(path).is_some_and(|track| track.is_slow)
    }

    pub(super) fn is_stopping(&self) -> bool {
        matches!(self.stage, Stage::Stopping)
    }

    /// Whether the peer has ended, or is being connected.
    pub(super) fn is_trouble(&self) -> bool {
        matches!(self.stage, Stage::Joining(_) | Stage::Ended(_))
    }

    /// The error for a transfer with a peer that has gone.
    pub fn end_error(&self) -> Option<&Error> {
        if let Stage::Ended(error) = &self.stage { Some(error) } else { None }
    }

    /// Notes that the protocols wait for a path. Returns whether that is news, which [`PathEvent::Wanted`] has to follow.
    pub fn want(&mut self) -> bool {
        !matches!(self.stage, Stage::Open) && !std::mem::replace(&mut self.is_wanted, true)
    }

    pub(super) fn replay(&self) -> &[u8] {
        &self.replays.outgoing
    }

    /// A measure of what would be lost here if this process exited now. What the paths of an open epoch hold is not in it.
    pub fn undelivered(&self) -> usize {
        let replay = self.replays.outgoing.len();
        match &self.stage {
            Stage::Open | Stage::Ended(_) => 0,
            Stage::Stopping | Stage::Counting(_) => replay + usize::from(self.may_miss),
            Stage::Resting => replay,
            Stage::Joining(joining) if replay == 0 || joining.is_acknowledged => 0,
            Stage::Joining(joining) => 1 + replay - joining.sent.unwrap_or(0),
        }
    }
}
