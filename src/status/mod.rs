//! Finding out what a job is doing: asking its ranks, judging their answers, and the trace that they may write.
//!
//! Asking has connections of its own, and none of the control channel's. So whatever becomes of them says nothing to
//! the job about who is alive.

pub mod answer;
pub mod blame;
pub mod clock;
pub mod directory;
pub mod records;
pub mod survey;
pub mod verdict;
pub mod words;
