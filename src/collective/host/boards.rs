//! Runs an algorithm's posts on the boards of this rank's teams.
//!
//! A rank whose chunk is one run in a `Buffer` lends it where it lies, and the others read it there.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use super::Buffers;
use crate::collective::medium::{Loan, Memory, Piece, Shared, WordPair};
use crate::collective::schedule::{Buf, Data};
use crate::collective::topology::{Arrangement, Team};
use crate::collective::work::Work;
use crate::convertor::{Place, combine, copy};
use crate::counters::Tally;
use crate::datatype::Region;
use crate::datatype::signature::compatible;
use crate::engine::{Group, Wait, Waiting, give_way};
use crate::error::{Error, Result};
use crate::memory::{Mapping, heap};
use crate::op::Reducer;
use crate::transport::shm::{Board, LONGEST_POST, Post, SLOT, Stamp};

/// Looks at a cell before the wait loop takes over. A post that is on its way arrives within them.
const QUICK_LOOKS: u32 = 64;
/// A lender has to wait for its readers, which a shorter run does not repay.
const SHORTEST_LOAN: usize = SLOT;

/// This rank's part in one team's board.
pub(in crate::collective) struct Seat {
    team: (Arrangement, u32),
    board: Board,
    place: usize,
    members: Vec<Member>,
    has_lent: bool,
    /// The round that the others have to reach before this rank may go on. It outlasts an attempt that has had to stop.
    needed: u64,
}

/// What has been fetched from a member.
struct Member {
    /// What holds its latest post, and how far that has been skipped.
    mapping: Arc<Mapping>,
    at: usize,
    is_lent: bool,
    heap: Option<Arc<Mapping>>,
    note: usize,
}

impl Seat {
    /// The key has the members in it, since after a shrink a rank that has died may have had others in mind.
    #[cold]
    fn open(group: &Group, team: &Team, place: usize) -> Result<Self> {
        let job_rank = |place: usize| group.job_rank(team.members[place] as usize);
        let words = [team.id.0 as usize, team.id.1 as usize].into_iter().chain((0..team.members.len()).map(job_rank));
        let key = words.fold(group.collective_context(), |key, word| {
            (key ^ word as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(31)
        });
        let slot_pool = group.engine.slot_pool.as_ref().expect("a rank with neighbours has a slot pool");
        let board = Board::open(slot_pool, key, place, (0..team.members.len()).map(job_rank), group.as_owner())?;
        let member = |_| Member { mapping: board.own_mapping().clone(), at: 0, is_lent: false, heap: None, note: 0 };
        Ok(Self {
            team: team.id,
            members: (0..team.members.len()).map(member).collect(),
            board,
            place,
            has_lent: false,
            needed: 0,
        })
    }

    #[inline]
    pub fn end_call(&mut self) {
        self.board.end_call();
    }

    #[inline]
    fn fetched(&self, place: usize) -> Place<'_> {
        (self.members[place].mapping.region(), self.members[place].at)
    }

    #[inline]
    fn operand<'a>(&'a self, place: usize, own: Option<Place<'a>>) -> Place<'a> {
        match own {
            Some(own) if place == self.place => own,
            _ => self.fetched(place),
        }
    }

    #[inline(never)]
    fn fold_many(
        &self,
        reducer: &Reducer,
        to: Place,
        len: usize,
        places: Range<usize>,
        own: Option<Place>,
    ) -> Result<()> {
        with_partial(|partial| {
            let step = |left, place| {
                let into = if place + 1 == places.end { to } else { (partial, 0) };
                combine(reducer, into, left, self.operand(place, own), len).map(|()| into)
            };
            (places.start + 1..places.end).try_fold(self.operand(places.start, own), step).map(drop)
        })
    }

    /// Accounts for `len` bytes that have been read from a member's post, which must not have been taken back meanwhile.
    #[inline(always)]
    fn consumed(&self, place: usize, len: usize, tally: &Tally) -> Result<()> {
        tally.staged_bytes.add(if self.members[place].is_lent { 0 } else { len });
        if self.board.held(place) { Ok(()) } else { Err(left(self.board.job_rank(place))) }
    }
}

fn wait_for<T>(board: &Board, rank: usize) -> Wait<Result<T>> {
    board.check().map_or_else(|error| Wait::Ready(Err(error)), |()| Wait::For(rank))
}

