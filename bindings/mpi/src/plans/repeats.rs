//! A communicator's latest short calls, ready to be made again. Half the cost of such a call is reading its arguments.
//!
//! Only calls with predefined types and ops are kept, since those handles never come to mean anything else.

use zcoll::Repeated;

use super::plan::{CallState, Plan};
use crate::calls::call::{BufferArgs, Call, Kind, Numbers, Shape};
use crate::calls::mode::{Mode, SETUP};
use crate::data::operand::rooms;
use crate::host::place::Place;
use crate::host::{Host, gpu};

const KEPT: usize = 8;
/// The bytes up to which the saving shows.
const SHORT: usize = 1024;

#[derive(Default)]
struct Repeat {
    /// All but the contents of arrays.
    arguments: [usize; 8],
    /// Of a `v` call, each rank's count and displacement.
    parts: Vec<[Option<i64>; 2]>,
    /// It is made when the same arguments come a second time.
    call: Option<Box<Repeated<'static>>>,
    /// Whether it has been decided if the call is kept.
    is_settled: bool,
}

#[derive(Default)]
pub struct Repeats([Repeat; KEPT]);

/// The counts and displacements, if the call has any that count on this rank.
#[inline(always)]
fn arrays(call: &Call, place: &Place) -> Option<[Numbers; 2]> {
    match (call.send.1, call.receive.1) {
        _ if call.kind != Kind::Allgatherv && call.root as usize != place.rank => None,
        (Shape::Displaced(counts, places, _), _) | (_, Shape::Displaced(counts, places, _)) => Some([counts, places]),
        _ => None,
    }
}

impl Repeats {
    /// The call as it was kept, if it has been made before with the same arguments. Otherwise those are remembered.
    #[inline(always)]
    pub unsafe fn find(
        &mut self,
        host: &'static Host,
        call: &Call,
        place: &Place,
        state: &mut CallState,
    ) -> Option<&mut Repeated<'static>> {
        use Kind::*;
        let side = |(buffer, shape): BufferArgs| match (shape, call.kind) {
            (_, NeighborAllgather | NeighborAlltoall) => None,
            (Shape::Even(count, of), _) => Some([buffer.addr(), count as usize, of]),
            (Shape::Displaced(_, _, of), Gatherv | Scatterv | Allgatherv) => Some([buffer.addr(), 0, of]),
            _ => None,
        };
        let ([a, b, c], [d, e, f], root) = (side(call.send)?, side(call.receive)?, call.root as usize);
        let arguments = [(1 + call.kind as usize) | root << 8, a, b, c, d, e, f, call.op.unwrap_or(0)];
        let entry = &mut self.0[(call.kind as usize + root % KEPT + d / 8) % KEPT];
        // SAFETY: the arrays have an entry for each rank.
        let part = |arrays: [Numbers; 2], rank| unsafe { [arrays[0].get(rank), arrays[1].get(rank)] };
        let is_same = (0..8).fold(0, |odd, at| odd | (arguments[at] ^ entry.arguments[at])) == 0
            && arrays(call, place)
                .is_none_or(|arrays| (0..).zip(&entry.parts).all(|(rank, it)| *it == part(arrays, rank)));
        if !is_same {
            (entry.arguments, entry.call, entry.is_settled) = (arguments, None, false);
            entry.parts.clear();
            if let Some(arrays) = arrays(call, place) {
                entry.parts.extend((0..place.size).map(|rank| part(arrays, rank)));
            }
        } else if !entry.is_settled {
            // SAFETY: the program's promises.
            (entry.call, entry.is_settled) = (unsafe { keep(host, &Call { ..*call }, place, state) }, true);
        }
        // Where there is a GPU, the same address may have come to be another kind of memory.
        entry.call.as_deref_mut().filter(|_| !(gpu::may_have_memory() || zcoll::cuda::is_loaded()))
    }
}

/// Plans a call so that it can be made again, if it is one that is kept.
#[cold]
unsafe fn keep(
    host: &'static Host,
    call: &Call,
    place: &Place,
    CallState { comm, parts }: &mut CallState,
) -> Option<Box<Repeated<'static>>> {
    let rooms = &mut rooms();
    // SAFETY: the program's promises. The call is made again only when the program gives the same buffers.
    unsafe {
        let plan = Plan::new(host, call, place, rooms).ok().filter(is_worth_keeping)?;
        plan.make_in_place(host, parts, |call| comm.keep(call).ok())?.map(Box::new)
    }
}

fn is_worth_keeping(plan: &Plan) -> bool {
    let mut blocks = plan.input.iter().chain([&plan.output]).flat_map(|side| side.blocks());
    SETUP.mode == Mode::On
        && plan.len() <= SHORT
        && plan.reduction.is_none_or(|reduction| reduction.primitive().is_some())
        && blocks.all(|block| block.of.is_some_and(|of| of.is_predefined) || (block.of.is_none() && block.count == 0))
}
