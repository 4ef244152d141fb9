//! Allreduce, reduce and bcast through the levels of [`Groups`]: the schedule that doubling and halving share.
//!
//! The message goes **inwards**, round by round. In a round that **splits**, each slice of it is reduced by one child of the
//! group, and only those children go on, each with its slice. In any later round of an allreduce the children exchange all
//! that they have, and in a reduce they send it to one of them. The slices then go **outwards** through the split rounds, to
//! all or to the root. A bcast is a reduce backwards.
//!
//! Each of those is a **phase**. The phases of successive pieces overlap, as the rounds of a stream do.

use std::ops::Range;

use super::groups::{Exchange, Groups, MOST_ROUNDS, groupings};
use super::operands::Operands;
use super::*;
use crate::collective::pattern::Round;

/// A piece goes on to its next phase so many turns after it has begun one. A piece is long enough to keep a link busy
/// for a whole delay, and a third would only make what a member passes on queue behind it.
const IN_FLIGHT: usize = 2;

/// The groupings that give the bits which the call needs.
pub(super) fn patterns(problem: Problem) -> impl Iterator<Item = Pattern> + use<> {
    let is_free = problem.task == Duty::Bcast || problem.allows_any_order;
    let plain = if !is_free && problem.is_reproducible { Grouping::Bracketed } else { Grouping::Even };
    let by_rack = (is_free && problem.team.spans_racks).then(|| groupings(problem.team, Grouping::Racks));
    by_rack.into_iter().flatten().chain(groupings(problem.team, plain))
}

/// The slices that a round makes of what it is given.
fn slices(groups: &Groups, pattern: Pattern, round: usize) -> usize {
    match round {
        _ if round >= usize::from(pattern.splits) => 1,
        0 => pattern.slices as usize,
        _ => groups.widths(round)[0],
    }
}

/// The most operands that a member keeps in a round. A lone one is reduced as it comes, unless the own is being sent.
fn kept(groups: &Groups, pattern: Pattern, task: Duty, round: usize) -> usize {
    match groups.widths(round)[1] - 1 {
        _ if task == Duty::Bcast => 0,
        1 if task == Duty::Reduce || round < usize::from(pattern.splits) => 0,
        others => others,
    }
}

/// The bytes that are dealt with at a time, so that the operands and a reduce's partial result fit the spares.
fn segment(groups: &Groups, pattern: Pattern, task: Duty, spare: usize) -> usize {
    let (mut share, mut all) = (1.0, 0.0);
    for round in 0..groups.rounds {
        share /= slices(groups, pattern, round) as f64;
        all += kept(groups, pattern, task, round) as f64 * share;
    }
    if all == 0.0 && task != Duty::Reduce { usize::MAX } else { (spare as f64 / all.max(1.0)) as usize }
}

pub(super) fn cost(problem: &Problem, pattern: Pattern) -> f64 {
    let (groups, task, splits) = (&Groups::new(problem.team, pattern), problem.task, usize::from(pattern.splits));
    let segments = problem.len.div_ceil(segment(groups, pattern, task, problem.segment).max(1)).max(1);
    let pieces = problem.len.div_ceil(segments).div_ceil(pattern.piece.min(problem.len).max(1)).max(1);
    let (mut bytes, mut columns, mut peers) = (problem.len.div_ceil(segments * pieces), 1, 0);
    // The times of the phases, and what the links carry of them: the root's, the other members', and the uplinks.
    let (mut time, mut longest, mut loads) = (0.0, 0f64, [0.0; 3]);
    let mut add = |round: Round, is_roots_alone: bool| {
        (time, longest) = (time + round.time(), longest.max(round.time()));
        loads[usize::from(!is_roots_alone)] += round.link;
        loads[2] += round.uplink;
    };
    for round in 0..groups.rounds {
        let ([fewest, most], cut) = (groups.widths(round), slices(groups, pattern, round));
        let is_exchange = round >= splits && task == Duty::Allreduce;
        let messages = if is_exchange { groups.load(round, splits) } else { (most - 1) as f64 };
        let senders = columns * if is_exchange { groups.count(splits) } else { groups.count(round) };
        let crossing = groups.crossing(round, senders) * if round < splits { cut as f64 / fewest as f64 } else { 1.0 };
        (bytes, columns, peers) = (bytes.div_ceil(cut), columns * cut, peers + messages as usize);
        let inwards = if task == Duty::Bcast { Problem::round } else { Problem::reducing };
        add(inwards(problem, messages, crossing, bytes), false);
        if round < splits && task == Duty::Allreduce {
            add(problem.round(messages, crossing, bytes), false);
        } else if round < splits {
            let is_root_idle = cut < fewest;
            let messages = (cut - usize::from(!is_root_idle)) as f64;
            add(
                problem.round(messages, crossing.min(messages * (columns / cut) as f64), bytes),
                is_root_idle && round == 0,
            );
        }
    }
    let pace = loads.into_iter().fold(if pieces > IN_FLIGHT { longest / IN_FLIGHT as f64 } else { 0.0 }, f64::max);
    // The first results for the root wait behind the second piece.
    let time = time + if task == Duty::Reduce && pieces > 1 { (loads[1] - problem.net.latency).max(0.0) } else { 0.0 };
    problem.with_peers(segments as f64 * (time + (pieces - 1) as f64 * pace), peers)
}

