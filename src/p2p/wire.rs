//! The links as one, with the accounts of what passes over them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::credits::{Accounts, WINDOW};
use super::packet::CREDIT;
use crate::counters::Tally;
use crate::datatype::Region;
use crate::error::Result;
use crate::sge::{Policy, VERBS_EAGER};
use crate::transport::shm::ShmLink;
use crate::transport::tcp::{Stretch, TcpLink};
use crate::transport::verbs::{Links, VerbsLink};
use crate::transport::{Arrival, Fill, Header, Link, Peers};

/// How this rank reaches those of other nodes.
pub(crate) enum Route {
    /// There are none.
    Nowhere,
    Verbs(Box<Links>),
    Tcp(TcpLink),
}

/// How far a short message has got.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sent {
    /// There is no room for it yet.
    Not,
    /// The link has it, and needs polling to send it.
    WithLink,
    Gone,
}

#[inline(always)]
fn send_short(
    link: &mut impl Link,
    longest: usize,
    peer: usize,
    header: &Header,
    region: &Region,
) -> Option<Result<Sent>> {
    if region.len() > longest {
        return None;
    }
    Some(match link.try_send(peer, header, region.len(), &mut |room| region.pack(0, room)) {
        Ok(true) if link.is_handed_over(peer) => Ok(Sent::Gone),
        Ok(true) => Ok(Sent::WithLink),
        Ok(false) => Ok(Sent::Not),
        Err(error) => Err(error),
    })
}

pub(crate) struct Wire {
    pub(super) shm: ShmLink,
    pub(super) route: Route,
    /// The node of each rank, and this rank's.
    nodes: Arc<[u32]>,
    node: u32,
    pub(super) accounts: Accounts,
    /// The packets sent to each rank. The control thread reads it.
    packets_out: Arc<[AtomicU64]>,
    pub(super) policy: Policy,
    pub(super) tally: Arc<Tally>,
}

impl Wire {
    pub fn new(
        shm: ShmLink,
        route: Route,
        nodes: Arc<[u32]>,
        rank: usize,
        policy: Policy,
        tally: Arc<Tally>,
        packets_out: Arc<[AtomicU64]>,
    ) -> Self {
        let accounts = Accounts { peers: Peers::new(nodes.len()), due: Vec::new() };
        Self { shm, route, node: nodes[rank], nodes, accounts, packets_out, policy, tally }
    }

    pub(super) fn packets_in(&self, peer: usize) -> u64 {
        self.accounts.peers.get(peer).map_or(0, |account| account.packets_in)
    }

    #[inline]
    pub(super) fn link(&mut self, peer: usize) -> &mut dyn Link {
        match &mut self.route {
            Route::Verbs(verbs) if self.nodes[peer] != self.node => verbs.to(peer),
            Route::Tcp(tcp) if self.nodes[peer] != self.node => tcp,
            _ => &mut self.shm,
        }
    }

    #[inline]
    pub(super) fn is_over_verbs(&self, peer: usize) -> bool {
        matches!(self.route, Route::Verbs(_)) && self.nodes[peer] != self.node
    }

    /// For transfers that [`is_over_verbs`](Self::is_over_verbs) has let in.
    pub(super) fn verbs(&mut self, peer: usize) -> &mut VerbsLink {
        match &mut self.route {
            Route::Verbs(verbs) => verbs.to(peer),
            _ => unreachable!("only verbs moves memory"),
        }
    }

    /// The link to a peer, if it is TCP.
    #[inline]
    pub(super) fn tcp(&mut self, peer: usize) -> Option<&mut TcpLink> {
        match &mut self.route {
            Route::Tcp(tcp) if self.nodes[peer] != self.node => Some(tcp),
            _ => None,
        }
    }

