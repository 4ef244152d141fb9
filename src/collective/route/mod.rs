//! A route is one rank's list of stages for a call. The files here put them together, one for each kind of call.
//!
//! A route goes inwards through the rank's teams for as long as the rank is a local leader, across in the top team if
//! it gets there, and outwards again.

mod alltoall;
mod bcast;
mod blocks;
mod costs;
mod kept;
mod reductions;
mod scan;

use std::ops::Range;

use smallvec::SmallVec;

pub(super) use self::costs::multicast_wins;
pub(super) use self::kept::KeptRoutes;
use super::algorithm::local::Local;
use super::outline::Outline;
use super::pattern::{Pattern, Priced};
use super::schedule::{Buf, Cut, Data, Pieces};
use super::table::{self, OnBoard, OnNetwork};
use super::topology::{Arrangement, Hierarchy, Level, Topology};
use super::work::{Case, Duty, Work, even_block};
use crate::engine::Kind;
use crate::offload;
use crate::settings::Family;

/// Segments that are under way at once: one going in, one across and one out.
const IN_FLIGHT: usize = 3;
/// Up to this many sockets cost a rank less than passing blocks on.
const FEW_SOCKETS: usize = 64;

/// How much of a buffer a stage works on each time that it runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Extent {
    All,
    Segment,
    /// This rank's slice of the segment.
    Slice,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Span(pub Data, pub Extent);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Method {
    Local(Local),
    OnBoard(OnBoard),
    /// With `true`, the provider is asked first.
    OnNetwork(OnNetwork, bool),
}

impl Method {
    /// Two methods have the same code only if they have the same name.
    #[inline]
    pub fn code(self) -> u64 {
        match self {
            Self::Local(_) => 0,
            Self::OnNetwork(_, true) => 1,
            Self::OnBoard(algorithm) => 2 + 2 * algorithm as u64,
            Self::OnNetwork(algorithm, false) => 3 + 2 * algorithm as u64,
        }
    }

    pub fn name(self) -> String {
        let text = match self {
            Self::Local(local) => format!("{local:?}"),
            Self::OnBoard(algorithm) => format!("{algorithm:?}"),
            Self::OnNetwork(_, true) => "the provider's".into(),
            Self::OnNetwork(algorithm, false) => format!("{algorithm:?}"),
        };
        text.split('(').take(1).collect()
    }
}

/// One algorithm on one team.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stage {
    pub method: Method,
    pub pattern: Pattern,
    pub task: Duty,
    pub team: (Arrangement, u32),
    pub place: usize,
    pub root: usize,
    pub input: Span,
    pub output: Span,
    pub cut: Cut,
}

/// Most calls take one route. Two kinds also take a route that works on one word, at the start of the temporary.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pass {
    /// The call itself, unless it is an alltoallv through the leaders. That first finds the longest of the short parts.
    First,
    /// Such an alltoallv, once that length is known.
    Measured(u64),
    /// After a call that a provider has rehearsed, all ranks find the worst that any leader has seen of that.
    Tell,
}

#[derive(Default)]
pub(super) struct Route {
    /// A short call within a node has one stage, and must not allocate.
    pub stages: SmallVec<[Stage; 1]>,
    /// Whether it works on a word, and not on the call's data.
    pub is_of_word: bool,
    pub segments: Pieces,
    /// Where the stages between nodes are, or would be, if they overlap the others.
    pub across: Option<Range<usize>>,
    slices: usize,
    slice: usize,
    /// The bytes of the temporary for one segment, and of each of the two spares.
    temp: usize,
    pub spare: usize,
}

impl Pass {
    /// This rank's word for a first pass that measures.
    pub fn own_measure(call: &Outline, topology: &Topology) -> u64 {
        alltoall::longest_within(call, longest_for_leaders(topology.near(), call)) as u64
    }
}

