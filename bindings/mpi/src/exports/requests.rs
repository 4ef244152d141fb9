//! Starting, completing, cancelling and freeing requests.

use crate::completion::CompletionMode::{Peek, Test, Wait};
use crate::completion::{Listed, among, cancel, free, start_all};
use crate::host::{Handle, Pointer, status, with_handle};

export!("", Wait(list: Pointer, status: Pointer), on_host =>
    among(&Listed::wait("wait", list, 1), &[], &on_host, |mixed| mixed.one(Wait, &mut 0, status)));
export!("", Test(list: Pointer, flag: *mut c_int, status: Pointer), on_host =>
    among(&Listed::test("test", list, 1, flag), &[flag], &on_host, |mixed| mixed.one(Test, flag, status)));
export!("", Request_get_status(request: Handle, flag: *mut c_int, status: Pointer), on_host => {
    status::clear_error_if_null(request, status);
    with_handle(request, |list| among(&Listed::test("test", list, 1, flag), &[flag], &on_host, |mixed| mixed.one(Peek, flag, status)))
});

export!("", Waitall(n: c_int, list: Pointer, statuses: Pointer), on_host =>
    among(&Listed::wait("waitall", list, n), &[], &on_host, |mixed| mixed.all(Wait, &mut 1, statuses, &on_host)));
export!("", Waitany(n: c_int, list: Pointer, index: *mut c_int, status: Pointer), on_host =>
among(&Listed::wait("waitany", list, n).for_any(), &[index], &on_host, |mixed| {
    let (test, flag) = (mixed.host.mpi.Testany, &mut 0 as *mut c_int);
    mixed.any(Wait, (index, flag), status, &|| test(n, list, index, flag, status))
}));
export!("", Waitsome(n: c_int, list: Pointer, count: *mut c_int, indices: *mut c_int, statuses: Pointer), on_host =>
among(&Listed::wait("waitsome", list, n), &[count, indices], &on_host, |mixed| {
    let test = mixed.host.mpi.Testsome;
    mixed.some(Wait, (count, indices), statuses, &|| test(n, list, count, indices, statuses))
}));

macro_rules! tests {
    ($($mode:ident $all:ident $any:ident $some:ident;)*) => {$(
        export!("", $all(n: c_int, list: Pointer, flag: *mut c_int, statuses: Pointer), on_host =>
        among(&Listed::test("testall", list, n, flag), &[flag], &on_host, |mixed| {
            mixed.all($mode, flag, statuses, &on_host)
        }));
        export!("", $any(n: c_int, list: Pointer, index: *mut c_int, flag: *mut c_int, status: Pointer), on_host =>
        among(&Listed::test("testany", list, n, flag).for_any(), &[index, flag], &on_host, |mixed| {
            mixed.any($mode, (index, flag), status, &on_host)
        }));
        export!("", $some(n: c_int, list: Pointer, count: *mut c_int, indices: *mut c_int, statuses: Pointer), on_host =>
        among(&Listed::test("testsome", list, n, count), &[count, indices], &on_host, |mixed| {
            mixed.some($mode, (count, indices), statuses, &on_host)
        }));
    )*};
}

tests! {
    Test Testall Testany Testsome;
    Peek Request_get_status_all Request_get_status_any Request_get_status_some;
}

export!("", Start(list: Pointer), on_host => start_all(list, 1, on_host));
export!("", Startall(n: c_int, list: Pointer), on_host => start_all(list, n, on_host));
export!("", Request_free(list: Pointer), on_host => free(list, on_host));
export!("", Cancel(list: Pointer), on_host => cancel(list, on_host));
