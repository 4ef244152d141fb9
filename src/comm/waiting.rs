//! Waiting for several calls at once.

use std::sync::Arc;
use std::time::Duration;

use self::sealed::{Sealed, Sight};
use super::Status;
use super::operation::Operation;
use crate::engine::{Engine, Search, Task};
use crate::error::Result;

pub(super) mod sealed {
    use std::sync::Arc;

    use crate::engine::Engine;

    /// What a look at a call finds.
    pub struct Sight(pub(in crate::comm) Option<Result<(), Arc<Engine>>>);

    pub trait Sealed {
        /// Nothing if it is not running, and its engine if it has yet to finish.
        fn look(&mut self) -> Sight;

        fn finish(&mut self) -> crate::Result<crate::Status>;
    }
}

impl Operation {
    pub fn look(&self) -> Sight {
        let is_over = || self.check_process().is_err() || self.running_task().is_none_or(Task::look);
        Sight(self.is_running().then(|| if is_over() { Ok(()) } else { Err(self.group.engine.clone()) }))
    }
}

/// A [`Request`](crate::Request) or a [`Started`](crate::Started) call. To mix kinds, use `&mut dyn Waitable`.
pub trait Waitable: Sealed {}

impl<W: Waitable + ?Sized> Waitable for &mut W {}
impl<W: Waitable + ?Sized> Sealed for &mut W {
    fn look(&mut self) -> Sight {
        (**self).look()
    }

    fn finish(&mut self) -> Result<Status> {
        (**self).finish()
    }
}

/// Waits for every call, also after one has failed. It returns their statuses, or the first error.
pub fn wait_all<W: Waitable>(calls: &mut [W]) -> Result<Vec<Status>> {
    calls.iter_mut().map(W::finish).collect::<Vec<_>>().into_iter().collect()
}

/// Waits until one of the running calls has finished, and returns its index and outcome. `None` means that none is running.
///
/// ```
/// use zcoll::{Call, Comm};
///
/// let mut world = Comm::world()?;
/// let rank = world.rank();
/// let mut receives = [0, 1].map(|tag| world.start([vec![0u8]], |[room]| Ok(Call::recv(room, rank, tag))));
/// for tag in [1, 0] {
///     world.send(&7u8, rank, tag)?;
///     let (index, status) = zcoll::wait_any(&mut receives).expect("one is running");
///     assert_eq!((index as u32, status?.tag), (tag, tag));
/// }
/// assert!(zcoll::wait_any(&mut receives).is_none());
/// # Ok::<(), zcoll::Error>(())
/// ```
pub fn wait_any<W: Waitable>(calls: &mut [W]) -> Option<(usize, Result<Status>)> {
    let (len, mut search, mut engines) = (calls.len(), Search::new(calls.len()), Vec::new());
    // Each look notes the engine of a call that has yet to finish, since that needs turns.
    let mut look = |index: usize, engines: &mut Vec<_>| match calls[index].look().0? {
        Ok(()) => Some(index),
        Err(engine) => {
            let is_new = !engines.iter().any(|known| Arc::ptr_eq(known, &engine));
            engines.extend(is_new.then_some(engine));
            None
        }
    };
    let turn =
        |engines: &[Arc<Engine>]| engines.iter().for_each(|it| _ = it.drive(true, Some(Duration::ZERO), || Some(())));
    let guessed = search.guess(|index| look(index, &mut engines)).or_else(|| {
        // A turn may finish a call, whose hint then saves a look at every other.
        let mut unseen = (0..len).rev().filter(|_| search.is_long());
        while engines.is_empty() {
            if let found @ Some(_) = look(unseen.next()?, &mut engines) {
                return found;
            }
        }
        turn(&engines);
        search.guess(|index| look(index, &mut engines))
    });
    let index = guessed.or_else(|| search.find(|index| look(index, &mut engines))).or_else(|| {
        engines.first()?.clone().drive(true, None, || {
            turn(&engines[1..]);
            search.find(|index| look(index, &mut engines))
        })
    })?;
    Some((index, calls[index].finish()))
}
