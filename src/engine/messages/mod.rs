//! Sending and receiving by tickets. Collectives and every binding's messages go through here.

pub mod tagged;
pub mod tickets;
