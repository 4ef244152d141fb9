//! The one error type. Every message gives the cause and, where there is one, the cure.

/// The result of a zcoll call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. Match on its [`kind`](Self::kind), and show its text.
///
/// ```
/// use zcoll::{Comm, ErrorKind};
///
/// let error = Comm::world()?.bcast(&mut 1u8, 99).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::Argument);
/// assert!(error.is_refusal() && format!("{error:?}").starts_with("Argument: the root is 99"));
/// # Ok::<(), zcoll::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The arguments of a datatype constructor describe no type, or one past zcoll's limits.
    #[error("{0}")]
    Datatype(String),
    /// Text is not a layout.
    #[error("line {line}, column {column}: {message}")]
    #[non_exhaustive]
    Notation {
        /// The line of the fault, from 1.
        line: usize,
        /// The column of the fault, in characters from 1.
        column: usize,
        /// What is wrong there.
        message: String,
    },
    /// A layout leaves its buffer.
    #[error(
        "the layout covers bytes {low}..{high} but the buffer has {len}; \
         use a longer buffer, a smaller count or another origin"
    )]
    #[non_exhaustive]
    OutOfBounds {
        /// The lowest byte covered, from the start of the buffer.
        low: i128,
        /// One past the highest byte covered.
        high: i128,
        /// The bytes in the buffer.
        len: usize,
    },
    /// A layout that would be written names some byte twice.
    #[error("the layout names some byte twice, so it can be sent but not received into; check its strides and extent")]
    Overlap,
    /// An argument does not fit the call. Nothing was sent, and the communicator is still usable.
    #[error("{0}")]
    Argument(String),
    /// A `ZCOLL_*` variable has a bad value, or ranks disagree on one.
    #[error("{0}")]
    Setting(String),
    /// The job could not be joined.
    #[error("cannot join the job: {0}")]
    Startup(String),
    /// An RDMA device or a GPU is missing or has failed.
    #[error("{0}")]
    Device(String),
    /// The nodes have no verbs between them, and [TCP is ruled out](crate::Settings::without_tcp). Its kind is `Device`.
    #[error("the nodes have no RC verbs between them: {0}")]
    NoVerbs(String),
    /// An offload provider cannot start, or has failed.
    #[error("{0}")]
    Offload(String),
    /// The operating system refused something.
    #[error("{0}")]
    System(String),
    /// A rank died, or left while this one still needed it.
    #[error("rank {rank} of the job {how}")]
    #[non_exhaustive]
    RankLost {
        /// That rank, in the communicator with which the job started.
        rank: usize,
        /// What happened to it.
        how: String,
    },
    /// Ranks made calls that do not go together.
    #[error("ranks disagree: {0}")]
    Mismatch(String),
    /// A rank waited for longer than `ZCOLL_TIMEOUT`.
    #[error("{0}")]
    Timeout(String),
    /// The communicator was failed by an error on another rank, or by a call that was abandoned.
    #[error("the communicator has failed: {0}")]
    Failed(String),
}

macro_rules! kinds {
    ($($kind:ident),*) => {
        /// The variant of an [`Error`], without its contents.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum ErrorKind {
            $(#[doc = concat!("See [`Error::", stringify!($kind), "`].")] $kind,)*
        }

        impl Error {
            /// Which kind of error it is.
            pub fn kind(&self) -> ErrorKind {
                match self {
                    $(Self::$kind { .. } => ErrorKind::$kind,)*
                    Self::NoVerbs(_) => ErrorKind::Device,
                }
            }
        }
    };
}

kinds!(
    Datatype,
    Notation,
    OutOfBounds,
    Overlap,
    Argument,
    Setting,
    Startup,
    Device,
    Offload,
    System,
    RankLost,
    Mismatch,
    Timeout,
    Failed
);

/// This is what `fn main() -> zcoll::Result<()>` prints.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl Error {
    /// Whether an argument was refused, so that nothing was sent and the communicator is still usable.
    pub fn is_refusal(&self) -> bool {
        use ErrorKind::*;
        matches!(self.kind(), Datatype | Notation | OutOfBounds | Overlap | Argument)
    }

    /// The rank of the job that has died or left, for [`RankLost`](Self::RankLost).
    pub fn lost_rank(&self) -> Option<usize> {
        if let Self::RankLost { rank, .. } = *self { Some(rank) } else { None }
    }

    /// The line and column of the fault, for [`Notation`](Self::Notation).
    pub fn position(&self) -> Option<(usize, usize)> {
        if let Self::Notation { line, column, .. } = *self { Some((line, column)) } else { None }
    }

    /// The bytes that the layout covers and the length of its buffer, for [`OutOfBounds`](Self::OutOfBounds).
    pub fn bounds(&self) -> Option<(std::ops::Range<i128>, usize)> {
        if let Self::OutOfBounds { low, high, len } = *self { Some((low..high, len)) } else { None }
    }

    /// Whether start-up failed only because of [`Settings::without_tcp`](crate::Settings::without_tcp).
    pub fn is_lack_of_verbs(&self) -> bool {
        matches!(self, Self::NoVerbs(_))
    }
}

/// Turns a refusal by the operating system into an [`Error::System`].
pub(crate) trait Context<T> {
    /// `action` completes the sentence "cannot ...".
    fn cannot(self, action: impl std::fmt::Display) -> Result<T>;
}

impl<T, E: std::error::Error> Context<T> for Result<T, E> {
    fn cannot(self, action: impl std::fmt::Display) -> Result<T> {
        self.map_err(|cause| Error::System(format!("cannot {action}: {cause}")))
    }
}

/// Returns an error of the given kind with a formatted message.
macro_rules! refuse {
    ($kind:ident, $($message:tt)*) => {
        return Err($crate::error::Error::$kind(format!($($message)*)))
    };
}
pub(crate) use refuse;

/// Tells the user something that they need to see even when no logger is installed.
pub(crate) fn warn(message: impl std::fmt::Display) {
    use std::io::Write;
    // A closed standard error is no reason to fail the job.
    let _ = std::io::stderr().write_all(format!("zcoll: {message}\n").as_bytes());
}