/// One member's part.
struct Member<'a> {
    work: &'a Work<'a>,
    groups: Groups<'a>,
    pattern: Pattern,
    /// The group of each level that it is in, and that the root is in.
    path: [u32; MOST_ROUNDS + 1],
    roots: [u32; MOST_ROUNDS + 1],
    /// Its slice of each split round, as far as it has one.
    slices: [u32; MOST_ROUNDS],
    /// The last round that it takes part in.
    last: usize,
}

/// Where a piece lies: its operand, its result so far, and the room for other members' operands.
#[derive(Clone, Copy)]
struct Piece {
    input: Data,
    result: Data,
    room: Data,
}

impl<'a> Member<'a> {
    fn new(work: &'a Work<'a>, pattern: Pattern) -> Self {
        let groups = Groups::new(work.team, pattern);
        let [path, roots] = [work.place, work.root].map(|place| groups.path(groups.position(place)));
        let mut member = Self { work, groups, pattern, path, roots, slices: [0; MOST_ROUNDS], last: 0 };
        for round in 0..groups.rounds {
            let slice = if member.is_exchange(round) { Some(0) } else { member.own_slice(round) };
            (member.last, member.slices[round]) = (round, slice.unwrap_or(0) as u32);
            if slice.is_none() {
                break;
            }
        }
        member
    }

    fn is_split(&self, round: usize) -> bool {
        round < usize::from(self.pattern.splits)
    }

    fn is_exchange(&self, round: usize) -> bool {
        !self.is_split(round) && self.work.task == Duty::Allreduce
    }

    /// The root's child, if the call has a root and that is in a group.
    fn roots_child(&self, round: usize, group: usize) -> Option<usize> {
        (self.work.task != Duty::Allreduce && self.roots[round + 1] as usize == group)
            .then_some(self.roots[round] as usize)
    }

    /// The child of a group that goes on with a slice. The root is spared a split round's, since it gets them all later.
    fn holder(&self, round: usize, group: usize, slice: usize) -> usize {
        let (children, root) = (self.groups.children(round, group), self.roots_child(round, group));
        let child = children.start + slice;
        match root {
            Some(root) if !self.is_split(round) => root,
            Some(root) if root <= child && slices(&self.groups, self.pattern, round) < children.len() => child + 1,
            _ => child,
        }
    }

    /// The slice with which this member goes on after a round, unless that is an exchange.
    fn own_slice(&self, round: usize) -> Option<usize> {
        let (group, child) = (self.path[round + 1] as usize, self.path[round] as usize);
        let index = child - self.groups.children(round, group).start;
        let near = if self.is_split(round) { [index, index.saturating_sub(1)] } else { [0; 2] };
        let is_held = |&slice: &usize| {
            slice < slices(&self.groups, self.pattern, round) && self.holder(round, group, slice) == child
        };
        near.into_iter().find(is_held).filter(|_| !self.is_exchange(round))
    }

