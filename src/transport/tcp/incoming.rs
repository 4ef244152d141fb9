//! The receiving half of a connection.

use std::io::{self, Read};

use socket2::Socket;

use super::GRAIN;
use super::spool::{Spares, Spool};
use crate::bootstrap::net::is_transient;
use crate::datatype::Region;
use crate::transport::{Arrival, Header, PREFIX};

/// What is read before it is known where the bytes go. Copying this much costs about a system call.
const BLIND_READ: usize = PREFIX + (16 << 10);
/// The most read at once of a long packet that has to be unpacked, so that it stays in the level-2 cache.
const STAGED_READ: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Incoming {
    /// The bytes that have been read, and the last of them.
    pub count: u64,
    pub unreported: Spool,
    /// The bytes of the long packet under way that have yet to be reported.
    rest: usize,
}

/// The bytes that a socket gave, which are none if it was empty. Its end is an error.
fn given(outcome: io::Result<usize>) -> io::Result<usize> {
    match outcome {
        Ok(0) => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed")),
        Err(cause) if is_transient(&cause) => Ok(0),
        other => other,
    }
}

impl Incoming {
    /// Reads once, reports what it can, and returns whether anything came.
    pub fn read(
        &mut self,
        peer: usize,
        mut socket: &Socket,
        spares: &mut Spares,
        report: &mut dyn FnMut(Arrival),
    ) -> io::Result<bool> {
        let mut wanted = BLIND_READ;
        if self.rest > 0 {
            let mut outcome = None;
            let mut read = |region: &Region, at| {
                let copied = self.unreported.bytes().len();
                (copied, *outcome.insert(self.read_into(socket, spares, region, at)).as_ref().unwrap_or(&0))
            };
            report(Arrival::Readable { peer, read: &mut read });
            if let Some(outcome) = outcome {
                return outcome.map(|got| got > 0);
            }
            wanted = self.rest.min(STAGED_READ) - self.unreported.bytes().len();
        }
        let got = given(socket.read(self.unreported.room(spares, wanted)))?;
        self.unreported.keep(got);
        self.count += got as u64;
        let used = self.report(peer, report);
        self.unreported.pop(spares, used);
        Ok(got > 0)
    }

    /// Stores what is here of a long packet, and lets the kernel store more. Returns how much the kernel did.
    fn read_into(&mut self, socket: &Socket, spares: &mut Spares, region: &Region, at: usize) -> io::Result<usize> {
        let copied = self.unreported.bytes().len();
        region.unpack(at, self.unreported.bytes());
        self.unreported.pop(spares, copied);
        let got = spares.receive(socket, region, at + copied..at + self.rest);
        self.rest -= copied;
        let got = given(got)?;
        (self.rest, self.count) = (self.rest - got, self.count + got as u64);
        Ok(got)
    }

    /// Reports whole short packets and whole grains of long ones, and returns the bytes used.
    fn report(&mut self, peer: usize, report: &mut dyn FnMut(Arrival)) -> usize {
        let mut bytes = self.unreported.bytes();
        let ready = |bytes: &[u8], len: usize| if bytes.len() >= len { len } else { bytes.len() / GRAIN * GRAIN };
        if self.rest > 0 {
            let payload = &bytes[..ready(bytes, self.rest)];
            if !payload.is_empty() {
                report(Arrival::More { peer, payload });
            }
            (self.rest, bytes) = (self.rest - payload.len(), &bytes[payload.len()..]);
        }
        while self.rest == 0
            && let Some((header, len, after)) = Header::read_prefix(bytes)
        {
            if len <= GRAIN && after.len() < len {
                break;
            }
            let payload = &after[..ready(after, len)];
            (self.rest, bytes) = (len - payload.len(), &after[payload.len()..]);
            if !header.is_the_links_own() {
                report(Arrival::Packet { peer, header: &header, payload, rest: self.rest });
            }
        }
        self.unreported.bytes().len() - bytes.len()
    }
}
