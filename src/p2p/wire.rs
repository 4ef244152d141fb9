//! The links as one, with the accounts of what passes over them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::credits::{Accounts, WINDOW, cost};
use super::packet::CREDIT;
use crate::counters::Tally;
use crate::error::Result;
use crate::sge::{Policy, VERBS_EAGER};
use crate::transport::shm::ShmLink;
use crate::transport::tcp::{Stretch, TcpLink};
use crate::transport::verbs::VerbsLink;
use crate::transport::{Arrival, Fill, Header, Link, Peers};

/// How this rank reaches those of other nodes.
pub(crate) enum Route {
    /// There are none.
    Nowhere,
    Verbs(Box<VerbsLink>),
    Tcp(TcpLink),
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
    pub fn new(shm: ShmLink, route: Route, nodes: Arc<[u32]>, rank: usize, policy: Policy, tally: Arc<Tally>) -> Self {
        let accounts = Accounts { peers: Peers::new(nodes.len()), due: Vec::new() };
        let packets_out = nodes.iter().map(|_| AtomicU64::new(0)).collect();
        Self { shm, route, node: nodes[rank], nodes, accounts, packets_out, policy, tally }
    }

    pub fn packets_out(&self) -> Arc<[AtomicU64]> {
        self.packets_out.clone()
    }

    pub(super) fn packets_in(&self, peer: usize) -> u64 {
        self.accounts.peers.get(peer).map_or(0, |account| account.packets_in)
    }

    #[inline]
    pub(super) fn link(&mut self, peer: usize) -> &mut dyn Link {
        match &mut self.route {
            Route::Verbs(verbs) if self.nodes[peer] != self.node => &mut **verbs,
            Route::Tcp(tcp) if self.nodes[peer] != self.node => tcp,
            _ => &mut self.shm,
        }
    }

    #[inline]
    pub(super) fn is_over_verbs(&self, peer: usize) -> bool {
        matches!(self.route, Route::Verbs(_)) && self.nodes[peer] != self.node
    }

    /// For transfers that [`is_over_verbs`](Self::is_over_verbs) has let in.
    pub(super) fn verbs(&mut self) -> &mut VerbsLink {
        match &mut self.route {
            Route::Verbs(verbs) => verbs,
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

    /// Whether a message may go unasked, by [`send`](Self::send).
    #[inline]
    pub(super) fn may_go_eagerly(&mut self, peer: usize, len: usize) -> bool {
        let longest = if self.is_over_verbs(peer) { VERBS_EAGER } else { self.link(peer).capacity() };
        len <= self.policy.eager_limit.min(longest) && self.accounts.of(peer).affords(len)
    }

    /// Sends a packet of up to the link's capacity, or an eager message.
    #[inline(always)]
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

    #[inline(always)]
    fn note_sent(&mut self, peer: usize, header: &Header, len: usize) {
        let account = self.accounts.of(peer);
        account.owed = 0;
        account.spent += cost(header.kind, len);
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
            Route::Verbs(verbs) => verbs.is_delivered(gone),
            Route::Tcp(tcp) => tcp.is_delivered(gone),
        }
    }
}
