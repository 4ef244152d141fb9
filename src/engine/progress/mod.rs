//! What moves transfers and started operations on, and the thread that does so while the program computes.

pub mod lock;
pub mod poller;
pub mod polling;
pub mod services;
pub mod set;
pub mod tasks;
pub mod thread;
pub mod turns;
