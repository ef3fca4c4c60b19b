//! The types and the reasons of the status conditions, and what to do about each reason.
//!
//! A status stores both as text, so that one from a later release can still be read whole. The code compares only
//! these types. To add a reason, add a variant with its advice, and cover it in `docs/runbook.md`.
//!
//! To add a condition, add a [`ConditionType`] with a [`Reason`] for when it is healthy, and compute it in the
//! controller's `plan::status`. In this crate's `status.rs`, name it in the comment on `conditions`, and choose its
//! value in `set_not_served`. Describe it in `docs/reference/resource.md`.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use strum::{Display, EnumMessage, EnumString, IntoStaticStr, VariantArray};

#[derive(Clone, Copy, Debug, EnumString, IntoStaticStr, PartialEq, Eq, VariantArray)]
pub enum ConditionType {
    Ready,
    Available,
    Applied,
    UpToDate,
    /// This is the only condition that is true when something is wrong.
    Degraded,
}

impl ConditionType {
    /// Returns `None` for a type that this release does not know.
    pub fn of(condition: &Condition) -> Option<Self> {
        condition.type_.parse().ok()
    }

    pub fn as_str(self) -> &'static str {
        self.into()
    }

    /// Returns the reason that the condition has while nothing is wrong.
    pub fn healthy_reason(self) -> Reason {
        match self {
            Self::Ready => Reason::Ready,
            Self::Available => Reason::Available,
            Self::Applied => Reason::Applied,
            Self::UpToDate => Reason::UpToDate,
            Self::Degraded => Reason::Sound,
        }
    }

    /// Returns the text of the condition's `status` field.
    pub fn status(self, is_healthy: bool) -> &'static str {
        if is_healthy == (self == Self::Degraded) { "False" } else { "True" }
    }
}

/// Says why a condition has its status. A variant's name is the text that the status stores.
///
/// Users read a variant's comment, which is one line, as its [advice](Self::advice). A healthy reason has none.
#[derive(
    Clone, Copy, Debug, Display, EnumMessage, EnumString, IntoStaticStr, PartialEq, Eq, VariantArray,
)]
pub enum Reason {
    Ready,
    Available,
    Applied,
    UpToDate,
    Sound,
    /// Correct the field that the message names, or undo the change. The instance goes on serving meanwhile.
    InvalidSpec,
    /// Create the object that the message names, or undo the change. The instance goes on serving meanwhile.
    CannotApply,
    /// Correct or remove the line of customConfig that the message names.
    SettingRefused,
    /// Create the user's Secret, or correct its rules in spec.auth.users. The user keeps its earlier password and rights meanwhile.
    UserRefused,
    /// Put a valid certificate into the Secret that spec.tls names. The earlier one stays in force until it expires.
    CertificateRefused,
    /// Run kubectl logs for the pod that the message names, and delete the pod if it stays stuck. A change of CA waits for it.
    CertificateNotLoaded,
    /// Run the command in the message. Helm never upgrades a CRD.
    OutdatedCRD,
    /// Restore the record that the message names, or remove it with the command there, and the controller writes a new one. Before you remove the last master's record, remove any spec.bootstrapNode.
    DamagedRecord,
    /// A later release has managed this instance, so upgrade rolecall again. Until then the instance serves and fails over, but the controller leaves it alone.
    NewerFormat,
    /// Run rolecall resume when the work by hand is done. Until then the controller applies nothing, and does not recover the instance.
    Paused,
    /// Stop the field manager that the message names, and then run rolecall pause and rolecall resume.
    OtherWriter,
    /// Wait. If it lasts, check the condition Applied, and run kubectl describe for the pods.
    Starting,
    /// Wait a few seconds.
    Promoting,
    /// Wait for down-after and a few seconds more. If it lasts, run kubectl logs for the Sentinels.
    FailingOver,
    /// Wait until that pod has read its data. kubectl describe pod shows how far it is.
    Loading,
    /// Wait for down-after. If it lasts, check the network between the proxies and the master's pod, or run the command in the message if there is one.
    NoMaster,
    /// No proxy has added itself to the Service. Run kubectl logs for the proxies, and check their right to write EndpointSlices.
    NoEndpoints,
    /// Run kubectl describe and kubectl logs for the replicas, to see why they are not in sync. To take writes without them, remove min-replicas-to-write from customConfig, and set durability to Preferred.
    NotEnoughReplicas,
    /// Raise the memory in spec.redis.resources, or delete keys. Set a maxmemory-policy that evicts only if the data is a cache. Reads and deletes go on meanwhile.
    MemoryFull,
    /// Run CLIENT UNPAUSE on the master, or FAILOVER ABORT if a FAILOVER command is stuck there.
    WritesPaused,
    /// Close idle clients, or raise maxclients in customConfig.
    TooManyClients,
    /// Scale the proxies up, install the release again, or name another in the annotation rolecall.dev/release. The Redis pods and their data are still there.
    NotServed,
    /// Correct the annotation rolecall.dev/release, or install that release with this instance in its scope. The earlier release serves until then.
    WaitingForRelease,
    /// Correct or remove the annotation in the message. It has no effect.
    BadAnnotation,
    /// Raise the quota, or change the spec to suit the LimitRange or the policy in the message. Kubernetes then tries again, which can take some minutes.
    PodRefused,
    /// Run kubectl describe for the Sentinel pods that the message names, to see why they are down. Nothing fails over without a majority of them.
    WaitingForSentinels,
    /// Run kubectl describe for the pods that the message names, to see why they are down. If they will not come back, you can promote another, but any writes that only they had will be lost.
    WaitingForPods,
    /// Compare the pods' data, for example with DBSIZE, and promote the best with the command in the message. The other pods' data is then replaced.
    AmbiguousData,
    /// A replica was promoted by hand. Sentinel demotes it in about 10 s; if not, demote one with REPLICAOF.
    TwoMasters,
    /// Cut over by removing spec.bootstrapNode. If a pod does not get in sync, check the host and the password.
    Bootstrapping,
    /// Run the command in the message, which makes the external master refuse writes. A pod is then promoted within a second or two.
    ReadyToCutOver,
    /// Wait while the pods catch up. If the external master is gone, promote the pod that the message names.
    CutOverWaiting,
    /// Wait for the replica's sync. If it lasts, run kubectl describe and kubectl logs for that pod.
    ReplicaNotInSync,
    /// Wait up to 10 s for the Sentinel to learn the other servers. If it lasts, run kubectl describe and kubectl logs for that pod.
    SentinelNotReady,
    /// Run kubectl describe and kubectl logs for the pod that the message names.
    PodNotReady,
    /// Wait. The message names the step.
    RollingOut,
    /// Wait. Only rollouts.max instances roll at a time; rolecall status lists them as RollingOut or Halted.
    Queued,
    /// Wait. The message names the step.
    Scaling,
    /// Run kubectl describe for the pod that the message names. Correct the spec or undo the change, and only that pod is replaced.
    Halted,
    /// Nothing is wrong. Run rolecall restart when it suits you, to bring the pods up to date.
    UpdateWaiting,
    /// Nothing is wrong. To finish the rollout, run rolecall switchover or unset disableMasterRollout.
    MasterHeld,
    /// Wait. After spec.redis.resize.timeout, the pod is restarted by a rollout instead.
    Resizing,
    /// The node lacks room. Free some, or wait for the rollout after spec.redis.resize.timeout.
    ResizeDeferred,
    /// The data would not fit. Raise the memory again, or delete keys.
    ResizeRefused,
    /// The API server refuses it. Grant patch on pods/resize, or raise the quota in the message.
    CannotResize,
    /// Run kubectl get nodes. Uncordon a node that is cordoned, and wait for one that will return. Otherwise run rolecall replace for the pod in the message, which deletes that pod's data.
    MemberLost,
    /// Run kubectl logs for that pod, and df -h /data in it. If the volume is full, enlarge it with spec.redis.storage.
    SavesFailing,
    /// Enlarge the claims to six times the data with spec.redis.storage. If they cannot grow, set appendonly to no or yes in customConfig.
    VolumeTooSmall,
    /// Run kubectl get events to find what deletes the pod, and stop that. Rollouts wait meanwhile.
    PodChurn,
    /// Sentinels move by themselves once a node is free. If this lasts, delete one of those pods, so that it is scheduled elsewhere; if the spec confines them to that node, widen it first. A Redis pod with a local volume must lose its claim too, so choose a replica.
    Crowded,
}