    /// The place of the member that has this member's slice for a group of a level.
    fn place(&self, level: usize, group: usize) -> usize {
        let down = |group, round: usize| self.holder(round, group, self.slices[round] as usize);
        self.groups.place((0..level).rev().fold(group, down))
    }

    /// A slice of what this member brings to a round, within a piece of `len` bytes.
    fn range(&self, len: usize, round: usize, slice: usize) -> Range<usize> {
        let cut = |range: Range<usize>, round: usize, slice: usize| {
            let block =
                even_block(range.len(), self.work.call.unit, 0, slices(&self.groups, self.pattern, round), slice);
            range.start + block.start..range.start + block.end
        };
        let brought = (0..round).fold(0..len, |range, round| cut(range, round, self.slices[round] as usize));
        cut(brought, round, slice)
    }

    /// The bytes of room that the rounds before one need for a piece.
    fn room(&self, len: usize, before: usize) -> usize {
        let shorter = |len: &mut usize, round| {
            *len = even_block(*len, self.work.call.unit, 0, slices(&self.groups, self.pattern, round), 0).len();
            Some(*len * kept(&self.groups, self.pattern, self.work.task, round))
        };
        (0..before).scan(len, shorter).sum()
    }

    /// The children of this member's group in a round but for its own, starting after that.
    fn siblings(&self, round: usize) -> impl Iterator<Item = usize> + use<> {
        let (children, own) = (self.groups.children(round, self.path[round + 1] as usize), self.path[round] as usize);
        (own + 1..children.end).chain(children.start..own)
    }

    /// Each slice of a round that another child holds, and that child.
    fn other_slices(&self, round: usize) -> impl Iterator<Item = (usize, usize)> {
        let (count, group, own) =
            (slices(&self.groups, self.pattern, round), self.path[round + 1] as usize, self.path[round] as usize);
        let first = own - self.groups.children(round, group).start + 1;
        let all = (first..first + count).map(move |slice| (slice % count, self.holder(round, group, slice % count)));
        all.filter(move |&(_, child)| child != own)
    }

    /// What this member reduces in a round, if anything.
    fn operands(&self, piece: Piece, round: usize) -> Option<Operands> {
        let slice = if self.is_exchange(round) { 0 } else { self.own_slice(round)? };
        let (range, children) =
            (self.range(piece.input.len, round, slice), self.groups.children(round, self.path[round + 1] as usize));
        let (own, into) =
            (if round == 0 { piece.input } else { piece.result }.slice(range.clone()), piece.result.slice(range));
        let own @ (_, data) = (self.path[round] as usize - children.start, own);
        let room = piece.room.shifted(self.room(piece.input.len, round));
        Some(Operands {
            is_into_sent: self.is_exchange(round) && data == into,
            ..Operands::new(children.len(), own, into, room)
        })
    }

    fn inwards(&self, runner: &mut Runner<'_, impl Network>, piece: Piece, round: usize) {
        let (brought, operands) = (if round == 0 { piece.input } else { piece.result }, self.operands(piece, round));
        let slice = |slice| brought.slice(self.range(brought.len, round, slice));
        if let Some(operands) = operands.filter(|_| self.is_exchange(round)) {
            let lower = usize::from(self.pattern.splits);
            let (exchange, data) = (Exchange::new(&self.groups, round, lower, &self.path), slice(0));
            exchange.clients().for_each(|part| runner.post(Step::Send { to: self.place(lower, part), data }));
            let others = (0..exchange.count).filter(|&child| child != exchange.own);
            return operands.receive(runner, others.map(|child| self.place(lower, exchange.server(child))));
        }
        for (index, child) in self.other_slices(round) {
            runner.post(Step::Send { to: self.place(round, child), data: slice(index) });
        }
        let others = self
            .groups
            .children(round, self.path[round + 1] as usize)
            .filter(|&child| child != self.path[round] as usize);
        operands
            .into_iter()
            .for_each(|operands| operands.receive(runner, others.clone().map(|child| self.place(round, child))));
    }

