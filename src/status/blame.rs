//! Whose fault a wait was. While the rank waited for was itself waiting, the time is passed on to the rank that it
//! waited for. Time that goes round in a circle, or in which that rank was at work in a call, is nobody's.

use std::collections::BTreeMap;
use std::ops::Range;

use super::answer::{ANYONE, Meeting, Span};

/// A chain is followed this far.
const LONGEST_CHAIN: usize = 64;

/// Of all ranks, on one clock.
pub struct Timelines {
    waits: Vec<Vec<Span>>,
    busy: Vec<Vec<Span>>,
}

/// Puts spans in order, and cuts from each what an earlier one covers.
pub fn apart(mut spans: Vec<Span>) -> Vec<Span> {
    let mut covered = 0;
    spans.sort_by_key(|span| span.start);
    spans.retain_mut(|span| {
        (span.start, covered) = (span.start.max(covered), span.end.max(covered));
        span.start < span.end
    });
    spans
}

/// The parts of such spans that lie within a time.
fn within(spans: &[Span], time: Range<u64>) -> impl Iterator<Item = Span> {
    let later = spans[spans.partition_point(|span| span.end <= time.start)..].iter();
    let cut = move |span: &Span| Span { start: span.start.max(time.start), end: span.end.min(time.end), ..*span };
    later.map(cut).take_while(|span| span.start < span.end)
}

impl Timelines {
    /// `busy` has each rank's calls, and may be empty. The ranks of a meeting wait for the last to come, and are then
    /// at work. One whose ranks are not all known is a wait for anyone.
    pub fn new(mut waits: Vec<Vec<Span>>, mut busy: Vec<Vec<Span>>) -> Self {
        let mut arrivals = BTreeMap::<Meeting, (u32, (u64, u32))>::new();
        for (rank, span) in (0..).zip(&waits).flat_map(|(rank, spans)| spans.iter().map(move |span| (rank, span))) {
            if let Some(meeting) = span.meeting {
                let (count, last) = arrivals.entry(meeting).or_default();
                (*count, *last) = (*count + 1, (span.start, rank).max(*last));
            }
        }
        busy.resize(waits.len(), Vec::new());
        for (spans, busy) in waits.iter_mut().zip(&mut busy) {
            for span in spans {
                if let Some(meeting) = span.meeting.filter(|meeting| arrivals[meeting].0 == meeting.size) {
                    let (came, rank) = arrivals[&meeting].1;
                    busy.push(Span { start: came, ..*span });
                    (span.end, span.rank) = (span.end.min(came), rank);
                }
            }
        }
        Self { waits: waits.into_iter().map(apart).collect(), busy: busy.into_iter().map(apart).collect() }
    }

    /// The nanoseconds for which a rank has waited for no rank in particular.
    pub fn for_anyone(&self, waiter: usize) -> u64 {
        self.waits[waiter].iter().filter(|span| span.rank == ANYONE).map(|span| span.end - span.start).sum()
    }

    /// For each rank that has held this one up since a time: the nanoseconds, and how many waits were mostly its fault.
    pub fn charges(&self, waiter: usize, from: u64) -> Vec<(usize, u64, usize)> {
        let (mut all, mut shares, mut chain) = (BTreeMap::<_, (u64, usize)>::new(), Vec::new(), vec![waiter]);
        for span in within(&self.waits[waiter], from..u64::MAX) {
            self.follow(span, &mut chain, &mut shares);
            shares.sort_unstable();
            for own in shares.chunk_by(|a, b| a.0 == b.0) {
                let (time, sums) = (own.iter().map(|share| share.1).sum::<u64>(), all.entry(own[0].0).or_default());
                *sums = (sums.0 + time, sums.1 + usize::from(2 * time > span.end - span.start));
            }
            shares.clear();
        }
        all.into_iter().map(|(rank, (time, count))| (rank, time, count)).collect()
    }

    fn follow(&self, Span { start, end, rank, .. }: Span, chain: &mut Vec<usize>, shares: &mut Vec<(usize, u64)>) {
        let (rank, mut at) = (rank as usize, start);
        let Some(own) = self.waits.get(rank).filter(|_| !chain.contains(&rank) && chain.len() < LONGEST_CHAIN) else {
            return;
        };
        chain.push(rank);
        for span in within(own, start..end).chain([Span { start: end, end, rank: ANYONE, meeting: None }]) {
            let calls = self.busy.get(rank).into_iter().flat_map(|calls| within(calls, at..span.start));
            let late = span.start - at - calls.map(|call| call.end - call.start).sum::<u64>();
            shares.extend((late > 0).then_some((rank, late)));
            self.follow(span, chain, shares);
            at = span.end;
        }
        chain.pop();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_goes_to_the_end_of_a_chain_and_not_round_a_circle() {
        let span = |start, end, rank| Span { start, end, rank, meeting: None };
        let waits = vec![vec![span(0, 100, 1), span(200, 300, 2)], vec![span(10, 95, 2)], vec![span(200, 300, 0)]];
        assert_eq!(Timelines::new(waits.clone(), Vec::new()).charges(0, 0), [(1, 15, 0), (2, 85, 1)]);
        let busy = vec![Vec::new(), vec![span(0, 100, 0)], vec![span(90, 99, 0)]];
        assert_eq!(Timelines::new(waits, busy).charges(0, 20), [(2, 70, 1)]);
    }

    #[test]
    fn a_meeting_is_charged_to_its_last_rank_once_all_are_known() {
        let meeting = |start, size| Span { start, end: 100, rank: ANYONE, meeting: Some(Meeting { id: 1, size }) };
        let behind = Span { start: 0, end: 100, rank: 0, meeting: None };
        let of = |size| Timelines::new(vec![vec![meeting(0, size)], vec![meeting(80, size)], vec![behind]], Vec::new());
        assert_eq!([0, 2].map(|rank| of(2).charges(rank, 0)), [[(1, 80, 1)], [(1, 80, 1)]]);
        assert_eq!((of(3).charges(2, 0), of(3).for_anyone(0)), (Vec::new(), 100));
    }
}
