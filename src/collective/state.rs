//! What a communicator's collectives work with, and the course of one call.

use std::pin::pin;
use std::sync::Arc;

use super::algorithm::shared::{Progress, single_round, streams};
use super::host::{Boards, Buffers, Messages, Offloaded, Seat, Temps};
use super::medium::Shared;
use super::model::Terms;
use super::outline::{Outline, Side};
use super::pipeline::Pipeline;
use super::plan::by_kind;
use super::route::{Method, Pass, Route};
use super::schedule::Buf;
use super::table::{self, OnBoard};
use super::topology::Team;
use super::work::Work;
use super::{Operand, Plan, Topology, record};
use crate::counters::Tally;
use crate::engine::{Group, Kind, Pending};
use crate::error::{Error, Result};
use crate::offload::{self, Offload};
use crate::transport::shm::{SLOT, Stamp};

/// Calls take turns to hold it, in the order in which they were made, and one that fails drops it.
pub(crate) struct State {
    topology: Arc<Topology>,
    /// Each is opened by the first stage that needs it.
    seats: Vec<Seat>,
    /// The latest, kept for its allocation.
    route: Route,
    pending: Pending,
    tally: Arc<Tally>,
    /// What a request has left for its task.
    begun: Option<Rest>,
    pub offload: Option<Offload>,
}

