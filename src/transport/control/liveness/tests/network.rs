//! Processes, kernels and a network in virtual time. It checks every report of a machine against the truth.

use fastrand::Rng;

use super::super::*;

/// The time of a round while anything is under way, and the longest of any other.
const ROUND: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(100)];
/// A kernel probes an idle connection, and sends a call again, about this often.
const PROBE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
pub enum Trouble {
    /// Packets from the first hosts to the second are dropped.
    Cut,
    /// A firewall answers them with resets.
    Refusing,
    /// Connections stall at random.
    Lossy,
}

struct Affliction {
    trouble: Trouble,
    /// A bit for each host, by its first rank.
    hosts: [u32; 2],
    rail: Option<usize>,
    until: Duration,
}

#[derive(Clone, Copy, PartialEq)]
enum Life {
    Running,
    Leaving,
    Exited,
    Killed,
}

struct Process {
    machine: Liveness,
    life: Life,
    stopped_until: Duration,
    /// Its own time, which stands still while it is stopped, and when it next wants a tick.
    clock: Duration,
    next_tick: Option<Duration>,
    has_input: bool,
    fates: BTreeMap<usize, Fate>,
    /// How many notices it has sent to each rank, and taken from each.
    sent: Vec<u64>,
    taken: Vec<u64>,
}

#[allow(clippy::large_enum_variant, reason = "nearly every segment is a frame")]
enum Segment {
    Frame(Frame),
    End(Breach),
}

struct End {
    rank: usize,
    /// The answering end has none until its process has admitted the call.
    line: Option<Line>,
    is_open: bool,
    patience: Duration,
    unsent: VecDeque<Segment>,
    unread: VecDeque<Segment>,
    /// When its kernel last had an answer from the other's.
    answered: Duration,
}

/// The caller's end comes first.
struct Tcp {
    ends: [End; 2],
    rail: usize,
    is_established: bool,
    is_reported: bool,
    /// Nothing passes before this time.
    stalled_until: Duration,
    is_dead: bool,
}

pub struct Job {
    pub hosts: Arc<[u32]>,
    pub now: Duration,
    rng: Rng,
    limit: Duration,
    processes: Vec<Process>,
    connections: Vec<Tcp>,
    afflictions: Vec<Affliction>,
    next_notice: Option<Duration>,
    serial: u64,
    /// When a rank first ended, and when any was first given up.
    pub first_end: Option<Duration>,
    pub first_given_up: Option<Duration>,
    /// Each rank that has told the user, and how many others than the one named it found out of reach.
    pub announced: Vec<(usize, usize)>,
}

impl Job {
    /// So many ranks, with `each` on a host.
    pub fn new(size: usize, each: usize, rails: usize, limit: Duration, rng: Rng) -> Self {
        let hosts: Arc<[u32]> = (0..size).map(|rank| (rank - rank % each) as u32).collect();
        let process = |rank| Process {
            machine: Liveness::new(rank, hosts.clone(), limit),
            life: Life::Running,
            stopped_until: Duration::ZERO,
            clock: Duration::ZERO,
            next_tick: None,
            has_input: true,
            fates: BTreeMap::new(),
            sent: vec![0; size],
            taken: vec![0; size],
        };
        let (processes, next_notice) = ((0..size).map(process).collect(), Some(Duration::ZERO));
        let (now, connections, afflictions, first_end, first_given_up, announced) = Default::default();
        let mut job = Self {
            hosts,
            now,
            rng,
            limit,
            processes,
            connections,
            afflictions,
            next_notice,
            serial: 1,
            first_end,
            first_given_up,
            announced,
        };
        (0..size).for_each(|rank| job.tell(rank, Input::Rails(vec![true; rails - 1])));
        job
    }

    pub fn size(&self) -> usize {
        self.hosts.len()
    }

    fn has_ended(&self, rank: usize) -> bool {
        matches!(self.processes[rank].life, Life::Exited | Life::Killed)
    }

    fn runs(&self, rank: usize) -> bool {
        !self.has_ended(rank) && self.now >= self.processes[rank].stopped_until
    }

    pub fn afflict(&mut self, trouble: Trouble, hosts: [&[u32]; 2], rail: Option<usize>, length: Duration) {
        let hosts = hosts.map(|some| some.iter().fold(0, |bits, host| bits | 1 << host));
        self.afflictions.push(Affliction { trouble, hosts, rail, until: self.now + length });
    }

