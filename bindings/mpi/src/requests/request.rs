//! The requests of the calls that zcoll has taken.

use std::ffi::c_int;
use std::sync::Arc;
use std::time::{Duration, Instant};

use zcoll::{Comm, Error, Result, Ticket};

use super::flushing::Flushing;
use crate::calls::mode::SETUP;
use crate::calls::stats::{self, Outcome, Row};
use crate::data::copies::Copies;
use crate::host::Host;
use crate::host::handler::{Failure, Handler};
use crate::host::status::Status;
use crate::transfers::channels::{Channel, Share};
use crate::transfers::checked::Kept;
use crate::transfers::exchange::Exchange;

pub type Request = zcoll::Request<Vec<u8>, 0>;

/// Only the thread that the program lets complete or start it has it.
pub struct TakenCall {
    pub work: Work,
    pub phase: Phase,
}

pub enum Work {
    Collective(Box<Collective>),
    /// A persistent call has what it starts again in `kept`.
    Messages {
        exchange: Exchange,
        channel: Share,
        name: &'static str,
        kept: Option<Box<Kept>>,
    },
    Flush(Flushing),
}

pub struct Collective {
    /// First, so that it ends before the copies are freed.
    pub request: Request,
    pub copies: Option<Box<Copies>>,
    /// A persistent call has its own, since ranks may start those in different orders.
    pub own_comm: Option<Comm>,
    pub handler: Arc<Handler>,
    pub row: Row,
    pub bytes: usize,
}

pub enum Phase {
    Inactive,
    Running,
    Done(Option<Box<Error>>),
}

impl Collective {
    unsafe fn settle(&mut self, host: &Host, limit: Option<Duration>) -> Option<Result<()>> {
        let outcome = match limit {
            Some(limit) => self.request.wait_timeout(limit).transpose()?,
            None => self.request.wait(),
        };
        // SAFETY: the program's promises.
        Some(outcome.and_then(|_| self.copies.iter().try_for_each(|it| unsafe { it.deliver(host) })))
    }
}

impl TakenCall {
    #[inline]
    pub fn is_persistent(&self) -> bool {
        match &self.work {
            Work::Collective(call) => call.own_comm.is_some(),
            Work::Messages { kept, .. } => kept.is_some(),
            Work::Flush(_) => false,
        }
    }

    #[inline]
    pub fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Running)
    }

    /// The receive that `MPI_Cancel` would end.
    #[inline]
    pub fn receive(&self) -> Option<(*const Channel, Ticket)> {
        let Work::Messages { exchange, channel, .. } = &self.work else { return None };
        Some((&raw const **channel, exchange.ticket()?))
    }

    /// Starts a persistent call.
    pub unsafe fn restart(&mut self, host: &'static Host) -> Result<()> {
        if !(self.is_persistent() && matches!(self.phase, Phase::Inactive)) {
            return Err(Error::Argument("the request is active; complete it before starting it again".into()));
        }
        let start = SETUP.keeps_stats.then(Instant::now);
        // SAFETY: the program's promises.
        let bytes = unsafe {
            match &mut self.work {
                Work::Collective(call) => {
                    call.copies.iter_mut().try_for_each(|copies| copies.refill(host))?;
                    call.own_comm.iter_mut().try_for_each(|comm| call.request.start(comm))?;
                    call.bytes
                }
                Work::Messages { exchange, channel, kept, .. } => {
                    let kept = kept.as_ref().expect("it is persistent");
                    kept.start(host, channel, exchange)?;
                    kept.len()
                }
                Work::Flush(_) => unreachable!("a flush is not persistent"),
            }
        };
        self.phase = Phase::Running;
        start.into_iter().for_each(|start| stats::record(self.row(), 1, bytes, start.elapsed()));
        Ok(())
    }

    /// The rank of the job that its messages still wait for, and their tag, where those are known.
    pub fn awaited(&self) -> Option<(Option<usize>, Option<u32>)> {
        let Work::Messages { exchange, channel, .. } = &self.work else { return None };
        let (_, peer, tag) = channel.mailbox.describe(exchange.any_ticket()?);
        Some((peer, tag))
    }

    /// The rank of the job whose message it has received.
    #[inline]
    pub fn source(&self) -> Option<usize> {
        let Work::Messages { exchange, channel, .. } = &self.work else { return None };
        channel.mailbox.rank_in_job(exchange.status.source()?)
    }

    pub fn row(&self) -> Row {
        match &self.work {
            Work::Collective(call) => call.row,
            Work::Messages { channel, name, .. } => channel.row(name),
            Work::Flush(_) => Row::Message("buffer_iflush", Outcome::Handled("from its own copies")),
        }
    }

    /// Returns whether the call is over. A collective is waited for as long as `limit` says. With any limit, messages
    /// are only looked at.
    #[inline(always)]
    pub unsafe fn settle(&mut self, host: &Host, limit: Option<Duration>) -> bool {
        // SAFETY: the program's promises.
        unsafe {
            match &mut self.work {
                _ if !matches!(self.phase, Phase::Running) => true,
                Work::Messages { exchange, channel, .. } if !channel.keeps_stats => {
                    self.phase.note(exchange.settle(host, channel, limit.is_none()))
                }
                _ => self.settle_and_count(host, limit),
            }
        }
    }

    #[inline(never)]
    unsafe fn settle_and_count(&mut self, host: &Host, limit: Option<Duration>) -> bool {
        let start = SETUP.keeps_stats.then(Instant::now);
        // SAFETY: the program's promises.
        let outcome = unsafe {
            match &mut self.work {
                Work::Collective(call) => call.settle(host, limit),
                Work::Messages { exchange, channel, .. } => exchange.settle(host, channel, limit.is_none()),
                Work::Flush(flush) => flush.settle(host, limit).then_some(Ok(())),
            }
        };
        start.into_iter().for_each(|start| stats::record(self.row(), 0, 0, start.elapsed()));
        self.phase.note(outcome)
    }

    #[inline]
    pub fn status(&self, host: &Host) -> Status {
        match &self.work {
            Work::Collective(_) | Work::Flush(_) => Status::empty(host),
            Work::Messages { exchange, .. } => exchange.status,
        }
    }

    /// How a call that is over has failed, if it has.
    #[inline]
    pub fn failure(&self, host: &Host) -> Option<Failure> {
        match (&self.phase, &self.work) {
            (Phase::Done(Some(error)), _) => Some(self.report(host, error)),
            (_, Work::Messages { exchange, channel, .. }) => exchange.truncation(host, channel),
            _ => None,
        }
    }

    /// Prints an error.
    #[cold]
    pub fn report(&self, host: &Host, error: &Error) -> Failure {
        crate::say::say(format_args!("the MPI call {} has failed: {error}", self.row().name()));
        let handler = match &self.work {
            Work::Collective(call) => call.handler.clone(),
            Work::Messages { channel, .. } => channel.handler.clone(),
            Work::Flush(_) => Handler::new(host.comm_self),
        };
        Failure(handler, host.constant("ERR_OTHER") as c_int)
    }
}

impl Phase {
    /// Takes the outcome of a running call, and returns whether it has one.
    #[inline(always)]
    fn note(&mut self, outcome: Option<Result<()>>) -> bool {
        match outcome {
            Some(Ok(())) => *self = Self::Done(None),
            Some(Err(error)) => *self = Self::Done(Some(error.into())),
            None => return false,
        }
        true
    }
}
