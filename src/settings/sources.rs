//! Where the values of settings come from.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::file::{self, Values};
use super::nearest;
use crate::error::Result;
use crate::libraries;

/// The site's file, within an installation's prefix.
const SITE_FILE: &str = "etc/zcoll.toml";

/// Module systems and build tools name their variables with these words, as in `ZCOLL_ROOT` and `ZCOLL_INCLUDE_DIR`.
const MODULE_WORDS: &str = "BASE BIN BINDIR CFLAGS CPPFLAGS DIR DIRS DOC ETC HOME INC INCDIR INCLUDE INCLUDEDIR INCLUDES INSTALL \
    LDFLAGS LIB LIBDIR LIBRARIES LIBRARY LIBS MAN MANPATH MODULE OPTS PATH PREFIX ROOT SHARE SRC VER VERSION";

/// The values of settings as text. Each of the first three fields outranks the next.
#[derive(Clone, Debug, Default)]
pub(super) struct Sources {
    /// From variables, and from the `with_` methods.
    pub given: BTreeMap<&'static str, String>,
    pub tuned: Values,
    site: Values,
    site_file: PathBuf,
    /// The `ZCOLL_*` variables that are no settings, in order.
    pub strays: Vec<String>,
}

/// The site's file of the prefix that holds this code. A program that has zcoll built in takes that of `ZCOLL_ROOT`.
pub(super) fn site_file() -> Option<PathBuf> {
    // A program in a folder of `/tmp` must not take settings from whoever makes `/tmp/etc`.
    let is_guarded = |prefix: &PathBuf| prefix.metadata().is_ok_and(|it| it.permissions().mode() & 0o1002 != 0o1002);
    let own = libraries::own_file().and_then(|file| Some(file.parent()?.parent()?.to_owned())).filter(is_guarded);
    let named = std::env::var_os("ZCOLL_ROOT").filter(|root| !root.is_empty()).map(PathBuf::from);
    own.into_iter().chain(named).map(|prefix| prefix.join(SITE_FILE)).find(|file| file.exists())
}

impl Sources {
    pub fn read(
        vars: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
        site_file: Option<PathBuf>,
    ) -> Result<Self> {
        let site = site_file.as_deref().map(file::read_site).transpose()?.unwrap_or_default();
        let mut all = Self { site, site_file: site_file.unwrap_or_default(), ..Self::default() };
        for (name, value) in vars {
            let (name, value) = (name.as_ref().to_ascii_uppercase(), value.as_ref().trim());
            let Some(words) = name.strip_prefix("ZCOLL_").filter(|_| !value.is_empty()) else { continue };
            match nearest(&name) {
                known if known == name => drop(all.given.insert(known, value.to_owned())),
                _ if words.split('_').all(|word| MODULE_WORDS.split(' ').any(|known| known == word)) => {}
                _ => all.strays.push(name),
            }
        }
        all.strays.sort();
        all.read_tuning().map(|()| all)
    }

    /// Reads the file that `ZCOLL_TUNING` names. The site's file names one from its own folder.
    pub fn read_tuning(&mut self) -> Result<()> {
        let folder = self.site_file.parent().filter(|_| !self.given.contains_key("ZCOLL_TUNING"));
        let named = self.find("ZCOLL_TUNING").filter(|path| !path.eq_ignore_ascii_case("auto"));
        let path = named.map(|path| folder.unwrap_or(Path::new("")).join(path));
        self.tuned = path.as_deref().map(file::read_tuning).transpose()?.unwrap_or_default();
        Ok(())
    }

    /// A setting's value, unless it has its default.
    pub fn find(&self, name: &str) -> Option<&str> {
        [&self.given, &self.tuned, &self.site].into_iter().find_map(|values| values.get(name)).map(String::as_str)
    }

    /// The file that gives a setting its value, if one does.
    pub fn file_of(&self, name: &str) -> Option<String> {
        match () {
            _ if self.given.contains_key(name) => None,
            _ if self.tuned.contains_key(name) => Some("the tuning file".into()),
            _ => self.site.contains_key(name).then(|| self.site_file.display().to_string()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Settings;

    #[test]
    fn a_variable_outranks_the_tuning_file_and_that_outranks_the_sites() -> Result<()> {
        let folder = tempfile::tempdir().unwrap();
        let site = folder.path().join("zcoll.toml");
        let text = "version = 1\ntuning = 'ours.toml'\nsegment = 1\nlocal_run = 2\nremote_run = 3\nstats = true\nZCOLL_TIMEOUT = 0.5";
        std::fs::write(&site, text).unwrap();
        std::fs::write(folder.path().join("ours.toml"), "version = 1\nsegment = 10\nlocal_run = 20").unwrap();
        let all = Settings::parse(Sources::read([("ZCOLL_SEGMENT", "100")], Some(site.clone()))?)?;
        assert_eq!((all.segment, all.local_run, all.remote_run, all.stats), (100, 20, 3, true));
        assert_eq!(all.timeout.map(|limit| limit.as_millis()), Some(500));
        let origin = |name| all.list().into_iter().find(|setting| setting.name == name).unwrap().origin;
        let origins = ["ZCOLL_SEGMENT", "ZCOLL_LOCAL_RUN", "ZCOLL_REMOTE_RUN", "ZCOLL_LOG"].map(origin);
        assert_eq!(origins, ["the environment", "the tuning file", site.to_str().unwrap(), "the default"]);

        for (line, words) in [("transprot = 'tcp'", "the nearest is `transport`"), ("segment = 0", "is `0` in /")] {
            std::fs::write(&site, format!("version = 1\n{line}")).unwrap();
            let error = Sources::read([("", "")], Some(site.clone())).and_then(Settings::parse).unwrap_err();
            assert!(error.to_string().contains(words), "{error}");
        }
        Ok(())
    }

    #[test]
    fn the_names_of_module_systems_are_not_taken_for_mistakes() {
        let names = ["ZCOLL_ROOT", "ZCOLL_DIR", "ZCOLL_VERSION", "ZCOLL_INCLUDE_DIR", "ZCOLL_PROT", "ZCOLL_UCC_LIB"];
        assert_eq!(Sources::read(names.map(|name| (name, "1")), None).unwrap().strays, names[4..]);
    }
}
