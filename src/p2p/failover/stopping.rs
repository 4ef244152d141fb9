//! Ending an epoch: silencing a peer's paths, closing them, and finding out what is missing.

use std::sync::atomic::Ordering::Relaxed;

use super::course::{Doubt, Standing};
use super::{Change, Incident, Stage, Word, replay};
use crate::error::Error;
use crate::p2p::endpoint::Endpoint;
use crate::p2p::peer::Inflow;
use crate::p2p::transfer::{Phase, Transfer};
use crate::p2p::wire::{Path, Wire};
use crate::transport::control::{Notice, Subject};
use crate::transport::{Failover, Missing, Remains};

/// A path can pass its probes and lose every read or write. It is given up once that has happened so often running.
const FRUITLESS: u32 = 8;

impl Wire {
    /// Of a peer whose paths can fail.
    pub(super) fn failover(&mut self, path: Path) -> &mut dyn Failover {
        self.link(path).failover().expect("only such paths have a track")
    }
}

impl Endpoint {
    pub(super) fn tell(&mut self, rank: usize, word: Word) {
        let word = Word { epoch: self.wire.peers.of(rank).course.epoch, ..word };
        self.watchdog.supervisor.tell(rank, Notice::new(Subject::Failover, 0, word));
    }

    pub(in crate::p2p) fn hear_word(&mut self, rank: usize, word: Word) {
        let (now, course) = ((self.wire.clock)(), &mut self.wire.peers.of(rank).course);
        match word.kind {
            _ if matches!(course.stage, Stage::Ended(_)) => {}
            Word::DOUBT => {
                let number = self.suspected(rank, now).into();
                self.tell(rank, Word { kind: Word::POLLING, number, ..Word::default() });
            }
            Word::POLLING if course.doubt == Doubt::Asked => course.doubt = Doubt::Answered(0, word.number as u8),
            Word::CHANGE => {
                let port = self.wire.failover((rank, word.number as usize)).port();
                let change = [Change::Lost, Change::Slow, Change::Back][word.flag as usize];
                self.watchdog.supervisor.note_change(rank, &port, change);
            }
            _ if word.epoch != course.epoch => {}
            Word::STOP => {
                self.stop(rank);
                self.count(rank);
            }
            Word::COUNTS => self.reckon(rank, &word),
            Word::TRYING => self.hear_trying(rank, &word, now),
            _ => {}
        }
    }

    /// Acts on all the signals, and returns whether there were any.
    pub(super) fn heed_incidents(&mut self) -> bool {
        let any = !self.wire.peers.incidents.is_empty();
        while !self.wire.peers.incidents.is_empty() {
            for (rank, signal) in std::mem::take(&mut self.wire.peers.incidents) {
                match signal {
                    Incident::Broken { path, why, is_rejected } => self.heed_break((rank, path), why, is_rejected),
                    Incident::Packet { path, packet, part } => self.heed_packet((rank, path), packet, &part),
                    Incident::Wanted => self.join(rank),
                }
            }
        }
        any
    }

    fn heed_break(&mut self, (rank, path): Path, why: String, is_rejected: bool) {
        if is_rejected {
            let how = format!("cannot be reached: {} reports \"{why}\"", self.wire.failover((rank, path)).port());
            let has_posted = |it: &Transfer| matches!(&it.phase, Phase::Moving(mover) if mover.has_posted());
            self.table.break_off(rank, &Error::RankLost { rank, how }, has_posted);
        }
        tracing::debug!("path {path} to rank {rank} has broken: {why}");
        let track = &mut self.wire.peers.of(rank).course.tracks[path];
        track.cause = Some(why);
        if track.standing == Standing::Up {
            self.stop(rank);
        }
    }

    /// Keeps a peer's device from this rank's memory, and this rank's from the peer's, with no help from that peer. The
    /// transfers that have been abandoned then finish, and the others go on once the peer answers.
    pub fn sever(&mut self, rank: usize) {
        if self.wire.peers.of(rank).usable != 0 {
            self.stop(rank);
        }
        let abandoned = self.table.with_peer(rank).filter(|it| it.side.error.is_some()).map(|it| it.side.own);
        Vec::from_iter(abandoned).into_iter().for_each(|handle| self.table.turns.wake(handle));
        self.table.advance_all(&mut self.wire);
    }

    /// Breaks the connections to every peer on another node, as a fault would, and returns how many peers that is.
    #[cfg(any(test, feature = "cli"))]
    pub fn break_connections(&mut self) -> usize {
        let mut ranks = self.wire.peers.known().to_vec();
        ranks.retain(|&rank| !self.wire.peers.of(rank).course.tracks.is_empty());
        for &rank in &ranks {
            (0..self.wire.paths(rank)).for_each(|path| self.wire.failover((rank, path)).break_connection(rank));
        }
        ranks.len()
    }

    /// Begins to end the epoch, unless it has begun already.
    pub(super) fn stop(&mut self, rank: usize) {
        let course = &self.wire.peers.of(rank).course;
        if !course.tracks.is_empty() && (course.is_live() || matches!(course.stage, Stage::Resting)) {
            self.silence(rank);
            self.tell(rank, Word { kind: Word::STOP, ..Word::default() });
        }
    }

