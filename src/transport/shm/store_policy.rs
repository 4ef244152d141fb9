//! Chooses how to store a long payload into a slot that another core will read.
//!
//! When the two cores share a cache, ordinary stores are twice as quick as stores that bypass it.
//! When they do not, every line has to be fetched back from the reader first, and it is the other
//! way round. Ranks move, and a hypervisor does not say where, so the writer keeps timing both.

use std::time::Instant;

use crate::convertor::{copy_bytes, copy_past_cache as bypass};
use crate::isa::has_one_last_cache;

/// A shorter payload is over before the choice matters.
const SHORTEST: usize = 2 << 10;
/// Bypassing makes the reader's loads dearer, so it has to save the writer this many times over.
const ADVANTAGE: f32 = 1.6;
/// The first slots of a ring always get ordinary stores. They then stay in the state that all the
/// slots would be in, so timing them is fair.
const CONTROL_SLOTS: usize = 2;
/// Bypassing is slow too while the reader still holds the lines, so it is tried for this many laps of the ring.
const TRIAL_LAPS: usize = 3;
/// Nanoseconds a byte. One core's stores to memory are no quicker, so until bypassing has had its
/// trial, this stands for it.
const BYPASS_AT_BEST: f32 = 0.06;

#[derive(Default)]
pub(super) struct StorePolicy {
    /// One for each power of two in length, since a short copy costs more for each byte.
    choices: [Choice; 6],
    scratch: Vec<u8>,
}

#[derive(Clone, Copy, Default)]
struct Choice {
    /// Nanoseconds a byte: the last two timings of ordinary stores, and the best of bypassing ones,
    /// which do not depend on where the reader is.
    ordinary: [f32; 2],
    bypassing: Option<f32>,
    /// A bit for each control slot that has been written, so that its pages are there.
    warm: u8,
    laps_bypassed: usize,
    bypasses: bool,
    /// Whether bypassing has been timed in this lap.
    has_timed_bypass: bool,
}

impl StorePolicy {
    /// Puts a payload in slot number `index` of a ring. `fill` writes it, and `source` has it if it is one run.
    #[inline]
    pub fn deliver(&mut self, index: usize, slot: &mut [u8], source: Option<&[u8]>, fill: impl FnOnce(&mut [u8])) {
        if slot.len() < SHORTEST || !cfg!(target_arch = "x86_64") || has_one_last_cache() {
            fill(slot)
        } else {
            self.choose_and_deliver(index, slot, source, fill)
        }
    }

    #[inline(never)]
    fn choose_and_deliver(
        &mut self,
        index: usize,
        slot: &mut [u8],
        source: Option<&[u8]>,
        fill: impl FnOnce(&mut [u8]),
    ) {
        let Some(choice) = self.choices.get_mut((slot.len() / SHORTEST).ilog2() as usize) else { return fill(slot) };
        let is_control = index < CONTROL_SLOTS;
        if !(is_control || choice.bypasses) {
            return fill(slot);
        }
        let is_timed = is_control || !choice.has_timed_bypass;
        if let Some(source) = source.filter(|_| !is_timed) {
            return bypass(slot, source);
        }
        // From the scratch, a timing does not depend on where the user's data is.
        self.scratch.resize(self.scratch.len().max(slot.len()), 0);
        let scratch = &mut self.scratch[..slot.len()];
        fill(scratch);
        if !is_timed {
            return bypass(slot, scratch);
        }
        let start = Instant::now();
        if is_control {
            copy_bytes(slot, scratch)
        } else {
            bypass(slot, scratch)
        }
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        let cost = start.elapsed().as_nanos() as f32 / slot.len() as f32;
        if is_control && choice.warm & 1 << index == 0 {
            choice.warm |= 1 << index;
        } else if is_control {
            choice.ordinary = [cost, choice.ordinary[0]];
        } else {
            choice.bypassing = Some(choice.bypassing.map_or(cost, |best| best.min(cost)));
            choice.laps_bypassed += 1;
        }
        // An interrupt can spoil one timing, so the better of two counts.
        let ordinary = choice.ordinary[0].min(choice.ordinary[1]);
        let bypassing = choice.bypassing.filter(|_| choice.laps_bypassed >= TRIAL_LAPS).unwrap_or(BYPASS_AT_BEST);
        choice.bypasses = ordinary > ADVANTAGE * bypassing;
        choice.has_timed_bypass = !is_control;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_delivers_the_same_bytes() {
        let payload: Vec<u8> = (0..5003).map(|i| (i % 251) as u8).collect();
        for way in 0..16 {
            let choice = Choice { bypasses: way & 1 > 0, has_timed_bypass: way & 2 > 0, ..Choice::default() };
            let mut policy = StorePolicy { choices: [choice; 6], ..StorePolicy::default() };
            let mut slot = vec![0; 5020];
            let source = (way & 4 > 0).then_some(payload.as_slice());
            policy.choose_and_deliver(way & 8, &mut slot[way..][..5003], source, |room| room.copy_from_slice(&payload));
            assert_eq!(slot, [&vec![0; way][..], &payload, &vec![0; 17 - way]].concat());
        }
    }
}
