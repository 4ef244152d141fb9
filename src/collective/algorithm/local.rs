//! The stages that a rank runs by itself.

use crate::collective::medium::{ENTRY, Memory};
use crate::collective::outline::Outline;
use crate::collective::schedule::Data;
use crate::collective::topology::Topology;
use crate::collective::work::Work;
use crate::datatype::signature::{Signature, compatible};
use crate::error::{Result, refuse};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::collective) enum Local {
    Copy,
    /// The output is this, combined with the input.
    Append(Data),
    /// Keeps what belongs to this rank of a segment of a reduce-scatter's result. The output says which segment.
    KeepShare,
    /// Between equal blocks in rank order and in the order of the ranks' positions.
    ToTeamOrder,
    ToRankOrder,
    /// The same for parts of any size, each with a record of one length.
    PackRecords,
    UnpackRecords,
    /// On a leader, from its ranks' rows to a block for each node, and back. A pair of ranks has so many bytes.
    ByNode(usize),
    ByRank(usize),
}

/// Checks that a part which a rank has sent is the one that `room` is for.
#[inline]
pub(super) fn check_part(call: &Outline, from: usize, [len, fingerprint]: [u64; 2], room: Data) -> Result<()> {
    if len != room.len as u64 || !compatible(fingerprint, call.fingerprint(room)) {
        let (sent, taken) =
            (Signature::describe(fingerprint, len as usize), Signature::describe(call.fingerprint(room), room.len));
        refuse!(Mismatch, "in {}, rank {from} sent {sent} where rank {} takes {taken}", call.kind.name(), call.rank);
    }
    Ok(())
}

impl Local {
    pub fn run(self, memory: &mut impl Memory, work: &Work, topology: &Topology) -> Result<()> {
        let (&Work { input, output, call, team, .. }, hierarchy) = (work, topology.arranged(work.team.id.0));
        let ranks = || hierarchy.order.iter().map(|&rank| rank as usize).enumerate();
        let nth = |data: Data, index: usize, count: usize| {
            data.slice(0..data.len / count).shifted(index * (data.len / count))
        };
        let nodes = || team.firsts.windows(2).map(|ends| (ends[0] as usize, (ends[1] - ends[0]) as usize)).enumerate();
        let here = (team.firsts[work.place + 1] - team.firsts[work.place]) as usize;
        match self {
            Self::Copy if input == output => {}
            Self::Copy => memory.copy(output, input),
            Self::Append(left) => memory.combine(output, left.slice(0..input.len), input)?,
            Self::KeepShare => {
                let share = call.input.range(call.rank, call.size);
                let (start, end) = (output.start.max(share.start), (output.start + output.len).min(share.end));
                if start < end {
                    let to = call.output.data.slice(start - share.start..end - share.start);
                    memory.copy(to, input.slice(start - output.start..end - output.start));
                }
            }
            Self::ToTeamOrder | Self::ToRankOrder if hierarchy.is_in_rank_order => memory.copy(output, input),
            Self::ToTeamOrder => {
                ranks().for_each(|(at, rank)| memory.copy(nth(output, at, call.size), nth(input, rank, call.size)))
            }
            Self::ToRankOrder => {
                ranks().for_each(|(at, rank)| memory.copy(nth(output, rank, call.size), nth(input, at, call.size)))
            }
            Self::PackRecords => {
                for (record, part) in ranks().map(|(at, rank)| (nth(output, at, call.size), call.input_part(rank))) {
                    memory.store(record, [part.len as u64, call.fingerprint(part)]);
                    if ENTRY + part.len <= record.len {
                        memory.copy(record.slice(ENTRY..ENTRY + part.len), part);
                    }
                }
            }
            Self::UnpackRecords => {
                for (at, rank) in ranks() {
                    let (record, part) = (nth(input, at, call.size), call.output_part(rank));
                    memory.load(record).map_or(Ok(()), |entry| check_part(call, rank, entry, part))?;
                    if ENTRY + part.len <= record.len {
                        memory.copy(part, record.slice(ENTRY..ENTRY + part.len));
                    }
                }
            }
            // A block has, for each rank of the sending node, what it has for each rank of the other.
            Self::ByNode(pair) => {
                for (node, (first, there)) in nodes() {
                    let (to, from) = (nth(output, node, work.size()), input.shifted(first * pair));
                    memory.copy_rows(
                        to.slice(0..there * pair),
                        from.slice(0..there * pair),
                        here,
                        [there * pair, call.size * pair],
                    );
                }
            }
            Self::ByRank(pair) => {
                for (node, (first, there)) in nodes() {
                    for rank in 0..here {
                        let (to, from) = (
                            output.shifted((rank * call.size + first) * pair),
                            nth(input, node, work.size()).shifted(rank * pair),
                        );
                        memory.copy_rows(to.slice(0..pair), from.slice(0..pair), there, [pair, here * pair]);
                    }
                }
            }
        }
        Ok(())
    }
}
