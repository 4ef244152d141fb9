//! A message whose buffer is on a GPU. Its transfer works on a mirror, and goes only as far as the GPU has got.

use std::ops::Range;

use parking_lot::Mutex;

use super::Keys;
use super::side::LocalSide;
use crate::datatype::Region;
use crate::error::Result;
use crate::gpu::Mirror;

pub(crate) struct Mirrored {
    /// The slot and its keys. A failure to get one is the transfer's error.
    opened: Result<(Region<'static>, Keys)>,
    mirror: Mutex<Option<Mirror>>,
}

impl Mirrored {
    /// Takes a slot, which `register` gives its keys. A send starts to load it.
    ///
    /// # Safety
    /// The result goes to the one transfer of this region, or is dropped while the region is still borrowed.
    pub unsafe fn new(region: &Region, is_send: bool, register: impl FnOnce(&Region) -> Keys) -> Self {
        let mut mirror = None;
        // SAFETY: a transfer drops its keys before it gives its outcome, and uses the slot as the methods below allow.
        let slot = unsafe {
            Mirror::new(region).and_then(|it| mirror.insert(it).open(0..region.len() * usize::from(is_send)))
        };
        Self { opened: slot.map(|slot| (slot.clone(), register(&slot))), mirror: Mutex::new(mirror) }
    }

    #[cold]
    #[inline(never)]
    fn with_mirror<T>(&self, work: impl FnOnce(&mut Mirror) -> T) -> Option<T> {
        self.mirror.lock().as_mut().map(work)
    }

    pub(super) fn keys(&self) -> &Keys {
        self.opened.as_ref().map_or(&Keys::None, |(_, keys)| keys)
    }
}

impl LocalSide {
    #[inline]
    pub fn is_mirrored(&self) -> bool {
        matches!(self.payload.keys, Keys::Mirrored(_))
    }

    #[inline]
    fn with_mirror<T>(&self, work: impl FnOnce(&mut Mirror) -> T) -> Option<T> {
        let Keys::Mirrored(mirrored) = &self.payload.keys else { return None };
        mirrored.with_mirror(work)
    }

    /// Puts the mirror's slot in the place of the region, if there is a mirror.
    #[inline]
    pub fn take_slot(&mut self) {
        let Keys::Mirrored(mirrored) = &self.payload.keys else { return };
        match &mirrored.opened {
            Ok((slot, _)) => self.payload.region = slot.clone(),
            Err(error) => self.error = Some(error.clone().into()),
        }
    }

    /// Has the GPU store what has come of a receive, or sees how far it has loaded a send. Returns whether it is still loading.
    #[cold]
    pub fn tend_mirror(&self) -> Result<bool> {
        let tend = |mirror: &mut Mirror| match self.sending {
            true => mirror.has_loaded(self.receipt.len).map(|is_loaded| !is_loaded),
            false => mirror.store_settled().map(|()| false),
        };
        self.with_mirror(tend).unwrap_or(Ok(false))
    }

    /// How much of the stream may be moved by now. That is all of it, but for a send that is being loaded.
    #[inline]
    pub fn ready(&self) -> usize {
        self.with_mirror(|mirror| mirror.loaded()).filter(|_| self.sending).unwrap_or(self.receipt.len)
    }

    /// Whether the transfer has work on a GPU that is about to end, so that no thread should go to sleep over it.
    #[inline]
    pub fn awaits_gpu(&self, is_delivering: bool) -> bool {
        self.with_mirror(|it| (is_delivering || it.loaded() < self.payload.region.len()) && it.is_due()) == Some(true)
    }

    /// Notes that a range of a receive is in place.
    #[inline]
    pub fn note_landed(&self, range: Range<usize>) {
        self.with_mirror(|mirror| mirror.settle(range));
    }

    /// Has the GPU store the rest of a receive that has come whole, and returns whether it has finished.
    pub fn deliver(&self) -> Result<bool> {
        self.with_mirror(|it| it.store_up_to(self.receipt.len).and_then(|()| it.is_idle())).unwrap_or(Ok(true))
    }
}
