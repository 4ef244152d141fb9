//! Allgather in two steps, and reduce-scatter as its mirror image. A block goes to one **agent** in each rack, who passes it
//! on there, so it enters each rack once. A block that is much longer than the others is cut into slices with an agent
//! each, so its owner need not send it to everybody. They win on medium messages with racks, or with such blocks. The
//! reduce-scatter needs a commutative op.
//!
//! Cost: 2α + nβ, and at least the time of p - 1 messages.

use std::ops::Range;

use super::operands::Operands;
use super::*;
use crate::collective::schedule::Cut;

/// Every member looks at every slice, so a larger team has nothing to gain.
const MOST_MEMBERS: usize = 128;
/// The nanoseconds that those looks take for each member.
const LOOKING: f64 = 100.0;

/// A slice of a member's block.
#[derive(Clone)]
struct Slice {
    owner: usize,
    range: Range<usize>,
    /// Its number, unless its block is short and the owner is its own agent.
    number: Option<usize>,
}

/// The team as racks. Without any it is one.
#[derive(Clone, Copy)]
struct Racks<'a>(&'a Work<'a>);

impl<'a> Racks<'a> {
    fn count(self) -> usize {
        if self.0.team.spans_racks { self.0.team.tour.groups() } else { 1 }
    }

    fn of(self, place: usize) -> usize {
        if self.0.team.spans_racks { self.0.team.tour.group_at(self.0.team.tour.stop(place)) } else { 0 }
    }

    fn stops(self, rack: usize) -> Range<usize> {
        if self.0.team.spans_racks { self.0.team.tour.group(rack) } else { 0..self.0.size() }
    }

    /// The others of this member's rack, starting after it, but for a slice's owner.
    fn neighbours(self, slice: &Slice) -> impl Iterator<Item = usize> + Clone + use<'a> {
        let (tour, stops, owner) = (&self.0.team.tour, self.stops(self.of(self.0.place)), slice.owner);
        let own = tour.stop(self.0.place);
        (own + 1..stops.end).chain(stops.start..own).map(|stop| tour.place(stop)).filter(move |&place| place != owner)
    }

    fn agent(self, slice: &Slice, rack: usize) -> usize {
        let (tour, home, stops) = (&self.0.team.tour, self.of(slice.owner), self.stops(rack));
        let index = tour.stop(slice.owner) - self.stops(home).start;
        let further = match slice.number {
            Some(number) if rack == home => 1 + number % (stops.len() - 1).max(1),
            number => number.unwrap_or(0),
        };
        tour.place(stops.start + (index + further) % stops.len())
    }

    /// The agents of a slice of this member's, but for the member itself. Those in other racks come first.
    fn agents(self, slice: &Slice) -> impl Iterator<Item = usize> + Clone {
        let racks = (1..=self.count()).map(move |further| (self.of(slice.owner) + further) % self.count());
        racks.map(move |rack| self.agent(slice, rack)).filter(|&agent| agent != slice.owner)
    }

    /// The slices of a member's block. An empty part has none, since all members know that it is.
    fn slices(self, owner: usize) -> impl Iterator<Item = Slice> + use<'a> {
        let (work, block, model) = (self.0, self.0.block(owner), self.0.call.terms.model);
        let worth = (block.len() as f64 * model.per_byte / model.per_message).round() as usize;
        let is_long = block.len() * work.size() > 2 * work.whole().len && worth > 1;
        let count = if is_long { worth.min(self.stops(self.of(owner)).len() - 1).max(1) } else { 1 };
        (0..if work.cut == Cut::Parts && block.is_empty() { 0 } else { count }).map(move |number| {
            let range = even_block(block.len(), work.call.unit, 0, count, number);
            Slice {
                owner,
                range: block.start + range.start..block.start + range.end,
                number: is_long.then_some(number),
            }
        })
    }

    /// All slices, each with its agent in this member's rack.
    fn all(self) -> impl Iterator<Item = (Slice, usize)> + use<'a> {
        let rack = self.of(self.0.place);
        let slices = (0..self.0.size()).flat_map(move |owner| self.slices(owner));
        slices.map(move |slice| (self.agent(&slice, rack), slice)).map(|(agent, slice)| (slice, agent))
    }
}

