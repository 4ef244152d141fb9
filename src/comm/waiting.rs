//! Waiting for several calls at once.

use std::time::Duration;

use self::sealed::{Sealed, Sight};
use super::Status;
use super::operation::Operation;
use crate::engine::{Search, Task};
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
    let (mut engines, mut search) = (Vec::new(), Search::new(calls.len()));
    let mut look = |engines: &mut Vec<_>| {
        search.find(|index| match calls[index].look().0? {
            Ok(()) => Some(index),
            Err(engine) => {
                let is_new = !engines.iter().any(|known| std::sync::Arc::ptr_eq(known, &engine));
                engines.extend(is_new.then_some(engine));
                None
            }
        })
    };
    let index = look(&mut engines).or_else(|| {
        let first = engines.first()?.clone();
        first.drive(true, None, || {
            engines[1..].iter().for_each(|other| _ = other.drive(true, Some(Duration::ZERO), || Some(())));
            look(&mut engines)
        })
    })?;
    Some((index, calls[index].finish()))
}
