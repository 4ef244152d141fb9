//! What a communicator's collectives work with, and the course of one call.

use std::pin::pin;
use std::sync::Arc;

use super::algorithm::shared::Progress;
use super::host::{Boards, Buffers, Messages, Offloaded, Seat, Temps};
use super::model::Terms;
use super::outline::{OperandOutline, Outline};
use super::pipeline::Pipeline;
use super::route::{KeptRoutes, Pass};
use super::schedule::Buf;
use super::{Operand, Plan, Topology, record};
use crate::counters::Tally;
use crate::engine::{Group, Pending};
use crate::error::{Error, Result};
use crate::offload::{self, Offload};
use crate::transport::shm::{SLOT, Stamp};

/// Calls take turns to hold the state, in the order in which they were made. A call that fails drops it.
pub(crate) struct State {
    topology: Arc<Topology>,
    /// Each seat is opened by the first stage that needs it.
    seats: Vec<Seat>,
    routes: KeptRoutes,
    pending: Pending,
    tally: Arc<Tally>,
    /// What a request has left for its task.
    begun: Option<Begun>,
    pub offload: Option<Offload>,
}

/// A call that has been recorded and tried on the spot, and has to wait.
struct Begun {
    stamp: Stamp,
    /// How far it has got. An error has yet to fail the communicator, since word of an earlier cause may be on its way.
    progress: Result<Progress, Box<Error>>,
}

#[inline]
fn outline<'a>(group: &'a Group, plan: &'a Plan<'a>) -> Outline<'a> {
    let side = |buf: Buf, operand: &'a Operand<'a>| OperandOutline {
        data: buf.first(operand.len()),
        parts: operand.parts.as_ref(),
    };
    let (engine, output) = (&*group.engine, side(Buf::Output, &plan.output));
    Outline {
        kind: plan.kind,
        rank: group.rank,
        size: group.size(),
        root: plan.root,
        input: plan.input.as_ref().map_or(output, |input| side(Buf::Input, input)),
        output,
        unit: plan.reducer.as_ref().map_or(1, |reducer| reducer.unit),
        is_commutative: plan.reducer.as_ref().is_none_or(|reducer| reducer.is_commutative()),
        signature: plan.signature,
        terms: Terms { settings: &engine.settings, model: &engine.model, slot: SLOT, width: engine.post_width },
    }
}

impl State {
    pub fn new(group: &Group, topology: Arc<Topology>) -> Box<Self> {
        let (seats, routes, pending, offload) = Default::default();
        Box::new(Self { topology, seats, routes, pending, tally: group.engine.ledger.open(), begun: None, offload })
    }

    /// Runs a checked call on this thread. After an error the caller fails the communicator.
    #[inline]
    pub fn run_here(&mut self, group: &Group, plan: &Plan) -> Result<()> {
        if self.try_here(group, plan) { Ok(()) } else { self.wait_for(group, plan) }
    }

    /// It is kept apart so that a call which ends on the spot has no future on its stack.
    #[inline(never)]
    fn wait_for(&mut self, group: &Group, plan: &Plan) -> Result<()> {
        group.engine.block_on(pin!(self.run(group, plan)))
    }

    /// Runs as much of a checked call as needs no wait, and returns whether that is all. If not, `run` comes next.
    #[inline]
    pub fn try_here(&mut self, group: &Group, plan: &Plan) -> bool {
        (plan.mean.is_none() & plan.mirrors.is_none()) && self.begin(group, plan)
    }

    /// Runs a checked call within a task.
    pub async fn run(&mut self, group: &Group, plan: &Plan<'_>) -> Result<()> {
        match (&plan.mirrors, plan.mean) {
            (Some(mirrors), _) => Box::pin(self.run_mirrored(group, plan, mirrors)).await,
            (None, Some(mean)) => self.average(group, plan, mean).await,
            (None, None) => self.run_plainly(group, plan).await,
        }
    }

