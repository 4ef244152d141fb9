//! What the ranks tell each other while any is out of reach, and who goes once the limit has passed.
//!
//! A rank that misses a peer complains. For as long as there is a complaint, all ranks pass on a **tally** at each beat:
//! when each rank was last reached by anyone, and who complains of whom. From that a rank knows its side of a split.
//!
//! - Only a side with a majority gives ranks up. A side with none parts from the rest, and accuses nobody.
//! - Of two ranks that both live and cannot reach each other, the one that has trouble with more peers goes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use borsh::{BorshDeserialize, BorshSerialize};

use super::{Action, Cause, Context, Event, Liveness, Verdict};

pub(super) const BEAT: Duration = Duration::from_millis(100);
/// Word of a rank, or a complaint, is fresh for half the limit, but within these bounds. It has to cross the job meanwhile.
const FRESH: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(10));
/// A rank that is back counts only after a quarter of the limit, within these bounds. By then every peer has called it again.
const SETTLING: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(2));
/// A rank that nobody needs is given up this much later than the limit, since word of it may have been on its way.
const MARGIN: Duration = Duration::from_secs(1);
/// After a loss the census goes on for this long, to find the other ranks that the same fault has taken.
const AFTERMATH: Duration = Duration::from_secs(6);
/// The user is told of a rank that has been out of reach for this long, or for half the limit.
const NOTEWORTHY: Duration = Duration::from_secs(5);
/// The most peers of which one rank complains.
const MOST_COMPLAINTS: usize = 16;
/// A side that has no more than this part of the job leaves it to another to tell the user, unless it has the lowest rank.
const SPEAKS_FROM: usize = 3;

/// Times are ages in milliseconds, since the ranks' clocks differ.
#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub(super) struct Tally {
    /// For each rank, when anyone last reached it.
    reached: Vec<u32>,
    /// Who complains of whom, when it last did, and whether it needs that peer.
    complaints: Vec<(u32, u32, u32, bool)>,
}

#[derive(Clone, Copy)]
struct Sighting {
    last: Duration,
    /// Since when the rank has been reached with no long gap.
    since: Duration,
}

pub(super) struct Census {
    began: Duration,
    next_beat: Duration,
    fresh: Duration,
    sightings: Vec<Option<Sighting>>,
    /// By the complainer and its peer: when the complaint was last made, and whether the peer is needed.
    complaints: BTreeMap<(usize, usize), (Duration, bool)>,
    /// When a rank was last given up.
    loss: Option<Duration>,
    is_announced: bool,
    /// When this rank last left it to another to tell the user.
    deferred: Duration,
}

impl Census {
    fn new(size: usize, &Context { now, limit, .. }: &Context) -> Self {
        let (fresh, sightings) = ((limit / 2).clamp(FRESH.0, FRESH.1), vec![None; size]);
        Self {
            began: now,
            next_beat: now,
            fresh,
            sightings,
            complaints: BTreeMap::new(),
            loss: None,
            is_announced: false,
            deferred: Duration::ZERO,
        }
    }

    pub fn note_loss(&mut self, now: Duration) {
        self.loss = Some(now);
    }

    fn is_in_aftermath(&self, now: Duration) -> bool {
        self.loss.is_some_and(|time| now < time + AFTERMATH)
    }

    fn note_reached(&mut self, rank: usize, time: Duration, now: Duration) {
        let before = self.sightings[rank];
        let since = before.filter(|it| now < it.last + self.fresh).map_or(now, |it| it.since);
        self.sightings[rank] = Some(Sighting { last: before.map_or(time, |it| it.last.max(time)), since });
    }

    fn is_present(&self, rank: usize, now: Duration) -> bool {
        self.sightings[rank].is_some_and(|sighting| now < sighting.last + self.fresh)
    }

    /// Whether a rank has been reached in the last moments. Word from before an outage keeps it present for longer.
    fn is_lively(&self, rank: usize, now: Duration) -> bool {
        self.sightings[rank].is_some_and(|sighting| now <= sighting.last + SETTLING.1)
    }

