//! What a rank records of its calls: what each was, the error that ended it, and the trace.

pub mod comm_state;
pub mod history;
pub mod party;
pub mod summary;
pub mod trace;
pub mod verdict;
