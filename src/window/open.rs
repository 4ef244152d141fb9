//! Making a window: the ranks swap addresses and keys, and those of a node map each other's memory.

use std::sync::Arc;

use bytemuck::Pod;

use super::memory::{Exposed, Mapped, SHARE};
use super::origin::{Approach, Origin};
use super::server::{Server, Shared};
use crate::comm::Comm;
use crate::engine::Group;
use crate::error::Result;
use crate::memory::{Buffer, Segment, heap};

const NO_KEY: usize = usize::MAX;

/// `comm` is the window's own communicator.
pub(super) fn open<T: Pod + Send>(comm: &mut Comm, buffer: Buffer<T>) -> Result<Origin> {
    let group = comm.group().clone();
    let span = buffer.as_ptr().addr()..buffer.as_ptr().addr() + size_of_val(&*buffer);
    // A rank with a second link is reached on it by the ranks of that rail, and by them alone.
    let keys = group.engine.registry.expose(&span).map(|keys| keys.map_or(NO_KEY, |keys| keys.remote_key() as usize));
    let card = [span.start, span.len(), heap::offset_of(&span).expect("a buffer is in the heap"), keys[0], keys[1]];
    let mut cards = vec![[0; 5]; group.size()];
    comm.allgather(&card, &mut cards)?;

    let origin = group.engine.block_on(connect(&group, buffer, &cards)).map_err(|error| group.fail(error))?;
    let server =
        Server::new(origin.shared.clone(), group.health_handle(), group.engine.ledger.open(), keys != [NO_KEY; 2]);
    group.engine.services.attach(group.window_context(), Box::new(server));
    Ok(origin)
}

async fn connect<T: Pod + Send>(group: &Arc<Group>, buffer: Buffer<T>, cards: &[[usize; 5]]) -> Result<Origin> {
    let engine = &group.engine;
    let neighbours: Vec<_> =
        (0..group.size()).filter(|&rank| engine.nodes[group.job_rank(rank)] == engine.nodes[engine.rank]).collect();
    for &rank in neighbours.iter().filter(|&&rank| rank != group.rank) {
        group.lend_heap(group.job_rank(rank))?;
    }
    let shares = Arc::new(group.share(&neighbours, neighbours.len() * SHARE).await?);
    let mut targets = Vec::new();
    for (rank, &[address, len, offset, ref keys @ ..]) in cards.iter().enumerate() {
        let key = keys[engine.registry.routes.rails.link_to(group.job_rank(rank))];
        let route = match neighbours.binary_search(&rank) {
            _ if rank == group.rank => Approach::Own,
            Ok(place) => {
                let mapping = Segment::map(&*group.heap_of(group.job_rank(rank)).await?, offset, len.max(1))?;
                Approach::Neighbour(Mapped::of_neighbour(mapping, len, shares.clone(), place))
            }
            Err(_) => Approach::Far { address, key: (key != NO_KEY).then_some(key as u32), line: Default::default() },
        };
        targets.push((len, route));
    }
    let own = Exposed::new(buffer, shares, neighbours.partition_point(|&rank| rank < group.rank));
    let (awaited, locks_held, dropped) = Default::default();
    let shared = Arc::new(Shared { own, awaited, locks_held, dropped });
    Ok(Origin { group: group.clone(), shared, targets, tally: engine.ledger.open() })
}
