//! `zcoll preload`: chooses among the installed libraries for MPI programs, and becomes the program.

mod program;

use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};

use self::program::Mpi;

#[derive(clap::Args)]
pub struct Args {
    /// The installed library to use, by the start of its name, such as `openmpi` or `mpich-4`. Without it, the program's MPI decides
    #[arg(long, value_name = "NAME")]
    mpi: Option<String>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// A library that `scripts/install` has built, as `libzcoll-NAME.so`.
struct Library {
    path: PathBuf,
    /// The MPI's family and version, such as `openmpi-4.1.4`.
    name: String,
}

impl Library {
    fn all_in(folder: &Path) -> Vec<Self> {
        let library = |path: PathBuf| {
            let name = path.file_name()?.to_str()?.strip_prefix("libzcoll-")?.strip_suffix(".so")?.to_owned();
            Some(Self { path, name })
        };
        let mut all = Vec::from_iter(folder.read_dir().into_iter().flatten().filter_map(|it| library(it.ok()?.path())));
        all.sort_by(|a, b| a.name.cmp(&b.name));
        all
    }

    /// Whether it was built for this very MPI. The installer lists the MPI's files beside the library.
    fn is_built_for(&self, mpi: &Path) -> bool {
        let files = std::fs::read_to_string(self.path.with_extension("built-for")).unwrap_or_default();
        files.lines().any(|file| Path::new(file) == mpi)
    }
}

/// The library that was built for the program's MPI, or else the oldest of its family, which asks the least of the MPI.
fn choose<'a>(args: &Args, all: &'a [Library]) -> Result<&'a Library, String> {
    let named = |start: &str| all.iter().find(|library| library.name.starts_with(start));
    if let Some(name) = &args.mpi {
        return named(&name.to_lowercase()).ok_or_else(|| format!("no library's name starts with `{name}`"));
    }
    let program = args.command[0].display();
    match (Mpi::of(&args.command), all) {
        (Some(Mpi { family, file }), _) => {
            let exact = file.as_ref().and_then(|file| all.iter().find(|library| library.is_built_for(file)));
            let place = file.map_or(String::new(), |file| format!(", {}", file.display()));
            exact
                .or_else(|| named(family))
                .ok_or_else(|| format!("no library fits the MPI of {program} ({family}{place})"))
        }
        (None, [only]) => Ok(only),
        (None, _) => Err(format!("{program} does not show which MPI it uses, so name one with --mpi")),
    }
}

/// A list from the environment with one more entry at its end, unless it has that already.
fn extended(variable: &str, entry: &OsStr) -> OsString {
    let Some(list) = std::env::var_os(variable).filter(|list| !list.is_empty()) else { return entry.into() };
    if std::env::split_paths(&list).any(|known| known == entry) { list } else { [&list, entry].join(OsStr::new(":")) }
}

pub fn main(args: &Args) -> Result<std::convert::Infallible> {
    let own = std::env::current_exe()?;
    let prefix = own.parent().and_then(Path::parent).context("the command is in no prefix's `bin`")?;
    let (folder, program) = (prefix.join("lib"), &args.command[0]);
    which::which(program)
        .with_context(|| format!("cannot run {}; give its path, or put it on PATH", program.display()))?;
    let all = Library::all_in(&folder);
    let library = choose(args, &all).map_err(|why| {
        let names = Vec::from_iter(all.iter().map(|library| library.name.as_str()));
        let names = if names.is_empty() { "none".into() } else { names.join(", ") };
        anyhow::anyhow!(
            "{why}. Of the libraries for MPI programs, {} has {names}. To build one, run \
             `scripts/install {} --mpicc WRAPPER` in zcoll's source, with that MPI's C compiler wrapper",
            folder.display(),
            prefix.display()
        )
    })?;
    let mut command = Command::new(program);
    // The loader splits LD_PRELOAD at spaces and colons, and LD_LIBRARY_PATH at colons alone.
    let entry = match folder.as_os_str().as_encoded_bytes() {
        path if path.contains(&b':') => {
            bail!("nothing can be preloaded from {}; move it to a path with no colon", folder.display())
        }
        path if path.contains(&b' ') => {
            command.env("LD_LIBRARY_PATH", extended("LD_LIBRARY_PATH", folder.as_os_str()));
            library.path.strip_prefix(&folder)?
        }
        _ => &library.path,
    };
    let failure = command.args(&args.command[1..]).env("LD_PRELOAD", extended("LD_PRELOAD", entry.as_os_str())).exec();
    Err(failure).with_context(|| format!("cannot run {}", program.display()))
}
