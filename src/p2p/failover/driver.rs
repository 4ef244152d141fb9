//! Gives a peer's state machine its events, and carries out its actions on the links and the transfers.

use std::sync::atomic::Ordering::Relaxed;

use borsh::BorshDeserialize;
use smallvec::SmallVec;

use super::machine::{Action, FailoverState, Hopeless, PathEvent, Step};
use crate::error::Error;
use crate::p2p::endpoint::Endpoint;
use crate::p2p::packet::{Packet, PathPacket};
use crate::p2p::peer::Inflow;
use crate::p2p::steering::{self, Gauge};
use crate::p2p::transfer::{Phase, Transfer};
use crate::p2p::wire::{Path, Wire};
use crate::transport::control::{Notice, Subject};
use crate::transport::{Attempt, Failover, Missing, Remains};

impl Wire {
    /// The link of a path that can fail.
    pub(super) fn failover(&mut self, path: Path) -> &mut dyn Failover {
        self.link(path).failover().expect("only such paths have a track")
    }
}

impl Endpoint {
    /// Takes a notice from the peer's failover.
    pub(in crate::p2p) fn hear_word(&mut self, rank: usize, notice: &Notice) {
        match BorshDeserialize::deserialize(&mut notice.bytes()) {
            Ok((epoch, word)) => _ = self.handle(rank, PathEvent::Word { epoch, word }),
            Err(_) => self.wire.peers.note_damage(rank),
        }
    }

    /// Whether a link's step of connecting is still wanted.
    pub(in crate::p2p) fn admits(&mut self, rank: usize, path: usize, attempt: Attempt) -> bool {
        let (is_admitted, actions) = self.step(rank, |state, step| state.admits(path, attempt, step));
        self.carry_out(rank, actions);
        is_admitted
    }

    /// Handles the events that have turned up amid other work, and returns whether there were any.
    pub(super) fn heed_incidents(&mut self) -> bool {
        let any = !self.wire.peers.incidents.is_empty();
        while !self.wire.peers.incidents.is_empty() {
            for (rank, event) in std::mem::take(&mut self.wire.peers.incidents) {
                if let PathEvent::Broken { path, why, .. } = &event {
                    tracing::debug!("path {path} to rank {rank} has broken: {why}");
                }
                self.handle(rank, event);
            }
        }
        any
    }

    /// Returns whether the event has led to any work on the links.
    pub(super) fn handle(&mut self, rank: usize, event: PathEvent) -> bool {
        let ((), actions) = self.step(rank, |state, step| state.step(event, step));
        self.carry_out(rank, actions)
    }

    /// Runs one step of a peer's machine, and returns its actions with the first at the end.
    fn step<T>(
        &mut self,
        rank: usize,
        run: impl FnOnce(&mut FailoverState, &mut Step) -> T,
    ) -> (T, SmallVec<[Action; 2]>) {
        let (now, peer) = ((self.wire.clock)(), self.wire.peers.of(rank));
        let (mut step, was_trouble) = (self.watchdog.step(rank, &peer.links, now), peer.failover.is_trouble());
        let value = run(&mut peer.failover, &mut step);
        self.watchdog.troubles =
            self.watchdog.troubles + u32::from(peer.failover.is_trouble()) - u32::from(was_trouble);
        step.actions.reverse();
        (value, step.actions)
    }

    fn carry_out(&mut self, rank: usize, mut actions: SmallVec<[Action; 2]>) -> bool {
        let mut any = false;
        while let Some(action) = actions.pop() {
            any |= matches!(action, Action::Open { .. });
            if let Some(outcome) = self.perform(rank, action) {
                actions.extend(self.step(rank, |state, step| state.step(outcome, step)).1);
                any = true;
            }
        }
        any
    }

