//! Datatypes as the user builds them, and views that bind them to buffers.

#[cfg(feature = "ndarray")]
pub(crate) mod arrays;
pub(crate) mod backing;
mod bounds;
mod compile;
mod constructors;
mod contents;
mod element;
mod encoding;
mod form;
mod notation;
mod padded;
mod parts;
mod primitive;
mod raw;
mod region;
pub(crate) mod signature;
mod strided;
mod view;

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use self::bounds::Facts;
pub(crate) use self::bounds::Makeup;
pub use self::contents::{Contents, Distribution, Order};
pub(crate) use self::element::zeroed;
pub use self::element::{Bool, Element, Located, PairValue, datatype_once, field_of, struct_of};
pub use self::parts::{Parts, PartsView, PartsViewMut};
pub use self::primitive::Primitive;
pub(crate) use self::region::{Binding, Detach, Region, Rights, SHORTEST_STREAMED};
pub(crate) use self::view::Message;
pub use self::view::{View, ViewMut};
use crate::error::{Error, Result};
use crate::layout::Layout;

/// A sequence of primitives and where each lies in memory, as in MPI.
///
/// A type is immutable and cheap to clone. It is compiled when first used.
///
/// ```
/// use zcoll::{Datatype, Order};
///
/// let face = Datatype::of::<f64>().subarray(&[8, 8, 8], &[8, 8, 1], &[0, 0, 0], Order::C)?;
/// assert_eq!((face.size(), face.extent()), (512, 4096));
/// assert_eq!(face.to_string(), "subarray([8,8,8],[8,8,1],[0,0,0],c,f64)");
/// # Ok::<(), zcoll::Error>(())
/// ```
#[derive(Clone)]
pub struct Datatype(Arc<Inner>);

struct Inner {
    contents: Contents,
    facts: Facts,
    lb: isize,
    extent: isize,
    depth: usize,
    /// Whether it is known without compiling that any number of instances are one run from offset 0.
    is_plain: bool,
    layout: OnceLock<Layout>,
    hash: OnceLock<u64>,
    /// The layouts of the counts last used, with what is known of their overlap.
    repeated: Mutex<Vec<(usize, Layout)>>,
}

/// How many counts a type remembers the layouts of.
const REMEMBERED_COUNTS: usize = 8;

impl Datatype {
    /// The deepest that constructors may nest.
    pub const MAX_DEPTH: usize = 256;

    /// Makes a type from a constructor and its arguments.
    pub fn new(contents: Contents) -> Result<Self> {
        let depth = contents.children().iter().map(|child| child.0.depth + 1).max().unwrap_or(0);
        if depth > Self::MAX_DEPTH {
            return Err(too_deep());
        }
        let facts = Facts::of(&contents.form()?)?;
        let (lb, extent) = facts.bounds()?;
        let (layout, hash, repeated) = Default::default();
        let is_plain = extent == facts.size as isize
            && match &contents {
                Contents::Primitive(_) => true,
                Contents::Contiguous { of, .. } | Contents::Dup { of } => of.0.is_plain,
                _ => false,
            };
        Ok(Self(Arc::new(Inner { contents, facts, lb, extent, depth, is_plain, layout, hash, repeated })))
    }

    /// The constructor and arguments with which the type was made.
    pub fn contents(&self) -> &Contents {
        &self.0.contents
    }

    /// The bytes of data in one instance.
    #[inline]
    pub fn size(&self) -> usize {
        self.facts().size
    }

    /// The lower bound.
    #[inline]
    pub fn lb(&self) -> isize {
        self.0.lb
    }

    /// The upper bound.
    pub fn ub(&self) -> isize {
        self.0.lb + self.0.extent
    }

    /// The distance from one instance to the next.
    #[inline]
    pub fn extent(&self) -> isize {
        self.0.extent
    }

    /// The offset of the lowest byte of data.
    #[inline]
    pub fn true_lb(&self) -> isize {
        self.facts().data.map_or(0, |data| data.0)
    }

    /// The distance from the lowest byte of data to one past the highest.
    pub fn true_extent(&self) -> isize {
        self.facts().data.map_or(0, |data| data.1 - data.0)
    }

