//! The secret by which a user's ranks know each other, where no launcher can pass one.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::net;
use crate::error::{Result, refuse};
use crate::settings::Settings;

const FILE: &str = ".zcoll-job-key";
const LONGEST: u64 = 4096;

/// What to do about ranks that hold different secrets.
pub(super) const CURE: &str = "if the hosts do not share a home folder, copy ~/.zcoll-job-key from one to the others, \
    or set ZCOLL_JOB_KEY to the same secret on every rank";

/// `ZCOLL_JOB_KEY`, or else the text of a file in the user's home.
pub(super) fn find(settings: &Settings) -> Result<String> {
    if let Some(given) = &settings.job_key {
        return Ok(given.clone());
    }
    let Some(home) = std::env::home_dir() else {
        refuse!(Startup, "there is no home folder for the job's key; set ZCOLL_JOB_KEY to a secret on every rank");
    };
    let (path, fresh) = (home.join(FILE), hex::encode(net::random::<[u8; 32]>()?));
    let found = match read(&path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => create(&home, &fresh).and_then(|()| read(&path)),
        found => found,
    };
    found.or_else(|cause| {
        let path = path.display();
        refuse!(Startup, "cannot use {path} as the job's key: {cause}; or set ZCOLL_JOB_KEY to a secret on every rank")
    })
}

/// The file appears whole, and of ranks that make it at once, one wins.
fn create(home: &Path, secret: &str) -> io::Result<()> {
    let mut file = tempfile::Builder::new().prefix(FILE).tempfile_in(home)?;
    writeln!(file, "{secret}").and_then(|()| file.as_file().sync_all())?;
    match file.persist_noclobber(home.join(FILE)) {
        Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => Err(failure.error),
        _ => Ok(()),
    }
}

fn read(path: &Path) -> io::Result<String> {
    let (file, mut text) = (File::open(path)?, String::new());
    let facts = file.metadata()?;
    if facts.mode() & 0o077 != 0 || facts.uid() != nix::unistd::geteuid().as_raw() {
        return Err(io::Error::other(
            "other users can read or change it, so delete it, or make it yours with mode 600",
        ));
    }
    file.take(LONGEST).read_to_string(&mut text)?;
    match text.trim_start_matches('\u{feff}').trim() {
        "" => Err(io::Error::other("it is empty, so delete it")),
        secret => Ok(secret.to_owned()),
    }
}