    /// Resets the connections between a host and the others.
    pub fn reset(&mut self, host: u32) {
        for tcp in self.connections.iter_mut().filter(|tcp| tcp.is_established) {
            let [a, b] = tcp.ends.each_ref().map(|end| self.hosts[end.rank]);
            if a != b && (a == host || b == host) {
                tcp.abort([Breach::Reset; 2]);
            }
        }
    }

    pub fn stop(&mut self, rank: usize, length: Duration) {
        self.processes[rank].stopped_until = self.now + length;
    }

    pub fn kill(&mut self, rank: usize) {
        if !self.has_ended(rank) {
            self.end(rank, Life::Killed);
        }
    }

    pub fn leave(&mut self, rank: usize) {
        if self.runs(rank) {
            self.processes[rank].life = Life::Leaving;
            self.first_end.get_or_insert(self.now);
            self.tell(rank, Input::Leave);
        }
    }

    fn end(&mut self, rank: usize, life: Life) {
        self.processes[rank].life = life;
        self.first_end.get_or_insert(self.now);
        for tcp in self.connections.iter_mut() {
            for end in tcp.ends.iter_mut().filter(|end| end.rank == rank && end.is_open) {
                if tcp.is_established || end.line.is_some() {
                    end.close();
                }
            }
        }
    }

    pub fn send(&mut self, from: usize, to: usize) {
        if from != to && self.runs(from) && self.processes[from].life == Life::Running {
            self.processes[from].sent[to] += 1;
            let notice = Notice::new(Subject::Alive, self.processes[from].sent[to], ());
            self.tell(from, Input::Send { to, notice, descriptor: None });
        }
    }

    pub fn knows_end(&self, rank: usize, of: usize) -> bool {
        matches!(self.processes[rank].fates.get(&of), Some(Fate::Exited | Fate::Died))
    }

    /// The ranks that one takes to have been given up.
    pub fn given_up_at(&self, rank: usize) -> Vec<usize> {
        self.processes[rank].fates.iter().filter(|(_, fate)| matches!(fate, Fate::GivenUp(_))).map(|it| *it.0).collect()
    }

    /// How many groups of running ranks could shrink the job, by the rule of `Comm::shrink`.
    pub fn sides_that_go_on(&self) -> usize {
        let side = |rank: usize| {
            let (fates, lost) = (&self.processes[rank].fates, self.given_up_at(rank));
            let stay = Vec::from_iter((0..self.size()).filter(|other| !fates.contains_key(other)));
            let has_majority = stay.len() > lost.len() || (stay.len() == lost.len() && stay[0] < lost[0]);
            let running = Vec::from_iter(stay.into_iter().filter(|&other| self.runs(other)));
            (self.runs(rank) && has_majority && !lost.contains(&rank)).then_some(running)
        };
        std::collections::BTreeSet::from_iter((0..self.size()).filter_map(side)).len()
    }

    /// Runs until the faults are over and every wait has ended, which has to happen in time. Then each rank asks for each
    /// other, as a shrink would, and that has to end too.
    pub fn settle(&mut self) {
        let ends = self.afflictions.iter().map(|it| it.until).chain(self.processes.iter().map(|it| it.stopped_until));
        self.run(ends.max().expect("there is a process").saturating_sub(self.now));
        self.next_notice = None;
        for round in 0..2 {
            let deadline = self.now + 3 * self.limit + Duration::from_secs(10);
            self.run(Duration::from_millis(100));
            while self.is_anyone_waiting() {
                assert!(self.now < deadline, "a wait has not ended");
                self.run(Duration::from_millis(500));
            }
            for pair in 0..if round == 0 { self.size() * self.size() } else { 0 } {
                self.send(pair / self.size(), pair % self.size());
            }
        }
    }

    fn is_anyone_waiting(&self) -> bool {
        let waits_for = |rank: usize, peer: usize| {
            let Process { fates, sent, .. } = &self.processes[rank];
            sent[peer] > self.processes[peer].taken[rank] && !fates.contains_key(&peer) && !fates.contains_key(&rank)
        };
        (0..self.size()).any(|rank| match self.processes[rank].life {
            Life::Running => (0..self.size()).any(|peer| waits_for(rank, peer)),
            life => life == Life::Leaving,
        })
    }

