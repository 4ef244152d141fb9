//! Arguments that several subcommands take.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use zcoll::Datatype;

/// How much of a long line is shown on each side of a fault.
const CONTEXT: usize = 40;

/// A whole number, with `_` allowed between its digits.
pub fn number(text: &str) -> Result<usize> {
    text.trim().replace('_', "").parse().map_err(|_| anyhow!("expected a whole number, 0 or more"))
}

/// A number of bytes, such as `4096` or `4KiB`.
pub fn bytes(text: &str) -> Result<usize> {
    let size = parse_size::Config::new().with_binary().parse_size(text.trim());
    Ok(size.map_err(|_| anyhow!("expected a number of bytes, 0 or more, such as 4096 or 4KiB"))? as usize)
}

pub fn read_text(path: &Path) -> Result<String> {
    let text =
        std::fs::read_to_string(path).with_context(|| format!("cannot read {} as UTF-8 text", path.display()))?;
    Ok(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text))
}

/// A layout in the notation, or `@FILE` for the one in a file.
pub fn layout(argument: &str) -> Result<Datatype> {
    match argument.strip_prefix('@') {
        Some(path) => notation(&read_text(path.as_ref())?).with_context(|| format!("in {path}")),
        None => notation(argument),
    }
}

/// Parses a layout. An error shows the line with a mark under the fault.
pub fn notation(text: &str) -> Result<Datatype> {
    text.parse().map_err(|error| match &error {
        zcoll::Error::Notation { line, column, .. } => {
            let skipped = (column - 1).saturating_sub(CONTEXT);
            let shown = text.split('\n').nth(line - 1).unwrap_or_default().chars().skip(skipped).take(2 * CONTEXT);
            let shown: String = shown.map(|c| if c.is_control() { ' ' } else { c }).collect();
            anyhow!("{error}\n  {shown}\n  {:>width$}", '^', width = column - skipped)
        }
        _ => error.into(),
    })
}

/// A file for the results of a long run. If it cannot be written that shows before the run, and an old one is kept until after it.
pub struct Output<'a>(&'a Path);

impl<'a> Output<'a> {
    pub fn reserve(path: &'a Path) -> Result<Self> {
        std::fs::File::options()
            .append(true)
            .create(true)
            .open(path)
            .with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self(path))
    }

    pub fn write(&self, text: &str) -> Result<()> {
        std::fs::write(self.0, text).with_context(|| format!("cannot write {}", self.0.display()))
    }
}
