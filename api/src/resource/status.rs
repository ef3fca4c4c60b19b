//! The status that the controller writes. Nothing in it changes while the instance is steady.
//!
//! The comments on these types are the CRD's descriptions, so run `make crd docs` after changing one. `reasons`
//! defines the conditions. This file decides their values once no release serves the instance.

use std::time::SystemTime;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::jiff::Timestamp;
use kube::core::DynamicObject;
use rolecall_proxy::failover::{SwitchoverError, SwitchoverProgress};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ConditionType, Reason};

/// What the controller last saw.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RedisFailoverStatus {
    /// The generation of the spec that this status describes.
    pub observed_generation: i64,
    /// The master's pod.
    pub master: Option<String>,
    /// Redis pods that are the master or in sync with it, of those wanted.
    pub redis: String,
    /// Sentinels that answer, of those wanted.
    pub sentinels: String,
    /// The port on the proxy pods that leads to the master. The next one leads to the replicas.
    pub proxy_port: Option<i32>,
    /// The Redis pods.
    pub nodes: Vec<NodeStatus>,
    /// What a write's reply waits for, in the proxy that holds the lease. It is absent while no master serves.
    pub durability: Option<DurabilityStatus>,
    /// Ready, Available, Applied, UpToDate and Degraded.
    pub conditions: Vec<Condition>,
    /// Passwords that have been changed in their Secrets, and still work.
    pub old_passwords: Option<Vec<OldPasswordStatus>>,
    /// The master's memory against its maxmemory.
    pub memory: Option<MemoryStatus>,
    /// The latest ten changes of master, newest first. The latest that may have lost writes is always among them.
    pub master_changes: Vec<MasterChange>,
    /// The Redis process that last served as master. The next change of master is judged against it.
    pub master_process: Option<MasterProcess>,
    /// The latest switchover that was asked for with the annotation rolecall.dev/switchover.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub switchover: Option<SwitchoverStatus>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DurabilityStatus {
    /// The durability that is in force: Preferred, Required or Async.
    pub mode: String,
    /// The pods that must have a write before it is acknowledged.
    pub in_sync_replicas: Vec<String>,
    /// Whether the master acknowledges writes that no other pod has, although it has replicas to wait for.
    pub alone: bool,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MemoryStatus {
    /// The master's maxmemory, or 0 if it has none.
    pub maxmemory_bytes: i64,
    /// How much of it is used. It is rewritten only once it is 10 points off, so use the metrics for exact values.
    pub used_percent: Option<i64>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MasterChange {
    /// When the new master began to serve.
    pub at: String,
    /// The old master's pod.
    pub from: String,
    /// The new master's pod. It is the same one if the master restarted and became master again.
    pub to: String,
    /// Requested, Rollout, Switchover, PodDeleted, OOMKilled, Crashed, NodeLost, Unreachable, AllPodsRestarted, Restarted or Unknown.
    pub cause: String,
    /// How long clients could not write, in milliseconds.
    pub outage_ms: i64,
    /// It is false only if something shows that the new master has every acknowledged write.
    pub writes_may_be_lost: bool,
    /// If writes may be lost, those from before this time are safe.
    pub lost_since: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MasterProcess {
    /// Its pod.
    pub pod: String,
    /// Its run_id in INFO.
    pub run_id: String,
    /// Its master_replid in INFO.
    pub replication_id: String,
    /// When it was first seen to serve.
    pub since: String,
    /// When it last served. It is absent while it serves.
    pub last_seen_at: Option<String>,
    /// Whether it writes an append-only file.
    pub has_aof: bool,
    /// When its last snapshot was taken, if it writes no append-only file.
    pub saved_at: Option<String>,
    /// The replicas that were not in sync when it last served.
    pub replicas_behind: Vec<ReplicaBehind>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ReplicaBehind {
    /// The replica's pod.
    pub pod: String,
    /// When it fell behind.
    pub since: String,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct OldPasswordStatus {
    /// The user whose password was changed.
    pub user: String,
    /// When it stops working.
    pub valid_until: String,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SwitchoverStatus {
    /// The annotation rolecall.dev/switchover-id, or else a random one.
    pub id: String,
    /// Running, Succeeded, Refused (nothing was changed) or Interrupted.
    pub phase: String,
    /// When it began.
    pub started_at: String,
    /// The master's pod before.
    pub from: Option<String>,
    /// The master's pod after one that succeeded.
    pub to: Option<String>,
    /// Why it did not succeed.
    pub message: Option<String>,
    /// The longest that any client of the proxies waited, in milliseconds.
    pub held_ms: Option<i64>,
    /// How many clients of the proxies could not be moved, and were closed.
    pub closed_clients: Option<i64>,
    /// What was done, in order.
    pub steps: Vec<SwitchoverStep>,
    /// The problems that did not stop the switchover.
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SwitchoverStep {
    /// check, prepare, hold, retry, fence, promote, move, release or tidy.
    pub name: String,
    /// The milliseconds from the switchover's start to the end of this step.
    pub elapsed_ms: i64,
    /// What happened.
    pub detail: String,
}

impl RedisFailoverStatus {
    pub fn of(resource: &DynamicObject) -> Self {
        serde_json::from_value(resource.data["status"].clone()).unwrap_or_default()
    }

    pub fn condition(&self, kind: ConditionType) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.type_ == kind.as_str())
    }

    pub fn has_reason(&self, reason: Reason) -> bool {
        self.conditions.iter().any(|condition| condition.reason == reason.as_str())
    }

    pub fn is_true(&self, kind: ConditionType) -> bool {
        self.condition(kind).is_some_and(|condition| condition.status == "True")
    }

    pub fn last_possible_loss(&self) -> Option<SystemTime> {
        let change = self.master_changes.iter().find(|change| change.writes_may_be_lost)?;
        change.at.parse::<Timestamp>().ok().map(Into::into)
    }

    /// Makes the conditions say that the release is gone. Its proxies that still run leave that mark alone for a while.
    pub fn mark_not_served(&mut self, release: &str, now: Timestamp) {
        self.set_not_served(&format!("The release {release} was uninstalled or has no proxies"), now);
    }

    /// Makes the conditions say that no proxy is left. This mark names no release, so any proxy corrects it at once.
    pub fn mark_proxies_stopped(&mut self, now: Timestamp) {
        self.set_not_served("The last proxy has stopped", now);
    }

    fn set_not_served(&mut self, cause: &str, now: Timestamp) {
        self.durability = None;
        for condition in self.conditions.iter_mut().filter(|it| Reason::of(it) != Some(Reason::NotServed)) {
            condition.status = match ConditionType::of(condition) {
                Some(ConditionType::Applied | ConditionType::UpToDate) | None => "Unknown",
                Some(kind) => kind.status(false),
            }
            .into();
            condition.reason = Reason::NotServed.as_str().into();
            condition.message = format!("{cause}, so clients cannot reach Redis");
            condition.last_transition_time = Time(Timestamp::from_second(now.as_second()).unwrap_or(now));
        }
    }
}

impl SwitchoverStatus {
    pub const RUNNING: &str = "Running";
    pub const SUCCEEDED: &str = "Succeeded";
    pub const REFUSED: &str = "Refused";
    pub const INTERRUPTED: &str = "Interrupted";

    pub fn has_closed_clients(&self) -> bool {
        self.closed_clients.is_some_and(|count| count > 0)
    }

    /// What the clients saw of one that succeeded, as a sentence without its subject.
    pub fn impact(&self) -> String {
        let closed = match self.closed_clients.unwrap_or_default() {
            0 => "none was closed".into(),
            1 => "1 client was closed".into(),
            count => format!("{count} clients were closed"),
        };
        format!("waited for at most {} ms, and {closed}", self.held_ms.unwrap_or_default())
    }

    pub fn phase_after<T>(result: &Result<T, SwitchoverError>) -> &'static str {
        match result {
            Ok(_) => Self::SUCCEEDED,
            Err(SwitchoverError::Refused(_)) => Self::REFUSED,
            Err(SwitchoverError::Interrupted(_)) => Self::INTERRUPTED,
        }
    }
}

impl From<SwitchoverProgress> for SwitchoverStep {
    fn from(SwitchoverProgress { name, elapsed_ms, detail }: SwitchoverProgress) -> Self {
        Self { name, elapsed_ms: elapsed_ms as i64, detail }
    }
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeStatus {
    /// The pod.
    pub name: String,
    /// master, replica, loading, claimant (says master, but is not) or unknown.
    pub role: String,
    /// Whether it is the master, or a replica that is linked and within a second of it.
    pub in_sync: bool,
    /// How far a linked replica is behind: 0 while in sync, else rounded up to a power of two.
    pub lag_bytes: Option<i64>,
}
