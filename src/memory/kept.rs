//! The process's table of kept registrations, and the threads that take stale ones out of it.
//!
//! A thread that unmaps watched memory waits for the watching thread, perhaps inside `free` with the
//! allocator locked. So the watching thread never allocates or frees, and nor does any other while it
//! holds the table's lock. What is taken out is dropped afterwards, and stale entries by a second thread.

use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
// Unlike those of parking_lot, these never allocate.
use std::sync::{Arc, Barrier, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{Builder, JoinHandle, Thread};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::SigSet;

use super::Registration;
use super::unmapping::{self, Events, Verdict, Watcher};
use crate::datatype::Region;
use crate::fork::Process;
use crate::layout::Layout;

/// The most registrations kept.
const MOST: usize = 1024;

pub(super) struct KeptRegistration {
    /// Tells the devices of a process apart.
    pub owner: usize,
    pub pages: Range<usize>,
    /// The address and the layout that it was made for, if that has gaps. It then serves no other,
    /// since the gaps were not the caller's, and their pages may have been on their way out.
    only_for: Option<(usize, Layout)>,
    keys: Arc<dyn Registration>,
    last_use: u64,
    is_stale: bool,
}

impl KeptRegistration {
    pub fn new(owner: usize, pages: Range<usize>, region: &Region, keys: Arc<dyn Registration>) -> Self {
        let only_for = (region.layout().runs() > 1).then(|| (region.base().addr(), region.layout().clone()));
        Self { owner, pages, only_for, keys, last_use: 0, is_stale: false }
    }

    fn covers(&self, addresses: &Range<usize>) -> bool {
        self.pages.start <= addresses.start && addresses.end <= self.pages.end
    }

    fn meets(&self, addresses: &Range<usize>) -> bool {
        self.pages.start < addresses.end && addresses.start < self.pages.end
    }

    /// Whether no transfer has it, so that dropping it unpins its pages.
    pub fn is_idle(&self) -> bool {
        Arc::strong_count(&self.keys) == 1
    }
}

struct Entries {
    /// The entries, which never outgrow their capacity, and a count of their uses.
    table: Mutex<(Vec<KeptRegistration>, u64)>,
    stop: EventFd,
    is_stopping: AtomicBool,
}

impl Entries {
    fn lock(&self) -> MutexGuard<'_, (Vec<KeptRegistration>, u64)> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take_oldest(&self, wanted: impl Fn(&KeptRegistration) -> bool) -> Option<KeptRegistration> {
        let (entries, _) = &mut *self.lock();
        let found =
            entries.iter().enumerate().filter(|(_, entry)| wanted(entry)).min_by_key(|(_, entry)| entry.last_use);
        found.map(|(index, _)| index).map(|index| entries.swap_remove(index))
    }

    fn watch(&self, events: Events, sweeper: &Thread) {
        let ready = |fd| PollFd::new(fd, PollFlags::POLLIN);
        while !self.is_stopping.load(Relaxed) {
            let _ = poll(&mut [ready(events.as_fd()), ready(self.stop.as_fd())], PollTimeout::NONE);
            // Reading an event lets its thread go on, so the table is locked first.
            let (entries, _) = &mut *self.lock();
            while let Some(gone) = events.next() {
                for entry in entries.iter_mut().filter(|entry| gone.iter().any(|gone| entry.meets(gone))) {
                    entry.is_stale = true;
                    sweeper.unpark();
                }
            }
        }
    }

    fn sweep(&self) {
        while !self.is_stopping.load(Relaxed) {
            std::thread::park();
            while self.take_oldest(|entry| entry.is_stale).is_some() {}
        }
    }
}

/// A mapping can have one watch only, so a process's jobs share this. Dropping it ends its threads.
pub(super) struct Kept {
    shared: Arc<Entries>,
    watcher: Watcher,
    threads: Vec<JoinHandle<()>>,
    process: Process,
}

impl Kept {
    pub fn of_this_process() -> io::Result<Arc<Self>> {
        static CURRENT: Mutex<Weak<Kept>> = Mutex::new(Weak::new());
        let mut current = CURRENT.lock().unwrap_or_else(PoisonError::into_inner);
        let kept = current.upgrade().filter(|kept| !kept.process.has_forked()).map_or_else(Self::start, Ok)?;
        *current = Arc::downgrade(&kept);
        Ok(kept)
    }

