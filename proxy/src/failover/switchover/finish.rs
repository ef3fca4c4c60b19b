//! Brings a switchover to its end, whether its driver does so or a proxy that has outlived it.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use futures::future::join_all;
use rolecall_redis::client::{AdminClient, InspectedServer};
use rolecall_redis::endpoint::Endpoint;
use rolecall_redis::error::{RedisError, RedisResult};
use rolecall_redis::info::{History, Link, Role};
use tokio::time::{sleep, timeout};

use super::outcome;
use super::outcome::{Outcome, Resolution, ServerState};
use super::plan::SwitchoverPlan;
use crate::failover::announce::{AnnounceResult, Announcement};
use crate::failover::servers::Servers;

/// Every wait during which clients are held polls this often.
pub const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// For the two servers to agree on the change, once the target has caught up.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_millis(500);
const MAX_STALL: Duration = Duration::from_secs(2);
const SLOW_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How long each call to move gives the proxies for those who must arrive first. Nobody releases clients any sooner
/// without their word, so a proxy can tell by its own clock whether it was in time.
pub const MOVE_TIMEOUT: Duration = Duration::from_secs(1);
/// Later, a death is no longer part of the switchover, and a person may be dealing with it.
const PROMOTION_WINDOW: Duration = Duration::from_secs(5);
/// A look that is older was taken by a process that has since been frozen, and nothing is done on it.
const MAX_OBSERVATION_AGE: Duration = Duration::from_secs(3);

pub struct Finisher {
    pub plan: SwitchoverPlan,
    pub servers: Servers,
    pub from: SocketAddr,
    pub to: SocketAddr,
    /// Reachable or not.
    sentinel_count: usize,
    first_look: Option<Instant>,
    pub has_promoted_old: bool,
}

impl Finisher {
    pub fn new(plan: SwitchoverPlan, servers: Servers, from: SocketAddr, to: SocketAddr) -> Self {
        let sentinel_count = servers.sentinels.len();
        Self { plan, servers, from, to, sentinel_count, first_look: None, has_promoted_old: false }
    }

    /// Waits for the outcome, and forces one where that is safe. The caller sets the deadline.
    pub async fn conclude(&mut self, patience: Duration) -> Outcome {
        let (started, mut handing_over_since, mut stalled) = (Instant::now(), None, Duration::ZERO);
        self.first_look.get_or_insert(started);
        loop {
            let looked_at = Instant::now();
            let old = ServerState::of(self.servers.node(self.from).inspect().await, &self.plan.from);
            // A master that steps down closes its blocked clients before it calls the target, which takes a second
            // for ten thousand. That time says nothing about the target.
            if looked_at.elapsed() > SLOW_POLL_INTERVAL {
                stalled = MAX_STALL.min(stalled + looked_at.elapsed());
            }
            // A FAILOVER that begins while we watch is another's, and gets its own time.
            let is_handing_over = matches!(&old, ServerState::Alive(old) if old.is_handing_over);
            handing_over_since = is_handing_over.then(|| handing_over_since.unwrap_or(looked_at));
            let allowed = if is_handing_over { patience + stalled } else { patience };
            let is_overdue = handing_over_since.unwrap_or(started).elapsed() > allowed;
            let resolution = match self.judge(&old, is_overdue).await {
                Resolution::PromoteTarget | Resolution::PromoteOld if !self.may_promote().await => {
                    return Outcome::Superseded;
                }
                _ if looked_at.elapsed() > MAX_OBSERVATION_AGE => continue,
                resolution => resolution,
            };
            let promote = ["REPLICAOF", "NO", "ONE"];
            let done = match resolution {
                Resolution::Over(outcome) => {
                    self.first_look.take_if(|_| outcome == Outcome::Unchanged);
                    return outcome;
                }
                Resolution::Wait => {
                    sleep(if is_overdue { SLOW_POLL_INTERVAL } else { POLL_INTERVAL }).await;
                    continue;
                }
                Resolution::Abort => {
                    let name = self.servers.access.failover_command.clone();
                    self.servers.node(self.from).failover(&name, &["ABORT"]).await
                }
                Resolution::DemoteTarget => {
                    self.servers.node(self.to).ask(&replicaof(&self.plan.from_endpoint)).await
                }
                Resolution::PromoteTarget => self.servers.node(self.to).ask(&promote).await,
                Resolution::PromoteOld => {
                    self.has_promoted_old = true;
                    self.servers.node(self.from).ask(&promote).await
                }
            };
            // Someone else may have been first. The next look shows.
            if done.is_err() {
                sleep(SLOW_POLL_INTERVAL).await;
            }
        }
    }

