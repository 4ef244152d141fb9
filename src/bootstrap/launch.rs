//! A process's place in a job, and the exchanges of start-up. Each costs every rank its bytes for
//! every other rank, so words travel only when the job is about to end.

use bytemuck::Pod;

use super::gate::Key;
use super::net;
use crate::error::{Error, Result, refuse};

/// Returns every rank's bytes in rank order. All ranks give the same number.
pub(crate) type Allgather<'a> = Box<dyn FnMut(&[u8]) -> Result<Vec<u8>> + 'a>;

/// The most bytes of a rank's reason that the others hear.
const REASON: usize = 400;

pub(crate) struct Launch<'a> {
    pub rank: usize,
    pub size: usize,
    pub allgather: Allgather<'a>,
}

impl Launch<'_> {
    /// Every rank's bytes, in rank order.
    pub fn gather(&mut self, mine: &[u8]) -> Result<Vec<u8>> {
        let all = (self.allgather)(mine)?;
        if all.len() != self.size * mine.len() || all.chunks(mine.len()).nth(self.rank) != Some(mine) {
            refuse!(Startup, "the allgather must return the bytes of all {} ranks in rank order", self.size);
        }
        Ok(all)
    }

    pub fn exchange<T: Pod>(&mut self, mine: &T) -> Result<Vec<T>> {
        self.gather(bytemuck::bytes_of(mine)).map(|all| bytemuck::pod_collect_to_vec(&all))
    }

    /// The lowest rank that says yes.
    pub fn first(&mut self, own: bool) -> Result<Option<usize>> {
        Ok(self.gather(&[own.into()])?.iter().position(|&theirs| theirs == 1))
    }

    /// The reason that `rank` gives, with its name.
    pub fn reason_of(&mut self, rank: usize, own: &str) -> Result<String> {
        let mut padded = own.as_bytes().to_vec();
        padded.resize(REASON, 0);
        let all = self.gather(&padded)?;
        Ok(format!(
            "on rank {rank}, {}",
            String::from_utf8_lossy(&all[rank * REASON..][..REASON]).trim_end_matches('\0')
        ))
    }

    /// Makes an error on any rank an error on all.
    pub fn agree<T>(&mut self, outcome: Result<T>) -> Result<T> {
        let error = outcome.as_ref().err();
        let states = self.gather(&[error.map_or(0, |error| 1 + u8::from(matches!(error, Error::Device(_))))])?;
        let Some(rank) = states.iter().position(|&state| state > 0) else { return outcome };
        let reason = self.reason_of(rank, &error.map(Error::to_string).unwrap_or_default());
        outcome?;
        Err(if states[rank] == 2 { Error::Device(reason?) } else { Error::Startup(reason?) })
    }

    /// A fresh secret, of which each of the first ranks makes a part.
    pub fn make_key(&mut self) -> Result<Key> {
        let own: Key = net::random()?;
        let all = self.gather(&own.0[..size_of::<Key>().div_ceil(self.size)])?;
        Ok(bytemuck::pod_read_unaligned(&all[..size_of::<Key>()]))
    }
}
