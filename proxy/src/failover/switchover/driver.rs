//! Runs one switchover, step by step.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rolecall_redis::transport::Transport;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::channel::HoldPhase;
use super::finish::{Finisher, HANDSHAKE_TIMEOUT, MOVE_TIMEOUT};
use super::outcome::Outcome;
use super::plan::{ConnectionCapacity, SKIPPED_COMMANDS};
use super::preflight::{MAX_LAG, Preflight, check};
use super::proxies::{ProxyGroup, explain};
use crate::failover::announce::AnnounceResult;
use crate::failover::servers::Servers;
use crate::failover::{AdminAccess, MemberAddresses};

/// For connections that are made ahead. The call is then repeated, or the proxies would take us for dead.
const PREPARE_TIMEOUT: Duration = Duration::from_secs(2);
const PREPARE_ROUNDS: u32 = 5;
/// If either takes longer, clients are released for a while, and there is another attempt.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(120);
const CATCH_UP: Duration = Duration::from_millis(120);
const BETWEEN_ATTEMPTS: Duration = Duration::from_millis(400);
const ATTEMPTS: u32 = 5;
/// The last attempt waits longer, but a pause also stalls Sentinel's pings, so never for half of down-after.
const LAST_CATCH_UP: Duration = Duration::from_secs(1);
/// How long the time for moving is extended while connections still arrive. With [`MOVE_TIMEOUT`] it stays well under the
/// 8 s after which Sentinel may undo a promotion that it has not been told of.
const MAX_MOVE_TIME: Duration = Duration::from_secs(4);
const REGROUP: Duration = Duration::from_millis(100);
const CONCLUDE: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct SwitchoverRequest {
    pub master: SocketAddr,
    /// Otherwise the fit replica that Sentinel would prefer.
    pub to: Option<SocketAddr>,
    /// Go on although a proxy cannot take part or the target would refuse clients. Those see errors, but lose no write.
    pub force: bool,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
pub struct SwitchoverProgress {
    pub name: String,
    /// From the start to this step's end.
    pub elapsed_ms: u64,
    pub detail: String,
}

#[derive(Clone, Debug, Serialize)]
pub struct SwitchoverReport {
    pub from: SocketAddr,
    pub to: SocketAddr,
    /// The longest that any client of a proxy waited, in a hold and for its connection to the new master.
    pub held_ms: u64,
    /// The proxies' clients that could not be moved.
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
    last_catch_up: Duration,
    progress: Progress<'a>,
    held_since: Instant,
    longest_hold: Duration,
    closed_clients: u64,
    capacity: ConnectionCapacity,
    warnings: Vec<String>,
}

struct Progress<'a> {
    started: Instant,
    report: &'a mut (dyn FnMut(SwitchoverProgress) + Send),
}

/// Dropping this future is as safe as the death of its process: the proxies finish or undo it.
pub async fn switch_over(
    transport: &Transport,
    members: &MemberAddresses,
    access: AdminAccess,
    request: &SwitchoverRequest,
    report: &mut (dyn FnMut(SwitchoverProgress) + Send),
) -> Result<SwitchoverReport, SwitchoverError> {
    let progress = Progress { started: Instant::now(), report };
    let checked =
        check(Servers::new(transport, members, access), request).await.map_err(SwitchoverError::Refused)?;
    let mut driver = Driver::new(checked, request.force, progress);
    let Finisher { from, to, .. } = driver.finisher;
    driver.progress.say("check", format!("{from} is master, and {to} is fit to take over"));
    let (outcome, why_not) = driver.promote().await;
    if outcome != Some(Outcome::Switched) {
        return Err(driver.give_up(outcome, why_not).await);
    }
    driver.progress.say("promote", format!("{to} has every write and is master; {from} follows it"));
    driver.move_clients().await?;
    // The target may have died since.
    let outcome = timeout(CONCLUDE, driver.finisher.conclude(HANDSHAKE_TIMEOUT)).await.ok();
    if outcome != Some(Outcome::Switched) {
        return Err(driver.give_up(outcome, why_not).await);
    }
    driver.finish().await;
    let Driver { longest_hold, closed_clients, warnings, .. } = driver;
    Ok(SwitchoverReport { from, to, held_ms: longest_hold.as_millis() as u64, closed_clients, warnings })
}

impl<'a> Driver<'a> {
    fn new(checked: Preflight, force: bool, progress: Progress<'a>) -> Self {
        let Preflight { finisher, proxies, down_after, capacity } = checked;
        let last_catch_up = down_after.map_or(LAST_CATCH_UP, |time| LAST_CATCH_UP.min(time / 2));
        let (held_since, longest_hold) = (Instant::now(), Duration::ZERO);
        Self {
            finisher,
            proxies,
            force,
            last_catch_up,
            progress,
            held_since,
            longest_hold,
            closed_clients: 0,
            capacity,
            warnings: Vec::new(),
        }
    }

