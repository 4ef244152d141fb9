//! Verbs RC, for InfiniBand and RoCE: one completion queue and one shared receive queue for a link,
//! and a queue pair for each peer, connected on first use.

mod budget;
mod channel;
mod completions;
mod connecting;
mod connection;
mod device;
mod failover;
mod hca;
mod inflow;
mod library;
mod link;
#[cfg(feature = "cli")]
mod meter;
#[cfg(test)]
pub(crate) mod mock;
mod port;
mod posting;
mod spare;
#[allow(warnings, clippy::all, clippy::restriction)]
mod sys;
mod trial;
mod unconfirmed;

pub(crate) use self::budget::{Budget, most_links};
pub(crate) use self::channel::Channel;
pub use self::device::{Device, Gid, Port, devices};
pub(crate) use self::hca::Hca;
pub(crate) use self::library::open_all;
pub(crate) use self::link::{Demand, VerbsLink};
#[cfg(feature = "cli")]
pub(crate) use self::meter::locked_for;
pub(crate) use self::port::Choice;
pub(crate) use self::spare::SpareLink;
pub(crate) use self::trial::Trial;
use super::{Pool, Slot};
