//! Runs the collectives and messages of an unmodified MPI program on zcoll. `docs/mpi.md` is the manual.
//!
//! Whatever is decided about a call is decided alike on all its ranks. So a call goes to the host
//! only for its kind, its communicator, or a reduction's op and type, and never for a layout. A communicator's messages
//! are all zcoll's or all the host's, since two libraries cannot share the matching.
//!
//! The program's promises to MPI are the contract of every `unsafe` function here: handles are
//! valid, and buffers and arrays are as long as their counts and types say.
//!
//! Each module uses only those that are declared above it.

mod say;

mod host;

mod calls;

mod data;

mod transfers;

mod observed;

mod requests;

mod plans;

mod comms;

mod collectives;

mod messages;

mod completion;

mod lifetime;

mod exports;
