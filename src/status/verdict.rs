//! From the ranks' answers to the ones that hold the job up.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;

use super::answer::{Answer, Span, Wait};
use super::blame::Timelines;
use super::directory::Directory;
use super::survey::Heard;
use super::words::{self, plain};

/// A job in which no rank has waited for this many seconds is moving.
pub const STUCK: f64 = 0.5;
/// Lateness is judged over at most this many nanoseconds, and by the waits of about this many ranks.
const WINDOW: u64 = 600_000_000_000;
const WITNESSES: usize = 512;
/// A rank holds a moving job up if it has cost another this share of its time, in at least so many waits, and
/// if it has cost so many times as much as the median rank. Some rank has to come last.
const OFTEN: (f64, usize, f64) = (0.05, 3, 4.0);
/// It must also have cost that share of this last part of the time. A rank that was late only while the program started
/// up, as by reading the input, no longer slows it.
const RECENT: f64 = 1.0 / 3.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Condition {
    Dead,
    Stopped,
    Unreachable,
    Outside,
    Waiting,
    Exited,
}

impl Condition {
    pub fn name(self) -> &'static str {
        ["dead", "stopped", "unreachable", "outside", "waiting", "exited"][self as usize]
    }

    /// It completes "it is".
    pub fn words(self) -> &'static str {
        let all =
            ["dead", "stopped, or gets no CPU", "out of reach", "outside any call", "in a call", "gone, having exited"];
        all[self as usize]
    }
}

/// A wait, and the ranks that it needs. Those of one collective share their list.
pub struct Need {
    pub wait: Wait,
    pub seconds: f64,
    pub ranks: Rc<[usize]>,
}

pub struct Rank {
    pub host: String,
    pub pid: u32,
    pub condition: Condition,
    /// How long it has been in that condition, as far as is known.
    pub seconds: Option<f64>,
    /// The oldest is first.
    pub needs: Vec<Need>,
}

pub struct Late {
    pub rank: usize,
    /// How often it has come last, and the seconds that this has cost all others, and the one that it has cost most.
    pub times: usize,
    pub cost: f64,
    most: f64,
    /// The most that it has cost one rank in the recent part of the time.
    lately: f64,
}

pub struct Report {
    pub ranks: Vec<Rank>,
    pub paths: Vec<String>,
    /// The costliest is first.
    pub late: Vec<Late>,
    /// The seconds over which that is known.
    pub window: f64,
    /// Dead ranks whose communicators have yet to be shrunk.
    missed: BTreeSet<usize>,
}

pub struct Verdict {
    pub holding_up: Vec<usize>,
    /// It starts in lower case, and has no full stop.
    pub text: String,
}

fn seconds(from: u64, to: u64) -> f64 {
    to.saturating_sub(from) as f64 / 1e9
}

/// The ranks that a collective still needs are those that have yet to begin it, or cannot say.
fn needed(
    wait: &Wait,
    own: usize,
    heard: &[Heard],
    absent: &mut HashMap<(u64, Option<u64>), Rc<[usize]>>,
) -> Rc<[usize]> {
    let is_absent = |&rank: &usize| {
        let Some(answer) = heard.get(rank).and_then(Heard::answer) else { return true };
        let found = answer.reached.binary_search_by_key(&wait.context, |it| it.0);
        found.map_or(wait.is_foreign, |place| Some(answer.reached[place].1) < wait.number)
    };
    let members = || wait.members().filter(|&rank| rank < heard.len());
    let awaited = || wait.awaited.map(|rank| rank as usize).into_iter().filter(|&rank| rank != own).collect();
    match (wait.number, wait.awaited) {
        (None, Some(_)) => awaited(),
        (None, None) if wait.is_among_some => members().collect(),
        (None, None) => absent.entry((wait.context, None)).or_insert_with(|| members().collect()).clone(),
        (number, _) => {
            let all = absent.entry((wait.context, number)).or_insert_with(|| members().filter(is_absent).collect());
            if all.is_empty() { awaited() } else { all.clone() }
        }
    }
}