    /// Gives the fate, if it could be learned, and what went wrong.
    async fn promote(&mut self) -> (Option<Outcome>, String) {
        let why_not = match self.attempt_until_done().await {
            Ok(outcome) => return (outcome, "the target did not take over".into()),
            Err(why_not) => why_not,
        };
        (timeout(CONCLUDE, self.finisher.conclude(HANDSHAKE_TIMEOUT)).await.ok(), why_not)
    }

    /// Lets the proxies dial ahead and try their clients' logins on the target. Nobody is held yet.
    async fn prepare(&mut self) -> Result<(), String> {
        let (plan, from, to) = (self.finisher.plan.clone(), self.finisher.from, self.finisher.to);
        let unusable = |fault| explain(from, &fault);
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
        let unconnected = reports.iter().map(|report| report.findings.unconnected).sum();
        let shortage = self.capacity.shortage(to, unconnected).filter(|_| plan.has_room);
        let refusal = reports.into_iter().find_map(|report| report.findings.refused_user).map(|user| {
            format!(
                "{to} would refuse clients of the user {user:?} that {from} accepts; give it the same users, \
                 passwords and number of databases"
            )
        });
        self.refuse_unless_forced(shortage.into_iter().chain(refusal))?;
        self.progress.say("prepare", format!("proxies that take part: {}", self.proxies.count()));
        Ok(())
    }

    fn refuse_unless_forced(&mut self, blockers: impl IntoIterator<Item = String>) -> Result<(), String> {
        let blockers: Vec<_> = blockers.into_iter().collect();
        if !blockers.is_empty() && !self.force {
            return Err(format!("{}, or use --force", blockers.join("; ")));
        }
        self.warnings.extend(blockers.into_iter().map(|it| format!("went on although {it}")));
        Ok(())
    }

    async fn attempt_until_done(&mut self) -> Result<Option<Outcome>, String> {
        self.prepare().await?;
        let (plan, from) = (self.finisher.plan.clone(), self.finisher.from);
        let unusable = |fault| explain(from, &fault);
        for attempt in 1..=ATTEMPTS {
            let is_last = attempt == ATTEMPTS;
            // Seconds may have passed since the check. A target that is slow to answer is found out later.
            let to = self.finisher.to;
            let target = timeout(CATCH_UP, self.finisher.servers.node(to).inspect()).await;
            if matches!(target, Ok(Ok(node)) if node.info.has_replication_errors) {
                return Err(format!("{to}: {SKIPPED_COMMANDS}"));
            }
            self.held_since = Instant::now();
            self.proxies.request(HoldPhase::Hold, &plan).await.map_err(unusable)?;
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
            let blocker = match summary.silent.first().map(|proxy| &proxy.address) {
                Some(proxy) if is_last && !self.force => {
                    return Err(format!("the proxy at {proxy} does not answer"));
                }
                Some(proxy) if !is_last => format!("the proxy at {proxy} is slow to answer"),
                None if summary.connections > 0 && !is_last => {
                    format!(
                        "connections in the middle of a command or a transaction: {}",
                        summary.connections
                    )
                }
                _ => {
                    if summary.connections > 0 {
                        let count = summary.connections;
                        let what = "connections that stayed in a command or a transaction";
                        self.warnings.push(format!("{what}, and were not waited for: {count}"));
                    }
                    self.progress.say("hold", "the proxies hold their clients".into());
                    match self.hand_over(if is_last { self.last_catch_up } else { CATCH_UP }).await? {
                        Some(Outcome::Unchanged) => {
                            "the target did not catch up, or would not take over".into()
                        }
                        outcome => return Ok(outcome),
                    }
                }
            };
            if is_last {
                return Err(blocker);
            }
            self.proxies.request(HoldPhase::Prepare, &plan).await.map_err(unusable)?;
            self.longest_hold = self.longest_hold.max(self.held_since.elapsed());
            self.progress.say("retry", blocker);
            sleep(BETWEEN_ATTEMPTS).await;
        }
        Ok(Some(Outcome::Unchanged))
    }

    async fn hand_over(&mut self, catch_up: Duration) -> Result<Option<Outcome>, String> {
        let Finisher { plan, servers, from, .. } = &self.finisher;
        let (host, port) = (plan.to_endpoint.host(), plan.to_endpoint.port().to_string());
        let limit = catch_up.as_millis().max(1).to_string();
        let arguments = ["TO", &host, &port, "TIMEOUT", &limit];
        let sent = self.proxies.line.failover(&servers.access.failover_command, &arguments).await;
        sent.map_err(|fault| explain(*from, &fault))?;
        self.progress.say("fence", format!("{from} takes no more writes"));
        Ok(timeout(CONCLUDE, self.finisher.conclude(catch_up + HANDSHAKE_TIMEOUT)).await.ok())
    }

