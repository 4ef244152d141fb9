//! The messages of the control channel, which all have one size.

use bytemuck::{Pod, Zeroable};

macro_rules! subjects {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// What a notice is about.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Subject {
            $($(#[$doc])* $name,)*
        }

        const SUBJECTS: &[Subject] = &[$(Subject::$name,)*];
    };
}

subjects! {
    /// Opens a connection. Its context is 1 on a lifeline.
    Hello,
    /// Only acknowledges notices.
    Taken,
    /// The sender closes this connection because it has no use for it.
    Rest,
    /// The sender closes this connection for good, with a verdict on one of the two.
    LastWord,
    /// A part of the verdicts and the tally that ranks pass on.
    News,
    /// Comes with the ring on which the sender will send packets.
    Ring,
    /// Comes with memory that the node's ranks of a communicator share.
    Segment,
    /// Comes with the sender's shared heap.
    Heap,
    /// The address of the sender's queue pair.
    QueuePair,
    /// The sender's queue pair can receive.
    Ready,
    /// A step of failover between two ranks.
    Failover,
    /// The sender has been waiting for the receiver, in the call described.
    Waiting,
    /// The answer to `Waiting` when nothing is wrong.
    Alive,
    /// The answer to `Waiting` when the communicator has been dropped.
    Closed,
    /// A communicator has failed.
    Failed,
    /// A path of the job has been lost, so offload providers are to be paused. It carries the count of such outages.
    Outage,
    /// The sender needs the receiver's progress thread.
    Wake,
    /// Asks how far the receiver has got with shrinking a communicator.
    RollCall,
    /// The answer to `RollCall`.
    Present,
    /// A queue pair with which ports are tried at start-up.
    Trial,
}

#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Notice {
    subject: u64,
    /// The communicator, where one is meant.
    pub context: u64,
    body: [u8; Notice::BYTES],
}

impl Notice {
    /// The most that one carries.
    pub const BYTES: usize = 496;

    /// A notice that carries a value.
    pub fn new(subject: Subject, context: u64, value: impl Pod) -> Self {
        Self::with_bytes(subject, context, bytemuck::bytes_of(&value))
    }

    pub fn with_bytes(subject: Subject, context: u64, bytes: &[u8]) -> Self {
        let mut notice = Self { subject: subject as u64, context, ..Self::zeroed() };
        notice.body[..bytes.len()].copy_from_slice(bytes);
        notice
    }

    pub fn bare(subject: Subject) -> Self {
        Self::new(subject, 0, ())
    }

    /// What it carries, and then zeros.
    pub fn bytes(&self) -> &[u8] {
        &self.body
    }

    pub(super) fn has_descriptor(&self) -> bool {
        matches!(self.subject(), Some(Subject::Ring | Subject::Segment | Subject::Heap))
    }

    pub fn subject(&self) -> Option<Subject> {
        SUBJECTS.get(self.subject as usize).copied()
    }

    pub fn value<T: Pod>(&self) -> T {
        bytemuck::pod_read_unaligned(&self.body[..size_of::<T>()])
    }
}

/// As much of `text` as fits, padded with zeros.
pub(crate) fn fixed<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|i| text.as_bytes().get(i).copied().unwrap_or(0))
}

pub(crate) fn unfixed(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').to_owned()
}
