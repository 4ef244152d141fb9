//! A send, a receive or both: checked, and then under way.

use std::ffi::c_int;
use std::sync::Arc;

use zcoll::{Letter, Outgoing, Primitive, Result, Ticket, View, ViewMut, Wanted};

use super::channels::Channel;
use super::{Call, Manner, Side, orphans};
use crate::block::Block;
use crate::copies::Copies;
use crate::gpu;
use crate::host::{Failure, Host};
use crate::operand::{Blocks, Described, Operand};
use crate::status::Status;
use crate::types::{Flavour, Held};

/// A side whose peer is `MPI_PROC_NULL` is left out.
#[derive(Clone, Copy)]
pub struct Checked {
    send: Option<(Operand<'static>, usize, u32)>,
    manner: Manner,
    receive: Option<(Operand<'static>, Wanted)>,
    is_from_nobody: bool,
}

impl Side {
    #[inline(always)]
    unsafe fn operand(&self, host: &Host) -> Option<Operand<'static>> {
        // SAFETY: the handle is valid if it is not null.
        let block = unsafe { Block::new(host, self.count, self.of) }?;
        let operand = Operand { base: self.data, blocks: Blocks::One(block) };
        (!operand.is_missing()).then_some(operand)
    }
}

/// The source and the tag of a receive or a probe, if they are valid. `None` takes any.
#[inline(always)]
pub fn pattern(host: &Host, channel: &Channel, from: c_int, tag: c_int) -> Option<(Option<usize>, Option<u32>)> {
    let (from, tag) = ((from != host.any_source).then_some(from as usize), (tag != host.any_tag).then_some(tag as u32));
    let is_valid =
        from.is_none_or(|from| from < channel.size) && tag.is_none_or(|tag| tag <= channel.highest_tag as u32);
    is_valid.then_some((from, tag))
}

/// An operand where it lies, if zcoll can import its type.
#[inline(always)]
unsafe fn in_place(host: &Host, operand: &Operand) -> Option<Described<'static>> {
    let block = operand.blocks()[0];
    // SAFETY: the handle is still valid.
    Some(Described::Whole(operand.base, unsafe { block.datatype(host, Flavour::Bytes) }?, block.count))
}

type Views = (Option<View<'static>>, Option<ViewMut<'static>>);

impl Checked {
    /// `None` if the arguments are not valid.
    #[inline(always)]
    pub unsafe fn new(host: &Host, channel: &Channel, call: &Call) -> Option<Self> {
        let mut checked = Self { send: None, manner: call.manner, receive: None, is_from_nobody: false };
        // SAFETY: the program's promises.
        unsafe {
            if let Some(side) = &call.send {
                let (operand, is_sent) = (side.operand(host)?, side.peer != host.nobody);
                let (to, tag) = pattern(host, channel, if is_sent { side.peer } else { 0 }, side.tag)?;
                checked.send = Some((operand, to?, tag?)).filter(|_| is_sent);
            }
            if let Some(side) = &call.receive {
                let operand = side.operand(host)?;
                checked.is_from_nobody = side.peer == host.nobody;
                let (from, tag) = pattern(host, channel, if checked.is_from_nobody { 0 } else { side.peer }, side.tag)?;
                let wanted = call.claim.map_or(Wanted::First(from, tag), Wanted::Claimed);
                checked.receive = (!checked.is_from_nobody).then_some((operand, wanted));
            }
        }
        Some(checked)
    }

    /// The bytes that it sends.
    pub fn len(&self) -> usize {
        self.send.map_or(0, |send| send.0.len())
    }

    /// Both sides where they lie, if neither needs a copy.
    #[inline(always)]
    unsafe fn views(&self, host: &Host) -> Option<Views> {
        if matches!(self.manner, Manner::Buffered | Manner::Replacing) || gpu::may_have_memory() {
            return None;
        }
        // SAFETY: the program's promises.
        unsafe {
            let data = if let Some(send) = &self.send { Some(in_place(host, &send.0)?.view().ok()?) } else { None };
            let room =
                if let Some(room) = &self.receive { Some(in_place(host, &room.0)?.view_mut().ok()?) } else { None };
            Some((data, room))
        }
    }

    /// A copy of what is sent, and one of the room if need be. The latter starts with the room's bytes, so that what a
    /// short message leaves of them stays.
    #[cold]
    unsafe fn staged(self, host: &'static Host) -> Result<(Views, Box<Copies>)> {
        // SAFETY: the program's promises, and the caller keeps the copies.
        unsafe {
            let room = Self { send: None, manner: Manner::Standard, ..self }.views(host).and_then(|views| views.1);
            let copied = [self.send.map(|send| send.0), self.receive.filter(|_| room.is_none()).map(|room| room.0)];
            let mut copies = Copies::new(host, Primitive::Byte, copied, true)?;
            copied[1].map(|_| copies.hold_types(host)).transpose()?;
            let [from, to] = copies.described();
            let views = (from.map(|it| it.view()).transpose()?, room.or(to.map(|it| it.view_mut()).transpose()?));
            Ok((views, copies))
        }
    }

