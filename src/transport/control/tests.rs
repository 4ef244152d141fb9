//! Two ranks that take each other for distant hosts, on loopback.

use std::net::Ipv4Addr;
use std::sync::mpsc::{Receiver, channel};

use super::*;

const LONG: Duration = Duration::from_secs(20);

fn pair() -> [(Arc<Control>, Thread, Receiver<Event>); 2] {
    let listeners = [(); 2].map(|()| net::listen_on(Ipv4Addr::LOCALHOST.into(), None).unwrap());
    let (ports, mut ranks) = (listeners.each_ref().map(|each| each.1.port()), 0..);
    listeners.map(|(listener, _)| {
        let (rank, ip) = (ranks.next().unwrap(), Ipv4Addr::LOCALHOST.to_ipv6_mapped().octets());
        let addresses =
            (0..2).map(|other| Address { is_local: other == rank, ip, port: ports[other], pid: 0 }).collect();
        let hosts = Hosts { firsts: [0, 1].into(), names: [(0, "a".into()), (1, "b".into())].into() };
        let (control, (report, events)) =
            (Control::new(rank, Key([7; 16]), addresses, hosts, LONG).unwrap(), channel());
        let thread = Thread::start(control.clone(), vec![listener], false, move |event| drop(report.send(event)));
        (control, thread.unwrap(), events)
    })
}

fn next_number(events: &Receiver<Event>) -> Result<u64, Fate> {
    match events.recv_timeout(LONG).unwrap() {
        Event::Notice { notice, .. } => Ok(notice.context),
        Event::Gone { fate, .. } => Err(fate),
        _ => next_number(events),
    }
}

#[test]
fn notices_arrive_once_and_in_order_while_connections_break() {
    let (ranks, mut rng) = (pair(), fastrand::Rng::with_seed(1));
    for round in 0..40 {
        let (numbers, fatal) = (100 * round..100 * (round + 1), rng.u64(..100));
        for number in numbers.clone() {
            ranks
                .iter()
                .for_each(|(control, ..)| control.send(1 - control.rank, Notice::new(Subject::Alive, number, ())));
            (number % 100 == fatal).then(|| ranks[rng.usize(..2)].0.break_connections());
        }
        assert!(ranks.iter().all(|(.., events)| numbers.clone().all(|number| next_number(events) == Ok(number))));
    }
}

#[test]
fn an_exit_is_told_from_a_death_even_if_the_connection_has_just_broken() {
    for (round, fate) in [Fate::Exited, Fate::Died].into_iter().cycle().take(40).enumerate() {
        let mut ranks = pair();
        ranks.rotate_left(round / 2 % 2);
        let [(leaver, thread, echoes), (stayer, _running, events)] = ranks;
        // By then the ranks have their lifelines.
        for number in 0..5 {
            leaver.send(stayer.rank, Notice::new(Subject::Alive, number, ()));
            assert_eq!(next_number(&events), Ok(number));
            stayer.send(leaver.rank, Notice::new(Subject::Alive, number, ()));
            assert_eq!(next_number(&echoes), Ok(number));
        }
        if fate == Fate::Died {
            leaver.crash()
        } else {
            leaver.break_connections()
        }
        drop(thread);
        assert_eq!(next_number(&events), Err(fate));
    }
}

#[test]
fn a_rank_that_has_been_given_up_is_told_so_and_not_heard() {
    let [(judge, _judging, heard), (outcast, _running, told)] = pair();
    judge.give_up(1, 1, "a test");
    let fate = Fate::GivenUp(Cause::NoPath { by: 0, peer: 1, why: "a test".into() });
    assert_eq!([next_number(&heard), next_number(&told)], [Err(fate.clone()), Err(fate)]);
    outcast.send(0, Notice::bare(Subject::Alive));
    assert!(heard.recv_timeout(Duration::from_millis(50)).is_err());
}