    fn silence(&mut self, rank: usize) {
        let Self { wire, table, .. } = self;
        for Transfer { phase, side, .. } in table.with_peer(rank) {
            if let Phase::Sending(sender) = phase {
                sender.hand_over(side, wire);
            }
        }
        let may_miss = (0..wire.paths(rank)).filter(|&path| wire.failover((rank, path)).silence(rank)).count() > 0;
        let peer = wire.peers.of(rank);
        peer.course.was_open = peer.usable != 0;
        (peer.usable, peer.short, peer.course.stage) = (0, 0, Stage::Stopping);
        peer.course.may_miss = may_miss && peer.course.was_open;
        // A mark names its transfer by a place that may now be reused, so those that have come are taken at once. An
        // error comes again in the next turn.
        let _ = self.poll();
    }

    fn close(&mut self, rank: usize) -> Vec<Remains> {
        let Self { wire: Wire { links, peers, policy, tally, .. }, table, .. } = self;
        let own = peers.of(rank).links.clone();
        let close = |link: usize| {
            let failover = links[link].failover().expect("only such paths have a track");
            failover.close(rank, &mut |arrival| table.arrive(link, arrival, policy, peers, tally))
        };
        let remains = own.map(close).collect();
        self.heed_incidents();
        remains
    }

    /// Both ends are silent.
    fn count(&mut self, rank: usize) {
        let (remains, mut word) = (self.close(rank), Word { kind: Word::COUNTS, ..Word::default() });
        let peer = self.wire.peers.of(rank);
        let (course, mut kept, mut unreported) = (&mut peer.course, Vec::new(), Vec::new());
        for ((remains, track), count) in remains.into_iter().zip(&mut course.tracks).zip(&mut word.counts) {
            *count = remains.count;
            kept.push((track.standing == Standing::Up).then_some(remains.kept));
            unreported.push(remains.unreported);
            (track.standing, track.tries, track.stalled) = (Standing::Down, 0, 0);
            (track.headway, track.cause) = (None, None);
        }
        // Until its replay has been taken in, the peer sends nothing else. It then sends the same one again.
        if !course.legacy.is_due {
            (course.legacy.unreported, course.legacy.is_due, word.flag) = (unreported, true, 1);
        }
        course.legacy.incoming = Vec::new();
        (course.epoch, course.doubt) = (course.epoch + 1, Doubt::None);
        course.stage = Stage::Counting(course.was_open.then_some(kept));
        peer.gauges.iter_mut().for_each(|gauge| gauge.is_out = true);
        self.tell(rank, word);
    }

    /// Takes the peer's counts.
    fn reckon(&mut self, rank: usize, word: &Word) {
        let (course, mut missing) = (&mut self.wire.peers.of(rank).course, Vec::new());
        match std::mem::replace(&mut course.stage, Stage::Resting) {
            Stage::Counting(Some(kept)) => {
                let each = kept.into_iter().zip(word.counts);
                let all = each.map(|(kept, count)| kept.map_or(Some(Missing::default()), |kept| kept(count))).collect();
                let Some(all) = all else {
                    return self.give_up(
                        rank,
                        rank.max(self.watchdog.rank),
                        "bytes that were acknowledged have been lost",
                    );
                };
                missing = all;
                course.legacy.outgoing = replay::compose(&missing);
            }
            _ if word.flag == 1 => course.legacy.outgoing = Vec::new(),
            _ => {}
        }
        let is_needed = course.is_wanted || !course.legacy.outgoing.is_empty();
        let marks: usize = missing.iter().map(|path| path.marks.len()).sum();
        self.wire.packets_out[rank].fetch_sub(marks as u64, Relaxed);
        self.table.replies.retain(|reply| reply.0.0 != rank);
        if self.roll_back(rank, &missing) || is_needed {
            self.join(rank);
        }
    }

    /// Makes the transfers that read or write forget their open offers. Returns whether any is in a rendezvous.
    fn roll_back(&mut self, rank: usize, missing: &[Missing]) -> bool {
        let (mut any, mut standing, now) = (false, 0u64, (self.wire.clock)());
        for Transfer { phase, side, .. } in self.table.with_peer(rank) {
            any |= matches!(phase, Phase::Moving(_) | Phase::Offering(_));
            if let Phase::Moving(mover) = phase {
                let marks = |path: usize| {
                    missing.get(path).map_or(0, |it| it.marks.iter().filter(|&&it| it == side.own).count())
                };
                let (has_lost, done) = (mover.has_posted(), mover.roll_back(side, &mut self.wire, marks));
                standing = standing.wrapping_add(if has_lost { side.own.wrapping_add(done as u64) } else { 0 });
            }
        }
        let stuck = &mut self.wire.peers.of(rank).course.stuck;
        if standing != 0 {
            *stuck = if stuck.0 == standing { (standing, stuck.1 + 1, stuck.2) } else { (standing, 1, now) };
            if stuck.1 >= FRUITLESS && now > stuck.2 + self.watchdog.timing.limit {
                self.give_up(rank, rank.max(self.watchdog.rank), "packets get through, but reads and writes do not");
            }
        }
        any
    }

    pub(super) fn give_up(&mut self, rank: usize, loser: usize, why: &str) {
        self.watchdog.supervisor.give_up(rank, loser, why);
        self.end(rank);
    }

    /// Fails the transfers with a peer that has gone, once those that need nothing more of it have finished.
    pub(super) fn end(&mut self, rank: usize) {
        self.silence(rank);
        self.close(rank);
        self.table.advance_all(&mut self.wire);
        let error = Error::RankLost { rank, how: "has left the job before a transfer with it had finished".into() };
        let peer = self.wire.peers.of(rank);
        (peer.course.stage, peer.course.legacy) = (Stage::Ended(error.clone().into()), Default::default());
        peer.inflows.fill_with(Inflow::default);
        self.watchdog.supervisor.note_ended(rank, &error);
        self.table.break_off(rank, &error, |_| true);
    }
}