    /// Records a call, and takes what steps of its route need no wait. Unless that ends the call, it is left in `begun`.
    fn begin(&mut self, group: &Group, plan: &Plan) -> bool {
        let (Self { topology, seats, tally, begun, offload, .. }, call) = (&mut *self, &outline(group, plan));
        let stamp = Stamp { digest: group.begin(&plan.summary), signature: call.shared_signature() };
        let mut progress = Ok(Progress::Nothing);
        // With a provider, the ranks may first have to agree to pause it.
        if offload.is_none() {
            let buffers = &Buffers { group, plan, temps: None, stamp };
            match Pipeline::attempt(call, topology, &mut Boards::new(buffers, seats, tally)) {
                Ok(None) => {
                    seats.iter_mut().for_each(Seat::end_call);
                    if record::is_wanted(group) {
                        self.record(group, plan);
                    }
                    return true;
                }
                Ok(Some(stopped)) => progress = Ok(stopped),
                Err(error) => progress = Err(error.into()),
            }
        }
        *begun = Some(Begun { stamp, progress });
        false
    }

    /// Records a call whose data is not there yet, and leaves all of its route to `run_plainly`.
    pub(super) fn begin_without_attempt(&mut self, group: &Group, plan: &Plan) -> Result<()> {
        group.check()?;
        let stamp = Stamp { digest: group.begin(&plan.summary), signature: outline(group, plan).shared_signature() };
        self.begun = Some(Begun { stamp, progress: Ok(Progress::Nothing) });
        Ok(())
    }

    /// Logs and traces a call that has ended on the spot.
    #[inline(never)]
    fn record(&mut self, group: &Group, plan: &Plan) {
        let route = self.routes.find(Pass::First, &outline(group, plan), &self.topology, None);
        record::start(group, plan, route, None);
        record::end(group, plan, route, None);
    }

    /// [`run`](Self::run) with a mean taken for its sum.
    pub(super) async fn run_plainly(&mut self, group: &Group, plan: &Plan<'_>) -> Result<()> {
        if self.begun.is_none() && group.check().map(|()| self.begin(group, plan))? {
            return Ok(());
        }
        let Begun { stamp, progress } = self.begun.take().expect("a call that has not ended has been left there");
        let progress = match progress {
            Ok(progress) => progress,
            Err(error) => return Err(Box::pin(group.fail_transfer(*error)).await),
        };
        let (Self { topology, seats, routes, pending, tally, offload, .. }, call) = (self, &outline(group, plan));
        let mut offload = offload.as_mut();
        if let Some(paused) = offload.take_if(|offload| offload.minds_outage(group)) {
            offload = Box::pin(paused.weather(group, stamp)).await?.then_some(paused);
        }
        let has_provider = offload.as_ref().is_some_and(|it| it.multicast.is_none());
        let mut offloaded = offload.and_then(|offload| Offloaded::new(group, (plan, call), topology, offload));
        let (mut pass, mut word) = (Pass::First, 0);
        loop {
            let route = routes.find(pass, call, topology, offloaded.as_ref().map(|offloaded| offloaded.share));
            let of_word = route.is_of_word.then(|| call.of_word());
            if route.is_of_word && pass == Pass::First {
                word = Pass::own_measure(call, topology);
            } else if !route.is_of_word {
                record::start(group, plan, route, offloaded.as_ref());
            }
            let needs_temps = route.spare + route.temp() > 0;
            let mut scratch =
                needs_temps.then(|| group.engine.scratches.take(2 * route.spare, route.temp())).transpose()?;
            let mut temps = scratch.as_mut().map(Temps::new);
            temps.iter_mut().filter(|_| route.is_of_word).for_each(|temps| temps.set_word(word));
            {
                let (call, buffers) =
                    (of_word.as_ref().unwrap_or(call), &Buffers { group, plan, temps: temps.as_ref(), stamp });
                let (boards, messages) = (
                    &mut Boards::new(buffers, seats, tally),
                    &mut Messages::new(buffers, call, pending, offloaded.as_mut()),
                );
                let pipeline = Pipeline { route, call, topology };
                offload::unless_lost(group, has_provider, pin!(pipeline.run(boards, messages, progress))).await?;
            }
            if !route.is_of_word {
                record::end(group, plan, route, offloaded.as_ref());
            }
            word = temps.filter(|_| route.is_of_word).map_or(0, |temps| temps.word());
            scratch.into_iter().for_each(|scratch| group.engine.scratches.give(scratch));
            (pass, word) = match (pass, offloaded.as_mut().and_then(Offloaded::rehearsal)) {
                (Pass::First, _) if route.is_of_word => (Pass::Measured(word), word),
                (_, Some(answer)) => (Pass::Tell, answer),
                _ => break,
            };
        }
        offloaded.iter_mut().filter(|_| pass == Pass::Tell).for_each(|offloaded| offloaded.remember(word));
        seats.iter_mut().for_each(Seat::end_call);
        Ok(())
    }
}
