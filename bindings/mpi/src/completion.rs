//! `MPI_Wait` and `MPI_Test` in all their forms, on lists that mix zcoll's requests with the host's.

use std::cell::Cell;
use std::ffi::c_int;
use std::time::{Duration, Instant};

use smallvec::SmallVec;
use zcoll::{Observer, Search, Sought};

use crate::calls::mode::SETUP;
use crate::calls::stats;
use crate::host::handler::Failure;
use crate::host::status::{Status, Statuses};
use crate::host::{Handle, Host, Pointer, handle_at, progress, set_handle_at, with_handle};
use crate::observed;
use crate::plans::repack;
use crate::requests::request::{Phase, TakenCall, Work};
use crate::requests::slots::{self, Slot};
use crate::transfers::channels::Share;
use crate::transfers::orphans;

#[derive(Clone, Copy, PartialEq)]
pub enum CompletionMode {
    Wait,
    Test,
    /// A test that leaves the requests as they are.
    Peek,
}

/// While it waits for any of several collectives, it looks at the others this often.
const ROUND: Duration = Duration::from_micros(20);

impl CompletionMode {
    /// The limit for one look at a request. With none at all a collective would take the look for a program's test.
    fn glance(self) -> Option<Duration> {
        Some(Duration::from_nanos((self == Self::Wait).into()))
    }
}

thread_local! {
    /// Whether this thread's last call for any of a mixed list gave one of the host's requests. The other side is looked
    /// at first in the next, so neither can starve.
    static WAS_HOSTS: Cell<bool> = const { Cell::new(false) };
}

/// A call on an array of requests.
pub struct Listed {
    call: &'static str,
    list: Pointer,
    len: c_int,
    /// A test leaves a value other than 0 here if it finds anything.
    flag: Option<*mut c_int>,
    /// Whether one finished request is all that the call needs.
    takes_any: bool,
}

impl Listed {
    #[inline]
    pub fn wait(call: &'static str, list: Pointer, len: c_int) -> Self {
        Self { call, list, len, flag: None, takes_any: false }
    }

    #[inline]
    pub fn test(call: &'static str, list: Pointer, len: c_int, flag: *mut c_int) -> Self {
        Self { call, list, len, flag: Some(flag), takes_any: false }
    }

    #[inline]
    pub fn for_any(self) -> Self {
        Self { takes_any: true, ..self }
    }

    /// The request at an index if it is zcoll's and active, or an error if it is the host's.
    #[inline]
    unsafe fn request(&self, host: &Host, index: usize) -> Result<Option<Ours>, ()> {
        // SAFETY: the program's promises.
        unsafe {
            match handle_at(self.list, index) {
                handle if handle == slots::finished() => Ok(Some(Ours(index, None))),
                handle if handle == host.request_null => Ok(None),
                handle => match find(handle).ok_or(())? {
                    (_, TakenCall { phase: Phase::Inactive, .. }) => Ok(None),
                    (slot, _) => Ok(Some(Ours(index, Some(slot)))),
                },
            }
        }
    }

    /// The request at an index, if it is zcoll's and has finished.
    #[inline]
    unsafe fn finished(&self, host: &Host, index: usize, mode: CompletionMode) -> Option<Ours> {
        // SAFETY: the program's promises.
        unsafe { self.request(host, index).ok()?.filter(|ours| ours.settle(host, mode.glance())) }
    }

    /// A request of a long list that has finished, if that can be found without reading the whole list.
    #[inline(never)]
    unsafe fn guess(&self, host: &Host) -> Option<Ours> {
        let (len, search) = (self.len.max(0) as usize, Search::new(self.len.max(0) as usize));
        // SAFETY: the program's promises.
        let look = |index| unsafe { self.finished(host, index, CompletionMode::Test) };
        search.guess(look).or_else(|| {
            // A turn may finish a request, whose hint then saves a look at every other.
            // SAFETY: as above.
            let channel = |index| unsafe { self.request(host, index).ok()??.channel() };
            (0..len).rev().find_map(channel)?.mailbox.turn();
            search.guess(look)
        })
    }

