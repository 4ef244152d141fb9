//! The rules of time, with no link. The stepped tests of the endpoint cover the rest.

use super::*;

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
        step(state, 0, word(0, Word::Stop));
        step(state, 0, PathEvent::Closed(vec![Remains::default()]));
        step(state, 0, word(1, Word::Counts { counts: [0; MOST_PATHS], has_replay: true }));
        let verdict = (0..200).find_map(|beat| {
            let actions = step(state, beat, word(1, Word::Trying { troubles, is_crowded: false }));
            actions.into_iter().find_map(|it| if let Action::GiveUp(why) = it { Some((beat, why)) } else { None })
        });
        let causes = vec!["a long packet does not get through".into()];
        assert_eq!(verdict, Some((101, Hopeless::NoPath { causes, is_at_fault })));
    }
}
