//! How a collective's arguments become a call of zcoll's, or one that the program's MPI accepts.

pub mod plan;
pub mod repack;
pub mod repeats;
pub mod verify;
