//! A case on windows: every one-sided operation, between layouts that differ on the two sides.

use fastrand::Rng;
use zcoll::{Buffer, Comm, Lock, Op, Result, Target};

use super::case::Fault;
use super::side::CheckedBuffer;
use super::values::{Rule, Values, mix};

pub fn run(comm: &mut Comm, seed: u64, number: usize) -> Result<Option<Fault>> {
    Ok(typed(comm, seed, number)?.or(single(comm, number % comm.size())?))
}

/// Each window has two layouts. The first is put to by one rank, and the root's second is accumulated into by all.
fn typed(comm: &mut Comm, seed: u64, number: usize) -> Result<Option<Fault>> {
    let (rank, size, mut shared) = (comm.rank(), comm.size(), Rng::with_seed(mix(seed, number, 0)));
    let class = number % 5;
    let values = std::iter::repeat_with(|| Values::random(&mut shared, size, true, matches!(class, 1 | 4)))
        .find(|values| values.rule != Rule::Compose)
        .expect("the draws never end");
    let count = [shared.usize(..20), 1 << 15, 1 << 13, 1500, 1 << 15][class] / size.div_ceil(16).next_power_of_two();
    let (root, shift) = (shared.usize(..size), shared.usize(..size));
    let (to, from) = ((rank + shift) % size, (rank + size - shift) % size);
    let side = |salt: usize, blocks: usize| {
        let mut rng = Rng::with_seed(mix(seed, number, 1 + salt));
        let bytes: [usize; 2] = if class == 1 || (class == 4 && rng.bool()) { [16 << 10, 64 << 10] } else { [1, 256] };
        CheckedBuffer::random(
            &mut rng,
            values.element,
            &vec![count; blocks],
            bytes.map(|bytes| bytes.div_ceil(values.size)),
        )
    };
    let (mut own, theirs, roots) = (side(rank, 2)?, side(to, 2)?, side(root, 2)?);
    let (mut input, mut output) = (side(size + rank, 1)?, side(2 * size + rank, 2)?);
    let stream = |ranks| values.stream(ranks, 0..count);
    input.write(0, &stream(rank..rank + 1));
    own.write(count, &stream(0..1));

    let (mut window, mut got) = (comm.window(Buffer::from_slice(&own.bytes)?)?, output.bytes.clone());
    let (next, sum) = (Target::new(to, 0).with(&theirs.types[0]), Target::new(root, 0).with(&roots.types[1]));
    let data = input.types[0].view(&input.bytes)?;
    window.put(&data, next)?;
    if rank > 0 {
        window.accumulate(&data, sum, values.op())?;
    }
    window.fence()?;
    window.get_accumulate(&data, output.types[1].view_mut(&mut got)?, sum, Op::NoOp)?;
    let room = output.types[0].view_mut(&mut got)?;
    zcoll::scope(|scope| scope.get(&mut window, room, next).map(drop))?;
    let memory = window.into_buffer()?;

    output.write(0, &[stream(rank..rank + 1), stream(0..size)].concat());
    own.write(0, &[stream(from..from + 1), stream(0..if rank == root { size } else { 1 })].concat());
    let sides = [("the data that it got", &output, &got[..], to), ("its window", &own, &memory, from)];
    Ok(sides.into_iter().find_map(|(place, side, found, peer)| {
        let (byte, element) = side.first_difference(found)?;
        let kind = if element.is_some() { "an element" } else { "a gap" };
        let what = format!(
            "a window of {count} {} with {:?}: byte {byte} of {place}, in {kind}, is wrong",
            values.element.text, values.rule
        );
        Some(Fault { what, source: element.filter(|&element| element < count).map(|_| peer) })
    }))
}

/// Every rank adds 1 to each of three counters: by a fetch, by a swap, and under a lock.
fn single(comm: &mut Comm, root: usize) -> Result<Option<Fault>> {
    let (mut window, at) = (comm.window(Buffer::<usize>::zeroed(3)?)?, |index| Target::new(root, index));
    let (ticket, mut tickets) = (window.fetch_and_op(1, at(0), Op::Sum)?, vec![0; comm.size()]);
    let mut seen = 0;
    while let found = window.compare_and_swap(seen, seen + 1, at(1))?
        && found != seen
    {
        seen = found;
    }
    window.lock(root, Lock::Exclusive)?;
    window.get(&mut seen, at(2))?;
    window.put(&(seen + 1), at(2))?;
    window.unlock(root)?;

    let mut counters = [0usize; 3];
    comm.allgather(&ticket, &mut tickets)?;
    window.lock(root, Lock::Shared)?;
    window.get(&mut counters, at(0))?;
    window.unlock(root)?;
    window.fence()?;
    tickets.sort_unstable();
    let is_right = counters == [comm.size(); 3] && tickets.iter().copied().eq(0..comm.size());
    Ok((!is_right).then(|| Fault {
        what: format!("a window's counters are {counters:?}, after tickets {tickets:?}"),
        source: Some(root),
    }))
}
