//! Recording a rank's calls for `zcoll trace`. Calls fill a buffer, and a thread of its own writes that to a file.
//!
//! No call ever waits for the disk. If the buffer is full, records are counted and left out.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::thread::{JoinHandle, Thread};
use std::time::{Duration, Instant, UNIX_EPOCH};

use parking_lot::Mutex;

use super::comm_state::CommState;
use crate::error::warn;
use crate::status::answer::{Question, Span};
use crate::status::clock::{self, Reading};
use crate::status::directory::Directory;
use crate::status::records::{self, Header, Record};
use crate::status::survey::{Heard, Limits, Survey};
use crate::transport::control::fixed;

/// The records in each of two buffers of 4 MiB. The thread is woken at an eighth of that, and otherwise after a pause.
const ROOM: usize = 1 << 17;
const PAUSE: Duration = Duration::from_millis(100);
/// This often a rank sets its clock against that of its parent in a tree, by the quickest of so many answers.
const COMPARISON: (Duration, usize) = (Duration::from_secs(10), 4);

struct Buffer {
    records: Vec<Record>,
    dropped: usize,
    labels: HashMap<u64, u32>,
    /// The last key that was looked up there, and its label.
    last: (u64, u32),
}

pub(crate) struct Trace {
    buffer: Mutex<Buffer>,
    thread: OnceLock<Thread>,
    is_over: AtomicBool,
}

/// Dropping it writes the rest.
pub(crate) struct Writer(Arc<Trace>, Option<JoinHandle<()>>);

impl Buffer {
    /// Text is never left out, since later records count on it.
    fn push_text(&mut self, label: u32, context: u64, text: &str) {
        self.records.push(Record::new(label, [0; 2], text.len(), None, context));
        self.records.extend(bytemuck::pod_collect_to_vec::<_, Record>(text.as_bytes()));
    }

    #[cold]
    fn look_up(&mut self, key: u64, text: &dyn Fn() -> String) {
        let next = self.labels.len() as u32;
        self.last = (key, *self.labels.entry(key).or_insert(next));
        if self.last.1 == next {
            self.push_text(records::LABEL, 0, &text());
        }
    }
}

impl Trace {
    /// `None`, after a warning, if the file cannot be made.
    pub(in crate::engine) fn start(folder: &str, directory: Directory, host: &str) -> Option<(Arc<Self>, Writer)> {
        let Directory { job, rank, .. } = directory;
        let path = Path::new(folder).join(format!("{job:016x}-{rank}.{}", records::EXTENSION));
        let start = [clock::now(), clock::nanoseconds(UNIX_EPOCH.elapsed().unwrap_or_default())];
        let (size, pid) = (directory.ranks.len() as u32, std::process::id().into());
        let header = Header { magic: records::MAGIC, job, rank, size, pid, start, host: fixed(host) };
        let buffer = Buffer { records: Vec::with_capacity(ROOM), dropped: 0, labels: HashMap::new(), last: (0, 0) };
        let trace = Arc::new(Self { buffer: Mutex::new(buffer), thread: OnceLock::new(), is_over: false.into() });
        let (own, shown) = (trace.clone(), path.display().to_string());
        let stop = move |cause| {
            warn(format_args!(
                "rank {rank} stops its trace, as it cannot write {shown}: {cause}; free some room, or change ZCOLL_TRACE"
            ))
        };
        let spawned = std::fs::create_dir_all(folder).and_then(|()| File::create(&path)).and_then(|file| {
            let stop = stop.clone();
            std::thread::Builder::new()
                .name("zcoll-trace".into())
                .spawn(move || own.write(file, header, directory).unwrap_or_else(stop))
        });
        let handle = spawned.map_err(stop).ok()?;
        trace.thread.get_or_init(|| handle.thread().clone());
        Some((trace.clone(), Writer(trace, Some(handle))))
    }

