//! What the ranks agree that the network is like: the racks, and the rate that the ports claim.
//!
//! Algorithms are chosen by this, so nothing in it is measured while the job runs. Two runs of a job then give the same bits.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::Shape;
use crate::bootstrap::Launch;
use crate::error::Result;
use crate::settings::Settings;

/// A network, in nanoseconds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Model {
    /// From the start of the shortest message to its arrival.
    pub latency: f64,
    /// The least time that a message takes up a link, however short it is.
    pub per_message: f64,
    pub per_byte: f64,
    pub per_reduced_byte: f64,
    /// A longer message is announced and answered before it moves.
    pub eager: usize,
    /// Whether it has queue pairs, on which an announced message need not be copied.
    pub moves_memory: bool,
    /// Whether only an announced message is cut across a rank's rails.
    pub is_striped: bool,
}

impl Model {
    /// A 100 Gb/s RDMA fabric. The time for a message is the least that MPI libraries measure through verbs.
    pub const REMOTE_MEMORY: Self = Self {
        latency: 1500.0,
        per_message: 250.0,
        per_byte: 0.08,
        per_reduced_byte: 0.05,
        eager: crate::sge::LONGEST_COPIED,
        moves_memory: true,
        is_striped: false,
    };
    /// 10 Gb/s Ethernet through the kernel.
    pub const STREAMS: Self = Self {
        latency: 25_000.0,
        per_message: 3000.0,
        per_byte: 0.8,
        eager: 256 << 10,
        moves_memory: false,
        ..Self::REMOTE_MEMORY
    };

    /// With a delay and a gap, where those are known. No delay is shorter than the gap.
    pub fn with_times(self, delay: Option<Duration>, gap: Option<Duration>) -> Self {
        let [delay, gap] = [delay, gap].map(|time| time.map(|time| time.as_nanos() as f64));
        let per_message = gap.unwrap_or(self.per_message.min(delay.unwrap_or(f64::MAX)));
        Self { latency: delay.unwrap_or(self.latency).max(per_message), per_message, ..self }
    }

    /// With ports of so many Gb/s, if that is known, of which each rank uses so many `rails` at once.
    pub fn with_ports(self, rate: Option<f64>, rails: usize) -> Self {
        let per_byte = rate.map_or(self.per_byte, |rate| 8.0 / rate) / rails as f64;
        Self { per_byte, is_striped: self.moves_memory && rails > 1, ..self }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct Card {
    /// A hash of its name. Two racks with the same count as one, which costs only speed.
    rack: u32,
    /// In tenths of a Gb/s, or 0 if the port does not say.
    rate: u16,
}

/// Slurm gives the path from the top of its topology down to the node, and a pattern that says what each step is.
fn slurms_rack<'a>(address: &'a str, pattern: Option<&str>) -> &'a str {
    let steps =
        pattern.map_or(address.matches('.').count(), |it| it.split('.').take_while(|&step| step != "node").count());
    address.match_indices('.').nth(steps.wrapping_sub(1)).map_or("", |(end, _)| &address[..end])
}

fn own_rack(settings: &Settings) -> String {
    let [address, pattern] =
        ["SLURM_TOPOLOGY_ADDR", "SLURM_TOPOLOGY_ADDR_PATTERN"].map(|name| std::env::var(name).ok());
    let slurms = address.as_deref().map(|address| slurms_rack(address, pattern.as_deref()).to_owned());
    settings.rack.clone().or(slurms).unwrap_or_default()
}

/// Collective. The rack of each node, and the lowest `rate` of any rank in Gb/s.
pub(super) fn agree(
    job: &mut Launch,
    shape: &Shape,
    settings: &Settings,
    rate: f64,
) -> Result<(Vec<u32>, Option<f64>)> {
    if !shape.several_nodes {
        return Ok((vec![0], None));
    }
    let rack = siphasher::sip::SipHasher13::new().hash(own_rack(settings).as_bytes()) as u32;
    let (cards, mut racks) = (job.exchange(&Card { rack, rate: (10.0 * rate).round() as u16 })?, Vec::new());
    // Nodes are numbered in the order of their lowest ranks.
    for (card, &node) in cards.iter().zip(&*shape.nodes) {
        racks.extend((node as usize == racks.len()).then_some(card.rack));
    }
    Ok((racks, cards.iter().map(|card| card.rate).filter(|&rate| rate > 0).min().map(|rate| f64::from(rate) / 10.0)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rack_is_all_that_slurm_puts_above_the_node() {
        let cases = [
            ("top.s3.n17", Some("switch.switch.node"), "top.s3"),
            ("s3.n17.example.org", Some("switch.node"), "s3"),
            ("b2.n17", Some("block.node"), "b2"),
            ("top.s3.n17", None, "top.s3"),
            ("n17.example.org", Some("node"), ""),
            ("n17", None, ""),
        ];
        cases.into_iter().for_each(|(address, pattern, rack)| assert_eq!(slurms_rack(address, pattern), rack));
    }
}