    /// The pairs of ranks that are both present, and of which one cannot reach the other.
    fn disputes(&self, now: Duration) -> impl Iterator<Item = [usize; 2]> {
        let pairs = self.complaints.keys().map(|&(by, of)| [by, of]);
        pairs.filter(move |pair| pair.iter().all(|&rank| self.is_present(rank, now)))
    }

    pub fn is_in_dispute(&self, rank: usize, now: Duration) -> bool {
        self.disputes(now).any(|pair| pair.contains(&rank))
    }

    /// Of two ranks in dispute, the one that goes has the greater of these.
    fn blame(&self, rank: usize, now: Duration) -> impl Ord {
        let peers = BTreeSet::from_iter(self.disputes(now).filter(|pair| pair.contains(&rank)).flatten());
        (peers.len(), !self.is_lively(rank, now), rank)
    }

    fn tally(&self, now: Duration) -> Tally {
        let age = |time: Duration| u32::try_from((now - time).as_millis()).unwrap_or(u32::MAX);
        let complaints =
            self.complaints.iter().map(|(&(by, of), &(time, is_needed))| (by as u32, of as u32, age(time), is_needed));
        Tally {
            reached: self.sightings.iter().map(|sighting| sighting.map_or(u32::MAX, |it| age(it.last))).collect(),
            complaints: complaints.collect(),
        }
    }
}

/// Whether some of the members are more than half of them, or half with the lowest.
fn is_majority(members: &[usize], is_counted: impl Fn(usize) -> bool) -> bool {
    let count = members.iter().filter(|&&rank| is_counted(rank)).count();
    2 * count > members.len() || (2 * count == members.len() && is_counted(members[0]))
}

impl Liveness {
    pub(super) fn hear_tally(&mut self, tally: &Tally) {
        let (now, size) = (self.context.now, self.hosts.len());
        let time = |age: u32| now - Duration::from_millis(age.into());
        let census = self.census.get_or_insert_with(|| Census::new(size, &self.context));
        for (rank, &age) in tally.reached.iter().enumerate().filter(|(_, age)| **age != u32::MAX) {
            census.note_reached(rank, time(age), now);
        }
        for &(by, of, age, is_needed) in &tally.complaints {
            let known = census.complaints.entry((by as usize, of as usize)).or_insert((time(age), is_needed));
            *known = (time(age), is_needed).max(*known);
        }
    }

    /// The peers that the census wants called: each that complains of this rank, since a call may get through this way
    /// round, and each of this host that is missed, since here a refusal would prove its end.
    pub(super) fn errands(&self) -> Vec<usize> {
        let (here, complaints) = (self.context.rank, self.census.iter().flat_map(|census| census.complaints.keys()));
        let errand = |&(by, of): &(usize, usize)| match of {
            _ if of == here => Some(by),
            _ => (self.hosts[of] == self.hosts[here]).then_some(of),
        };
        complaints.filter_map(errand).filter(|&rank| self.verdicts.is_in(rank)).take(MOST_COMPLAINTS).collect()
    }

    /// Brings the census up to date, and gives any verdict that is due. Returns the tally to pass on, once in a beat.
    pub(super) fn keep_census(&mut self) -> Option<Tally> {
        let (&Context { rank: here, now, .. }, verdicts) = (&self.context, &self.verdicts);
        let live = || self.sessions.iter().filter(|(peer, _)| verdicts.is_in(**peer));
        let missed = live().filter_map(|(&peer, it)| Some((it.is_needed(), it.missed_for(&self.context)?, peer)));
        let mut missed = Vec::from_iter(missed);
        missed.sort_unstable_by(|a, b| b.cmp(a));
        if missed.first().is_some_and(|(is_needed, ..)| *is_needed) {
            self.census.get_or_insert_with(|| Census::new(self.hosts.len(), &self.context));
        }
        let census = self.census.as_mut().filter(|census| now >= census.next_beat)?;
        census.next_beat = now + BEAT;
        let reached = live().filter(|(_, session)| session.is_reached()).map(|(&peer, _)| peer);
        reached.chain([here]).for_each(|rank| census.note_reached(rank, now, now));
        let complained = missed.iter().filter(|&&(is_needed, _, peer)| is_needed || census.is_present(peer, now));
        let complaints = Vec::from_iter(complained.take(MOST_COMPLAINTS).map(|it| ((here, it.2), (now, it.0))));
        census.complaints.extend(complaints);
        let fresh = census.fresh;
        census
            .complaints
            .retain(|&(by, of), (time, _)| now < *time + fresh && verdicts.is_in(by) && verdicts.is_in(of));
        let goes_on = census.complaints.values().any(|(_, is_needed)| *is_needed) || census.is_in_aftermath(now);
        if !goes_on || !verdicts.is_in(here) {
            let is_back = census.is_announced && census.loss.is_none();
            self.context.actions.extend(is_back.then_some(Action::Report(Event::AllInReach)));
            self.census = None;
            return None;
        }
        let members = Vec::from_iter(verdicts.members());
        self.announce(&members, &missed);
        self.judge(&members, &missed).into_iter().for_each(|verdict| self.adopt(verdict));
        self.census.as_ref().map(|census| census.tally(now))
    }

