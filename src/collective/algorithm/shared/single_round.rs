//! Any task whose data fits one post from each member. It needs no pipeline, so it is a plain function that can be
//! left and taken up again, and a blocking call whose posts come at once never builds a future.
//!
//! Cost: one round, and what the other algorithms read.

use super::*;

/// The bytes that a member posts, at most.
#[inline(always)]
fn longest_post(work: &Work) -> usize {
    match work.task {
        Duty::Gather | Duty::Allgather => work.longest_block(),
        Duty::Scatter => work.start(work.blocks()),
        Duty::Alltoall => work.input.len - work.input.len / work.size(),
        _ => work.input.len,
    }
}

/// The bytes that a member reads beyond what any algorithm must, unless the work is too long for one round.
#[inline(always)]
fn extra_reads(work: &Work) -> Option<usize> {
    let terms = work.call.terms;
    let (limit, read) = match work.task {
        // These gain from being cut finer, or from leaving out a block.
        Duty::Bcast | Duty::Scatter => (terms.least_share(), 0),
        Duty::ReduceScatter => (terms.least_share(), work.longest_block()),
        Duty::Alltoall => (terms.slot, 0),
        // A whole slot may be worth lending.
        Duty::Gather | Duty::Allgather => (terms.slot - 1, 0),
        Duty::Allreduce | Duty::Reduce | Duty::Scan | Duty::Exscan => (terms.slot - 1, work.input.len),
        _ => return None,
    };
    (longest_post(work) <= limit).then_some((work.size() - 1) * read)
}

/// No algorithm does better than a few cache lines, so no other has to be priced.
#[inline]
pub fn is_best(work: &Work) -> bool {
    matches!(extra_reads(work), Some(0..=256))
}

pub fn cost(case: &Case) -> f64 {
    extra_reads(case.work).map_or(NEVER, |read| read as f64)
}

/// The length of this member's post if it makes one, and the places whose posts it reads, which may include its own.
#[inline(always)]
fn roles(work: &Work) -> (Option<usize>, Range<usize>) {
    let (&Work { place, root, .. }, size) = (work, work.size());
    let (has_block, wants_all) = (work.block_of(place).is_some(), |wants| 0..if wants { size } else { 0 });
    let (posts, sources) = match work.task {
        Duty::Bcast => (place == root, root..root + 1),
        Duty::Scatter => (place == root, root..root + usize::from(has_block)),
        Duty::Reduce => (place != root, wants_all(place == root)),
        Duty::Gather => (place != root && has_block, wants_all(place == root)),
        Duty::Allgather => (has_block, 0..size),
        Duty::ReduceScatter => (true, wants_all(has_block)),
        Duty::Scan | Duty::Exscan => (place + 1 < size, 0..place + usize::from(work.task == Duty::Scan)),
        _ => (true, 0..size),
    };
    (
        posts.then(|| {
            if matches!(work.task, Duty::Gather | Duty::Allgather) { work.input.len } else { longest_post(work) }
        }),
        sources,
    )
}

/// Goes as far as it can without waiting, and returns how far that is unless it has finished.
#[inline(always)]
pub fn attempt(board: &mut impl Shared, work: &Work, progress: Progress) -> Result<Option<Progress>> {
    let (&Work { task, input, output, place, root, .. }, round, (post, sources)) =
        (work, board.first_round(), roles(work));
    let each = if task == Duty::Alltoall { input.len / work.size() } else { 0 };
    let first = if let Progress::Posted(fetched) = progress {
        fetched + 1
    } else {
        if let Some(len) = post {
            if matches!(progress, Progress::Nothing) && !board.claim(round, len)? {
                return Ok(Some(Progress::Claimed));
            } else if task == Duty::Alltoall {
                // The post leaves out the member's block to itself.
                board.post_pieces(
                    round,
                    len,
                    #[inline(always)]
                    |put| {
                        put(0, Piece::Data(input.slice(0..place * each)));
                        put(place * each, Piece::Data(input.slice((place + 1) * each..input.len)));
                    },
                );
            } else {
                board.post(round, input);
            }
        }
        let own = match task {
            Duty::Gather | Duty::Allgather if !sources.is_empty() => {
                work.block_at(place).map(|own| (output.slice(own), input))
            }
            Duty::Scatter if place == root => work.block_at(place).map(|own| (output, input.slice(own))),
            Duty::Alltoall => {
                Some((output.slice(0..each).shifted(place * each), input.slice(0..each).shifted(place * each)))
            }
            _ => None,
        };
        if let Some((to, from)) = own.filter(|(to, from)| to != from) {
            board.copy(to, from);
        }
        sources.start
    };
    let is_gather = matches!(task, Duty::Gather | Duty::Allgather);
    let is_source = |member: usize| member != place && !(is_gather && work.block_of(member).is_none());
    for member in first..sources.end {
        if is_source(member) && !board.look(member, round) {
            return Ok(Some(Progress::Posted(member)));
        }
    }
    if !matches!(task, Duty::Bcast | Duty::Scatter | Duty::Gather | Duty::Allgather | Duty::Alltoall) {
        if !sources.is_empty() {
            let own = if task == Duty::ReduceScatter { work.block_at(place).unwrap_or(0..0) } else { 0..input.len };
            let reads_own_post =
                post.is_some() && sources.contains(&place) && board.is_scattered(input) && board.look(place, round);
            if own.start > 0 {
                sources.clone().for_each(|member| board.skip(member, own.start));
            }
            board.fold(output, sources, (!reads_own_post).then(|| input.slice(own)))?;
        }
    } else {
        for member in sources.filter(|&member| is_source(member)) {
            let (to, skipped) = match task {
                Duty::Bcast => (output, 0),
                Duty::Scatter => (output, work.block_at(place).map_or(0, |own| own.start)),
                Duty::Alltoall => {
                    (output.slice(0..each).shifted(member * each), (place - usize::from(place > member)) * each)
                }
                _ => (output.slice(work.block_at(member).unwrap_or(0..0)), 0),
            };
            board.skip(member, skipped);
            board.take(to, member)?;
        }
    }
    board.release(round + 1);
    Ok(None)
}

/// Goes on from an attempt that has had to stop.
pub async fn resume(board: &mut impl Shared, work: &Work<'_>, mut stopped: Option<Progress>) -> Result<()> {
    while let Some(progress) = stopped {
        progress.wait(board).await?;
        stopped = attempt(board, work, progress)?;
    }
    Ok(())
}

pub fn run(board: &mut impl Shared, work: &Work<'_>) -> impl Future<Output = Result<()>> {
    resume(board, work, Some(Progress::Nothing))
}
