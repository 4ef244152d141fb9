//! For parts of any size. Each member that sends posts a stream of its parts, the next member's first, and at
//! the head of it a table of where each ends. So at any time a member reads from one other. The first round is a
//! plain function, like that of `single_round`, and is all that short parts need.
//!
//! Cost: one round, and n with the tables.

use super::*;
use crate::collective::algorithm::local::check_part;
use crate::collective::medium::ENTRY;

#[inline]
pub fn cost(_: &Case) -> f64 {
    1.0
}

/// What all members know of the streams.
struct Form {
    /// A table has an entry for each part: where it ends after the head, and its fingerprint.
    entries: usize,
    /// The first chunk is one slot, since the members cannot yet agree on more.
    opening: usize,
}

impl Form {
    #[inline]
    fn of(work: &Work) -> Self {
        let entries = if work.task == Duty::Gatherv { 1 } else { work.size() - 1 };
        Self { entries, opening: work.call.terms.slot.max((entries * ENTRY).next_multiple_of(64)) }
    }

    /// Where the parts start in a stream that has `len` bytes of them. Short ones share the table's line.
    #[inline]
    fn head(&self, len: usize) -> usize {
        if len < 256 { self.entries * ENTRY } else { (self.entries * ENTRY).next_multiple_of(64) }
    }
}

#[inline]
fn sends(work: &Work, member: usize) -> bool {
    if work.task == Duty::Gatherv { member != work.root } else { work.task != Duty::Scatterv || member == work.root }
}

/// This member's part for itself, as its room and its data, and where its parts for the others lie in its stream.
#[inline(always)]
fn own_parts(work: &Work, form: &Form) -> (Option<(Data, Data)>, Range<usize>) {
    let own = work.incoming(work.place).zip(work.outgoing(work.place));
    let len = sends(work, work.place).then(|| work.input.len - own.map_or(0, |own| own.0.len));
    (own, len.map_or(0..0, |len| form.head(len)..form.head(len) + len))
}

/// Posts a stretch of this member's stream, in which the parts start at `head`.
#[inline(always)]
fn post(board: &mut impl Shared, work: &Work, round: u64, stretch: Range<usize>, head: usize) {
    board.post_pieces(
        round,
        stretch.len(),
        #[inline(always)]
        |put| {
            let (mut at, mut entry) = (head, 0);
            for member in work.others() {
                let Some(part) = work.outgoing(member) else { continue };
                let range = overlap(&(at..at + part.len), &stretch);
                if !range.is_empty() {
                    put(range.start - stretch.start, Piece::Data(part.slice(range.start - at..range.end - at)));
                }
                at += part.len;
                if stretch.start == 0 {
                    put(entry, Piece::Words([(at - head) as u64, work.call.fingerprint(part)]));
                    entry += ENTRY;
                }
            }
        },
    );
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

/// Goes as far in the first round as it can without waiting, and returns how far that is unless it has finished.
#[inline(always)]
pub fn attempt(board: &mut impl Shared, work: &Work, progress: Progress) -> Result<Option<Progress>> {
    let (place, round, form) = (work.place, board.first_round(), Form::of(work));
    let ((own, parts), opening) = (own_parts(work, &form), form.opening);
    let first = if let Progress::Posted(fetched) = progress {
        fetched + 1
    } else {
        if sends(work, place) {
            if matches!(progress, Progress::Nothing) && !board.claim(round, parts.end.min(opening))? {
                return Ok(Some(Progress::Claimed));
            }
            post(board, work, round, 0..parts.end.min(opening), parts.start);
        }
        if let Some((to, from)) = own {
            board.copy(to.slice(0..to.len.min(opening)), from.slice(0..to.len.min(opening)));
        }
        0
    };
    for member in first..work.size() {
        if member != place && sends(work, member) && !board.look(member, round) {
            return Ok(Some(Progress::Posted(member)));
        }
    }
    let mut longest = parts.end;
    for member in work.others() {
        if !sends(work, member) {
            continue;
        }
        let len = board.words(member, (form.entries - 1) * ENTRY)?[0] as usize;
        longest = longest.max(form.head(len) + len);
        if let Some(room) = work.incoming(member) {
            let ahead = if place > member { place - member } else { place + work.size() - member };
            let nth = if work.task == Duty::Gatherv { 0 } else { ahead - 1 };
            let start = if nth == 0 { 0 } else { board.words(member, (nth - 1) * ENTRY)?[0] };
            let [end, fingerprint] = board.words(member, nth * ENTRY)?;
            check_part(work.call, member, [end - start, fingerprint], room)?;
            board.note(member, form.head(len) + start as usize);
            take(board, member, 0..opening, form.head(len) + start as usize, room)?;
        }
    }
    board.release(round + 1);
    Ok((longest.max(own.map_or(0, |own| own.0.len)) > opening).then_some(Progress::Opened(longest)))
}

pub fn run(board: &mut impl Shared, work: &Work<'_>) -> impl Future<Output = Result<()>> {
    resume(board, work, Some(Progress::Nothing))
}

/// Goes on from an attempt that has had to stop.
pub async fn resume(board: &mut impl Shared, work: &Work<'_>, mut stopped: Option<Progress>) -> Result<()> {
    let longest = loop {
        match stopped {
            None => return Ok(()),
            Some(Progress::Opened(longest)) => break longest,
            Some(progress) => {
                progress.wait(board).await?;
                stopped = attempt(board, work, progress)?;
            }
        }
    };
    let (call, first, form) = (work.call, board.first_round() - 1, Form::of(work));
    let ((own, Range { start: head, end: total }), opening) = (own_parts(work, &form), form.opening);
    let own_len = own.map_or(0, |own| own.0.len);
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
