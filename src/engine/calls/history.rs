//! A communicator's latest calls. They explain a mismatch, and `zcoll status` shows them.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::summary::{KINDS, NO_OP, NO_ROOT, Summary};
use crate::datatype::signature::stream_len;
use crate::op::Op;
use crate::status::clock;

/// More calls than a rank can get ahead of one that it sends to on a board.
const REMEMBERED: u64 = 128;

/// So many of a communicator's last collectives can be shown, and as many of its messages.
const SHOWN: u64 = 16;

/// The last calls on a communicator. One call at a time writes it, and the control thread reads it.
pub(crate) struct History {
    started: AtomicU64,
    calls: [[AtomicU64; 4]; REMEMBERED as usize],
    /// When the last few began.
    ticks: [AtomicU64; SHOWN as usize],
}

impl Default for History {
    fn default() -> Self {
        Self {
            started: AtomicU64::new(0),
            calls: std::array::from_fn(|_| Default::default()),
            ticks: Default::default(),
        }
    }
}

const FACTOR: u64 = 0x9e37_79b9_7f4a_7c15;

/// `FACTOR` times this is 1.
const INVERSE: u64 = 0xf1de_83e1_9937_733d;

#[inline]
fn mix(hash: u64, word: u64) -> u64 {
    (hash ^ word).wrapping_mul(FACTOR).rotate_left(29)
}

/// The `hash ^ word` that was mixed.
fn unmix(mixed: u64) -> u64 {
    mixed.rotate_right(29).wrapping_mul(INVERSE)
}

impl History {
    /// The call that another rank made in place of this rank's latest, and that latest.
    ///
    /// A digest mixes two words, so given a guess at one it yields the other. A wrong guess
    /// almost never yields a word that makes sense.
    pub fn explain(&self, digest: u64, signature: u64) -> Option<(Summary, Summary)> {
        let ours = self.get(self.len().checked_sub(1)?)?;
        let before = self.get(self.len().wrapping_sub(2)).map_or(0, |call| call.digest).wrapping_add(1);
        let sizes = stream_len(signature).into_iter().chain([ours.bytes, 0]);
        let by_size = sizes.map(|bytes| [unmix(unmix(digest) ^ bytes) ^ before, bytes]);
        let guesses = by_size.chain([[ours.words()[0], unmix(digest) ^ mix(before, ours.words()[0])]]);
        let mut calls = guesses.map(|[what, bytes]| bytemuck::cast::<_, Summary>([what, bytes, signature, digest]));
        let theirs = calls.find(|call| {
            let has_root = call.root < 1 << 20 || call.root == NO_ROOT;
            usize::from(call.kind) < KINDS.len()
                && (call.op <= Op::Mean.code() || call.op == NO_OP)
                && has_root
                && call.bytes < 1 << 44
        });
        theirs.filter(|theirs| !theirs.is_like(&ours)).map(|theirs| (theirs, ours))
    }

    /// Records the start of a call, and returns its digest.
    #[inline]
    pub fn record(&self, call: &Summary) -> u64 {
        let number = self.started.load(Relaxed);
        let before = self.calls[(number.wrapping_sub(1) % REMEMBERED) as usize][3].load(Relaxed);
        let [what, bytes, signature, counts] = call.words();

        let digest = mix(mix(before.wrapping_add(1), what), bytes.wrapping_add(counts));
        let entry = &self.calls[(number % REMEMBERED) as usize];
        entry.iter().zip([what, bytes, signature, digest]).for_each(|(word, value)| word.store(value, Release));
        self.ticks[(number % SHOWN) as usize].store(clock::stamp(), Relaxed);
        self.started.store(number + 1, Release);
        digest
    }

    /// When the latest call began.
    #[inline]
    pub fn latest_ticks(&self) -> u64 {
        self.ticks[(self.len().wrapping_sub(1) % SHOWN) as usize].load(Relaxed)
    }

    /// The last few in words, each with its start.
    pub fn shown(&self) -> impl Iterator<Item = (u64, String)> {
        let show = |number| {
            Some((
                self.ticks[(number % SHOWN) as usize].load(Relaxed),
                format!("collective {}, {},", number + 1, self.get(number)?),
            ))
        };
        (self.len().saturating_sub(SHOWN)..self.len()).filter_map(show)
    }

    /// The number of calls started.
    pub fn len(&self) -> u64 {
        self.started.load(Acquire)
    }

    /// A call that has started and is still remembered.
    pub fn get(&self, number: u64) -> Option<Summary> {
        let started = self.len();
        let words = self.calls[(number % REMEMBERED) as usize].each_ref().map(|word| word.load(Acquire));
        // The entry is whole if the call that will overwrite it has not begun to.
        (number < started && self.len() - number < REMEMBERED).then(|| bytemuck::cast(words))
    }
}

/// A send or a receive as it starts. `None` is any rank of the job, or any tag.
pub(crate) struct Note {
    pub is_send: bool,
    pub peer: Option<usize>,
    pub tag: Option<u32>,
    pub len: usize,
}

/// A communicator's last sends and receives. Threads that write at once may spoil an entry, which is only ever shown.
#[derive(Default)]
pub(crate) struct Notes {
    count: AtomicU64,
    entries: [[AtomicU64; 3]; SHOWN as usize],
}

impl Notes {
    #[inline]
    pub fn record(&self, Note { is_send, peer, tag, len }: Note, ticks: u64) {
        let (number, whom) =
            (self.count.load(Relaxed), [peer.map_or(u32::MAX, |it| it as u32), tag.unwrap_or(u32::MAX)]);
        let words = [ticks, u64::from(whom[0]) << 32 | u64::from(whom[1]), (len as u64) << 1 | u64::from(is_send)];
        let entry = &self.entries[(number % SHOWN) as usize];
        (0..words.len()).for_each(|word| entry[word].store(words[word], Relaxed));
        self.count.store(number + 1, Relaxed);
    }

    pub fn latest_ticks(&self) -> u64 {
        self.entries[(self.count.load(Relaxed).wrapping_sub(1) % SHOWN) as usize][0].load(Relaxed)
    }

    /// In words, each with its start.
    pub fn shown(&self) -> impl Iterator<Item = (u64, String)> {
        self.entries.iter().take(self.count.load(Relaxed) as usize).map(|entry| {
            let [ticks, whom, what] = entry.each_ref().map(|word| word.load(Relaxed));
            let name =
                |kind, number: u32| if number == u32::MAX { format!("any {kind}") } else { format!("{kind} {number}") };
            let (call, way) = if what & 1 == 1 { ("send of", "to") } else { ("recv of up to", "from") };
            (
                ticks,
                format!(
                    "{call} {} bytes {way} {} with {}",
                    what >> 1,
                    name("rank", (whom >> 32) as u32),
                    name("tag", whom as u32)
                ),
            )
        })
    }
}