    /// Makes it on the host, for a list that has some of the host's requests.
    unsafe fn observe(&self, on_host: &dyn Fn() -> c_int) -> c_int {
        // SAFETY: the program's promises.
        unsafe {
            let on_host = || stats::time_wait(self.list, self.len, on_host);
            match self.flag {
                Some(flag) => observed::poll(self.call, flag, on_host),
                None => observed::wait(self.call, None, (-1, -1), on_host),
            }
        }
    }
}

/// One of zcoll's requests, and its index in a list. A send that has ended as it started has no slot.
#[derive(Clone, Copy)]
struct Ours(usize, Option<&'static Slot>);

/// A list in which some of zcoll's requests are active.
pub struct Mixed<'a> {
    pub host: &'static Host,
    listed: &'a Listed,
    ours: &'a [Ours],
    /// Whether it has any of the host's.
    has_others: bool,
}

/// The entry of a handle, if that is zcoll's. One thread at a time uses a request, which the program sees to.
#[inline]
unsafe fn find<'a>(handle: Handle) -> Option<(&'static Slot, &'a mut TakenCall)> {
    let slot = slots::are_any().then(|| Slot::find(handle))??;
    // SAFETY: the program's promises.
    Some((slot, unsafe { slot.entry() }.as_mut()?))
}

/// Completes requests by `here` if any is zcoll's, and otherwise on the host. That also refuses a null among the `outputs`.
#[inline]
pub unsafe fn among(
    listed @ &Listed { list, len, .. }: &Listed,
    outputs: &[*mut c_int],
    on_host: &dyn Fn() -> c_int,
    here: impl FnOnce(Mixed) -> c_int,
) -> c_int {
    let may_be_ours = slots::are_any() && !list.is_null() && !outputs.contains(&std::ptr::null_mut());
    let (mut ours, mut has_others) = (SmallVec::<[Ours; 32]>::new(), false);
    // SAFETY: the program's promises.
    unsafe {
        let host = Host::found().filter(|_| may_be_ours);
        if let Some(host) = host {
            let may_guess = listed.takes_any && Search::new(len.max(0) as usize).is_long();
            if let Some(found) = may_guess.then(|| listed.guess(host)).flatten() {
                ours.push(found);
            } else {
                for index in 0..len.max(0) as usize {
                    match listed.request(host, index) {
                        Ok(Some(active)) => ours.push(active),
                        Ok(None) => {}
                        Err(()) => has_others = true,
                    }
                }
            }
        }
        let code = repack::around(list, len, false, || match host {
            Some(host) if !ours.is_empty() => here(Mixed { host, listed, ours: &ours, has_others }),
            _ if has_others => listed.observe(on_host),
            _ if SETUP.keeps_stats => stats::time_wait(list, len, on_host),
            _ => on_host(),
        });
        Host::get().into_iter().for_each(orphans::sweep_some);
        code
    }
}

pub unsafe fn start_all(list: Pointer, len: c_int, on_host: impl Fn() -> c_int) -> c_int {
    // SAFETY: the program's promises.
    unsafe { repack::around(list, len, true, || start_each(list, len, on_host)) }
}

unsafe fn start_each(list: Pointer, len: c_int, on_host: impl Fn() -> c_int) -> c_int {
    // SAFETY: the program's promises.
    unsafe {
        let handles = (0..if list.is_null() { 0 } else { len }).map(|index| handle_at(list, index as usize));
        let Some(host) = Host::found().filter(|_| handles.clone().any(|handle| find(handle).is_some())) else {
            return stats::time_start(list, len, &on_host);
        };
        let start = |(index, handle)| match find(handle) {
            Some((slot, entry)) => {
                let started = entry.restart(host).map(|()| slot.set_receive(host, entry.receive()));
                started.map_or_else(|error| entry.report(host, &error).raise(host), |()| 0)
            }
            None => with_handle(handle, |one| {
                let code = stats::time_start(one, 1, &|| (host.mpi.Start)(one));
                // Open MPI may put another request in its place.
                set_handle_at(list, index, handle_at(one, 0));
                code
            }),
        };
        handles.enumerate().map(start).find(|&code| code != 0).unwrap_or(0)
    }
}

