//! A send, a receive or both, from the start to the status.

use zcoll::{Error, Result, Ticket};

use super::channels::Channel;
use super::sides::Started;
use crate::host::Host;
use crate::host::handler::Failure;
use crate::host::status::Status;

/// It may be dropped only once it has been settled, on the channel that started it.
pub struct Exchange {
    pub send: Started,
    pub receive: Started,
    pub room: usize,
    pub status: Status,
    is_cut: bool,
    /// What the mailbox noted in the last look.
    seen: usize,
}

// SAFETY: its pointers are to the program's memory, which any thread may use.
unsafe impl Send for Exchange {}

impl Exchange {
    /// An exchange that has already completed.
    #[inline]
    pub fn new(host: &Host) -> Self {
        Self {
            send: Started::default(),
            receive: Started::default(),
            room: 0,
            status: Status::empty(host),
            is_cut: false,
            seen: 0,
        }
    }

    #[inline]
    pub fn is_sending(&self) -> bool {
        self.send.ticket.is_some()
    }

    /// Takes its send out, as an exchange of its own.
    pub fn split_off_send(&mut self, host: &Host) -> Self {
        Self { send: std::mem::take(&mut self.send), ..Self::new(host) }
    }

    /// The ticket of its receive, while that is under way.
    #[inline]
    pub fn ticket(&self) -> Option<Ticket> {
        self.receive.ticket
    }

    pub fn any_ticket(&self) -> Option<Ticket> {
        self.receive.ticket.or(self.send.ticket)
    }

    /// Sees out what is left of it after an error.
    #[cold]
    pub fn give_up(&mut self, channel: &Channel, error: Error) -> Error {
        let tickets = [self.send.ticket.take(), self.receive.ticket.take()];
        tickets.into_iter().flatten().for_each(|ticket| _ = channel.mailbox.wait(ticket));
        error
    }

    /// Waits for it or looks at it, and gives its outcome if it is over.
    #[inline(always)]
    pub unsafe fn settle(&mut self, host: &Host, channel: &Channel, waits: bool) -> Option<Result<()>> {
        if let Some(ticket) = self.receive.ticket {
            let outcome =
                if waits { channel.mailbox.wait(ticket) } else { channel.mailbox.look(ticket, &mut self.seen)? };
            self.receive.ticket = None;
            match outcome {
                Ok(letter) => {
                    (self.status, self.is_cut) = (Status::of(host, letter, self.room), letter.len > self.room)
                }
                Err(error) => return Some(Err(self.give_up(channel, error))),
            }
        }
        if let Some(copies) = self.receive.copies.take() {
            // SAFETY: the program's promises.
            if let Err(error) = unsafe { copies.deliver_start(host, self.status.bytes()) } {
                return Some(Err(self.give_up(channel, error)));
            }
        }
        if let Some(ticket) = self.send.ticket {
            let outcome =
                if waits { channel.mailbox.wait(ticket) } else { channel.mailbox.look(ticket, &mut self.seen)? };
            self.send.ticket = None;
            if let Err(error) = outcome {
                return Some(Err(error));
            }
        }
        Some(Ok(()))
    }

    #[inline]
    pub fn truncation(&self, host: &Host, channel: &Channel) -> Option<Failure> {
        self.is_cut.then(|| Failure(channel.handler.clone(), host.constant("ERR_TRUNCATE") as std::ffi::c_int))
    }
}
