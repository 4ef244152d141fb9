//! The turns in which a communicator's requests hold its collective state.
//!
//! A blocking call keeps the state in the communicator, and so takes no lock while there are no requests.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use parking_lot::Mutex;

use crate::collective::State;
use crate::engine::{Group, Signal, Unfinished};
use crate::error::Result;

#[derive(Default)]
pub(super) struct Queue(Mutex<Turns>);

#[derive(Default)]
struct Turns {
    state: Option<Box<State>>,
    issued: u64,
    served: u64,
    /// The tasks that sleep until their turn, with their tickets, in order.
    sleeping: VecDeque<(u64, Arc<Signal>)>,
}

impl Queue {
    /// Joins the queue. The communicator hands in the state if it has it.
    pub fn ticket(&self, state: Option<Box<State>>) -> u64 {
        let mut turns = self.0.lock();
        turns.state = turns.state.take().or(state);
        turns.issued += 1;
        turns.issued - 1
    }

    /// The state, if every ticket has had its turn.
    pub fn take_if_idle(&self) -> Option<Box<State>> {
        let turns = &mut *self.0.lock();
        turns.state.take_if(|_| turns.served == turns.issued)
    }

    /// Waits for a ticket's turn. The next has its turn when the state is given back. A task sleeps meanwhile.
    pub async fn take(&self, group: &Group, ticket: u64, task: Option<&Arc<Signal>>) -> Result<Box<State>> {
        let mut unfinished = Unfinished::new(group);
        unfinished.set(true);
        let state = poll_fn(|_| {
            group.check()?;
            let turns = &mut *self.0.lock();
            if let Some(state) = turns.state.take_if(|_| turns.served == ticket) {
                turns.served += 1;
                return Poll::Ready(Ok(state));
            }
            if let Some(task) = task {
                task.sleep();
                if let Err(place) = turns.sleeping.binary_search_by_key(&ticket, |sleeper| sleeper.0) {
                    turns.sleeping.insert(place, (ticket, task.clone()));
                }
            }
            Poll::Pending
        });
        let state = state.await;
        unfinished.set(false);
        state
    }

    pub fn give(&self, group: &Group, state: Box<State>) {
        let turns = &mut *self.0.lock();
        turns.state = Some(state);
        while let Some((_, task)) = turns.sleeping.front().filter(|first| first.0 <= turns.served) {
            group.engine.wake_task(task);
            turns.sleeping.pop_front();
        }
    }
}
