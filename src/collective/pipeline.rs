//! Runs any route, a segment at a time.

use futures_lite::future::zip;

use super::algorithm::shared::{Progress, single_round, streams};
use super::medium::{Network, Runner, Shared};
use super::outline::Outline;
use super::route::{Method, Route, Stage};
use super::table::{self, OnBoard};
use super::topology::Topology;
use crate::error::Result;

#[derive(Clone, Copy)]
pub(super) struct Pipeline<'a> {
    pub route: &'a Route,
    pub call: &'a Outline<'a>,
    pub topology: &'a Topology,
}

impl Pipeline<'_> {
    /// Goes as far as it can with no wait and no future, and returns how far that is unless the call has finished.
    ///
    /// It gets anywhere only if all ranks are on one board, and the algorithm's first round is a plain function. The route
    /// then has one stage, whose work is quicker to make than to look up.
    #[inline(always)]
    pub fn attempt(call: &Outline, topology: &Topology, board: &mut impl Shared) -> Result<Option<Progress>> {
        let Some(team) = topology.near().only_board() else { return Ok(Some(Progress::Nothing)) };
        let work = &table::on_one_board(call, team);
        board.enter(work)?;
        match OnBoard::choose(work) {
            OnBoard::SingleRound => single_round::attempt(board, work, Progress::Nothing),
            OnBoard::Streams => streams::attempt(board, work, Progress::Nothing),
            _ => Ok(Some(Progress::Nothing)),
        }
    }

    /// Goes on from where an [`attempt`](Self::attempt) has got. An error has failed the communicator by the time that it
    /// is returned.
    pub async fn run(self, board: &mut impl Shared, network: &mut impl Network, progress: Progress) -> Result<()> {
        if let Some(across) = &self.route.across {
            return self.overlapped(across.clone(), board, network).await;
        }
        for segment in 0..self.route.segments.count() {
            if board.is_flowing() {
                self.load(segment, board).await?;
            }
            for stage in &self.route.stages {
                match stage.method {
                    Method::OnNetwork(..) => self.between_nodes(stage, segment, network).await?,
                    _ => self.on_node(stage, segment, board, progress).await?,
                }
            }
            self.settle(segment, board)?;
        }
        Ok(())
    }

    /// Waits until a GPU has loaded a segment, unless the one stage of the call waits for each chunk by itself.
    async fn load(self, segment: usize, board: &mut impl Shared) -> Result<()> {
        use OnBoard::{FanOut, ReadAll, Shares};
        if self.route.is_one_stage()
            && matches!(self.route.stages[0].method, Method::OnBoard(FanOut | ReadAll | Shares))
        {
            return Ok(());
        }
        board.load_up_to(self.route.end_of(segment).unwrap_or(self.call.input.data.len)).await.map(drop)
    }

    /// Lets a GPU store a segment that has been through its last stage.
    #[inline]
    fn settle(self, segment: usize, board: &mut impl Shared) -> Result<()> {
        let end = board.is_flowing().then(|| self.route.end_of(segment)).flatten();
        end.map_or(Ok(()), |end| board.settle_up_to(end))
    }

    /// While the leaders work on one segment, each node brings in the next and hands out the last.
    async fn overlapped(
        self,
        across: std::ops::Range<usize>,
        board: &mut impl Shared,
        network: &mut impl Network,
    ) -> Result<()> {
        let (stages, segments) = (&self.route.stages, self.route.segments);
        for turn in 0..segments.count() + 2 {
            let segment = |lag| segments.lagging(turn, lag).map(|(index, _)| index);
            board.overlap(!across.is_empty());
            let between = async {
                let Some(segment) = segment(1) else { return Ok(()) };
                for stage in &stages[across.clone()] {
                    self.between_nodes(stage, segment, network).await?;
                }
                Ok(())
            };
            let within = async {
                if let Some(next) = segment(0).filter(|_| board.is_flowing()) {
                    self.load(next, board).await?;
                }
                for (stages, segment) in [(&stages[..across.start], segment(0)), (&stages[across.end..], segment(2))] {
                    let Some(segment) = segment else { continue };
                    for stage in stages {
                        self.on_node(stage, segment, board, Progress::Nothing).await?;
                    }
                }
                segment(2).map_or(Ok(()), |last| self.settle(last, board))
            };
            // The first to fail has failed the communicator, which ends the other.
            let (between, within): (Result<()>, Result<()>) = zip(between, within).await;
            board.overlap(false);
            between.and(within)?;
        }
        Ok(())
    }

    async fn on_node(self, stage: &Stage, segment: usize, board: &mut impl Shared, progress: Progress) -> Result<()> {
        let work = &self.route.work(stage, segment, self.call, self.topology);
        let outcome = match stage.method {
            Method::OnBoard(algorithm) => match board.enter(work) {
                Ok(()) if matches!(progress, Progress::Nothing) => algorithm.run(board, work).await,
                Ok(()) if algorithm == OnBoard::Streams => streams::resume(board, work, Some(progress)).await,
                Ok(()) => single_round::resume(board, work, Some(progress)).await,
                failed => failed,
            },
            Method::Local(local) => local.run(board, work, self.topology),
            Method::OnNetwork(..) => unreachable!("the stages between nodes follow each other"),
        };
        match outcome {
            Ok(()) => Ok(()),
            Err(error) => Err(board.fail(error).await),
        }
    }

    async fn between_nodes(self, stage: &Stage, segment: usize, network: &mut impl Network) -> Result<()> {
        let Method::OnNetwork(algorithm, is_offloaded) = stage.method else {
            unreachable!("only the network's stages overlap")
        };
        let work = &self.route.work(stage, segment, self.call, self.topology);
        if network.enter(work, is_offloaded).await? {
            return Ok(());
        }
        algorithm.run(&mut Runner { network, work, pattern: stage.pattern }, work).await
    }
}
