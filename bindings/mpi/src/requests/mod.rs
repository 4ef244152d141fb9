//! The requests that zcoll has taken, and their handles.

pub mod flushing;
pub mod request;
pub mod slots;
