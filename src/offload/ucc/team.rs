//! A communicator's UCC team, and the collectives on it.

use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Context;
use super::exchange::Exchange;
use super::sys::*;
use crate::datatype::Primitive::{self, *};
use crate::datatype::signature::ANY;
use crate::engine::{Group, Wait, Waiting};
use crate::error::{Error, Result, refuse};
use crate::offload::{Allgather, Arithmetic, Job, Lease, Offers, Provider, Task};
use crate::transport::shm::Stamp;

/// UCC's op for each of our codes.
const OPS: [ucc_reduction_op_t; 10] = [
    UCC_OP_SUM,
    UCC_OP_PROD,
    UCC_OP_MIN,
    UCC_OP_MAX,
    UCC_OP_LAND,
    UCC_OP_LOR,
    UCC_OP_LXOR,
    UCC_OP_BAND,
    UCC_OP_BOR,
    UCC_OP_BXOR,
];
const MAX: u8 = 3;
/// The places of a team's two requests.
const CHECK: usize = 0;
const CALL: usize = 1;
/// Turns of UCC's progress for each turn of the wait loop.
const TURNS: usize = 16;

/// UCC's datatype, for the reductions that it is known to perform as zcoll does.
///
/// It reports success for others, and then leaves the output untouched or hangs. Its min and max
/// of floats drop NaNs, and it has no exact 16-bit floats. A test proves each pair that is here.
fn datatype(op: u8, primitive: Primitive) -> Option<ucc_datatype_t> {
    let number: u64 = match (primitive, op) {
        (I8, _) => 0,
        (I16, _) => 1,
        (I32, _) => 2,
        (I64, _) => 3,
        (U8, _) | (Bool, 4..=6) | (Byte, 7..=9) => 5,
        (U16, _) => 6,
        (U32, _) => 7,
        (U64, _) => 8,
        (F32, 0..=1) => 11,
        (F64, 0..=1) => 12,
        (C32, 0) => 15,
        (C64, 0) => 16,
        _ => return None,
    };
    // This is the macro `UCC_PREDEFINED_DT`.
    Some(number << 3)
}

/// What UCC keeps pointers to.
struct Shared {
    exchange: Box<Exchange>,
    /// The digest, the signature, and the complement of each. Their maxima show whether all agree.
    stamp: [u64; 4],
    counts: Vec<u64>,
    displacements: Vec<u64>,
}

