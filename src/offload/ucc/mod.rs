//! UCC, opened at run time. It is how a cluster reaches SHARP.
//!
//! Each communicator has a team of its node leaders, in a context that only leaders have. UCC cannot
//! cancel, so whatever an unfinished operation might touch is leaked, the team and the context included.

mod arguments;
mod context;
mod exchange;
mod library;
#[allow(warnings, clippy::all, clippy::restriction)]
mod sys;
mod team;

pub(super) use self::arguments::may_take;
pub(crate) use self::context::Ucc;
pub(super) use self::library::settings_digest;
pub(super) use self::team::Team;
