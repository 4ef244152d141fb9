//! The packets that two ranks exchange, and their one codec. Every packet also returns [credits](super::credits).
//!
//! | Form | First word, from its lowest bit | Other words |
//! |---|---|---|
//! | Short | 8 bits for the links, 12 of credits for each account, 32 of signature | Context, tag |
//! | Long | 8 bits of zeros, 24 of kind, 32 of credits | Up to five, by kind |
//!
//! A message that is whole in one short packet takes the short form, which loses nothing. It takes the long one only if
//! it returns 64 KiB of credits or more, or belongs to a call on millions of elements.

use crate::transport::Header;

/// A transfer as its peer names it: the bits of its [`Ticket`](super::Ticket).
pub(super) type TransferId = u64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Packet {
    /// The first packet of a message. It takes the lead path.
    Opening(Opening),
    /// More of an eager message, from position `at` on. On another path it can overtake its opening.
    Piece { sender: TransferId, at: usize },
    /// The bytes of a stream from position `at` on. It may take any path.
    Data { to: TransferId, at: usize },
    /// One side of a matched message tells the other what to do next.
    Reply { to: TransferId, from: TransferId, reply: Reply },
    /// It carries nothing but credits.
    Credit,
    /// An active message, for the service of this context.
    Active { context: u64 },
    /// These return no credits, and are never replayed.
    Failover(PathPacket),
}

