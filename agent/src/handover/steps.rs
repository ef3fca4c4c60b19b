//! The decisions of a handover, which do no I/O. The agent and the simulation both carry them out.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rolecall_redis::error::{RedisError, RedisResult};
use rolecall_redis::info::ServerInfo;
use rolecall_servers::snapshot::{ManagedView, TopologySnapshot};

/// Pods that are deleted together get this long to make themselves unpromotable.
const SETTLE_DELAY: Duration = Duration::from_millis(500);
/// Another switchover may be under way, or a replica about to be fit. The rest of the grace period is for saving.
const RETRY_TIMEOUT: Duration = Duration::from_secs(3);
/// A slow command or a fork can keep a server from answering for seconds, while it still has the role.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HandoverStep {
    /// Set this server's priority to 0. To the proxies that also means that the pod is stopping.
    MakeUnpromotable,
    Sleep(Duration),
    /// Find out whether this server is master.
    CheckRole,
    /// Make each of [`stray_masters`] a replica, so that it can be barred until it has synced.
    DemoteStrays,
    /// Do what [`ReplicaFitness`] says of each other server, and find out whether any is promotable.
    BarStaleReplicas,
    SwitchOver,
    /// The server is a replica, so it can stop without loss.
    Done,
    /// The server must stop although it is master.
    GiveUp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HandoverResult {
    Done,
    IsReplica,
    NonePromotable,
    SwitchoverFailed,
}

/// The order of a handover's steps.
///
/// | Step | Next step |
/// |---|---|
/// | `MakeUnpromotable` | `Sleep` |
/// | `Sleep` | `CheckRole` |
/// | `CheckRole` | `Done` for a replica. Otherwise `DemoteStrays` after a failed attempt, and `BarStaleReplicas` |
/// | `BarStaleReplicas` | `SwitchOver`, or after a failed attempt `GiveUp` if it is late or none is promotable |
/// | `SwitchOver` | `Done`, or `Sleep` if it failed |
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HandoverSteps {
    step: HandoverStep,
    step_started: Instant,
    deadline: Instant,
    retry_until: Instant,
    failures: u32,
}

impl HandoverSteps {
    pub fn new(now: Instant) -> Self {
        let (deadline, retry_until) = (now + SILENCE_TIMEOUT, now + RETRY_TIMEOUT);
        Self { step: HandoverStep::MakeUnpromotable, step_started: now, deadline, retry_until, failures: 0 }
    }

    pub fn current(&self) -> HandoverStep {
        self.step
    }

    /// A silent server is asked again until this time.
    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    /// Takes the result of the current step, and goes on to the next.
    pub fn advance(&mut self, result: HandoverResult, now: Instant) {
        use HandoverStep::*;
        if matches!(self.step, MakeUnpromotable | CheckRole) {
            // The time in which this server is silent is not taken from the attempts.
            self.retry_until += now - self.step_started;
        }
        self.failures += u32::from(result == HandoverResult::SwitchoverFailed);
        // One attempt can use up the time by waiting for a slow reply, so a second one is always made.
        let is_late = (now > self.retry_until && self.failures > 1) || now > self.deadline;
        let is_hopeless = self.failures > 0 && (is_late || result == HandoverResult::NonePromotable);
        self.step_started = now;
        self.step = match (self.step, result) {
            (MakeUnpromotable, _) | (SwitchOver, HandoverResult::SwitchoverFailed) => Sleep(SETTLE_DELAY),
            (Sleep(_), _) => CheckRole,
            (CheckRole, HandoverResult::IsReplica) | (SwitchOver, _) => Done,
            (CheckRole, _) if self.failures > 0 => DemoteStrays,
            (CheckRole | DemoteStrays, _) => BarStaleReplicas,
            (BarStaleReplicas, _) if is_hopeless => GiveUp,
            (BarStaleReplicas, _) => SwitchOver,
            (last @ (Done | GiveUp), _) => last,
        };
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplicaFitness {
    Promotable,
    /// It must be made unpromotable. Sentinel would promote it for a while yet, and it would then overwrite what
    /// this master is about to save.
    Stale,
    Unpromotable,
}

impl ReplicaFitness {
    /// `is_listed` says whether the stopping master still lists that server as its replica.
    pub fn of(replica: &RedisResult<ServerInfo>, is_listed: bool) -> Self {
        match replica {
            // The replica may only be slow.
            Err(RedisError::Silent) if is_listed => Self::Promotable,
            Ok(replica) if replica.priority > 0 && replica.is_in_sync() => Self::Promotable,
            Ok(replica) if replica.priority > 0 => Self::Stale,
            _ => Self::Unpromotable,
        }
    }
}

/// Returns the other servers that say they are master, as the target of an aborted switchover does. Sentinel would
/// demote them in about 10 s, but if this master stops first, Sentinel promotes one whatever its priority and its data.
pub fn stray_masters(snapshot: &TopologySnapshot, ordinal: usize, address: SocketAddr) -> Vec<usize> {
    let is_sure = |view: &ManagedView| view.master == address && !view.doubts_master();
    let is_undisputed = snapshot.named().is_some() && snapshot.views().all(is_sure);
    let own = snapshot.server(ordinal).filter(|own| own.claims_master() && is_undisputed);
    let Some(own) = own else { return Vec::new() };
    let claimants = snapshot.claimants().filter(|(other, _)| *other != ordinal);
    // A server that was promoted from this one may be its successor.
    claimants.filter(|(_, server)| !server.descends_from(&own.history)).map(|(other, _)| other).collect()
}

#[cfg(test)]
mod tests {
    use rolecall_servers::snapshot::SentinelState;

    use super::*;

    fn master(history: &str, parent: &str) -> RedisResult<ServerInfo> {
        let server = format!("redis_version:8.8.0\nrun_id:{history}\nloading:0\nrole:master");
        let ids = format!("master_replid:{history}\nmaster_replid2:{parent}");
        Ok(ServerInfo::parse(&format!("{server}\n{ids}\nmaster_repl_offset:9\nsecond_repl_offset:5"))
            .unwrap())
    }

    #[test]
    fn a_stopping_master_demotes_the_target_of_an_aborted_switchover_but_never_a_successor() {
        let address = ([10, 0, 0, 0], 6379).into();
        let demoted = |other, failing_over| {
            let watch = ManagedView { failing_over, ..ManagedView::of(address, 1) };
            let sentinels = vec![Ok(SentinelState { view: Some(watch), other_names: Vec::new() }); 3];
            stray_masters(
                &TopologySnapshot { servers: vec![master("ours", "old"), other], sentinels },
                0,
                address,
            )
        };
        assert_eq!(demoted(master("theirs", "old"), false), [1]);
        assert!(demoted(master("theirs", "old"), true).is_empty());
        assert!(demoted(master("theirs", "ours"), false).is_empty());
    }
}
