//! Tagged sends and receives, and the neighbour exchange.

use std::borrow::Borrow;

use super::NeighbourRanks;
use crate::collective::Operand;
use crate::datatype::{Element, Region};
use crate::engine::{EndpointGuard, Group, Letter, Note, Pending, Tickets, Waiting, Wanted};
use crate::error::Result;
use crate::memory::Access;
use crate::p2p::{Keys, Options, Payload, Receipt, Tag};

/// What a receive got. For any other call it is all zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The sender's rank.
    pub source: usize,
    /// The message's tag.
    pub tag: u32,
    /// The bytes received, which may be fewer than there was room for.
    pub bytes: usize,
}

impl Status {
    /// How many whole `T`s were received.
    pub fn count<T: Element>(&self) -> usize {
        let (datatype, each) = T::describe();
        self.bytes.checked_div(datatype.size() * each).unwrap_or(0)
    }
}

impl From<Letter> for Status {
    fn from(letter: Letter) -> Self {
        Self { source: letter.source, tag: letter.tag, bytes: letter.len }
    }
}

impl From<Receipt> for Status {
    fn from(receipt: Receipt) -> Self {
        Letter::from(receipt).into()
    }
}

/// A request keeps its operands in boxes, so that a lone send or receive pays for one.
pub(super) enum Messages<O> {
    Tagged {
        /// The data, its destination and its tag.
        send: Option<(O, usize, u32)>,
        /// The room, and the source and tag unless any will do.
        receive: Option<(O, Option<usize>, Option<u32>)>,
    },
    Neighbours {
        edges: NeighbourRanks,
        sends: O,
        receives: O,
    },
}

impl<'a> Messages<Operand<'a>> {
    /// The bytes sent, and those for which there is room.
    pub fn len(&self) -> usize {
        match self {
            Self::Tagged { send, receive } => {
                send.as_ref().map_or(0, |send| send.0.len()) + receive.as_ref().map_or(0, |room| room.0.len())
            }
            Self::Neighbours { sends, receives, .. } => sends.len() + receives.len(),
        }
    }

    pub fn boxed(self) -> Messages<Box<Operand<'a>>> {
        match self {
            Self::Tagged { send, receive } => Messages::Tagged {
                send: send.map(|(data, to, tag)| (data.into(), to, tag)),
                receive: receive.map(|(room, from, tag)| (room.into(), from, tag)),
            },
            Self::Neighbours { edges, sends, receives } => {
                Messages::Neighbours { edges, sends: sends.into(), receives: receives.into() }
            }
        }
    }
}

impl<'r, O: Borrow<Operand<'r>>> Messages<O> {
    #[inline]
    pub fn check(&self, group: &Group) -> Result<()> {
        let highest = match self {
            Self::Tagged { send, receive } => {
                send.as_ref().map(|send| send.1).max(receive.as_ref().and_then(|receive| receive.1))
            }
            Self::Neighbours { edges, .. } => edges.highest_rank(),
        };
        group.check_rank(highest)
    }

    /// Starts the transfers. A short send is over when this returns.
    #[inline]
    pub fn start<'a>(&self, group: &'a Group, pending: &'a mut Pending) -> Result<Tickets<'a>>
    where
        'r: 'a,
    {
        group.check()?;
        let (send, receive) = match self {
            Self::Tagged { send, receive } => (send, receive),
            Self::Neighbours { edges, sends, receives } => {
                return Ok(exchange(group, pending, edges, [sends.borrow(), receives.borrow()]));
            }
        };
        let mut tickets = Tickets::new(group, pending, group.tagged_context());
        if let Some((room, from, tag)) = receive {
            let room: &Operand = room.borrow();
            let keys = room.keys(group, *from, None, room.region(), Access::Write);
            tickets.receive_tagged(
                Wanted::first(*from, *tag),
                room.message.signature.fingerprint(),
                room.region(),
                keys,
            );
        }
        if let Some((data, to, tag)) = send {
            let data: &Operand = data.borrow();
            let keys = data.keys(group, Some(*to), None, data.region(), Access::Read);
            tickets.send_tagged((*to, *tag, data.message.signature.fingerprint()), data.region(), keys);
        }
        Ok(tickets)
    }

    fn name(&self) -> &'static str {
        match self {
            Self::Tagged { send: None, .. } => "recv",
            Self::Tagged { receive: None, .. } => "send",
            Self::Tagged { .. } => "sendrecv",
            Self::Neighbours { .. } => "neighbour exchange",
        }
    }

    /// How a wait for the call is shown: by its name, and by the tag of its receive or of a lone send.
    pub fn waiting(&self) -> Waiting {
        let tag = match self {
            Self::Tagged { receive: Some((.., tag)), .. } => *tag,
            Self::Tagged { send, .. } => send.as_ref().map(|send| send.2),
            Self::Neighbours { .. } => None,
        };
        Waiting::Message(self.name(), tag)
    }

    /// Enters the call in the trace if it `began` there, and gives the receipt that its caller is to see.
    #[inline]
    pub fn conclude(&self, group: &Group, began: Option<u64>, received: Option<Receipt>) -> Receipt {
        let received = received.filter(|receipt| matches!(self, Self::Tagged { .. }) && !receipt.is_cancelled());
        if let Some(began) = began {
            let (len, peer) = match self {
                Self::Tagged { send: Some((data, to, _)), .. } => (data.borrow().len(), Some(group.job_rank(*to))),
                Self::Tagged { .. } => (received.map_or(0, |it| it.len), received.map(|it| it.peer)),
                Self::Neighbours { sends, .. } => (sends.borrow().len(), None),
            };
            group.trace_message(self.name(), began, len, peer);
        }
        received.unwrap_or_default()
    }
}

fn exchange<'a>(
    group: &'a Group,
    pending: &'a mut Pending,
    edges: &NeighbourRanks,
    [sends, receives]: [&Operand<'a>; 2],
) -> Tickets<'a> {
    let mut tickets = Tickets::new(group, pending, group.neighbour_context());
    let mut endpoint = tickets.endpoint();
    // The neighbours wait for the sends, so those come first.
    for (index, &(to, tag)) in edges.sends().iter().enumerate() {
        let region = sends.part(index).expect("a pattern has parts");
        let to = (to, Tag::Exact(tag.into()), sends.fingerprint(index));
        let keys = keys(group, &mut endpoint, (sends, index, &region), to.0, Access::Read);
        tickets.send_on(&mut endpoint, to, Options::default(), &region, keys);
    }
    for (index, &(from, tag)) in edges.receives().iter().enumerate() {
        let region = receives.part(index).expect("a pattern has parts");
        let signature = receives.fingerprint(index);
        let keys = keys(group, &mut endpoint, (receives, index, &region), from, Access::Write);
        tickets.receive_on(&mut endpoint, (from, Tag::Exact(tag.into()), signature), Payload { region, keys }, None);
    }
    drop(endpoint);
    edges.sends().first().into_iter().for_each(|&(to, _)| {
        group.note(Note { is_send: true, peer: Some(group.job_rank(to)), tag: None, len: sends.len() })
    });
    tickets
}

/// The keys for a part that goes to or from a rank. The endpoint is released while the part is registered.
#[inline(always)]
fn keys(
    group: &Group,
    endpoint: &mut EndpointGuard,
    (of, index, region): (&Operand, usize, &Region),
    rank: usize,
    access: Access,
) -> Keys {
    if group.engine.registry.is_copied(region) {
        Keys::None
    } else {
        EndpointGuard::unlocked(endpoint, || of.keys(group, Some(rank), Some(index), region, access))
    }
}
