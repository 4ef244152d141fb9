//! Leaving a provider once a path has been lost. Word of that reaches the ranks at different times, and all have to
//! change their algorithms at the same call. If they do not, the communicator fails.

use std::future::{Future, poll_fn};
use std::pin::Pin;
use std::task::Poll;
use std::time::{Duration, Instant};

use crate::datatype::Region;
use crate::engine::{Group, Pending, Tickets};
use crate::error::{Error, Result};
use crate::p2p::{Keys, Payload, Tag};
use crate::transport::shm::Stamp;

/// How long a call that began before the word came has to finish.
const GRACE: Duration = Duration::from_secs(5);

fn lost(group: &Group) -> Error {
    let why = "a path between nodes was lost while this call was in the offload provider; shrink, and go on without it";
    group.fail(Error::Offload(why.into()))
}

/// Waits until every rank has come to leave the provider before the call with this stamp.
pub(crate) async fn leave(group: &Group, stamp: Stamp) -> Result<()> {
    let (size, mut pending) = (group.size(), Pending::default());
    for distance in (0..size.next_power_of_two().ilog2()).map(|bit| 1 << bit) {
        let [to, from] = [distance, size - distance].map(|step| (group.rank + step) % size);
        // Only a window has other traffic in this context, and it has no provider.
        let mut transfers = Tickets::new(group, &mut pending, group.window_context());
        transfers.receive(from, Tag::Any, 0, Payload { region: Region::default(), keys: Keys::None }, None);
        transfers.send(to, Tag::Next(stamp.digest), 0, &Region::default(), Keys::None);
        if transfers.finish_while(|| Ok(())).await?.is_none_or(|receipt| receipt.tag != stamp.digest) {
            return Err(lost(group));
        }
    }
    Ok(())
}

/// Runs a part of a call. If the communicator `has_provider`, that may be stuck on a lost path, or other ranks may be
/// waiting to leave it.
#[inline]
pub(crate) fn unless_lost<T>(
    group: &Group,
    has_provider: bool,
    mut part: Pin<&mut impl Future<Output = T>>,
) -> impl Future<Output = T> {
    let mut since = None;
    poll_fn(move |context| {
        let outcome = part.as_mut().poll(context);
        if matches!(outcome, Poll::Pending)
            && has_provider
            && group.engine.are_providers_retired()
            && since.get_or_insert_with(Instant::now).elapsed() > GRACE
        {
            lost(group);
        }
        outcome
    })
}
