//! What a queue pair has posted, and the peer's device has yet to acknowledge.
//!
//! The two ends count receives: each send and each marked write takes one. Staged bytes stay in their slot until they
//! have been acknowledged anyway, and a short packet is built where it can stay. So nothing is copied for this.

use std::collections::VecDeque;
use std::ops::Range;

use super::budget::WIDE;
use crate::transport::{Header, Hold, Kept, Missing, Staged, Staging};

/// A packet starts this far into its slot, so that a long payload starts on a cache line.
pub(super) const PACKET_AT: usize = 64 - Header::LONG;

/// What a signalled chain holds until it completes.
pub(super) enum Held {
    /// It is an inline packet, or an empty write.
    Nothing,
    /// A packet that fills this slot.
    Packet(Staged),
    Moves(Hold),
}

impl Held {
    pub fn slot(&self) -> Option<&Staged> {
        if let Self::Packet(slot) | Self::Moves(Hold::Slot { slot, .. }) = self { Some(slot) } else { None }
    }

    /// Gives back its slot, and returns its token.
    #[inline]
    pub fn release(self, pool: &mut Staging) -> Option<u64> {
        match self {
            Self::Nothing => {}
            Self::Packet(slot) | Self::Moves(Hold::Slot { slot, .. }) => pool.give(slot),
            Self::Moves(Hold::Token(token)) => return Some(token),
        }
        None
    }
}

pub(super) struct Chain {
    /// How many work requests its completion stands for.
    pub requests: u32,
    pub receives: Range<u64>,
    pub held: Held,
}

#[derive(Clone)]
#[repr(C)]
struct Inline {
    len: usize,
    bytes: [u8; WIDE.inline as usize],
}

pub(super) struct Unconfirmed {
    /// The receives that have been posted for, and those that are known to have been filled.
    pub posted: u64,
    pub confirmed: u64,
    pub chains: VecDeque<Chain>,
    /// The latest inline packets, each at the place that the low bits of its receive's number give.
    inline: Box<[Inline]>,
}

/// One thing that was posted. It has arrived if the peer's count is past `receive`.
struct Item {
    receive: u64,
    bytes: Vec<u8>,
    mark: Option<u64>,
}

fn bytes_of(slot: &Staged, range: Range<usize>) -> Vec<u8> {
    let mut bytes = vec![0; range.len()];
    slot.region().pack(range.start, &mut bytes);
    bytes
}

/// An item for each fragment of a packet.
fn items_of(packet: &[u8], first: u64, fragment: usize) -> impl Iterator<Item = Item> {
    let (header, payload) = Header::read(packet).expect("a packet that has been sent has a header");
    let (start, rest) = payload.split_at(payload.len().min(fragment));
    let start = header.framed(payload.len(), start);
    let all = [start].into_iter().chain(rest.chunks(fragment).map(Vec::from));
    all.zip(first..).map(|(bytes, receive)| Item { receive, bytes, mark: None })
}

impl Unconfirmed {
    /// For a send queue of this depth.
    pub fn new(depth: usize) -> Self {
        let inline = vec![Inline { len: 0, bytes: [0; _] }; depth.next_power_of_two()].into();
        Self { posted: 0, confirmed: 0, chains: VecDeque::with_capacity(depth), inline }
    }

    /// Where to build the inline packet that is posted next.
    #[inline]
    pub fn room_for_inline(&mut self, len: usize) -> &mut [u8] {
        let packet = &mut self.inline[self.posted as usize & (self.inline.len() - 1)];
        packet.len = len;
        &mut packet.bytes[..len]
    }

    fn inline_items(&self, receives: Range<u64>) -> impl Iterator<Item = Item> {
        receives.flat_map(|receive| {
            let Inline { len, bytes } = &self.inline[receive as usize & (self.inline.len() - 1)];
            items_of(&bytes[..*len], receive, *len)
        })
    }

    /// Copies it all, and gives the slots back. The device has let go of them.
    pub fn keep(&mut self, pool: &mut Staging, fragment: usize) -> Kept {
        let (mut items, mut next, span) = (Vec::new(), self.confirmed, self.confirmed..=self.posted);
        for Chain { receives, held, .. } in std::mem::take(&mut self.chains) {
            let receive = receives.start;
            items.extend(self.inline_items(next..receive));
            next = if matches!(held, Held::Nothing) { receive } else { receives.end };
            match &held {
                Held::Nothing => {}
                Held::Packet(slot) => {
                    items.extend(items_of(&bytes_of(slot, PACKET_AT..slot.region().len()), receive, fragment))
                }
                Held::Moves(Hold::Slot { slot, len, header }) => {
                    items.push(Item { receive, bytes: header.framed(*len, &bytes_of(slot, 0..*len)), mark: None })
                }
                &Held::Moves(Hold::Token(token)) => {
                    items.push(Item { receive, bytes: Vec::new(), mark: (!receives.is_empty()).then_some(token) })
                }
            }
            held.release(pool);
        }
        items.extend(self.inline_items(next..self.posted));
        Box::new(move |count| {
            items.retain(|item| item.receive >= count);
            let marks = items.iter().filter_map(|item| item.mark).collect();
            span.contains(&count)
                .then(|| Missing { stream: items.into_iter().flat_map(|it| it.bytes).collect(), marks })
        })
    }
}
