//! The error that has failed a communicator, as it travels to the other ranks.

use bytemuck::{Pod, Zeroable};

use crate::error::{Error, ErrorKind};
use crate::transport::control::{fixed, unfixed};

/// The kinds that other ranks see as they are. Any other kind is `Failed` there.
const KINDS: [ErrorKind; 5] =
    [ErrorKind::Mismatch, ErrorKind::RankLost, ErrorKind::Timeout, ErrorKind::System, ErrorKind::Offload];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Verdict {
    /// A place in `KINDS`, or any higher number.
    kind: u32,
    /// The rank that is lost, or else the rank on which the error arose.
    rank: u32,
    text: [u8; 488],
}

impl Verdict {
    /// A provider's error is only this rank's, unless the job `has_lost_providers` with a path.
    pub fn new(error: &Error, here: usize, has_lost_providers: bool) -> Self {
        let (rank, text) = match error {
            Error::RankLost { rank, how } => (*rank, how.clone()),
            Error::Mismatch(text) | Error::Failed(text) => (here, text.clone()),
            other => (here, other.to_string()),
        };
        let is_same = |&kind: &ErrorKind| kind == error.kind() && (kind != ErrorKind::Offload || has_lost_providers);
        Self {
            kind: KINDS.iter().position(is_same).unwrap_or(KINDS.len()) as u32,
            rank: rank as u32,
            text: fixed(&text),
        }
    }

    pub fn error(&self) -> Error {
        let (rank, text) = (self.rank as usize, unfixed(&self.text));
        match KINDS.get(self.kind as usize) {
            Some(ErrorKind::Mismatch) => Error::Mismatch(text),
            Some(ErrorKind::RankLost) => Error::RankLost { rank, how: text },
            Some(ErrorKind::Timeout) => Error::Timeout(text),
            Some(ErrorKind::Offload) => Error::Offload(text),
            Some(_) => Error::System(format!("on rank {rank} of the job, {text}")),
            None => Error::Failed(format!("on rank {rank} of the job, {text}")),
        }
    }
}
