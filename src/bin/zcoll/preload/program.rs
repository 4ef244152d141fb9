//! Which MPI a program will use.

use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// The start of an MPI library's file name, and its family. A library that wraps another comes first.
const FAMILIES: [(&str, &str); 4] =
    [("libmpi_abi.so", "abi"), ("libmpi.so.40", "openmpi"), ("libmpich.so", "mpich"), ("libmpi.so.12", "mpich")];
/// A variable that an MPI's own launcher sets, and that MPI's family.
const LAUNCHERS: [(&str, &str); 2] = [("OMPI_COMM_WORLD_SIZE", "openmpi"), ("MPI_LOCALNRANKS", "mpich")];

/// mpi4py chooses its MPI as it is imported. This lists the files that it loads, and does not start MPI.
const ASK_MPI4PY: &str =
    "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; print(open('/proc/self/maps').read())";

pub struct Mpi {
    /// The start of the names of the libraries that fit it.
    pub family: &'static str,
    /// Its library, if that is known.
    pub file: Option<PathBuf>,
}

impl Mpi {
    /// It is that of the first word that names an MPI program, since `env`, `numactl` or a debugger may come before it.
    /// A shell script shows none, and is taken to use its launcher's.
    pub fn of(command: &[OsString]) -> Option<Self> {
        let of_launcher = || LAUNCHERS.iter().find(|launcher| std::env::var_os(launcher.0).is_some());
        let of_program = command.iter().find_map(|word| Self::of_program(&which::which(word).ok()?));
        of_program.or_else(|| Some(Self { family: of_launcher()?.1, file: None }))
    }

    fn of_program(program: &Path) -> Option<Self> {
        let listing = match python_of(program) {
            Some(python) => output(Command::new(python).args(["-c", ASK_MPI4PY])),
            None => output(Command::new("ldd").arg(program)),
        }?;
        // In both listings a line's path starts at its first slash, and `ldd` puts an address in brackets after it.
        let files = listing.lines().filter_map(|line| line[line.find('/')?..].split(" (0x").next().map(Path::new));
        FAMILIES.iter().find_map(|&(start, family)| {
            let file = files.clone().find(|file| has_name(file, start))?;
            Some(Self { family, file: file.canonicalize().ok() })
        })
    }
}

fn has_name(file: &Path, start: &str) -> bool {
    file.file_name().and_then(OsStr::to_str).is_some_and(|name| name.starts_with(start))
}

fn output(command: &mut Command) -> Option<String> {
    let output = command.env_remove("LD_PRELOAD").stdin(Stdio::null()).output().ok()?;
    Some(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// The program if it is Python, or else the Python that its first line names.
fn python_of(program: &Path) -> Option<PathBuf> {
    if has_name(program, "python") && program.extension().is_none_or(|extension| extension != "py") {
        return Some(program.into());
    }
    let mut start = Vec::new();
    std::fs::File::open(program).ok()?.take(256).read_to_end(&mut start).ok()?;
    let line = String::from_utf8_lossy(start.strip_prefix(b"#!")?).lines().next()?.to_owned();
    line.split_whitespace().map(PathBuf::from).find(|word| has_name(word, "python"))
}
