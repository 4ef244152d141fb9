//! Two endpoints, stepped in turn on one thread.

mod failover;
mod link;
mod network;
mod options;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use self::link::{FakeLink, Links};
use self::network::{End, Network, Shape};
use super::*;
use crate::counters::{Counters, Ledger};
use crate::datatype::Detach;
use crate::memory::{Access, Registrar};
use crate::sge::Policy;
use crate::transport::{Link, Rails, Routes};
use crate::{Datatype, Op, Settings};

const TICK: Duration = Duration::from_micros(20);
const TIMING: Timing = Timing { beat: Duration::from_millis(100), limit: Duration::from_secs(20) };
const FAST: Shape = Shape { rate: 1e8, claimed: 1e8, delay: Duration::from_micros(50), queue: 1 << 20 };

struct Pair {
    endpoints: [Endpoint; 2],
    network: Arc<Mutex<Network>>,
    ledger: Ledger,
    moves_memory: bool,
    /// The time that a step takes.
    tick: Duration,
}

/// Words in runs of one length, with a word between one run and the next.
struct Data {
    words: Vec<u64>,
    layout: Datatype,
    /// A bit for each path that has it registered.
    registered: u8,
}

impl Data {
    fn new(len: usize, run: usize, is_registered: bool, value: impl Fn(u64) -> u64) -> Self {
        let (run, mut words) = (run.min(len).max(1), Vec::new());
        for at in 0..len {
            words.extend((at > 0 && at % run == 0).then_some(u64::MAX));
            words.push(value(at as u64));
        }
        let layout = Datatype::of::<u64>().vector(len / run, run, run as isize + 1).unwrap();
        Self { words, layout, registered: if is_registered { u8::MAX } else { 0 } }
    }
}

impl Pair {
    fn new(shapes: &[Shape], moves_memory: bool) -> Self {
        Self::with_timing(shapes, Links::moving_memory(moves_memory), TIMING)
    }

    fn with_timing(shapes: &[Shape], kind: Links, timing: Timing) -> Self {
        let (network, ledger) = (Network::new(shapes), Ledger::default());
        let endpoints = [0, 1].map(|rank| {
            let link = |path| Box::new(FakeLink::new(End { network: network.clone(), rank, path }, kind));
            let links = (0..shapes.len()).map(|path| link(path) as Box<dyn Link>).collect();
            let routes = Routes {
                nodes: [0, 1].into(),
                node: rank as u32,
                rails: Rails::one(2),
                network: shapes.len(),
                spares: 0,
            };
            let (policy, clock) = (Policy::new(&Settings::default()), network.clone());
            let clock = Box::new(move || clock.lock().now);
            let wire = Wire::new(links, routes.into(), policy, ledger.open(), [0.into(), 0.into()].into(), clock);
            let (inbox, control) =
                (network.lock().inboxes[rank].clone(), End { network: network.clone(), rank, path: 0 });
            Endpoint::new(rank, wire, inbox, Arc::new(control), timing)
        });
        Self { endpoints, network, ledger, moves_memory: kind == Links::Memory, tick: TICK }
    }