    fn write(&self, mut file: File, header: Header, directory: Directory) -> std::io::Result<()> {
        // A limit on a file's size is then an error, and no signal.
        let _ = nix::sys::signal::SigSet::all().thread_block();
        file.write_all(bytemuck::bytes_of(&header))?;
        let ticks = |Reading(ticks, time)| Record::new(records::TICKS, [ticks, time], 0, None, 0);
        file.write_all(bytemuck::bytes_of(&ticks(*clock::FIRST)))?;
        let (mut survey, mut records, mut due) = (Survey::new(directory), Vec::with_capacity(ROOM), Instant::now());
        let mut ticked = Instant::now();
        loop {
            let (is_over, mut buffer) = (self.is_over.load(SeqCst), self.buffer.lock());
            std::mem::swap(&mut records, &mut buffer.records);
            let dropped = std::mem::take(&mut buffer.dropped);
            drop(buffer);
            records.extend((dropped > 0).then(|| Record::new(records::DROPPED, [0; 2], dropped, None, 0)));
            // The reading comes first, so that a file which is cut short has one that is later than its calls.
            if !records.is_empty() || ticked.elapsed() > COMPARISON.0 {
                file.write_all(bytemuck::bytes_of(&ticks(Reading::now())))?;
                ticked = Instant::now();
            }
            file.write_all(bytemuck::cast_slice(&records))?;
            records.clear();
            if Instant::now() >= due {
                file.write_all(bytemuck::cast_slice(compare_clocks(&mut survey).as_slice()))?;
                due = Instant::now() + COMPARISON.0;
            }
            if is_over {
                return Ok(());
            }
            std::thread::park_timeout(PAUSE);
        }
    }

    /// `key` is equal, and not 0, for records with the same `text`: a call, an algorithm and a path, with tabs between.
    #[inline]
    fn push(&self, record: Record, key: u64, text: &dyn Fn() -> String) {
        let mut buffer = self.buffer.lock();
        if buffer.last.0 != key {
            buffer.look_up(key, text);
        }
        let (len, label) = (buffer.records.len(), record.label + buffer.last.1);
        if len < ROOM {
            buffer.records.push(Record { label, ..record });
        } else {
            buffer.dropped += 1;
        }
        if len % (ROOM / 8) == ROOM / 8 - 1 {
            drop(buffer);
            self.thread.get().into_iter().for_each(Thread::unpark);
        }
    }

    /// The latest collective of a communicator has ended.
    #[inline]
    pub fn collective(&self, of: &CommState, len: usize, key: u64, text: &dyn Fn() -> String) {
        self.push(Record::new(0, [of.history.latest_ticks(), clock::ticks()], len, None, of.context), key, text);
    }

    /// A message's call has ended, which began at those ticks. It names its fabric unless it has stayed on the node.
    pub fn message(
        &self,
        context: u64,
        (call, fabric): (&'static str, Option<&str>),
        began: u64,
        len: usize,
        peer: Option<usize>,
    ) {
        let text = || format!("{call}\t\t{}", fabric.map_or("in shared memory".into(), |name| format!("over {name}")));
        let record = Record::new(0, [began, clock::ticks()], len, peer, context);
        self.push(record, key_of(call, 1 + u64::from(fabric.is_none())), &text);
    }

    pub(in crate::engine) fn wait(&self, context: u64, call: &'static str, span: Span) {
        self.push(Record::of_wait(span, context), key_of(call, 0), &|| format!("{call}\t\t"));
    }

    pub(in crate::engine) fn name(&self, context: u64, name: &str) {
        let mut buffer = self.buffer.lock();
        if buffer.records.len() < ROOM {
            buffer.push_text(records::NAME, context, name);
        }
    }
}

/// One name may be the start of another.
fn key_of(name: &'static str, variant: u64) -> u64 {
    (name.as_ptr().addr() as u64) << 8 | (name.len() as u64) << 2 | variant
}

/// Clocks that may be the same one are taken to be.
fn compare_clocks(survey: &mut Survey) -> Option<Record> {
    let parent = (survey.directory.rank as usize).checked_sub(1)? / 2;
    let limits = Limits { each: PAUSE, all: PAUSE, sockets: 4 };
    let ask = |_| match survey.ask(parent..parent + 1, Question::Clock, limits).pop()? {
        Heard::Answer(answer, [asked, came]) => Some((asked..=came, answer.now)),
        _ => None,
    };
    let (own, theirs) = (0..COMPARISON.1).map_while(ask).min_by_key(|(own, _)| own.end() - own.start())?;
    let own = if own.contains(&theirs) { theirs } else { own.start().midpoint(*own.end()) };
    Some(Record::new(records::CLOCKS, [own, theirs], 0, Some(parent), 0))
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.0.is_over.store(true, SeqCst);
        self.0.thread.get().into_iter().for_each(Thread::unpark);
        let _ = self.1.take().map(JoinHandle::join);
    }
}
