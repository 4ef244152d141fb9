//! Which path gets how much of a long message. Time and what the links report come in as arguments.
//!
//! What is left of a message is shared out so that all paths would finish together, given their rates and what they
//! already hold. A path gets its share a piece at a time, and only while it holds little. So one that turns out slower
//! than was thought keeps a short queue, and the others take the rest.

use std::array::from_fn;
use std::time::Duration;

use crate::transport::MOST_PATHS;

/// Pieces are multiples of this, which is whole elements of every primitive and whole cache lines.
const CUT: usize = 3 << 10;
/// A shorter share is not worth a packet.
const SHORTEST: f64 = 4096.0;
/// A piece is what a path carries in this many seconds, within these bytes.
const PIECE: (f64, f64, f64) = (2e-3, 24e3, 786e3);
/// The same for what a path may hold. It has to last while the rank is off its core, and for a round trip.
const HELD: (f64, f64, f64) = (10e-3, 64e3, 8e6);
/// A path that holds no more than this may just be waiting for a delayed acknowledgement.
const SLACK: usize = 18 << 10;
/// A measurement of a rate takes at least these bytes and seconds, and a longer one has more weight.
const SAMPLE: (f64, f64) = (32e3, 2e-3);
/// The weight for each second, and the least and the most.
const WEIGHT: (f64, f64, f64) = (50.0, 0.3, 0.9);
/// Paths that have slowed by less than this factor against each other count as they did at start-up. Measurements are
/// that far apart when several ranks share a link.
const NOISE: f64 = 1.5;
/// A path that is given too little to be measured is thought a tenth quicker at most this often.
const HOPE: Duration = Duration::from_millis(20);
/// While a path holds enough to be measured, it is looked at this often, also once a message has all been shared out.
const WATCH: Duration = Duration::from_millis(1);
/// A path keeps its share for this long while it is being connected.
const GRACE: Duration = Duration::from_millis(250);

/// What is known of one path's load and speed. Rates are bytes a second.
pub(super) struct Gauge {
    nominal: f64,
    /// The rate that it is given work by, which may be a guess.
    rate: f64,
    /// Whether that is still what the port claims.
    is_claimed: bool,
    /// The best that it has really shown since that was last taken, and before, as shares of the nominal rate.
    peaks: (Option<f64>, f64),
    /// The bytes that it held at the last look, and has been given since.
    held: usize,
    /// The bytes of open offers, which its link does not count.
    pub offered: usize,
    looked: Duration,
    raised: Duration,
    /// The bytes and seconds of the measurement under way.
    sample: (f64, f64),
    is_connected: bool,
    /// Whether it has been given up, and not made again.
    pub is_out: bool,
    first_wanted: Option<Duration>,
}

impl Gauge {
    pub fn new(nominal: f64) -> Self {
        let (held, offered, [looked, raised], sample, is_connected, first_wanted) = Default::default();
        Self {
            nominal,
            rate: nominal,
            is_claimed: true,
            peaks: (None, 1.0),
            held,
            offered,
            looked,
            raised,
            sample,
            is_connected,
            is_out: false,
            first_wanted,
        }
    }

    /// For a path that has been made again. A stall before that says nothing of its rate.
    pub fn restart(&mut self) {
        (self.held, self.sample, self.is_out) = (0, (0.0, 0.0), false);
    }

    pub fn give(&mut self, bytes: usize) {
        self.held += bytes;
    }

    pub fn is_loaded(&self) -> bool {
        self.held > SLACK && !self.is_out
    }

    pub fn is_due(&self, now: Duration) -> bool {
        self.is_loaded() && now >= self.looked + WATCH
    }

    /// Takes in what the link holds now.
    pub fn look(&mut self, backlog: Option<usize>, now: Duration) {
        let held = backlog.unwrap_or(0) + self.offered;
        let (bytes, seconds) = (self.held.saturating_sub(held) as f64, (now - self.looked).as_secs_f64());
        // A path that has run dry was busy for only part of the time, so it has shown no more than a least rate.
        if self.held > SLACK && (held > SLACK || bytes >= self.rate * seconds) {
            self.sample = (self.sample.0 + bytes, self.sample.1 + seconds);
        } else if bytes > 0.0 && now >= self.raised + HOPE {
            // Otherwise a path that was slow once would never be given enough to show that it has recovered.
            (self.raised, self.rate) = (now, self.rate.max((self.rate * 1.1).min(self.nominal)));
        }
        if self.sample.0 >= SAMPLE.0 && self.sample.1 >= SAMPLE.1 {
            let is_first = std::mem::take(&mut self.is_claimed);
            let weight = if is_first { 1.0 } else { (self.sample.1 * WEIGHT.0).clamp(WEIGHT.1, WEIGHT.2) };
            self.rate += weight * (self.sample.0 / self.sample.1 - self.rate);
            let share = self.sample.0 / self.sample.1 / self.nominal;
            (self.peaks.0, self.sample) = (Some(self.peaks.0.map_or(share, |peak| peak.max(share))), (0.0, 0.0));
        }
        (self.held, self.looked, self.is_connected) = (held, now, backlog.is_some());
        self.first_wanted.get_or_insert(now);
    }
}

