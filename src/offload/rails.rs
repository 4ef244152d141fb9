//! A leader's UCC teams. A rank that spreads its own messages over several ports has a team on each, and gives each an
//! equal stretch of a call.

use std::future::poll_fn;
use std::task::Poll;

use super::staging::{LARGEST_UNIT, Order, Slots};
use super::ucc::{Team, Ucc};
use super::{Allgather, Answer, LEAST_PER_RAIL};
use crate::counters::Tally;
use crate::datatype::Region;
use crate::engine::Group;
use crate::error::{Result, refuse};

pub(super) struct Rails(Vec<(Team, Slots)>);

impl Rails {
    /// Collective over the `leaders` of `group`. If its nodes have a leader on each rail, this one `keeps_to_rail`.
    pub fn new(ucc: &Ucc, group: &Group, leaders: &Group, keeps_to_rail: bool, allgather: Allgather) -> Result<Self> {
        let (engine, size) = (&group.engine, leaders.size());
        let ports = match engine.ports.len() {
            all @ 1.. if keeps_to_rail => all - 1..all,
            // The host layers choose their own ports.
            all if engine.model.is_striped && ucc.only_sharp => 0..all,
            _ => 0..1,
        };
        let fewest = allgather(&[ports.len() as u8])?.into_iter().fold(u8::MAX, u8::min);
        let segment = engine.settings.segment;
        let len = (segment - segment % LARGEST_UNIT).max((size + 1) * LARGEST_UNIT);
        let start = |port| Ok((Slots::new(len, leaders)?, Team::new(ucc, group, leaders, port, allgather)?));
        let started: Vec<_> = ports.take(fewest.into()).enumerate().map(start).collect::<Result<_>>()?;
        let check = |(mut slots, team): (Slots, Team)| {
            if !team.has_a_layer(slots.region().base(), len) {
                refuse!(Offload, "no layer of UCC takes a collective on a team of {size} nodes");
            }
            Ok((team, slots))
        };
        started.into_iter().map(check).collect::<Result<_>>().map(Self)
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Each team that has a part in an order, with that part's input and output.
    fn parts<'a>(&mut self, order: &Order<'a>) -> impl ExactSizeIterator<Item = (&mut (Team, Slots), [Region<'a>; 2])> {
        let len = order.input.len();
        let count = if order.task.is_divisible() { self.len().min(len / LEAST_PER_RAIL).max(1) } else { 1 };
        let (each, regions) = (len.div_ceil(count).next_multiple_of(LARGEST_UNIT), [order.input, order.output]);
        self.0[..count].iter_mut().enumerate().map(move |(index, rail)| {
            let part = |all: &Region<'a>| {
                if count == 1 { all.clone() } else { all.slice(index * each..len.min((index + 1) * each)) }
            };
            (rail, regions.map(part))
        })
    }

    pub async fn rehearse(&mut self, group: &Group, order: &Order<'_>) -> Result<Answer> {
        for ((team, slots), [input, output]) in self.parts(order) {
            match slots.rehearse(team, group, &Order { input: &input, output: &output, ..*order }).await? {
                Answer::Takes => {}
                other => return Ok(other),
            }
        }
        Ok(Answer::Takes)
    }

    pub async fn run(&mut self, group: &Group, order: &Order<'_>, tally: &Tally) -> Result<()> {
        let mut parts = self.parts(order).map(|((team, slots), [input, output])| async move {
            slots.pipeline(team, group, &Order { input: &input, output: &output, ..*order }, tally).await
        });
        if parts.len() == 1 {
            return parts.next().expect("there is one").await;
        }
        let mut running = Vec::from_iter(parts.map(Box::pin));
        poll_fn(|context| {
            for index in (0..running.len()).rev() {
                if running[index].as_mut().poll(context)?.is_ready() {
                    drop(running.remove(index));
                }
            }
            if running.is_empty() { Poll::Ready(Ok(())) } else { Poll::Pending }
        })
        .await
    }
}
