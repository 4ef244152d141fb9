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

/// Posts a stretch of this member's stream, in which the parts start at `head`.
fn post(board: &mut impl Shared, work: &Work, round: u64, stretch: Range<usize>, head: usize) {
    board.post_pieces(round, stretch.len(), |put| {
        let mut at = head;
        for member in work.others() {
            let Some(part) = work.outgoing(member) else { continue };
            if stretch.start == 0 {
                put(member * ENTRY, Piece::Words([at as u64, part.len as u64, work.call.fingerprint(part)]));
            }
            let range = overlap(&(at..at + part.len), &stretch);
            if !range.is_empty() {
                put(range.start - stretch.start, Piece::Data(part.slice(range.start - at..range.end - at)));
            }
            at += part.len;
        }
        if stretch.start == 0 {
            put(work.place * ENTRY, Piece::Words([0, at as u64, 0]));
        }
    });
}

/// Copies what lies in a stretch of a member's stream of its part for this one, which starts at `start`.
#[inline(always)]
fn take(board: &mut impl Shared, member: usize, stretch: Range<usize>, start: usize, room: Data) -> Result<()> {
    let part = overlap(&(start..start + room.len), &stretch);
    if part.is_empty() {
        return Ok(());
    }
    board.skip(member, part.start - stretch.start);
    board.take(room.slice(part.start - start..part.end - start), member)
}

pub async fn run(board: &mut impl Shared, work: &Work<'_>) -> Result<()> {
    let (&Work { place, root, task, call, .. }, first) = (work, board.first_round());
    let sends = |member| if task == Task::Gatherv { member != root } else { task != Task::Scatterv || member == root };
    let (head, own) = ((work.size() * ENTRY).next_multiple_of(64), work.incoming(place).zip(work.outgoing(place)));
    let own_len = own.map_or(0, |own| own.0.len);
    let total = if sends(place) { head + work.input.len - own_len } else { 0 };
    // The first chunk is one slot, since the members cannot yet agree on more.
    let opening = call.terms.slot.max(head);
    if sends(place) {
        board.room(first, total.min(opening)).await?;
        post(board, work, first, 0..total.min(opening), head);
    }
    if let Some((to, from)) = own {
        board.copy(to.slice(0..own_len.min(opening)), from.slice(0..own_len.min(opening)));
    }
    let mut longest = total;
    for member in work.others().filter(|&member| sends(member)) {
        board.fetch(member, first).await?;
        longest = longest.max(board.words(member, member * ENTRY)?[1] as usize);
        if let Some(room) = work.incoming(member) {
            let [start, len, fingerprint] = board.words(member, place * ENTRY)?;
            check_part(call, member, [len, fingerprint], room)?;
            board.note(member, start as usize);
            take(board, member, 0..opening, start as usize, room)?;
        }
    }
    board.release(first + 1);

    let rest = Pieces::new(longest.saturating_sub(opening), call.terms.chunk(longest), 1);
    let (chunk, mut copied) = (|index| opening + rest.get(index).start..opening + rest.get(index).end, opening);
    for step in (0..=rest.count()).take_while(|_| rest.len > 0) {
        let (round, next) = (first + step as u64, overlap(&chunk(step), &(0..total)));
        if !next.is_empty() {
            board.room(round + 1, next.len()).await?;
            post(board, work, round + 1, next, head);
        }
        // This member's own part goes along while the others write.
        if let Some((to, from)) = own.filter(|_| copied < own_len) {
            let range = copied..own_len.min(copied + rest.piece);
            board.copy(to.slice(range.clone()), from.slice(range.clone()));
            copied = range.end;
        }
        let Some(stretch) = step.checked_sub(1).map(chunk) else { continue };
        for member in work.others() {
            let (Some(room), start) = (work.incoming(member), board.noted(member)) else { continue };
            if !overlap(&(start..start + room.len), &stretch).is_empty() {
                board.fetch(member, round).await?;
                take(board, member, stretch.clone(), start, room)?;
            }
        }
        board.release(round + 1);
    }
    if let Some((to, from)) = own.filter(|_| copied < own_len) {
        board.copy(to.slice(copied..own_len), from.slice(copied..own_len));
    }
    Ok(())
}
