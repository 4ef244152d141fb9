//! What can go wrong in the mock's fabric.

use std::collections::HashMap;

use super::super::hca::Alarm;
use super::{Fabric, Wire};

/// What becomes of a work request that runs out of retries.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Loss {
    Dropped,
    /// It is carried out, and only its acknowledgement is lost.
    Unacknowledged,
    /// It is carried out some time after its sender has given up, if the other end still listens then.
    Late,
}

#[derive(Default)]
pub(super) struct Faults {
    /// How many more work requests come before each that is lost.
    doomed: Vec<(usize, Loss)>,
    /// Devices whose requests fail at once, whose ports are down, and that carry nothing with no sign of it.
    pub unplugged: Vec<usize>,
    pub down: Vec<usize>,
    pub cut: Vec<usize>,
    /// How often each port has come back.
    pub flaps: HashMap<usize, usize>,
    /// How many more tries to connect a queue pair time out.
    pub timeouts: usize,
    /// A device, and after how many more unmarked writes it dies.
    pub dies_at_write: Option<(usize, usize)>,
}

impl Faults {
    /// For the next work request.
    pub fn next_loss(&mut self) -> Option<Loss> {
        let loss = self.doomed.extract_if(.., |doomed| doomed.0 == 0).last();
        self.doomed.iter_mut().for_each(|doomed| doomed.0 -= 1);
        loss.map(|doomed| doomed.1)
    }
}

impl Fabric {
    /// Ends a device's traffic for good, as the death of its process would.
    pub fn unplug(&self, device: usize) {
        self.0.lock().faults.unplugged.push(device);
    }

    /// Makes the `nth` work request from now run out of retries. Those of the trial at start-up do not count.
    pub fn fail_request(&self, nth: usize, loss: Loss) {
        self.0.lock().faults.doomed.push((nth, loss));
    }

    /// Makes the next tries to connect time out, as on RoCE while addresses resolve.
    pub fn time_out(&self, tries: usize) {
        self.0.lock().faults.timeouts = tries;
    }

    /// Has a device carry nothing, with no sign of that, or ends it. Its requests stay in their queues.
    pub fn cut(&self, device: usize, is_cut: bool) {
        let cut = &mut self.0.lock().faults.cut;
        cut.retain(|&other| other != device);
        cut.extend(is_cut.then_some(device));
    }

    /// Takes a device's port down, or brings it back with its GIDs at other places.
    pub fn set_port(&self, device: usize, is_up: bool) {
        self.cut(device, !is_up);
        {
            let faults = &mut self.0.lock().faults;
            faults.down.retain(|&other| other != device);
            faults.down.extend((!is_up).then_some(device));
            *faults.flaps.entry(device).or_default() += usize::from(is_up);
        }
        self.raise(device, Alarm::Port(2));
    }

    /// Has a device die once it has acknowledged its `nth` unmarked write from now, before the bytes are in place.
    pub fn die_at_write(&self, device: usize, nth: usize) {
        self.0.lock().faults.dies_at_write = Some((device, nth));
    }

    /// Has a device raise an alarm. After a fatal one, it carries nothing more.
    pub fn raise(&self, device: usize, alarm: Alarm) {
        self.0.lock().raise(device, alarm);
    }
}

impl Wire {
    pub fn raise(&mut self, device: usize, alarm: Alarm) {
        self.faults.cut.extend(matches!(alarm, Alarm::Queues | Alarm::Device).then_some(device));
        self.queues.iter_mut().filter(|(_, queues)| queues.device == device).for_each(|(_, it)| it.alarms.push(alarm));
    }
}
