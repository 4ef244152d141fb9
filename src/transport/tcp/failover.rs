//! Giving up a connection, and making it again. The ends count its bytes.

use super::TcpLink;
use super::connection::{Connection, Stage};
use crate::transport::{Arrival, Attempt, Failover, Missing, Remains, Resends};

impl Failover for TcpLink {
    fn port(&self) -> String {
        self.rail.name.clone()
    }

    fn resends(&mut self, peer: usize) -> Resends {
        let Some(Connection { socket: Some(socket), resends, .. }) = self.connections.get_mut(peer) else {
            return Resends::default();
        };
        let (sent, lost) = crate::os::segments(socket);
        let before = std::mem::replace(resends, Resends { sent, lost });
        Resends { sent: sent.wrapping_sub(before.sent), lost: lost.wrapping_sub(before.lost) }
    }

    fn is_connected(&self, peer: usize) -> bool {
        self.connections.get(peer).is_some_and(|connection| connection.socket.is_some())
    }

    fn headway(&mut self, peer: usize) -> Option<u64> {
        self.connections.get_mut(peer)?.headway(&mut self.spares)
    }

    fn silence(&mut self, peer: usize) -> bool {
        if self.connections.get(peer).is_none() {
            // The peer's first call may yet come, with bytes that it counts as delivered.
            self.connections.get_or_default(peer).stage = Stage::Asking;
        }
        let connection = self.connections.get_or_default(peer);
        connection.backlog(&mut self.spares);
        (connection.is_silenced, connection.outgoing.may_forget) = (true, false);
        connection.outgoing.journal.give_back(&mut self.spares.chunks, None, usize::MAX);
        connection.outgoing.journal.len() > 0
    }

    fn close(&mut self, peer: usize, report: &mut dyn FnMut(Arrival)) -> Remains {
        while self.read(peer, report) {}
        // What the kernel still holds for the peer would only be in the way.
        self.connections.get_or_default(peer).socket.as_ref().map(|it| it.set_linger(Some(std::time::Duration::ZERO)));
        let Connection { outgoing, incoming, .. } = self.remove(peer);
        let missing = |count| Some(Missing { stream: outgoing.journal.into_bytes_from(count)?, marks: Vec::new() });
        Remains { count: incoming.count, unreported: incoming.unreported.bytes().into(), kept: Box::new(missing) }
    }

    fn connect(&mut self, peer: usize, attempt: Attempt) {
        self.remove(peer);
        if let Err(error) = self.dial(peer, attempt) {
            self.broken.push((peer, error.to_string()));
        }
    }

    #[cfg(any(test, feature = "cli"))]
    fn break_connection(&mut self, peer: usize) {
        self.connections.get(peer).and_then(|it| it.socket.as_ref()).map(|it| it.shutdown(std::net::Shutdown::Both));
    }
}
