//! A call as a task, which requests and scopes own.

use std::sync::Arc;
use std::time::Duration;

use super::call::Work;
use super::messages::Messages;
use super::queue::Queue;
use super::{Call, Comm, Status};
use crate::collective::{Operand, Plan};
use crate::engine::{Group, Pending, Signal, Start, Task};
use crate::error::{Result, refuse};
use crate::offload::Lease;
use crate::p2p::Receipt;

/// From this many bytes, a call repays the system call that wakes the progress thread at once.
const LONG: usize = 64 << 10;

/// A checked call that can be started again and again. Its buffers have to outlive it.
pub(super) struct Operation {
    pub task: Task,
    /// For a collective, which has to take its turn.
    queue: Option<Arc<Queue>>,
    pub group: Arc<Group>,
    how: Start,
}

impl Operation {
    pub fn new(comm: &Comm, call: Call, lease: Option<Arc<Lease>>) -> Result<Self> {
        comm.check_process()?;
        let (group, engine) = (comm.group.clone(), &comm.group.engine);
        let (task, queue, how) = match call.work {
            Work::Collective(mut plan) => {
                plan.lease = lease;
                plan.check(&group)?;
                let (queue, has_closure) = (comm.queue.clone(), plan.has_closure());
                let how = if plan.len() < LONG { Start::Short } else { Start::LongAndLater };
                let task = Task::new(engine, has_closure, |signal| serve_collective(plan, group, queue, signal));
                (task, Some(comm.queue.clone()), how)
            }
            Work::Messages(messages) => {
                messages.check(&group)?;
                let how = if messages.len() < LONG { Start::Short } else { Start::Long };
                (Task::new(engine, false, |signal| serve_messages(messages.boxed(), group, signal)), None, how)
            }
            Work::Refused(error) => return Err(error),
        };
        Ok(Self { task, queue, group: comm.group.clone(), how })
    }

    /// Starts work that runs once.
    pub fn spawn(comm: &Comm, work: impl Future<Output = Result<()>> + Send + 'static) -> Self {
        let run = |signal: Arc<Signal>| async move {
            signal.finish(work.await.map(|()| Receipt::default()));
            std::future::pending().await
        };
        let mut task = Task::new(&comm.group.engine, false, run);
        task.start(0, Start::Long);
        Self { task, queue: None, group: comm.group.clone(), how: Start::Long }
    }

    pub fn start(&mut self, comm: &mut Comm) -> Result<()> {
        comm.check_process()?;
        if !Arc::ptr_eq(&self.group, &comm.group) {
            refuse!(Argument, "the request was prepared on another communicator; start it on that one");
        }
        if self.task.is_running() {
            refuse!(Argument, "the request has been started already; wait for it before starting it again");
        }
        self.task.start(self.queue.as_ref().map_or(0, |queue| queue.ticket(comm.state.take())), self.how);
        Ok(())
    }

    /// Fails in a forked child, and within an op's closure.
    pub fn check_process(&self) -> Result<()> {
        crate::op::refuse_within_closure()?;
        if self.group.engine.is_inherited() { self.group.check() } else { Ok(()) }
    }

    pub fn wait(&mut self, limit: Option<Duration>) -> Result<Option<Status>> {
        self.check_process()?;
        if !self.task.wait(limit) {
            return Ok(None);
        }
        Ok(Some(self.task.join().transpose()?.unwrap_or_default().into()))
    }
}

/// A task that is dropped during a panic leaves the others with no partner.
impl Drop for Operation {
    fn drop(&mut self) {
        if self.task.is_running() {
            self.group.fail_if_panicking();
        }
    }
}

async fn serve_collective(plan: Plan, group: Arc<Group>, queue: Arc<Queue>, signal: Arc<Signal>) {
    loop {
        let ticket = signal.started().await;
        let outcome = async {
            let mut state = queue.take(&group, ticket, Some(&signal)).await?;
            state.run(&group, &plan).await.map_err(|error| group.fail(error))?;
            queue.give(&group, state);
            Ok(Receipt::default())
        };
        signal.finish(outcome.await);
    }
}

#[allow(clippy::manual_async_fn, reason = "an async fn would hold its arguments twice")]
fn serve_messages(
    messages: Messages<Box<Operand>>,
    group: Arc<Group>,
    signal: Arc<Signal>,
) -> impl Future<Output = ()> {
    async move {
        let mut pending = Pending::default();
        loop {
            signal.started().await;
            let finishing = match messages.start(&group, &mut pending) {
                Ok(transfers) => messages.finish(&group, transfers, Some(&signal)),
                Err(error) => {
                    signal.finish(Err(error));
                    continue;
                }
            };
            let outcome = finishing.await;
            signal.finish(outcome);
        }
    }
}
