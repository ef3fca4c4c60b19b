//! Decides from its two servers alone how a switchover has ended, or what would end it.
//!
//! Several processes may decide at once, and some may be late. So each resolution is safe to repeat, and a role
//! changes only on a server whose history is this switchover's own. An abort is safe at any time.
//!
//! | What dies | With Sentinels | Without |
//! |---|---|---|
//! | The target, before its promotion | The master keeps the role | The same |
//! | The old master, before the promotion | Sentinel fails over | The target is promoted |
//! | The old master, after it | The target is master | The same |
//! | The target, after it | Sentinel fails over. With a lone one, the old master is promoted | The old master is promoted |

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rolecall_redis::client::InspectedServer;
use rolecall_redis::error::{RedisError, RedisResult};
use rolecall_redis::info::{MasterLink, Role, ServerInfo};
use rolecall_redis::run_id::RunId;

use super::plan::SwitchoverPlan;
use crate::failover::announce::Announcement;
use crate::failover::repoint::Promotion;

/// The servers are polled this often once the switchover is overdue. A reply that takes longer counts as a stall.
pub const SLOW_POLL_INTERVAL: Duration = Duration::from_millis(50);
const MAX_STALL: Duration = Duration::from_secs(2);

#[derive(Clone, Debug)]
pub enum ServerState {
    Alive(Box<ServerInfo>),
    Dead,
    Restarted,
    Silent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The target is master, and has every write.
    Switched,
    /// The target has the role as far as Sentinel should know, but one of the two has failed.
    SwitchedWithFailure {
        /// The old master is silent, and a finisher that still reaches it may abort the handover.
        old_may_revert: bool,
    },
    /// The old master never gave the role up.
    Unchanged,
    /// The old master gave the role up, and has it again.
    Reverted {
        /// The target is silent and may claim to be master when it wakes, and there is no Sentinel to demote it.
        target_may_claim: bool,
        /// This finisher promoted the old master, because the target died after taking the role.
        by_promotion: bool,
    },
    /// Sentinel, or a person, decides from here.
    Superseded,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resolution {
    Wait,
    Abort,
    DemoteTarget,
    /// These two are for instances with no Sentinel or a lone one, where nobody else would replace a dead server.
    PromoteTarget,
    PromoteOld,
    Over(Outcome),
}

/// Turns a series of observations into resolutions, and keeps track of when the switchover is overdue.
pub struct Resolver {
    abort_after: Duration,
    started: Instant,
    handing_over_since: Option<Instant>,
    stalled: Duration,
    is_overdue: bool,
    old: ServerState,
}

impl Resolver {
    pub fn new(abort_after: Duration, started: Instant) -> Self {
        let (stalled, old) = (Duration::ZERO, ServerState::Silent);
        Self { abort_after, started, handing_over_since: None, stalled, is_overdue: false, old }
    }

    /// Returns `None` if the target must be observed too.
    pub fn observe_old_master(
        &mut self,
        plan: &SwitchoverPlan,
        old: ServerState,
        asked_at: Instant,
        now: Instant,
    ) -> Option<Resolution> {
        // A master that steps down closes its blocked clients before it calls the target, which takes a second
        // for ten thousand. That time says nothing about the target.
        if now - asked_at > SLOW_POLL_INTERVAL {
            self.stalled = MAX_STALL.min(self.stalled + (now - asked_at));
        }
        // A FAILOVER that begins while we watch is another driver's, and gets its own time.
        let is_handing_over = matches!(&old, ServerState::Alive(old) if old.is_handing_over);
        self.handing_over_since = is_handing_over.then(|| self.handing_over_since.unwrap_or(asked_at));
        self.is_overdue = match self.handing_over_since {
            Some(since) => now - since > self.abort_after + self.stalled,
            None => now - self.started > self.abort_after,
        };
        self.old = old;
        resolve_by_old_master(plan, &self.old, self.is_overdue)
    }

    pub fn observe_target(&self, plan: &SwitchoverPlan, target: &ServerState) -> Resolution {
        resolve_by_both(plan, &self.old, target, self.is_overdue)
    }

    pub fn is_overdue(&self) -> bool {
        self.is_overdue
    }
}

impl Outcome {
    /// Returns whether a server was promoted, so that the Sentinels and the other replicas must be told.
    pub fn is_promotion(self) -> bool {
        matches!(
            self,
            Self::Switched | Self::SwitchedWithFailure { .. } | Self::Reverted { by_promotion: true, .. }
        )
    }

    /// `from` and `to` are the addresses at which the caller reaches the plan's two servers.
    pub fn promotion(self, plan: &SwitchoverPlan, from: SocketAddr, to: SocketAddr) -> Option<Promotion<'_>> {
        let (from, to) = ((from, &plan.from_endpoint), (to, &plan.to_endpoint));
        self.is_promotion().then(|| match self {
            Self::Reverted { .. } => Promotion { from: to, to: from, parent_history: None },
            _ => Promotion { from, to, parent_history: Some(&plan.history) },
        })
    }