    pub fn run(&mut self, length: Duration) {
        let end = self.now + length;
        loop {
            self.afflictions.retain(|affliction| self.now < affliction.until);
            if self.next_notice.is_some_and(|time| self.now >= time) {
                let [from, to] = [(); 2].map(|()| self.rng.usize(..self.hosts.len()));
                self.send(from, to);
                self.next_notice = Some(self.now + Duration::from_millis(self.rng.u64(..400)));
            }
            let mut is_busy = false;
            for index in 0..self.connections.len() {
                is_busy |= self.carry(index) | self.read(index, 0) | self.read(index, 1);
            }
            self.connections
                .retain(|tcp| tcp.ends.iter().any(|end| end.is_open && (end.line.is_some() || !tcp.is_dead)));
            let mut pause = ROUND[1];
            for rank in 0..self.size() {
                let Process { has_input, next_tick, clock, .. } = self.processes[rank];
                if self.runs(rank) && (has_input || next_tick.is_some_and(|time| clock >= time)) {
                    self.tell(rank, Input::Tick);
                    let process = &mut self.processes[rank];
                    (process.has_input, process.next_tick, is_busy) = (false, process.machine.next_tick(), true);
                }
                let due = self.processes[rank].next_tick.filter(|_| self.runs(rank));
                pause = pause.min(due.map_or(pause, |time| time.saturating_sub(clock)));
            }
            if self.now >= end {
                return;
            }
            let pause = if is_busy { ROUND[0] } else { pause.max(ROUND[0]) }.min(end - self.now);
            self.processes.iter_mut().filter(|it| self.now >= it.stopped_until).for_each(|it| it.clock += pause);
            self.now += pause;
        }
    }

    fn trouble(&self, [from, to]: [usize; 2], rail: usize, trouble: Trouble) -> bool {
        let (from, to) = (self.hosts[from], self.hosts[to]);
        let applies = |it: &Affliction| {
            it.trouble == trouble
                && it.rail.is_none_or(|only| only == rail)
                && it.hosts[0] >> from & it.hosts[1] >> to & 1 == 1
        };
        from != to && self.afflictions.iter().any(applies)
    }

    /// Lets the kernels work on a connection, and returns whether anything has moved or soon will.
    fn carry(&mut self, index: usize) -> bool {
        let (now, tcp) = (self.now, &self.connections[index]);
        let ([a, b], rail) = (tcp.ends.each_ref().map(|end| end.rank), tcp.rail);
        let has_work = !tcp.is_established || tcp.ends.iter().any(|end| !end.unsent.is_empty());
        if tcp.is_dead || (!has_work && tcp.ends.iter().all(|end| now < end.answered + PROBE)) {
            return false;
        }
        let either = |trouble| self.trouble([a, b], rail, trouble) || self.trouble([b, a], rail, trouble);
        let (is_cut, is_refusing, is_lossy) = (either(Trouble::Cut), either(Trouble::Refusing), either(Trouble::Lossy));
        let is_call_refused = self.trouble([a, b], rail, Trouble::Refusing) || self.has_ended(b);
        let (rng, tcp) = (&mut self.rng, &mut self.connections[index]);
        if is_lossy && now >= tcp.stalled_until && rng.u8(..4) == 0 {
            tcp.stalled_until = now + Duration::from_millis(200 << rng.u8(..4));
        }
        if !tcp.is_established {
            match () {
                () if !tcp.ends[0].is_open => tcp.is_dead = true,
                () if now < tcp.stalled_until => return false,
                () if is_call_refused && !is_cut => tcp.abort([Breach::Refused, Breach::Reset]),
                () if is_cut || is_refusing => tcp.stalled_until = now + PROBE,
                () => (tcp.is_established, tcp.ends[0].answered, tcp.ends[1].answered) = (true, now, now),
            }
            return true;
        } else if is_cut || now < tcp.stalled_until {
            // The time counts from the first packet that went unanswered, which is at the latest a probe.
            if tcp.ends.iter().any(|end| now > end.answered + PROBE + end.patience) {
                tcp.abort([Breach::TimedOut; 2]);
            }
            return false;
        } else if is_refusing {
            tcp.abort([Breach::Reset; 2]);
            return true;
        } else if rng.u8(..4) == 0 {
            return has_work;
        }
        for side in 0..2 {
            tcp.ends[side].answered = now;
            let mut segments = std::mem::take(&mut tcp.ends[side].unsent);
            tcp.ends[1 - side].unread.append(&mut segments);
        }
        has_work
    }

