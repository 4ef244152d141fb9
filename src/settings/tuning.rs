//! The file that `zcoll tune` writes: TOML with a version, and settings by their names in lower case.

use toml::de::{DeTable, DeValue};

use crate::error::{Error, Result, refuse};

const VERSION: &str = "1";
/// A file is some ten lines, so a long one is another file.
const LONGEST: u64 = 1 << 16;

/// The settings that a file may give.
pub(super) const TUNABLE: [&str; 13] = [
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

/// Each setting in the file with its value as text, in the order of their names.
pub(super) fn read(path: &str) -> Result<Vec<(&'static str, String)>> {
    let text = std::fs::File::open(path).and_then(|file| std::io::read_to_string(std::io::Read::take(file, LONGEST)));
    let parsed = text.map_err(|cause| Error::Setting(cause.to_string())).and_then(|text| parse(&text));
    parsed.map_err(|why| Error::Setting(format!("ZCOLL_TUNING names {path}: {why}; make it with `zcoll tune`")))
}

fn parse(text: &str) -> Result<Vec<(&'static str, String)>> {
    if text.len() as u64 == LONGEST {
        refuse!(Setting, "it is not under {LONGEST} bytes");
    }
    let table = DeTable::parse(text).map_err(|fault| Error::Setting(fault.to_string().trim_end().into()))?;
    let entries = || table.get_ref().iter().map(|(key, value)| (key.get_ref(), as_text(value.get_ref())));
    match entries().find(|entry| entry.0 == "version").and_then(|entry| entry.1) {
        Some(version) if version == VERSION => {}
        Some(version) => refuse!(Setting, "it is of version {version}, and this zcoll reads {VERSION}"),
        None => refuse!(Setting, "it has no version"),
    }
    let setting = |(key, value): (&std::borrow::Cow<str>, Option<String>)| {
        let name = TUNABLE.into_iter().find(|name| name["ZCOLL_".len()..].eq_ignore_ascii_case(key));
        name.zip(value)
            .ok_or_else(|| Error::Setting(format!("`{key}` is not a tunable setting with a number or a size")))
    };
    let mut all = entries().filter(|entry| entry.0 != "version").map(setting).collect::<Result<Vec<_>>>()?;
    all.sort();
    Ok(all)
}

fn as_text(value: &DeValue) -> Option<String> {
    match value {
        DeValue::String(text) => Some(text.to_string()),
        DeValue::Integer(number) => Some(u64::from_str_radix(number.as_str(), number.radix()).ok()?.to_string()),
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
