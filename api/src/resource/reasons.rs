//! The types and the reasons of the status conditions, and what to do about each reason.
//!
//! A status stores both as text, so that one from a later release can still be read whole. The code compares only
//! these types. To add a reason, add a line to the table below and the same advice to `docs/runbook.md`. To add a
//! condition, add a [`ConditionType`], and compute it in the controller's `plan::status`.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConditionType {
    Ready,
    Available,
    Applied,
    UpToDate,
    /// This is the only condition that is true when something is wrong.
    Degraded,
}

impl ConditionType {
    const ALL: [Self; 5] = [Self::Ready, Self::Available, Self::Applied, Self::UpToDate, Self::Degraded];

    /// Returns `None` for a type that this release does not know.
    pub fn of(condition: &Condition) -> Option<Self> {
        Self::ALL.into_iter().find(|it| it.as_str() == condition.type_)
    }

    pub fn as_str(self) -> &'static str {
        if self == Self::Degraded { "Degraded" } else { self.healthy_reason().as_str() }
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

macro_rules! reasons {
    ($($healthy:ident),*; $($name:ident => $advice:literal,)*) => {
        /// Says why a condition has its status. A variant's name is the text that the status stores.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Reason {
            $($healthy,)*
            $(#[doc = $advice] $name,)*
        }

        impl Reason {
            const ALL: &[Self] = &[$(Self::$healthy,)* $(Self::$name,)*];

            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$healthy => stringify!($healthy),)*
                    $(Self::$name => stringify!($name),)*
                }
            }

            /// Returns `None` for a reason that says all is well.
            pub fn advice(self) -> Option<&'static str> {
                match self {
                    $(Self::$healthy)|* => None,
                    $(Self::$name => Some($advice),)*
                }
            }
        }
    };
}

