//! What goes wrong with a port or a queue pair, and giving a queue pair up.

use std::time::{Duration, Instant};

use super::VerbsLink;
use super::connection::{Connection, resend_time};
use super::hca::Alarm;
use super::link::MARKER;
use crate::transport::{Arrival, Attempt, Condition, Failover, Remains};

/// How long a queue pair in the error state has to report that it is drained, and then to flush its sends.
const DRAIN_WAIT: Duration = Duration::from_millis(250);
const FLUSH_WAIT: Duration = Duration::from_secs(1);
/// A queue pair is destroyed once the device reports it drained, since it could otherwise take entries of the shared
/// receive queue with it. With no such report, it is destroyed after so many checks.
const DRAINING: u32 = 10;
/// After so many checks with nothing posted, unsignalled sends are followed by one that is signalled.
const IDLE: u32 = 2;

#[derive(Default)]
pub(super) struct Health {
    is_down: bool,
    /// Whether the port may have changed since it was last looked at.
    pub is_stale: bool,
    /// Whether the device reports drained queue pairs, once that has been seen. Older kernels' soft-RoCE does not.
    reports_draining: Option<bool>,
    /// Why the device or its queues are of no more use.
    death: Option<String>,
    /// The failures that have yet to be reported.
    failures: Vec<(usize, String, bool)>,
    /// Pairs in the error state, and how many more checks each waits. Destroying one at once could drop a receive that
    /// it has taken from the shared queue.
    pub retired: Vec<(Connection, u32)>,
}

impl Health {
    /// What keeps the port from connecting.
    pub fn obstacle(&self) -> Option<String> {
        self.death.clone().or_else(|| self.is_down.then(|| "the port is down".into()))
    }
}

impl VerbsLink {
    /// Has a path reported as broken, once for each queue pair.
    #[cold]
    pub(super) fn fail(&mut self, peer: usize, why: String, is_rejected: bool) {
        let is_news = self.connections.get_or_default(peer).as_mut().is_none_or(|connection| {
            connection.ready = [false; 2];
            !std::mem::replace(&mut connection.has_failed, true)
        });
        // An access that was rejected may come to light only after its queue pair has been seen to fail.
        if is_news || is_rejected {
            self.health.failures.push((peer, why, is_rejected));
            self.has_chores = true;
        }
    }

    fn fail_all(&mut self, why: &str) {
        Vec::from_iter(self.pairs.values().map(|inflow| inflow.peer))
            .into_iter()
            .for_each(|it| self.fail(it, why.into(), false));
    }

    #[cold]
    pub(super) fn die(&mut self, why: String) {
        if self.health.death.is_none() {
            self.fail_all(&why);
            self.health.death = Some(why);
        }
    }

    pub(super) fn report_failures(&mut self, report: &mut dyn FnMut(Arrival)) {
        self.health
            .failures
            .drain(..)
            .for_each(|(peer, why, is_rejected)| report(Arrival::Broken { peer, why, is_rejected }));
    }

    pub(super) fn look_at_port(&mut self) {
        if std::mem::take(&mut self.health.is_stale) || self.health.is_down {
            self.health.is_down = !self.choice.refresh();
            if self.health.is_down {
                self.fail_all("the port is down");
            }
        }
    }

    pub(super) fn retire(&mut self, mut connection: Connection) {
        self.budget.release(connection.shape);
        // One that was never connected has taken no receive.
        if connection.max_message > 0 && connection.stop().is_ok() {
            let checks = if connection.is_drained { 0 } else { DRAINING };
            self.health.retired.push((connection, checks));
        }
    }

    /// Ends a peer's attempt or connection, and returns what is left of it.
    pub(super) fn discard(&mut self, peer: usize) -> Option<Remains> {
        self.connecting.give_up(peer);
        self.silence(peer);
        self.health.failures.retain(|failure| failure.0 != peer);
        let mut connection = self.connections.get_or_default(peer).take()?;
        self.completions_left += connection.outstanding;
        let inflow = self.pairs.remove(&connection.number());
        let kept = connection.unconfirmed.keep(&mut self.outgoing, self.fragment);
        self.retire(connection);
        inflow.map(|inflow| Remains { count: inflow.received, unreported: inflow.unreported(), kept })
    }

