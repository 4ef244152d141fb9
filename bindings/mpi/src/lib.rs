//! Runs the collectives and messages of an unmodified MPI program on zcoll. `docs/mpi.md` is the manual.
//!
//! Whatever is decided about a call is decided alike on all its ranks. So a call goes to the host
//! only for its kind, its communicator, or a reduction's op and type, and never for a layout. A communicator's messages
//! are all zcoll's or all the host's, since two libraries cannot share the matching.
//!
//! The program's promises to MPI are the contract of every `unsafe` function here: handles are
//! valid, and buffers and arrays are as long as their counts and types say.

mod background;
mod block;
mod call;
mod comms;
mod completion;
mod copies;
mod dispatch;
mod exports;
mod gpu;
mod handler;
mod host;
mod import;
mod lifetime;
mod loaded;
mod messages;
mod mode;
mod narrow;
mod neighbourhood;
mod observed;
mod operand;
mod ops;
mod own;
mod pack;
mod parts;
mod plan;
mod progress;
mod repack;
mod repeats;
mod report;
mod requests;
mod sections;
mod slots;
mod stats;
mod status;
mod tick;
mod types;
mod verify;

use std::cell::Cell;
use std::io::Write;

use self::host::Host;

fn say(text: impl std::fmt::Display) {
    // A closed standard error is no reason to fail the job.
    let _ = std::io::stderr().write_all(format!("zcoll: {text}\n").as_bytes());
}

thread_local! {
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Held while a thread is in this library. What the host calls meanwhile goes straight back to it.
struct Inside;

impl Inside {
    /// `None` if the call is none of our business.
    #[inline]
    fn enter() -> Option<(Self, &'static Host)> {
        let inside = (!IS_INSIDE.replace(true)).then(|| Self)?;
        Some((inside, Host::get()?))
    }
}

impl Drop for Inside {
    #[inline]
    fn drop(&mut self) {
        IS_INSIDE.set(false);
    }
}
