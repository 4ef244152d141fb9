//! The warning for a long wait, and the error for one that is too long. Each asks all ranks, and gives the verdict.
//!
//! The job gives one warning. A rank first shows that it wants to, and then asks. It leaves the warning to one that has
//! given it or has a lower rank, and waits for a higher one to make up its mind. Asking also tells the others not to try.

use std::time::Duration;

use super::watch::Watch;
use crate::engine::rank::Engine;
use crate::error::{Error, Result, warn};
use crate::status::answer::{Question, Warning};
use crate::status::clock;
use crate::status::directory::Directory;
use crate::status::survey::{Heard, Limits, Survey};
use crate::status::verdict::{Report, STUCK};
use crate::status::words::plain;

/// About so many ranks may ask at once.
const CROWD: usize = 8;

/// Words for some ranks of the job.
fn name_ranks(ranks: &[usize]) -> String {
    let shown: Vec<_> = ranks.iter().take(16).map(usize::to_string).collect();
    match ranks.len() {
        0 => "any other rank".into(),
        1 => format!("rank {} of the job", shown[0]),
        all if all == shown.len() => format!("ranks {} of the job", shown.join(", ")),
        all => format!("ranks {} and {} more of the job", shown.join(", "), all - shown.len()),
    }
}

impl Watch<'_> {
    /// Whether to ask now, after having put it off so many times. Each time twice as many ranks do.
    fn has_turn(&self, put_off: u32) -> bool {
        fastrand::usize(..self.group.engine.nodes.len()) < CROWD << put_off.min(32)
    }

    fn ask(&self, question: Question) -> (Directory, Vec<Heard>) {
        let mut survey = Survey::new(Directory::of(&self.group.engine.control));
        let size = survey.directory.ranks.len();
        self.with(|open| open.is_asking = true);
        let heard = if size > 1 { survey.ask(0..size, question, Limits::within_job()) } else { Vec::new() };
        self.with(|open| (open.is_asking, open.looked) = (false, clock::now()));
        crate::engine::progress::polling::excuse();
        (survey.directory, heard)
    }

    fn explain(&self, (directory, heard): (Directory, Vec<Heard>), waited: Duration) -> String {
        let (engine, report) = (&self.group.engine, Report::new(&directory, &heard));
        let wait = self.with(|open| open.describe(engine.rank, clock::now())).unwrap_or_default();
        let need =
            report.ranks.get(engine.rank).and_then(|own| own.needs.iter().find(|need| need.wait.since == wait.since));
        let known = need.filter(|_| wait.awaited.is_some() || wait.number.is_some()).map(|need| need.ranks.to_vec());
        let ranks = known
            .filter(|all| !all.is_empty())
            .unwrap_or_else(|| Vec::from_iter(wait.awaited.map(|rank| rank as usize)));
        let verdict =
            need.map(|_| report.verdict_for(&[engine.rank], STUCK.min(waited.as_secs_f64() / 2.0), Default::default()));
        let verdict =
            verdict.filter(|it| !it.holding_up.is_empty()).map(|it| format!("; {}", it.text)).unwrap_or_default();
        let (host, name) = (plain(&engine.control.host_of(engine.rank)), plain(&self.group.name()));
        format!(
            "{}, on {host} and communicator \"{name}\"{verdict}",
            engine.describe_wait(&wait.detail, &ranks, waited)
        )
    }

    /// Gives the job's warning, or leaves it to another rank. Returns `false` if that has yet to be settled.
    pub(in crate::engine) fn warn(&self, waited: Duration, limit: &str, put_off: u32) -> bool {
        let (engine, own) = (&self.group.engine, self.with(|open| (open.since, open.warning)));
        let Some((since, mine)) = own else { return false };
        if mine == Warning::None && engine.health.waits.lock().surveyed > since {
            return true;
        } else if !self.has_turn(put_off) {
            return false;
        }
        self.with(|open| open.warning = Warning::Wanted);
        let asked = self.ask(Question::Warning);
        let all = asked
            .1
            .iter()
            .enumerate()
            .flat_map(|(rank, said)| said.answer().into_iter().flat_map(|it| &it.waits).map(move |it| (rank, it)));
        let mut rivals = all
            .filter(|(rank, it)| it.warning != Warning::None && (*rank, it.since) != (engine.rank, since))
            .peekable();
        let is_alone = rivals.peek().is_none();
        let gives_way =
            rivals.any(|(rank, it)| it.warning == Warning::Given || (rank, it.since) < (engine.rank, since));
        if is_alone || gives_way {
            self.with(|open| open.warning = if is_alone { Warning::Given } else { Warning::None });
        }
        if is_alone {
            engine.report_wait(&self.explain(asked, waited), false, limit).ok();
        }
        is_alone || gives_way
    }

    /// The error, unless it is other ranks' turn to ask. Theirs will fail the communicator too.
    pub(in crate::engine) fn time_out(&self, waited: Duration, limit: &str, put_off: u32) -> Result<()> {
        if !self.has_turn(put_off) {
            return Ok(());
        }
        self.group.engine.report_wait(&self.explain(self.ask(Question::State), waited), true, limit)
    }
}

impl Engine {
    pub(in crate::engine) fn describe_wait(&self, call: &str, ranks: &[usize], waited: Duration) -> String {
        format!(
            "rank {} has waited {} in {call} for {}",
            self.rank,
            humantime::format_duration(waited),
            name_ranks(ranks)
        )
    }

    /// Gives the warning for a long wait, or the error.
    pub(in crate::engine) fn report_wait(&self, text: &str, is_timeout: bool, limit: &str) -> Result<()> {
        if is_timeout {
            return Err(Error::Timeout(format!("{text}; see what they are doing, or raise {limit}")));
        }
        warn(format_args!(
            "{text}; the rank goes on waiting, and {limit} can make this an error. `zcoll status` tells more"
        ));
        Ok(())
    }
}
