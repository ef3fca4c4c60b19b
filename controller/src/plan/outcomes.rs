//! Holds what the `apply` and `operate` loops found in their latest passes. Each loop reads the other's outcome, and
//! the status reads both.

use rolecall_api::resource::Reason;
use rolecall_api::stored::membership::Membership;
use rolecall_servers::snapshot::TopologySnapshot;

use super::recovery::RecoveryBlocker;
use super::rollout::{RolloutProgress, Workloads};
use super::settings::RefusedSettings;

/// The `apply` loop publishes this after each pass.
#[derive(Clone, Debug, PartialEq)]
pub struct Applied {
    pub generation: i64,
    /// This is `None` unless the StatefulSets are known to match the spec. No pod is restarted then.
    pub workloads: Option<Workloads>,
    /// This is true if the AOF is on by our default, and not because the spec asks for it.
    pub has_default_aof: bool,
    /// This holds the reason and the message for the condition `Applied`.
    pub problem: Option<(Reason, String)>,
}

/// The `operate` loop publishes this after each pass that a switchover does not limit.
#[derive(Clone, Debug)]
pub struct Assessment {
    pub membership: Membership,
    pub snapshot: TopologySnapshot,
    pub master: Result<usize, RecoveryBlocker>,
    pub refusals: RefusedSettings,
    /// This is `None` while no pod may be restarted.
    pub progress: Option<RolloutProgress>,
    pub churn: Option<String>,
    pub resize_failure: Option<String>,
    pub preemption_failure: Option<String>,
}