    fn start() -> io::Result<Arc<Self>> {
        let ((events, watcher), stop) = (unmapping::open()?, EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?);
        let shared =
            Arc::new(Entries { table: Mutex::new((Vec::with_capacity(MOST), 0)), stop, is_stopping: false.into() });
        let mut kept = Self { shared, watcher, threads: Vec::new(), process: Process::current() };
        let sweeper = kept.spawn("zcoll-unpin", Entries::sweep)?;
        kept.spawn("zcoll-watch", move |shared| shared.watch(events, &sweeper))?;
        Ok(Arc::new(kept))
    }

    /// Returns once the thread has done all the allocating that starting takes.
    fn spawn(&mut self, name: &str, work: impl FnOnce(&Entries) + Send + 'static) -> io::Result<Thread> {
        let started = Arc::new(Barrier::new(2));
        let (shared, here) = (self.shared.clone(), started.clone());
        let handle = Builder::new().name(name.into()).spawn(move || {
            // Signals are the program's business, on its own threads.
            let _ = SigSet::all().thread_block();
            here.wait();
            work(&shared);
        })?;
        started.wait();
        let thread = handle.thread().clone();
        self.threads.push(handle);
        Ok(thread)
    }

    /// Starts to watch some pages, which comes before they are registered.
    pub fn watch(&self, pages: &Range<usize>) -> io::Result<()> {
        let mappings = unmapping::private_mappings(pages)?;
        let mappings = mappings.ok_or_else(|| io::Error::other("it is not private, anonymous and writable"))?;
        mappings.iter().filter(|mapping| !self.is_watched(mapping)).try_for_each(|mapping| {
            // Watching would hide that an entry's pages were replaced unheard.
            while self.evict(|old| old.meets(mapping)) {}
            self.watcher.watch(mapping)
        })
    }

    /// It returns once every unmapping so far has been heard of.
    fn is_watched(&self, pages: &Range<usize>) -> bool {
        loop {
            match self.watcher.ask(pages) {
                Verdict::Behind => std::thread::yield_now(),
                verdict => return verdict == Verdict::Watched,
            }
        }
    }

    /// The keys that `owner` has for a region on these pages.
    pub fn find(&self, owner: usize, region: &Region, pages: &Range<usize>) -> Option<Arc<dyn Registration>> {
        if !self.is_watched(pages) {
            while self.evict(|old| old.meets(pages)) {}
            return None;
        }
        let (span, (entries, uses)) = (region.span(), &mut *self.shared.lock());
        let suits = |(base, layout): &(usize, Layout)| *base == region.base().addr() && layout.is_like(region.layout());
        let found = entries.iter_mut().find(|entry| {
            entry.covers(&span) && entry.owner == owner && !entry.is_stale && entry.only_for.as_ref().is_none_or(suits)
        })?;
        *uses += 1;
        found.last_use = *uses;
        Some(found.keys.clone())
    }

    /// Keeps an entry, in place of those that it makes needless, and of the oldest once its owner has `limit` bytes.
    pub fn keep(&self, mut entry: KeptRegistration, limit: usize) {
        let owner = entry.owner;
        let is_needless = |old: &KeptRegistration| entry.only_for.is_none() && entry.covers(&old.pages);
        while self.evict(|old| old.owner == owner && is_needless(old)) {}
        loop {
            let mut table = self.shared.lock();
            let (entries, uses) = &mut *table;
            let held: usize = entries.iter().filter(|old| old.owner == owner).map(|old| old.pages.len()).sum();
            let is_full = entries.len() == MOST;
            if !is_full && (held == 0 || held + entry.pages.len() <= limit) {
                *uses += 1;
                entry.last_use = *uses;
                return entries.push(entry);
            }
            drop(table);
            self.evict(|old| is_full || old.owner == owner);
        }
    }

    /// Drops the least recently used of the entries wanted, and returns whether there was one.
    pub fn evict(&self, wanted: impl Fn(&KeptRegistration) -> bool) -> bool {
        !self.process.has_forked() && self.shared.take_oldest(wanted).is_some()
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        if self.process.has_forked() {
            return std::mem::forget((self.shared.clone(), std::mem::take(&mut self.threads)));
        }
        self.shared.is_stopping.store(true, Relaxed);
        let _ = self.shared.stop.write(1);
        for thread in self.threads.drain(..).rev() {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}
