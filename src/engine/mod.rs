//! What the communicators of a rank share: the links, progress, waiting and liveness.
//!
//! Each module uses only those that are declared above it.

mod calls;

mod health;

mod progress;

mod rank;

mod waiting;

mod messages;

mod sharing;

mod shrink;

mod startup;

pub(crate) use self::calls::comm_state::CommState;
pub(crate) use self::calls::history::Note;
pub use self::calls::party::Party;
pub(crate) use self::calls::summary::{Kind, Summary};
pub(crate) use self::health::handle::{HealthHandle, KeptOpen};
pub(crate) use self::health::waits::Waiting;
pub use self::messages::tagged::{Letter, Probed, Wanted};
pub(crate) use self::messages::tickets::{Pending, Tickets};
pub(crate) use self::progress::lock::EndpointGuard;
pub(crate) use self::progress::polling::is_hurried;
pub(crate) use self::progress::polling::test;
pub(crate) use self::progress::services::{Outlet, Service};
pub use self::progress::set::Search;
pub(crate) use self::progress::set::place_in_list;
pub(crate) use self::progress::tasks::Signal;
pub(crate) use self::progress::thread::AWAKE;
pub(crate) use self::progress::turns::{give_way, look_at};
pub(crate) use self::rank::Engine;
pub use self::rank::drive::Idle;
pub use self::rank::fabric::Fabric;
pub(crate) use self::rank::fabric::Model;
pub(crate) use self::rank::group::{Group, Unfinished};
pub(crate) use self::rank::place::Place;
pub(crate) use self::shrink::{Roll, Shrinking};
pub(crate) use self::startup::Devices;
pub(crate) use self::waiting::stall::Wait;
pub(crate) use self::waiting::task::{Start, Task};
pub use self::waiting::vigil::Sought;
pub(crate) use self::waiting::watch::Watch;
