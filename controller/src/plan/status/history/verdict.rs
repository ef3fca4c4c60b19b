//! The cause of one change of master, and which writes it may have lost.
//!
//! Replication is asynchronous and fsync is periodic, so loss counts as possible unless something rules it out. The
//! durability does not, since a second fault can defeat it and some clients may bypass the proxies.
//!
//! Only a handover, or a restart in place that is known to have kept everything, rules it out. The time from which
//! writes may be lost errs on the early side.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use rolecall_api::resource::{MasterChange, MasterProcess, Reason, SwitchoverStatus};
use rolecall_proxy::topology::changes::ServingMaster;
use rolecall_redis::info::ServerInfo;

use super::ending::ProcessEnd;
use super::{HistoryInput, parse, text, timestamp};
use crate::plan::pod_state;

/// This covers 2 s of writes that were not synced or replicated, and the 3 s that the status takes to show trouble.
const SAFETY_MARGIN: Duration = Duration::from_secs(5);
/// With `appendfsync no`, Linux writes the AOF out within this time.
const KERNEL_FLUSH_INTERVAL: Duration = Duration::from_secs(30);
/// When all pods are deleted, the replicas restart up to this long before the master has stopped.
const RESTART_SPREAD: Duration = Duration::from_secs(10);
/// Kubernetes rounds creation times down to this.
const SECOND: Duration = Duration::from_secs(1);
const MAX_SWITCHOVER_TIME: Duration = Duration::from_secs(60);

pub struct MasterTransition<'a> {
    pub old: &'a MasterProcess,
    pub last_seen: Timestamp,
    /// This is what the old master last said, if this proxy heard it.
    pub last_info: Option<&'a ServerInfo>,
    pub new: &'a ServingMaster,
    pub new_pod: &'a str,
    pub is_handover: bool,
}

