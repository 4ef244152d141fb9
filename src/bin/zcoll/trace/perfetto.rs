//! The timeline in the Trace Event Format, with a process for each rank.

use std::io::Write;

use anyhow::Result;
use serde_json::json;
use zcoll::status::records::Record;

use super::read::{Job, Timeline};

/// Events on one track have to nest, so each goes on the first where the last has ended.
fn track(ends: &mut Vec<u64>, [start, end]: [u64; 2]) -> usize {
    let free = ends.iter().position(|&last| last <= start).unwrap_or(ends.len());
    ends.resize(ends.len().max(free + 1), 0);
    ends[free] = end;
    free
}

fn write_rank(out: &mut impl Write, rank: usize, timeline: &Timeline) -> Result<()> {
    let name = format!("rank {rank} on {} (process {})", timeline.host, timeline.pid);
    write!(out, "{}", json!({ "ph": "M", "name": "process_name", "pid": rank + 1, "args": { "name": name } }))?;
    let mut first_track = 1;
    for (records, kind) in [(&timeline.calls, "calls"), (&timeline.waits, "waits")] {
        let (mut records, mut ends) = (Vec::from_iter(records), Vec::new());
        records.sort_by_key(|record| record.times);
        for record @ &Record { times: [start, end], .. } in records {
            let ([call, algorithm, path], communicator) =
                (&timeline.labels[record.label as usize], timeline.names.get(&record.communicator));
            let (name, arguments) = match (kind, record.rank()) {
                ("calls", peer) => {
                    let all = json!({ "bytes": record.amount(), "algorithm": algorithm, "path": path, "communicator": communicator, "peer": peer });
                    (call.clone(), all)
                }
                _ if record.as_wait().meeting.is_some() => (call.clone(), json!({ "ranks": record.rank() })),
                (_, peer) => {
                    let whom = peer.map_or("any rank".into(), |peer| format!("rank {peer}"));
                    (format!("waiting for {whom}"), json!({ "call": call, "communicator": communicator }))
                }
            };
            let (thread, [start, len]) = (
                first_track + track(&mut ends, [start, end]),
                [start, end.saturating_sub(start)].map(|time| time as f64 / 1e3),
            );
            let event = json!({ "ph": "X", "cat": kind, "name": name, "pid": rank + 1, "tid": thread, "ts": start, "dur": len, "args": arguments });
            write!(out, ",\n{event}")?;
        }
        for thread in first_track..first_track + ends.len() {
            write!(
                out,
                ",\n{}",
                json!({ "ph": "M", "name": "thread_name", "pid": rank + 1, "tid": thread, "args": { "name": kind } })
            )?;
        }
        first_track += ends.len();
    }
    Ok(())
}

pub fn write(job: &Job, out: impl Write) -> Result<()> {
    let mut out = std::io::BufWriter::new(out);
    for (nth, (&rank, timeline)) in job.ranks.iter().enumerate() {
        writeln!(out, "{}", if nth == 0 { r#"{"displayTimeUnit":"ns","traceEvents":["# } else { "," })?;
        write_rank(&mut out, rank, timeline)?;
    }
    writeln!(out, "]}}")?;
    Ok(out.flush()?)
}
