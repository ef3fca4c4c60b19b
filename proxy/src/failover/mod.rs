//! Changes which server is the master.
//!
//! Each way in which this crate does so has a folder, which decides whom to promote and how. The only one is
//! `switchover`, the planned change, which the command line, the controller and the agent start. Sentinel replaces a
//! dead master, and the controller's `plan::recovery` covers what Sentinel cannot.
//!
//! A new way to fail over goes beside `switchover`, and the agent's `supervise` runs whatever a pod starts by itself.
//! `tests/model` checks a design in which agents promote. A new way also has to:
//!
//! - Grant its Redis commands in [`SWITCHOVER_ACL_RULES`], and its Sentinel commands in the agent's `boot::config`. The
//!   API crate's `instance::settings` lists the commands that a spec may not rename.
//! - Say in `topology::changes` whether it is a handover, and name its cause in the controller's `plan::status::history`.
//! - Suit the code that expects the Sentinels to name the master: `topology::master`, `relay::durability`, the agent's
//!   `boot` and `supervise::replica`, and the controller's `plan::recovery`.
//! - Work beside pods that still run the agent of an earlier release.
//!
//! The files at this level are what a promotion in this crate needs, in the order of their use. `members` has a
//! client for each member. After the promotion, `repoint` moves the other replicas to the new master, `announce`
//! tells the Sentinels, and `cleanup` closes the old master's clients and saves the roles.
//!
//! Decisions do no I/O, so that the simulation can run them. It finds them in [`decisions`].

mod announce;
mod cleanup;
mod members;
mod repoint;
mod switchover;

use std::net::SocketAddr;
use std::time::Duration;

use rolecall_redis::login::Login;
pub use switchover::driver::{
    SwitchoverError, SwitchoverProgress, SwitchoverReport, SwitchoverRequest, switch_over,
};
pub use switchover::participant::{Participant, SwitchoverActivity};

use crate::topology::{Status, TopologyConfig};

/// The simulation in `tests/` runs these decisions. They may change with any release.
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

/// The Redis user that runs a switchover needs these permissions.
pub const SWITCHOVER_ACL_RULES: &str = "+info +failover +replicaof +replconf +client|list +client|kill +client|setname +client|unblock +script|load";

/// The names and logins that are needed to change an instance's servers. A proxy takes part only in a switchover
/// that logs in as the proxy's own user.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AdminAccess {
    pub master_name: String,
    pub login: Option<Login>,
    pub sentinel_login: Option<Login>,
    /// This is the name of the FAILOVER command on the servers, which may have renamed it.
    pub failover_command: String,
    /// Whether the servers restart from files that Sentinel keeps up to date. If so, a promotion must update them
    /// too.
    pub rewrites_config: bool,
}

#[derive(Clone, Debug, Default)]
pub struct MemberAddresses {
    pub servers: Vec<SocketAddr>,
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
            servers: status.nodes.iter().map(|server| server.address).collect(),
            sentinels: status.sentinels.iter().map(|sentinel| sentinel.address).collect(),
        }
    }
}
