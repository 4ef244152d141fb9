//! Blocking calls that are checked once and made many times. The MPI library keeps a program's latest ones so.

use std::sync::{Arc, Weak};

use super::call::Work;
use super::{Call, Comm};
use crate::engine::Group;
use crate::error::{Result, refuse};
use crate::op::refuse_within_closure;

/// A collective that has been checked against its communicator.
#[doc(hidden)]
pub struct Repeated<'a>(Call<'a>, Weak<Group>);

impl Comm {
    /// Checks a collective, and sends nothing.
    #[doc(hidden)]
    pub fn keep<'a>(&self, mut call: Call<'a>) -> Result<Repeated<'a>> {
        match &mut call.work {
            Work::Collective(plan) => plan.check(&self.group)?,
            Work::Messages(_) => refuse!(Argument, "only a collective can be kept; prepare a request instead"),
            Work::Refused(error) => return Err(error.clone()),
        }
        Ok(Repeated(call, Arc::downgrade(&self.group)))
    }

    /// Makes a call that this communicator has kept, and waits for it.
    #[doc(hidden)]
    pub fn repeat(&mut self, Repeated(call, group): &mut Repeated<'_>) -> Result<()> {
        refuse_within_closure()?;
        match &call.work {
            Work::Collective(plan) if std::ptr::eq(group.as_ptr(), &*self.group) => self.run_checked(plan),
            _ => refuse!(Argument, "the call was kept by another communicator; make it on that one"),
        }
    }
}