impl Report {
    pub fn new(directory: &Directory, heard: &[Heard]) -> Self {
        let answers = || heard.iter().filter_map(Heard::answer);
        let named = answers().flat_map(|answer| &answer.hosts).filter(|it| (it.0 as usize) < heard.len());
        let hosts: HashMap<_, _> = named.map(|(rank, name)| (directory.host_of(*rank as usize), name)).collect();
        let died: BTreeSet<_> = answers().flat_map(|answer| &answer.died).map(|it| (it.0 as usize, it.1)).collect();
        let mut absent = HashMap::new();
        let describe = |(rank, said): (usize, &Heard)| {
            let (waits, now) = said.answer().map_or((&[][..], 0), |answer| (&answer.waits, answer.now));
            let mut need = |wait: &Wait| Need {
                seconds: seconds(wait.since, now),
                ranks: needed(wait, rank, heard, &mut absent),
                wait: wait.clone(),
            };
            let (needs, place) = (Vec::from_iter(waits.iter().map(&mut need)), directory.host_of(rank));
            let (condition, seconds) = match said {
                Heard::Answer(answer, _) if needs.is_empty() => {
                    (Condition::Outside, Some(seconds(answer.idle_since, now)))
                }
                Heard::Answer(..) => (Condition::Waiting, Some(needs[0].seconds)),
                _ if died.range((rank, false)..=(rank, true)).count() > 0 => (Condition::Dead, None),
                Heard::Ended => (Condition::Exited, None),
                Heard::Stopped => (Condition::Stopped, None),
                Heard::Unreachable => (Condition::Unreachable, None),
            };
            let own = said.answer().and_then(|answer| answer.hosts.first()).map(|own| &own.1);
            let host = own.or(hosts.get(&place).copied()).cloned().or(place.map(|ip| ip.to_string()));
            let here = || nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
            Rank { host: host.unwrap_or_else(here), pid: directory.ranks[rank].pid, condition, seconds, needs }
        };
        let mut ranks = Vec::from_iter(heard.iter().enumerate().map(describe));
        // A rank that says nothing has been so for about as long as any has waited for it.
        let mut waited = BTreeMap::<_, (Rc<[usize]>, f64)>::new();
        for need in ranks.iter().flat_map(|rank| &rank.needs) {
            let longest = &mut waited.entry(need.ranks.as_ptr()).or_insert((need.ranks.clone(), 0.0)).1;
            *longest = longest.max(need.seconds);
        }
        for (rank, time) in waited.values().flat_map(|(list, time)| list.iter().map(move |&rank| (rank, *time))) {
            if heard[rank].answer().is_none() {
                ranks[rank].seconds = Some(ranks[rank].seconds.unwrap_or(0.0).max(time));
            }
        }
        let paths = answers().flat_map(|answer| answer.paths.clone()).collect();
        let (late, window) = lateness(directory, heard);
        Self { ranks, paths, late, window, missed: died.iter().filter(|it| it.1).map(|it| it.0).collect() }
    }

    fn name(&self, rank: usize) -> String {
        format!("rank {rank} on {} (process {})", plain(&self.ranks[rank].host), self.ranks[rank].pid)
    }

    /// The waits in which nothing moves.
    fn stalled(&self, rank: usize) -> impl Iterator<Item = &Need> + Clone {
        self.ranks[rank].needs.iter().filter(|need| !need.wait.is_moving && !need.ranks.is_empty())
    }

    /// Whether each rank would go on, if those that are not waiting did.
    fn free(&self, least: f64) -> Vec<bool> {
        let is_held = |rank: usize| {
            self.stalled(rank).filter(|need| need.seconds >= least).count() == self.ranks[rank].needs.len()
        };
        let mut free =
            Vec::from_iter((0..self.ranks.len()).map(|rank| self.ranks[rank].needs.is_empty() || !is_held(rank)));
        loop {
            let mut any = false;
            for rank in (0..free.len()).chain((0..free.len()).rev()) {
                let is_met = |need: &Need| match need.wait.awaited.is_none() && need.wait.number.is_none() {
                    true => need.ranks.iter().any(|&other| free[other]),
                    false => need.ranks.iter().all(|&other| free[other]),
                };
                if !free[rank] && self.stalled(rank).any(is_met) {
                    (free[rank], any) = (true, true);
                }
            }
            if !any {
                return free;
            }
        }
    }

