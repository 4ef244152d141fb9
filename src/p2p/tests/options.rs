//! Loans, synchronous sends, truncation and cancelling, with a break at every step. Each buffer is overwritten as soon as
//! its transfer has ended, so any later load or store shows.

use super::failover::{ALL, FAULTS, HASTY, QUICK};
use super::network::Fault;
use super::*;
use crate::error::Result;

const POISON: u64 = 0xdead;
const UNTOUCHED: u64 = 5;

#[derive(Clone, Copy, Debug)]
struct Case {
    links: Links,
    paths: usize,
    /// The words of the message, and of its receive.
    len: usize,
    room: usize,
    is_synchronous: bool,
    /// The step at which the receive is posted.
    posted: usize,
}

/// What happens before a step.
#[derive(Clone, Copy, Debug)]
enum Upset {
    Fault(usize, Fault),
    Cancel,
    /// The sender's call fails.
    Abandon,
    /// The sender stops polling for a while.
    Pause,
}

fn cases() -> impl Iterator<Item = Case> {
    let links = [(Links::Streams, 1), (Links::Streams, 2), (Links::Memory, 1), (Links::Memory, 2)];
    let links = links.into_iter().chain([true, false].map(|are_quickest| (Links::Lending { are_quickest }, 1)));
    // The lengths are short, eager in several packets, and long enough to be lent or announced.
    links.flat_map(|(links, paths)| [2, 2 << 10, 34 << 10].map(|len| (links, paths, len))).flat_map(
        |(links, paths, len)| {
            let variants =
                [(len, false, 0), (len, true, 6), (len / 2, false, 6), (len / 2, true, 0), (len + 2, false, 6)];
            variants.map(|(room, is_synchronous, posted)| Case { links, paths, len, room, is_synchronous, posted })
        },
    )
}

/// Takes a transfer's outcome, if it has one and has not been taken yet.
fn take(endpoint: &mut Endpoint, ticket: &mut Option<Ticket>) -> Option<Result<Receipt>> {
    endpoint.take((*ticket)?, || finished::NOWHERE).ok().inspect(|_| *ticket = None)
}

/// Sends one message, and returns the steps that it took, the receives that were cancelled and the bytes that were read.
fn run(case @ Case { links, len, room, is_synchronous, .. }: Case, upset: Option<(usize, Upset)>) -> [usize; 3] {
    let mut pair = Pair::with_timing(&[QUICK; 2][..case.paths], links, HASTY);
    if matches!(links, Links::Lending { .. }) {
        // Between neighbours, a round trip takes less time than a borrower waits for its stream.
        (pair.tick, pair.network.lock().shapes[0]) = (TICK / 5, Shape { rate: 1e10, delay: TICK / 10, ..QUICK });
    }
    let options = Options { is_synchronous, is_buffered: true, may_lend: true, is_piece: false, may_truncate: true };
    let (mut from, mut to) = (Data::new(len, ALL, true, |at| at + 100), Data::new(room, ALL, true, |_| UNTOUCHED));
    let (mut send, mut receive) = (pair.send_as(0, &mut from, options), None);
    let (mut is_received, mut is_abandoned, mut has_been_posted, mut cancelled, mut steps) =
        (false, false, false, 0, 0);
    while send.is_some() || !is_received {
        assert!(steps < 20_000, "it is stuck");
        if steps >= case.posted && receive.is_none() && !is_received {
            (receive, has_been_posted) = (Some(pair.receive_as(1, &mut to, false, options)), true);
        }
        match upset.filter(|upset| upset.0 == steps).map(|upset| upset.1) {
            Some(Upset::Fault(path, fault)) => pair.network.lock().cause(path, fault),
            Some(Upset::Cancel) => receive.into_iter().for_each(|ticket| pair.endpoints[1].cancel(ticket)),
            Some(Upset::Abandon) => is_abandoned = send.map(|ticket| pair.endpoints[0].abandon(ticket)).is_some(),
            Some(Upset::Pause) => (0..10).for_each(|_| pair.step_only(1..2)),
            None => {}
        }
        if steps % 400 == 399 {
            (0..case.paths).for_each(|path| pair.network.lock().mend(path));
        }
        if let Some(outcome) = take(&mut pair.endpoints[0], &mut send) {
            assert!(is_abandoned || (outcome.is_ok() && (has_been_posted || !is_synchronous)), "{outcome:?}");
        }
        if send.is_none() {
            from.words.fill(POISON);
        }
        match take(&mut pair.endpoints[1], &mut receive).map(Result::unwrap) {
            // The receive is posted again, and has to get the message that the cancelled one has left alone.
            Some(receipt) if receipt.is_cancelled() => {
                assert!(to.words.iter().all(|&word| word == UNTOUCHED));
                cancelled += 1;
            }
            Some(receipt) => {
                let expected = Data::new(room, ALL, false, |at| if at < len as u64 { at + 100 } else { UNTOUCHED });
                assert!(receipt.len == 8 * len && to.words == expected.words);
                to.words.fill(POISON);
                is_received = true;
            }
            None => {}
        }
        pair.step();
        steps += 1;
        // The receive of an abandoned message may never end. It only must not end with wrong bytes.
        if is_abandoned && send.is_none() && steps > 100 {
            break;
        }
    }
    (0..30).for_each(|_| pair.step());
    assert!(!is_received || to.words.iter().all(|&word| word == POISON));
    [steps, cancelled, pair.network.lock().read_from_loans]
}

fn checked(case: Case, upset: Option<(usize, Upset)>) -> [usize; 3] {
    std::panic::catch_unwind(|| run(case, upset)).unwrap_or_else(|_| panic!("{case:?}, {upset:?}"))
}

#[test]
fn every_option_keeps_its_promise_wherever_a_path_breaks() {
    for case in cases() {
        for step in 0..checked(case, None)[0] {
            for fault in FAULTS {
                checked(case, Some((step, Upset::Fault(step % case.paths, fault))));
            }
        }
    }
}

#[test]
fn a_receive_is_cancelled_whole_or_not_at_all() {
    for case in cases().filter(|case| case.posted == 0) {
        let cancelled =
            Vec::from_iter((0..checked(case, None)[0]).map(|step| checked(case, Some((step, Upset::Cancel)))[1]));
        assert_eq!([cancelled[0], cancelled[cancelled.len() - 1]], [1, 0], "{case:?}");
    }
}

#[test]
fn nothing_reads_the_buffer_of_a_send_that_has_been_abandoned() {
    for case in cases() {
        (0..checked(case, None)[0]).for_each(|step| _ = checked(case, Some((step, Upset::Abandon))));
    }
}

#[test]
fn a_loan_is_read_from_wherever_its_sender_leaves_off() {
    let is_lent =
        |case: &Case| matches!(case.links, Links::Lending { .. }) && case.len > 8 << 10 && case.room >= case.len;
    for case in cases().filter(is_lent) {
        let read = Vec::from_iter((0..checked(case, None)[0]).map(|step| checked(case, Some((step, Upset::Pause)))[2]));
        let is_streamed_too = matches!(case.links, Links::Lending { are_quickest: false });
        assert!(read.contains(&(8 * case.len)), "{case:?}: {read:?}");
        assert_eq!(read.iter().any(|&bytes| bytes < 8 * case.len), is_streamed_too, "{case:?}: {read:?}");
    }
}
