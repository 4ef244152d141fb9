//! Streams in a random order of events, on a fabric that loses, repeats and reorders packets.

use std::collections::VecDeque;

use fastrand::Rng;

use super::stream::{HEADER, Stream, Word};

const PACKETS: u64 = 200;

/// Runs bcasts of one packet each from random roots, and returns at which packet each leader has ended.
fn run(seed: u64, loss: f64) -> Vec<u64> {
    let mut rng = Rng::with_seed(seed);
    let (size, depth) = (rng.usize(2..24), rng.usize(4..24));
    let roots = Vec::from_iter((0..PACKETS).map(|_| rng.usize(..size)));
    let mut streams = Vec::from_iter((0..size).map(|place| Stream::new(7, place, size, depth)));
    let (mut flying, mut lines) = (vec![Vec::<Vec<u8>>::new(); size], vec![VecDeque::<(usize, Word)>::new(); size]);
    for _ in 0..2_000_000 {
        let place = rng.usize(..size);
        let (stream, next) = (&streams[place], streams[place].next);
        let (is_over, helper) =
            (next == PACKETS || stream.has_stopped(), |root| ((place + size - root) % size / 2 + root) % size);
        let stream = &mut streams[place];
        match rng.u8(..4) {
            0 if !flying[place].is_empty() => {
                let which = rng.usize(..flying[place].len());
                stream.take_packet(&flying[place].swap_remove(which), false)
            }
            1 => lines[place].pop_front().into_iter().for_each(|(from, word)| stream.hear(from, word)),
            2 if is_over => stream.close(),
            2 if stream.has_room() && roots[next as usize] == place => {
                let packet = stream.make_next((0, 0), 8, |room| room.copy_from_slice(&next.to_ne_bytes()));
                for queue in &mut flying {
                    queue.extend(vec![
                        packet.to_vec();
                        if rng.f64() < loss { 0 } else { 1 + usize::from(rng.u8(..9) == 0) }
                    ]);
                }
                stream.next += 1;
            }
            2 if stream.has_room() => match stream.packet(next) {
                Some(packet) => {
                    assert_eq!(packet[HEADER..], next.to_ne_bytes());
                    stream.next += 1;
                }
                None => stream.ask(helper(roots[next as usize]), next + 1, !flying[place].is_empty() || rng.bool()),
            },
            _ => {
                stream.plan_words();
                stream.outbox.drain(..).for_each(|(to, word)| lines[to].push_back((place, word)));
            }
        }
        if streams.iter().all(|stream| stream.is_closed && !stream.is_needed()) {
            return streams.iter().map(|stream| stream.next).collect();
        }
    }
    panic!("seed {seed} hangs");
}

#[test]
fn every_leader_gets_every_packet_and_may_then_go() {
    for seed in 0..60 {
        assert!(run(seed, [0.0, 0.05, 0.3][seed as usize % 3]).iter().all(|&end| end == PACKETS), "seed {seed}");
    }
}

#[test]
fn on_a_fabric_that_forwards_nothing_all_leaders_stop_at_one_call() {
    for seed in 0..40 {
        let ends = run(seed, 1.0);
        assert!(ends.iter().all(|&end| end == ends[0] && end < PACKETS), "seed {seed}: {ends:?}");
    }
}
