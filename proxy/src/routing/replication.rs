//! What the relay needs from the topology in order to hold a write's reply until the replicas have the write.
//!
//! It is apart from the routes because it changes with every probe, and only one task reads it.

use std::time::Instant;

use rolecall_redis::info::History;
use rolecall_redis::login::Login;
use rolecall_redis::run_id::RunId;

use super::ServerRef;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReplicationView {
    pub master: ServerRef,
    pub replication_id: String,
    /// These are the other servers that Sentinel could promote, whether or not they answer.
    pub candidates: Vec<Candidate>,
    /// Another server could not be promoted when it last answered. It may have become a candidate since.
    pub has_unpromotable_server: bool,
    /// This is `None` unless a majority of the Sentinels names the master and hears it, and none is replacing it.
    pub backing: Option<Backing>,
    /// Until then, replies need not wait for a candidate that is out of sync.
    pub trusted_until: Option<Instant>,
    pub login: Option<Login>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Candidate {
    pub server: ServerRef,
    /// It answers, says that it follows the master, and has skipped no command.
    pub is_linked: bool,
    /// It is linked, and not far behind.
    pub is_fit: bool,
}

/// Says how recent the Sentinels' support of the master is. Without Sentinels, both times are that of the view.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backing {
    /// A majority has answered probes that were sent since then.
    pub asked_at: Instant,
    /// The master has answered the pings of a majority since then.
    pub master_heard_at: Instant,
}

impl ReplicationView {
    /// Says whether the probes have seen that server as master in that history. One that they have not seen could
    /// belong to a master that has lost writes, and if so they count a failover.
    pub fn knows(&self, master: &ServerRef, history: &History) -> bool {
        self.master == *master && self.replication_id == history.id
    }

    pub fn candidate(&self, run_id: &RunId) -> Option<&Candidate> {
        self.candidates.iter().find(|it| it.server.run_id == *run_id)
    }
}
