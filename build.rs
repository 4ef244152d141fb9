//! Finds the commit that is being built, for `zcoll::VERSION`.

use std::path::Path;
use std::process::Command;

fn git(arguments: &[&str]) -> Option<String> {
    // The checkout may belong to another user than the one who installs it. Without `.git`, any repository is another's.
    let mut command = Path::new(".git").exists().then(|| Command::new("git"))?;
    let output = command.args(["--git-dir", ".git"]).args(arguments).output().ok()?;
    String::from_utf8(output.stdout).ok().filter(|_| output.status.success())
}

fn from_checkout() -> Option<String> {
    let files = git(&["rev-parse", "--git-path", "HEAD", "--git-path", "logs/HEAD"])?;
    files.lines().filter(|file| Path::new(file).exists()).for_each(|file| println!("cargo::rerun-if-changed={file}"));
    git(&["rev-parse", "HEAD"])
}

/// `cargo package` writes the commit into the first of these files, and `git archive` into the second.
fn from_archive() -> Option<String> {
    let text = [".cargo_vcs_info.json", ".commit"].iter().find_map(|file| std::fs::read_to_string(file).ok())?;
    text.split(|it: char| !it.is_ascii_hexdigit()).find(|word| word.len() >= 40).map(str::to_owned)
}

fn main() {
    println!("cargo::rerun-if-env-changed=SOURCE_COMMIT");
    let commit = std::env::var("SOURCE_COMMIT").ok().or_else(from_checkout).or_else(from_archive);
    let commit = commit.as_deref().and_then(|commit| commit.get(..7)).unwrap_or("unknown commit");
    println!("cargo::rustc-env=BUILT_COMMIT={commit}");
}
