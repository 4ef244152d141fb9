//! Multicast on the mock. Every pair is in one group, whatever it asked for, so each hears the
//! packets of all communicators. Packets are repeated and reordered, and lost at the configured rate.

use std::collections::VecDeque;
use std::io;

use super::super::hca::Datagrams;
use super::super::sys::*;
use super::wire::{Wire, range};
use super::{Fabric, Posted, mtu};
use crate::allocations::uncounted;

const ROUTE: usize = 40;

#[derive(Default)]
pub(super) struct Member {
    device: usize,
    receives: VecDeque<(u64, ibv_sge)>,
    /// Sends that are still to be read from memory, and packets on their way here.
    sends: Vec<(u64, Vec<ibv_sge>)>,
    flying: Vec<Vec<u8>>,
    completions: VecDeque<ibv_wc>,
}

pub(super) struct GroupPair(Fabric, usize);

impl GroupPair {
    pub fn join(fabric: &Fabric, device: usize) -> Self {
        Self(fabric.clone(), fabric.0.lock().members.insert(Member { device, ..Member::default() }))
    }
}

impl Fabric {
    /// Sends what has been posted, as devices do without being polled.
    pub fn carry_datagrams(&self) {
        let mut wire = self.0.lock();
        Vec::from_iter(wire.members.iter().map(|(key, _)| key)).into_iter().for_each(|key| wire.carry(key).unwrap());
    }
}

impl Wire {
    /// Sends a member's packets, and lands those that are on their way to it.
    fn carry(&mut self, key: usize) -> Result<(), ibv_wc_status> {
        let device = self.members[key].device;
        for (wr_id, list) in std::mem::take(&mut self.members[key].sends) {
            let mut packet = vec![0; ROUTE];
            for entry in &list {
                packet.extend_from_slice(self.reach(device, entry.lkey, range(entry), 0)?);
            }
            for (_, member) in &mut self.members {
                let copies =
                    if self.rng.f64() < self.config.loss { 0 } else { 1 + usize::from(self.rng.u8(..30) == 0) };
                member.flying.extend(vec![packet.clone(); copies]);
            }
            self.members[key].completions.push_back(ibv_wc { wr_id, ..Default::default() });
        }
        let mut flying = std::mem::take(&mut self.members[key].flying);
        self.rng.shuffle(&mut flying);
        for packet in flying {
            let Some((wr_id, entry)) = self.members[key].receives.pop_front() else { break };
            self.reach(device, entry.lkey, range(&entry), IBV_ACCESS_LOCAL_WRITE)?[..packet.len()]
                .copy_from_slice(&packet);
            self.members[key].completions.push_back(ibv_wc {
                wr_id,
                byte_len: packet.len() as u32,
                ..Default::default()
            });
        }
        Ok(())
    }
}

impl Datagrams for GroupPair {
    unsafe fn post_send(&mut self, id: u64, list: &mut [ibv_sge]) -> io::Result<()> {
        let mut wire = self.0.0.lock();
        let least = wire.members.iter().map(|(_, member)| 128 << mtu(member.device)).min();
        let (len, device) = (list.iter().map(|entry| entry.length).sum::<u32>(), wire.members[self.1].device);
        wire.require(&[
            (Some(len) <= least, "a datagram over a member's MTU"),
            (list.iter().all(|entry| entry.length > 0), "an empty entry"),
        ])?;
        wire.log.push(Posted {
            is_signalled: true,
            is_received: true,
            rings_doorbell: true,
            device,
            is_inline: false,
            entries: list.iter().map(range).collect(),
            remote: None,
        });
        wire.members[self.1].sends.push((id, list.to_vec()));
        Ok(())
    }

    unsafe fn post_receive(&mut self, id: u64, entry: ibv_sge) -> io::Result<()> {
        self.0.0.lock().members[self.1].receives.push_back((id, entry));
        Ok(())
    }

    fn poll(&mut self, out: &mut [ibv_wc]) -> io::Result<usize> {
        let mut wire = self.0.0.lock();
        uncounted(|| wire.carry(self.1)).map_err(|_| io::Error::other("a protection error"))?;
        let queue = &mut wire.members[self.1].completions;
        Ok(out.iter_mut().map_while(|slot| queue.pop_front().map(|done| *slot = done)).count())
    }
}

impl Drop for GroupPair {
    fn drop(&mut self) {
        self.0.0.lock().members.remove(self.1);
    }
}