/// Messages go on without their request. The standard forbids freeing a collective's active one, which is waited for.
pub unsafe fn free(list: Pointer, on_host: impl Fn() -> c_int) -> c_int {
    // SAFETY: the program's promises.
    unsafe {
        let Some((host, handle)) = Host::found().filter(|_| !list.is_null()).map(|host| (host, handle_at(list, 0)))
        else {
            return on_host();
        };
        if handle == slots::finished() {
            set_handle_at(list, 0, host.request_null);
            return 0;
        }
        let Some((slot, entry)) = find(handle) else {
            return repack::around(list, 1, false, || stats::forget(list, &on_host));
        };
        let is_collective = !matches!(entry.work, Work::Messages { .. });
        slot.set_receive(host, None);
        let failure =
            (is_collective && entry.settle(host, None) && !entry.is_persistent()).then(|| entry.failure(host));
        if let Some(TakenCall { work: Work::Messages { exchange, channel, .. }, phase: Phase::Running }) =
            slot.entry().take()
        {
            orphans::adopt(host, channel, exchange, None);
        }
        if slot.give_back(host) {
            return on_host();
        }
        set_handle_at(list, 0, host.request_null);
        failure.flatten().map_or(0, |failure| failure.raise(host))
    }
}

/// As in the hosts, only a receive is ever cancelled.
pub unsafe fn cancel(list: Pointer, on_host: impl Fn() -> c_int) -> c_int {
    // SAFETY: the program's promises.
    unsafe {
        let Some(slot) = (slots::are_any() && !list.is_null()).then(|| Slot::find(handle_at(list, 0))).flatten() else {
            return on_host();
        };
        slot.cancel();
    }
    0
}

impl Ours {
    #[inline]
    unsafe fn entry<'a>(self) -> Option<&'a mut TakenCall> {
        // SAFETY: the program's promises, and no reference outlives a statement.
        unsafe { self.1?.entry() }.as_mut()
    }

    #[inline(always)]
    unsafe fn settle(self, host: &Host, limit: Option<Duration>) -> bool {
        // SAFETY: the program's promises.
        unsafe { if let Some(entry) = self.entry() { entry.settle(host, limit) } else { true } }
    }

    /// The channel of its messages, while they are under way.
    #[inline]
    unsafe fn channel<'a>(self) -> Option<&'a Share> {
        // SAFETY: the program's promises.
        match unsafe { self.entry() }? {
            TakenCall { work: Work::Messages { channel, .. }, phase: Phase::Running } => Some(channel),
            _ => None,
        }
    }
}