    fn heed_alarms(&mut self) {
        for alarm in self.queues.alarms() {
            match alarm {
                Alarm::Port(number) => self.health.is_stale |= number == self.choice.port.number,
                Alarm::Pair(number) => {
                    if let Some(peer) = self.pairs.get(&number).map(|inflow| inflow.peer) {
                        self.fail(peer, "its queue pair has failed".into(), false);
                    }
                }
                Alarm::Drained(number) => {
                    self.health.reports_draining = Some(true);
                    let drained = self.health.retired.iter_mut().filter(|retired| retired.0.number() == number);
                    drained.for_each(|retired| retired.1 = 0);
                    let peer = self.pairs.get(&number).map(|inflow| inflow.peer);
                    if let Some(connection) = peer.and_then(|peer| self.connections.get_or_default(peer).as_mut()) {
                        connection.is_drained = true;
                    }
                }
                Alarm::Queues => self.die("its completion queue has overrun or failed".into()),
                Alarm::Device => self.die("the device has had a fatal error".into()),
            }
        }
    }

    /// Collects completions until something `is_done`, and returns whether it is. A dead device ends the wait.
    fn collect_until(&mut self, patience: Duration, is_done: impl Fn(&mut Self) -> bool) -> bool {
        let deadline = Instant::now() + patience;
        while !is_done(self) {
            if self.health.death.is_some() || Instant::now() > deadline {
                return false;
            }
            self.collect();
        }
        true
    }

    /// Waits until a queue pair in the error state has completed every receive that it has taken, and then every send.
    /// Returns whether the device has let go of them all.
    fn drain(&mut self, peer: usize) -> bool {
        let is_drained = |link: &mut Self| {
            link.heed_alarms();
            link.connections.get_or_default(peer).as_ref().is_none_or(|connection| connection.is_drained)
        };
        if self.health.reports_draining != Some(false) && !self.collect_until(DRAIN_WAIT, is_drained) {
            self.health.reports_draining.get_or_insert(false);
        }
        let Some(connection) = self.connections.get_or_default(peer) else { return true };
        let marker = (MARKER | peer as u64, connection.number());
        let is_flushed = |link: &mut Self| {
            link.backlog.iter().rev().take(link.polled.len()).any(|done| (done.wr_id, done.qp_num) == marker)
        };
        connection.flush(marker.0).is_ok() && self.collect_until(FLUSH_WAIT, is_flushed)
    }
}

impl Failover for VerbsLink {
    fn port(&self) -> String {
        self.choice.to_string()
    }

    fn resend_time(&self) -> Duration {
        resend_time(&self.settings)
    }

    fn check(&mut self) -> Condition {
        // Those that were drained at the last check have had their completions polled since.
        self.health.retired.retain_mut(|(_, checks)| checks.checked_sub(1).map(|left| *checks = left).is_some());
        self.heed_alarms();
        self.look_at_port();
        self.admit_waiting();
        let excess = std::mem::take(&mut self.connecting.excess).max(self.connecting.waiting());
        Condition {
            is_down: self.health.obstacle().is_some(),
            excess: excess.saturating_sub(self.health.retired.len()),
        }
    }

    fn is_connected(&self, peer: usize) -> bool {
        self.connections.get(peer).is_some_and(Option::is_some)
    }

    fn headway(&mut self, peer: usize) -> Option<u64> {
        let connection = self.usable(peer)?;
        let posted = connection.unconfirmed.posted;
        connection.idle = (posted, if connection.idle.0 == posted { connection.idle.1.saturating_add(1) } else { 0 });
        if connection.idle.1 >= IDLE {
            self.ask_for_acknowledgement(peer);
        }
        self.usable(peer).filter(|it| !it.unconfirmed.chains.is_empty()).map(|it| it.completions)
    }

    /// It waits until the device has let go of all that was posted.
    fn silence(&mut self, peer: usize) -> bool {
        let Some(connection) = self.connections.get_or_default(peer) else { return false };
        let may_miss = connection.unsignalled > 0 || !connection.unconfirmed.chains.is_empty();
        (connection.has_failed, connection.ready) = (true, [false; 2]);
        if std::mem::replace(&mut connection.is_silenced, true) || connection.max_message == 0 {
            return may_miss;
        }
        if connection.stop().is_err() || !self.drain(peer) {
            self.connections.get_or_default(peer).iter_mut().for_each(Connection::destroy);
        }
        may_miss
    }

    fn close(&mut self, peer: usize, report: &mut dyn FnMut(Arrival)) -> Remains {
        self.silence(peer);
        while self.take_completions(report) >= self.polled.len() {}
        self.report_failures(report);
        self.discard(peer).unwrap_or_default()
    }

    fn connect(&mut self, peer: usize, attempt: Attempt) {
        self.start_again(peer, attempt, None);
    }

    #[cfg(any(test, feature = "cli"))]
    fn break_connection(&mut self, peer: usize) {
        self.usable(peer).filter(|connection| connection.ready[0]).map(Connection::stop);
    }
}
