//! Starting, completing, cancelling and freeing requests.

use crate::completion::Manner::{Peek, Test, Wait};
use crate::completion::{among, cancel, free, start_all};
use crate::host::{Handle, Pointer, with_handle};
use crate::status;

export!("", Wait(list: Pointer, status: Pointer), on_host =>
    among(list, 1, &[], on_host, |mixed| mixed.one(Wait, &mut 0, status)));
export!("", Test(list: Pointer, flag: *mut c_int, status: Pointer), on_host =>
    among(list, 1, &[flag], on_host, |mixed| mixed.one(Test, flag, status)));
export!("", Request_get_status(request: Handle, flag: *mut c_int, status: Pointer), on_host => {
    status::clear_error_if_null(request, status);
    with_handle(request, |list| among(list, 1, &[flag], on_host, |mixed| mixed.one(Peek, flag, status)))
});

export!("", Waitall(n: c_int, list: Pointer, statuses: Pointer), on_host =>
    among(list, n, &[], on_host, |mixed| mixed.all(Wait, &mut 1, statuses, &on_host)));
export!("", Testall(n: c_int, list: Pointer, flag: *mut c_int, statuses: Pointer), on_host =>
    among(list, n, &[flag], on_host, |mixed| mixed.all(Test, flag, statuses, &on_host)));
export!("", Request_get_status_all(n: c_int, list: Pointer, flag: *mut c_int, statuses: Pointer), on_host =>
    among(list, n, &[flag], on_host, |mixed| mixed.all(Peek, flag, statuses, &on_host)));

export!("", Waitany(n: c_int, list: Pointer, index: *mut c_int, status: Pointer), on_host =>
among(list, n, &[index], on_host, |mixed| {
    let (test, flag) = (mixed.host.mpi.Testany, &mut 0 as *mut c_int);
    mixed.any(Wait, (index, flag), status, &|| test(n, list, index, flag, status))
}));
export!("", Testany(n: c_int, list: Pointer, index: *mut c_int, flag: *mut c_int, status: Pointer), on_host =>
    among(list, n, &[index, flag], on_host, |mixed| mixed.any(Test, (index, flag), status, &on_host)));
export!("", Request_get_status_any(n: c_int, list: Pointer, index: *mut c_int, flag: *mut c_int, status: Pointer), on_host =>
    among(list, n, &[index, flag], on_host, |mixed| mixed.any(Peek, (index, flag), status, &on_host)));

export!("", Waitsome(n: c_int, list: Pointer, count: *mut c_int, indices: *mut c_int, statuses: Pointer), on_host =>
among(list, n, &[count, indices], on_host, |mixed| {
    let test = mixed.host.mpi.Testsome;
    mixed.some(Wait, (count, indices), statuses, &|| test(n, list, count, indices, statuses))
}));
export!("", Testsome(n: c_int, list: Pointer, count: *mut c_int, indices: *mut c_int, statuses: Pointer), on_host =>
    among(list, n, &[count, indices], on_host, |mixed| mixed.some(Test, (count, indices), statuses, &on_host)));
export!("", Request_get_status_some(n: c_int, list: Pointer, count: *mut c_int, indices: *mut c_int, statuses: Pointer), on_host =>
    among(list, n, &[count, indices], on_host, |mixed| mixed.some(Peek, (count, indices), statuses, &on_host)));

export!("", Start(list: Pointer), on_host => start_all(list, 1, on_host));
export!("", Startall(n: c_int, list: Pointer), on_host => start_all(list, n, on_host));
export!("", Request_free(list: Pointer), on_host => free(list, on_host));
export!("", Cancel(list: Pointer), on_host => cancel(list, on_host));
