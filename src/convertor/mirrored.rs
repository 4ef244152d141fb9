//! Local copies and reductions of which either side may be on a GPU. They wait for the GPU.

use super::local::Update;
use crate::datatype::Region;
use crate::error::Result;
use crate::gpu::{Mirror, copy_within};

/// The region itself, or if it is on a GPU its mirror and the mirror's slot.
///
/// # Safety
/// As for [`Mirror::new`] and [`Mirror::open`].
unsafe fn on_host<'a>(region: &Region<'a>, is_read: bool) -> Result<(Option<Mirror>, Region<'a>)> {
    if !region.is_on_gpu() {
        return Ok((None, region.clone()));
    }
    // SAFETY: the caller's promise, and the slot has been loaded when it is returned.
    unsafe {
        let mut mirror = Mirror::new(region)?;
        let slot = mirror.open(0..if is_read { region.len() } else { 0 })?;
        mirror.wait().map(|()| (Some(mirror), slot))
    }
}

impl Update {
    /// [`apply`](Self::apply) for two whole regions of one length, wherever they lie.
    #[inline]
    pub fn apply_anywhere(&self, to: &Region, from: &Region) -> Result<()> {
        match to.is_on_gpu() | from.is_on_gpu() {
            false => self.apply((to, 0), (from, 0), to.len()),
            true => self.apply_on_gpu(to, from),
        }
    }

    #[cold]
    fn apply_on_gpu(&self, to: &Region, from: &Region) -> Result<()> {
        if matches!(self, Self::Keep) || to.len() == 0 || (matches!(self, Self::Replace) && copy_within(to, from)?) {
            return Ok(());
        }
        // SAFETY: both mirrors and their slots end with this function.
        let ((_source, from), (destination, slot)) =
            unsafe { (on_host(from, true)?, on_host(to, matches!(self, Self::Reduce(_)))?) };
        self.apply((&slot, 0), (&from, 0), to.len())?;
        destination.map_or(Ok(()), |mut mirror| mirror.store_up_to(to.len()).and_then(|()| mirror.wait()))
    }
}

impl Region<'_> {
    /// [`pack`](Self::pack) for a region that may be on a GPU.
    #[inline]
    pub(super) fn pack_anywhere(&self, at: usize, packed: &mut [u8]) -> Result<()> {
        if self.is_on_gpu() {
            let typed = self.slice(at..at + packed.len());
            return Update::Replace.apply_on_gpu(&Region::exclusive(packed), &typed);
        }
        self.pack(at, packed);
        Ok(())
    }

    /// [`unpack`](Self::unpack) for a region that may be on a GPU.
    #[inline]
    pub(super) fn unpack_anywhere(&self, at: usize, packed: &[u8]) -> Result<()> {
        if self.is_on_gpu() {
            return Update::Replace.apply_on_gpu(&self.slice(at..at + packed.len()), &Region::shared(packed));
        }
        self.unpack(at, packed);
        Ok(())
    }

    /// Copies between the start of the region and a run. Either may be on a GPU.
    pub(crate) fn convert_anywhere(&self, packed: &Region, packs: bool) -> Result<()> {
        let typed = &self.slice(0..packed.len());
        if packs {
            Update::Replace.apply_anywhere(packed, typed)
        } else {
            Update::Replace.apply_anywhere(typed, packed)
        }
    }
}