    /// A proxy that misses a call finishes by itself.
    async fn move_clients(&mut self) -> Result<(), SwitchoverError> {
        let (plan, to) = (self.finisher.plan.clone(), self.finisher.to);
        self.finisher.regroup(Outcome::Switched, REGROUP, false).await;
        let summary = self.proxies.request_until_done(HoldPhase::Move, &plan, MAX_MOVE_TIME).await;
        match &summary {
            Ok(summary) => self.proxies.stop_waiting_for(&summary.silent),
            // They may be moving all the same, and count on having that long.
            Err(_) => sleep(MOVE_TIMEOUT).await,
        }
        if !summary.is_ok_and(|summary| summary.is_done()) {
            self.warnings
                .push("some subscribers or blocked clients did not move in time, and may be closed".into());
        }
        self.progress.say("move", "the other replicas and the subscribers are on it".into());

        // Only now, so that clients who ask Sentinel cannot publish before the subscribers are there.
        self.longest_hold = self.longest_hold.max(self.held_since.elapsed());
        let release = self.proxies.request_until_done(HoldPhase::Release, &plan, MAX_MOVE_TIME);
        let (announced, summary) = tokio::join!(self.finisher.announce(), release);
        for report in summary.iter().flat_map(|summary| &summary.reports) {
            self.longest_hold = self.longest_hold.max(Duration::from_millis(report.longest_wait_ms));
            self.closed_clients += report.closed;
        }
        if !summary.is_ok_and(|summary| summary.is_done()) {
            // Whoever is still waiting has done so since the hold, at the worst.
            self.longest_hold = self.longest_hold.max(self.held_since.elapsed());
            self.warnings
                .push("some clients had yet to reach the new master when this report was made".into());
        }
        let sentinels = match announced {
            AnnounceResult::Agreed(0) => String::new(),
            AnnounceResult::Agreed(count) => format!("; Sentinels that name it: {count}"),
            AnnounceResult::Overtaken | AnnounceResult::NoMajority => {
                let why = if announced == AnnounceResult::NoMajority {
                    "could not be told"
                } else {
                    "failed over too"
                };
                let outlook = "so clients wait until they have settled on a master; see rolecall status";
                return Err(SwitchoverError::Interrupted(format!(
                    "{to} was promoted, but the Sentinels {why}, {outlook}"
                )));
            }
        };
        self.progress.say("release", format!("clients go to the new master{sentinels}"));
        Ok(())
    }

    async fn finish(&mut self) {
        let evicted = self.finisher.evict().await;
        self.warnings
            .extend(evicted.err().map(|fault| format!("the old master keeps its direct clients: {fault}")));
        self.tidy(Outcome::Switched).await;
        let advice = if self.finisher.plan.epoch.is_some() {
            ""
        } else {
            "; change the replicaof lines before a server restarts"
        };
        self.progress.say("tidy", format!("done{advice}"));
    }

    async fn tidy(&mut self, outcome: Outcome) {
        let late = self.finisher.regroup(outcome, 2 * MAX_LAG, true).await;
        self.warnings.extend(late.iter().map(|node| format!("{node} has yet to sync with the new master")));
        let unsaved = self.finisher.persist().await;
        let warning = |(node, fault)| {
            format!("{node} will forget its role if it restarts, since CONFIG REWRITE failed: {fault}")
        };
        self.warnings.extend(unsaved.into_iter().map(warning));
    }

    async fn give_up(mut self, outcome: Option<Outcome>, why_not: String) -> SwitchoverError {
        let Finisher { from, to, .. } = self.finisher;
        if outcome.is_some_and(|outcome| self.finisher.is_news(outcome)) {
            self.finisher.announce().await;
        }
        self.proxies.leave();
        if let Some(outcome @ (Outcome::SwitchedWithFailure | Outcome::Reverted { .. })) = outcome {
            self.tidy(outcome).await;
        }
        SwitchoverError::Interrupted(match outcome {
            Some(Outcome::Unchanged) => return SwitchoverError::Refused(why_not),
            Some(Outcome::Reverted { .. }) if self.finisher.has_promoted_old => {
                format!("{to} died after its promotion, so {from} is master again")
            }
            Some(Outcome::Reverted { .. }) => format!(
                "{to} did not take over, so {from} is master again; check that {to} is up, and that {from} can reach it and has masterauth set"
            ),
            Some(Outcome::SwitchedWithFailure) => {
                format!("{from} or {to} failed as the role passed to {to}; see rolecall status")
            }
            Some(Outcome::Switched | Outcome::Superseded) => {
                format!("{from} failed or was replaced meanwhile; see rolecall status")
            }
            None if self.proxies.count() > 0 => {
                format!(
                    "{from} or {to} has stopped answering; the proxies will see it through, see rolecall status"
                )
            }
            None => format!(
                "{from} or {to} has stopped answering; if {from} then takes no writes, run FAILOVER ABORT there"
            ),
        })
    }
}

impl Progress<'_> {
    fn say(&mut self, name: &str, detail: String) {
        (self.report)(SwitchoverProgress {
            name: name.into(),
            elapsed_ms: self.started.elapsed().as_millis() as u64,
            detail,
        });
    }
}
