//! The kinds of packet, and what each puts in the header. Every packet also returns credits.

/// A whole message: `target` is its context, with its `tag`, `len` and `signature`.
pub(super) const EAGER: u32 = 1;
/// Announces a stream as `EAGER` describes a message. `source` is the sender's transfer.
pub(super) const REQUEST: u32 = 2;
/// Asks transfer `target` for its stream, for `source`.
pub(super) const CLEAR: u32 = 3;
/// The next bytes of the stream, for transfer `target`.
pub(super) const DATA: u32 = 4;
/// Asks transfer `target` to offer its bytes for `source` to read.
pub(super) const PULL: u32 = 5;
/// Transfer `source` lets `target` read or write the next bytes of the stream. `tag` is the remote
/// key, and the payload is pairs of address and length. If `len` is 1, each pair is an offer of its own.
pub(super) const OFFER: u32 = 6;
/// The next `len` offers of transfer `target` have been dealt with. A marked write says the same of one.
pub(super) const DONE: u32 = 7;
/// None of the offers of transfer `target` will be touched again.
pub(super) const REFUSE: u32 = 8;
/// Carries nothing but credits.
pub(super) const CREDIT: u32 = 9;
/// For the service of context `target`.
pub(super) const SERVICE: u32 = 10;
/// Like `REQUEST`, for a message that moves by RDMA. The payload is the length of the pieces that
/// the sender could offer, or 0.
pub(super) const ANNOUNCE: u32 = 11;
