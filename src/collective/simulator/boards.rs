//! Boards in virtual time. They have the least room that a real one can, and a loan is read from the lender's live memory.

use std::collections::VecDeque;
use std::ops::Range;

use super::*;
use crate::collective::medium::{Loan, Piece, Shared};
use crate::collective::work::Work;
use crate::error::Error;
use crate::transport::shm::{CELLS, FEWEST_POSTS, INLINE, LONGEST_POST};

#[derive(Clone, Default)]
struct Post {
    /// One more than its round.
    sequence: u64,
    visible: Moment,
    len: usize,
    bytes: Vec<u8>,
    /// These are carried even where the bytes are not.
    words: HashMap<usize, WordPair>,
    lent: Option<Spot>,
}

#[derive(Clone, Copy, Default)]
struct Fetched {
    round: u64,
    at: usize,
    note: usize,
}

struct Member {
    rank: usize,
    posts: Vec<Post>,
    fetched: Vec<Fetched>,
    released: u64,
    lent_until: u64,
    /// The round before which all have to have released for it to go on.
    needed: u64,
    /// The post for which it has made room, and its length.
    claimed: Option<(u64, usize)>,
    /// The ranks that wait for its next post.
    waiting: Vec<usize>,
}

pub(super) struct Board {
    members: Vec<Member>,
    /// For each round from `first` on, how many members have released it, and when the last did.
    releases: VecDeque<(usize, f64)>,
    first: u64,
    /// The ranks that wait for all to have released the rounds before one.
    waiting: Vec<(usize, u64)>,
}

impl Board {
    pub fn is_in_step(&self) -> bool {
        self.members.iter().all(|member| member.released == self.members[0].released)
    }

    /// When all had released the rounds before `round`, if they have.
    fn released(&self, round: u64) -> Option<f64> {
        let Some(index) = round.checked_sub(self.first + 1) else { return Some(0.0) };
        self.releases.get(index as usize).filter(|release| release.0 == self.members.len()).map(|release| release.1)
    }
}

impl Handle<'_, '_> {
    fn member<'w>(&self, world: &'w mut World) -> &'w mut Member {
        &mut world.boards[self.board].members[self.place]
    }

    fn has_room(&self, world: &mut World) -> bool {
        let needed = self.member(world).needed;
        let time = world.boards[self.board].released(needed);
        time.map(|time| world.ranks[self.call.rank].clocks[0].meet(Moment { time, rounds: 0 })).is_some()
    }

    /// Fetches a post if it is there, and returns its length if it is a loan.
    fn find(&self, world: &mut World, place: usize, round: u64) -> Option<Option<usize>> {
        let post = &world.boards[self.board].members[place].posts[(round % CELLS) as usize];
        let (visible, lent) = (post.sequence == round + 1).then(|| (post.visible, post.lent.map(|_| post.len)))?;
        let fetched = &mut self.member(world).fetched[place];
        (fetched.round, fetched.at) = (round, 0);
        if place != self.place {
            let own = &mut world.ranks[self.call.rank];
            own.clocks[0].meet(visible);
            (own.clocks[0].time, own.posts_read) = (own.clocks[0].time + PER_POST_READ, own.posts_read + 1);
        }
        Some(lent)
    }

    fn publish(&self, world: &mut World, round: u64, post: Post) {
        assert!(self.has_room(world), "a post does not wait for its room");
        let (now, latency) = (world.ranks[self.call.rank].clocks[0], world.stretched(POST_LATENCY));
        let (visible, member) = (Moment { time: now.time + latency, rounds: now.rounds + 1 }, self.member(world));
        assert_eq!(
            member.claimed.take(),
            Some((round, if post.lent.is_some() { 0 } else { post.len })),
            "a post has no room"
        );
        member.posts[(round % CELLS) as usize] = Post { sequence: round + 1, visible, ..post };
        std::mem::take(&mut member.waiting).into_iter().for_each(|rank| world.wake(rank, visible.time));
    }

    /// The post that was last fetched from a member, and how far it has been skipped.
    fn fetched<'w>(&self, world: &'w World, place: usize) -> (&'w Post, usize) {
        let members = &world.boards[self.board].members;
        let Fetched { round, at, .. } = members[self.place].fetched[place];
        let post = &members[place].posts[(round % CELLS) as usize];
        assert!(post.sequence == round + 1 && members[self.place].released <= round, "a post is read after its round");
        (post, at)
    }

    fn read_post(&self, world: &World, place: usize, len: usize) -> Vec<u8> {
        let (post, at) = self.fetched(world, place);
        assert!(at + len <= post.len, "rank {} reads past the end of a post", self.call.rank);
        match post.lent {
            _ if world.cluster.op.is_none() => Vec::new(),
            Some(spot) => {
                world.read(world.boards[self.board].members[place].rank, Spot { start: spot.start + at, len, ..spot })
            }
            None => post.bytes[at..at + len].to_vec(),
        }
    }

    fn folded(&self, world: &mut World, len: usize, places: Range<usize>, own: Option<Data>) -> Vec<u8> {
        let (rank, count) = (self.call.rank, places.len());
        self.spend(
            world,
            len as f64
                * if count == 1 { PER_COPIED_BYTE } else { (count - 1) as f64 * world.cluster.model.per_reduced_byte },
        );
        let shortest = &mut world.ranks[rank].shortest_share;
        *shortest = Some(shortest.map_or(len, |shortest| shortest.min(len)));
        let operands = places.map(|place| match own.filter(|_| place == self.place) {
            Some(own) => world.read(rank, self.spot(own)),
            None => self.read_post(world, place, len),
        });
        let fold = |left: Vec<u8>, right: Vec<u8>| {
            if left.is_empty() { left } else { world.combined(rank, self.call.unit, &left, &right) }
        };
        operands.reduce(fold).expect("a fold has operands")
    }
}

