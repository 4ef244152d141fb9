//! A segment as numbered packets: which have come, and where each belongs.

use std::ops::Range;
use std::time::{Duration, Instant};

use crate::error::Result;
use crate::offload::{Collective, Piece};
use crate::transport::verbs::{Channel, Datagram};

/// How long a rank waits for missing packets after the last one came. It grows whenever a packet
/// that was given up for lost turns up after all.
const GRACE: Range<Duration> = Duration::from_micros(500)..Duration::from_millis(200);

#[derive(Clone, Copy, PartialEq)]
enum Usage {
    Missing,
    Here,
    /// It has been asked for over RC.
    GivenUp,
}

pub(super) struct Packets {
    channel: Channel,
    token: u64,
    pub payload: usize,
    /// The number of the current segment. Every leader counts alike.
    sequence: u64,
    states: Vec<Usage>,
    /// How the current segment's packets divide into blocks.
    blocks: usize,
    per_block: usize,
    /// Packets of later segments. They keep their places in the receive queue, which bounds them.
    early: Vec<Datagram>,
    arrivals: usize,
    grace: Duration,
    /// When packets were last given up, unless one of those has turned up since.
    gave_up: Option<(u64, Instant)>,
}

impl Packets {
    pub fn new(channel: Channel, token: u64, payload: usize, count: usize) -> Self {
        let (states, early) = (vec![Usage::Here; count], Vec::with_capacity(2 * count));
        Self {
            channel,
            token,
            payload,
            sequence: 0,
            states,
            blocks: 1,
            per_block: 0,
            early,
            arrivals: 0,
            grace: GRACE.start,
            gave_up: None,
        }
    }

    /// The bytes of a packet in the segment. Those past the end of their block have none.
    fn bytes(&self, piece: &Piece, index: usize) -> Range<usize> {
        let len = match index.checked_div(self.per_block).filter(|&block| block < self.blocks) {
            None => 0,
            Some(block) => if piece.task == Collective::Bcast { piece.data.len() } else { piece.lens[block] }
                .saturating_sub(index % self.per_block * self.payload),
        };
        index * self.payload..index * self.payload + len.min(self.payload)
    }

    fn indices(&self, blocks: &Range<usize>) -> impl Iterator<Item = usize> + use<> {
        let (all, each) = (self.blocks, self.per_block);
        blocks.clone().flat_map(move |block| block % all * each..(block % all + 1) * each)
    }

    /// Starts a segment of which this rank has the block `own`, and returns the packets to send.
    pub fn begin(&mut self, piece: &Piece, own: Option<usize>) -> Result<Range<usize>> {
        self.sequence += 1;
        self.blocks = if piece.task == Collective::Bcast { 1 } else { piece.lens.len() };
        self.per_block = (piece.data.len() / self.blocks).div_ceil(self.payload);
        let own = own.map_or(0..0, |block| block * self.per_block..(block + 1) * self.per_block);
        for index in 0..self.states.len() {
            self.states[index] =
                if own.contains(&index) || self.bytes(piece, index).is_empty() { Usage::Here } else { Usage::Missing };
        }
        for index in (0..self.early.len()).rev() {
            let datagram = self.early.swap_remove(index);
            self.sort(piece, datagram)?;
        }
        Ok(own)
    }

    /// Sends what it can, and has a value once all have left.
    pub fn send(&mut self, piece: &Piece, unsent: &mut Range<usize>) -> Result<Option<()>> {
        while unsent.start < unsent.end {
            let bytes = self.bytes(piece, unsent.start);
            if !bytes.is_empty() {
                let header = [self.token, self.sequence, unsent.start as u64, 0];
                // SAFETY: the slots were registered with the channel and outlive it. This one is not
                // packed again before the segment ends, and all its packets have left by then.
                if !unsafe { self.channel.try_send(header, piece.data.run_at(bytes.clone()).0, bytes.len()) }? {
                    break;
                }
            }
            unsent.start += 1;
        }
        self.take_in(piece)?;
        Ok((unsent.start == unsent.end && self.channel.is_idle()).then_some(()))
    }

    pub fn take_in(&mut self, piece: &Piece) -> Result<()> {
        while let Some(datagram) = self.channel.receive()? {
            self.sort(piece, datagram)?;
        }
        Ok(())
    }

    fn sort(&mut self, piece: &Piece, datagram: Datagram) -> Result<()> {
        let ([token, sequence, index, _], payload) = self.channel.open(&datagram);
        let (index, is_ours) = (index as usize, token == self.token);
        let state = self.states.get(index).copied().filter(|_| sequence == self.sequence);
        if is_ours && sequence > self.sequence && self.early.len() < self.early.capacity() {
            self.early.push(datagram);
            return Ok(());
        }
        if is_ours && state == Some(Usage::Missing) && payload.len() == self.bytes(piece, index).len() {
            piece.data.unpack(index * self.payload, payload);
            (self.states[index], self.arrivals) = (Usage::Here, self.arrivals + 1);
        } else if let Some((_, when)) =
            self.gave_up.take_if(|last| is_ours && last.0 == sequence && state != Some(Usage::Here))
        {
            self.grace = (2 * (self.grace + when.elapsed())).min(GRACE.end);
        }
        self.channel.recycle(datagram)
    }

    /// Takes in packets, and has a value once those of `blocks` are all here or have stopped coming.
    pub fn settle(
        &mut self,
        piece: &Piece,
        blocks: &Range<usize>,
        quiet: &mut Option<(usize, Instant)>,
    ) -> Result<Option<()>> {
        let now = Instant::now();
        self.take_in(piece)?;
        if self.indices(blocks).all(|index| self.states[index] != Usage::Missing) {
            return Ok(Some(()));
        }
        quiet.take_if(|quiet| quiet.0 != self.arrivals);
        Ok((now - quiet.get_or_insert((self.arrivals, now)).1 > self.grace).then_some(()))
    }

    /// Gives up the missing packets of `blocks`, and marks each in `list` with a 1.
    pub fn close(&mut self, blocks: &Range<usize>, list: &mut [u8]) {
        for index in self.indices(blocks) {
            list[index] = u8::from(self.states[index] == Usage::Missing);
            if list[index] == 1 {
                (self.states[index], self.gave_up) = (Usage::GivenUp, Some((self.sequence, Instant::now())));
            }
        }
    }

    /// The bytes of the packets of `blocks` that are marked in a list.
    pub fn lacking(&self, piece: &Piece, blocks: &Range<usize>, list: &[u8]) -> impl Iterator<Item = Range<usize>> {
        self.indices(blocks).filter(|&index| list[index] == 1).map(|index| self.bytes(piece, index))
    }
}
