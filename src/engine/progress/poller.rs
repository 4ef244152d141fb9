//! Wakes the progress thread when a socket or a completion channel has something.
//!
//! That thread sleeps on a futex, for its node's sake, and so cannot wait on descriptors too.

use std::sync::Arc;
use std::thread::JoinHandle;

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::engine::health::progress_waker::ProgressWaker;
use crate::p2p::Endpoint;

const STOP: u64 = 1;

/// Its thread starts when it is first needed.
pub(crate) struct Poller {
    progress_waker: Arc<ProgressWaker>,
    running: Option<Running>,
}

struct Running {
    watched: Arc<Epoll>,
    stop: EventFd,
    thread: Option<JoinHandle<()>>,
}

impl Poller {
    pub fn new(progress_waker: Arc<ProgressWaker>) -> Self {
        Self { progress_waker, running: None }
    }

    /// Watches for the next event on the network. Returns whether none can be missed.
    pub fn arm(&mut self, endpoint: &mut Endpoint) -> bool {
        self.running = self.running.take().or_else(|| Running::start(self.progress_waker.clone()).ok());
        let Some(Running { watched, .. }) = &self.running else { return false };
        endpoint.arm(&mut |descriptor, wants_room| {
            let room = if wants_room { EpollFlags::EPOLLOUT } else { EpollFlags::empty() };
            let mut event = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLONESHOT | room, 0);
            watched.modify(descriptor, &mut event).or_else(|_| watched.add(descriptor, event)).is_ok()
        })
    }
}

impl Running {
    fn start(progress_waker: Arc<ProgressWaker>) -> std::io::Result<Self> {
        let (watched, stop) =
            (Arc::new(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?), EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?);
        watched.add(&stop, EpollEvent::new(EpollFlags::EPOLLIN, STOP))?;
        let (shared, mut events) = (watched.clone(), [EpollEvent::empty()]);
        let watch = move || {
            while let Ok(_) | Err(Errno::EINTR) = shared.wait(&mut events, EpollTimeout::NONE)
                && events[0].data() != STOP
            {
                progress_waker.wake_from_sleep();
            }
        };
        Ok(Self { watched, stop, thread: Some(std::thread::Builder::new().name("zcoll-poller".into()).spawn(watch)?) })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.stop.write(1).map(|_| self.thread.take().map(JoinHandle::join));
    }
}
