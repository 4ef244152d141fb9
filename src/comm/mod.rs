//! The public face: communicators, and the calls on them.

mod call;
mod embedding;
mod mailbox;
mod messages;
mod neighbours;
mod observer;
mod operation;
mod parked;
mod probe;
mod provider;
mod queue;
mod recovery;
mod repeated;
mod request;
mod scope;
#[cfg(test)]
mod tests;
mod values;
mod waiting;
mod world;

use std::sync::Arc;
use std::time::Duration;

pub use self::call::Call;
use self::call::Work;
pub use self::embedding::Job;
pub use self::mailbox::Mailbox;
pub use self::messages::Status;
pub use self::neighbours::{NeighbourRanks, Neighbours};
pub use self::observer::Observer;
use self::queue::Queue;
pub use self::repeated::Repeated;
pub use self::request::{Request, Storage};
pub use self::scope::{Scope, Started, scope};
pub use self::waiting::{Waitable, wait_all, wait_any};
use crate::collective::{Operand, Plan, State, Topology};
use crate::counters::Counters;
use crate::datatype::{View, ViewMut};
use crate::engine::{Fabric, Group, Kind, Pending};
use crate::error::Result;
use crate::offload::Chosen;
use crate::op::refuse_within_closure;

/// A group of ranks that call collectives together and send each other messages.
///
/// Every rank makes the same collective calls in the same order. Each gives its own layout, and
/// all layouts must have the same sequence of primitives. To communicate from several threads at
/// once, give each a [`dup`](Self::dup).
///
/// An [`Error::Argument`](crate::Error::Argument) or a bad view sends nothing, and leaves the
/// communicator usable. If the call was a collective, this rank has not taken part in it, and must
/// call it again or [`abort`](Self::abort). Any other error fails it on every rank. Once a call has returned, with an
/// error too, nothing touches its buffers.
pub struct Comm {
    group: Arc<Group>,
    /// `None` while requests have it, and after a failure.
    state: Option<Box<State>>,
    topology: Arc<Topology>,
    queue: Arc<Queue>,
    pending: Pending,
    /// How many communicators have been made from this one.
    children: u64,
    /// The job's provider, and the name of the one that this communicator has started.
    chosen: Option<Chosen>,
    provider: Option<&'static str>,
    recovery: recovery::Recovery,
}

impl Comm {
    fn new(group: Group, chosen: Option<Chosen>) -> Self {
        Self::on(Arc::new(Topology::of(&group)), group, chosen)
    }

    fn on(topology: Arc<Topology>, group: Group, chosen: Option<Chosen>) -> Self {
        Self {
            state: Some(State::new(&group, topology.clone())),
            topology,
            group: Arc::new(group),
            queue: Arc::default(),
            pending: Pending::default(),
            children: 0,
            chosen,
            provider: None,
            recovery: Default::default(),
        }
    }

