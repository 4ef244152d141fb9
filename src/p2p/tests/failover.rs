//! A break at every point of every protocol, and of failover itself.

use super::network::Fault;
use super::*;

pub(super) const HASTY: Timing = Timing { beat: Duration::from_micros(200), limit: Duration::from_millis(100) };
pub(super) const QUICK: Shape = Shape { rate: 1e9, claimed: 1e9, delay: Duration::from_micros(30), queue: 60_000 };
pub(super) const FAULTS: [Fault; 5] = [Fault::Reset(0), Fault::Reset(1), Fault::Late(0), Fault::Late(1), Fault::Cut];

/// Whether the links move memory, the words of the message, each side's runs and registration, and whether it is added.
type Protocol = (bool, usize, [(usize, bool); 2], bool);

pub(super) const ALL: usize = usize::MAX;
const PROTOCOLS: [Protocol; 11] = [
    // Short, eager in pieces, and streamed.
    (false, 1, [(ALL, false); 2], true),
    (false, 12 << 10, [(1, false), (ALL, false)], true),
    (false, 36 << 10, [(ALL, false), (1, false)], true),
    (true, 512, [(ALL, false); 2], true),
    // Writes from slots, into slots or into the receiver's runs.
    (true, 20 << 10, [(1, false); 2], true),
    (true, 20 << 10, [(1, false), (ALL, true)], false),
    // Writes from the sender's runs, marked or not.
    (true, 20 << 10, [(512, true), (ALL, true)], true),
    (true, 20 << 10, [(512, true), (ALL, true)], false),
    // Reads of the sender's slots, and of its runs, in one offer or in several.
    (true, 20 << 10, [(1, false), (512, true)], false),
    (true, 20 << 10, [(ALL, true), (512, true)], false),
    (true, 20 << 10, [(2048, true), (512, true)], false),
];

/// Sends a protocol's message between two short ones, with active messages before and after, and checks every byte. `faults` has the
/// step before which each comes, and its path. Returns the steps that it all took.
fn run(
    paths: usize,
    (moves_memory, len, sides, adds): Protocol,
    sender: usize,
    faults: &[(usize, usize, Fault)],
) -> usize {
    let mut pair = Pair::with_timing(&[QUICK; 2][..paths], Links::moving_memory(moves_memory), HASTY);
    let data = |len, side: usize, value: &dyn Fn(u64) -> u64| Data::new(len, sides[side].0, sides[side].1, value);
    let mut messages = [1, len, 1].map(|len| (data(len, 0, &|at| at + 1), data(len, 1, &|_| 5)));
    let (mut left, mut posted, mut active, mut steps) = (Vec::new(), 0u8, Vec::new(), 0);
    let sends = messages.each_mut().map(|(from, to)| {
        left.push(pair.receive(1 - sender, to, adds));
        pair.send(sender, from).inspect(|&send| left.push(send))
    });
    while !left.is_empty() || active.len() < 4 {
        assert!(steps < 20_000, "it is stuck");
        faults.iter().filter(|it| it.0 == steps).for_each(|&(_, path, fault)| pair.network.lock().cause(path, fault));
        if steps % 400 == 399 {
            (0..paths).for_each(|path| pair.network.lock().mend(path));
        }
        if posted < 4 && pair.endpoints[sender].post(1 - sender, 8, 1, &mut |room| room[0] = posted).unwrap() {
            posted += 1;
        }
        pair.step();
        pair.endpoints[1 - sender].active_messages().drain(|_, _, payload| active.push(payload[0]));
        // A buffer is free once its send has ended.
        for (index, _) in sends.iter().enumerate().filter(|(_, send)| send.is_none_or(|it| !left.contains(&it))) {
            messages[index].0.words.fill(0);
        }
        left.retain(|&(rank, handle)| pair.take(rank, handle).map(Result::unwrap).is_none());
        steps += 1;
    }
    // What comes late must not land in memory that has been handed back.
    let expected = [1, len, 1].map(|len| data(len, 1, &|at| at + 1 + if adds { 5 } else { 0 }));
    assert!(messages.iter().zip(expected).all(|((_, to), expected)| to.words == expected.words));
    messages.iter_mut().for_each(|(_, to)| to.words.fill(0));
    (0..30).for_each(|_| pair.step());
    pair.endpoints[1 - sender].active_messages().drain(|_, _, payload| active.push(payload[0]));
    assert!(active == [0, 1, 2, 3] && messages.iter().all(|(_, to)| to.words.iter().all(|&word| word == 0)));
    let sent = pair.endpoints[sender].wire.packets_out[1 - sender].load(std::sync::atomic::Ordering::Relaxed);
    assert_eq!(pair.endpoints[1 - sender].packets_from(sender), sent);
    steps
}

fn checked(paths: usize, protocol: Protocol, sender: usize, faults: &[(usize, usize, Fault)]) -> usize {
    let outcome = std::panic::catch_unwind(|| run(paths, protocol, sender, faults));
    outcome.unwrap_or_else(|_| panic!("{paths} paths, {protocol:?}, from rank {sender}, {faults:?}"))
}

#[test]
fn every_byte_arrives_once_wherever_a_path_breaks() {
    for (paths, protocol) in [1, 2].into_iter().flat_map(|paths| PROTOCOLS.map(|protocol| (paths, protocol))) {
        for step in 0..checked(paths, protocol, 0, &[]) {
            for (path, fault) in (0..paths).flat_map(|path| FAULTS.map(|fault| (path, fault))) {
                checked(paths, protocol, step % 2, &[(step, path, fault)]);
            }
        }
    }
}

