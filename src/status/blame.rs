//! Whose fault a wait was. While the rank waited for was itself waiting, the time is passed on to the rank that it
//! waited for. Time that goes round in a circle, or in which that rank was at work in a call, is nobody's.

use std::ops::Range;

use super::answer::Span;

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
    /// `busy` has each rank's calls, and may be empty.
    pub fn new(waits: Vec<Vec<Span>>, busy: Vec<Vec<Span>>) -> Self {
        Self { waits: waits.into_iter().map(apart).collect(), busy: busy.into_iter().map(apart).collect() }
    }

    /// For each rank that has held this one up since a time: the nanoseconds, and how many waits were mostly its fault.
    pub fn charges(&self, waiter: usize, from: u64) -> Vec<(usize, u64, usize)> {
        let (mut all, mut shares, mut chain) =
            (std::collections::BTreeMap::<_, (u64, usize)>::new(), Vec::new(), vec![waiter]);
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

    fn follow(&self, Span { start, end, rank }: Span, chain: &mut Vec<usize>, shares: &mut Vec<(usize, u64)>) {
        let (rank, mut at) = (rank as usize, start);
        let Some(own) = self.waits.get(rank).filter(|_| !chain.contains(&rank) && chain.len() < LONGEST_CHAIN) else {
            return;
        };
        chain.push(rank);
        for span in within(own, start..end).chain([Span { start: end, end, rank: u32::MAX }]) {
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
        let span = |start, end, rank| Span { start, end, rank };
        let waits = vec![vec![span(0, 100, 1), span(200, 300, 2)], vec![span(10, 95, 2)], vec![span(200, 300, 0)]];
        assert_eq!(Timelines::new(waits.clone(), Vec::new()).charges(0, 0), [(1, 15, 0), (2, 85, 1)]);
        let busy = vec![Vec::new(), vec![span(0, 100, 0)], vec![span(90, 99, 0)]];
        assert_eq!(Timelines::new(waits, busy).charges(0, 20), [(2, 70, 1)]);
    }
}
