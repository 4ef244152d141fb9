//! The collectives: on the board within a node, by schedules between nodes, and both in two levels.

mod algorithm;
mod driver;
mod executor;
mod lane;
mod node;
mod offloaded;
mod operand;
mod plan;
mod schedule;
mod select;
#[cfg(test)]
mod simulator;
mod topology;

pub(crate) use self::lane::Lane;
pub(crate) use self::operand::Operand;
pub(crate) use self::plan::Plan;
