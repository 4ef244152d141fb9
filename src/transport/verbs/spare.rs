//! A link on another rail, for a rank that keeps to one. It costs nothing until that one fails.

use std::sync::Arc;
use std::time::Duration;

use super::connection::resend_time;
use super::link::Demand;
use super::{Choice, VerbsLink};
use crate::counters::Tally;
use crate::error::Result;
use crate::memory::Cache;
use crate::settings::Settings;
use crate::transport::control::{Control, Event};
use crate::transport::{
    Abilities, Arrival, Attempt, Condition, Failover, Fill, Header, Link, Remains, RemoteMemory, Watch,
};

pub(crate) struct SpareLink {
    opened: Option<VerbsLink>,
    choice: Choice,
    fragment: usize,
    /// With the place of this link among the paths to a peer.
    control: (Arc<Control>, usize),
    /// The registrations of the rank's usual link, which make room for this one.
    usual: Arc<Cache>,
    settings: Settings,
    tally: Arc<Tally>,
    /// The attempts for which it could not be opened, and why.
    failures: Vec<(usize, String)>,
}

impl SpareLink {
    pub fn new(choice: Choice, usual: &VerbsLink, control: Arc<Control>, path: usize) -> Self {
        let (settings, tally, fragment) = (usual.settings.clone(), usual.tally.clone(), usual.fragment);
        let usual = usual.cache.clone();
        Self { opened: None, choice, fragment, control: (control, path), usual, settings, tally, failures: Vec::new() }
    }

    fn open_for(&mut self, peer: usize) -> Option<&mut VerbsLink> {
        if self.opened.is_none() {
            let demand = Demand { size: self.control.0.size(), peers: 0, links: 2, users: 1, fragment: self.fragment };
            let is_up = self.choice.refresh();
            let open = || VerbsLink::open(self.choice.clone(), demand, &self.settings, self.tally.clone());
            match is_up.then(|| self.usual.making_room(open)) {
                Some(Ok(link)) => self.opened.insert(link).attach(self.control.0.clone(), self.control.1),
                Some(Err(error)) => self.failures.push((peer, error.to_string())),
                None => self.failures.push((peer, "the port is down".into())),
            }
        }
        self.opened.as_mut()
    }
}

impl Link for SpareLink {
    fn abilities(&self) -> Abilities {
        VerbsLink::abilities_on(&self.choice, self.fragment)
    }

    fn try_send(&mut self, peer: usize, header: &Header, len: usize, fill: Fill) -> Result<bool> {
        // Only an attempt may start a connection.
        let link = self.opened.as_mut().filter(|link| link.is_connected(peer));
        link.map_or(Ok(false), |link| link.try_send(peer, header, len, fill))
    }

    fn poll(&mut self, report: &mut dyn FnMut(Arrival)) -> Result<bool> {
        while let Some((peer, why)) = self.failures.pop() {
            report(Arrival::Broken { peer, why, is_rejected: false });
        }
        self.opened.as_mut().map_or(Ok(false), |link| link.poll(report))
    }

    fn hear(&mut self, event: Event) -> Result<()> {
        event.path().and_then(|(peer, ..)| self.open_for(peer)).map_or(Ok(()), |link| link.hear(event))
    }

    fn arm(&self, watch: Watch) -> bool {
        self.opened.as_ref().is_none_or(|link| link.arm(watch))
    }

    fn undelivered(&mut self, gone: &dyn Fn(usize) -> bool) -> usize {
        self.opened.as_mut().map_or(0, |link| link.undelivered(gone))
    }

    fn remote(&mut self) -> Option<&mut dyn RemoteMemory> {
        self.opened.as_mut()?.remote()
    }

    fn failover(&mut self) -> Option<&mut dyn Failover> {
        Some(self)
    }
}

impl Failover for SpareLink {
    fn port(&self) -> String {
        self.choice.to_string()
    }

    fn resend_time(&self) -> Duration {
        resend_time(&self.settings)
    }

    fn check(&mut self) -> Condition {
        self.opened.as_mut().map_or_else(Condition::default, VerbsLink::check)
    }

    fn is_connected(&self, peer: usize) -> bool {
        self.opened.as_ref().is_some_and(|link| link.is_connected(peer))
    }

    fn headway(&mut self, peer: usize) -> Option<u64> {
        self.opened.as_mut()?.headway(peer)
    }

    fn silence(&mut self, peer: usize) -> bool {
        self.opened.as_mut().is_some_and(|link| link.silence(peer))
    }

    fn close(&mut self, peer: usize, report: &mut dyn FnMut(Arrival)) -> Remains {
        self.opened.as_mut().map_or_else(Remains::default, |link| link.close(peer, report))
    }

    fn connect(&mut self, peer: usize, attempt: Attempt) {
        self.open_for(peer).into_iter().for_each(|link| link.connect(peer, attempt));
    }

    #[cfg(any(test, feature = "cli"))]
    fn break_connection(&mut self, peer: usize) {
        self.opened.iter_mut().for_each(|link| link.break_connection(peer));
    }
}
