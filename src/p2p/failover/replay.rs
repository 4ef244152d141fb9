//! A replay holds what did not arrive on each path. Its receiver takes it as if it had come there after all.

use crate::p2p::arrivals::Received;
use crate::p2p::endpoint::Endpoint;
use crate::p2p::packet::{Packet, Reply};
use crate::p2p::transfer::Phase;
use crate::p2p::wire::Wire;
use crate::transport::{Arrival, Header};

const LEN: usize = size_of::<usize>();

impl Endpoint {
    /// Takes in a peer's replay, which has all come. The offers that are then still open have to be made again.
    pub(super) fn take_in_replay(&mut self, rank: usize, replay: &[u8], unreported: Vec<Vec<u8>>) {
        let mut rest = replay;
        for (path, mut stream) in unreported.into_iter().enumerate() {
            let Some((len, after)) = rest.split_first_chunk::<LEN>() else { break };
            let missing;
            (missing, rest) = after.split_at(usize::from_ne_bytes(*len));
            stream.extend(missing);
            self.deliver(rank, path, &stream);
        }
        for transfer in self.table.with_peer(rank) {
            if let Phase::Offering(offerer) = &mut transfer.phase {
                offerer.withdraw_offers(&transfer.side, &mut self.wire);
            }
        }
    }

    /// Only one of failover's own packets can be cut short at the end of the stream.
    fn deliver(&mut self, peer: usize, path: usize, stream: &[u8]) {
        let (link, Self { wire: Wire { peers, policy, tally, .. }, table, .. }) =
            (self.wire.link_of((peer, path)), self);
        let (payload, mut stream) = stream.split_at(peers.of(peer).inflows[path].rest);
        if !payload.is_empty() {
            table.arrive(link, Arrival::More { peer, payload }, policy, peers, tally);
        }
        while let Some((header, len, after)) = Header::read_prefix(stream) {
            let Some((payload, after)) = after.split_at_checked(len) else { break };
            let received = Received { peer, payload, rest: 0 };
            match Packet::decode(&header, len) {
                // The path of an offer has gone, but its credits still count.
                Some((Packet::Reply { reply: Reply::Offer { .. }, .. }, credits)) => {
                    table.take_packet(link, (Packet::Credit, credits), received, peers, tally)
                }
                Some((Packet::Failover(_), _)) => {}
                Some(decoded) => table.take_packet(link, decoded, received, peers, tally),
                None if header.is_the_links_own() => {}
                None => peers.note_damage(peer),
            }
            stream = after;
        }
    }
}
