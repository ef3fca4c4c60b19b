//! Carries out each [`FinishStep`], for the driver or for a proxy that has taken over from it.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use futures::future::join_all;
use rolecall_redis::client::AdminClient;
use tokio::time::{sleep, timeout};

use super::outcome::{Outcome, Resolution, Resolver, SLOW_POLL_INTERVAL, ServerState};
use super::plan::SwitchoverPlan;
use super::steps::{FinishStep, StepResult};
use crate::failover::announce::AnnounceResult;
use crate::failover::members::MemberClients;
use crate::failover::repoint::{replicaof, repoint_replicas};
use crate::failover::{MAX_OBSERVATION_AGE, POLL_INTERVAL, cleanup};

/// After this time a server's death is no longer part of the switchover, and a person may be dealing with it.
const PROMOTION_WINDOW: Duration = Duration::from_secs(5);

pub struct Finisher {
    pub plan: SwitchoverPlan,
    pub members: MemberClients,
    pub from: SocketAddr,
    pub to: SocketAddr,
    /// The driver shows these to the user.
    pub warnings: Vec<String>,
    /// This counts the Sentinels that do not answer too.
    sentinel_count: usize,
    first_resolved_at: Option<Instant>,
    has_promoted_old: bool,
}

impl Finisher {
    pub fn new(plan: SwitchoverPlan, members: MemberClients, from: SocketAddr, to: SocketAddr) -> Self {
        let (sentinel_count, warnings) = (members.sentinels.len(), Vec::new());
        Self {
            plan,
            members,
            from,
            to,
            warnings,
            sentinel_count,
            first_resolved_at: None,
            has_promoted_old: false,
        }
    }

    /// The caller sets the deadline, since [`FinishStep::Resolve`] has none of its own.
    pub async fn perform(&mut self, step: FinishStep) -> StepResult {
        match step {
            FinishStep::Resolve { abort_after } => {
                return StepResult::Resolved(self.resolve(abort_after).await);
            }
            FinishStep::Announce(outcome) => return StepResult::Announced(self.announce(outcome).await),
            FinishStep::Repoint { outcome, limit, force } => {
                let Some(promotion) = outcome.promotion(&self.plan, self.from, self.to) else {
                    return StepResult::Done;
                };
                let late = repoint_replicas(&mut self.members, &promotion, limit, force).await;
                let warning = |server| format!("{server} has yet to sync with the new master");
                self.warnings.extend(late.iter().filter(|_| force).map(warning));
            }
            FinishStep::CloseOldClients => {
                let closed = cleanup::close_clients(self.members.server(self.from)).await;
                let warning = |error| format!("the old master keeps its direct clients: {error}");
                self.warnings.extend(closed.err().map(warning));
            }
            FinishStep::SaveRoles => {
                for (server, error) in cleanup::save_roles(&mut self.members).await {
                    let cause = format!("CONFIG REWRITE failed: {error}");
                    self.warnings
                        .push(format!("{server} will forget its role if it restarts, since {cause}"));
                }
            }
            FinishStep::Sleep(time) => sleep(time).await,
        }
        StepResult::Done
    }

    /// Tells each Sentinel who is master after that outcome.
    pub async fn announce(&mut self, outcome: Outcome) -> AnnounceResult {
        let announcement = outcome.announcement(&self.plan, &self.members.access.master_name);
        match announcement.filter(|_| self.sentinel_count > 0) {
            Some(announcement) => announcement.send(&mut self.members.sentinels, self.sentinel_count).await,
            None => AnnounceResult::Agreed(0),
        }
    }

    /// Watches the two servers until the outcome is known, and forces one where that is safe.
    async fn resolve(&mut self, abort_after: Duration) -> Outcome {
        let mut resolver = Resolver::new(abort_after, Instant::now());
        self.first_resolved_at.get_or_insert_with(Instant::now);
        loop {
            let asked_at = Instant::now();
            let resolution = match self.observe(&mut resolver, asked_at).await {
                Resolution::PromoteTarget | Resolution::PromoteOld if !self.may_promote().await => {
                    return Outcome::Superseded;
                }
                _ if asked_at.elapsed() > MAX_OBSERVATION_AGE => continue,
                resolution => resolution,
            };
            let promote = ["REPLICAOF", "NO", "ONE"];
            let sent = match resolution {
                Resolution::Over(Outcome::Reverted { target_may_claim, .. }) => {
                    return Outcome::Reverted { target_may_claim, by_promotion: self.has_promoted_old };
                }
                Resolution::Over(outcome) => {
                    self.first_resolved_at.take_if(|_| outcome == Outcome::Unchanged);
                    return outcome;
                }
                Resolution::Wait => {
                    sleep(if resolver.is_overdue() { SLOW_POLL_INTERVAL } else { POLL_INTERVAL }).await;
                    continue;
                }
                Resolution::Abort => {
                    let name = self.members.access.failover_command.clone();
                    self.members.server(self.from).failover(&name, &["ABORT"]).await
                }
                Resolution::DemoteTarget => {
                    self.members.server(self.to).ask(&replicaof(&self.plan.from_endpoint)).await
                }
                Resolution::PromoteTarget => self.members.server(self.to).ask(&promote).await,
                Resolution::PromoteOld => {
                    self.has_promoted_old = true;
                    self.members.server(self.from).ask(&promote).await
                }
            };
            // Another finisher may have been first, which the next observation will show.
            if sent.is_err() {
                sleep(SLOW_POLL_INTERVAL).await;
            }
        }
    }

    async fn observe(&mut self, resolver: &mut Resolver, asked_at: Instant) -> Resolution {
        let old = ServerState::of(self.members.server(self.from).inspect().await, &self.plan.from);
        let target = self.members.server(self.to);
        match resolver.observe_old_master(&self.plan, old, asked_at, Instant::now()) {
            Some(Resolution::Wait) => {
                // The master waits for an acknowledgement, which a replica sends by itself only once a second.
                let _ = timeout(SLOW_POLL_INTERVAL, target.tell(&["REPLCONF", "GETACK", "*"])).await;
                Resolution::Wait
            }
            Some(resolution) => resolution,
            None => {
                resolver.observe_target(&self.plan, &ServerState::of(target.inspect().await, &self.plan.to))
            }
        }
    }

    async fn may_promote(&mut self) -> bool {
        let is_other = |client: &&mut AdminClient| ![self.from, self.to].contains(&client.address);
        let seen = join_all(self.members.servers.iter_mut().filter(is_other).map(AdminClient::inspect)).await;
        self.first_resolved_at.is_some_and(|at| at.elapsed() < PROMOTION_WINDOW)
            && seen.iter().flatten().all(|server| !server.info.claims_master())
    }
}
