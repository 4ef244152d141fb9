//! How the control thread answers a question about its rank. It takes no lock that a call may hold for long.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use socket2::Socket;

use super::Health;
use super::losses::Departure;
use super::waits::{Open, PAST, Waiting};
use crate::error::Error;
use crate::status::answer::{Answer, Question, Wait, progressions};
use crate::status::clock::{self, Reading, nanoseconds};
use crate::status::words::plain;

/// A wait is moving if its thread has sent or received anything in this time.
const MOVING: u64 = nanoseconds(Duration::from_millis(300));
/// These keep an answer within what a socket takes at once.
const MOST_WAITS: usize = 8;
const MOST_COMMUNICATORS: usize = 4096;
const MOST_PROGRESSIONS: usize = 512;
const MOST_CALLS: usize = 16;

impl Open {
    pub fn describe(&self, rank: usize, now: u64) -> Wait {
        let (comm_state, number) = (&self.comm_state, self.comm_state.history.len());
        let members = comm_state.members.get().map_or(&[][..], |all| all);
        let call = comm_state.history.get(number.wrapping_sub(1)).filter(|_| self.waiting == Waiting::Collective);
        let place = members.iter().position(|&member| member as usize == rank);
        let party = self.foreign.as_ref().and_then(|foreign| foreign.party.as_deref());
        let members = match party {
            Some(party) => party.members.clone(),
            None => progressions(if self.among.is_empty() { members } else { &self.among }),
        };
        let tag = if let Waiting::Message(_, tag) = self.waiting { tag } else { None };
        let plain = tag.map_or(self.name().into(), |tag| format!("{} with tag {tag}", self.name()));
        let meetings = self.foreign.as_ref().and_then(|foreign| foreign.number);
        Wait {
            call: self.name().into(),
            detail: call.map_or(plain, |call| format!("collective {number}, {call},")),
            communicator: party.map_or_else(|| comm_state.name.lock().clone(), |party| party.name.clone()),
            context: party.map_or(comm_state.context, |party| party.id),
            number: call.filter(|call| call.needs_all(place)).map(|_| number).or(meetings),
            awaited: self.awaited.map(|rank| rank as u32),
            tag,
            is_foreign: self.foreign.is_some(),
            is_among_some: !self.among.is_empty(),
            members: Some(members).filter(|all| all.len() <= MOST_PROGRESSIONS).unwrap_or_default(),
            since: self.since,
            is_moving: now < self.moved + MOVING && self.moved > self.since + MOVING,
            warning: self.warning,
        }
    }
}

impl Health {
    pub fn answer_question(&self, which: u8, socket: &Socket) {
        let answer = match Question::ALL.get(usize::from(which)) {
            None | Some(Question::Clock) => Answer { now: clock::now(), ..Answer::default() },
            Some(&question) => self.describe(question),
        };
        let bytes = borsh::to_vec(&answer).unwrap_or_default();
        // An asker that has gone, or has no room, does without.
        let _ = socket.set_send_buffer_size(2 * bytes.len());
        let _ = socket.send_with_flags(&bytes, libc::MSG_NOSIGNAL);
    }

    fn describe(&self, question: Question) -> Answer {
        let (open, gone) = {
            let state = self.state.lock();
            (
                Vec::from_iter(state.open.values().cloned()),
                Vec::from_iter(state.losses.gone.iter().map(|(&rank, &how)| (rank, how))),
            )
        };
        let is_missed = |lost| {
            let failed = open.iter().filter(|it| !it.is_shrunk.load(Relaxed)).filter_map(|it| it.error.get());
            failed.into_iter().any(|error| matches!(error, Error::RankLost { rank, .. } if *rank == lost))
        };
        let died = gone
            .iter()
            .filter(|it| it.1 == Departure::Died)
            .take(1024)
            .map(|it| (it.0 as u32, is_missed(it.0)))
            .collect();
        let mut reached = Vec::from_iter(open.iter().take(MOST_COMMUNICATORS).map(|it| (it.context, it.history.len())));
        let readings @ [_, Reading(_, now)] = [*clock::FIRST, Reading::now()];
        let mut calls = Vec::new();
        for comm_state in open.iter().filter(|_| question == Question::Calls) {
            let (name, shown) =
                (plain(&comm_state.name.lock()), comm_state.history.shown().chain(comm_state.notes.shown()));
            calls.extend(
                shown.map(|(ticks, call)| (Reading::convert(&readings, ticks), format!("{call} on \"{name}\""))),
            );
        }
        calls.sort();
        calls.drain(..calls.len().saturating_sub(MOST_CALLS));

        let (hosts, paths, mut waits) = (self.control.known_hosts(), self.faulty_paths(), self.waits.lock());
        open.iter().for_each(|comm_state| waits.note_call(comm_state));
        reached.extend(waits.meetings.clone());
        reached.sort_unstable();
        if question == Question::Warning {
            waits.surveyed = now;
        }
        let (mut current, left): (Vec<_>, Vec<_>) = waits.open.iter().map(|it| it.1).partition(|it| !it.is_left(now));
        current.sort_by_key(|it| it.since);
        current.truncate(MOST_WAITS);
        let unended = current.iter().map(|it| it.span(now)).chain(left.iter().map(|it| it.span(it.looked)));
        Answer {
            now,
            hosts,
            idle_since: left
                .iter()
                .map(|it| it.looked)
                .fold(waits.ended.max(Reading::convert(&readings, waits.called)), u64::max),
            waits: current.iter().map(|it| it.describe(self.control.rank, now)).collect(),
            reached,
            past: waits.past.iter().copied().chain(unended).collect(),
            past_from: if waits.past.len() == PAST { waits.past[0].start } else { waits.started },
            paths,
            died,
            calls,
        }
    }
}