/// Takes a path to be as good as the best of the others, until it has shown otherwise.
pub(super) fn level(gauges: &mut [Gauge], path: usize) {
    let others = gauges.iter().enumerate().filter(|other| other.0 != path);
    if let Some(form) = others.map(|(_, gauge)| gauge.rate / gauge.nominal).reduce(f64::max) {
        (gauges[path].rate, gauges[path].peaks) = (form * gauges[path].nominal, (None, form));
    }
}

/// Once one path has been measured, the others are taken to fall as far short of their claims, until they are too.
pub(super) fn drop_claims(gauges: &mut [Gauge]) {
    let forms = gauges.iter().filter(|it| !it.is_claimed).map(|it| it.rate / it.nominal);
    if let Some(form) = forms.reduce(f64::max) {
        let claimed = gauges.iter_mut().filter(|it| it.is_claimed);
        claimed.for_each(|it| (it.rate, it.is_claimed) = (form * it.nominal, false));
    }
}

/// The best that a path has done since the last call, against the best of the others. Each counts by the rate that it had
/// at start-up. Peaks are compared because a path that is only shared with other ranks still has some.
pub(super) fn standing(gauges: &mut [Gauge], path: usize) -> Option<f64> {
    let own = gauges.get_mut(path)?;
    own.peaks.1 = own.peaks.0.take()?;
    let others =
        gauges.iter().enumerate().filter(|(other, gauge)| *other != path && gauge.is_connected && !gauge.is_out);
    Some(gauges[path].peaks.1 / others.map(|(_, gauge)| gauge.peaks.1).reduce(f64::max)?.min(1.0))
}

/// The rates by which a message is shared out. A path that is left out has 0.
fn rates(gauges: &[Gauge], lead: usize) -> [f64; MOST_PATHS] {
    let is_awaited = |it: &Gauge| it.first_wanted.is_some_and(|since| it.looked < since + GRACE);
    let counted =
        |path: usize| gauges.get(path).filter(|it| !it.is_out && (path == lead || it.is_connected || is_awaited(it)));
    let form = (0..gauges.len()).filter_map(counted).map(|it| it.rate / it.nominal).fold(0.0, f64::max);
    let steady = |it: &Gauge| if it.rate * NOISE > it.nominal * form { it.nominal * form } else { it.rate };
    let rates = from_fn(|path| counted(path).map_or(0.0, steady));
    // A slow path has little to add, and if it is overrated, much to spoil.
    let best = rates.into_iter().fold(0.0, f64::max);
    rates.map(|rate| if rate < best / 4.0 { rate / 2.0 } else { rate })
}

/// The bytes that each path is to be given now, of the `left` of a message. They may add up to a little more.
/// An eager message is shared out whole, since its sender must not wait for the receiver.
pub(super) fn pieces(
    gauges: &[Gauge],
    lead: usize,
    left: usize,
    longest: usize,
    is_eager: bool,
) -> [usize; MOST_PATHS] {
    let (mut rates, held) = (rates(gauges, lead), |path: usize| gauges[path].held as f64);
    let shares = loop {
        let used = || (0..gauges.len()).filter(|&path| rates[path] > 0.0);
        let end = (left as f64 + used().map(held).sum::<f64>()) / rates.iter().sum::<f64>();
        let shares: [f64; MOST_PATHS] =
            from_fn(|path| if rates[path] > 0.0 { rates[path] * end - held(path) } else { 0.0 });
        match used().rev().min_by(|&a, &b| shares[a].total_cmp(&shares[b])) {
            Some(least) if shares[least] < SHORTEST && used().count() > 1 => rates[least] = 0.0,
            _ => break shares,
        }
    };
    from_fn(|path| {
        let within = |(seconds, least, most): (f64, f64, f64)| (rates[path] * seconds).clamp(least, most);
        let share = match gauges.get(path) {
            Some(_) if is_eager => shares[path],
            Some(gauge) if (path == lead || gauge.is_connected) && held(path) < within(HELD) => {
                shares[path].min(within(PIECE))
            }
            _ => 0.0,
        };
        (share.ceil() as usize).next_multiple_of(CUT).min(longest / CUT * CUT)
    })
}
