//! Why a call goes to the program's MPI.

/// Why a call went to the host.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
// A tag narrower than a word stalls every move of a `Result`.
#[repr(usize)]
pub enum Reason {
    Off,
    NotListed,
    Profile,
    Intercommunicator,
    Foreign,
    Gpu,
    Settings,
    NoVerbs,
    NoStart,
    NotSetUp,
    Late,
    Window,
    Partitioned,
    NoProgress,
    OwnOp,
    Verify,
    Op,
    Layout,
    Tiny,
    Section,
    Uncommitted,
    Arguments,
}
