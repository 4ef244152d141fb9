//! Sends and receives that no request stands for: buffered sends, and those whose request was freed.
//!
//! A program learns that such a receive is over from some later call. So every call that hears from another rank ends by
//! finishing those that have been matched, and none writes its buffer after that.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use parking_lot::ReentrantMutex;
use zcoll::Sought;

use super::channels::{Buffer, Share};
use super::exchange::Exchange;
use crate::host::Host;

struct Orphan {
    channel: Share,
    exchange: Exchange,
    buffer: Option<Buffer>,
}

struct Orphans {
    /// By their serial numbers.
    sends: BTreeMap<u64, Orphan>,
    /// The serial number at which the next sweep starts.
    next: u64,
    /// A list for each job, which is never empty.
    receives: Vec<Vec<Orphan>>,
}

/// A thread keeps it locked while it has an orphan out of the lists, so no other takes that orphan to be over. The host
/// may call back into this library meanwhile.
static ALL: ReentrantMutex<RefCell<Orphans>> =
    ReentrantMutex::new(RefCell::new(Orphans { sends: BTreeMap::new(), next: 0, receives: Vec::new() }));
static COUNT: AtomicUsize = AtomicUsize::new(0);
static SERIAL: AtomicU64 = AtomicU64::new(0);

impl Orphan {
    /// Waits for it or looks at it, and returns whether it is over.
    fn settle(&mut self, host: &Host, waits: bool) -> bool {
        // SAFETY: the program keeps the buffers until it knows that the messages have arrived.
        let Some(outcome) = (unsafe { self.exchange.settle(host, &self.channel, waits) }) else { return false };
        outcome.unwrap_or_else(|error| crate::say::say(format_args!("a message with no request has failed: {error}")));
        COUNT.fetch_sub(1, Relaxed);
        true
    }

    /// Finishes a receive if it has been matched, and returns whether it is over.
    fn finish_if_matched(&mut self, host: &Host) -> bool {
        let is_matched = self.exchange.ticket().is_none_or(|ticket| self.channel.mailbox.orphan(ticket));
        self.settle(host, is_matched)
    }
}

fn keep_receives(all: &RefCell<Orphans>, mut receives: Vec<Orphan>) {
    let (Some(first), lists) = (receives.first(), &mut all.borrow_mut().receives) else { return };
    match lists.iter_mut().find(|list| list[0].channel.mailbox.shares_turns(&first.channel.mailbox)) {
        Some(list) => list.append(&mut receives),
        None => lists.push(receives),
    }
}

/// Keeps an exchange until it is over. A program may make nothing but these, so they get a turn.
pub fn adopt(host: &Host, channel: Share, mut exchange: Exchange, buffer: Option<Buffer>) {
    channel.mailbox.turn();
    let all = ALL.lock();
    COUNT.fetch_add(2, Relaxed);
    let mut send = Orphan { channel: channel.clone(), exchange: exchange.split_off_send(host), buffer };
    if !send.settle(host, false) {
        all.borrow_mut().sends.insert(SERIAL.fetch_add(1, Relaxed), send);
    }
    let mut receive = Orphan { channel, exchange, buffer: None };
    if !receive.finish_if_matched(host) {
        keep_receives(&all, vec![receive]);
    }
    sweep_some(host);
}

/// Finishes the receives that have been matched. It looks at more sends than a call can add, so that they do not pile up.
#[inline]
pub fn sweep_some(host: &Host) {
    if COUNT.load(Relaxed) > 0 {
        sweep(host, 4);
    }
}

/// The same, with up to so many sends. Returns how many orphans are left.
#[cold]
pub fn sweep(host: &Host, sends: usize) -> usize {
    let all = ALL.lock();
    let lists = std::mem::take(&mut all.borrow_mut().receives);
    for mut list in lists {
        if list[0].channel.mailbox.has_matched_orphan() {
            list.retain_mut(|receive| !receive.finish_if_matched(host));
        }
        keep_receives(&all, list);
    }
    let serials = {
        let Orphans { sends: waiting, next, .. } = &*all.borrow();
        Vec::from_iter(waiting.range(next..).chain(waiting.range(..next)).take(sends).map(|send| *send.0))
    };
    for serial in serials {
        all.borrow_mut().next = serial + 1;
        end_if_over(host, &all, serial);
    }
    COUNT.load(Relaxed)
}

fn end_if_over(host: &Host, all: &RefCell<Orphans>, serial: u64) -> bool {
    let Some(mut send) = all.borrow_mut().sends.remove(&serial) else { return true };
    send.settle(host, false) || all.borrow_mut().sends.insert(serial, send).is_some()
}

/// The buffered sends that are in an attached buffer at some moment.
#[derive(Clone, Copy)]
pub struct Flush {
    buffer: Buffer,
    before: u64,
}

impl Flush {
    pub fn new(buffer: Buffer) -> Self {
        Self { buffer, before: SERIAL.load(Relaxed) }
    }

    /// Lets go of those that are over, up to the first that is not, and gives that to `look`.
    fn with_first<T>(self, host: &Host, look: impl FnOnce(&Orphan) -> T) -> Option<T> {
        let all = ALL.lock();
        let is_meant = |(_, send): &(&u64, &Orphan)| send.buffer == Some(self.buffer);
        let first = || all.borrow().sends.range(..self.before).find(is_meant).map(|send| *send.0);
        let serial = std::iter::from_fn(first).find(|&serial| !end_if_over(host, &all, serial))?;
        all.borrow().sends.get(&serial).map(look)
    }

    /// The channel of one that has yet to be sent.
    pub fn pending(self, host: &Host) -> Option<Share> {
        self.with_first(host, |send| send.channel.clone())
    }

    pub fn wait(self, host: &Host, call: &'static str) {
        while let Some(channel) = self.pending(host) {
            let describe = |send: &Orphan| Some(send.channel.mailbox.describe(send.exchange.any_ticket()?));
            let sought = || {
                let (_, peer, tag) = self.with_first(host, describe).flatten().unwrap_or_default();
                Sought { call, tag, ranks: Vec::from_iter(peer), is_first_of_all: true }
            };
            let has_moved_on = || self.pending(host).is_none_or(|next| !std::ptr::eq(&*next, &*channel));
            // After a timeout the send fails, and is reported as any orphan's is.
            let _ = channel.mailbox.wait_among(|| has_moved_on().then_some(((), None)), sought);
        }
    }
}