    /// Points the other replicas at whichever of the two has the role, and waits for their links.
    /// Returns those that are not there yet. Only with `insist` is one moved that is still catching up.
    pub async fn regroup(&mut self, outcome: Outcome, limit: Duration, insist: bool) -> Vec<SocketAddr> {
        let (old, new) = ((self.from, &self.plan.from_endpoint), (self.to, &self.plan.to_endpoint));
        let (loser, winner) = match outcome {
            Outcome::Switched | Outcome::SwitchedWithFailure => (old, new),
            Outcome::Reverted { .. } if self.has_promoted_old => (new, old),
            _ => return Vec::new(),
        };
        let (has_role, deadline) = (self.servers.node(winner.0), Instant::now() + limit);
        let Ok(Ok(InspectedServer { info: master, .. })) = timeout(limit, has_role.inspect()).await else {
            return Vec::new();
        };
        let is_ours = |fork: &&History| fork.id == self.plan.history || self.has_promoted_old;
        let Some(fork) = master.fork.as_ref().filter(is_ours).filter(|_| master.role == Role::Master) else {
            return Vec::new();
        };
        let follow = async |line: &mut AdminClient| loop {
            let looked_at = Instant::now();
            let info = line.inspect().await.ok()?.info;
            let Role::Replica { of: Some(of), link } = &info.role else { return None };
            // WAIT would count it as soon as it is attached, before it has the last writes.
            let is_catching_up = *link == Link::Up && info.history.offset < fork.offset;
            if of == winner.1 && *link == Link::Up {
                return Some(());
            } else if of == loser.1 || *of == Endpoint::Address(loser.0) {
                let is_due = !is_catching_up || (insist && Instant::now() + limit / 2 > deadline);
                if is_due && looked_at.elapsed() < MAX_OBSERVATION_AGE {
                    line.ask(&replicaof(winner.1)).await.ok()?;
                }
            } else if of != winner.1 {
                return None;
            }
            sleep(POLL_INTERVAL).await;
        };
        let others =
            self.servers.nodes.iter_mut().filter(|line| line.address != self.from && line.address != self.to);
        let late = others.map(async |line| {
            let address = line.address;
            timeout(limit, follow(line)).await.err().map(|_| address)
        });
        join_all(late).await.into_iter().flatten().collect()
    }

    /// Whether the Sentinels must be told of this fate.
    pub fn is_news(&self, outcome: Outcome) -> bool {
        matches!(outcome, Outcome::Switched | Outcome::SwitchedWithFailure)
            || (matches!(outcome, Outcome::Reverted { .. }) && self.has_promoted_old)
    }

    /// Tells each Sentinel who is master, and tries again for a while unless a majority agrees.
    pub async fn announce(&mut self) -> AnnounceResult {
        let Some(epoch) = self.plan.epoch.filter(|_| self.sentinel_count > 0) else {
            return AnnounceResult::Agreed(0);
        };
        let (master, epoch) = match self.has_promoted_old {
            true => (&self.plan.from_endpoint, epoch + 1),
            false => (&self.plan.to_for_sentinels, epoch),
        };
        let announcement = Announcement {
            name: &self.servers.access.master_name,
            master,
            epoch,
            is_for_lone_sentinel: self.plan.has_lone_sentinel,
        };
        announcement.send(&mut self.servers.sentinels, self.sentinel_count).await
    }

    /// Clients that ask Sentinel count on being closed when the master changes.
    pub async fn evict(&mut self) -> RedisResult<()> {
        let old = self.servers.node(self.from);
        if old.inspect().await?.info.role != Role::Master {
            old.ask(&["CLIENT", "KILL", "TYPE", "normal"]).await?;
        }
        Ok(())
    }

    /// Makes the new roles outlast a restart. Returns the servers that could not.
    pub async fn persist(&mut self) -> Vec<(SocketAddr, RedisError)> {
        let rewrite = async |line: &mut AdminClient| {
            line.inspect().await.ok()?;
            line.ask(&["CONFIG", "REWRITE"]).await.err().map(|fault| (line.address, fault))
        };
        let nodes = self.servers.nodes.iter_mut().filter(|_| self.servers.access.rewrites_config);
        join_all(nodes.map(rewrite)).await.into_iter().flatten().collect()
    }

    async fn may_promote(&mut self) -> bool {
        let others =
            self.servers.nodes.iter_mut().filter(|line| line.address != self.from && line.address != self.to);
        let seen = join_all(others.map(AdminClient::inspect)).await;
        self.first_look.is_some_and(|at| at.elapsed() < PROMOTION_WINDOW)
            && seen.iter().flatten().all(|node| node.info.role != Role::Master)
    }

    async fn judge(&mut self, old: &ServerState, is_overdue: bool) -> Resolution {
        let target = self.servers.node(self.to);
        match outcome::resolve_by_old_master(&self.plan, old, is_overdue) {
            Some(Resolution::Wait) => {
                // The master waits for an acknowledgement, which a replica sends only once a second.
                let _ = timeout(SLOW_POLL_INTERVAL, target.tell(&["REPLCONF", "GETACK", "*"])).await;
                Resolution::Wait
            }
            Some(resolution) => resolution,
            None => outcome::resolve_by_both(
                &self.plan,
                old,
                &ServerState::of(target.inspect().await, &self.plan.to),
                is_overdue,
            ),
        }
    }
}

fn replicaof(master: &Endpoint) -> Vec<String> {
    vec!["REPLICAOF".into(), master.host(), master.port().to_string()]
}