#[test]
fn every_byte_arrives_once_wherever_a_path_breaks_during_a_failover() {
    let mut rng = fastrand::Rng::with_seed(1);
    for (paths, protocol) in [1, 2].into_iter().flat_map(|paths| PROTOCOLS.map(|protocol| (paths, protocol))) {
        for sender in 0..2 {
            let first =
                (rng.usize(..checked(paths, protocol, sender, &[])), rng.usize(..paths), FAULTS[rng.usize(..4)]);
            for step in first.0..checked(paths, protocol, sender, &[first]) {
                let mut fault = |step| (step, rng.usize(..paths), FAULTS[rng.usize(..5)]);
                checked(paths, protocol, sender, &[first, fault(step), fault(step + 9 + step % 23)]);
            }
        }
    }
}

#[test]
fn an_access_to_a_window_says_so_if_its_path_breaks_under_it() {
    let mut outcomes = [0; 2];
    for (step, fault) in (0..24).flat_map(|step| FAULTS.map(|fault| (step, fault))) {
        let mut pair = Pair::with_timing(&[QUICK; 2], Links::Memory, HASTY);
        let (mut window, mut from) =
            (Data::new(1 << 15, ALL, true, |_| 0), Data::new(1 << 15, 512, step % 2 == 0, |at| at));
        let (Payload { region, keys }, payload) = (pair.payload(1, &mut window), pair.payload(0, &mut from));
        let handle =
            pair.endpoints[0].access(1, true, payload, Remote { region, key: keys.on(0).unwrap().remote_key() });
        (0..step).for_each(|_| pair.step());
        pair.network.lock().cause(0, fault);
        let receipt = (0..20_000).find_map(|_| (pair.step(), pair.take(0, handle)).1).unwrap().unwrap();
        assert!(receipt.len == 0 || window.words.iter().copied().eq(0..1 << 15));
        outcomes[usize::from(receipt.len > 0)] += 1;
    }
    assert!(outcomes[0] > 0 && outcomes[1] > 0, "{outcomes:?}");
}

/// Keeps long messages going for so many seconds, and returns how long the last took.
fn keep_busy(pair: &mut Pair, seconds: f64) -> f64 {
    let mut times = Vec::new();
    while times.iter().sum::<f64>() < seconds {
        times.push(pair.time(1 << 16, [(ALL, false); 2]));
    }
    times[times.len() - 1]
}

const SLOW: Shape = Shape { rate: 1e7, claimed: 1e7, delay: Duration::from_micros(50), queue: 1 << 20 };
const BRISK: Timing = Timing { beat: Duration::from_millis(25), ..TIMING };

#[test]
fn a_path_that_is_lost_or_slow_is_named_once_and_used_again_when_it_is_back() {
    for (fault, change) in
        [(Some(Fault::Cut), Change::Lost), (Some(Fault::Narrow(1500)), Change::Lost), (None, Change::Slow)]
    {
        let mut pair = Pair::with_timing(&[SLOW; 2], Links::Streams, BRISK);
        let whole = keep_busy(&mut pair, 0.1);
        match fault {
            Some(fault) => pair.network.lock().cause(0, fault),
            None => pair.network.lock().shapes[0].rate /= 10.0,
        }
        let (slowdown, (_, lead)) = (keep_busy(&mut pair, 2.5) / whole, pair.endpoints[0].wire.lead(1));
        assert!(slowdown < 2.3 && lead == 1, "{fault:?}: {slowdown} times the time, led by path {lead}");
        pair.network.lock().mend(0);
        pair.network.lock().shapes[0] = SLOW;
        let (slowdown, (_, lead)) = (keep_busy(&mut pair, 3.0) / whole, pair.endpoints[0].wire.lead(1));
        assert!(slowdown < 1.1 && lead == 0, "{fault:?}: {slowdown} times the time, led by path {lead}");
        assert_eq!(pair.network.lock().changes, [("fake0".into(), change), ("fake0".into(), Change::Back)]);
    }
}

#[test]
fn a_peer_that_no_path_reaches_is_given_up_after_the_limit_but_not_while_it_is_stopped() {
    let mut pair = Pair::with_timing(&[QUICK], Links::Streams, HASTY);
    let (mut from, mut to) = (Data::new(1 << 16, ALL, false, |at| at), Data::new(1 << 16, ALL, false, |_| 0));
    let ((_, receive), _) = (pair.receive(1, &mut to, false), pair.send(0, &mut from));
    pair.network.lock().cause(0, Fault::Narrow(1500));
    (0..1000).for_each(|_| pair.step());
    for _ in 0..10_000 {
        pair.endpoints[0].hurry();
        pair.endpoints[0].progress().unwrap();
        pair.network.lock().pass(TICK);
    }
    (0..3500).for_each(|_| pair.step());
    assert_eq!(pair.network.lock().verdict, None);
    (0..1500).for_each(|_| pair.step());
    assert_eq!(
        pair.network.lock().verdict.as_deref(),
        Some("it has tried fake0 (it connects, but a long packet does not get through, as when two MTUs differ)")
    );
    assert!(matches!(pair.take(1, receive), Some(Err(crate::Error::RankLost { rank: 0, .. }))));
}