    /// The holders of a round's slices send them to the children that `want` them, or with `is_reversed` get them from those.
    fn hand_out(
        &self,
        runner: &mut Runner<'_, impl Network>,
        data: Data,
        round: usize,
        is_reversed: bool,
        wants: impl Fn(usize) -> bool,
    ) {
        let slice = |slice| data.slice(self.range(data.len, round, slice));
        let mut post = |child, data, sends| {
            let peer = self.place(round, child);
            runner.post(if sends != is_reversed {
                Step::Send { to: peer, data }
            } else {
                Step::Receive { from: peer, data }
            })
        };
        if let Some(data) = self.own_slice(round).map(slice) {
            self.siblings(round).filter(|&child| wants(child)).for_each(|child| post(child, data, true));
        }
        if wants(self.path[round] as usize) {
            self.other_slices(round).for_each(|(index, child)| post(child, slice(index), false));
        }
    }

    /// Posts the steps of a phase, after combining what has come in the phase before.
    fn step(&self, runner: &mut Runner<'_, impl Network>, piece: Piece, phase: usize) -> Result<()> {
        let (rounds, task) = (self.groups.rounds, self.work.task);
        let phases = rounds + usize::from(self.pattern.splits);
        if task != Duty::Bcast && (1..=self.last + 1).contains(&phase) {
            self.operands(piece, phase - 1).map_or(Ok(()), |operands| operands.combine(runner))?;
        }
        let Some(left) = phases.checked_sub(phase + 1) else { return Ok(()) };
        let (phase, left) = if task == Duty::Bcast { (left, phase) } else { (phase, left) };
        let round = if phase < rounds { phase } else { left };
        let root = || self.roots_child(round, self.path[round + 1] as usize);
        match task {
            _ if round > self.last => {}
            Duty::Bcast if phase < rounds => {
                // The root's child has had the whole of a split round already, and holds that of any other.
                self.hand_out(runner, piece.result, round, false, |child| Some(child) != root())
            }
            _ if phase < rounds => self.inwards(runner, piece, round),
            Duty::Allreduce => self.hand_out(runner, piece.result, round, false, |_| true),
            _ => self.hand_out(runner, piece.result, round, task == Duty::Bcast, |child| Some(child) == root()),
        }
        Ok(())
    }

    fn segments(&self, len: usize) -> Pieces {
        let (call, task) = (self.work.call, self.work.task);
        Pieces::new(len, segment(&self.groups, self.pattern, task, call.terms.settings.segment).max(1), call.unit)
    }

    fn pieces(&self, len: usize) -> Pieces {
        Pieces::new(len, self.pattern.piece, self.work.call.unit)
    }
}

/// The bytes that it needs in each spare, if its input has at most `len`.
pub fn spare(work: &Work, pattern: Pattern, len: usize) -> usize {
    let member = Member::new(work, pattern);
    let pieces = member.pieces(member.segments(len).get(0).len());
    let operands = pieces.count() * member.room(pieces.get(0).len(), member.groups.rounds);
    operands.max(if work.task == Duty::Reduce { pieces.len } else { 0 })
}

/// In a reduce, only the root's output is touched.
pub async fn run(runner: &mut Runner<'_, impl Network>, work: &Work<'_>) -> Result<()> {
    let member = &Member::new(work, runner.pattern);
    let phases = member.groups.rounds + usize::from(member.pattern.splits);
    for range in member.segments(work.input.len).iter() {
        let (input, pieces) = (work.input.slice(range.clone()), member.pieces(range.len()));
        let has_output = work.task != Duty::Reduce || work.place == work.root;
        let result = if has_output { work.output.slice(range) } else { Buf::Spare(1).first(input.len) };
        let (lag, room) = (pieces.count().min(IN_FLIGHT), member.room(pieces.get(0).len(), member.groups.rounds));
        for turn in 0..pieces.count() + phases * lag {
            for (phase, (index, range)) in
                (0..=phases).filter_map(|phase| Some((phase, pieces.lagging(turn, phase * lag)?)))
            {
                let room = Buf::Spare(0).first(room).shifted(index * room);
                member.step(
                    runner,
                    Piece { input: input.slice(range.clone()), result: result.slice(range), room },
                    phase,
                )?;
            }
            if turn + 1 < pieces.count() + phases * lag {
                runner.network.end_round(lag - 1).await?;
            }
        }
    }
    Ok(())
}
