//! Making queue pairs and connecting them, within the limits on their number.
//!
//! An end sends only once the other has said that it can receive, since the other may be away computing for longer than
//! the retries last. A first attempt is made on the spot. A later one is made on a thread of its own, since the port is
//! then likely to be cut off, and on RoCE connecting would hold up the whole rank for a second.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::thread::JoinHandle;

use bytemuck::{Pod, Zeroable};

use super::VerbsLink;
use super::connection::{Address, Connection};
use super::inflow::Inflow;
use crate::error::Result;
use crate::transport::Attempt;
use crate::transport::control::{Notice, Subject};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Card {
    pub attempt: Attempt,
    pub address: Address,
    pub unused: u32,
}

/// A queue pair that a thread is connecting.
struct Errand {
    peer: usize,
    /// `None` once it has been given up.
    attempt: Option<Attempt>,
    is_peer_ready: bool,
    thread: JoinHandle<(Connection, io::Result<()>)>,
}

pub(super) struct Connecting {
    /// The latest of each peer that has had a second.
    attempts: HashMap<usize, Attempt>,
    errands: Vec<Errand>,
    /// The peers whose attempts wait for room, with their addresses if those have come.
    waiting: VecDeque<(usize, Option<Address>)>,
    /// This rank's share of the device's queue pairs.
    share: usize,
    /// How many more of them it has wanted than there is room for, since that was last reported.
    pub excess: usize,
}

impl Connecting {
    pub fn new(share: usize) -> Self {
        let (attempts, errands, waiting, excess) = Default::default();
        Self { attempts, errands, waiting, share, excess }
    }

    fn attempt(&self, peer: usize) -> Attempt {
        self.attempts.get(&peer).copied().unwrap_or(Attempt::FIRST)
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub fn give_up(&mut self, peer: usize) {
        self.errands.iter_mut().filter(|errand| errand.peer == peer).for_each(|errand| errand.attempt = None);
        self.waiting.retain(|waiter| waiter.0 != peer);
    }
}

impl Drop for Connecting {
    fn drop(&mut self) {
        self.errands.drain(..).for_each(|errand| drop(errand.thread.join()));
    }
}

impl VerbsLink {
    fn notify(&self, peer: usize, subject: Subject, value: impl Pod) {
        self.control.iter().for_each(|(control, path)| control.send(peer, Notice::new(subject, *path as u64, value)));
    }

    /// The connection to a peer, if it has one. The first call makes this end.
    pub(super) fn connection(&mut self, peer: usize) -> Result<Option<&mut Connection>> {
        if self.connections.get(peer).is_none() && !self.make(peer)? {
            self.fail(peer, "it has no room for another queue pair".into(), false);
        }
        Ok(self.connections.get_or_default(peer).as_mut())
    }

    /// Makes this end, and tells the peer its address. Returns `false` if others have to be closed first. An error is
    /// one that closing others would not cure.
    fn make(&mut self, peer: usize) -> Result<bool> {
        if let Some(why) = self.health.obstacle() {
            self.fail(peer, why, false);
            return Ok(true);
        }
        let others = self.pairs.len() + self.connecting.errands.len() + self.health.retired.len();
        let made = self.budget.make(&self.cache, |shape| Connection::new(&self.queues, &self.choice, shape));
        let is_near = others >= self.connecting.share - self.connecting.share / 8 || self.budget.is_tight();
        let connection = match made {
            Err(cause) if others > 0 && cause.kind() == io::ErrorKind::OutOfMemory => {
                self.connecting.excess += 1;
                return Ok(false);
            }
            made => made.map_err(|cause| {
                let most = self.choice.hca.device().max_qp;
                self.failure(format_args!("create a queue pair (all its users share {most})"), &cause)
            })?,
        };
        self.connecting.excess += usize::from(is_near);
        self.pairs.insert(connection.number(), Inflow::new(peer));
        let card = Card { attempt: self.connecting.attempt(peer), address: connection.address, unused: 0 };
        self.notify(peer, Subject::QueuePair, card);
        *self.connections.get_or_default(peer) = Some(connection);
        Ok(true)
    }