impl Reason {
    /// Returns `None` for a reason that this release does not know.
    pub fn of(condition: &Condition) -> Option<Self> {
        condition.reason.parse().ok()
    }

    pub fn as_str(self) -> &'static str {
        self.into()
    }

    /// Returns `None` for a reason that says all is well.
    pub fn advice(self) -> Option<&'static str> {
        self.get_documentation()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::resource::RedisFailoverStatus;

    #[test]
    fn every_reason_for_trouble_has_advice_and_a_section_of_the_runbook() {
        let sections = include_str!("../../../docs/runbook.md").split("\n## ");
        let is_whole =
            |section: &&str| ["**You see**", "**Find", "Fix"].iter().all(|part| section.contains(part));
        let runbook: String = sections.filter(is_whole).collect();
        for reason in Reason::VARIANTS {
            let is_healthy = ConditionType::VARIANTS.iter().any(|it| it.healthy_reason() == *reason);
            let is_in_runbook = reason.advice().map(|_| runbook.contains(&format!("`{}`", reason.as_str())));
            assert_eq!(is_in_runbook, (!is_healthy).then_some(true), "the runbook lacks {reason:?}");
        }
    }

    #[test]
    fn a_status_with_an_unknown_reason_or_condition_is_read_whole() {
        let condition = |kind, reason| json!({"type": kind, "status": "True", "reason": reason, "message": "m", "lastTransitionTime": "2026-01-01T00:00:00Z"});
        let conditions = json!([condition("Ready", "FromTheFuture"), condition("BackedUp", "Paused")]);
        let status: RedisFailoverStatus =
            serde_json::from_value(json!({"master": "a", "conditions": conditions})).unwrap();
        assert_eq!((status.master.as_deref(), json!(status.conditions)), (Some("a"), conditions));
        assert!(status.is_true(ConditionType::Ready) && status.has_reason(Reason::Paused));
        assert_eq!(
            (Reason::of(&status.conditions[0]), ConditionType::of(&status.conditions[1])),
            (None, None)
        );
    }
}