    /// This process's rank, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.group.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.group.size()
    }

    /// The node that this rank is on. Ranks share memory exactly when their nodes are equal.
    ///
    /// ```
    /// let mut world = zcoll::Comm::world()?;
    /// let local = world.split(world.node() as u64, 0)?;
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    pub fn node(&self) -> usize {
        self.group.engine.nodes[self.group.engine.rank] as usize
    }

    /// This rank's place, from 0, among the ranks of this communicator that are on its [`node`](Self::node).
    pub fn local_rank(&self) -> usize {
        self.on_this_node(self.rank())
    }

    /// How many ranks of this communicator are on this rank's [`node`](Self::node).
    pub fn local_size(&self) -> usize {
        self.on_this_node(self.size())
    }

    fn on_this_node(&self, below: usize) -> usize {
        let nodes = self.group.members[..below].iter().map(|&rank| self.group.engine.nodes[rank as usize] as usize);
        nodes.filter(|&node| node == self.node()).count()
    }

    /// Sets how long this rank's calls on this communicator wait for another rank before they fail it. It takes the
    /// place of `ZCOLL_TIMEOUT`, and `None` is no limit. Communicators and windows made from this one start with it.
    pub fn set_timeout(&self, limit: Option<Duration>) {
        self.group.set_timeout(limit);
    }

    /// Names it in this rank's warnings, errors, trace and answers to `zcoll status`. The first 256 characters are kept.
    ///
    /// ```
    /// let mut world = zcoll::Comm::world()?;
    /// let row = world.split(0, 0)?;
    /// row.set_name("row");
    /// assert_eq!([world.name(), row.name()], ["world", "row"]);
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    pub fn set_name(&self, name: &str) {
        self.group.set_name(name);
    }

    /// Until one is set, it is its parent's name and the number of the collective there that made it, such as `world/3`.
    pub fn name(&self) -> String {
        self.group.name()
    }

    /// How this rank reaches other nodes.
    pub fn fabric(&self) -> &Fabric {
        &self.group.engine.fabric
    }

    /// What this rank has done so far, over all its communicators.
    pub fn counters(&self) -> Counters {
        self.group.engine.ledger.total()
    }

    /// Makes a call and waits for it. The methods named after the calls are short for this.
    #[inline(always)]
    pub fn run(&mut self, mut call: Call<'_>) -> Result<Status> {
        self.run_work(&mut call.work)
    }

    #[inline(always)]
    fn run_work(&mut self, work: &mut Work) -> Result<Status> {
        refuse_within_closure()?;
        match work {
            Work::Collective(plan) => self.run_collective(plan).map(|()| Status::default()),
            Work::Messages(messages) => self.run_messages(messages),
            Work::Refused(error) => Err(error.clone()),
        }
    }

    fn run_messages(&mut self, messages: &messages::Messages<Operand>) -> Result<Status> {
        messages.check(&self.group)?;
        let began = self.group.start_of_trace();
        let receipt = messages.start(&self.group, &mut self.pending)?.wait(|| messages.waiting())?;
        Ok(messages.conclude(&self.group, began, receipt).into())
    }

    fn run_collective(&mut self, plan: &mut Plan) -> Result<()> {
        plan.check(&self.group)?;
        self.run_checked(plan)
    }

    #[inline(always)]
    fn run_checked(&mut self, plan: &Plan) -> Result<()> {
        let (mut state, group) = (self.take_state()?, &*self.group);
        state.run_here(group, plan).map_err(|error| group.fail(error))?;
        self.state = Some(state);
        Ok(())
    }

    /// Waits until the collectives that were started before have finished.
    #[inline(always)]
    fn take_state(&mut self) -> Result<Box<State>> {
        self.group.check()?;
        if let Some(state) = self.state.take() { Ok(state) } else { self.wait_for_state() }
    }

    #[cold]
    fn wait_for_state(&mut self) -> Result<Box<State>> {
        self.group.engine.block_on(self.queue.take(&self.group, self.queue.ticket(None), None))
    }

    /// Collectively makes a communicator of the ranks that give the same `colour`, ordered by `key`
    /// and then by their ranks here.
    ///
    /// ```
    /// let mut world = zcoll::Comm::world()?;
    /// let row = world.split(world.rank() as u64 / 4, 0)?;
    /// assert_eq!(row.rank(), world.rank() % 4);
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    pub fn split(&mut self, colour: u64, key: i64) -> Result<Self> {
        Ok(self.split_some(Some(colour), key)?.expect("a rank with a colour has a communicator"))
    }

    /// [`split`](Self::split), which a rank that gives `None` stays out of, as with `MPI_UNDEFINED`.
    pub fn split_some(&mut self, colour: Option<u64>, key: i64) -> Result<Option<Self>> {
        let own = [colour.is_some().into(), colour.unwrap_or(0) as i64, key];
        let mut all = vec![[0; 3]; self.size()];
        let comm_state = self.reserve(own[1] as u64, View::from(&own).into(), ViewMut::from(&mut all).into())?;
        if colour.is_none() {
            self.group.engine.close_context(&comm_state);
            return Ok(None);
        }
        let mut ranks: Vec<_> = (0..self.size()).filter(|&rank| all[rank][..2] == own[..2]).collect();
        ranks.sort_by_key(|&rank| all[rank][2]);
        let members = ranks.into_iter().map(|rank| self.group.members[rank]).collect();
        Self::new(self.group.child(comm_state, members), self.chosen.clone()).with_provider().map(Some)
    }

    /// Collectively makes a communicator of the same ranks, whose calls and messages are its own.
    pub fn dup(&mut self) -> Result<Self> {
        self.dup_plainly()?.with_provider()
    }

    pub(crate) fn dup_plainly(&mut self) -> Result<Self> {
        let comm_state = self.reserve(0, Operand::default(), Operand::default())?;
        let group = self.group.child(comm_state, self.group.members.clone());
        Ok(Self::on(self.topology.clone(), group, self.chosen.clone()))
    }

    /// Collectively ends the communicator, and fails if the ranks have differed in any call.
    ///
    /// A rank that only sends, such as the root of a bcast, may return before a mismatch is found.
    /// This is how it hears of one in its last call. Dropping a communicator waits for nobody.
    pub fn close(mut self) -> Result<()> {
        self.barrier_as(Kind::Close)
    }

    /// The rank in the job of a rank of this communicator, or `None` if there is no such rank.
    pub fn job_rank(&self, rank: usize) -> Option<usize> {
        self.group.members.get(rank).map(|&rank| rank as usize)
    }

    pub(crate) fn barrier_as(&mut self, kind: Kind) -> Result<()> {
        refuse_within_closure()?;
        let mut plan = Plan::new(Kind::Barrier, None, Operand::default(), Some(crate::Op::BitOr), 0);
        plan.check(&self.group)?;
        plan.relabel(kind);
        self.run_checked(&plan)
    }

    pub(crate) fn group(&self) -> &Arc<Group> {
        &self.group
    }

    /// Fails in a forked child, and within an op's closure.
    #[inline]
    fn check_process(&self) -> Result<()> {
        refuse_within_closure()?;
        if self.group.engine.is_inherited() { self.group.check() } else { Ok(()) }
    }

    /// Opens a new context, and then gathers. No rank uses the context before all have opened it.
    fn reserve<'a>(
        &mut self,
        colour: u64,
        own: Operand<'a>,
        all: Operand<'a>,
    ) -> Result<Arc<crate::engine::CommState>> {
        self.check_process()?;
        self.children += 1;
        let comm_state = self.group.reserve(self.children, colour);
        let gathered = self.run_collective(&mut Plan::new(Kind::Split, Some(own), all, None, 0));
        gathered.inspect_err(|_| self.group.engine.close_context(&comm_state)).map(|()| comm_state)
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        if self.group.engine.is_inherited() {
            std::mem::forget((
                self.state.take(),
                self.queue.clone(),
                self.chosen.take(),
                std::mem::take(&mut self.recovery),
            ));
        } else {
            parked::sweep();
        }
    }
}

impl std::fmt::Debug for Comm {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Comm")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .field("fabric", self.fabric())
            .finish()
    }
}