    fn circle(&self, seeds: &[usize], least: f64) -> Option<Verdict> {
        let free = self.free(least);
        let (mut rank, mut steps) = (*seeds.iter().find(|&&rank| !free[rank])?, Vec::<(usize, &Need, usize)>::new());
        while !steps.iter().any(|step| step.0 == rank) {
            let held = |need| Some((rank, need, *Need::others(need, rank).find(|&&other| !free[other])?));
            steps.push(self.stalled(rank).find_map(held)?);
            rank = steps.last()?.2;
        }
        let steps = &steps[steps.iter().position(|step| step.0 == rank)?..];
        let describe = |&(rank, Need { wait, seconds, .. }, next): &(usize, &Need, usize)| {
            let (time, name) = (words::time(*seconds), plain(&wait.communicator));
            format!("{} has waited {time} in {} on \"{name}\" for rank {next}", self.name(rank), wait.call)
        };
        let holding_up = Vec::from_iter(BTreeSet::from_iter(steps.iter().map(|step| step.0)));
        let (shown, rest) =
            (Vec::from_iter(steps.iter().take(3).map(describe)), if steps.len() > 3 { ", and so on" } else { "" });
        let text =
            format!("{} wait for each other in a circle: {}{rest}", words::ranks(&holding_up), shown.join(", and "));
        Some(Verdict { holding_up, text })
    }

    /// The ranks at which the chains from these end.
    fn ends(&self, seeds: &[usize]) -> BTreeSet<usize> {
        let (mut seen, mut lists, mut ends) = (vec![false; self.ranks.len()], BTreeSet::new(), BTreeSet::new());
        let mut next = seeds.to_vec();
        while let Some(rank) = next.pop() {
            if std::mem::replace(&mut seen[rank], true) {
                continue;
            }
            ends.extend(self.stalled(rank).next().is_none().then_some(rank));
            for need in self.stalled(rank).filter(|need| lists.insert(need.ranks.as_ptr())) {
                // A wait for any rank is not held up by one that has finished.
                next.extend(
                    need.ranks
                        .iter()
                        .filter(|&&it| need.wait.awaited.is_some() || self.ranks[it].condition != Condition::Exited),
                );
            }
        }
        ends
    }

    /// Of the whole job.
    pub fn verdict(&self) -> Verdict {
        let all = 0..self.ranks.len();
        let seeds = Vec::from_iter(all.clone().filter(|&rank| self.stalled(rank).any(|need| need.seconds >= STUCK)));
        let is_silent = |&rank: &usize| self.missed.contains(&rank) || self.ranks[rank].condition == Condition::Stopped;
        let mut verdict = self.verdict_for(&seeds, STUCK, all.filter(is_silent).collect());
        if verdict.holding_up.is_empty() {
            verdict = self.on_lateness();
        }
        verdict
    }

    /// Of the waits of some ranks. One in a circle has lasted at least so many seconds.
    pub fn verdict_for(&self, seeds: &[usize], least: f64, mut ends: BTreeSet<usize>) -> Verdict {
        if let Some(circle) = self.circle(seeds, least) {
            return circle;
        }
        ends.extend(self.ends(seeds));
        let holding_up = Vec::from_iter(ends);
        let order =
            |&rank: &usize| (self.ranks[rank].condition, -(self.ranks[rank].seconds.unwrap_or(0.0) * 1e3) as i64);
        let Some(first) = holding_up.iter().copied().min_by_key(order) else {
            return Verdict { holding_up, text: "no rank is holding the job up".into() };
        };
        let doing = match &self.ranks[first] {
            Rank { condition: Condition::Outside, seconds: Some(time), .. } => {
                format!("has been outside any call for {}", words::time(*time))
            }
            Rank { needs, .. } if !needs.is_empty() => {
                format!(
                    "has been at work in {} on \"{}\" for {}",
                    needs[0].wait.call,
                    plain(&needs[0].wait.communicator),
                    words::time(needs[0].seconds)
                )
            }
            Rank { condition, .. } => format!("is {}", condition.words()),
        };
        let text = match holding_up.len() {
            1 => format!("{} holds the job up: it {doing}", self.name(first)),
            _ => format!("{} hold the job up: {} {doing}", words::ranks(&holding_up), self.name(first)),
        };
        Verdict { holding_up, text }
    }

