//! Pausing a provider while a path is lost. Word of a loss reaches the ranks at different times, and all have to change
//! their algorithms at the same call. If they do not, the communicator fails.

use std::future::{Future, poll_fn};
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::{Duration, Instant};

use crate::datatype::Region;
use crate::engine::{Group, Pending, Tickets};
use crate::error::{Error, Result};
use crate::p2p::{Keys, Payload, Tag};
use crate::transport::shm::Stamp;

/// How long a call that began before the word came has to finish.
const GRACE: Duration = Duration::from_secs(5);
/// Paths count as back once they have had no trouble for so many looks into a stall, which take 10 s.
const QUIET: u32 = 50;

fn lost(group: &Group) -> Error {
    let why = "a path between nodes was lost while this call was in the offload provider; shrink, and go on without it";
    group.fail(Error::Offload(why.into()))
}

/// The count of the job's outages, if this rank's own are over.
pub(crate) fn calm_outages(group: &Group) -> Option<u64> {
    group.engine.outages_if_calm(QUIET * group.engine.settings.stall)
}

/// Collective. Every rank gets the word that all have brought, or `None` if they differ or one has brought none.
async fn common_word(group: &Group, mut own: Option<u64>) -> Result<Option<u64>> {
    let (size, mut pending) = (group.size(), Pending::default());
    for distance in (0..size.next_power_of_two().ilog2()).map(|bit| 1 << bit) {
        let [to, from] = [distance, size - distance].map(|step| (group.rank + step) % size);
        // Only a window or multicast has other traffic in this context.
        let mut transfers = Tickets::new(group, &mut pending, group.window_context());
        transfers.receive(from, Tag::Any, 0, Payload { region: Region::default(), keys: Keys::None }, None);
        transfers.send(to, Tag::Next(own.unwrap_or(u64::MAX)), 0, &Region::default(), Keys::None);
        let heard = transfers.finish_while(|| Ok(())).await?.map(|receipt| receipt.tag);
        own = own.filter(|_| heard == own);
    }
    Ok(own)
}

/// Waits until every rank has come to pause the provider before the call with this stamp.
pub(super) async fn leave(group: &Group, stamp: Stamp) -> Result<()> {
    common_word(group, Some(stamp.digest)).await?.map(drop).ok_or_else(|| lost(group))
}

/// Collective. Ends the pause, and returns `true`, if every rank's paths are back and all have heard of the same outages.
pub(super) async fn come_back(group: &Group) -> Result<bool> {
    let agreed = common_word(group, calm_outages(group)).await?;
    Ok(agreed.inspect(|&count| group.past_outages.store(count, Relaxed)).is_some())
}

/// Runs a part of a call. If the communicator `has_provider`, that may be stuck on a lost path, or other ranks may be
/// waiting to pause it.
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
            && group.has_outage()
            && since.get_or_insert_with(Instant::now).elapsed() > GRACE
        {
            lost(group);
        }
        outcome
    })
}
