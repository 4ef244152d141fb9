//! A communicator's UCC team, and the collectives on it.

use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::arguments::{self, Blocks, MAX, SUM};
use super::context::{Context, Ucc};
use super::exchange::Exchange;
use super::sys::*;
use crate::datatype::Primitive::{F32, U64};
use crate::datatype::signature::ANY;
use crate::engine::{Group, Wait, Waiting};
use crate::error::{Error, Result, refuse};
use crate::offload::vote::Voters;
use crate::offload::{Allgather, Answer, Collective, Lease, Piece};
use crate::transport::shm::Stamp;

/// The places of a team's two requests.
const CHECK: usize = 0;
const CALL: usize = 1;
/// Turns of UCC's progress for each turn of the wait loop.
const TURNS: usize = 16;
/// After an outage, a team whose rehearsal takes longer than this is taken to have lost its connections.
const LONGEST_REHEARSAL: Duration = Duration::from_secs(5);

/// What UCC keeps pointers to.
struct Common {
    exchange: Box<Exchange>,
    /// The digest, the signature, and the complement of each. Their maxima show whether all agree.
    stamp: [u64; 4],
    blocks: Blocks,
}

pub struct Team {
    context: Arc<Context>,
    handle: ucc_team_h,
    shared: ManuallyDrop<Box<Common>>,
    voters: Voters,
    /// The job's rank of the next leader, which a stalled call looks into.
    next: usize,
    /// The check of the stamp and the collective, while they are under way.
    requests: [ucc_coll_req_h; 2],
    is_busy: bool,
    /// The digest that was last checked. A call's later segments need no check of their own.
    checked: Option<u64>,
    /// Whether UCC takes the check, once that has been rehearsed. If not, a vote does its work.
    takes_check: Option<bool>,
}

// SAFETY: the library was started with `UCC_THREAD_MULTIPLE`, and one thread at a time has the team.
unsafe impl Send for Team {}

/// Forfeits the user's buffers unless the call is seen to its end.
struct Pledge<'a>(Option<&'a Lease>);

impl Drop for Pledge<'_> {
    fn drop(&mut self) {
        self.0.inspect(|lease| lease.forfeit.store(true, Relaxed));
    }
}

impl Team {
    /// Collective over the leaders. `port` is [the team's ordinal and its port](Ucc::context_of).
    pub fn new(ucc: &Ucc, group: &Group, leaders: &Group, port: (usize, usize), allgather: Allgather) -> Result<Self> {
        let (size, place, context) = (leaders.size(), leaders.rank, ucc.context_of(leaders, port, allgather)?);
        let shared = Common { exchange: Exchange::new(size), stamp: [0; 4], blocks: [vec![0; size], vec![0; size]] };
        let wanted = ucc_team_params_t {
            mask: (UCC_TEAM_PARAM_FIELD_OOB | UCC_TEAM_PARAM_FIELD_EP | UCC_TEAM_PARAM_FIELD_EP_RANGE).into(),
            oob: shared.exchange.describe(place),
            ep: place as u64,
            ep_range: UCC_COLLECTIVE_EP_RANGE_CONTIG,
            ..Default::default()
        };
        let (shared, next) = (ManuallyDrop::new(Box::new(shared)), leaders.job_rank((place + 1) % size));
        let mut team = Self {
            context: context.clone(),
            handle: null_mut(),
            shared,
            voters: Voters::new(group, leaders),
            next,
            requests: [null_mut(); 2],
            is_busy: true,
            checked: None,
            takes_check: None,
        };
        let (opened, handle) = (&*context.opened, &mut team.handle);
        team.shared.exchange.serve(allgather, || {
            // SAFETY: the context is live, and the exchange outlives the team.
            opened.check("make a team", unsafe {
                opened.library.ucc_team_create_post(&mut { context.handle }, 1, &wanted, handle)
            })?;
            // SAFETY: both are live.
            let look = || match unsafe {
                (opened.library.ucc_context_progress(context.handle), opened.library.ucc_team_create_test(*handle))
            } {
                (_, UCC_INPROGRESS) => Wait::For(next),
                (_, status) => Wait::Ready(opened.check("make a team", status)),
            };
            leaders.engine.block_on(leaders.until(Waiting::In("the start of UCC"), look))?
        })?;
        team.is_busy = false;
        Ok(team)
    }

