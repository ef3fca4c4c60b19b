//! Runs one switchover: after the preflight check, it carries out each [`DriverStep`] and words the result for the
//! user.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rolecall_redis::transport::Transport;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::channel::HoldPhase;
use super::finish::Finisher;
use super::outcome::Outcome;
use super::plan::{ConnectionCapacity, SKIPPED_COMMANDS};
use super::preflight::{Preflight, check};
use super::proxies::{ProxyGroup, explain};
use super::steps::{
    CATCH_UP_TIMEOUT, DriverFailure, DriverStep, DriverSteps, FinishStep, MOVE_TIMEOUT, RESOLVE_TIMEOUT,
    StepResult,
};
use crate::failover::announce::AnnounceResult;
use crate::failover::members::MemberClients;
use crate::failover::{AdminAccess, MemberAddresses};

/// The proxies have this long to connect ahead. The request is then repeated, or they would take the driver for
/// dead.
const PREPARE_TIMEOUT: Duration = Duration::from_secs(2);
const PREPARE_ROUNDS: u32 = 5;
/// Clients have this long to finish their commands. Otherwise all are released until the next attempt.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(120);

#[derive(Clone, Debug)]
pub struct SwitchoverRequest {
    pub master: SocketAddr,
    /// By default the target is the fit replica that Sentinel would prefer.
    pub to: Option<SocketAddr>,
    /// Whether to go on although a proxy cannot take part or the target would refuse clients. Those clients see
    /// errors, but lose no write.
    pub force: bool,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
pub struct SwitchoverProgress {
    pub name: String,
    /// This is the time from the start of the switchover to the end of this step.
    pub elapsed_ms: u64,
    pub detail: String,
}

#[derive(Clone, Debug, Serialize)]
pub struct SwitchoverReport {
    pub from: SocketAddr,
    pub to: SocketAddr,
    /// This is the longest that any client of a proxy waited, in a hold and for its connection to the new master.
    pub held_ms: u64,
    /// This counts the proxies' clients that could not be moved.
    pub closed_clients: u64,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SwitchoverError {
    #[error("{0}. Nothing was changed")]
    Refused(String),
    #[error("{0}")]
    Interrupted(String),
}

struct Driver<'a> {
    finisher: Finisher,
    proxies: ProxyGroup,
    force: bool,
    started: Instant,
    on_progress: &'a mut (dyn FnMut(SwitchoverProgress) + Send),
    held_since: Instant,
    longest_hold: Duration,
    closed_clients: u64,
    capacity: ConnectionCapacity,
}

/// Dropping this future is as safe as the death of its process: the proxies finish or undo it.
pub async fn switch_over(
    transport: &Transport,
    members: &MemberAddresses,
    access: AdminAccess,
    request: &SwitchoverRequest,
    on_progress: &mut (dyn FnMut(SwitchoverProgress) + Send),
) -> Result<SwitchoverReport, SwitchoverError> {
    let started = Instant::now();
    let checked = check(MemberClients::new(transport, members, access), request).await;
    let Preflight { finisher, proxies, down_after, capacity } = checked.map_err(SwitchoverError::Refused)?;
    let Finisher { from, to, .. } = finisher;
    let mut driver = Driver {
        finisher,
        proxies,
        force: request.force,
        started,
        on_progress,
        held_since: started,
        longest_hold: Duration::ZERO,
        closed_clients: 0,
        capacity,
    };
    driver.report("check", format!("{from} is master, and {to} is fit to take over"));
    driver.run(DriverSteps::new(down_after)).await.map_err(|failure| driver.describe(failure))?;
    let has_sentinels = driver.finisher.plan.epoch.is_some();
    let advice = if has_sentinels { "" } else { "; change the replicaof lines before a server restarts" };
    driver.report("tidy", format!("done{advice}"));
    let Driver { longest_hold, closed_clients, finisher: Finisher { warnings, .. }, .. } = driver;
    Ok(SwitchoverReport { from, to, held_ms: longest_hold.as_millis() as u64, closed_clients, warnings })
}

impl Driver<'_> {
    async fn run(&mut self, mut steps: DriverSteps) -> Result<(), DriverFailure> {
        let Finisher { from, to, .. } = self.finisher;
        let mut result = StepResult::Done;
        loop {
            let performed = match steps.next(result) {
                DriverStep::Prepare => self.prepare().await,
                DriverStep::Hold { is_last } => self.hold(is_last).await,
                DriverStep::Failover { catch_up } => self.send_failover(catch_up).await,
                DriverStep::Resume(blocker) => self.resume(blocker).await,
                DriverStep::ReportPromotion => {
                    let detail = format!("{to} has every write and is master; {from} follows it");
                    Ok(self.report("promote", detail))
                }
                DriverStep::MoveClients => Ok(self.move_clients().await),
                DriverStep::ReleaseAndAnnounce => Ok(self.release_and_announce().await),
                DriverStep::Leave => {
                    self.proxies.client.close();
                    Ok(StepResult::Done)
                }
                DriverStep::Finish(step @ FinishStep::Resolve { .. }) => {
                    let resolved = timeout(RESOLVE_TIMEOUT, self.finisher.perform(step)).await;
                    Ok(resolved.unwrap_or(StepResult::TimedOut))
                }
                DriverStep::Finish(step) => Ok(self.finisher.perform(step).await),
                DriverStep::Return(result) => return result,
            };
            result = performed.unwrap_or_else(StepResult::Failed);
        }
    }

