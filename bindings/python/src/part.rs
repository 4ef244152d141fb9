//! One call of the library that goes on in the background, together with the arrays that it points into.

use pyo3::prelude::*;
use zcoll::{Call, Comm, Status};

use crate::call::{Arguments, Described};
use crate::comm::Core;
use crate::errors::{drop_detached, exception, wait};

pub type Request = zcoll::Request<Vec<u8>, 0>;

pub struct Part {
    /// The request is made when the part is prepared or first started.
    request: Option<Request>,
    /// Only dropping takes the arrays.
    described: Option<Described>,
    /// The outcome of a run, from its end until it has been delivered.
    ended: Option<zcoll::Result<Status>>,
}

impl Part {
    pub fn new(arguments: Arguments) -> PyResult<Self> {
        Ok(Self { request: None, described: Some(Described::new(arguments)?), ended: None })
    }

    fn described(&self) -> &Described {
        self.described.as_ref().expect("only dropping takes it")
    }

    /// Makes the request by `make`, and returns the error if the library refuses the call.
    fn make(&mut self, make: impl FnOnce(Call<'static>) -> Request) -> zcoll::Result<()> {
        // SAFETY: the call borrows the arrays' memory, which does not move, and which `drop` keeps for longer than the request.
        let mut request = make(unsafe { std::mem::transmute::<Call<'_>, Call<'static>>(self.described().call()?) });
        if !is_running(&mut request) {
            request.test()?;
        }
        self.request = Some(request);
        Ok(())
    }

    /// Checks the call, and makes it ready to be started any number of times.
    pub fn prepare(&mut self, comm: &Comm) -> zcoll::Result<()> {
        self.make(|call| comm.prepare([], |[]| Ok(call)))
    }

    pub fn start(&mut self, py: Python, core: &Core) -> PyResult<()> {
        self.described().catch_up(py)?;
        core.with(py, |comm| {
            self.described().input.refresh()?;
            match &mut self.request {
                Some(request) => request.start(comm),
                None => self.make(|call| comm.start([], |[]| Ok(call))),
            }
        })
    }

    /// Moves a running part on by `step`, and returns its outcome once it has one. The outer error is an interruption,
    /// after which the part can be asked again.
    pub fn advance(
        &mut self,
        py: Python,
        step: impl FnOnce(&mut Request) -> Option<zcoll::Result<Status>> + Send,
    ) -> PyResult<Option<PyResult<Status>>> {
        if let (Some(request), ended @ None) = (&mut self.request, &mut self.ended) {
            wait(py, || {
                *ended = step(request);
                Ok(())
            })?;
        }
        let deliver = |status| self.described.as_ref().map_or(Ok(()), |it| it.output.deliver(py)).map(|()| status);
        Ok(self.ended.take().map(|ended| ended.map_err(exception).and_then(deliver)))
    }
}

fn is_running(request: &mut Request) -> bool {
    request.buffers().is_err()
}

/// Python keeps a running part until it has finished or the interpreter ends. To wait for it then could hang.
impl Drop for Part {
    fn drop(&mut self) {
        let Some(mut request) = self.request.take() else { return };
        if is_running(&mut request) {
            std::mem::forget((request, self.described.take()));
        } else {
            drop_detached(request);
        }
    }
}