    /// A hash of the sequence of primitives: equal whenever the sequences are, wherever they lie.
    ///
    /// ```
    /// let int = zcoll::Datatype::of::<i32>();
    /// assert_eq!(int.vector(3, 2, 5)?.signature(), int.contiguous(6)?.signature());
    /// # Ok::<(), zcoll::Error>(())
    /// ```
    pub fn signature(&self) -> u64 {
        self.facts().signature.digest()
    }

    /// The type's only primitive and how many of it there are, or `None` if it has several or none.
    #[inline]
    pub fn uniform(&self) -> Option<(Primitive, usize)> {
        match self.facts().makeup {
            Makeup::Only(primitive) => Some((primitive, self.size() / primitive.size())),
            Makeup::Nothing | Makeup::Mixed => None,
        }
    }

    /// The compiled layout of `count` instances, one extent apart.
    #[inline(always)]
    pub fn layout(&self, count: usize) -> Result<Layout> {
        match self.size().checked_mul(count) {
            Some(len) if self.0.is_plain && len <= isize::MAX as usize / 2 => Ok(Layout::run(0, len)),
            _ if count == 1 => Ok(self.compiled().clone()),
            _ => self.repeated(count),
        }
    }

    fn repeated(&self, count: usize) -> Result<Layout> {
        let len = self.size().checked_mul(count).filter(|&len| len <= isize::MAX as usize / 2);
        if let Some(len) = len.filter(|_| self.lb() == 0 && self.is_dense() && self.true_lb() == 0) {
            return Ok(Layout::run(0, len));
        }
        let mut remembered = self.0.repeated.lock();
        if let Some((_, layout)) = remembered.iter().find(|known| known.0 == count) {
            return Ok(layout.clone());
        }
        Facts::of(&form::Form::Strided { count: 1, len: count, stride: 0, of: self })?;
        let layout = compile::block(self, count);
        remembered.truncate(REMEMBERED_COUNTS - 1);
        remembered.insert(0, (count, layout.clone()));
        Ok(layout)
    }

    pub(crate) fn sequence(&self) -> signature::Signature {
        self.facts().signature
    }

    #[inline]
    fn facts(&self) -> &Facts {
        &self.0.facts
    }

    #[inline]
    pub(crate) fn compiled(&self) -> &Layout {
        self.0.layout.get_or_init(|| match self.size() {
            0 => Layout::default(),
            _ => compile::compile(&self.0.contents.form().expect("checked when the type was made")),
        })
    }

    /// Whether any number of instances are one run.
    #[inline]
    pub(crate) fn is_dense(&self) -> bool {
        self.0.is_plain || self.extent() == self.size() as isize && self.compiled().shape().is_none()
    }
}

fn too_deep() -> Error {
    Error::Datatype(format!("the type nests more than {} constructors deep; flatten it", Datatype::MAX_DEPTH))
}

/// Types are equal if they were made by the same constructors from the same arguments.
impl PartialEq for Datatype {
    fn eq(&self, other: &Self) -> bool {
        use std::cell::RefCell;
        use std::collections::HashSet;
        thread_local! {
            /// The pairs found equal within the outermost comparison, so that a shared subtree is
            /// compared once and not once for each path to it.
            static EQUAL: RefCell<Option<HashSet<[*const Inner; 2]>>> = const { RefCell::new(None) };
        }
        let pair = [Arc::as_ptr(&self.0), Arc::as_ptr(&other.0)];
        if pair[0] == pair[1] || EQUAL.with_borrow(|known| known.as_ref().is_some_and(|known| known.contains(&pair))) {
            return true;
        }
        let outermost = EQUAL.with_borrow_mut(|known| known.is_none() && known.replace(HashSet::new()).is_none());
        let equal = self.0.contents == other.0.contents;
        EQUAL.with_borrow_mut(|known| match known {
            Some(pairs) if !outermost => drop(equal && pairs.insert(pair)),
            _ => *known = None,
        });
        equal
    }
}

impl Eq for Datatype {}

impl std::fmt::Debug for Datatype {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.abridged(200))
    }
}
