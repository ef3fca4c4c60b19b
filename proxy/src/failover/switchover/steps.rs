//! The order of a switchover's steps, as two state machines that do no I/O.
//!
//! Each machine is given the result of one step and returns the next. The driver runs [`DriverSteps`], and a proxy
//! that has lost its driver runs [`TakeoverSteps`]. The simulation runs both against its model of Redis.
//!
//! A proxy's three timeouts add up, so that it holds its clients for at most 8 s after the driver's last request. If
//! the driver dies while no proxy runs, Sentinel takes about 30 s to notice the change, and then fails over.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::outcome::Outcome;
use super::preflight::MAX_LAG;
use crate::failover::announce::AnnounceResult;

const ATTEMPTS: u32 = 5;
const RETRY_DELAY: Duration = Duration::from_millis(400);
/// The target has this long to catch up with the paused master. Otherwise clients are released until the next attempt.
pub const CATCH_UP_TIMEOUT: Duration = Duration::from_millis(120);
/// The last attempt waits longer, but a pause also stalls Sentinel's pings, so it never takes half of down-after.
const LAST_CATCH_UP_TIMEOUT: Duration = Duration::from_secs(1);
/// The two servers have this long to agree on the change, once the target has caught up.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_millis(500);
/// After this time the driver leaves it to the proxies to find out the outcome.
pub const RESOLVE_TIMEOUT: Duration = Duration::from_secs(5);
/// This limits work that helps, but that held clients should not wait long for.
pub const OPTIONAL_WORK_TIMEOUT: Duration = Duration::from_millis(100);
/// Each request to move gives the proxies this long for the clients that must arrive first. Nobody releases clients
/// any sooner without the proxies' word, so a proxy can tell by its own clock whether it was in time.
pub const MOVE_TIMEOUT: Duration = Duration::from_secs(1);
/// A proxy takes over from a driver that has made no new request for this long.
pub const DRIVER_TIMEOUT: Duration = Duration::from_secs(3);
const TAKEOVER_RESOLVE_TIMEOUT: Duration = Duration::from_secs(2);
const TAKEOVER_FINISH_TIMEOUT: Duration = Duration::from_secs(3);
/// A server that hangs is watched for this long, in case it goes on with the switchover when it wakes.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(120);
const CLEANUP_RETRY_DELAY: Duration = Duration::from_millis(100);

const RESOLVE: FinishStep = FinishStep::Resolve { abort_after: HANDSHAKE_TIMEOUT };
const REPOINT_QUICKLY: FinishStep =
    FinishStep::Repoint { outcome: Outcome::Switched, limit: OPTIONAL_WORK_TIMEOUT, force: false };