    /// Whether any layer has joined the team for a collective of up to `len` bytes, which shows when one is set up.
    pub fn has_a_layer(&self, room: *mut u8, len: usize) -> bool {
        let lens = || std::iter::successors(Some(4), |len| Some(2 * len)).take_while(|&each| each <= len);
        let tasks = [(Collective::Allreduce, Some((SUM, F32))), (Collective::Bcast, None), (Collective::Barrier, None)];
        let mut tries = tasks.into_iter().flat_map(|(task, arithmetic)| {
            lens().map(move |len| arguments::in_place(task, arithmetic, (0, self.voters.place == 0), room, len))
        });
        tries.any(|arguments| self.init(arguments).is_ok_and(|request| self.release(request).is_ok()))
    }

    fn init(&self, mut arguments: ucc_coll_args_t) -> Result<ucc_coll_req_h> {
        let (opened, mut request) = (&self.context.opened, null_mut());
        // SAFETY: the team is live, and nothing is touched until the request is posted.
        let status = unsafe { opened.library.ucc_collective_init(&mut arguments, &mut request, self.handle) };
        opened.check("set up a collective", status).map(|()| request)
    }

    /// For a request that has ended, or has not begun.
    fn release(&self, request: ucc_coll_req_h) -> Result<()> {
        // SAFETY: it is live, and is not used again.
        if unsafe { self.context.opened.library.ucc_collective_finalize(request) } != UCC_OK {
            refuse!(Offload, "UCC cannot release a collective that has ended");
        }
        Ok(())
    }

    /// Sets up the check of the stamp, or the piece.
    fn prepare(&mut self, index: usize, piece: &Piece) -> Result<()> {
        let (Common { stamp, blocks, .. }, Stamp { digest, signature }) = (&mut **self.shared, piece.stamp);
        let arguments = if index == CHECK {
            *stamp = if signature == ANY { [digest, !digest, 0, 0] } else { [digest, !digest, signature, !signature] };
            arguments::in_place(
                Collective::Allreduce,
                Some((MAX, U64)),
                (0, false),
                stamp.as_mut_ptr().cast(),
                size_of_val(stamp),
            )
        } else {
            arguments::of_piece(piece, self.voters.place, Some(blocks).filter(|_| !self.context.only_sharp))
        };
        self.requests[index] = self.init(arguments)?;
        self.is_busy = true;
        Ok(())
    }

    fn post(&mut self, index: usize) -> Result<()> {
        let opened = &self.context.opened;
        // SAFETY: the memory is a slot, a leased buffer or `shared`, each of which is leaked unless the request ends.
        opened.check("post a collective", unsafe { opened.library.ucc_collective_post(self.requests[index]) })
    }

    /// Runs one of the two requests as far as every leader's UCC lets it go.
    async fn try_out(&mut self, group: &Group, index: usize, piece: &Piece<'_>) -> Result<Answer> {
        let is_prepared = self.prepare(index, piece).inspect_err(|why| tracing::debug!("{why}")).is_ok();
        let mut answer = Answer::Refuses;
        if !self.voters.vote(group, piece.stamp, is_prepared).await?.any_no {
            let is_posted = self.post(index).inspect_err(|why| tracing::debug!("{why}")).is_ok();
            let count = self.voters.vote(group, piece.stamp, is_posted).await?;
            if count.any_yes && count.any_no {
                return Ok(Answer::Stuck);
            } else if is_posted {
                let start = Instant::now();
                let look = || match self.look(index, group.engine.rank) {
                    Wait::Ready(outcome) => Wait::Ready(outcome.inspect_err(|why| tracing::debug!("{why}")).is_ok()),
                    _ if group.engine.outages() > 0 && start.elapsed() > LONGEST_REHEARSAL => Wait::Ready(false),
                    _ => Wait::For(group.engine.rank),
                };
                let has_ended = group.until(Waiting::Collective, look).await?;
                if self.voters.vote(group, piece.stamp, has_ended).await?.any_no {
                    return Ok(Answer::Stuck);
                }
                answer = Answer::Takes;
            }
        }
        if is_prepared {
            self.release(self.requests[index])?;
        }
        (self.is_busy, self.checked) = (false, Some(piece.stamp.digest));
        Ok(answer)
    }

