//! `zcoll explain`.

use std::io::Write;

use anyhow::Result;
use zcoll::{Layout, Path, Settings};

use crate::args;

const SHOWN_RUNS: usize = 6;
const PICTURE_COLUMNS: usize = 64;
const PICTURE_ROWS: usize = 4;
/// The picture is drawn from at most this many runs, so that it is quick for any layout.
const PICTURE_RUNS: usize = 1 << 18;

#[derive(clap::Args)]
pub struct Args {
    /// A layout, such as 'vector(64,4096,8192,f64)', or @FILE
    layout: String,
    /// How many instances, one extent apart
    #[arg(long, value_name = "N", default_value = "1", value_parser = args::number)]
    count: usize,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn main(args: &Args) -> Result<()> {
    let datatype = args::layout(&args.layout)?;
    let (layout, mut out) = (datatype.layout(args.count)?, std::io::stdout().lock());
    if args.json {
        let facts = serde_json::json!({
            "type": datatype.to_string(),
            "count": args.count,
            "size": datatype.size(),
            "lb": datatype.lb(),
            "extent": datatype.extent(),
            "true_lb": datatype.true_lb(),
            "true_extent": datatype.true_extent(),
            "runs": layout.runs(),
            "overlaps": layout.overlaps()?,
        });
        return Ok(writeln!(out, "{facts}")?);
    }

    let settings = Settings::from_env()?;
    let mut row = |name: &str, text: String| writeln!(out, "{name:<13}{}", text.replace('\n', &format!("\n{:13}", "")));
    row("type", datatype.abridged(400))?;
    let makeup = datatype.uniform().map_or(String::new(), |(primitive, count)| format!(", {count} {primitive}"));
    row("size", format!("{} B{makeup}", datatype.size()))?;
    row("bounds", format!("lb {}, ub {}, extent {}", datatype.lb(), datatype.ub(), datatype.extent()))?;
    row("true bounds", format!("true_lb {}, true_extent {}", datatype.true_lb(), datatype.true_extent()))?;
    row("message", format!("count {}, {} B packed, within bytes {:?}", args.count, layout.size(), layout.span()))?;
    let mut first: Vec<_> =
        layout.cursor().take(SHOWN_RUNS).map(|run| format!("{} B at {}", run.len, run.offset)).collect();
    first.extend((layout.runs() > SHOWN_RUNS).then(|| "...".to_owned()));
    row(
        "runs",
        format!("{}, of {} B on average\n{}", layout.runs(), layout.mean_run(), first.join(", ")).trim_end().into(),
    )?;
    row(
        "overlaps",
        match layout.overlaps() {
            Ok(true) => "yes, so it can be sent but not received into".into(),
            Ok(false) => "no".into(),
            Err(error) => error.to_string(),
        },
    )?;
    row("compiled", layout.to_string())?;
    if layout.size() > 0 {
        row("picture", picture(&layout))?;
    }
    let (slice, buffer) = (Path::of_slice(&layout, &settings), Path::of_buffer(&layout, &settings));
    row("on verbs", if slice == buffer { slice.to_string() } else { format!("{slice}\nin a Buffer, {buffer}") })?;
    Ok(())
}

/// A grid of cells: full where all bytes are covered, half where some are, and empty where none is.
fn picture(layout: &Layout) -> String {
    let runs: Vec<_> = layout.cursor().take(PICTURE_RUNS).collect();
    let start = runs.iter().map(|run| run.offset).min().unwrap_or(0);
    let span = runs.iter().map(|run| run.offset.abs_diff(start) + run.len).max().unwrap_or(0);
    // Cells no longer than a run show the pattern, at the price of showing only its start.
    let fits = span.div_ceil(PICTURE_COLUMNS * PICTURE_ROWS).next_power_of_two();
    let detail = 1 << layout.mean_run().ilog2();
    let cell = if span / runs.len() / detail <= PICTURE_COLUMNS { fits.min(detail) } else { fits };
    let mut covered = vec![0usize; span.div_ceil(cell).min(PICTURE_COLUMNS * PICTURE_ROWS)];
    for run in &runs {
        let (from, to) = (run.offset.abs_diff(start), run.offset.abs_diff(start) + run.len);
        for (index, bytes) in covered.iter_mut().enumerate().take(to.div_ceil(cell)).skip(from / cell) {
            *bytes = bytes.saturating_add(to.min((index + 1) * cell) - from.max(index * cell));
        }
    }
    let mark = |&bytes: &usize| {
        if bytes == 0 {
            '.'
        } else if bytes < cell {
            '+'
        } else {
            '#'
        }
    };
    let rows: Vec<String> = covered.chunks(PICTURE_COLUMNS).map(|row| row.iter().map(mark).collect()).collect();
    let (end, of) = (
        start as i128 + span.min(covered.len() * cell) as i128,
        if runs.len() < layout.runs() { " of the first runs" } else { "" },
    );
    format!("{}\nbytes {start}..{end}{of}, {cell} B a cell: # covered, + partly, . gap", rows.join("\n"))
}