pub fn cost(case: &Case) -> f64 {
    let (work, racks, problem) = (case.work, Racks(case.work), case.problem());
    let reduces = work.task == Duty::ReduceShares;
    let may_be_uneven = work.cut == Cut::Parts || work.team.span().len() > work.size();
    // Announced blocks would all share the links at once, and a ring keeps those busier.
    let is_medium = case.len() / case.size() <= case.net.eager;
    let is_possible = !reduces || (case.allows_any_order && 2 * case.len() <= problem.segment);
    if !(is_medium
        && is_possible
        && (work.team.spans_racks || may_be_uneven)
        && (3..=MOST_MEMBERS).contains(&case.size()))
    {
        return NEVER;
    }
    // The busiest owner's sends to its agents, what leaves and enters the first rack, and what an agent passes on.
    let (width, mut owner, mut uplink, mut passed, mut direct) =
        (racks.stops(0).len(), 0f64, [0.0; 2], [0f64; 2], 0f64);
    for place in 0..case.size() {
        let (mut sent, is_near) = (0.0, racks.of(place) == 0);
        for slice in racks.slices(place) {
            let (wire, is_long) = (problem.round(1.0, 0.0, slice.range.len()).link, slice.number.is_some());
            sent += wire * (racks.count() - usize::from(!is_long)) as f64;
            uplink[usize::from(is_near)] += wire * if is_near { racks.count() - 1 } else { 1 } as f64;
            if is_long || !is_near {
                passed = [passed[0] + wire, passed[1].max(wire)];
            } else {
                direct = direct.max(wire);
            }
        }
        owner = owner.max(sent);
    }
    let each = |wire: f64| wire * (width - 1) as f64;
    let first = owner.max(uplink[0].max(uplink[1]) * problem.uplink);
    let second = each((passed[0] / width as f64).max(passed[1]));
    let reduced = if reduces { case.len() as f64 * case.net.per_reduced_byte } else { 0.0 };
    let work = reduced + LOOKING * case.size() as f64;
    // The blocks that need no agent share the links with the others, but not their first delay.
    let lag = case.net.lag(case.len() / case.size());
    let time = (if first > 0.0 { first + lag } else { 0.0 }).max(each(direct)) + second + lag;
    problem.with_peers(time + work, width + racks.count())
}

/// What a member reduces of a slice, with room for the operands from `at` on. It has that many sources.
fn operands(work: &Work, slice: &Slice, sources: usize, at: &mut usize) -> Operands {
    let [own, into] = [work.input, work.output].map(|whole| whole.slice(slice.range.clone()));
    let operands = Operands::new(sources + 1, (0, own), into, Buf::Spare(0).first(0).shifted(*at));
    *at += operands.room_needed();
    operands
}

/// Gives `visit` what this member reduces in the first step, as an agent, or else in the second, and where that comes from.
fn each_sum(
    work: &Work,
    is_first: bool,
    mut visit: impl FnMut(Operands, &mut dyn Iterator<Item = usize>) -> Result<()>,
) -> Result<usize> {
    let (racks, mut room) = (Racks(work), 0);
    for (slice, agent) in
        racks.all().filter(|(slice, agent)| if is_first { *agent == work.place } else { slice.owner == work.place })
    {
        let neighbours = racks.neighbours(&slice).filter(|_| agent == work.place);
        let mut sources = neighbours.chain(racks.agents(&slice).filter(|_| !is_first));
        if is_first != (slice.owner == work.place) {
            visit(operands(work, &slice, sources.clone().count(), &mut room), &mut sources)?;
        }
    }
    Ok(room)
}

pub fn spare(work: &Work) -> usize {
    [true, false].into_iter().flat_map(|is_first| each_sum(work, is_first, |_, _| Ok(()))).max().unwrap_or(0)
}

pub async fn run(runner: &mut Runner<'_, impl Network>, work: &Work<'_>) -> Result<()> {
    if work.task == Duty::ReduceShares {
        return reduce_scatter(runner, work).await;
    }
    let (racks, own, data) = (Racks(work), work.place, |slice: &Slice| work.output.slice(slice.range.clone()));
    for slice in racks.slices(own) {
        racks.agents(&slice).for_each(|to| runner.post(Step::Send { to, data: data(&slice) }));
    }
    for (slice, _) in racks.all().filter(|(slice, agent)| *agent == own && slice.owner != own) {
        runner.post(Step::Receive { from: slice.owner, data: data(&slice) });
    }
    // The blocks whose owners are their agents go while the others are on their way to theirs.
    for is_own in [true, false] {
        runner.network.end_round(1).await?;
        for (slice, agent) in racks.all().filter(|(slice, agent)| (slice.owner == *agent) == is_own) {
            if agent == own {
                racks.neighbours(&slice).for_each(|to| runner.post(Step::Send { to, data: data(&slice) }));
            } else if slice.owner != own {
                runner.post(Step::Receive { from: agent, data: data(&slice) });
            }
        }
    }
    runner.finish().await
}

/// The partial sums lie in the output.
async fn reduce_scatter(runner: &mut Runner<'_, impl Network>, work: &Work<'_>) -> Result<()> {
    let (racks, own) = (Racks(work), work.place);
    for is_first in [true, false] {
        // It starts with the agents after it, so that not all turn to the same at once.
        let agents = |is_later: bool| racks.all().filter(move |&(_, agent)| (agent >= own) == is_later);
        for (slice, agent) in agents(true).chain(agents(false)).filter(|(slice, _)| slice.owner != own) {
            let [input, sum] = [work.input, work.output].map(|whole| whole.slice(slice.range.clone()));
            if agent == own && !is_first {
                runner.post(Step::Send { to: slice.owner, data: sum });
            } else if agent != own && is_first == (agent != slice.owner) {
                runner.post(Step::Send { to: agent, data: input });
            }
        }
        each_sum(work, is_first, |operands, sources| {
            operands.receive(runner, sources);
            Ok(())
        })?;
        runner.finish().await?;
        each_sum(work, is_first, |operands, _| operands.combine(runner))?;
    }
    Ok(())
}
