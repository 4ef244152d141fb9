//! UCC, opened at run time. It is how a cluster reaches SHARP.
//!
//! A job has one context, and each communicator a team of its node leaders. UCC cannot cancel, so
//! whatever an unfinished operation might touch is leaked, the team and the context included.

mod context;
mod exchange;
#[allow(warnings, clippy::all, clippy::restriction)]
mod sys;
mod team;

pub(crate) use self::context::Context;
pub(super) use self::context::{Opened, settings_digest};
pub(super) use self::team::Team;