    /// Starts an attempt other than the first. There is an `address` if the peer has started it.
    pub(super) fn start_again(&mut self, peer: usize, attempt: Attempt, address: Option<Address>) {
        let place = self.connecting.waiting.iter().position(|waiter| waiter.0 == peer);
        self.discard(peer);
        self.connecting.attempts.insert(peer, attempt);
        self.connecting.waiting.insert(place.unwrap_or(self.connecting.waiting.len()), (peer, address));
        self.look_at_port();
        self.admit_waiting();
    }

    /// Makes queue pairs for as many of the attempts that wait as there is room for.
    pub(super) fn admit_waiting(&mut self) {
        while let Some((peer, address)) = self.connecting.waiting.pop_front() {
            match self.make(peer) {
                Ok(true) => address.into_iter().for_each(|address| self.connect_aside(peer, address)),
                Ok(false) => return self.connecting.waiting.push_front((peer, address)),
                Err(error) => self.fail(peer, error.to_string(), false),
            }
        }
    }

    /// Takes a step of connecting that the peer has sent.
    pub(super) fn take_step(&mut self, peer: usize, notice: &Notice) -> Result<()> {
        let (Card { attempt, address, .. }, own) = (notice.value(), self.connecting.attempt(peer));
        if notice.subject() == Some(Subject::Ready) {
            let mut errands = self.connecting.errands.iter_mut();
            match errands.find(|errand| (errand.peer, errand.attempt) == (peer, Some(attempt))) {
                Some(errand) => errand.is_peer_ready = true,
                None => self.usable(peer).filter(|_| attempt == own).into_iter().for_each(|it| it.ready[1] = true),
            }
        } else if attempt > own {
            self.start_again(peer, attempt, Some(address));
        } else if attempt != Attempt::FIRST {
            (attempt == own).then(|| self.connect_aside(peer, address));
        } else if self.connection(peer)?.is_some_and(|connection| !connection.has_failed) {
            let connection = self.connections.get_or_default(peer).as_mut().expect("it was just looked at");
            let outcome = connection.connect(&address, &self.choice, &self.settings);
            self.conclude(peer, outcome);
        }
        Ok(())
    }

    /// A peer's connection, unless it has failed.
    pub(super) fn usable(&mut self, peer: usize) -> Option<&mut Connection> {
        self.connections.get_mut(peer)?.as_mut().filter(|connection| !connection.has_failed)
    }

    fn conclude(&mut self, peer: usize, outcome: io::Result<()>) {
        match outcome {
            Ok(()) => self.notify(peer, Subject::Ready, self.connecting.attempt(peer)),
            Err(cause) => {
                self.health.is_stale = true;
                self.fail(peer, format!("connecting failed: {cause}"), false)
            }
        }
    }

    fn connect_aside(&mut self, peer: usize, address: Address) {
        let Some(mut connection) = self.connections.get_or_default(peer).take_if(|it| !it.has_failed) else { return };
        let (choice, settings, number, shape) =
            (self.choice.clone(), self.settings.clone(), connection.number(), connection.shape);
        self.pairs.remove(&number);
        let spawned = std::thread::Builder::new().name("zcoll-connect".into()).spawn(move || {
            // Signals are the program's business, on its own threads.
            let _ = nix::sys::signal::SigSet::all().thread_block();
            let outcome = connection.connect(&address, &choice, &settings);
            (connection, outcome)
        });
        match spawned {
            Ok(thread) => {
                let attempt = Some(self.connecting.attempt(peer));
                self.connecting.errands.push(Errand { peer, attempt, is_peer_ready: false, thread });
                self.has_chores = true;
            }
            Err(cause) => {
                self.budget.release(shape);
                self.conclude(peer, Err(cause));
            }
        }
    }

    /// Takes back the queue pairs that threads have finished with, and returns whether any are still out.
    pub(super) fn take_up_connected(&mut self) -> bool {
        while let Some(place) = self.connecting.errands.iter().position(|errand| errand.thread.is_finished()) {
            let Errand { peer, attempt, is_peer_ready, thread } = self.connecting.errands.swap_remove(place);
            let Ok((mut connection, outcome)) = thread.join() else { continue };
            if attempt.is_none() {
                self.retire(connection);
                continue;
            }
            connection.ready[1] = is_peer_ready;
            self.pairs.insert(connection.number(), Inflow::new(peer));
            *self.connections.get_or_default(peer) = Some(connection);
            self.conclude(peer, outcome);
        }
        !self.connecting.errands.is_empty()
    }
}
