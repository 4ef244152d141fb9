//! The messages of the control channel, which all have one size.

use bytemuck::{Pod, Zeroable};

/// What a notice is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Subject {
    /// The sender is closing in good order.
    Goodbye,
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
    /// The sender has been waiting for the receiver, in the call described.
    Waiting,
    /// The answer to `Waiting` when nothing is wrong. It carries 1 if the sender has yet to reach that call.
    Alive,
    /// The answer to `Waiting` when the communicator has been dropped.
    Closed,
    /// A communicator has failed.
    Failed,
    /// A rank has died.
    Died,
    /// The sender needs the receiver's progress thread.
    Wake,
    /// Asks how far the receiver has got with shrinking a communicator.
    RollCall,
    /// The answer to `RollCall`.
    Present,
    /// Nothing more will come on this connection, since the sender has another.
    Retired,
    /// What follows comes after all that the sender has sent on its other connection.
    Moved,
    /// A queue pair with which ports are tried at start-up.
    Trial,
}

const SUBJECTS: [Subject; 17] = {
    use Subject::*;
    [
        Goodbye, Ring, Segment, Heap, QueuePair, Ready, Waiting, Alive, Closed, Failed, Died, Wake, RollCall, Present,
        Retired, Moved, Trial,
    ]
};

#[derive(Clone, Copy, Pod, Zeroable)]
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

    pub fn subject(&self) -> Option<Subject> {
        SUBJECTS.get(self.subject as usize).copied()
    }

    pub fn value<T: Pod>(&self) -> T {
        bytemuck::pod_read_unaligned(&self.body[..size_of::<T>()])
    }
}
