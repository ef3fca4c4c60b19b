//! What the loops tell each other.

use rolecall_api::resource::Reason;
use rolecall_api::stored::membership::Membership;
use rolecall_servers::snapshot::TopologySnapshot;

use super::recovery::Obstacle;
use super::rollout::{Progress, Workloads};
use super::settings::Refusals;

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
    pub master: Result<usize, Obstacle>,
    pub refusals: Refusals,
    /// `None` while no pod may be restarted.
    pub progress: Option<Progress>,
    pub churn: Option<String>,
    pub resize_failure: Option<String>,
    pub why_no_room: Option<String>,
}
