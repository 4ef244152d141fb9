//! What a communicator's collectives work with, and the course of one call.

use std::sync::Arc;

use super::host::{Boards, Buffers, Messages, Offloaded, Seat, Temps};
use super::model::{Model, Terms};
use super::outline::{Outline, Side};
use super::pipeline::Pipeline;
use super::route::{Method, Pass, Route};
use super::schedule::Buf;
use super::{Operand, Plan, Topology};
use crate::counters::Tally;
use crate::engine::{Fabric, Group, Pending};
use crate::error::Result;
use crate::offload::Offload;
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
    pub offload: Option<Offload>,
}

#[inline(always)]
fn outline<'a>(group: &'a Group, plan: &'a Plan) -> Outline<'a> {
    let side = |buf: Buf, operand: &'a Operand| Side { data: buf.first(operand.len()), parts: operand.parts.as_ref() };
    let (engine, output) = (&*group.engine, side(Buf::Output, &plan.output));
    let model = if matches!(engine.fabric, Fabric::Tcp { .. }) { &Model::TCP } else { &Model::VERBS };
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
        terms: Terms { settings: &engine.settings, model, slot: SLOT, width: engine.post_width },
    }
}

impl State {
    pub fn new(group: &Group, topology: Arc<Topology>) -> Box<Self> {
        let (seats, route, pending, offload) = Default::default();
        Box::new(Self { topology, seats, route, pending, tally: group.engine.ledger.open(), offload })
    }

    /// Runs a checked call. After an error the caller fails the communicator.
    #[inline]
    pub async fn run(&mut self, group: &Group, plan: &Plan) -> Result<()> {
        group.check()?;
        let Self { topology, seats, route, pending, tally, offload } = self;
        let call = outline(group, plan);
        let stamp = Stamp { digest: group.begin(&plan.summary), signature: call.shared_signature() };
        let mut offloaded = offload.as_mut().and_then(|offload| Offloaded::new(group, plan, topology, offload));
        let (mut pass, mut word) = Pass::first(&call, topology);
        loop {
            let of_word = (pass != Pass::Call).then(|| call.of_word());
            let call = of_word.as_ref().unwrap_or(&call);
            route.select(pass, word, call, topology, offloaded.as_ref().map(|offloaded| offloaded.task));
            if pass == Pass::Call && tracing::enabled!(tracing::Level::DEBUG) {
                log(group, plan, route, offloaded.as_ref());
            }
            let needs_temps = route.spare + route.temp() > 0;
            let temps = needs_temps
                .then(|| group.engine.scratches.take(2 * route.spare, route.temp()).map(Temps::new))
                .transpose()?;
            temps.iter().filter(|_| pass != Pass::Call).for_each(|temps| temps.set_word(word));
            {
                let buffers = &Buffers { group, plan, call, temps: temps.as_ref(), stamp };
                let (boards, messages) =
                    (&mut Boards::new(buffers, seats, tally), &mut Messages::new(buffers, pending, offloaded.as_mut()));
                Pipeline { route, call, topology }.run(boards, messages).await?;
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

/// A line for each call: this rank's algorithms, its provider, and its path between nodes.
#[cold]
fn log(group: &Group, plan: &Plan, route: &Route, offloaded: Option<&Offloaded>) {
    let engine = &group.engine;
    let names =
        route.stages.iter().filter(|stage| !matches!(stage.method, Method::Local(_))).map(|stage| stage.method.name());
    let way = match offloaded {
        _ if !route.stages.iter().any(|stage| matches!(stage.method, Method::OnNetwork(..))) => {
            "in shared memory".into()
        }
        Some(offloaded) => format!("over {}, {}", engine.fabric.name(), offloaded.path(plan)),
        None if matches!(engine.fabric, Fabric::Tcp { .. }) => "over tcp, staged, but for long runs".into(),
        None if engine.port.is_none() => "over shm, staged".into(),
        None => format!("over verbs, {}", engine.path(plan.output.region())),
    };
    let (names, provider) = (names.collect::<Vec<_>>().join(" then "), offloaded.map_or("none", Offloaded::name));
    tracing::debug!("rank {}: {}: algorithm {names}, provider {provider}, {way}", group.rank, plan.summary);
}
