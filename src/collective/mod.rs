//! The collectives. A call becomes a route, which is a list of stages, and the pipeline runs it.
//!
//! A stage is one algorithm on one team of ranks. Routes and algorithms have no I/O in them: they are
//! written against the traits of `medium`, which `host` implements for real and `simulator` in virtual time.

mod algorithm;
mod host;
mod mean;
mod medium;
mod mirrors;
mod model;
mod operand;
mod outline;
mod pattern;
mod pipeline;
mod plan;
mod record;
mod route;
mod schedule;
#[cfg(feature = "cli")]
pub(crate) mod simulator;
mod state;
mod table;
mod topology;
mod work;

pub(crate) use self::operand::Operand;
pub(crate) use self::plan::Plan;
pub(crate) use self::state::State;
pub(crate) use self::topology::Topology;
