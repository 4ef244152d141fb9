//! What lets the links' devices work on a message's memory themselves.

use std::ops::Range;
use std::sync::Arc;

use super::Mirrored;
use crate::memory::Registration;

type Key = Arc<dyn Registration>;

/// A registration for each link that has one. A link that has none stages the message.
#[derive(Clone, Default)]
pub(crate) enum Keys {
    #[default]
    None,
    /// The usual case, which allocates nothing.
    One(u8, Key),
    /// By link.
    Each(Arc<[Option<Key>]>),
    /// The memory is on a GPU, so the links work on its mirror.
    Mirrored(Arc<Mirrored>),
}

impl Keys {
    pub fn for_links(links: Range<usize>, mut register: impl FnMut(usize) -> Option<Key>) -> Self {
        if links.len() == 1 {
            return register(links.start).map_or(Self::None, |key| Self::One(links.start as u8, key));
        }
        let each: Arc<[_]> = (0..links.end).map(|link| links.contains(&link).then(|| register(link))?).collect();
        if each.iter().any(Option::is_some) { Self::Each(each) } else { Self::None }
    }

    pub(super) fn are_none(&self) -> bool {
        matches!(if let Self::Mirrored(mirrored) = self { mirrored.keys() } else { self }, Self::None)
    }

    pub(super) fn on(&self, link: usize) -> Option<&dyn Registration> {
        match self {
            Self::None => None,
            Self::One(only, key) => (usize::from(*only) == link).then_some(&**key),
            Self::Each(each) => each.get(link)?.as_deref(),
            Self::Mirrored(mirrored) => mirrored.keys().on(link),
        }
    }
}
