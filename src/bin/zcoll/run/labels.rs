//! Passes the ranks' output on, a line at a time, with the rank in front.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::process::{ChildStderr, ChildStdout};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// A longer line is passed on in pieces.
const LONGEST_LINE: u64 = 1 << 20;

#[derive(Default)]
pub struct Labels {
    threads: Vec<JoinHandle<io::Result<()>>>,
    is_over: Arc<AtomicBool>,
}

/// A pipe that ends with the job, even if a process that a rank has left behind still holds it.
struct Pipe<R> {
    end: R,
    is_over: Arc<AtomicBool>,
    /// How much more is read once the job is over. It is what a pipe can hold.
    allowance: usize,
}

impl<R: Read + AsFd> Read for Pipe<R> {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        while self.allowance > 0 {
            let is_over = self.is_over.load(SeqCst);
            let limit = if is_over { PollTimeout::ZERO } else { 50u8.into() };
            if poll(&mut [PollFd::new(self.end.as_fd(), PollFlags::POLLIN)], limit)? > 0 {
                let len = self.end.read(room)?;
                self.allowance = self.allowance.saturating_sub(if is_over { len } else { 0 });
                return Ok(len);
            } else if is_over {
                break;
            }
        }
        Ok(0)
    }
}

impl Labels {
    pub fn add(&mut self, rank: usize, (output, errors): (ChildStdout, ChildStderr)) -> io::Result<()> {
        self.relay(rank, output, io::stdout())?;
        self.relay(rank, errors, io::stderr())
    }

    fn relay(
        &mut self,
        rank: usize,
        end: impl Read + AsFd + Send + 'static,
        mut to: impl Write + Send + 'static,
    ) -> io::Result<()> {
        let mut from = BufReader::new(Pipe { end, is_over: self.is_over.clone(), allowance: 1 << 20 });
        self.threads.push(std::thread::Builder::new().spawn(move || {
            loop {
                let mut line = format!("[{rank}] ").into_bytes();
                if from.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line)? == 0 {
                    return Ok(());
                }
                line.extend((!line.ends_with(b"\n")).then_some(b'\n'));
                to.write_all(&line)?;
            }
        })?);
        Ok(())
    }
}

/// Waits until what the ranks have written has been passed on.
impl Drop for Labels {
    fn drop(&mut self) {
        self.is_over.store(true, SeqCst);
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}