/// A step that needs only the servers, so that the driver and any proxy can take it. Each is safe to repeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishStep {
    /// Find out the outcome. A FAILOVER command that is still running after that time is aborted.
    Resolve {
        abort_after: Duration,
    },
    /// Point the other replicas at the server that has the role after that outcome.
    Repoint {
        outcome: Outcome,
        limit: Duration,
        force: bool,
    },
    /// Tell the Sentinels who is master after that outcome.
    Announce(Outcome),
    CloseOldClients,
    SaveRoles,
    Sleep(Duration),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DriverStep {
    /// Wake the proxies, and let them connect to the target. No client is held yet.
    Prepare,
    /// Have the proxies hold their clients between commands.
    Hold {
        is_last: bool,
    },
    /// Send the FAILOVER command.
    Failover {
        catch_up: Duration,
    },
    /// Let the clients go on with the old master, because of that blocker.
    Resume(String),
    ReportPromotion,
    /// Have the proxies move the subscribers and blocked clients, which must arrive first.
    MoveClients,
    /// Release the clients and tell the Sentinels, both at once.
    ReleaseAndAnnounce,
    /// Close the coordination channel, so that the proxies take over.
    Leave,
    Finish(FinishStep),
    /// This is the last step.
    Return(Result<(), DriverFailure>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DriverFailure {
    /// The master never gave the role up, for that reason.
    Unchanged(String),
    /// The outcome was another than `Switched`, or could not be learned.
    Interrupted(Option<Outcome>),
    /// The target is master, but the Sentinels do not name it.
    NotAnnounced(AnnounceResult),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TakeoverStep {
    /// Close the driver's connection. A driver that was only frozen must not send FAILOVER after clients are released.
    DisconnectDriver,
    ReportInterruption(Option<Outcome>),
    /// Move the clients that must arrive first, and give the other proxies until then to do the same.
    MoveClients {
        until: Instant,
    },
    /// Wait until this proxy's own master selection names the master of that outcome.
    AwaitRoutes(Outcome),
    /// Only [`FinishStep`]s follow this one, and they run in the background.
    ReleaseClients,
    Finish(FinishStep),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StepResult {
    Done,
    /// Another attempt may get past that blocker.
    Blocked(String),
    /// No other attempt would get past that blocker.
    Failed(String),
    Resolved(Outcome),
    Announced(AnnounceResult),
    TimedOut,
}

/// The driver's steps. It begins with `Prepare` and the first attempt, which is `Hold`, `Failover` and `Resolve`.
///
/// | Stage | Result | Next steps | Next stage |
/// |---|---|---|---|
/// | `Attempting` | `Blocked`, `Unchanged` | `Resume`, `Sleep`, another attempt | `Attempting` |
/// | `Attempting` | `Failed`, or the above in the last attempt | `Resolve` | `Abandoning` |
/// | `Attempting`, `Abandoning` | `Switched` | `Repoint`, `MoveClients`, `ReleaseAndAnnounce`, `Resolve` | `Confirming` |
/// | `Confirming` | The Sentinels do not agree | Failure | `Ending` |
/// | `Confirming` | `Switched` | `CloseOldClients`, `Repoint`, `SaveRoles`, success | `Ending` |
/// | Any | Another outcome, `TimedOut` | `Announce`, `Leave`, `Repoint`, `SaveRoles`, as far as needed; failure | `Ending` |
pub struct DriverSteps {
    stage: DriverStage,
    queue: VecDeque<DriverStep>,
    attempt: u32,
    last_catch_up: Duration,
    blocker: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum DriverStage {
    Attempting,
    Abandoning,
    Confirming,
    Ending,
}

impl DriverSteps {
    /// `down_after` is the shortest of the Sentinels' settings, if there are Sentinels.
    pub fn new(down_after: Option<Duration>) -> Self {
        let mut steps = Self {
            stage: DriverStage::Attempting,
            queue: [DriverStep::Prepare].into(),
            attempt: 0,
            last_catch_up: LAST_CATCH_UP_TIMEOUT.min(down_after.unwrap_or(Duration::MAX) / 2),
            blocker: "the target did not take over".into(),
        };
        steps.queue_attempt();
        steps
    }

    /// Takes the result of the previous step, which is `Done` at first. A [`FinishStep::Resolve`] has
    /// [`RESOLVE_TIMEOUT`].
    pub fn next(&mut self, result: StepResult) -> DriverStep {
        use DriverStage::*;
        use DriverStep::*;
        match (self.stage, result) {
            (Ending, _) | (_, StepResult::Done | StepResult::Announced(AnnounceResult::Agreed(_))) => {}
            (_, StepResult::Blocked(blocker)) => self.retry(blocker),
            (_, StepResult::Failed(blocker)) => self.abandon(blocker),
            (Attempting, StepResult::Resolved(Outcome::Unchanged)) => {
                self.retry("the target did not catch up, or would not take over".into());
            }
            (Attempting | Abandoning, StepResult::Resolved(Outcome::Switched)) => {
                // Sentinel is told only after the move, so that clients who ask it cannot publish before the
                // subscribers are there. The outcome is checked again because the target may have died since.
                let (repoint, resolve) = (Finish(REPOINT_QUICKLY), Finish(RESOLVE));
                self.enter(Confirming, [ReportPromotion, repoint, MoveClients, ReleaseAndAnnounce, resolve]);
            }
            (Confirming, StepResult::Resolved(Outcome::Switched)) => {
                let steps =
                    [FinishStep::CloseOldClients, repoint_all(Outcome::Switched), FinishStep::SaveRoles];
                self.enter(Ending, steps.map(Finish).into_iter().chain([Return(Ok(()))]));
            }
            (_, StepResult::Announced(result)) => {
                self.enter(Ending, [Return(Err(DriverFailure::NotAnnounced(result)))]);
            }
            (_, StepResult::Resolved(outcome)) => self.give_up(Some(outcome)),
            (_, StepResult::TimedOut) => self.give_up(None),
        }
        self.queue.pop_front().unwrap_or(Return(Err(DriverFailure::Interrupted(None))))
    }

    fn enter(&mut self, stage: DriverStage, steps: impl IntoIterator<Item = DriverStep>) {
        (self.stage, self.queue) = (stage, steps.into_iter().collect());
    }

    fn queue_attempt(&mut self) {
        self.attempt += 1;
        let is_last = self.attempt == ATTEMPTS;
        let catch_up = if is_last { self.last_catch_up } else { CATCH_UP_TIMEOUT };
        let resolve = DriverStep::Finish(FinishStep::Resolve { abort_after: catch_up + HANDSHAKE_TIMEOUT });
        self.queue.extend([DriverStep::Hold { is_last }, DriverStep::Failover { catch_up }, resolve]);
    }

    fn retry(&mut self, blocker: String) {
        if self.attempt == ATTEMPTS {
            return self.abandon(blocker);
        }
        self.queue = [DriverStep::Resume(blocker), DriverStep::Finish(FinishStep::Sleep(RETRY_DELAY))].into();
        self.queue_attempt();
    }

    /// A FAILOVER command whose reply was lost may have run, so the outcome must still be found out.
    fn abandon(&mut self, blocker: String) {
        self.blocker = blocker;
        self.enter(DriverStage::Abandoning, [DriverStep::Finish(RESOLVE)]);
    }

    fn give_up(&mut self, outcome: Option<Outcome>) {
        let announce = outcome.filter(|it| it.is_promotion()).map(FinishStep::Announce);
        self.enter(DriverStage::Ending, announce.map(DriverStep::Finish));
        self.queue.push_back(DriverStep::Leave);
        if let Some(outcome @ (Outcome::SwitchedWithFailure { .. } | Outcome::Reverted { .. })) = outcome {
            self.queue.extend([repoint_all(outcome), FinishStep::SaveRoles].map(DriverStep::Finish));
        }
        self.queue.push_back(DriverStep::Return(Err(match outcome {
            Some(Outcome::Unchanged) => DriverFailure::Unchanged(std::mem::take(&mut self.blocker)),
            _ => DriverFailure::Interrupted(outcome),
        })));
    }
}

/// The steps of a proxy whose driver is gone or silent. It begins with `DisconnectDriver` and `Resolve`.
///
/// | Stage | Result | Next steps | Next stage |
/// |---|---|---|---|
/// | `Resolving` | `Unchanged` | None | |
/// | `Resolving` | `Switched` | Those that the driver would have taken, `AwaitRoutes` | `Finishing` |
/// | `Resolving` | Another outcome, `TimedOut` | `AwaitRoutes`, if the old master has the role again | `Finishing` |
/// | `Finishing` | All done, `TimedOut` | `ReleaseClients`, `Resolve` | `CleaningUp` |
/// | `CleaningUp` | Any outcome | `Announce`, `Repoint`; then `Resolve` again if it is unsettled, or else `SaveRoles` | `CleaningUp` |
/// | `CleaningUp` | `TimedOut` | None | |
pub struct TakeoverSteps {
    stage: TakeoverStage,
    queue: VecDeque<TakeoverStep>,
    deadline: Instant,
    has_released: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum TakeoverStage {
    Resolving,
    Finishing,
    CleaningUp,
}

impl TakeoverSteps {
    /// `has_released` says whether this proxy's clients already go to the target.
    pub fn new(has_released: bool, now: Instant) -> Self {
        let queue = [TakeoverStep::DisconnectDriver, TakeoverStep::Finish(RESOLVE)].into();
        let deadline = now + TAKEOVER_RESOLVE_TIMEOUT;
        Self { stage: TakeoverStage::Resolving, queue, deadline, has_released }
    }

    /// A step that has not ended by this time has the result `TimedOut`.
    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    /// Takes the result of the previous step, which is `Done` at first. Returns `None` when nothing is left to do.
    pub fn next(&mut self, result: StepResult, now: Instant) -> Option<TakeoverStep> {
        use TakeoverStage::*;
        use TakeoverStep::*;
        let look_again = [FinishStep::Sleep(CLEANUP_RETRY_DELAY), RESOLVE].map(Finish);
        match (self.stage, result) {
            (Resolving, StepResult::Resolved(Outcome::Unchanged)) | (CleaningUp, StepResult::TimedOut) => {
                return None;
            }
            (Resolving, StepResult::Resolved(outcome)) => self.finish(Some(outcome), now),
            (Resolving, StepResult::TimedOut) => self.finish(None, now),
            (Finishing, result) if result == StepResult::TimedOut || self.queue.is_empty() => {
                self.queue = [ReleaseClients, Finish(RESOLVE)].into();
                (self.stage, self.deadline) = (CleaningUp, now + CLEANUP_TIMEOUT);
            }
            (CleaningUp, StepResult::Resolved(outcome)) => {
                if outcome.is_promotion() {
                    self.queue.extend([FinishStep::Announce(outcome), repoint_all(outcome)].map(Finish));
                }
                match outcome {
                    Outcome::Reverted { target_may_claim: true, .. } => self.queue.extend(look_again),
                    _ => self.queue.push_back(Finish(FinishStep::SaveRoles)),
                }
            }
            (CleaningUp, StepResult::Announced(AnnounceResult::NoMajority)) => {
                // The replicas are still repointed first.
                self.queue.truncate(1);
                self.queue.extend(look_again);
            }
            _ => {}
        }
        self.queue.pop_front()
    }

    fn finish(&mut self, outcome: Option<Outcome>, now: Instant) {
        use TakeoverStep::*;
        (self.stage, self.deadline) = (TakeoverStage::Finishing, now + TAKEOVER_FINISH_TIMEOUT);
        self.queue = [ReportInterruption(outcome)].into();
        match outcome {
            Some(Outcome::Switched) if self.has_released => {
                self.queue.push_back(Finish(FinishStep::CloseOldClients))
            }
            Some(outcome @ Outcome::Switched) => self.queue.extend([
                Finish(REPOINT_QUICKLY),
                MoveClients { until: now + MOVE_TIMEOUT },
                Finish(FinishStep::Announce(outcome)),
                Finish(FinishStep::CloseOldClients),
                AwaitRoutes(outcome),
            ]),
            Some(outcome @ Outcome::Reverted { .. }) => self.queue.push_back(AwaitRoutes(outcome)),
            _ => {}
        }
    }
}

fn repoint_all(outcome: Outcome) -> FinishStep {
    FinishStep::Repoint { outcome, limit: 2 * MAX_LAG, force: true }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(step: impl std::fmt::Debug) -> String {
        format!("{step:?}").replace("Finish(", "").chars().take_while(char::is_ascii_alphabetic).collect()
    }

    /// Returns the names of the driver's steps and its result, if each `Resolve` finds the next of those outcomes.
    fn drive(outcomes: &[Outcome]) -> (String, Result<(), DriverFailure>) {
        let (mut steps, mut outcomes) = (DriverSteps::new(None), outcomes.iter());
        let (mut names, mut result) = (Vec::new(), StepResult::Done);
        loop {
            let step = steps.next(result);
            result = match step {
                DriverStep::Return(result) => return (names.join(" "), result),
                DriverStep::Finish(FinishStep::Resolve { .. }) => {
                    outcomes.next().map_or(StepResult::TimedOut, |it| StepResult::Resolved(*it))
                }
                _ => StepResult::Done,
            };
            names.push(name(step));
        }
    }

    #[test]
    fn clients_move_before_sentinel_is_told_and_the_outcome_is_checked_again() {
        let start =
            "Prepare Hold Failover Resolve ReportPromotion Repoint MoveClients ReleaseAndAnnounce Resolve";
        let done = format!("{start} CloseOldClients Repoint SaveRoles");
        assert_eq!(drive(&[Outcome::Switched; 2]), (done, Ok(())));

        let failed = Outcome::SwitchedWithFailure { old_may_revert: false };
        let undone = format!("{start} Announce Leave Repoint SaveRoles");
        assert_eq!(
            drive(&[Outcome::Switched, failed]),
            (undone, Err(DriverFailure::Interrupted(Some(failed))))
        );
    }

    #[test]
    fn a_driver_gives_up_after_its_last_attempt_or_when_the_outcome_stays_unknown() {
        let (names, result) = drive(&[Outcome::Unchanged; 6]);
        let retries = "Hold Failover Resolve Resume Sleep ".repeat(4);
        assert_eq!(names, format!("Prepare {retries}Hold Failover Resolve Resolve Leave"));
        assert!(matches!(result, Err(DriverFailure::Unchanged(why)) if why.contains("did not catch up")));
        assert_eq!(
            drive(&[]),
            ("Prepare Hold Failover Resolve Leave".into(), Err(DriverFailure::Interrupted(None)))
        );
    }

    #[test]
    fn a_proxy_that_takes_over_releases_its_clients_and_goes_on_until_a_majority_of_sentinels_agrees() {
        let mut announced =
            [AnnounceResult::NoMajority, AnnounceResult::NoMajority, AnnounceResult::Agreed(2)].into_iter();
        let now = Instant::now();
        let (mut steps, mut names, mut result) =
            (TakeoverSteps::new(false, now), Vec::new(), StepResult::Done);
        while let Some(step) = steps.next(result, now) {
            result = match step {
                TakeoverStep::Finish(FinishStep::Resolve { .. }) => StepResult::Resolved(Outcome::Switched),
                TakeoverStep::Finish(FinishStep::Announce(_)) => {
                    StepResult::Announced(announced.next().unwrap())
                }
                _ => StepResult::Done,
            };
            names.push(name(step));
        }
        let expected = "DisconnectDriver Resolve ReportInterruption Repoint MoveClients Announce CloseOldClients \
            AwaitRoutes ReleaseClients Resolve Announce Repoint Sleep Resolve Announce Repoint SaveRoles";
        assert_eq!(names.join(" "), expected);
    }
}
