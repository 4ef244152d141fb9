//! Bcast, reduce, gather and scatter along the tree in which each member sends again as soon as it can. They win on short
//! messages, and keep rank order for any root.
//!
//! A member that stands for a run of positions hands an end of it to a child, and goes on with the rest. The radix is one
//! more than the messages that a member can send while the first is under way, and 2 gives a binomial tree. With racks
//! the runs can be of whole racks at first, and each rack is then entered once.
//!
//! Cost, at radix k: about α log p / log k, and (k - 1) nβ for each of those steps.

use std::ops::Range;
use std::sync::OnceLock;

use super::*;
use crate::collective::pattern::radices;
use crate::collective::topology::Team;

const MOST_RADIX: usize = 32;
const MOST_CHILDREN: usize = 64;
/// The share of the time on uplinks that is charged even where it delays nothing, since other jobs use them too.
const TOLL: f64 = 0.25;
/// The gaps that are charged for a relay on the way to the root. The leaves have finished by then, and the relayed message
/// queues behind what they send next.
const RELAYING: f64 = 2.0;

/// How many of `count` members a sender leaves to its next child: those that it could not reach by itself in as little time.
fn given(radix: usize, count: usize) -> usize {
    static REACHED: [OnceLock<Vec<usize>>; MOST_RADIX + 1] = [const { OnceLock::new() }; MOST_RADIX + 1];
    let reached = REACHED[radix].get_or_init(|| {
        let mut reached = vec![1; radix - 1];
        while reached[reached.len() - 1] < u32::MAX as usize {
            reached.push(reached[reached.len() - 1] + reached[reached.len() + 1 - radix]);
        }
        reached
    });
    count - reached[reached.partition_point(|&some| some < count) - 1]
}

/// A member at a position, and the run of positions that it stands for.
#[derive(Clone)]
struct Head {
    at: usize,
    run: Range<usize>,
}

impl Head {
    /// Takes its next child's positions out of its run, from the end that is further away.
    fn next_child(&mut self, team: &Team, pattern: Pattern) -> Option<Self> {
        let (Range { start, end }, tour, radix) = (self.run.clone(), &team.tour, pattern.radix as usize);
        let racks =
            (pattern.grouping == Grouping::Racks).then(|| [start, self.at, end - 1].map(|stop| tour.group_at(stop)));
        let run = match racks.filter(|racks| racks[0] != racks[2]) {
            Some([first, own, last]) => match given(radix, last + 1 - first) {
                racks if own - first > last - own => start..tour.group(first + racks).start,
                racks => tour.group(last + 1 - racks).start..end,
            },
            None if self.run.len() == 1 => return None,
            None if self.at - start >= end - self.at => start..start + given(radix, end - start),
            None => end - given(radix, end - start)..end,
        };
        self.run = if run.start == start { run.end..end } else { start..run.start };
        Some(Self { at: run.start, run })
    }

    fn place(&self, team: &Team, pattern: Pattern) -> usize {
        if pattern.grouping == Grouping::Racks { team.tour.place(self.at) } else { self.at }
    }
}

/// The time in which a head reaches its run, and the time that the messages take up of the first rack's uplink.
fn times(problem: &Problem, pattern: Pattern, mut head: Head) -> [f64; 2] {
    let (team, net, mut sent, [mut end, mut uplink]) = (problem.team, problem.net, 0.0, [0f64; 2]);
    while let Some(child) = head.next_child(team, pattern) {
        let has_blocks = matches!(problem.task, Duty::Gather | Duty::Scatter);
        let bytes = if has_blocks { problem.len * child.run.len() / problem.size } else { problem.len };
        let is_near = [&head, &child].map(|it| team.share_rack(0, it.place(team, pattern)));
        let work = if problem.task == Duty::Reduce { net.fold_lag(bytes) } else { 0.0 };
        let is_relay = child.run.len() > 1 && matches!(problem.task, Duty::Reduce | Duty::Gather);
        let work = work + if is_relay { RELAYING * net.per_message } else { 0.0 };
        let [below, crossing] = times(problem, pattern, child);
        let hop = problem.round(1.0, if is_near[0] == is_near[1] { 0.0 } else { 1.0 }, bytes);
        end = end.max(sent + hop.link + hop.lag + work + below);
        // A message that is announced keeps its sender until it has arrived.
        sent += hop.link + if bytes <= net.eager { 0.0 } else { hop.lag };
        uplink += crossing + hop.uplink;
    }
    [end, uplink]
}

