//! The course of a collective call, in its three forms, and of packing.

pub mod background;
pub mod dispatch;
pub mod pack;
