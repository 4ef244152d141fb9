//! A send and a receive whose arguments have been checked, and starting each.

use std::ffi::c_int;

use zcoll::{Datatype, Error, Primitive, Result, Ticket, Wanted};

use super::arguments::{MessageArgs, SendMode};
use super::channels::Channel;
use crate::data::block::Block;
use crate::data::copies::Copies;
use crate::data::operand::{Blocks, Described, Operand};
use crate::data::types::{Flavour, Held, Type};
use crate::host::{Host, Pointer, gpu};

/// A side that has been started: its ticket while it is under way, and any copy that stands in for the program's memory.
#[derive(Default)]
pub struct Started {
    pub ticket: Option<Ticket>,
    pub copies: Option<Box<Copies>>,
}

#[derive(Clone, Copy)]
pub struct Data {
    base: Pointer,
    of: Option<&'static Type>,
    count: usize,
}

impl Data {
    /// `None` if the arguments are not valid.
    #[inline(always)]
    unsafe fn new(host: &Host, side: &MessageArgs) -> Option<Self> {
        // SAFETY: the handle is valid if it is not null.
        let block @ Block { of, count, .. } = unsafe { Block::new(host, side.count, side.of) }?;
        let data = Self { base: side.data, of, count };
        // SAFETY: the type has been found valid.
        let is_valid = unsafe { block.is_committed(host) } && !(side.data.is_null() && data.operand().is_missing());
        is_valid.then_some(data)
    }

    #[inline]
    fn block(self) -> Block {
        Block { of: self.of, count: self.count, offset: 0 }
    }

    #[inline]
    fn operand(self) -> Operand<'static> {
        Operand { base: self.base, blocks: Blocks::One(self.block()) }
    }

    #[inline]
    pub fn len(self) -> usize {
        self.block().len()
    }

    /// Its type in zcoll, if zcoll can work on it where it lies.
    #[inline(always)]
    unsafe fn datatype(self, host: &Host) -> Option<&'static Datatype> {
        // SAFETY: the handle is still valid.
        if gpu::was_found() { None } else { unsafe { self.block().datatype(host, Flavour::Bytes) } }
    }

    /// Takes the type under a handle that the program cannot free.
    pub unsafe fn hold(&mut self, host: &'static Host, held: &mut Vec<Held>) -> Result<()> {
        // SAFETY: the handle is still valid, and the caller keeps the copy.
        self.of = self.of.map(|of| unsafe { of.held(host, held) }).transpose()?;
        Ok(())
    }
}

/// The source and the tag of a receive or a probe, if they are valid. `None` takes any.
#[inline]
pub fn pattern(host: &Host, channel: &Channel, from: c_int, tag: c_int) -> Option<(Option<usize>, Option<u32>)> {
    let from = if (from as usize) < channel.size {
        Some(from as usize)
    } else if from == host.any_source {
        None
    } else {
        return None;
    };
    let tag = if tag as u32 <= channel.highest_tag as u32 {
        Some(tag as u32)
    } else if tag == host.any_tag {
        None
    } else {
        return None;
    };
    Some((from, tag))
}

fn whole(described: Option<Described<'_>>) -> (&Datatype, Pointer, usize) {
    let Some(Described::Whole(origin, of, count)) = described else { unreachable!("a message is one block") };
    (of, origin, count)
}

#[derive(Clone, Copy)]
pub struct Sending {
    pub data: Data,
    /// `None` for `MPI_PROC_NULL`.
    to: Option<usize>,
    tag: u32,
    pub mode: SendMode,
}

impl Sending {
    /// `None` if the arguments are not valid.
    #[inline(always)]
    pub unsafe fn new(host: &Host, channel: &Channel, side: &MessageArgs, mode: SendMode) -> Option<Self> {
        let (to, tag) = (Some(side.peer as usize).filter(|&to| to < channel.size), side.tag as u32);
        if tag > channel.highest_tag as u32 || (to.is_none() && side.peer != host.nobody) {
            return None;
        }
        // SAFETY: the program's promises.
        Some(Self { data: unsafe { Data::new(host, side) }?, to, tag, mode })
    }

