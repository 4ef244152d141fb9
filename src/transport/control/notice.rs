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
    /// Opens a connection, with the name of the sender's host.
    Hello,
    /// Only acknowledges notices.
    Taken,
    /// The sender closes this connection because it has no use for it.
    Rest,
    /// The sender has given the receiver up, and will never hear it again.
    Shun,
    /// The sender is closing in good order.
    Goodbye,
    /// Asks the receiver to find out whether some ranks live, for a rank that cannot reach them.
    Seek,
    /// A rank that was sought lives.
    Found,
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
    /// A rank has died, or has been given up.
    Lost,
    /// Ranks that the sender has seen exit.
    Exited,
    /// A path of the job has been lost, so offload providers are no longer to be used.
    NoOffload,
    /// The sender needs the receiver's progress thread.
    Wake,
    /// Asks how far the receiver has got with shrinking a communicator.
    RollCall,
    /// The answer to `RollCall`.
    Present,
    /// A queue pair with which ports are tried at start-up.
    Trial,
}

const LISTED: usize = 96;

#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Notice {
    subject: u64,
    /// The communicator, where one is meant.
    pub context: u64,
    body: [u8; 496],
}

impl Notice {
    /// A notice that carries a value.
    pub fn new(subject: Subject, context: u64, value: impl Pod) -> Self {
        let mut notice = Self { subject: subject as u64, context, ..Self::zeroed() };
        let bytes = bytemuck::bytes_of(&value);
        notice.body[..bytes.len()].copy_from_slice(bytes);
        notice
    }

    pub fn bare(subject: Subject) -> Self {
        Self::new(subject, 0, ())
    }

    /// Notices that together carry some ranks.
    pub fn listing(subject: Subject, context: u64, ranks: &[usize]) -> impl Iterator<Item = Self> {
        ranks.chunks(LISTED).map(move |some| {
            let list: [u32; LISTED] = std::array::from_fn(|place| some.get(place).map_or(u32::MAX, |&it| it as u32));
            Self::new(subject, context, list)
        })
    }

    pub fn ranks(&self) -> impl Iterator<Item = usize> + use<> {
        self.value::<[u32; LISTED]>().into_iter().take_while(|&rank| rank != u32::MAX).map(|rank| rank as usize)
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
