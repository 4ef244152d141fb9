//! What serves active messages: the servers of windows, and the keepers of multicast.
//! They run on whichever thread makes progress, with the endpoint unlocked.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::lock::EndpointLock;
use super::turns::PATIENCE;
use crate::error::Result;
use crate::p2p::ActiveMessages;

/// Sends an active message to the same service on a rank, or returns `false` if there is no room yet.
pub(crate) type Outlet<'a> = &'a mut dyn FnMut(usize, &[u8]) -> Result<bool>;

/// None of its methods waits, since every other service would wait too.
pub(crate) trait Service: Send {
    fn receive(&mut self, peer: usize, payload: &[u8]);

    /// Does what it had to put off, sends what it owes, and returns whether it is still needed.
    fn advance(&mut self, outlet: Outlet) -> bool;

    /// The process is leaving the job.
    fn leave(&mut self);

    /// Whether the process has to stay a little longer, for another rank's sake.
    fn delays_exit(&self) -> bool {
        false
    }
}

#[derive(Default)]
pub(crate) struct Services {
    desk: Mutex<Desk>,
    are_any: AtomicBool,
}

#[derive(Default)]
struct Desk {
    /// With their contexts.
    services: Vec<(u64, Box<dyn Service>)>,
    messages: ActiveMessages,
}

impl Services {
    pub fn attach(&self, context: u64, service: Box<dyn Service>) {
        let mut desk = self.desk.lock();
        desk.services.push((context, service));
        self.are_any.store(true, Relaxed);
    }

    pub fn detach(&self, context: u64) {
        self.desk.lock().services.retain(|service| service.0 != context);
    }

    pub(in crate::engine) fn leave(&self) {
        let mut desk = self.desk.try_lock_for(PATIENCE);
        desk.iter_mut().flat_map(|desk| &mut desk.services).for_each(|service| service.1.leave());
    }

    /// How many services need the process to stay.
    pub(in crate::engine) fn delaying_exit(&self) -> usize {
        self.desk.try_lock_for(PATIENCE).map_or(0, |desk| desk.services.iter().filter(|it| it.1.delays_exit()).count())
    }

    #[inline]
    pub(in crate::engine) fn are_any(&self) -> bool {
        self.are_any.load(Relaxed)
    }

    /// Hands out the active messages and gives each service a turn, unless another thread is. Returns whether anything happened.
    pub(in crate::engine) fn turn(&self, endpoint: &EndpointLock, has_messages: bool) -> bool {
        let Some(mut desk) = self.desk.try_lock() else { return false };
        let Desk { services, messages } = &mut *desk;
        if has_messages {
            std::mem::swap(endpoint.lock().active_messages(), messages);
        }
        let mut moved = !messages.is_empty();
        messages.drain(|context, peer, payload| {
            services.iter_mut().filter(|service| service.0 == context).for_each(|it| it.1.receive(peer, payload))
        });
        services.retain_mut(|(context, service)| {
            service.advance(&mut |peer, bytes| {
                let sent = endpoint.lock().post(peer, *context, bytes.len(), &mut |room| room.copy_from_slice(bytes));
                sent.inspect(|sent| moved |= sent)
            })
        });
        self.are_any.store(!services.is_empty(), Relaxed);
        moved
    }
}