fn cost_of(problem: &Problem, pattern: Pattern) -> f64 {
    let (tour, radix) = (&problem.team.tour, pattern.radix as usize);
    let count =
        |all| std::iter::successors(Some(all), |&left| (left > 1).then(|| left - given(radix, left))).count() - 1;
    let children = if pattern.grouping == Grouping::Racks {
        count(tour.groups()) + count(tour.widest)
    } else {
        count(problem.size)
    };
    if children > MOST_CHILDREN {
        return NEVER;
    }
    let segments = if problem.task == Duty::Reduce { problem.len.div_ceil(problem.segment).max(1) } else { 1 };
    let problem = &Problem { len: problem.len.div_ceil(segments), ..*problem };
    let [time, uplink] = times(problem, pattern, Head { at: 0, run: 0..problem.size });
    let toll = if problem.full_messages(problem.len) > 1 { TOLL * uplink } else { 0.0 };
    problem.with_peers(segments as f64 * (time.max(uplink + problem.net.lag(0)) + toll), children)
}

fn patterns(problem: Problem) -> impl Iterator<Item = Pattern> {
    let is_free = problem.task == Duty::Bcast || (problem.task == Duty::Reduce && problem.allows_any_order);
    let groupings =
        [Grouping::Racks, Grouping::Even].into_iter().skip(usize::from(!(is_free && problem.team.spans_racks)));
    let each = move |grouping| {
        radices(problem.size.min(MOST_RADIX)).map(move |radix| Pattern {
            grouping,
            radix: radix as u32,
            ..Pattern::default()
        })
    };
    // Its bracketing depends on the root and the radix.
    groupings.flat_map(each).filter(move |_| is_free || problem.task != Duty::Reduce || !problem.is_reproducible)
}

pub fn cost(case: &Case) -> Priced {
    case.search(patterns, cost_of)
}

/// This member with all that it stands for, and its parent's place.
fn find(work: &Work, pattern: Pattern) -> (Head, Option<usize>) {
    let position = |place| if pattern.grouping == Grouping::Racks { work.team.tour.stop(place) } else { place };
    let (own, mut head, mut parent) =
        (position(work.place), Head { at: position(work.root), run: 0..work.size() }, None);
    while head.at != own {
        if let Some(child) = head.next_child(work.team, pattern).filter(|child| child.run.contains(&own)) {
            parent = Some(std::mem::replace(&mut head, child).place(work.team, pattern));
        }
    }
    (head, parent)
}

/// In a gather or a scatter every member works in the whole.
pub async fn run(runner: &mut Runner<'_, impl Network>, work: &Work<'_>) -> Result<()> {
    let (&Work { team, task, input, output, .. }, pattern) = (work, runner.pattern);
    let (head, parent) = find(work, pattern);
    let children = std::iter::repeat(()).scan(head.clone(), |head, ()| head.next_child(team, pattern));
    let blocks = |run: &Range<usize>| match task {
        Duty::Bcast => output,
        _ => work.whole().slice(work.start(run.start)..work.start(run.end)),
    };
    let own = || blocks(&(work.place..work.place + 1));
    match task {
        Duty::Reduce => return reduce(runner, work, head.at, children, parent).await,
        Duty::Gather => {
            runner.post(Step::Copy { to: own(), from: input });
            children.for_each(|child| runner.post(Step::Receive { from: child.at, data: blocks(&child.run) }));
            runner.finish().await?;
            parent.into_iter().for_each(|to| runner.post(Step::Send { to, data: blocks(&head.run) }));
            return runner.finish().await;
        }
        _ => {}
    }
    if let Some(from) = parent {
        runner.round([Step::Receive { from, data: blocks(&head.run) }]).await?;
    }
    // One at a time, so that the largest subtree gets the whole link and starts first.
    for child in children {
        runner.round([Step::Send { to: child.place(team, pattern), data: blocks(&child.run) }]).await?;
    }
    if task == Duty::Scatter {
        runner.post(Step::Copy { to: output, from: own() });
    }
    Ok(())
}

/// The last child's run is next to this member's position, so their operands are taken backwards. Only the root's output is touched.
async fn reduce(
    runner: &mut Runner<'_, impl Network>,
    work: &Work<'_>,
    position: usize,
    children: impl Iterator<Item = Head>,
    parent: Option<usize>,
) -> Result<()> {
    let mut heads = [0; MOST_CHILDREN];
    let count = heads.iter_mut().zip(children).map(|(head, child)| *head = child.at as u32).count();
    for range in work.segments(work.input.len).iter() {
        let mut own = work.input.slice(range.clone());
        let into = if parent.is_none() { work.output.slice(range) } else { own.spare() };
        for at in heads[..count].iter().rev().map(|&at| at as usize) {
            let from = Head { at, run: 0..0 }.place(work.team, runner.pattern);
            runner.round([Step::Fold { from, own, into, incoming_first: at < position }]).await?;
            own = into;
        }
        if let Some(to) = parent {
            runner.round([Step::Send { to, data: own }]).await?;
        }
    }
    Ok(())
}
