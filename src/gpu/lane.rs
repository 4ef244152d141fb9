//! Streams of zcoll's own. Each buffer has one to itself, so that it waits for no other buffer's work.

use std::sync::Arc;

use parking_lot::Mutex;

use super::context::{Entered, driver};
use crate::cuda::driver::{Event, Stream};
use crate::datatype::Region;
use crate::error::Result;

/// The stream does not wait for the default one.
const NON_BLOCKING: u32 = 1;
const DISABLE_TIMING: u32 = 2;

#[derive(Default)]
struct Handles {
    stream: Stream,
    events: Vec<Event>,
}

/// A context's idle lanes.
#[derive(Default)]
pub(super) struct Lanes(Mutex<Vec<Handles>>);

/// A stream with its events. Dropping it waits for its work.
pub(super) struct Lane {
    lanes: Arc<Lanes>,
    handles: Handles,
    /// How many of the events have been recorded.
    marks: usize,
    may_be_busy: bool,
}

impl Lane {
    /// A lane whose work comes after all that is on the regions' own streams by now.
    pub fn after(lanes: &Arc<Lanes>, driver: &Entered, regions: &[&Region]) -> Result<Self> {
        let idle = lanes.0.lock().pop();
        let handles = idle.map_or_else(|| Self::create(driver), Ok)?;
        let mut lane = Self { lanes: lanes.clone(), handles, marks: 0, may_be_busy: false };
        for callers in regions.iter().filter_map(|region| region.gpu_stream()) {
            let mark = lane.mark_on(driver, callers)?;
            // SAFETY: both handles are the lane's.
            unsafe { (driver.cuStreamWaitEvent)(lane.stream(), lane.handles.events[mark], 0) }
                .or_cannot("wait for the caller's stream")?;
        }
        Ok(lane)
    }

    /// The stream has the highest priority, so that a short kernel need not wait until a long one has ended.
    fn create(driver: &Entered) -> Result<Handles> {
        let (mut handles, mut highest) = (Handles::default(), 0);
        // SAFETY: these only store their answers.
        unsafe {
            (driver.cuCtxGetStreamPriorityRange)(&mut 0, &mut highest).or_cannot("make a stream")?;
            (driver.cuStreamCreateWithPriority)(&mut handles.stream, NON_BLOCKING, highest)
                .or_cannot("make a stream")?;
        }
        Ok(handles)
    }

    /// The stream, to put work on.
    pub fn stream(&mut self) -> Stream {
        self.may_be_busy = true;
        self.handles.stream
    }

    /// Marks the end of the lane's work so far, for [`has_passed`](Self::has_passed).
    pub fn mark(&mut self, driver: &Entered) -> Result<usize> {
        self.mark_on(driver, self.handles.stream)
    }

    fn mark_on(&mut self, driver: &Entered, stream: Stream) -> Result<usize> {
        if self.marks == self.handles.events.len() {
            let mut event = 0;
            // SAFETY: it only stores its answer.
            unsafe { (driver.cuEventCreate)(&mut event, DISABLE_TIMING) }.or_cannot("make an event")?;
            self.handles.events.push(event);
        }
        // SAFETY: the stream is the lane's, or one that the maker of a view has vouched for.
        unsafe { (driver.cuEventRecord)(self.handles.events[self.marks], stream) }
            .or_cannot("mark a stream, which has to be in the buffer's context")?;
        self.marks += 1;
        Ok(self.marks - 1)
    }

    pub fn has_passed(&self, mark: usize) -> Result<bool> {
        // SAFETY: the event is the lane's.
        unsafe { (driver().cuEventQuery)(self.handles.events[mark]) }.is_ready()
    }

    /// Notes that the latest mark has been passed, and that no work has followed it.
    pub fn note_idle(&mut self) {
        self.may_be_busy = false;
    }

    pub fn is_idle(&mut self) -> Result<bool> {
        // SAFETY: the stream is the lane's.
        self.may_be_busy = self.may_be_busy && !unsafe { (driver().cuStreamQuery)(self.handles.stream) }.is_ready()?;
        Ok(!self.may_be_busy)
    }

    pub fn wait(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.may_be_busy) {
            return Ok(());
        }
        // SAFETY: the stream is the lane's.
        unsafe { (driver().cuStreamSynchronize)(self.handles.stream) }.or_cannot("finish a copy")
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        // After an error the context runs nothing more, and its streams are of no use.
        if self.wait().is_ok() {
            self.lanes.0.lock().push(std::mem::take(&mut self.handles));
        }
    }
}
