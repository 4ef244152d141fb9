//! Calls that always go to the host, and in which a rank may wait for others. See [`crate::observed`].
//!
//! An argument that is not looked at is a letter, and is passed on as a whole word.

use crate::host::{Handle, Pointer};
use crate::observed::Object::{self, Comm, File, Window};
use crate::observed::{call, meet, poll, wait};

const ANY: std::ffi::c_int = -1;

macro_rules! name {
    ($name:ident) => {
        concat!("MPI_", stringify!($name))
    };
}

/// Each is exported with every suffix in its brackets.
macro_rules! calls {
    ($([$($suffix:literal),*] $all:tt)*) => { $($(calls!(@each $suffix $all);)*)* };
    (@each $suffix:literal { $($name:ident($($word:ident),*);)* }) => {
        $(export!($suffix, $name($($word: usize),*), on_host => call(on_host));)*
    };
}

calls! {
    [""] {
        Win_flush(a, b); Win_flush_all(a); Win_flush_local(a, b); Win_flush_local_all(a); Win_sync(a); Win_post(a, b, c);
        Win_unlock(a, b); Win_unlock_all(a); Fetch_and_op(a, b, c, d, e, f, g); Compare_and_swap(a, b, c, d, e, f, g);
        Pready(a, b); Pready_range(a, b, c); Pready_list(a, b, c); File_get_size(a, b); File_get_position_shared(a, b);
        Lookup_name(a, b, c); Publish_name(a, b, c); Comm_join(a, b); Comm_create_from_group(a, b, c, d, e);
        Intercomm_create_from_groups(a, b, c, d, e, f, g, h); Session_init(a, b, c); Session_finalize(a);
        Session_flush_buffer(a);
    }
    ["", "_c"] {
        File_read(a, b, c, d, e); File_read_at(a, b, c, d, e, f); File_read_shared(a, b, c, d, e);
        File_write(a, b, c, d, e); File_write_at(a, b, c, d, e, f); File_write_shared(a, b, c, d, e);
        File_iread_all(a, b, c, d, e); File_iread_at_all(a, b, c, d, e, f);
        File_iwrite_all(a, b, c, d, e); File_iwrite_at_all(a, b, c, d, e, f); Session_detach_buffer(a, b, c);
    }
}

/// The kind of object in the arguments stands where its handle does.
macro_rules! meetings {
    ($([$($suffix:literal),*] $all:tt)*) => { $($(meetings!(@each $suffix $all);)*)* };
    (@each $suffix:literal { $($name:ident($($before:ident,)* [$kind:ident] $(, $after:ident)*);)* }) => {$(
        export!($suffix, $name($($before: usize,)* handle: Handle $(, $after: usize)*), on_host =>
            meet(name!($name), $kind(handle), on_host));
    )*};
}

meetings! {
    [""] {
        Comm_set_info([Comm], a); Comm_accept(a, b, c, [Comm], d); Comm_connect(a, b, c, [Comm], d);
        Comm_spawn(a, b, c, d, e, [Comm], f, g); Comm_spawn_multiple(a, b, c, d, e, f, [Comm], g, h);
        Win_fence(a, [Window]); Win_set_info([Window], a);
        File_set_view([File], a, b, c, d, e); File_set_size([File], a); File_preallocate([File], a);
        File_set_info([File], a); File_set_atomicity([File], a); File_sync([File]); File_seek_shared([File], a, b);
        File_read_all_end([File], a, b); File_read_at_all_end([File], a, b); File_read_ordered_end([File], a, b);
        File_write_all_end([File], a, b); File_write_at_all_end([File], a, b); File_write_ordered_end([File], a, b);
    }
    ["", "_c"] {
        File_read_all([File], a, b, c, d); File_read_at_all([File], a, b, c, d, e); File_read_ordered([File], a, b, c, d);
        File_write_all([File], a, b, c, d); File_write_at_all([File], a, b, c, d, e); File_write_ordered([File], a, b, c, d);
        File_read_all_begin([File], a, b, c); File_read_at_all_begin([File], a, b, c, d); File_read_ordered_begin([File], a, b, c);
        File_write_all_begin([File], a, b, c); File_write_at_all_begin([File], a, b, c, d); File_write_ordered_begin([File], a, b, c);
    }
}

/// Calls on a communicator that make an object, whose handle they store through their last argument.
macro_rules! openings {
    ($($suffix:literal $kind:ident $name:ident($($before:ident,)* [Comm] $(, $after:ident)*);)*) => {$(
        export!($suffix, $name($($before: usize,)* comm: Handle, $($after: usize,)* new: Pointer), on_host => {
            let code = meet(name!($name), Comm(comm), on_host);
            (code == 0).then(|| Object::at($kind, new).inherit(comm));
            code
        });
    )*};
}

openings! {
    "" Window Win_create(a, b, c, d, [Comm]);
    "_c" Window Win_create(a, b, c, d, [Comm]);
    "" Window Win_allocate(a, b, c, [Comm], d);
    "_c" Window Win_allocate(a, b, c, [Comm], d);
    "" Window Win_allocate_shared(a, b, c, [Comm], d);
    "_c" Window Win_allocate_shared(a, b, c, [Comm], d);
    "" Window Win_create_dynamic(a, [Comm]);
    "" File File_open([Comm], a, b, c);
}

export!("", Win_free(window: Pointer), on_host => Object::at(Window, window).close(name!(Win_free), on_host));
export!("", File_close(file: Pointer), on_host => Object::at(File, file).close(name!(File_close), on_host));

// A lock waits for whichever rank holds it, and not for the rank whose memory it guards.
export!("", Win_lock(a: usize, b: usize, c: usize, window: Handle), on_host =>
    wait(name!(Win_lock), Some(Window(window)), (ANY, ANY), on_host));
export!("", Win_lock_all(a: usize, window: Handle), on_host => wait(name!(Win_lock_all), Some(Window(window)), (ANY, ANY), on_host));
export!("", Win_start(a: usize, b: usize, window: Handle), on_host => wait(name!(Win_start), Some(Window(window)), (ANY, ANY), on_host));
export!("", Win_complete(window: Handle), on_host => wait(name!(Win_complete), Some(Window(window)), (ANY, ANY), on_host));
export!("", Win_wait(window: Handle), on_host => wait(name!(Win_wait), Some(Window(window)), (ANY, ANY), on_host));
export!("", Win_test(a: usize, flag: *mut c_int), on_host => poll(name!(Win_test), flag, on_host));
export!("", Parrived(a: usize, b: usize, flag: *mut c_int), on_host => poll(name!(Parrived), flag, on_host));
