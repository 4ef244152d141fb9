//! What the network is, and what the ranks take it to be like. Algorithms are chosen by the latter.

use std::net::IpAddr;
use std::time::Duration;

/// How a rank reaches other nodes.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Fabric {
    /// The job has one node, so everything goes through shared memory.
    SharedMemory,
    /// Through an RDMA device.
    #[non_exhaustive]
    Verbs {
        /// The name of the device on this rank's own rail.
        device: String,
        /// The port's number.
        port: u8,
        /// The port's signalling rate in Gb/s.
        rate: f64,
    },
    /// Through TCP.
    #[non_exhaustive]
    Tcp {
        /// The address that this rank listens on, on the rail that short messages take.
        address: IpAddr,
    },
}

impl Fabric {
    /// `shm`, `verbs` or `tcp`, as `ZCOLL_TRANSPORT` spells them.
    pub fn name(&self) -> &'static str {
        match self {
            Self::SharedMemory => "shm",
            Self::Verbs { .. } => "verbs",
            Self::Tcp { .. } => "tcp",
        }
    }
}

/// A network, in nanoseconds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Model {
    /// From the start of the shortest message to its arrival.
    pub latency: f64,
    /// The least time that a message takes up a link, however short it is.
    pub per_message: f64,
    pub per_byte: f64,
    pub per_reduced_byte: f64,
    /// A longer message is announced and answered before it moves.
    pub eager: usize,
    /// Whether it has queue pairs, on which an announced message need not be copied.
    pub moves_memory: bool,
    /// Whether only an announced message is cut across a rank's rails.
    pub is_striped: bool,
}

impl Model {
    /// A 100 Gb/s RDMA fabric. The time for a message is the least that MPI libraries measure through verbs.
    pub const REMOTE_MEMORY: Self = Self {
        latency: 1500.0,
        per_message: 250.0,
        per_byte: 0.08,
        per_reduced_byte: 0.05,
        eager: crate::sge::LONGEST_COPIED,
        moves_memory: true,
        is_striped: false,
    };
    /// 10 Gb/s Ethernet through the kernel.
    pub const STREAMS: Self = Self {
        latency: 25_000.0,
        per_message: 3000.0,
        per_byte: 0.8,
        eager: 256 << 10,
        moves_memory: false,
        ..Self::REMOTE_MEMORY
    };

    /// With a delay and a gap, where those are known. No delay is shorter than the gap.
    pub fn with_times(self, delay: Option<Duration>, gap: Option<Duration>) -> Self {
        let [delay, gap] = [delay, gap].map(|time| time.map(|time| time.as_nanos() as f64));
        let per_message = gap.unwrap_or(self.per_message.min(delay.unwrap_or(f64::MAX)));
        Self { latency: delay.unwrap_or(self.latency).max(per_message), per_message, ..self }
    }

    /// With ports of so many Gb/s, if that is known, of which each rank uses so many `rails` at once.
    pub fn with_ports(self, rate: Option<f64>, rails: usize) -> Self {
        let per_byte = rate.map_or(self.per_byte, |rate| 8.0 / rate) / rails as f64;
        Self { per_byte, is_striped: self.moves_memory && rails > 1, ..self }
    }
}
