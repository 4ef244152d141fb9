//! The layouts to time: a file's, one from the command line, or the tour's.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use zcoll::{Datatype, Primitive};

use crate::args;

pub struct Named {
    pub name: String,
    pub datatype: Datatype,
    /// Whether the suites that sum take it.
    pub is_summed: bool,
}

impl Named {
    fn new(name: &str, datatype: Datatype) -> Self {
        let is_summed = matches!(datatype.uniform(), Some((Primitive::F32 | Primitive::F64, _)));
        Self { name: name.into(), datatype, is_summed }
    }
}

pub fn single(argument: &str) -> Result<Named> {
    Ok(Named::new("custom", args::layout(argument)?))
}

pub fn tour() -> Result<Vec<Named>> {
    let mut rng = fastrand::Rng::with_seed(1);
    let points: Vec<isize> = (0..40_000).filter(|_| rng.u8(..10) == 0).map(|point| 3 * point).collect();
    let written = [
        ("contiguous", "contiguous(131072,f64)"),
        ("long-rows", "vector(32,4096,8192,f64)"),
        ("every-other", "vector(32768,1,2,f64)"),
        ("grid-face", "subarray([130,130,130],[128,1,128],[1,1,1],c,f64)"),
        ("small-halo", "subarray([18,18],[16,1],[1,1],c,f64)"),
        ("transpose", "contiguous(256,resized(0,8,vector(256,1,256,f64)))"),
        ("records", "contiguous(8192,struct([1,1,1],[0,8,16],[i32,f64,u8]))"),
    ];
    let mut all =
        written.map(|(name, text)| Ok(Named::new(name, text.parse()?))).into_iter().collect::<Result<Vec<_>>>()?;
    all.push(Named::new("mesh-points", Datatype::of::<f32>().indexed_block(3, &points)?));
    Ok(all)
}

/// Blank lines, comments and a header are passed over.
pub fn read(path: &Path) -> Result<Vec<Named>> {
    let (text, mut all) = (args::read_text(path)?, Vec::new());
    for (index, line) in text.lines().enumerate() {
        let line = line.trim();
        if !line.is_empty() && !line.starts_with('#') {
            all.extend(row(line, all.is_empty()).with_context(|| format!("{}, line {}", path.display(), index + 1))?);
        }
    }
    ensure!(
        !all.is_empty(),
        "{} has no layouts; give a name, an element type and a layout on each line",
        path.display()
    );
    Ok(all)
}

fn row(line: &str, may_be_header: bool) -> Result<Option<Named>> {
    // An editor may have turned the tabs into spaces, and a spreadsheet quotes a field with commas.
    let has_tabs = line.contains('\t');
    let split = |text: &str| {
        let (field, rest) = text.trim().split_once(|c: char| c == '\t' || (!has_tabs && c.is_whitespace()))?;
        Some((field.trim().trim_matches('"').to_owned(), rest.trim().to_owned()))
    };
    let Some((name, (element, layout))) = split(line).and_then(|(name, rest)| Some((name, split(&rest)?))) else {
        bail!("expected a name, an element type (or -) and a layout, separated by tabs");
    };
    let datatype = match args::notation(layout.trim_matches('"')) {
        Err(_) if may_be_header && !layout.contains('(') && element != "-" && element.parse::<Datatype>().is_err() => {
            return Ok(None);
        }
        parsed => parsed?,
    };
    if element == "-" {
        return Ok(Some(Named { is_summed: false, ..Named::new(&name, datatype) }));
    }
    let stated = args::notation(&element).context("in the element type")?.uniform().map(|each| each.0);
    let is_so = datatype.size() == 0 || datatype.uniform().map(|each| each.0) == stated;
    ensure!(is_so, "the layout is not made of {element} alone; correct the element type, or write -");
    Ok(Some(Named::new(&name, datatype)))
}
