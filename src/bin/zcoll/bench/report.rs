//! The table or the CSV, which rank 0 prints.

use std::io::{self, Write};

use indicatif::ProgressBar;
use zcoll::{Comm, Fabric};

use super::timing::Row;

pub struct Report {
    prints: bool,
    csv: bool,
    progress: ProgressBar,
}

/// Prints one CSV record. A spreadsheet would run a field that starts like a formula, so those are marked as text.
pub fn record(fields: &[String]) -> io::Result<()> {
    let mut writer = csv::Writer::from_writer(io::stdout());
    writer.write_record(
        fields.iter().map(|field| format!("{}{field}", if field.starts_with(['=', '+', '-', '@']) { "'" } else { "" })),
    )?;
    writer.flush()
}

impl Report {
    /// A second table leaves out the line about the job.
    pub fn start(world: &Comm, csv: bool, (heap, is_second): (bool, bool), cases: usize) -> io::Result<Self> {
        let (prints, mut out) = (world.rank() == 0, io::stdout());
        if prints && csv {
            writeln!(out, "suite,case,bytes,ranks,median_ns,memcpy_ns")?;
        } else if prints {
            let way = match world.fabric() {
                Fabric::SharedMemory => "shared memory".into(),
                Fabric::Verbs { device, port, .. } => format!("RDMA verbs, on {device} port {port}"),
                _ => "TCP".into(),
            };
            if !is_second {
                writeln!(out, "Ranks: {}. Transport: {way}. Every result is checked.", world.size())?;
            }
            let memory = match (heap, world.fabric()) {
                (true, _) => "zcoll's Buffers",
                (false, Fabric::SharedMemory) => {
                    "malloc's memory, which other ranks cannot map, so all of it is copied"
                }
                (false, _) => "malloc's memory",
            };
            writeln!(out, "\nIn {memory}:")?;
            writeln!(
                out,
                "{:<16} {:<18}{:>10}{:>12}{:>9}{:>12}{:>10}{:>11}",
                "suite", "case", "bytes", "median us", "GB/s", "memcpy us", "x memcpy", "zero-copy"
            )?;
        }
        Ok(Self { prints, csv, progress: crate::job::progress(world, cases) })
    }

    pub fn begin(&self, suite: &str, case: &str) {
        self.progress.set_message(format!("{suite} {case}"));
    }

    pub fn print(&self, suite: &str, case: &str, row: &Row) -> io::Result<()> {
        let Row { bytes, ranks, median_ns, memcpy_ns, zero_copy } = *row;
        self.progress.inc(1);
        self.progress.suspend(|| match (self.prints, self.csv) {
            (false, _) => Ok(()),
            (true, true) => record(&[
                suite.into(),
                case.into(),
                bytes.to_string(),
                ranks.to_string(),
                format!("{median_ns:.1}"),
                format!("{memcpy_ns:.1}"),
            ]),
            (true, false) => {
                let (median, memcpy, rate, ratio) =
                    (median_ns / 1e3, memcpy_ns / 1e3, bytes as f64 / median_ns, median_ns / memcpy_ns);
                let share = zero_copy.map_or("-".into(), |share| format!("{:.0}%", 100.0 * share));
                writeln!(
                    io::stdout(),
                    "{suite:<16} {case:<18}{bytes:>10}{median:>12.3}{rate:>9.2}{memcpy:>12.3}{ratio:>10.1}{share:>11}"
                )
            }
        })
    }
}
