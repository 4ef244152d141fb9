//! The rules of time, with no link. The stepped tests of the endpoint cover the rest.

use std::collections::VecDeque;

use super::*;
use crate::transport::Resends;

const TIMING: Timing = Timing { beat: Duration::from_millis(10), limit: Duration::from_secs(1) };

fn step(state: &mut FailoverState, beats: u32, event: PathEvent) -> Vec<Action> {
    let (now, actions) = (beats * TIMING.beat, SmallVec::new());
    let mut step = Step { now, timing: TIMING, is_lower: true, is_crowded: false, troubles: 1, suspected: 0, actions };
    state.step(event, &mut step);
    step.actions.into_vec()
}

fn word(epoch: u32, word: Word) -> PathEvent {
    PathEvent::Word { epoch, word }
}

#[test]
fn a_stalled_path_is_given_up_only_once_the_peer_is_known_to_poll() {
    let state = &mut FailoverState::new(1, 1, 0);
    let stall = || PathEvent::Beat(Sample { number: 1, headways: [Some(7); MOST_PATHS], ..Sample::default() });
    let actions = Vec::from_iter((0..1000).flat_map(|beat| step(state, beat, stall())));
    assert_eq!(actions.iter().filter(|it| matches!(it, Action::Tell { word: Word::Doubt, .. })).count(), 1);
    assert!(!state.is_stopping());

    step(state, 1000, word(0, Word::Polling { suspected: 0 }));
    let silenced = (1000..1010).find(|&beat| step(state, beat, stall()).iter().any(|it| matches!(it, Action::Silence)));
    assert_eq!(silenced, Some(1002));
}

#[test]
fn the_end_with_more_trouble_is_at_fault_when_no_path_comes_up() {
    for (troubles, is_at_fault) in [(0, true), (1, false)] {
        let state = &mut FailoverState::new(1, 1, 0);
        step(state, 0, word(0, Word::Stop { strikes: [0; MOST_PATHS] }));
        step(state, 0, PathEvent::Closed(vec![Remains::default()]));
        step(state, 0, word(1, Word::Counts { counts: [0; MOST_PATHS], has_replay: true }));
        let verdict = (0..200).find_map(|beat| {
            let actions = step(state, beat, word(1, Word::Trying { troubles, is_crowded: false }));
            actions.into_iter().find_map(|it| if let Action::GiveUp(why) = it { Some((beat, why)) } else { None })
        });
        assert_eq!(verdict, Some((101, Hopeless::NoPath { causes: vec![None], is_at_fault })));
    }
}

/// Plays the higher rank of two paths, of which the first loses so many of each hundred packets until beat 2,000.
/// Returns the beats at which that path is called, and those at which it comes up.
fn lossy_path(percents: [u32; 2]) -> [Vec<u32>; 2] {
    let (state, mut calls, mut returns) = (&mut FailoverState::new(2, 2, 0), Vec::new(), Vec::new());
    for beat in 1..5000 {
        let mut sample = Sample { number: beat, packets: beat.into(), ..Sample::default() };
        for path in (0..2).filter(|&path| state.has_connection(path)) {
            sample.resends[path] = Resends { sent: 100, lost: if beat < 2000 { percents[path] } else { 0 } };
        }
        let mut events = VecDeque::from([PathEvent::Beat(sample), PathEvent::Wanted, PathEvent::Turn]);
        while let Some(event) = events.pop_front() {
            for action in step(state, beat, event) {
                let echo = |path, packet| PathEvent::Packet { path, packet, part: Vec::new() };
                match action {
                    Action::Tell { epoch, word: said @ (Word::Stop { .. } | Word::Counts { .. }) } => {
                        events.push_back(word(epoch, said))
                    }
                    Action::Close => events.push_front(PathEvent::Closed(vec![Remains::default(), Remains::default()])),
                    Action::Connect { path: 0, .. } => calls.push(beat),
                    Action::Use { path: 0 } => returns.push(beat),
                    Action::SendReplay { path, .. } => {
                        events.push_front(PathEvent::ReplaySent { end: 0 });
                        events.extend([echo(path, PathPacket::Replay { len: 0 }), PathEvent::Turn]);
                    }
                    Action::Send { path, packet } => {
                        events.push_front(PathEvent::Sent { path, packet });
                        events.extend([echo(path, packet), PathEvent::Turn]);
                    }
                    Action::Tell { epoch, word: said @ Word::Trying { .. } } => events.push_back(word(epoch, said)),
                    _ => {}
                }
            }
        }
    }
    [calls, returns]
}

#[test]
fn a_path_that_loses_packets_is_left_and_tried_ever_more_rarely_until_it_is_sound() {
    for percent in [3, 20] {
        let [calls, returns] = lossy_path([percent, 0]);
        let pauses = Vec::from_iter(calls.windows(2).map(|pair| pair[1] - pair[0]));
        assert!(calls[0] < 40 && pauses[..4].is_sorted_by(|a, b| 2 * *a <= b + 2), "{calls:?}");
        assert!((2000..2700).contains(&returns[0]), "{returns:?}");
    }
    // Where all paths lose alike, or lose little, none is better than another.
    assert_eq!([lossy_path([5, 5]), lossy_path([1, 0])], [[[0u32; 0]; 2]; 2]);
}