    /// Makes progress, and is ready when one of the two requests has ended.
    fn look(&mut self, index: usize, awaited: usize) -> Wait<Result<()>> {
        let opened = &self.context.opened;
        for _ in 0..TURNS {
            // SAFETY: the context and the request are live. This read is what `ucc_collective_test` does.
            match unsafe { (&raw const (*self.requests[index]).status).read_volatile() } {
                UCC_INPROGRESS | UCC_OPERATION_INITIALIZED => {
                    // SAFETY: the context is live.
                    unsafe { opened.library.ucc_context_progress(self.context.handle) };
                }
                status => {
                    std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
                    return Wait::Ready(opened.check("finish a collective", status));
                }
            }
        }
        Wait::For(awaited)
    }
}

impl Team {
    /// Finds out whether UCC takes such a piece, which all leaders do together. It may spoil the piece's memory.
    pub(in crate::offload) async fn rehearse(&mut self, group: &Group, piece: Piece<'_>) -> Result<Answer> {
        if self.takes_check.is_none() {
            match self.try_out(group, CHECK, &piece).await? {
                Answer::Stuck => return Ok(Answer::Stuck),
                answer => self.takes_check = Some(answer == Answer::Takes),
            }
        }
        self.try_out(group, CALL, &piece).await
    }

    /// Runs a piece of a kind that UCC takes. No byte of the result is to be trusted before it returns.
    pub(in crate::offload) async fn run(&mut self, group: &Group, piece: Piece<'_>) -> Result<()> {
        let is_unchecked = self.checked.replace(piece.stamp.digest) != Some(piece.stamp.digest);
        let needs_check = is_unchecked && self.takes_check == Some(true);
        if needs_check {
            self.prepare(CHECK, &piece).and_then(|()| self.post(CHECK))?;
        } else if is_unchecked {
            self.voters.vote(group, piece.stamp, true).await?;
        }
        let mut pledge = Pledge(piece.lease);
        // If the leaders disagree, UCC may refuse this at once. The check then has the better error.
        let posted = self.prepare(CALL, &piece).and_then(|()| self.post(CALL));
        if needs_check {
            group.until(Waiting::Collective, || self.look(CHECK, self.next)).await??;
            let [most, least, signature, complement] = self.shared.stamp;
            if most != !least || (signature != !complement && signature | complement != 0) {
                return Err(group
                    .disagree(self.next, None, Error::Mismatch("the leaders are in different calls".into()))
                    .await);
            }
        }
        posted?;
        // Every leader is in the call now. One that leaves has finished it, or has failed the communicator.
        group.until(Waiting::Collective, || self.look(CALL, group.engine.rank)).await??;
        self.requests[if needs_check { CHECK } else { CALL }..]
            .iter()
            .try_for_each(|&request| self.release(request))?;
        (self.is_busy, pledge.0) = (false, None);
        Ok(())
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        if self.is_busy {
            return self.context.is_stuck.store(true, Relaxed);
        }
        // SAFETY: no request is left, and this is the last use of the team and of what it points to.
        unsafe {
            while self.context.opened.library.ucc_team_destroy(self.handle) == UCC_INPROGRESS {}
            ManuallyDrop::drop(&mut self.shared);
        }
    }
}
