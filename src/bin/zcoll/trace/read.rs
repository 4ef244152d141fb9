//! Reading the ranks' files, and bringing their times to one clock.

use std::collections::{BTreeMap, HashMap};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use zcoll::status::clock::Reading;
use zcoll::status::records::{self, Header, Record};

pub struct Timeline {
    pub host: String,
    pub pid: u64,
    /// Their times are nanoseconds since the job's first rank started. A wait has the label of its call.
    pub calls: Vec<Record>,
    pub waits: Vec<Record>,
    /// A call, an algorithm and a path.
    pub labels: Vec<[String; 3]>,
    pub names: HashMap<u32, String>,
    pub dropped: usize,
    /// When the rank started, on that clock and by the calendar.
    pub start: [u64; 2],
    /// Its clock against that of a lower rank.
    comparisons: (usize, Vec<Reading>),
}

pub struct Job {
    pub size: usize,
    /// Of the ranks that have a file.
    pub ranks: BTreeMap<usize, Timeline>,
    /// How many earlier jobs the folder has, and how many ranks could only be aligned by the calendar.
    pub earlier: usize,
    pub unaligned: usize,
}

/// `None` if the file is too short to have one.
fn header(path: &Path) -> Result<Option<Header>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(size_of::<Header>() as u64).read_to_end(&mut bytes)?;
    let header = bytemuck::try_pod_read_unaligned::<Header>(&bytes).ok();
    let is_ours = header.is_none_or(|it| {
        records::READABLE.contains(&it.magic) && it.rank < it.size && it.size as usize <= records::NOBODY
    });
    ensure!(is_ours, "it is not a trace of this version of zcoll; move it away");
    Ok(header)
}

/// A file may end anywhere, after a kill or on a full disk.
fn timeline(path: &Path, header: &Header) -> Result<Timeline> {
    let (bytes, mut ticks) = (std::fs::read(path)?, Vec::new());
    let host = String::from_utf8_lossy(&header.host).trim_end_matches('\0').into();
    let (calls, waits, labels, names, comparisons) = Default::default();
    let mut it =
        Timeline { host, pid: header.pid, calls, waits, labels, names, dropped: 0, start: header.start, comparisons };
    let mut rest = bytes.get(size_of::<Header>()..).unwrap_or_default();
    while let Some(record) = rest.split_off(..size_of::<Record>()).map(bytemuck::pod_read_unaligned::<Record>) {
        let reading = Reading(record.times[0], record.times[1]);
        match record.label {
            records::LABEL | records::NAME => {
                let Some(padded) = rest.split_off(..record.amount().next_multiple_of(size_of::<Record>())) else {
                    break;
                };
                let text = String::from_utf8_lossy(&padded[..record.amount()]);
                match (record.label, text.split('\t')) {
                    (records::NAME, _) => _ = it.names.insert(record.communicator, text.to_string()),
                    (_, mut parts) => it.labels.push([(); 3].map(|()| parts.next().unwrap_or_default().into())),
                }
            }
            records::TICKS => ticks.push(reading),
            records::CLOCKS => {
                it.comparisons.0 = record.rank().unwrap_or_default();
                it.comparisons.1.push(reading);
            }
            records::DROPPED => it.dropped += record.amount(),
            label if (label & !records::WAIT) as usize >= it.labels.len() => bail!("it is damaged; move it away"),
            label @ records::WAIT.. => it.waits.push(Record { label: label - records::WAIT, ..record }),
            _ => it.calls.push(record),
        }
    }
    it.calls.iter_mut().for_each(|call| call.times = call.times.map(|time| Reading::convert(&ticks, time)));
    // A long wait was written in parts. If it was for any rank, only the last part knows who ended it.
    it.waits.dedup_by(|next, last| {
        let is_alike = next.amount == last.amount || (last.rank().is_none() && next.amount() == 0);
        let goes_on = is_alike && (next.times[0], next.label) == (last.times[1], last.label);
        if goes_on {
            (last.times[1], last.amount) = (next.times[1], next.amount);
        }
        goes_on
    });
    Ok(it)
}

/// The latest job in a folder.
pub fn read(folder: &Path) -> Result<Job> {
    let entries = std::fs::read_dir(folder).with_context(|| format!("cannot read the folder {}", folder.display()))?;
    let mut files = Vec::<(PathBuf, Header)>::new();
    for path in entries
        .flatten()
        .map(|entry| entry.path())
        .filter(|path| path.extension().is_some_and(|it| it == records::EXTENSION))
    {
        files.extend(
            header(&path).with_context(|| format!("cannot read {}", path.display()))?.map(|header| (path, header)),
        );
    }
    // A process can be in small jobs beside its main one, which start after it.
    let of_process = |pid| files.iter().filter(move |it| (it.1.pid, it.1.host) == pid).map(|it| it.1);
    let latest = files.iter().map(|it| it.1).max_by_key(|it| it.start[1]);
    let Some(Header { job, size, .. }) =
        latest.and_then(|it| of_process((it.pid, it.host)).max_by_key(|it| (it.size, it.start[1])))
    else {
        bail!(
            "{} has no trace; run the job with ZCOLL_TRACE set to it, and bring every host's files there",
            folder.display()
        );
    };
    let earlier = std::collections::BTreeSet::from_iter(files.iter().map(|it| it.1.job)).len() - 1;
    let mut ranks = BTreeMap::new();
    for (path, header) in files.iter().filter(|it| it.1.job == job && it.1.rank < size) {
        ranks.insert(
            header.rank as usize,
            timeline(path, header).with_context(|| format!("cannot read {}", path.display()))?,
        );
    }
    let unaligned = align(&mut ranks);
    Ok(Job { size: size as usize, ranks, earlier, unaligned })
}

/// Brings every time to the first rank's calendar, and then counts from the earliest. Returns how many had no comparison.
fn align(ranks: &mut BTreeMap<usize, Timeline>) -> usize {
    let mut clocks = BTreeMap::<usize, Vec<Reading>>::new();
    let mut unaligned = 0;
    for (&rank, Timeline { comparisons: (lower, readings), start, .. }) in &*ranks {
        let own = match clocks.get(lower).filter(|_| !readings.is_empty()) {
            Some(theirs) => readings.iter().map(|it| Reading(it.0, Reading::convert(theirs, it.1))).collect(),
            None => {
                unaligned += usize::from(!clocks.is_empty());
                vec![Reading(start[0], start[1])]
            }
        };
        clocks.insert(rank, own);
    }
    let zero = ranks.iter().map(|(rank, it)| Reading::convert(&clocks[rank], it.start[0])).min().unwrap_or(0);
    for (rank, timeline) in ranks {
        let times = timeline.calls.iter_mut().chain(&mut timeline.waits).flat_map(|record| &mut record.times);
        times
            .chain(&mut timeline.start[..1])
            .for_each(|time| *time = Reading::convert(&clocks[rank], *time).saturating_sub(zero));
    }
    unaligned
}