    fn payload(&self, rank: usize, data: &mut Data) -> Payload<'static> {
        // SAFETY: every test keeps its data until the transfers that use them have ended.
        let region = unsafe { data.layout.view_mut(&mut data.words).unwrap().message.region.detach() };
        let paths = if self.moves_memory { self.network.lock().shapes.len() } else { 0 };
        let end = |path| Arc::new(End { network: self.network.clone(), rank, path });
        let key =
            |path| (data.registered >> path & 1 == 1).then(|| end(path).register(region.span(), Access::Write).ok())?;
        Payload { keys: Keys::for_links(0..paths, key), region }
    }

    fn send(&mut self, rank: usize, data: &mut Data) -> Option<(usize, Ticket)> {
        Some((rank, self.send_as(rank, data, Options::default())?))
    }

    fn send_as(&mut self, rank: usize, data: &mut Data, options: Options) -> Option<Ticket> {
        let Payload { region, keys } = self.payload(rank, data);
        self.endpoints[rank].send(1 - rank, (envelope(rank), options), &region, || keys)
    }

    fn receive(&mut self, rank: usize, data: &mut Data, adds: bool) -> (usize, Ticket) {
        (rank, self.receive_as(rank, data, adds, Options::default()))
    }

    fn receive_as(&mut self, rank: usize, data: &mut Data, adds: bool, options: Options) -> Ticket {
        let reducer = || Op::Sum.bind(&crate::View::from(&[0u64][..]).message).unwrap();
        let payload = self.payload(rank, data);
        let fold = adds.then(|| Fold { reducer: reducer(), own: payload.region.clone(), incoming_first: true });
        self.endpoints[rank].receive((envelope(rank), options), || payload, fold, true)
    }

    fn take(&mut self, rank: usize, ticket: Ticket) -> Option<crate::Result<Receipt>> {
        self.endpoints[rank].take(ticket, || finished::NOWHERE).ok()
    }

    fn step(&mut self) {
        self.step_only(0..2);
    }

    fn step_only(&mut self, ranks: std::ops::Range<usize>) {
        for endpoint in &mut self.endpoints[ranks] {
            endpoint.hurry();
            while endpoint.progress().unwrap() {}
        }
        self.network.lock().pass(self.tick);
    }

    /// Steps until these transfers of their ranks have finished, and returns the seconds that that took.
    fn finish(&mut self, transfers: impl IntoIterator<Item = (usize, Ticket)>) -> f64 {
        let (mut left, mut seconds) = (Vec::from_iter(transfers), 0.0);
        while !left.is_empty() {
            assert!(seconds < 30.0, "{} transfers are stuck", left.len());
            self.step();
            left.retain(|&(rank, handle)| self.take(rank, handle).map(Result::unwrap).is_none());
            seconds += TICK.as_secs_f64();
        }
        seconds
    }

    /// Moves so many words from rank 0 to rank 1, with a run length and registration for each. Returns the seconds.
    fn time(&mut self, len: usize, sides: [(usize, bool); 2]) -> f64 {
        let (mut from, mut to) =
            (Data::new(len, sides[0].0, sides[0].1, |at| at), Data::new(len, sides[1].0, sides[1].1, |_| 0));
        let transfers = [Some(self.receive(1, &mut to, false)), self.send(0, &mut from)];
        let seconds = self.finish(transfers.into_iter().flatten());
        assert!(to.words == Data::new(len, sides[1].0, false, |at| at).words);
        seconds
    }
}

fn envelope(rank: usize) -> Envelope {
    Envelope { peer: Some(1 - rank), context: 4, tag: Tag::Is(7), signature: 0 }
}

#[test]
fn messages_of_every_protocol_arrive_whole_and_in_order_on_any_paths() {
    for seed in 0..150 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut shape = || Shape {
            rate: [2e8, 1e9, 5e9][rng.usize(..3)],
            claimed: 1e9,
            delay: TICK * rng.u32(..40),
            queue: [5000, 70_000, 4 << 20][rng.usize(..3)],
        };
        let mut pair = Pair::new(&[shape(), shape(), shape()][..1 + seed as usize % 3], seed % 2 == 0);
        let (mut messages, mut transfers) = (Vec::new(), Vec::new());
        for number in 1..=6 {
            let len = [0, 1, 512, 4 << 10, 8 << 10, 24 << 10, 96 << 10][rng.usize(..7)];
            let (runs, adds) = ([(); 2].map(|()| [1, 512, 2048, len][rng.usize(..4)]), rng.bool());
            let from = Data::new(len, runs[0], rng.bool(), |at| at * number);
            let expected = Data::new(len, runs[1], false, |at| at * number + if adds { 5 } else { 0 });
            messages.push((rng.usize(..2), from, Data::new(len, runs[1], rng.bool(), |_| 5), adds, expected));
        }
        // Sends and receives each keep their order, and either may be ahead.
        let mut started = [0; 2];
        while started != [messages.len(); 2] {
            let side = rng.usize(..2);
            let Some((sender, from, to, adds, _)) = messages.get_mut(started[side]) else { continue };
            transfers.extend(if side == 0 {
                pair.send(*sender, from)
            } else {
                Some(pair.receive(1 - *sender, to, *adds))
            });
            (0..rng.usize(..30)).for_each(|_| pair.step());
            started[side] += 1;
        }
        pair.finish(transfers);
        assert!(messages.iter().all(|(_, _, to, _, expected)| to.words == expected.words), "seed {seed}");
    }
}