/// What a message is matched by and checked against, and how its bytes will come.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Opening {
    pub context: u64,
    pub tag: u64,
    /// The length of the whole message.
    pub len: usize,
    pub signature: u64,
    /// The sender's transfer. It is 0 for a message that is whole in this packet.
    pub sender: TransferId,
    pub delivery: Delivery,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Delivery {
    /// The payload is the start of the message, and any rest follows unasked in pieces.
    Eager,
    /// The receiver asks for a stream. The payload is empty, or a loan that the receiver may read instead.
    Stream,
    /// The bytes move by reads or writes. The payload is one word: the length of the pieces that the sender could offer, or 0.
    Remote,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Reply {
    /// The receiver asks for the stream. If it keeps the loan too, the sender waits for `Done`.
    Clear { keeps_loan: bool },
    /// The receiver asks the sender to make the offers.
    Pull,
    /// The peer may read or write the stream from position `at` on, by the path that this packet takes. The payload is
    /// pairs of address and length, which are one offer unless they `are_apart`.
    Offer { at: usize, key: u32, are_apart: bool },
    /// So many more of the offers on this path have been dealt with, or a loan has been. A marked write says that of one offer.
    Done { offers: usize },
    /// None of the offers on this path will be touched again.
    Refuse,
    /// In a replay, the payload stands for a write to position `at` that was lost.
    Written { at: usize, is_marked: bool },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum PathPacket {
    /// It is as long as a packet can be, and is answered with another, so that a path which loses large frames fails it.
    Probe,
    /// Both probes have arrived, and the path is in use.
    Proven,
    /// The payload is the next part of a replay of `len` bytes.
    Replay { len: usize },
    /// The whole replay has been taken in.
    Replayed,
}

/// The bytes of one range in an offer's payload.
pub(super) const RANGE: usize = 2 * size_of::<u64>();
/// The credits that a short header has room for.
const SHORT_CREDITS: u32 = 0x0fff_0fff;

impl Opening {
    /// The header of a message that is whole in its packet.
    #[inline(always)]
    pub fn encode_whole(&self, credits: u32) -> Header {
        // A signature's highest bit is a flag, and those below it are 0 unless the call is very long.
        let (signature, packed) = (self.signature.rotate_left(1), (credits & 0xfff | credits >> 16 << 12) << 8);
        if self.len <= Header::SHORT_PAYLOAD && signature >> 32 == 0 && credits & !SHORT_CREDITS == 0 {
            Header::short([signature << 32 | u64::from(packed), self.context, self.tag], self.len)
        } else {
            Packet::Opening(*self).encode(credits)
        }
    }
}

impl Packet {
    #[inline]
    pub fn encode(&self, credits: u32) -> Header {
        let (kind, [a, b, c, d, e]): (u64, _) = match *self {
            Self::Opening(Opening { context, tag, len, signature, sender, delivery }) => {
                (1 + delivery as u64, [context, tag, len as u64, signature, sender])
            }
            Self::Piece { sender, at } => (4, [sender, at as u64, 0, 0, 0]),
            Self::Data { to, at } => (5, [to, at as u64, 0, 0, 0]),
            Self::Reply { to, from, reply } => match reply {
                Reply::Clear { keeps_loan } => (6, [to, from, keeps_loan.into(), 0, 0]),
                Reply::Pull => (7, [to, from, 0, 0, 0]),
                Reply::Offer { at, key, are_apart } => (8, [to, from, at as u64, key.into(), are_apart.into()]),
                Reply::Done { offers } => (9, [to, from, offers as u64, 0, 0]),
                Reply::Refuse => (10, [to, from, 0, 0, 0]),
                Reply::Written { at, is_marked } => (11, [to, from, at as u64, is_marked.into(), 0]),
            },
            Self::Credit => (12, [0; 5]),
            Self::Active { context } => (13, [context, 0, 0, 0, 0]),
            Self::Failover(PathPacket::Probe) => (14, [0; 5]),
            Self::Failover(PathPacket::Proven) => (15, [0; 5]),
            Self::Failover(PathPacket::Replay { len }) => (16, [len as u64, 0, 0, 0, 0]),
            Self::Failover(PathPacket::Replayed) => (17, [0; 5]),
        };
        Header([u64::from(credits) << 32 | kind << 8, a, b, c, d, e])
    }

    /// The packet with this header and so many bytes of payload, and its credits. `None` if no packet is encoded so.
    #[inline]
    pub fn decode(header: &Header, payload: usize) -> Option<(Self, u32)> {
        let Some(len) = header.short_len() else { return Self::decode_long(header, payload) };
        let [first, context, tag, ..] = header.0;
        let (signature, packed) = ((first >> 32).rotate_right(1), first as u32 >> 8);
        let opening = Opening { context, tag, len, signature, sender: 0, delivery: Delivery::Eager };
        (len == payload).then_some((Self::Opening(opening), packed & 0xfff | packed >> 12 << 16))
    }

    #[inline(never)]
    fn decode_long(&Header([first, words @ ..]): &Header, payload: usize) -> Option<(Self, u32)> {
        let opening = |[context, tag, len, signature, sender]: [u64; 5], delivery| {
            Self::Opening(Opening { context, tag, len: len as usize, signature, sender, delivery })
        };
        let reply = |reply| Self::Reply { to: words[0], from: words[1], reply };
        let kind = if first as u8 == 0 { first as u32 >> 8 } else { 0 };
        let packet = match (kind, words, payload) {
            (1, [_, _, len, ..], _) if payload as u64 <= len => opening(words, Delivery::Eager),
            (2, _, _) => opening(words, Delivery::Stream),
            (3, _, 8) => opening(words, Delivery::Remote),
            (4, [sender, at, 0, 0, 0], _) => Self::Piece { sender, at: at as usize },
            (5, [to, at, 0, 0, 0], _) => Self::Data { to, at: at as usize },
            (6, [_, _, keeps @ (0 | 1), 0, 0], 0) => reply(Reply::Clear { keeps_loan: keeps == 1 }),
            (7, [_, _, 0, 0, 0], 0) => reply(Reply::Pull),
            (8, [_, _, at, key, apart @ (0 | 1)], 1..) if payload.is_multiple_of(RANGE) => {
                reply(Reply::Offer { at: at as usize, key: key.try_into().ok()?, are_apart: apart == 1 })
            }
            (9, [_, _, offers, 0, 0], 0) => reply(Reply::Done { offers: offers as usize }),
            (10, [_, _, 0, 0, 0], 0) => reply(Reply::Refuse),
            (11, [_, _, at, mark @ (0 | 1), 0], _) => reply(Reply::Written { at: at as usize, is_marked: mark == 1 }),
            (12, [0, 0, 0, 0, 0], 0) => Self::Credit,
            (13, [context, 0, 0, 0, 0], _) => Self::Active { context },
            (14, [0, 0, 0, 0, 0], _) => Self::Failover(PathPacket::Probe),
            (15, [0, 0, 0, 0, 0], 0) => Self::Failover(PathPacket::Proven),
            (16, [len, 0, 0, 0, 0], _) if payload as u64 <= len => {
                Self::Failover(PathPacket::Replay { len: len as usize })
            }
            (17, [0, 0, 0, 0, 0], 0) => Self::Failover(PathPacket::Replayed),
            _ => return None,
        };
        Some((packet, (first >> 32) as u32))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::datatype::Primitive;
    use crate::datatype::signature::{ANY, Signature};

    /// A packet of any kind, and a length of payload that suits it.
    fn any_packet(rng: &mut fastrand::Rng) -> (Packet, usize) {
        let ([a, b, c, d], [at, len], flag) =
            ([(); 4].map(|()| rng.u64(..)), [(); 2].map(|()| rng.usize(..1 << 40)), rng.bool());
        let opening =
            |delivery| Packet::Opening(Opening { context: a, tag: b, len, signature: c, sender: d, delivery });
        let reply = |reply| Packet::Reply { to: a, from: b, reply };
        let all = [
            (opening(Delivery::Eager), len.min(4096)),
            (opening(Delivery::Stream), 0),
            (opening(Delivery::Remote), 8),
            (Packet::Piece { sender: a, at }, 100),
            (Packet::Data { to: a, at }, 100),
            (reply(Reply::Clear { keeps_loan: flag }), 0),
            (reply(Reply::Pull), 0),
            (reply(Reply::Offer { at, key: c as u32, are_apart: flag }), 3 * RANGE),
            (reply(Reply::Done { offers: len }), 0),
            (reply(Reply::Refuse), 0),
            (reply(Reply::Written { at, is_marked: flag }), 100),
            (Packet::Credit, 0),
            (Packet::Active { context: a }, 100),
            (Packet::Failover(PathPacket::Probe), 4096),
            (Packet::Failover(PathPacket::Proven), 0),
            (Packet::Failover(PathPacket::Replay { len }), len.min(4096)),
            (Packet::Failover(PathPacket::Replayed), 0),
        ];
        all[rng.usize(..all.len())]
    }

    fn whole(rng: &mut fastrand::Rng, len: usize, signature: u64) -> Opening {
        Opening { context: rng.u64(..), tag: rng.u64(..), len, signature, sender: 0, delivery: Delivery::Eager }
    }

    /// Takes a header through the bytes of a stream.
    fn decoded(header: &Header, len: usize) -> Option<(Packet, u32)> {
        let (header, len, _) = Header::read_prefix(&header.framed(len, &[])).map(|(it, len, _)| (it, len, ()))?;
        Packet::decode(&header, len)
    }

    #[test]
    fn every_packet_comes_back_as_it_was() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let ((packet, len), credits) = (any_packet(&mut rng), rng.u32(..));
            assert_eq!(decoded(&packet.encode(credits), len), Some((packet, credits)));

            // These lie on both sides of each limit of the short form.
            let (len, signature) = (rng.usize(..200), rng.u64(..) >> rng.u32(28..40) | u64::from(rng.bool()) << 63);
            let (opening, credits) = (whole(&mut rng, len, signature), rng.u32(..5000) << 16 | rng.u32(..5000));
            assert_eq!(decoded(&opening.encode_whole(credits), len), Some((Packet::Opening(opening), credits)));
        }
    }

    #[test]
    fn eight_bytes_of_any_primitives_take_32_with_their_header() {
        let [float, integer] = [Primitive::F32, Primitive::I32].map(Signature::of);
        let signatures = [float.repeat(2), float.then(integer), integer.then(float)].map(Signature::fingerprint);
        assert!(signatures[1] != signatures[2] && !signatures.contains(&ANY));
        for signature in signatures.into_iter().chain([ANY]) {
            let header = whole(&mut fastrand::Rng::with_seed(1), 8, signature).encode_whole(SHORT_CREDITS);
            assert_eq!([header.size() + 8, header.framed(8, &[0; 8]).len()], [32; 2]);
        }
    }

    /// Damage that yields another valid packet cannot be seen here. The links' checksums are there for that.
    #[test]
    fn damaged_bytes_are_refused_unless_they_are_exactly_another_packet() {
        let (mut rng, mut refused) = (fastrand::Rng::with_seed(2), 0);
        for _ in 0..50_000 {
            let (packet, len) = any_packet(&mut rng);
            let short = whole(&mut rng, len % 128, ANY);
            let (header, len) = if rng.bool() { (packet.encode(7), len) } else { (short.encode_whole(7), short.len) };
            let mut bytes = vec![0; header.size() + len];
            header.write(&mut bytes);
            match rng.u8(..3) {
                0 => bytes.truncate(rng.usize(..bytes.len())),
                1 => bytes[rng.usize(..header.size())] ^= 1 << rng.u8(..8),
                _ => rng.fill(&mut bytes),
            }
            let read = Header::read(&bytes).and_then(|(it, payload)| Some((it, Packet::decode(&it, payload.len())?)));
            match read {
                Some((header, (Packet::Opening(opening), credits))) if header.short_len().is_some() => {
                    assert_eq!((opening.encode_whole(credits), Header::SHORT + opening.len), (header, bytes.len()))
                }
                Some((header, (packet, credits))) => assert_eq!(packet.encode(credits), header),
                None => refused += 1,
            }
        }
        assert!(refused > 25_000, "{refused}");
    }
}