reasons! {
    Ready, Available, Applied, UpToDate, Sound;
    InvalidSpec => "Correct the field in the message. The instance goes on serving and failing over.",
    CannotApply => "Do as the message says. The instance goes on serving and failing over.",
    SettingRefused => "Correct or remove the line of customConfig in the message.",
    UserRefused => "Mend the user or its Secret. What was there before stays in force.",
    CertificateRefused => "Mend the Secret of spec.tls. The earlier certificate stays in force until it expires.",
    CertificateNotLoaded => "See the log of the pod in the message. A change of CA waits for it.",
    OutdatedCRD => "Run the command in the message. Helm never upgrades a CRD.",
    DamagedRecord => "Restore the record that the message names, or remove it with the command there, and the controller writes a new one. Before you remove the last master's record, remove any spec.bootstrapNode.",
    NewerFormat => "A later release has managed this instance. Upgrade rolecall to that release again. Until then the instance serves and fails over, but nothing is applied or healed.",
    Paused => "Run rolecall resume when the work by hand is done. Until then nothing is applied or healed.",
    OtherWriter => "Stop the writer in the message, then run rolecall pause and rolecall resume.",
    Starting => "Wait. If it lasts, see the condition Applied and the pods' events.",
    Promoting => "Wait a few seconds.",
    FailingOver => "Wait for down-after and a few seconds more. If it lasts, see the Sentinels' logs.",
    Loading => "Wait until that pod has read its data. Its events show how far it is.",
    NoMaster => "Wait for down-after. If it lasts, do as the message says, or check the network between the proxies and the master's pod.",
    NoEndpoints => "No proxy has listed itself. See the proxies' logs, and their right to write EndpointSlices.",
    NotEnoughReplicas => "Bring the replicas back, or lower min-replicas-to-write in customConfig. Reads go on meanwhile.",
    MemoryFull => "Raise the memory in spec.redis.resources, delete keys, or set a maxmemory-policy that evicts. Reads and deletes go on meanwhile.",
    WritesPaused => "Run CLIENT UNPAUSE on the master, or FAILOVER ABORT if a FAILOVER command is stuck there.",
    TooManyClients => "Close idle clients, or raise maxclients in customConfig.",
    NotServed => "Scale the proxies up, install the release again, or name another in the annotation rolecall.dev/release. The Redis pods and their data are still there.",
    WaitingForRelease => "Correct the annotation rolecall.dev/release, or install that release with this instance in its scope. The earlier release serves until then.",
    BadAnnotation => "Correct or remove the annotation in the message. It has no effect.",
    PodRefused => "Raise the quota, or change the spec to suit the LimitRange or the policy in the message. Kubernetes then tries again, which can take some minutes.",
    WaitingForSentinels => "Bring back the Sentinel pods in the message. Without a majority, nothing fails over.",
    WaitingForPods => "Bring back the pods in the message. Choose a master only if their data may be lost.",
    AmbiguousData => "Compare the pods' data, then choose the master as the message says. The others' data is replaced.",
    TwoMasters => "A replica was promoted by hand. Sentinel demotes it in about 10 s; if not, demote one with REPLICAOF.",
    Bootstrapping => "Cut over by removing spec.bootstrapNode. If a pod does not get in sync, check the host and the password.",
    ReadyToCutOver => "Make the outside master refuse writes, as the message says. A pod is then promoted within a second or two.",
    CutOverWaiting => "Wait while the pods catch up. If the outside master cannot be asked, mend that, or choose the pod that the message names.",
    ReplicaNotInSync => "Wait for its sync. If it lasts, see that pod's log and its node.",
    SentinelNotReady => "Wait up to 10 s for it to learn the members. If it lasts, see that pod's log and its node.",
    PodNotReady => "See the events and the log of the pod in the message.",
    RollingOut => "Wait. The message names the step.",
    Queued => "Wait. Only rollouts.max instances roll at a time; rolecall status lists them as RollingOut or Halted.",
    Scaling => "Wait. The message names the step.",
    Halted => "A rollout cannot go on. Mend what the message names, or undo the change.",
    UpdateWaiting => "Nothing. Run rolecall restart when it suits you.",
    MasterHeld => "Nothing. To finish the rollout, run rolecall switchover or unset disableMasterRollout.",
    Resizing => "Wait. After spec.redis.resize.timeout, the pod is restarted by a rollout instead.",
    ResizeDeferred => "The node lacks room. Free some, or wait for the rollout after spec.redis.resize.timeout.",
    ResizeRefused => "The data would not fit. Raise the memory again, or delete keys.",
    CannotResize => "The API server refuses it. Grant patch on pods/resize, or raise the quota in the message.",
    MemberLost => "If its node will not return, run rolecall replace for the pod in the message.",
    SavesFailing => "See that pod's log, and enlarge its volume if it is full.",
    VolumeTooSmall => "Enlarge the claims to six times the data with spec.redis.storage. If they cannot grow, set appendonly in customConfig yourself, to no or to yes.",
    PodChurn => "Find and stop what deletes the pod. Rollouts wait meanwhile.",
    Crowded => "Sentinels move by themselves once a node is free. If this lasts, delete one of those pods, so that it is scheduled elsewhere; if the spec confines them to that node, widen it first. A Redis pod with a local volume must lose its claim too, so choose a replica.",
}

impl Reason {
    /// Returns `None` for a reason that this release does not know.
    pub fn of(condition: &Condition) -> Option<Self> {
        Self::ALL.iter().copied().find(|it| it.as_str() == condition.reason)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::resource::RedisFailoverStatus;

    #[test]
    fn every_reason_for_trouble_has_advice_and_the_runbook_gives_it() {
        let runbook = include_str!("../../../docs/runbook.md").replace('`', "");
        for reason in Reason::ALL {
            let is_healthy = ConditionType::ALL.iter().any(|it| it.healthy_reason() == *reason);
            let row = |advice| format!("| {} | {advice} |", reason.as_str());
            let is_in_runbook = reason.advice().map(|advice| runbook.contains(&row(advice)));
            assert_eq!(is_in_runbook, (!is_healthy).then_some(true), "the runbook differs on {reason:?}");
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
