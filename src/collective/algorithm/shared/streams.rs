//! For parts of any size. Each member that sends posts a stream of its parts, the next member's first, and at
//! the head of it a table of where each lies. So at any time a member reads from one other.
//!
//! Cost: one round, and n with the tables.

use super::*;
use crate::collective::algorithm::local::check_part;

/// An entry has a part's start in the stream, its length and its fingerprint. The sender's own has the stream's length.
const ENTRY: usize = 24;

#[inline]
pub fn cost(_: &Case) -> f64 {
    1.0
}

/// The parts that this member sends, each with its receiver and its start in the stream.
fn parts<'a>(work: &'a Work, head: usize) -> impl Iterator<Item = (usize, usize, Data)> + 'a {
    let all = work.others().filter_map(|member| Some((member, work.outgoing(member)?)));
    all.scan(head, |end, (member, part)| Some((member, std::mem::replace(end, *end + part.len), part)))
}

/// Posts a stretch of this member's stream, which has `total` bytes.
fn post(board: &mut impl Shared, work: &Work, round: u64, stretch: Range<usize>, [head, total]: [usize; 2]) {
    let words =
        |member: usize, entry: [u64; 3]| (0..3).map(move |nth| (member * ENTRY + 8 * nth, Piece::Word(entry[nth])));
    let entries = parts(work, head)
        .flat_map(|(member, at, part)| words(member, [at as u64, part.len as u64, work.call.fingerprint(part)]));
    let table =
        entries.chain(words(work.place, [0, total as u64, 0])).take(if stretch.start == 0 { usize::MAX } else { 0 });
    let pieces = parts(work, head).filter_map(|(_, at, part)| {
        let range = Some(overlap(&(at..at + part.len), &stretch)).filter(|range| !range.is_empty())?;
        Some((range.start - stretch.start, Piece::Data(part.slice(range.start - at..range.end - at))))
    });
    board.post_pieces(round, stretch.len(), table.chain(pieces));
}

pub async fn run(board: &mut impl Shared, work: &Work<'_>) -> Result<()> {
    let (&Work { place, root, task, call, .. }, first) = (work, board.first_round());
    let sends = |member| if task == Task::Gatherv { member != root } else { task != Task::Scatterv || member == root };
    let head = (work.size() * ENTRY).next_multiple_of(64);
    let total = if sends(place) { head + parts(work, head).map(|part| part.2.len).sum::<usize>() } else { 0 };
    // The first chunk is one slot, since the members cannot yet agree on more.
    let opening = call.terms.slot.max(head);
    if sends(place) {
        board.room(first, total.min(opening)).await?;
        post(board, work, first, 0..total.min(opening), [head, total]);
    }
    let (own, mut copied) = (work.incoming(place).zip(work.outgoing(place)), 0);
    let mut next_own = |len: usize| {
        let (to, from) = own.filter(|own| copied < own.0.len)?;
        let range = copied..to.len.min(copied.saturating_add(len));
        copied = range.end;
        Some((to.slice(range.clone()), from.slice(range)))
    };
    next_own(opening).into_iter().for_each(|(to, from)| board.copy(to, from));

    let mut longest = total;
    for member in work.others() {
        if sends(member) {
            board.fetch(member, first).await?;
            longest = longest.max(board.word(member, member * ENTRY + 8)? as usize);
            if let Some(room) = work.incoming(member) {
                let [start, len, fingerprint] = [0, 8, 16].map(|at| board.word(member, place * ENTRY + at));
                check_part(call, member, [len?, fingerprint?], room)?;
                board.note(member, start? as usize);
            }
        }
    }
    let step = call.terms.chunk(longest);
    let chunk =
        |index: usize| if index == 0 { 0..opening } else { opening + (index - 1) * step..opening + index * step };
    for index in 0..=longest.saturating_sub(opening).div_ceil(step) {
        let (round, next) = (first + index as u64, overlap(&chunk(index + 1), &(0..total)));
        if !next.is_empty() {
            board.room(round + 1, next.len()).await?;
            post(board, work, round + 1, next, [head, total]);
        }
        next_own(step).into_iter().for_each(|(to, from)| board.copy(to, from));
        for member in work.others() {
            let (Some(room), start) = (work.incoming(member), board.noted(member)) else { continue };
            let part = overlap(&(start..start + room.len), &chunk(index));
            if !part.is_empty() {
                if index > 0 {
                    board.fetch(member, round).await?;
                }
                board.skip(member, part.start - chunk(index).start);
                board.take(room.slice(part.start - start..part.end - start), member)?;
            }
        }
        board.release(round + 1);
    }
    next_own(usize::MAX).into_iter().for_each(|(to, from)| board.copy(to, from));
    Ok(())
}
