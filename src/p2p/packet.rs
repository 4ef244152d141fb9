//! The kinds of packet, and what each puts in the header. Every packet also returns credits.

/// A whole message: `target` is its context, with its `tag`, `len` and `signature`.
pub(super) const EAGER: u32 = 1;
/// Announces a message as `EAGER` describes one. `source` is the sender's transfer, and the payload
/// is the length of the pieces that it could offer, or 0.
pub(super) const REQUEST: u32 = 2;
/// Asks transfer `target` to stream to `source`, cutting at multiples of `len`.
pub(super) const CLEAR: u32 = 3;
/// The next bytes of the stream, for transfer `target`.
pub(super) const DATA: u32 = 4;
/// Asks transfer `target` to offer its bytes for `source` to read.
pub(super) const PULL: u32 = 5;
/// Transfer `source` lets `target` read or write the next bytes of the stream. `tag` is the remote
/// key, and the payload is pairs of address and length.
pub(super) const OFFER: u32 = 6;
/// The next `len` offers of transfer `target` have been dealt with.
pub(super) const DONE: u32 = 7;
/// None of the offers of transfer `target` will be touched again.
pub(super) const REFUSE: u32 = 8;
/// Carries nothing but credits.
pub(super) const CREDIT: u32 = 9;
/// For the service of context `target`.
pub(super) const SERVICE: u32 = 10;