impl Mixed<'_> {
    /// Ends a request that is over, and writes its status if there is one.
    #[inline(always)]
    unsafe fn retire(
        &self,
        ours @ Ours(index, slot): Ours,
        mode: CompletionMode,
        status: Option<Pointer>,
    ) -> Option<Failure> {
        // SAFETY: the program's promises.
        unsafe {
            let entry = ours.entry();
            if let Some(status) = status {
                entry.as_ref().map_or(Status::empty(self.host), |it| it.status(self.host)).write(self.host, status);
            }
            let failure = entry.as_ref().and_then(|entry| entry.failure(self.host));
            match entry {
                _ if mode == CompletionMode::Peek => {}
                Some(entry) if entry.is_persistent() => entry.phase = Phase::Inactive,
                _ => {
                    if let Some(slot) = slot {
                        slot.give_back(self.host);
                    }
                    set_handle_at(self.listed.list, index, self.host.request_null);
                }
            }
            failure
        }
    }

    /// The same for a call that completes one request. It returns the call's code.
    #[inline]
    unsafe fn give(&self, ours: Ours, mode: CompletionMode, status: Pointer) -> c_int {
        // SAFETY: the program's promises.
        unsafe { self.retire(ours, mode, Some(status)) }.map_or(0, |failure| failure.raise(self.host))
    }

    /// Ends requests that are over, each with the place of its status. Returns the code of the call, given the host's.
    #[inline]
    unsafe fn give_all(
        &self,
        over: impl Iterator<Item = (usize, Ours)>,
        mode: CompletionMode,
        (statuses, of_others): (Option<Statuses>, impl Iterator<Item = usize>),
        code: c_int,
    ) -> c_int {
        let mut first = None;
        // SAFETY: the program's promises.
        unsafe {
            if let Some(all) = statuses.filter(|_| code == 0) {
                of_others.for_each(|place| all.set_error(place, 0));
            }
            for (place, ours) in over {
                first = first.or(self.retire_in_list(ours, mode, statuses, place));
            }
        }
        first.map_or(code, |failure| self.raise_in_status(failure))
    }

    #[inline(always)]
    unsafe fn retire_in_list(
        &self,
        ours: Ours,
        mode: CompletionMode,
        statuses: Option<Statuses>,
        place: usize,
    ) -> Option<Failure> {
        // SAFETY: the program's promises.
        unsafe {
            let failure = self.retire(ours, mode, statuses.map(|all| all.at(place)));
            statuses.into_iter().for_each(|all| all.set_error(place, failure.as_ref().map_or(0, |it| it.1)));
            failure
        }
    }

    #[cold]
    fn raise_in_status(&self, failure: Failure) -> c_int {
        failure.raise(self.host);
        self.host.constant("ERR_IN_STATUS") as c_int
    }

    /// Gives the messages a turn, as a test has to.
    unsafe fn turn(&self) {
        let mut last: Option<&Share> = None;
        // SAFETY: the program's promises.
        for channel in self.ours.iter().filter_map(|ours| unsafe { ours.channel() }) {
            let is_same =
                |last: &Share| std::ptr::eq(&**last, &**channel) || last.mailbox.shares_turns(&channel.mailbox);
            if !last.replace(channel).is_some_and(is_same) {
                channel.mailbox.turn();
            }
        }
    }

    /// What the messages that are under way wait for: the first of them if the call `needs_all`, and otherwise any.
    #[cold]
    unsafe fn sought(&self, needs_all: bool) -> Sought {
        // SAFETY: the program's promises.
        let awaited = self.ours.iter().filter_map(|ours| unsafe {
            let is_over =
                needs_all && ours.channel().is_some() && ours.settle(self.host, CompletionMode::Test.glance());
            ours.entry().filter(|_| !is_over)?.awaited()
        });
        let (peers, tags): (Vec<_>, Vec<_>) = awaited.take(if needs_all { 1 } else { usize::MAX }).unzip();
        let tag = tags.first().copied().flatten().filter(|&first| tags.iter().all(|&tag| tag == Some(first)));
        let ranks = peers.into_iter().collect::<Option<_>>().filter(|_| needs_all || !self.has_others);
        Sought {
            call: self.listed.call,
            tag,
            ranks: ranks.unwrap_or_default(),
            is_first_of_all: needs_all && self.listed.len > 1,
        }
    }

    /// Waits until `look` has a value, or tests once. The value comes with the request that has finished, if that is known.
    unsafe fn until<T>(
        &self,
        mode: CompletionMode,
        needs_all: bool,
        mut look: impl FnMut() -> Option<(T, Option<Ours>)>,
    ) -> Option<T> {
        // SAFETY: the program's promises.
        unsafe {
            let mut look = || look().map(|(found, ours)| (found, ours.and_then(|ours| ours.entry()?.source())));
            let first = self.ours.iter().find_map(|&ours| Some((ours, ours.channel()?.clone())));
            // A timeout fails the communicator of the first message, which the next look then finds.
            if mode != CompletionMode::Wait {
                let test = || {
                    self.turn();
                    look().ok_or_else(progress::after_empty_poll).ok()
                };
                return match first {
                    Some((_, channel)) => channel.mailbox.test(test, || self.sought(needs_all)).ok()?,
                    None => Some(Observer::test(test)?.0),
                };
            }
            let Some((first, channel)) = first else {
                return Some(std::iter::repeat_with(look).find_map(|found| found.or_else(|| self.pause()))?.0);
            };
            let (start, row) = (SETUP.keeps_stats.then(Instant::now), first.entry()?.row());
            let at_once = look().map(|found| found.0);
            let wait = || stats::uncounted(|| channel.mailbox.wait_among(&mut look, || self.sought(needs_all)));
            let found = at_once.or_else(|| std::iter::repeat_with(wait).find_map(Result::ok));
            start.into_iter().for_each(|start| stats::record(row, 0, 0, start.elapsed()));
            found
        }
    }

    unsafe fn pause<T>(&self) -> Option<T> {
        progress::turn();
        // SAFETY: the program's promises.
        unsafe { self.ours[0].settle(self.host, Some(ROUND)) };
        None
    }

    /// Waits for all of zcoll's, or tests them. Returns whether they are over.
    #[inline(always)]
    unsafe fn settle(&self, mode: CompletionMode) -> bool {
        // SAFETY: the program's promises.
        unsafe {
            let settle = |limit| self.ours.iter().all(|ours| ours.settle(self.host, limit));
            let look = || settle(mode.glance()).then(|| ((), self.ours.last().copied()));
            match mode {
                CompletionMode::Wait => settle(None),
                // The host's test follows, and shows what is left of the wait.
                _ if self.ours.iter().all(|ours| !ours.entry().is_some_and(|entry| entry.is_running())) => true,
                _ => self.until(mode, true, look).is_some(),
            }
        }
    }

    unsafe fn not_yet(&self, flag: *mut c_int) -> c_int {
        // SAFETY: the program's promises.
        unsafe { *flag = 0 };
        0
    }

    #[inline(always)]
    pub unsafe fn one(self, mode: CompletionMode, flag: *mut c_int, status: Pointer) -> c_int {
        // SAFETY: the program's promises.
        unsafe {
            if !self.settle(mode) {
                return self.not_yet(flag);
            }
            *flag = 1;
            self.give(self.ours[0], mode, status)
        }
    }

    #[inline(always)]
    pub unsafe fn all(
        self,
        mode: CompletionMode,
        flag: *mut c_int,
        statuses: Pointer,
        on_host: &dyn Fn() -> c_int,
    ) -> c_int {
        let statuses = Statuses::new(self.host, statuses);
        let needs_host = self.has_others || (statuses.is_some() && self.ours.len() < self.listed.len as usize);
        // SAFETY: the program's promises.
        unsafe {
            if mode == CompletionMode::Wait && !needs_host {
                return self.wait_and_give_all(statuses);
            } else if !self.settle(mode) {
                return self.not_yet(flag);
            }
            *flag = 1;
            let code = match needs_host {
                true if self.has_others => self.listed.observe(on_host),
                true => on_host(),
                false => 0,
            };
            if *flag == 0 {
                return code;
            }
            let others = 0..if needs_host { self.listed.len as usize } else { 0 };
            self.give_all(self.ours.iter().map(|&ours| (ours.0, ours)), mode, (statuses, others), code)
        }
    }

    /// Ends each request as soon as it is over, while the later messages are still on their way.
    #[inline]
    unsafe fn wait_and_give_all(&self, statuses: Option<Statuses>) -> c_int {
        let mut first = None;
        // SAFETY: the program's promises.
        unsafe {
            for &Ours(index, _) in self.ours.iter().filter(|ours| ours.1.is_none()) {
                self.retire_in_list(Ours(index, None), CompletionMode::Wait, statuses, index);
            }
            for &ours in self.ours.iter().filter(|ours| ours.1.is_some()) {
                ours.settle(self.host, None);
                first = first.or(self.retire_in_list(ours, CompletionMode::Wait, statuses, ours.0));
            }
        }
        first.map_or(0, |failure| self.raise_in_status(failure))
    }

    #[inline]
    unsafe fn first_finished(&self, search: &mut Search, mode: CompletionMode) -> Option<Ours> {
        // SAFETY: the program's promises.
        unsafe {
            match self.ours.len() > 1 && search.is_long() {
                true => search.find(|index| self.listed.finished(self.host, index, mode)),
                false => self.ours.iter().copied().find(|ours| ours.settle(self.host, mode.glance())),
            }
        }
    }

    /// `test` looks at the host's requests.
    pub unsafe fn any(
        self,
        mode: CompletionMode,
        (index, flag): (*mut c_int, *mut c_int),
        status: Pointer,
        test: &dyn Fn() -> c_int,
    ) -> c_int {
        let (host, mut search) = (self.host, Search::new(self.listed.len as usize));
        // SAFETY: the program's promises.
        unsafe {
            let mut of_ours = || self.first_finished(&mut search, mode).map(Ok);
            let of_others = || {
                let code = self.has_others.then(|| stats::time_wait(self.listed.list, self.listed.len, test))?;
                (code != 0 || (*flag != 0 && *index != host.undefined)).then_some(Err(code))
            };
            let look = || {
                let is_hosts_turn = self.has_others && !WAS_HOSTS.get();
                let found =
                    if is_hosts_turn { of_others().or_else(&mut of_ours) } else { of_ours().or_else(of_others) }?;
                if self.has_others {
                    WAS_HOSTS.set(found.is_err());
                }
                Some((found, found.ok()))
            };
            match self.until(mode, false, look) {
                Some(Ok(ours)) => {
                    (*index, *flag) = (ours.0 as c_int, 1);
                    self.give(ours, mode, status)
                }
                Some(Err(code)) => code,
                None => {
                    *index = host.undefined;
                    self.not_yet(flag)
                }
            }
        }
    }

    pub unsafe fn some(
        self,
        mode: CompletionMode,
        (count, indices): (*mut c_int, *mut c_int),
        statuses: Pointer,
        test: &dyn Fn() -> c_int,
    ) -> c_int {
        // SAFETY: the program's promises.
        unsafe {
            // A program counts on getting all that have come, and not only those that an earlier call happened to finish.
            if mode == CompletionMode::Wait {
                self.turn();
            }
            let mut search = Search::new(self.listed.len as usize);
            let look = || {
                *count = 0;
                let code = if self.has_others { stats::time_wait(self.listed.list, self.listed.len, test) } else { 0 };
                let is_over = code != 0 || *count > 0;
                (is_over || self.first_finished(&mut search, mode).is_some()).then_some(())?;
                let finished = self.ours.iter().filter(|ours| ours.settle(self.host, mode.glance()));
                let (over, last) = finished.fold((0, None), |(over, _), &ours| (over + 1, Some(ours)));
                // The host gives a negative count if it has no active request.
                Some(((code, (*count).max(0) as usize, over), last))
            };
            let Some((code, others, over)) = self.until(mode, false, look) else { return self.not_yet(count) };
            *count = (others + over) as c_int;
            let over = (others..)
                .zip(self.ours.iter().copied().filter(|ours| !ours.entry().is_some_and(|entry| entry.is_running())));
            let over = over.inspect(|(place, ours)| *indices.add(*place) = ours.0 as c_int);
            self.give_all(over, mode, (Statuses::new(self.host, statuses), 0..others), code)
        }
    }
}
