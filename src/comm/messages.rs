//! Tagged sends and receives, and the neighbour exchange.

use std::borrow::Borrow;

use super::NeighbourRanks;
use crate::collective::Operand;
use crate::datatype::{Element, Region};
use crate::engine::{Group, Locked, Note, Pending, Signal, Transfers, Wait, Waiting};
use crate::error::{Error, Result};
use crate::memory::Access;
use crate::p2p::{Endpoint, Keys, Payload, Receipt, Tag};
use crate::status::clock;

/// The mean bytes of the parts that an exchange receives with no transfers.
const SHORT: usize = 1024;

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

impl From<Receipt> for Status {
    fn from(receipt: Receipt) -> Self {
        Self { source: receipt.peer, tag: receipt.tag as u32, bytes: receipt.len }
    }
}

/// A request keeps its operands in boxes, so that a lone send or receive pays for one.
pub(super) enum Messages<O = Operand> {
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

impl Messages {
    /// The bytes sent, and those for which there is room.
    pub fn len(&self) -> usize {
        match self {
            Self::Tagged { send, receive } => {
                send.as_ref().map_or(0, |send| send.0.len()) + receive.as_ref().map_or(0, |room| room.0.len())
            }
            Self::Neighbours { sends, receives, .. } => sends.len() + receives.len(),
        }
    }

