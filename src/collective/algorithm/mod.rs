//! The algorithms, one to a file. Each has a `cost`, by which the table picks it, and a `run`.
//!
//! Each opens with when it wins and what it costs. In the costs, p is the number of ranks, n the
//! bytes, α the latency of a message, β the time to send a byte and γ the time to reduce one.

pub mod local;
pub mod network;
pub mod shared;
