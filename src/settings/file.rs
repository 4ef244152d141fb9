//! The file that `zcoll tune` writes, and the site's: TOML with a version, and settings by their names in lower case.

use std::collections::BTreeMap;
use std::path::Path;

use toml::de::{DeTable, DeValue};

use super::nearest;
use crate::error::{Error, Result, refuse};

const VERSION: &str = "1";
/// A file is some tens of lines, so a long one is another file.
const LONGEST: u64 = 1 << 16;

/// The settings that a tuning file may give.
const TUNABLE: [&str; 13] = [
    "ZCOLL_DELAY",
    "ZCOLL_GAP",
    "ZCOLL_RATE",
    "ZCOLL_LOCAL_RUN",
    "ZCOLL_REMOTE_RUN",
    "ZCOLL_REGISTER_MIN",
    "ZCOLL_EAGER_LIMIT",
    "ZCOLL_SEGMENT",
    "ZCOLL_NODE_SEGMENT",
    "ZCOLL_SWITCH_NODES",
    "ZCOLL_ALLREDUCE_SWITCHES",
    "ZCOLL_BCAST_SWITCHES",
    "ZCOLL_ALLGATHER_SWITCHES",
];

/// Each setting in a file, with its value as text.
pub(super) type Values = BTreeMap<&'static str, String>;

pub(super) fn read_tuning(path: &Path) -> Result<Values> {
    let tunable = |values: Values| match values.keys().find(|name| !TUNABLE.contains(name)) {
        Some(name) => refuse!(Setting, "`{}` is not a tunable setting", key_of(name)),
        None => Ok(values),
    };
    let refusal =
        |why| Error::Setting(format!("ZCOLL_TUNING names {}: {why}; make it with `zcoll tune`", path.display()));
    read(path).and_then(tunable).map_err(refusal)
}

pub(super) fn read_site(path: &Path) -> Result<Values> {
    let refusal =
        |why| Error::Setting(format!("the site's defaults, {}: {why}; have that file mended", path.display()));
    read(path).map_err(refusal)
}

fn key_of(name: &str) -> String {
    name["ZCOLL_".len()..].to_ascii_lowercase()
}

fn read(path: &Path) -> Result<Values> {
    let text = std::fs::File::open(path).and_then(|file| std::io::read_to_string(std::io::Read::take(file, LONGEST)));
    let text = text.map_err(|cause| Error::Setting(cause.to_string()))?;
    if text.len() as u64 == LONGEST {
        refuse!(Setting, "it is not under {LONGEST} bytes");
    }
    let table = DeTable::parse(&text).map_err(|fault| Error::Setting(fault.to_string().trim_end().into()))?;
    let entries = || table.get_ref().iter().map(|(key, value)| (key.get_ref(), as_text(value.get_ref())));
    match entries().find(|entry| entry.0 == "version").and_then(|entry| entry.1) {
        Some(version) if version == VERSION => {}
        Some(version) => refuse!(Setting, "it is of version {version}, and this zcoll reads {VERSION}"),
        None => refuse!(Setting, "it has no version, so start it with `version = {VERSION}`"),
    }
    let setting = |(key, value): (&std::borrow::Cow<str>, Option<String>)| {
        let name = format!("ZCOLL_{}", key.to_ascii_uppercase().trim_start_matches("ZCOLL_"));
        match (nearest(&name), value) {
            (known, _) if known != name => {
                refuse!(Setting, "`{key}` is not a setting, and the nearest is `{}`", key_of(known))
            }
            (_, None) => refuse!(Setting, "`{key}` has to be a text, a number or a list"),
            (known, Some(value)) => Ok((known, value)),
        }
    };
    entries().filter(|entry| entry.0 != "version").map(setting).collect()
}

fn as_text(value: &DeValue) -> Option<String> {
    match value {
        DeValue::String(text) => Some(text.to_string()),
        DeValue::Integer(number) => Some(u64::from_str_radix(number.as_str(), number.radix()).ok()?.to_string()),
        DeValue::Float(number) => Some(number.as_str().to_owned()),
        DeValue::Boolean(is_on) => Some(if *is_on { "on" } else { "off" }.to_owned()),
        DeValue::Array(items) => {
            Some(items.iter().map(|item| as_text(item.get_ref())).collect::<Option<Vec<_>>>()?.join(","))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use crate::Settings;

    fn with_file(text: &str, vars: &[(&str, &str)]) -> crate::Result<Settings> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        Settings::from_vars(vars.iter().copied().chain([("ZCOLL_TUNING", file.path().to_str().unwrap())]))
    }

    /// Every later version has to read it.
    const VERSION_1: &str =
        "version = 1\nlocal_run = 4096\nsegment = \"256KiB\"\nswitch_nodes = 4\nbcast_switches = [16384, \"never\"]\n";

    #[test]
    fn a_file_gives_defaults_that_variables_override() {
        let settings = with_file(VERSION_1, &[("ZCOLL_LOCAL_RUN", "1k")]).unwrap();
        assert_eq!(
            (settings.local_run, settings.segment, settings.bcast_switches),
            (1024, 256 << 10, Some([16384, usize::MAX]))
        );
        let resaved = format!("\u{feff}# mine\r\n{}", VERSION_1.replace('\n', "\r\n"));
        assert_eq!(with_file(&resaved, &[]).unwrap().shared(), settings.shared());
        assert_ne!(with_file(&VERSION_1.replace("4096", "2048"), &[]).unwrap().shared()[0], settings.shared()[0]);
    }

    #[test]
    fn a_bad_file_is_refused_with_the_cause() {
        let faults = [
            ("version = 2", "of version 2"),
            ("", "no version"),
            ("version = 1\nlog = 3", "`log` is not"),
            ("version", "line 1"),
        ];
        for (text, words) in
            faults.into_iter().chain([("version = 1\nsegment = 0", "ZCOLL_SEGMENT is `0` in the tuning file")])
        {
            let error = with_file(text, &[]).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    }
}
