//! Zero-copy or staged. Each side decides for itself, from its own layout.

use crate::layout::Layout;
use crate::settings::Settings;

/// The longest message that goes unasked on a link that moves memory. Past it, two copies cost more than a round trip.
pub(crate) const LONGEST_COPIED: usize = 64 << 10;
/// Registering pins every page of the span, which costs about a quarter of copying it.
const SPARSEST_SPAN: usize = 4;

/// How far a device can go with a layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reach {
    /// The runs are too short for it.
    Staged,
    /// The runs make good entries of this side's own work requests.
    Local,
    /// The runs are also worth a work request each, so a peer may be given them.
    Remote,
}

/// The thresholds.
#[derive(Clone, Copy)]
pub(crate) struct Policy {
    pub eager_limit: usize,
    local_run: usize,
    remote_run: usize,
    register_min: usize,
}

impl Policy {
    #[inline]
    pub fn new(settings: &Settings) -> Self {
        let Settings { eager_limit, local_run, remote_run, register_min, .. } = *settings;
        Self { eager_limit, local_run, remote_run, register_min }
    }

    /// The longest message that is copied and sent at once, on a link that could also read or write it.
    pub fn longest_copied(&self) -> usize {
        self.eager_limit.min(LONGEST_COPIED)
    }

    /// For registered memory with this layout.
    pub fn reach(&self, layout: &Layout) -> Reach {
        match layout.mean_run() {
            _ if layout.runs() == 1 => Reach::Remote,
            run if run < self.local_run => Reach::Staged,
            run if run < self.remote_run => Reach::Local,
            _ => Reach::Remote,
        }
    }

    /// `registered` is whether the memory is a `Buffer`.
    pub fn path(&self, layout: &Layout, registered: bool) -> Path {
        let (size, run, span) = (layout.size(), layout.mean_run(), layout.span().len());
        if size <= self.longest_copied() {
            Path::Eager { limit: self.longest_copied() }
        } else if self.reach(layout) == Reach::Staged {
            Path::ShortRuns { run, threshold: self.local_run }
        } else if !registered && size < self.register_min {
            Path::TooShortToRegister { threshold: self.register_min }
        } else if !registered && span / SPARSEST_SPAN > size {
            Path::TooSparseToRegister { span }
        } else {
            Path::ZeroCopy { run }
        }
    }
}

/// The way that one side's data takes on verbs. `Display` gives the reason.
///
/// ```
/// use zcoll::{Datatype, Path, Settings};
///
/// let rows = Datatype::of::<f64>().vector(64, 4096, 8192)?.layout(1)?;
/// assert!(Path::of_slice(&rows, &Settings::default()).is_zero_copy());
/// # Ok::<(), zcoll::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Path {
    /// The device works on the user's memory, through scatter-gather lists.
    ZeroCopy { run: usize },
    /// Staged: the message is packed and sent at once.
    Eager { limit: usize },
    /// Staged: the mean run is below the threshold.
    ShortRuns { run: usize, threshold: usize },
    /// Staged: the slice is quicker to copy than to register.
    TooShortToRegister { threshold: usize },
    /// Staged: registering would pin far more memory than the message has.
    TooSparseToRegister { span: usize },
}

impl Path {
    /// The path of a layout in ordinary memory.
    pub fn of_slice(layout: &Layout, settings: &Settings) -> Self {
        Policy::new(settings).path(layout, false)
    }

    /// The path of a layout in a [`Buffer`](crate::Buffer).
    pub fn of_buffer(layout: &Layout, settings: &Settings) -> Self {
        Policy::new(settings).path(layout, true)
    }

    /// Whether no byte is copied on this side.
    pub fn is_zero_copy(self) -> bool {
        matches!(self, Self::ZeroCopy { .. })
    }
}

impl std::fmt::Display for Path {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::ZeroCopy { run } => write!(f, "zero-copy: runs of {run} B on average go into scatter-gather lists"),
            Self::Eager { limit } => {
                write!(f, "staged: up to {limit} B go at once, with no round trip (ZCOLL_EAGER_LIMIT)")
            }
            Self::ShortRuns { run, threshold } => {
                write!(f, "staged: the mean run, {run} B, is under {threshold} B (ZCOLL_LOCAL_RUN)")
            }
            Self::TooShortToRegister { threshold } => {
                write!(f, "staged: under {threshold} B, copying is quicker than registering (ZCOLL_REGISTER_MIN)")
            }
            Self::TooSparseToRegister { span } => {
                write!(f, "staged: registering would pin {span} B, over {SPARSEST_SPAN} times the message")
            }
        }
    }
}
