//! zcoll for C. The comments on the exported items become those of the header.
//!
//! Every function has one contract: a pointer is null or valid for what its type and the counts
//! beside it say, and nothing else uses a buffer or a communicator during the call, or while its request runs.

#![allow(non_camel_case_types, clippy::missing_safety_doc, clippy::too_many_arguments)]

mod collectives;
mod comm;
mod memory;
mod messages;
mod ops;
mod requests;
mod status;
mod types;
mod windows;