impl HistoryInput<'_> {
    pub(super) fn judge(&self, change: &MasterTransition<'_>) -> MasterChange {
        let (at, ending) =
            (timestamp(change.new.at), self.pods.ending(&change.old.pod, change.last_seen, self.now));
        let may_be_lost = !change.is_handover && !self.has_kept_everything(change, ending);
        MasterChange {
            at: text(at),
            from: change.old.pod.clone(),
            to: change.new_pod.into(),
            cause: self.cause(change, ending).into(),
            outage_ms: (at.as_millisecond() - change.last_seen.as_millisecond()).max(0),
            writes_may_be_lost: may_be_lost,
            lost_since: may_be_lost.then(|| text(self.lost_since(change))),
        }
    }

    fn cause(&self, change: &MasterTransition<'_>, ending: Option<ProcessEnd>) -> &'static str {
        let is_rolling =
            || self.before.has_reason(Reason::RollingOut) || self.before.has_reason(Reason::Scaling);
        match ending {
            _ if change.is_handover && self.was_requested(change) => "Requested",
            Some(ProcessEnd::Stopping | ProcessEnd::Clean) if change.is_handover => "PodDeleted",
            _ if change.is_handover && is_rolling() => "Rollout",
            _ if change.is_handover => "Switchover",
            Some(ProcessEnd::OutOfMemory) => "OOMKilled",
            _ if self.have_all_restarted(change) => "AllPodsRestarted",
            _ if let Some(cause) = ending.and_then(failure) => cause,
            Some(_) if !self.is_pod_older(&change.old.pod, change.last_seen) => "PodDeleted",
            Some(ProcessEnd::Stopping) => "PodDeleted",
            _ if change.is_same_pod() || ending.is_some() => "Restarted",
            _ if self.is_silent(&change.old.pod) => "Unreachable",
            _ => "Unknown",
        }
    }

    fn was_requested(&self, change: &MasterTransition<'_>) -> bool {
        self.before.switchover.as_ref().is_some_and(|it| {
            it.phase != SwitchoverStatus::REFUSED
                && it.from.as_ref() == Some(&change.old.pod)
                && parse(&it.started_at).is_some_and(|at| change.last_seen < at + MAX_SWITCHOVER_TIME)
        })
    }

    fn have_all_restarted(&self, change: &MasterTransition<'_>) -> bool {
        let mut starts = self.topology.nodes.iter().filter_map(|node| node.info.as_ref()?.usage.started_at);
        self.membership.redis.len() > 1
            && change.has_restarted()
            && starts.all(|at| timestamp(at) + RESTART_SPREAD > change.last_seen)
    }

    fn is_silent(&self, pod: &str) -> bool {
        let address = self.key.member(pod).and_then(|(component, it)| self.membership.address(component, it));
        self.topology
            .nodes
            .iter()
            .any(|it| Some(it.address) == address && ["silent", "connecting"].contains(&it.contact))
    }

    fn has_kept_everything(&self, change: &MasterTransition<'_>, ending: Option<ProcessEnd>) -> bool {
        let is_clean = ending == Some(ProcessEnd::Clean);
        // Even a master that shuts down cleanly waits for its replicas only for a while.
        if !change.is_same_pod() || !self.has_kept_volume(change) {
            return false;
        }
        if change.old.has_aof {
            return is_clean || self.membership.redis_setting("appendfsync").is_some_and(|it| it == "always");
        }
        // A snapshot tells its offset, unless the master has never had a replica.
        match change.last_info.filter(|last| change.new.info.forked_from(&last.history)) {
            Some(_) => change.has_last_offset() && ending.and_then(failure).is_none(),
            None => is_clean && self.takes_snapshots(),
        }
    }

    fn lost_since(&self, change: &MasterTransition<'_>) -> Timestamp {
        let (old, new) = (change.old, &change.new.info);
        let created = self.objects.resource().and_then(|it| it.creation_timestamp()).map(|it| it.0);
        let behind =
            old.replicas_behind.iter().find(|it| it.pod == change.new_pod).and_then(|it| parse(&it.since));
        let in_sync_until =
            behind.map_or(change.last_seen, |since| since.min(change.last_seen)) - SAFETY_MARGIN;
        let descends = new.fork.as_ref().is_some_and(|fork| fork.id == old.replication_id);
        let safe_until = match (change.has_restarted(), descends) {
            (false, true) if change.has_last_offset() => Some(change.last_seen - SAFETY_MARGIN),
            // A master that is cut off from its replicas can take writes until Sentinel gives it up.
            (false, true) => Some(in_sync_until - self.membership.down_after()),
            (false, false) => parse(&old.since),
            _ if !self.has_kept_volume(change) => None,
            _ if old.has_aof => match self.membership.redis_setting("appendfsync").as_deref() {
                Some("no") => Some(in_sync_until - KERNEL_FLUSH_INTERVAL),
                _ => Some(in_sync_until),
            },
            _ if change.is_same_pod() && self.takes_snapshots() => old.saved_at.as_deref().and_then(parse),
            (true, true) => parse(&old.since),
            (true, false) => None,
        };
        // Where nothing is known to be safe, every write since the instance was created may be lost.
        safe_until.max(created).unwrap_or_default()
    }

    fn takes_snapshots(&self) -> bool {
        self.membership.redis_setting("save").is_none_or(|points| !points.is_empty())
    }

    /// Says whether the new master's data folder was there when the old master last served.
    fn has_kept_volume(&self, change: &MasterTransition<'_>) -> bool {
        let claim = self.objects.pods.get(change.new_pod).and_then(|pod| pod_state::claims(pod).next());
        match claim {
            Some(claim) => {
                let created = self.objects.claims.get(claim).and_then(|claim| claim.creation_timestamp());
                created.is_some_and(|at| at.0 <= change.last_seen)
            }
            None => self.is_pod_older(change.new_pod, change.last_seen),
        }
    }

    fn is_pod_older(&self, pod: &str, than: Timestamp) -> bool {
        self.objects
            .pods
            .get(pod)
            .and_then(|pod| pod.creation_timestamp())
            .is_some_and(|at| at.0 < than - SECOND)
    }
}

impl MasterTransition<'_> {
    fn is_same_pod(&self) -> bool {
        self.old.pod == self.new_pod
    }

    /// Says whether the new master's process began after the old master's end, so that its data comes from a disk.
    fn has_restarted(&self) -> bool {
        self.is_same_pod() || self.new.info.usage.started_at.is_some_and(|at| timestamp(at) > self.last_seen)
    }

    fn has_last_offset(&self) -> bool {
        self.last_info.is_some_and(|last| self.new.info.continues(&last.history))
    }
}

pub fn failure(ending: ProcessEnd) -> Option<&'static str> {
    match ending {
        ProcessEnd::OutOfMemory => Some("OOMKilled"),
        ProcessEnd::Crashed => Some("Crashed"),
        ProcessEnd::NodeLost => Some("NodeLost"),
        ProcessEnd::Stopping | ProcessEnd::Clean => None,
    }
}

pub fn is_vague(cause: &str) -> bool {
    ["Unreachable", "Restarted", "Unknown"].contains(&cause)
}
