//! Admitting only peers that hold the job's key.
//!
//! A caller opens with a handshake: who it is, what for, and a nonce, under a keyed hash. The key
//! itself does not travel, a handshake is good once, and nothing waits for the listener to answer.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant, UNIX_EPOCH};

use bytemuck::{Pod, Zeroable};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use siphasher::sip128::SipHasher24;
use socket2::Socket;

use super::net;
use crate::descriptors;

/// A job's secret.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Key(pub [u8; 16]);

/// What a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Startup,
    Control,
    /// Packets, on the path with this place. The number tells one attempt to connect it from another.
    Data(u8, u64),
    /// A question from outside the job. It is under a key of its own, and may be asked again.
    Question(u8),
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Handshake {
    from: [u8; 4],
    purpose: [u8; 4],
    attempt: [u8; 8],
    nonce: [u8; 8],
    proof: [u8; 16],
}

const HANDSHAKE: usize = size_of::<Handshake>();
/// The most callers kept waiting for their handshake, unless that is over a quarter of the descriptors.
/// Those that one call of `admit` lets in count too.
const MOST_WAITING: usize = 32;
/// A rank sends its handshake at once. So a caller that has been silent this long makes way for another.
const GRACE: Duration = Duration::from_millis(250);
/// So many of a caller's latest nonces are remembered. Any that is older than those is refused.
const NONCES: usize = 256;

/// A number that is higher than any before it in this process, and unlikely in another.
fn nonce() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_max(UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64, Relaxed);
    LAST.fetch_add(1, Relaxed)
}

impl Key {
    /// A key that follows from some text.
    pub fn derive(text: &str) -> Self {
        Self(SipHasher24::new().hash(text.as_bytes()).as_bytes())
    }

    /// The name of a rank's Unix socket.
    pub fn name_of(&self, rank: usize) -> u64 {
        SipHasher24::new_with_key(&self.0).hash(&(rank as u32).to_le_bytes()).as_u128() as u64
    }

    /// The key for questions, from which this one cannot be worked out.
    pub fn for_questions(&self) -> Self {
        Self(SipHasher24::new_with_key(&self.0).hash(b"questions").as_bytes())
    }

    fn proof(&self, handshake: &Handshake, to: usize) -> [u8; 16] {
        let signed =
            [&handshake.from[..], &handshake.purpose, &handshake.attempt, &handshake.nonce, &(to as u32).to_le_bytes()]
                .concat();
        SipHasher24::new_with_key(&self.0).hash(&signed).as_bytes()
    }

    /// The first bytes to send on a connection from one rank to another.
    pub fn handshake(&self, from: usize, to: usize, purpose: Purpose) -> [u8; HANDSHAKE] {
        let (purpose, attempt) = match purpose {
            Purpose::Startup => ([0; 4], 0),
            Purpose::Control => ([1, 0, 0, 0], 0),
            Purpose::Data(path, attempt) => ([2, path, 0, 0], attempt),
            Purpose::Question(which) => ([3, which, 0, 0], 0),
        };
        let (from, attempt, nonce) = ((from as u32).to_le_bytes(), attempt.to_le_bytes(), nonce().to_le_bytes());
        let handshake = Handshake { from, purpose, attempt, nonce, proof: [0; 16] };
        bytemuck::cast(Handshake { proof: self.proof(&handshake, to), ..handshake })
    }
}

/// A caller that has proved itself. Its socket does not block.
pub(crate) struct Admitted {
    pub socket: Socket,
    pub rank: usize,
    pub purpose: Purpose,
}

/// Listeners, and the callers that have yet to send their handshake.
pub(crate) struct Gate {
    key: Key,
    rank: usize,
    listeners: Vec<Socket>,
    /// Sent to each caller first, so that it can tell whose listener this is.
    banner: Vec<u8>,
    /// Each with what it has sent, and when it came.
    waiting: VecDeque<(Socket, Vec<u8>, Instant)>,
    /// There is no room for the next caller, which waits in the kernel. `admit` has to be called again soon.
    pub is_full: bool,
    /// What this host lacked when it last tried to take a call.
    pub shortage: Option<std::io::Error>,
    /// The latest nonces of each rank.
    used: HashMap<[u8; 4], BTreeSet<u64>>,
}

impl Gate {
    pub fn new(key: Key, rank: usize, listeners: Vec<Socket>, banner: &[u8]) -> Self {
        Self {
            key,
            rank,
            listeners,
            banner: banner.into(),
            waiting: VecDeque::new(),
            is_full: false,
            shortage: None,
            used: HashMap::new(),
        }
    }

    pub fn add(&mut self, listener: Socket) {
        self.listeners.push(listener);
    }