impl Shared for Handle<'_, '_> {
    fn enter(&mut self, work: &Work<'_>) -> Result<()> {
        let World { boards, board_of, cluster, .. } = &mut *self.world.borrow_mut();
        (self.board, self.place) = (*board_of.entry(work.team.id).or_insert(boards.len()), work.place);
        assert_eq!(work.team.members[work.place] as usize, self.call.rank);
        if self.board == boards.len() {
            assert!(
                work.team
                    .members
                    .iter()
                    .all(|&rank| cluster.sites[rank as usize].node == cluster.sites[self.call.rank].node)
            );
            let (posts, fetched) = (vec![Post::default(); CELLS as usize], vec![Fetched::default(); work.size()]);
            let member = |&rank: &u32| Member {
                rank: rank as usize,
                posts: posts.clone(),
                fetched: fetched.clone(),
                released: 0,
                lent_until: 0,
                needed: 0,
                claimed: None,
                waiting: Vec::new(),
            };
            boards.push(Board {
                members: work.team.members.iter().map(member).collect(),
                releases: VecDeque::new(),
                first: 0,
                waiting: Vec::new(),
            });
        }
        Ok(())
    }

    fn first_round(&self) -> u64 {
        self.member(&mut self.world.borrow_mut()).released
    }

    fn overlap(&mut self, is_overlapped: bool) {
        let own = &mut self.world.borrow_mut().ranks[self.call.rank];
        let network = own.clocks[1];
        own.clocks[0].meet(network);
        (own.clocks[1], own.is_overlapped) = (own.clocks[0], is_overlapped);
    }

    async fn fail(&mut self, error: Error) -> Error {
        error
    }

    fn is_scattered(&self, _: Data) -> bool {
        self.world.borrow().cluster.is_scattered
    }

    fn loan(&mut self, data: Data) -> Result<Option<Loan>> {
        let lends = self.world.borrow().cluster.lends && matches!(data.buf, Buf::Input | Buf::Output) && data.len > 0;
        Ok(lends.then_some(Loan { offset: 0, len: data.len.min(5 * self.call.terms.slot) }))
    }

    fn claim(&mut self, round: u64, len: usize) -> Result<bool> {
        assert!(len <= LONGEST_POST, "a post of {len} bytes");
        let (world, is_inline) = (&mut *self.world.borrow_mut(), len <= INLINE * self.call.terms.slot / SLOT);
        let member = self.member(world);
        (member.claimed, member.needed) =
            (Some((round, len)), (round + 1).saturating_sub(if is_inline { CELLS } else { FEWEST_POSTS }));
        Ok(self.has_room(world))
    }

    async fn wait_for_room(&mut self) -> Result<()> {
        let mut is_listed = false;
        self.until(|world| {
            let (has_room, needed) = (self.has_room(world), self.member(world).needed);
            if !has_room && !std::mem::replace(&mut is_listed, true) {
                world.boards[self.board].waiting.push((self.call.rank, needed));
            }
            has_room.then_some(Ok(()))
        })
        .await
    }

    fn post(&mut self, round: u64, data: Data) {
        self.post_pieces(round, data.len, |put| put(0, Piece::Data(data)));
    }

