//! What the loops tell each other.

use rolecall_api::resource::Reason;
use rolecall_api::stored::membership::Membership;
use rolecall_servers::snapshot::TopologySnapshot;

use super::recovery::RecoveryBlocker;
use super::rollout::{RolloutProgress, Workloads};
use super::settings::RefusedSettings;

/// The outcome of a pass.
#[derive(Clone, Debug, PartialEq)]
pub struct Applied {
    pub generation: i64,
    /// `None` if they are not known to be as the spec says. Then no pod is restarted.
    pub workloads: Option<Workloads>,
    /// Whether the append-only file is on by our default, and not because the spec asks for it.
    pub has_default_aof: bool,
    /// A reason and a message.
    pub problem: Option<(Reason, String)>,
}

/// The outcome of a pass.
#[derive(Clone, Debug)]
pub struct Assessment {
    pub membership: Membership,
    pub snapshot: TopologySnapshot,
    pub master: Result<usize, RecoveryBlocker>,
    pub refusals: RefusedSettings,
    /// `None` while no pod may be restarted.
    pub progress: Option<RolloutProgress>,
    pub churn: Option<String>,
    pub resize_failure: Option<String>,
    pub preemption_failure: Option<String>,
}