    /// Returns what the Sentinels must be told after a promotion, if there are any.
    pub fn announcement<'a>(self, plan: &'a SwitchoverPlan, name: &'a str) -> Option<Announcement<'a>> {
        let (master, epoch) = match self {
            Self::Reverted { .. } => (&plan.from_endpoint, plan.epoch? + 1),
            _ => (&plan.to_for_sentinels, plan.epoch?),
        };
        let old_may_revert = self == Self::SwitchedWithFailure { old_may_revert: true };
        Some(Announcement {
            name,
            master,
            epoch,
            is_for_lone_sentinel: plan.has_lone_sentinel,
            old_may_revert,
        })
    }
}

impl ServerState {
    pub fn of(seen: RedisResult<InspectedServer>, expected: &RunId) -> Self {
        match seen {
            Ok(server) if server.info.run_id == *expected => Self::Alive(server.info.into()),
            Ok(_) => Self::Restarted,
            Err(RedisError::Refused) => Self::Dead,
            Err(_) => Self::Silent,
        }
    }
}

/// Decides the usual cases without observing the target, which may be hanging.
fn resolve_by_old_master(plan: &SwitchoverPlan, old: &ServerState, is_overdue: bool) -> Option<Resolution> {
    let ServerState::Alive(old) = old else { return None };
    match &old.role {
        _ if old.is_handing_over => Some(if is_overdue { Resolution::Abort } else { Resolution::Wait }),
        Role::Master => (old.history.id == plan.history).then_some(Resolution::Over(Outcome::Unchanged)),
        Role::Replica { of, .. } => {
            (of.as_ref() != Some(&plan.to_endpoint)).then_some(Resolution::Over(Outcome::Superseded))
        }
    }
}

/// The target must have been seen after the old master.
fn resolve_by_both(
    plan: &SwitchoverPlan,
    old: &ServerState,
    target: &ServerState,
    is_overdue: bool,
) -> Resolution {
    use ServerState::{Alive, Dead, Restarted, Silent};
    let is_promoted = |server: &ServerInfo| {
        server.claims_master() && server.fork.as_ref().is_some_and(|fork| fork.id == plan.history)
    };
    // A firewall can refuse a connection too, so the survivor must also have lost its link to the other server.
    let replace = |survivor: &ServerInfo, resolution| {
        if survivor.link() == Some(MasterLink::Up) { Resolution::Wait } else { resolution }
    };
    let has_sentinels = plan.epoch.is_some();
    // Telling a lone Sentinel makes it forget the replicas, and a dead master cannot remind it.
    let can_leave_it_to_sentinel = has_sentinels && !plan.has_lone_sentinel;
    let has_taken_writes =
        |server: &ServerInfo| server.fork.as_ref().is_none_or(|fork| fork.offset != server.history.offset);
    let outcome = match (old, target) {
        // Sentinel may have elected the target since, and it demotes a stray master by itself.
        (Alive(old), Alive(target)) if old.claims_master() && is_promoted(target) => {
            if !has_sentinels && !has_taken_writes(target) {
                return Resolution::DemoteTarget;
            }
            Outcome::Superseded
        }
        (Alive(old), _) if old.claims_master() => Outcome::Reverted {
            target_may_claim: matches!(target, Silent) && !has_sentinels,
            by_promotion: false,
        },
        (Alive(_), Alive(target)) if is_promoted(target) => Outcome::Switched,
        (Alive(_), Alive(_)) => Outcome::Superseded,
        (Alive(old), Dead) if !can_leave_it_to_sentinel => return replace(old, Resolution::PromoteOld),
        (Alive(_), Silent) if !is_overdue || !can_leave_it_to_sentinel => return Resolution::Wait,
        (Alive(_), Restarted) if !can_leave_it_to_sentinel => Outcome::Superseded,
        // Sentinel replaces a master that is down far sooner than one that says it is a replica.
        (Alive(_), Dead | Restarted | Silent) => Outcome::SwitchedWithFailure { old_may_revert: false },
        (Silent, Alive(target)) if is_promoted(target) && is_overdue => {
            Outcome::SwitchedWithFailure { old_may_revert: true }
        }
        (Silent, _) => return Resolution::Wait,
        (Dead | Restarted, Alive(target)) if is_promoted(target) => {
            Outcome::SwitchedWithFailure { old_may_revert: false }
        }
        (Dead, Alive(target)) if !has_sentinels && target.history.id == plan.history => {
            return replace(target, Resolution::PromoteTarget);
        }
        (Dead | Restarted, _) => Outcome::Superseded,
    };
    Resolution::Over(outcome)
}

