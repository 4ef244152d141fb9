//! The datatypes, ops and buffers of the program's MPI, in zcoll's terms.

pub mod block;
pub mod copies;
pub mod import;
pub mod operand;
pub mod ops;
pub mod parts;
pub mod recipe;
pub mod sections;
pub mod types;
