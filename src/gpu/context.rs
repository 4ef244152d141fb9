//! One of the program's contexts, and working in it from any thread.

use std::marker::PhantomData;
use std::ops::Deref;

use crate::cuda::driver::{Address, Context, Driver};
use crate::cuda::{self, Resident};
use crate::error::Result;

/// A context that has been destroyed may leave its handle to another, but never its serial number.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct ContextId {
    handle: Context,
    serial: u64,
}

pub(super) fn driver() -> &'static Driver {
    cuda::driver().expect("only the driver can have said that a buffer is on a GPU")
}

impl ContextId {
    /// The context in which a kernel can reach an address.
    pub fn of(address: Address) -> Result<Self> {
        Self::with_handle(Resident::at(driver(), address).context(driver())?)
    }

    pub fn with_handle(handle: Context) -> Result<Self> {
        let mut serial = 0;
        // SAFETY: the driver has given the handle.
        unsafe { (driver().cuCtxGetId)(handle, &mut serial) }.or_cannot("name a context")?;
        Ok(Self { handle, serial })
    }

    pub fn replaces(self, other: Self) -> bool {
        self.handle == other.handle && self != other
    }

    /// Whether the context has been replaced, so that what was made in it is gone.
    pub fn is_gone(self) -> bool {
        Self::with_handle(self.handle).ok() != Some(self)
    }

    pub fn enter(self) -> Result<Entered> {
        // SAFETY: a program keeps its context for as long as its buffers are in a call.
        unsafe { (driver().cuCtxPushCurrent_v2)(self.handle) }.or_cannot("enter the buffer's context")?;
        Ok(Entered(driver(), PhantomData))
    }
}

/// The driver, while a context is current on this thread. Dropping it gives the thread its own context back.
pub(super) struct Entered(&'static Driver, PhantomData<*const ()>);

impl Deref for Entered {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        self.0
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: this thread has pushed the context. It fails only once the driver has shut down.
        let _ = unsafe { (self.cuCtxPopCurrent_v2)(&mut 0) };
    }
}