    pub fn len(&self) -> usize {
        self.to.map_or(0, |_| self.data.len())
    }

    #[inline(always)]
    pub unsafe fn start(self, host: &Host, channel: &Channel, started: &mut Started) -> Result<()> {
        let (Some(to), data) = (self.to, self.data) else { return Ok(()) };
        // SAFETY: the program's promises.
        unsafe {
            if let (SendMode::Standard | SendMode::Synchronous, Some(of)) = (self.mode, data.datatype(host)) {
                match channel.mailbox.send(
                    (of, data.base, data.count),
                    to,
                    self.tag,
                    self.mode == SendMode::Synchronous,
                ) {
                    Ok(ticket) => {
                        started.ticket = ticket;
                        return Ok(());
                    }
                    Err(error) => unless_of_layout(error)?,
                }
            }
            Self { ..self }.start_copy(host, channel, to).map(|copy| *started = copy)
        }
    }

    #[cold]
    unsafe fn start_copy(self, host: &Host, channel: &Channel, to: usize) -> Result<Started> {
        // SAFETY: the program's promises, and the copy stays with the ticket.
        unsafe {
            let mut copies = Copies::new(host, Primitive::Byte, [Some(self.data.operand()), None], false)?;
            let ticket =
                channel.mailbox.send(whole(copies.described()[0]), to, self.tag, self.mode == SendMode::Synchronous)?;
            Ok(Started { ticket, copies: Some(copies) })
        }
    }
}

/// Passes on an error that a copy would not cure.
#[cold]
fn unless_of_layout(error: Error) -> Result<()> {
    if matches!(error, Error::Overlap | Error::Datatype(_)) { Ok(()) } else { Err(error) }
}

#[derive(Clone, Copy)]
pub struct Receiving {
    pub room: Data,
    /// `None` for `MPI_PROC_NULL`.
    pub wanted: Option<Wanted>,
}

impl Receiving {
    /// `None` if the arguments are not valid.
    #[inline(always)]
    pub unsafe fn new(host: &Host, channel: &Channel, side: &MessageArgs) -> Option<Self> {
        let is_from_nobody = side.peer == host.nobody;
        let (from, tag) = pattern(host, channel, if is_from_nobody { 0 } else { side.peer }, side.tag)?;
        let wanted = if is_from_nobody { None } else { Some(Wanted::first(from, tag)) };
        // SAFETY: the program's promises.
        Some(Self { room: unsafe { Data::new(host, side) }?, wanted })
    }

    #[inline(always)]
    pub unsafe fn start(
        self,
        host: &'static Host,
        channel: &Channel,
        started: &mut Started,
        is_blocking: bool,
    ) -> Result<()> {
        let (Some(wanted), room) = (self.wanted, self.room) else { return Ok(()) };
        // SAFETY: the program's promises.
        unsafe {
            if let Some(of) = room.datatype(host) {
                match channel.mailbox.receive((of, room.base, room.count), wanted, is_blocking) {
                    Ok(ticket) => {
                        started.ticket = Some(ticket);
                        return Ok(());
                    }
                    Err(error) => unless_of_layout(error)?,
                }
            }
            Self::start_copy(Data { ..room }, host, channel, wanted).map(|copy| *started = copy)
        }
    }

    /// Receives into a copy, of which only the message's bytes are delivered.
    #[cold]
    unsafe fn start_copy(room: Data, host: &'static Host, channel: &Channel, wanted: Wanted) -> Result<Started> {
        // SAFETY: the program's promises, and the copy stays with the ticket.
        unsafe {
            let mut copies = Copies::empty(Primitive::Byte, [None, Some(room.operand())], true)?;
            copies.hold_types(host)?;
            let ticket = channel.mailbox.receive(whole(copies.described()[1]), wanted, false)?;
            Ok(Started { ticket: Some(ticket), copies: Some(copies) })
        }
    }
}
