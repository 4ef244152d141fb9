//! A send, a receive or both, from the start to the status.

use zcoll::{Error, Result, Ticket};

use super::channels::{Channel, Share};
use super::sides::{Receiving, Sending, Started};
use super::{Call, Manner, orphans};
use crate::handler::Failure;
use crate::host::Host;
use crate::status::Status;
use crate::tick;
use crate::types::Held;

#[derive(Clone, Copy)]
pub struct Checked {
    pub send: Option<Sending>,
    pub receive: Option<Receiving>,
}

impl Checked {
    /// `None` if the arguments are not valid.
    #[inline(always)]
    pub unsafe fn new(host: &Host, channel: &Channel, call: &Call) -> Option<Self> {
        // SAFETY: the program's promises.
        unsafe {
            let send =
                if let Some(side) = &call.send { Some(Sending::new(host, channel, side, call.manner)?) } else { None };
            let mut receive =
                if let Some(side) = &call.receive { Some(Receiving::new(host, channel, side)?) } else { None };
            if let (Some(receive), Some(claim)) = (&mut receive, call.claim) {
                receive.wanted = Some(claim);
            }
            Some(Self { send, receive })
        }
    }

    /// The bytes that it sends.
    pub fn len(self) -> usize {
        self.send.map_or(0, |send| send.len())
    }

    /// Starts it as `exchange`, which is new. The send comes first, since its receiver may be waiting.
    #[inline(always)]
    pub unsafe fn start(
        self,
        host: &'static Host,
        channel: &Share,
        exchange: &mut Exchange,
        is_blocking: bool,
    ) -> Result<()> {
        tick::catch_up();
        // SAFETY: the program's promises.
        unsafe {
            if let Some(send) = self.send {
                send.start(host, channel, &mut exchange.send)?;
                if send.manner == Manner::Buffered {
                    orphans::adopt(host, channel.clone(), exchange.split_off_send(host), Some(channel.buffer()));
                }
            }
            if let Some(receive) = self.receive {
                exchange.room = receive.room.len();
                if receive.wanted.is_none() {
                    exchange.status = Status::from_nobody(host);
                }
                if let Err(error) = receive.start(host, channel, &mut exchange.receive, is_blocking) {
                    return Err(exchange.give_up(channel, error));
                }
            }
        }
        Ok(())
    }
}

/// What a persistent request starts.
pub struct Kept {
    checked: Checked,
    /// The program may free its types.
    _held: Vec<Held>,
}

impl Kept {
    pub unsafe fn new(host: &'static Host, mut checked: Checked) -> Result<Box<Self>> {
        let mut held = Vec::new();
        for data in
            checked.send.iter_mut().map(|it| &mut it.data).chain(checked.receive.iter_mut().map(|it| &mut it.room))
        {
            // SAFETY: the handle is still valid, and the copy goes with the data.
            unsafe { data.hold(host, &mut held) }?;
        }
        Ok(Box::new(Self { checked, _held: held }))
    }

    pub fn len(&self) -> usize {
        self.checked.len()
    }

    pub unsafe fn start(&self, host: &'static Host, channel: &Share, exchange: &mut Exchange) -> Result<()> {
        *exchange = Exchange::new(host);
        // SAFETY: the program's promises.
        unsafe { self.checked.start(host, channel, exchange, false) }
    }
}

/// It may be dropped only once it has been settled, on the channel that started it.
pub struct Exchange {
    send: Started,
    receive: Started,
    room: usize,
    pub status: Status,
    is_cut: bool,
}

// SAFETY: its pointers are to the program's memory, which any thread may use.
unsafe impl Send for Exchange {}

impl Exchange {
    /// An exchange that has already completed.
    #[inline(always)]
    pub fn new(host: &Host) -> Self {
        Self {
            send: Started::default(),
            receive: Started::default(),
            room: 0,
            status: Status::empty(host),
            is_cut: false,
        }
    }

    #[inline(always)]
    pub fn is_sending(&self) -> bool {
        self.send.ticket.is_some()
    }

    /// Takes its send out, as an exchange of its own.
    pub fn split_off_send(&mut self, host: &Host) -> Self {
        Self { send: std::mem::take(&mut self.send), ..Self::new(host) }
    }

    /// The ticket of its receive, while that is under way.
    #[inline(always)]
    pub fn ticket(&self) -> Option<Ticket> {
        self.receive.ticket
    }

    pub fn any_ticket(&self) -> Option<Ticket> {
        self.receive.ticket.or(self.send.ticket)
    }

    /// Sees out what is left of it after an error.
    #[cold]
    fn give_up(&mut self, channel: &Channel, error: Error) -> Error {
        let tickets = [self.send.ticket.take(), self.receive.ticket.take()];
        tickets.into_iter().flatten().for_each(|ticket| _ = channel.mailbox.wait(ticket));
        error
    }

    /// Waits for it or looks at it, and gives its outcome if it is over.
    #[inline(always)]
    pub unsafe fn settle(&mut self, host: &Host, channel: &Channel, waits: bool) -> Option<Result<()>> {
        if let Some(ticket) = self.receive.ticket {
            let outcome = if waits { channel.mailbox.wait(ticket) } else { channel.mailbox.look(ticket)? };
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
            let outcome = if waits { channel.mailbox.wait(ticket) } else { channel.mailbox.look(ticket)? };
            self.send.ticket = None;
            if let Err(error) = outcome {
                return Some(Err(error));
            }
        }
        Some(Ok(()))
    }

    #[inline(always)]
    pub fn truncation(&self, host: &Host, channel: &Channel) -> Option<Failure> {
        self.is_cut.then(|| Failure(channel.handler.clone(), host.constant("ERR_TRUNCATE") as std::ffi::c_int))
    }
}
