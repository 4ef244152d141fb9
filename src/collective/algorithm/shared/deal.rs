//! Scatter: the root posts the others' blocks one after another, and each member unpacks its own.
//!
//! Cost: one round, and n.

use super::*;

#[inline]
pub fn cost(_: &Case) -> f64 {
    0.0
}

pub async fn run(board: &mut impl Shared, work: &Work<'_>) -> Result<()> {
    let (&Work { input, output, place, root, .. }, first) = (work, board.first_round());
    // The stream is the whole without the root's block.
    let kept = work.block_at(root).unwrap_or(0..0);
    let chunks = work.chunks(work.start(work.blocks()) - kept.len());
    if place == root {
        let (mut own, is_in_place) = (0..0, output == input.slice(kept.clone()));
        for (chunk, round) in chunks.iter().zip(first..) {
            let cut = kept.start.clamp(chunk.start, chunk.end);
            board.room(round, chunk.len()).await?;
            board.post_pieces(round, chunk.len(), |put| {
                put(0, Piece::Data(input.slice(chunk.start..cut)));
                put(cut - chunk.start, Piece::Data(input.slice(cut + kept.len()..chunk.end + kept.len())));
            });
            board.release(round + 1);
            // The root's own block goes along while the others read.
            own = own.end..if chunk.end == chunks.len { kept.len() } else { kept.len().min(chunk.end) };
            if !is_in_place && !own.is_empty() {
                board.copy(output.slice(own.clone()), input.slice(within(kept.clone(), &own)));
            }
        }
        return Ok(());
    }
    if let Some(own) = work.block_at(place) {
        let start = if own.start >= kept.end { own.start - kept.len() } else { own.start };
        let (mut index, due) = ((start / chunks.piece).min(chunks.count() - 1), start..start + own.len());
        loop {
            let (round, chunk) = (first + index as u64, chunks.get(index));
            let part = overlap(&due, &chunk);
            board.release(round);
            board.fetch(root, round).await?;
            board.skip(root, part.start - chunk.start);
            board.take(output.slice(part.start - start..part.end - start), root)?;
            index += 1;
            if chunk.end >= due.end {
                break;
            }
        }
    }
    board.release(first + chunks.count() as u64);
    Ok(())
}
