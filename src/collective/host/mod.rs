//! The media for real: a call's buffers, the boards of its node, and the transports.

mod boards;
mod network;
mod offloaded;

use std::sync::LazyLock;

pub(super) use self::boards::{Boards, Seat};
pub(super) use self::network::Messages;
pub(super) use self::offloaded::Offloaded;
use super::medium::{ENTRY, WordPair};
use super::schedule::{Buf, Data};
use super::{Operand, Plan};
use crate::convertor::{Place, copy};
use crate::datatype::{Region, View, ViewMut};
use crate::engine::Group;
use crate::memory::Scratch;
use crate::op::{Op, Reducer};
use crate::transport::shm::Stamp;

/// A call's hold on a set of temporaries.
pub(super) struct Temps<'a> {
    /// The two spares, one after the other.
    spares: Operand<'a>,
    temp: Region<'a>,
    /// Whether the route works on a word at the start of `temp`, and not on the call's data.
    is_of_word: bool,
}

impl<'a> Temps<'a> {
    pub fn new(scratch: &'a mut Scratch) -> Self {
        let spares = scratch.registered.as_mut().map(|buffer| ViewMut::from(buffer).into()).unwrap_or_default();
        Self { spares, temp: Region::exclusive(&mut scratch.plain), is_of_word: false }
    }

    pub fn set_word(&mut self, word: u64) {
        self.is_of_word = true;
        self.temp.unpack(0, &word.to_ne_bytes());
    }

    pub fn word(&self) -> u64 {
        let mut word = [0; 8];
        self.temp.pack(0, &mut word);
        u64::from_ne_bytes(word)
    }
}

/// What the data of a call refers to.
pub(super) struct Buffers<'a> {
    pub group: &'a Group,
    pub plan: &'a Plan<'a>,
    pub temps: Option<&'a Temps<'a>>,
    pub stamp: Stamp,
}

impl<'a> Buffers<'a> {
    /// A route that works on a word finds its maximum, whatever op the call has.
    #[inline]
    fn reducer(&self) -> &Reducer {
        static LONGEST: LazyLock<Reducer> =
            LazyLock::new(|| Op::Max.bind(&View::from(&0u64).message).expect("numbers have a maximum"));
        self.plan
            .reducer
            .as_ref()
            .filter(|_| !self.temps.is_some_and(|temps| temps.is_of_word))
            .unwrap_or_else(|| &LONGEST)
    }

    /// The operand that holds the data, and which part of it the data is in. The route's temporary has none.
    #[inline]
    fn holder(&self, data: Data) -> Option<(&Operand<'a>, Option<usize>)> {
        match data.buf {
            Buf::Input => Some((self.plan.input(), None)),
            Buf::Output => Some((&self.plan.output, None)),
            Buf::Temp => None,
            Buf::Spare(_) => self.temps.map(|temps| (&temps.spares, None)),
            Buf::InputPart(rank) => Some((self.plan.input(), Some(rank))),
            Buf::OutputPart(rank) => Some((&self.plan.output, Some(rank))),
        }
    }

    /// Where the data starts. A part is found in the stream of its whole.
    #[inline]
    fn place(&self, data: Data) -> Place<'a> {
        match data.buf {
            Buf::Input => (self.plan.input().region(), data.start),
            Buf::Output => (self.plan.output.region(), data.start),
            _ => Self::other_place(self.plan, self.temps, self.group.size(), data),
        }
    }

    fn other_place(plan: &'a Plan<'a>, temps: Option<&'a Temps<'a>>, size: usize, data: Data) -> Place<'a> {
        let temps = || temps.expect("the route has asked for temporaries");
        match data.buf {
            Buf::InputPart(rank) => (plan.input().region(), plan.input().range(rank, size).start + data.start),
            Buf::OutputPart(rank) => (plan.output.region(), plan.output.range(rank, size).start + data.start),
            // An empty temporary has no memory.
            _ if data.len == 0 => (plan.output.region(), 0),
            Buf::Spare(index) => (temps().spares.region(), index * (temps().spares.len() / 2) + data.start),
            _ => (&temps().temp, data.start),
        }
    }

    /// A part with its own layout, which is quicker to seek in than the whole's.
    #[inline(always)]
    fn part(&self, data: Data) -> Option<Region<'a>> {
        match data.buf {
            Buf::InputPart(rank) => self.plan.input().part(rank),
            Buf::OutputPart(rank) => self.plan.output.part(rank),
            _ => None,
        }
    }

    #[inline(always)]
    fn at<R>(&self, data: Data, work: impl FnOnce(Place) -> R) -> R {
        let part = self.part(data);
        work(match &part {
            Some(part) => (part, data.start),
            None => self.place(data),
        })
    }

    #[inline]
    fn region(&self, data: Data) -> Region<'a> {
        let range = |at| at..at + data.len;
        match self.part(data) {
            Some(part) => part.slice(range(data.start)),
            None => {
                let (region, at) = self.place(data);
                region.slice(range(at))
            }
        }
    }

    #[inline]
    fn copy(&self, to: Data, from: Data) {
        self.at(
            to,
            #[inline(always)]
            |place| {
                self.at(
                    from,
                    #[inline(always)]
                    |from| copy(place, from, to.len),
                )
            },
        );
    }

    fn store(&self, to: Data, entry: WordPair) {
        let (region, at) = self.place(to);
        region.unpack(at, bytemuck::bytes_of(&entry));
    }

    fn load(&self, from: Data) -> WordPair {
        let ((region, at), mut bytes) = (self.place(from), [0; ENTRY]);
        region.pack(at, &mut bytes);
        bytemuck::cast(bytes)
    }
}