    fn on_lateness(&self) -> Verdict {
        let [most, median] = [0, self.ranks.len() / 2].map(|nth| self.late.get(nth).map_or(0.0, |late| late.cost));
        let least = (most / 2.0).max(OFTEN.2 * median);
        let is_often = |late: &&Late| {
            let share = late.most.min(late.lately / RECENT);
            late.times >= OFTEN.1 && share >= OFTEN.0 * self.window && late.cost >= least
        };
        let holding_up = Vec::from_iter(BTreeSet::from_iter(self.late.iter().filter(is_often).map(|late| late.rank)));
        let Some(worst) = self.late.iter().find(is_often) else {
            return Verdict { holding_up, text: "no rank is holding the job up".into() };
        };
        let (name, [each, window]) =
            (self.name(worst.rank), [worst.most / worst.times as f64, self.window].map(words::time));
        let text = format!(
            "the job moves, but {name} slows it down: it came last {} times in {window}, by about {each}",
            worst.times
        );
        Verdict { holding_up, text }
    }
}

impl Rank {
    /// The waits whose ranks it is said to wait for. While some ranks have yet to enter a collective call of the
    /// program's MPI, the calls that the MPI makes within it are left out.
    pub fn shown_needs(&self) -> &[Need] {
        match self.needs.first() {
            Some(Need { wait, ranks, .. }) if wait.is_foreign && wait.number.is_some() && !ranks.is_empty() => {
                &self.needs[..1]
            }
            _ => &self.needs,
        }
    }
}

impl Need {
    pub fn others(&self, own: usize) -> impl Iterator<Item = &usize> {
        self.ranks.iter().filter(move |&&rank| rank != own)
    }
}

