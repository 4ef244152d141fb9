//! A point-to-point call whose arguments have been checked, and starting it, once or again and again.

use zcoll::Result;

use super::arguments::{MessageCall, SendMode};
use super::channels::{Channel, Share};
use super::exchange::Exchange;
use super::orphans;
use super::sides::{Receiving, Sending};
use crate::data::types::Held;
use crate::host::status::Status;
use crate::host::{Host, tick};

#[derive(Clone, Copy)]
pub struct Checked {
    pub send: Option<Sending>,
    pub receive: Option<Receiving>,
}

impl Checked {
    /// `None` if the arguments are not valid.
    #[inline(always)]
    pub unsafe fn new(host: &Host, channel: &Channel, call: &MessageCall) -> Option<Self> {
        // SAFETY: the program's promises.
        unsafe {
            let send =
                if let Some(side) = &call.send { Some(Sending::new(host, channel, side, call.mode)?) } else { None };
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
                if send.mode == SendMode::Buffered {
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