    /// Gives the process at one end what has come, and returns whether there was anything.
    fn read(&mut self, index: usize, side: usize) -> bool {
        let Tcp { ends, is_established, is_reported, .. } = &self.connections[index];
        let (&End { rank, line, is_open, ref unread, .. }, peer) = (&ends[side], ends[1 - side].rank);
        let is_answered = side == 0 && *is_established && !is_reported;
        if !is_open || (unread.is_empty() && !is_answered) || !self.runs(rank) {
            return false;
        }
        let line = match line {
            Some(line) => line,
            // A call that has brought no handshake never passes the gate.
            None if !matches!(unread.front(), Some(Segment::Frame(_))) => {
                self.connections[index].ends[side].is_open = false;
                return false;
            }
            None => {
                self.serial += 2;
                let line = *self.connections[index].ends[side].line.insert(Line { peer, serial: self.serial });
                self.tell(rank, Input::Admitted(line));
                line
            }
        };
        if is_answered {
            self.connections[index].is_reported = true;
            self.tell(rank, Input::Connected(line));
        }
        while let End { is_open: is_open @ true, unread, .. } = &mut self.connections[index].ends[side] {
            match unread.pop_front() {
                Some(Segment::Frame(frame)) => self.tell(rank, Input::Frame(line, frame, None)),
                Some(Segment::End(breach)) => {
                    *is_open = false;
                    self.tell(rank, Input::Ended(line, breach));
                }
                None => break,
            }
        }
        true
    }

    fn end_of(&mut self, rank: usize, line: Line) -> &mut End {
        let mut all = self.connections.iter_mut().rev().flat_map(|tcp| &mut tcp.ends);
        all.find(|end| end.rank == rank && end.line == Some(line) && end.is_open).expect("the connection is open")
    }

    fn tell(&mut self, rank: usize, input: Input) {
        let process = &mut self.processes[rank];
        process.has_input = true;
        for action in Vec::from_iter(process.machine.step(input, process.clock)) {
            match action {
                Action::Call { line, rail } => {
                    let end = |rank, line| {
                        let (unsent, unread) = Default::default();
                        End {
                            rank,
                            line,
                            is_open: true,
                            patience: Duration::from_secs(1000),
                            unsent,
                            unread,
                            answered: self.now,
                        }
                    };
                    let ends = [end(rank, Some(line)), end(line.peer, None)];
                    let (is_established, is_reported, stalled_until, is_dead) = Default::default();
                    self.connections.push(Tcp { ends, rail, is_established, is_reported, stalled_until, is_dead });
                }
                Action::Wait { line, patience } => self.end_of(rank, line).patience = patience,
                Action::Write { line, frame, .. } => self.end_of(rank, line).unsent.push_back(Segment::Frame(frame)),
                Action::Close { line, last } => {
                    let end = self.end_of(rank, line);
                    end.unsent.push_back(Segment::Frame(last));
                    end.close();
                }
                Action::Report(event) => self.check(rank, event),
                Action::Finish => self.end(rank, Life::Exited),
            }
        }
    }

    fn check(&mut self, at: usize, event: Event) {
        match event {
            Event::Notice { from, notice, .. } => {
                let process = &mut self.processes[at];
                process.taken[from] += 1;
                assert_eq!(notice.context, process.taken[from], "a notice was lost, or came twice");
                let is_lost = |rank| matches!(process.fates.get(&rank), Some(Fate::GivenUp(_)));
                assert!(!is_lost(from), "rank {at} has believed rank {from}, which was given up");
            }
            Event::Gone { rank, fate } => {
                match (&fate, self.processes[rank].life) {
                    (Fate::GivenUp(_), _) => _ = self.first_given_up.get_or_insert(self.now),
                    (Fate::Died, Life::Killed) | (Fate::Exited, Life::Leaving | Life::Exited | Life::Killed) => {}
                    _ => panic!("rank {at} is wrong to say of rank {rank} that it has {fate:?}"),
                }
                self.processes[at].fates.insert(rank, fate);
            }
            Event::OutOfReach { others, .. } => self.announced.push((at, others)),
            _ => {}
        }
    }
}

impl End {
    /// A kernel resets a connection that is closed with bytes unread, or before it has been taken from the listener.
    fn close(&mut self) {
        let is_orderly = self.line.is_some() && self.unread.is_empty();
        self.unsent.push_back(Segment::End(if is_orderly { Breach::Closed } else { Breach::Reset }));
        self.is_open = false;
    }
}

impl Tcp {
    /// What has come is still read, and what has not is lost.
    fn abort(&mut self, breaches: [Breach; 2]) {
        if !std::mem::replace(&mut self.is_dead, true) {
            self.ends.iter_mut().zip(breaches).for_each(|(end, breach)| end.unread.push_back(Segment::End(breach)));
        }
    }
}