/// The longest block that goes through the leaders however much room that takes. A leader copies its whole node's blocks
/// several times over, where the ranks would each send a message.
fn longest_for_leaders(near: &Hierarchy, call: &Outline) -> usize {
    let rows = call.terms.slot / if call.kind == Kind::Alltoall && has_relays(near, call) { 16 } else { 2 };
    (call.terms.slot / 16).min(rows / near.widest)
}

/// Whether an alltoall has so many pairs of ranks that they are not to be connected.
fn has_relays(near: &Hierarchy, call: &Outline) -> bool {
    near.nodes > 1 && near.widest > 2 && (call.terms.model.moves_memory || call.size - near.widest > FEW_SOCKETS)
}

impl Route {
    /// Makes it the route for a pass of a call. `offload` is what a provider would do of the call.
    pub fn select(&mut self, pass: Pass, call: &Outline, topology: &Topology, offload: Option<offload::Share>) {
        self.stages.clear();
        (self.segments, self.across, self.slices, self.slice, self.temp, self.spare) =
            (Pieces::default(), None, 1, 0, 0, 0);
        let word = if let Pass::Measured(word) = pass { word } else { 0 };
        let mut builder = Builder { route: self, call, topology, hierarchy: topology.near(), word, offload };
        let measures = pass == Pass::First && call.kind == Kind::Alltoallv && builder.is_measured();
        builder.route.is_of_word = measures || pass == Pass::Tell;
        if !builder.route.is_of_word {
            return table::route(&mut builder);
        }
        Builder { call: &call.of_word(), offload: None, ..builder }.measure()
    }

    /// The bytes of the temporary for all segments that are under way.
    #[inline]
    pub fn temp(&self) -> usize {
        self.temp * if self.across.is_some() { IN_FLIGHT } else { 1 }
    }

    #[inline]
    fn data(&self, Span(data, extent): Span, segment: usize, call: &Outline) -> Data {
        if extent == Extent::All { data } else { self.narrow(data, extent, segment, call) }
    }

    /// Where a slice lies in a segment of `len` bytes.
    fn block(&self, len: usize, slice: usize, call: &Outline) -> Range<usize> {
        even_block(len, call.unit, call.terms.least_share(), self.slices, slice)
    }

    fn narrow(&self, data: Data, extent: Extent, segment: usize, call: &Outline) -> Data {
        let range = self.segments.get(segment);
        let data = match data.buf {
            Buf::Temp if self.across.is_some() => data.shifted(segment % IN_FLIGHT * self.temp).slice(0..range.len()),
            Buf::Temp => data.slice(0..range.len()),
            _ => data.slice(range),
        };
        match extent {
            Extent::Slice => data.slice(self.block(data.len, self.slice, call)),
            _ => data,
        }
    }

    #[inline]
    pub fn work<'a>(&self, stage: &Stage, segment: usize, call: &'a Outline<'a>, topology: &'a Topology) -> Work<'a> {
        let &Stage { task, place, root, cut, .. } = stage;
        let [input, output] = [self.data(stage.input, segment, call), self.data(stage.output, segment, call)];
        let (is_slice, is_whole_call) = (self.slices > 1, self.is_one_stage());
        Work { task, team: topology.team(stage.team), place, root, input, output, cut, call, is_slice, is_whole_call }
    }

    /// Whether one stage does the whole call at once.
    #[inline]
    pub fn is_one_stage(&self) -> bool {
        matches!(&self.stages[..], [only] if only.output.1 == Extent::All) && !self.is_of_word
    }

    /// Where a segment ends in the call's buffers. `None` means that some stage works on more than its segment.
    pub fn end_of(&self, segment: usize) -> Option<usize> {
        let is_cut = |stage: &Stage| stage.input.1 != Extent::All && stage.output.1 != Extent::All;
        (!self.is_of_word && self.stages.iter().all(is_cut)).then(|| self.segments.get(segment).end)
    }
}

/// A rank's teams below the top, from the inside out, and the top team if it is in one.
struct Path<'a> {
    levels: [Level<'a>; Path::LONGEST],
    count: usize,
    top: Option<Level<'a>>,
}