/// The ranks that have come last, and the seconds for which all ranks know their waits.
fn lateness(directory: &Directory, heard: &[Heard]) -> (Vec<Late>, f64) {
    // A host's clock is set against the asker's by its quickest answer.
    let (mut quickest, mut end) = (HashMap::new(), 0);
    let mut shifts = Vec::from_iter(heard.iter().enumerate().map(|(rank, said)| {
        let Heard::Answer(answer, [asked, came]) = said else { return 0 };
        let (shift, best) = (
            asked.midpoint(*came).wrapping_sub(answer.now) as i64,
            quickest.entry(directory.host_of(rank)).or_insert((u64::MAX, 0)),
        );
        (*best, end) = ((came - asked, shift).min(*best), end.max(*came));
        shift
    }));
    for (rank, shift) in shifts.iter_mut().enumerate() {
        // A rank that is further off than its answer took has a clock of its own.
        if let (Some(best), Heard::Answer(_, [asked, came])) = (quickest.get(&directory.host_of(rank)), &heard[rank]) {
            *shift = if shift.abs_diff(best.1) <= came - asked { best.1 } else { *shift };
        }
    }
    let each = || heard.iter().map(Heard::answer).zip(&shifts);
    let known_from = each().filter_map(|(answer, &shift)| Some(answer?.past_from.saturating_add_signed(shift)));
    let from = known_from.fold(end.saturating_sub(WINDOW), u64::max);
    let shifted = |(answer, &shift): (Option<&Answer>, &i64)| {
        let span = |it: &Span| Span {
            start: it.start.saturating_add_signed(shift),
            end: it.end.saturating_add_signed(shift),
            ..*it
        };
        answer.map_or(Vec::new(), |answer| answer.past.iter().map(span).collect())
    };
    let (timelines, step) =
        (Timelines::new(each().map(shifted).collect(), Vec::new()), heard.len().div_ceil(WITNESSES) | 1);
    let mut late = BTreeMap::new();
    let charges = |from| (0..heard.len()).step_by(step).flat_map(|it| timelines.charges(it, from)).collect::<Vec<_>>();
    for (rank, time, count) in charges(from) {
        let sums = late.entry(rank).or_insert(Late { rank, times: 0, cost: 0.0, most: 0.0, lately: 0.0 });
        let time = seconds(0, time);
        (sums.times, sums.cost, sums.most) =
            (sums.times.max(count), sums.cost + time * step as f64, sums.most.max(time));
    }
    for (rank, time, _) in charges(end - (end.saturating_sub(from) as f64 * RECENT) as u64) {
        late.entry(rank).and_modify(|sums| sums.lately = sums.lately.max(seconds(0, time)));
    }
    let mut late = Vec::from_iter(late.into_values().filter(|late| late.times > 0));
    late.sort_by(|a, b| b.cost.total_cmp(&a.cost));
    (late, seconds(from, end))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::status::answer::progressions;
    use crate::status::directory::RankAddress;

    const SECOND: u64 = 1_000_000_000;

    fn judge(size: usize, wait: impl Fn(u32) -> Option<Wait>) -> Verdict {
        let ranks = vec![RankAddress { pid: 1, name: None, addresses: Vec::new() }; size];
        let answer = |rank| {
            let waits = Vec::from_iter(wait(rank));
            let reached = vec![(0, waits.first().and_then(|wait| wait.number).unwrap_or(0))];
            Heard::Answer(Box::new(Answer { now: 9 * SECOND, waits, reached, ..Answer::default() }), [9 * SECOND; 2])
        };
        let heard = Vec::from_iter((0..size as u32).map(answer));
        Report::new(&Directory { job: 0, rank: 0, host: 0, key: [0; 16], ranks }, &heard).verdict()
    }

    fn wait(size: u32, number: Option<u64>, awaited: Option<u32>) -> Option<Wait> {
        Some(Wait { number, awaited, members: progressions(&Vec::from_iter((0..size).rev())), ..Wait::default() })
    }

    #[test]
    fn a_chain_through_half_of_8192_ranks_ends_at_the_one_that_computes() {
        let members = wait(8192, Some(1), Some(0));
        let each = |rank| match rank {
            ..4096 => members.clone(),
            8191 => None,
            _ => wait(0, None, Some(rank + 1)),
        };
        assert_eq!(judge(8192, each).holding_up, [8191]);
    }

    #[test]
    fn a_rank_that_was_late_only_at_the_start_is_not_blamed() {
        let blamed = |steps| {
            let span = |step| Span { start: step * SECOND, end: step * SECOND + SECOND / 2, rank: 0, meeting: None };
            let heard = [0, steps, steps].map(|steps| {
                let answer = Answer { now: 9 * SECOND, past: (0..steps).map(span).collect(), ..Answer::default() };
                Heard::Answer(answer.into(), [9 * SECOND; 2])
            });
            let ranks = vec![RankAddress { pid: 1, name: None, addresses: Vec::new() }; 3];
            Report::new(&Directory { job: 0, rank: 0, host: 0, key: [0; 16], ranks }, &heard).verdict().holding_up
        };
        assert_eq!([blamed(4), blamed(9)], [vec![], vec![0]]);
    }

    #[test]
    fn a_wait_for_any_rank_is_in_a_circle_only_if_all_wait() {
        let each = |rank| wait(3, None, (rank > 0).then_some(0));
        assert_eq!(judge(3, |rank| each(rank).filter(|_| rank < 2)).holding_up, [2]);
        assert!(judge(3, each).text.contains("circle"));
        assert_eq!(
            judge(2, |rank| wait(2, None, Some(1 - rank)).map(|it| Wait { is_moving: true, ..it })).holding_up,
            [0usize; 0]
        );
    }
}
