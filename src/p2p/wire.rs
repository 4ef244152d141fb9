//! The links as one, with the credits that bound unexpected data.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::packet::{CREDIT, EAGER};
use crate::counters::Tally;
use crate::error::Result;
use crate::sge::Policy;
use crate::transport::shm::ShmLink;
use crate::transport::tcp::TcpLink;
use crate::transport::verbs::VerbsLink;
use crate::transport::{Arrival, Fill, Header, Link, Peers};

/// The bytes of eager messages that one rank may have unreceived at another. Past that it
/// announces them, and they wait in its own memory.
const WINDOW: usize = 256 << 10;
/// What a message costs beyond its payload, so that empty ones are bounded too.
const OVERHEAD: usize = 128;

/// How this rank reaches those of other nodes.
pub(crate) enum Route {
    /// There are none.
    Nowhere,
    Verbs(Box<VerbsLink>),
    Tcp(TcpLink),
}

#[derive(Default)]
struct Account {
    /// Of this rank's window at the peer.
    spent: usize,
    /// Of the peer's window here, received and not yet returned.
    owed: usize,
    packets_in: u64,
}

pub(super) struct Accounts {
    peers: Peers<Account>,
    /// Peers that are owed half their window, and so a packet of their own.
    due: Vec<usize>,
}

impl Accounts {
    #[inline]
    fn of(&mut self, peer: usize) -> &mut Account {
        let Ok(account) = self.peers.get_or_make(peer, || Ok::<_, Infallible>(Account::default()));
        account
    }

    /// An eager message has left this rank's hands.
    pub fn release(&mut self, peer: usize, len: usize) {
        let account = self.of(peer);
        account.owed += len + OVERHEAD;
        if account.owed >= WINDOW / 2 && !self.due.contains(&peer) {
            self.due.push(peer);
        }
    }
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

    #[inline]
    pub(super) fn may_go_eagerly(&mut self, peer: usize, len: usize) -> bool {
        len <= self.policy.eager_limit.min(self.link(peer).capacity())
            && self.accounts.of(peer).spent + len + OVERHEAD <= WINDOW
    }

    #[inline]
    pub(super) fn send(&mut self, peer: usize, mut header: Header, len: usize, fill: Fill) -> Result<bool> {
        header.credits = self.accounts.of(peer).owed as u32;
        let sent = self.link(peer).try_send(peer, &header, len, fill)?;
        if sent {
            let account = self.accounts.of(peer);
            account.owed = 0;
            account.spent += if header.kind == EAGER { len + OVERHEAD } else { 0 };
            self.packets_out[peer].store(self.packets_out[peer].load(Relaxed) + 1, Relaxed);
        }
        Ok(sent)
    }

    pub(super) fn send_empty(&mut self, peer: usize, header: Header) -> Result<bool> {
        self.send(peer, header, 0, &mut |_| ())
    }

    #[inline]
    pub(super) fn poll(&mut self, mut report: impl FnMut(Arrival, &mut Accounts, &Tally)) -> Result<bool> {
        let (accounts, tally) = (&mut self.accounts, &*self.tally);
        let mut report = |arrival: Arrival<'_>| {
            if let Arrival::Packet { peer, header, .. } = &arrival {
                let account = accounts.of(*peer);
                account.spent -= header.credits as usize;
                account.packets_in += 1;
            }
            report(arrival, accounts, tally);
        };
        let local = self.shm.poll(&mut report)?;
        let remote = match &mut self.route {
            Route::Nowhere => false,
            Route::Verbs(verbs) => verbs.poll(&mut report)?,
            Route::Tcp(tcp) => tcp.poll(&mut report)?,
        };
        while let Some(&peer) = self.accounts.due.last() {
            // If there is no room the credits go with a later packet. The peer can still announce.
            if self.accounts.of(peer).owed > 0 {
                let _ = self.send_empty(peer, Header { kind: CREDIT, ..Header::default() });
            }
            self.accounts.due.pop();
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