    fn perform(&mut self, rank: usize, action: Action) -> Option<PathEvent> {
        let Self { wire, watchdog, .. } = self;
        match action {
            Action::Silence => return Some(PathEvent::Silenced { may_miss: self.silence(rank) }),
            Action::Close => return Some(PathEvent::Closed(self.close(rank))),
            Action::RollBack(missing) => return Some(self.roll_back(rank, &missing)),
            Action::End => return Some(PathEvent::Ended(self.end(rank).into())),
            Action::Send { path, packet } => {
                // A probe is as long as any packet, since a path with a wrong MTU carries short ones.
                let len = if packet == PathPacket::Probe { wire.abilities(rank).whole } else { 0 };
                let header = Packet::Failover(packet).encode(0);
                let sent = wire.link((rank, path)).try_send(rank, &header, len, &mut |room| room.fill(0));
                return (sent == Ok(true)).then_some(PathEvent::Sent { path, packet });
            }
            Action::SendReplay { path, start } => {
                let (whole, peer) = (wire.abilities(rank).whole, wire.peers.of(rank));
                let (replay, link) = (peer.failover.replay(), &mut wire.links[peer.links.start + path]);
                let (header, end) = (PathPacket::Replay { len: replay.len() }, replay.len().min(start + whole));
                let fill = &mut |room: &mut [u8]| room.copy_from_slice(&replay[start..end]);
                let sent = link.try_send(rank, &Packet::Failover(header).encode(0), end - start, fill);
                return (sent == Ok(true)).then_some(PathEvent::ReplaySent { end });
            }
            Action::Tell { epoch, word } => {
                let bytes = borsh::to_vec(&(epoch, word)).expect("a vector has room");
                watchdog.supervisor.tell(rank, Notice::with_bytes(Subject::Failover, 0, &bytes));
            }
            Action::Reject { path, why } => {
                let how = format!("cannot be reached: {} reports \"{why}\"", wire.failover((rank, path)).port());
                let has_posted = |it: &Transfer| matches!(&it.phase, Phase::Moving(mover) if mover.has_posted());
                self.table.break_off(rank, &Error::RankLost { rank, how }, has_posted);
            }
            Action::Connect { path, attempt } => wire.failover((rank, path)).connect(rank, attempt),
            Action::TakeIn { replay, unreported } => self.take_in_replay(rank, &replay, unreported),
            Action::Use { path } => {
                wire.tally.reconnections.add(1);
                let peer = wire.peers.of(rank);
                peer.gauges.get_mut(path).into_iter().for_each(Gauge::restart);
                peer.usable |= u8::from(peer.usable != 0) << path;
            }
            Action::Level { path } => steering::level(&mut wire.peers.of(rank).gauges, path),
            Action::Open { lead } => {
                let usable = wire.peers.of(rank).failover.up();
                wire.peers.open(rank, lead, usable)
            }
            Action::Suspect { path } => watchdog.suspect(wire.link_of((rank, path)), (wire.clock)()),
            Action::Report { path, change } => {
                watchdog.supervisor.note_change(rank, &wire.failover((rank, path)).port(), change)
            }
            Action::Attend => {
                watchdog.busy.insert(rank);
                self.hurry();
            }
            Action::KeepPolling => watchdog.is_stalled = true,
            Action::KeepBeating => watchdog.is_owed = true,
            Action::GiveUp(Hopeless::Because(why)) => watchdog.supervisor.give_up(rank, rank.max(watchdog.rank), why),
            Action::GiveUp(Hopeless::NoPath { causes, is_at_fault }) => {
                let describe = |(path, cause): (usize, &Option<String>)| {
                    let unknown = match wire.link((rank, path)).backlog(rank) {
                        Some(_) => "it connects, but a long packet does not get through, as when two MTUs differ",
                        None => "the other end does not answer",
                    };
                    format!("{} ({})", wire.failover((rank, path)).port(), cause.as_deref().unwrap_or(unknown))
                };
                let tried = Vec::from_iter(causes.iter().enumerate().map(describe)).join(" and ");
                let loser = if is_at_fault { watchdog.rank } else { rank };
                watchdog.supervisor.give_up(rank, loser, &format!("it has tried {tried}"));
            }
        }
        None
    }

