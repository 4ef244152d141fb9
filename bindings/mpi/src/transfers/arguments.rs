//! The arguments of a point-to-point call, in one shape for all such calls.

use std::ffi::c_int;

use zcoll::Wanted;

use crate::host::{Handle, Pointer};

#[derive(Clone, Copy)]
pub struct MessageArgs {
    pub data: Pointer,
    pub count: i64,
    pub of: Handle,
    pub peer: c_int,
    pub tag: c_int,
}

/// How a call sends. A ready send is a standard one.
#[derive(Clone, Copy, PartialEq)]
pub enum SendMode {
    Standard,
    Synchronous,
    /// From a copy of this library's own, so nothing is stored in the buffer that the program attaches.
    Buffered,
    /// From the buffer that it receives into.
    Replacing,
}

#[derive(Clone, Copy)]
pub struct MessageCall {
    pub name: &'static str,
    pub comm: Handle,
    pub send: Option<MessageArgs>,
    pub mode: SendMode,
    pub receive: Option<MessageArgs>,
    pub claim: Option<Wanted>,
}

impl MessageCall {
    #[inline]
    pub fn named(name: &'static str, comm: Handle) -> Self {
        Self { name, comm, send: None, mode: SendMode::Standard, receive: None, claim: None }
    }
}
