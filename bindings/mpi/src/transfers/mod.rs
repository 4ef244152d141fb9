//! Sends and receives from their start to their end, with or without a request.

pub mod arguments;
pub mod channels;
pub mod checked;
pub mod exchange;
pub mod orphans;
pub mod sides;
