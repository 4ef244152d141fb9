//! A device's asynchronous events. It has one stream of them, and may serve several links.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::super::hca::Alarm;
use super::super::sys::*;
use super::{Context, Owned};

/// The alarms for one completion queue and its receive queue.
pub(super) struct Mailbox {
    /// The addresses of the two.
    queues: [usize; 2],
    alarms: Mutex<Vec<Alarm>>,
}

impl Mailbox {
    pub fn take(&self) -> Vec<Alarm> {
        std::mem::take(&mut self.alarms.lock())
    }
}

#[derive(Default)]
pub(super) struct Mailboxes(Mutex<Vec<Weak<Mailbox>>>);

impl Mailboxes {
    pub fn open(&self, completions: &Owned<ibv_cq>, receives: &Owned<ibv_srq>) -> Arc<Mailbox> {
        let queues = [completions.get().addr(), receives.get().addr()];
        let (mailbox, all) = (Arc::new(Mailbox { queues, alarms: Mutex::default() }), &mut *self.0.lock());
        all.retain(|earlier| earlier.strong_count() > 0);
        all.push(Arc::downgrade(&mailbox));
        mailbox
    }
}

/// The alarm that an event stands for, and the address of the queue that it concerns, if only one does.
///
/// # Safety
/// The event has been fetched and not acknowledged, which keeps its object alive.
unsafe fn read(&ibv_async_event { element, event_type }: &ibv_async_event) -> Option<(Alarm, Option<usize>)> {
    // SAFETY: the type says which field is set.
    Some(unsafe {
        match event_type {
            IBV_EVENT_PORT_ACTIVE | IBV_EVENT_PORT_ERR | IBV_EVENT_LID_CHANGE | IBV_EVENT_GID_CHANGE => {
                (Alarm::Port(element.port_num as u8), None)
            }
            IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR => {
                (Alarm::Pair((*element.qp).qp_num), Some((*element.qp).send_cq.addr()))
            }
            IBV_EVENT_QP_LAST_WQE_REACHED => (Alarm::Drained((*element.qp).qp_num), Some((*element.qp).send_cq.addr())),
            IBV_EVENT_CQ_ERR => (Alarm::Queues, Some(element.cq.addr())),
            IBV_EVENT_SRQ_ERR => (Alarm::Queues, Some(element.srq.addr())),
            IBV_EVENT_DEVICE_FATAL => (Alarm::Device, None),
            _ => return None,
        }
    })
}

impl Context {
    /// Moves the events that have come into the mailboxes. Each is acknowledged at once, since destroying its object
    /// would wait for that.
    pub(super) fn fetch_alarms(&self) {
        let (library, mut event) = (&self.verbs.library, ibv_async_event::default());
        // SAFETY: the context is live, and its descriptor never blocks.
        while unsafe { library.ibv_get_async_event(self.context.get(), &mut event) } == 0 {
            // SAFETY: the event has just been fetched.
            let found = unsafe { (read(&event), library.ibv_ack_async_event(&mut event)).0 };
            let Some((alarm, queue)) = found else { continue };
            let (all, is_meant) =
                (self.mailboxes.0.lock(), |it: &Arc<Mailbox>| queue.is_none_or(|at| it.queues.contains(&at)));
            all.iter().filter_map(Weak::upgrade).filter(is_meant).for_each(|mailbox| mailbox.alarms.lock().push(alarm));
        }
    }
}