#[cold]
fn left(rank: usize) -> Error {
    Error::RankLost { rank, how: "left the call with an error".into() }
}

impl Member {
    #[inline(always)]
    fn point_at(&mut self, (mapping, at): (&Arc<Mapping>, usize), is_lent: bool) {
        if !Arc::ptr_eq(&self.mapping, mapping) {
            self.mapping = mapping.clone();
        }
        (self.at, self.is_lent) = (at, is_lent);
    }
}

pub(in crate::collective) struct Boards<'a> {
    buffers: &'a Buffers<'a>,
    /// The first is that of the stage that is running.
    seats: &'a mut Vec<Seat>,
    tally: &'a Tally,
    is_overlapped: bool,
    /// For the input and the output, once it has been looked up: what to add to an address for its offset in the heap.
    in_heap: [Option<Option<usize>>; 2],
}

impl<'a> Boards<'a> {
    #[inline]
    pub fn new(buffers: &'a Buffers<'a>, seats: &'a mut Vec<Seat>, tally: &'a Tally) -> Self {
        Self { buffers, seats, tally, is_overlapped: false, in_heap: [None; 2] }
    }

    #[inline]
    fn seat(&mut self) -> &mut Seat {
        &mut self.seats[0]
    }

    /// Puts this rank's seat in the work's team first, and opens it if it has none.
    fn change_seat(&mut self, work: &Work) -> Result<()> {
        let place = self.seats.iter().position(|seat| seat.team == work.team.id).unwrap_or(self.seats.len());
        if place == self.seats.len() {
            let seat = Seat::open(self.buffers.group, work.team, work.place)?;
            self.seats.reserve_exact(1);
            self.seats.push(seat);
        }
        self.seats.swap(0, place);
        Ok(())
    }

    #[inline(always)]
    fn laggard(&mut self) -> Option<usize> {
        let seat = self.seat();
        seat.board.laggard(seat.needed)
    }

    #[inline]
    fn admits(&self, stamp: Stamp) -> bool {
        stamp.digest == self.buffers.stamp.digest && compatible(stamp.signature, self.buffers.stamp.signature)
    }

    #[inline(always)]
    fn fold_into(&self, to: Place, len: usize, places: Range<usize>, own: Option<Data>) -> Result<()> {
        let (seat, buffers) = (&self.seats[0], self.buffers);
        let own = own.map(|own| buffers.place(own));
        let operand = |place| seat.operand(place, own);
        match places.len() {
            _ if len == 0 => {}
            1 if operand(places.start).0.is(to.0) && operand(places.start).1 == to.1 => {}
            1 => copy(to, operand(places.start), len),
            2 => combine(buffers.reducer(), to, operand(places.start), operand(places.start + 1), len)?,
            _ => seat.fold_many(buffers.reducer(), to, len, places.clone(), own)?,
        }
        for place in places {
            if place != seat.place {
                seat.consumed(place, len, self.tally)?;
            }
        }
        Ok(())
    }
}

/// Lends out room for the running result of a reduction of more than two operands.
fn with_partial<R>(work: impl FnOnce(&Region) -> R) -> R {
    thread_local! {
        static PARTIAL: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
    }
    let mut partial = PARTIAL.try_with(Cell::take).unwrap_or_default();
    partial.resize(LONGEST_POST, 0);
    let result = work(&Region::exclusive(&mut partial));
    let _ = PARTIAL.try_with(|kept| kept.set(partial));
    result
}

impl Memory for Boards<'_> {
    #[inline(always)]
    fn copy(&mut self, to: Data, from: Data) {
        self.buffers.copy(to, from);
    }

    fn combine(&mut self, to: Data, left: Data, right: Data) -> Result<()> {
        let [place, left, right] = [to, left, right].map(|data| self.buffers.place(data));
        combine(self.buffers.reducer(), place, left, right, to.len)
    }

    fn store(&mut self, to: Data, entry: WordPair) {
        self.buffers.store(to, entry);
    }

    fn load(&mut self, from: Data) -> Option<WordPair> {
        Some(self.buffers.load(from))
    }
}