    fn lend(&mut self, round: u64, data: Data, Loan { len, .. }: Loan) {
        let world = &mut *self.world.borrow_mut();
        self.member(world).lent_until = round + 1;
        self.publish(world, round, Post { len, lent: Some(self.spot(data)), ..Post::default() });
    }

    fn post_pieces(&mut self, round: u64, len: usize, fill: impl FnOnce(&mut dyn FnMut(usize, Piece))) {
        let world = &mut *self.world.borrow_mut();
        let mut post = Post { len, bytes: vec![0; world.cluster.op.map_or(0, |_| len)], ..Post::default() };
        fill(&mut |at, piece| match piece {
            Piece::Words(words) => drop(post.words.insert(at, words)),
            Piece::Data(data) if post.bytes.is_empty() => assert!(at + data.len <= len),
            Piece::Data(data) => {
                post.bytes[at..at + data.len].copy_from_slice(&world.read(self.call.rank, self.spot(data)))
            }
        });
        self.spend(world, len as f64 * PER_COPIED_BYTE);
        self.publish(world, round, post);
    }

    fn post_fold(&mut self, round: u64, len: usize, places: Range<usize>, own: Option<Data>) -> Result<()> {
        let world = &mut *self.world.borrow_mut();
        let bytes = self.folded(world, len, places, own);
        self.publish(world, round, Post { len, bytes, ..Post::default() });
        Ok(())
    }

    fn look(&mut self, place: usize, round: u64) -> bool {
        let world = &mut *self.world.borrow_mut();
        world.boards[self.board].members[place].posts[(round % CELLS) as usize].lent.is_none()
            && self.find(world, place, round).is_some()
    }

    async fn wait_for(&mut self, place: usize, round: u64) -> Result<Option<usize>> {
        self.until(|world| {
            let found = self.find(world, place, round);
            let waiting = &mut world.boards[self.board].members[place].waiting;
            waiting.extend(Some(self.call.rank).filter(|rank| found.is_none() && waiting.last() != Some(rank)));
            found.map(Ok)
        })
        .await
    }

    fn skip(&mut self, place: usize, len: usize) {
        self.member(&mut self.world.borrow_mut()).fetched[place].at += len;
    }

    fn take(&mut self, to: Data, place: usize) -> Result<()> {
        let world = &mut *self.world.borrow_mut();
        self.spend(world, to.len as f64 * PER_COPIED_BYTE);
        world.write(self.call.rank, self.spot(to), &self.read_post(world, place, to.len));
        Ok(())
    }

    fn words(&mut self, place: usize, at: usize) -> Result<WordPair> {
        let world = &*self.world.borrow();
        let (post, skipped) = self.fetched(world, place);
        Ok(post.words[&(skipped + at)])
    }

    fn fold(&mut self, to: Data, places: Range<usize>, own: Option<Data>) -> Result<()> {
        let world = &mut *self.world.borrow_mut();
        let bytes = self.folded(world, to.len, places, own);
        world.write(self.call.rank, self.spot(to), &bytes);
        Ok(())
    }

    fn note(&mut self, place: usize, value: usize) {
        self.member(&mut self.world.borrow_mut()).fetched[place].note = value;
    }

    fn noted(&self, place: usize) -> usize {
        self.member(&mut self.world.borrow_mut()).fetched[place].note
    }

    fn release(&mut self, round: u64) {
        let world = &mut *self.world.borrow_mut();
        let (time, before) =
            (world.ranks[self.call.rank].clocks[0].time, std::mem::replace(&mut self.member(world).released, round));
        assert!(before <= round);
        let board = &mut world.boards[self.board];
        board.releases.resize(board.releases.len().max((round - board.first) as usize), (0, 0.0));
        for release in board.releases.range_mut((before - board.first) as usize..(round - board.first) as usize) {
            *release = (release.0 + 1, release.1.max(time + POST_LATENCY));
        }
        // No member waits for a round that is further back than its cells reach.
        while board.released(board.first + 2 * CELLS).is_some() {
            board.releases.pop_front();
            board.first += 1;
        }
        let mut waiting = std::mem::take(&mut board.waiting);
        waiting.retain(|&(rank, round)| {
            world.boards[self.board].released(round).map(|time| world.wake(rank, time)).is_none()
        });
        world.boards[self.board].waiting = waiting;
    }

    fn has_lent(&mut self) -> bool {
        let world = &mut *self.world.borrow_mut();
        self.member(world).needed = self.member(world).lent_until;
        !self.has_room(world)
    }
}