impl<'a> Path<'a> {
    /// With teams of 16, it is enough for a million ranks on a node.
    const LONGEST: usize = 8;

    fn below(&self) -> &[Level<'a>] {
        &self.levels[..self.count]
    }
}

pub(super) struct Builder<'a> {
    route: &'a mut Route,
    pub call: &'a Outline<'a>,
    topology: &'a Topology,
    hierarchy: &'a Hierarchy,
    word: u64,
    offload: Option<offload::Share>,
}

fn all(data: Data) -> Span {
    Span(data, Extent::All)
}

/// A stage whose algorithm has yet to be chosen.
#[inline]
fn stage(level: Level, task: Duty, input: Span, output: Span) -> Stage {
    let (method, team, place) = (Method::Local(Local::Copy), level.team.id, level.place);
    Stage { method, pattern: Pattern::default(), task, team, place, root: 0, input, output, cut: Cut::Whole }
}

impl<'a> Builder<'a> {
    #[inline]
    pub fn is_one_team(&self) -> bool {
        self.hierarchy.is_one_team()
    }

    /// Whether all ranks can be on one board.
    #[inline]
    pub fn fits_one_board(&self) -> bool {
        self.hierarchy.nodes == 1 && self.topology.arranged(Arrangement::Flat).teams[0].is_shared
    }

    pub fn suits_relays(&self) -> bool {
        has_relays(self.hierarchy, self.call)
    }

    fn arrange(&mut self, arrangement: Arrangement) {
        self.hierarchy = self.topology.arranged(arrangement);
    }

