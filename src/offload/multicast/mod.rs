//! Bcast by multicast, where the switch makes the copies.
//!
//! The root returns once it has sent its packets, and a receiver once it has them, so with no loss a call takes one trip.
//! A receiver that lacks a packet asks its **helper** for it. The helpers form a binary tree below the root, which has only
//! one child, so that repairs take almost nothing from the root's link.

mod keeper;
mod stream;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use self::keeper::Keeper;
use self::stream::{HEADER, Header, Stream};
use super::Allgather;
use crate::counters::Tally;
use crate::datatype::Region;
use crate::datatype::signature::compatible;
use crate::engine::{Engine, Fabric, Group, HealthHandle, Wait, Waiting, give_way};
use crate::error::{Error, Result};
use crate::transport::multicast::{Multicaster, Udp, group_address};
use crate::transport::shm::Stamp;
use crate::transport::verbs::Channel;

/// The most packets that a root sends before it gives other work a turn.
const BURST: usize = 32;
/// The limits on how long a receiver hears nothing before it suspects a loss, and wakes its helper.
const PATIENCE: [Duration; 2] = [Duration::from_micros(200), Duration::from_millis(200)];
/// What a word adds to a packet that it repairs.
const REPAIR_HEADER: usize = 8;

pub(super) struct Multicast {
    medium: Box<dyn Multicaster>,
    stream: Arc<Mutex<Stream>>,
    /// The job's rank of each leader, and the place of this one.
    leaders: Arc<[u32]>,
    place: usize,
    /// The bytes of data in a full packet.
    pub payload: usize,
    /// How long a receiver lets a silence last at first, and how much longer since the stream has been seen to pause.
    patience: Duration,
    lull: Duration,
    tally: Arc<Tally>,
    health: HealthHandle,
}

/// Joins the group that `name` picks, on the job's own network.
fn join_group(engine: &Engine, leaders: &[u32], name: u64) -> Result<Box<dyn Multicaster>> {
    let settings = &engine.settings;
    Ok(match (engine.ports.first(), &engine.fabric) {
        (Some(port), _) => Box::new(Channel::join(port, name, settings)?),
        (None, &Fabric::Tcp { address }) => {
            let has_company = leaders.iter().filter(|&&rank| engine.control.is_local(rank as usize)).count() > 1;
            Box::new(Udp::join(group_address(name, settings), address, has_company, settings)?)
        }
        (None, _) => unreachable!("a communicator with several nodes has verbs or TCP between them"),
    })
}

impl Multicast {
    /// Collective over the `leaders` of `group`, among which `allgather` is. It is `None` if another leader has an error.
    pub fn join(group: &Group, leaders: &Group, allgather: Allgather) -> Result<Option<Self>> {
        let (engine, place, members) = (&group.engine, leaders.rank, &leaders.members);
        let token = engine.control.token(group.collective_context());
        // Anyone can see which group is in use, so that must say nothing of the token.
        let medium = join_group(engine, members, engine.control.token(group.window_context()));
        let longest_word = engine.endpoint.lock().capacity(leaders.job_rank((place + 1) % leaders.size()));
        let own = medium.as_ref().map_or([0; 2], |it| [it.longest().min(longest_word - REPAIR_HEADER), it.depth()]);
        let all: Vec<[usize; 2]> = bytemuck::pod_collect_to_vec(&allgather(bytemuck::bytes_of(&own))?);
        let ([longest, depth], medium) = (all.iter().fold(own, |a, b| [a[0].min(b[0]), a[1].min(b[1])]), medium?);
        if longest == 0 {
            return Ok(None);
        }
        let stream = Arc::new(Mutex::new(Stream::new(token, place, leaders.size(), depth)));
        let (health, tally) = (group.health_handle().keep_open(), engine.ledger.open());
        let keeper =
            Keeper { stream: stream.clone(), leaders: members.clone(), health, tally, last_glance: None, waiting: 0 };
        engine.services.attach(group.window_context(), Box::new(keeper));
        let (leaders, tally, health) = (members.clone(), engine.ledger.open(), group.health_handle());
        let (payload, patience, lull) = (longest - HEADER, PATIENCE[1], Duration::ZERO);
        let mut joined = Self { medium, stream, leaders, place, payload, patience, lull, tally, health };
        // The first exchange shows that every keeper is there. The time of one is a trip or more, and decides only
        // how soon a loss is suspected.
        for _ in 0..2 {
            let start = Instant::now();
            allgather(&[0])?;
            joined.patience = (3 * start.elapsed()).clamp(PATIENCE[0], PATIENCE[1]);
        }
        Ok(Some(joined))
    }

    pub fn has_stopped(&self) -> bool {
        self.stream.lock().has_stopped()
    }

