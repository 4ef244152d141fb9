//! A call with a side on a GPU, as the same call on that side's mirror. The other ranks see no difference.
//!
//! A long call that works element by element **flows**: each piece starts as soon as it has been loaded, and is stored as
//! soon as it is final. Any other call is loaded whole before it starts, and stored whole after it has ended.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Operand, Plan, State};
use crate::datatype::{Message, Parts};
use crate::engine::{Group, Kind};
use crate::error::Result;
use crate::gpu::Mirror;

/// The mirrors of a call, from its start to its end.
#[derive(Default)]
pub(super) struct Mirrors(Mutex<Option<Sides>>);

struct Sides {
    input: Option<Mirror>,
    output: Option<Mirror>,
    is_output_written: bool,
}

impl Sides {
    fn each(&mut self) -> impl Iterator<Item = &mut Mirror> {
        self.input.iter_mut().chain(&mut self.output)
    }
}

/// Drops the mirrors, however the call ends.
struct Ending<'a>(&'a Mirrors);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.0.lock().take();
    }
}

impl Mirrors {
    fn with<T>(&self, work: impl FnOnce(&mut Sides) -> T) -> T {
        work(self.0.lock().as_mut().expect("a running call has its mirrors"))
    }

    async fn until(&self, group: &Group, is_ready: impl Fn(&mut Mirror) -> Result<bool>) -> Result<()> {
        let look = |sides: &mut Sides| {
            for mirror in sides.each() {
                if !is_ready(mirror)? {
                    return Ok(Err(mirror.is_due()));
                }
            }
            Ok(Ok(()))
        };
        group.until_gpu(|| self.with(look)).await
    }

    /// Waits until the stream has been loaded up to `end`, and returns the end of the chunk in which that lies.
    pub async fn load(&self, group: &Group, end: usize) -> Result<usize> {
        self.until(group, |mirror| mirror.has_loaded(end)).await?;
        Ok(self
            .with(|sides| sides.each().map(|mirror| end.next_multiple_of(mirror.chunk())).min())
            .unwrap_or(usize::MAX))
    }

    /// Notes that the output is final up to `end`, and starts to store it if that is worth a launch.
    pub fn settle(&self, end: usize) -> Result<()> {
        self.with(|sides| {
            let Some(mirror) = sides.output.as_mut().filter(|_| sides.is_output_written) else { return Ok(()) };
            mirror.settle(0..end);
            mirror.store_settled()
        })
    }
}

impl Plan<'_> {
    /// The ranges that the call reads of its input and of its output, and whether it writes the output.
    fn uses(&self, group: &Group) -> ([Range<usize>; 2], bool) {
        use Kind::*;
        let is_root = group.rank == self.root;
        let writes = match self.kind {
            Bcast => !is_root,
            Reduce | Gather | Gatherv => is_root,
            Exscan => group.rank > 0,
            _ => true,
        };
        let read = match (self.kind, &self.input) {
            (Bcast | Scatter | Scatterv, _) if !is_root => [0..0, 0..0],
            (_, Some(input)) => [0..input.len(), 0..0],
            (Allgather | Allgatherv, None) => [0..0, self.output.range(group.rank, group.size())],
            (_, None) => [0..0, 0..self.output.len()],
        };
        (read, writes)
    }

    /// Puts the call after all that is on its buffers' streams by now, unless that has been done for this run.
    pub fn follow_streams(&self, group: &Group) -> Result<()> {
        let Some(mut sides) = self.mirrors.as_ref().map(|it| it.0.lock()).filter(|sides| sides.is_none()) else {
            return Ok(());
        };
        let ([from_input, from_output], is_output_written) = self.uses(group);
        // SAFETY: the plan owns the mirrors, and `settle` and `run_mirrored` store only to an output that is written.
        let mirror = |side: &Operand, is_used: bool| unsafe {
            (is_used && side.region().is_on_gpu()).then(|| Mirror::new(side.region())).transpose()
        };
        let input = mirror(self.input(), !from_input.is_empty())?;
        let output = mirror(&self.output, is_output_written || !from_output.is_empty())?;
        *sides = Some(Sides { input, output, is_output_written });
        Ok(())
    }
}

/// An operand with the mirror's slot in place of its memory. Without a mirror it is the same operand.
///
/// # Safety
/// As for [`Mirror::open`].
unsafe fn stand_in<'a>(side: &Operand<'a>, mirror: Option<&mut Mirror>, read: Range<usize>) -> Result<Operand<'a>> {
    let Some(mirror) = mirror else { return Ok(Operand::new(side.message.clone(), side.parts.clone())) };
    // SAFETY: the caller's promise.
    let region = unsafe { mirror.open(read) }?;
    Ok(Operand::new(Message { region, ..side.message.clone() }, side.parts.as_ref().map(Parts::side_by_side)))
}

impl State {
    pub(super) async fn run_mirrored(&mut self, group: &Group, plan: &Plan<'_>, mirrors: &Arc<Mirrors>) -> Result<()> {
        use Kind::*;
        let (_ending, ([from_input, from_output], _)) = (Ending(mirrors), plan.uses(group));
        plan.follow_streams(group)?;
        // SAFETY: this plan goes before the mirrors do. It uses each stretch after `load`, and no more after `settle`.
        let mut twin = mirrors.with(|sides| unsafe {
            let input =
                plan.input.as_ref().map(|input| stand_in(input, sides.input.as_mut(), from_input)).transpose()?;
            Result::Ok(plan.with_sides(input, stand_in(&plan.output, sides.output.as_mut(), from_output)?))
        })?;
        let is_long = mirrors.with(|sides| sides.each().any(|mirror| plan.len() > mirror.chunk()));
        if is_long && plan.mean.is_none() && matches!(plan.kind, Bcast | Reduce | Allreduce | Scan | Exscan) {
            twin.mirrors = Some(mirrors.clone());
            self.begin_without_attempt(group, &twin)?;
            self.run_plainly(group, &twin).await?;
        } else {
            mirrors.load(group, plan.len()).await?;
            Box::pin(self.run(group, &twin)).await?;
        }
        mirrors.with(|sides| {
            let output = sides.output.as_mut().filter(|_| sides.is_output_written);
            output.map_or(Ok(()), |mirror| mirror.store_up_to(plan.output.len()))
        })?;
        mirrors.until(group, Mirror::is_idle).await
    }
}
