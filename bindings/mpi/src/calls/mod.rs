//! What a collective call is, which calls zcoll takes, and what is counted of them.

pub mod call;
pub mod mode;
pub mod reason;
pub mod report;
pub mod stats;
