//! The `zcoll` command, as a user runs it.

mod files;
mod jobs;
mod plan;
mod status;

use std::process::Command;

use parking_lot::ReentrantMutex;

const ZCOLL: &str = env!("CARGO_BIN_EXE_zcoll");

struct Outcome {
    status: i32,
    out: String,
    err: String,
}

impl Outcome {
    #[track_caller]
    fn succeeds(self) -> String {
        assert_eq!(self.status, 0, "{}", self.err);
        self.out
    }

    #[track_caller]
    fn fails_with(self, words: &str) -> i32 {
        assert!(!matches!(self.status, 0 | 101 | 124) && self.err.contains(words), "{}: {}", self.status, self.err);
        self.status
    }
}

fn take_turn() -> impl Sized {
    static ONE_AT_A_TIME: ReentrantMutex<()> = ReentrantMutex::new(());
    ONE_AT_A_TIME.lock()
}

/// Runs a shell command in which `zcoll` is the one just built. Commands run one at a time, under a timeout.
fn shell(folder: &std::path::Path, command: &str) -> Outcome {
    let _turn = take_turn();
    let path = format!("{}:{}", ZCOLL.trim_end_matches("/zcoll"), std::env::var("PATH").unwrap());
    let output = Command::new("timeout")
        .args(["100", "bash", "-c", command])
        .current_dir(folder)
        .env("PATH", path)
        .env("HOME", folder)
        .output()
        .unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Outcome { status: output.status.code().unwrap_or(-1), out: text(&output.stdout), err: text(&output.stderr) }
}

fn run(command: &str) -> Outcome {
    shell(tempfile::tempdir().unwrap().path(), command)
}