#[cfg(test)]
mod tests {
    use rolecall_redis::info::History;

    use super::super::plan::tests::{planned, server};
    use super::*;

    /// Returns a server whose history `id` branched off `parent`.
    fn forked(role: Role, id: &str, parent: &str) -> ServerState {
        let [history, fork] = [id, parent].map(|id| History { id: id.into(), offset: 50 });
        ServerState::Alive(Box::new(ServerInfo { role, history, fork: Some(fork), ..server(1).info }))
    }

    fn resolve(old: &ServerState, target: &ServerState, epoch: Option<u64>, is_overdue: bool) -> Resolution {
        let plan = SwitchoverPlan { epoch, ..planned([server(1), server(2)], &[]).unwrap() };
        resolve_by_old_master(&plan, old, is_overdue)
            .unwrap_or_else(|| resolve_by_both(&plan, old, target, is_overdue))
    }

    fn demoted(link: MasterLink) -> ServerState {
        forked(Role::Replica { of: "10.0.0.1:6379".parse().ok(), link }, "new", "h")
    }

    #[test]
    fn nothing_is_decided_while_redis_can_still_go_either_way() {
        let stuck = ServerState::Alive(Box::new(ServerInfo { is_handing_over: true, ..server(0).info }));
        let promoted = forked(Role::Master, "new", "h");
        assert_eq!(resolve(&stuck, &promoted, None, false), Resolution::Wait);
        assert_eq!(resolve(&stuck, &promoted, None, true), Resolution::Abort);
        assert_eq!(
            resolve(&ServerState::Silent, &ServerState::Alive(server(1).info.into()), Some(1), true),
            Resolution::Wait
        );
        assert_eq!(
            resolve(&demoted(MasterLink::Up), &promoted, None, true),
            Resolution::Over(Outcome::Switched)
        );
    }

    #[test]
    fn a_target_is_demoted_only_for_this_switchovers_own_abort() {
        let (untouched, aborted) =
            (ServerState::Alive(server(0).info.into()), forked(Role::Master, "back", "h"));
        let stray = forked(Role::Master, "new", "h");
        assert_eq!(resolve(&aborted, &stray, None, true), Resolution::DemoteTarget);
        // In these two cases, a later switchover promoted the target between the two observations.
        assert_eq!(resolve(&untouched, &stray, None, true), Resolution::Over(Outcome::Unchanged));
        let later = forked(Role::Master, "later", "back");
        assert_eq!(
            resolve(&aborted, &later, None, true),
            Resolution::Over(Outcome::Reverted { target_may_claim: false, by_promotion: false })
        );
    }

    #[test]
    fn a_target_that_may_have_taken_writes_is_never_demoted() {
        let (aborted, mut elected) = (forked(Role::Master, "back", "h"), forked(Role::Master, "new", "h"));
        assert_eq!(resolve(&aborted, &elected, Some(1), true), Resolution::Over(Outcome::Superseded));
        if let ServerState::Alive(elected) = &mut elected {
            elected.history.offset += 1;
        }
        assert_eq!(resolve(&aborted, &elected, None, true), Resolution::Over(Outcome::Superseded));
    }

    #[test]
    fn only_where_sentinel_cannot_and_only_for_the_dead_is_anyone_promoted() {
        let replica = |link| forked(Role::Replica { of: None, link }, "h", "older");
        assert_eq!(
            resolve(&ServerState::Dead, &replica(MasterLink::Lost), None, false),
            Resolution::PromoteTarget
        );
        assert_eq!(
            resolve(&demoted(MasterLink::Lost), &ServerState::Dead, None, false),
            Resolution::PromoteOld
        );
        let lone = SwitchoverPlan {
            epoch: Some(1),
            has_lone_sentinel: true,
            ..planned([server(1), server(2)], &[]).unwrap()
        };
        assert_eq!(
            resolve_by_both(&lone, &demoted(MasterLink::Lost), &ServerState::Dead, false),
            Resolution::PromoteOld
        );
        for (old, target, epoch, resolution) in [
            (ServerState::Dead, replica(MasterLink::Up), None, Resolution::Wait),
            (ServerState::Silent, replica(MasterLink::Lost), None, Resolution::Wait),
            (demoted(MasterLink::Lost), ServerState::Silent, None, Resolution::Wait),
            (ServerState::Dead, replica(MasterLink::Lost), Some(1), Resolution::Over(Outcome::Superseded)),
            (
                demoted(MasterLink::Lost),
                ServerState::Dead,
                Some(1),
                Resolution::Over(Outcome::SwitchedWithFailure { old_may_revert: false }),
            ),
        ] {
            assert_eq!(resolve(&old, &target, epoch, true), resolution, "{old:?} {target:?}");
        }
    }
}
