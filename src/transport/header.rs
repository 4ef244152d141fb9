//! The header of a packet as links see it: three words or six, whose meaning is [the codec's](crate::p2p) business.
//!
//! The short form is for short messages. With 8 bytes of payload it makes 32, which a ConnectX delivers within the
//! completion itself, and which share a cache line with a ring's sequence number.

use bytemuck::{Pod, Zeroable};

/// Only the first [`size`](Self::size) bytes are sent, so the rest of a header that has arrived means nothing.
///
/// A header whose first word is 0 is a link's own, and is never delivered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Header(pub [u64; 6]);

/// The most bytes that go before a payload in a stream of bytes. They fill a cache line, so that a long payload starts on one.
pub(crate) const PREFIX: usize = 64;

impl Header {
    pub const SHORT: usize = 24;
    pub const LONG: usize = size_of::<Self>();
    /// The longest payload of a short header.
    pub const SHORT_PAYLOAD: usize = 127;

    /// A short header. Its lowest byte holds the form and the payload's length, and has to be 0 in `words`.
    #[inline]
    pub fn short([first, second, third]: [u64; 3], len: usize) -> Self {
        Self([first | (len as u64) << 1 | 1, second, third, 0, 0, 0])
    }

    /// The length of the payload, if the header is short. A long header's lowest bit is 0.
    #[inline]
    pub fn short_len(&self) -> Option<usize> {
        (self.0[0] & 1 == 1).then_some(usize::from(self.0[0] as u8 >> 1))
    }

    #[inline]
    pub fn size(&self) -> usize {
        if self.short_len().is_some() { Self::SHORT } else { Self::LONG }
    }

    pub fn is_the_links_own(&self) -> bool {
        self.0[0] == 0
    }

    /// Writes the header at the start of a packet, and returns the room that is left for the payload.
    #[inline]
    pub fn write<'a>(&self, packet: &'a mut [u8]) -> &'a mut [u8] {
        let (first, second) = bytemuck::bytes_of(self).split_at(Self::SHORT);
        packet[..Self::SHORT].copy_from_slice(first);
        if self.short_len().is_none() {
            packet[Self::SHORT..Self::LONG].copy_from_slice(second);
        }
        &mut packet[self.size()..]
    }

    /// Splits a packet into its header and its payload, unless it is too short to have a header.
    #[inline]
    pub fn read(packet: &[u8]) -> Option<(Self, &[u8])> {
        let (start, payload) = packet.split_first_chunk::<{ Self::SHORT }>()?;
        let [first, second, third] = bytemuck::pod_read_unaligned(start);
        let short = Self([first, second, third, 0, 0, 0]);
        if short.short_len().is_some() {
            return Some((short, payload));
        }
        let (whole, payload) = packet.split_first_chunk::<{ Self::LONG }>()?;
        Some((bytemuck::pod_read_unaligned(whole), payload))
    }

    /// The bytes that go before the payload in a stream. A short header is its own prefix, since it holds the length.
    #[inline]
    pub fn prefix_size(&self) -> usize {
        if self.short_len().is_some() { Self::SHORT } else { PREFIX }
    }

    /// Writes the prefix of a payload of `len` bytes, and returns the room that is left.
    #[inline]
    pub fn write_prefix<'a>(&self, len: usize, stream: &'a mut [u8]) -> &'a mut [u8] {
        let rest = self.write(stream);
        if self.short_len().is_some() {
            return rest;
        }
        let (length, rest) = rest.split_at_mut(PREFIX - Self::LONG);
        length.copy_from_slice(bytemuck::bytes_of(&[len, 0]));
        rest
    }

    /// The header at the start of a stream, its payload's length and the bytes after its prefix, once that has all come.
    #[inline]
    pub fn read_prefix(stream: &[u8]) -> Option<(Self, usize, &[u8])> {
        let (header, rest) = Self::read(stream)?;
        if let Some(len) = header.short_len() {
            return Some((header, len, rest));
        }
        let (length, rest) = rest.split_at_checked(PREFIX - Self::LONG)?;
        Some((header, bytemuck::pod_read_unaligned::<[usize; 2]>(length)[0], rest))
    }

    /// The start of a packet as it lies in a stream. `payload` is the first part of its `len` bytes.
    pub fn framed(&self, len: usize, payload: &[u8]) -> Vec<u8> {
        let mut stream = vec![0; self.prefix_size() + payload.len()];
        self.write_prefix(len, &mut stream).copy_from_slice(payload);
        stream
    }
}
