//! Waiting for other ranks, and what happens when a wait is long.

pub mod stall;
pub mod task;
pub mod vigil;
pub mod warning;
pub mod watch;
