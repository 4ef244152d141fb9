//! The functions that the program calls.
//!
//! Each has its `PMPI_` name too, since the hosts' Fortran layers call those. Handles are taken as
//! whole registers, so a call is passed on unharmed even to an MPI with other handles.
//!
//! A profiling tool that is loaded behind this library gets each `MPI_` call first, as it would in front. Its `PMPI_` call
//! then comes back here.

/// Exports a function under both names. In its body, `$on_host()` makes the same call of the host.
/// In brackets is the communicator for whose ranks its arrays of counts have entries.
macro_rules! export {
    ($suffix:literal, $name:ident($($argument:ident: $type:ty),*) $([$comm:expr])?, $on_host:ident => $body:expr) => {
        const _: () = {
            use std::ffi::{c_int, c_void};
            use std::sync::LazyLock;
            use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

            use crate::host::narrow::give_up;

            type Function = unsafe extern "C-unwind" fn($($type),*) -> c_int;
            static HOSTS: LazyLock<Option<Function>> = LazyLock::new(|| find(concat!(stringify!($name), $suffix)));

            fn find(name: &str) -> Option<Function> {
                // SAFETY: the host's function has this signature, but for the width of counts.
                crate::host::loaded::callee(name).map(|found| unsafe { std::mem::transmute::<Pointer, Function>(found) })
            }

            #[cold]
            #[allow(unused)]
            unsafe extern "C-unwind" fn by_int_form($($argument: $type),*) -> c_int {
                use crate::host::narrow::Argument;

                let host = find(stringify!($name)).unwrap_or_else(|| give_up(concat!("there is no MPI_", stringify!($name))));
                let (mut arrays, peers) = (Vec::<Vec<c_int>>::new(), None::<Handle>$(.or($comm))?);
                // SAFETY: the program's promises.
                unsafe { host($($argument.narrowed(peers, &mut arrays)),*) }
            }

            // Neither name calls the other, which a profiler in front may have taken.
            #[inline(never)]
            unsafe extern "C-unwind" fn body($($argument: $type),*) -> c_int {
                // SAFETY: the program's promises.
                let $on_host = move || unsafe { HOSTS.unwrap_or(by_int_form)($($argument),*) };
                #[allow(unused_unsafe, clippy::macro_metavars_in_unsafe, clippy::useless_conversion)]
                // SAFETY: the program's promises.
                unsafe { $body }
            }

            #[unsafe(export_name = concat!("MPI_", stringify!($name), $suffix))]
            unsafe extern "C-unwind" fn plain($($argument: $type),*) -> c_int {
                static NEXT: AtomicPtr<c_void> = AtomicPtr::new(first as *mut c_void);

                #[cold]
                unsafe extern "C-unwind" fn first($($argument: $type),*) -> c_int {
                    let tool = crate::host::loaded::tool(concat!(stringify!($name), $suffix));
                    NEXT.store(tool.unwrap_or(body as *mut c_void), Relaxed);
                    // SAFETY: the program's promises.
                    unsafe { next()($($argument),*) }
                }

                fn next() -> Function {
                    // SAFETY: it is one of three functions with this signature.
                    unsafe { std::mem::transmute::<Pointer, Function>(NEXT.load(Relaxed)) }
                }

                // SAFETY: the program's promises.
                unsafe { next()($($argument),*) }
            }

            #[unsafe(export_name = concat!("PMPI_", stringify!($name), $suffix))]
            unsafe extern "C-unwind" fn profiled($($argument: $type),*) -> c_int {
                // SAFETY: the program's promises.
                unsafe { body($($argument),*) }
            }
        };
    };
}

/// Exports each with `int` counts and with large ones.
macro_rules! both_widths {
    ($($name:ident($($argument:ident: $type:ty),*) $([$comm:expr])?, $on_host:ident => $body:expr;)*) => {
        const _: () = {
            type Count = std::ffi::c_int;
            $(export!("", $name($($argument: $type),*) $([$comm])?, $on_host => $body);)*
        };
        const _: () = {
            type Count = i64;
            $(export!("_c", $name($($argument: $type),*) $([$comm])?, $on_host => $body);)*
        };
    };
}

mod buffers;
mod collectives;
mod communicators;
mod counted;
mod messages;
mod observed;
mod requests;
mod types;
