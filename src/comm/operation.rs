//! A call as a task, which requests and scopes own.

use std::sync::Arc;
use std::time::Duration;

use super::call::Work;
use super::messages::Messages;
use super::queue::Queue;
use super::{Call, Comm, Status};
use crate::collective::{Operand, Plan, State};
use crate::engine::{Group, Pending, Signal, Start, Task};
use crate::error::{Result, refuse};
use crate::offload::Lease;
use crate::p2p::Receipt;

/// From this many bytes, a call repays the system call that wakes the progress thread at once.
const LONG: usize = 64 << 10;

/// A checked call that can be started again and again. Once it has been dropped, nothing uses its buffers.
pub(super) struct Operation {
    /// A short collective is tried on the spot, and may never need one.
    task: Option<Task>,
    plan: Option<Arc<Plan<'static>>>,
    /// Whether a run has ended on the spot, and has yet to be waited for.
    has_ended_at_once: bool,
    pub group: Arc<Group>,
    how: Start,
}

impl Operation {
    #[inline(always)]
    pub fn new(comm: &Comm, call: Call<'static>, lease: Option<Arc<Lease>>) -> Result<Self> {
        comm.check_process()?;
        let group = comm.group.clone();
        let (task, plan, how) = match call.work {
            Work::Collective(mut plan) => {
                plan.lease = lease;
                plan.check(&group)?;
                let how = if plan.len() < LONG { Start::Short } else { Start::LongAndLater };
                (None, Some(Arc::new(plan)), how)
            }
            Work::Messages(messages) => {
                messages.check(&group)?;
                let how = if messages.len() < LONG { Start::Short } else { Start::Long };
                let serve = |signal| serve_messages(messages.boxed(), group.clone(), signal);
                (Some(Task::new(&group.engine, false, serve)), None, how)
            }
            Work::Refused(error) => return Err(error),
        };
        Ok(Self { task, plan, has_ended_at_once: false, group, how })
    }

    /// Makes the task now, so that no start has to allocate.
    pub fn prepare(&mut self, comm: &Comm) {
        self.task(comm, false);
    }

    /// The task, which is made if there is none yet. A running collective takes some KiB, and any number may be queued
    /// behind it, so those allocate theirs for each turn.
    fn task(&mut self, comm: &Comm, is_queued: bool) -> &mut Task {
        self.task.get_or_insert_with(|| {
            let plan = self.plan.clone().expect("only a collective starts out with no task");
            let (group, queue) = (comm.group.clone(), comm.queue.clone());
            let (engine, has_closure) = (&comm.group.engine, plan.has_closure());
            if is_queued {
                Task::new(engine, has_closure, |signal| serve_collective(plan, group, queue, signal, run_on_heap))
            } else {
                Task::new(engine, has_closure, |signal| serve_collective(plan, group, queue, signal, State::run))
            }
        })
    }

    /// Starts work that runs once.
    pub fn spawn(comm: &Comm, work: impl Future<Output = Result<()>> + Send + 'static) -> Self {
        let run = |signal: Arc<Signal>| async move {
            signal.finish(work.await.map(|()| Receipt::default()));
            std::future::pending().await
        };
        let mut task = Task::new(&comm.group.engine, false, run);
        task.start(0, Start::Long);
        Self { task: Some(task), plan: None, has_ended_at_once: false, group: comm.group.clone(), how: Start::Long }
    }

    pub fn start(&mut self, comm: &mut Comm) -> Result<()> {
        comm.check_process()?;
        if !Arc::ptr_eq(&self.group, &comm.group) {
            refuse!(Argument, "the request was prepared on another communicator; start it on that one");
        }
        if self.is_running() {
            refuse!(Argument, "the request has been started already; wait for it before starting it again");
        }
        let (mut ticket, mut is_queued, how) = (0, false, self.how);
        if let Some(plan) = &self.plan {
            if plan.is_on_gpu() {
                plan.follow_streams(&self.group).map_err(|error| self.group.fail(error))?;
            }
            let mut state = comm.state.take().or_else(|| comm.queue.take_if_idle());
            let may_try = how == Start::Short && self.group.check().is_ok();
            if state.as_mut().is_some_and(|idle| may_try && idle.try_here(&self.group, plan)) {
                (comm.state, self.has_ended_at_once) = (state, true);
                return Ok(());
            }
            is_queued = state.is_none();
            ticket = comm.queue.ticket(state);
        }
        self.task(comm, is_queued).start(ticket, how);
        Ok(())
    }

    /// Whether it has been started, and its outcome not yet taken.
    #[inline]
    pub fn is_running(&self) -> bool {
        self.has_ended_at_once || self.running_task().is_some()
    }

    #[inline]
    pub fn running_task(&self) -> Option<&Task> {
        self.task.as_ref().filter(|task| task.is_running())
    }

    /// Fails in a forked child, and within an op's closure.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        crate::op::refuse_within_closure()?;
        if self.group.engine.is_inherited() { self.group.check() } else { Ok(()) }
    }

    pub fn wait(&mut self, limit: Option<Duration>) -> Result<Option<Status>> {
        self.check_process()?;
        let Some(task) = self.task.as_mut().filter(|task| task.is_running()) else {
            self.has_ended_at_once = false;
            return Ok(Some(Status::default()));
        };
        if !task.wait(limit) {
            return Ok(None);
        }
        Ok(Some(task.join().transpose()?.unwrap_or_default().into()))
    }
}

/// A task that is dropped during a panic leaves the others with no partner.
impl Drop for Operation {
    fn drop(&mut self) {
        if self.is_running() {
            self.group.fail_if_panicking();
        }
    }
}

async fn run_on_heap(state: &mut State, group: &Group, plan: &Plan<'_>) -> Result<()> {
    Box::pin(state.run(group, plan)).await
}

async fn serve_collective(
    plan: Arc<Plan<'static>>,
    group: Arc<Group>,
    queue: Arc<Queue>,
    signal: Arc<Signal>,
    run: impl AsyncFn(&mut State, &Group, &Plan<'static>) -> Result<()>,
) {
    loop {
        let ticket = signal.started().await;
        let outcome = async {
            let mut state = queue.take(&group, ticket, Some(&signal)).await?;
            run(&mut state, &group, &plan).await.map_err(|error| group.fail(error))?;
            queue.give(&group, state);
            Ok(Receipt::default())
        };
        signal.finish(outcome.await);
    }
}

#[allow(clippy::manual_async_fn, reason = "an async fn would hold its arguments twice")]
fn serve_messages(
    messages: Messages<Box<Operand<'static>>>,
    group: Arc<Group>,
    signal: Arc<Signal>,
) -> impl Future<Output = ()> {
    async move {
        let mut pending = Pending::default();
        loop {
            signal.started().await;
            let finishing = match messages.start(&group, &mut pending) {
                Ok(tickets) => tickets.finish(messages.waiting(), Some(&signal)),
                Err(error) => {
                    signal.finish(Err(error));
                    continue;
                }
            };
            // A call that has not blocked has no start, and the trace shows it as a moment.
            let outcome = finishing.await.map(|receipt| messages.conclude(&group, group.start_of_trace(), receipt));
            signal.finish(outcome);
        }
    }
}
