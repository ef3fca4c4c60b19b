//! Changes the master on purpose, with no write lost and no client disconnected.
//!
//! Safety rests on Redis's own FAILOVER command: it stops writes, waits for the target to have them
//! all, and demotes the master before the target is promoted. The rest hides that from clients.
//!
//! The `driver` and each proxy's `participant` talk through the `board`. `plan` decides whether to
//! begin and `fate` how it went; both are pure. Whoever is left when the other dies does what `finish` says.

mod announce;
mod cleanup;
mod repoint;
mod servers;
mod switchover;

use std::net::SocketAddr;
use std::time::Duration;

use rolecall_redis::login::Login;
pub use switchover::driver::{
    SwitchoverError, SwitchoverProgress, SwitchoverReport, SwitchoverRequest, switch_over,
};
pub use switchover::participant::{Participant, SwitchoverActivity};

use crate::topology::{Status, TopologyConfig};

/// For the controller's simulation. It may change with any release.
#[doc(hidden)]
pub mod decisions {
    pub use super::announce::{ANNOUNCE_TIMEOUT, AnnounceAction, AnnounceResult};
    pub use super::repoint::RepointAction;
    pub use super::switchover::outcome::{Outcome, Resolution, Resolver, ServerState};
    pub use super::switchover::plan::{PlanInputs, SwitchoverPlan, make};
    pub use super::switchover::steps::*;
}

/// Every wait during which clients are held polls this often.
const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// An older observation was made by a process that has since been frozen, so no role is changed because of it.
const MAX_OBSERVATION_AGE: Duration = Duration::from_secs(3);

/// What the user of a switchover must be allowed, on Redis.
pub const SWITCHOVER_ACL_RULES: &str = "+info +failover +replicaof +replconf +client|list +client|kill +client|setname +client|unblock +script|load";

/// How to change the servers. Proxies take part only in a switchover that logs in as their own user.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AdminAccess {
    pub master_name: String,
    pub login: Option<Login>,
    pub sentinel_login: Option<Login>,
    /// What the FAILOVER command is called there.
    pub failover_command: String,
    /// Whether the servers restart from files that Sentinel keeps up to date, as we then must.
    pub rewrites_config: bool,
}

#[derive(Clone, Debug, Default)]
pub struct MemberAddresses {
    pub nodes: Vec<SocketAddr>,
    pub sentinels: Vec<SocketAddr>,
}

impl From<&TopologyConfig> for AdminAccess {
    fn from(config: &TopologyConfig) -> Self {
        Self {
            master_name: config.master_name.clone(),
            login: config.login.clone(),
            sentinel_login: config.sentinel_login.clone(),
            failover_command: "FAILOVER".into(),
            rewrites_config: !config.sentinels.is_empty() && !config.managed,
        }
    }
}

impl From<&Status> for MemberAddresses {
    fn from(status: &Status) -> Self {
        Self {
            nodes: status.nodes.iter().map(|node| node.address).collect(),
            sentinels: status.sentinels.iter().map(|sentinel| sentinel.address).collect(),
        }
    }
}