    /// Tells the user who is out of reach, if this rank is the lowest of its side that complains.
    fn announce(&mut self, members: &[usize], missed: &[(bool, Duration, usize)]) {
        let (&Context { rank: here, now, limit, .. }, Some(census)) = (&self.context, &mut self.census) else { return };
        let Some(&(true, lasted, peer)) = missed.first().filter(|_| !census.is_announced) else { return };
        let mut complainers = census.complaints.iter().filter(|(_, (_, is_needed))| *is_needed).map(|((by, _), _)| *by);
        let is_first = complainers.find(|&by| census.is_lively(by, now)) == Some(here);
        let absent = Vec::from_iter(members.iter().copied().filter(|&rank| !census.is_lively(rank, now)));
        let speaks = SPEAKS_FROM * (members.len() - absent.len()) > members.len() || census.is_lively(members[0], now);
        // As an outage ends, ranks come back one by one. That is no news.
        if !(is_first && speaks) {
            census.deferred = now;
        } else if lasted > NOTEWORTHY.min(limit / 2) && now > census.deferred + SETTLING.1.min(limit / 4) {
            census.is_announced = true;
            let others = absent.iter().filter(|&&rank| rank != peer).count();
            self.context.actions.push(Action::Report(Event::OutOfReach { rank: peer, others }));
        }
    }

    /// `missed` has, for each peer that this rank misses, whether it is needed and how long it has been out of reach.
    fn judge(&self, members: &[usize], missed: &[(bool, Duration, usize)]) -> Vec<Verdict> {
        let (&Context { rank: here, now, limit, .. }, Some(census)) = (&self.context, &self.census) else {
            return Vec::new();
        };
        let overdue = || missed.iter().filter(|(_, lasted, _)| *lasted > limit + 2 * BEAT);
        let needed = Vec::from_iter(overdue().filter(|(is_needed, ..)| *is_needed).map(|it| it.2));
        if needed.is_empty() && !census.is_in_aftermath(now) {
            return Vec::new();
        }
        let is_silent = |rank: usize| {
            let unreached_since = census.sightings[rank].map_or(census.began, |it| it.last.max(census.began));
            let is_overdue = now > unreached_since + limit + MARGIN || overdue().any(|it| it.2 == rank);
            is_overdue && !census.is_present(rank, now)
        };
        let settling = (limit / 4).clamp(SETTLING.0, SETTLING.1);
        let is_settled = |rank: usize| {
            census.is_present(rank, now) && census.sightings[rank].is_some_and(|it| now >= it.since + settling)
        };
        if !is_majority(members, |rank| !is_silent(rank)) {
            return vec![Verdict::Apart(members.iter().copied().filter(|&rank| !is_silent(rank)).collect())];
        } else if !is_majority(members, is_settled) {
            return Vec::new();
        }
        let silent = members.iter().filter(|&&rank| is_silent(rank));
        let verdicts = Vec::from_iter(silent.map(|&rank| Verdict::Out(rank, Cause::Silent { by: here })));
        let Some(&peer) = needed.iter().find(|&&peer| is_settled(peer)).filter(|_| verdicts.is_empty()) else {
            return verdicts;
        };
        let loser = if census.blame(here, now) > census.blame(peer, now) { here } else { peer };
        vec![Verdict::Out(loser, Cause::NoPath { by: here, peer, why: "no interface gets through".into() })]
    }
}