#[test]
fn a_path_that_lacks_a_registration_stages_its_share() {
    let len = 96 << 10;
    for runs in [1, 256, 4096, len].into_iter().flat_map(|from| [1, 256, 4096, len].map(|to| [from, to])) {
        for registered in [[1, 3], [3, 1], [2, 1], [0, 2]] {
            let mut pair = Pair::new(&[FAST, FAST], true);
            let mut from = Data { registered: registered[0], ..Data::new(len, runs[0], false, |at| at) };
            let mut to = Data { registered: registered[1], ..Data::new(len, runs[1], false, |_| 0) };
            let transfers = [Some(pair.receive(1, &mut to, false)), pair.send(0, &mut from)];
            pair.finish(transfers.into_iter().flatten());
            assert!(to.words == Data::new(len, runs[1], false, |at| at).words, "runs of {runs:?}, on {registered:?}");
        }
    }
}

#[test]
fn a_long_message_takes_each_path_by_its_real_rate() {
    // A stream, then writes and reads of registered memory, then staging.
    let protocols = [
        (false, [(1 << 21, false); 2]),
        (true, [(512, true), (1 << 21, true)]),
        (true, [(1 << 21, true), (512, true)]),
    ];
    for (moves_memory, sides) in protocols.into_iter().chain([(true, [(1 << 21, false); 2])]) {
        for rates in [&[1e8, 1e8][..], &[1e8, 3e7], &[4e7, 1e8, 1e8], &[1e8, 1e7]] {
            let mut pair = Pair::new(&Vec::from_iter(rates.iter().map(|&rate| Shape { rate, ..FAST })), moves_memory);
            let (seconds, bound) = (pair.time(1 << 21, sides), f64::from(8 << 21) / rates.iter().sum::<f64>());
            assert!(seconds < 1.12 * bound, "{seconds} s against {bound} with {rates:?} and {sides:?}");
            let Counters { staged_bytes, .. } = pair.ledger.total();
            assert_eq!(staged_bytes == 0, sides[0].1);
        }
    }
}

#[test]
fn a_path_that_was_slow_gets_its_share_back() {
    let mut pair = Pair::new(&[FAST, Shape { rate: 1e7, ..FAST }], false);
    pair.time(1 << 20, [(1 << 20, false); 2]);
    pair.network.lock().shapes[1] = FAST;
    let seconds = [(); 2].map(|()| pair.time(1 << 20, [(1 << 20, false); 2]));
    assert!(seconds[1] < 1.1 * f64::from(8 << 20) / 2e8, "{seconds:?}");
}

#[test]
fn a_packet_that_cannot_be_decoded_is_an_error_that_names_its_sender() {
    let mut pair = Pair::new(&[FAST], false);
    let header = crate::transport::Header([99 << 8; 6]);
    assert_eq!(pair.endpoints[0].wire.link((1, 0)).try_send(1, &header, 0, &mut |_| ()), Ok(true));
    pair.network.lock().pass(100 * TICK);
    assert!(pair.endpoints[1].progress().unwrap_err().to_string().contains("rank 0 of the job has sent a packet"));
}

#[test]
fn short_messages_keep_to_the_first_path() {
    for moves_memory in [false, true] {
        let mut pair = Pair::new(&[FAST; 2], moves_memory);
        (0..200).for_each(|_| _ = pair.time(256, [(256, false); 2]));
        assert!(matches!(pair.network.lock().carried()[..], [(400_000..), 0]));
    }
}

#[test]
fn a_window_is_written_and_read_with_no_part_for_its_owner() {
    for (run, is_registered) in [(1, false), (512, true), (4096, true)] {
        let mut pair = Pair::new(&[Shape { queue: 9000, ..FAST }, FAST], true);
        let mut window = Data::new(1 << 16, 2048, true, |_| 0);
        let Payload { region, keys } = pair.payload(1, &mut window);
        let mut sides = [|at| at, |_| 0].map(|value| Data::new(1 << 16, run, is_registered, value));
        for (data, writes) in sides.iter_mut().zip([true, false]) {
            let (payload, key) = (pair.payload(0, data), keys.on(0).unwrap().remote_key());
            let handle = pair.endpoints[0].access(1, writes, payload, Remote { region: region.clone(), key });
            pair.finish([(0, handle)]);
        }
        assert!(sides[0].words == sides[1].words && window.words == Data::new(1 << 16, 2048, false, |at| at).words);
        assert_eq!(pair.endpoints[1].packets_from(0), 0);
    }
}
