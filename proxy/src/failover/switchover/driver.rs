//! Runs one switchover, step by step.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rolecall_redis::transport::Transport;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::channel::HoldPhase;
use super::finish::{ARRIVE, Finisher, HANDSHAKE};
use super::outcome::Outcome;
use super::plan::{ConnectionCapacity, SKIPPED_COMMANDS};
use super::preflight::{LAG, Preflight, check};
use super::proxies::{ProxyGroup, explain};
use crate::failover::news::Announced;
use crate::failover::servers::Servers;
use crate::failover::{AdminAccess, MemberAddresses};

/// For connections that are made ahead. The call is then repeated, or the proxies would take us for dead.
const PREPARE: Duration = Duration::from_secs(2);
const PREPARE_ROUNDS: u32 = 5;
/// If either takes longer, clients are released for a while, and there is another attempt.
const DRAIN: Duration = Duration::from_millis(120);
const CATCH_UP: Duration = Duration::from_millis(120);
const BETWEEN_ATTEMPTS: Duration = Duration::from_millis(400);
const ATTEMPTS: u32 = 5;
/// The last attempt waits longer, but a pause also stalls Sentinel's pings, so never for half of down-after.
const LAST_CATCH_UP: Duration = Duration::from_secs(1);
/// How long the time for moving is extended while connections still arrive. With [`ARRIVE`] it stays well under the
/// 8 s after which Sentinel may undo a promotion that it has not been told of.
const KEEP_MOVING: Duration = Duration::from_secs(4);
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
    room: ConnectionCapacity,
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
    let (fate, why_not) = driver.promote().await;
    if fate != Some(Outcome::Switched) {
        return Err(driver.give_up(fate, why_not).await);
    }
    driver.progress.say("promote", format!("{to} has every write and is master; {from} follows it"));
    driver.move_clients().await?;
    // The target may have died since.
    let fate = timeout(CONCLUDE, driver.finisher.conclude(HANDSHAKE)).await.ok();
    if fate != Some(Outcome::Switched) {
        return Err(driver.give_up(fate, why_not).await);
    }
    driver.finish().await;
    let Driver { longest_hold, closed_clients, warnings, .. } = driver;
    Ok(SwitchoverReport { from, to, held_ms: longest_hold.as_millis() as u64, closed_clients, warnings })
}