    pub fn boxed(self) -> Messages<Box<Operand>> {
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

impl<O: Borrow<Operand>> Messages<O> {
    #[inline(always)]
    pub fn check(&self, group: &Group) -> Result<()> {
        let highest = match self {
            Self::Tagged { send, receive } => {
                send.as_ref().map(|send| send.1).max(receive.as_ref().and_then(|receive| receive.1))
            }
            Self::Neighbours { edges, .. } => edges.sends().iter().chain(edges.receives()).map(|edge| edge.0).max(),
        };
        match highest {
            Some(rank) if rank >= group.size() => Err(no_rank(rank, group)),
            _ => Ok(()),
        }
    }

    /// Starts the transfers. A short send is over when this returns.
    #[inline(always)]
    pub fn start<'a>(&self, group: &'a Group, pending: &'a mut Pending, is_blocking: bool) -> Result<Transfers<'a>> {
        group.check()?;
        let (send, receive) = match self {
            Self::Tagged { send, receive } => (send, receive),
            Self::Neighbours { edges, sends, receives } => {
                return Ok(exchange(group, pending, edges, [sends.borrow(), receives.borrow()], is_blocking));
            }
        };
        let mut transfers = Transfers::new(group, pending, group.tagged_context());
        if let Some((room, from, tag)) = receive {
            let room: &Operand = room.borrow();
            group.note(Note {
                is_send: false,
                peer: from.map(|rank| group.job_rank(rank)),
                tag: *tag,
                len: room.len(),
            });
            let (tag, signature) =
                (tag.map_or(Tag::Any, |tag| Tag::Is(tag.into())), room.message.signature.fingerprint());
            let keys = room.keys(group, *from, None, room.region(), Access::Write);
            transfers.receive(*from, tag, signature, Payload { region: room.region().clone(), keys }, None);
        }
        if let Some((data, to, tag)) = send {
            let data: &Operand = data.borrow();
            let keys = data.keys(group, Some(*to), None, data.region(), Access::Read);
            transfers.send(*to, Tag::Is((*tag).into()), data.message.signature.fingerprint(), data.region(), keys);
            group.note(Note { is_send: true, peer: Some(group.job_rank(*to)), tag: Some(*tag), len: data.len() });
        }
        Ok(transfers)
    }

    fn name(&self) -> &'static str {
        match self {
            Self::Tagged { send: None, .. } => "recv",
            Self::Tagged { receive: None, .. } => "send",
            Self::Tagged { .. } => "sendrecv",
            Self::Neighbours { .. } => "neighbour exchange",
        }
    }

    /// The tag of its receive, or of a lone send.
    fn tag(&self) -> Option<u32> {
        match self {
            Self::Tagged { receive: Some((.., tag)), .. } => *tag,
            Self::Tagged { send, .. } => send.as_ref().map(|send| send.2),
            Self::Neighbours { .. } => None,
        }
    }

    /// Enters it in the trace as it ends. A call that has not blocked has no start, and is shown as a moment.
    #[inline]
    pub fn trace(&self, group: &Group, began: Option<u64>, received: &Receipt) {
        let Some(trace) = &group.engine.trace else { return };
        let (len, peer) = match self {
            Self::Tagged { send: Some((data, to, _)), .. } => (data.borrow().len(), Some(*to)),
            Self::Tagged { .. } => (received.len, Some(received.peer)),
            Self::Neighbours { sends, .. } => (sends.borrow().len(), None),
        };
        trace.message(
            group,
            self.name(),
            began.unwrap_or_else(clock::ticks),
            len,
            peer.map(|rank| group.job_rank(rank)),
        );
    }

    /// A task's lone receive that is unwanted before it has been matched ends with nothing.
    pub async fn finish(&self, group: &Group, mut transfers: Transfers<'_>, task: Option<&Signal>) -> Result<Receipt> {
        let (may_withdraw, mut receipt) = (matches!(self, Self::Tagged { send: None, .. }), None);
        let look = || {
            if may_withdraw && task.is_some_and(Signal::is_unwanted) && transfers.withdraw() {
                return Wait::Ready(Ok(()));
            }
            let found = transfers.look(&mut receipt);
            // Transfers go on by themselves.
            if let Some(task) = task.filter(|_| !matches!(found, Wait::Ready(_))) {
                task.sleep();
            }
            match (found, receipt) {
                (Wait::Ready(outcome), Some(receipt)) => Wait::Received(outcome, receipt.peer),
                (found, _) => found,
            }
        };
        if let Err((error, _)) = group.until(Waiting::Message(self.name(), self.tag()), look).await? {
            return Err(Box::pin(group.fail_transfer(error)).await);
        }
        let receipt = receipt.filter(|_| matches!(self, Self::Tagged { .. }));
        Ok(receipt.map(|receipt| Receipt { peer: group.rank_of(receipt.peer), ..receipt }).unwrap_or_default())
    }
}

#[cold]
pub(super) fn no_rank(rank: usize, group: &Group) -> Error {
    Error::Argument(format!("there is no rank {rank}; the ranks are 0 to {}", group.size() - 1))
}

fn exchange<'a>(
    group: &'a Group,
    pending: &'a mut Pending,
    edges: &NeighbourRanks,
    [sends, receives]: [&Operand; 2],
    is_blocking: bool,
) -> Transfers<'a> {
    let mut transfers = Transfers::new(group, pending, group.neighbour_context());
    let mut endpoint = transfers.endpoint();
    // The neighbours wait for the sends, so those come first.
    for (index, &(to, tag)) in edges.sends().iter().enumerate() {
        let region = sends.part(index).expect("a pattern has parts");
        let keys = keys(group, &mut endpoint, (sends, index, &region), to, Access::Read);
        transfers.send_on(&mut endpoint, (to, Tag::Exact(tag.into()), sends.fingerprint(index)), &region, keys);
    }
    // A longer message is better copied once, into a receive that waits for it.
    let is_short = receives.len() <= SHORT * edges.receives().len();
    let mut polls = if is_blocking && is_short { transfers.polls_to_spare() } else { 0 };
    for (index, &(from, tag)) in edges.receives().iter().enumerate() {
        let (region, signature) = (receives.part(index).expect("a pattern has parts"), receives.fingerprint(index));
        if !transfers.receive_soon(&mut endpoint, (from, tag, signature), &region, &mut polls) {
            let keys = keys(group, &mut endpoint, (receives, index, &region), from, Access::Write);
            let wanted = (Some(from), Tag::Exact(tag.into()), signature);
            transfers.receive_on(&mut endpoint, wanted, Payload { region, keys }, None);
        }
    }
    drop(endpoint);
    edges.sends().first().into_iter().for_each(|&(to, _)| {
        group.note(Note { is_send: true, peer: Some(group.job_rank(to)), tag: None, len: sends.len() })
    });
    transfers
}

/// For a part that goes to or from a rank. The endpoint is released while it is registered.
#[inline(always)]
fn keys(
    group: &Group,
    endpoint: &mut Locked<Endpoint>,
    (of, index, region): (&Operand, usize, &Region),
    rank: usize,
    access: Access,
) -> Keys {
    if region.len() <= group.engine.registry.longest_copied {
        Keys::None
    } else {
        Locked::unlocked(endpoint, || of.keys(group, Some(rank), Some(index), region, access))
    }
}