    /// Sends a short message whole and unasked. It is `None` if the message is not one that may go so.
    #[inline(always)]
    pub(super) fn send_eagerly(&mut self, peer: usize, mut header: Header, region: &Region) -> Option<Result<Sent>> {
        let (len, account) = (region.len(), self.accounts.of(peer));
        if len > self.policy.eager_limit || !account.affords(len) {
            return None;
        }
        header.credits = account.owed as u32;
        // Each link is named, so that its code is inlined.
        let sent = match (&mut self.route, self.nodes[peer] != self.node) {
            (Route::Verbs(verbs), true) => send_short(verbs.to(peer), VERBS_EAGER, peer, &header, region),
            (Route::Tcp(tcp), true) => send_short(tcp, tcp.capacity(), peer, &header, region),
            _ => {
                let capacity = self.shm.capacity();
                send_short(&mut self.shm, capacity, peer, &header, region)
            }
        };
        if let Some(Ok(Sent::Gone | Sent::WithLink)) = sent {
            account.note_sent(header.kind, len);
            self.count_packet(peer);
            self.tally.staged_bytes.add(len);
        }
        sent
    }

    /// Sends a packet of up to the link's capacity.
    pub(super) fn send(&mut self, peer: usize, mut header: Header, len: usize, fill: Fill) -> Result<bool> {
        header.credits = self.accounts.of(peer).owed as u32;
        let sent = self.link(peer).try_send(peer, &header, len, fill)?;
        if sent {
            self.note_sent(peer, &header, len);
        }
        Ok(sent)
    }

    pub(super) fn send_empty(&mut self, peer: usize, header: Header) -> Result<bool> {
        self.send(peer, header, 0, &mut |_| ())
    }

    /// Starts a packet on a stream, and returns how much of its payload was taken. Only TCP leaves any.
    pub(super) fn start(&mut self, peer: usize, mut header: Header, payload: Stretch) -> Result<Option<usize>> {
        let (region, range) = (payload.region, payload.range.clone());
        header.credits = self.accounts.of(peer).owed as u32;
        let taken = match self.tcp(peer) {
            Some(tcp) => tcp.try_start(peer, &header, payload)?,
            None => {
                let fill = &mut |room: &mut [u8]| region.pack(range.start, room);
                self.link(peer).try_send(peer, &header, range.len(), fill)?.then_some(range.len())
            }
        };
        Ok(taken.inspect(|_| self.note_sent(peer, &header, range.len())))
    }

    fn note_sent(&mut self, peer: usize, header: &Header, len: usize) {
        self.accounts.of(peer).note_sent(header.kind, len);
        self.count_packet(peer);
    }

    /// Counts something that the peer will count when it has come.
    #[inline(always)]
    pub(super) fn count_packet(&self, peer: usize) {
        self.packets_out[peer].store(self.packets_out[peer].load(Relaxed) + 1, Relaxed);
    }

    #[inline]
    pub(super) fn poll(&mut self, mut report: impl FnMut(Arrival, &mut Accounts, &Tally)) -> Result<bool> {
        let (accounts, tally) = (&mut self.accounts, &*self.tally);
        let mut report = |arrival: Arrival<'_>| report(arrival, accounts, tally);
        let local = self.shm.poll(&mut report)?;
        let remote = match &mut self.route {
            Route::Nowhere => false,
            Route::Verbs(verbs) => verbs.poll(&mut report)?,
            Route::Tcp(tcp) => tcp.poll(&mut report)?,
        };
        // On the network a packet takes time, so credits wait for one that goes anyway, or for an idle turn.
        while let Some(peer) = self
            .accounts
            .due
            .pop_if(|&mut peer| !remote && self.accounts.peers.get(peer).is_some_and(|account| account.rest == 0))
        {
            // If there is no room the credits go with a later packet. The peer can still announce.
            if self.accounts.of(peer).owed >= WINDOW / 2 {
                let _ = self.send_empty(peer, Header { kind: CREDIT, ..Header::default() });
            }
        }
        Ok(local | remote)
    }

    pub(super) fn is_delivered(&mut self, gone: &dyn Fn(usize) -> bool) -> bool {
        match &mut self.route {
            Route::Nowhere => true,
            Route::Verbs(verbs) => verbs.all().fold(true, |all, link| all & link.is_delivered(gone)),
            Route::Tcp(tcp) => tcp.is_delivered(gone),
        }
    }
}
