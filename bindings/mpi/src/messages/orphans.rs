//! Sends and receives that no request stands for: buffered sends, and those whose request was freed.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use super::Exchange;
use super::channels::Share;
use crate::host::Host;

static ALL: Mutex<VecDeque<(Share, Exchange)>> = Mutex::new(VecDeque::new());
static COUNT: AtomicUsize = AtomicUsize::new(0);

/// Keeps one until it is over. A program may make nothing but these, so they get a turn.
pub fn adopt(host: &Host, channel: Share, exchange: Exchange) {
    channel.mailbox.turn();
    keep_unless_over(host, channel, exchange);
    sweep_some(host);
}

fn keep_unless_over(host: &Host, channel: Share, mut exchange: Exchange) {
    // SAFETY: the program keeps the buffers until it knows that the messages have arrived.
    match unsafe { exchange.settle(host, &channel, false) } {
        None => {
            ALL.lock().push_back((channel, exchange));
            COUNT.fetch_add(1, Relaxed);
        }
        Some(Err(error)) => crate::say(format_args!("a message with no request has failed: {error}")),
        Some(Ok(())) => {}
    }
}

/// Looks at more than a call can add, so that they do not pile up.
#[inline]
pub fn sweep_some(host: &Host) {
    if COUNT.load(Relaxed) > 0 {
        sweep(host, 4);
    }
}

/// Looks at up to so many, and lets go of those that are over.
#[cold]
pub fn sweep(host: &Host, most: usize) {
    for (channel, exchange) in std::iter::from_fn(|| ALL.lock().pop_front()).take(most.min(COUNT.load(Relaxed))) {
        COUNT.fetch_sub(1, Relaxed);
        keep_unless_over(host, channel, exchange);
    }
}
