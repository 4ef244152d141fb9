//! `MPI_Wait` and `MPI_Test` in all their forms, on lists that mix zcoll's requests with the host's.

use std::ffi::c_int;
use std::time::Duration;

use smallvec::SmallVec;

use crate::host::{
    Handle, Host, Pointer, handle_at, set_handle_at, with_handle, zcoll_host_status_error, zcoll_host_status_size,
};
use crate::mode::SETUP;
use crate::requests::{self, Entry, Phase};
use crate::{progress, repack, stats};

#[derive(Clone, Copy, PartialEq)]
pub enum Manner {
    Wait,
    Test,
    /// A test that leaves the requests as they are.
    Peek,
}

/// While it waits for any of a list, it looks at the others this often.
const ROUND: Duration = Duration::from_micros(20);

/// A list in which some of zcoll's requests are active.
pub struct Mixed<'a> {
    pub host: &'static Host,
    list: Pointer,
    len: c_int,
    /// With their indices.
    ours: SmallVec<[(usize, &'a mut Entry); 2]>,
}

/// Those of zcoll's requests in a list that `is_wanted`.
#[inline]
unsafe fn find<'a>(list: Pointer, len: c_int, is_wanted: impl Fn(&Entry) -> bool) -> Option<Mixed<'a>> {
    let host = (requests::are_any() && !list.is_null()).then(Host::found)??;
    let mut ours = SmallVec::new();
    // SAFETY: the program's promises, one of which is that no other thread is using these requests.
    unsafe {
        requests::find((0..len).map(|index| handle_at(list, index as usize)), |index, entry| {
            ours.extend(is_wanted(&*entry).then(|| (index, &mut *entry)))
        });
    }
    (!ours.is_empty()).then_some(Mixed { host, list, len, ours })
}

/// Completes requests by `here` if any is zcoll's, and otherwise on the host. That also refuses a null among the `outputs`.
#[inline]
pub unsafe fn among(
    list: Pointer,
    len: c_int,
    outputs: &[*mut c_int],
    on_host: impl Fn() -> c_int,
    here: impl FnOnce(Mixed) -> c_int,
) -> c_int {
    // SAFETY: the program's promises.
    unsafe {
        repack::around(list, len, false, || match find(list, len, |entry| !matches!(entry.phase, Phase::Inactive)) {
            Some(mixed) if !outputs.contains(&std::ptr::null_mut()) => here(mixed),
            _ if SETUP.keeps_stats => stats::time_wait(list, len, &on_host),
            _ => on_host(),
        })
    }
}

pub unsafe fn start_all(list: Pointer, len: c_int, on_host: impl Fn() -> c_int) -> c_int {
    // SAFETY: the program's promises.
    unsafe { repack::around(list, len, true, || start_each(list, len, on_host)) }
}

unsafe fn start_each(list: Pointer, len: c_int, on_host: impl Fn() -> c_int) -> c_int {
    // SAFETY: the program's promises.
    unsafe {
        let Some(Mixed { host, ours, .. }) = find(list, len, |_| true) else {
            return stats::time_start(list, len, &on_host);
        };
        let mut ours = ours.into_iter().peekable();
        let mut start = |index| match ours.next_if(|next| next.0 == index) {
            Some((_, entry)) => entry.restart(host).map_or_else(|error| host.raise(entry.report(host, &error)), |()| 0),
            None => with_handle(handle_at(list, index), |one| stats::time_start(one, 1, &|| (host.mpi.Start)(one))),
        };
        (0..len as usize).map(&mut start).find(|&code| code != 0).unwrap_or(0)
    }
}

/// The standard forbids freeing a collective's active request. Such a one is waited for.
pub unsafe fn free(list: Pointer, on_host: impl Fn() -> c_int) -> c_int {
    // SAFETY: the program's promises.
    unsafe {
        let Some(mut mixed) = find(list, 1, |_| true) else {
            return repack::around(list, 1, false, || stats::forget(list, &on_host));
        };
        if mixed.ours[0].1.own_comm.is_none() {
            let no_status = std::ptr::without_provenance_mut(mixed.host.no_status);
            return mixed.one(Manner::Wait, &mut 0, no_status);
        }
        mixed.ours.remove(0).1.settle(mixed.host, None);
        requests::remove(handle_at(list, 0));
        on_host()
    }
}

impl Manner {
    fn limit(self) -> Option<Duration> {
        (self != Self::Wait).then_some(Duration::ZERO)
    }
}

impl Mixed<'_> {
    /// Ends the `nth` of zcoll's, which is over, and returns the communicator that is owed its error.
    #[inline]
    unsafe fn retire(&mut self, nth: usize, manner: Manner) -> Option<Handle> {
        let (index, entry) = self.ours.remove(nth);
        let failed =
            if let Phase::Done(Some(error)) = &entry.phase { Some(entry.report(self.host, error)) } else { None };
        match manner {
            Manner::Peek => {}
            _ if entry.own_comm.is_some() => entry.phase = Phase::Inactive,
            // SAFETY: the list has the entry's handle, and nothing refers to the entry any more.
            _ => unsafe {
                requests::remove(handle_at(self.list, index));
                set_handle_at(self.list, index, self.host.request_null);
            },
        }
        failed
    }

    /// The same for a call that completes one request. It returns the call's code.
    #[inline]
    unsafe fn give(&mut self, nth: usize, manner: Manner, status: Pointer) -> c_int {
        // SAFETY: the program's promises.
        unsafe {
            self.clear(status);
            self.retire(nth, manner).map_or(0, |comm| self.host.raise(comm))
        }
    }

    /// Has the host write an empty status.
    #[inline]
    unsafe fn clear(&self, status: Pointer) {
        if status.addr() != self.host.no_status {
            // SAFETY: the program's promises.
            with_handle(self.host.request_null, |none| unsafe { (self.host.mpi.Test)(none, &mut 0, status) });
        }
    }

    fn status_at(&self, statuses: Pointer, place: usize) -> Option<Pointer> {
        let is_wanted = statuses.addr() != self.host.constant("STATUSES_IGNORE") as usize;
        is_wanted.then(|| statuses.wrapping_byte_add(place * zcoll_host_status_size as usize))
    }

    /// The code of a call that has filled `len` statuses, given the host's and the places of zcoll's failures.
    unsafe fn verdict(&self, code: c_int, failures: &[(usize, Handle)], statuses: Pointer, len: usize) -> c_int {
        let Some(&(_, comm)) = failures.first() else { return code };
        let in_status = self.host.constant("ERR_IN_STATUS") as c_int;
        // SAFETY: the program's promises.
        let set = |place, code| unsafe {
            let field = self.status_at(statuses, place).map(|it| it.byte_add(zcoll_host_status_error as usize));
            field.into_iter().for_each(|field| *field.cast() = code)
        };
        (0..len).filter(|_| code != in_status).for_each(|place| set(place, 0));
        failures.iter().for_each(|failure| set(failure.0, self.host.constant("ERR_OTHER") as c_int));
        self.host.raise(comm);
        in_status
    }

    /// A program that only tests has to keep the host going too.
    unsafe fn not_yet(&self, flag: *mut c_int) -> c_int {
        progress::turn();
        // SAFETY: the program's promises.
        unsafe { *flag = 0 };
        0
    }

    #[inline]
    pub unsafe fn one(mut self, manner: Manner, flag: *mut c_int, status: Pointer) -> c_int {
        // SAFETY: the program's promises.
        unsafe {
            if !self.ours[0].1.settle(self.host, manner.limit()) {
                return self.not_yet(flag);
            }
            *flag = 1;
            self.give(0, manner, status)
        }
    }

    pub unsafe fn all(
        mut self,
        manner: Manner,
        flag: *mut c_int,
        statuses: Pointer,
        on_host: &dyn Fn() -> c_int,
    ) -> c_int {
        // SAFETY: the program's promises.
        unsafe {
            if !self.ours.iter_mut().all(|(_, entry)| entry.settle(self.host, manner.limit())) {
                return self.not_yet(flag);
            }
            let (code, mut failures) = (stats::time_wait(self.list, self.len, on_host), Vec::new());
            while let Some(nth) = self.ours.len().checked_sub(1).filter(|_| *flag != 0) {
                let index = self.ours[nth].0;
                failures.extend(self.retire(nth, manner).map(|comm| (index, comm)));
            }
            self.verdict(code, &failures, statuses, self.len as usize)
        }
    }

    /// `test` looks at the host's requests.
    pub unsafe fn any(
        mut self,
        manner: Manner,
        (index, flag): (*mut c_int, *mut c_int),
        status: Pointer,
        test: &dyn Fn() -> c_int,
    ) -> c_int {
        let (host, undefined) = (self.host, self.host.constant("UNDEFINED") as c_int);
        // SAFETY: the program's promises.
        unsafe {
            loop {
                if let Some(nth) = self.ours.iter_mut().position(|(_, entry)| entry.settle(host, Some(Duration::ZERO)))
                {
                    (*index, *flag) = (self.ours[nth].0 as c_int, 1);
                    return self.give(nth, manner, status);
                }
                let code = stats::time_wait(self.list, self.len, test);
                if code != 0 || (*flag != 0 && *index != undefined) {
                    return code;
                } else if manner != Manner::Wait {
                    return self.not_yet(flag);
                }
                self.pause();
            }
        }
    }

    pub unsafe fn some(
        mut self,
        manner: Manner,
        (count, indices): (*mut c_int, *mut c_int),
        statuses: Pointer,
        test: &dyn Fn() -> c_int,
    ) -> c_int {
        // SAFETY: the program's promises.
        unsafe {
            loop {
                let (code, mut failures) = (stats::time_wait(self.list, self.len, test), Vec::new());
                // The host gives a negative count if it has no active request.
                let mut done = (*count).max(0) as usize;
                for nth in (0..self.ours.len()).rev() {
                    if self.ours[nth].1.settle(self.host, Some(Duration::ZERO)) {
                        *indices.add(done) = self.ours[nth].0 as c_int;
                        self.status_at(statuses, done).into_iter().for_each(|status| self.clear(status));
                        failures.extend(self.retire(nth, manner).map(|comm| (done, comm)));
                        done += 1;
                    }
                }
                *count = done as c_int;
                if code != 0 || done > 0 {
                    return self.verdict(code, &failures, statuses, done);
                } else if manner != Manner::Wait {
                    return self.not_yet(count);
                }
                self.pause();
            }
        }
    }

    unsafe fn pause(&mut self) {
        progress::turn();
        // SAFETY: the program's promises.
        unsafe { self.ours[0].1.settle(self.host, Some(ROUND)) };
    }
}
