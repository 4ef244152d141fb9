//! The service that carries a stream's words. It answers while the program computes. For as long as another leader may
//! want a packet it outlives the communicator, and holds up the process's exit.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::stream::{HEADER, Stream, Word};
use crate::counters::Tally;
use crate::engine::{KeptOpen, Outlet, Service};

/// How often a stream that is ending looks whether the others are still there, and wakes them.
const GLANCE: Duration = Duration::from_millis(20);

pub(super) struct Keeper {
    pub stream: Arc<Mutex<Stream>>,
    /// The job's rank of each leader.
    pub leaders: Arc<[u32]>,
    /// A rank that still repairs must not be taken for one that has left.
    pub health: KeptOpen,
    pub tally: Arc<Tally>,
    pub last_glance: Option<Instant>,
    /// How many words had to stay in the outbox at the last turn.
    pub waiting: usize,
}

impl Keeper {
    fn glance(&self, stream: &mut Stream) {
        let neighbours = Vec::from_iter(stream.neighbours().into_iter().map(|place| self.leaders[place] as usize));
        if self.health.has_failed() {
            stream.release();
            stream.outbox.clear();
        } else if neighbours.iter().any(|&rank| self.health.is_gone(rank)) {
            stream.release();
        } else if stream.is_needed() {
            neighbours.into_iter().for_each(|rank| self.health.wake(rank));
        }
    }
}

impl Service for Keeper {
    fn receive(&mut self, peer: usize, payload: &[u8]) {
        let from = self.leaders.iter().position(|&leader| leader as usize == peer);
        from.zip(borsh::from_slice(payload).ok())
            .into_iter()
            .for_each(|(from, word)| self.stream.lock().hear(from, word));
    }

    fn advance(&mut self, outlet: Outlet) -> bool {
        let Some(mut stream) = self.stream.try_lock() else { return true };
        if stream.is_urged && self.last_glance.is_none_or(|last| last.elapsed() > GLANCE) {
            self.glance(&mut stream);
            self.last_glance = Some(Instant::now());
        }
        if stream.has_chores() {
            stream.plan_words();
            let waiting = self.waiting.min(stream.outbox.len());
            if stream.is_urged {
                // The others may have gone on to compute.
                let planned = stream.outbox.range(waiting..).filter(|(_, word)| !matches!(word, Word::Repair(_)));
                planned.for_each(|(to, _)| self.health.wake(self.leaders[*to] as usize));
            }
            // A peer with no room holds up only its own words.
            let mut blocked = Vec::new();
            stream.outbox.retain(|(to, word)| {
                let (rank, bytes) = (self.leaders[*to] as usize, || borsh::to_vec(word).unwrap_or_default());
                let waits = blocked.contains(to) || (outlet(rank, &bytes()) == Ok(false) && !self.health.is_gone(rank));
                match word {
                    _ if waits && !blocked.contains(to) => blocked.push(*to),
                    Word::Repair(packet) if !waits => self.tally.repair_bytes.add(packet.len() - HEADER),
                    _ => {}
                }
                waits
            });
            self.waiting = stream.outbox.len();
        }
        !stream.is_closed || stream.is_needed() || !stream.outbox.is_empty()
    }

    fn leave(&mut self) {
        self.stream.try_lock().iter_mut().for_each(|stream| stream.close());
    }

    fn delays_exit(&self) -> bool {
        self.stream.try_lock().is_some_and(|stream| stream.is_needed() || !stream.outbox.is_empty())
    }
}