    fn path(&self) -> Path<'a> {
        let mut path = Path { levels: [self.hierarchy.innermost(self.call.rank); _], count: 0, top: None };
        for level in self.hierarchy.climb(self.call.rank, self.route.slices) {
            if level.team.local_leaders.is_empty() {
                path.top = Some(level);
            } else {
                path.levels[path.count] = level;
                path.count += 1;
            }
        }
        path
    }

    /// The place in a team of the member that stands for the root, if one does.
    fn root_in(&self, level: Level) -> Option<usize> {
        level.team.place_of(self.hierarchy.position(self.call.root))
    }

    fn temp(&mut self, len: usize) -> Data {
        let start = self.route.temp;
        self.route.temp += len.next_multiple_of(64);
        Data { buf: Buf::Temp, start, len }
    }

    /// Cuts a message into segments, and each into as many slices as it is long enough for.
    fn cut_up(&mut self, len: usize) {
        let (&Hierarchy { nodes, slices, rails, .. }, terms) = (self.hierarchy, self.call.terms);
        let segment = terms.settings.segment;
        // Segments grow with the nodes, so that each one's share stays long, for as long as enough are left to overlap.
        let segment = segment * (nodes / 8).min(len / segment / 32).max(1);
        // A provider pays its delay for each segment, so each of its rails gets a whole one.
        let segment = segment * self.offload.map_or(1, |share| share.rails.into());
        let slices = match self.offload {
            _ if self.is_one_team() => 1,
            Some(share) => rails.min(share.rails.into()).min(len / offload::LEAST_PER_RAIL).max(1),
            None => slices.min(len / terms.longest_post()).max(1),
        };
        self.route.slices = if slices > rails { slices - slices % rails } else { slices };
        self.route.segments = Pieces::new(len, segment, self.call.unit);
        let first = self.hierarchy.innermost(self.call.rank);
        self.route.slice =
            if first.team.local_leaders.is_empty() { 0 } else { first.slice().unwrap_or(self.route.slices) };
    }

    /// Adds the stages of the top team, if this rank is in one. Between nodes they overlap the others.
    fn across(&mut self, path: &Path<'a>, add: impl FnOnce(&mut Self, Level<'a>)) {
        let start = self.route.stages.len();
        if let Some(top) = path.top {
            add(self, top);
        }
        let overlaps = self.hierarchy.nodes > 1 && self.route.segments.count() > 1;
        self.route.across = overlaps.then_some(start..self.route.stages.len());
    }

    /// Adds a stage with its algorithm. If it is between nodes and there is a provider, that is asked first.
    fn push(&mut self, stage: Stage) {
        let is_offloaded = self.offload.is_some();
        let work = &self.route.work(&stage, 0, self.call, self.topology);
        let (method, pattern) = if work.team.is_shared {
            (Method::OnBoard(OnBoard::choose(work)), Pattern::default())
        } else {
            // The first slice of the first segment is the longest.
            let longest = work.input.len.max(self.route.block(self.route.segments.get(0).len(), 0, self.call).len());
            let picked = self.pick_on_network(work, is_offloaded);
            let (algorithm, Priced { pattern, .. }) = picked.expect("a route has only tasks that some algorithm does");
            // A later segment, or another slice, runs the same algorithm.
            self.route.spare = self.route.spare.max(algorithm.spare(work, pattern, longest));
            (Method::OnNetwork(algorithm, is_offloaded), pattern)
        };
        self.route.stages.push(Stage { method, pattern, ..stage });
    }

    /// Adds a stage that this rank runs by itself.
    fn local(&mut self, local: Local, input: Span, output: Span) {
        let level = self.hierarchy.innermost(self.call.rank);
        self.local_in(level, local, input, output);
    }

    fn local_in(&mut self, level: Level, local: Local, input: Span, output: Span) {
        self.route.stages.push(Stage { method: Method::Local(local), ..stage(level, Duty::Gather, input, output) });
    }

    /// On a communicator of one rank, the output is the input.
    pub fn alone(&mut self) {
        if self.call.kind != Kind::Exscan {
            self.local(Local::Copy, all(self.call.input.data), all(self.call.output.data));
        }
    }

    pub fn one_board(&mut self) {
        let team = &self.topology.arranged(Arrangement::Flat).teams[0];
        let Work { task, place, root, input, output, cut, .. } = table::on_one_board(self.call, team);
        self.push(Stage { root, cut, ..stage(Level { team, place }, task, all(input), all(output)) });
    }

    /// One stage, in a team of every rank.
    pub fn flat(&mut self, task: Duty, cut: Cut) {
        let (call, team) = (self.call, &self.topology.arranged(Arrangement::Flat).teams[0]);
        let stage = stage(Level { team, place: call.rank }, task, all(call.input.data), all(call.output.data));
        self.push(Stage { root: call.root, cut, ..stage });
    }

    /// A stage between a team and its local leaders, which have the slices of `whole`. With one local leader it is `single`.
    fn with_local_leaders(&self, level: Level, [single, sliced]: [Duty; 2], input: Span, output: Span) -> Stage {
        let slices = level.team.local_leaders.len().min(self.route.slices);
        let (task, root) = (if slices == 1 { single } else { sliced }, level.team.local_leaders[0].place);
        Stage { root, cut: Cut::Slices(slices), ..stage(level, task, input, output) }
    }

    /// What of a segment a team works on: the innermost has all of it, and the others a slice.
    fn extent_in(&self, level: Level) -> Extent {
        if level.team.id == self.hierarchy.innermost(self.call.rank).team.id { Extent::Segment } else { Extent::Slice }
    }

    /// The local leaders hand their slices of the data to the rest of the team.
    fn outwards(&mut self, level: Level, data: Data) {
        let (slice, whole) = (Span(data, Extent::Slice), Span(data, self.extent_in(level)));
        let stage = self.with_local_leaders(level, [Duty::Bcast, Duty::Allgather], slice, whole);
        self.push(Stage { input: if stage.task == Duty::Bcast { whole } else { slice }, ..stage });
    }

    /// The local leaders hand their slices to the member at a place, unless that is the only one.
    fn hand_to(&mut self, level: Level, root: usize, slice: Span, whole: Span) {
        let stage = self.with_local_leaders(level, [Duty::Gather; 2], slice, whole);
        if (stage.cut, stage.root) != (Cut::Slices(1), root) {
            self.push(Stage { root, ..stage });
        }
    }
}