    /// Keeps a peer's device from this rank's memory, and this rank's from the peer's, with no help from that peer. The
    /// transfers that have been abandoned then finish, and the others go on once the peer answers.
    pub fn sever(&mut self, rank: usize) {
        if self.wire.peers.of(rank).usable != 0 {
            self.handle(rank, PathEvent::Unwanted);
        }
        let abandoned = self.table.with_peer(rank).filter(|it| it.side.error.is_some()).map(|it| it.side.own);
        Vec::from_iter(abandoned).into_iter().for_each(|handle| self.table.turns.wake(handle));
        self.table.advance_all(&mut self.wire);
    }

    /// Breaks the connections to every peer on another node, as a fault would, and returns how many peers that is.
    #[cfg(any(test, feature = "cli"))]
    pub fn break_connections(&mut self) -> usize {
        let mut ranks = self.wire.peers.known().to_vec();
        ranks.retain(|&rank| self.wire.peers.of(rank).failover.can_fail());
        for &rank in &ranks {
            (0..self.wire.paths(rank)).for_each(|path| self.wire.failover((rank, path)).break_connection(rank));
        }
        ranks.len()
    }

    /// Returns whether some bytes may not have arrived.
    fn silence(&mut self, rank: usize) -> bool {
        let Self { wire, table, .. } = self;
        for Transfer { phase, side, .. } in table.with_peer(rank) {
            if let Phase::Sending(sender) = phase {
                sender.hand_over(side, wire);
            }
        }
        let may_miss = (0..wire.paths(rank)).filter(|&path| wire.failover((rank, path)).silence(rank)).count() > 0;
        let peer = wire.peers.of(rank);
        (peer.usable, peer.short) = (0, 0);
        // A mark names its transfer by a place that may now be reused, so those that have come are taken at once. An
        // error is safe to ignore: the next poll reports the same one.
        let _ = self.poll();
        may_miss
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
        self.wire.peers.of(rank).gauges.iter_mut().for_each(|gauge| gauge.is_out = true);
        remains
    }

    /// Makes the transfers that read or write forget their open offers.
    fn roll_back(&mut self, rank: usize, missing: &[Missing]) -> PathEvent {
        let marks: usize = missing.iter().map(|path| path.marks.len()).sum();
        self.wire.packets_out[rank].fetch_sub(marks as u64, Relaxed);
        self.table.replies.retain(|reply| reply.0.0 != rank);
        let (mut has_rendezvous, mut position) = (false, 0u64);
        for Transfer { phase, side, .. } in self.table.with_peer(rank) {
            has_rendezvous |= matches!(phase, Phase::Moving(_) | Phase::Offering(_));
            if let Phase::Moving(mover) = phase {
                let marks = |path: usize| {
                    missing.get(path).map_or(0, |it| it.marks.iter().filter(|&&it| it == side.own).count())
                };
                let (has_lost, done) = (mover.has_posted(), mover.roll_back(side, &mut self.wire, marks));
                position = position.wrapping_add(if has_lost { side.own.wrapping_add(done as u64) } else { 0 });
            }
        }
        PathEvent::RolledBack { has_rendezvous, position }
    }

    /// Fails the transfers with a peer that has gone, once those that need nothing more of it have finished.
    fn end(&mut self, rank: usize) -> Error {
        self.close(rank);
        // A receiver may have taken its message and left, while the acknowledgement was lost.
        let mut written = Vec::new();
        for Transfer { phase, side, .. } in self.table.with_peer(rank).filter(|it| it.awaits_only_device()) {
            if let Phase::Moving(mover) = phase {
                mover.stop_waiting();
                written.push(side.own);
            }
        }
        written.into_iter().for_each(|id| self.table.turns.wake(id));
        self.table.advance_all(&mut self.wire);
        let error = Error::RankLost { rank, how: "has left the job before a transfer with it had finished".into() };
        self.wire.peers.of(rank).inflows.fill_with(Inflow::default);
        self.watchdog.supervisor.note_ended(rank, &error);
        self.table.break_off(rank, &error, |_| true);
        error
    }
}
