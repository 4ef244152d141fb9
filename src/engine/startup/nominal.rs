//! What the ranks agree that the network is like: the racks, and the rate that the ports claim.
//!
//! Algorithms are chosen by this, so nothing in it is measured while the job runs. Two runs of a job then give the same bits.

use bytemuck::{Pod, Zeroable};

use super::hello::Shape;
use crate::bootstrap::Launch;
use crate::error::Result;
use crate::settings::Settings;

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