impl<'a> Driver<'a> {
    fn new(checked: Preflight, force: bool, progress: Progress<'a>) -> Self {
        let Preflight { finisher, proxies, down_after, room } = checked;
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
            room,
            warnings: Vec::new(),
        }
    }

    /// Gives the fate, if it could be learned, and what went wrong.
    async fn promote(&mut self) -> (Option<Outcome>, String) {
        let why_not = match self.attempt_until_done().await {
            Ok(fate) => return (fate, "the target did not take over".into()),
            Err(why_not) => why_not,
        };
        (timeout(CONCLUDE, self.finisher.conclude(HANDSHAKE)).await.ok(), why_not)
    }

    /// Lets the proxies dial ahead and try their clients' logins on the target. Nobody is held yet.
    async fn prepare(&mut self) -> Result<(), String> {
        let (plan, from, to) = (self.finisher.plan.clone(), self.finisher.from, self.finisher.to);
        let unusable = |fault| explain(from, &fault);
        self.refuse_unless_forced(self.room.shortage(to, 0))?;
        let hindrances = self.proxies.gather(&plan).await.map_err(unusable)?;
        self.refuse_unless_forced(hindrances)?;
        let mut reports = Vec::new();
        for _ in 0..PREPARE_ROUNDS {
            self.proxies.call(HoldPhase::Prepare, &plan).await.map_err(unusable)?;
            let tally = self.proxies.wait(PREPARE).await.map_err(unusable)?;
            let is_done = tally.is_done();
            reports = tally.reports;
            if is_done {
                break;
            }
        }
        let unconnected = reports.iter().map(|report| report.findings.unconnected).sum();
        let shortage = self.room.shortage(to, unconnected).filter(|_| plan.has_room);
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

    fn refuse_unless_forced(&mut self, hindrances: impl IntoIterator<Item = String>) -> Result<(), String> {
        let hindrances: Vec<_> = hindrances.into_iter().collect();
        if !hindrances.is_empty() && !self.force {
            return Err(format!("{}, or use --force", hindrances.join("; ")));
        }
        self.warnings.extend(hindrances.into_iter().map(|it| format!("went on although {it}")));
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
            self.proxies.call(HoldPhase::Hold, &plan).await.map_err(unusable)?;
            let mut tally = self.proxies.wait(DRAIN).await.map_err(unusable)?;
            // On a busy machine connections are slow without being stuck, and the last attempt would close them.
            let mut earlier = None;
            while is_last && !tally.is_done() && self.held_since.elapsed() < ARRIVE + DRAIN {
                let is_stuck = earlier.replace(tally.connections) == Some(tally.connections);
                if is_stuck && (self.force || tally.silent.is_empty()) {
                    break;
                }
                tally = self.proxies.wait(DRAIN).await.map_err(unusable)?;
            }
            let obstacle = match tally.silent.first().map(|proxy| &proxy.address) {
                Some(proxy) if is_last && !self.force => {
                    return Err(format!("the proxy at {proxy} does not answer"));
                }
                Some(proxy) if !is_last => format!("the proxy at {proxy} is slow to answer"),
                None if tally.connections > 0 && !is_last => {
                    format!("connections in the middle of a command or a transaction: {}", tally.connections)
                }
                _ => {
                    if tally.connections > 0 {
                        let count = tally.connections;
                        let what = "connections that stayed in a command or a transaction";
                        self.warnings.push(format!("{what}, and were not waited for: {count}"));
                    }
                    self.progress.say("hold", "the proxies hold their clients".into());
                    match self.hand_over(if is_last { self.last_catch_up } else { CATCH_UP }).await? {
                        Some(Outcome::Unchanged) => {
                            "the target did not catch up, or would not take over".into()
                        }
                        fate => return Ok(fate),
                    }
                }
            };
            if is_last {
                return Err(obstacle);
            }
            self.proxies.call(HoldPhase::Prepare, &plan).await.map_err(unusable)?;
            self.longest_hold = self.longest_hold.max(self.held_since.elapsed());
            self.progress.say("retry", obstacle);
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
        Ok(timeout(CONCLUDE, self.finisher.conclude(catch_up + HANDSHAKE)).await.ok())
    }

    /// A proxy that misses a call finishes by itself.
    async fn move_clients(&mut self) -> Result<(), SwitchoverError> {
        let (plan, to) = (self.finisher.plan.clone(), self.finisher.to);
        self.finisher.regroup(Outcome::Switched, REGROUP, false).await;
        let tally = self.proxies.call_until_done(HoldPhase::Move, &plan, KEEP_MOVING).await;
        match &tally {
            Ok(tally) => self.proxies.pass_over(&tally.silent),
            // They may be moving all the same, and count on having that long.
            Err(_) => sleep(ARRIVE).await,
        }
        if !tally.is_ok_and(|tally| tally.is_done()) {
            self.warnings
                .push("some subscribers or blocked clients did not move in time, and may be closed".into());
        }
        self.progress.say("move", "the other replicas and the subscribers are on it".into());

        // Only now, so that clients who ask Sentinel cannot publish before the subscribers are there.
        self.longest_hold = self.longest_hold.max(self.held_since.elapsed());
        let release = self.proxies.call_until_done(HoldPhase::Release, &plan, KEEP_MOVING);
        let (announced, tally) = tokio::join!(self.finisher.announce(), release);
        for report in tally.iter().flat_map(|tally| &tally.reports) {
            self.longest_hold = self.longest_hold.max(Duration::from_millis(report.longest_wait_ms));
            self.closed_clients += report.closed;
        }
        if !tally.is_ok_and(|tally| tally.is_done()) {
            // Whoever is still waiting has done so since the hold, at the worst.
            self.longest_hold = self.longest_hold.max(self.held_since.elapsed());
            self.warnings
                .push("some clients had yet to reach the new master when this report was made".into());
        }
        let sentinels = match announced {
            Announced::Agreed(0) => String::new(),
            Announced::Agreed(count) => format!("; Sentinels that name it: {count}"),
            Announced::Overtaken | Announced::Unheard => {
                let why =
                    if announced == Announced::Unheard { "could not be told" } else { "failed over too" };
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

    async fn tidy(&mut self, fate: Outcome) {
        let late = self.finisher.regroup(fate, 2 * LAG, true).await;
        self.warnings.extend(late.iter().map(|node| format!("{node} has yet to sync with the new master")));
        let unsaved = self.finisher.persist().await;
        let warning = |(node, fault)| {
            format!("{node} will forget its role if it restarts, since CONFIG REWRITE failed: {fault}")
        };
        self.warnings.extend(unsaved.into_iter().map(warning));
    }

    async fn give_up(mut self, fate: Option<Outcome>, why_not: String) -> SwitchoverError {
        let Finisher { from, to, .. } = self.finisher;
        if fate.is_some_and(|fate| self.finisher.is_news(fate)) {
            self.finisher.announce().await;
        }
        self.proxies.leave();
        if let Some(fate @ (Outcome::SwitchedWithFailure | Outcome::Reverted { .. })) = fate {
            self.tidy(fate).await;
        }
        SwitchoverError::Interrupted(match fate {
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
