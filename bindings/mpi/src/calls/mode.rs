//! What `ZCOLL_MPI` and `ZCOLL_STATS` ask for.

use std::sync::LazyLock;

use zcoll::{Settings, Transport};

use super::call::{Form, Kind};
use super::reason::Reason;
use crate::say::say;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    On,
    Off,
    Profile,
    Verify,
}

/// The bit for all of point-to-point, among those for the kinds of call.
const MESSAGES: u32 = 1 << 31;

pub struct Setup {
    pub mode: Mode,
    /// A bit for each kind of call to take.
    pub kinds: u32,
    pub keeps_stats: bool,
    pub has_progress: bool,
    /// `None` if a setting is bad. The rank then tells the others, and all stand aside.
    pub settings: Option<Settings>,
}

pub static SETUP: LazyLock<Setup> = LazyLock::new(|| {
    let read = Settings::from_env().map_err(|error| error.to_string()).and_then(|all| Ok((parse(all.mpi())?, all)));
    match read.inspect_err(|error| say(format_args!("{error}; every call goes to the host MPI"))) {
        Ok(((mode, kinds), all)) => Setup {
            mode,
            kinds,
            keeps_stats: all.stats() || matches!(mode, Mode::Profile | Mode::Verify),
            has_progress: all.progress(),
            settings: Some(if all.transport() == Transport::Tcp { all } else { all.without_tcp() }),
        },
        Err(_) => Setup { mode: Mode::On, kinds: !0, keeps_stats: false, has_progress: true, settings: None },
    }
});

fn parse(text: &str) -> Result<(Mode, u32), String> {
    let (mut mode, mut kinds) = (Mode::On, 0);
    for word in text.to_ascii_lowercase().split([',', ' ', ':', ';']).filter(|word| !word.is_empty()) {
        let forms = [Form::Blocking, Form::Started, Form::Persistent];
        let is_named = |kind: &&Kind| forms.iter().any(|&form| kind.name_as(form) == word.trim_start_matches("mpi_"));
        match (word, Kind::ALL.iter().find(is_named)) {
            (_, Some(&kind)) => kinds |= 1 << kind as u32,
            ("on" | "1" | "true" | "yes", _) => mode = Mode::On,
            ("off" | "0" | "false" | "no", _) => mode = Mode::Off,
            ("collectives", _) => kinds |= !MESSAGES,
            ("profile", _) => mode = Mode::Profile,
            ("verify", _) => mode = Mode::Verify,
            _ => {
                let names = Kind::ALL.iter().map(|kind| kind.name()).collect::<Vec<_>>().join(", ");
                return Err(format!(
                    "ZCOLL_MPI has `{word}`, but takes on, off, profile or verify, and collectives or any of {names}"
                ));
            }
        }
    }
    Ok((
        mode,
        if mode == Mode::Off {
            0
        } else if kinds == 0 {
            !0
        } else {
            kinds
        },
    ))
}

impl Setup {
    #[inline]
    pub fn admits(&self, kind: Kind) -> Result<(), Reason> {
        self.admits_any(1 << kind as u32)
    }

    pub fn admits_messages(&self) -> Result<(), Reason> {
        self.admits_any(MESSAGES)
    }

    #[inline]
    fn admits_any(&self, kinds: u32) -> Result<(), Reason> {
        match self.kinds & kinds {
            0 => Err(if self.mode == Mode::Off { Reason::Off } else { Reason::NotListed }),
            _ => Ok(()),
        }
    }
}
