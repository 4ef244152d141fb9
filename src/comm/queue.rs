//! The turns in which a communicator's requests hold its lane.
//!
//! A blocking call keeps the lane in the communicator, and so takes no lock while there are no requests.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::Poll;

use parking_lot::Mutex;

use crate::collective::Lane;
use crate::engine::{Group, Signal, Unfinished};
use crate::error::Result;

#[derive(Default)]
pub(super) struct Queue(Mutex<State>);

#[derive(Default)]
struct State {
    lane: Option<Box<Lane>>,
    issued: u64,
    served: u64,
    /// The tickets of the tasks that sleep until their turn, with their keys, in order.
    sleeping: VecDeque<(u64, usize)>,
}

impl Queue {
    /// Joins the queue. The communicator hands in the lane if it has it.
    pub fn ticket(&self, lane: Option<Box<Lane>>) -> u64 {
        let mut state = self.0.lock();
        state.lane = state.lane.take().or(lane);
        state.issued += 1;
        state.issued - 1
    }

    /// Waits for a ticket's turn. The next has its turn when the lane is given back. A task sleeps meanwhile.
    pub async fn take(&self, group: &Group, ticket: u64, task: Option<&Signal>) -> Result<Box<Lane>> {
        let mut unfinished = Unfinished::new(group);
        unfinished.set(true);
        let lane = poll_fn(|_| {
            group.check()?;
            let state = &mut *self.0.lock();
            if let Some(lane) = state.lane.take_if(|_| state.served == ticket) {
                state.served += 1;
                return Poll::Ready(Ok(lane));
            }
            if let Some(key) =
                task.map(Signal::sleep).filter(|_| state.sleeping.back().is_none_or(|last| last.0 < ticket))
            {
                state.sleeping.push_back((ticket, key));
            }
            Poll::Pending
        });
        let lane = lane.await;
        unfinished.set(false);
        lane
    }

    pub fn give(&self, group: &Group, lane: Box<Lane>) {
        let state = &mut *self.0.lock();
        state.lane = Some(lane);
        while let Some(&(_, key)) = state.sleeping.front().filter(|first| first.0 <= state.served) {
            group.engine.wake_task(key);
            state.sleeping.pop_front();
        }
    }
}