    /// Returns `false`, on every leader and with no byte touched, once the fabric has been seen not to forward the group.
    pub async fn bcast(&mut self, group: &Group, data: &Region<'_>, root: usize, stamp: Stamp) -> Result<bool> {
        if data.len() == 0 {
            return Ok(true);
        }
        let (stream, leaders, place) = (&self.stream, &self.leaders, self.place);
        let look = || {
            let stream = stream.lock();
            if stream.has_room() {
                Wait::Ready(())
            } else {
                Wait::For(leaders[stream.laggard().unwrap_or(place)] as usize)
            }
        };
        group.until(Waiting::Collective, look).await?;
        if self.has_stopped() {
            return Ok(false);
        }
        let mut call = Call { data, first: self.stream.lock().next, root, stamp, silence: None };
        let end = call.first + data.len().div_ceil(self.payload) as u64;
        loop {
            let look = || if self.place == root { self.send(&call, end) } else { self.receive(group, &mut call, end) };
            match group.until(Waiting::Collective, look).await? {
                Ok(next) if next == end => break,
                Ok(_) => give_way().await,
                Err(theirs) => {
                    let root = self.leaders[root] as usize;
                    let plain = Error::Mismatch(format!("rank {root} of the job is in another call"));
                    return Err(Box::pin(group.disagree(root, Some(theirs), plain)).await);
                }
            }
        }
        self.lull -= self.lull / 8;
        self.tally.staged_bytes.add(data.len());
        self.tally.multicast_bytes.add(if self.place == root { data.len() } else { 0 });
        let has_chores = self.stream.lock().has_chores();
        if has_chores {
            group.engine.progress(false);
        }
        Ok(true)
    }

    /// Sends what it can. It is ready with the next packet if it has sent any.
    fn send(&mut self, call: &Call, end: u64) -> Wait<Result<u64, Stamp>> {
        let stream = &mut *self.stream.lock();
        let before = stream.next;
        while stream.next < end.min(before + BURST as u64) && stream.has_room() {
            let bytes = call.bytes_of(stream.next, self.payload);
            let (stamp, pack) =
                ((call.stamp.digest, call.stamp.signature), |room: &mut _| call.data.pack(bytes.start, room));
            if !self.medium.try_send(stream.make_next(stamp, bytes.len(), pack)) {
                break;
            }
            stream.next += 1;
        }
        // Its own packets come back, and would fill the device.
        self.medium.receive(&mut |packet| stream.take_packet(packet, false));
        match stream.next > before {
            true => Wait::Ready(Ok(stream.next)),
            false => Wait::For(self.leaders[stream.laggard().unwrap_or(self.place)] as usize),
        }
    }

    /// Delivers what has come, and asks for what is lost. It is ready with the next packet if it has delivered any, or with
    /// the stamp of a packet from another call.
    fn receive(&mut self, group: &Group, call: &mut Call, end: u64) -> Wait<Result<u64, Stamp>> {
        let (stream, size) = (&mut *self.stream.lock(), self.leaders.len());
        self.medium.receive(&mut |packet| stream.take_packet(packet, false));
        let before = stream.next;
        while let Some(packet) = stream.packet(stream.next).filter(|_| stream.next < end) {
            let (Header { digest, signature, .. }, payload) =
                (bytemuck::pod_read_unaligned(&packet[..HEADER]), &packet[HEADER..]);
            let bytes = call.bytes_of(stream.next, self.payload);
            if digest != call.stamp.digest
                || !compatible(signature, call.stamp.signature)
                || payload.len() != bytes.len()
            {
                return Wait::Ready(Err(Stamp { digest, signature }));
            }
            call.data.unpack(bytes.start, payload);
            stream.next += 1;
        }
        let helper = ((self.place + size - call.root) % size / 2 + call.root) % size;
        if stream.next > before {
            stream.ask(helper, end, true);
            // Needless repairs would take from the root's link, and so make the pauses of a slow link longer still.
            if let Some((_, patience)) = call.silence.take().filter(|_| before > call.first && stream.is_hearing()) {
                self.lull = self.lull.max(patience - self.patience);
            }
            return Wait::Ready(Ok(stream.next));
        }
        let (since, patience) =
            call.silence.get_or_insert_with(|| (Instant::now(), PATIENCE[1].min(self.patience + self.lull)));
        let is_overdue = since.elapsed() > *patience;
        stream.ask(helper, end, !is_overdue);
        if is_overdue {
            (*since, *patience) = (Instant::now(), PATIENCE[1].min(2 * *patience));
            group.engine.wake(self.leaders[helper] as usize);
        }
        Wait::For(self.leaders[helper] as usize)
    }
}

impl Drop for Multicast {
    fn drop(&mut self) {
        self.stream.lock().close();
        // The program may make no other call for long.
        self.health.wake(self.health.rank());
    }
}

/// One bcast.
struct Call<'a> {
    data: &'a Region<'a>,
    /// The number of its first packet.
    first: u64,
    root: usize,
    stamp: Stamp,
    /// Since when a receiver has got no further, and how long it lets that last.
    silence: Option<(Instant, Duration)>,
}

impl Call<'_> {
    fn bytes_of(&self, number: u64, payload: usize) -> std::ops::Range<usize> {
        let start = (number - self.first) as usize * payload;
        start..self.data.len().min(start + payload)
    }
}