    /// Tells the user that a step is done.
    fn report(&mut self, name: &str, detail: String) -> StepResult {
        let elapsed_ms = self.started.elapsed().as_millis() as u64;
        (self.on_progress)(SwitchoverProgress { name: name.into(), elapsed_ms, detail });
        StepResult::Done
    }

    fn warn(&mut self, warning: impl Into<String>) {
        self.finisher.warnings.push(warning.into());
    }

    fn note_wait(&mut self, wait: Duration) {
        self.longest_hold = self.longest_hold.max(wait);
    }

    /// Lets the proxies dial ahead and try their clients' logins on the target. Nobody is held yet.
    async fn prepare(&mut self) -> Result<StepResult, String> {
        let (plan, from, to) = (self.finisher.plan.clone(), self.finisher.from, self.finisher.to);
        let unusable = |error| explain(from, &error);
        self.refuse_unless_forced(self.capacity.shortage(to, 0))?;
        let blockers = self.proxies.wake_all(&plan).await.map_err(unusable)?;
        self.refuse_unless_forced(blockers)?;
        let mut reports = Vec::new();
        for _ in 0..PREPARE_ROUNDS {
            self.proxies.request(HoldPhase::Prepare, &plan).await.map_err(unusable)?;
            let summary = self.proxies.wait(PREPARE_TIMEOUT).await.map_err(unusable)?;
            let is_done = summary.is_done();
            reports = summary.reports;
            if is_done {
                break;
            }
        }
        let unconnected = reports.iter().map(|report| report.dry_run.unconnected).sum();
        let shortage = self.capacity.shortage(to, unconnected).filter(|_| plan.has_room);
        let refusal = reports.into_iter().find_map(|report| report.dry_run.refused_user).map(|user| {
            format!(
                "{to} would refuse clients of the user {user:?} that {from} accepts; give it the same users, \
                 passwords and number of databases"
            )
        });
        self.refuse_unless_forced(shortage.into_iter().chain(refusal))?;
        Ok(self.report("prepare", format!("proxies that take part: {}", self.proxies.count())))
    }

    fn refuse_unless_forced(&mut self, blockers: impl IntoIterator<Item = String>) -> Result<(), String> {
        let blockers: Vec<_> = blockers.into_iter().collect();
        if !blockers.is_empty() && !self.force {
            return Err(format!("{}, or use --force", blockers.join("; ")));
        }
        self.finisher.warnings.extend(blockers.into_iter().map(|it| format!("went on although {it}")));
        Ok(())
    }

    async fn hold(&mut self, is_last: bool) -> Result<StepResult, String> {
        let Finisher { from, to, .. } = self.finisher;
        let unusable = |error| explain(from, &error);
        // Seconds may have passed since the preflight check. A target that is slow to answer is found out later.
        let target = timeout(CATCH_UP_TIMEOUT, self.finisher.members.server(to).inspect()).await;
        if matches!(target, Ok(Ok(server)) if server.info.has_replication_errors) {
            return Err(format!("{to}: {SKIPPED_COMMANDS}"));
        }
        self.held_since = Instant::now();
        self.proxies.request(HoldPhase::Hold, &self.finisher.plan).await.map_err(unusable)?;
        let mut summary = self.proxies.wait(DRAIN_TIMEOUT).await.map_err(unusable)?;
        // On a busy machine connections are slow without being stuck, and the last attempt would close them.
        let mut earlier = None;
        while is_last && !summary.is_done() && self.held_since.elapsed() < MOVE_TIMEOUT + DRAIN_TIMEOUT {
            let is_stuck = earlier.replace(summary.connections) == Some(summary.connections);
            if is_stuck && (self.force || summary.silent.is_empty()) {
                break;
            }
            summary = self.proxies.wait(DRAIN_TIMEOUT).await.map_err(unusable)?;
        }
        let count = summary.connections;
        Ok(match summary.silent.first().map(|proxy| &proxy.address) {
            Some(proxy) if is_last && !self.force => {
                StepResult::Failed(format!("the proxy at {proxy} does not answer"))
            }
            Some(proxy) if !is_last => StepResult::Blocked(format!("the proxy at {proxy} is slow to answer")),
            None if count > 0 && !is_last => StepResult::Blocked(format!(
                "connections in the middle of a command or a transaction: {count}"
            )),
            _ => {
                if count > 0 {
                    let what = "connections that stayed in a command or a transaction";
                    self.warn(format!("{what}, and were not waited for: {count}"));
                }
                self.report("hold", "the proxies hold their clients".into())
            }
        })
    }