pub struct Team {
    context: Arc<Context>,
    handle: ucc_team_h,
    shared: ManuallyDrop<Box<Shared>>,
    place: usize,
    /// The job's rank of the next leader, which a stalled call looks into.
    next: usize,
    /// The check of the stamp and the collective, while they are under way.
    requests: [ucc_coll_req_h; 2],
    is_busy: bool,
    /// The digest that was last checked. A call's later segments need no check of their own.
    checked: Option<u64>,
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
    /// Collective over the leaders.
    pub fn new(context: &Arc<Context>, leaders: &Group, allgather: Allgather) -> Result<Self> {
        let (size, place) = (leaders.size(), leaders.rank);
        let shared = Shared {
            exchange: Exchange::new(size),
            stamp: [0; 4],
            counts: vec![0; size],
            displacements: vec![0; size],
        };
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
            place,
            next,
            requests: [null_mut(); 2],
            is_busy: true,
            checked: None,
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

    /// What is on the allow-list and has a layer to run it, which shows when a call is set up.
    pub fn offers(&self) -> Offers {
        let (mut offers, mut room) = (Offers::default(), vec![0u64; 2 * self.shared.counts.len()]);
        let pairs = (0..OPS.len() as u8).flat_map(|op| Primitive::ALL.iter().map(move |&primitive| (op, primitive)));
        let allowed = pairs.filter(|&(op, primitive)| datatype(op, primitive).is_some());
        let reductions = allowed
            .flat_map(|pair| [Task::Allreduce, Task::Reduce, Task::ReduceScatter].map(|task| (task, Some(pair))));
        for (task, arithmetic) in
            [Task::Barrier, Task::Bcast, Task::Allgather].map(|task| (task, None)).into_iter().chain(reductions)
        {
            let mut arguments = self.arguments(task, arithmetic, 0, room.as_mut_ptr().cast(), size_of_val(&*room));
            if let Ok(request) = self.init(&mut arguments) {
                // SAFETY: it is live, and was never posted.
                unsafe { self.context.opened.library.ucc_collective_finalize(request) };
                offers.add(task, arithmetic);
            }
        }
        // Without the check of the stamp, nothing can be trusted to it.
        if offers.has(Task::Allreduce, Some((MAX, U64))) { offers } else { Offers::default() }
    }

    /// The arguments of a task that works in place.
    fn arguments(&self, task: Task, arithmetic: Arithmetic, root: usize, data: *mut u8, len: usize) -> ucc_coll_args_t {
        let (op, primitive) = arithmetic.unwrap_or((0, U8));
        let datatype = datatype(op, primitive).expect("only what is on the list is offered");
        let buffer = ucc_coll_buffer_info_t {
            buffer: data.cast(),
            count: (len / primitive.size()) as u64,
            datatype,
            mem_type: UCC_MEMORY_TYPE_HOST,
        };
        let (coll_type, in_place) = match task {
            Task::Barrier => (UCC_COLL_TYPE_BARRIER, false),
            Task::Bcast => (UCC_COLL_TYPE_BCAST, false),
            Task::Allgather => (UCC_COLL_TYPE_ALLGATHER, true),
            Task::Allreduce => (UCC_COLL_TYPE_ALLREDUCE, true),
            Task::Reduce => (UCC_COLL_TYPE_REDUCE, root == self.place),
            Task::ReduceScatter => (UCC_COLL_TYPE_REDUCE_SCATTER, true),
        };
        let (mask, flags) =
            (UCC_COLL_ARGS_FIELD_FLAGS.into(), if in_place { UCC_COLL_ARGS_FLAG_IN_PLACE.into() } else { 0 });
        let mut arguments = ucc_coll_args_t {
            mask,
            flags,
            coll_type,
            op: OPS[usize::from(op)],
            root: root as u64,
            ..Default::default()
        };
        (arguments.src.info, arguments.dst.info) = (buffer, buffer);
        arguments
    }

    fn init(&self, arguments: &mut ucc_coll_args_t) -> Result<ucc_coll_req_h> {
        let (opened, mut request) = (&self.context.opened, null_mut());
        // SAFETY: the team is live, and nothing is touched until the request is posted.
        opened.check("set up a collective", unsafe {
            opened.library.ucc_collective_init(arguments, &mut request, self.handle)
        })?;
        Ok(request)
    }

    fn post_check(&mut self, stamp: Stamp) -> Result<()> {
        let signature = if stamp.signature == ANY { [0, 0] } else { [stamp.signature, !stamp.signature] };
        self.shared.stamp = [stamp.digest, !stamp.digest, signature[0], signature[1]];
        let words = self.shared.stamp.as_mut_ptr().cast();
        self.post(CHECK, self.arguments(Task::Allreduce, Some((MAX, U64)), 0, words, size_of::<[u64; 4]>()))
    }

    fn post_call(&mut self, job: &Job) -> Result<()> {
        let address = |region: &crate::datatype::Region| region.run_at(0..region.len()).0;
        let mut call = self.arguments(job.task, job.arithmetic, job.root, address(job.data), job.data.len());
        if let Some(input) = job.input {
            (call.flags, call.src.info.buffer) = (0, address(input).cast());
        }
        let stride = job.data.len() / job.lens.len();
        if job.task == Task::Allgather && job.lens.iter().any(|&len| len != stride) && !self.context.only_sharp {
            let Shared { counts, displacements, .. } = &mut **self.shared;
            (0..counts.len()).for_each(|place| {
                (counts[place], displacements[place]) = (job.lens[place] as u64, (place * stride) as u64)
            });
            call.coll_type = UCC_COLL_TYPE_ALLGATHERV;
            call.flags |= u64::from(UCC_COLL_ARGS_FLAG_COUNT_64BIT | UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT);
            call.dst.info_v = ucc_coll_buffer_info_v_t {
                buffer: address(job.data).cast(),
                counts: counts.as_mut_ptr(),
                displacements: displacements.as_mut_ptr(),
                datatype: datatype(0, U8).expect("bytes are on the list"),
                mem_type: UCC_MEMORY_TYPE_HOST,
            };
        }
        self.post(CALL, call)
    }

    fn post(&mut self, index: usize, mut arguments: ucc_coll_args_t) -> Result<()> {
        self.is_busy = true;
        self.requests[index] = self.init(&mut arguments)?;
        let opened = &self.context.opened;
        // SAFETY: the memory is a slot, a leased buffer or `shared`, each of which is leaked unless the request ends.
        opened.check("post a collective", unsafe { opened.library.ucc_collective_post(self.requests[index]) })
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

impl Provider for Team {
    fn grain(&self) -> usize {
        1
    }

    fn can_be_stopped(&self) -> bool {
        false
    }

    async fn run(&mut self, group: &Group, job: Job<'_>) -> Result<()> {
        let mut pledge = Pledge(job.lease);
        let needs_check = self.checked.replace(job.stamp.digest) != Some(job.stamp.digest);
        if needs_check {
            self.post_check(job.stamp)?;
        }
        // If the leaders disagree, UCC may refuse this at once. The check then has the better error.
        let posted = self.post_call(&job);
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
        for &request in &self.requests[if needs_check { CHECK } else { CALL }..] {
            // SAFETY: it has ended.
            if unsafe { self.context.opened.library.ucc_collective_finalize(request) } != UCC_OK {
                refuse!(Offload, "UCC cannot release a collective that has ended");
            }
        }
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