impl Shared for Boards<'_> {
    #[inline]
    fn enter(&mut self, work: &Work<'_>) -> Result<()> {
        if self.seats.first().is_some_and(|seat| seat.team == work.team.id) { Ok(()) } else { self.change_seat(work) }
    }

    #[inline]
    fn first_round(&self) -> u64 {
        self.seats[0].board.next_round()
    }

    fn overlap(&mut self, is_overlapped: bool) {
        self.is_overlapped = is_overlapped;
    }

    async fn fail(&mut self, error: Error) -> Error {
        Box::pin(self.buffers.group.fail_transfer(error)).await
    }

    #[inline]
    fn is_flowing(&self) -> bool {
        self.buffers.plan.is_on_gpu()
    }

    async fn load_up_to(&mut self, end: usize) -> Result<usize> {
        let Some(mirrors) = &self.buffers.plan.mirrors else { return Ok(usize::MAX) };
        Box::pin(mirrors.load(self.buffers.group, end)).await
    }

    #[inline]
    fn settle_up_to(&mut self, end: usize) -> Result<()> {
        let Some(mirrors) = &self.buffers.plan.mirrors else { return Ok(()) };
        mirrors.settle(end).map_err(|error| self.buffers.group.fail(error))
    }

    #[inline(always)]
    fn is_scattered(&self, data: Data) -> bool {
        let layout = self.buffers.place(data).0.layout();
        layout.shape().is_some() && layout.mean_run() < 16 && layout.span().len() / 4 > layout.size()
    }

    #[inline]
    fn loan(&mut self, data: Data) -> Result<Option<Loan>> {
        if data.len < SHORTEST_LOAN / 2 || !matches!(data.buf, Buf::Input | Buf::Output) {
            return Ok(None);
        }
        let (buffers, (region, at)) = (self.buffers, self.buffers.place(data));
        let look_up = || {
            (region.mean_run() >= SHORTEST_LOAN)
                .then(|| region.span())
                .and_then(|span| Some(heap::offset_of(&span)?.wrapping_sub(span.start)))
        };
        let Some(shift) = *self.in_heap[usize::from(data.buf == Buf::Output)].get_or_insert_with(look_up) else {
            return Ok(None);
        };
        let Seat { board, members, place, has_lent, .. } = self.seat();
        if !std::mem::replace(has_lent, true) {
            (0..members.len())
                .filter(|other| other != place)
                .try_for_each(|other| buffers.group.lend_heap(board.job_rank(other)))?;
        }
        let (address, len) = region.run_at(at..at + data.len);
        Ok(Some(Loan { offset: address.addr().wrapping_add(shift), len }))
    }

    #[inline(always)]
    fn claim(&mut self, round: u64, len: usize) -> Result<bool> {
        self.seat().needed = self.seat().board.claim(round, len)?;
        Ok(!self.is_overlapped && self.laggard().is_none())
    }

    async fn wait_for_room(&mut self) -> Result<()> {
        if self.is_overlapped {
            give_way().await;
        }
        let group = self.buffers.group;
        let look = || self.laggard().map_or(Wait::Ready(Ok(())), |rank| wait_for(&self.seat().board, rank));
        group.until(Waiting::Collective, look).await?
    }

    #[inline(always)]
    fn post(&mut self, round: u64, data: Data) {
        let (stamp, (region, at)) = (self.buffers.stamp, self.buffers.place(data));
        self.seat().board.post(round, stamp, region, at..at + data.len);
        self.tally.staged_bytes.add(data.len);
    }

    fn lend(&mut self, round: u64, _: Data, Loan { offset, len }: Loan) {
        let stamp = self.buffers.stamp;
        self.seat().board.publish(round, stamp, Post::Lent { offset, len });
        self.tally.zero_copy_bytes.add(len);
    }

    #[inline(always)]
    fn post_pieces(&mut self, round: u64, len: usize, fill: impl FnOnce(&mut dyn FnMut(usize, Piece))) {
        let (buffers, tally) = (self.buffers, self.tally);
        self.seat().board.post_with(
            round,
            buffers.stamp,
            len,
            None,
            #[inline(always)]
            |room| {
                fill(&mut std::convert::identity(
                    #[inline(always)]
                    |at: usize, piece| match piece {
                        Piece::Words(words) => {
                            room[at..at + size_of_val(&words)].copy_from_slice(bytemuck::bytes_of(&words))
                        }
                        Piece::Data(Data { len: 0, .. }) => {}
                        Piece::Data(data) => {
                            buffers.at(data, |(region, from)| region.pack(from, &mut room[at..at + data.len]));
                            tally.staged_bytes.add(data.len);
                        }
                    },
                ))
            },
        );
    }

    fn post_fold(&mut self, round: u64, len: usize, places: Range<usize>, own: Option<Data>) -> Result<()> {
        let (stamp, (to, post)) = (self.buffers.stamp, self.seats[0].board.claimed(round));
        self.fold_into(to, len, places, own)?;
        self.seat().board.publish(round, stamp, post);
        Ok(())
    }

    #[inline(always)]
    fn look(&mut self, place: usize, round: u64) -> bool {
        let mut looks = 0;
        let post = loop {
            match self.seats[0].board.peek(place, round) {
                Some((stamp, post)) if self.admits(stamp) => break post,
                None if looks < QUICK_LOOKS && !self.buffers.group.engine.crowded => std::hint::spin_loop(),
                _ => return false,
            }
            looks += 1;
        };
        let Seat { board, members, .. } = self.seat();
        let found = match post {
            Post::Inline => Some(board.inline(place, round)),
            Post::Slot { offset } => board.slot(offset).ok(),
            Post::Lent { .. } => None,
        };
        found.map(|found| members[place].point_at(found, false)).is_some()
    }

    async fn wait_for(&mut self, place: usize, round: u64) -> Result<Option<usize>> {
        let (group, board) = (self.buffers.group, &self.seats[0].board);
        let rank = board.job_rank(place);
        let look = || board.peek(place, round).map_or_else(|| wait_for(board, rank), |found| Wait::Ready(Ok(found)));
        let (stamp, post) = group.until(Waiting::Collective, look).await??;
        if !self.admits(stamp) {
            let plain = Error::Mismatch(format!("rank {rank} of the job is in another call"));
            return Err(Box::pin(group.disagree(rank, Some(stamp), plain)).await);
        }
        let Seat { board, members, .. } = self.seat();
        let member = &mut members[place];
        match post {
            Post::Inline => member.point_at(board.inline(place, round), false),
            Post::Slot { offset } => member.point_at(board.slot(offset)?, false),
            Post::Lent { offset, len } => {
                let heap = match member.heap.take().filter(|heap| offset + len <= heap.segment.len()) {
                    Some(heap) => heap,
                    None => Box::pin(group.mapped_heap_of(rank, offset + len)).await?,
                };
                member.point_at((&heap, offset), true);
                member.heap = Some(heap);
                return Ok(Some(len));
            }
        }
        Ok(None)
    }

    #[inline(always)]
    fn skip(&mut self, place: usize, len: usize) {
        self.seat().members[place].at += len;
    }

    #[inline(always)]
    fn take(&mut self, to: Data, place: usize) -> Result<()> {
        let seat = &self.seats[0];
        self.buffers.at(to, |room| copy(room, seat.fetched(place), to.len));
        seat.consumed(place, if place == seat.place { 0 } else { to.len }, self.tally)
    }

    #[inline(always)]
    fn words(&mut self, place: usize, at: usize) -> Result<WordPair> {
        let (seat, mut words) = (&self.seats[0], WordPair::default());
        let (region, start) = seat.fetched(place);
        region.pack(start + at, bytemuck::bytes_of_mut(&mut words));
        seat.consumed(place, 0, self.tally).map(|()| words)
    }

    #[inline(always)]
    fn fold(&mut self, to: Data, places: Range<usize>, own: Option<Data>) -> Result<()> {
        self.fold_into(self.buffers.place(to), to.len, places, own)
    }

    #[inline(always)]
    fn note(&mut self, place: usize, value: usize) {
        self.seat().members[place].note = value;
    }

    #[inline]
    fn noted(&self, place: usize) -> usize {
        self.seats[0].members[place].note
    }

    #[inline(always)]
    fn release(&mut self, round: u64) {
        self.seat().board.done_until(round);
    }

    #[inline]
    fn has_lent(&mut self) -> bool {
        self.seat().needed = self.seat().board.lent_until();
        self.laggard().is_some()
    }
}
