//! Who is master.
//!
//! `probe` and `resolve` do the I/O and `monitor` gathers what they see into `observations`.
//! From there on everything is pure: for the `judge`, `election` picks the master and `readers` the
//! fit replicas, and `status` describes both. `writes` and `changes` only report, and never affect a route.
//! `commands` asks the master about the commands that the relay does not know.

mod absence;
pub mod changes;
mod commands;
mod election;
#[cfg(test)]
mod fuzz;
mod journal;
mod judge;
mod lineage;
mod monitor;
mod observations;
mod pace;
mod probe;
mod readers;
mod resolve;
mod status;
#[cfg(test)]
mod tests;
mod view;
mod write_check;
mod writes;

use std::net::SocketAddr;
use std::time::Duration;

pub use monitor::Monitor;
use rolecall_redis::endpoint::Endpoint;
use rolecall_redis::login::Login;
pub use status::{MasterStatus, ProblemStatus, SentinelStatus, ServerStatus, Status};

/// For the controller's simulation. It may change with any release.
#[doc(hidden)]
pub mod decisions {
    pub use super::judge::RouteSelector;
    pub use super::observations::ProbeResult;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TopologyConfig {
    pub backends: Vec<Endpoint>,
    pub sentinels: Vec<Endpoint>,
    pub master_name: String,
    pub login: Option<Login>,
    pub sentinel_login: Option<Login>,
    /// How long a probe may go unanswered before its server counts as silent.
    pub suspect_after: Duration,
    /// How far behind the master a replica may be and still get readers.
    pub max_replica_lag: Duration,
    /// Where this proxy listens for clients.
    pub own_addresses: Vec<SocketAddr>,
    /// Whether a controller set all this. Then advice about flags would mislead, and a priority of 0 means "stopping".
    pub managed: bool,
}

impl Default for TopologyConfig {
    fn default() -> Self {
        Self {
            backends: Vec::new(),
            sentinels: Vec::new(),
            master_name: "mymaster".into(),
            login: None,
            sentinel_login: None,
            suspect_after: Duration::from_millis(200),
            max_replica_lag: Duration::from_secs(1),
            own_addresses: Vec::new(),
            managed: false,
        }
    }
}