    async fn send_failover(&mut self, catch_up: Duration) -> Result<StepResult, String> {
        let Finisher { ref plan, ref members, from, .. } = self.finisher;
        let (host, port) = (plan.to_endpoint.host(), plan.to_endpoint.port().to_string());
        let limit = catch_up.as_millis().max(1).to_string();
        let arguments = ["TO", &host, &port, "TIMEOUT", &limit];
        let sent = self.proxies.client.failover(&members.access.failover_command, &arguments).await;
        sent.map_err(|error| explain(from, &error))?;
        Ok(self.report("fence", format!("{from} takes no more writes")))
    }

    async fn resume(&mut self, blocker: String) -> Result<StepResult, String> {
        let sent = self.proxies.request(HoldPhase::Prepare, &self.finisher.plan).await;
        sent.map_err(|error| explain(self.finisher.from, &error))?;
        self.note_wait(self.held_since.elapsed());
        Ok(self.report("retry", blocker))
    }

    /// A proxy that misses a request from here on finishes by itself.
    async fn move_clients(&mut self) -> StepResult {
        let summary = self.proxies.request_until_done(HoldPhase::Move, &self.finisher.plan).await;
        match &summary {
            Ok(summary) => self.proxies.stop_waiting_for(&summary.silent),
            // The proxies may be moving their clients all the same, and count on having that long.
            Err(_) => sleep(MOVE_TIMEOUT).await,
        }
        if !summary.is_ok_and(|summary| summary.is_done()) {
            self.warn("some subscribers or blocked clients did not move in time, and may be closed");
        }
        self.report("move", "the other replicas and the subscribers are on it".into())
    }

    async fn release_and_announce(&mut self) -> StepResult {
        self.note_wait(self.held_since.elapsed());
        let plan = self.finisher.plan.clone();
        let release = self.proxies.request_until_done(HoldPhase::Release, &plan);
        let (announced, summary) = tokio::join!(self.finisher.announce(Outcome::Switched), release);
        for report in summary.iter().flat_map(|summary| &summary.reports) {
            self.note_wait(Duration::from_millis(report.longest_wait_ms));
            self.closed_clients += report.closed;
        }
        if !summary.is_ok_and(|summary| summary.is_done()) {
            // A client that is still waiting has done so since the hold, at the worst.
            self.note_wait(self.held_since.elapsed());
            self.warn("some clients had yet to reach the new master when this report was made");
        }
        if let AnnounceResult::Agreed(count) = announced {
            let sentinels =
                if count == 0 { String::new() } else { format!("; Sentinels that name it: {count}") };
            self.report("release", format!("clients go to the new master{sentinels}"));
        }
        StepResult::Announced(announced)
    }

    fn describe(&self, failure: DriverFailure) -> SwitchoverError {
        use DriverFailure::{Interrupted, NotAnnounced, Unchanged};
        let Finisher { from, to, .. } = self.finisher;
        SwitchoverError::Interrupted(match failure {
            Unchanged(blocker) => return SwitchoverError::Refused(blocker),
            NotAnnounced(result) => {
                let is_overtaken = result != AnnounceResult::NoMajority;
                let why = if is_overtaken { "failed over too" } else { "could not be told" };
                let outlook = "so clients wait until they have settled on a master; see rolecall status";
                format!("{to} was promoted, but the Sentinels {why}, {outlook}")
            }
            Interrupted(Some(Outcome::Reverted { by_promotion: true, .. })) => {
                format!("{to} died after its promotion, so {from} is master again")
            }
            Interrupted(Some(Outcome::Reverted { .. })) => format!(
                "{to} did not take over, so {from} is master again; check that {to} is up, and that {from} can reach it and has masterauth set"
            ),
            Interrupted(Some(Outcome::SwitchedWithFailure { .. })) => {
                format!("{from} or {to} failed as the role passed to {to}; see rolecall status")
            }
            Interrupted(Some(_)) => format!("{from} failed or was replaced meanwhile; see rolecall status"),
            Interrupted(None) if self.proxies.count() > 0 => format!(
                "{from} or {to} has stopped answering; the proxies will see it through, see rolecall status"
            ),
            Interrupted(None) => format!(
                "{from} or {to} has stopped answering; if {from} then takes no writes, run FAILOVER ABORT there"
            ),
        })
    }
}
