//! `zcoll manuals`, by which the installer gets the manual pages and the shells' completions.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap_complete::Shell;

#[derive(clap::Args)]
pub struct Args {
    /// The prefix's `share` folder
    share: PathBuf,
}

fn folder(path: PathBuf) -> Result<PathBuf> {
    std::fs::create_dir_all(&path).with_context(|| format!("cannot make {}", path.display())).map(|()| path)
}

pub fn main(args: &Args, command: clap::Command) -> Result<()> {
    let shells = [
        (Shell::Bash, "bash-completion/completions", "zcoll"),
        (Shell::Zsh, "zsh/site-functions", "_zcoll"),
        (Shell::Fish, "fish/vendor_completions.d", "zcoll.fish"),
    ];
    for (shell, place, name) in shells {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command.clone(), "zcoll", &mut script);
        std::fs::write(folder(args.share.join(place))?.join(name), script)?;
    }
    Ok(clap_mangen::generate_to(command.disable_help_subcommand(true), folder(args.share.join("man/man1"))?)?)
}
