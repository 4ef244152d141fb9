//! The kinds of packet, and what each puts in the header. Every packet also returns credits.

/// A message that goes unasked: `target` is its context, with its `tag`, `len` and `signature`. If the payload is not
/// all of it, `source` is the sender's transfer, and the rest comes in `PIECE`s.
pub(super) const EAGER: u32 = 1;
/// Announces a stream as `EAGER` describes a message. `source` is the sender's transfer. The payload is empty, or a
/// loan of the stream, which the receiver may read and answer with `DONE`.
pub(super) const REQUEST: u32 = 2;
/// Asks transfer `target` for its stream, for `source`. If `len` is 1 the receiver keeps the loan too, until its `DONE`.
pub(super) const CLEAR: u32 = 3;
/// The bytes of a stream from position `tag` on, for transfer `target`. It may take any path.
pub(super) const DATA: u32 = 4;
/// Asks transfer `target` to offer its bytes for `source` to read.
pub(super) const PULL: u32 = 5;
/// Transfer `source` lets `target` read or write the stream from position `signature` on, by the path that this packet
/// takes. `tag` is the remote key, and the payload is pairs of address and length. If `len` is 1, each pair is an
/// offer of its own.
pub(super) const OFFER: u32 = 6;
/// The next `len` offers that transfer `target` made on this path have been dealt with. A marked write says that of one.
pub(super) const DONE: u32 = 7;
/// None of the offers that transfer `target` made on this path will be touched again.
pub(super) const REFUSE: u32 = 8;
/// Carries nothing but credits.
pub(super) const CREDIT: u32 = 9;
/// Mail for context `target`.
pub(super) const MAIL: u32 = 10;
/// Like `REQUEST`, for a message that moves by reads or writes. The payload is the length of the pieces that
/// the sender could offer, or 0.
pub(super) const ANNOUNCE: u32 = 11;
/// Like `DATA`, for the eager message of the sender's transfer `source`. On another path it can overtake that message.
pub(super) const PIECE: u32 = 12;
/// Stands in a replay for a write to transfer `target` that was lost: `len` bytes from position `tag` on. The write was
/// marked if `signature` is 1.
pub(super) const WRITTEN: u32 = 13;
/// This and the kinds after it belong to failover. They return no credits, and are never replayed. A probe is as long
/// as a packet can be, and is answered with another, so that a path which loses large frames is not taken to work.
pub(super) const PROBE: u32 = 14;
/// Both probes have arrived, and the path is in use.
pub(super) const PROVEN: u32 = 15;
/// The next part of a replay of `len` bytes.
pub(super) const REPLAY: u32 = 16;
/// The whole replay has been taken in.
pub(super) const REPLAYED: u32 = 17;
