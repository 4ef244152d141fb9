//! The turns in which a communicator's requests hold its lane.
//!
//! A blocking call keeps the lane in the communicator, and so takes no lock while there are no requests.

use std::future::poll_fn;
use std::task::Poll;

use parking_lot::Mutex;

use crate::collective::Lane;
use crate::engine::Group;
use crate::error::Result;

#[derive(Default)]
pub(super) struct Queue(Mutex<State>);

#[derive(Default)]
struct State {
    lane: Option<Box<Lane>>,
    issued: u64,
    served: u64,
}

impl Queue {
    /// Joins the queue. The communicator hands in the lane if it has it.
    pub fn ticket(&self, lane: Option<Box<Lane>>) -> u64 {
        let mut state = self.0.lock();
        state.lane = state.lane.take().or(lane);
        state.issued += 1;
        state.issued - 1
    }

    /// Waits for a ticket's turn. The next has its turn when the lane is given back.
    pub async fn take(&self, group: &Group, ticket: u64) -> Result<Box<Lane>> {
        poll_fn(|_| {
            group.check()?;
            let state = &mut *self.0.lock();
            let lane = state.lane.take_if(|_| state.served == ticket);
            state.served += u64::from(lane.is_some());
            lane.map_or(Poll::Pending, |lane| Poll::Ready(Ok(lane)))
        })
        .await
    }

    pub fn give(&self, lane: Box<Lane>) {
        self.0.lock().lane = Some(lane);
    }
}
