//! Works out which server is master and which replicas may serve reads, and publishes that as routes.
//!
//! Data flows one way, and only the first two stages do I/O.
//!
//! | Stage | Modules |
//! |---|---|
//! | Ask | `probe` polls each server and Sentinel, as often as `interval` says. `resolve` polls DNS |
//! | Gather | `monitor` runs those tasks, and feeds what they report into `observations` |
//! | Merge | `view` groups the observations by process, since one server can have several addresses |
//! | Select | `selector` builds the routes: `master` picks the master, and `readers` picks the replicas. `replication` says whom a write may wait for |
//! | Report | `status` describes the result, `status_log` logs it, and [`changes`] keeps the latest failovers |
//!
//! `master` gets help from `lineage`, which disqualifies a server by its replication history, and from `outage`,
//! which holds clients while Sentinel may still replace a master that has come back.
//!
//! Two more jobs never affect a route. `write_check` and `writes` find out whether the master takes writes, and
//! `commands` asks it about commands that the relay does not know.

pub mod changes;
mod commands;
#[cfg(test)]
mod fuzz;
mod interval;
mod lineage;
mod master;
mod monitor;
mod observations;
mod outage;
mod probe;
mod readers;
mod replication;
mod resolve;
mod selector;
mod status;
mod status_log;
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

/// The simulation drives these pure parts without the probes.
#[doc(hidden)]
pub mod decisions {
    pub use super::observations::ProbeResult;
    pub use super::selector::RouteSelector;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TopologyConfig {
    pub backends: Vec<Endpoint>,
    pub sentinels: Vec<Endpoint>,
    pub master_name: String,
    pub login: Option<Login>,
    pub sentinel_login: Option<Login>,
    /// A server counts as silent once a probe has gone unanswered for this long.
    pub suspect_after: Duration,
    /// A replica that is further behind the master than this gets no new readers.
    pub max_replica_lag: Duration,
    /// This proxy listens for clients on these addresses, and must never take one for a server.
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