#[inline(always)]
fn outline<'a>(group: &'a Group, plan: &'a Plan) -> Outline<'a> {
    let side = |buf: Buf, operand: &'a Operand| Side { data: buf.first(operand.len()), parts: operand.parts.as_ref() };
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

#[inline(always)]
fn only_stage<'a>(team: &'a Team, call: &'a Outline) -> Work<'a> {
    let (task, input, cut) = table::on_one_board(call);
    Work { task, team, place: call.rank, root: call.root, input, output: call.output.data, cut, call, is_slice: false }
}

/// What is left of a call once it has been begun.
enum Rest {
    Nothing,
    Stage(Stamp, OnBoard, Progress),
    Route(Stamp),
    /// Word of an earlier cause may be on its way.
    Failure(Box<Error>),
}

impl State {
    pub fn new(group: &Group, topology: Arc<Topology>) -> Box<Self> {
        let (seats, route, pending, offload) = Default::default();
        Box::new(Self { topology, seats, route, pending, tally: group.engine.ledger.open(), begun: None, offload })
    }

    /// Runs a checked call on this thread. After an error the caller fails the communicator.
    #[inline(always)]
    pub fn run_here(&mut self, group: &Group, plan: &Plan) -> Result<()> {
        if plan.mean.is_some() {
            return self.run_as_task_here(group, plan);
        }
        match self.begin(group, plan)? {
            Rest::Nothing => Ok(()),
            rest => self.wait_for(group, plan, rest),
        }
    }

    #[inline(never)]
    fn run_as_task_here(&mut self, group: &Group, plan: &Plan) -> Result<()> {
        group.engine.block_on(self.run(group, plan))
    }

    #[inline(never)]
    fn wait_for(&mut self, group: &Group, plan: &Plan, rest: Rest) -> Result<()> {
        match rest {
            Rest::Nothing => Ok(()),
            Rest::Stage(stamp, algorithm, progress) => {
                group.engine.block_on(pin!(self.finish_stage(group, plan, stamp, algorithm, progress)))
            }
            Rest::Route(stamp) => group.engine.block_on(pin!(self.take_route(group, plan, stamp))),
            Rest::Failure(error) => Err(group.engine.block_on(group.fail_transfer(*error))),
        }
    }

    /// Runs as much of a checked call as needs no wait, and returns whether that is all. If not, `run` comes next.
    #[inline]
    pub fn try_here(&mut self, group: &Group, plan: &Plan) -> Result<bool> {
        if plan.mean.is_some() {
            return Ok(false);
        }
        self.begun = Some(self.begin(group, plan)?).filter(|rest| !matches!(rest, Rest::Nothing));
        Ok(self.begun.is_none())
    }

    /// Runs a checked call within a task.
    pub async fn run(&mut self, group: &Group, plan: &Plan) -> Result<()> {
        match plan.mean {
            Some(mean) => self.average(group, plan, mean).await,
            None => self.run_plainly(group, plan).await,
        }
    }

    /// The same with a mean taken for its sum.
    pub(super) async fn run_plainly(&mut self, group: &Group, plan: &Plan) -> Result<()> {
        match self.begun.take().map_or_else(|| self.begin(group, plan), Ok)? {
            Rest::Nothing => Ok(()),
            Rest::Stage(stamp, algorithm, progress) => self.finish_stage(group, plan, stamp, algorithm, progress).await,
            Rest::Route(stamp) => self.take_route(group, plan, stamp).await,
            Rest::Failure(error) => Err(group.fail_transfer(*error).await),
        }
    }

    #[inline(always)]
    fn begin(&mut self, group: &Group, plan: &Plan) -> Result<Rest> {
        by_kind!(plan.kind, |kind| self.begin_as(group, plan, kind))
    }

    /// A route of one stage on one board is not worth listing, and its first round is tried on the spot.
    #[inline(never)]
    fn begin_as(&mut self, group: &Group, plan: &Plan, kind: impl Fn() -> Kind) -> Result<Rest> {
        group.check()?;
        let call = &Outline { kind: kind(), ..outline(group, plan) };
        let stamp = Stamp { digest: group.begin(&plan.summary), signature: call.shared_signature() };
        let Some(team) = self.topology.near().only_board() else { return Ok(Rest::Route(stamp)) };
        let work = &only_stage(team, call);
        let algorithm = OnBoard::choose(work);
        if tracing::enabled!(tracing::Level::DEBUG) {
            record::log(group, plan, std::iter::once(Method::OnBoard(algorithm)), None);
        }
        let is_uneven = matches!(call.kind, Kind::Gatherv | Kind::Scatterv | Kind::Alltoallv);
        if !is_uneven && algorithm != OnBoard::SingleRound {
            return Ok(Rest::Stage(stamp, algorithm, Progress::Nothing));
        }
        let buffers = &Buffers { group, plan, temps: None, stamp };
        let boards = &mut Boards::new(buffers, &mut self.seats, &self.tally);
        boards.enter(work)?;
        let outcome = match is_uneven {
            true => streams::attempt(boards, work, Progress::Nothing),
            false => single_round::attempt(boards, work, Progress::Nothing),
        };
        Ok(match outcome {
            Ok(None) => {
                self.seats[0].end_call();
                record::on_board(group, plan, algorithm);
                Rest::Nothing
            }
            Ok(Some(progress)) => Rest::Stage(stamp, algorithm, progress),
            Err(error) => Rest::Failure(error.into()),
        })
    }

    async fn finish_stage(
        &mut self,
        group: &Group,
        plan: &Plan,
        stamp: Stamp,
        algorithm: OnBoard,
        progress: Progress,
    ) -> Result<()> {
        let (call, buffers) = (&outline(group, plan), &Buffers { group, plan, temps: None, stamp });
        let (work, boards) = (
            &only_stage(&self.topology.near().teams[0], call),
            &mut Boards::new(buffers, &mut self.seats, &self.tally),
        );
        boards.enter(work)?;
        let outcome = match (algorithm, progress) {
            (_, Progress::Nothing) => algorithm.run(boards, work).await,
            (OnBoard::Streams, _) => streams::resume(boards, work, Some(progress)).await,
            _ => single_round::resume(boards, work, Some(progress)).await,
        };
        if let Err(error) = outcome {
            return Err(boards.fail(error).await);
        }
        self.seats[0].end_call();
        record::on_board(group, plan, algorithm);
        Ok(())
    }

    async fn take_route(&mut self, group: &Group, plan: &Plan, stamp: Stamp) -> Result<()> {
        if self.offload.is_some() && group.engine.are_providers_retired() {
            Box::pin(offload::leave(group, stamp)).await?;
            self.offload = None;
        }
        let (Self { topology, seats, route, pending, tally, offload, .. }, call) = (self, outline(group, plan));
        let has_provider = offload.is_some();
        let mut offloaded = offload.as_mut().and_then(|offload| Offloaded::new(group, plan, topology, offload));
        let (mut pass, mut word) = Pass::first(&call, topology);
        loop {
            let of_word = (pass != Pass::Call).then(|| call.of_word());
            let call = of_word.as_ref().unwrap_or(&call);
            route.select(pass, word, call, topology, offloaded.as_ref().map(|offloaded| offloaded.task));
            if pass == Pass::Call && tracing::enabled!(tracing::Level::DEBUG) {
                record::log(group, plan, route.stages.iter().map(|stage| stage.method), offloaded.as_ref());
            }
            let needs_temps = route.spare + route.temp() > 0;
            let temps = needs_temps
                .then(|| group.engine.scratches.take(2 * route.spare, route.temp()).map(Temps::new))
                .transpose()?;
            temps.iter().filter(|_| pass != Pass::Call).for_each(|temps| temps.set_word(word));
            {
                let buffers = &Buffers { group, plan, temps: temps.as_ref(), stamp };
                let (boards, messages) = (
                    &mut Boards::new(buffers, seats, tally),
                    &mut Messages::new(buffers, call, pending, offloaded.as_mut()),
                );
                let pipeline = Pipeline { route, call, topology };
                offload::unless_lost(group, has_provider, std::pin::pin!(pipeline.run(boards, messages))).await?;
            }
            if pass == Pass::Call && group.engine.trace.is_some() {
                record::trace(group, plan, route.stages.iter().map(|stage| stage.method), offloaded.as_ref());
            }
            if let Some(temps) = temps {
                word = if pass == Pass::Call { 0 } else { temps.word() };
                group.engine.scratches.give(temps.into_scratch());
            }
            (pass, word) = match (pass, offloaded.as_mut().and_then(Offloaded::rehearsal)) {
                (Pass::Measure, _) => (Pass::Call, word),
                (_, Some(answer)) => (Pass::Tell, answer),
                _ => break,
            };
        }
        offloaded.iter_mut().filter(|_| pass == Pass::Tell).for_each(|offloaded| offloaded.remember(word));
        seats.iter_mut().for_each(Seat::end_call);
        Ok(())
    }
}