    #[inline(always)]
    fn addressed(&self, (data, room): Views) -> (Option<Outgoing<'static>>, Option<(ViewMut<'static>, Wanted)>) {
        let is_synchronous = self.manner == Manner::Synchronous;
        let send = data.zip(self.send).map(|(data, (_, to, tag))| Outgoing { data, to, tag, is_synchronous });
        (send, room.zip(self.receive.map(|receive| receive.1)))
    }

    /// It before any of it has ended.
    #[inline(always)]
    pub fn unstarted(&self, host: &Host) -> Exchange {
        let status = if self.is_from_nobody { Status::from_nobody(host) } else { Status::empty(host) };
        let room = self.receive.map_or(0, |room| room.0.blocks()[0].len());
        Exchange { tickets: [None; 2], channel: None, room, status, is_cut: false, copies: None }
    }

    /// Carries it out. Returns its status, and whether the message was too long.
    #[inline(always)]
    pub unsafe fn run(&self, host: &'static Host, channel: &Arc<Channel>) -> Result<(Status, bool)> {
        // SAFETY: the program's promises.
        let Some(views) = (unsafe { self.views(host) }) else {
            // SAFETY: the program's promises.
            return unsafe { Self::run_staged(*self, host, channel) };
        };
        let ((send, receive), mut exchange) = (self.addressed(views), self.unstarted(host));
        let letter = channel.mailbox.exchange(send, receive)?;
        self.receive.inspect(|_| exchange.note(host, letter));
        Ok((exchange.status, exchange.is_cut))
    }

    #[cold]
    unsafe fn run_staged(self, host: &'static Host, channel: &Arc<Channel>) -> Result<(Status, bool)> {
        // SAFETY: the program's promises.
        unsafe {
            let mut exchange = self.start(host, channel)?;
            exchange.settle(host, true).transpose().map(|_| (exchange.status, exchange.is_cut))
        }
    }

    #[inline(always)]
    pub unsafe fn start(&self, host: &'static Host, channel: &Arc<Channel>) -> Result<Exchange> {
        let mut exchange = self.unstarted(host);
        // SAFETY: the program's promises, and the copies stay until the tickets have their outcomes.
        exchange.tickets = unsafe {
            let views = match self.views(host) {
                Some(views) => views,
                None => self.staged(host).map(|(views, copies)| (views, exchange.copies = Some(copies)).0)?,
            };
            let (send, receive) = self.addressed(views);
            channel.mailbox.start(send, receive)?
        };
        exchange.channel = exchange.tickets.iter().any(Option::is_some).then(|| channel.clone());
        if self.manner == Manner::Buffered {
            orphans::adopt(host, std::mem::replace(&mut exchange, self.unstarted(host)));
        }
        Ok(exchange)
    }
}

/// What a persistent request starts.
pub struct Kept {
    pub channel: Arc<Channel>,
    checked: Checked,
    /// The program may free its types.
    _held: Vec<Held>,
}

impl Kept {
    pub unsafe fn new(host: &'static Host, channel: &Arc<Channel>, mut checked: Checked) -> Result<Box<Self>> {
        let mut held = Vec::new();
        for operand in checked.send.iter_mut().map(|it| &mut it.0).chain(checked.receive.iter_mut().map(|it| &mut it.0))
        {
            let block = operand.blocks()[0];
            // SAFETY: the handle is still valid, and the copy goes with the block.
            let of = block.of.map(|of| unsafe { of.held(host, &mut held) }).transpose()?;
            operand.blocks = Blocks::One(Block { of, ..block });
        }
        Ok(Box::new(Self { channel: channel.clone(), checked, _held: held }))
    }

    pub unsafe fn start(&self, host: &'static Host) -> Result<Exchange> {
        // SAFETY: the program's promises.
        unsafe { self.checked.start(host, &self.channel) }
    }
}

/// It may be dropped only once it has been settled.
pub struct Exchange {
    /// Of the send and of the receive, while they are under way.
    tickets: [Option<Ticket>; 2],
    /// There is none if it ended as it started.
    channel: Option<Arc<Channel>>,
    room: usize,
    pub status: Status,
    is_cut: bool,
    copies: Option<Box<Copies>>,
}

// SAFETY: its pointers are to the program's memory, which any thread may use.
unsafe impl Send for Exchange {}

impl Exchange {
    #[inline]
    pub fn channel(&self) -> Option<&Arc<Channel>> {
        self.channel.as_ref()
    }

    /// What it takes to cancel its receive.
    #[inline]
    pub fn receive(&self) -> Option<(*const Channel, Ticket)> {
        self.channel().map(Arc::as_ptr).zip(self.tickets[1])
    }

    #[inline]
    fn note(&mut self, host: &Host, letter: Letter) {
        (self.status, self.is_cut) = (Status::of(host, letter, self.room), letter.len > self.room);
    }

    /// Waits for it or looks at it, and gives its outcome if it is over.
    #[inline]
    pub unsafe fn settle(&mut self, host: &Host, waits: bool) -> Option<Result<()>> {
        let mut outcome = Ok(());
        for side in 0..2 {
            let (Some(ticket), Some(channel)) = (self.tickets[side], &self.channel) else { continue };
            // After an error the communicator has failed, so a wait soon ends.
            let found =
                if waits || outcome.is_err() { channel.mailbox.wait(ticket) } else { channel.mailbox.look(ticket)? };
            self.tickets[side] = None;
            match found {
                Ok(letter) if side == 1 => self.note(host, letter),
                Ok(_) => {}
                Err(error) => outcome = Err(error),
            }
        }
        // SAFETY: the program's promises.
        Some(outcome.and_then(|()| self.copies.take().map_or(Ok(()), |copies| unsafe { copies.deliver(host) })))
    }

    #[inline]
    pub fn truncation(&self, host: &Host) -> Option<Failure> {
        self.channel().filter(|_| self.is_cut).map(|channel| super::truncation(host, channel))
    }
}
