//! What a rank does about its paths, outside the endpoint: telling the user, waking the progress thread to look after
//! them, and counting the outages for which offload providers are paused.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Health;
use crate::bootstrap::net;
use crate::counters::Tally;
use crate::error::{Error, warn};
use crate::p2p::{Change, Supervisor};
use crate::transport::control::{Notice, Subject};

pub(crate) struct Paths {
    nodes: Arc<[u32]>,
    /// The last change of each path that has had one, by the peer's node and this rank's port, and whether it has been shown.
    changes: Mutex<HashMap<(u32, String), (Change, bool)>>,
    tally: Arc<Tally>,
    /// Whether the endpoint has looked at its paths since the last tick, and whether it then awaited acknowledgements.
    has_beaten: AtomicBool,
    is_owed: AtomicBool,
    /// The packets sent to all ranks, when the progress thread was last woken to look.
    sent: AtomicU64,
    outages: AtomicU64,
    /// When a path of this rank last had trouble, unless it has been found calm since.
    last_trouble: Mutex<Option<Instant>>,
}

impl Paths {
    pub fn new(nodes: Arc<[u32]>, tally: Arc<Tally>) -> Self {
        let (changes, has_beaten, is_owed, sent, outages, last_trouble) = Default::default();
        Self { nodes, changes, tally, has_beaten, is_owed, sent, outages, last_trouble }
    }
}

fn words(change: Change) -> &'static str {
    match change {
        Change::Lost => "is lost",
        Change::Lossy => "loses packets, and is left",
        Change::Slow => "is slow",
        Change::Back => "is back",
    }
}

impl Health {
    /// A send may return before its bytes are lost, and the program may then stay away for long.
    pub fn tick(&self) {
        let paths = &self.paths;
        if !paths.has_beaten.swap(false, Relaxed) {
            let sent = self.packets_out.iter().map(|count| count.load(Relaxed)).sum();
            if paths.sent.swap(sent, Relaxed) != sent || paths.is_owed.load(Relaxed) {
                self.wake_here();
            }
        }
    }

    /// The control channel has found that no interface reaches a rank, or that one does again.
    pub fn note_touch(&self, rank: usize, is_lost: bool) {
        let port = self.control.address_of(self.control.rank).map(|own| net::name_of(own.ip())).unwrap_or_default();
        // The user hears of it from one rank alone, as a rank that is out of reach.
        self.report(rank, &port, if is_lost { Change::Lost } else { Change::Back }, false);
    }

    /// Both ends count a change. If it `is_to_be_shown`, the lower rank does that, once for all its peers on that node.
    fn report(&self, peer: usize, port: &str, change: Change, is_to_be_shown: bool) {
        let (Paths { nodes, changes, tally, .. }, here) = (&self.paths, self.control.rank);
        let mut changes = changes.lock();
        let (last, is_shown) = changes.entry((nodes[peer], port.into())).or_insert((Change::Back, true));
        let counter = match change {
            Change::Lost | Change::Lossy => &tally.paths_lost,
            Change::Slow => &tally.paths_slow,
            Change::Back => &tally.paths_back,
        };
        if std::mem::replace(last, change) != change {
            counter.add(1);
            *is_shown = false;
        }
        if is_to_be_shown && here < peer && !std::mem::replace(is_shown, true) {
            let (from, to) = (self.name_of(here), self.name_of(peer));
            warn(format_args!("the path from {from} by {port} to {to} {}", words(change)));
        }
    }

    /// The paths that are lost or slow now, in words.
    pub fn faulty_paths(&self) -> Vec<String> {
        let (Paths { nodes, changes, .. }, here) = (&self.paths, self.name_of(self.control.rank));
        let describe = |((node, port), (change, _)): (&(u32, String), &(Change, bool))| {
            let host = self.control.host_of(nodes.iter().position(|each| each == node)?);
            (*change != Change::Back).then(|| format!("from {here} by {port} to {host} {}", words(*change)))
        };
        changes.lock().iter().filter_map(describe).take(64).collect()
    }

    #[inline]
    pub fn outages(&self) -> u64 {
        self.paths.outages.load(Relaxed)
    }

    /// A provider has paths of its own, and nothing tells which. So the loss of any path is an outage of the whole job,
    /// unless this rank's last one is not over.
    pub fn note_trouble(&self) {
        if self.paths.last_trouble.lock().replace(Instant::now()).is_none() {
            self.note_outage(self.outages() + 1);
        }
    }

    pub(super) fn note_outage(&self, number: u64) {
        if self.paths.outages.fetch_max(number, Relaxed) < number {
            self.control.flood(Notice::new(Subject::Outage, 0, number));
        }
    }

    /// Whether none of this rank's paths is lost, or has been within the time `quiet`.
    pub fn is_calm(&self, quiet: Duration) -> bool {
        let is_lost =
            self.paths.changes.lock().values().any(|(change, _)| matches!(change, Change::Lost | Change::Lossy));
        let mut last = self.paths.last_trouble.lock();
        last.take_if(|last| !is_lost && last.elapsed() > quiet);
        !is_lost && last.is_none()
    }
}

impl Supervisor for Health {
    fn tell(&self, peer: usize, notice: Notice) {
        self.control.send(peer, notice);
    }

    fn is_gone(&self, peer: usize) -> bool {
        Health::is_gone(self, peer)
    }

    fn note_beat(&self, is_owed: bool) {
        self.paths.is_owed.store(is_owed, Relaxed);
        self.paths.has_beaten.store(true, Relaxed);
    }

    fn note_port_down(&self) {
        self.note_trouble();
    }

    fn note_change(&self, peer: usize, port: &str, change: Change) {
        self.report(peer, port, change, true);
        if matches!(change, Change::Lost | Change::Lossy) {
            self.note_trouble();
        } else if change == Change::Back {
            self.paths.last_trouble.lock().iter_mut().for_each(|last| *last = Instant::now());
        }
    }

    fn give_up(&self, peer: usize, loser: usize, why: &str) {
        self.control.give_up(peer, loser, why);
    }

    /// That is an error only for a rank that comes to wait on it, since paths also break when a peer exits in good order.
    fn note_ended(&self, peer: usize, error: &Error) {
        self.state.lock().broken.entry(peer).or_insert_with(|| error.clone());
    }
}