    /// When any of these is readable, `admit` has work.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.listeners
            .iter()
            .filter(|_| !self.is_full)
            .chain(self.waiting.iter().map(|caller| &caller.0))
            .map(AsFd::as_fd)
    }

    /// Takes in new callers and returns those whose handshake is right. It never blocks.
    pub fn admit(&mut self) -> Vec<Admitted> {
        let mut admitted = Vec::new();
        for caller in std::mem::take(&mut self.waiting) {
            self.listen_to(caller, &mut admitted);
        }
        (self.is_full, self.shortage) = (false, None);
        for index in 0..self.listeners.len() {
            for _ in 0..MOST_WAITING {
                let has_room = admitted.is_empty() || admitted.len() + self.waiting.len() < MOST_WAITING;
                let Some(socket) = has_room.then(|| self.accept(index)).flatten() else { break };
                let greeted =
                    self.banner.is_empty() || socket.send_with_flags(&self.banner, libc::MSG_NOSIGNAL).is_ok();
                if greeted && socket.set_nonblocking(true).is_ok() {
                    self.listen_to((socket, Vec::new(), Instant::now()), &mut admitted);
                }
            }
        }
        admitted
    }

    /// A listener's next caller, if there is one and it can be given room.
    fn accept(&mut self, index: usize) -> Option<Socket> {
        // With no descriptor left, `accept` fails whether or not anyone is calling.
        let mut ready = [PollFd::new(self.listeners[index].as_fd(), PollFlags::POLLIN)];
        if poll(&mut ready, PollTimeout::ZERO) != Ok(1) {
            return None;
        }
        let most = MOST_WAITING.min(descriptors::limit() as usize / 4).max(1);
        loop {
            if self.waiting.len() < most {
                match descriptors::with_room(|| self.listeners[index].accept()) {
                    Err(cause) if descriptors::is_shortage(&cause) => self.shortage = Some(cause),
                    outcome => return outcome.ok().map(|(socket, _)| socket),
                }
            }
            if !self.turn_away_stranger() {
                self.is_full = true;
                return None;
            }
            self.shortage = None;
        }
    }

    /// Whether any caller has yet to send its handshake, and may yet be turned away.
    pub fn has_callers(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Drops the caller that has been silent longest, if it has had its time, and returns whether it did.
    pub fn turn_away_stranger(&mut self) -> bool {
        self.waiting.front().is_some_and(|caller| caller.2.elapsed() > GRACE) && self.waiting.pop_front().is_some()
    }

    fn is_fresh(&mut self, handshake: &Handshake) -> bool {
        let (used, nonce) = (self.used.entry(handshake.from).or_default(), u64::from_le_bytes(handshake.nonce));
        used.insert(nonce) && (used.len() <= NONCES || used.pop_first() != Some(nonce))
    }

    fn listen_to(&mut self, (socket, mut heard, since): (Socket, Vec<u8>, Instant), admitted: &mut Vec<Admitted>) {
        let outcome = (&socket).take((HANDSHAKE - heard.len()) as u64).read_to_end(&mut heard);
        if let Ok(handshake) = bytemuck::try_pod_read_unaligned::<Handshake>(&heard) {
            let data = Purpose::Data(handshake.purpose[1], u64::from_le_bytes(handshake.attempt));
            let purposes = [Purpose::Startup, Purpose::Control, data, Purpose::Question(handshake.purpose[1])];
            let purpose = purposes.get(usize::from(handshake.purpose[0]));
            let is_question = matches!(purpose, Some(Purpose::Question(_)));
            let key = if is_question { self.key.for_questions() } else { self.key };
            let genuine = u128::from_ne_bytes(handshake.proof) == u128::from_ne_bytes(key.proof(&handshake, self.rank));
            match purpose {
                Some(&purpose) if genuine && (is_question || self.is_fresh(&handshake)) => {
                    admitted.push(Admitted { socket, rank: u32::from_le_bytes(handshake.from) as usize, purpose });
                }
                _ => tracing::info!("dropped a caller that does not hold the job's key"),
            }
        } else if outcome.is_err_and(|cause| net::is_transient(&cause)) {
            self.waiting.push_back((socket, heard, since));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_fresh_handshake_with_the_key_is_admitted() {
        let (key, name) = (Key([1; 16]), net::random().unwrap());
        let listener = net::listen_locally(name).unwrap();
        let mut gate = Gate::new(key, 5, vec![listener], &[]);
        let good = key.handshake(3, 5, Purpose::Data(1, 7));
        let (stranger, misdirected) =
            (Key([2; 16]).handshake(3, 5, Purpose::Data(1, 7)), key.handshake(3, 4, Purpose::Data(1, 7)));
        let callers = [&b""[..], &[9; 100], &stranger, &misdirected, &good[..10], &good, &good].map(|opening| {
            let caller = net::dial(&net::local_address(name), None).unwrap();
            caller.send(opening).unwrap();
            caller
        });
        let summary = |gate: &mut Gate| gate.admit().iter().map(|each| (each.rank, each.purpose)).collect::<Vec<_>>();
        assert_eq!(summary(&mut gate), [(3, Purpose::Data(1, 7))]);

        let askers = [
            (key.for_questions(), Purpose::Control),
            (key, Purpose::Question(0)),
            (key.for_questions(), Purpose::Question(1)),
        ];
        let _askers = askers.map(|(key, purpose)| {
            net::dial(&net::local_address(name), None).inspect(|caller| _ = caller.send(&key.handshake(0, 5, purpose)))
        });
        assert_eq!(summary(&mut gate), [(0, Purpose::Question(1))]);

        // A caller that was slow to send its handshake is still heard.
        callers[0].send(&key.handshake(2, 5, Purpose::Control)).unwrap();
        assert_eq!(summary(&mut gate), [(2, Purpose::Control)]);
    }

    #[test]
    fn silent_callers_hold_a_bounded_number_of_descriptors_and_keep_no_rank_out() {
        let (key, name) = (Key([1; 16]), net::random().unwrap());
        let listener = net::listen_locally(name).unwrap();
        let (mut gate, start) = (Gate::new(key, 5, vec![listener], &[]), Instant::now());
        let callers: Vec<_> =
            (0..MOST_WAITING + 2).map(|_| net::dial(&net::local_address(name), None).unwrap()).collect();
        callers.last().unwrap().send(&key.handshake(3, 5, Purpose::Data(1, 7))).unwrap();
        while gate.admit().is_empty() {
            assert!(gate.waiting.len() <= MOST_WAITING && start.elapsed() < 100 * GRACE);
        }
        assert!(start.elapsed() >= GRACE);
    }
}
