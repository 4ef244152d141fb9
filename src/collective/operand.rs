//! A call's input or output, whole or as a part for each rank, with its registrations.

use std::ops::Range;

use parking_lot::Mutex;

use crate::datatype::signature::ANY;
use crate::datatype::{Message, Parts, PartsView, PartsViewMut, Region, View, ViewMut};
use crate::engine::Group;
use crate::memory::Access;
use crate::p2p::Keys;

/// Some links' keys for a part, or with no part for the whole, and for which stretch of that if not for all.
type Registered = ((Range<usize>, Option<usize>, Option<(usize, usize)>), Keys);

#[derive(Default)]
pub(crate) struct Operand<'a> {
    pub message: Message<'a>,
    /// Without these, the parts are equal stretches of the stream.
    pub parts: Option<Parts>,
    /// The keys that no cache holds, and the refusals. With them here, a persistent call tries to register only once.
    registered: Mutex<Vec<Registered>>,
}

impl<'a> Operand<'a> {
    #[inline]
    pub fn new(message: Message<'a>, parts: Option<Parts>) -> Self {
        Self { message, parts, registered: Mutex::default() }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.message.len()
    }

    #[inline]
    pub fn region(&self) -> &Region<'a> {
        &self.message.region
    }

    /// Where part `index` of `count` lies in the stream.
    #[inline]
    pub fn range(&self, index: usize, count: usize) -> Range<usize> {
        match &self.parts {
            Some(parts) => parts.range(index),
            None => index * (self.len() / count)..(index + 1) * (self.len() / count),
        }
    }

    /// The fingerprint of a part. Equal parts have none of their own, and are checked as a whole.
    #[inline]
    pub fn fingerprint(&self, index: usize) -> u64 {
        self.parts.as_ref().map_or(ANY, |parts| parts.fingerprint(index))
    }

    /// A part with its own layout, if there are parts.
    #[inline]
    pub fn part(&self, index: usize) -> Option<Region<'a>> {
        Some(self.parts.as_ref()?.region(&self.message, index))
    }

    /// The keys for `region`, which is this operand's `part` or a stretch of the whole, as it goes to
    /// or from a rank. With no rank, it may come from any.
    #[inline]
    pub fn keys(
        &self,
        group: &Group,
        rank: Option<usize>,
        part: Option<usize>,
        region: &Region,
        access: Access,
    ) -> Keys {
        if group.engine.registry.is_copied(region) {
            Keys::None
        } else {
            self.register(group, rank, part, (region, None), access)
        }
    }

    /// [`keys`](Self::keys) for a long region. If this rank moves only a `share` of the operand, keys that no cache
    /// would keep are for that alone.
    pub fn register(
        &self,
        group: &Group,
        rank: Option<usize>,
        part: Option<usize>,
        (region, share): (&Region, Option<&Region>),
        access: Access,
    ) -> Keys {
        let (registry, mut registered) = (&group.engine.registry, self.registered.lock());
        let what = (
            registry.links_to(rank.map(|rank| group.job_rank(rank))),
            part.filter(|_| self.parts.is_some()),
            share.map(|it| (it.start(), it.len())),
        );
        if let Some(known) = registered.iter().find(|known| known.0 == what) {
            return known.1.clone();
        }
        // A cache is asked each time, since only it knows when its keys go stale.
        let (keys, are_kept) = registry.register(what.0.clone(), region, share, access);
        registered.extend((!are_kept).then(|| (what, keys.clone())));
        keys
    }
}

impl<'a> From<View<'a>> for Operand<'a> {
    #[inline]
    fn from(view: View<'a>) -> Self {
        Self::new(view.message, None)
    }
}

impl<'a> From<ViewMut<'a>> for Operand<'a> {
    #[inline]
    fn from(view: ViewMut<'a>) -> Self {
        Self::new(view.message, None)
    }
}

impl<'a> From<PartsView<'a>> for Operand<'a> {
    fn from(PartsView(view, parts): PartsView<'a>) -> Self {
        Self::new(view.message, Some(parts))
    }
}

impl<'a> From<PartsViewMut<'a>> for Operand<'a> {
    fn from(PartsViewMut(view, parts): PartsViewMut<'a>) -> Self {
        Self::new(view.message, Some(parts))
    }
}
