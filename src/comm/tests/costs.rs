//! What calls cost on verbs, counted on the mock, where they cannot be timed. `scripts/count-verbs` prints it.

use super::*;
use crate::transport::verbs::mock::Posted;

const MIB: usize = 1 << 20;

/// What is posted during `work`, once a first run of it has made connections and registered buffers.
fn posted<T>(
    size: usize,
    make: impl Fn() -> T + Sync,
    work: impl Fn(&mut Comm, &mut T) + Sync,
) -> (Vec<Posted>, Vec<Counters>) {
    let (setup, in_step) = (Setup::verbs(Config::ROCE), Barrier::new(size));
    let spans = setup.run(size, |mut comm| {
        let mut data = make();
        let [_, counted] = [(); 2].map(|()| {
            in_step.wait();
            let before = (setup.fabric().posted().len(), comm.counters());
            in_step.wait();
            work(&mut comm, &mut data);
            let counters = comm.counters() - before.1;
            in_step.wait();
            (before.0..setup.fabric().posted().len(), counters)
        });
        in_step.wait();
        counted
    });
    (setup.fabric().posted()[spans[0].0.clone()].to_vec(), spans.into_iter().map(|span| span.1).collect())
}

#[test]
fn counts_for_each_mib() {
    // A layout, whether it is in a `Buffer`, and the most doorbells for each MiB.
    let cases = [
        ("contiguous(1048576,f64)", true, 1.0),
        ("contiguous(1048576,f64)", false, 1.0),
        ("vector(256,4096,8192,f64)", true, 4.0),
        ("vector(4096,256,384,f64)", true, 10.0),
        ("vector(1048576,1,2,f64)", true, 10.0),
    ];
    println!(
        "| Layout on both sides | Memory | Doorbells | Work requests | Completions | Registrations | MiB copied |"
    );
    for (text, in_heap, most) in cases {
        let (datatype, bytes) = (layout(text), layout(text).true_extent() as usize);
        let make = || (Buffer::<u8>::zeroed(bytes).unwrap(), vec![0u8; bytes]);
        let (posted, ranks) = posted(2, make, |comm, (heap, private)| {
            let data: &mut [u8] = if in_heap { heap } else { private };
            comm.bcast(datatype.view_mut(data).unwrap(), 0).unwrap();
        });
        let count = |wanted: fn(&Posted) -> bool| posted.iter().filter(|each| wanted(each)).count();
        let completions = count(|each| each.is_signalled) + count(|each| each.is_received);
        let total = |counter: fn(&Counters) -> u64| ranks.iter().map(counter).sum::<u64>() as usize;
        let counts = [
            count(|each| each.rings_doorbell),
            posted.len(),
            completions,
            total(|all| all.registrations),
            total(|all| all.staged_bytes) / MIB,
        ];
        let each = counts.map(|count| count as f64 / (datatype.size() / MIB) as f64);
        let memory = if in_heap { "`Buffer`" } else { "slice" };
        println!("| `{text}` | {memory} | {} |", each.map(|count| format!("{count:.1}")).join(" | "));
        assert!(each[0] <= most && counts[3] == 0, "{text}: {each:?}");
    }
}

const SENDS: usize = 100;
const ENTRIES: usize = 1500;

/// Callgrind counts the instructions within these two, but for the mock's own.
#[inline(never)]
fn counted_send(comm: &mut Comm) -> Result<()> {
    comm.send(&1u64, 1, 0)
}

#[inline(never)]
fn counted_gather<'a, 'env>(
    scope: &'a Scope<'env>,
    window: &mut Window<u8>,
    room: ViewMut<'env>,
) -> Result<Started<'a>> {
    scope.get(window, room, Target::new(1, 0))
}

#[test]
fn a_small_send_and_a_long_list_are_posted_within_their_calls() {
    let (runs, setup) = (layout(&format!("vector({ENTRIES},2048,2560,u8)")), Setup::verbs(Config::ROCE));
    setup.run(2, |mut comm| {
        let (mut window, mut room) =
            (comm.window(Buffer::zeroed(runs.size()).unwrap()).unwrap(), Buffer::<u8>::zeroed(ENTRIES * 2560).unwrap());
        window.get(runs.view_mut(&mut room).unwrap(), Target::new(1, 0)).unwrap();
        for _ in 0..SENDS {
            if comm.rank() == 0 { counted_send(&mut comm) } else { comm.recv(&mut 0u64, 0, 0).map(drop) }.unwrap();
            comm.barrier().unwrap();
        }
        if comm.rank() == 0 {
            let (before, view) = (comm.counters(), runs.view_mut(&mut room).unwrap());
            let posted =
                scope(|scope| counted_gather(scope, &mut window, view).map(|_| comm.counters() - before)).unwrap();
            assert_eq!((posted.entries, posted.work_requests), (ENTRIES as u64, ENTRIES as u64 / 30));
        }
        window.fence().unwrap();
    });
    println!("counted_send {SENDS}\ncounted_gather {ENTRIES}");
}

#[test]
fn on_eight_nodes_long_calls_send_no_more_than_their_bound_and_pieces_take_no_round_trip() {
    type Collective = fn(&mut Comm, &mut Vec<u64>);
    let calls: [(Collective, f64); 2] =
        [(|comm, data| comm.bcast(data, 3).unwrap(), 1.0), (|comm, data| comm.allreduce(data, Op::Sum).unwrap(), 1.75)];
    for (call, bound) in calls {
        let (posted, _) = posted(8, || vec![1; MIB / 8], call);
        for device in 0..8 {
            let own = Vec::from_iter(posted.iter().filter(|each| each.device == device));
            let bytes: usize = own.iter().flat_map(|each| &each.entries).map(|entry| entry.len()).sum();
            // All that carries no payload returns credits, which do for several pieces.
            let answers = own.iter().filter(|each| each.is_inline).count();
            // Headers add about one byte in a hundred.
            assert!(bytes as f64 <= 1.015 * bound * MIB as f64 && answers <= 20, "{bytes} bytes and {answers} answers");
        }
    }
}
